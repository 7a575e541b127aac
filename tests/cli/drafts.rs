//! The latent upscaler: `--draft-passes`, `--upscaler`, and the presets that use them.

use super::checks::{assert_close, has_ffmpeg};
use super::hub_server::HubServer;
use super::machine::has_simulator;
use super::ranks::finish;
use super::tensors::{self, Dice};
use super::{Run, Sandbox, paths, tensor};
use std::time::Duration;

pub const UPSCALER: &str = "model/latent_upscale_models/minimax_h3_latent_upscaler_3d_conv_v1_bf16.safetensors";
const SIZE: &str = "--width 64 --height 64";

impl Sandbox {
    /// With an upscaler in the model's folder, and a link to the golden `inputs`.
    pub fn with_upscaler() -> Self {
        let sandbox = Self::new();
        h3run::for_benchmarks::write_upscaler(&sandbox.path("model")).unwrap();
        std::os::unix::fs::symlink(paths::in_checkout("tests/golden/inputs"), sandbox.path("inputs")).unwrap();
        sandbox
    }
}

fn enlarges_as_pytorch_does(device: &str, limit: f64) {
    let sandbox = Sandbox::with_upscaler();
    if device == "cuda" && !sandbox.has_gpu() {
        return;
    }
    let source = "--source inputs/source.safetensors --keep video --width 96 --height 160 --steps 2";
    sandbox.latents(&format!("--model-path model --device {device} {source} --upscaler auto"));
    let (shape, expected) = tensor(include_bytes!("../golden/upscaler.safetensors"), "latents");
    let actual = tensor(&sandbox.read("latents"), "latents");
    assert_eq!(actual.0, shape);
    assert_close("latents", &actual.1, &expected, limit);
}

#[test]
fn the_upscaler_matches_pytorch() {
    enlarges_as_pytorch_does("cpu", 2e-5);
}

#[test]
fn cuda_the_upscaler_matches_pytorch() {
    enlarges_as_pytorch_does("cuda", 1e-2);
}

#[test]
fn a_run_with_draft_passes_that_is_killed_ten_times_ends_as_an_unbroken_one() {
    let (sandbox, mut dice) = (Sandbox::with_upscaler(), Dice(11));
    for sampler in ["res_multistep --full-every 2", "renoise"] {
        let flags = format!(
            "--model-path model --prompt fox --device cpu {SIZE} --num-frames 22 --passes 12 --draft-passes 4 \
             --image inputs/wide.png --sampler {sampler}"
        );
        sandbox.run(&format!("{flags} --output whole.mp4 --dump whole")).succeeds();
        let (flags, mut resumed_at) = (format!("{flags} --output out/clip.mp4 --dump out/dump"), Vec::new());
        for _ in 0..10 {
            let mut child = sandbox.start(&flags);
            std::thread::sleep(Duration::from_micros(dice.below(4000) as u64));
            child.kill().unwrap();
            let said = finish(child).stderr;
            assert!(!said.contains("damaged"), "{said}");
            resumed_at.extend((1..12).find(|pass| said.contains(&format!("Resuming after pass {pass} of"))));
        }
        sandbox.run(&flags).succeeds();
        assert!(resumed_at.len() >= 2, "{resumed_at:?}");
        assert!(sandbox.read("out/clip.mp4") == sandbox.read("whole.mp4"), "{sampler}, resumed at {resumed_at:?}");
        assert!(sandbox.read("out/dump") == sandbox.read("whole"), "{sampler}, resumed at {resumed_at:?}");
    }
}

/// A NaN in the upscaler stops the run between its two phases.
#[test]
fn the_state_of_the_last_draft_pass_is_the_small_clean_video() {
    let sandbox = Sandbox::with_upscaler();
    let mut weights = tensors::read(&sandbox.path(UPSCALER));
    let bias = weights.get_mut("conv_out.bias").unwrap();
    *bias = tensors::Tensor::new(safetensors::Dtype::F32, &[24], &[f32::NAN; 24]);
    tensors::write(&sandbox.path("nan.safetensors"), &weights, &[]);
    let flags = "--model-path model --width 128 --height 64 --timesteps 1000,600,200";
    let run = sandbox.small(&format!("{flags} --draft-passes 2 --upscaler nan.safetensors -o out"));
    assert!(run.status != Some(0) && run.stderr.contains("not finite"), "{run:?}");
    let drafted = tensor(&sandbox.read(&sandbox.states()[0]), "latents");

    // Euler's last step goes to the predicted clean latents too.
    sandbox.latents("--model-path model --width 64 --height 32 --timesteps 1000,600");
    assert!(drafted == tensor(&sandbox.read("latents"), "latents"));
}

#[test]
fn any_canvas_takes_draft_passes_with_guides_and_references() {
    let sandbox = Sandbox::with_upscaler();
    for inputs in [
        "--width 160 --height 96 --guide 9:inputs/tall.png --last-image inputs/wide.png",
        "--width 96 --height 32 --reference-image inputs/tall.png --reference-image-short-edge 64",
    ] {
        let flags = format!("--model-path model {inputs}");
        let ((drafted, said), (plain, _)) =
            (sandbox.latents(&format!("{flags} --draft-passes 1")), sandbox.latents(&flags));
        assert!(said.contains("half size up to pass 1"), "{said}");
        assert!(drafted.len() == plain.len() && drafted != plain);
    }
}

#[test]
fn a_later_shot_drafts_from_the_one_before_and_ends_on_its_exact_latents() {
    let sandbox = Sandbox::with_upscaler();
    let flags = format!("--model-path model {SIZE} --num-frames 56 --draft-passes 1 --no-decode");
    sandbox.write("film", "{\"prompt\": \"fox\"}\n{\"prompt\": \"hen\"}\n{\"prompt\": \"owl\"}");
    sandbox.small(&format!("{flags} --film film --save-latents film.safetensors")).succeeds();
    sandbox.small(&format!("{flags} --save-latents 1")).succeeds();
    sandbox.small(&format!("{flags} --prompt hen --continue 1 --save-latents 2")).succeeds();
    sandbox.small(&format!("{flags} --prompt owl --continue 2 --save-latents 3")).succeeds();
    for name in ["latents", "audio_latents"] {
        assert!(tensor(&sandbox.read("3"), name) == tensor(&sandbox.read("film.safetensors"), name), "{name}");
    }

    // A shot's own state holds the overlap, which must be the end of the shot before and not its trip through the draft.
    let mut shots = sandbox.list("h3run-shots");
    shots.retain(|name| name.ends_with(".resume"));
    let shots =
        Vec::from_iter(shots.iter().map(|name| tensor(&sandbox.read(&format!("h3run-shots/{name}")), "latents").1));
    let (first, frame) = (tensor(&sandbox.read("1"), "latents").1, 4 * 4);
    assert_eq!(shots.iter().filter(|shot| shot[..12 * frame] == first[5 * frame..17 * frame]).count(), 1);
}

#[test]
fn a_continued_clip_and_a_soundtrack_take_draft_passes() {
    if !has_ffmpeg() {
        return;
    }
    let sandbox = Sandbox::with_upscaler();
    sandbox.tool("ffmpeg", "-f lavfi -i testsrc=s=64x64:r=24:d=2 -f lavfi -i sine=d=2 clip.mp4");
    sandbox.tool("ffmpeg", "-f lavfi -i sine=f=300:d=4 song.wav");
    let flags = format!("--model-path model {SIZE} --num-frames 56 --continue clip.mp4 --soundtrack song.wav");
    let [drafted, plain] = ["--draft-passes 1", ""].map(|draft| {
        sandbox.latents(&format!("{flags} {draft}"));
        ["latents", "audio_latents"].map(|name| tensor(&sandbox.read("latents"), name).1)
    });
    let overlap = 12 * 4 * 4;
    assert!(drafted[0][..overlap] == plain[0][..overlap] && drafted[0] != plain[0] && drafted[1] == plain[1]);
}

#[test]
fn draft_passes_and_upscalers_that_cannot_be_used_are_refused() {
    let sandbox = Sandbox::with_upscaler();
    let whole = sandbox.read(UPSCALER);
    sandbox.write("cut.safetensors", &whole[..whole.len() / 2]);
    let source = "--source inputs/source.safetensors --strength 0.5";
    for (words, fragments) in [
        ("--passes 4 --draft-passes 4", &["--draft-passes", "at most 3"][..]),
        (&format!("--passes 4 --draft-passes 1 {source}"), &["--draft-passes", "--source"]),
        ("--upscaler missing", &["--upscaler missing", "no such file"]),
        ("--upscaler inputs/source.safetensors", &["--upscaler", "does not have the tensors"]),
        ("--upscaler cut.safetensors", &["cut.safetensors", "cut short"]),
        (&format!("--upscaler auto {source} --width 192 --height 64 --fit crop"), &["--fit crop", "stretches"]),
        (&format!("--upscaler {UPSCALER} --dump {UPSCALER}"), &["--upscaler"]),
    ] {
        sandbox
            .run(&format!("--model-path model --prompt fox --device cpu --num-frames 22 {words}"))
            .fails(2, fragments);
    }

    let folder = sandbox.path("model/latent_upscale_models");
    std::fs::rename(sandbox.path(UPSCALER), folder.join("a.safetensors")).unwrap();
    sandbox.latents("--model-path model --draft-passes 1");
    std::fs::write(folder.join("b.safetensors"), whole).unwrap();
    sandbox.small("--model-path model --draft-passes 1").fails(2, &["several upscalers", "b.safetensors"]);
    std::fs::remove_dir_all(folder).unwrap();
    sandbox.small("--model-path model --draft-passes 1").fails(2, &["the upscaler", "give that to --upscaler"]);
}

#[test]
fn an_upscaler_from_the_hub_must_have_the_known_hash() {
    let sandbox = Sandbox::with_upscaler();
    let folder = sandbox.path("repo/minimax_h3_latent_upscaler_3d_conv_v1");
    std::fs::create_dir(sandbox.path("repo")).unwrap();
    std::fs::rename(sandbox.path("model/latent_upscale_models"), folder).unwrap();
    let server = HubServer::start("LBH-123-AI/Minimax_h3_latent_Upscaler", &sandbox.path("repo"));
    let run = Run::of(&mut sandbox.online(&server, "pull --model-path model --draft-passes 1"));
    run.fails(1, &["the upscaler", "SHA-256"]);
}

#[test]
fn a_preset_drafts_half_of_the_passes_if_it_has_an_upscaler_and_like_follows_what_was_done() {
    let sandbox = Sandbox::with_upscaler();
    let flags = format!("--model-path model {SIZE} --steps 6 --decoder full");
    sandbox.small(&format!("{flags} --preset faster -o faster.mp4")).succeeds().says(&["half size up to pass 2"]);
    sandbox.small(&format!("{flags} --preset fast --draft-passes 2 -o typed.mp4")).succeeds();
    assert!(sandbox.media_of("faster.mp4") == sandbox.media_of("typed.mp4"));

    std::fs::rename(sandbox.path(UPSCALER), sandbox.path("aside")).unwrap();
    sandbox
        .small(&format!("{flags} --preset draft -o without.mp4"))
        .succeeds()
        .says(&["leaves out its half-size passes"]);
    std::fs::rename(sandbox.path("aside"), sandbox.path(UPSCALER)).unwrap();
    // The last of these has the tags that an earlier release gave to a draft.
    for (video, more, same) in [
        ("faster", "", "faster"),
        ("faster", "--preset fast", "without"),
        ("without", "--preset faster", "faster"),
        ("without", "", "without"),
    ] {
        sandbox.run(&format!("--like {video}.mp4 --device cpu {more} -o like.mp4")).succeeds();
        assert!(sandbox.media_of("like.mp4") == sandbox.media_of(&format!("{same}.mp4")), "{video} {more}");
    }
}

#[test]
fn cuda_two_ranks_equal_one_with_draft_passes() {
    if !has_simulator() {
        return;
    }
    let sandbox = Sandbox::with_upscaler();
    sandbox.write("film", "{\"prompt\": \"fox\", \"num_frames\": 39}\n{\"prompt\": \"hen\"}");
    let words = format!(
        "--model-path model --device cuda {SIZE} --num-frames 56 --passes 2 --draft-passes 1 --sampler renoise \
         --film film --last-image inputs/wide.png --no-decode"
    );
    for rank in sandbox.pair(&format!("{words} --save-latents two/latents")) {
        rank.succeeds();
    }
    sandbox.run(&format!("{words} --save-latents one/latents")).succeeds();
    assert!(sandbox.read("one/latents") == sandbox.read("two/latents"));
}
