//! Sources, soundtracks, guides and re-noising. `golden.rs` checks the values of a source, a guide and re-noising.

use super::checks::{assert_close, has_ffmpeg};
use super::{Sandbox, assert_dumps_close, tensor, with_defaults};
use image::{GrayImage, Luma};

const RUN: &str = "--model-path model --prompt fox --device cpu --passes 2";

/// With `take.st`, the latents of 64x32x39, and `mask.png`, which is white in one pixel of its right half.
pub fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    run(&sandbox, "--width 64 --height 32 --num-frames 39 --seed 9 --save-latents take.st --no-decode");
    GrayImage::from_fn(64, 32, |x, y| Luma([if (x, y) == (40, 5) { 128 } else { 127 }]))
        .save(sandbox.path("mask.png"))
        .unwrap();
    sandbox
}

/// Adds `clip.mov`, of 64x32 and 50 frames with a tone, `silent.mov`, and `song.wav`, a sweep of 3 s at 44.1 kHz.
pub fn add_media(sandbox: &Sandbox) {
    let picture = "-f lavfi -i testsrc2=s=64x32:r=24:d=2.08";
    sandbox.tool("ffmpeg", &format!("{picture} -f lavfi -i sine=r=32000:d=2.08 -c:v png -c:a pcm_s16le clip.mov"));
    sandbox.tool("ffmpeg", &format!("{picture} -c:v png silent.mov"));
    sandbox.tool("ffmpeg", "-f lavfi -i aevalsrc=0.4*sin(2*PI*200*t*(1+t)):s=44100:d=3 song.wav");
}

pub fn run(sandbox: &Sandbox, flags: &str) -> super::Run {
    sandbox.run(&with_defaults(flags, RUN)).succeeds()
}

/// For each step in time of the video and of the audio, whether the two files differ there.
fn changed_times(sandbox: &Sandbox, files: [&str; 2]) -> [Vec<usize>; 2] {
    [("latents", 1), ("audio_latents", 2)].map(|(name, axis)| {
        let [(shape, a), (_, b)] = files.map(|file| tensor(&sandbox.read(file), name));
        let step: usize = shape[axis + 1..].iter().product();
        let differs = |time: &usize| (0..a.len()).any(|at| at / step % shape[axis] == *time && a[at] != b[at]);
        (0..shape[axis]).filter(differs).collect()
    })
}

#[test]
fn kept_latents_end_exactly_as_they_were_with_every_sampler() {
    let sandbox = sandbox();
    let edit = |flags: &str| {
        run(&sandbox, &format!("--source take.st {flags} --save-latents new.st --no-decode"));
        changed_times(&sandbox, ["take.st", "new.st"])
    };
    for sampler in ["euler", "res_multistep", "renoise --full-every 2 --exact-passes 0"] {
        let changed = edit(&format!("--redo 0.5:1 --passes 4 --sampler {sampler}"));
        assert_eq!(changed, [Vec::from_iter(3..8), Vec::from_iter(20..40)], "{sampler}");
    }
    assert_eq!(edit("--keep video --redo 1.5:"), [vec![], Vec::from_iter(60..65)]);
    assert_eq!(edit("--keep audio --mask mask.png --strength 0.5"), [Vec::from_iter(0..12), vec![]]);
    let [old, new] = ["take.st", "new.st"].map(|file| tensor(&sandbox.read(file), "latents").1);
    assert!((0..old.len()).all(|at| (old[at] == new[at]) == (at % 4 < 2)), "only the right half is redone");
}

#[test]
fn an_envelope_refuses_kept_latents_by_name() {
    let sandbox = sandbox();
    sandbox.write("mine.toml", super::planning::ENVELOPE);
    let run = sandbox.run(&format!("{RUN} --source take.st --keep audio --plan mine.toml"));
    run.fails(3, &["--plan mine.toml", "no room for the latents", "leave --plan out"]);
}

#[test]
fn a_weak_strength_stays_near_its_source_and_names_its_sigma() {
    let sandbox = sandbox();
    run(&sandbox, "--source take.st --strength 0.25 --no-decode --save-latents a").says(&["sigma 0.80", "0.50"]);
    run(&sandbox, "--source take.st --strength 1 --no-decode --save-latents c").says(&["warning: at this --strength"]);
    run(&sandbox, "--source take.st --strength 0.001 --no-decode --save-latents b");
    let [old, new] = ["take.st", "b"].map(|file| tensor(&sandbox.read(file), "latents").1);
    assert_close("latents", &new, &old, 0.03);
}

#[test]
fn latents_of_another_size_are_the_same_source_as_their_decoded_frames() {
    if !has_ffmpeg() {
        return;
    }
    let sandbox = sandbox();
    sandbox.run("decode take.st --device cpu --dump small").succeeds();
    sandbox.write("raw", Vec::from_iter(tensor(&sandbox.read("small"), "video").1.iter().map(|&level| level as u8)));
    sandbox.tool("ffmpeg", "-f rawvideo -pix_fmt rgb24 -s 64x32 -r 24 -i raw -c:v png small.mov");
    let enlarged = |source: &str| {
        let flags = "--width 128 --height 64 --keep video --passes 1 --no-decode --save-latents big";
        run(&sandbox, &format!("--source {source} {flags}")).says(&["is scaled to 128x64"]);
        tensor(&sandbox.read("big"), "latents")
    };
    let (from_latents, from_frames) = (enlarged("take.st"), enlarged("small.mov"));
    assert_eq!(from_latents.0, [24, 12, 4, 8]);
    assert_close("latents", &from_latents.1, &from_frames.1, 1e-6);
}

#[test]
fn the_mp4_carries_the_soundtrack_itself_and_the_picture_depends_on_it() {
    if !has_ffmpeg() {
        return;
    }
    let sandbox = sandbox();
    add_media(&sandbox);
    let flags = "--width 64 --height 32 --num-frames 39 --seed 9";
    run(&sandbox, &format!("{flags} --soundtrack song.wav --output a.mp4 --save-latents a.st"))
        .says(&["the sound of song.wav is cut to its first 1.62 s", "song.wav itself goes into the MP4 alone"]);
    assert_close("sound", &sandbox.sound_of("a.mp4")[..51_000], &sandbox.sound_of("song.wav")[..51_000], 0.02);
    assert_eq!(
        sandbox.tool("ffprobe", "-show_entries stream=sample_rate -of csv=p=0 -select_streams a a.mp4"),
        b"44100\n"
    );
    assert_eq!(changed_times(&sandbox, ["take.st", "a.st"])[0].len(), 12);
    sandbox.run("decode a.st --device cpu --soundtrack song.wav --output b.mp4").succeeds();
    assert!(sandbox.read("a.mp4") == sandbox.read("b.mp4"));
}

#[test]
fn guides_count_from_either_end_and_mix_with_references() {
    let sandbox = sandbox();
    let dump = |flags: &str| sandbox.dump(&format!("--model-path model {flags}")).0;
    let (last, plain) = (dump("--guide -1:mask.png"), dump(""));
    assert!(last == dump("--guide=21:mask.png") && last != dump("--guide 20:mask.png") && last != plain);
    assert_eq!(tensor(&last, "token_ids"), tensor(&plain, "token_ids"), "the text encoder sees no guide");
    let reference = "--reference-image mask.png --reference-image-short-edge 32";
    assert!(dump(&format!("{reference} --guide 3:mask.png")) != dump(reference));
}

#[test]
fn every_input_that_is_cut_is_reported() {
    if !has_ffmpeg() {
        return;
    }
    let sandbox = sandbox();
    add_media(&sandbox);
    for (flags, said) in [
        (
            "--num-frames 22 --reference-video clip.mov",
            "clip.mov is cut to its first 22 frames (0.92 s), since the video",
        ),
        ("--num-frames 56 --reference-video clip.mov", "clip.mov is cut to its first 39 frames (1.62 s), since H3"),
        ("--num-frames 22 --reference-image mask.png --reference-audio song.wav", "song.wav is cut to its first 0.92"),
        ("--num-frames 56 --guide 1:clip.mov", "clip.mov is cut to its first 39 frames"),
        ("--num-frames 56 --guide 24:song.wav", "song.wav is cut to its first 1.3"),
        ("--source clip.mov --keep video --num-frames 39", "clip.mov is cut to its first 39 frames"),
        ("--source clip.mov --keep video --num-frames 56", "its last frame is held for 6 more"),
        ("--soundtrack song.wav", "song.wav ends after 3.00 s"),
    ] {
        let size = "--short-edge 32 --reference-image-short-edge 32";
        sandbox.run(&format!("plan {RUN} {size} {flags}")).succeeds().says(&[said]);
    }
}

#[test]
fn an_edit_that_cannot_be_made_is_refused_by_name_in_a_plan_too() {
    if !has_ffmpeg() {
        return;
    }
    let sandbox = sandbox();
    add_media(&sandbox);
    GrayImage::new(8, 8).save(sandbox.path("black.png")).unwrap();
    sandbox.write("short.st", &sandbox.read("take.st")[..5000]);
    sandbox.small("--model-path model --no-decode --save-latents 22.st").succeeds();
    for (flags, fragments) in [
        ("--strength 0.5", ["--strength", "add --source"]),
        ("--source take.st", ["--source", "would be ignored"]),
        ("--source take.st --strength 0", ["--strength", "redo nothing"]),
        ("--source take.st --redo 1:1", ["--redo", "redo nothing"]),
        ("--source take.st --redo 9:10", ["--redo", "redo nothing"]),
        ("--source take.st --mask black.png", ["black.png", "redo nothing"]),
        ("--source take.st --mask mask.png --keep video", ["--mask", "redo nothing"]),
        ("--source take.st --keep video --soundtrack song.wav", ["--keep and --soundtrack", "redo nothing"]),
        ("--source take.st --keep audio --soundtrack song.wav", ["--keep audio", "--soundtrack"]),
        ("--source silent.mov --keep audio", ["--keep audio", "no sound"]),
        ("--source take.st --keep video --num-frames 56", ["take.st", "only 39 of the video's 56"]),
        ("--source mask.png --strength 0.5", ["mask.png", "--image"]),
        ("--source short.st --strength 0.5", ["short.st", "cut short"]),
        ("--source take.st --keep video --save-latents take.st", ["take.st", "would also replace"]),
        ("--soundtrack silent.mov", ["--soundtrack", "no sound"]),
        ("--guide 124:mask.png", ["--guide 124", "past the end"]),
        ("--guide -125:mask.png", ["before the start", "from -124 to -1"]),
        ("--guide 100:clip.mov", ["clip.mov", "past the end"]),
        ("--guide mask.png", ["--guide", "FRAME:FILE"]),
        ("--continue 22.st", ["22.st", "only 22 of the 39 frames"]),
        ("--continue take.st --num-frames 39", ["--num-frames", "at least 56"]),
        ("--continue take.st --width 96", ["--continue", "64x32"]),
        ("--continue take.st --image mask.png", ["--image", "--guide"]),
    ] {
        for command in ["", "plan"] {
            sandbox.run(&format!("{command} {RUN} {flags}")).fails(2, &fragments);
        }
    }
    assert!(sandbox.list("outputs").is_empty());
}

#[test]
fn edits_in_a_batch_equal_those_made_alone_and_resume_to_the_same_bytes() {
    let sandbox = sandbox();
    let lines = [
        r#"{"source": "take.st", "redo": "0.5:1", "strength": 0.5, "guide": ["-1:mask.png"], "sampler": "renoise"}"#,
        r#"{"continue": "take.st", "num_frames": 56}"#,
    ];
    sandbox.write("lines", lines.join("\n"));
    run(&sandbox, "--batch lines --dump d");
    let edit = "--source take.st --redo 0.5:1 --strength 0.5 --guide -1:mask.png --sampler renoise";
    for (flags, dump) in [(edit, "d-0001"), ("--continue take.st --num-frames 56", "d-0002")] {
        run(&sandbox, &format!("{flags} --dump alone"));
        assert!(sandbox.read("alone") == sandbox.read(dump), "{flags}");
    }

    let long = with_defaults(&format!("{edit} --passes 60 --dump out/dump --output out"), RUN);
    sandbox.run(&long).succeeds();
    let whole = sandbox.read("out/dump");
    sandbox.stop(&long, "TERM").fails(130, &["interrupted"]);
    assert!(sandbox.resumed_at_pass(&long).0 > 0 && sandbox.read("out/dump") == whole);
}

#[test]
fn only_quantised_matmuls_let_a_source_be_encoded_in_f16() {
    if !has_ffmpeg() {
        return;
    }
    let sandbox = Sandbox::empty();
    add_media(&sandbox);
    for (flags, is_f32) in [("", true), ("--linear bf16", true), ("--linear int8", false), ("--preset draft", false)] {
        let plan = sandbox.run(&format!("plan --device cuda --source clip.mov --keep video {flags}")).succeeds().stdout;
        assert_eq!(["convolution_f32", "convolution_f16"].map(|work| plan.contains(work)), [is_f32, !is_f32]);
    }
}

#[test]
fn cuda_a_kept_clip_is_encoded_as_exactly_as_on_the_cpu() {
    let sandbox = sandbox();
    if !sandbox.has_gpu() || !has_ffmpeg() {
        return;
    }
    add_media(&sandbox);
    // The guide goes through the same weights in f16.
    let flags = "--source clip.mov --short-edge 32 --num-frames 22 --guide 3:mask.png --passes 1";
    for (stream, name) in [("video", "latents"), ("audio", "audio_latents")] {
        let [on_gpu, on_cpu] = ["cuda", "cpu"].map(|device| {
            run(&sandbox, &format!("{flags} --keep {stream} --device {device} --no-decode --save-latents st"));
            tensor(&sandbox.read("st"), name).1
        });
        assert_close(name, &on_gpu, &on_cpu, 1.5e-4);
    }
}

#[test]
fn cuda_an_edit_matches_the_cpu() {
    let sandbox = sandbox();
    if !sandbox.has_gpu() {
        return;
    }
    let flags = "--continue take.st --num-frames 56 --sampler renoise --dump dump";
    let [on_gpu, on_cpu] = ["cuda", "cpu"].map(|device| {
        run(&sandbox, &format!("{flags} --device {device}"));
        sandbox.read("dump")
    });
    assert_dumps_close(&on_gpu, &on_cpu, 2e-2);
}
