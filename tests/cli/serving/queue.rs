//! The queue outlasts failures, stops and kills.

use super::served::Served;
use super::{SMALL, fox};
use crate::Sandbox;
use crate::resuming::send;
use crate::tensors::Dice;
use serde_json::json;
use std::process::Command;
use std::time::{Duration, Instant};

#[test]
fn a_server_that_is_killed_ten_times_makes_each_of_twenty_videos_once() {
    let (sandbox, mut dice, flags) = (Sandbox::new(), Dice(27), "--width 32 --passes 12");
    let mut server = sandbox.serve(flags);
    let ids = server.post("/v1/videos", json!({ "prompt": "fox", "seeds": "1-20" })).ok()["ids"].clone();
    let ids = Vec::from_iter(ids.as_array().unwrap().iter().map(|id| id.as_str().unwrap()));
    for round in 0..10 {
        // Every other kill comes among the passes, and the rest at any time after them.
        let passes_done = if round % 2 == 0 { 3 } else { 12 };
        let is_due = |video: &serde_json::Value| {
            video["passes_done"].as_u64() >= Some(passes_done) || video["status"] == "completed"
        };
        server.wait_for(ids[2 * round], is_due);
        std::thread::sleep(Duration::from_millis(dice.below(if round % 2 == 0 { 10 } else { 150 }) as u64));
        drop(server);
        server = sandbox.serve(flags);
    }
    sandbox.run(&format!("{SMALL} {flags} --prompt fox --seeds 1-20 -o direct/{{seed}}.mp4")).succeeds();
    for (seed, id) in (1..).zip(&ids) {
        assert!(server.download(id) == sandbox.read(&format!("direct/{seed}.mp4")), "seed {seed}");
    }
    assert_eq!(sandbox.list("videos").iter().filter(|name| *name != "h3run-queue").count(), 20);
    assert_eq!(server.get("/v1/videos?limit=100").ok()["data"].as_array().unwrap().len(), 20);
    let log = String::from_utf8(sandbox.read("log")).unwrap();
    assert!(
        log.contains("Resuming after pass") && ids.iter().all(|id| log.matches(&format!("{id}: written")).count() <= 1),
        "{log}"
    );
}

#[test]
fn a_stopped_server_goes_on_from_its_pass_with_the_defaults_that_the_job_had() {
    let sandbox = Sandbox::new();
    let mut server = sandbox.serve("--sampler res_multistep");
    let id = server.keep_busy();
    server.wait_for(&id, |video| video["passes_done"].as_u64() > Some(2));
    send("TERM", &server.child);
    assert!(server.child.wait().unwrap().success() && sandbox.holds("log", "the next server goes on with it"));
    let server = sandbox.serve("");
    let video = server.wait_for(&id, |video| video["passes_done"].as_u64() > Some(2));
    assert!(
        video["settings"]["sampler"] == json!(["res_multistep"]) && sandbox.holds("log", "Resuming after pass"),
        "{video}"
    );
}

#[test]
fn a_job_that_fails_stops_no_other() {
    let sandbox = Sandbox::new();
    // Only a job with a picture reads this.
    sandbox.plant_nan("model/vae", "encoder.conv_in.bias", 0);
    let server = sandbox.serve("");
    let (failing, next) =
        (super::id_of(server.upload(&[super::PROMPT, ("image", Some("a.png"), super::PHOTO)])), server.create(fox()));
    assert!(sandbox.served_media(&server, &next) == sandbox.made_directly(""));
    drop(server);
    let video = sandbox.serve("").get(&format!("/v1/videos/{failing}")).ok();
    assert!(
        video["status"] == "failed" && video["error"]["message"].as_str().unwrap().contains("not finite"),
        "{video}"
    );
}

/// A driver that passes every call on to the simulator's, but reports a fault while there is a file named `fault`.
const FAULTY_DRIVER: &str = r#"
#define _GNU_SOURCE
#include <dlfcn.h>
#include <unistd.h>
#define CALL(name, ...) (access("fault", F_OK) ? ((int (*)())dlsym(RTLD_NEXT, name))(__VA_ARGS__) : 700)
int cuCtxSynchronize(void) { return CALL("cuCtxSynchronize"); }
int cuStreamSynchronize(void *stream) { return CALL("cuStreamSynchronize", stream); }
int cuEventSynchronize(void *event) { return CALL("cuEventSynchronize", event); }
int cuEventQuery(void *event) { return CALL("cuEventQuery", event); }
"#;

#[test]
fn cuda_a_fault_fails_its_job_and_ends_the_server_and_the_next_server_goes_on() {
    if std::env::var_os("CUDASIM").is_none() {
        return crate::checks::skip("simulator", "only the CUDA simulator can be made to fault");
    }
    let (sandbox, flags) = (Sandbox::new(), "--device cuda --width 32 --passes 1");
    let folders = Vec::from_iter(std::env::split_paths(&std::env::var_os("LD_LIBRARY_PATH").unwrap()));
    let driver = folders.iter().map(|folder| folder.join("libcuda.so.1")).find(|file| file.exists()).unwrap();
    sandbox.write("driver.c", FAULTY_DRIVER);
    let words = "-std=gnu17 -shared -fPIC -o libcuda.so driver.c -Wl,--no-as-needed".split(' ');
    assert!(Command::new("cc").current_dir(sandbox.path("")).args(words).arg(driver).status().unwrap().success());
    let search_path = std::env::join_paths([sandbox.path("")].into_iter().chain(folders)).unwrap();
    let mut server = Served::start(sandbox.server_command(flags).env("LD_LIBRARY_PATH", search_path));
    let (failing, next) = (server.create(json!({ "prompt": "fox", "passes": 400 })), server.create(fox()));
    server.wait_for(&failing, |video| video["passes_done"].as_u64() > Some(0));
    sandbox.write("fault", "");
    let began = Instant::now();
    while server.child.try_wait().unwrap().is_none() {
        assert!(began.elapsed() < Duration::from_secs(120), "the server has not ended");
        std::thread::sleep(Duration::from_millis(50));
    }
    assert!(server.child.wait().unwrap().code() == Some(1) && sandbox.holds("log", "only a new process can use it"));

    let server = sandbox.serve(flags);
    server.download(&next);
    let failed = server.get(&format!("/v1/videos/{failing}")).ok();
    assert!(failed["status"] == "failed" && failed["error"].to_string().contains("ILLEGAL_ADDRESS"), "{failed}");
}

#[test]
fn weights_stay_between_jobs_and_go_after_the_idle_time() {
    let sandbox = Sandbox::new();
    let server = sandbox.serve("--io direct --idle 4");
    let bytes_read_for = |prompt: &str| {
        let before = server.figure("io", "rchar");
        server.download(&server.create(json!({ "prompt": prompt })));
        server.figure("io", "rchar") - before
    };
    let [first, second] = ["fox", "owl"].map(bytes_read_for);
    let began = Instant::now();
    while !sandbox.holds("log", "the memory is given back") {
        assert!(began.elapsed() < Duration::from_secs(60));
        std::thread::sleep(Duration::from_millis(50));
    }
    let (third, size_of) =
        (bytes_read_for("elk"), |name: &String| sandbox.read(&format!("model/transformer/{name}")).len() as u64);
    let dit_bytes: u64 = sandbox.list("model/transformer").iter().map(size_of).sum();
    assert!(second + dit_bytes / 2 < first.min(third), "{first} {second} {third} {dit_bytes}");
}

#[test]
fn a_record_of_version_1_opens_and_a_later_one_is_refused() {
    let (sandbox, folder) = (Sandbox::new(), "videos/h3run-queue/video_1");
    let record = include_str!("../../golden/job-v1.json");
    std::fs::create_dir_all(sandbox.path(folder)).unwrap();
    sandbox.write(&format!("{folder}/job.json"), record.replace(r#""version": 1"#, r#""version": 2"#));
    sandbox.run(&format!("serve --listen 127.0.0.1:0 -o videos {SMALL}")).fails(2, &["job.json", "a later h3run"]);
    sandbox.write(&format!("{folder}/job.json"), record);
    assert!(sandbox.served_media(&sandbox.serve(""), "video_1") == sandbox.made_directly("--seed 7"));
}
