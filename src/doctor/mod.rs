//! `h3run doctor`: checks this machine, and needs no weights.

mod context;
mod disk;
mod files;
mod hashes;
mod kernels;
mod link;
mod machine;
mod parts;
mod report;
mod rows;
mod speed;
mod staging;
mod trial;
mod whole_run;
mod work;

pub use report::{Section, Status, names_with, verdict};

use crate::error::Result;
use crate::memory::Budget;
use crate::request::RankOptions;
use crate::runtime::cuda::{self, Compilation, Families, Gpu, Images};
use clap::ValueEnum;
use h3run_plan::{Bytes, Model, Request};
use report::{Findings, Outcome, Sections};
use std::path::PathBuf;

/// The memory of a small check: the process, the compiler, the CUDA context, and operands of a few MiB.
const SMALL_CHECK_BYTES: Bytes = Bytes(1 << 30);

pub struct DoctorOptions {
    pub model_path: Option<PathBuf>,
    pub skip: Vec<Check>,
    pub requires_gpu: bool,
    pub kernels: KernelChoice,
    pub memory: Option<Bytes>,
    /// How much to read from the disk.
    pub read: Bytes,
    /// The request that is checked at full size and timed.
    pub request: Request,
    pub ranks: RankOptions,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Check {
    Context,
    Link,
    Parts,
    Files,
    Disk,
    Kernels,
    Pipeline,
    Rows,
    Speed,
}

/// Which of the tensor-core kernels are checked and timed.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum KernelChoice {
    /// Those that a run on this GPU uses
    Auto,
    /// Those that a Spark uses, also on Hopper
    MmaSync,
}

/// Calls `on_added` after each check.
pub fn run(options: &DoctorOptions, on_added: &mut dyn FnMut(&Section) -> Result) -> Result<Vec<Section>> {
    let (request, cap) = (&options.request, options.memory);
    let listing = match &options.model_path {
        Some(path) => Some(files::list(path)?),
        None => None,
    };
    let meeting = options.ranks.meeting()?;
    let (model, mut found) = (Model::official(), Gpu::find(options.ranks.local_rank()));
    let mut has_own_kernels = true;
    if let Ok(gpu) = &mut found
        && options.kernels == KernelChoice::MmaSync
    {
        (has_own_kernels, gpu.uses_wgmma) = (!gpu.uses_wgmma, false);
    }
    let mut report = Sections { all: Vec::new(), on_added };
    let gpu = found.as_ref().map_err(|_| "there is no usable GPU");

    // This is measured first and reported later, because the next two checks make the context.
    let context = options.unless_skipped(Check::Context, gpu, |gpu| with_all_kernels(gpu, cap, context::measure));
    report.add("software", Ok(Outcome::Found(machine::software(&found, options.requires_gpu || meeting.is_some()))))?;
    report.add("memory", machine::memory(gpu.ok(), cap, &model, request).map(Outcome::Found))?;
    let ready =
        gpu.and_then(|gpu| if report.has_failed("software") { Err("the software is not complete") } else { Ok(gpu) });
    report.add("context", options.unless_skipped(Check::Context, ready, |_| context))?;
    // The link comes before the long checks, so that no rank has to wait for another's.
    if let Some(meeting) = &meeting {
        report.add(
            "link",
            options.unless_skipped(Check::Link, ready, |gpu| link::measure(gpu, meeting).map(Outcome::Found)),
        )?;
    }

    let listed = listing.as_ref().ok_or("there is no --model-path");
    report.add(
        "parts",
        options.unless_skipped(Check::Parts, listed, |listing| Ok(Outcome::Found(parts::check(listing)))),
    )?;
    report.add("files", options.unless_skipped(Check::Files, listed, files::check))?;
    let disk =
        options.unless_skipped(Check::Disk, Ok(listing.as_ref()), |listing| disk::measure(listing, options.read));
    let disk_bytes_per_second = report.add("disk", disk)?.map(|disk| disk.bytes_per_second);

    // A wrong result leaves the GPU usable, but after a kernel faults, every later CUDA call of the process fails.
    let has_faulted = "a kernel faulted in an earlier check, and CUDA cannot go on; name that check in --skip";
    let usable = || ready.and_then(|gpu| if cuda::context::is_usable(gpu) { Ok(gpu) } else { Err(has_faulted) });
    let check = |gpu| with_all_kernels(gpu, cap, kernels::check);
    report.add("kernels", options.unless_skipped(Check::Kernels, usable(), check))?;
    let check = |gpu| Outcome::unless_too_large(whole_run::check(gpu, cap));
    report.add("pipeline", options.unless_skipped(Check::Pipeline, usable(), check))?;
    let check = |gpu| Outcome::unless_too_large(rows::check(gpu, cap, &model, request));
    report.add("rows", options.unless_skipped(Check::Rows, usable(), check))?;

    let has_wrong_results = ["kernels", "pipeline", "rows"].iter().any(|name| report.has_failed(name));
    let measure = |gpu| {
        let mut speed = speed::measure(gpu, cap, &model, request, disk_bytes_per_second)?;
        speed.has_wrong_results |= has_wrong_results;
        if !speed.has_wrong_results && has_own_kernels {
            // If the cache cannot be written, `plan` says that it uses GB10's rates.
            _ = speed.rates(disk_bytes_per_second).save_for(gpu);
        }
        Ok(Outcome::Found(speed))
    };
    report.add("speed", options.unless_skipped(Check::Speed, usable(), measure))?;
    Ok(report.all)
}

/// Why a check with small operands cannot run, if there is too little memory even for that.
fn lack_of_memory(gpu: &Gpu, cap: Option<Bytes>) -> Result<Option<String>> {
    let budget = Budget::available(Some(gpu))?.capped(cap);
    Ok((budget.bytes < SMALL_CHECK_BYTES.0).then(|| format!("it needs {SMALL_CHECK_BYTES}, and there is {budget}")))
}

/// Runs a check with small operands on every kernel that the GPU has, unless there is too little memory for it.
fn with_all_kernels<T>(gpu: &Gpu, cap: Option<Bytes>, check: fn(&Gpu, &Images) -> Result<T>) -> Result<Outcome<T>> {
    if let Some(reason) = lack_of_memory(gpu, cap)? {
        return Ok(Outcome::Skipped(reason));
    }
    let images = Compilation::start(gpu, Families::all(gpu), SMALL_CHECK_BYTES.0 / 2)?.finish()?;
    check(gpu, &images).map(Outcome::Found)
}

impl DoctorOptions {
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
