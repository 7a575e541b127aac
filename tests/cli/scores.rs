//! A film's music, its shots' own soundtracks, its chapters and the index of its shots.

use super::checks::{assert_close, has_ffmpeg};
use super::edits::run;
use super::{Sandbox, tensor};

const FILM: &str = "--width 32 --height 32 --passes 1 --film film --report report";

fn write_noise(sandbox: &Sandbox, name: &str, seed: u32) {
    sandbox.tool("ffmpeg", &format!("-f lavfi -i anoisesrc=d=4:r=32000:a=0.5:seed={seed} -c:a pcm_f32le {name}"));
}

#[test]
fn music_lies_under_the_generated_sound_without_clipping_and_redoes_no_shot() {
    if !has_ffmpeg() {
        return;
    }
    let sandbox = Sandbox::new();
    write_noise(&sandbox, "score.wav", 1);
    sandbox.tool("ffmpeg", "-i score.wav -af volume=0.4 -c:a pcm_f32le voice.wav");
    sandbox.write(
        "film",
        r#"{"num_frames": 22}
        {"num_frames": 22, "cut": true, "soundtrack": "voice.wav"}"#,
    );
    let sound_with = |flags: &str| {
        run(&sandbox, &format!("{FILM} {flags} --save-frames frames -o film.mp4"));
        sandbox.sound_of("frames/sound.wav")
    };
    let (plain, score) = (sound_with(""), sandbox.sound_of("score.wav"));
    let peak = |sound: &[f32]| sound.iter().map(|sample| sample.abs()).max_by(f32::total_cmp).unwrap();
    let mixed = sound_with("--music score.wav:-6.0206dB");
    assert!(sandbox.report("report")["pass_seconds"].as_array().unwrap().is_empty());
    let sum = Vec::from_iter(plain.iter().zip(&score).map(|(own, of_score)| own + 0.5 * of_score));
    assert_close("a quiet mix", &mixed[40_000..58_000], &sum[40_000..58_000], 1e-5);
    assert!(sum.iter().zip(&mixed).all(|(sum, mixed)| sum * mixed >= 0.0 || sum.abs() < 1e-5), "only the gain changes");

    let loud = sound_with("--music score.wav:4");
    assert!((0.8..0.9).contains(&peak(&loud)), "{}", peak(&loud));
    sandbox.run("--like film.mp4 --device cpu -o again.mp4").succeeds();
    assert!(sandbox.read("again.mp4") == sandbox.read("film.mp4"));
    sandbox.generate("--music score.wav:-6").fails(2, &["--music", "20dB"]);
}

#[test]
fn a_shots_own_soundtrack_begins_with_its_first_new_frame_and_the_film_says_where_each_shot_is() {
    if !has_ffmpeg() {
        return;
    }
    let sandbox = Sandbox::new();
    write_noise(&sandbox, "song.wav", 1);
    write_noise(&sandbox, "voice.wav", 2);
    let lines = [
        r#"{"prompt": "Él\nwaits.", "num_frames": 39}"#,
        r#"{"num_frames": 56, "soundtrack": "voice.wav"}"#,
        r#"{"num_frames": 56}"#,
    ];
    sandbox.write("film", lines.join("\n"));
    run(&sandbox, &format!("{FILM} --soundtrack song.wav --save-frames frames -o film.mp4"))
        .says(&["Shot 2 runs from 0:01.625 to 0:02.333"]);
    let [heard, song, voice] = ["frames/sound.wav", "song.wav", "voice.wav"].map(|file| sandbox.sound_of(file));
    assert!(heard[..52_000] == song[..52_000] && heard[74_667..97_000] == song[74_667..97_000]);
    assert!(heard[52_200..74_400] == voice[200..22_400]);

    let chapters = sandbox.tool("ffprobe", "-show_entries chapter=start_time:chapter_tags=title -of csv=p=0 film.mp4");
    assert_eq!(
        String::from_utf8(chapters).unwrap(),
        "0.000000,Shot 1: Él waits.\n1.625000,Shot 2: fox\n2.333344,Shot 3: fox\n"
    );
    let index = sandbox.report("h3run-shots/film.json");
    assert!(index["version"] == 1 && index["shots"][1]["start_seconds"] == 1.625);
    let audio_of = |shot: usize| {
        tensor(
            &sandbox.read(&format!("h3run-shots/{}", index["shots"][shot]["file"].as_str().unwrap())),
            "audio_latents",
        )
    };
    let [(_, first), (shape, second)] = [0, 1].map(audio_of);
    assert!(first.chunks(65).zip(second.chunks(shape[2])).all(|(first, second)| second.starts_with(first)));
    sandbox.run("--like film.mp4 --device cpu -o again.mp4").succeeds();
    assert!(sandbox.read("again.mp4") == sandbox.read("film.mp4"));
}

#[test]
fn latents_pass_their_soundtrack_on() {
    if !has_ffmpeg() {
        return;
    }
    let sandbox = Sandbox::new();
    write_noise(&sandbox, "song.wav", 1);
    run(
        &sandbox,
        "--width 32 --height 32 --num-frames 39 --passes 1 --soundtrack song.wav --no-decode --save-latents st",
    );
    let song = sandbox.sound_of("song.wav");
    for (flags, has_song) in [
        ("--continue st --num-frames 56", true),
        ("--source st --strength 0.5 --keep audio", true),
        ("--source st --redo 0:1 --no-soundtrack", false),
    ] {
        run(&sandbox, &format!("{flags} --passes 1 --save-frames frames"));
        assert_eq!(
            sandbox.sound_of("frames/sound.wav").split_last().is_some_and(|(_, heard)| song.starts_with(heard)),
            has_song,
            "{flags}"
        );
    }
}
