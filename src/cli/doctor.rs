//! `h3run doctor`: what the checks find, as text or as JSON.

use super::args::DoctorArgs;
use super::terminal::print;
use crate::doctor::{self, DoctorOptions, Section, Status};
use crate::error::{Error, Result};
use crate::request::RankOptions;
use crate::request::settings::TextFormat;
use crate::request::settings::values::frames_in;
use h3run_plan::{FRAMES_MAX, Request, Schedule, round_frames};
use serde_json::{Map, Value};

pub fn doctor(args: &DoctorArgs) -> Result {
    let DoctorArgs { require_gpu: requires_gpu, memory, read, .. } = *args;
    let (model_path, skip) = (args.model_path.clone(), args.skip.clone());
    let options = DoctorOptions {
        model_path,
        skip,
        requires_gpu,
        kernels: args.kernels,
        memory,
        read,
        request: request(args)?,
        ranks: RankOptions::new(&args.ranks)?,
    };
    // Text is printed as it comes, so that what was found survives a later check that hangs.
    let is_text = args.format == TextFormat::Text;
    let sections = doctor::run(&options, &mut |section| if is_text { print(as_text(section)) } else { Ok(()) })?;
    let verdict = doctor::verdict(&sections);
    if !is_text {
        let mut all = Map::from_iter(sections.iter().map(|section| (section.name.into(), section.json.clone())));
        all.extend([("version".into(), 1.into()), ("ok".into(), verdict.is_ok().into())]);
        print(format_args!("{:#}", Value::Object(all)))?;
    } else if verdict.is_ok() {
        print(conclusion(&sections))?;
    }
    verdict
}

fn request(args: &DoctorArgs) -> Result<Request> {
    let DoctorArgs { width, height, num_frames, seconds, passes, tokens, .. } = *args;
    // Only the number of passes matters here, so the schedule has no shift.
    let schedule = Schedule::even(passes, [1.0; 2]).map_err(|problem| Error::bad_input(problem).at("--passes"))?;
    let frames = seconds.map_or(num_frames, frames_in);
    let frames = if frames > FRAMES_MAX { frames } else { round_frames(frames) };
    let request = Request { width, height, frames, tokens, schedule, conditions: Default::default() };
    request.check().map_err(Error::bad_input)?;
    Ok(request)
}

fn as_text(Section { name, status, text, warning, .. }: &Section) -> String {
    let warning = warning.as_ref().map(|warning| format!("warning: {warning}"));
    let lines = text.lines().chain(warning.as_deref()).map(|line| format!("  {line}").trim_end().to_owned() + "\n");
    format!("{name}: {}\n{}", status.name(), String::from_iter(lines))
}

/// The last line, when no check has failed.
fn conclusion(sections: &[Section]) -> String {
    let skipped = doctor::names_with(sections, Status::Skipped);
    let verdict = match (sections.iter().any(|section| section.warning.is_some()), skipped.is_empty()) {
        (true, _) => "No check failed, but see the warning above.",
        (false, true) => "All is well.",
        (false, false) => "No check failed.",
    };
    if skipped.is_empty() { verdict.into() } else { format!("{verdict} These were skipped: {skipped}.") }
}
