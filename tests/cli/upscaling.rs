//! `h3run upscale`, and the flags that crop and trim a video.

use super::checks::{assert_close, has_ffmpeg};
use super::{Sandbox, tensor};

const TAKE: &str = "--model-path model --device cpu --width 32 --height 32 --passes 1";
const RECIPE: &str = "--keep audio --upscaler auto --timesteps 909.375,857.143,666.667 --video-shift 1";

impl Sandbox {
    /// A video's size and its number of frames, as in `64x32x22`.
    fn shape_of(&self, file: &str) -> String {
        let entries = format!("-select_streams v -show_entries stream=width,height,nb_frames -of csv=p=0:s=x {file}");
        String::from_utf8(self.tool("ffprobe", &entries)).unwrap().trim().into()
    }

    fn chapters_of(&self, file: &str) -> Vec<u8> {
        self.tool("ffprobe", &format!("-show_chapters -of csv=p=0 {file}"))
    }
}

#[test]
fn upscaling_is_the_edit_that_the_docs_give_and_keeps_the_sound() {
    if !has_ffmpeg() {
        return;
    }
    let sandbox = Sandbox::with_upscaler();
    let take = format!("{TAKE} -p owl --image inputs/wide.png --num-frames 22 -o take.mp4 --save-latents take.st");
    sandbox.run(&take).succeeds();
    // The keyframe is not needed again.
    std::fs::remove_file(sandbox.path("inputs")).unwrap();
    let by_hand = format!("--model-path model --device cpu -p owl {RECIPE} --width 64 --height 64 --crop 56x56");
    for source in ["take.mp4", "take.st"] {
        let upscale = format!("upscale {source} --short-edge 56 --device cpu -o large.mp4 --save-latents large.st");
        sandbox.run(&upscale).succeeds().says(&["3 DiT passes"]);
        assert_eq!(sandbox.shape_of("large.mp4"), "56x56x22");
        sandbox.run(&format!("{by_hand} --source {source} -o hand.mp4")).succeeds();
        sandbox.run("--like large.mp4 --device cpu -o like.mp4").succeeds();
        assert!(
            ["hand.mp4", "like.mp4"].iter().all(|file| sandbox.media_of(file) == sandbox.media_of("large.mp4")),
            "{source}"
        );
        assert_close(source, &sandbox.sound_of("large.mp4"), &sandbox.sound_of("take.mp4"), 0.3);
    }
    let [old, new] = ["take.st", "large.st"].map(|file| tensor(&sandbox.read(file), "audio_latents").1);
    assert_eq!(old, new);

    sandbox.run("upscale take.mp4 --short-edge 32").fails(2, &["--short-edge", "32x32 already"]);
    sandbox.run("upscale take.mp4 --passes 4").fails(2, &["--passes", "lose the picture"]);
    let edit = sandbox.json("plan --source large.mp4 --redo 0:0.5 --device cpu");
    assert!(edit["request"].as_str().unwrap().contains("49 DiT passes"), "{edit}");
    sandbox.run("upscale take.mp4 --redo 0:1").fails(2, &["--redo", "no use"]);
    sandbox.tool("ffmpeg", "-f lavfi -i testsrc2=s=40x30:r=30:d=0.5 silent.mp4");
    let foreign = "upscale silent.mp4 --model-path model --device cpu --short-edge 60 --timesteps 500 -o large.mp4";
    sandbox.run(foreign).fails(2, &["there is no prompt"]);
    sandbox.run(&format!("{foreign} -p owl")).succeeds();
    assert!(
        sandbox.shape_of("large.mp4") == "80x60x15"
            && sandbox.sound_of("large.mp4").iter().all(|&sample| sample == 0.0)
    );
}

#[test]
fn a_film_is_upscaled_shot_by_shot_each_with_its_own_prompt() {
    if !has_ffmpeg() {
        return;
    }
    let sandbox = Sandbox::with_upscaler();
    let lines = [
        r#"{"prompt": "fox", "num_frames": 39}"#,
        r#"{"prompt": "a grey owl", "num_frames": 56}"#,
        r#"{"prompt": "elk", "num_frames": 22, "cut": true}"#,
    ];
    sandbox.write("film", lines.join("\n"));
    sandbox.run(&format!("{TAKE} --film film -o film.mp4 --save-latents film.st")).succeeds();
    let quickly = "--short-edge 64 --timesteps 500 --device cpu --report report";
    sandbox.run(&format!("upscale film.mp4 {quickly} -o large.mp4 --save-latents large.st")).succeeds();
    assert_eq!(
        (sandbox.shape_of("large.mp4"), sandbox.report("report")["pass_seconds"].as_array().unwrap().len()),
        ("64x64x78".into(), 3)
    );
    assert!(
        sandbox.chapters_of("large.mp4") == sandbox.chapters_of("film.mp4") && sandbox.holds("large.mp4", "a grey owl")
    );
    sandbox.run("--like large.mp4 --device cpu -o like.mp4").succeeds();
    assert!(sandbox.media_of("like.mp4") == sandbox.media_of("large.mp4"));

    // Another prompt in the film's tags changes the scene of that shot, and no other.
    let scenes_of = |stem: &str| {
        Vec::from_iter(sandbox.list("").into_iter().filter(|name| name.starts_with(stem) && name.ends_with(".st")))
    };
    let latents_of = |stem| Vec::from_iter(scenes_of(stem).iter().map(|file| tensor(&sandbox.read(file), "latents").1));
    for (flag, changed_scene) in [(&b"=a grey owl"[..], 0), (b"=elk", 1)] {
        let mut bytes = sandbox.read("film.mp4");
        let place = bytes.windows(flag.len()).position(|own| own == flag).unwrap();
        bytes[place + 1] = b'i';
        sandbox.write("other.mp4", bytes);
        sandbox.run(&format!("upscale other.mp4 {quickly} --no-decode --save-latents other.st")).succeeds();
        let [old, new] = ["large", "other"].map(latents_of);
        assert!(old[changed_scene] != new[changed_scene] && old[1 - changed_scene] == new[1 - changed_scene]);
    }

    // An edit leaves it a film.
    sandbox.run("--source film.mp4 --redo 0.1:0.5 --device cpu -o fixed.mp4").succeeds();
    assert!(sandbox.chapters_of("fixed.mp4") == sandbox.chapters_of("film.mp4"));
    let tokens_with = |source: &str, range: &str| sandbox.planned_tokens(&format!("--source {source} --redo {range}"));
    assert_eq!(tokens_with("fixed.mp4", "1.7:2.2"), tokens_with("film.mp4", "1.7:2.2"));
    assert_ne!(tokens_with("fixed.mp4", "1.7:2.2"), tokens_with("fixed.mp4", "0:1"));

    // Latents hold one scene, whose second shot continues the first.
    let scene = &scenes_of("film")[0];
    sandbox.run(&format!("upscale {scene} {quickly} -o scene.mp4 --save-latents scene.st")).succeeds();
    assert_eq!(
        (sandbox.shape_of("scene.mp4"), sandbox.report("report")["pass_seconds"].as_array().unwrap().len()),
        ("64x64x56".into(), 2)
    );
    let [old, new] = [scene, "scene.st"].map(|file| tensor(&sandbox.read(file), "audio_latents").1);
    assert_eq!(old, new);
}

#[test]
fn cropping_keeps_the_middle_and_trimming_the_start() {
    if !has_ffmpeg() {
        return;
    }
    let sandbox = Sandbox::with_upscaler();
    sandbox.generate("-o whole.mp4 --save-frames whole --save-latents take.st").succeeds();
    sandbox.generate("-o part.mp4 --save-frames part --crop 20x16 --trim 0.5 --save-latents part.st").succeeds();
    assert_eq!(sandbox.shape_of("part.mp4"), "20x16x12");
    sandbox.run("upscale part.st --short-edge 32 --timesteps 500 --device cpu -o large.mp4").succeeds();
    assert_eq!(sandbox.shape_of("large.mp4"), "40x32x12");
    assert_eq!(
        sandbox.frames_of("part/frame-%06d.png"),
        sandbox.frames_of("whole/frame-%06d.png -vf crop=20:16 -frames:v 12")
    );
    assert_eq!(sandbox.sound_of("part/sound.wav"), sandbox.sound_of("whole/sound.wav")[..16_000]);
    sandbox.run("decode take.st --device cpu --crop 20x16 --trim 0.5 -o decoded.mp4").succeeds();
    assert!(sandbox.media_of("decoded.mp4") == sandbox.media_of("part.mp4"));
    sandbox.generate("--crop 34x16").fails(2, &["--crop", "only 32x32"]);
    sandbox.run("decode take.st --trim 1").fails(2, &["--trim", "the video has 22"]);
    sandbox.tool("ffmpeg", "-i whole.mp4 -r 30 phone.mp4");
    sandbox.generate("--source phone.mp4 --redo 0.2:0.7 --trim 0.5 -o edited.mp4").succeeds();
    assert!(sandbox.shape_of("edited.mp4").ends_with("x15"), "half a second of the clip's own frames");
    sandbox.generate("--source phone.mp4 --redo 0.6:0.7 --trim 0.5").fails(2, &["--redo", "before anything is redone"]);
}
