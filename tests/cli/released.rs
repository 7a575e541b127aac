//! Files that release cb03423 wrote or read. They must work in every later release, so they are never regenerated.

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
