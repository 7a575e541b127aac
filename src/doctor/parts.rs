//! Whether a model's folder has everything that a text-to-video run reads. Nothing is downloaded.

use super::Findings;
use super::files::Listing;
use crate::error::{Error, Result};
use crate::weights::{Checkpoint, Purpose, WeightOptions};
use h3run_plan::{Device, Request, Schedule, Target, round_frames, trace};
use serde::Serialize;
use std::fmt;
use std::path::Path;
use std::sync::atomic::AtomicBool;

#[derive(Serialize)]
pub struct Parts {
    /// The parts that are absent, or else the shards, each with the cause.
    missing: Vec<String>,
    remedy: Option<String>,
    /// Where several files would do for one part. A run names one with a flag, but the doctor cannot.
    undecided: Vec<String>,
}

/// A model on the Hub is opened by its folder in the cache, so that nothing can be fetched.
pub fn check(Listing { folder, hub_id, .. }: &Listing) -> Parts {
    let (mut missing, mut undecided) = (Vec::new(), Vec::new());
    let path = || Some(folder.clone());
    // A whole checkpoint is refused at its first absent part, so each part is first looked for alone.
    for (part, flag, choice) in [
        ("the DiT", "--transformer", WeightOptions { transformer: path(), ..WeightOptions::default() }),
        ("the text encoder", "--text-encoder", WeightOptions { text_encoder: path(), ..WeightOptions::default() }),
        ("the video VAE", "--vae", WeightOptions { vae: path(), ..WeightOptions::default() }),
        ("the audio VAE", "--audio-vae", WeightOptions { audio_vae: path(), ..WeightOptions::default() }),
    ] {
        // The other parts are then taken to be the official ones, which this one need not match. So the only errors
        // that count here are those from the search, which offer the part's flag as a remedy.
        match Checkpoint::open(choice, &[], Purpose::Plan).err().map(|error| error.to_string()) {
            Some(problem) if problem.contains("several files") => undecided.push(format!("{part}: {problem}")),
            Some(problem) if problem.ends_with(flag) => missing.push(format!("{part}: {problem}")),
            _ => {}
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
    Parts { missing, remedy, undecided }
}

/// Locates every tensor of the smallest request, which needs the same weights as any other without inputs.
fn missing_shards(folder: &Path) -> Result<Vec<String>> {
    let choice = WeightOptions { model_path: Some(folder.into()), ..WeightOptions::default() };
    let checkpoint = Checkpoint::open(choice.clone(), &[], Purpose::Plan).or_else(|error| {
        // A FastH3 file may leave its sparsity to a flag. Any value needs the same tensors.
        let sparse = WeightOptions { sparsity: Some(super::FASTH3_SPARSITY), ..choice };
        Checkpoint::open(sparse, &[], Purpose::Plan).map_err(|_| error)
    })?;
    let (schedule, frames) = (Schedule::even(1, [1.0; 2]).map_err(Error::failed)?, round_frames(1));
    let request = Request { width: 32, height: 32, frames, tokens: 1, schedule, conditions: Default::default() };
    let mut problems: Vec<String> = Vec::new();
    // One group at a time, so that every absent shard is named, and not only the first.
    for group in trace(&checkpoint.config.model, &request, Target::new(Device::Cpu)).groups.chunks(1) {
        let Err(error) = checkpoint.locate(group, &[&[0]], &AtomicBool::new(false)) else { continue };
        // A message starts with its file, and one message for each file is enough.
        let problem = error.to_string();
        if problems.iter().all(|known| known.split(": ").next() != problem.split(": ").next()) {
            problems.push(problem);
        }
    }
    Ok(problems)
}

impl Findings for Parts {
    fn problem(&self) -> Option<Error> {
        Some(Error::bad_input(format!("{}; {}", self.missing.first()?, self.remedy.as_ref()?)))
    }

    fn is_partial(&self) -> bool {
        !self.undecided.is_empty()
    }
}

impl fmt::Display for Parts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.missing.is_empty() && self.undecided.is_empty() {
            return writeln!(f, "every tensor that a text-to-video run reads is there");
        }
        self.undecided.iter().try_for_each(|problem| writeln!(f, "not checked: {problem}"))?;
        self.missing.iter().try_for_each(|problem| writeln!(f, "missing: {problem}"))?;
        self.remedy.iter().try_for_each(|remedy| writeln!(f, "{remedy}"))
    }
}
