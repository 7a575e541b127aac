//! One LoKr of a linear layer: `y += scale * x kron(w1, w2)ᵀ`. The Kronecker product is as large as the layer's
//! weights, and is never formed.
//!
//! A row of `x` is cut into blocks as wide as `w2`. `w1` mixes those blocks, and `w2` turns each mixed block into a
//! block of outputs. That takes the layer's own arithmetic divided by the number of blocks.

use super::module_rows::ModuleRows;
use crate::trace::Tracer;
use crate::weights::GroupBuilder;
use crate::{DType, Elementwise, Kernel, Lokr, LokrFactor, Matmul, MixBlocks, Tensor};
use std::ops::Range;

#[derive(Clone)]
pub struct LokrBranch {
    w1: Factor,
    w2: Factor,
    inputs: u32,
    scale: f32,
    runs: Vec<Run>,
}

/// The matrix `up`, or `up down` if the file stores it as two.
#[derive(Clone, Copy)]
struct Factor {
    down: Option<Tensor>,
    up: Tensor,
}

/// Neighbouring outputs of the layer that are also neighbouring rows of the Kronecker product.
#[derive(Clone)]
struct Run {
    outputs: Range<u32>,
    first_row: u32,
}

impl Factor {
    fn declare(w: &mut GroupBuilder, dtype: DType, name: &str, lora: u32, size: LokrFactor) -> Self {
        let mut matrix = |suffix: &str, rows, cols| {
            let place = w.reserve(dtype, rows, cols);
            w.fill(place, &format!("{name}{suffix}"), &[rows, cols]).lora = Some(lora);
            place
        };
        match size.rank {
            Some(rank) => Self { down: Some(matrix("_b", rank, size.cols)), up: matrix("_a", size.rows, rank) },
            None => Self { down: None, up: matrix("", size.rows, size.cols) },
        }
    }
}

impl Run {
    /// The part of this run that is among `wanted`, whose outputs are then numbered from `first_output`.
    fn within(&self, wanted: &Range<u32>, first_output: u32) -> Option<Self> {
        let (start, end) = (self.outputs.start.max(wanted.start), self.outputs.end.min(wanted.end));
        (start < end).then(|| Self {
            outputs: first_output + start - wanted.start..first_output + end - wanted.start,
            first_row: self.first_row + start - self.outputs.start,
        })
    }

    /// Cuts it into the end of one block, some whole blocks, and the start of one, as far as it has each.
    fn split_at_blocks(&self, block_rows: u32) -> impl Iterator<Item = Self> {
        let Range { start, end } = self.outputs;
        let whole_start = end.min(start + self.first_row.next_multiple_of(block_rows) - self.first_row);
        let whole_end = end - (end - whole_start) % block_rows;
        let parts = [start..whole_start, whole_start..whole_end, whole_end..end];
        parts.into_iter().filter_map(|part| self.within(&part, part.start))
    }
}

impl LokrBranch {
    /// Declares a LoKr's factors. `pieces` are all of the module's rows, in the order of the layer's outputs.
    pub fn declare(w: &mut GroupBuilder, dtype: DType, lokr: &Lokr, pieces: &[ModuleRows]) -> Self {
        let (module, mut rows_before) = (pieces[0].name, 0);
        let of_module = Vec::from_iter(lokr.row_order.iter().map(|rows| {
            let start = rows_before;
            rows_before += rows.len() as u32;
            Run { outputs: start..rows_before, first_row: rows.start }
        }));
        let of_layer = pieces
            .iter()
            .flat_map(|piece| of_module.iter().filter_map(|run| run.within(&piece.rows, piece.first_output)));
        Self {
            w1: Factor::declare(w, DType::F32, &format!("{module}.lokr_w1"), lokr.lora, lokr.w1),
            w2: Factor::declare(w, dtype, &format!("{module}.lokr_w2"), lokr.lora, lokr.w2),
            inputs: lokr.w1.cols * lokr.w2.cols,
            scale: lokr.scale,
            runs: of_layer.collect(),
        }
    }

    /// The branch of a layer that computes only the `wanted` outputs.
    pub fn for_outputs(&self, wanted: &Range<u32>) -> Self {
        Self { runs: self.runs.iter().filter_map(|run| run.within(wanted, 0)).collect(), ..*self }
    }

    /// Adds its result to `y`. It reads the first of `inputs` that has its width.
    pub fn add_to(&self, p: &mut Tracer, y: Tensor, inputs: &[Tensor]) {
        if self.runs.is_empty() {
            return;
        }
        let x = inputs.iter().find(|x| x.shape.cols == self.inputs);
        let x = *x.expect("a LoKr's width was checked when it was read");
        let x = self.w1.down.map_or(x, |down| mix(p, "lokr_mixed_down", x, down));
        let block_rows = self.w2.up.shape.rows;
        for Run { outputs, first_row } in self.runs.iter().flat_map(|run| run.split_at_blocks(block_rows)) {
            let last_row = first_row + outputs.len() as u32 - 1;
            let w1 = self.w1.up.rows(&(first_row / block_rows..last_row / block_rows + 1));
            let w2 = self.w2.up.rows(&(first_row % block_rows..last_row % block_rows + 1));
            // With a row for each block, one matmul serves all of them.
            let blocks = mix(p, "lokr_mixed", x, w1).reshape(x.shape.rows * w1.shape.rows);
            let blocks = self.w2.down.map_or(blocks, |down| p.matmul("lokr_inner", blocks, down));
            let change = p.buffer("lokr_change", y.shape.dtype, blocks.shape.rows, w2.shape.rows);
            p.run(Kernel::Matmul(Matmul { factor: self.scale, ..Matmul::new(blocks, w2, change) }));
            p.elementwise(Elementwise::add(change.reshape(x.shape.rows), y.cols(&outputs)));
        }
    }
}

fn mix(p: &mut Tracer, name: &'static str, x: Tensor, weight: Tensor) -> Tensor {
    let y = p.buffer(name, x.shape.dtype, x.shape.rows, x.shape.cols / weight.shape.cols * weight.shape.rows);
    p.run(Kernel::MixBlocks(MixBlocks { x, weight, y }));
    y
}
