//! The DiT's attention on several ranks. Each rank has some of the rows, and attends over all rows for some of the
//! heads.
//!
//! ```text
//! own rows, normalised  ->  to every rank  ->  qkv and attention: all rows, own heads  ->  each rank gets its rows
//! ```
//!
//! Sending the block's input takes far fewer bytes than sending q, k and v, above all where it is quantised. Heads are
//! joined and never summed, and each is computed as it is on one rank, so the result has the same bytes.

use super::attention::{Attended, Coarse};
use super::layer::SelfAttention;
use super::matmul::PreparedLinear;
use super::prepare::WEIGHT;
use super::self_attention::{HeadGroup, attend_group, project_down, whole_coarse};
use super::shares::Shares;
use super::stack::{Hidden, Normed, Stack};
use crate::trace::Tracer;
use crate::{Elementwise, Ranks, Tensor, Transfer};
use std::ops::Range;

/// Records self-attention across the ranks. `sequence` has every rank's rows, and `stream` has this rank's. The result
/// is for the rows of `stream`.
pub fn attend(
    p: &mut Tracer,
    stack: &Stack,
    w: &SelfAttention,
    shares: &Shares,
    sequence: &[Normed],
    stream: &[Hidden],
) -> Attended {
    let (ranks, own, width) = (p.target.ranks, shares.own(), stack.heads.query * stack.heads.size);
    let linear = w.qkv.prepare(p, WEIGHT);
    let lora_inner = linear.lora_inner_buffer(p, shares.rows());
    if let Some(inner) = lora_inner {
        project_down(p, &linear, inner.rows(&own), stream);
    }
    share_input(p, w, &linear, shares, sequence, lora_inner);

    let (groups, mut coarse) = (HeadGroup::all(stack.heads, w), None);
    let (values, groups_per_rank) =
        (p.buffer("attended", stack.dtype, own.len() as u32, width), groups.len() / ranks.count as usize);
    for step in 0..groups_per_rank {
        let group_of = |rank: u32| &groups[rank as usize * groups_per_rank + step];
        let (group, cols_of) = (group_of(ranks.rank), |rank| group_of(rank).result_cols.clone());
        let qkv = p.buffer("qkv", stack.dtype, shares.rows(), group.outputs.len() as u32);
        if let Some(of_group) = attend_group(p, stack, w, &linear, group, sequence, lora_inner, qkv) {
            // The coarse term has a row for each tile, and a rank's rows lie in tiles all over the sequence.
            // So every rank gets all of it.
            let (all_tiles, tile_of_row) = (0..of_group.values.shape.rows, of_group.tile_of_row.rows(&own));
            let whole =
                coarse.get_or_insert_with(|| Coarse { values: whole_coarse(p, of_group.values, width), tile_of_row });
            trade(p, ["sent_coarse", "received_coarse"], of_group.values, whole.values, |_| all_tiles.clone(), cols_of);
        }
        trade(p, ["sent_heads", "received_heads"], qkv.split_cols::<3>()[0], values, |rank| shares.of(rank), cols_of);
    }
    Attended { values, coarse }
}

/// Sends only the forms that the qkv matmul reads. A LoRA's share is its narrow inner matrix, and not the floats.
fn share_input(
    p: &mut Tracer,
    w: &SelfAttention,
    linear: &PreparedLinear,
    shares: &Shares,
    sequence: &[Normed],
    lora_inner: Option<Tensor>,
) {
    let (mut transfers, mut start) = (Vec::new(), 0);
    for &Normed { forms, precision } in sequence {
        let (rows, forms) = (start..start + forms.row_count(), forms.only_for(precision, [&w.qkv].into_iter()));
        transfers.extend(shares.within(&rows).to_everyone(|rows| {
            let part = forms.rows(rows);
            let needs_floats = part.quantised.is_none() || w.qkv.loras.has_lokr();
            let floats = if needs_floats { part.values } else { None };
            [floats, part.quantised, part.scales, part.block_scales].into_iter().flatten().collect()
        }));
        if let Some(inner) = lora_inner
            && linear.has_lora_branch(forms)
        {
            transfers.extend(shares.within(&rows).to_everyone(|part| vec![inner.rows(&rows).rows(part)]));
        }
        start = rows.end;
    }
    p.exchange(transfers);
}

/// Turns shares of columns into shares of rows. Each rank has its own columns of a matrix in `x`, and gets its own rows
/// of all columns in `y`. Transfers are dense, so both ends go through a buffer.
fn trade(
    p: &mut Tracer,
    [sent_name, received_name]: [&'static str; 2],
    x: Tensor,
    y: Tensor,
    rows_of: impl Fn(u32) -> Range<u32>,
    cols_of: impl Fn(u32) -> Range<u32>,
) {
    let ranks @ Ranks { rank, count } = p.target.ranks;
    p.elementwise(Elementwise::copy(x.rows(&rows_of(rank)), y.cols(&cols_of(rank))));
    let sent_rows = ranks.peers().map(|peer| rows_of(peer).len() as u32).sum();
    let sent = p.buffer(sent_name, x.shape.dtype, sent_rows, x.shape.cols);
    let received = p.buffer(received_name, x.shape.dtype, (count - 1) * y.shape.rows, x.shape.cols);
    let (mut transfers, mut start) = (Vec::new(), 0);
    for (index, peer) in (0..).zip(ranks.peers()) {
        let part = x.rows(&rows_of(peer));
        let packed = p.elementwise(Elementwise::copy(part, sent.rows(&(start..start + part.shape.rows))));
        transfers
            .extend([Transfer::send(peer, packed), Transfer::receive(peer, received.row_block(index, y.shape.rows))]);
        start += part.shape.rows;
    }
    p.exchange(transfers);
    for (index, peer) in (0..).zip(ranks.peers()) {
        p.elementwise(Elementwise::copy(received.row_block(index, y.shape.rows), y.cols(&cols_of(peer))));
    }
}
