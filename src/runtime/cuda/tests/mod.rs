//! The doctor's comparisons with the CPU, and those that are too heavy for it.

mod attention;
mod compiled;
mod nvfp4;

use super::dispatch::launch;
use super::driver::{DeviceSpan, Module};
use super::int8_method::{FINISH, FUSED, Int8Shape};
use super::launcher::Launcher;
use super::params::{GatherParams, kernel_names};
use super::parity::{CASES, Parity};
use crate::runtime::testing::Data;
use crate::runtime::testing::gpu;
use crate::testing::checks::skip;
use h3run_plan::DType::{Bf16, F32};
use h3run_plan::*;

fn parity() -> Option<Parity> {
    Some(Parity::new(&gpu()?).unwrap())
}

#[test]
fn cuda_every_kernel_has_a_case_and_agrees_with_its_reference() {
    const EMPTY_PTX: &[u8] = b".version 7.0\n.target sm_80\n.address_size 64\n\0";
    let Some(gpu) = gpu() else { return };
    let mut t = Parity::new(&gpu).unwrap();
    let failures = Vec::from_iter(CASES.iter().filter_map(|(name, case)| Some((name, case(&mut t).err()?))));
    assert!(failures.is_empty(), "{failures:#?}");
    if !t.has_fp8 {
        return skip("fp8", "this GPU has no FP8, so some kernels have not run");
    }

    // A launcher that has no kernels refuses each op with the name of the one that it wanted.
    let context = gpu.context().unwrap();
    let (module, workspace) = (Module::load(&context, EMPTY_PTX, &[]).unwrap(), DeviceSpan { address: 0, bytes: 0 });
    let empty = Launcher::new(module, context.new_stream().unwrap(), workspace).unwrap();
    let refusals = Vec::from_iter(t.launched.iter().map(|kernel| launch(&empty, kernel).unwrap_err().to_string()));
    // The case for int8 goes through every method by itself.
    let tiles = Vec::from_iter(FUSED.iter().chain([&FINISH]).map(|tile| tile.kernel));
    for name in kernel_names().into_iter().filter(|name| !tiles.contains(name)).map(|name| format!("{name:?}")) {
        assert!(refusals.iter().any(|refusal| refusal.ends_with(&name)), "no case launches {name}");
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
