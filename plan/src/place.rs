//! Placement: in some order, each buffer goes to the lowest offset that is clear of those it is ever alive with.

use crate::{Buffer, Demand, Layout, StagePeak};
use std::cmp::Reverse;

impl Demand {
    pub fn place(&self) -> Layout {
        let mut conflicts = vec![vec![false; self.names.len()]; self.names.len()];
        for moment in self.stages.iter().flat_map(|(_, moments)| moments) {
            moment.iter().for_each(|&a| moment.iter().for_each(|&b| conflicts[a][b] = true));
        }
        let placer = Placer::new(self, conflicts);
        placer.layout(&placer.improve(placer.first_order()))
    }

    /// Every buffer on bytes of its own: what a planned layout is tested against.
    pub fn place_without_reuse(&self) -> Layout {
        let placer = Placer::new(self, vec![vec![true; self.names.len()]; self.names.len()]);
        placer.layout(&placer.first_order())
    }
}

struct Placer<'a> {
    demand: &'a Demand,
    conflicts: Vec<Vec<bool>>,
    /// For each buffer, the stages in which it is alive.
    stages: Vec<Vec<usize>>,
    lower_bounds_bytes: Vec<u64>,
}

impl<'a> Placer<'a> {
    fn new(demand: &'a Demand, conflicts: Vec<Vec<bool>>) -> Self {
        let is_alive = |buffer, stage: usize| demand.stages[stage].1.iter().any(|moment| moment.contains(&buffer));
        let stages_of = |buffer| (0..demand.stages.len()).filter(|&stage| is_alive(buffer, stage)).collect();
        let bounds = demand.stages.iter().map(|(_, moments)| demand.most_alive_bytes(moments));
        Self {
            demand,
            conflicts,
            stages: (0..demand.names.len()).map(stages_of).collect(),
            lower_bounds_bytes: bounds.collect(),
        }
    }

    /// The order in which buffers are first placed. The workspace comes first, which the executor relies on. Then comes
    /// what crosses stages, the longest-lived first, so that a small stage stays low and has the rest of the arena in
    /// one piece for resident layers. The others go largest first.
    fn first_order(&self) -> Vec<usize> {
        let mut order: Vec<usize> = (0..self.stages.len()).collect();
        order[1..].sort_by_key(|&buffer| {
            let stages = &self.stages[buffer];
            let crossing = (stages.len() > 1).then(|| (stages.last(), stages.len()));
            (Reverse(crossing), Reverse(self.demand.capacities_bytes[buffer]), &self.demand.names[buffer])
        });
        order
    }

    /// Moves one buffer at a time to either end of the order, for as long as that helps. The workspace stays first.
    fn improve(&self, mut order: Vec<usize>) -> Vec<usize> {
        let places = [1, order.len() - 1];
        let mut waste = self.waste(&order);
        loop {
            let waste_before = waste;
            for (from, to) in (1..order.len()).flat_map(|from| places.map(|to| (from, to))) {
                let mut candidate = order.clone();
                let buffer = candidate.remove(from);
                candidate.insert(to, buffer);
                let candidate_waste = self.waste(&candidate);
                if candidate_waste < waste {
                    (order, waste) = (candidate, candidate_waste);
                }
            }
            if waste == waste_before {
                return order;
            }
        }
    }

    /// The sum of the squares of each stage's excess, in ten-thousandths of its bound. The stage that sets the arena's
    /// size counts for more.
    fn waste(&self, order: &[usize]) -> u64 {
        let largest_bound = self.lower_bounds_bytes.iter().max();
        let stages = self.peaks_bytes(&self.offsets_bytes(order)).into_iter().zip(&self.lower_bounds_bytes);
        let excesses = stages.map(|(peak, bound)| {
            peak.saturating_sub(*bound) * 10_000 / bound * if Some(bound) == largest_bound { 4 } else { 1 }
        });
        excesses.map(|excess| excess * excess).sum()
    }

    fn offsets_bytes(&self, order: &[usize]) -> Vec<u64> {
        let (capacities, mut offsets) = (&self.demand.capacities_bytes, vec![0; order.len()]);
        let mut lowest_first: Vec<usize> = Vec::with_capacity(order.len());
        for &buffer in order {
            for &neighbour in lowest_first.iter().filter(|&&placed| self.conflicts[buffer][placed]) {
                if offsets[buffer] + capacities[buffer] > offsets[neighbour] {
                    offsets[buffer] = offsets[buffer].max(offsets[neighbour] + capacities[neighbour]);
                }
            }
            lowest_first.insert(lowest_first.partition_point(|&placed| offsets[placed] <= offsets[buffer]), buffer);
        }
        offsets
    }

    fn peaks_bytes(&self, offsets_bytes: &[u64]) -> Vec<u64> {
        let mut peaks = vec![0; self.demand.stages.len()];
        for (buffer, stages) in self.stages.iter().enumerate() {
            let end_bytes = offsets_bytes[buffer] + self.demand.capacities_bytes[buffer];
            stages.iter().for_each(|&stage| peaks[stage] = end_bytes.max(peaks[stage]));
        }
        peaks
    }

    fn layout(&self, order: &[usize]) -> Layout {
        let (Demand { names, capacities_bytes, stages }, offsets_bytes) = (self.demand, self.offsets_bytes(order));
        let buffers = names.iter().enumerate().map(|(buffer, name)| Buffer {
            name: name.clone().into(),
            offset_bytes: offsets_bytes[buffer],
            capacity_bytes: capacities_bytes[buffer],
        });
        let stages = (stages.iter().zip(self.peaks_bytes(&offsets_bytes)).zip(&self.lower_bounds_bytes))
            .map(|(((id, _), peak_bytes), &lower_bound_bytes)| StagePeak { id: *id, peak_bytes, lower_bound_bytes });
        Layout { buffers: buffers.collect(), stages: stages.collect() }
    }
}
