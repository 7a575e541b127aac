//! `h3run plan`.

use super::{SMALL, Sandbox};
use serde_json::Value;

pub const ENVELOPE: &str = "\u{feff}version = 1\r\ndevice = \"cpu\"\r\narena_max = \"1GiB\"\r\ntokens_max = 64\r\n\
                        steps_max = 3\r\nframes_max = 39\r\ncanvases = [[64, 32], [32, 64]]\r\n";

#[test]
fn the_official_release_is_planned_offline_with_no_prompt() {
    let run = Sandbox::new().run("plan --device cuda --memory 6GiB --format json").succeeds();
    let plan: Value = serde_json::from_str(&run.stdout).unwrap();
    let bytes = |value: &Value| value.as_u64().unwrap();
    assert_eq!(plan["planned_at"], "build");
    assert!(bytes(&plan["arena_bytes"]) < bytes(&plan["total_bytes"]) && bytes(&plan["total_bytes"]) <= 6 << 30);
    assert!(plan["request"].as_str().unwrap().starts_with("1344x768, 124 frames (5.17 s), 512 tokens, 49 DiT passes"));
    let stages = plan["stages"].as_array().unwrap();
    assert_eq!(stages.iter().map(|stage| bytes(&stage["peak_bytes"])).max(), Some(bytes(&plan["arena_bytes"])));
    assert!(stages.iter().all(|stage| bytes(&stage["lower_bound_bytes"]) <= bytes(&stage["peak_bytes"])));
    assert!(bytes(&stages[0]["peak_bytes"]) < 5 << 29 && bytes(&stages[0]["read_bytes"]) < 49_000_000_000);
}

#[test]
fn fifteen_seconds_is_a_trained_length() {
    let run = Sandbox::new().run("plan --device cuda --memory 12GiB --seconds 15").succeeds();
    assert!(run.stdout.contains("362 frames") && run.stdout.contains("768p-15s") && !run.stderr.contains("warning"));
    for part in ["Lower bound", "Largest buffers", "Never read", "lm_head"] {
        assert!(run.stdout.contains(part), "{part}");
    }
}

#[test]
fn a_plan_that_does_not_fit_exits_with_3() {
    let fragments = ["denoise stage", "3.00 GiB", "smallest budget", "longest clip"];
    Sandbox::new().run("plan --device cuda --memory 3GiB").fails(3, &fragments);
}

#[test]
fn files_that_a_run_refuses_are_refused_and_nothing_is_written() {
    let sandbox = Sandbox::new();
    let plan = |flags: &str| sandbox.run(&format!("plan --model-path model {SMALL} {flags}"));
    let picture = include_bytes!("../golden/inputs/wide.png");
    sandbox.write("cut.png", &picture[..picture.len() / 2]);
    plan("--image cut.png").fails(2, &["cut.png"]);
    plan("--output clip.mov").fails(2, &["--output clip.mov", ".mp4"]);
    plan("--seeds 1,2 --output new/../clip.mp4").fails(2, &["same file"]);
    plan("--output new/clip.mp4").succeeds();

    let shard = "model/transformer/shard-1.safetensors";
    sandbox.write(shard, &sandbox.read(shard)[..5000]);
    plan("").fails(2, &[shard, "cut short"]);
    assert_eq!(sandbox.list(""), ["cut.png", "model"]);
}

#[test]
fn the_readme_picture_is_current() {
    let sandbox = Sandbox::new();
    let drawn =
        super::Run::of(sandbox.command("plan --memory 4GiB --format svg").env("CUDA_VISIBLE_DEVICES", "")).succeeds();
    let is_current = drawn.stdout == include_str!("../../docs/plan.svg");
    assert!(is_current, "run `CUDA_VISIBLE_DEVICES= h3run plan --memory 4GiB --format svg > docs/plan.svg`");
}

#[test]
fn a_users_envelope_plans_and_runs_and_changes_no_byte() {
    let sandbox = Sandbox::new();
    sandbox.write("mine.toml", ENVELOPE);
    assert!(sandbox.generate("--plan mine.toml --dump planned").succeeds().stderr.contains("Plan: mine.toml"));
    sandbox.generate("--dump alone --io mapped").succeeds();
    assert!(sandbox.read("planned") == sandbox.read("alone"));

    let plan = |flags| sandbox.run(&format!("plan --model-path model --plan mine.toml {flags}"));
    assert!(plan("").succeeds().stdout.contains("39 frames (1.62 s), 64 tokens, 2 DiT passes"));
    plan("--height 64 --width 64").fails(3, &["mine.toml", "64x64 with 39 frames", "outside this envelope"]);
    plan("--device cuda").fails(2, &["mine.toml", "--device"]);
    sandbox.write("mine.toml", ENVELOPE.replace("1GiB", "1MiB"));
    plan("").fails(3, &["mine.toml", "needs", "`arena_max` is 1.0 MiB"]);
}
