//! `--like`, and the tags that it reads.

use super::checks::has_ffmpeg;
use super::edits::{add_media, sandbox};
use super::{Sandbox, tensors};

const SIZE: &str = "--short-edge 32 --seconds 0.9 --device cpu";

/// Makes a video, and then another like it. Their encoded frames and sound must be the same.
#[track_caller]
fn assert_remade(sandbox: &Sandbox, flags: &str) {
    sandbox.run(&format!("{flags} -o first.mp4")).succeeds();
    let said = sandbox.run("--like first.mp4 --device cpu -o second.mp4").succeeds().stderr;
    assert!(!said.contains("differ"), "{said}");
    assert!(sandbox.media_of("first.mp4") == sandbox.media_of("second.mp4"), "{flags}");
}

#[test]
fn like_makes_text_keyframe_reference_lora_and_preset_requests_again() {
    let sandbox = Sandbox::with_base();
    sandbox.write("wide.png", include_bytes!("../golden/inputs/wide.png"));
    sandbox.write("tall.png", include_bytes!("../golden/inputs/tall.png"));
    sandbox.write("prompt", "a\n\"\\b");
    tensors::write(&sandbox.path("style.safetensors"), &super::loras::comfy_lora(), &[]);
    for flags in [
        "--prompt-file prompt --seed random --timesteps 900,400 --video-shift 5.5 --audio-shift 2 --sampler renoise",
        "-p fox --passes 1 --last-image tall.png --aspect 2:1 --fit crop --quality low",
        "-p fox --passes 1 --reference-image wide.png --reference-image tall.png --reference-image-short-edge 32",
        "-p fox --passes 1 --lora style.safetensors --lora-strength 0.7",
        "-p fox --passes 16 --preset fast --sol-min-rows 0",
    ] {
        assert_remade(&sandbox, &format!("--model-path base {SIZE} {flags}"));
        // Saved defaults must not leak into it.
        sandbox.write_config("seed = 3");
    }
}

#[test]
fn like_keeps_the_fit_of_its_own_keyframe_and_not_for_another() {
    let sandbox = Sandbox::new();
    let gradient = |width| image::RgbImage::from_fn(width, 32, |x, y| image::Rgb([7 * x as u8, 8 * y as u8, 0]));
    gradient(36).save(sandbox.path("own.png")).unwrap();
    gradient(35).save(sandbox.path("other.png")).unwrap();
    let request = "--model-path model -p fox --passes 1 --seconds 0.9 --device cpu";
    let assert_like_gives = |changes: &str, expected: &str| {
        sandbox.run(&format!("--like first.mp4 --device cpu {changes} -o second.mp4")).succeeds();
        sandbox.run(&format!("{request} --width 32 --height 32 {expected} -o third.mp4")).succeeds();
        assert!(sandbox.media_of("second.mp4") == sandbox.media_of("third.mp4"), "{changes}");
    };
    // The canvas follows the picture, and rounds it to a square.
    sandbox.run(&format!("{request} --short-edge 32 --image own.png -o first.mp4")).succeeds();
    assert_like_gives("", "--image own.png --fit stretch");
    assert_like_gives("--image other.png", "--image other.png --fit crop");

    // Earlier releases stretched by default, and wrote no fit.
    sandbox.run(&format!("{request} --width 32 --height 32 --image own.png -o first.mp4")).succeeds();
    assert_like_gives("", "--image own.png --fit crop");
    let mut file = sandbox.read("first.mp4");
    let key = file.windows(5).position(|word| word == b"\"fit\"").unwrap();
    file[key + 1] = b'_';
    sandbox.write("first.mp4", file);
    assert_like_gives("", "--image own.png --fit stretch");
}

#[test]
fn like_makes_edits_and_films_again() {
    if !has_ffmpeg() {
        return;
    }
    let sandbox = sandbox();
    add_media(&sandbox);
    sandbox.write("film", "{\"prompt\": \"a\\u0000b\"}\n{\"seed\": 2, \"cut\": true, \"num_frames\": 22}");
    for flags in [
        "--source take.st --redo 0.5:1 --mask mask.png --strength 0.5 --guide -1:mask.png",
        "--continue take.st --num-frames 56 --soundtrack song.wav --film film",
    ] {
        assert_remade(&sandbox, &format!("--model-path model --device cpu -p fox --passes 1 {flags}"));
        _ = std::fs::remove_dir_all(sandbox.path("h3run-shots"));
    }
}

#[test]
fn like_warns_of_a_soundtrack_that_only_decoding_was_given() {
    if !has_ffmpeg() {
        return;
    }
    let sandbox = sandbox();
    add_media(&sandbox);
    let made = format!("--model-path model {SIZE} -p fox --passes 1 --soundtrack song.wav");
    sandbox.run(&format!("{made} --no-decode --save-latents sung.st")).succeeds();
    for (sound, is_new) in [("song.wav", false), ("clip.mov", true)] {
        sandbox.run(&format!("decode sung.st --device cpu --soundtrack {sound} -o {sound}.mp4")).succeeds();
        assert!(sandbox.holds(&format!("{sound}.mp4"), &format!(r#""soundtrack":"{sound}""#)));
        let said = sandbox.run(&format!("plan --like {sound}.mp4 --device cpu")).succeeds().stderr;
        assert_eq!(said.contains("only when it was decoded"), is_new, "{said}");
    }
}

#[test]
fn flags_override_the_tags_and_files_are_found_beside_the_video() {
    let sandbox = sandbox();
    let first = format!("--model-path model {SIZE} -p fox --passes 1 --image mask.png");
    sandbox.run(&format!("{first} -o shared/a.mp4")).succeeds();
    sandbox.run(&format!("{first} --seed 4 --num-frames 39 --dump expected").replace("--seconds 0.9", "")).succeeds();
    std::fs::rename(sandbox.path("mask.png"), sandbox.path("shared/mask.png")).unwrap();
    let like = |flags: &str| sandbox.run(&format!("--like shared/a.mp4 --device cpu {flags}"));
    like("--seed 4 --seconds 1.6 --dump actual").succeeds().says(&["--image shared/mask.png"]);
    assert!(sandbox.read("actual") == sandbox.read("expected") && !sandbox.holds("outputs/h3run-0002.mp4", "shared"));

    sandbox.write("shared/mask.png", include_bytes!("../golden/inputs/wide.png"));
    let mut shard = sandbox.read("model/transformer/shard-0.safetensors");
    *shard.iter_mut().nth_back(3).unwrap() ^= 1;
    sandbox.write("model/transformer/shard-0.safetensors", shard);
    like("").succeeds().says(&["warning: shared/mask.png differs", "warning: the weights of --transformer differ"]);

    std::fs::rename(sandbox.path("model"), sandbox.path("moved")).unwrap();
    like("").fails(2, &["--like", "--model-path model", "give --model-path"]);
    std::fs::remove_file(sandbox.path("shared/mask.png")).unwrap();
    like("--model-path moved").fails(2, &["--like", "mask.png", "give --image"]);
}

#[test]
fn older_tags_give_what_they_hold_and_no_metadata_leaves_none() {
    let sandbox = sandbox();
    let flags = format!("--model-path model {SIZE} -p secret --seed 3 --passes 3 --video-shift 4 --image mask.png");
    sandbox.run(&format!("{flags} -o new.mp4 --dump expected")).succeeds();
    let mut old = sandbox.read("new.mp4");
    // The first release wrote the same tags, but had a key for the model, and no flags.
    let (now, then) = (br#""run_flags":["--model-path=model"]"#, r#""model":"model""#);
    let at = old.windows(now.len()).position(|word| word == now).unwrap();
    old[at..at + now.len()].copy_from_slice(format!("{then:width$}", width = now.len()).as_bytes());
    while let Some(at) = old.windows(6).position(|word| word == b"flags\"") {
        old[at] = b'_';
    }
    sandbox.write("old.mp4", old);
    sandbox.run("--like old.mp4 --device cpu --image mask.png --dump actual").succeeds();
    assert!(sandbox.read("actual") == sandbox.read("expected"));
    sandbox.run("plan --like old.mp4").succeeds().says(&["warning: the video was made from mask.png"]);

    sandbox.run(&format!("{flags} -o bare.mp4 --no-metadata")).succeeds();
    assert!(["secret", "seed", "mask.png"].iter().all(|text| !sandbox.holds("bare.mp4", text)));
    sandbox.run("--like bare.mp4").fails(2, &["bare.mp4", "no settings"]);
    sandbox.run("--like mask.png").fails(2, &["mask.png", "holds no graph"]);

    // Tags cannot choose where anything is written.
    let mut hostile = sandbox.read("new.mp4");
    let at = hostile.windows(10).position(|word| word == b"--passes=3").unwrap();
    hostile[at..at + 10].copy_from_slice(b"--output=3");
    sandbox.write("hostile.mp4", hostile);
    sandbox.run("--like hostile.mp4").fails(2, &["--output=3"]);
}

#[test]
fn another_short_edge_keeps_the_shape() {
    let sandbox = Sandbox::new();
    image::RgbImage::new(50, 70).save(sandbox.path("tall.png")).unwrap();
    sandbox.write("film", "{}\n{\"cut\": true}");
    let canvas = |flags: &str| {
        let plan = sandbox.json(&format!("plan --model-path model --device cpu {flags}"));
        plan["request"].as_str().unwrap().split(',').next().unwrap().to_owned()
    };
    for (size, same_shape) in [
        ("--aspect 9:16 --short-edge 32", "--aspect 9:16"),
        ("--aspect 5:7 --short-edge 32 --film film", "--aspect 5:7"),
        ("--image tall.png --short-edge 32", "--image tall.png"),
        ("--width 64 --height 96", "--aspect 2:3"),
        ("--short-edge 32", ""),
    ] {
        sandbox
            .run(&format!("--model-path model --device cpu -p a --passes 1 --seconds 0.9 {size} -o a.mp4"))
            .succeeds();
        assert_eq!(
            canvas("--like a.mp4 --short-edge 320"),
            canvas(&format!("{same_shape} --short-edge 320")),
            "{size}"
        );
    }
    assert_eq!(canvas("--like a.mp4 --short-edge 320 --aspect 1:1"), "320x320");
}

#[test]
fn files_are_found_in_subfolders_by_their_contents_even_if_they_share_a_name() {
    let sandbox = Sandbox::empty();
    for folder in ["photos/2024", "photos/2025", "weights"] {
        std::fs::create_dir_all(sandbox.path(folder)).unwrap();
    }
    std::os::unix::fs::symlink(tensors::model(), sandbox.path("weights/h3")).unwrap();
    tensors::write(&sandbox.path("weights/style.safetensors"), &super::loras::comfy_lora(), &[]);
    sandbox.write("photos/2024/a.png", include_bytes!("../golden/inputs/wide.png"));
    sandbox.write("photos/2025/a.png", include_bytes!("../golden/inputs/tall.png"));
    sandbox.write("a.png", include_bytes!("../golden/inputs/mask.png"));
    let weights = "--model-path weights/h3 --lora weights/style.safetensors";
    for pictures in ["--image photos/2025/a.png", "--image photos/2025/a.png --last-image photos/2024/a.png"] {
        assert_remade(&sandbox, &format!("{weights} {SIZE} -p fox --passes 1 {pictures}"));
        assert!(!sandbox.holds("first.mp4", "photos"));
    }
}

#[test]
fn escapes_in_a_videos_tags_never_reach_the_terminal() {
    let sandbox = Sandbox::new();
    let (escapes, picture) = ("\x1b]0;title\x07\u{9b}2J\r\u{202e}", "a\x1b[31m.png");
    sandbox.write("prompt", format!("<Picture 7{escapes}> says <d>[{escapes}] hi").replace('\r', ""));
    sandbox.write(picture, include_bytes!("../golden/inputs/wide.png"));
    sandbox
        .run(&format!("--model-path model {SIZE} --passes 1 --prompt-file prompt --image {picture} -o a.mp4"))
        .succeeds();
    let mut said = Vec::new();
    for command in ["prompt", "plan", "plan --progress json"] {
        said.push(sandbox.run(&format!("{command} --like a.mp4 --device cpu")).succeeds());
    }
    std::fs::remove_file(sandbox.path(picture)).unwrap();
    said.push(sandbox.run("--like a.mp4"));
    for run in said {
        let text = run.stdout + &run.stderr;
        assert!(text.contains("[31m.png") && !text.contains(['\x1b', '\x07', '\u{9b}', '\u{202e}']), "{text:?}");
    }
}
