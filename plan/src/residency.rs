//! Where each group of weights lies when it is acquired, and when the reader may put it there.
//!
//! This is the only thing that a budget changes. Spare memory above a stage's peak holds layers that are used more
//! than once; the others take turns in the ring. A caller may also give groups homes that outlast the program.

use crate::program::RING_SLOTS;
use crate::{Bound, Op, Program, StageOps};
use std::collections::{BTreeMap, BTreeSet};

/// One reading of one group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Load {
    pub group: u32,
    pub offset_bytes: u64,
    /// How many of the stage's `Release` ops must have finished before these bytes may be written.
    pub after_releases: usize,
}

/// A place for one group that no stage uses for anything else.
#[derive(Clone, Copy, Debug)]
pub struct Home {
    pub offset_bytes: u64,
    /// Whether an earlier program has left the group there, already converted.
    pub is_filled: bool,
}

#[derive(Clone, Debug, Default)]
pub struct StageLoads {
    /// In the order in which they are needed.
    pub loads: Vec<Load>,
    /// The indices of the loads that need no reading, since their homes are filled.
    pub filled: BTreeSet<usize>,
    /// For each `Acquire` op, the load that serves it.
    pub acquires: Vec<usize>,
    /// Layers that are acquired more than once, and how many of those are read only once.
    pub reused_layers: usize,
    pub resident_layers: usize,
    /// The resident weights above the stage's peak: where they begin, and their size.
    pub tail_offset_bytes: u64,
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
        Self::with_homes(bound, arena_bytes_max, &BTreeMap::new())
    }

    /// The same, but some groups, given by their indices, lie in homes above `arena_bytes_max`.
    pub fn with_homes(bound: &Bound, arena_bytes_max: u64, homes: &BTreeMap<u32, Home>) -> Self {
        let mut arena_bytes = bound.layout().arena_bytes();
        let room_bytes = arena_bytes_max.max(arena_bytes);
        let stages = bound.program().stages.iter().enumerate().map(|(index, stage)| {
            let peak_bytes = bound.stage(index).peak_bytes;
            let loads = StageLoads::new(bound, stage, peak_bytes, room_bytes - peak_bytes, homes);
            arena_bytes = arena_bytes.max(loads.tail_offset_bytes + loads.tail_bytes);
            loads
        });
        Self { stages: stages.collect(), arena_bytes }
    }

    /// Nothing is resident, even where the arena has room: what resident weights are tested against.
    pub fn streamed(bound: &Bound) -> Self {
        let stages = bound.program().stages.iter().map(|stage| StageLoads::new(bound, stage, 0, 0, &BTreeMap::new()));
        Self { stages: stages.collect(), arena_bytes: bound.layout().arena_bytes() }
    }
}

/// The layers that a stage acquires more than once. Only those gain from being resident.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Reuse {
    /// Each layer's one group, or its two halves.
    layers: Vec<Vec<u32>>,
    pub layer_bytes: u64,
    layers_in_ring: usize,
}

impl Reuse {
    pub fn of(program: &Program, stage: &StageOps) -> Self {
        let mut uses = BTreeMap::new();
        for op in &stage.ops {
            if let Op::Acquire(group) = op {
                *uses.entry(*group).or_insert(0) += 1;
            }
        }
        let groups = Vec::from_iter(uses.into_iter().filter(|(_, count)| *count > 1).map(|(group, _)| group));
        let is_halved = groups.iter().any(|&group| program.groups[group as usize].half.is_some());
        let groups_per_layer = if is_halved { 2 } else { 1 };
        Self {
            layers: groups.chunks(groups_per_layer).map(Vec::from).collect(),
            layer_bytes: stage.slots_bytes[..groups_per_layer].iter().sum(),
            layers_in_ring: RING_SLOTS / groups_per_layer,
        }
    }

    /// How many layers to put in the `room_bytes` above the stage's peak. As many as the ring holds need no place
    /// there: once no other layer uses the ring, they stay in it.
    pub fn tail_slots(&self, room_bytes: u64) -> usize {
        self.layers.len().saturating_sub(self.layers_in_ring).min((room_bytes / self.layer_bytes.max(1)) as usize)
    }
}

impl StageLoads {
    /// The stage's ops, without the conversions whose results are still in place. It allocates nothing.
    pub fn ops_to_run<'a>(&'a self, stage: &'a StageOps) -> impl Iterator<Item = &'a Op> {
        let (mut acquires, mut loads_seen, mut is_new, mut is_skipping) = (self.acquires.iter(), 0, false, false);
        stage.ops.iter().filter(move |op| {
            match op {
                Op::Acquire(_) => {
                    // Loads are numbered in the order of their first use. So only an acquire that names the next number
                    // can find new weights. Any other finds them resident and already converted.
                    let is_first_use = acquires.next() == Some(&loads_seen);
                    is_new = is_first_use && !self.filled.contains(&loads_seen);
                    loads_seen += usize::from(is_first_use);
                }
                Op::BeginConversion => is_skipping = !is_new,
                Op::EndConversion => is_skipping = false,
                _ => {}
            }
            !is_skipping
        })
    }

    /// The loads that have to be read.
    pub fn reads(&self) -> impl Iterator<Item = &Load> {
        self.loads.iter().enumerate().filter(|(index, _)| !self.filled.contains(index)).map(|(_, load)| load)
    }

    fn new(bound: &Bound, stage: &StageOps, peak_bytes: u64, room_bytes: u64, given: &BTreeMap<u32, Home>) -> Self {
        let reuse = Reuse::of(bound.program(), stage);
        let reused = &reuse.layers;
        let needs_tail = reused.iter().flatten().any(|group| !given.contains_key(group));
        let tail_slots = if needs_tail { reuse.tail_slots(room_bytes) } else { 0 };
        let mut homes =
            BTreeMap::from_iter(stage.kept.map(|(group, place)| (group, bound.buffer(place.buffer).offset_bytes)));
        for slot in 0..tail_slots {
            // Spread evenly, so that the reader works through the resident layers' time too.
            let groups = reused[slot * reused.len() / tail_slots].iter().copied();
            homes.extend(groups.zip(slot_offsets_bytes(stage, peak_bytes + slot as u64 * reuse.layer_bytes)));
        }
        homes.extend(given.iter().map(|(&group, home)| (group, home.offset_bytes)));

        let mut plan = Self::schedule(bound, stage, &homes);
        let is_read_once = |group: &u32| plan.loads.iter().filter(|load| load.group == *group).count() == 1;
        plan.resident_layers = reused.iter().filter(|groups| groups.iter().all(is_read_once)).count();
        let (mut starts_bytes, mut end_bytes) = (Vec::new(), peak_bytes + tail_slots as u64 * reuse.layer_bytes);
        if tail_slots > 0 {
            starts_bytes.push(peak_bytes);
        }
        for (index, load) in plan.loads.iter().enumerate() {
            let Some(home) = given.get(&load.group) else { continue };
            if home.is_filled {
                plan.filled.insert(index);
            }
            starts_bytes.push(home.offset_bytes);
            end_bytes = end_bytes.max(home.offset_bytes + bound.program().groups[load.group as usize].bytes);
        }
        let tail_offset_bytes = starts_bytes.into_iter().min().unwrap_or(peak_bytes);
        Self { reused_layers: reused.len(), tail_offset_bytes, tail_bytes: end_bytes - tail_offset_bytes, ..plan }
    }

    fn schedule(bound: &Bound, stage: &StageOps, homes: &BTreeMap<u32, u64>) -> Self {
        let ring_bytes = slot_offsets_bytes(stage, bound.buffer(stage.ring.buffer).offset_bytes);
        let mut plan = Self::default();
        // For each place that has been filled: its load, and the releases up to its latest use.
        let mut places: BTreeMap<u64, (usize, usize)> = BTreeMap::new();
        let (mut releases, mut turn) = (0, 0);
        for op in &stage.ops {
            releases += usize::from(matches!(op, Op::Release(_)));
            let Op::Acquire(group) = *op else { continue };
            let offset_bytes = homes.get(&group).copied().unwrap_or_else(|| {
                turn += 1;
                ring_bytes[bound.program().groups[group as usize].half.unwrap_or((turn - 1) % RING_SLOTS)]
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

fn slot_offsets_bytes(stage: &StageOps, start_bytes: u64) -> [u64; RING_SLOTS] {
    [start_bytes, start_bytes + stage.slots_bytes[0]]
}
