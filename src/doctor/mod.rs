//! `h3run doctor`: checks this machine, and needs no weights.

mod context;
mod disk;
mod files;
mod hashes;
mod kernels;
mod machine;
mod parts;
mod pipeline;
mod random;
mod report;
mod rows;
mod speed;
mod trial;
mod work;

use crate::error::{Error, Result};
use crate::pipeline::memory::Budget;
use crate::runtime::cuda::{self, Gpu};
use clap::ValueEnum;
use h3run_plan::{Bytes, FRAMES_MAX, FRAMES_PER_SECOND, Model, PASSES_MAX, Request, Schedule, round_frames};
use report::{Findings, Format, Outcome, Report};
use std::path::PathBuf;

/// What every comparison with the CPU says when it fails.
const DISTRUST: &str = "Videos from this GPU cannot be trusted. Report this as a bug, with all of this output.";

const FASTH3_SPARSITY: f64 = 0.9;
/// Enough for the process, the compiler and the CUDA context, and for operands of a few MiB.
const SMALL_CHECK_BYTES: Bytes = Bytes(1 << 30);

#[derive(clap::Args)]
pub struct Args {
    /// Also checks this model's parts, and its files by the hashes in the Hub's cache. Nothing is downloaded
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
    /// Of the request that is checked at full size and timed
    #[arg(long, value_name = "PIXELS", default_value_t = 1344)]
    width: u32,
    /// Likewise
    #[arg(long, value_name = "PIXELS", default_value_t = 768)]
    height: u32,
    /// Likewise
    #[arg(long, value_name = "N", default_value_t = 124)]
    num_frames: u32,
    /// Its length, in place of --num-frames
    #[arg(long, conflicts_with = "num_frames", value_parser = seconds)]
    seconds: Option<f64>,
    /// Its DiT passes. They scale the expected time, and do not make the doctor take longer
    #[arg(long, value_name = "N", default_value_t = 49)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(PASSES_MAX)))]
    passes: u32,
    /// Of its prompt
    #[arg(long, value_name = "N", default_value_t = 512)]
    tokens: u32,
    #[arg(long, value_enum, default_value = "text")]
    format: Format,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Check {
    Context,
    Parts,
    Files,
    Disk,
    Kernels,
    Pipeline,
    Rows,
    Speed,
}

fn seconds(text: &str) -> Result<f64, String> {
    let (min, max) = (0.01, f64::from(FRAMES_MAX / FRAMES_PER_SECOND));
    let seconds = text.trim().parse().ok().filter(|seconds| (min..=max).contains(seconds));
    seconds.ok_or_else(|| format!("give a number from {min} to {max}"))
}

pub fn run(args: &Args) -> Result {
    let (request, cap) = (args.request()?, args.memory);
    let listing = args.model_path.as_deref().map(files::list).transpose()?;
    let (model, found) = (Model::official(), Gpu::find());
    let mut report = Report::new(args.format);
    let gpu = found.as_ref().map_err(|_| "there is no usable GPU");

    // This is measured first and reported later, because the next two checks make the context.
    let context = args.unless_skipped(Check::Context, gpu, |gpu| context::measure(gpu, cap));
    report.add("software", Ok(Outcome::Found(machine::software(&found, args.require_gpu))))?;
    report.add("memory", machine::memory(gpu.ok(), cap, &model, &request).map(Outcome::Found))?;
    let ready =
        gpu.and_then(|gpu| if report.has_failed("software") { Err("the software is not complete") } else { Ok(gpu) });
    report.add("context", args.unless_skipped(Check::Context, ready, |_| context))?;

    let listed = listing.as_ref().ok_or("there is no --model-path");
    report
        .add("parts", args.unless_skipped(Check::Parts, listed, |listing| Ok(Outcome::Found(parts::check(listing)))))?;
    report.add("files", args.unless_skipped(Check::Files, listed, files::check))?;
    let disk = args.unless_skipped(Check::Disk, Ok(listing.as_ref()), |listing| disk::measure(listing, args.read));
    let disk_bytes_per_second = report.add("disk", disk)?.map(|disk| disk.bytes_per_second);

    // A wrong result leaves the GPU usable, but after a kernel faults, every later CUDA call of the process fails.
    let has_faulted = "a kernel faulted in an earlier check, and CUDA cannot go on; name that check in --skip";
    let usable = || ready.and_then(|gpu| if cuda::context::is_usable(gpu) { Ok(gpu) } else { Err(has_faulted) });
    report.add("kernels", args.unless_skipped(Check::Kernels, usable(), |gpu| kernels::check(gpu, cap)))?;
    let check = |gpu| Outcome::unless_too_large(pipeline::check(gpu, cap));
    report.add("pipeline", args.unless_skipped(Check::Pipeline, usable(), check))?;
    let check = |gpu| Outcome::unless_too_large(rows::check(gpu, cap, &model, &request));
    report.add("rows", args.unless_skipped(Check::Rows, usable(), check))?;

    let has_wrong_results = ["kernels", "pipeline", "rows"].iter().any(|name| report.has_failed(name));
    let measure = |gpu| {
        let mut speed = speed::measure(gpu, cap, &model, &request, disk_bytes_per_second)?;
        speed.has_wrong_results |= has_wrong_results;
        Ok(Outcome::Found(speed))
    };
    report.add("speed", args.unless_skipped(Check::Speed, usable(), measure))?;
    report.finish()
}

/// Why a check with small operands cannot run, if there is too little memory even for that.
fn lack_of_memory(gpu: &Gpu, cap: Option<Bytes>) -> Result<Option<String>> {
    let budget = Budget::available(Some(gpu))?.capped(cap);
    Ok((budget.bytes < SMALL_CHECK_BYTES.0).then(|| format!("it needs {SMALL_CHECK_BYTES}, and there is {budget}")))
}

impl Args {
    fn request(&self) -> Result<Request> {
        let Self { width, height, num_frames, seconds, passes, tokens, .. } = *self;
        // Only the number of passes matters here, so the schedule has no shift.
        let schedule =
            Schedule::even(passes, [1.0; 2]).map_err(|problem| Error::bad_input(format!("--passes: {problem}")))?;
        let frames = seconds.map_or(num_frames, |seconds| (seconds * f64::from(FRAMES_PER_SECOND)).round() as u32);
        let frames = if frames > FRAMES_MAX { frames } else { round_frames(frames) };
        let request = Request { width, height, frames, tokens, schedule, conditions: Default::default() };
        request.check().map_err(Error::bad_input)?;
        Ok(request)
    }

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
