//! A LoRA beside each form of matmul, and one whose qkv factors are block-diagonal.

use super::tensors::{self, Dice, Format, Tensor, Tensors, is_block_matrix};
use super::{Sandbox, checks, loras};
use safetensors::Dtype;

const RANK: usize = 16;

/// Factors for each matrix of the blocks under diffusers' names, which change it by about twice its own size.
fn separate_factors() -> Tensors {
    let (mut factors, mut dice) = (Tensors::new(), Dice(5));
    for (name, weight) in loras::dit().iter().filter(|(name, weight)| weight.shape.len() == 2 && is_block_matrix(name))
    {
        let (module, rows, cols) = (name.trim_end_matches(".weight"), weight.shape[0], weight.shape[1]);
        let up = Vec::from_iter(dice.signs(rows * RANK).iter().map(|sign| sign * weight.magnitude() / 2.0));
        factors.insert(
            format!("{module}.lora_A.weight"),
            Tensor::new(Dtype::BF16, &[RANK, cols], &dice.signs(RANK * cols)),
        );
        factors.insert(format!("{module}.lora_B.weight"), Tensor::new(Dtype::BF16, &[rows, RANK], &up));
    }
    factors
}

/// The same LoRA as ComfyUI's Turbo files hold it: the `down` factors of q, k and v stacked, and their `up` factors along
/// a diagonal.
pub fn block_diagonal_factors() -> Tensors {
    let (separate, parts) = (separate_factors(), [".to_q.", ".to_k.", ".to_v."]);
    let mut widened = separate.clone();
    for (name, factor) in &mut widened {
        let Some(third) = parts.iter().position(|part| name.contains(part)) else { continue };
        if name.contains("lora_A") {
            let stacked = parts.map(|part| separate[&name.replace(parts[third], part)].values()).concat();
            *factor = Tensor::new(factor.dtype, &[3 * RANK, factor.shape[1]], &stacked);
            continue;
        }
        let mut values = vec![0.0; factor.shape[0] * 3 * RANK];
        for (wide, own) in values.chunks_mut(3 * RANK).zip(factor.values().chunks(RANK)) {
            wide[third * RANK..][..RANK].copy_from_slice(own);
        }
        *factor = Tensor::new(factor.dtype, &[factor.shape[0], 3 * RANK], &values);
    }
    tensors::original_dit(&widened, None)
}

#[test]
fn the_zeros_of_block_diagonal_factors_are_skipped_unless_any_is_not_zero() {
    let sandbox = Sandbox::with_base();
    let (diagonal, name) = (block_diagonal_factors(), "blocks.1.attn.qkv_proj.lora_B.weight");
    let (mut stray, mut values) = (diagonal.clone(), diagonal[name].values());
    let in_the_last_row = values.len() - 3 * RANK;
    values[in_the_last_row] = 1.0;
    stray.insert(name.into(), Tensor::new(Dtype::BF16, &diagonal[name].shape, &values));
    for (file, factors) in [("separate", separate_factors()), ("diagonal", diagonal), ("stray", stray)] {
        tensors::write(&sandbox.path(file), &factors, &[]);
    }

    let files = ["separate", "diagonal", "stray"];
    let [separate, diagonal, stray] = files.map(|file| sandbox.latents(&format!("--model-path base --lora {file}")).0);
    checks::assert_close("latents", &diagonal, &separate, 2e-5);
    assert!(distance(&stray, &diagonal) > 1e-4);
    let [separate, diagonal, stray] = files.map(|file| {
        let plan = sandbox.json(&format!("plan --model-path base --device cpu --short-edge 32 --lora {file}"));
        let denoise = plan["stages"].as_array().unwrap().iter().find(|stage| stage["name"] == "denoise").unwrap();
        denoise["flops"]["matmul_f32"].as_f64().unwrap()
    });
    assert!(diagonal == separate && stray > diagonal, "{separate} {diagonal} {stray}");
}

/// Relative to `expected`. It is NaN if either has a NaN.
fn distance(actual: &[f32], expected: &[f32]) -> f32 {
    let squares: f32 = actual.iter().zip(expected).map(|(a, e)| (a - e).powi(2)).sum();
    (squares / expected.iter().map(|e| e * e).sum::<f32>()).sqrt()
}

/// A LoRA that was lost, or rotated or scaled wrongly, would leave an error as large as its whole effect.
#[test]
fn cuda_a_lora_has_its_effect_whether_it_is_merged_or_runs_as_a_branch() {
    let sandbox = Sandbox::with_base();
    if !sandbox.has_gpu() {
        return;
    }
    let has_nvfp4 = sandbox.run("plan --device cuda --linear nvfp4 --memory 9GiB").status == Some(0);
    let has_fp8 = sandbox.run("plan --device cuda --linear fp8 --memory 9GiB").status == Some(0);
    tensors::write(&sandbox.path("diagonal"), &block_diagonal_factors(), &[]);
    let only_v = separate_factors().into_iter().filter(|(name, _)| name.contains(".to_v.") || name.contains("net.2"));
    tensors::write(&sandbox.path("only_v"), &only_v.collect(), &[]);
    let request = "--model-path base --transformer dit.safetensors --steps 2";
    for (stored, matmuls) in [
        (None, &["bf16", "int8", "fp8", "nvfp4"][..]),
        (Some(Format::ConvRot(64)), &["int8", "fp8", "nvfp4"]),
        (Some(Format::Fp8), &["int8", "fp8", "nvfp4"]),
        (Some(Format::Nvfp4), &["nvfp4"]),
    ] {
        let (dit, _) = tensors::quantised(&loras::dit(), |name| if is_block_matrix(name) { stored } else { None });
        tensors::write(&sandbox.path("dit.safetensors"), &tensors::original_dit(&dit, None), &[]);
        let adapted = format!("{request} --lora diagonal --lora only_v:-0.5");
        let expected = sandbox.latents(&adapted).0;
        let effect = distance(&sandbox.latents(request).0, &expected);
        for &linear in matmuls {
            let (is_offered, share_max) = match linear {
                "nvfp4" => (has_nvfp4, 0.4),
                "fp8" => (has_fp8, 0.15),
                _ => (true, 0.05),
            };
            if !is_offered {
                checks::skip(linear, "this GPU lacks that format");
                continue;
            }
            let error = distance(&sandbox.latents(&format!("{adapted} --device cuda --linear {linear}")).0, &expected);
            println!("{linear}: an error of {error:.4} beside an effect of {effect:.4}");
            assert!(error < share_max * effect, "{linear}: {error} beside {effect}");
        }
    }
}
