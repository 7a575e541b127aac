//! Compares each kernel with its CPU reference, at awkward sizes. `h3run doctor` and the tests run the same cases.
//!
//! Every tensor has an allocation of its own, so that the simulator and compute-sanitizer see an overrun.

pub(super) mod attention;
mod cases;
mod convolution;
mod ends;
mod int8;
mod layer;
pub(super) mod nvfp4;
pub mod operands;
pub(super) mod sol;
mod unpack;
mod windows;

pub use cases::CASES;

use super::arguments::Operand;
use super::compile::Images;
use super::dispatch;
use super::driver::{DeviceMemory, Gpu};
use super::family::Family;
use super::kernels::Kernels;
use super::launcher::Launcher;
use crate::error::{Error, Result};
use crate::runtime::random::Generator;
use cudarc::driver::CudaStream;
use h3run_plan::DType::{self, Bf16, F4, F8, F16, I8, U8};
use h3run_plan::{ARCHITECTURE_8BIT_MIN, Kernel, NVFP4_ARCHITECTURES, Shape};
use operands::{Data, decode, encode, run_on_cpu};
use std::sync::Arc;

const WORKSPACE_BYTES: u64 = 1 << 20;

/// Runs kernels on the GPU, over seeded operands.
pub struct Parity {
    pub(super) launcher: Launcher,
    stream: Arc<CudaStream>,
    _workspace: DeviceMemory,
    pub(super) generator: Generator,
    pub(super) has_fp8: bool,
    has_nvfp4: bool,
    /// Every kernel launched so far. Their operands have been freed, so they must not run again.
    pub(super) launched: Vec<Kernel<Operand>>,
}

impl Parity {
    /// Loads the kernels. A family that `images` lacks is compiled when a case needs it.
    pub fn new(gpu: &Gpu, images: &Images) -> Result<Self> {
        let context = gpu.context()?;
        let (stream, workspace) = (context.new_stream()?, DeviceMemory::new(&context, WORKSPACE_BYTES)?);
        let kernels = Kernels::load(gpu, images)?;
        Ok(Self {
            launcher: Launcher::new(gpu, kernels, stream.clone(), workspace.span(0..WORKSPACE_BYTES))?,
            stream,
            _workspace: workspace,
            generator: Generator::new(3),
            has_fp8: gpu.architecture >= ARCHITECTURE_8BIT_MIN,
            has_nvfp4: NVFP4_ARCHITECTURES.contains(&gpu.architecture),
            launched: Vec::new(),
        })
    }

    pub fn launches(&self) -> usize {
        self.launched.len()
    }

    pub(super) fn random(&mut self, dtype: DType, size: [u32; 2]) -> Data {
        Data::random(&mut self.generator, dtype, size, 2.0)
    }

    pub(super) fn indices(&mut self, [rows, cols]: [u32; 2], count: u32) -> Data {
        Data::integers(cols, (0..rows * cols).map(|_| (self.generator.uniform() * count as f32) as u32))
    }

    /// Returns each of the kernel's outputs.
    pub(super) fn run_on_gpu(&mut self, kernel: &Kernel<Data>) -> Result<Vec<(Shape, Vec<f32>)>> {
        let mut tensors = Vec::new();
        let numbered = kernel.map(|data, access| {
            tensors.push(self.upload(data).map(|memory| (memory, data.shape, access)));
            tensors.len() - 1
        });
        let tensors: Vec<_> = Result::from_iter(tensors)?;
        let placed = numbered.map(|&index, _| {
            let (memory, shape, _) = &tensors[index];
            Operand::new(memory.span(0..shape.extent_bytes()), *shape)
        });
        let families = Family::of_kernel(&kernel.map(|data, _| data.shape), self.launcher.uses_wgmma);
        self.launcher.kernels.complete(families.iter().copied())?;
        dispatch::prepare(&mut self.launcher, &placed)?;
        dispatch::launch(&self.launcher, &placed)?;
        self.launched.push(placed);

        let outputs = tensors.iter().filter(|(_, _, access)| access.is_result());
        outputs.map(|(memory, shape, _)| Ok((*shape, self.download(memory, *shape)?))).collect()
    }

    fn upload(&self, data: &Data) -> Result<DeviceMemory> {
        let memory = DeviceMemory::new(self.stream.context(), data.shape.extent_bytes())?;
        let (bytes, (run_bytes, starts)) = (encode(data.shape.dtype, &data.values), runs(data.shape));
        for (start, run) in starts.zip(bytes.chunks(run_bytes as usize)) {
            memory.span(start..start + run_bytes).write(&self.stream, run)?;
        }
        Ok(memory)
    }

    fn download(&self, memory: &DeviceMemory, shape: Shape) -> Result<Vec<f32>> {
        let (mut bytes, (run_bytes, starts)) = (vec![0; shape.dtype.bytes_of(shape.elements()) as usize], runs(shape));
        for (start, run) in starts.zip(bytes.chunks_mut(run_bytes as usize)) {
            memory.span(start..start + run_bytes).read(&self.stream, run)?;
        }
        Ok(decode(shape.dtype, &bytes))
    }

    pub(super) fn check(&mut self, kernel: Kernel<Data>) -> Result {
        self.check_within(kernel, limit_for)
    }

    /// Compares the GPU with the CPU row by row, so that one wrong row of many cannot hide.
    fn check_within(&mut self, kernel: Kernel<Data>, limit_for: impl Fn(DType) -> f64) -> Result {
        for ((shape, actual), expected) in self.run_on_gpu(&kernel)?.into_iter().zip(run_on_cpu(&kernel, 2)?) {
            compare(shape, &actual, &expected, (shape.cols as usize).max(64), limit_for(shape.dtype))?;
        }
        Ok(())
    }
}

/// The error limit for an output. It allows for two roundings to the output's type. For a quantised output, it allows a
/// few values to round the other way.
fn limit_for(dtype: DType) -> f64 {
    match dtype {
        F4 => 1.0 / 32.0,
        Bf16 | I8 | F8 => 1.0 / 256.0,
        F16 | U8 => 1.0 / 2048.0,
        _ => 1e-5,
    }
}

/// The length of a tensor's contiguous runs of bytes, and where each starts.
fn runs(shape: Shape) -> (u64, impl Iterator<Item = u64>) {
    let count = if shape.is_dense() { 1 } else { shape.rows.into() };
    let starts = (0..count).map(move |row| row * shape.dtype.bytes_of(u64::from(shape.stride)));
    (shape.dtype.bytes_of(shape.elements() / count), starts)
}

/// `|actual - expected| / |expected|`. It is NaN if either side has a NaN. So test `error <= limit`, because a NaN
/// would slip past `error > limit`.
pub fn relative_error(actual: &[f32], expected: &[f32]) -> f64 {
    let norm = |values: &mut dyn Iterator<Item = f64>| values.map(|value| value * value).sum::<f64>().sqrt();
    let distance = norm(&mut actual.iter().zip(expected).map(|(&a, &e)| f64::from(a) - f64::from(e)));
    if distance == 0.0 { 0.0 } else { distance / norm(&mut expected.iter().map(|&e| f64::from(e))) }
}

/// Checks the relative error of each `run` elements. A NaN on either side fails.
fn compare(shape: Shape, actual: &[f32], expected: &[f32], run: usize, limit: f64) -> Result {
    for (index, (actual, expected)) in actual.chunks(run).zip(expected.chunks(run)).enumerate() {
        let error = relative_error(actual, expected);
        if !(0.0..=limit).contains(&error) {
            let (Shape { dtype, rows, cols, .. }, row) = (shape, index * run / shape.cols as usize);
            return Err(Error::failed(format!(
                "from row {row} of a {rows}x{cols} {dtype:?} result, the GPU differs from the CPU by {error:.1e}, and \
                 the limit is {limit:.1e}"
            )));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_wrong_row_or_a_nan_is_a_difference() {
        let compare = |actual: f32, expected: f32| {
            compare(Shape::dense(Bf16, 2, 2), &[1e6, 1e6, 0.0, actual], &[1e6, 1e6, 0.0, expected], 2, 0.01)
        };
        assert!(compare(1.005, 1.0).is_ok() && compare(0.0, 0.0).is_ok());
        for (actual, expected) in [(1.02, 1.0), (f32::NAN, 1.0), (1.0, f32::NAN), (f32::NAN, f32::NAN)] {
            assert!(compare(actual, expected).unwrap_err().to_string().starts_with("from row 1 of a 2x2 Bf16"));
        }
    }
}
