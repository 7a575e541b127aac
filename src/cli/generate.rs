//! Generating a video: every check first, then the one allocation, then the run.

use super::args::{DemoArgs, GenerateArgs, IoChoice, ScheduleArgs, SizeArgs, WeightArgs};
use super::progress::Progress;
use super::report::{PeakMeter, Report};
use super::setup::{self, Defaults, EnvelopeFile, Machine, Shape};
use super::{print, say, weights};
use crate::checkpoint::{Checkpoint, Purpose, tiny};
use crate::conditions::present;
use crate::cuda::Gpu;
use crate::error::{Error, Result};
use crate::executor::{Job, execute};
use crate::inputs::{Inputs, Tables};
use crate::output::{Outputs, PendingFile};
use crate::planning::system::HostMemory;
use crate::planning::{Budget, Plan, Planner};
use crate::reader::{Files, Io, Weights};
use signal_hook::consts::{SIGINT, SIGTERM};

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

pub fn demo(DemoArgs { keep_model, run }: DemoArgs) -> Result {
    let failed = |error| Error::Failed(format!("cannot write the demo's model: {error}"));
    let scratch = tempfile::tempdir().map_err(failed)?;
    let folder = keep_model.unwrap_or_else(|| scratch.path().into());
    if folder.read_dir().is_ok_and(|mut entries| entries.next().is_some()) {
        return Err(Error::BadInput(format!(
            "--keep-model {}: the folder is not empty; name a new one",
            folder.display()
        )));
    }
    tiny::write(&folder, &tiny::model()).map_err(failed)?;
    say("This demo runs the whole pipeline on a tiny model with random weights, so its picture and sound are noise.");
    generate(&GenerateArgs {
        weights: WeightArgs { model_path: Some(folder), ..WeightArgs::default() },
        prompt: Some("A robotic arm pours liquid into a glass.".into()),
        size: SizeArgs { width: Some(96), height: Some(64), num_frames: Some(107), ..SizeArgs::default() },
        schedule: ScheduleArgs { passes: Some(2), ..ScheduleArgs::default() },
        run,
        ..GenerateArgs::default()
    })
}

pub fn generate(args: &GenerateArgs) -> Result {
    let (began, run) = (Instant::now(), &args.run);
    let missing = || Error::BadInput("there is no prompt; give --prompt or --prompt-file".into());
    let prompt = setup::prompt(args)?.ok_or_else(missing)?;
    let shape = Shape::new(args, Defaults::USUAL)?;
    let envelope = run.plan.as_deref().map(EnvelopeFile::read).transpose()?;
    let checkpoint = Checkpoint::open(weights::choice(&args.weights)?, &shape.conditions(), Purpose::Run)?;
    setup::say_choices(&checkpoint);
    let (config, model) = (&checkpoint.config, &checkpoint.config.model);

    let mut meter = PeakMeter::start()?;
    let machine = Machine::find(EnvelopeFile::device_choice(envelope.as_ref(), run.device)?, model);
    if let Machine::NoGpu(reason) = machine {
        let remedy = "install the driver, or give --device cpu, where a pass of the full model takes hours";
        return Err(Error::BadInput(format!("--device: there is no usable GPU, since {reason}; {remedy}")));
    }
    let (token_ids, conditions) = present(&checkpoint.tokenizer()?, &prompt, shape.conditions())?;
    let request = shape.request(token_ids.len(), conditions, &checkpoint.recipe)?;
    let target = weights::target(run, &machine)?;

    let layout = envelope.as_ref().map(|file| file.place(model, target)).transpose()?;
    let budget = Budget::available(machine.gpu())?.capped(run.memory);
    let envelope = run.plan.as_deref().zip(layout.as_ref());
    let planner = Planner { model, target, budget: &budget, envelope };
    let program = planner.trace(&request);
    let plan = planner.plan(&program, &request)?;
    say(format_args!("Memory forecast: {}, of a budget of {budget}", plan.forecast));
    say(format_args!("Plan: {}\nRequest: {}", plan.origin, setup::describe(&request, &machine)));
    weights::say_arithmetic(&checkpoint, target, &program);
    say(format_args!("Video sigmas: {:.4?}", request.schedule.video_sigmas()));
    say(format_args!("Audio sigmas: {:.4?}", request.schedule.audio_sigmas()));

    let stop = stop_on_signals()?;
    let video = PendingFile::video(&run.output)?;
    let optional = |flag, path: &Option<_>| path.as_deref().map(|path| PendingFile::replacing(flag, path)).transpose();
    let (dump, report) = (optional("--dump", &run.dump)?, optional("--report", &run.report)?);
    refuse_collisions(&Vec::from_iter([&video].into_iter().chain(&dump).chain(&report)))?;
    let mut tables = Tables::new();
    (0..).zip(shape.sources).try_for_each(|(item, source)| source.load(item, &mut tables, &stop))?;
    let weights = checkpoint.locate(&program.groups, &[&token_ids], &stop)?;
    // A download can take hours, so the memory is looked at again.
    Budget::confirm_available(machine.gpu(), plan.forecast.arena_bytes + plan.forecast.staging_bytes)?;

    meter.sample(machine.gpu());
    let progress = Progress::new(&program);
    let job = Job {
        bound: &plan.bound,
        residency: &plan.residency,
        inputs: &Inputs::new(&program, config, &request, args.seed, tables),
        source: &Files::open(&weights.files, choose_io(run.io, machine.gpu(), &plan, &weights)?)?,
        weights: &weights,
        gpu: machine.gpu(),
        observer: &progress,
        stop: &stop,
    };
    let mut outputs = Outputs::new(video, dump, model, &request, &token_ids)?;
    let timings = progress.show_during(|| meter.sample(machine.gpu()), || execute(&job, &mut outputs))?;
    let path = outputs.finish()?;
    let seconds = began.elapsed().as_secs_f64();
    print(format_args!("Output written to: {}\nGeneration time: {seconds:.2}s", path.display()))?;
    report.map_or(Ok(()), |file| Report::new(&plan, &machine, &meter, timings, seconds).write(file))
}

/// The first signal asks for a clean stop, which removes unfinished files. A second one ends the process at once.
fn stop_on_signals() -> Result<Arc<AtomicBool>> {
    let stop = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register_conditional_shutdown(signal, Error::Interrupted.exit_status().into(), stop.clone())
            .and_then(|_| signal_hook::flag::register(signal, stop.clone()))
            .map_err(|error| Error::Failed(format!("cannot handle signals: {error}")))?;
    }
    Ok(stop)
}

fn refuse_collisions(files: &[&PendingFile]) -> Result {
    if (1..files.len()).any(|count| files[..count].iter().any(|file| file.collides_with(files[count]))) {
        return Err(Error::BadInput(
            "two of --output, --dump and --report name the same file; give each its own".into(),
        ));
    }
    Ok(())
}

/// `auto` uses the page cache only beside a GPU with memory of its own, and only if all the weights fit in it.
fn choose_io(choice: IoChoice, gpu: Option<&Gpu>, plan: &Plan, weights: &Weights) -> Result<Io> {
    let weight_bytes: u64 = weights.groups.iter().flatten().map(|piece| piece.bytes as u64).sum();
    let cache_holds_all = weight_bytes + plan.forecast.allowance_bytes < HostMemory::read()?.available_bytes;
    Ok(match choice {
        IoChoice::Mapped => Io::Mapped,
        IoChoice::Auto if gpu.is_some_and(|gpu| !gpu.is_unified) && cache_holds_all => Io::Mapped,
        IoChoice::Auto | IoChoice::Direct => Io::Direct,
    })
}
