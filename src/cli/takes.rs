//! From the flags of the command line, and of any batch or film, to the options of each take.

use super::args::{
    EditArgs, GenerateArgs, InputArgs, KeepChoice, LineArgs, SamplerChoice, ScheduleArgs, SizeArgs, TakeArgs,
};
use super::flags::Flags;
use super::keys::SHOT_KEYS;
use super::lines::{Line, LineFile, read_lines};
use super::record;
use super::settings::Settings;
use super::stdin::refuse_as_output;
use super::values::{Seed, frames_in};
use crate::error::{Error, Result};
use crate::pipeline::{EditOptions, InputOptions, ScheduleOptions, ShotOptions, SizeOptions, TakeList, TakeOptions};
use h3run_plan::{Bytes, Modality, Role, SamplerMethod};
use ring::rand::{SystemRandom, generate};
use std::path::Path;
use std::rc::Rc;

const SHOTS_MAX: usize = 1000;
const PROMPT_BYTES_MAX: u64 = 1 << 20;
/// These concern a whole film, and so go with its first shot.
const FILM_KEYS: [&str; 2] = ["continue", "soundtrack"];
/// These count frames or seconds within a shot, so they cannot be defaults for a film's shots.
const ONE_SHOT_KEYS: [&str; 6] = ["guide", "source", "strength", "redo", "mask", "keep"];

/// A bad line of a batch has its error in its place.
pub fn takes(settings: &Settings, args: &GenerateArgs) -> Result<TakeList> {
    let (defaults, mut inputs) = (settings.flags.only(SHOT_KEYS).without(&["seed"]), settings.inputs.clone());
    let takes = match (&args.batch, &args.film) {
        (Some(path), _) => {
            let lines = LineFile::Batch.read(path, &mut inputs)?.into_iter();
            lines.map(|line| line.and_then(|line| single_shot(line, &defaults, args))).collect()
        }
        (_, Some(path)) => vec![Ok(with_seeds(film(LineFile::Film.read(path, &mut inputs)?, &defaults)?, args)?)],
        _ if !settings.like.shots.is_empty() => {
            let line = |(number, flags): (usize, &Flags)| {
                Ok(Line { place: Some(format!("--like, shot {number}")), number, flags: flags.clone() })
            };
            vec![Ok(with_seeds(film((1..).zip(&settings.like.shots).map(line).collect(), &defaults)?, args)?)]
        }
        _ => vec![Ok(single_shot(Line { place: None, number: 1, flags: Flags::default() }, &defaults, args)?)],
    };
    let mut count = 0;
    for take in takes.iter().flatten() {
        count += take.seeds.len() * take.shots.len();
        if count > SHOTS_MAX {
            let what = if take.is_film { "shots" } else { "takes" };
            let error = Error::bad_input(format!("one command makes at most {SHOTS_MAX} {what}"));
            return Err(take.blame(error.remedy("split it")));
        }
    }
    Ok(TakeList { lines: takes, inputs })
}

fn single_shot(line: Line, defaults: &Flags, args: &GenerateArgs) -> Result<TakeOptions> {
    let take = take_of(Line { flags: line.flags.over(defaults), ..line })?;
    match take.shots[0].seed {
        Some(seed) => Ok(TakeOptions { seeds: vec![seed], ..take }),
        None => with_seeds(take, args),
    }
}

/// Gives a line the command's seeds. A random one is drawn for each line.
fn with_seeds(take: TakeOptions, args: &GenerateArgs) -> Result<TakeOptions> {
    let seeds = match args.take.seed {
        Some(Seed::Number(seed)) => vec![seed],
        Some(Seed::Random) => vec![random_seed()?],
        None if args.seeds.is_empty() => vec![0],
        None => args.seeds.iter().cloned().flatten().take(SHOTS_MAX + 1).collect(),
    };
    Ok(TakeOptions { seeds, is_seed_random: args.take.seed == Some(Seed::Random), ..take })
}

/// Only the low 32 bits of a seed count.
fn random_seed() -> Result<u64> {
    let bytes = generate(&SystemRandom::new());
    let bytes = bytes.map_err(|_| Error::failed("the system gives no random numbers").at("--seed random"))?;
    Ok(u32::from_le_bytes(bytes.expose()).into())
}

/// The command line's first and last frames are the film's, and its other flags are defaults for every shot.
fn film(lines: Vec<Result<Line>>, defaults: &Flags) -> Result<TakeOptions> {
    if let Some(key) = ONE_SHOT_KEYS.into_iter().find(|key| defaults.has(key)) {
        let error = Error::bad_input("it applies to one shot, and not to a whole --film").at(format!("--{key}"));
        return Err(error.remedy(format!("give it as \"{key}\" on that shot's line")));
    }
    let (of_each, count) = (defaults.without(&["image", "last-image"]).without(&FILM_KEYS), lines.len());
    let shots = lines.into_iter().enumerate().map(|(index, line)| {
        let line = line?;
        if let Some(key) = FILM_KEYS.into_iter().find(|key| index > 0 && line.flags.has(key)) {
            let error = Error::bad_input(format!("\"{key}\" applies to the whole film"));
            return Err(line.blame(error.remedy(format!("give --{key} on the command line"))));
        }
        let of_ends = [("image", 0), ("continue", 0), ("soundtrack", 0), ("last-image", count - 1)];
        let of_ends = of_ends.into_iter().filter(|&(key, own)| own == index && !line.flags.has(key));
        let of_ends = defaults.only(&Vec::from_iter(of_ends.map(|(key, _)| key)));
        take_of(Line { flags: line.flags.over(&of_each).and(of_ends), ..line })
    });
    let (takes, errors): (Vec<_>, Vec<_>) = shots.partition(Result::is_ok);
    if !errors.is_empty() {
        return Err(Error::all(errors.into_iter().filter_map(Result::err)));
    }
    let mut takes = Vec::from_iter(takes.into_iter().flatten());
    let shots = takes.iter().map(|take| take.shots[0].clone()).collect();
    Ok(TakeOptions { place: None, number: 1, shots, is_film: true, ..takes.swap_remove(0) })
}

/// A take of one shot, with no seeds yet.
fn take_of(line: Line) -> Result<TakeOptions> {
    let LineArgs { take, output, cut } = line.flags.parse().map_err(|error| line.blame(error))?;
    let prompt = prompt(&take).map_err(|error| line.blame(error))?;
    if take.seed == Some(Seed::Random) {
        let error = Error::bad_input("a line's seed must be a number");
        return Err(line.blame(error.remedy("leave it out, and give --seed random on the command line")));
    }
    if output.as_deref() == Some(Path::new("-")) {
        refuse_as_output("output").map_err(|error| line.blame(error))?;
    }
    let SizeArgs { height, width, short_edge, aspect, num_frames, seconds } = take.size;
    let size = SizeOptions { width, height, short_edge, aspect, frames: num_frames.or(seconds.map(frames_in)) };

    let InputArgs { image, last_image, fit, references, reference_image_short_edge, guide: guides } = take.inputs;
    let keyframes = [(Role::FirstFrame, image), (Role::LastFrame, last_image)];
    let keyframes = keyframes.into_iter().filter_map(|(role, path)| Some((role, path?))).collect();
    let (fit, references) = (fit.unwrap_or_default(), references.0);
    let inputs = InputOptions { keyframes, fit, references, reference_image_short_edge, guides };

    let EditArgs { continues, soundtrack, source, strength, redo, mask, keep } = take.edit;
    let keep = keep.map(|choice| match choice {
        KeepChoice::Video => Modality::Video,
        KeepChoice::Audio => Modality::Audio,
    });
    let (edit, schedule) = (EditOptions { source, strength, redo, mask, keep }, schedule(take.schedule));

    let (Line { place, number, .. }, (flags, paths)) = (&line, record::of_shot(&line.flags));
    let (seed, is_cut) = (take.seed.and_then(Seed::number), cut.unwrap_or(false));
    let shot = ShotOptions { place: place.clone(), prompt, seed, is_cut, size, inputs, edit, schedule, flags, paths };
    let (place, number, shots) = (place.clone(), *number, vec![Rc::new(shot)]);
    Ok(TakeOptions {
        place,
        number,
        seeds: Vec::new(),
        is_seed_random: false,
        output,
        continues,
        soundtrack,
        shots,
        is_film: false,
    })
}

fn schedule(args: ScheduleArgs) -> ScheduleOptions {
    let ScheduleArgs { steps, passes, timesteps, video_shift, audio_shift, full_every, exact_passes, sampler } = args;
    let method = sampler.map(|choice| match choice {
        SamplerChoice::Euler => SamplerMethod::Euler,
        SamplerChoice::ResMultistep => SamplerMethod::ResMultistep,
        SamplerChoice::Renoise => SamplerMethod::Renoise,
    });
    let (passes, is_in_steps) = (passes.or(steps.map(|steps| steps - 1)), steps.is_some());
    ScheduleOptions { passes, is_in_steps, timesteps, video_shift, audio_shift, full_every, exact_passes, method }
}

fn prompt(args: &TakeArgs) -> Result<Option<String>> {
    let (prompt, place) = match (&args.prompt, &args.prompt_file) {
        (Some(prompt), _) => (prompt.clone(), "--prompt".into()),
        // The newlines with which an editor ends the file are no part of the prompt.
        (None, Some(path)) => (
            read_lines(path, PROMPT_BYTES_MAX)?.trim_end_matches('\n').into(),
            format!("--prompt-file {}", path.display()),
        ),
        (None, None) => return Ok(None),
    };
    if prompt.trim().is_empty() {
        return Err(Error::bad_input("the prompt is empty").at(place).remedy("describe the video"));
    }
    if prompt.len() as u64 > PROMPT_BYTES_MAX {
        let problem = format!("the prompt is longer than the limit of {}", Bytes(PROMPT_BYTES_MAX));
        return Err(Error::bad_input(problem).at(place).remedy("shorten it"));
    }
    Ok(Some(prompt))
}
