//! Sampled rows of the hot kernels at full size, against the CPU.
//!
//! One layer of the DiT and one of the video decoder run through the real executor on random weights, so every kernel
//! has the shapes, strides and offsets of a run. Before a kernel, some rows of its operands are copied to the host.
//! The GPU then computes everything, and the CPU computes only those rows.

mod attention;
mod block_scales;
mod by_row;
mod sample;
mod sol;
#[cfg(test)]
mod tests;

use super::report::{DISTRUST, Findings};
use super::work::{FASTH3_SPARSITY, Work, kernels, signature};
use crate::doctor::trial::with_small_text_encoder;
use crate::doctor::trial::{Trial, TrialWeights, with_one_pass};
use crate::error::{Error, Result};
use crate::events::{DoctorEvent, emit};
use crate::runtime::backend::{Backend, View};
use crate::runtime::cuda::Gpu;
use crate::runtime::executor::{Probe, Sink};
use crate::runtime::random::Generator;
use attention::Attended;
use h3run_plan::{
    ARCHITECTURE_8BIT_MIN, AttentionKernel, Bytes, Device, Kernel, MatmulPrecision, Model, NVFP4_ARCHITECTURES, Output,
    Program, Request, Sol, Stage, StageOps, Target, Tensor,
};
use sample::Expected;
use serde::Serialize;
use std::collections::HashMap;
use std::fmt;

/// Of many calls with the same shapes, the first and about this many others are checked, the last among them.
const CALLS_MAX: usize = 4;

#[derive(Clone, Copy)]
struct Mode {
    matmuls: MatmulPrecision,
    is_attention_8bit: bool,
    pattern: Pattern,
}

#[derive(Clone, Copy, PartialEq)]
enum Pattern {
    Dense,
    FastH3,
    Sol,
}

/// The modes that are run. Between them, they have each kind of matmul and each kind of attention.
const MODES: [Mode; 6] = [
    Mode { matmuls: MatmulPrecision::Exact, is_attention_8bit: false, pattern: Pattern::Dense },
    Mode { matmuls: MatmulPrecision::Int8, is_attention_8bit: false, pattern: Pattern::FastH3 },
    Mode { matmuls: MatmulPrecision::Fp8, is_attention_8bit: true, pattern: Pattern::Dense },
    Mode { matmuls: MatmulPrecision::Int8, is_attention_8bit: true, pattern: Pattern::FastH3 },
    Mode { matmuls: MatmulPrecision::Int8, is_attention_8bit: false, pattern: Pattern::Sol },
    Mode { matmuls: MatmulPrecision::Nvfp4, is_attention_8bit: true, pattern: Pattern::Sol },
];

#[derive(Serialize)]
pub struct Rows {
    /// The rows of the request's sequence.
    rows: u32,
    cases: Vec<Case>,
}

/// All the checked calls of one kernel on one kind of tensor.
#[derive(Serialize)]
struct Case {
    stage: Stage,
    name: &'static str,
    dtype: String,
    /// The shape of the call with the most rows, as in the `speed` check.
    shape: Vec<u32>,
    calls: usize,
    compared_rows: usize,
    /// The largest error of any row, as a share of its limit.
    share_of_limit: f64,
    /// What is wrong with the first wrong row.
    problem: Option<String>,
}

pub fn check(gpu: &Gpu, cap: Option<Bytes>, model: &Model, request: &Request) -> Result<Rows> {
    let (has_fp8, mut sampler) = (gpu.architecture >= ARCHITECTURE_8BIT_MIN, RowSampler::new()?);
    emit(DoctorEvent::CheckingRows { rows: request.rows() });
    for mut mode in MODES.into_iter().filter(|mode| has_fp8 || !mode.is_attention_8bit) {
        if mode.matmuls == MatmulPrecision::Nvfp4 && !NVFP4_ARCHITECTURES.contains(&gpu.architecture) {
            mode.matmuls = MatmulPrecision::Int8;
        }
        let (model, request) = (mode.one_layer_of(model), with_one_pass(request)?);
        mode.trial(gpu, cap, &model, &request).prepare(|execution, executor| {
            sampler.count_calls(execution.bound.program());
            executor.run_probed(execution, &mut Discard, Some(&mut sampler))
        })?;
    }
    Ok(Rows { rows: request.rows(), cases: sampler.cases })
}

impl Mode {
    fn one_layer_of(self, model: &Model) -> Model {
        let mut model = with_small_text_encoder(model);
        (model.transformer.num_layers, model.vae.decoder_num_layers) = (1, 1);
        model.variant.sparsity = (self.pattern == Pattern::FastH3).then_some(FASTH3_SPARSITY);
        model
    }

    fn trial<'a>(self, gpu: &'a Gpu, cap: Option<Bytes>, model: &'a Model, request: &'a Request) -> Trial<'a> {
        let Self { matmuls, is_attention_8bit, pattern } = self;
        let sol = (pattern == Pattern::Sol).then_some(Sol { min_rows: 0, ..Sol::USUAL });
        // The decoder has two forms, so two modes are enough for it.
        let is_decoder_int8 = pattern == Pattern::FastH3 && !is_attention_8bit;
        Trial {
            gpu: Some(gpu),
            cap,
            weights: TrialWeights::Random(model),
            request,
            target: Target { matmuls, is_attention_8bit, is_decoder_int8, sol, ..Target::new(Device::Cuda) },
            decodes: is_decoder_int8 || matmuls == MatmulPrecision::Exact,
        }
    }
}

/// A sink that drops the run's own results. A NaN is reported with the kernel in which it is seen.
struct Discard;

impl Sink for Discard {
    fn accept(&mut self, _: Output, _: &[u8]) -> Result {
        Ok(())
    }

    fn takes_non_finite(&self) -> bool {
        true
    }
}

struct RowSampler {
    generator: Generator,
    /// The threads for the CPU's side, since the executor's own pool has only one.
    pool: rayon::ThreadPool,
    /// For each stage and signature: the calls so far, and the calls in all.
    calls: HashMap<(Stage, String), (usize, usize)>,
    /// The keys and the values that were quantised last, to which the next 8-bit attention attends.
    quantised: Option<[View; 2]>,
    /// The `[q; k; v]` that was summed last into the means of Sol-Attn's tiles.
    summed: Option<View>,
    cases: Vec<Case>,
}

impl RowSampler {
    fn new() -> Result<Self> {
        let pool = rayon::ThreadPoolBuilder::new().build();
        let pool = pool.map_err(Error::no_thread)?;
        Ok(Self {
            generator: Generator::new(2),
            pool,
            calls: HashMap::new(),
            quantised: None,
            summed: None,
            cases: Vec::new(),
        })
    }

    fn count_calls(&mut self, program: &Program) {
        self.calls.clear();
        for stage in program.stages.iter().filter(|stage| [Stage::Denoise, Stage::VideoDecode].contains(&stage.id)) {
            kernels(stage).for_each(|kernel| self.calls.entry((stage.id, signature(kernel))).or_default().1 += 1);
        }
    }

    fn is_due(&mut self, stage: &StageOps, kernel: &Kernel<Tensor>) -> bool {
        self.calls.get_mut(&(stage.id, signature(kernel))).is_some_and(|(done, all)| {
            *done += 1;
            *done == 1 || (*all - *done).is_multiple_of(all.div_ceil(CALLS_MAX))
        })
    }

    /// What the sampled rows of each result must hold after the kernel. It is empty for a kernel that is not hot.
    fn expect(&mut self, kernel: &Kernel<View>, backend: &mut dyn Backend) -> Result<Vec<Expected>> {
        if let Some(attended) = Attended::of(kernel, self.quantised) {
            return Ok(vec![attended.expect(backend, &mut self.generator, &self.pool)?]);
        }
        let mut results = by_row::expect(kernel, backend, &mut self.generator, self.pool.current_num_threads())?;
        if let (Kernel::Attention(AttentionKernel::RouteTiles(k)), Some(qkv)) = (kernel, self.summed) {
            results.push(sol::expect_means(backend, qkv, k.means, &mut self.generator)?);
        }
        Ok(results)
    }

    fn case_for(&mut self, stage: Stage, kernel: &Kernel<Tensor>) -> &mut Case {
        let Work { name, dtype, shape, .. } = Work::of(kernel, 1.0);
        let name = match kernel {
            Kernel::Matmul(_) | Kernel::Int8Matmul(_) => "matmul",
            Kernel::Attention(AttentionKernel::Sparse(k)) if k.pattern.pooled.is_some() => "attention_sol",
            Kernel::Attention(AttentionKernel::Quantised(k)) if k.pattern.is_some_and(|own| own.pooled.is_some()) => {
                "attention_8bit_sol"
            }
            _ => name,
        };
        let is_same =
            |case: &Case| (case.stage, case.name, &case.dtype, &case.shape[1..]) == (stage, name, &dtype, &shape[1..]);
        let (rows, index) = (shape[0], self.cases.iter().position(is_same).unwrap_or(self.cases.len()));
        if index == self.cases.len() {
            self.cases.push(Case {
                stage,
                name,
                dtype,
                shape,
                calls: 0,
                compared_rows: 0,
                share_of_limit: 0.0,
                problem: None,
            });
        }
        let case = &mut self.cases[index];
        case.shape[0] = case.shape[0].max(rows);
        case
    }
}

impl Probe for RowSampler {
    fn run(
        &mut self,
        stage: &StageOps,
        traced: &Kernel<Tensor>,
        placed: &Kernel<View>,
        backend: &mut dyn Backend,
    ) -> Result {
        match placed {
            Kernel::Attention(AttentionKernel::QuantiseTiles(k)) => self.quantised = Some([k.keys, k.values]),
            Kernel::QkNormRope(k) if k.tile_means.is_some() => self.summed = Some(sol::whole_qkv(k)),
            _ => {}
        }
        let results = if self.is_due(stage, traced) { self.expect(placed, backend)? } else { Vec::new() };
        backend.run(placed)?;
        let Some(first) = results.first() else { return Ok(()) };
        let case = self.case_for(stage.id, traced);
        (case.calls, case.compared_rows) = (case.calls + 1, case.compared_rows + first.sample.rows.len());
        for expected in &results {
            let (share_of_limit, problem) = expected.compare(backend)?;
            case.share_of_limit = case.share_of_limit.max(share_of_limit);
            case.problem = case.problem.take().or(problem);
        }
        Ok(())
    }
}

impl Rows {
    fn failures(&self) -> impl Iterator<Item = String> {
        self.cases.iter().filter_map(|case| Some(format!("{case}: {}", case.problem.as_ref()?)))
    }
}

impl Findings for Rows {
    fn problem(&self) -> Option<Error> {
        self.failures().next().map(Error::failed)
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shape = Vec::from_iter(self.shape.iter().map(u32::to_string)).join("x");
        write!(f, "{} {} {shape} in {}", self.name, self.dtype, self.stage)
    }
}

impl fmt::Display for Rows {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (all, wrong) = (self.cases.len(), self.failures().count());
        let compared: usize = self.cases.iter().map(|case| case.compared_rows).sum();
        writeln!(
            f,
            "{} of {all} kernels agree with the CPU at {} rows, in {compared} sampled rows",
            all - wrong,
            self.rows
        )?;
        for failure in self.failures() {
            writeln!(f, "{failure}")?;
        }
        match self.cases.iter().max_by(|a, b| a.share_of_limit.total_cmp(&b.share_of_limit)) {
            Some(case) if wrong == 0 => {
                writeln!(f, "nearest to its limit, at {:.0} %: {case}", 100.0 * case.share_of_limit)
            }
            _ => writeln!(f, "{DISTRUST}"),
        }
    }
}
