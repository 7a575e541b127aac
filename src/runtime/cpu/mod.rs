//! The CPU back end. It computes in f32, and is the reference for every CUDA kernel.
//!
//! Threads share out the outputs and never split a sum, so results do not depend on the number of threads.

mod attention;
mod audio;
mod convolution;
mod elementwise;
mod encoders;
#[cfg(test)]
mod lora_error;
mod math;
mod matmul;
#[allow(unsafe_code)]
mod memory;
mod quantise;
mod rows;
#[allow(unsafe_code)]
mod simd;
#[cfg(test)]
mod tests;
mod transformer;
mod unpack;
mod video;

use crate::error::{Error, Result};
use crate::runtime::backend::{Backend, Opened, Stopwatch, Uploader, View};
use crate::runtime::reader;
use h3run_plan::{Bytes, Kernel, Program};
use memmap2::MmapMut;
use memory::{Arena, ArenaWriter};
use std::io;
use std::ops::Range;
use std::time::Instant;

struct Cpu {
    arena: Arena,
    threads: usize,
}

struct CpuUploader {
    staging: MmapMut,
    writer: ArenaWriter,
}

/// Allocates the arena and the staging memory. `workspace_bytes` is the part of the arena that the plan gives the back
/// end for scratch.
pub fn open(arena_bytes: u64, workspace_bytes: Range<u64>) -> Result<Opened> {
    let refused = |error: io::Error| {
        Error::does_not_fit(format!("the system refused {}", Bytes(arena_bytes)))
            .caused_by(error)
            .remedy("lower --memory")
    };
    let arena = Arena::new(arena_bytes, workspace_bytes).map_err(refused)?;
    let uploaders = (0..reader::THREADS).map(|_| {
        let staging = memory::map_pages(reader::THREAD_STAGING_BYTES).map_err(refused)?;
        Ok(Box::new(CpuUploader { staging, writer: arena.writer() }) as Box<dyn Uploader>)
    });
    let uploaders = uploaders.collect::<Result<_>>()?;
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(arena.threads_max());
    Ok(Opened { backend: Box::new(Cpu { arena, threads }), uploaders })
}

impl Backend for Cpu {
    fn threads(&self) -> usize {
        self.threads
    }

    fn prepare(&mut self, _: &Program) -> Result {
        Ok(())
    }

    fn run(&mut self, kernel: &Kernel<View>) -> Result {
        let (kernel, workspace) = self.arena.lend(kernel);
        match kernel {
            Kernel::Matmul(k) if k.x.dtype().bits() <= 8 => quantise::matmul(k),
            Kernel::Matmul(k) => matmul::matmul(k, &workspace),
            Kernel::Int8Matmul(k) => quantise::int8_matmul(k),
            Kernel::Dequantise(k) => quantise::dequantise(k),
            Kernel::Requantise(k) => quantise::requantise(k, &workspace),
            Kernel::DecodeBlocks(k) => unpack::decode_blocks(k, &workspace),
            Kernel::ExpandGroups(k) => unpack::expand_groups(k),
            Kernel::AddNorm(k) => transformer::add_norm(k, &workspace),
            Kernel::QkNormRope(k) => transformer::qk_norm_rope(k),
            Kernel::Attention(k) => attention::run(k, &workspace),
            Kernel::Windows(k) => attention::windows::run(k, &workspace),
            Kernel::SwiGlu(k) => transformer::swiglu(k, &workspace),
            Kernel::Residual(k) => transformer::residual(k),
            Kernel::Elementwise(k) => elementwise::elementwise(k),
            Kernel::Gather(k) => elementwise::gather(k),
            Kernel::MixBlocks(k) => elementwise::mix_blocks(k),
            Kernel::Stitch(k) => video::stitch(k),
            Kernel::WeightNorm(k) => audio::weight_norm(k),
            Kernel::Unfold(k) => audio::unfold(k),
            Kernel::UpsampleSnake(k) => audio::upsample_snake(k),
            Kernel::Snake(k) => encoders::snake(k),
            Kernel::Rope(k) => encoders::rope(k),
            Kernel::Interpolate(k) => encoders::interpolate(k),
            Kernel::Transpose(k) => encoders::transpose(k),
            Kernel::PatchMoments(k) => convolution::sum_patches(&k.x, k.moments, k.window),
            Kernel::GroupNorm(k) => convolution::group_norm(k),
            Kernel::Convolve(k) => convolution::convolve(k, &workspace),
            Kernel::PixelShuffle(k) => convolution::pixel_shuffle(k),
            Kernel::Downsample(k) => audio::downsample(k),
        }
        Ok(())
    }

    fn run_timed(&mut self, kernel: &Kernel<View>) -> Result<Stopwatch> {
        let began = Instant::now();
        self.run(kernel)?;
        let seconds = began.elapsed().as_secs_f64();
        Ok(Box::new(move || Ok(seconds)))
    }

    fn upload(&mut self, offset_bytes: u64, bytes: &[u8]) -> Result {
        self.arena.bytes(offset_bytes..offset_bytes + bytes.len() as u64).copy_from_slice(bytes);
        Ok(())
    }

    fn download(&mut self, offset_bytes: u64, bytes: &mut [u8]) -> Result {
        bytes.copy_from_slice(self.arena.bytes(offset_bytes..offset_bytes + bytes.len() as u64));
        Ok(())
    }

    fn poison(&mut self, range_bytes: Range<u64>) -> Result {
        self.arena.bytes(range_bytes).fill(0xff);
        Ok(())
    }

    fn fence(&mut self) -> Result<usize> {
        Ok(0)
    }

    fn drain(&mut self) -> Result {
        Ok(())
    }
}

impl Uploader for CpuUploader {
    fn staging(&mut self) -> &mut [u8] {
        &mut self.staging
    }

    fn send(&mut self, staged: Range<usize>, offset_bytes: u64) -> Result {
        self.writer.write(offset_bytes, &self.staging[staged]);
        Ok(())
    }
}
