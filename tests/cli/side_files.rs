//! What an output may replace: a file that was named as the output, or one that h3run can show it made.

use super::Sandbox;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

#[test]
fn only_frames_that_h3run_made_and_nobody_has_changed_are_replaced() {
    let sandbox = Sandbox::new();
    sandbox.generate("--save-frames f --num-frames 39").succeeds();
    sandbox.generate("--save-frames f").succeeds();
    assert_eq!(sandbox.list("f").len(), 23);

    let (frame, sound) = (sandbox.read("f/frame-000003.png"), sandbox.read("f/sound.wav"));
    let changed = |bytes: &[u8]| [&bytes[..100], &[!bytes[100]], &bytes[101..]].concat();
    let photo = include_bytes!("../golden/inputs/wide.png").to_vec();
    for (name, bytes) in [
        ("frame-wedding.png", photo.clone()),
        ("frame-000003.png", photo),
        ("frame-000003.png", changed(&frame)),
        ("frame-000099.png", frame),
        ("sound.wav", changed(&sound)),
    ] {
        let path = format!("f/{name}");
        sandbox.write(&path, &bytes);
        sandbox.generate("--save-frames f").fails(2, &["--save-frames f", name]);
        assert!(sandbox.read(&path) == bytes);
        fs::remove_file(sandbox.path(&path)).unwrap();
    }
    sandbox.generate("--save-frames f --image f/frame-000021.png").fails(2, &["--save-frames f", "--image"]);
    assert_eq!(sandbox.list("f").len(), 21);
}

#[test]
fn numbered_side_files_take_their_videos_number_and_replace_nothing() {
    let sandbox = Sandbox::new();
    fs::create_dir(sandbox.path("out")).unwrap();
    sandbox.write("out/l-0003.st", "mine");
    for seeds in ["1-2", "3-4"] {
        sandbox
            .generate(&format!("--seeds {seeds} -o out --save-latents out/l.st --dump out/d --save-frames out/f"))
            .succeeds();
    }
    for (number, seed) in [(1, 1), (2, 2), (4, 3), (5, 4)] {
        let files = [format!("out/h3run-000{number}.mp4"), format!("out/l-000{number}.st")];
        assert!(files.iter().all(|file| sandbox.holds(file, &format!("--seed={seed}"))), "{number}");
        assert!(
            sandbox.path(&format!("out/d-000{number}")).is_file()
                && sandbox.path(&format!("out/f-000{number}")).is_dir()
        );
    }
    assert!(sandbox.list("out").len() == 17 && sandbox.read("out/l-0003.st") == b"mine");

    // Without a video's number they take the next that is free, unless the same latents have one already.
    for flags in ["--seeds 1-2 --no-decode", "--seeds 3-4 -o {seed}.mp4", "--seeds 1-2 --no-decode"] {
        sandbox.generate(&format!("{flags} --save-latents alone/l")).succeeds();
    }
    assert_eq!(sandbox.list("alone"), ["l-0001", "l-0002", "l-0003", "l-0004"]);
    assert!((1..=4).all(|seed| sandbox.holds(&format!("alone/l-000{seed}"), &format!("--seed={seed}"))));
}

#[test]
fn a_numbered_video_keeps_clear_of_a_name_that_another_output_has() {
    let sandbox = Sandbox::new();
    sandbox.write("lines", "{\"prompt\": \"An ant.\"}\n{\"output\": \"out/h3run-0001.mp4\"}");
    sandbox.generate("--batch lines -o out --report out/h3run-0002.mp4").succeeds();
    assert!(sandbox.holds("out/h3run-0003.mp4", "An ant."));
    sandbox
        .generate("--batch lines -o out --report out/h3run-manifest.json")
        .fails(2, &["--report", "keeps that name"]);
}

#[test]
fn the_latents_of_a_scene_replace_only_those_of_a_film() {
    let sandbox = Sandbox::new();
    sandbox.write("film", "{}\n{\"cut\": true}");
    sandbox.generate("--seeds 1,2 --no-decode --save-latents st").succeeds();
    let before = sandbox.read("st-0001");
    sandbox.generate("--film film --no-decode --save-latents st").fails(2, &["st-0001", "not from a film"]);
    assert!(sandbox.read("st-0001") == before);
}

#[test]
fn a_replaced_file_keeps_its_permissions() {
    let sandbox = Sandbox::new();
    let flags = "-o a.mp4 --save-latents st --dump dump --report report --preview p.png --save-frames f";
    sandbox.generate(flags).succeeds();
    let files = ["a.mp4", "st", "dump", "report", "p.png", "f", "f/sound.wav"];
    let modes = [0o600, 0o640, 0o400, 0o664, 0o604, 0o700, 0o660];
    for (file, mode) in files.into_iter().zip(modes) {
        fs::set_permissions(sandbox.path(file), Permissions::from_mode(mode)).unwrap();
    }
    sandbox.generate(&format!("{flags} --seed 7")).succeeds();
    assert!(sandbox.holds("a.mp4", "--seed=7"));
    assert_eq!(files.map(|file| sandbox.path(file).metadata().unwrap().permissions().mode() & 0o777), modes);
}
