//! Quantising to NVFP4, against another implementation. `tests/golden/nvfp4.py` makes the expected values.

use super::*;
use crate::runtime::cuda::parity::nvfp4::blank;
use crate::runtime::testing::{decode, run_on_cpu};

/// Runs the quantiser with `run`, and compares every bit of the values, the rows' scales and the block scales.
fn check_against_comfy_kitchen(run: impl FnOnce(&Kernel<Data>) -> Vec<Vec<f32>>) {
    let golden =
        safetensors::SafeTensors::deserialize(include_bytes!("../../../../tests/golden/nvfp4.safetensors")).unwrap();
    let read = |name, dtype| decode(dtype, golden.tensor(name).unwrap().data());
    let size = [0, 1].map(|axis| golden.tensor("x").unwrap().shape()[axis] as u32);
    let x = Data { values: read("x", Bf16), ..Data::blank(Bf16, size) };
    let outputs = run(&Kernel::AddNorm(AddNorm::convert(x, blank(size, 1))));
    let expected = [("quantised", DType::F4), ("row_scales", F32), ("block_scales", DType::F8)];
    assert_eq!(outputs.len(), expected.len());
    for (actual, (name, dtype)) in outputs.iter().zip(expected) {
        let expected = read(name, dtype);
        let differs = actual.iter().zip(&expected).position(|(a, e)| a.to_bits() != e.to_bits());
        assert_eq!((actual.len(), differs), (expected.len(), None), "{name}");
    }
}

#[test]
fn the_reference_quantises_to_nvfp4_as_comfy_kitchen_does() {
    check_against_comfy_kitchen(|kernel| run_on_cpu(kernel, 2));
}

#[test]
fn cuda_quantises_to_nvfp4_as_comfy_kitchen_does() {
    let Some(mut t) = parity() else { return };
    check_against_comfy_kitchen(|kernel| t.run_on_gpu(kernel).unwrap().into_iter().map(|(_, values)| values).collect());
}

#[test]
fn cuda_a_nan_reaches_the_scale_of_its_4_bit_row() {
    let Some(mut t) = parity() else { return };
    let mut x = t.random(F32, [2, 64]);
    x.values[70] = f32::NAN;
    let scales = t.run_on_gpu(&Kernel::AddNorm(AddNorm::convert(x, blank([2, 64], 1)))).unwrap().remove(1).1;
    assert!(scales[0] > 0.0 && scales[1].is_nan());
}
