//! However a run ends, the same command finishes it with the same bytes.

use super::tensors::{self, Dice, Tensor, model};
use super::{Run, Sandbox, tensor};
use safetensors::Dtype;
use serde_json::Value;
use std::collections::BTreeSet;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

const LONG: &str = "--model-path model --prompt fox --device cpu --short-edge 64 --num-frames 39 --passes 60";
/// Just long enough to be caught between two passes.
pub const BRIEF: &str = "--model-path model --prompt fox --device cpu --short-edge 32 --num-frames 22 --passes 40";

pub fn send(signal: &str, child: &Child) {
    assert!(
        Command::new("sh").args(["-c", "kill -$0 $1", signal, &child.id().to_string()]).status().unwrap().success()
    );
}

impl Sandbox {
    pub fn states(&self) -> Vec<String> {
        self.list("out")
            .into_iter()
            .filter(|name| name.ends_with(".resume"))
            .map(|name| format!("out/{name}"))
            .collect()
    }

    /// Starts a run, and returns once it has saved a pass or has ended.
    pub fn start(&self, words: &str) -> Child {
        let saved = || Vec::from_iter(self.states().iter().map(|state| std::fs::read(self.path(state)).ok()));
        let (before, mut command) = (saved(), self.command(words));
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        while saved() == before && child.try_wait().unwrap().is_none() {
            std::thread::sleep(Duration::from_millis(1));
        }
        child
    }

    pub fn stop(&self, words: &str, signal: &str) -> Run {
        let child = self.start(words);
        send(signal, &child);
        child.wait_with_output().unwrap().into()
    }

    pub fn resumed_at_pass(&self, words: &str) -> (u64, String) {
        let said = self.run(&format!("{words} --report report.json")).succeeds().stderr;
        (serde_json::from_slice::<Value>(&self.read("report.json")).unwrap()["resumed_at_pass"].as_u64().unwrap(), said)
    }
}

#[test]
fn a_run_that_is_killed_twenty_times_ends_as_an_unbroken_one() {
    let (sandbox, mut dice) = (Sandbox::new(), Dice(7));
    sandbox.run(&format!("{LONG} --output whole.mp4 --dump whole")).succeeds();
    let (flags, mut resumed, mut told) = (format!("{LONG} --output out/clip.mp4 --dump out/dump"), 0, 0);
    for round in 0..20 {
        // Some die while they start, and the rest around a save.
        let piped = |mut command: Command| command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let mut child = if round % 4 == 0 { piped(sandbox.command(&flags)) } else { sandbox.start(&flags) };
        std::thread::sleep(Duration::from_micros(dice.below(30_000) as u64));
        child.kill().unwrap();
        let said = Run::from(child.wait_with_output().unwrap()).stderr;
        assert!(!said.contains("damaged"), "{said}");
        resumed += usize::from(said.contains("Resuming after pass"));
        told += usize::from(
            ["was killed in the ", "Its plan was ", "Available memory was "].iter().all(|text| said.contains(text)),
        );
    }
    sandbox.run(&flags).succeeds();
    assert!(resumed >= 5 && told >= 5, "{resumed} resumed and {told} told");
    assert!(
        sandbox.read("out/clip.mp4") == sandbox.read("whole.mp4") && sandbox.read("out/dump") == sandbox.read("whole")
    );
    assert_eq!(sandbox.list("out"), ["clip.mp4", "dump"]);
}

#[test]
fn a_signal_keeps_the_state_which_only_the_same_request_uses() {
    let (sandbox, flags) = (Sandbox::new(), format!("{LONG} --output out"));
    let stopped = sandbox.stop(&flags, "TERM");
    stopped.fails(130, &["interrupted"]);
    assert!(stopped.stderr.contains("state is kept in out/h3run-") && sandbox.list("out").len() == 1, "{stopped:?}");
    let state = sandbox.states().remove(0);

    let shard = "model/text_encoder/shard-1.safetensors";
    let whole = sandbox.read(shard);
    let mut changed = whole.clone();
    changed[whole.len() - 1000] ^= 1;
    for (bytes, other) in
        [(&changed, flags.clone()), (&whole, format!("{flags} --seed 1")), (&whole, format!("{flags} --audio-shift 2"))]
    {
        sandbox.write(shard, bytes);
        let said = sandbox.stop(&other, "INT").stderr;
        assert!(!said.contains("Resuming") && said.contains("another request, device or set of weights"), "{said}");
    }
    let saved = sandbox.read(&state);
    let (pass, said) = sandbox.resumed_at_pass(&flags);
    assert!(
        pass > 0 && said.contains(&format!("Resuming after pass {pass} of 60")) && !said.contains("killed"),
        "{said}"
    );
    assert!(!sandbox.path(&state).exists() && sandbox.states().len() == 3);

    sandbox.write(&state, &saved);
    assert_eq!(sandbox.resumed_at_pass(&format!("{flags} --fresh")).0, 0);
    assert!(sandbox.read("out/h3run-0001.mp4") == sandbox.read("out/h3run-0002.mp4"));

    let other = sandbox.read(&sandbox.states()[0]);
    let flipped = [&saved[..saved.len() - 9], &[saved[saved.len() - 9] ^ 1], &saved[saved.len() - 8..]].concat();
    for (bytes, cause) in
        [(&flipped[..], "checksum"), (&saved[..saved.len() / 2], "cut short"), (&other, "another request")]
    {
        sandbox.write(&state, bytes);
        let said = sandbox.stop(&flags, "INT").stderr;
        assert!(said.contains("state is damaged") && said.contains(cause) && !said.contains("Resuming"), "{said}");
        assert!(sandbox.read(&state.replace(".resume", ".damaged")) == bytes);
    }
}

#[test]
fn a_single_run_outlives_a_hangup() {
    let sandbox = Sandbox::new();
    sandbox.stop(&format!("{BRIEF} -o out"), "HUP").succeeds();
    assert_eq!(sandbox.list("out"), ["h3run-0001.mp4"]);
}

/// The seeds of the takes that a run began.
fn seeds_in(run: &Run) -> Vec<String> {
    let lines = run.stderr.lines().filter(|line| line.starts_with("Seed: ") || line.starts_with("Take "));
    lines.map(|line| line.rsplit(' ').next().unwrap().into()).collect()
}

#[test]
fn a_random_seed_is_kept_until_its_command_succeeds() {
    let sandbox = Sandbox::new();
    let flags = format!("{BRIEF} --seed random -o out/{{seed}}.mp4");
    let first = seeds_in(&sandbox.stop(&flags, "KILL"));
    assert_eq!(seeds_in(&sandbox.run(&flags).succeeds().says(&["Resuming"])), first);
    assert_eq!(sandbox.list("out"), [format!("{}.mp4", first[0])]);

    let second = seeds_in(&sandbox.stop(&flags, "INT"));
    let third = seeds_in(&sandbox.stop(&format!("{flags} --fresh"), "INT"));
    // Once the number itself has finished the run, `random` must not make that video again.
    sandbox.run(&format!("{flags} --seed {}", third[0])).succeeds().says(&["Resuming"]);
    let fourth = seeds_in(&sandbox.stop(&flags, "INT"));
    assert_eq!(BTreeSet::from([first, second, third, fourth]).len(), 4);
}

#[test]
fn each_line_of_a_batch_draws_a_seed_of_its_own_and_keeps_it_when_lines_are_added() {
    let sandbox = Sandbox::new();
    let flags = format!("{BRIEF} --passes 1 --seed random --batch lines -o out --keep-going");
    sandbox.write("lines", "{}\n{}\nnot JSON");
    let first = seeds_in(&sandbox.run(&flags));
    assert!(first.len() == 2 && first[0] != first[1], "{first:?}");
    sandbox.write("lines", "{\"prompt\": \"new\"}\n{}\n{}");
    assert_eq!(seeds_in(&sandbox.run(&flags).succeeds()).len(), 1);
    assert_eq!(sandbox.list("out").len(), 4, "three videos and their manifest");
    assert_eq!(seeds_in(&sandbox.run(&flags).succeeds()).len(), 3, "a finished command draws again");
}

#[test]
fn a_full_disk_keeps_the_state_and_leaves_no_half_written_video() {
    let (sandbox, flags) =
        (Sandbox::new(), "--model-path model --prompt fox --device cpu --short-edge 64 --num-frames 22 --passes 2");
    sandbox
        .limited("-f 8", &format!("{flags} --output out/clip.mp4"))
        .fails(1, &["out: a temporary file", "free some space"]);
    // 58 KiB holds the spool and the latents, and not the video.
    sandbox
        .limited("-f 116", &format!("{flags} --output out/clip.mp4"))
        .fails(1, &["clip.mp4: writing failed", "free some space"]);
    assert_eq!((sandbox.states().len(), sandbox.list("out").len()), (1, 1));
    let (pass, said) = sandbox.resumed_at_pass(&format!("{flags} --output out/clip.mp4"));
    assert!(pass == 2 && !said.contains("text  "), "{said}");
    sandbox.run(&format!("{flags} --output whole.mp4")).succeeds();
    assert!(sandbox.read("out/clip.mp4") == sandbox.read("whole.mp4"));
}

#[test]
fn a_dump_is_complete_even_if_every_pass_was_done_before() {
    let (sandbox, flags) =
        (Sandbox::new(), "--model-path model --prompt fox --device cpu --short-edge 64 --num-frames 22 --passes 2");
    sandbox.limited("-f 116", &format!("{flags} --output out")).fails(1, &["writing failed"]);
    assert_eq!(sandbox.resumed_at_pass(&format!("{flags} --output out --dump resumed")).0, 2);
    sandbox.run(&format!("{flags} --dump whole")).succeeds();
    assert!(sandbox.read("resumed") == sandbox.read("whole"));
}

#[test]
fn loras_of_one_size_that_swap_their_strengths_are_another_request() {
    let sandbox = Sandbox::new();
    let width = tensors::read(&model().join("transformer"))["proj_out.bias"].shape[0];
    for (name, value) in [("a", 0.5), ("b", -0.25)] {
        let difference = Tensor::new(Dtype::F32, &[width], &vec![value; width]);
        tensors::write(&sandbox.path(name), &[("proj_out.diff_b".into(), difference)].into(), &[]);
    }
    let flags = format!("{LONG} --output out");
    sandbox.stop(&format!("{flags} --lora a:1 --lora b:0.5"), "INT").fails(130, &["interrupted"]);
    let said = sandbox.stop(&format!("{flags} --lora b:1 --lora a:0.5"), "INT").stderr;
    assert!(!said.contains("Resuming") && sandbox.states().len() == 2, "{said}");
}

#[test]
fn a_shard_that_shrinks_keeps_the_state() {
    let (sandbox, shard) = (Sandbox::new(), "model/vae/shard-1.safetensors");
    let (flags, whole) = (format!("{LONG} --output out --io mapped"), sandbox.read(shard));
    let child = sandbox.start(&flags);
    sandbox.write(shard, "");
    Run::from(child.wait_with_output().unwrap()).fails(2, &[shard, "has become shorter"]);
    assert_eq!((sandbox.states().len(), sandbox.list("out").len()), (1, 1));
    sandbox.write(shard, whole);
    assert!(sandbox.resumed_at_pass(&flags).0 > 0);
}

#[test]
fn saved_latents_decode_to_the_same_video_without_the_other_weights() {
    let sandbox = Sandbox::new();
    sandbox.generate("--output whole.mp4 --dump whole --save-latents with-video").succeeds();
    assert!(
        sandbox
            .generate("--save-latents alone --no-decode")
            .succeeds()
            .stdout
            .starts_with("Output written to: alone\n")
    );
    assert!(sandbox.read("alone") == sandbox.read("with-video") && sandbox.list("outputs").is_empty());
    ["transformer", "text_encoder"]
        .iter()
        .for_each(|name| std::fs::remove_dir_all(sandbox.path("model").join(name)).unwrap());

    sandbox.run("decode alone --device cpu --output later.mp4").succeeds();
    assert!(sandbox.read("later.mp4") == sandbox.read("whole.mp4"));
    sandbox.run("decode whole --model-path model --device cpu --dump again").succeeds();
    for name in ["latents", "audio_latents", "video", "audio"] {
        assert!(tensor(&sandbox.read("again"), name) == tensor(&sandbox.read("whole"), name), "{name}");
    }
    let later = String::from_utf8_lossy(&sandbox.read("alone")[8..]).find(r#""version":"2""#).unwrap() + 8 + 11;
    sandbox.write("later", [&sandbox.read("alone")[..later], b"3", &sandbox.read("alone")[later + 1..]].concat());
    for (file, cause) in
        [("later", "upgrade"), ("model/vae/shard-0.safetensors", "no `latents`"), ("whole.mp4", "not safetensors")]
    {
        sandbox.run(&format!("decode {file} --model-path model")).fails(2, &[file, cause]);
    }
}

#[test]
fn cuda_resumes_to_the_same_bytes_and_leaves_the_cpus_state_alone() {
    let sandbox = Sandbox::new();
    if !sandbox.has_gpu() {
        return;
    }
    let flags = "--model-path model --prompt fox --short-edge 32 --num-frames 22 --passes 12 --output out --device";
    sandbox.stop(&format!("{flags} cpu"), "KILL");
    assert!(!sandbox.stop(&format!("{flags} cuda"), "KILL").stderr.contains("Resuming"));
    assert!(sandbox.resumed_at_pass(&format!("{flags} cuda --dump resumed")).0 > 0);
    sandbox.run(&format!("{flags} cuda --dump whole")).succeeds();
    assert!(sandbox.read("resumed") == sandbox.read("whole"));
}
