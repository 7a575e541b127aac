//! Two ranks give the files of one. They share a GPU, which only the simulator allows.

use super::checks::has_ffmpeg;
use super::layouts::write_comfy;
use super::machine::has_simulator;
use super::tensors::{self, Dice, Tensor};
use super::{Run, Sandbox, lokr, paths, with_defaults};
use safetensors::Dtype;
use serde_json::Value;
use std::net::TcpListener;
use std::process::{Child, Command, Stdio};

/// 84 rows of text and sound, and 7 of video. The decoder has one tile, so only `--num-frames 39` and up give it two.
const REQUEST: &str =
    "--model-path model --prompt foxy --device cuda --height 32 --width 32 --num-frames 22 --passes 2";

pub fn request(words: &str) -> String {
    with_defaults(words, REQUEST)
}

pub fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

pub fn spawn(command: &mut Command) -> Child {
    command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

pub fn finish(child: Child) -> Run {
    child.wait_with_output().unwrap().into()
}

impl Sandbox {
    pub fn rank(&self, words: &str, rank: usize, port: u16) -> Command {
        self.command(&format!("{words} --num-gpus 2 --rank {rank} --leader 127.0.0.1:{port}"))
    }

    pub fn start_pair(&self, words: [&str; 2]) -> [Child; 2] {
        let port = free_port();
        [0, 1].map(|rank| spawn(&mut self.rank(words[rank], rank, port)))
    }

    pub fn pair(&self, words: &str) -> [Run; 2] {
        self.start_pair([words; 2]).map(finish)
    }

    /// Compares every file that the two ways leave.
    #[track_caller]
    pub fn assert_pair_equals_one(&self, words: &str) {
        let into = |folder: &str| format!("{words} --output {folder} --dump {folder}/dump");
        let [leader, follower] = self.pair(&into("two")).map(Run::succeeds);
        assert!(leader.stdout.contains("Output written") && !follower.stdout.contains("Output written"));
        self.run(&into("one")).succeeds();
        assert_eq!(self.list("two"), self.list("one"));
        for name in self.list("one").iter().filter(|name| *name != "h3run-shots") {
            assert!(self.read(&format!("two/{name}")) == self.read(&format!("one/{name}")), "{name} of {words}");
        }
        ["one", "two"].iter().for_each(|folder| std::fs::remove_dir_all(self.path(folder)).unwrap());
    }
}

fn simulated(sandbox: fn() -> Sandbox) -> Option<Sandbox> {
    let sandbox = has_simulator().then(sandbox)?;
    std::os::unix::fs::symlink(paths::in_checkout("tests/golden/inputs"), sandbox.path("inputs")).unwrap();
    Some(sandbox)
}

#[test]
fn cuda_two_ranks_equal_one_for_text() {
    let Some(sandbox) = simulated(Sandbox::new) else { return };
    sandbox.assert_pair_equals_one(&request("--num-frames 56 --sampler res_multistep"));
}

#[test]
fn cuda_two_ranks_equal_one_in_each_mode() {
    let Some(sandbox) = simulated(Sandbox::new).filter(|_| has_ffmpeg()) else { return };
    sandbox.assert_pair_equals_one(&request("--image inputs/wide.png --last-image inputs/tall.png --width 288"));
    let references =
        "--reference-video inputs/clip.mov --reference-image inputs/tall.png --reference-image-short-edge 64";
    sandbox.assert_pair_equals_one(&request(&format!("{references} --short-edge 64 --sampler renoise")));
}

#[test]
fn cuda_two_ranks_equal_one_with_presets_and_loras() {
    let Some(sandbox) = simulated(Sandbox::with_base) else { return };
    write_comfy(&sandbox);
    h3run::for_benchmarks::write_light_decoder(&sandbox.path("comfy")).unwrap();
    tensors::write(&sandbox.path("lora.safetensors"), &super::lora_formats::block_diagonal_factors(), &[]);
    tensors::write(&sandbox.path("lokr.safetensors"), &lokr::of_all_blocks(), &[]);
    let comfy = "--model-path comfy --tokenizer base";
    let shortcuts = "--sol-min-rows 0 --passes 4 --exact-passes 1 --full-every 2";
    for words in [
        format!("--model-path base --preset fast {shortcuts} --num-frames 39"),
        // The cut lies within the rows of video, which are in 4 bits.
        format!("{comfy} --preset draft {shortcuts} --width 192 --height 160 --lora lora.safetensors"),
        format!("{comfy} --lora lora.safetensors --lora lokr.safetensors"),
        "--model-path base --linear fp8 --lora lora.safetensors --passes 1".into(),
    ] {
        sandbox.assert_pair_equals_one(&request(&words));
    }
}

#[test]
fn cuda_two_ranks_equal_one_on_fasth3() {
    let Some(sandbox) = simulated(Sandbox::with_base) else { return };
    let (mut dit, mut dice) = (tensors::read(&tensors::model().join("transformer")), Dice(3));
    for block in 0..2 {
        let gate = Vec::from_iter(dice.signs(256 * 256).iter().map(|sign| sign / 16.0));
        dit.insert(
            format!("transformer_blocks.{block}.attn.to_gate_compress.weight"),
            Tensor::new(Dtype::BF16, &[256, 256], &gate),
        );
    }
    tensors::write_component(&sandbox.path("gated"), "transformer", &dit);
    for preset in ["exact", "fast"] {
        let words = format!(
            "--model-path base --transformer gated --vsa-sparsity 0.5 --preset {preset} --width 160 --passes 1"
        );
        sandbox.assert_pair_equals_one(&request(&words));
    }
}

#[test]
fn cuda_two_ranks_equal_one_in_films_edits_and_batches() {
    let Some(sandbox) = simulated(Sandbox::new).filter(|_| has_ffmpeg()) else { return };
    sandbox.write("film.jsonl", "{\"prompt\": \"a\", \"num_frames\": 39}\n{\"prompt\": \"b\", \"num_frames\": 56}\n");
    sandbox.assert_pair_equals_one(&request("--film film.jsonl --passes 1 --soundtrack inputs/voice.wav"));
    sandbox.run(&request("--device cpu --width 64 --num-frames 39 --save-latents take.st --no-decode")).succeeds();
    sandbox
        .assert_pair_equals_one(&request("--source take.st --num-frames 39 --strength 0.5 --redo 1: --preview p.png"));
    sandbox.assert_pair_equals_one(&request("--seeds 1,2 --passes 1"));
    sandbox.assert_pair_equals_one("decode take.st --device cuda");
}

#[test]
fn cuda_a_launcher_gives_the_ranks_and_the_follower_writes_nothing() {
    let (Some(leader), Some(follower)) = (simulated(Sandbox::new), simulated(Sandbox::new)) else { return };
    let (port, words) = (free_port().to_string(), request("--passes 1 --report report.json --save-latents latents"));
    let children = [(&leader, "0"), (&follower, "1")].map(|(sandbox, rank)| {
        let variables = [("WORLD_SIZE", "2"), ("RANK", rank), ("MASTER_ADDR", "localhost"), ("MASTER_PORT", &port)];
        spawn(sandbox.command(&words).envs(variables))
    });
    children.map(finish).map(Run::succeeds)[1].stderr.find("Rank 1 of 2").unwrap();
    assert_eq!(leader.list("."), ["inputs", "latents", "model", "outputs", "report.json"]);
    assert_eq!(follower.list("."), ["inputs", "model"]);
}

#[test]
fn cuda_the_doctor_measures_the_link() {
    let Some(sandbox) = simulated(Sandbox::empty) else { return };
    for run in sandbox.pair("doctor --skip context,disk,kernels,pipeline,rows,speed --format json") {
        let link = &serde_json::from_str::<Value>(&run.succeeds().stdout).unwrap()["link"];
        assert!(
            link["status"] == "ok" && link["is_intact"] == true && link["bytes_per_second"].as_f64() > Some(0.0),
            "{link}"
        );
    }
}

#[test]
fn the_plan_gives_each_ranks_memory_the_bytes_exchanged_and_the_gain() {
    let sandbox = Sandbox::new();
    let plan = |words: &str| Run::of(sandbox.command(&format!("plan {words}")).env("CUDA_VISIBLE_DEVICES", ""));
    let json: Value =
        serde_json::from_str(&plan("--num-gpus 2 --preset fast --passes 4 --format json").succeeds().stdout).unwrap();
    let (ranks, number) = (&json["ranks"], |value: &Value| value.as_f64().unwrap());
    assert!((1.5..2.0).contains(&number(&ranks["estimated_gain"])), "{ranks}");
    for (rank, other) in [(0, 1), (1, 0)].map(|(own, other)| (&ranks["each"][own], &ranks["each"][other])) {
        assert!(
            (11e9..13e9).contains(&number(&rank["pass_sent_bytes"])) && rank["sent_bytes"] == other["received_bytes"]
        );
        for bytes in ["total_bytes", "smallest_budget_bytes"] {
            assert!(
                number(&rank[bytes]) <= number(&ranks["alone"][bytes]) + number(&ranks["nccl_allowance_bytes"]),
                "{ranks}"
            );
        }
    }
    let text = plan("--num-gpus 4 --rank 3 --passes 1").succeeds().stdout;
    assert!(
        text.contains("times the speed of one GPU") && text.contains("13 GB/s") && text.contains("for NCCL"),
        "{text}"
    );
    assert!(!plan("--format json --passes 1").succeeds().stdout.contains("ranks"));
    plan("--num-gpus 3").fails(2, &["--num-gpus", "56 heads", "1, 2, 4, 7, 8, 14, 28, 56"]);
}

#[test]
fn what_cannot_work_on_several_ranks_is_refused_by_name() {
    let sandbox = Sandbox::new();
    let run = |words: &str| {
        Run::of(sandbox.command(&request(&format!("--num-gpus 2 {words}"))).env("CUDA_VISIBLE_DEVICES", ""))
    };
    let place = "--rank 0 --leader 127.0.0.1:1";
    run("").fails(2, &["--num-gpus", "--rank", "--leader HOST:PORT"]);
    run("--rank 2").fails(2, &["--rank", "no rank 2"]);
    run("--rank 0 --leader 0.0.0.0:29500").fails(2, &["--leader", "every network"]);
    run(place).fails(2, &["--num-gpus", "no usable GPU"]);
    run(&format!("{place} --seed random")).fails(2, &["--seed random", "give a number"]);
    run(&format!("{place} --plan any.toml")).fails(2, &["--plan", "one GPU"]);
    assert_eq!(sandbox.list("."), ["model"]);
}
