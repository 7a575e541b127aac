//! Where each group of weights lies when it is acquired, and when the reader may put it there.
//!
//! This is the only thing that a budget changes. Spare memory above a stage's peak holds layers that are used more
//! than once; the others take turns in the ring.

use crate::{Bound, Op, StageOps};
use std::collections::BTreeMap;

/// One slot is filled while the other is used.
pub const RING_SLOTS: usize = 2;

/// One reading of one group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Load {
    pub group: u32,
    pub offset_bytes: u64,
    /// How many of the stage's `Release` ops must have finished before these bytes may be written.
    pub after_releases: usize,
}

#[derive(Clone, Debug, Default)]
pub struct StageLoads {
    /// In the order in which they are needed.
    pub loads: Vec<Load>,
    /// For each `Acquire` op, the load that serves it.
    pub acquires: Vec<usize>,
    /// Groups that are acquired more than once, and how many of those are read only once.
    pub reused_layers: usize,
    pub resident_layers: usize,
    /// The slots above the stage's peak.
    pub tail_bytes: u64,
}

#[derive(Clone, Debug)]
pub struct Residency {
    pub stages: Vec<StageLoads>,
    pub arena_bytes: u64,
}

impl Residency {
    /// The fewest reads within `arena_bytes_max`. Below the plan's own size, everything streams.
    pub fn new(bound: &Bound, arena_bytes_max: u64) -> Self {
        let mut arena_bytes = bound.layout().arena_bytes();
        let room_bytes = arena_bytes_max.max(arena_bytes);
        let stages = bound.program().stages.iter().enumerate().map(|(index, stage)| {
            let peak_bytes = bound.stage(index).peak_bytes;
            let loads = StageLoads::new(bound, stage, peak_bytes, room_bytes - peak_bytes);
            arena_bytes = arena_bytes.max(peak_bytes + loads.tail_bytes);
            loads
        });
        Self { stages: stages.collect(), arena_bytes }
    }

    /// Nothing is resident, even where the arena has room: what resident weights are tested against.
    pub fn streamed(bound: &Bound) -> Self {
        let stages = bound.program().stages.iter().map(|stage| StageLoads::new(bound, stage, 0, 0));
        Self { stages: stages.collect(), arena_bytes: bound.layout().arena_bytes() }
    }
}

/// The groups that a stage acquires more than once. Only those gain from being resident.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Reuse {
    groups: Vec<u32>,
    pub slot_bytes: u64,
}

impl Reuse {
    pub fn of(stage: &StageOps) -> Self {
        let mut uses = BTreeMap::new();
        for op in &stage.ops {
            if let Op::Acquire(group) = op {
                *uses.entry(*group).or_insert(0) += 1;
            }
        }
        let groups = uses.into_iter().filter(|(_, count)| *count > 1).map(|(group, _)| group).collect();
        Self { groups, slot_bytes: stage.slot_bytes }
    }

    /// How many slots to put in the `room_bytes` above the stage's peak. The last two layers need none: once no other
    /// layer uses the ring, they stay in it.
    pub fn tail_slots(&self, room_bytes: u64) -> usize {
        self.groups.len().saturating_sub(RING_SLOTS).min((room_bytes / self.slot_bytes.max(1)) as usize)
    }
}

impl StageLoads {
    fn new(bound: &Bound, stage: &StageOps, tail_offset_bytes: u64, room_bytes: u64) -> Self {
        let reuse = Reuse::of(stage);
        let (reused, tail_slots) = (&reuse.groups, reuse.tail_slots(room_bytes));
        // Spread evenly, so that the reader works through the resident layers' time too.
        let mut homes: BTreeMap<u32, u64> = (0..tail_slots)
            .map(|slot| (reused[slot * reused.len() / tail_slots], tail_offset_bytes + slot as u64 * stage.slot_bytes))
            .collect();
        homes.extend(stage.kept.map(|(group, place)| (group, bound.buffer(place.buffer).offset_bytes)));

        let mut plan = Self::schedule(stage, bound.buffer(stage.ring.buffer).offset_bytes, &homes);
        let is_read_once = |group: &&u32| plan.loads.iter().filter(|load| load.group == **group).count() == 1;
        plan.resident_layers = reused.iter().filter(is_read_once).count();
        Self { reused_layers: reused.len(), tail_bytes: tail_slots as u64 * stage.slot_bytes, ..plan }
    }

    fn schedule(stage: &StageOps, ring_offset_bytes: u64, homes: &BTreeMap<u32, u64>) -> Self {
        let mut plan = Self::default();
        // For each place that has been filled: its load, and the releases up to its latest use.
        let mut places: BTreeMap<u64, (usize, usize)> = BTreeMap::new();
        let (mut releases, mut turn) = (0, 0);
        for op in &stage.ops {
            releases += usize::from(matches!(op, Op::Release(_)));
            let Op::Acquire(group) = *op else { continue };
            let offset_bytes = homes.get(&group).copied().unwrap_or_else(|| {
                turn += 1;
                ring_offset_bytes + ((turn - 1) % RING_SLOTS) as u64 * stage.slot_bytes
            });
            let load = match places.get(&offset_bytes) {
                Some(&(load, _)) if plan.loads[load].group == group => load,
                before => {
                    plan.loads.push(Load { group, offset_bytes, after_releases: before.map_or(0, |place| place.1) });
                    plan.loads.len() - 1
                }
            };
            places.insert(offset_bytes, (load, releases + 1));
            plan.acquires.push(load);
        }
        plan
    }
}
