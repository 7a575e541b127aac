//! Many takes for one load.

use super::checks::has_ffmpeg;
use super::{SMALL, Sandbox};
use serde_json::Value;
use std::process::Command;

fn report(sandbox: &Sandbox, words: &str) -> Value {
    sandbox.run(&format!("--model-path model {words} --report report.json")).succeeds();
    serde_json::from_slice(&sandbox.read("report.json")).unwrap()
}

fn read_bytes(report: &Value, stage: &str) -> u64 {
    let stages = report["stages"].as_array().unwrap().iter().filter(|found| found["name"] == stage);
    stages.map(|found| found["read_bytes"].as_u64().unwrap()).sum()
}

fn each_take_equals_its_single_run(device: &str, count: usize) {
    let sandbox = Sandbox::new();
    if device == "cuda" && !sandbox.has_gpu() {
        return;
    }
    sandbox.write("wide.png", include_bytes!("../golden/inputs/wide.png"));
    let takes = [
        (r#"{"prompt": "fox"}"#, "--prompt fox --passes 2"),
        (r#"{"prompt": "hare", "seed": 5.0, "steps": 2, "width": 64}"#, "--prompt hare --seed 5 --steps 2 --width 64"),
        (
            r#"{"prompt": "owl", "image": "wide.png", "num-frames": 39}"#,
            "--prompt owl --image wide.png --passes 2 --num-frames 39",
        ),
    ];
    sandbox.write(
        "takes.jsonl",
        format!("\u{feff}{}\r\n\r\n", Vec::from_iter(takes[..count].iter().map(|take| take.0)).join("\r\n")),
    );
    let size = "--height 32 --width 32 --num-frames 22";
    let all = report(&sandbox, &format!("--device {device} {size} --passes 2 --batch takes.jsonl --dump dump.st"));

    let mut alone = Value::Null;
    for (number, (_, flags)) in (1..).zip(&takes[..count]) {
        let flags = super::with_defaults(flags, size);
        alone = report(&sandbox, &format!("--device {device} {flags} --output alone.mp4 --dump alone"));
        assert!(sandbox.read("alone") == sandbox.read(&format!("dump-000{number}.st")), "take {number}");
        assert!(sandbox.read("alone.mp4") == sandbox.read(&format!("outputs/h3run-000{number}.mp4")), "take {number}");
    }
    // Beyond the layers, a prompt reads a row of 80 bytes for each token.
    assert!(read_bytes(&all, "text") - read_bytes(&alone, "text") <= 7 * 80);
    assert_eq!(sandbox.list("outputs").len(), count + 1, "the videos and their manifest");
}

#[test]
fn three_prompts_read_the_text_encoder_once_and_equal_their_single_runs() {
    each_take_equals_its_single_run("cpu", 3);
}

#[test]
fn cuda_takes_equal_their_single_runs() {
    each_take_equals_its_single_run("cuda", 2);
}

#[test]
fn more_seeds_take_no_more_memory_and_read_the_adaln_weights_once() {
    let sandbox = Sandbox::new();
    let [one, two, many] = ["--seed 8", "--seeds 8,9", "--seeds 1,2,3,4,5,6,7,8"]
        .map(|seeds| report(&sandbox, &format!("{SMALL} --prompt fox {seeds}")));
    assert!(sandbox.read("outputs/h3run-0001.mp4") == sandbox.read("outputs/h3run-0011.mp4"));
    assert!(sandbox.read("outputs/h3run-0002.mp4") != sandbox.read("outputs/h3run-0003.mp4"));
    assert_eq!((&many["planned_bytes"], read_bytes(&many, "text")), (&two["planned_bytes"], read_bytes(&one, "text")));

    // Each further take reads only the refiner.
    let adaln_bytes = 2 * (5 * 18 + 2) * 72 * 24;
    assert!(read_bytes(&two, "modulation") <= 2 * read_bytes(&one, "modulation") - adaln_bytes);
}

#[test]
fn a_batch_that_is_stopped_skips_what_it_has_made() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "takes",
        "{\"output\": \"first.mp4\", \"passes\": 1}\n{\"output\": \"out/second.mp4\", \"passes\": 60}\n",
    );
    let flags = "--model-path model --prompt fox --device cpu --short-edge 64 --num-frames 22 --batch takes";
    assert_eq!(sandbox.stop(flags, "INT").status, Some(130));
    let said = sandbox.run(flags).succeeds();
    assert!(
        said.stderr.contains("an earlier run of this batch made") && said.stderr.contains("Resuming after pass"),
        "{said:?}"
    );
    assert_eq!(said.stdout.matches("Output written to").count(), 2);
    assert_eq!(
        (sandbox.list(""), sandbox.list("out")),
        (
            ["first.mp4", "h3run-manifest.json", "model", "out", "takes"].map(String::from).into(),
            ["h3run-manifest.json", "second.mp4"].map(String::from).into()
        )
    );
}

#[test]
fn a_bad_line_is_named_before_any_work_and_by_plan_too() {
    let sandbox = Sandbox::new();
    sandbox.write("wide.png", include_bytes!("../golden/inputs/wide.png"));
    for (line, status, cause) in [
        ("A fox.", 2, "one JSON object"),
        (r#"{"prompt": "a"},"#, 2, "trailing characters"),
        (r#"{"promt": "a"}"#, 2, r#"no key "promt""#),
        (r#"{"seed": 1}"#, 2, "no prompt"),
        (r#"{"prompt": " "}"#, 2, "empty"),
        (r#"{"prompt": "a", "seed": -1}"#, 2, "--seed"),
        (r#"{"prompt": "a", "seed": 1, "seed": 2}"#, 2, "multiple times"),
        (r#"{"prompt": "a", "width": 100}"#, 2, "multiple of 32"),
        (r#"{"prompt": "a", "image": "nowhere.png"}"#, 2, "nowhere.png"),
        (r#"{"prompt": "a", "output": "./a.mp4"}"#, 2, "same file"),
        (r#"{"prompt": "a", "width": 3840, "height": 2144}"#, 3, "not enough memory"),
    ] {
        sandbox.write("takes", format!("{{\"prompt\": \"fox\", \"output\": \"a.mp4\"}}\n\n{line}\n"));
        let run = sandbox.run(&format!("--model-path model {SMALL} --memory 600MiB --batch takes"));
        run.fails(status, &["--batch takes, line 3", cause]);
        assert!(!run.stderr.contains("done in"));
        let plan = sandbox.run(&format!("plan --model-path model {SMALL} --memory 600MiB --batch takes"));
        plan.fails(status, &["--batch takes, line 3", cause]);
    }
    for (text, cause) in [("\n".into(), "no takes"), ("{}\n".repeat(1001), "at most 1000 takes")] {
        sandbox.write("takes", text);
        sandbox.generate("--batch takes").fails(2, &[cause]);
    }
    sandbox.generate("--seeds 1,2 --output a.mp4").fails(2, &["same file", "--output a folder"]);
}

/// Takes of one shape are planned together, for the longest of their prompts.
#[test]
fn the_line_whose_prompt_is_outside_the_envelope_is_the_one_that_is_named() {
    let sandbox = Sandbox::new();
    sandbox.write("mine.toml", super::planning::ENVELOPE);
    let lines = [3, 2000, 5].map(|length| format!(r#"{{"prompt": "{}"}}"#, "x".repeat(length)));
    sandbox.write("takes", lines.join("\n"));
    sandbox.generate("--batch takes --plan mine.toml").fails(3, &["line 2", "2000 tokens", "outside this envelope"]);
}

#[test]
fn a_video_carries_its_prompt_seed_settings_and_version() {
    if !has_ffmpeg() {
        return;
    }
    let (sandbox, prompt) = (Sandbox::new(), "A \"café\" 🙂\n<d>Hello</d>");
    sandbox.write("prompt.txt", prompt);
    sandbox.run(&format!("--model-path model {SMALL} --prompt-file prompt.txt --seed 42 --output clip.mp4")).succeeds();
    let probed = Command::new("ffprobe")
        .args("-v error -show_format -of json".split(' '))
        .arg(sandbox.path("clip.mp4"))
        .output();
    let tags = &serde_json::from_slice::<Value>(&probed.unwrap().stdout).unwrap()["format"]["tags"];
    let settings: Value = serde_json::from_str(tags["comment"].as_str().unwrap()).unwrap();
    assert_eq!([&tags["description"], &tags["encoder"]], [prompt, concat!("h3run ", env!("CARGO_PKG_VERSION"))]);
    assert_eq!([&settings["seed"], &settings["width"], &settings["num_frames"], &settings["passes"]], [42, 32, 22, 1]);
}

#[test]
fn a_batch_and_a_film_of_four_read_the_dit_once() {
    let sandbox = Sandbox::new();
    sandbox.write("lines", "{}\n{\"prompt\": \"hen\"}\n{}\n{\"seed\": 3}");
    let read_bytes = |flags: &str| {
        let request = "--model-path model --num-frames 56 --steps 2 --save-latents latents --no-decode --report report";
        sandbox.small(&format!("{request} {flags}")).succeeds();
        let stages = sandbox.report("report")["stages"].as_array().cloned().unwrap();
        ["modulation", "denoise"]
            .map(|name| stages.iter().find(|stage| stage["name"] == name).unwrap()["read_bytes"].as_u64().unwrap())
    };
    let once = read_bytes("");
    assert!(once[1] > 0);
    assert_eq!(read_bytes("--batch lines"), once);
    // A shot that continues another has timesteps of its own, for which the small time embedder is read again.
    let [modulation, denoise] = read_bytes("--film lines");
    assert!(denoise == once[1] && modulation < once[0] + once[0] / 20);
}
