//! Estimates how long a program takes, from the cost of each kernel and the rates of a GPU.
//!
//! A kernel takes the longer of its arithmetic and its memory traffic. A stage takes the longer of its kernels and of
//! loading its weights, since the two overlap. The host adds a start-up before the first stage, and the end of the MP4
//! after the last.

use crate::media::mp4::{Quality, encoding_seconds};
use crate::request::format_of;
use crate::runtime::cuda::Gpu;
use crate::runtime::{cache, reader};
use h3run_plan::{Arithmetic, CHUNK_FRAMES, Cost, DType, Op, Operation, Traffic, Transfer};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;

const FORMAT_VERSION: u32 = 1;
// Other people's measurements of GB10. docs/speed.md has them in a table.
const GB10_MEMORY_BYTES_PER_SECOND: f64 = 225e9;
const GB10_DISK_BYTES_PER_SECOND: f64 = 6.8e9;
/// The rate of the link between two Sparks, in each direction.
pub const LINK_BYTES_PER_SECOND: f64 = 13e9;

/// The time from a command's start to its first op, with kernels compiled and tuned. docs/speed.md has its parts.
pub const START_UP_SECONDS: f64 = 2.5;
/// The rate at which one reader thread rotates and quantises weights, on one core of an AMD EPYC.
const QUANTISED_WEIGHTS_PER_SECOND: f64 = 1e9;
const SPARK_CORES: usize = 20;

/// The time that the reader needs to quantise this many weights as they arrive.
pub fn quantising_seconds(weights: u64) -> f64 {
    weights as f64 / (reader::THREADS as f64 * QUANTISED_WEIGHTS_PER_SECOND)
}

/// The time from a take's last op to the end of its MP4. Frames are encoded during `decoding_seconds`, but the last
/// chunk of them cannot be. Without a GPU, the cores are those of a Spark.
pub fn output_seconds(
    gpu: Option<&Gpu>,
    canvas: [u32; 2],
    frames: u32,
    quality: Quality,
    decoding_seconds: f64,
) -> f64 {
    let cores = if gpu.is_some() { std::thread::available_parallelism().map_or(1, usize::from) } else { SPARK_CORES };
    let [all, last_chunk] =
        [frames, frames.min(CHUNK_FRAMES)].map(|count| encoding_seconds(format_of(canvas), quality, count, cores));
    (all - decoding_seconds).max(last_chunk)
}

/// The time of an exchange. Its two directions run at once, and no kernel runs meanwhile.
pub fn exchange_seconds(transfers: &[Transfer]) -> f64 {
    let Traffic { sent_bytes, received_bytes } = Traffic::of(transfers);
    sent_bytes.max(received_bytes) as f64 / LINK_BYTES_PER_SECOND
}

fn gb10_flops_per_second(Arithmetic { operation, dtype }: Arithmetic) -> f64 {
    1e12 * match (operation, dtype) {
        (_, DType::F32) => 12.0,
        (Operation::Convolution, _) => 50.0,
        (Operation::Attention, DType::I8) => 180.0,
        (Operation::Attention, _) => 90.0,
        (Operation::Matmul, DType::F4) => 328.0,
        (Operation::Matmul, DType::F8) => 185.0,
        (Operation::Matmul, DType::I8) => 170.0,
        (Operation::Matmul, DType::F16) => 84.0,
        (Operation::Matmul, _) => 99.0,
    }
}

/// What the doctor measured on one GPU. The default has no measurement, and so stands for GB10's published rates.
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Rates {
    /// The length of the sequence that was timed. Short ones understate a GPU.
    pub rows: u32,
    /// The rate of each [`Arithmetic`], by its name.
    pub flops_per_second: BTreeMap<String, f64>,
    pub memory_bytes_per_second: Option<f64>,
    pub disk_bytes_per_second: Option<f64>,
}

#[derive(Deserialize, Serialize)]
struct RatesFile<R> {
    version: u32,
    rates: R,
}

#[derive(Default)]
pub struct StageEstimate {
    pub flops: BTreeMap<Arithmetic, f64>,
    pub moved_bytes: u64,
    pub seconds: f64,
    /// The time of each pass's kernels.
    pub pass_seconds: Vec<f64>,
    pub traffic: Traffic,
    /// The most that one pass sends to other ranks.
    pub pass_sent_bytes: u64,
}

impl Rates {
    /// The doctor's rates. Returns `None` if it has not timed this GPU, or its file cannot be used.
    pub fn measured_on(gpu: &Gpu) -> Option<Self> {
        let RatesFile::<Self> { version, rates } = serde_json::from_slice(&std::fs::read(path_for(gpu)?).ok()?).ok()?;
        let mut all =
            rates.flops_per_second.values().chain(&rates.memory_bytes_per_second).chain(&rates.disk_bytes_per_second);
        (version == FORMAT_VERSION && all.all(|rate| *rate > 0.0)).then_some(rates)
    }

    pub fn save_for(&self, gpu: &Gpu) -> io::Result<()> {
        let path = path_for(gpu).ok_or(io::ErrorKind::NotFound)?;
        cache::write(&path, &serde_json::to_vec_pretty(&RatesFile { version: FORMAT_VERSION, rates: self })?)
    }

    /// The kinds of work for which GB10's rate stands in.
    pub fn unmeasured(&self, used: impl Iterator<Item = Arithmetic>) -> Vec<String> {
        let mut names =
            Vec::from_iter(used.map(|kind| kind.to_string()).filter(|name| !self.flops_per_second.contains_key(name)));
        if self.disk_bytes_per_second.is_none() {
            names.push("the disk".into());
        }
        names
    }

    /// Estimates one stage. `kept_share` is the share of attention's work that sparsity leaves.
    pub fn estimate<'a>(&self, ops: impl Iterator<Item = &'a Op>, read_bytes: u64, kept_share: f64) -> StageEstimate {
        let (mut estimate, mut pass_began_seconds, mut pass_began_bytes) = (StageEstimate::default(), 0.0, 0);
        for op in ops {
            if let Op::Exchange(transfers) = op {
                estimate.traffic.add(Traffic::of(transfers), 1);
                estimate.seconds += exchange_seconds(transfers);
            }
            if let Op::EndPass(_) = op {
                estimate.pass_sent_bytes =
                    (estimate.traffic.sent_bytes - pass_began_bytes).max(estimate.pass_sent_bytes);
                pass_began_bytes = estimate.traffic.sent_bytes;
                estimate.pass_seconds.push(estimate.seconds - pass_began_seconds);
                pass_began_seconds = estimate.seconds;
            }
            let Op::Compute(kernel) = op else { continue };
            let cost = Cost::of(kernel, kept_share);
            for (kind, flops) in cost.flops.into_iter().chain(cost.lora_flops) {
                *estimate.flops.entry(kind).or_default() += flops;
            }
            estimate.moved_bytes += cost.bytes;
            estimate.seconds += self.kernel_seconds(&cost);
        }
        StageEstimate { seconds: estimate.seconds.max(self.read_seconds(read_bytes)), ..estimate }
    }

    pub fn kernel_seconds(&self, cost: &Cost) -> f64 {
        let arithmetic =
            cost.flops.iter().chain(&cost.lora_flops).map(|&(kind, flops)| flops / self.flops_per_second(kind));
        let bandwidth = self.memory_bytes_per_second.unwrap_or(GB10_MEMORY_BYTES_PER_SECOND);
        arithmetic.sum::<f64>().max(cost.bytes as f64 / bandwidth)
    }

    pub fn read_seconds(&self, bytes: u64) -> f64 {
        bytes as f64 / self.disk_bytes_per_second.unwrap_or(GB10_DISK_BYTES_PER_SECOND)
    }

    fn flops_per_second(&self, kind: Arithmetic) -> f64 {
        // Formatting the name is the slowest part, so it is skipped where there is nothing to look up.
        if self.flops_per_second.is_empty() {
            return gb10_flops_per_second(kind);
        }
        self.flops_per_second.get(&kind.to_string()).copied().unwrap_or_else(|| gb10_flops_per_second(kind))
    }
}

fn path_for(gpu: &Gpu) -> Option<PathBuf> {
    cache::path(&format!("rates-{}.json", gpu.uuid))
}

#[cfg(test)]
mod tests {
    use super::*;
    use h3run_plan::*;

    /// The last of two passes at 768p, with every layer streaming or every layer resident.
    fn pass_seconds(model: &Model, target: Target, arena_bytes_max: u64) -> f64 {
        let request = Request {
            schedule: Schedule::even(2, [12.0, 3.0]).unwrap(),
            tokens: 512,
            ..Request::of_size([1344, 768], 124)
        };
        let program =
            trace_part(model, &request, target, Scope::Sample { first_pass: 0, decodes: false, shared: None });
        let residency = Residency::new(&bind(&program, &Demand::of(&program).place()).unwrap(), arena_bytes_max);
        let ops = residency.stages.last().unwrap().ops_to_run(program.stages.last().unwrap());
        Rates::default().estimate(ops, 0, kept_share(&model.variant, target, &request)).pass_seconds[1]
    }

    #[test]
    fn decoding_packed_weights_adds_little_to_a_pass() {
        let w4a8 = GroupedInt8 { bits: 4, group_cols: 16, scale_dtype: DType::F8, has_codebook: true };
        let int8_seconds = pass_seconds(&Model::comfy(), Preset::Fast.target(), 0);
        for (format, rotation) in [(StoredFormat::Gguf(BlockType::Q4K), 1), (StoredFormat::Grouped(w4a8), ROTATION_MAX)]
        {
            let mut model = Model::comfy();
            let of_dit = model.variant.quantised.iter_mut().filter(|(name, _)| name.starts_with("transformer_blocks."));
            of_dit.for_each(|(_, stored)| *stored = StoredQuantisation::in_format(format, rotation));
            let ratio = pass_seconds(&model, Preset::Fast.target(), 0) / int8_seconds;
            assert!((1.0..1.05).contains(&ratio), "{format}: {ratio}");
        }
    }

    /// With `--nocapture` it prints the ratios of docs/speed.md.
    #[test]
    fn a_turbo_lora_adds_little_to_a_pass() {
        let stored_as = |format| {
            let mut model = Model::comfy();
            let of_dit = model.variant.quantised.iter_mut().filter(|(name, _)| name.starts_with("transformer_blocks."));
            of_dit.for_each(|(_, stored)| *stored = StoredQuantisation::of(format, 1));
            model
        };
        let (fast, draft) = (Preset::Fast.target(), Preset::Draft.target());
        let fp8 = Target { matmuls: MatmulPrecision::Fp8, ..fast };
        for (name, model, target, arena_bytes_max, ratio_max) in [
            ("int8 files, fast", Model::comfy(), fast, 0, 1.08),
            ("int8 files, draft, streaming", Model::comfy(), draft, 0, 1.08),
            ("int8 files, draft, resident", Model::comfy(), draft, 1 << 40, 1.02),
            ("bf16 files, exact", Model::official(), Preset::Exact.target(), 0, 1.08),
            ("bf16 files, FP8", Model::official(), fp8, 0, 1.08),
            ("FP8 files, FP8", stored_as(QuantFormat::Fp8), fp8, 0, 1.12),
            ("NVFP4 files, draft", stored_as(QuantFormat::Nvfp4), draft, 0, 1.15),
        ] {
            let [without, with] =
                [model.clone(), model.with_turbo_lora()].map(|model| pass_seconds(&model, target, arena_bytes_max));
            println!("{name}: {without:.2} s, and {:.3} times that with a LoRA", with / without);
            assert!(with / without <= ratio_max, "{name}: {without} s and {with} s");
        }
    }
}
