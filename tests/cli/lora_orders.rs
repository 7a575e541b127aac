//! A LoRA's fused qkv rows are read in the order that it was trained in, or in the one that the user gives.

use super::checks::assert_close;
use super::layouts::write_pruned;
use super::loras::renamed;
use super::tensors::{self, Dice, HEAD_ROWS, Tensor, Tensors};
use super::{SMALL, Sandbox};
use safetensors::Dtype;

const WIDTH: usize = 256;

/// Factors for q, k and v apart, under diffusers' names. `gain` scales each column of the second factor of each part.
fn split_lora(gain: impl Fn(usize, usize) -> f32) -> Tensors {
    let (mut factors, mut dice, rank) = (Tensors::new(), Dice(7), 12);
    for block in ["token_refiner.refiner_blocks.0", "transformer_blocks.0", "transformer_blocks.1"] {
        let down = Tensor::new(Dtype::F32, &[rank, WIDTH], &dice.signs(rank * WIDTH));
        for (part, name) in ["to_q", "to_k", "to_v"].into_iter().enumerate() {
            let signs = dice.signs(WIDTH * rank).into_iter().enumerate();
            let up = Vec::from_iter(signs.map(|(index, sign)| 0.01 * sign * gain(part, 3 * (index % rank) / rank)));
            factors.insert(format!("{block}.attn.{name}.lora_A.weight"), down.clone());
            factors.insert(format!("{block}.attn.{name}.lora_B.weight"), Tensor::new(Dtype::F32, &[WIDTH, rank], &up));
        }
    }
    factors
}

/// `head_rows` is given for interleaved rows.
fn as_diffsynth(split: &Tensors, head_rows: Option<usize>) -> Tensors {
    renamed(&tensors::original_dit(split, head_rows), |name| name.replace(".weight", ".default.weight"))
}

impl Sandbox {
    fn write_lora(&self, name: &str, tensors: &Tensors) {
        tensors::write(&self.path(name), tensors, &[]);
    }

    /// Asserts that `--lora` with this value does what the LoRA in `split` does, and returns what the run said.
    #[track_caller]
    fn assert_equals_split(&self, value: &str, strength: f32) -> String {
        let (latents, said) = self.latents(&format!("--model-path base --lora {value}"));
        assert_close(value, &latents, &self.latents(&format!("--model-path base --lora split:{strength}")).0, 2e-5);
        said
    }
}

#[test]
fn the_weights_of_a_lora_show_its_order_whatever_its_names() {
    let sandbox = Sandbox::with_base();
    let by_size = split_lora(|part, _| [1.0, 0.7, 1.6][part]);
    let block_diagonal = split_lora(|part, third| f32::from(part == third));
    for split in [by_size, block_diagonal] {
        sandbox.write_lora("split", &split);
        for (fused, order) in [
            (as_diffsynth(&split, None), "stacked"),
            (as_diffsynth(&split, Some(HEAD_ROWS)), "interleaved"),
            (tensors::original_dit(&split, Some(HEAD_ROWS)), "interleaved"),
        ] {
            sandbox.write_lora("fused", &fused);
            let said = sandbox.assert_equals_split("fused", 1.0);
            assert!(said.contains(&format!("\nLoRA fused: qkv rows {order}, as its weights show")), "{said}");
        }
    }
    let run = sandbox.small("plan --model-path base --lora fused:stacked").succeeds();
    run.says(&["warning: LoRA fused: qkv rows stacked, as --lora says, but its weights look interleaved"]);
}

#[test]
fn an_order_that_does_not_show_is_called_a_guess_and_can_be_given() {
    let (sandbox, split) = (Sandbox::with_base(), split_lora(|_, _| 1.0));
    sandbox.write_lora("split", &split);
    sandbox.write_lora("official", &as_diffsynth(&split, Some(HEAD_ROWS)));
    sandbox.write_lora("comfy:2", &as_diffsynth(&split, None));
    tensors::write(&sandbox.path("tagged"), &as_diffsynth(&split, None), &[("qkv_layout", "stacked")]);
    let said = sandbox.assert_equals_split("official", 1.0);
    assert!(said.contains("warning: LoRA official: qkv rows interleaved") && said.contains(":stacked"), "{said}");
    for (value, strength) in [
        ("comfy:2:stacked", 1.0),
        ("comfy:2:0.5:stacked", 0.5),
        ("comfy:2:stacked --lora-strength 0.5", 0.5),
        ("comfy:2:0.25:stacked --lora official:0.75:interleaved", 1.0),
        ("tagged", 1.0),
    ] {
        assert!(!sandbox.assert_equals_split(value, strength).contains("warning: LoRA"), "{value}");
    }

    let plan = |value: &str| sandbox.small(&format!("plan --model-path base --lora {value}"));
    plan("split:stacked").succeeds().says(&["LoRA split has no fused qkv tensor"]);
    for value in ["official:stackd", "official:1:stackd", "official:stacked:1", "official:1:2"] {
        plan(value).fails(2, &[value, "give a number", "`stacked` or `interleaved`"]);
    }
}

#[test]
fn a_lora_with_the_adaln_factors_of_a_pruned_dit_is_stacked() {
    let (sandbox, mut split) = (Sandbox::with_base(), split_lora(|_, _| 1.0));
    write_pruned(&sandbox);
    for (factor, shape) in [("A", [1, 16]), ("B", [18 * WIDTH, 1])] {
        let tensor = Tensor::new(Dtype::F32, &shape, &vec![0.1; shape[0] * shape[1]]);
        split.insert(format!("transformer_blocks.0.adaln_proj.linear.lora_{factor}.weight"), tensor);
    }
    sandbox.write_lora("split", &split);
    sandbox.write_lora("fused", &as_diffsynth(&split, None));
    let latents = |lora| sandbox.latents(&format!("--model-path base --transformer pruned.safetensors --lora {lora}"));
    let (fused, said) = latents("fused");
    assert_close("latents", &fused, &latents("split").0, 2e-5);
    assert!(said.contains("qkv rows stacked, as in the pruned DiT that it was trained on"), "{said}");
}

#[test]
fn a_given_order_survives_saved_defaults_and_like() {
    let sandbox = Sandbox::with_base();
    sandbox.write_lora("shelf/fused", &as_diffsynth(&split_lora(|_, _| 1.0), None));
    let make = |flags: &str, name: &str| {
        sandbox.run(&format!("{flags} -o {name}")).succeeds();
        sandbox.media_of(name)
    };
    let request = format!("--model-path base --prompt fox {SMALL}");
    let given = make(&format!("{request} --lora shelf/fused:stacked"), "given.mp4");
    assert!(given != make(&format!("{request} --lora shelf/fused"), "guessed.mp4"));
    // Only the saved defaults tell `--like` where the file is.
    sandbox.write_config(r#"lora = "shelf/fused:1:stacked""#);
    assert!(given == make(&request, "saved.mp4"));
    assert!(given == make("--like given.mp4 --device cpu", "like.mp4"));
}

#[test]
fn a_stopped_run_is_resumed_only_with_the_same_order() {
    let sandbox = Sandbox::with_base();
    sandbox.write_lora("fused", &as_diffsynth(&split_lora(|_, _| 1.0), None));
    let flags = "--model-path base --prompt fox --device cpu --short-edge 64 --num-frames 39 --passes 200 --output out";
    let stop = |value: &str| sandbox.stop(&format!("{flags} --lora {value}"), "INT").stderr;
    stop("fused");
    assert!(stop("fused:interleaved").contains("Resuming"));
    let said = stop("fused:stacked");
    assert!(!said.contains("Resuming") && sandbox.states().len() == 2, "{said}");
}
