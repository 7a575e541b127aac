//! Batches that are left alone: bad lines, kills, closed terminals, and the manifest.

use super::tensors::Dice;
use super::{Run, SMALL, Sandbox, pty};
use ring::digest::{SHA256, digest};
use std::fs::File;
use std::process::{Command, Stdio};
use std::time::Instant;

const MANIFEST: &str = "h3run-manifest.json";

fn batch(flags: &str) -> String {
    format!("--model-path model {SMALL} --batch lines --output out {flags}")
}

fn write_lines(sandbox: &Sandbox, count: usize, bad: &[(usize, &str)]) {
    let line = |number: usize| {
        let own = bad.iter().find(|own| own.0 == number).map(|own| own.1.to_owned());
        own.unwrap_or_else(|| format!(r#"{{"prompt": "take {number}.", "seed": {}}}"#, 100 + number))
    };
    sandbox.write("lines", Vec::from_iter((1..=count).map(line)).join("\n"));
}

/// Checks that the folder holds the manifest's videos and nothing else, and returns their lines.
#[track_caller]
fn lines_made(sandbox: &Sandbox) -> Vec<u64> {
    let (manifest, mut files, mut lines) =
        (sandbox.report(&format!("out/{MANIFEST}")), vec![MANIFEST.to_owned()], vec![]);
    for entry in manifest["takes"].as_array().unwrap() {
        let (name, line) = (entry["file"].as_str().unwrap(), entry["line"].as_u64().unwrap());
        let path = format!("out/{name}");
        assert_eq!(entry["sha256"], hex::encode(digest(&SHA256, &sandbox.read(&path))));
        assert!(entry["seed"] == 100 + line && sandbox.holds(&path, &format!("take {line}.")), "{entry}");
        files.push(name.into());
        lines.push(line);
    }
    files.sort();
    assert_eq!(sandbox.list("out"), files);
    lines.sort_unstable();
    lines
}

#[test]
fn thirty_lines_with_two_bad_and_ten_kills_end_as_28_videos_and_a_true_manifest() {
    let (sandbox, mut dice) = (Sandbox::new(), Dice(16));
    write_lines(&sandbox, 3, &[]);
    let began = Instant::now();
    sandbox.run(&batch("--output timing")).succeeds();
    let three_takes = began.elapsed();
    write_lines(&sandbox, 30, &[(7, "not JSON"), (19, r#"{"prompt": "a", "image": "nowhere.png"}"#)]);
    for _ in 0..10 {
        let mut child =
            sandbox.command(&batch("--keep-going")).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        std::thread::sleep(three_takes.mul_f64(dice.below(2000) as f64 / 1000.0));
        child.kill().and_then(|()| child.wait()).unwrap();
    }
    let run = sandbox.run(&batch("--keep-going")).says(&["line 7", "line 19", "2 of the lines"]);
    assert_eq!((run.status, run.stdout.matches("Output written to").count()), (Some(2), 28));
    assert_eq!(lines_made(&sandbox), Vec::from_iter((1..=30).filter(|line| ![7, 19].contains(line))));
}

#[test]
fn every_bad_line_is_listed_at_once() {
    let sandbox = Sandbox::new();
    sandbox.write("cut.png", &include_bytes!("../golden/inputs/tall.png")[..1000]);
    let long = format!(r#"{{"prompt": "{}"}}"#, "a".repeat(40_000));
    let bad = [
        (2, "{"),
        (3, r#"{"prompt": "a", "width": 100}"#),
        (5, r#"{"seed": 1}"#),
        (6, r#"{"prompt": "a", "image": "cut.png"}"#),
        (7, &long),
        (8, r#"{"prompt": "a", "width": 3840, "height": 2144}"#),
        (9, r#"{"prompt": "a", "seed": "random"}"#),
    ];
    write_lines(&sandbox, 9, &bad);
    let places = Vec::from_iter(bad.iter().map(|(line, _)| format!("\n  --batch lines, line {line}: ")));
    for command in ["", "plan"] {
        let run = sandbox.run(&format!("{command} {}", batch("--memory 600MiB")));
        run.fails(2, &Vec::from_iter(places.iter().map(String::as_str).chain(["7 lines are bad"])));
    }
    assert!(sandbox.list("out").is_empty());
    assert_eq!(sandbox.run(&batch("--memory 600MiB --keep-going")).status, Some(1));
    assert_eq!(lines_made(&sandbox), [1, 4]);
}

#[test]
fn a_finished_batch_makes_only_what_is_new_or_no_longer_its_own() {
    let sandbox = Sandbox::new();
    let run = |flags: &str| {
        let run =
            sandbox.run(&batch(&format!("--output out/{{line}}-{{seed}}.mp4 --report report {flags}"))).succeeds();
        (
            run.stdout.matches("Output written to: out/").count(),
            sandbox.report("report")["pass_seconds"].as_array().unwrap().len(),
        )
    };
    write_lines(&sandbox, 1, &[]);
    assert_eq!([run(""), run("")], [(1, 1), (1, 0)]);
    write_lines(&sandbox, 3, &[]);
    assert_eq!(run(""), (3, 2));
    assert_eq!(sandbox.list("out"), ["1-101.mp4", "2-102.mp4", "3-103.mp4", MANIFEST]);
    sandbox.generate("--output out/2-102.mp4").succeeds();
    assert_eq!(run(""), (3, 1));
    assert_eq!([run("--quality low"), run("--quality low --fresh")], [(3, 3); 2]);
    assert_eq!(lines_made(&sandbox), [1, 2, 3]);

    sandbox.write(&format!("out/{MANIFEST}"), "[");
    sandbox.run(&batch("")).fails(2, &[MANIFEST, "delete it"]);
    for expected in [2, 4] {
        sandbox.generate("--seeds 1-2 --output seeds").succeeds();
        assert_eq!(sandbox.list("seeds").len(), expected, "without --batch, a command always makes new videos");
    }
}

#[test]
fn a_take_that_fails_is_skipped_with_keep_going_and_the_report_says_so() {
    let sandbox = Sandbox::new();
    sandbox.write("wide.png", include_bytes!("../golden/inputs/wide.png"));
    sandbox.plant_nan("model/transformer_ref", "proj_out.bias", 0);
    write_lines(
        &sandbox,
        3,
        &[(2, r#"{"prompt": "a", "reference_image": "wide.png", "reference_image_short_edge": 32}"#)],
    );
    for (flags, made) in [("", vec![1]), ("--keep-going", vec![1, 3])] {
        assert_eq!(sandbox.run(&batch(&format!("--report report {flags}"))).says(&["not finite"]).status, Some(1));
        assert!(sandbox.report("report")["exit_status"] == 1 && sandbox.report("report")["error"].is_string());
        assert_eq!(lines_made(&sandbox), made);
    }
    sandbox.generate("--report report --memory 1MiB").fails(3, &["not enough memory"]);
    assert_eq!(sandbox.report("report")["exit_status"], 3);
    sandbox.generate("--report wide.png --width 33").fails(2, &["33"]);
    assert!(sandbox.read("wide.png").starts_with(b"\x89PNG"), "a refused command replaces nothing but a report");
}

#[test]
fn a_take_whose_name_is_taken_in_mid_run_is_skipped_with_keep_going() {
    let sandbox = Sandbox::new();
    write_lines(&sandbox, 3, &[]);
    let flags = "--model-path model --device cpu --short-edge 32 --num-frames 22 --passes 40 --batch lines -o out";
    let child = sandbox.start(&format!("{flags} --keep-going --dump dumps/{{line}}"));
    std::fs::create_dir_all(sandbox.path("dumps/2")).unwrap();
    let run = Run::from(child.wait_with_output().unwrap()).says(&["dumps/2", "(skipped)"]);
    assert_eq!((run.status, run.stdout.matches("Output written to: out/").count()), (Some(2), 2));
    assert!(sandbox.path("dumps/3").is_file());
}

#[test]
fn a_batch_outlives_its_terminal_and_a_full_standard_output() {
    let sandbox = Sandbox::new();
    write_lines(&sandbox, 3, &[]);
    let (mut child, mut terminal) = pty::spawn(sandbox.command(&batch("")));
    std::io::Read::read_exact(&mut terminal, &mut [0]).unwrap();
    drop(terminal);
    assert!(Command::new("sh").args(["-c", "kill -HUP $0", &child.id().to_string()]).status().unwrap().success());
    assert!(child.wait().unwrap().success());
    assert_eq!(lines_made(&sandbox), [1, 2, 3]);

    write_lines(&sandbox, 5, &[]);
    Run::of(sandbox.command(&batch("")).stdout(File::create("/dev/full").unwrap())).fails(1, &["standard output"]);
    assert_eq!(lines_made(&sandbox), [1, 2, 3, 4, 5]);
}

#[test]
fn a_marker_of_the_first_release_counts_only_for_its_own_video() {
    let sandbox = Sandbox::new();
    let flags = "--model-path model -p fox --device cpu --short-edge 32 --num-frames 22 --passes 40 --seeds 1,2 -o out";
    for (is_own, videos) in [(true, 2), (false, 3)] {
        _ = std::fs::remove_dir_all(sandbox.path("out"));
        let mut child = sandbox.command(flags).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        while !sandbox.path("out/h3run-0001.mp4").exists() {
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        child.kill().and_then(|()| child.wait()).unwrap();
        let marker = sandbox.list("out").into_iter().find(|name| name.ends_with(".done")).unwrap();
        sandbox.write(&format!("out/{marker}"), sandbox.path("out/h3run-0001.mp4").to_str().unwrap());
        if !is_own {
            sandbox.generate("--seed 9 -o out/h3run-0001.mp4").succeeds();
        }
        sandbox.run(flags).succeeds();
        assert_eq!(sandbox.list("out").len(), videos);
    }
}

/// The passes that a batch makes, which are one for each take that it does not find finished.
fn passes_of(sandbox: &Sandbox, flags: &str) -> usize {
    sandbox.run(&batch(&format!("--report report {flags}"))).succeeds();
    sandbox.report("report")["pass_seconds"].as_array().unwrap().len()
}

#[test]
fn another_decoder_makes_a_finished_take_again() {
    let sandbox = Sandbox::new();
    write_lines(&sandbox, 1, &[]);
    assert_eq!(passes_of(&sandbox, "-o out/a.mp4"), 1);
    for (flag, folder, file) in [("--vae", "vae", "shard-0"), ("--audio-vae", "audio_vae", "diffusion_pytorch_model")] {
        let copied =
            Command::new("cp").arg("-r").arg(sandbox.path("model").join(folder)).arg(sandbox.path(folder)).status();
        assert!(copied.unwrap().success());
        let flags = format!("-o out/a.mp4 {flag} {folder}");
        assert_eq!(passes_of(&sandbox, &flags), 0, "a copy is the same decoder");

        let (config_path, shard) = (format!("{folder}/config.json"), format!("{folder}/{file}.safetensors"));
        let (mut config, mut bytes) = (sandbox.report(&config_path), sandbox.read(&shard));
        *bytes.iter_mut().nth_back(3).unwrap() ^= 1;
        sandbox.write(&shard, bytes);
        assert_eq!(passes_of(&sandbox, &flags), 1, "other weights");
        config["latents_mean"][0] = 3.into();
        sandbox.write(&config_path, config.to_string());
        assert_eq!(passes_of(&sandbox, &flags), 1, "other statistics");
        assert_eq!(passes_of(&sandbox, "-o out/a.mp4"), 1, "the first decoder again");
    }
}

#[test]
fn a_finished_take_gets_the_side_files_that_are_asked_for_now_and_keeps_its_number() {
    let sandbox = Sandbox::new();
    write_lines(&sandbox, 2, &[]);
    assert_eq!(passes_of(&sandbox, ""), 2);
    assert_eq!(passes_of(&sandbox, "--save-latents a/l --save-frames a/f"), 2);
    assert_eq!(passes_of(&sandbox, "--save-latents b/l --save-frames b/f"), 0);
    assert_eq!(sandbox.list("b"), ["f-0001", "f-0002", "l-0001", "l-0002"]);
    assert!(sandbox.read("b/l-0002") == sandbox.read("a/l-0002") && sandbox.list("b/f-0002").len() == 23);
    std::fs::remove_file(sandbox.path("b/l-0002")).unwrap();
    assert_eq!(passes_of(&sandbox, "--save-latents b/l --save-frames b/f"), 1);
    assert!(sandbox.read("b/l-0002") == sandbox.read("a/l-0002") && sandbox.list("b").len() == 4);
    assert_eq!(lines_made(&sandbox), [1, 2]);
}

#[test]
fn an_inserted_or_a_moved_line_makes_no_finished_take_again() {
    // Each has the video and the latents of the take that ends up on line 2.
    for (flags, video, latents) in [
        ("--save-latents l", "out/h3run-0002.mp4", "l-0002"),
        ("-o out/{line}.mp4 --save-latents l", "out/2.mp4", "l-0002"),
        ("-o out/{line}/v.mp4 --save-latents {take}.st --save-frames f{line}", "out/2/v.mp4", "2.st"),
    ] {
        let sandbox = Sandbox::new();
        for (prompts, passes) in [("ant bee", 2), ("cat ant bee", 1), ("cat bee ant", 0)] {
            let lines = prompts.split(' ').map(|prompt| format!("{{\"prompt\": \"The {prompt}.\"}}\n"));
            sandbox.write("lines", String::from_iter(lines));
            assert_eq!(passes_of(&sandbox, flags), passes, "{flags}: {prompts}");
        }
        assert!(sandbox.holds(video, "The bee.") && sandbox.holds(latents, "The bee."), "{flags}");
        assert_eq!(passes_of(&sandbox, flags), 0, "{flags}");
    }
}
