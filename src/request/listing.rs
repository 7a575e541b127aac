//! A command's lines, measured but not yet given to a checkpoint.

use super::measure::Defaults;
use super::measurer::Measurer;
use super::problems::{Lines, Problems};
use super::shot::Shot;
use super::specs::TakeSpec;
use super::submission::Submission;
use super::take::Take;
use super::timeline::Timeline;
use crate::error::{Error, Result};
use crate::store::destinations::{Destinations, Numbers};
use crate::weights::{Recipe, Tokenizer};
use h3run_plan::Component;
use std::rc::Rc;

pub struct MeasuredLine {
    pub spec: TakeSpec,
    pub timeline: Rc<Timeline>,
    /// The numbers and the files of each take, one for each seed.
    pub takes: Vec<(Numbers, Destinations)>,
}

/// Measures every line, and names its takes' files.
pub fn measure_lines(
    submission: &Submission,
    defaults: Defaults,
    problems: &mut Problems,
) -> Result<Lines<MeasuredLine>> {
    let lines = Lines::from_iter(submission.specs.iter().cloned().enumerate());
    let mut measurer = Measurer::new(defaults);
    problems.sift(lines, |spec| {
        let spec = spec?;
        let (timeline, mut takes) = (Rc::new(measurer.timeline(&spec)?), Vec::new());
        timeline.framed(submission.settings.run.framing).map_err(|error| error.on_line(&spec.place))?;
        for (take, &seed) in (spec.first_take..).zip(&spec.seeds) {
            let numbers = Numbers { line: spec.line_number, take, takes: spec.take_count, seed };
            takes.push((numbers, Destinations::new(&spec.outputs, numbers, timeline.reels().len())));
        }
        Ok(MeasuredLine { spec, timeline, takes })
    })
}

impl MeasuredLine {
    /// Refuses a shot that has no prompt. A plan can do without one, unless the shot is a line of a file.
    pub fn check_prompts(&self, is_run: bool) -> Result {
        let mut shots = self.timeline.setups.iter().map(|setup| &setup.spec);
        match shots.find(|shot| shot.prompt.is_none() && (is_run || shot.place.is_some())) {
            Some(shot) => Err(Error::bad_input("there is no prompt")
                .on_line(&shot.place)
                .remedy("give --prompt or --prompt-file")),
            None => Ok(()),
        }
    }

    /// The line's takes. `recipe_of` gives the recipe of each DiT.
    pub fn into_takes<'a>(
        self,
        tokenizer: Option<&Tokenizer>,
        recipe_of: impl Fn(Component) -> &'a Recipe,
        defaults: Defaults,
    ) -> Result<Vec<Take>> {
        let Self { spec: TakeSpec { place, is_seed_random, seeds, .. }, timeline, takes } = self;
        let mut shots = Vec::new();
        for setup in &timeline.setups {
            let shot = Shot::new(setup, seeds[0], tokenizer, recipe_of(setup.size.transformer()), defaults);
            shots.push(shot.map_err(|error| setup.blame(error))?);
        }
        let takes = takes.into_iter().map(|(numbers, destinations)| {
            let seeded = |shot: &Shot| shot.with_seed(shot.setup.spec.seed().unwrap_or(numbers.seed));
            let shots = shots.iter().map(seeded).collect();
            Take { place: place.clone(), numbers, is_seed_random, timeline: timeline.clone(), shots, destinations }
        });
        Ok(takes.collect())
    }
}
