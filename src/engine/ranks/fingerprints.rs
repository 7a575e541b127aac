//! All that the ranks must agree on, in parts, so that a refusal can say which part differs.
//!
//! Files count by their contents. Their names, their places and their times of change may differ between machines.

use crate::engine::resolved::Resolved;
use crate::engine::states::WeightStamps;
use crate::error::Result;
use crate::job::first_frame_segment;
use crate::request::one_shot_of_each_kind;
use crate::runtime::cuda::{Gpu, libraries};
use crate::runtime::rendezvous::Fingerprints;
use crate::store::fingerprint::{Fingerprint, Stamps};
use crate::weights::Config;
use h3run_plan::{Conditions, Request, Scope, groups_of};
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};

#[derive(Default)]
struct Parts(BTreeMap<String, Fingerprint>);

impl Parts {
    fn add(&mut self, part: &str, value: impl Serialize) {
        let so_far = self.0.remove(part).unwrap_or_else(Fingerprint::new);
        self.0.insert(part.into(), so_far.with(value));
    }

    fn finish(self) -> Fingerprints {
        self.0.into_iter().map(|(part, fingerprint)| (part, fingerprint.finish()[..16].into())).collect()
    }
}

/// Fingerprints of the software. Other kernels or libraries round differently, and would give neither rank's video.
pub fn of_software(gpu: &Gpu, command: &str) -> Result<Fingerprints> {
    let mut parts = Parts::default();
    parts.add("command", command);
    parts.add("version of h3run", (env!("CARGO_PKG_VERSION"), libraries::kernel_source()));
    parts.add("kind of GPU", (&gpu.name, gpu.architecture));
    parts.add("version of NVRTC", libraries::nvrtc()?.version);
    parts.add("version of cuBLASLt", libraries::cublaslt(None)?.version);
    parts.add("version of NCCL", libraries::nccl()?.version);
    Ok(parts.finish())
}

pub fn of_command(resolved: &Resolved, gpu: &Gpu) -> Result<Fingerprints> {
    let (mut parts, stamps) = (Parts::default(), Stamps::of_contents());
    add_request(resolved, &mut parts, &stamps)?;
    add_weights(resolved, &mut parts, &stamps)?;
    let command = if resolved.shots().next().is_some() { "generate" } else { "decode" };
    Ok(parts.finish().into_iter().chain(of_software(gpu, command)?).collect())
}

fn add_request(resolved: &Resolved, parts: &mut Parts, stamps: &Stamps) -> Result {
    for take in &resolved.takes {
        let (timeline, has_video) = (&take.timeline, take.destinations.paths.video.is_some());
        let scenes = Vec::from_iter(timeline.scenes.iter().map(|scene| &scene.shots));
        parts.add("request (takes and shots)", (scenes, timeline.is_film, has_video));
        parts.add("request (size)", (timeline.canvas, timeline.frames()));
        parts.add("request (inputs)", timeline.earlier.as_ref().map(|earlier| earlier.stamp(stamps)).transpose()?);
        for shot in &take.shots {
            let Request { frames, schedule, conditions: Conditions { keeps_rows, .. }, .. } = &shot.request;
            let files = shot.setup.files.iter().map(|file| Ok((file.treatment(), stamps.of(&file.path)?)));
            let edit = shot.setup.edit.as_ref().map(|edit| edit.stamp(None, stamps)).transpose()?;
            parts.add("request (prompt)", &shot.token_ids[..]);
            parts.add("request (seed)", shot.seed);
            parts.add("request (size)", frames);
            parts.add("request (schedule)", format!("{schedule:?}"));
            parts.add("request (inputs)", (files.collect::<Result<Vec<_>>>()?, edit, keeps_rows));
        }
    }
    for planner in resolved.planners.each.iter() {
        let (target, variant) = (planner.alone().target, &planner.model.variant);
        parts.add("request (arithmetic)", (format!("{target:?}"), variant.sparsity, variant.has_light_decoder));
    }
    Ok(())
}

fn add_weights(resolved: &Resolved, parts: &mut Parts, stamps: &Stamps) -> Result {
    for shot in one_shot_of_each_kind(&resolved.takes) {
        let WeightStamps { interpretation, records, .. } = WeightStamps::new(resolved, shot, stamps)?;
        parts.add("weights (configs and LoRAs)", interpretation);
        for (flag, files) in &records {
            parts.add(&format!("weights (--{flag})"), BTreeSet::from_iter(files.iter().map(|file| &file.sha256)));
        }
    }
    for checkpoint in resolved.checkpoints.iter() {
        let Config { mut model, video_statistics, audio_statistics } = checkpoint.weights.config.clone();
        // Only the leader makes previews.
        model.variant.has_light_preview = false;
        parts.add("weights (configs and LoRAs)", format!("{model:?} {video_statistics:?} {audio_statistics:?}"));
    }
    // A command that only decodes has no shots to name its weights.
    for take in resolved.takes.iter().filter(|take| take.shots.is_empty()) {
        let program = first_frame_segment(&resolved.planners, take.timeline.canvas, take.timeline.frames());
        let groups = groups_of(resolved.model(), &program.request, program.planner.alone().target, Scope::Decode);
        let files = &resolved.checkpoints.first.locate(&groups, &[], &resolved.control.stop)?.files;
        parts.add("weights (decoders)", files.iter().map(|file| stamps.of(file)).collect::<Result<BTreeSet<_>>>()?);
    }
    Ok(())
}
