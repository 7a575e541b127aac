//! Every stage against diffusers. Both back ends share one description of the model, so only this shows that it is
//! right. `tests/golden/make.py` makes the files.

use super::checks::{assert_close, has_ffmpeg};
use super::{Run, Sandbox, tensor};
use std::collections::BTreeMap;

#[derive(serde::Deserialize)]
struct Case {
    flags: Vec<String>,
    tensors: BTreeMap<String, Sampling>,
}

#[derive(serde::Deserialize)]
struct Sampling {
    shape: Vec<usize>,
    step: usize,
}

fn check(name: &str, device: &str) {
    let sandbox = Sandbox::new();
    if device == "cuda" && !sandbox.has_gpu() {
        return;
    }
    if name == "references" && !has_ffmpeg() {
        return;
    }
    if name == "light" {
        sandbox.add_light_decoder();
    }
    std::os::unix::fs::symlink(crate::paths::in_checkout("tests/golden/inputs"), sandbox.path("inputs")).unwrap();
    let golden = std::fs::read(crate::paths::in_checkout(&format!("tests/golden/{name}.safetensors"))).unwrap();
    let (_, header) = safetensors::SafeTensors::read_metadata(&golden).unwrap();
    let case: Case = serde_json::from_str(&header.metadata().as_ref().unwrap()["case"]).unwrap();
    let has_inputs = case.flags.iter().any(|flag| flag.contains("inputs/"));
    // diffusers stretches a first keyframe to any canvas.
    let fit = if name == "keyframes" { "--fit stretch" } else { "" };
    let words = format!("--model-path model --device {device} --dump dump {fit}");
    Run::of(sandbox.command(&words).args(case.flags)).succeeds();

    let dump = sandbox.read("dump");
    assert_eq!(case.tensors.len(), 6);
    for (name, Sampling { shape, step }) in case.tensors {
        let (actual_shape, actual) = tensor(&dump, &name);
        assert_eq!(actual_shape, shape, "{name}");
        // Pixels count from mid-grey, and are rounded to 8 bits.
        let (origin, limit) = match (name.as_str(), device) {
            ("token_ids", _) => (0.0, 0.0),
            ("video", "cpu") => (127.5, 1e-3),
            ("video", _) => (127.5, 2e-2),
            // The latents of pictures are rounded to f16, where a last bit can tip one over.
            (_, "cpu") => (0.0, if has_inputs { 1e-4 } else { 2e-5 }),
            _ => (0.0, 2e-2),
        };
        let actual = Vec::from_iter(actual.iter().step_by(step).map(|value| value - origin));
        let expected = Vec::from_iter(tensor(&golden, &name).1.iter().map(|value| value - origin));
        assert_close(&name, &actual, &expected, limit);
    }
}

#[test]
fn dialogue_matches_diffusers() {
    check("dialogue", "cpu");
}

#[test]
fn tiles_match_diffusers() {
    check("tiles", "cpu");
}

#[test]
fn timesteps_and_shifts_match_diffusers() {
    check("timesteps", "cpu");
}

#[test]
fn cuda_dialogue_matches_diffusers() {
    check("dialogue", "cuda");
}

#[test]
fn cuda_tiles_match_diffusers() {
    check("tiles", "cuda");
}

#[test]
fn keyframes_match_diffusers() {
    check("keyframes", "cpu");
}

#[test]
fn references_match_diffusers() {
    check("references", "cpu");
}

#[test]
fn cuda_keyframes_match_diffusers() {
    check("keyframes", "cuda");
}

#[test]
fn cuda_references_match_diffusers() {
    check("references", "cuda");
}

#[test]
fn sol_skipped_passes_and_multistep_match_their_references() {
    check("shortcuts", "cpu");
}

#[test]
fn the_light_decoder_matches_pytorch() {
    check("light", "cpu");
}

#[test]
fn cuda_the_light_decoder_matches_pytorch() {
    check("light", "cuda");
}

#[test]
fn renoising_matches_diffusers() {
    check("renoise", "cpu");
}

#[test]
fn a_guide_at_a_middle_frame_matches_its_reference() {
    check("guide", "cpu");
}

#[test]
fn an_edit_with_kept_rows_matches_its_reference() {
    check("edit", "cpu");
}
