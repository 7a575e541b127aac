//! Plans what clients submit, on a thread of its own, so that a job which cannot be made is refused at once.

use super::defaults::Defaults;
use super::folder::JobFolder;
use super::options::Console;
use super::order::Order;
use super::record::Outcome;
use super::refusal::{Answer, Refusal};
use crate::engine::{Control, Engine, Resolved};
use crate::error::{Error, Result};
use crate::events::EventSink;
use crate::job::PlannedSeconds;
use crate::job::estimate::Rates;
use crate::prompt_help::{skeleton, slips};
use crate::request::like::Like;
use crate::request::settings::Settings;
use crate::request::settings::values::Seed;
use crate::request::{Submission, Timeline};
use crate::store::files::last_name;
use crate::weights::Purpose;
use h3run_plan::{Bytes, FRAMES_PER_SECOND, OVERLAP_FRAMES};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use tokio::sync::oneshot;

pub struct Planner(mpsc::Sender<(Order, Arc<JobFolder>, oneshot::Sender<Answer<Plan>>)>);

pub struct Plan {
    /// The order's settings, with no seed.
    pub settings: Settings,
    /// The seeds, each of which becomes a job.
    pub seeds: Vec<u64>,
    pub outcome: Outcome,
    /// Whether the request or its source gives a prompt. Only a plan can do without.
    pub has_prompt: bool,
    pub passes: u32,
    pub arithmetic: String,
    pub memory_bytes: u64,
    /// The prompt in the structure that H3 expects, with places to fill in.
    pub skeleton: String,
}

impl Planner {
    /// Starts the thread. `held_budget_bytes` is the worker's budget while it holds an arena, and otherwise 0.
    pub fn start(defaults: Arc<Defaults>, held_budget_bytes: Arc<AtomicU64>, console: Console) -> Result<Self> {
        let (sender, orders) = mpsc::channel::<(Order, Arc<JobFolder>, oneshot::Sender<Answer<Plan>>)>();
        let work = move || {
            // One engine serves all plans and keeps the weights' files open, since opening a LoRA can read a gigabyte.
            let mut engine = Engine::default();
            for (order, folder, reply) in orders {
                let budget = Some(Bytes(held_budget_bytes.load(SeqCst))).filter(|budget| budget.0 > 0);
                let plan =
                    catch_unwind(AssertUnwindSafe(|| plan(&mut engine, order, &folder, &defaults, budget, console)));
                let plan = plan.unwrap_or_else(|_| Err(Error::failed("planning failed, which is a bug")));
                let plan = plan.map_err(|error| {
                    Refusal::from(error).with_message(|text| defaults.with_plain_names(text, &folder))
                });
                drop(folder);
                // The client may have gone away.
                _ = reply.send(plan);
            }
        };
        std::thread::Builder::new().name("h3run-planner".into()).spawn(work).map_err(Error::no_thread)?;
        Ok(Self(sender))
    }

    pub async fn plan(&self, order: Order, folder: Arc<JobFolder>) -> Answer<Plan> {
        let (reply, plan) = oneshot::channel();
        _ = self.0.send((order, folder, reply));
        plan.await.map_err(|_| Refusal::busy("the server is stopping"))?
    }
}

fn plan(
    engine: &mut Engine,
    order: Order,
    folder: &JobFolder,
    defaults: &Defaults,
    budget: Option<Bytes>,
    console: Console,
) -> Result<Plan> {
    let Order { mut settings, added_frames, earlier_frames, .. } = order;
    let lines = Arc::new(Mutex::new(Vec::new()));
    let heard = lines.clone();
    let events = EventSink::new(move |event| {
        heard.lock().unwrap_or_else(PoisonError::into_inner).extend((console.words)(event))
    });
    let submit = |settings: &Settings| {
        let mut all = defaults.settings_for(settings.clone(), folder, false);
        all.run.preferences.memory = budget.or(all.run.preferences.memory);
        Submission::new(all, Like::default(), Vec::new())
    };
    let seeds = submit(&settings)?.specs.swap_remove(0)?.seeds;
    (settings.shot.seed, settings.takes.seeds) = (Some(Seed::Number(seeds[0])), Vec::new());
    let resolved = engine.resolve(submit(&settings)?, Purpose::Plan, Control { events, ..Control::default() })?;
    let job = resolved.job(resolved.starts_from_scratch(), true)?;
    resolved.rehearse(&job)?;

    let (timeline, shot) = (&resolved.takes[0].timeline, &resolved.takes[0].shots[0]);
    if let Some(added_frames) = added_frames {
        let earlier_frames = earlier_frames.unwrap_or(timeline.frames() + OVERLAP_FRAMES - shot.request.frames);
        settings.run.framing.trim = Some(f64::from(earlier_frames + added_frames) / f64::from(FRAMES_PER_SECOND));
    }
    let (size, frames) = timeline.framed(settings.run.framing)?;
    let lines = std::mem::take(&mut *lines.lock().unwrap_or_else(PoisonError::into_inner));
    let mut warnings = Vec::from_iter(lines.iter().filter_map(|line| line.strip_prefix("warning: ")).map(String::from));
    let (setup, prompt) = (&shot.setup, shot.setup.spec.prompt.as_deref());
    for own in &timeline.setups {
        for slip in own.spec.prompt.iter().flat_map(|prompt| slips(prompt, &own.size)) {
            if !warnings.contains(&slip) {
                warnings.push(slip);
            }
        }
    }
    let warnings = warnings.into_iter().map(|warning| defaults.with_plain_names(warning, folder)).collect();
    let names = Vec::from_iter(setup.files.iter().map(|file| last_name(&file.path)));
    let planned_seconds = PlannedSeconds::sum(&job.seconds(&rates_of(&resolved))).total();
    let last_prompt = timeline.source_shots.last().map(|last| &last.prompt[..]).or(prompt);
    Ok(Plan {
        outcome: Outcome {
            size,
            frames,
            earlier_frames,
            last_prompt: last_prompt.filter(|_| settings.shot.prompt.is_none()).map(String::from),
            has_whole_latents: has_whole_latents(timeline),
            planned_seconds,
            warnings,
        },
        has_prompt: prompt.is_some(),
        passes: shot.passes(),
        arithmetic: resolved.planners.numerics(shot).to_string(),
        memory_bytes: job.memory.forecast.total_bytes(),
        skeleton: skeleton(&setup.size, &names, timeline.earlier.is_some(), prompt),
        settings,
        seeds,
    })
}

fn rates_of(resolved: &Resolved) -> Rates {
    resolved.machine.gpu().and_then(Rates::measured_on).unwrap_or_default()
}

fn has_whole_latents(timeline: &Timeline) -> bool {
    let has_own_sound = timeline.soundtrack.is_none() && timeline.music.is_none();
    has_own_sound && timeline.recordings().all(|recording| recording.latents().is_some())
}
