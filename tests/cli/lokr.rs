//! A LoKr gives the result of the weights that it stands for, or is refused.

use super::Sandbox;
use super::checks::assert_close;
use super::layouts::write_comfy;
use super::loras::{comfy_lora, dit, renamed};
use super::tensors::{self, Dice, HEAD_ROWS, Tensor, Tensors};
use safetensors::Dtype;

const RANKS: [usize; 2] = [3, 2];

/// A LoKr for each matrix of a DiT that `is_adapted` takes, and the DiT without it and with it. All lie on one coarse
/// grid, so that bf16 holds the sums exactly.
struct Adapted {
    base: Tensors,
    lokr: Tensors,
    merged: Tensors,
}

impl Adapted {
    /// The modules take turns to have neither, either or both of their factors stored as two matrices.
    fn new(mut base: Tensors, strength: f32, is_adapted: impl Fn(&str) -> bool) -> Self {
        let (mut lokr, mut merged, mut dice) = (Tensors::new(), base.clone(), Dice(7));
        let matrices = base.iter_mut().filter(|(name, weight)| weight.shape.len() == 2 && is_adapted(name));
        for (index, (name, weight)) in matrices.enumerate() {
            let (module, step) = (name.trim_end_matches(".weight"), weight.magnitude() / 16.0);
            // Blocks of 48 of qkv's 768 rows straddle its heads.
            let [rows, cols] = [weight.shape[0], weight.shape[1]];
            let sizes = [[16, 4], [rows / 16, cols / 4]];
            let ranks = [0, 1].map(|factor| ((index + index / 5) >> factor & 1 == 1).then_some(RANKS[factor]));
            let [w1, w2] = [0, 1].map(|factor| {
                let (name, unit) = (format!("{module}.lokr_w{}", factor + 1), [1.0, step][factor]);
                random_factor(&mut lokr, &mut dice, &name, sizes[factor], ranks[factor], unit)
            });
            let (alpha, scale) = ranks[1].or(ranks[0]).map_or((f32::INFINITY, 1.0), |rank| (2.0 * rank as f32, 2.0));
            lokr.insert(format!("{module}.alpha"), Tensor::new(Dtype::F16, &[], &[alpha]));

            let [_, [block_rows, block_cols]] = sizes;
            let on_grid = Vec::from_iter(weight.values().iter().map(|value| (value / step).round() * step));
            let sums = on_grid.iter().enumerate().map(|(cell, value)| {
                let (row, col) = (cell / cols, cell % cols);
                let of_block = w1[row / block_rows * 4 + col / block_cols];
                value + strength * scale * of_block * w2[row % block_rows * block_cols + col % block_cols]
            });
            merged.insert(name.clone(), Tensor::new(weight.dtype, &[rows, cols], &Vec::from_iter(sums)));
            *weight = Tensor::new(weight.dtype, &[rows, cols], &on_grid);
        }
        Self { base, lokr, merged }
    }
}

/// For every matrix of the DiT's blocks.
pub fn of_all_blocks() -> Tensors {
    Adapted::new(dit(), 1.0, tensors::is_block_matrix).lokr
}

/// Stores a factor in `lokr`, and returns its values.
fn random_factor(
    lokr: &mut Tensors,
    dice: &mut Dice,
    name: &str,
    [rows, cols]: [usize; 2],
    rank: Option<usize>,
    unit: f32,
) -> Vec<f32> {
    let mut store = |suffix: &str, shape: [usize; 2], unit: f32| {
        let values = Vec::from_iter(dice.signs(shape[0] * shape[1]).iter().map(|sign| sign * unit));
        lokr.insert(format!("{name}{suffix}"), Tensor::new(Dtype::BF16, &shape, &values));
        values
    };
    let Some(rank) = rank else { return store("", [rows, cols], unit) };
    let (a, b) = (store("_a", [rows, rank], unit), store("_b", [rank, cols], 1.0));
    (0..rows * cols)
        .map(|cell| (0..rank).map(|k| a[cell / cols * rank + k] * b[k * cols + cell % cols]).sum())
        .collect()
}

#[test]
fn a_lokr_on_every_matrix_gives_the_merged_result() {
    let sandbox = Sandbox::with_base();
    let write = |name: &str, tensors: &Tensors, metadata: &[_]| tensors::write(&sandbox.path(name), tensors, metadata);
    let flattened = |name: &str| {
        let (module, role) = name.rsplit_once('.').unwrap();
        format!("lora_unet_{}.{role}", module.replace('.', "_"))
    };
    for (weights, layout) in [
        (tensors::original_dit(&dit(), None), "stacked"),
        (tensors::original_dit(&dit(), Some(HEAD_ROWS)), "interleaved"),
        (dit(), "stacked"),
    ] {
        let Adapted { base, lokr, merged } = Adapted::new(weights, 0.5, |_| true);
        write("dit.safetensors", &base, &[]);
        write("merged.safetensors", &merged, &[]);
        write(
            "lokr",
            &renamed(&lokr, flattened),
            &[("qkv_layout", if layout == "interleaved" { "grouped" } else { layout })],
        );
        let flags = format!("--model-path base --qkv-layout {layout} --steps 2 --transformer");
        let (latents, said) = sandbox.latents(&format!("{flags} dit.safetensors --lora lokr:0.5"));
        assert_close("latents", &latents, &sandbox.latents(&format!("{flags} merged.safetensors")).0, 2e-5);
        assert!(said.contains("effective scale 0.5 and 1\n"), "{said}");
    }
}

fn lokr_on_quantised_weights(choices: &[(&str, f64)]) {
    let sandbox = Sandbox::with_base();
    if choices[0].0.contains("cuda") && !sandbox.has_gpu() {
        return;
    }
    let (equivalent, original) = (write_comfy(&sandbox), tensors::original_dit(&dit(), None));
    let lokr = Adapted::new(original, 1.0, |name| name.contains("blocks")).lokr;
    tensors::write(&sandbox.path("lokr"), &renamed(&lokr, |name| format!("diffusion_model.{name}")), &[]);
    // The first block has a LoRA beside its LoKr, and the second does not.
    let mut lora = comfy_lora();
    lora.retain(|name, _| name.contains("blocks.0"));
    tensors::write(&sandbox.path("lora"), &lora, &[]);
    let adapters = "--steps 2 --lora lora --lora lokr:4";
    let expected = sandbox.latents(&format!("{equivalent} {adapters}")).0;
    for (flags, limit) in choices {
        let flags = format!("--model-path base --transformer comfy --text-encoder text --vae vae {adapters} {flags}");
        assert_close("latents", &sandbox.latents(&flags).0, &expected, *limit);
    }
}

#[test]
fn a_lokr_on_quantised_weights_loses_nothing() {
    lokr_on_quantised_weights(&[("", 2e-5)]);
}

#[test]
fn cuda_keeps_a_lokr_beside_8_bit_matmuls() {
    lokr_on_quantised_weights(&[("--device cuda --linear int8", 4e-2), ("--device cuda --linear fp8", 1.2e-1)]);
}

#[test]
fn a_lokr_is_scaled_as_its_trainer_does_or_is_refused() {
    let sandbox = Sandbox::with_base();
    let plan = |tensors: &[(&str, &[usize])]| {
        let zeros = |shape: &[usize]| Tensor::new(Dtype::BF16, shape, &vec![0.0; shape.iter().product()]);
        let named = tensors.iter().map(|(role, shape)| (format!("blocks.0.mlp.fc2.{role}"), zeros(shape)));
        tensors::write(&sandbox.path("peft/adapter_model.safetensors"), &named.collect(), &[]);
        sandbox.small("plan --model-path base --lora peft")
    };
    let (w1, w2): ((_, &[_]), (_, &[_])) = (("lokr_w1", &[8, 4]), ("lokr_w2", &[32, 32]));
    for (tensors, fragments) in [
        (&[w1][..], ["fc2.lokr_w1`", "rest of its pair"]),
        (&[w2], ["fc2.lokr_w2`", "rest of its pair"]),
        (&[w1, ("lokr_w2_a", &[32, 2])], ["fc2.lokr_w1`", "rest of its pair"]),
        (&[w1, ("lokr_w2_a", &[32, 2]), ("lokr_w2_b", &[3, 32])], ["lokr_w2_a`", "needs [32, 3]"]),
        (&[w1, w2, ("lokr_w2_a", &[32, 2]), ("lokr_w2_b", &[2, 32])], ["lokr_w2`", "also stored as two"]),
        (&[w1, ("lokr_w2", &[32, 16])], ["[256, 64]", "needs [256, 128]"]),
        (&[w1, ("lokr_w2", &[0, 32])], ["[0, 128]", "another model"]),
        (&[w1, w2, ("lokr_t2", &[2, 2, 1, 1])], ["lokr_t2", "leaving it out"]),
        (&[("hada_w1_a", &[256, 2])], ["LoHa", "give a LoRA or a LoKr"]),
        (&[("curve_A.weight", &[2, 8]), ("curve_B.weight", &[256, 2])], ["time table of another DiT", "leave it out"]),
    ] {
        plan(tensors).fails(2, &fragments);
    }
    sandbox.write("peft/adapter_config.json", r#"{"peft_type": "LOKR", "r": 64, "alpha": 16}"#);
    assert!(plan(&[w1, w2]).succeeds().stderr.contains("effective scale 0.25"));
}
