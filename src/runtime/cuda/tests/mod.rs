//! The doctor's comparisons with the CPU, and those that are too heavy for it.

mod attention;
mod compiled;
mod nvfp4;

use super::arguments::Operand;
use super::compile::Images;
use super::dispatch::launch;
use super::driver::{DeviceMemory, DeviceSpan};
use super::family::Family;
use super::int8_method::Int8Shape;
use super::kernels::Kernels;
use super::launcher::Launcher;
use super::params::{GatherParams, all_kernels};
use super::parity::{CASES, Parity};
use crate::runtime::testing::Data;
use crate::runtime::testing::gpu;
use crate::testing::checks::skip;
use h3run_plan::DType::{Bf16, F32};
use h3run_plan::*;

fn parity() -> Option<Parity> {
    Some(Parity::new(&gpu()?, &Images::default()).unwrap())
}

#[test]
fn cuda_every_kernel_has_a_case_and_agrees_with_its_reference() {
    let Some(gpu) = gpu() else { return };
    let mut t = Parity::new(&gpu, &Images::default()).unwrap();
    let failures = Vec::from_iter(CASES.iter().filter_map(|(name, case)| Some((name, case(&mut t).err()?))));
    assert!(failures.is_empty(), "{failures:#?}");
    if !t.has_fp8 {
        return skip("fp8", "this GPU has no FP8, so some kernels have not run");
    }

    // A launcher that has no kernels refuses each op with the name of the one that it wanted.
    let (kernels, workspace) = (Kernels::load(&gpu, &Images::default()).unwrap(), DeviceSpan { address: 0, bytes: 0 });
    let empty = Launcher::new(&gpu, kernels, t.launcher.stream.clone(), workspace).unwrap();
    // The operands have been freed, and a tensor map must point at memory.
    let memory = DeviceMemory::new(t.launcher.stream.context(), 256).unwrap();
    let moved =
        |kernel: &Kernel<Operand>| kernel.map(|&operand, _| Operand { address: memory.span(0..0).address, ..operand });
    let wanted = |kernel| launch(&empty, &moved(kernel)).unwrap_err().to_string();
    let families =
        |kernel: &Kernel<Operand>| Family::of_kernel(&kernel.map(|operand, _| operand.shape), gpu.uses_wgmma);
    let refusals = Vec::from_iter(t.launched.iter().map(|kernel| (wanted(kernel), families(kernel))));
    for (family, name) in all_kernels() {
        // The case for int8 goes through every method by itself.
        let is_method = matches!(family, Family::MatmulInt8 | Family::HopperMatmulInt8);
        let is_replaced = if gpu.uses_wgmma {
            family == Family::Attention8Bit || name == "attention_f16_128"
        } else {
            family.needs_wgmma()
        };
        let mut own = refusals.iter().filter(|(refusal, _)| refusal.ends_with(&format!("{name:?}"))).peekable();
        assert!(own.peek().is_some() || is_method || is_replaced, "no case launches {name}");
        assert!(own.all(|(_, families)| families.contains(&family)), "a run would not compile {name}");
    }
}

#[test]
fn cuda_a_kernel_is_not_launched_with_the_parameters_of_another() {
    let Some(t) = parity() else { return };
    let params = GatherParams { x: None.into(), indices: None.into(), y: None.into() };
    let refusal = t.launcher.on_grid("snake", [1, 1, 1], 32, &params).unwrap_err();
    assert_eq!(refusal.to_string(), "the CUDA kernel \"snake\" does not take GatherParams");
}

/// The last rows lie more than 2^32 elements from the first, in an allocation of 9 GiB.
#[test]
fn cuda_offsets_do_not_wrap_at_32_bits() {
    let Some(mut t) = parity() else { return };
    let (far, near) = (t.random(Bf16, [10, 192]).strided(1 << 29), t.random(Bf16, [10, 192]));
    t.check(Kernel::QkNormRope(QkNormRope {
        qkv: MatmulOutput::plain(far.clone(), None),
        tile_means: None,
        sequence_rows: 10,
        weights: None,
        rope: None,
        first_position: 0,
        heads: Heads { query: 1, key_value: 1, size: 64 },
        eps: 1e-5,
    }))
    .unwrap();
    t.check(Kernel::SwiGlu(SwiGlu {
        x: MatmulOutput::plain(far.clone(), None),
        y: Activations::plain(Data::blank(Bf16, [10, 96])),
    }))
    .unwrap();
    let branch = Gated { matmul: MatmulOutput::plain(near.clone(), None), gate: None };
    t.check(Kernel::Residual(Residual { x: far.clone(), branch, classes: None })).unwrap();
    t.check(Kernel::Elementwise(Elementwise::copy(near.clone(), far.clone()))).unwrap();
    let matmul = t.int8_matmul(10, Int8Shape { outputs: 192, inputs: 16, lora_rank: 0, has_swiglu: false }, Bf16);
    t.check(Kernel::Int8Matmul(Int8Matmul { y: far.clone(), ..matmul })).unwrap();
    t.check(Kernel::AddNorm(AddNorm::convert(far, Activations::plain(near)))).unwrap();
}

/// The weights make two stripes, of which the second is narrower.
#[test]
fn cuda_int8_tiles_are_each_computed_once_when_the_weights_take_several_stripes() {
    let Some(mut t) = parity() else { return };
    let matmul = t.int8_matmul(129, Int8Shape { outputs: 784, inputs: 16_384, lora_rank: 0, has_swiglu: false }, Bf16);
    t.check(Kernel::Int8Matmul(matmul)).unwrap();
}
