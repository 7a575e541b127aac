//! What each line of a command asks for, from the command's settings and those of any batch or film.

use super::lines::{Line, LineFile, read_lines};
use super::settings::values::Seed;
use super::settings::{EditSettings, Layer, Settings, ShotSettings};
use crate::error::{Error, Result};
use crate::store::destinations::{NamedFile, OutputPaths};
use h3run_plan::Bytes;
use ring::rand::{SystemRandom, generate};
use std::path::Path;
use std::rc::Rc;

const SHOTS_MAX: usize = 1000;
const PROMPT_BYTES_MAX: u64 = 1 << 20;
const USUAL_OUTPUT: &str = "outputs";

/// One line of a batch, or else the whole command. It asks for one take for each of its seeds.
#[derive(Clone)]
pub struct TakeSpec {
    /// The line of a batch file, for messages.
    pub place: Option<String>,
    pub line_number: usize,
    pub seeds: Vec<u64>,
    /// Whether `--seed random` drew its one seed.
    pub is_seed_random: bool,
    pub outputs: OutputPaths,
    /// The shots: one for each line of a film, or else just one.
    pub shots: Vec<Rc<ShotSpec>>,
    pub is_film: bool,
}

pub struct ShotSpec {
    /// The line of a batch or of a film, for messages.
    pub place: Option<String>,
    /// The text of `--prompt` or `--prompt-file`.
    pub prompt: Option<String>,
    /// The line's own settings, over the command's. A seed here takes the place of the take's.
    pub settings: ShotSettings,
}

impl ShotSpec {
    fn new(place: Option<String>, settings: ShotSettings) -> Result<Rc<Self>> {
        let prompt = prompt(&settings).map_err(|error| error.on_line(&place))?;
        if settings.seed == Some(Seed::Random) {
            let error = Error::bad_input("a line's seed must be a number").on_line(&place);
            return Err(error.remedy("leave it out, and give --seed random on the command line"));
        }
        Ok(Rc::new(Self { place, prompt, settings }))
    }

    pub fn seed(&self) -> Option<u64> {
        if let Some(Seed::Number(seed)) = self.settings.seed { Some(seed) } else { None }
    }

    pub fn is_cut(&self) -> bool {
        self.settings.cut == Some(true)
    }
}

/// The specs of a command. A bad line of a batch has its error in its place. `liked_shots` are those of a film that
/// `--like` names. The files that lines name are added to `inputs`.
pub fn specs(
    command: &Settings,
    liked_shots: &[Settings],
    inputs: &mut Vec<NamedFile>,
) -> Result<Vec<Result<TakeSpec>>> {
    let defaults = Settings { shot: ShotSettings { seed: None, ..command.shot.clone() }, ..Settings::default() };
    let specs = if let Some(path) = &command.takes.batch {
        LineFile::Batch.read(path, inputs)?.into_iter().map(|line| single_shot(line?, &defaults, command)).collect()
    } else if let Some(path) = &command.takes.film {
        vec![Ok(film(LineFile::Film.read(path, inputs)?, &defaults, command)?)]
    } else if !liked_shots.is_empty() {
        let lines = (1..).zip(liked_shots).map(|(number, settings)| {
            Ok(Line { place: Some(format!("--like, shot {number}")), number, settings: settings.clone() })
        });
        vec![Ok(film(lines.collect(), &defaults, command)?)]
    } else {
        vec![Ok(single_shot(Line { place: None, number: 1, settings: Settings::default() }, &defaults, command)?)]
    };
    let mut count = 0;
    for spec in specs.iter().flatten() {
        count += spec.seeds.len() * spec.shots.len();
        if count > SHOTS_MAX {
            let what = if spec.is_film { "shots" } else { "takes" };
            let error = Error::bad_input(format!("one command makes at most {SHOTS_MAX} {what}"));
            return Err(error.on_line(&spec.place).remedy("split it"));
        }
    }
    Ok(specs)
}

fn single_shot(Line { place, number, settings }: Line, defaults: &Settings, command: &Settings) -> Result<TakeSpec> {
    let mut outputs = output_paths(command);
    let shot = ShotSpec::new(place.clone(), settings.clone().over(defaults).shot)?;
    refuse_standard_output(&settings).map_err(|error| error.on_line(&place))?;
    if outputs.video.is_some() {
        outputs.video = settings.run.preferences.output.or(outputs.video);
    }
    let (seeds, is_seed_random) = match shot.seed() {
        Some(seed) => (vec![seed], false),
        None => seeds(command)?,
    };
    Ok(TakeSpec { place, line_number: number, seeds, is_seed_random, outputs, shots: vec![shot], is_film: false })
}

/// The command line's first and last frames are the film's, and so are `--continue` and `--soundtrack`. Its other
/// settings are defaults for every shot.
fn film(lines: Vec<Result<Line>>, defaults: &Settings, command: &Settings) -> Result<TakeSpec> {
    let mut of_each = defaults.clone();
    let (inputs, edit) = (&mut of_each.shot.inputs, &mut of_each.shot.edit);
    let (mut of_first, mut of_last) = (ShotSettings::default(), ShotSettings::default());
    (of_first.inputs.image, of_last.inputs.last_image) = (inputs.image.take(), inputs.last_image.take());
    (of_first.edit.r#continue, of_first.edit.soundtrack) = (edit.r#continue.take(), edit.soundtrack.take());
    // Guides and edits count frames or seconds within a shot.
    let of_one_shot = if inputs.guide.is_empty() { first_flag(edit) } else { Some("guide".into()) };
    if let Some(key) = of_one_shot {
        let error = Error::bad_input("it applies to one shot, and not to a whole --film").at(format!("--{key}"));
        return Err(error.remedy(format!("give it as \"{key}\" on that shot's line")));
    }

    let (count, mut shots, mut errors) = (lines.len(), Vec::new(), Vec::new());
    for (index, line) in lines.into_iter().enumerate() {
        let shot = line.and_then(|Line { place, settings, .. }| {
            let mut shot = settings.over(&of_each).shot;
            if index == 0 {
                shot.fill_from(&of_first);
            } else {
                refuse_settings_of_whole_film(&shot.edit).map_err(|error| error.on_line(&place))?;
            }
            if index + 1 == count {
                shot.fill_from(&of_last);
            }
            ShotSpec::new(place, shot)
        });
        match shot {
            Ok(shot) => shots.push(shot),
            Err(error) => errors.push(error),
        }
    }
    if !errors.is_empty() {
        return Err(Error::all(errors));
    }
    let ((seeds, is_seed_random), outputs) = (seeds(command)?, output_paths(command));
    Ok(TakeSpec { place: None, line_number: 1, seeds, is_seed_random, outputs, shots, is_film: true })
}

fn refuse_settings_of_whole_film(edit: &EditSettings) -> Result {
    let (r#continue, soundtrack) = (edit.r#continue.clone(), edit.soundtrack.clone());
    let Some(key) = first_flag(&EditSettings { r#continue, soundtrack, ..EditSettings::default() }) else {
        return Ok(());
    };
    let error = Error::bad_input(format!("\"{key}\" applies to the whole film"));
    Err(error.remedy(format!("give --{key} on the command line")))
}

fn first_flag(settings: &impl Layer) -> Option<String> {
    settings.flags().into_iter().next().map(|flag| flag.name)
}

pub fn output_paths(Settings { takes, sampling, run, .. }: &Settings) -> OutputPaths {
    let video = run.preferences.output.clone().unwrap_or(USUAL_OUTPUT.into());
    OutputPaths {
        video: if takes.no_decode { None } else { Some(video) },
        dump: run.dump.clone(),
        latents: takes.save_latents.clone(),
        frames: run.save_frames.clone(),
        preview: sampling.preview.clone(),
    }
}

/// Refuses `-` as the name of an output.
pub fn refuse_standard_output(settings: &Settings) -> Result {
    let Some((name, _)) = settings.outputs().into_iter().find(|(_, path)| *path == Path::new("-")) else {
        return Ok(());
    };
    let error =
        Error::bad_input("outputs cannot go to standard output, since each gets its name only when it is whole");
    Err(error.at(format!("--{name} -")).remedy("give a file or a folder; ./- is one of that name"))
}

/// The command's seeds, and whether they were drawn. Each call draws anew.
fn seeds(command: &Settings) -> Result<(Vec<u64>, bool)> {
    Ok(match command.shot.seed {
        Some(Seed::Number(seed)) => (vec![seed], false),
        Some(Seed::Random) => (vec![random_seed()?], true),
        None if command.takes.seeds.is_empty() => (vec![0], false),
        None => (command.takes.seeds.iter().cloned().flatten().take(SHOTS_MAX + 1).collect(), false),
    })
}

/// Draws 32 bits, since the noise depends on no more of a seed.
fn random_seed() -> Result<u64> {
    let bytes = generate(&SystemRandom::new());
    let bytes = bytes.map_err(|_| Error::failed("the system gives no random numbers").at("--seed random"))?;
    Ok(u32::from_le_bytes(bytes.expose()).into())
}

fn prompt(settings: &ShotSettings) -> Result<Option<String>> {
    let (prompt, place) = match (&settings.prompt, &settings.prompt_file) {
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
