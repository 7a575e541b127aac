//! What each line of a command asks for, from the command's settings and those of any batch or film.

use super::inherit::{inherit_soundtrack, with_settings_of_source};
use super::lines::{Line, LineFile, read_lines};
use super::photos::photos_in;
use super::settings::values::{MusicChoice, Seed, Seeds};
use super::settings::{EditSettings, Layer, Settings, ShotSettings};
use crate::error::{Error, Result};
use crate::store::destinations::{NamedFile, OutputPaths};
use h3run_plan::Bytes;
use ring::rand::{SystemRandom, generate};
use std::path::Path;
use std::rc::Rc;

pub const SHOTS_MAX: usize = 1000;
const PROMPT_BYTES_MAX: u64 = 1 << 20;
pub const USUAL_OUTPUT: &str = "outputs";

/// One line of a batch, one photo of a folder, or else the whole command. It asks for one take for each of its seeds.
#[derive(Clone)]
pub struct TakeSpec {
    /// The line of a batch file, for messages.
    pub place: Option<String>,
    pub line_number: usize,
    pub seeds: Vec<u64>,
    /// Whether its seeds were drawn.
    pub is_seed_random: bool,
    /// The place of its first take among the command's, counted from 1, and how many takes the command has.
    pub first_take: usize,
    pub take_count: usize,
    /// The LoRAs, the preset and the quality that its line gives. Only lines that agree on those can share a job.
    pub of_job: Rc<Settings>,
    pub outputs: OutputPaths,
    pub music: Option<MusicChoice>,
    /// The shots: one for each line of a film, or else just one.
    pub shots: Vec<Rc<ShotSpec>>,
    pub is_film: bool,
}

#[derive(Clone)]
pub struct ShotSpec {
    /// The line of a batch or of a film, for messages.
    pub place: Option<String>,
    /// The text of `--prompt` or `--prompt-file`.
    pub prompt: Option<String>,
    /// The line's own settings, over the command's. A seed here takes the place of the take's.
    pub settings: ShotSettings,
    /// Whether its soundtrack is for this shot of a film alone. Any other is for the whole take.
    pub has_own_soundtrack: bool,
    pub window: Option<Window>,
}

/// Marks a shot as one window of an edit.
#[derive(Clone)]
pub struct Window {
    /// Its first frame in the source.
    pub first_frame: u32,
    /// The edit as it was asked for.
    pub whole: Rc<ShotSpec>,
}

impl ShotSpec {
    fn new(place: Option<String>, settings: ShotSettings) -> Result<Self> {
        let prompt = prompt(&settings).map_err(|error| error.on_line(&place))?;
        if settings.seed == Some(Seed::Random) {
            let error = Error::bad_input("a line's seed must be a number").on_line(&place);
            return Err(error.remedy("leave it out, and give --seed random on the command line"));
        }
        Ok(Self { place, prompt, settings, has_own_soundtrack: false, window: None })
    }

    /// The settings that the user gave. A window's own are worked out from those.
    pub fn given_settings(&self) -> &ShotSettings {
        self.window.as_ref().map_or(&self.settings, |window| &window.whole.settings)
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
    let context = Context { command, defaults, listed_seeds: listed_seeds(&command.takes.seeds)? };
    let mut specs = Vec::new();
    if let Some(path) = &command.takes.batch {
        for line in LineFile::Batch.read(path, inputs)? {
            let line = line.and_then(|line| with_settings_of_source(line, command, inputs));
            match line.and_then(|line| with_each_photo(line, command, inputs)) {
                Ok(lines) => specs.extend(lines.into_iter().map(|line| single_shot(line, &context, inputs))),
                Err(error) => specs.push(Err(error)),
            }
            check_count(specs.len(), "takes")?;
        }
    } else if let Some(path) = &command.takes.film {
        specs.push(Ok(film(LineFile::Film.read(path, inputs)?, &context, inputs)?));
    } else if !liked_shots.is_empty() {
        let lines = (1..).zip(liked_shots).map(|(number, settings)| {
            Ok(Line { place: Some(format!("--like, shot {number}")), number, settings: settings.clone() })
        });
        specs.push(Ok(film(lines.collect(), &context, inputs)?));
    } else {
        let line = Line { place: None, number: 1, settings: Settings::default() };
        for (number, line) in (1..).zip(with_each_photo(line, command, inputs)?) {
            specs.push(Ok(single_shot(Line { number, ..line }, &context, inputs)?));
        }
    }
    number_takes(&mut specs)?;
    Ok(specs)
}

/// What all the lines of a command have in common.
struct Context<'a> {
    command: &'a Settings,
    /// The settings that a line's own lie over.
    defaults: Settings,
    /// The seeds of `--seeds`. Random ones are drawn only once, so that the lines' takes can be compared.
    listed_seeds: Option<SeedList>,
}

impl Context<'_> {
    /// Whether latents pass their soundtrack on. The tags of `--like` already name any that the video had.
    fn inherits(&self) -> bool {
        self.command.takes.like.is_none()
    }
}

#[derive(Clone)]
struct SeedList {
    seeds: Vec<u64>,
    is_random: bool,
}

fn check_count(count: usize, what: &str) -> Result {
    if count > SHOTS_MAX {
        return Err(Error::bad_input(format!("one command makes at most {SHOTS_MAX} {what}")).remedy("split it"));
    }
    Ok(())
}

fn number_takes(specs: &mut [Result<TakeSpec>]) -> Result {
    let (mut takes, mut shots) = (0, 0);
    for spec in specs.iter_mut() {
        // A bad line counts as one take, so that mending it does not renumber the others' files.
        let Ok(spec) = spec else {
            takes += 1;
            continue;
        };
        spec.first_take = takes + 1;
        (takes, shots) = (takes + spec.seeds.len(), shots + spec.seeds.len() * spec.shots.len());
        check_count(shots, if spec.is_film { "shots" } else { "takes" }).map_err(|error| error.on_line(&spec.place))?;
    }
    for spec in specs.iter_mut().flatten() {
        spec.take_count = takes;
    }
    Ok(())
}

/// The line itself, or a copy for each photo if its `--image` is a folder.
fn with_each_photo(line: Line, command: &Settings, inputs: &mut Vec<NamedFile>) -> Result<Vec<Line>> {
    let merged = line.settings.clone().over(command).shot.inputs;
    let Some(folder) = merged.image.as_ref().filter(|path| path.is_dir()) else { return Ok(vec![line]) };
    let mut lines = Vec::new();
    for path in photos_in(folder).map_err(|error| error.at("--image").on_line(&line.place))? {
        let of_photo = format!("--image {}", path.display());
        let place = Some(line.place.as_ref().map_or_else(|| of_photo.clone(), |place| format!("{place}, {of_photo}")));
        inputs.push(NamedFile { source: "--image".into(), path: path.clone() });
        let mut settings = line.settings.clone();
        settings.shot.inputs = merged.clone();
        settings.shot.inputs.image = Some(path);
        lines.push(Line { place, number: line.number, settings });
    }
    Ok(lines)
}

fn single_shot(
    Line { place, number, settings }: Line,
    context: &Context,
    inputs: &mut Vec<NamedFile>,
) -> Result<TakeSpec> {
    let blame = |error: Error| error.on_line(&place);
    let mut shot = ShotSpec::new(place.clone(), settings.clone().over(&context.defaults).shot)?;
    if context.inherits() {
        inherit_soundtrack(&mut shot.settings.edit, inputs).map_err(blame)?;
    }
    refuse_standard_output(&settings).map_err(blame)?;
    let mut outputs = output_paths(context.command).of_image(shot.settings.inputs.image.as_deref());
    if outputs.video.is_some() {
        outputs.video = settings.run.preferences.output.or(outputs.video);
    }
    outputs.check_fields().map_err(blame)?;
    let seeds = match (shot.seed(), listed_seeds(&settings.takes.seeds).map_err(blame)?) {
        (Some(seed), _) => SeedList { seeds: vec![seed], is_random: false },
        (None, Some(own)) => own,
        (None, None) => seeds(context)?,
    };
    let mut of_job = Settings { weights: settings.weights, ..Settings::default() };
    (of_job.run.lossy, of_job.run.quality) = (settings.run.lossy, settings.run.quality);
    Ok(TakeSpec {
        place,
        line_number: number,
        of_job: of_job.into(),
        ..TakeSpec::new(vec![shot.into()], seeds, outputs, context)
    })
}

impl TakeSpec {
    /// The spec of a whole command, whose takes have yet to be numbered.
    fn new(
        shots: Vec<Rc<ShotSpec>>,
        SeedList { seeds, is_random }: SeedList,
        outputs: OutputPaths,
        context: &Context,
    ) -> Self {
        Self {
            place: None,
            line_number: 1,
            first_take: 1,
            take_count: seeds.len(),
            seeds,
            is_seed_random: is_random,
            of_job: Rc::default(),
            outputs,
            music: context.command.takes.music.clone(),
            shots,
            is_film: false,
        }
    }
}

/// The command line's first and last frames are the film's, and so are `--continue` and `--soundtrack`. Its other
/// settings are defaults for every shot.
fn film(lines: Vec<Result<Line>>, context: &Context, named: &mut Vec<NamedFile>) -> Result<TakeSpec> {
    let mut of_each = context.defaults.clone();
    let (inputs, edit) = (&mut of_each.shot.inputs, &mut of_each.shot.edit);
    let (mut of_first, mut of_last) = (ShotSettings::default(), ShotSettings::default());
    (of_first.inputs.image, of_last.inputs.last_image) = (inputs.image.take(), inputs.last_image.take());
    let mut of_whole =
        EditSettings { no_soundtrack: std::mem::take(&mut edit.no_soundtrack), ..EditSettings::default() };
    (of_first.edit.r#continue, of_whole.soundtrack) = (edit.r#continue.take(), edit.soundtrack.take());
    // Guides and edits count frames or seconds within a shot.
    let of_one_shot = if inputs.guide.is_empty() { first_flag(edit) } else { Some("guide".into()) };
    if let Some(key) = of_one_shot {
        let error = Error::bad_input("it applies to one shot, and not to a whole --film").at(format!("--{key}"));
        return Err(error.remedy(format!("give it as \"{key}\" on that shot's line")));
    }

    let (count, mut shots, mut errors) = (lines.len(), Vec::<ShotSpec>::new(), Vec::new());
    for (index, line) in lines.into_iter().enumerate() {
        let shot = line.and_then(|Line { place, settings, .. }| {
            let mut shot = settings.over(&of_each).shot;
            if index == 0 {
                shot.fill_from(&of_first);
            } else if shot.edit.r#continue.is_some() {
                let error = Error::bad_input("\"continue\" applies to the whole film").on_line(&place);
                return Err(error.remedy("give --continue on the command line"));
            }
            if index + 1 == count {
                shot.fill_from(&of_last);
            }
            Ok(ShotSpec { has_own_soundtrack: shot.edit.soundtrack.is_some(), ..ShotSpec::new(place, shot)? })
        });
        match shot {
            Ok(shot) => shots.push(shot),
            Err(error) => errors.push(error),
        }
    }
    if !errors.is_empty() {
        return Err(Error::all(errors));
    }
    of_whole.r#continue = shots[0].settings.edit.r#continue.clone();
    // The film's soundtrack goes with the first shot that hears it.
    match shots.iter_mut().find(|shot| !shot.has_own_soundtrack) {
        Some(shot) => {
            if context.inherits() {
                inherit_soundtrack(&mut of_whole, named)?;
            }
            shot.settings.edit.soundtrack = of_whole.soundtrack;
        }
        None if of_whole.soundtrack.is_some() => {
            return Err(Error::bad_input("every shot has one of its own").at("--soundtrack").remedy("leave it out"));
        }
        None => {}
    }
    let shots = Vec::from_iter(shots.into_iter().map(Rc::new));
    let outputs = output_paths(context.command).of_image(shots[0].settings.inputs.image.as_deref());
    outputs.check_fields()?;
    Ok(TakeSpec { is_film: true, ..TakeSpec::new(shots, seeds(context)?, outputs, context) })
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
        image: None,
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

/// The seeds of a line that gives none. With `--seed random`, each call draws anew.
fn seeds(context: &Context) -> Result<SeedList> {
    let one = |seed, is_random| SeedList { seeds: vec![seed], is_random };
    Ok(match context.command.shot.seed {
        Some(Seed::Number(seed)) => one(seed, false),
        Some(Seed::Random) => one(random_seed()?, true),
        None => context.listed_seeds.clone().unwrap_or(one(0, false)),
    })
}

/// The seeds that `--seeds` stands for, if it is given. A list past the limit is cut just after it.
fn listed_seeds(items: &[Seeds]) -> Result<Option<SeedList>> {
    let mut seeds = Vec::new();
    for item in items {
        match item {
            Seeds::Range(range) => seeds.extend(range.clone().take(SHOTS_MAX + 1 - seeds.len())),
            Seeds::Random(_) if items.len() > 1 => {
                return Err(Error::bad_input("random:N cannot be part of a list")
                    .at("--seeds")
                    .remedy("give it alone"));
            }
            Seeds::Random(count) => {
                while seeds.len() < (*count as usize).min(SHOTS_MAX + 1) {
                    let seed = random_seed()?;
                    if !seeds.contains(&seed) {
                        seeds.push(seed);
                    }
                }
            }
        }
    }
    Ok(items.first().map(|first| SeedList { seeds, is_random: matches!(first, Seeds::Random(_)) }))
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
