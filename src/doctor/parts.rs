//! Whether a model's folder has everything that a text-to-video run reads. Nothing is downloaded.

use super::Findings;
use super::files::Listing;
use super::work::FASTH3_SPARSITY;
use crate::error::{Error, Result};
use crate::weights::{Checkpoint, ComponentError, Purpose, WeightOptions};
use h3run_plan::{Component, Device, Request, Schedule, Target, round_frames, trace};
use serde::Serialize;
use std::collections::BTreeSet;
use std::fmt;
use std::path::Path;
use std::sync::atomic::AtomicBool;

#[derive(Serialize)]
pub struct PartFindings {
    /// A message for each absent part or, if every part is there, for each absent or damaged shard.
    missing: Vec<String>,
    remedy: Option<String>,
    /// A message for each part that several files could supply. A run chooses one with a flag, which the doctor lacks.
    undecided: Vec<String>,
}

/// Checks that the model has every part. A model on the Hub is opened by its folder in the cache, so that nothing can
/// be fetched.
pub fn check(Listing { folder, hub_id, .. }: &Listing) -> PartFindings {
    let (mut missing, mut undecided) = (Vec::new(), Vec::new());
    // Opening a whole checkpoint stops at its first absent part, so each part is first looked for alone.
    for (part, component) in [
        ("the DiT", Component::Transformer),
        ("the text encoder", Component::TextEncoder),
        ("the video VAE", Component::VideoVae),
        ("the audio VAE", Component::AudioVae),
    ] {
        match Checkpoint::look_for(component, folder) {
            Err(ComponentError::Ambiguous(error)) => undecided.push(format!("{part}: {error}")),
            Err(ComponentError::Absent(error)) => missing.push(format!("{part}: {error}")),
            // Any other error comes up again when the whole checkpoint is opened.
            Ok(()) | Err(ComponentError::Other(_)) => {}
        }
    }
    if missing.is_empty() && undecided.is_empty() {
        missing = missing_shards(folder).unwrap_or_else(|error| vec![error.to_string()]);
    }
    let remedy = (!missing.is_empty()).then(|| match hub_id {
        Some(id) => format!("`h3run pull --model-path {id}` fetches what is missing"),
        None => {
            "download what is missing into this folder; if your runs take it from elsewhere, give --skip parts".into()
        }
    });
    PartFindings { missing, remedy, undecided }
}

/// Locates every tensor of the smallest request, which needs the same weights as any other without inputs.
fn missing_shards(folder: &Path) -> Result<Vec<String>> {
    let options = WeightOptions { model_path: Some(folder.into()), ..WeightOptions::default() };
    let checkpoint =
        Checkpoint::open(options.clone(), Component::Transformer, false, Purpose::Plan).or_else(|error| {
            // A FastH3 file may leave its sparsity to a flag. Any value needs the same tensors.
            let sparse = WeightOptions { sparsity: Some(FASTH3_SPARSITY), ..options };
            Checkpoint::open(sparse, Component::Transformer, false, Purpose::Plan).map_err(|_| error)
        })?;
    let (schedule, frames) = (Schedule::even(1, [1.0; 2]).map_err(Error::failed)?, round_frames(1));
    let request = Request { width: 32, height: 32, frames, tokens: 1, schedule, conditions: Default::default() };
    let (mut problems, mut named) = (Vec::new(), BTreeSet::new());
    // Groups are located one at a time, so that every absent shard is named, and not only the first.
    for group in trace(&checkpoint.config.model, &request, Target::new(Device::Cpu)).groups.chunks(1) {
        let Err(error) = checkpoint.locate(group, &[&[0]], &AtomicBool::new(false)) else { continue };
        // One message for each file is enough.
        let problem = error.to_string();
        if named.insert(error.place().unwrap_or(&problem).to_owned()) {
            problems.push(problem);
        }
    }
    Ok(problems)
}

impl Findings for PartFindings {
    fn problem(&self) -> Option<Error> {
        Some(Error::bad_input(self.missing.first()?).remedy(self.remedy.as_ref()?))
    }

    fn is_partial(&self) -> bool {
        !self.undecided.is_empty()
    }
}

impl fmt::Display for PartFindings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.missing.is_empty() && self.undecided.is_empty() {
            return writeln!(f, "every tensor that a text-to-video run reads is there");
        }
        for problem in &self.undecided {
            writeln!(f, "not checked: {problem}")?;
        }
        for problem in &self.missing {
            writeln!(f, "missing: {problem}")?;
        }
        if let Some(remedy) = &self.remedy {
            writeln!(f, "{remedy}")?;
        }
        Ok(())
    }
}
