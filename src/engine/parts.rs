//! A command as a whole. It is one job, unless a batch's lines differ in their LoRAs, their preset or their quality.
//! Then each *part* is a job of its own, and all of them are checked before the first begins.

use super::admission::Admitted;
use super::arena::Arena;
use super::holdings::Holdings;
use super::leader;
use super::resolve;
use super::resolved::{Control, Resolved};
use super::wall_time::WallTime;
use crate::error::{Error, ErrorKind, Result};
use crate::events::{JobEvent, emit};
use crate::media::footage::check_ffmpeg;
use crate::output::Sheet;
use crate::request::{Submission, Take};
use crate::store::files::OutputName;
use crate::weights::Purpose;
use std::path::Path;
use std::time::Instant;

/// Resolves every part, and returns the first, which holds the others.
pub fn resolve(
    holdings: &mut Holdings,
    submission: Submission,
    purpose: Purpose,
    control: Control,
) -> Result<Resolved> {
    if purpose != Purpose::Plan && submission.settings.takes.sheet.is_some() {
        check_ffmpeg().map_err(|error| error.at("--sheet"))?;
    }
    let mut parts = submission.into_parts();
    if parts.len() == 1 {
        return resolve::resolve(holdings, parts.remove(0), purpose, control);
    }
    refuse_flags_of_one_job(&parts[0])?;
    let (keeps_going, mut good, mut errors) = (parts[0].settings.sampling.keep_going, Vec::new(), Vec::new());
    for part in parts {
        let place = part.specs.iter().flatten().find_map(|spec| spec.place.clone());
        // Nothing is fetched for a batch that will be refused.
        let purpose = if errors.is_empty() || keeps_going { purpose } else { Purpose::Plan };
        match resolve_and_rehearse(holdings, part, purpose, &control) {
            Ok(resolved) => good.push(resolved),
            Err(error) if error.kind() == ErrorKind::Interrupted => return Err(error),
            Err(error) if error.place().is_some_and(|own| own.starts_with("--batch")) => errors.push(error),
            Err(error) => errors.push(error.on_line(&place)),
        }
    }
    if good.is_empty() || (!errors.is_empty() && !keeps_going) {
        return Err(Error::all(errors));
    }
    check_outputs_together(&mut good)?;
    let mut first = good.remove(0);
    for problem in &errors {
        emit(JobEvent::Skipped { problem });
        first.skipped.push(problem.kind());
    }
    Ok(Resolved { later_parts: good, ..first })
}

fn refuse_flags_of_one_job(Submission { settings, ranks, .. }: &Submission) -> Result {
    let flag = match (ranks.count, &settings.run.report) {
        (2.., _) => "--num-gpus",
        (_, Some(_)) => "--report",
        _ => return Ok(()),
    };
    let error = Error::bad_input("it needs a batch whose lines all have the same LoRAs, preset and quality").at(flag);
    Err(error.remedy("leave it out, or split the batch"))
}

/// Resolves a part, and shows that it fits and that its weights suit it, which would otherwise be found hours later.
fn resolve_and_rehearse(
    holdings: &mut Holdings,
    part: Submission,
    purpose: Purpose,
    control: &Control,
) -> Result<Resolved> {
    let resolved = resolve::resolve(holdings, part, purpose, control.clone())?;
    resolved.rehearse(&resolved.job(resolved.starts_from_scratch(), false)?)?;
    Ok(resolved)
}

/// Tells each part of the others' outputs, so that none replaces another's files or LoRAs.
fn check_outputs_together(parts: &mut [Resolved]) -> Result {
    let takes = Vec::from_iter(parts.iter().map(|part| part.takes.clone()));
    for (index, part) in parts.iter_mut().enumerate() {
        for take in takes[..index].iter().chain(&takes[index + 1..]).flatten() {
            part.file_uses.add(&take.destinations).map_err(|error| take.blame(error))?;
        }
    }
    Ok(())
}

/// Runs every part on the leader, and then writes any contact sheet.
pub fn lead(
    mut first: Admitted,
    arena: &mut Option<Arena>,
    began: Instant,
    on_written: &mut dyn FnMut(&Path),
) -> Result<WallTime> {
    let (later_parts, control) = (std::mem::take(&mut first.resolved.later_parts), first.resolved.control.clone());
    let settings = first.resolved.submission.settings.clone();
    let sheet_file =
        settings.takes.sheet.as_deref().map(|path| OutputName::file("--sheet", path)?.begin()).transpose()?;
    let (mut sheet, mut seeds) = (Sheet::default(), Vec::new());
    let mut run = |mut admitted: Admitted, arena: &mut Option<Arena>, began: Instant| {
        let (mut own_seeds, flags) =
            (std::mem::take(&mut admitted.resolved.drawn_seeds), admitted.resolved.submission.flags_of_part());
        let result = leader::lead(admitted, &mut own_seeds, arena, began, &mut |take: &Take, path: &Path| {
            sheet.add(take, path, &flags);
            on_written(path);
        });
        seeds.push(own_seeds);
        result
    };

    let mut result = run(first, arena, began);
    for part in later_parts {
        if result.is_err() && (!settings.sampling.keep_going || control.check().is_err()) {
            break;
        }
        // Another preset has other kernels, which are compiled only for a new arena.
        *arena = None;
        let began = Instant::now();
        let own = admit(part, arena).and_then(|admitted| run(admitted, arena, began));
        result = match (result, own) {
            (Ok(mut time), Ok(own)) => {
                time.add(own);
                Ok(time)
            }
            (Err(earlier), Err(own)) => {
                emit(JobEvent::Skipped { problem: &earlier });
                Err(own)
            }
            (Err(error), Ok(_)) | (Ok(_), Err(error)) => Err(error),
        };
    }

    // After a failure, the sheet still shows the takes that were made.
    if let Some(file) = sheet_file.filter(|_| !sheet.is_empty() && control.check().is_ok()) {
        let written = sheet.write(file, &control.stop).map(|path| emit(JobEvent::SheetWritten { path: &path }));
        result = result.and_then(|time| written.map(|()| time));
    }
    if result.is_ok() {
        for own in &seeds {
            own.forget();
        }
    }
    result
}

fn admit(part: Resolved, arena: &mut Option<Arena>) -> Result<Admitted> {
    let admitted = Admitted::new(part, arena, false)?;
    let Admitted { resolved, job, .. } = &admitted;
    emit(JobEvent::PartBegan {
        flags: &resolved.submission.flags_of_part(),
        forecast: job.memory.forecast,
        numerics: &resolved.planners.numerics(&resolved.takes[0].shots[0]),
    });
    Ok(admitted)
}
