//! `h3run doctor`, as a user runs it.

#[expect(dead_code, reason = "these tests compare no tensors")]
#[path = "common/checks.rs"]
mod checks;
#[path = "common/paths.rs"]
mod paths;

use ring::digest::{SHA256, digest};
use serde_json::{Value, json};
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
/// What `echo hello | git hash-object --stdin` prints.
const HELLO_IN_GIT: &str = "ce013625030ba8dba906f756967f9e9ca394464a";
const TINY_MODEL: &str = include_str!("../src/weights/tiny.toml");
const ONLY_FILES: &str = "--skip context,parts,disk,kernels,pipeline,rows,speed";

/// An empty working folder, with a Hub cache of its own.
struct Sandbox(tempfile::TempDir);

struct Run {
    status: Option<i32>,
    stdout: String,
    stderr: String,
}

impl Sandbox {
    fn new() -> Self {
        Self(tempfile::tempdir_in(paths::scratch()).unwrap())
    }

    /// Its folder exists.
    fn path(&self, file: impl AsRef<Path>) -> PathBuf {
        let path = self.0.path().join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    fn write(&self, file: &str, bytes: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(file);
        fs::write(&path, bytes).map(|()| path).unwrap()
    }

    /// Puts a file of the model `a/b` in the cache, and returns its blob.
    fn cache(&self, file: &str, hash: &str, bytes: &[u8]) -> PathBuf {
        self.write("hub/models--a--b/refs/main", COMMIT);
        let link = self.path(format!("hub/models--a--b/snapshots/{COMMIT}/vae/{file}"));
        symlink(format!("../../../blobs/{hash}"), link).unwrap();
        self.write(&format!("hub/models--a--b/blobs/{hash}"), bytes)
    }

    fn run_with(&self, words: &str, variables: &[(&str, &str)]) -> Run {
        let mut command = Command::new(paths::h3run());
        command.current_dir(self.0.path()).arg("doctor").args(words.split_whitespace());
        command.env("HF_HUB_OFFLINE", "1").env("HF_HOME", self.path("hf")).env("HF_HUB_CACHE", self.path("hub"));
        // The doctor saves the rates that it measures, and these must not replace the user's.
        command.env("XDG_CACHE_HOME", paths::scratch().join("doctor-cache"));
        let output = command.envs(variables.iter().copied()).output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Run { status: output.status.code(), stdout, stderr }
    }

    /// With any GPU hidden.
    fn run(&self, words: &str) -> Run {
        self.run_with(words, &[("CUDA_VISIBLE_DEVICES", "")])
    }
}

impl Run {
    #[track_caller]
    fn report(&self, status: i32) -> Value {
        assert_eq!(self.status, Some(status), "{}{}", self.stdout, self.stderr);
        let report: Value = serde_json::from_str(&self.stdout).unwrap();
        assert_eq!((&report["version"], &report["ok"]), (&json!(1), &json!(status == 0)));
        report
    }
}

fn weights(byte: u8, count: usize) -> Vec<u8> {
    let header = json!({ "w": { "dtype": "U8", "shape": [count], "data_offsets": [0, count] } }).to_string();
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &vec![byte; count]].concat()
}

fn sha256(bytes: &[u8]) -> String {
    hex::encode(digest(&SHA256, bytes))
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

#[test]
fn without_a_gpu_it_does_the_rest_and_says_what_it_skipped() {
    let sandbox = Sandbox::new();
    let report = sandbox.run("--format json --read 3MiB --memory 64MiB").report(0);
    if !report["software"]["gpu"].is_null() {
        return checks::skip("no GPU", "the GPU cannot be hidden");
    }
    assert!(text(&report["software"]["driver"]["problem"]).contains("nvidia-driver"));
    assert_eq!(report["memory"]["budget_bytes"], 64 << 20);
    for check in ["context", "kernels", "pipeline", "rows", "speed"] {
        assert_eq!(report[check], json!({ "status": "skipped", "reason": "there is no usable GPU" }));
    }
    let skipped = "No check failed. These were skipped: context, disk, files, kernels, parts, pipeline, rows, speed.\n";
    assert!(sandbox.run("--skip disk").stdout.ends_with(skipped));
    assert_eq!(sandbox.run("--format json --skip disk --require-gpu").report(1)["software"]["status"], "failed");
}

#[test]
fn the_disk_is_read_through_the_models_files_or_one_that_is_not_left_behind() {
    let sandbox = Sandbox::new();
    let disk = |words: &str| {
        let run = sandbox.run(&format!("--format json --skip context,parts,kernels,pipeline,rows,speed {words}"));
        run.report(0)["disk"].take()
    };
    let temporary = disk("--read 3MiB");
    if temporary["reason"].as_str().is_some_and(|reason| reason.contains("in memory")) {
        return checks::skip("disk", "the target folder is in memory");
    }
    assert_eq!((&temporary["is_temporary"], &temporary["read_bytes"]), (&json!(true), &json!(3 << 20)));
    assert_eq!(fs::read_dir(sandbox.0.path()).unwrap().count(), 0);
    assert!(text(&disk("--read 1000TB")["reason"]).contains("make room, or lower --read"));

    sandbox.write("model/a.safetensors", weights(1, 2 << 20));
    sandbox.write("model/b.safetensors", weights(2, 2 << 20));
    fs::File::create(sandbox.path("model/holes")).unwrap().set_len(1 << 30).unwrap();
    assert_eq!(disk("--model-path model --read 3MiB")["is_temporary"], false);
    assert_eq!(disk("--model-path model --read 5MiB")["is_temporary"], true);
}

#[test]
fn a_cached_model_is_verified_and_each_bad_file_is_named_with_its_remedy() {
    let sandbox = Sandbox::new();
    sandbox.cache("config.json", HELLO_IN_GIT, b"hello\n");
    sandbox.cache("notes.txt", &sha256(b"blob 6\0hello\n"), b"hello\n");
    let names = ["cut", "dangling", "flipped", "shared"].map(|name| format!("{name}.safetensors"));
    // The largest takes more than one read.
    let [cut, dangling, flipped, shared] = [(0, 5000), (1, 5000), (2, 9 << 20), (3, 5000)].map(|(index, count)| {
        let bytes = weights(index, count);
        sandbox.cache(&names[index as usize], &sha256(&bytes), &bytes)
    });
    // The store that repositories share names its files by another hash of the same length.
    let stored = sandbox.path(format!("hub/blobs/ee/{}", "e".repeat(64)));
    fs::rename(&shared, &stored).and_then(|()| symlink(stored, shared)).unwrap();
    let words = format!("--model-path a/b --format json {ONLY_FILES}");
    let files = sandbox.run(&words).report(0)["files"].take();
    assert_eq!((&files["status"], files["verified"].as_array().unwrap().len()), (&json!("ok"), 6));

    fs::write(&cut, &weights(0, 5000)[..4000]).unwrap();
    fs::remove_file(dangling).unwrap();
    let mut bytes = fs::read(&flipped).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(&flipped, bytes).unwrap();
    let damaged = sandbox.run(&words).report(2)["files"]["damaged"].take();
    assert_eq!(damaged.as_array().unwrap().len(), 3);
    let printed = sandbox.run(&format!("--model-path a/b {ONLY_FILES}"));
    assert!(printed.status == Some(2) && printed.stderr.contains("these checks failed: files"));
    let deleting = |blob: PathBuf| format!("after deleting {}", blob.canonicalize().unwrap().display());
    let expected = [("cut short", deleting(cut)), ("is missing", "download it".into()), ("hash", deleting(flipped))];
    for (index, (cause, remedy)) in expected.into_iter().enumerate() {
        let problem = text(&damaged[index]["problem"]);
        assert!(problem.contains(&names[index]) && problem.contains(cause) && problem.contains(&remedy), "{problem}");
        assert!(printed.stdout.contains(problem));
    }
}

#[test]
fn a_local_download_is_verified_by_its_notes_and_the_rest_is_said_to_have_no_hash() {
    let (sandbox, bytes) = (Sandbox::new(), weights(1, 5000));
    let note = format!("{COMMIT}\n{}\n1712656091.123\n", sha256(&bytes));
    sandbox.write("model/.cache/huggingface/download/vae/a.safetensors.metadata", note);
    sandbox.write("model/.cache/huggingface/download/vae/b.safetensors.metadata", "");
    ["a", "b"].iter().for_each(|name| _ = sandbox.write(&format!("model/vae/{name}.safetensors"), &bytes));
    symlink("..", sandbox.path("model/vae/loop")).unwrap();
    let files = |folder: &str, status| {
        sandbox.run(&format!("--model-path {folder} --format json {ONLY_FILES}")).report(status)["files"].take()
    };
    let sound = files("model", 0);
    assert_eq!(
        [&sound["verified"], &sound["unhashed"]],
        [&json!(["vae/a.safetensors"]), &json!(["vae/b.safetensors"])]
    );
    assert_eq!(sound["status"], "partial");

    // As ComfyUI's folders often are, this one is made of links.
    symlink("../model/vae/a.safetensors", sandbox.path("links/other.safetensors")).unwrap();
    sandbox.write("model/vae/a.safetensors", weights(2, 5000));
    assert_eq!(files("model", 2)["damaged"][0]["file"], "vae/a.safetensors");
    assert_eq!(files("links", 2)["damaged"][0]["file"], "other.safetensors");
}

#[test]
fn a_model_that_lacks_a_part_or_a_shard_fails_and_each_is_named() {
    let sandbox = Sandbox::new();
    let model = sandbox.path(format!("hub/models--a--b/snapshots/{COMMIT}"));
    h3run::for_benchmarks::write_random_model(&model, &h3run_plan::Model::from_toml(TINY_MODEL)).unwrap();
    sandbox.write("hub/models--a--b/refs/main", COMMIT);
    symlink(&model, sandbox.path("model")).unwrap();
    let run =
        |words: &str| sandbox.run(&format!("--skip context,disk,kernels,pipeline,rows,speed --model-path {words}"));
    let missing = |expected: &[&str]| {
        let parts = run("a/b --format json").report(2)["parts"].take();
        let missing = parts["missing"].as_array().unwrap();
        assert!(
            missing.len() == expected.len() && missing.iter().zip(expected).all(|(a, e)| text(a).contains(e)),
            "{parts}"
        );
        assert!(text(&parts["reason"]).contains("h3run pull --model-path a/b"));
    };

    // Only references need this DiT.
    fs::remove_dir_all(model.join("transformer_ref")).unwrap();
    assert_eq!(run("a/b --format json").report(0)["parts"]["status"], "ok");
    let shards = ["text_encoder/shard-1.safetensors", "transformer/shard-2.safetensors"];
    shards.iter().for_each(|shard| fs::remove_file(model.join(shard)).unwrap());
    missing(&shards);
    ["transformer", "vae"].iter().for_each(|part| fs::remove_dir_all(model.join(part)).unwrap());
    missing(&["the DiT: ", "the video VAE: "]);

    let printed = run("model");
    assert!(printed.status == Some(2) && printed.stderr.contains("these checks failed: parts"));
    assert!(printed.stdout.contains("download what is missing") && !printed.stdout.contains("No check failed"));
}

#[test]
fn a_bad_request_is_refused_before_any_check() {
    let sandbox = Sandbox::new();
    sandbox.write("empty/README.md", "");
    for (words, cause) in [
        ("--model-path a/b", "downloads nothing"),
        ("--model-path ./absent", "no such folder"),
        ("--model-path empty", "no .safetensors file"),
        ("--width 100", "multiples of 32"),
        ("--num-frames 4294967295", "4294967295 frames"),
        ("--tokens 0", "0 tokens"),
        ("--passes 0", "--passes"),
        ("--passes 501", "1..=500"),
        ("--seconds nan", "from 0.01 to 150"),
        ("--seconds 5 --num-frames 124", "cannot be used with"),
    ] {
        let run = sandbox.run(words);
        assert!(
            run.status == Some(2) && run.stdout.is_empty() && run.stderr.contains(cause),
            "{words}: {}",
            run.stderr
        );
    }
    assert!(!sandbox.path("hub").exists());
}

/// In its dry mode the simulator checks every launch, but computes nothing. A GPU runs it all.
fn run_dry(words: &str) -> Run {
    Sandbox::new().run_with(&format!("--format json --read 1MiB {words}"), &[("CUDASIM_DRY", "1")])
}

#[test]
fn cuda_the_default_request_is_timed_within_the_budget() {
    let report = run_dry("--skip kernels,pipeline,rows --memory 7GiB").report(0);
    if report["software"]["gpu"].is_null() {
        return checks::skip("cuda", "there is no GPU");
    }
    let speed = &report["speed"];
    assert_eq!([&speed["rows"], &speed["passes"], &speed["lora"]["rank"]], [&json!(38_222), &json!(49), &json!(128)]);
    assert_eq!((&speed["status"], &speed["has_wrong_results"]), (&json!("ok"), &json!(false)));
    assert_eq!(speed["draft"]["stages"][1]["name"], "video_decode");
    assert_eq!(speed["encoders"][1]["stages"][2]["name"], "audio_encode");
    assert!(report["memory"]["forecast_bytes"].as_u64().unwrap() <= 7 << 30);
    assert!(report["context"]["measured_bytes"].is_u64() && report["context"]["allowance_bytes"] == 512 << 20);

    let starved = run_dry("--memory 600MiB").report(1);
    assert!(["context", "kernels", "pipeline", "rows"].iter().all(|check| starved[check]["status"] == "skipped"));
    assert!(["memory", "speed"].iter().all(|check| text(&starved[check]["reason"]).contains("not enough memory")));
}

/// A dry simulator's results are all zeros, so it stands in for a GPU that computes wrongly.
#[test]
fn cuda_a_gpu_with_wrong_results_is_still_timed() {
    if std::env::var_os("CUDASIM").is_none() {
        return checks::skip("simulator", "only the CUDA simulator gives wrong results on demand");
    }
    let report = run_dry("--skip rows --width 64 --height 32 --seconds 1.5 --passes 8 --tokens 3").report(1);
    for check in ["kernels", "pipeline"] {
        assert!(text(&report[check]["reason"]).contains("the GPU differs from the CPU"));
    }
    let speed = &report["speed"];
    assert_eq!(
        [&speed["has_wrong_results"], &speed["frames"], &speed["passes"]],
        [&json!(true), &json!(39), &json!(8)]
    );
    assert_eq!(speed["modes"][0]["flags"], "--linear bf16");
}
