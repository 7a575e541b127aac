//! `h3run doctor`: checks this machine, and needs no weights.

mod disk;
mod files;
mod hashes;
mod kernels;
mod machine;
mod speed;
mod work;

use crate::cli::print;
use crate::cuda::Gpu;
use crate::error::{Error, Result};
use clap::ValueEnum;
use h3run_plan::{Bytes, FRAMES_MAX, Model, Request, Schedule, round_frames};
use serde::Serialize;
use serde_json::{Map, Value, json};
use std::fmt::Display;
use std::path::PathBuf;

/// Those of the official recipe. Only their number matters here.
const PASSES: u32 = 49;

#[derive(clap::Args)]
pub struct Args {
    /// Also checks this model's files, by the hashes that the Hub's cache records. Nothing is downloaded
    #[arg(long, value_name = "FOLDER|ID")]
    model_path: Option<PathBuf>,
    /// Checks to leave out
    #[arg(long, value_enum, value_name = "LIST", value_delimiter = ',')]
    skip: Vec<Check>,
    /// Fails if there is no usable GPU, instead of skipping what needs one
    #[arg(long)]
    require_gpu: bool,
    /// Caps the budget, as in a run
    #[arg(long, value_name = "SIZE")]
    memory: Option<Bytes>,
    /// How much to read from the disk
    #[arg(long, value_name = "SIZE", default_value = "2GiB")]
    read: Bytes,
    /// Of the request that is timed
    #[arg(long, value_name = "PIXELS", default_value_t = 1344)]
    width: u32,
    /// Likewise
    #[arg(long, value_name = "PIXELS", default_value_t = 768)]
    height: u32,
    /// Likewise
    #[arg(long, value_name = "N", default_value_t = 124)]
    num_frames: u32,
    /// Of its prompt
    #[arg(long, value_name = "N", default_value_t = 512)]
    tokens: u32,
    #[arg(long, value_enum, default_value = "text")]
    format: Format,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Check {
    Files,
    Disk,
    Kernels,
    Speed,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Format {
    Text,
    Json,
}

/// What a check found. It is shown as it is, and has no line of its own for a title.
trait Findings: Display + Serialize {
    /// What is wrong, if anything.
    fn problem(&self) -> Option<Error> {
        None
    }

    /// Whether it could not look at everything, so that "ok" would mislead.
    fn is_partial(&self) -> bool {
        false
    }
}

enum Outcome<T> {
    Found(T),
    Skipped(String),
}

struct Report {
    format: Format,
    sections: Map<String, Value>,
    problems: Vec<Error>,
}

pub fn run(args: &Args) -> Result {
    let schedule = Schedule::even(PASSES, [1.0; 2]).map_err(Error::Failed)?;
    let Args { width, height, num_frames, tokens, .. } = *args;
    let frames = if num_frames > FRAMES_MAX { num_frames } else { round_frames(num_frames) };
    let request = Request { width, height, frames, tokens, schedule, conditions: Default::default() };
    request.check().map_err(Error::BadInput)?;
    let listing = args.model_path.as_deref().map(files::list).transpose()?;
    let (model, found) = (Model::official(), Gpu::find());
    let mut report = Report { format: args.format, sections: Map::new(), problems: Vec::new() };

    report.add("software", Ok(Outcome::Found(machine::software(&found, args.require_gpu))))?;
    let mut obstacle = match &found {
        Err(_) => Some("there is no usable GPU"),
        Ok(_) => (!report.problems.is_empty()).then_some("the software is not complete"),
    };
    let gpu = found.as_ref().ok();
    report.add("memory", machine::memory(gpu, args.memory, &model, &request).map(Outcome::Found))?;

    let files = args.unless_skipped(Check::Files, listing.as_ref().ok_or("there is no --model-path"), files::check);
    report.add("files", files)?;
    let disk = args.unless_skipped(Check::Disk, Ok(listing.as_ref()), |listing| disk::measure(listing, args.read));
    let disk = report.add("disk", disk)?;

    let usable =
        |obstacle: Option<&'static str>| gpu.filter(|_| obstacle.is_none()).ok_or(obstacle.unwrap_or_default());
    let kernels = args.unless_skipped(Check::Kernels, usable(obstacle), |gpu| kernels::check(gpu, args.memory));
    // A kernel that faults spoils the context for everything after it.
    if report.add("kernels", kernels)?.is_some_and(|kernels| kernels.problem().is_some()) {
        obstacle = Some("some kernels are wrong");
    }
    let disk_bytes_per_second = disk.map(|disk| disk.bytes_per_second);
    let measure = |gpu| speed::measure(gpu, args.memory, &model, &request, disk_bytes_per_second).map(Outcome::Found);
    report.add("speed", args.unless_skipped(Check::Speed, usable(obstacle), measure))?;
    report.finish()
}

impl Args {
    fn unless_skipped<N, T>(
        &self,
        check: Check,
        needed: Result<N, &str>,
        run: impl FnOnce(N) -> Result<Outcome<T>>,
    ) -> Result<Outcome<T>> {
        match needed {
            _ if self.skip.contains(&check) => Ok(Outcome::Skipped("--skip names it".into())),
            Err(reason) => Ok(Outcome::Skipped(reason.into())),
            Ok(needed) => run(needed),
        }
    }
}

impl Report {
    /// Text is printed at once, so that what was found survives a later check that hangs.
    fn add<T: Findings>(&mut self, name: &str, outcome: Result<Outcome<T>>) -> Result<Option<T>> {
        let (mut section, body, problem, found) = match outcome {
            Ok(Outcome::Found(found)) => (json!(found), found.to_string(), found.problem(), Some(found)),
            Ok(Outcome::Skipped(reason)) => (json!({ "reason": reason }), reason, None, None),
            Err(error) => (json!({}), error.to_string(), Some(error), None),
        };
        let status = match (&problem, &found) {
            (Some(_), _) => "failed",
            (None, Some(found)) if found.is_partial() => "partial",
            (None, Some(_)) => "ok",
            (None, None) => "skipped",
        };
        section["status"] = status.into();
        if let Some(problem) = problem {
            section["reason"] = problem.to_string().into();
            self.problems.push(problem);
        }
        self.sections.insert(name.into(), section);
        if self.format == Format::Text {
            let lines = body.lines().map(|line| format!("  {line}").trim_end().to_owned() + "\n");
            print(format_args!("{name}: {status}\n{}", String::from_iter(lines)))?;
        }
        Ok(found)
    }

    fn finish(mut self) -> Result {
        let named = |status: &str| {
            let names = self.sections.iter().filter(|(_, section)| section["status"] == status);
            Vec::from_iter(names.map(|(name, _)| name.as_str())).join(", ")
        };
        let (skipped, failed) = (named("skipped"), named("failed"));
        if self.format == Format::Json {
            self.sections.extend([("version".into(), 1.into()), ("ok".into(), failed.is_empty().into())]);
            print(format_args!("{:#}", Value::Object(self.sections)))?;
        } else if failed.is_empty() && skipped.is_empty() {
            print("All is well.")?;
        } else if failed.is_empty() {
            print(format_args!("No check failed. These were skipped: {skipped}."))?;
        }
        let summary = format!("these checks failed: {failed}");
        match &self.problems[..] {
            [] => Ok(()),
            all if all.iter().any(|problem| matches!(problem, Error::BadInput(_))) => Err(Error::BadInput(summary)),
            _ => Err(Error::Failed(summary)),
        }
    }
}
