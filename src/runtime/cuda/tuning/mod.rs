//! Chooses each int8 matmul's method by timing them all on the user's GPU, once.
//!
//! This cannot change a video. The methods give the same bytes, and one that does not is left out.

mod bench;
mod choices;

pub use bench::{Bench, Outcome, Timed, operand_bytes};
pub use choices::Choices;

use super::family::Family;
use super::int8_method::Int8Shape;
use crate::error::Result;
use crate::events::{RuntimeEvent, emit};
use h3run_plan::{Int8Matmul, Kernel, Op, Program, Shape};
use std::collections::BTreeMap;

/// The most rows that are timed. More would take longer and change little: in the DiT, these are already 14 waves of
/// tiles on a GB10.
const ROWS_MAX: u32 = 4096;

/// For each shape, the matmul to time. Its operands are dense.
#[derive(Default)]
pub struct Workload(BTreeMap<Int8Shape, Int8Matmul<Shape>>);

impl Workload {
    /// Adds a program's int8 matmuls. Of those that have one shape, the one with the most rows is kept.
    pub fn add(&mut self, program: &Program) {
        for op in program.ops() {
            let Op::Compute(Kernel::Int8Matmul(traced)) = op else { continue };
            let k = traced.map(&mut |tensor, _| Shape { stride: tensor.shape.cols, ..tensor.shape });
            let cut = |shape: Shape| Shape { rows: shape.rows.min(ROWS_MAX), ..shape };
            let [x, x_scales, y, sums] = [k.x, k.x_scales, k.y, k.sums].map(cut);
            let k = Int8Matmul { x, x_scales, y, sums, lora_inner: k.lora_inner.map(cut), ..k };
            let kept = self.0.entry(Int8Shape::of(&k)).or_insert(k);
            if k.y.rows > kept.y.rows {
                *kept = k;
            }
        }
    }

    /// Leaves out what has been timed before, unless that was at fewer than half the rows.
    pub fn without(mut self, choices: &Choices) -> Self {
        self.0.retain(|shape, k| choices.rows_timed(shape) < k.y.rows.div_ceil(2));
        self
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The families of all the methods.
    pub(super) fn families(&self, uses_wgmma: bool) -> impl Iterator<Item = Family> {
        self.0.values().flat_map(move |&matmul| Family::of_kernel(&Kernel::Int8Matmul(matmul), uses_wgmma)).copied()
    }

    /// The memory that timing needs, besides the workspace. A program's own arena always has that much.
    pub fn bytes(&self) -> u64 {
        self.0.values().map(operand_bytes).max().unwrap_or(0)
    }

    /// Times each matmul, and adds the fastest method to `choices`.
    pub fn tune(&self, mut bench: Bench, choices: &mut Choices) -> Result<Vec<Timed>> {
        emit(RuntimeEvent::Tuning { shapes: self.0.len() });
        let all = self.0.values().map(|matmul| bench.time(matmul)).collect::<Result<Vec<_>>>()?;
        for timed in &all {
            for (method, _) in timed.outcomes.iter().filter(|(_, outcome)| *outcome == Outcome::OtherBytes) {
                emit(RuntimeEvent::MethodDiffers { method, shape: &timed.shape });
            }
            choices.insert(timed.shape, timed.rows, timed.fastest());
        }
        if let Err(error) = choices.save() {
            emit(RuntimeEvent::TuningNotSaved { error: &error });
        }
        Ok(all)
    }
}
