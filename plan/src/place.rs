//! Placement: each buffer goes to the lowest offset that is clear of those it is ever alive with.

use crate::{Buffer, Demand, Layout, StagePeak};
use std::cmp::Reverse;

impl Demand {
    pub fn place(&self) -> Layout {
        let mut conflicts = vec![vec![false; self.names.len()]; self.names.len()];
        for moment in self.stages.iter().flat_map(|(_, moments)| moments) {
            moment.iter().for_each(|&a| moment.iter().for_each(|&b| conflicts[a][b] = true));
        }
        self.place_clear_of(|a, b| conflicts[a][b])
    }

    /// Every buffer on bytes of its own: what a planned layout is tested against.
    pub fn place_without_reuse(&self) -> Layout {
        self.place_clear_of(|_, _| true)
    }

    fn place_clear_of(&self, conflict: impl Fn(usize, usize) -> bool) -> Layout {
        // What crosses stages goes to the bottom, the longest-lived first, so that a small stage stays low and has the
        // rest of the arena in one piece for resident layers. The others go largest first.
        let mut order: Vec<usize> = (0..self.names.len()).collect();
        order.sort_by_cached_key(|&buffer| {
            (Reverse(self.crossing(buffer)), Reverse(self.capacities_bytes[buffer]), &self.names[buffer])
        });

        let mut offsets = vec![0; order.len()];
        for (count, &buffer) in order.iter().enumerate() {
            let mut neighbours: Vec<usize> = order[..count].iter().copied().filter(|&b| conflict(buffer, b)).collect();
            neighbours.sort_by_key(|&neighbour| offsets[neighbour]);
            for neighbour in neighbours {
                if offsets[buffer] + self.capacities_bytes[buffer] > offsets[neighbour] {
                    offsets[buffer] = offsets[buffer].max(offsets[neighbour] + self.capacities_bytes[neighbour]);
                }
            }
        }
        self.layout(&offsets)
    }

    /// For a buffer that is alive in several stages: the last of them, and how many.
    fn crossing(&self, buffer: usize) -> Option<(usize, usize)> {
        let is_alive = |stage: &usize| self.stages[*stage].1.iter().any(|moment| moment.contains(&buffer));
        let stages: Vec<usize> = (0..self.stages.len()).filter(is_alive).collect();
        (stages.len() > 1).then(|| (stages[stages.len() - 1], stages.len()))
    }

    fn layout(&self, offsets: &[u64]) -> Layout {
        let buffers: Vec<Buffer> = (self.names.iter().zip(offsets).zip(&self.capacities_bytes))
            .map(|((name, &offset_bytes), &capacity_bytes)| Buffer {
                name: name.clone().into(),
                offset_bytes,
                capacity_bytes,
            })
            .collect();
        let stages = self.stages.iter().map(|(name, moments)| {
            let alive_bytes = |moment: &Vec<usize>| moment.iter().map(|&buffer| self.capacities_bytes[buffer]).sum();
            StagePeak {
                name,
                peak_bytes: moments.iter().flatten().map(|&buffer| buffers[buffer].end_bytes()).max().unwrap_or(0),
                lower_bound_bytes: moments.iter().map(alive_bytes).max().unwrap_or(0),
            }
        });
        Layout { stages: stages.collect(), buffers: buffers.into() }
    }
}
