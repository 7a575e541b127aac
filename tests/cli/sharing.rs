//! Two runs at once in one folder. The first is suspended after a pass, so that the second is sure to meet it.

use super::resuming::{BRIEF, send};
use super::{Run, Sandbox};
use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Stdio};

/// A run that is held in mid-flight. A test that fails does not leave it behind.
struct Suspended(Option<Child>);

impl Suspended {
    /// Once it has saved a state in `folder`.
    fn start(sandbox: &Sandbox, words: &str, folder: &str) -> Self {
        let mut child = sandbox.command(words).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        while !sandbox.list(folder).iter().any(|name| name.ends_with(".resume")) {
            assert!(child.try_wait().unwrap().is_none(), "it ended without a state");
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        send("STOP", &child);
        Self(Some(child))
    }

    fn finish(mut self) -> Run {
        let child = self.0.take().unwrap();
        send("CONT", &child);
        child.wait_with_output().unwrap().into()
    }
}

impl Drop for Suspended {
    fn drop(&mut self) {
        if let Some(child) = &mut self.0 {
            _ = child.kill().and_then(|()| child.wait());
        }
    }
}

/// Starts a run, calls `meanwhile` once that says it is waiting, and returns how it ended.
fn after_waiting(sandbox: &Sandbox, words: &str, meanwhile: impl FnOnce(&Child)) -> Run {
    let mut child = sandbox.command(words).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let (mut reader, mut stderr) = (BufReader::new(child.stderr.take().unwrap()), String::new());
    while !stderr.contains("so this one waits") {
        assert!(reader.read_line(&mut stderr).unwrap() > 0, "it did not wait: {stderr}");
    }
    meanwhile(&child);
    reader.read_to_string(&mut stderr).unwrap();
    Run { stderr, ..child.wait_with_output().unwrap().into() }
}

#[test]
fn a_film_waits_for_another_that_is_making_its_shot_and_then_uses_that() {
    let sandbox = Sandbox::new();
    let [first, second] = ["a", "b"].map(|name| {
        sandbox.write(name, format!("{{}}\n{{\"prompt\": \"{name}\", \"cut\": true, \"passes\": 1}}"));
        format!("{BRIEF} --film {name} -o out/{name}.mp4")
    });
    let first = Suspended::start(&sandbox, &first, "out/h3run-shots");
    let second = after_waiting(&sandbox, &second, |_| drop(first.finish().succeeds()));
    second.succeeds().says(&["line 1: seed 0, made by an earlier run"]);
    assert_eq!(sandbox.list("out"), ["a.mp4", "b.mp4", "h3run-shots"]);
    assert_eq!(sandbox.list("out/h3run-shots").len(), 5, "three shots, and each film's index");
}

#[test]
fn a_run_that_waits_for_a_state_can_be_stopped_and_takes_over_if_the_other_is_killed() {
    let (sandbox, flags) = (Sandbox::new(), format!("{BRIEF} -o out"));
    let first = Suspended::start(&sandbox, &flags, "out");
    after_waiting(&sandbox, &format!("{flags} --fresh"), |child| send("INT", child)).fails(130, &["interrupted"]);
    after_waiting(&sandbox, &flags, |_| drop(first)).succeeds().says(&["Resuming after pass"]);
    assert_eq!(sandbox.list("out"), ["h3run-0001.mp4"]);
}

#[test]
fn runs_with_random_seeds_share_neither_a_seed_nor_a_number() {
    let (sandbox, flags) = (Sandbox::new(), format!("{BRIEF} -o out --seed random"));
    let first = Suspended::start(&sandbox, &flags, "out");
    assert!(sandbox.run(&flags).succeeds().stdout.contains("out/h3run-0002.mp4"));
    assert!(first.finish().succeeds().stdout.contains("out/h3run-0001.mp4"));
    assert!(sandbox.media_of("out/h3run-0001.mp4") != sandbox.media_of("out/h3run-0002.mp4"));
    assert_eq!(sandbox.list("out").len(), 2);
}

#[test]
fn a_second_run_into_a_folder_of_frames_is_refused_and_harms_nothing() {
    let sandbox = Sandbox::new();
    let first = Suspended::start(&sandbox, &format!("{BRIEF} -o out --save-frames frames"), "out");
    sandbox.generate("--save-frames ./frames/").fails(2, &["--save-frames", "another run"]);
    sandbox.generate("--save-frames others").succeeds();
    first.finish().succeeds();
    assert_eq!([sandbox.list("frames").len(), sandbox.list("others").len()], [23, 23]);
}

#[test]
fn files_that_appear_in_mid_run_are_not_replaced() {
    let sandbox = Sandbox::new();
    let flags = format!("{BRIEF} -o out --seeds 1,2 --dump dump");
    let run = Suspended::start(&sandbox, &flags, "out");
    sandbox.write("dump-0001", "mine");
    run.finish().fails(2, &["dump-0001", "another file took this name"]);
    sandbox.run(&flags).succeeds().says(&["Resuming", "--dump dump-0002", "--dump dump-0003"]);
    assert_eq!(sandbox.list("out"), ["h3run-0002.mp4", "h3run-0003.mp4"]);

    let run = Suspended::start(&sandbox, &format!("{BRIEF} -o two --save-frames frames"), "two");
    std::fs::create_dir(sandbox.path("frames")).unwrap();
    sandbox.write("frames/frame-000000.png", "mine");
    run.finish().fails(2, &["--save-frames frames", "frame-000000.png"]);

    let run = Suspended::start(&sandbox, &format!("{BRIEF} -o three/a.mp4 --report report"), "three");
    std::os::unix::fs::symlink("three/a.mp4", sandbox.path("report")).unwrap();
    assert_eq!(run.finish().says(&["--report report", "another file"]).status, Some(2));
    assert!(sandbox.holds("three/a.mp4", "mdat"));
    assert!(sandbox.read("dump-0001") == b"mine" && sandbox.read("frames/frame-000000.png") == b"mine");
}
