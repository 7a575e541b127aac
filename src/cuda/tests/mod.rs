//! Each kernel against its CPU twin, at awkward sizes. Every tensor has an allocation of its own, so that the
//! simulator and compute-sanitizer see an overrun.

mod attention;
mod layer;

use super::arguments::Operand;
use super::compile::{Image, compile, load_kernels, nvrtc_version};
use super::driver::DeviceMemory;
use super::launch::{Launcher, kernel_names};
use crate::inputs::Generator;
use crate::testing::checks::{assert_close, skip};
use crate::testing::operands::{Data, decode, encode, run_on_cpu};
use crate::testing::{gpu, pick};
use cudarc::driver::CudaStream;
use h3run_plan::DType::{self, Bf16, F8, F16, F32, I8, U8};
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

    fn run_on_gpu(&mut self, kernel: &Kernel<Data>) -> Vec<(Shape, Vec<f32>)> {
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

        let outputs = tensors.iter().filter(|(_, _, access)| *access != Access::Read);
        Vec::from_iter(outputs.map(|(memory, shape, _)| {
            let mut bytes = vec![0; (shape.elements() * shape.dtype.bytes()) as usize];
            for (row, bytes) in (0..).zip(bytes.chunks_mut(shape.cols as usize * shape.dtype.bytes() as usize)) {
                row_span(memory, *shape, row).read(&self.stream, bytes).unwrap();
            }
            (*shape, decode(shape.dtype, &bytes))
        }))
    }

    /// Row by row, so that one wrong row of many cannot hide. The limit is two roundings to the output's type. For
    /// codes it is a few that fall on the other side of a tie.
    #[track_caller]
    fn check(&mut self, kernel: Kernel<Data>) {
        for ((shape, actual), expected) in self.run_on_gpu(&kernel).into_iter().zip(run_on_cpu(&kernel, 2)) {
            let limit = match shape.dtype {
                Bf16 | I8 | F8 => 1.0 / 256.0,
                F16 | U8 => 1.0 / 2048.0,
                _ => 1e-5,
            };
            let run = (shape.cols as usize).max(64);
            for (index, (actual, expected)) in actual.chunks(run).zip(expected.chunks(run)).enumerate() {
                assert_close(&format!("row {index} of {shape:?}"), actual, expected, limit);
            }
        }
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
        t.check(Kernel::WeightNorm(WeightNorm {
            direction,
            gain: transpose_taps.is_none().then_some(gain),
            y: Data::blank(F32, size),
            transpose_taps,
        }));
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
        for name in kernel_names().into_iter().map(|name| name.to_str().unwrap()) {
            let mut report = log.lines().skip_while(|line| !line.ends_with(&format!("Function properties for {name}")));
            let spills = report.nth(1).unwrap_or_default();
            assert!(
                spills.contains(" 0 bytes spill stores, 0 bytes spill loads"),
                "{name} on sm_{architecture}: {spills}"
            );
        }
    }
}
