//! All that a caller hands to the engine for one job.

use super::like::Like;
use super::ranks::RankOptions;
use super::record;
use super::settings::Settings;
use super::settings::values::Seed;
use super::specs::{TakeSpec, specs};
use crate::error::{Error, Result};
use crate::store::destinations::NamedFile;
use crate::store::fingerprint::WeightRecords;
use crate::weights::WeightOptions;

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
        if this.settings.shot.seed == Some(Seed::Random) && this.ranks.count > 1 {
            let error = Error::bad_input("with --num-gpus, each rank would draw another").at("--seed random");
            return Err(error.remedy("give a number"));
        }
        this.inputs.extend(like.shots.iter().flat_map(Settings::inputs));
        let specs = specs(&this.settings, &like.shots, &mut this.inputs)?;
        Ok(Self { specs, expected_weights: like.weights, ..this })
    }

    /// A submission that only decodes latents.
    pub fn without_takes(mut settings: Settings, sources: Vec<NamedFile>) -> Result<Self> {
        let (ranks, inputs) = (RankOptions::new(&settings.run.ranks)?, [settings.inputs(), sources].concat());
        if !ranks.ranks().is_leader() {
            (settings.takes.save_latents, settings.sampling.preview) = (None, None);
            (settings.run.dump, settings.run.report, settings.run.save_frames) = (None, None, None);
        }
        let weights = settings.weights.options(settings.run.lossy.decoder(!settings.takes.no_decode))?;
        let weights = WeightOptions { wants_light_preview: settings.sampling.preview.is_some(), ..weights };
        let (specs, expected_weights) = (Vec::new(), WeightRecords::new());
        Ok(Self { settings, specs, ranks, weights, inputs, expected_weights, shows_previews: false })
    }

    /// What the MP4's tags say about the weights and the arithmetic.
    pub fn run_flags(&self) -> Vec<String> {
        record::run_flags(&self.settings, &self.weights.loras)
    }

    pub fn is_batch(&self) -> bool {
        self.settings.takes.batch.is_some()
    }
}
