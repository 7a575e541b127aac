//! What `h3run decode` remembers of the run that sampled the latents.

use super::Sandbox;
use super::checks::{assert_close, has_ffmpeg};
use super::edits::{add_media, run};

const SIZE: &str = "--width 32 --height 32 --num-frames 22";

#[test]
fn decoding_keeps_the_soundtrack_or_says_that_it_is_gone() {
    if !has_ffmpeg() {
        return;
    }
    let sandbox = Sandbox::new();
    add_media(&sandbox);
    run(&sandbox, &format!("{SIZE} --soundtrack song.wav --save-latents st --dump dump -o whole.mp4"));
    let decode = |flags: &str| sandbox.run(&format!("decode {flags} --device cpu --model-path model"));
    decode("st -o later.mp4").succeeds();
    assert!(sandbox.read("later.mp4") == sandbox.read("whole.mp4"));

    std::fs::create_dir(sandbox.path("music")).unwrap();
    std::fs::rename(sandbox.path("song.wav"), sandbox.path("music/song.wav")).unwrap();
    decode("dump -o of-dump.mp4").succeeds().says(&["--soundtrack music/song.wav"]);
    assert!(sandbox.media_of("of-dump.mp4") == sandbox.media_of("whole.mp4"));
    decode("st --dump music/song.wav").fails(2, &["--dump", "would also replace"]);

    sandbox.write("music/song.wav", include_bytes!("../golden/inputs/voice.wav"));
    decode("st").fails(2, &["song.wav", "moved or changed", "--no-soundtrack"]);
    decode("st --no-soundtrack -o own.mp4").succeeds();
    assert!(sandbox.media_of("own.mp4") != sandbox.media_of("whole.mp4"));
}

#[test]
fn a_later_scene_or_shot_gets_its_own_part_of_the_soundtrack() {
    if !has_ffmpeg() {
        return;
    }
    let sandbox = Sandbox::new();
    add_media(&sandbox);
    sandbox.write("film", "{}\n{\"cut\": true, \"seed\": 1}");
    run(&sandbox, &format!("{SIZE} --film film --soundtrack song.wav --no-decode --save-latents st"));
    let shots = sandbox.list("h3run-shots").into_iter().map(|name| format!("h3run-shots/{name}"));
    let second_shot = shots.into_iter().find(|path| sandbox.holds(path, "--seed=1")).unwrap();
    // 22 frames are 40,425 samples of the song.
    sandbox.tool("ffmpeg", "-i song.wav -af atrim=start_sample=40425,asetpts=N/SR/TB late.wav");
    for latents in ["st-0002", &second_shot] {
        sandbox.run(&format!("decode {latents} --device cpu -o part.mp4")).succeeds();
        assert_close(
            latents,
            &sandbox.sound_of("part.mp4")[2000..28_000],
            &sandbox.sound_of("late.wav")[2000..28_000],
            0.02,
        );
    }
}

#[test]
fn decoding_keeps_no_metadata() {
    let sandbox = Sandbox::new();
    run(&sandbox, &format!("{SIZE} --prompt secret --no-metadata --no-decode --save-latents st"));
    sandbox.run("decode st --device cpu -o a.mp4").succeeds();
    assert!(!sandbox.holds("a.mp4", "secret") && !sandbox.holds("a.mp4", "seed"));
}
