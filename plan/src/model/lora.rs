//! The LoRAs of one linear layer: `y += scale * x downᵀ upᵀ` for each. This file has their factors, and the branch that
//! runs beside an exact matmul. `prepare.rs` has what is done for a quantised one.
//!
//! The results of all their `down` matmuls lie side by side in one matrix, the *inner* one. LoKrs have no part
//! in that, and are added one by one.

use super::lokr::LokrBranch;
use super::module_rows::ModuleRows;
use crate::trace::Tracer;
use crate::weights::GroupBuilder;
use crate::{DType, Elementwise, Kernel, Matmul, Tensor};
use std::collections::BTreeSet;
use std::ops::Range;

/// Each LoRA's columns of the inner matrix start at a multiple of this, since kernels read whole vectors.
const RANK_STEP: u32 = 16;

#[derive(Clone, Default)]
pub struct Loras {
    branches: Vec<LoraBranch>,
    lokrs: Vec<LokrBranch>,
}

#[derive(Clone)]
struct LoraBranch {
    /// The first factor, or `None` if `up` is a whole difference of weights.
    down: Option<Tensor>,
    /// The second factor, with its rows in the order of the layer's outputs.
    up: Tensor,
    inputs: u32,
    scale: f32,
    inner_cols: Range<u32>,
    runs: Vec<UpRun>,
}

/// A run of the layer's outputs that one LoRA changes.
#[derive(Clone)]
struct UpRun {
    outputs: Range<u32>,
    /// The columns of the inner matrix that these outputs depend on.
    inner_cols: Range<u32>,
    /// The part of the LoRA's `up` that leads from those columns to these outputs.
    up: Tensor,
}

impl Loras {
    pub fn is_empty(&self) -> bool {
        self.branches.is_empty() && !self.has_lokr()
    }

    pub fn has_lokr(&self) -> bool {
        !self.lokrs.is_empty()
    }

    /// Whether they have an inner matrix.
    pub fn has_branches(&self) -> bool {
        !self.branches.is_empty()
    }

    /// Whether each is a pair of factors. Only those can do without the input as floats.
    pub fn are_low_rank(&self) -> bool {
        !self.has_lokr() && self.branches.iter().all(|lora| lora.down.is_some())
    }

    /// Adds each of the run's LoRAs that changes one module. `pieces` are all of that module's rows, in the order of
    /// the layer's outputs.
    pub fn declare(&mut self, w: &mut GroupBuilder, dtype: DType, pieces: &[ModuleRows]) {
        let ModuleRows { name: module, module_rows, .. } = pieces[0];
        for adapter in w.variant.adapters.get(&w.full_name(module)).into_iter().flatten() {
            let (inputs, rank) = (adapter.inputs, adapter.rank.unwrap_or(adapter.inputs));
            let down = adapter.rank.map(|rank| {
                let place = w.reserve(dtype, rank, inputs);
                w.fill(place, &format!("{module}.down"), &[rank, inputs]).lora = Some(adapter.lora);
                place
            });
            let (up, first_col) = (w.reserve(dtype, module_rows, rank), self.inner_width());
            // The block of the diagonal that a piece lies in. An ordinary `up` is one block.
            let blocks = if adapter.is_block_diagonal && rank.is_multiple_of(3 * RANK_STEP) { 3 } else { 1 };
            let block_of = |piece: &ModuleRows| piece.rows.start / (module_rows / blocks);

            let (mut runs, mut end) = (Vec::new(), 0);
            for run in pieces.chunk_by(|a, b| a.outputs().end == b.first_output && block_of(a) == block_of(b)) {
                let start = end;
                for piece in run {
                    let place = up.rows(&(end..end + piece.outputs().len() as u32));
                    piece.fill(w, place, "up", &[rank]).lora = Some(adapter.lora);
                    end += place.shape.rows;
                }
                let cols = block_of(&run[0]) * rank / blocks..(block_of(&run[0]) + 1) * rank / blocks;
                runs.push(UpRun {
                    outputs: run[0].first_output..run[0].first_output + end - start,
                    inner_cols: first_col + cols.start..first_col + cols.end,
                    up: up.rows(&(start..end)).cols(&cols),
                });
            }
            let inner_cols = first_col..first_col + rank;
            self.branches.push(LoraBranch { down, up, inputs, scale: adapter.scale, inner_cols, runs });
        }
        for lokr in w.variant.lokrs.get(&w.full_name(module)).into_iter().flatten() {
            self.lokrs.push(LokrBranch::declare(w, dtype, lokr, pieces));
        }
    }

    pub fn inner_width(&self) -> u32 {
        self.branches.last().map_or(0, |last| last.inner_cols.end.next_multiple_of(RANK_STEP))
    }

    /// Whether some columns of the inner matrix belong to no LoRA.
    fn has_gaps(&self) -> bool {
        self.branches.iter().any(|lora| !lora.inner_cols.end.is_multiple_of(RANK_STEP))
    }

    /// The LoRAs of a layer that computes only the `wanted` outputs. The inner matrix stays as it is.
    pub fn for_outputs(&self, wanted: &Range<u32>) -> Self {
        let cut = |run: &UpRun| {
            let (start, end) = (run.outputs.start.max(wanted.start), run.outputs.end.min(wanted.end));
            let from = |first: u32| start - first..end - first;
            (start < end).then(|| UpRun {
                outputs: from(wanted.start),
                inner_cols: run.inner_cols.clone(),
                up: run.up.rows(&from(run.outputs.start)),
            })
        };
        let branches = self
            .branches
            .iter()
            .map(|lora| LoraBranch { runs: lora.runs.iter().filter_map(cut).collect(), ..lora.clone() });
        Self { branches: branches.collect(), lokrs: self.lokrs.iter().map(|lokr| lokr.for_outputs(wanted)).collect() }
    }

    /// Fills the inner matrix. The input may come in several widths, of which a LoRA reads the first that it fits.
    pub fn project_down(&self, p: &mut Tracer, inner: Tensor, inputs: &[Tensor]) {
        if self.has_gaps() {
            p.elementwise(Elementwise::zero(inner));
        }
        for &LoraBranch { down, inputs: width, scale: factor, ref inner_cols, .. } in &self.branches {
            let x =
                *inputs.iter().find(|x| x.shape.cols == width).expect("a LoRA's width was checked when it was read");
            let y = inner.cols(inner_cols);
            p.run(match down {
                Some(down) => Kernel::Matmul(Matmul { factor, ..Matmul::new(x, down, y) }),
                None => Kernel::Elementwise(Elementwise { factor, ..Elementwise::copy(x, y) }),
            });
        }
    }

    /// Adds the LoRAs' results to `y`.
    pub fn project_up(&self, p: &mut Tracer, y: Tensor, inner: Tensor) {
        for UpRun { outputs, inner_cols, up } in self.runs() {
            let matmul = Matmul::new(inner.cols(inner_cols), *up, y.cols(outputs));
            p.run(Kernel::Matmul(Matmul { accumulate: true, ..matmul }));
        }
    }

    /// Adds the LoKrs' results to `y`. Each reads the first of `inputs` that has its width.
    pub fn add_lokrs(&self, p: &mut Tracer, y: Tensor, inputs: &[Tensor]) {
        for lokr in &self.lokrs {
            lokr.add_to(p, y, inputs);
        }
    }

    /// Every `down` times its scale in one f32 matrix, with a row for each inner column. They must be of low rank.
    pub fn joined_down(&self, p: &mut Tracer) -> Tensor {
        let joined = p.buffer("lora_down", DType::F32, self.inner_width(), self.branches[0].inputs);
        if self.has_gaps() {
            p.elementwise(Elementwise::zero(joined));
        }
        for lora in &self.branches {
            let copy = Elementwise::copy(lora.down.expect("the LoRAs are of low rank"), joined.rows(&lora.inner_cols));
            p.elementwise(Elementwise { factor: lora.scale, ..copy });
        }
        joined
    }

    /// Every `up` in one matrix of `outputs` rows, so that one matmul of the inner matrix serves all the LoRAs.
    pub fn joined_up(&self, p: &mut Tracer, name: &'static str, outputs: u32) -> Tensor {
        let first = self.branches[0].up;
        if [first.shape.rows, first.shape.cols] == [outputs, self.inner_width()] {
            return first;
        }
        let joined = p.buffer(name, first.shape.dtype, outputs, self.inner_width());
        p.elementwise(Elementwise::zero(joined));
        for UpRun { outputs, inner_cols, up } in self.runs() {
            p.elementwise(Elementwise::copy(*up, joined.rows(outputs).cols(inner_cols)));
        }
        joined
    }

    /// Cuts the rows of [`Self::joined_up`] into runs, each with the columns outside which it holds only zeros. So the
    /// outputs of q do not multiply the inner columns of k and v.
    pub fn up_blocks(&self, outputs: u32) -> Vec<[Range<u32>; 2]> {
        let ends =
            BTreeSet::from_iter(self.runs().flat_map(|run| [run.outputs.start, run.outputs.end]).chain([0, outputs]));
        let mut blocks: Vec<[Range<u32>; 2]> = Vec::new();
        for (&start, &end) in ends.iter().zip(ends.iter().skip(1)) {
            let own = || self.runs().filter(|run| run.outputs.contains(&start)).map(|run| &run.inner_cols);
            // Outputs that no LoRA changes get the fewest columns that a matmul can have.
            let first_col = own().map(|cols| cols.start).min().unwrap_or(0);
            let cols = first_col..own().map(|cols| cols.end).max().unwrap_or(1).next_multiple_of(RANK_STEP);
            match blocks.last_mut() {
                Some([rows, last_cols]) if *last_cols == cols => rows.end = end,
                _ => blocks.push([start..end, cols]),
            }
        }
        blocks
    }

    fn runs(&self) -> impl Iterator<Item = &UpRun> {
        self.branches.iter().flat_map(|lora| &lora.runs)
    }
}
