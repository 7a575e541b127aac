//! Prompt embeddings and AdaLN tables, cached between runs.

use super::{Run, Sandbox, paths, tensor, with_defaults};
use std::os::unix::fs::PermissionsExt;

const ENTRIES: &str = "cache/h3run/prompts";

/// What a run with the sandbox's own cache gave, and read.
#[derive(PartialEq)]
struct Outcome {
    latents: Vec<f32>,
    text_bytes: u64,
    modulation_bytes: u64,
}

fn run(sandbox: &Sandbox, words: &str) -> Outcome {
    let defaults = "--model-path model --prompt fox --device cpu --height 32 --width 32 --num-frames 22 --passes 2";
    let words = format!("{} --save-latents latents --no-decode --report report", with_defaults(words, defaults));
    Run::of(sandbox.command(&words).env("XDG_CACHE_HOME", sandbox.path("cache"))).succeeds();
    let report = sandbox.report("report");
    let read_by = |names: &[&str]| {
        let stages = report["stages"].as_array().unwrap().iter();
        let own = stages.filter(|stage| names.contains(&stage["name"].as_str().unwrap()));
        own.map(|stage| stage["read_bytes"].as_u64().unwrap()).sum()
    };
    let latents = tensor(&sandbox.read("latents"), "latents").1;
    Outcome { latents, text_bytes: read_by(&["vision", "text"]), modulation_bytes: read_by(&["modulation"]) }
}

#[test]
fn another_seed_reads_neither_the_text_encoder_nor_adaln_and_gives_the_same_bytes() {
    let sandbox = Sandbox::new();
    let (first, uncached) = (run(&sandbox, "--seed 1"), run(&sandbox, "--seed 2 --prompt-cache 0"));
    assert!(
        first.text_bytes > 0
            && (uncached.text_bytes, uncached.modulation_bytes) == (first.text_bytes, first.modulation_bytes)
    );
    let second = run(&sandbox, "--seed 2");
    assert!(second.latents == uncached.latents && second.text_bytes == 0);
    assert!(second.modulation_bytes < first.modulation_bytes);

    let other_prompt = run(&sandbox, "--prompt hen");
    assert!(other_prompt.text_bytes > 0 && other_prompt.modulation_bytes == second.modulation_bytes);
    let other_schedule = run(&sandbox, "--video-shift 2");
    assert!(other_schedule.text_bytes == 0 && other_schedule.modulation_bytes == first.modulation_bytes);
    assert_eq!(sandbox.path(ENTRIES).metadata().unwrap().permissions().mode() & 0o777, 0o700);
}

#[test]
fn nothing_stale_or_damaged_is_taken_from_the_cache() {
    let sandbox = Sandbox::new();
    let input = |name: &str| std::fs::read(paths::in_checkout("tests/golden/inputs").join(name)).unwrap();
    let flip = |file: &str, from_end: usize| {
        let mut bytes = sandbox.read(file);
        let index = bytes.len() - from_end;
        bytes[index] ^= 1;
        sandbox.write(file, bytes);
    };
    let each_entry =
        |change: &dyn Fn(&str)| sandbox.list(ENTRIES).iter().for_each(|name| change(&format!("{ENTRIES}/{name}")));
    let changes: [&dyn Fn(); 5] = [
        &|| sandbox.write("photo.png", input("tall.png")),
        &|| flip("model/text_encoder/shard-1.safetensors", 1000),
        &|| flip("model/transformer/shard-1.safetensors", 1000),
        &|| each_entry(&|file| flip(file, 101)),
        &|| each_entry(&|file| sandbox.write(file, &sandbox.read(file)[..99])),
    ];
    sandbox.write("photo.png", input("wide.png"));
    run(&sandbox, "--image photo.png");
    let cached = run(&sandbox, "--image photo.png");
    assert_eq!(cached.text_bytes, 0);
    for (index, change) in changes.into_iter().enumerate() {
        change();
        let after = run(&sandbox, "--image photo.png");
        assert!(after.text_bytes > 0 || after.modulation_bytes > cached.modulation_bytes, "change {index}");
        assert!(after.latents == run(&sandbox, "--image photo.png --prompt-cache 0").latents, "change {index}");
    }
}

#[test]
fn the_cache_keeps_to_its_size_and_has_no_prompt_that_is_to_leave_no_trace() {
    let sandbox = Sandbox::new();
    run(&sandbox, "--no-metadata");
    let tables = sandbox.list(ENTRIES);
    assert!(run(&sandbox, "--no-metadata --prompt hen").text_bytes > 0 && tables.len() == 1);
    assert_eq!(sandbox.list(ENTRIES), tables);

    let total_bytes =
        || sandbox.list(ENTRIES).iter().map(|name| sandbox.read(&format!("{ENTRIES}/{name}")).len()).sum::<usize>();
    run(&sandbox, "--prompt fox");
    run(&sandbox, "--prompt hen");
    let (bytes_max, limit) = (total_bytes(), format!("--prompt-cache {}B", total_bytes()));
    // The fox was used more recently than the hen, so the owl takes the hen's place.
    for (prompt, is_cached) in [("fox", true), ("owl", false), ("fox", true), ("hen", false)] {
        assert_eq!(run(&sandbox, &format!("{limit} --prompt {prompt}")).text_bytes == 0, is_cached, "{prompt}");
        assert!(total_bytes() <= bytes_max);
    }
}
