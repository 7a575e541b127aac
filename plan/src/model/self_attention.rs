//! From a block's normalised rows to the result of its attention, one group of heads at a time.
//!
//! Attention writes its result over q. So each group's `[q; k; v]` starts right after the results so far, over the keys
//! and values of the group before, and the whole of `[q; k; v]` never exists:
//!
//! ```text
//! first group    q k v
//! second group   r q k v
//! last group     r r r q k v
//! ```

use super::attention::{Attended, Coarse};
use super::layer::{SelfAttention, usual_group_heads};
use super::matmul::PreparedLinear;
use super::prepare::WEIGHT;
use super::stack::{Hidden, Normed, Rows, Stack, chunks};
use crate::trace::Tracer;
use crate::{Elementwise, Heads, Kernel, MatmulOutput, QkNormRope, Rope, TILE_ROWS, Tensor, tensor};
use std::ops::Range;

/// The heads that attend at once.
pub struct HeadGroup {
    heads: Heads,
    /// Their rows of the qkv matrix.
    pub outputs: Range<u32>,
    /// Their columns of the result.
    pub result_cols: Range<u32>,
}

impl HeadGroup {
    pub fn all(heads: Heads, w: &SelfAttention) -> Vec<Self> {
        Vec::from_iter(tensor::chunks(heads.query, w.group_heads.unwrap_or(heads.query)).map(|group| {
            let (query, output_of) = (group.len() as u32, |head| w.qkv.outputs * head / heads.query);
            Self {
                heads: Heads { query, key_value: heads.key_value * query / heads.query, ..heads },
                outputs: output_of(group.start)..output_of(group.end),
                result_cols: group.start * heads.size..group.end * heads.size,
            }
        }))
    }

    fn qkv_cols(&self) -> Range<u32> {
        self.result_cols.start..self.result_cols.start + self.outputs.len() as u32
    }
}

pub fn attend(p: &mut Tracer, stack: &Stack, w: &SelfAttention, stream: &[Hidden]) -> Attended {
    let (groups, width) = (HeadGroup::all(stack.heads, w), stack.heads.query * stack.heads.size);
    let linear = w.qkv.prepare(p, WEIGHT);
    let rows = stream.iter().map(|segment| segment.x.shape.rows).sum();
    let lora_inner = linear.lora_inner_buffer(p, rows);
    if let Some(inner) = lora_inner {
        project_down(p, &linear, inner, stream);
    }
    let all = p.buffer("qkv", stack.dtype, rows, groups.iter().map(|group| group.qkv_cols().end).fold(0, u32::max));
    let (sequence, mut coarse) = (Vec::from_iter(stream.iter().map(Hidden::as_normed)), None);
    for group in &groups {
        if let Some(own) = attend_group(p, stack, w, &linear, group, &sequence, lora_inner, all.cols(&group.qkv_cols()))
        {
            let whole = coarse.get_or_insert_with(|| Coarse { values: whole_coarse(p, own.values, width), ..own });
            p.elementwise(Elementwise::copy(own.values, whole.values.cols(&group.result_cols)));
        }
    }
    Attended { values: all.cols(&(0..width)), coarse }
}

/// Fills the LoRAs' inner matrix for the rows of `stream`. All groups of heads share it.
pub fn project_down(p: &mut Tracer, linear: &PreparedLinear, inner: Tensor, stream: &[Hidden]) {
    let mut start = 0;
    for segment in stream {
        let rows = start..start + segment.x.shape.rows;
        linear.project_down(p, inner.rows(&rows), segment.normed);
        start = rows.end;
    }
}

/// Projects `sequence` into `qkv`, and leaves the group's result over q. `linear` is the whole of `w.qkv`.
#[expect(clippy::too_many_arguments, reason = "one rank and several have nothing else in common")]
pub fn attend_group(
    p: &mut Tracer,
    stack: &Stack,
    w: &SelfAttention,
    linear: &PreparedLinear,
    group: &HeadGroup,
    sequence: &[Normed],
    lora_inner: Option<Tensor>,
    qkv: Tensor,
) -> Option<Coarse> {
    let (linear, tile_means) = (linear.for_outputs(&group.outputs), stack.attention.begin_tile_means(p, qkv));
    // A group's matmul has only its share of the outputs, so it takes that many times more rows. The tiles' means are
    // summed chunk by chunk, so the chunks must be the same for any number of ranks.
    let groups = w.group_heads.map_or(1, |_| stack.heads.query.div_ceil(usual_group_heads(stack.heads)));
    for (chunk, normed) in chunks(p, sequence, p.target.chunk_rows * groups) {
        let x = linear.forward_into(p, qkv.rows(&chunk), normed.forms, lora_inner.map(|all| all.rows(&chunk)));
        let tile_means = tile_means.map(|all| all.rows(&(chunk.start / TILE_ROWS..chunk.end.div_ceil(TILE_ROWS))));
        if let Some(eps) = stack.qk_norm_eps {
            let (weights, rope, heads) = (w.qk_norm, stack.rope, group.heads);
            let (first_position, sequence_rows) = (chunk.start, qkv.shape.rows);
            p.run(Kernel::QkNormRope(QkNormRope {
                qkv: x,
                weights,
                rope,
                tile_means,
                first_position,
                sequence_rows,
                heads,
                eps,
            }));
        } else if let Some(rope) = stack.rope {
            let MatmulOutput { values: qkv, bias, .. } = x;
            p.run(Kernel::Rope(Rope { qkv, bias, rope: rope.rows(&chunk) }));
        }
    }
    stack.attention.attend(p, qkv, group.heads, tile_means)
}

pub fn whole_coarse(p: &mut Tracer, of_group: Tensor, width: u32) -> Tensor {
    p.buffer("coarse_result", of_group.shape.dtype, of_group.shape.rows, width)
}
