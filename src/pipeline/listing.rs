//! Turns the lines of a command into takes, and checks them as far as that needs no checkpoint.

use super::measure::Defaults;
use super::options::{Options, RunOptions};
use super::output::{Destinations, FileUses, Numbers, ReadFiles};
use super::problems::Problems;
use super::signals::Signals;
use super::take::Take;
use super::timeline::Measurer;
use crate::error::{Error, Result};
use crate::media::InputFile;
use crate::media::footage::Picture;
use crate::runtime::inputs::Inputs;
use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;

/// Every take of a command, with its files measured.
pub fn list_takes(options: &Options) -> Result<Vec<Take>> {
    let mut problems = Problems::new(&options.run);
    let takes = measure_takes(options, Defaults::USUAL, &mut problems)?;
    problems.settle().map(|_| takes)
}

pub fn measure_takes(options: &Options, defaults: Defaults, problems: &mut Problems) -> Result<Vec<Take>> {
    // A bad line counts as one take, so that mending it does not renumber the others' files.
    let counts = options.takes.lines.iter().map(|line| line.as_ref().map_or(1, |line| line.seeds.len()));
    let (count, mut first) = (counts.clone().sum(), 1);
    let (mut measurer, mut takes) = (Measurer::new(defaults), Vec::new());
    for ((index, line), own_count) in options.takes.lines.iter().enumerate().zip(counts) {
        match line.as_ref().map_err(Error::clone).and_then(|line| Ok((line, measurer.take(line, &options.run)?))) {
            Err(error) => problems.add(index, error)?,
            Ok((line, measured)) => takes.extend((first..).zip(&line.seeds).map(|(number, &seed)| {
                let numbers = Numbers { line: line.number, take: number, takes: count, seed };
                let destinations = Destinations::new(&options.run, line.output.as_deref(), numbers);
                let mut take = Take { line: index, line_number: line.number, seed, destinations, ..measured.clone() };
                take.is_seed_random = line.is_seed_random;
                take.shots.iter_mut().for_each(|shot| shot.seed = shot.options.seed.unwrap_or(seed));
                take
            })),
        }
        first += own_count;
    }
    problems.sift(&mut takes, |_| Ok(())).map(|()| takes)
}

/// Only a plan for a single shot can do without a prompt.
pub fn check_prompts(take: &Take, is_run: bool) -> Result {
    let mut shots = take.shots.iter().filter(|shot| is_run || shot.options.place.is_some());
    shots.find(|shot| shot.options.prompt.is_none()).map_or(Ok(()), |shot| {
        Err(shot.blame(Error::bad_input("there is no prompt").remedy("give --prompt or --prompt-file")))
    })
}

/// A plan may be meant for another machine, and a follower writes nothing. So only a run's leader asks whether the
/// folders can be written.
pub fn check_destinations(
    takes: &mut Vec<Take>,
    read: ReadFiles,
    options: &RunOptions,
    is_run: bool,
    problems: &mut Problems,
) -> Result<FileUses> {
    let is_leader = options.ranks.ranks().is_leader();
    let mut uses = FileUses::new(read, options, is_run && is_leader)?;
    problems.sift(takes, |take| uses.add(&take.destinations, take.scenes.len()).map_err(|error| take.blame(error)))?;
    Ok(uses)
}

/// Decodes each input file once. A header can be sound in a file whose pixels are not.
pub fn check_decoding(takes: &mut Vec<Take>, signals: &Signals, problems: &mut Problems) -> Result {
    let mut results = HashMap::new();
    problems.sift(takes, |take| {
        for (shot, file) in take.shots.iter().flat_map(|shot| shot.files.iter().map(move |file| (shot, file))) {
            let result =
                results.entry(file.path.clone()).or_insert_with(|| file.load(0, &mut Inputs::new(), &signals.stop));
            result.clone().map_err(|error| shot.blame(error))?;
        }
        Ok(())
    })
}

/// Pictures and clips are decoded one at a time, so only the most demanding one counts.
pub fn loading_bytes(takes: &[Take]) -> Result<u64> {
    let (mut all, mut seen) = (Vec::new(), BTreeSet::new());
    for take in takes {
        for shot in take.shots.iter().filter(|shot| seen.insert(Rc::as_ptr(&shot.options))) {
            all.extend(shot.files.iter().map(InputFile::loading_bytes));
            all.extend(shot.options.edit.mask.iter().map(|mask| Picture::loading_bytes(mask, take.canvas)));
        }
        let sources = take.shots.iter().filter_map(|shot| shot.edit.as_ref()?.givens.source.as_ref());
        let clips = take.earlier.iter().chain(sources).filter_map(|recording| recording.clip());
        all.extend(clips.map(|clip| Ok(clip.picture.loading_bytes(take.canvas))));
    }
    all.into_iter().try_fold(0, |most, bytes| Ok(bytes?.max(most)))
}
