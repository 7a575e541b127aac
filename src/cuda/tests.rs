//! Each kernel against its CPU twin, at awkward sizes. Every tensor has an allocation of its own, so that the
//! simulator and compute-sanitizer see an overrun.

use super::compile::{Image, compile, load_kernels, nvrtc_version};
use super::driver::DeviceMemory;
use super::launch::{KERNEL_NAMES, Launcher, Operand};
use crate::inputs::Generator;
use crate::testing::checks::{assert_close, skip};
use crate::testing::operands::{Data, decode, encode, run_on_cpu};
use crate::testing::{gpu, pick};
use cudarc::driver::CudaStream;
use h3run_plan::DType::{self, Bf16, F16, F32, U8};
use h3run_plan::*;
use std::sync::Arc;

struct Twins {
    launcher: Launcher,
    stream: Arc<CudaStream>,
    _workspace: DeviceMemory,
    generator: Generator,
}

impl Twins {
    fn new() -> Option<Self> {
        let gpu = gpu()?;
        let context = gpu.context().unwrap();
        let (stream, workspace) = (context.new_stream().unwrap(), DeviceMemory::new(&context, 1 << 20).unwrap());
        let launcher = Launcher::new(load_kernels(&gpu, &context).unwrap(), stream.clone(), workspace.span(0..1 << 20));
        Some(Self { launcher: launcher.unwrap(), stream, _workspace: workspace, generator: Generator::new(3) })
    }

    fn random(&mut self, dtype: DType, size: [u32; 2]) -> Data {
        Data::random(&mut self.generator, dtype, size, 2.0)
    }

    fn indices(&mut self, [rows, cols]: [u32; 2], count: u32) -> Data {
        Data::integers(cols, (0..rows * cols).map(|_| pick(&mut self.generator, 0..=count - 1)))
    }

    fn run_on_gpu(&mut self, kernel: &Kernel<Data>) -> (Shape, Vec<f32>) {
        let row_span = |memory: &DeviceMemory, shape: Shape, row: u32| {
            let start = u64::from(row) * u64::from(shape.stride) * shape.dtype.bytes();
            memory.span(start..start + u64::from(shape.cols) * shape.dtype.bytes())
        };
        let mut tensors = Vec::new();
        let placed = kernel.map(|data @ &Data { shape, .. }, access| {
            let memory = DeviceMemory::new(self.stream.context(), shape.extent_bytes()).unwrap();
            for row in 0..shape.rows {
                row_span(&memory, shape, row)
                    .write(&self.stream, &encode(shape.dtype, data.row(row as usize)))
                    .unwrap();
            }
            let span = memory.span(0..shape.extent_bytes());
            tensors.push((memory, shape, access));
            (span, shape)
        });
        self.launcher.prepare(&placed.map(|&(span, shape), _| (span.address, shape))).unwrap();
        self.launcher.launch(&placed.map(|&(span, shape), _| Operand::new(span, shape))).unwrap();

        let (memory, shape, _) = tensors.iter().find(|(_, _, access)| *access != Access::Read).unwrap();
        let mut bytes = vec![0; (shape.elements() * shape.dtype.bytes()) as usize];
        for (row, bytes) in (0..).zip(bytes.chunks_mut(shape.cols as usize * shape.dtype.bytes() as usize)) {
            row_span(memory, *shape, row).read(&self.stream, bytes).unwrap();
        }
        (*shape, decode(shape.dtype, &bytes))
    }

    /// Row by row, so that one wrong row of many cannot hide. The limit is two roundings to the output's type.
    #[track_caller]
    fn check(&mut self, kernel: Kernel<Data>) {
        let ((shape, actual), expected) = (self.run_on_gpu(&kernel), run_on_cpu(&kernel, 2));
        let limit = match shape.dtype {
            Bf16 => 1.0 / 256.0,
            F16 | U8 => 1.0 / 2048.0,
            _ => 1e-5,
        };
        let run = (shape.cols as usize).max(64);
        for (index, (actual, expected)) in actual.chunks(run).zip(expected.chunks(run)).enumerate() {
            assert_close(&format!("row {index} of {shape:?}"), actual, expected, limit);
        }
    }
}

#[test]
fn cuda_linear() {
    let Some(mut t) = Twins::new() else { return };
    for (input, output, [rows, cols, depth]) in
        [(Bf16, Bf16, [37, 72, 40]), (Bf16, F32, [3, 24, 8]), (F16, F16, [131, 8, 64]), (F32, F32, [70, 1, 14])]
    {
        let (x, weight) = (t.random(input, [rows, depth]).strided(3 * depth), t.random(input, [cols, depth]));
        t.check(Kernel::Linear(Linear { x, weight, y: Data::blank(output, [rows, cols]) }));
    }
}

#[test]
fn cuda_attention() {
    let Some(mut t) = Twins::new() else { return };
    for (dtype, length, sequences, [query, key_value, size], causal) in [
        (Bf16, 1, 1, [1, 1, 128], false),
        (Bf16, 128, 1, [1, 1, 128], false),
        (Bf16, 161, 2, [2, 2, 128], false),
        (Bf16, 290, 1, [4, 2, 128], true),
        (Bf16, 33, 1, [3, 1, 64], true),
        (F16, 197, 3, [2, 2, 64], false),
        (F16, 130, 1, [1, 1, 64], true),
        (F16, 31, 1, [1, 1, 128], false),
        (Bf16, 139, 2, [3, 3, 72], false),
        (F32, 19, 2, [2, 2, 256], true),
        (F32, 7, 1, [4, 2, 40], false),
    ] {
        let qkv = t.random(dtype, [length * sequences, (query + 2 * key_value) * size]);
        t.check(Kernel::Attention(Attention { qkv, heads: Heads { query, key_value, size }, sequences, causal }));
    }
}

#[test]
fn cuda_attention_with_scores_that_would_overflow_a_plain_softmax() {
    let Some(mut t) = Twins::new() else { return };
    let qkv = Data::random(&mut t.generator, Bf16, [150, 3 * 128], 16.0);
    t.check(Kernel::Attention(Attention {
        qkv,
        heads: Heads { query: 1, key_value: 1, size: 128 },
        sequences: 1,
        causal: false,
    }));
}

#[test]
fn cuda_norm() {
    let Some(mut t) = Twins::new() else { return };
    for (input, output, cols, modulated) in
        [(Bf16, Bf16, 5376, true), (F32, F16, 264, false), (Bf16, F32, 8, true), (F32, Bf16, 1032, false)]
    {
        let x = Data::random(&mut t.generator, input, [7, cols], 1e7);
        let (weight, y) = (t.random(F32, [1, cols]), Data::blank(output, [7, cols]));
        let shift = Some(t.random(input, [3, cols]).strided(6 * cols));
        let (scale, classes) = modulated.then(|| (t.random(Bf16, [3, cols]), t.indices([7, 1], 3))).unzip();
        t.check(Kernel::Norm(Norm { x, weight, scale, shift, classes, y, centred: !modulated, eps: 1e-5 }));
    }
}

#[test]
fn cuda_qk_norm_rope() {
    let Some(mut t) = Twins::new() else { return };
    for (dtype, [query, key_value, size], pairs, biased) in [
        (Bf16, [3, 3, 128], Some(48), false),
        (Bf16, [4, 1, 128], Some(64), false),
        (Bf16, [2, 1, 64], None, false),
        (F16, [3, 3, 64], Some(24), true),
    ] {
        let cols = (query + 2 * key_value) * size;
        let (qkv, rope) = (t.random(dtype, [21, cols]), pairs.map(|pairs| t.random(F32, [7, 2 * pairs])));
        let (bias, weights) = (biased.then(|| t.random(F32, [1, cols])), (!biased).then(|| t.random(F32, [2, size])));
        t.check(Kernel::QkNormRope(QkNormRope {
            qkv,
            bias,
            weights,
            rope,
            heads: Heads { query, key_value, size },
            eps: 1e-5,
        }));
    }
}

#[test]
fn cuda_swiglu() {
    let Some(mut t) = Twins::new() else { return };
    for (dtype, spread, biased) in [(Bf16, 300.0, false), (F16, 3.0, true)] {
        let (x, bias) =
            (Data::random(&mut t.generator, dtype, [23, 208], spread), biased.then(|| t.random(F32, [1, 208])));
        t.check(Kernel::SwiGlu(SwiGlu { x, bias, y: Data::blank(dtype, [23, 104]) }));
    }
}

#[test]
fn cuda_residual() {
    let Some(mut t) = Twins::new() else { return };
    for (stream, dtype, biased, classes) in [(Bf16, Bf16, false, 3), (F32, F16, true, 1), (F32, Bf16, false, 0)] {
        let (x, branch) = (t.random(stream, [29, 72]), t.random(dtype, [29, 72]));
        let (bias, gate) = (
            biased.then(|| t.random(F32, [1, 72])),
            (classes > 0).then(|| t.random(stream, [classes, 72]).strided(144)),
        );
        let classes = (classes > 1).then(|| t.indices([29, 1], classes));
        t.check(Kernel::Residual(Residual { x, branch, bias, gate, classes }));
    }
}

#[test]
fn cuda_elementwise_and_gather() {
    let Some(mut t) = Twins::new() else { return };
    for (input, output, activation, accumulate) in [
        (F32, Bf16, Activation::Silu, false),
        (Bf16, F32, Activation::Identity, true),
        (F16, F16, Activation::Clamp, false),
        (F32, F32, Activation::Gelu, false),
        (F32, F32, Activation::GeluTanh, false),
        (F32, F32, Activation::Deviation, false),
        (U8, F16, Activation::RoundToF16, false),
    ] {
        let (x, y) = (Some(t.random(input, [43, 7])), t.random(output, [43, 7]).strided(9));
        let (scale, bias) = (Some(t.random(F32, [if accumulate { 43 } else { 1 }, 7])), Some(t.random(F32, [1, 7])));
        t.check(Kernel::Elementwise(Elementwise { x, scale, bias, y, activation, factor: 0.3, accumulate }));
    }
    t.check(Kernel::Elementwise(Elementwise::zero(Data::blank(F32, [3, 5]))));
    let (x, indices) = (t.random(F32, [11, 96]), t.indices([37, 24], 11 * 96));
    t.check(Kernel::Gather(Gather { x, indices, y: Data::blank(F32, [37, 24]) }));
}

#[test]
fn cuda_stitch() {
    let Some(mut t) = Twins::new() else { return };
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
        t.check(Kernel::Stitch(Stitch { tiles, bias, axes: axes.clone(), carry, y, geometry }));
    }
}

#[test]
fn cuda_audio_kernels() {
    let Some(mut t) = Twins::new() else { return };
    for (transpose_taps, size) in [(None, [5, 1101]), (Some(3), [367, 15])] {
        let (direction, gain) = (t.random(F32, [5, 1101]), t.random(F32, [5, 1]));
        t.check(Kernel::WeightNorm(WeightNorm { direction, gain, y: Data::blank(F32, size), transpose_taps }));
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
        t.check(Kernel::Unfold(Unfold { x, y, sequences: 2, window }));
    }
    for length in [1, 37] {
        let (x, filter) = (t.random(F32, [2 * length, 5]), Data::random(&mut t.generator, F32, [1, 12], 0.3));
        let (alpha, beta, y) = (t.random(F32, [1, 5]), t.random(F32, [1, 5]), Data::blank(F32, [4 * length, 5]));
        t.check(Kernel::UpsampleSnake(UpsampleSnake { x, filter: filter.clone(), alpha, beta, y, sequences: 2 }));
        let (x, y) = (t.random(F32, [4 * length, 5]), Data::blank(F32, [2 * length, 5]));
        t.check(Kernel::Downsample(Downsample { x, filter, y, sequences: 2 }));
    }
}

#[test]
fn cuda_encoder_kernels() {
    let Some(mut t) = Twins::new() else { return };
    let (qkv, bias, rope) = (t.random(Bf16, [13, 6 * 72]), Some(t.random(F32, [1, 6 * 72])), t.random(F32, [13, 72]));
    t.check(Kernel::Rope(Rope { qkv, bias, rope }));
    let (table, indices, shares) = (t.random(F32, [9, 50]), t.indices([21, 4], 9), t.random(F32, [21, 4]));
    t.check(Kernel::Interpolate(Interpolate { table, indices, shares, y: Data::blank(F32, [21, 50]) }));
    for padded in [3, 8] {
        let x = t.random(F16, [5, 3 * 27]);
        t.check(Kernel::Transpose(Transpose { x, y: Data::blank(F16, [5, 27 * padded]), run: 27 }));
    }
    let (x, alpha) = (t.random(F32, [77, 3]), t.random(F32, [1, 3]));
    t.check(Kernel::Snake(Snake { x, alpha, y: Data::blank(F32, [77, 3]) }));
    for (pixels, frames, groups) in [(4, 1, 8), (301, 3, 4)] {
        let (x, affine, y) =
            (t.random(F32, [pixels * frames, 24]), t.random(F32, [2, 24]), Data::blank(F16, [pixels * frames, 24]));
        t.check(Kernel::GroupNorm(GroupNorm { x, affine, y, frames, groups, eps: 1e-6 }));
    }
    for (input, frames, [height, width], [taps, stride, padding]) in
        [(F16, 3, [2, 6], [3, 1, 1]), (F32, 2, [6, 10], [3, 2, 0]), (F32, 1, [4, 2], [1, 1, 0])]
    {
        let x = t.random(input, [frames * height * width, 24]);
        let y = Data::blank(F16, [height * width / (stride * stride), frames * taps * taps * 24]);
        t.check(Kernel::UnfoldFrames(UnfoldFrames {
            x,
            y,
            window: FrameWindow { height, width, taps, stride, padding },
        }));
    }
}

/// The last rows lie more than 2^32 elements from the first, in an allocation of 9 GiB.
#[test]
fn cuda_offsets_do_not_wrap_at_32_bits() {
    const STRIDE: u32 = 1 << 29;
    let Some(mut t) = Twins::new() else { return };
    let heads = Heads { query: 1, key_value: 1, size: 64 };
    let (far, near) = (t.random(Bf16, [10, 192]).strided(STRIDE), t.random(Bf16, [10, 192]));
    let weight = t.random(F32, [1, 192]);
    t.check(Kernel::Attention(Attention { qkv: far.clone(), heads, sequences: 1, causal: false }));
    t.check(Kernel::QkNormRope(QkNormRope {
        qkv: far.clone(),
        bias: None,
        weights: None,
        rope: None,
        heads,
        eps: 1e-5,
    }));
    t.check(Kernel::SwiGlu(SwiGlu { x: far.clone(), bias: None, y: Data::blank(Bf16, [10, 96]) }));
    t.check(Kernel::Residual(Residual { x: far.clone(), branch: near.clone(), bias: None, gate: None, classes: None }));
    t.check(Kernel::Elementwise(Elementwise::copy(near.clone(), far.clone())));
    t.check(Kernel::Norm(Norm {
        x: far,
        weight,
        scale: None,
        shift: None,
        classes: None,
        y: near,
        centred: false,
        eps: 1e-5,
    }));
}

/// Needs NVRTC, but no GPU. With `--nocapture` it prints each kernel's registers.
#[test]
fn kernels_compile_for_every_architecture_without_spills() {
    if let Err(error) = nvrtc_version() {
        return skip("cuda", &error.to_string());
    }
    for architecture in [80, 90, 121] {
        let (cubin, log) = compile(architecture, Image::Cubin).unwrap();
        println!("{log}");
        assert!(cubin.starts_with(b"\x7fELF") && !log.contains("warning"));
        for name in KERNEL_NAMES.map(|name| name.to_str().unwrap()) {
            let mut report = log.lines().skip_while(|line| !line.ends_with(&format!("Function properties for {name}")));
            let spills = report.nth(1).unwrap_or_default();
            assert!(
                spills.contains(" 0 bytes spill stores, 0 bytes spill loads"),
                "{name} on sm_{architecture}: {spills}"
            );
        }
    }
}
