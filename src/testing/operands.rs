//! The operands of the comparisons with CUDA, for tests that need no GPU.

use crate::cuda::twins::operands;
use h3run_plan::Kernel;
pub use operands::{Data, decode, encode};

pub fn run_on_cpu(kernel: &Kernel<Data>, threads: usize) -> Vec<Vec<f32>> {
    operands::run_on_cpu(kernel, threads).unwrap()
}
