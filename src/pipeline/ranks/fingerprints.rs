//! All that the ranks must agree on, in parts, so that a refusal can say which part differs.
//!
//! Files count by their contents. Their names, their places and their times of change may differ between machines.

use crate::error::Result;
use crate::pipeline::dit::Dit;
use crate::pipeline::resolve::{Pipeline, one_of_each_kind};
use crate::pipeline::resume::{Fingerprint, Stamps};
use crate::pipeline::segments::frame_segments;
use crate::runtime::cuda::{Gpu, libraries};
use crate::runtime::rendezvous::Fingerprints;
use crate::weights::Config;
use h3run_plan::{Conditions, Request, Scope, groups_of};
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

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

/// Other kernels or libraries would round differently, so the video would be neither machine's.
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

impl Pipeline {
    pub(super) fn fingerprints(&self, gpu: &Gpu) -> Result<Fingerprints> {
        let (mut parts, stamps) = (Parts::default(), Stamps::of_contents());
        self.add_request(&mut parts, &stamps)?;
        self.add_weights(&mut parts, &stamps)?;
        let command = if self.shots().next().is_some() { "generate" } else { "decode" };
        Ok(parts.finish().into_iter().chain(of_software(gpu, command)?).collect())
    }

    fn add_request(&self, parts: &mut Parts, stamps: &Stamps) -> Result {
        for take in &self.takes {
            let scenes = Vec::from_iter(take.scenes.iter().map(|scene| &scene.shots));
            parts.add("request (takes and shots)", (scenes, take.is_film, take.destinations.video.is_some()));
            parts.add("request (size)", (take.canvas, take.frames()));
            parts.add("request (inputs)", take.earlier.as_ref().map(|earlier| earlier.stamp(stamps)).transpose()?);
            for shot in &take.shots {
                let Request { frames, schedule, conditions: Conditions { keeps_rows, .. }, .. } = &shot.request;
                let files = shot.files.iter().map(|file| Ok((file.treatment(), stamps.of(&file.path)?)));
                let edit = shot.edit.as_ref().map(|edit| edit.stamp(None, stamps)).transpose()?;
                parts.add("request (prompt)", &shot.token_ids[..]);
                parts.add("request (seed)", shot.seed);
                parts.add("request (size)", frames);
                parts.add("request (schedule)", format!("{schedule:?}"));
                parts.add("request (inputs)", (files.collect::<Result<Vec<_>>>()?, edit, keeps_rows));
            }
        }
        for Dit { planner, .. } in &self.dits {
            let (target, variant) = (planner.alone().target, &planner.model.variant);
            parts.add("request (arithmetic)", (format!("{target:?}"), variant.sparsity, variant.has_light_decoder));
        }
        Ok(())
    }

    fn add_weights(&self, parts: &mut Parts, stamps: &Stamps) -> Result {
        let mut records = Vec::new();
        for shot in one_of_each_kind(&self.takes) {
            let (dit, mut loras) = (self.dit(&shot.request), Vec::new());
            let mut stamp = |path: &Path| {
                loras.push(path.to_owned());
                stamps.of(path)
            };
            parts.add("weights (configs and LoRAs)", dit.checkpoint.interpretation(&mut stamp)?);
            records.push(self.stamp_weights(shot, &loras, stamps)?.records);
        }
        for (flag, files) in records.iter().flatten() {
            parts.add(&format!("weights (--{flag})"), BTreeSet::from_iter(files.iter().map(|file| &file.sha256)));
        }
        for dit in &self.dits {
            let Config { mut model, video_statistics, audio_statistics } = dit.checkpoint.config.clone();
            // Only the leader makes previews.
            model.variant.has_light_preview = false;
            parts.add("weights (configs and LoRAs)", format!("{model:?} {video_statistics:?} {audio_statistics:?}"));
        }
        // A command that only decodes has no shots.
        for take in self.takes.iter().filter(|take| take.shots.is_empty()) {
            for piece in frame_segments(take.canvas, take.frames()).take(1) {
                let Dit { planner, .. } = &self.dits[0];
                let groups = groups_of(&planner.model, &piece.request, planner.alone().target, Scope::Decode);
                let files = &self.dits[0].locate(&groups, &[], &self.signals.stop)?.files;
                parts.add(
                    "weights (decoders)",
                    files.iter().map(|file| stamps.of(file)).collect::<Result<BTreeSet<_>>>()?,
                );
            }
        }
        Ok(())
    }
}
