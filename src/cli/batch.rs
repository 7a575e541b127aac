//! `--batch` and `--seeds`: from one command to the flags of each take.

use super::args::{GenerateArgs, InputArgs, ScheduleArgs, SizeArgs, TakeArgs};
use super::setup::read_lines;
use crate::error::{Error, Result};
use clap::Parser;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::Value;
use std::path::PathBuf;

const TAKES_MAX: usize = 1000;
const FILE_BYTES_MAX: u64 = 64 << 20;
const KEYS: &str = "prompt, prompt_file, seed, output, width, height, short_edge, num_frames, seconds, steps, passes, \
    timesteps, video_shift, audio_shift, image, last_image, fit, reference_image, reference_video, reference_audio, \
    reference_image_short_edge";

/// A line of a batch goes through the same parser as the command line, and so has the same names and limits.
#[derive(Parser)]
#[command(no_binary_name = true, disable_help_flag = true)]
struct LineArgs {
    #[command(flatten)]
    take: TakeArgs,
    #[arg(long)]
    output: Option<PathBuf>,
}

/// The takes that differ only in their seeds.
pub struct Line {
    /// What its errors begin with.
    pub place: String,
    pub take: TakeArgs,
    pub seeds: Vec<u64>,
    pub output: Option<PathBuf>,
}

impl Line {
    pub fn blame(&self, error: Error) -> Error {
        if self.place.is_empty() { error } else { error.at(self.place.trim_end_matches(": ")) }
    }
}

pub fn lines(args: &GenerateArgs) -> Result<Vec<Line>> {
    let seeds = if args.seeds.is_empty() { vec![args.take.seed.unwrap_or(0)] } else { args.seeds.clone() };
    let (mut lines, mut takes) = (Vec::new(), 0);
    let mut push = |line: Line| {
        takes += line.seeds.len();
        if takes > TAKES_MAX {
            return Err(line.blame(Error::bad_input(format!("one command makes at most {TAKES_MAX} takes; split it"))));
        }
        lines.push(line);
        Ok(())
    };
    let Some(path) = &args.batch else {
        push(Line { place: String::new(), take: args.take.clone(), seeds, output: None })?;
        return Ok(lines);
    };
    let text = read_lines(path, FILE_BYTES_MAX)?;
    for (number, text) in (1..).zip(text.lines()).filter(|(_, text)| !text.trim().is_empty()) {
        let place = format!("--batch {}, line {number}: ", path.display());
        let LineArgs { take, output } = parse(text).map_err(|problem| Error::bad_input(format!("{place}{problem}")))?;
        let seeds = take.seed.map_or_else(|| seeds.clone(), |seed| vec![seed]);
        push(Line { place, take: take.over(args.take.clone()), seeds, output })?;
    }
    if lines.is_empty() {
        return Err(Error::bad_file(path, r#"it has no takes; write a line such as {"prompt": "A fox."} for each"#));
    }
    Ok(lines)
}

fn parse(text: &str) -> Result<LineArgs, String> {
    let mut json = serde_json::Deserializer::from_str(text);
    let fields = json.deserialize_map(Fields).and_then(|fields| json.end().map(|()| fields)).map_err(|error| {
        let cause = error.to_string().replace("at line 1 column", "at column");
        format!(r#"{cause}; each line must be one JSON object, such as {{"prompt": "A fox.", "seed": 1}}"#)
    })?;
    let mut words = Vec::new();
    for (key, value) in fields {
        let name = key.replace('-', "_");
        if !KEYS.split(", ").any(|known| known == name) {
            return Err(format!("there is no key {key:?}; a line may have {KEYS}"));
        }
        for value in if let Value::Array(values) = value { values } else { vec![value] } {
            let text = match value {
                Value::String(text) => text,
                // Data frames write whole numbers with a point.
                Value::Number(number) => number.to_string().trim_end_matches(".0").into(),
                Value::Null => continue,
                _ => return Err(format!("{key:?} must be a string or a number")),
            };
            words.push(format!("--{}={text}", name.replace('_', "-")));
        }
    }
    LineArgs::try_parse_from(words)
        .map_err(|error| error.to_string().lines().next().unwrap_or_default().trim_start_matches("error: ").to_string())
}

/// An object's fields in their order, which counts for references, and with any that are given twice.
struct Fields;

impl<'de> Visitor<'de> for Fields {
    type Value = Vec<(String, Value)>;

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        std::iter::from_fn(|| map.next_entry().transpose()).collect()
    }
}

impl TakeArgs {
    /// With `base` for what it leaves out. Flags that are alternatives are taken from one or the other together.
    fn over(self, base: Self) -> Self {
        let Self { prompt, prompt_file, seed, inputs, size, schedule } = self;
        let has_prompt = prompt.is_some() || prompt_file.is_some();
        let (prompt, prompt_file) = if has_prompt { (prompt, prompt_file) } else { (base.prompt, base.prompt_file) };

        let length = if size.num_frames.is_some() || size.seconds.is_some() { &size } else { &base.size };
        let size = SizeArgs {
            width: size.width.or(base.size.width.filter(|_| size.short_edge.is_none())),
            height: size.height.or(base.size.height.filter(|_| size.short_edge.is_none())),
            short_edge: size.short_edge.or(base.size.short_edge),
            ..*length
        };

        let shifts =
            (schedule.video_shift.or(base.schedule.video_shift), schedule.audio_shift.or(base.schedule.audio_shift));
        let has_passes = schedule.steps.is_some() || schedule.passes.is_some() || !schedule.timesteps.is_empty();
        let passes = if has_passes { schedule } else { base.schedule };

        let fit = inputs.fit.or(base.inputs.fit);
        let reference_image_short_edge = inputs.reference_image_short_edge.or(base.inputs.reference_image_short_edge);
        let has_files = inputs.image.is_some() || inputs.last_image.is_some() || !inputs.references.0.is_empty();
        let inputs = InputArgs { fit, reference_image_short_edge, ..if has_files { inputs } else { base.inputs } };
        let schedule = ScheduleArgs { video_shift: shifts.0, audio_shift: shifts.1, ..passes };
        Self { prompt, prompt_file, seed, inputs, size, schedule }
    }
}
