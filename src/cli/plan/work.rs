//! Adds up the memory, the reading and the arithmetic of a take's programs, stage by stage.

use super::figures::{BufferSummary, StageSummary, TimeEstimate, Unread};
use crate::engine::Resolved;
use crate::error::Result;
use crate::job::estimate::{Rates, START_UP_SECONDS, StageEstimate, output_seconds, quantising_seconds};
use crate::job::{MemoryPlan, ProgramSpec};
use crate::request::Take;
use crate::weights::{COMPONENTS, folder_of};
use h3run_plan::{
    Arithmetic, Bound, Buffer, Component, Demand, Device, Ranks, Residency, Stage, StageLoads, TEXT_LAYERS, Traffic,
};
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

pub struct Work<'a> {
    resolved: &'a Resolved,
    memory: MemoryPlan,
    /// The doctor's rates, if it has measured this GPU.
    measured: Option<Rates>,
    pub stages: BTreeMap<Stage, StageSummary>,
    pass_seconds: Vec<f64>,
    pub traffic: Traffic,
    pub pass_sent_bytes: u64,
    kinds: BTreeSet<Arithmetic>,
    /// For each stage, the most that one program reads of each component, counting each weight once.
    used_bytes: BTreeMap<(Component, Stage), u64>,
}

impl<'a> Work<'a> {
    pub fn new(resolved: &'a Resolved, memory: &MemoryPlan) -> Self {
        Self {
            resolved,
            memory: memory.clone(),
            measured: resolved.machine.gpu().and_then(Rates::measured_on),
            stages: BTreeMap::new(),
            pass_seconds: Vec::new(),
            traffic: Traffic::default(),
            pass_sent_bytes: 0,
            kinds: BTreeSet::new(),
            used_bytes: BTreeMap::new(),
        }
    }

    /// Adds a program that runs `count` times.
    pub fn add(&mut self, spec: &ProgramSpec, count: u32) -> Result {
        let (program, rates, share) = (&spec.trace(), self.measured.clone().unwrap_or_default(), spec.kept_share());
        let (bound, demand) = (spec.plan_within(self.memory.program_bytes())?.verify(program)?, Demand::of(program));
        // No file is opened here, so one digest stands for all of them.
        let homes = self.memory.kept.homes(program, self.memory.forecast.arena_bytes, |_| 0);
        let residency = Residency::with_homes(&bound, self.memory.program_bytes(), &homes);
        self.memory.kept.note_filled(program, &residency, |_| 0);
        let checkpoint = &self.resolved.checkpoint(&spec.request).weights;
        let group_bytes = Vec::from_iter(program.groups.iter().map(|group| checkpoint.read_bytes(group)));
        for (index, (ops, loads)) in program.stages.iter().zip(&residency.stages).enumerate() {
            let stage = stage_summary(&bound, loads, &demand, index, &group_bytes);
            let StageEstimate { flops, moved_bytes, seconds, pass_seconds, traffic, pass_sent_bytes } =
                rates.estimate(loads.ops_to_run(ops), stage.read_bytes, share);
            let parts = loads.reads().flat_map(|load| &program.groups[load.group as usize].parts);
            let quantised_weights =
                parts.filter(|part| part.quantise_on_load.is_some()).map(|part| part.elements).sum();
            let seconds = seconds.max(quantising_seconds(quantised_weights));
            let mut stage = StageSummary {
                flops: flops.iter().map(|(kind, flops)| (kind.to_string(), flops.round() * f64::from(count))).collect(),
                read_bytes: stage.read_bytes * u64::from(count),
                moved_bytes: moved_bytes * u64::from(count),
                estimated_seconds: self.is_gpu().then_some(seconds * f64::from(count)),
                ..stage
            };
            if let Some(known) = self.stages.remove(&ops.id) {
                absorb(&mut stage, known);
            }
            self.stages.insert(ops.id, stage);
            self.pass_seconds.extend(pass_seconds.repeat(count as usize));
            self.traffic.add(traffic, count.into());
            self.pass_sent_bytes = self.pass_sent_bytes.max(pass_sent_bytes);
            self.kinds.extend(flops.into_keys());

            let groups = BTreeSet::from_iter(loads.loads.iter().map(|load| load.group as usize));
            for component in COMPONENTS {
                let own = groups.iter().filter(|&&group| program.groups[group].component == component);
                let most = self.used_bytes.entry((component, ops.id)).or_default();
                *most = own.map(|&group| group_bytes[group]).sum::<u64>().max(*most);
            }
        }
        Ok(())
    }

    fn is_gpu(&self) -> bool {
        self.resolved.planners.each.first.target.device == Device::Cuda
    }

    pub fn estimate(&self, take: &Take, ranks: Ranks) -> Option<TimeEstimate> {
        let (source, basis) = self.measured.as_ref().map_or_else(
            || ("gb10", "GB10's published rates; `h3run doctor` measures this GPU's".into()),
            |rates| {
                let of_doctor = format!("the doctor's measurements on this GPU at {} rows", rates.rows);
                match rates.unmeasured(self.kinds.iter().copied()).join(", ") {
                    unmeasured if unmeasured.is_empty() => ("doctor", of_doctor),
                    unmeasured => ("doctor", format!("{of_doctor}, and GB10's published rates for {unmeasured}")),
                }
            },
        );
        let of_stages: f64 = self.stages.values().filter_map(|stage| stage.estimated_seconds).sum();
        let (start_up_seconds, output_seconds) = (START_UP_SECONDS, self.output_seconds(take, ranks));
        self.is_gpu().then(|| TimeEstimate {
            seconds: start_up_seconds + of_stages + output_seconds,
            start_up_seconds,
            output_seconds,
            pass_seconds: self.pass_seconds.clone(),
            source,
            basis,
        })
    }

    fn output_seconds(&self, take: &Take, ranks: Ranks) -> f64 {
        let (Resolved { machine, submission, .. }, timeline) = (self.resolved, &take.timeline);
        match self.stages.get(&Stage::VideoDecode).and_then(|stage| stage.estimated_seconds) {
            Some(decoding) if ranks.is_leader() => output_seconds(
                machine.gpu(),
                timeline.canvas,
                timeline.frames(),
                submission.settings.run.quality(),
                decoding,
            ),
            _ => 0.0,
        }
    }

    pub fn never_read(&self) -> Vec<Unread> {
        let (model, runs) = (self.resolved.model(), |stage: Stage| self.stages.contains_key(&stage));
        let is_cut = model.text_encoder.num_hidden_layers == TEXT_LAYERS;
        let has_other_decoder = model.variant.has_light_decoder || model.variant.replacement_decoder.is_some();
        let unread = COMPONENTS.into_iter().filter_map(|component| {
            let what = match component {
                Component::TextEncoder if is_cut && runs(Stage::Vision) => "other tokens' rows",
                Component::TextEncoder if is_cut => "the vision tower, other tokens' rows",
                Component::TextEncoder if runs(Stage::Vision) => {
                    "layers 50 and up, the final norm, lm_head, other tokens' rows"
                }
                Component::TextEncoder => {
                    "layers 50 and up, the final norm, lm_head, the vision tower, other tokens' rows"
                }
                Component::VideoVae if has_other_decoder && runs(Stage::VideoEncode) => "the decoder",
                Component::VideoVae if has_other_decoder => return None,
                Component::VideoVae if !runs(Stage::VideoEncode) => "the encoder",
                Component::AudioVae if !runs(Stage::AudioEncode) => "the encoder",
                _ => return None,
            };
            let used = self.used_bytes.iter().filter(|((own, _), _)| *own == component).map(|(_, bytes)| bytes);
            let stored_bytes = self.resolved.checkpoints.first.weights.stored_bytes(component);
            let bytes = stored_bytes.map(|stored_bytes| stored_bytes.saturating_sub(used.sum()));
            Some(Unread { component: folder_of(component), what, bytes })
        });
        unread.collect()
    }
}

fn stage_summary(
    bound: &Bound,
    loads: &StageLoads,
    demand: &Demand,
    stage: usize,
    group_bytes: &[u64],
) -> StageSummary {
    let (name, moments) = &demand.stages[stage];
    let planned = bound.stage(stage);
    let mut buffers: Vec<_> = (0..demand.names.len())
        .map(|index| {
            let Buffer { ref name, offset_bytes, capacity_bytes } = *bound.buffer(index as u32);
            let is_alive = moments.iter().map(|alive| alive.contains(&index)).collect();
            BufferSummary { name: name.to_string(), offset_bytes, capacity_bytes, is_alive }
        })
        .collect();
    buffers.push(BufferSummary {
        name: format!("{name}.resident_layers"),
        offset_bytes: loads.tail_offset_bytes,
        capacity_bytes: loads.tail_bytes,
        is_alive: vec![loads.tail_bytes > 0; moments.len()],
    });
    buffers.retain(|buffer| buffer.is_alive.contains(&true));
    buffers.sort_by_key(|buffer| Reverse(buffer.capacity_bytes));
    StageSummary {
        name: name.name(),
        peak_bytes: loads.tail_offset_bytes + loads.tail_bytes,
        lower_bound_bytes: planned.lower_bound_bytes + loads.tail_bytes,
        read_bytes: loads.reads().map(|load| group_bytes[load.group as usize]).sum(),
        flops: BTreeMap::new(),
        moved_bytes: 0,
        estimated_seconds: None,
        reused_layers: loads.reused_layers,
        resident_layers: loads.resident_layers,
        buffers,
        moments: moments.len(),
    }
}

/// Adds the same stage of another program. The memory that is shown is that of the larger, unless that only
/// restores what the other has computed.
fn absorb(stage: &mut StageSummary, mut other: StageSummary) {
    if (other.read_bytes > 0, other.peak_bytes) > (stage.read_bytes > 0, stage.peak_bytes) {
        std::mem::swap(stage, &mut other);
    }
    for (kind, flops) in other.flops {
        *stage.flops.entry(kind).or_default() += flops;
    }
    stage.read_bytes += other.read_bytes;
    stage.moved_bytes += other.moved_bytes;
    stage.estimated_seconds = stage.estimated_seconds.zip(other.estimated_seconds).map(|(own, other)| own + other);
}
