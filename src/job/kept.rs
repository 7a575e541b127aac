//! Weights that stay in the arena from one program to the next, and from one job to the next.
//!
//! They lie at the top of the arena, above all that any program uses. Each group has a fixed distance from the end, and
//! the DiT's layers come first, so those keep their places when a later job needs other buffers or another decoder.

use super::program::ProgramSpec;
use h3run_plan::{ALIGNMENT_BYTES, Group, Home, Op, Program, Residency, Stage};
use std::collections::BTreeMap;

/// The stages that every shot or scene runs, from the top of the arena down.
const STAGES: [Stage; 5] = [Stage::Denoise, Stage::Modulation, Stage::VideoDecode, Stage::AudioDecode, Stage::Upscale];

#[derive(Clone, Default)]
pub struct KeptWeights(Vec<Slot>);

#[derive(Clone)]
struct Slot {
    group: Group,
    /// The distance from the slot's start to the end of the arena.
    depth_bytes: u64,
    /// Identifies the files and the factors from which the slot was filled, once it has been.
    digest: Option<u64>,
}

impl KeptWeights {
    /// An empty slot for each group that these programs read in the repeated stages.
    pub fn for_programs(specs: &[&ProgramSpec]) -> Self {
        let mut by_stage = STAGES.map(|_| Vec::new());
        for (program, _) in specs.iter().map(|spec| spec.sketch()) {
            for stage in &program.stages {
                let Some(place) = STAGES.iter().position(|kept| *kept == stage.id) else { continue };
                for op in &stage.ops {
                    let Op::Acquire(group) = op else { continue };
                    let group = &program.groups[*group as usize];
                    if !by_stage.iter().any(|known| known.contains(group)) {
                        by_stage[place].push(group.clone());
                    }
                }
            }
        }
        let mut kept = Self::default();
        for group in by_stage.into_iter().flatten() {
            let depth_bytes = kept.bytes() + group.bytes.next_multiple_of(ALIGNMENT_BYTES);
            kept.0.push(Slot { group, depth_bytes, digest: None });
        }
        kept
    }

    pub fn bytes(&self) -> u64 {
        self.0.last().map_or(0, |slot| slot.depth_bytes)
    }

    /// Marks as filled each slot in which an `earlier` job has left the same group.
    pub fn inheriting(mut self, earlier: &Self) -> Self {
        for (slot, before) in self.0.iter_mut().zip(&earlier.0) {
            if (&slot.group, slot.depth_bytes) == (&before.group, before.depth_bytes) {
                slot.digest = before.digest;
            }
        }
        self
    }

    /// The homes of a program's groups. `digest` says what each should hold, and a slot with other contents is emptied.
    pub fn homes(&mut self, program: &Program, arena_bytes: u64, digest: impl Fn(usize) -> u64) -> BTreeMap<u32, Home> {
        let (end_bytes, mut homes) = (arena_bytes / ALIGNMENT_BYTES * ALIGNMENT_BYTES, BTreeMap::new());
        for (index, group) in program.groups.iter().enumerate() {
            let Some(slot) = self.slot_of(group) else { continue };
            slot.digest.take_if(|held| *held != digest(index));
            homes.insert(
                index as u32,
                Home { offset_bytes: end_bytes - slot.depth_bytes, is_filled: slot.digest.is_some() },
            );
        }
        homes
    }

    /// Notes the slots that a program has filled. Call it only once the program has finished.
    pub fn note_filled(&mut self, program: &Program, residency: &Residency, digest: impl Fn(usize) -> u64) {
        for load in residency.stages.iter().flat_map(|stage| stage.reads()) {
            if let Some(slot) = self.slot_of(&program.groups[load.group as usize]) {
                slot.digest.get_or_insert_with(|| digest(load.group as usize));
            }
        }
    }

    fn slot_of(&mut self, group: &Group) -> Option<&mut Slot> {
        self.0.iter_mut().find(|slot| slot.group == *group)
    }
}
