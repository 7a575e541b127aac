//! Files that earlier releases wrote or read. They must work in every later release, so they are never regenerated.

use super::checks::{assert_close, has_ffmpeg};
use super::{SMALL, Sandbox, assert_dumps_close, tensor};

#[test]
fn latents_of_version_1_decode_and_resume() {
    let sandbox = Sandbox::new();
    sandbox.write("latents", include_bytes!("../golden/latents-v1.safetensors"));
    sandbox.run("decode latents --model-path model --device cpu --dump dump --output clip.mp4").succeeds();
    assert!(tensor(&sandbox.read("dump"), "latents") == tensor(&sandbox.read("latents"), "latents"));
    assert!(String::from_utf8_lossy(&sandbox.read("clip.mp4")).contains("A fox in the snow."));

    sandbox.write("h3run-f18f0afa1a440e12.resume", sandbox.read("latents"));
    sandbox.write("prompt", "A fox in the snow.");
    let flags = "--model-path model --prompt-file prompt --device cpu --height 32 --width 32 --num-frames 22 --steps 3";
    assert_eq!(sandbox.resumed_at_pass(&format!("{flags} --output clip.mp4")).0, 2);
}

/// The state's name is the fingerprint of its request, which here covers a keyframe too.
#[test]
fn a_run_that_version_1_began_goes_on_from_its_pass() {
    let sandbox = Sandbox::new();
    sandbox.write("wide.png", include_bytes!("../golden/inputs/wide.png"));
    let flags = "--model-path model --prompt fox --seed 3 --image wide.png --fit crop --device cpu --height 32 \
                 --width 32 --num-frames 22 --passes 40 --output clip.mp4";
    sandbox.run(&format!("{flags} --dump whole")).succeeds();
    sandbox.write("h3run-077fc2554121f3e4.resume", include_bytes!("../golden/state-v1.safetensors"));
    assert_eq!(sandbox.resumed_at_pass(&format!("{flags} --dump resumed")).0, 2);
    // The first passes ran on one kind of processor, and others round differently.
    assert_dumps_close(&sandbox.read("resumed"), &sandbox.read("whole"), 1e-4);
}

#[test]
fn state_of_version_2_goes_on_with_its_history() {
    let sandbox = Sandbox::new();
    let flags = "--model-path model --prompt fox --device cpu --height 32 --width 32 --num-frames 22 --passes 40 \
                 --sampler res_multistep --full-every 2 --exact-passes 1 --output clip.mp4";
    sandbox.run(&format!("{flags} --dump whole")).succeeds();
    sandbox.write("h3run-235ce27631f26606.resume", include_bytes!("../golden/state-v2.safetensors"));
    assert_eq!(sandbox.resumed_at_pass(&format!("{flags} --dump resumed")).0, 3);
    assert_dumps_close(&sandbox.read("resumed"), &sandbox.read("whole"), 1e-4);
}

#[test]
fn a_films_shots_of_version_1_are_not_sampled_again() {
    let sandbox = Sandbox::new();
    sandbox.write("film", "{\"prompt\": \"A fox.\"}\n{\"prompt\": \"It runs.\", \"seed\": 5}\n");
    let flags =
        "--model-path model --device cpu --height 32 --width 32 --num-frames 56 --passes 2 --film film --no-decode";
    sandbox.run(&format!("{flags} --save-latents new/latents")).succeeds();
    std::fs::create_dir(sandbox.path("h3run-shots")).unwrap();
    for shot in crate::paths::in_checkout("tests/golden/shots-v1").read_dir().unwrap().map(Result::unwrap) {
        std::fs::copy(shot.path(), sandbox.path("h3run-shots").join(shot.file_name())).unwrap();
    }
    assert_eq!(sandbox.resumed_at_pass(&format!("{flags} --save-latents latents")).0, 4);
    for name in ["latents", "audio_latents"] {
        assert_close(
            name,
            &tensor(&sandbox.read("latents"), name).1,
            &tensor(&sandbox.read("new/latents"), name).1,
            1e-4,
        );
    }
}

/// That release stretched a keyframe by default.
#[test]
fn tags_of_version_1_make_their_video_again() {
    let sandbox = Sandbox::new();
    sandbox.write("wide.png", include_bytes!("../golden/inputs/wide.png"));
    sandbox.write("old.mp4", include_bytes!("../golden/tags-v1.mp4"));
    sandbox.run("--like old.mp4 --device cpu -o like.mp4").succeeds();
    sandbox.write("prompt", "A fox.");
    let flags = "--model-path model --prompt-file prompt --seed 7 --timesteps 900,500 --video-shift 4 --sampler renoise \
                 --image wide.png --fit stretch --quality low -o typed.mp4";
    sandbox.run(&format!("{flags} --device cpu --height 32 --width 32 --num-frames 22")).succeeds();
    assert!(sandbox.media_of("like.mp4") == sandbox.media_of("typed.mp4"));
}

#[test]
fn an_envelope_of_version_1_plans_and_runs() {
    let sandbox = Sandbox::new();
    sandbox.write("baked.toml", include_bytes!("../golden/envelope-v1.toml"));
    assert!(
        sandbox.run("plan --plan baked.toml --memory 8GiB").succeeds().stdout.contains("baked.toml, placed at start")
    );

    sandbox.write("wide.png", include_bytes!("../golden/inputs/wide.png"));
    sandbox.write("cpu.toml", include_str!("../golden/envelope-v1.toml").replace("\"cuda\"", "\"cpu\""));
    let run = sandbox.run(&format!("--model-path model --prompt fox --image wide.png {SMALL} --plan cpu.toml"));
    assert!(run.succeeds().stderr.contains("Plan: cpu.toml"));
}

#[test]
fn a_manifest_of_version_1_still_spares_its_takes_unless_the_decoder_has_changed() {
    for has_other_decoder in [false, true] {
        let sandbox = Sandbox::new();
        sandbox.write("lines", r#"{"output": "clip.mp4"}"#);
        sandbox.write("h3run-manifest.json", include_bytes!("../golden/manifest-v1.json"));
        sandbox.write("clip.mp4", include_bytes!("../golden/manifest-v1-clip.mp4"));
        let mut shard = sandbox.read("model/vae/shard-0.safetensors");
        *shard.iter_mut().nth_back(3).unwrap() ^= u8::from(has_other_decoder);
        sandbox.write("model/vae/shard-0.safetensors", shard);
        let is_spared = || sandbox.generate("--batch lines").succeeds().stderr.contains("an earlier run of this batch");
        assert_eq!([is_spared(), is_spared()], [!has_other_decoder, true]);
        assert_eq!(sandbox.report("h3run-manifest.json")["version"], 2);
    }
}

#[test]
fn latents_that_name_their_soundtrack_only_in_their_settings_decode_with_it_if_it_is_near() {
    if !has_ffmpeg() {
        return;
    }
    let sandbox = Sandbox::new();
    sandbox.write("latents", include_bytes!("../golden/latents-v1-soundtrack.safetensors"));
    let decode =
        |flags: &str| sandbox.run(&format!("decode latents --model-path model --device cpu {flags}")).succeeds();
    decode("-o without.mp4").says(&["warning: ", "voice.wav", "give --soundtrack"]);
    sandbox.write("voice.wav", include_bytes!("../golden/inputs/voice.wav"));
    decode("-o found.mp4");
    decode("-o given.mp4 --soundtrack voice.wav");
    assert_close("sound", &sandbox.sound_of("found.mp4"), &sandbox.sound_of("given.mp4"), 0.0);
}
