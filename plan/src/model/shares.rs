//! Which rows of a matrix each rank has, and the exchanges that move them. With one rank, none of them records an op.

use super::linear::RowPrecision;
use crate::trace::Tracer;
use crate::{DType, LEADER, Ranks, Tensor, Transfer};
use std::ops::Range;

/// One run of rows for each rank, in the order of the ranks. A run may be empty.
#[derive(Clone)]
pub struct Shares {
    ranks: Ranks,
    /// Where each run starts, and then where the last ends.
    cuts: Vec<u32>,
}

impl Shares {
    /// Even shares. The first ranks take any remainder, so the leader always has a row.
    pub fn even(ranks: Ranks, rows: u32) -> Self {
        let cut = |rank: u32| rank * (rows / ranks.count) + rank.min(rows % ranks.count);
        Self { ranks, cuts: (0..=ranks.count).map(cut).collect() }
    }

    /// Nearly even shares of a sequence of `segments`, none of them empty. Rows of 4 bits are cut only at whole tiles.
    pub fn of_sequence(ranks: Ranks, segments: &[(u32, RowPrecision)]) -> Self {
        let mut even = Self::even(ranks, segments.iter().map(|segment| segment.0).sum());
        if ranks.count == 1 {
            return even;
        }
        let (mut allowed, mut start) = (Vec::new(), 0);
        for &(rows, precision) in segments {
            allowed.extend((start..start + rows).step_by(precision.padded(1) as usize));
            start += rows;
        }
        // The sound alone has more rows than there can be ranks, so there are enough places to cut.
        let mut index = 0;
        for rank in 1..ranks.count as usize {
            let last = allowed.len() - (ranks.count as usize - rank);
            index = allowed.partition_point(|&cut| cut < even.cuts[rank]).clamp(index + 1, last);
            even.cuts[rank] = allowed[index];
        }
        even
    }

    pub fn of(&self, rank: u32) -> Range<u32> {
        self.cuts[rank as usize]..self.cuts[rank as usize + 1]
    }

    pub fn own(&self) -> Range<u32> {
        self.of(self.ranks.rank)
    }

    /// This rank's rows, or `None` if it has none.
    pub fn own_if_any(&self) -> Option<Range<u32>> {
        Some(self.own()).filter(|own| !own.is_empty())
    }

    pub fn rows(&self) -> u32 {
        self.cuts[self.ranks.count as usize]
    }

    /// The shares of only these rows, which are then numbered from 0.
    pub fn within(&self, rows: &Range<u32>) -> Self {
        self.map(|cut| cut.clamp(rows.start, rows.end) - rows.start)
    }

    /// Turns shares of items into shares of rows, for items that have `rows` rows each.
    pub fn times(&self, rows: u32) -> Self {
        self.map(|cut| cut * rows)
    }

    fn map(&self, convert: impl Fn(u32) -> u32) -> Self {
        Self { ranks: self.ranks, cuts: self.cuts.iter().copied().map(convert).collect() }
    }

    /// This rank's part of `rows`: where it lies within them, and where it lies within the rank's own rows.
    pub fn own_part_of(&self, rows: &Range<u32>) -> Option<[Range<u32>; 2]> {
        let part = self.within(rows).own_if_any()?;
        let start = rows.start + part.start - self.own().start;
        Some([part.clone(), start..start + part.len() as u32])
    }

    /// The other ranks that have any rows, with those rows.
    pub fn of_peers(&self) -> impl Iterator<Item = (u32, Range<u32>)> {
        self.ranks.peers().map(|peer| (peer, self.of(peer))).filter(|(_, rows)| !rows.is_empty())
    }

    /// Hands out the rows of `whole`, which only the leader has. Returns this rank's, if there are any.
    pub fn scatter(
        &self,
        p: &mut Tracer,
        name: &'static str,
        whole: Option<Tensor>,
        dtype: DType,
        cols: u32,
    ) -> Option<Tensor> {
        let own = self.own_if_any();
        let Some(whole) = whole else {
            let received = p.buffer(name, dtype, own?.len() as u32, cols);
            p.exchange([Transfer::receive(LEADER, received)]);
            return Some(received);
        };
        p.exchange(self.of_peers().map(|(peer, rows)| Transfer::send(peer, whole.rows(&rows))));
        own.map(|own| whole.rows(&own))
    }

    /// Collects all the rows on the leader, which alone returns them. Each rank computes its own with `fill`.
    pub fn gather(
        &self,
        p: &mut Tracer,
        name: &'static str,
        dtype: DType,
        cols: u32,
        fill: impl FnOnce(&mut Tracer, Tensor),
    ) -> Option<Tensor> {
        let own = self.own_if_any();
        if !self.ranks.is_leader() {
            let part = p.buffer(name, dtype, own?.len() as u32, cols);
            fill(p, part);
            p.exchange([Transfer::send(LEADER, part)]);
            return None;
        }
        let whole = p.buffer(name, dtype, self.rows(), cols);
        if let Some(own) = &own {
            fill(p, whole.rows(own));
        }
        p.exchange(self.of_peers().map(|(peer, rows)| Transfer::receive(peer, whole.rows(&rows))));
        Some(whole)
    }

    /// The transfers after which every rank has all the rows. `parts` gives the tensors that hold some of the rows.
    pub fn to_everyone(&self, parts: impl Fn(&Range<u32>) -> Vec<Tensor>) -> Vec<Transfer> {
        let own = self.own_if_any().map(|own| parts(&own)).unwrap_or_default();
        let sends = self.ranks.peers().flat_map(|peer| own.iter().map(move |&part| Transfer::send(peer, part)));
        let receives = self
            .of_peers()
            .flat_map(|(peer, rows)| parts(&rows).into_iter().map(move |part| Transfer::receive(peer, part)));
        sends.chain(receives).collect()
    }
}

/// Gives every rank a copy of `whole`, which only the leader has.
pub fn broadcast(
    p: &mut Tracer,
    name: &'static str,
    whole: Option<Tensor>,
    dtype: DType,
    [rows, cols]: [u32; 2],
) -> Tensor {
    let Some(whole) = whole else {
        let received = p.buffer(name, dtype, rows, cols);
        p.exchange([Transfer::receive(LEADER, received)]);
        return received;
    };
    p.exchange(p.target.ranks.peers().map(|peer| Transfer::send(peer, whole)));
    whole
}
