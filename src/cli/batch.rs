//! `--batch`: a file in which each line holds the flags of a take, as a JSON object.

use super::args::{InputArgs, ScheduleArgs, SizeArgs, TakeArgs};
use crate::error::{Error, Result};
use crate::weights::read_text;
use clap::Parser;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::Value;
use std::path::{Path, PathBuf};

const FILE_BYTES_MAX: u64 = 64 << 20;
const KEYS: &str = "prompt, prompt_file, seed, output, width, height, short_edge, num_frames, seconds, steps, passes, \
    timesteps, video_shift, audio_shift, sampler, full_every, exact_passes, image, last_image, fit, \
    reference_image, reference_video, reference_audio, reference_image_short_edge";

/// A line of a batch goes through the same parser as the command line, and so has the same names and limits.
#[derive(Parser)]
#[command(no_binary_name = true, disable_help_flag = true)]
pub struct LineArgs {
    #[command(flatten)]
    pub take: TakeArgs,
    #[arg(long)]
    pub output: Option<PathBuf>,
}

/// Calls `visit` with each line's place and its flags, which `defaults` complete. An error is given that place.
pub fn for_each_line(path: &Path, defaults: &TakeArgs, mut visit: impl FnMut(&str, LineArgs) -> Result) -> Result {
    let text = read_lines(path, FILE_BYTES_MAX)?;
    if text.trim().is_empty() {
        return Err(
            Error::bad_file(path, "it has no takes").remedy(r#"write a line such as {"prompt": "A fox."} for each"#)
        );
    }
    for (number, text) in (1..).zip(text.lines()).filter(|(_, text)| !text.trim().is_empty()) {
        let place = format!("--batch {}, line {number}", path.display());
        let line = parse(text).map(|line| LineArgs { take: line.take.over(defaults.clone()), ..line });
        line.and_then(|line| visit(&place, line)).map_err(|error| error.at(&place))?;
    }
    Ok(())
}

/// A text file, with every kind of line ending turned into a newline.
pub fn read_lines(path: &Path, bytes_max: u64) -> Result<String> {
    Ok(read_text(path, bytes_max)?.replace("\r\n", "\n").replace('\r', "\n"))
}

fn parse(text: &str) -> Result<LineArgs> {
    let mut json = serde_json::Deserializer::from_str(text);
    let fields = json.deserialize_map(Fields).and_then(|fields| json.end().map(|()| fields)).map_err(|error| {
        let cause = error.to_string().replace("at line 1 column", "at column");
        Error::bad_input(cause).remedy(r#"each line must be one JSON object, such as {"prompt": "A fox.", "seed": 1}"#)
    })?;
    let mut words = Vec::new();
    for (key, value) in fields {
        let name = key.replace('-', "_");
        if !KEYS.split(", ").any(|known| known == name) {
            return Err(Error::bad_input(format!("there is no key {key:?}")).remedy(format!("a line may have {KEYS}")));
        }
        for value in if let Value::Array(values) = value { values } else { vec![value] } {
            let text = match value {
                Value::String(text) => text,
                // pandas writes a whole number as `5.0`.
                Value::Number(number) => number.to_string().trim_end_matches(".0").into(),
                Value::Null => continue,
                _ => return Err(Error::bad_input(format!("{key:?} must be a string or a number"))),
            };
            words.push(format!("--{}={text}", name.replace('_', "-")));
        }
    }
    LineArgs::try_parse_from(words).map_err(|error| {
        Error::bad_input(error.to_string().lines().next().unwrap_or_default().trim_start_matches("error: "))
    })
}

/// Reads an object's fields as a list. A map would lose their order, which matters for references, and any repeats.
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
    /// Fills in from `base` what `self` leaves out. Alternatives, such as --steps and --passes, come from the same
    /// side.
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

        let has_passes = schedule.steps.is_some() || schedule.passes.is_some() || !schedule.timesteps.is_empty();
        let schedule = ScheduleArgs {
            video_shift: schedule.video_shift.or(base.schedule.video_shift),
            audio_shift: schedule.audio_shift.or(base.schedule.audio_shift),
            sampler: schedule.sampler.or(base.schedule.sampler),
            full_every: schedule.full_every.or(base.schedule.full_every),
            exact_passes: schedule.exact_passes.or(base.schedule.exact_passes),
            ..if has_passes { schedule } else { base.schedule }
        };

        let fit = inputs.fit.or(base.inputs.fit);
        let reference_image_short_edge = inputs.reference_image_short_edge.or(base.inputs.reference_image_short_edge);
        let has_files = inputs.image.is_some() || inputs.last_image.is_some() || !inputs.references.0.is_empty();
        let inputs = InputArgs { fit, reference_image_short_edge, ..if has_files { inputs } else { base.inputs } };
        Self { prompt, prompt_file, seed, inputs, size, schedule }
    }
}
