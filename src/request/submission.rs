//! All that a caller hands to the engine for one job.

use super::like::Like;
use super::ranks::RankOptions;
use super::record;
use super::settings::{Layer, Settings};
use super::specs::{TakeSpec, specs};
use crate::error::{Error, Result};
use crate::store::destinations::NamedFile;
use crate::store::fingerprint::WeightRecords;
use crate::weights::WeightOptions;

#[derive(Clone)]
pub struct Submission {
    /// The merged settings. Those of a follower name no side files, since only the leader writes any.
    pub settings: Settings,
    /// A spec for each line of a batch, or else just one. A line that cannot be read has its error instead.
    pub specs: Vec<Result<TakeSpec>>,
    pub ranks: RankOptions,
    pub weights: WeightOptions,
    /// Every file that is given to be read, even by a bad line. No output may replace one.
    pub inputs: Vec<NamedFile>,
    /// The weights that the video of `--like` was made with.
    pub expected_weights: WeightRecords,
    /// Whether previews are wanted as events, even without a file.
    pub shows_previews: bool,
}

impl Submission {
    /// A submission that samples. `sources` are the files that the settings themselves came from.
    pub fn new(settings: Settings, like: Like, sources: Vec<NamedFile>) -> Result<Self> {
        let mut this = Self::without_takes(settings, sources)?;
        this.inputs.extend(like.shots.iter().flat_map(Settings::inputs));
        let specs = specs(&this.settings, &like.shots, &mut this.inputs)?;
        if this.ranks.count > 1
            && let Some(spec) = specs.iter().flatten().find(|spec| spec.is_seed_random)
        {
            let flag = if spec.seeds.len() > 1 { "--seeds random" } else { "--seed random" };
            let error = Error::bad_input("with --num-gpus, each rank would draw another").at(flag);
            return Err(error.remedy("give a number"));
        }
        Ok(Self { specs, expected_weights: like.weights, ..this })
    }

    /// A submission that only decodes latents.
    pub fn without_takes(mut settings: Settings, sources: Vec<NamedFile>) -> Result<Self> {
        let (ranks, inputs) = (RankOptions::new(&settings.run.ranks)?, [settings.inputs(), sources].concat());
        if !ranks.ranks().is_leader() {
            (settings.takes.save_latents, settings.sampling.preview) = (None, None);
            settings.takes.sheet = None;
            (settings.run.dump, settings.run.report, settings.run.save_frames) = (None, None, None);
        }
        let weights = weight_options(&settings)?;
        let (specs, expected_weights) = (Vec::new(), WeightRecords::new());
        Ok(Self { settings, specs, ranks, weights, inputs, expected_weights, shows_previews: false })
    }

    /// What the MP4's tags say about the weights and the arithmetic.
    pub fn run_flags(&self) -> Vec<String> {
        record::run_flags(&self.settings, &self.weights.loras)
    }

    /// Those of [`Self::run_flags`] that a batch's lines can differ in.
    pub fn flags_of_part(&self) -> String {
        let mut flags = self.run_flags();
        flags.retain(|flag| ["--lora=", "--preset=", "--quality="].iter().any(|start| flag.starts_with(start)));
        Vec::from_iter(flags.iter().map(|flag| flag.replacen('=', " ", 1))).join(" ")
    }

    /// Whether it has the lines of `--batch`, or a line for each photo in a folder.
    pub fn is_batch(&self) -> bool {
        self.specs.iter().any(|spec| spec.as_ref().map_or(true, |spec| spec.place.is_some()))
    }

    /// Splits it into *parts*, each with the lines that have the same LoRAs, preset and quality. A part is one job.
    pub fn into_parts(mut self) -> Vec<Self> {
        let (mut parts, mut bad_lines) = (Vec::<(String, Self)>::new(), Vec::new());
        let specs = std::mem::take(&mut self.specs);
        if specs.iter().flatten().all(|spec| !spec.of_job.is_given()) {
            return vec![Self { specs, ..self }];
        }
        for spec in specs {
            if let Err(error) = spec.and_then(|spec| self.add_to_part(spec, &mut parts)) {
                bad_lines.push(Err(error));
            }
        }
        let mut parts = Vec::from_iter(parts.into_iter().map(|(_, part)| part));
        if parts.is_empty() {
            parts.push(self);
        }
        parts[0].specs.extend(bad_lines);
        parts
    }

    /// Adds a line to the part that has its settings, or to a new one. Each part comes with those settings as text.
    fn add_to_part(&self, spec: TakeSpec, parts: &mut Vec<(String, Self)>) -> Result {
        let settings = Settings::clone(&spec.of_job).over(&self.settings);
        let key = settings.to_string();
        match parts.iter_mut().find(|(own, _)| *own == key) {
            Some((_, part)) => part.specs.push(Ok(spec)),
            None => {
                let weights = weight_options(&settings).map_err(|error| error.on_line(&spec.place))?;
                parts.push((key, Self { settings, weights, specs: vec![Ok(spec)], ..self.clone() }));
            }
        }
        Ok(())
    }
}

fn weight_options(settings: &Settings) -> Result<WeightOptions> {
    let weights = settings.weights.options(settings.run.lossy.decoder(!settings.takes.no_decode))?;
    Ok(WeightOptions {
        is_decoder_optional: settings.run.lossy.is_decoder_left_to_preset(),
        wants_light_preview: settings.sampling.preview.is_some(),
        ..weights
    })
}
