//! Runs a program on random weights, and times each of its kernels on the GPU.
//!
//! The ops run in their real order on one another's results, so indices are valid, caches are as warm as in a run, and
//! the numbers are as irregular: zeros would draw less power, and so run faster.

use super::arguments::Operand;
use super::compile::load_kernels;
use super::driver::{DeviceMemory, Gpu, Span};
use super::launch::Launcher;
use super::twins::operands::{decode, encode};
use crate::error::{Error, Result};
use crate::inputs::{Generator, Inputs};
use cudarc::driver::sys::CUevent_flags::CU_EVENT_BLOCKING_SYNC;
use cudarc::driver::{CudaEvent, CudaStream};
use h3run_plan::{Base, Bound, DType, Kernel, Op, Output, Part, Residency, Stage, StageLoads, Tensor};
use std::collections::HashMap;
use std::sync::Arc;

/// A matrix repeats this many random numbers. The count is a prime, so that no two rows are alike.
const PATTERN_ELEMENTS: u64 = 262_139;
const COPY_BYTES: usize = 16 << 20;
const CODE_MAX: f32 = 127.0;

/// For each stage, the seconds that each of its kernels took, in order.
pub type Times = Vec<Vec<f64>>;

struct Rehearsal<'a> {
    bound: &'a Bound<'a>,
    inputs: &'a Inputs,
    launcher: Launcher,
    stream: Arc<CudaStream>,
    arena: DeviceMemory,
    /// Where each group lay when it was last acquired.
    group_offsets_bytes: Vec<u64>,
    generator: Generator,
}

/// Takes the arena of `bound` and no more. Only the first `stages` run.
pub fn rehearse(gpu: &Gpu, bound: &Bound, inputs: &Inputs, stages: usize) -> Result<Times> {
    let (context, program) = (gpu.context()?, bound.program());
    let module = load_kernels(gpu, &context)?;
    let (stream, arena) = (context.new_stream()?, DeviceMemory::new(&context, bound.layout().arena_bytes())?);
    let workspace = bound.buffer(program.workspace.buffer);
    let mut launcher =
        Launcher::new(module, stream.clone(), arena.span(workspace.offset_bytes..workspace.end_bytes()))?;
    launcher.prepare_program(program)?;
    let (group_offsets_bytes, generator) = (vec![0; program.groups.len()], Generator::new(0));
    let mut rehearsal = Rehearsal { bound, inputs, launcher, stream, arena, group_offsets_bytes, generator };
    let loads = Residency::streamed(bound).stages;
    let mut round = || -> Result<Times> {
        program.stages.iter().zip(&loads).take(stages).map(|(stage, loads)| rehearsal.run(stage, loads)).collect()
    };
    // The first round loads each kernel's code, and raises the clocks.
    round().and_then(|_| round())
}

impl Rehearsal<'_> {
    fn run(&mut self, stage: &Stage, loads: &StageLoads) -> Result<Vec<f64>> {
        let (mut marks, mut acquires) = (Vec::new(), loads.acquires.iter());
        // Layers of one shape share the weights that are in their slot, which are far larger than any cache.
        let mut slots = HashMap::new();
        for op in &stage.ops {
            match *op {
                Op::Compute(ref kernel) => marks.push(self.launch(kernel)?),
                Op::Upload(input, ref tensor) => self.span(tensor).write(&self.stream, self.inputs.bytes(input))?,
                Op::Download(output, ref tensor) => self.check_finite(stage, output, tensor)?,
                Op::Acquire(group) => {
                    let load = acquires.next().ok_or_else(|| Error::Failed("a group of weights has no slot".into()))?;
                    let offset_bytes = loads.loads[*load].offset_bytes;
                    self.group_offsets_bytes[group as usize] = offset_bytes;
                    let parts = &self.bound.program().groups[group as usize].parts;
                    let form = Vec::from_iter(parts.iter().map(|part| (part.dtype, part.shape.clone())));
                    if slots.insert(offset_bytes, form.clone()) != Some(form) {
                        parts.iter().try_for_each(|part| self.fill_part(offset_bytes, part))?;
                    }
                }
                _ => {}
            }
        }
        marks.iter().map(|[start, end]| Ok(f64::from(start.elapsed_ms(end)?) / 1e3)).collect()
    }

    fn launch(&self, kernel: &Kernel<Tensor>) -> Result<[CudaEvent; 2]> {
        let kernel = kernel.map(|tensor, _| Operand::new(self.span(tensor), tensor.shape));
        let event = || self.stream.context().new_event(Some(CU_EVENT_BLOCKING_SYNC));
        let (start, end) = (event()?, event()?);
        start.record(&self.stream)?;
        self.launcher.launch(&kernel)?;
        end.record(&self.stream)?;
        Ok([start, end])
    }

    fn span(&self, tensor: &Tensor) -> Span {
        let start_bytes = tensor.offset_bytes
            + match tensor.base {
                Base::Value(value) => {
                    self.bound.buffer(self.bound.program().values[value as usize].buffer).offset_bytes
                }
                Base::Group(group) => self.group_offsets_bytes[group as usize],
            };
        self.arena.span(start_bytes..start_bytes + tensor.shape.extent_bytes())
    }

    /// Times that were taken on NaN would flatter the GPU, and at these sizes no twin has looked.
    fn check_finite(&self, stage: &Stage, output: Output, tensor: &Tensor) -> Result {
        if tensor.shape.dtype == DType::F32 {
            let mut bytes = vec![0; tensor.shape.extent_bytes() as usize];
            self.span(tensor).read(&self.stream, &mut bytes)?;
            if !decode(DType::F32, &bytes).iter().all(|value| value.is_finite()) {
                return Err(Error::Failed(format!("on random weights, {output:?} of {} is not finite", stage.name)));
            }
        }
        Ok(())
    }

    /// A product with such a matrix keeps the size of its input.
    fn fill_part(&mut self, group_offset_bytes: u64, part: &Part) -> Result {
        let inputs: u32 = part.shape[1..].iter().product();
        let spread = if inputs == 1 { 1.0 } else { (3.0 / inputs as f32).sqrt() };
        let offset_bytes = group_offset_bytes + part.offset_bytes;
        let Some(rows) = part.quantising else { return self.fill(offset_bytes, part.dtype, part.elements, spread) };
        self.fill(offset_bytes, part.dtype, part.elements, CODE_MAX)?;
        let scales_offset_bytes = group_offset_bytes + rows.scales_offset_bytes;
        self.fill(scales_offset_bytes, DType::F32, part.elements / u64::from(rows.cols), spread / CODE_MAX)
    }

    fn fill(&mut self, offset_bytes: u64, dtype: DType, elements: u64, spread: f32) -> Result {
        let values = (0..elements.min(PATTERN_ELEMENTS)).map(|_| spread * (2.0 * self.generator.uniform() - 1.0));
        let (pattern, total_bytes) = (encode(dtype, &Vec::from_iter(values)), elements * dtype.bytes());
        let bytes = pattern.repeat(COPY_BYTES.min(total_bytes as usize).div_ceil(pattern.len()));
        for start in (0..total_bytes).step_by(bytes.len()) {
            let end = total_bytes.min(start + bytes.len() as u64);
            let span = self.arena.span(offset_bytes + start..offset_bytes + end);
            span.write(&self.stream, &bytes[..span.bytes as usize])?;
        }
        Ok(())
    }
}
