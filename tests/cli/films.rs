//! `--continue` and `--film`.

use super::checks::{assert_close, has_ffmpeg};
use super::edits::{add_media, run, sandbox};
use super::tensors::Dice;
use super::{Run, Sandbox, paths, tensor};
use std::process::{Command, Stdio};
use std::time::Instant;

const SIZE: &str = "--width 32 --height 32 --num-frames 56";

fn write_film(sandbox: &Sandbox, lines: &[&str]) {
    sandbox.write("film", Vec::from_iter(lines.iter().map(|fields| format!("{{{fields}}}"))).join("\n"));
}

fn passes_run(sandbox: &Sandbox) -> usize {
    sandbox.report("report")["pass_seconds"].as_array().unwrap().len()
}

#[test]
fn a_film_of_two_shots_is_one_run_and_then_continue() {
    let sandbox = Sandbox::new();
    write_film(&sandbox, &[r#""prompt": "a""#, r#""prompt": "b", "seed": 3, "num_frames": 73"#]);
    run(&sandbox, &format!("{SIZE} --film film --dump whole --save-latents whole.st --output film.mp4"));
    run(&sandbox, &format!("{SIZE} --prompt a --dump first"));
    run(&sandbox, "--prompt b --seed 3 --num-frames 73 --continue first --dump second");
    assert!(sandbox.read("whole") == sandbox.read("second"));

    let [(_, first), (shape, whole)] = ["first", "whole.st"].map(|file| tensor(&sandbox.read(file), "latents"));
    assert_eq!(shape, [24, 27, 2, 2]);
    assert!(first.chunks(17 * 4).zip(whole.chunks(27 * 4)).all(|(old, joined)| joined.starts_with(old)));
    sandbox.run("decode whole.st --device cpu --output again.mp4").succeeds();
    assert!(sandbox.read("again.mp4") == sandbox.read("film.mp4"));
}

#[test]
fn decoding_in_segments_and_windows_gives_the_bytes_of_decoding_whole() {
    let sandbox = Sandbox::new();
    sandbox.add_light_decoder();
    for decoder in ["full", "light"] {
        let flags = format!("--decoder {decoder} --device cpu");
        run(&sandbox, &format!("{flags} --width 32 --height 32 --num-frames 294 --passes 1 --dump whole"));
        sandbox.run(&format!("decode whole --model-path model {flags} --dump parts")).succeeds();
        for name in ["video", "audio"] {
            assert!(tensor(&sandbox.read("parts"), name) == tensor(&sandbox.read("whole"), name), "{decoder} {name}");
        }
    }
}

#[test]
fn a_film_that_is_killed_ten_times_ends_as_an_unbroken_one() {
    let (sandbox, mut dice) = (Sandbox::new(), Dice(15));
    write_film(&sandbox, &["", r#""sampler": "renoise""#, r#""cut": true"#, r#""sampler": "res_multistep""#]);
    let flags = format!("--model-path model --prompt fox --device cpu {SIZE} --passes 12 --film film --output");
    let began = Instant::now();
    sandbox.run(&format!("{flags} whole/film.mp4")).succeeds();
    let (took, mut resumed) = (began.elapsed(), 0);
    for _ in 0..10 {
        let mut command = sandbox.command(&format!("{flags} out/film.mp4"));
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        std::thread::sleep(took.mul_f64(dice.below(400) as f64 / 1000.0));
        child.kill().unwrap();
        let said = Run::from(child.wait_with_output().unwrap()).stderr;
        assert!(!said.contains("damaged") && !said.contains("error"), "{said}");
        resumed += usize::from(said.contains("Resuming") || said.contains("made by an earlier run"));
    }
    sandbox.run(&format!("{flags} out/film.mp4")).succeeds();
    assert!(resumed > 0 && sandbox.read("out/film.mp4") == sandbox.read("whole/film.mp4"));
    assert_eq!(sandbox.list("out"), ["film.mp4", "h3run-shots"]);
}

#[test]
fn changing_a_shot_redoes_only_what_follows_from_it_and_the_text_encoder_is_read_once() {
    let sandbox = sandbox();
    let with_reference = r#""reference_image": "mask.png", "reference_image_short_edge": 32"#;
    let make = |second: &str, more: &str| {
        write_film(&sandbox, &["", second, with_reference, r#""cut": true, "seed": 1"#]);
        run(&sandbox, &format!("{SIZE} --film film --report report --no-decode --save-latents st {more}"))
    };
    assert!(make(r#""prompt": "a""#, "").stdout.contains("st-0002"));
    let text_bytes = |sandbox: &Sandbox| {
        let stages = sandbox.report("report")["stages"].as_array().unwrap().clone();
        stages.iter().find(|stage| stage["name"] == "text").unwrap()["read_bytes"].as_f64().unwrap()
    };
    let (of_film, last_scene) = (text_bytes(&sandbox), tensor(&sandbox.read("st-0002"), "latents"));
    assert_eq!(passes_run(&sandbox), 8);
    make(r#""prompt": "b""#, "").says(&["line 1: seed 0, made by an earlier", "line 4: seed 1, made by an earlier"]);
    assert!(passes_run(&sandbox) == 4 && tensor(&sandbox.read("st-0002"), "latents") == last_scene);
    make(r#""prompt": "b""#, "--fresh");
    assert_eq!(passes_run(&sandbox), 8);

    run(&sandbox, &format!("{SIZE} --seed 1 --report report --no-decode --save-latents alone"));
    assert!(tensor(&sandbox.read("alone"), "latents") == last_scene);
    assert!(of_film < 1.1 * text_bytes(&sandbox));
}

#[test]
fn a_continued_clip_comes_first_with_its_own_picture_and_sound() {
    if !has_ffmpeg() {
        return;
    }
    let sandbox = sandbox();
    add_media(&sandbox);
    run(&sandbox, "--continue clip.mov --num-frames 56 --output longer.mp4 --dump dump");
    let (old, new, frame) = (sandbox.frames_of("clip.mov"), sandbox.frames_of("longer.mp4"), 64 * 32 * 3);
    assert_eq!([old.len(), new.len()], [50 * frame, 67 * frame]);
    assert_close("the clip's frames", &new[..old.len()], &old, 0.2);
    let sound = sandbox.sound_of("longer.mp4");
    assert_close("the clip's sound", &sound[..66_000], &sandbox.sound_of("clip.mov")[..66_000], 0.02);
    let decoded = tensor(&sandbox.read("dump"), "audio").1;
    assert_close("the new sound", &sound[66_667..88_000], &decoded[52_000..73_333], 0.5);

    // Only its end is encoded.
    sandbox.tool("ffmpeg", "-i silent.mov -vf trim=start_frame=11,setpts=PTS-STARTPTS -c:v png end.mov");
    let [whole, end] = ["silent.mov", "end.mov"].map(|clip| {
        run(&sandbox, &format!("--continue {clip} --num-frames 56 --no-decode --save-latents st"));
        tensor(&sandbox.read("st"), "latents")
    });
    assert!(whole == end);
}

#[test]
fn sound_and_picture_stay_together_over_many_shots_and_a_soundtrack_runs_through_them() {
    if !has_ffmpeg() {
        return;
    }
    let sandbox = sandbox();
    add_media(&sandbox);
    // Each shot adds 28 1/3 audio latents, so rounding each on its own would lose 8 ms a shot.
    write_film(&sandbox, &[""; 7]);
    run(&sandbox, &format!("{SIZE} --passes 1 --film film --no-decode --save-latents st"));
    let shapes = ["latents", "audio_latents"].map(|name| tensor(&sandbox.read("st"), name).0);
    assert_eq!(shapes, [vec![24, 47, 2, 2], vec![2, 32, 263]]);

    write_film(&sandbox, &[r#""num_frames": 39"#, "", r#""cut": true, "num_frames": 22"#]);
    run(&sandbox, &format!("{SIZE} --passes 1 --film film --soundtrack song.wav --output f.mp4"));
    assert_close("sound", &sandbox.sound_of("f.mp4")[..95_000], &sandbox.sound_of("song.wav")[..95_000], 0.02);
}

#[test]
fn a_soundtrack_is_encoded_across_seams_and_cuts_and_a_new_last_shot_redoes_no_other() {
    if !has_ffmpeg() {
        return;
    }
    let sandbox = Sandbox::new();
    sandbox.tool("ffmpeg", "-f lavfi -i anoisesrc=d=6:r=32000:a=0.3:seed=1,lowpass=3000 song.wav");
    let flags = "--width 32 --height 32 --passes 1 --soundtrack song.wav --no-decode --report report --save-latents";
    run(&sandbox, &format!("{flags} whole --num-frames 141"));
    // The cut is at frame 90, which is latent 150.
    let lines = [r#""num_frames": 56"#, r#""num_frames": 73"#, r#""cut": true, "num_frames": 22"#];
    for count in [2, 3] {
        write_film(&sandbox, &lines[..count]);
        run(&sandbox, &format!("{flags} st --film film"));
    }
    assert_eq!(passes_run(&sandbox), 1);
    let at = |file: &str, latent: usize| {
        let (shape, values) = tensor(&sandbox.read(file), "audio_latents");
        Vec::from_iter(values.chunks(shape[2]).map(|plane| plane[latent]))
    };
    assert_close("before the seam", &at("st-0001", 92), &at("whole", 92), 1e-4);
    assert_close("before the cut", &at("st-0001", 149), &at("whole", 149), 1e-4);
    // The encoder's attention has less of the past to look at.
    assert_close("after the cut", &at("st-0002", 0), &at("whole", 150), 0.02);
}

#[test]
fn the_sound_that_a_continued_clip_lacks_is_generated() {
    if !has_ffmpeg() {
        return;
    }
    let sandbox = Sandbox::new();
    let picture = "-f lavfi -i testsrc2=s=32x32:r=24:d=2";
    // The clip has 64,000 samples, and the new shot begins at 12,000.
    for (name, sound, end) in [
        ("early.mp4", "-f lavfi -i sine=r=32000:d=1.7 -c:a aac", 54_400),
        ("earlier.mov", "-f lavfi -i sine=r=32000:d=0.2 -c:a pcm_s16le", 12_640),
        ("silent.mp4", "", 12_640),
    ] {
        sandbox.tool("ffmpeg", &format!("{picture} {sound} -c:v mpeg4 {name}"));
        let flags = format!("--continue {name} --num-frames 56 --passes 1 --dump dump --save-frames {name}.frames");
        run(&sandbox, &flags).says(&["sound is generated"]);
        let (heard, dump) = (sandbox.sound_of(&format!("{name}.frames/sound.wav")), sandbox.read("dump"));
        assert_close(name, &heard[end..70_000], &tensor(&dump, "audio").1[end - 12_000..58_000], 1e-3);
        if !sound.is_empty() {
            let own_end = if end > 50_000 { end - 640 } else { 6400 };
            assert_close(name, &heard[..own_end], &sandbox.sound_of(name)[..own_end], 1e-3);
        }

        // Latents that are kept do not depend on the seed.
        run(&sandbox, &format!("--continue {name} --num-frames 56 --passes 1 --seed 1 --no-decode --save-latents st"));
        let [first, second] = [dump, sandbox.read("st")].map(|file| tensor(&file, "audio_latents").1);
        assert_eq!(first.iter().zip(second).position(|(a, b)| *a != b), Some((end - 12_000) / 800), "{name}");
    }
}

#[test]
fn a_film_of_twenty_shots_at_768p_needs_the_memory_of_one_of_two() {
    let sandbox = Sandbox::empty();
    let [short, long] = [2, 20].map(|shots| {
        write_film(&sandbox, &vec![r#""prompt": "A fox in the snow.""#; shots]);
        sandbox.json("plan --film film --device cuda --passes 4 --memory 4GiB")
    });
    let ratio = |key: &str| long[key].as_f64().unwrap() / short[key].as_f64().unwrap();
    assert!(["arena_bytes", "allowance_bytes", "smallest_budget_bytes"].iter().all(|key| ratio(key) < 1.02));
    assert_eq!(long["estimate"]["pass_seconds"].as_array().unwrap().len(), 80);
}

#[test]
fn a_film_that_cannot_be_made_is_refused_with_its_line() {
    let sandbox = sandbox();
    for (lines, flags, fragments) in [
        (["", r#""width": 64"#], "", ["line 2", "another canvas"]),
        (["", r#""num_frames": 39"#], "", ["line 2", "add nothing"]),
        ([r#""num_frames": 22"#, ""], "", ["line 2", "fewer than the 39"]),
        (["", r#""image": "mask.png""#], "", ["line 2", r#""cut": true"#]),
        (["", r#""output": "a.mp4""#], "", ["line 2", "no key \"output\""]),
        (["", r#""continue": "take.st""#], "", ["line 2", "--continue"]),
        (["", r#""cut": true"#], "--dump d", ["--dump", "cuts"]),
        (["", ""], "--guide 0:mask.png", ["--guide", "that shot's line"]),
        (["", ""], "--batch film", ["--film", "--batch"]),
    ] {
        write_film(&sandbox, &lines);
        sandbox.run(&format!("--model-path model --prompt a {SIZE} --film film {flags}")).fails(2, &fragments);
    }
}

#[test]
fn the_commands_of_the_page_on_films_work() {
    if !has_ffmpeg() {
        return;
    }
    let sandbox = sandbox();
    add_media(&sandbox);
    sandbox.write("keeper.png", sandbox.read("mask.png"));
    sandbox.tool("ffmpeg", "-f lavfi -i sine=110:r=48000:d=20 score.wav");
    let page = std::fs::read_to_string(paths::in_checkout("docs/films.md")).unwrap();
    let script = String::from_iter(page.split("```").filter_map(|block| block.strip_prefix("sh\n")));
    let script = script.replace("--short-edge 384", "--short-edge 32").replace("--short-edge 768", "--short-edge 64");
    let tiny = "--model-path model --device cpu --passes 1 --reference-image-short-edge 32";
    let mut shell = sandbox.confined(Command::new("sh"), "-ec");
    let run =
        Run::of(shell.arg(format!("h3run() {{ \"$0\" \"$@\" {tiny}; }}\n{script}")).arg(paths::h3run())).succeeds();
    assert_eq!(run.stdout.matches("Output written to").count(), script.matches("h3run --").count());
    let frames = sandbox.tool("ffprobe", "-show_entries stream=nb_frames -select_streams v -of csv=p=0 film.mp4");
    let chapters = sandbox.tool("ffprobe", "-show_entries chapter=id -of csv=p=0 film.mp4");
    assert_eq!(chapters, b"0\n1\n2\n3\n");
    assert!(sandbox.holds("film.mp4", "score.wav"));
    assert!(page.contains(&format!("{} frames", String::from_utf8(frames).unwrap().trim())));
}
