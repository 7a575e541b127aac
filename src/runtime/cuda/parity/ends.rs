//! Cases for the steps at the ends of each network, and for those of the encoders and the audio decoder.

use super::{Data, Parity};
use crate::error::Result;
use h3run_plan::DType::{Bf16, F16, F32, U8};
use h3run_plan::*;

pub fn elementwise_and_gather(t: &mut Parity) -> Result {
    for (input, output, activation, accumulate) in [
        (F32, Bf16, ActivationFn::Silu, false),
        (Bf16, F32, ActivationFn::Identity, true),
        (F16, F16, ActivationFn::Clamp, false),
        (F32, F32, ActivationFn::Gelu, false),
        (F32, F32, ActivationFn::GeluTanh, false),
        (F32, F32, ActivationFn::Deviation, false),
        (F32, F16, ActivationFn::SoftClamp, false),
        (F32, F32, ActivationFn::Reciprocal, false),
        (U8, F16, ActivationFn::RoundToF16, false),
    ] {
        let (x, y) = (Some(t.random(input, [43, 7])), t.random(output, [43, 7]).strided(9));
        let (scale, bias) = (Some(t.random(F32, [if accumulate { 43 } else { 1 }, 7])), Some(t.random(F32, [1, 7])));
        t.check(Kernel::Elementwise(Elementwise { x, scale, bias, y, activation, factor: 0.3, accumulate }))?;
    }
    t.check(Kernel::Elementwise(Elementwise::zero(Data::blank(F32, [3, 5]))))?;
    let (x, indices) = (t.random(F32, [11, 96]), t.indices([37, 24], 11 * 96));
    t.check(Kernel::Gather(Gather { x, indices, y: Data::blank(F32, [37, 24]) }))
}

pub fn mix_blocks(t: &mut Parity) -> Result {
    for (dtype, [blocks_out, blocks_in], block_cols) in [(Bf16, [3, 8], 21), (F32, [7, 5], 1), (Bf16, [1, 1], 300)] {
        let x = t.random(dtype, [13, blocks_in * block_cols]).strided(blocks_in * block_cols + 3);
        let (weight, y) = (t.random(F32, [blocks_out, blocks_in]), Data::blank(dtype, [13, blocks_out * block_cols]));
        t.check(Kernel::MixBlocks(MixBlocks { x, weight, y }))?;
    }
    Ok(())
}

pub fn stitch(t: &mut Parity) -> Result {
    let (down, across) =
        (Axis { starts: vec![0, 4], tile_pixels: 12 }, Axis { starts: vec![0, 4, 12], tile_pixels: 12 });
    let places = (0..16).map(|y| down.locate(y)).chain((0..24).map(|x| across.locate(x)));
    let axes = Data::integers(4, places.flatten());
    for (output, first_frame, carried) in [(U8, 1, true), (F32, 3, false)] {
        let geometry = StitchGeometry {
            first_frame,
            height: 16,
            tiles_across: 3,
            rows_per_tile: 3 * 9 + 5,
            patches_down: 3,
            patches_across: 3,
            patch_pixels: 4,
            patch_frames: 2,
            pixel_mean: [0.5, 0.4, 0.3],
            pixel_std: [0.2, 0.25, 0.3],
        };
        let (tiles, bias) = (t.random(F16, [6 * 32, 96]), t.random(F32, [1, 96]));
        let (carry, y) = (carried.then(|| t.random(F32, [2 * 16, 72])), Data::blank(output, [3 * 16, 72]));
        t.check(Kernel::Stitch(Stitch { tiles, bias, axes: Some(axes.clone()), carry, y, geometry }))?;

        let geometry = StitchGeometry { tiles_across: 1, patches_down: 4, patches_across: 6, ..geometry };
        let (tiles, bias, y) = (t.random(F16, [3 * 24, 96]), t.random(F32, [1, 96]), Data::blank(output, [3 * 16, 72]));
        t.check(Kernel::Stitch(Stitch { tiles, bias, axes: None, carry: None, y, geometry }))?;
    }
    Ok(())
}

pub fn audio_kernels(t: &mut Parity) -> Result {
    for (transpose_taps, size) in [(None, [5, 1101]), (Some(3), [367, 15])] {
        let (direction, gain) = (t.random(F32, [5, 1101]), t.random(F32, [5, 1]));
        t.check(Kernel::WeightNorm(WeightNorm {
            direction,
            gain: transpose_taps.is_none().then_some(gain),
            y: Data::blank(F32, size),
            transpose_taps,
        }))?;
    }
    for window in [
        Window { taps: 11, first: -25, step: 5, upsample: 1, stride: 1 },
        Window { taps: 10, first: -3, step: 1, upsample: 1, stride: 5 },
        Window { taps: 9, first: 2, step: -1, upsample: 5, stride: 1 },
    ] {
        let (x, y) = (
            t.random(F32, [2 * 35, 3]),
            Data::blank(
                if window.stride > 1 { F16 } else { F32 },
                [2 * 35 * window.upsample / window.stride, 3 * window.taps],
            ),
        );
        t.check(Kernel::Unfold(Unfold { x, y, sequences: 2, window }))?;
    }
    for length in [1, 37] {
        let (x, filter) = (t.random(F32, [2 * length, 5]), Data::random(&mut t.generator, F32, [1, 12], 0.3));
        let (alpha, beta, y) = (t.random(F32, [1, 5]), t.random(F32, [1, 5]), Data::blank(F32, [4 * length, 5]));
        t.check(Kernel::UpsampleSnake(UpsampleSnake { x, filter: filter.clone(), alpha, beta, y, sequences: 2 }))?;
        let (x, y) = (t.random(F32, [4 * length, 5]), Data::blank(F32, [2 * length, 5]));
        t.check(Kernel::Downsample(Downsample { x, filter, y, sequences: 2 }))?;
    }
    Ok(())
}

pub fn encoder_kernels(t: &mut Parity) -> Result {
    let (qkv, bias, rope) = (t.random(Bf16, [13, 6 * 72]), Some(t.random(F32, [1, 6 * 72])), t.random(F32, [13, 72]));
    t.check(Kernel::Rope(Rope { qkv, bias, rope }))?;
    let (table, indices, shares) = (t.random(F32, [9, 50]), t.indices([21, 4], 9), t.random(F32, [21, 4]));
    t.check(Kernel::Interpolate(Interpolate { table, indices, shares, y: Data::blank(F32, [21, 50]) }))?;
    for padded in [3, 8] {
        let x = t.random(F16, [5, 3 * 27]);
        t.check(Kernel::Transpose(Transpose { x, y: Data::blank(F16, [5, 27 * padded]), run: 27 }))?;
    }
    let (x, alpha) = (t.random(F32, [77, 3]), t.random(F32, [1, 3]));
    t.check(Kernel::Snake(Snake { x, alpha, y: Data::blank(F32, [77, 3]) }))
}
