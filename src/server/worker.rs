//! Runs the queue's jobs, one at a time, on a thread that owns the engine.

use super::defaults::Defaults;
use super::options::Console;
use super::queue::{Next, Queue};
use super::record::Failure;
use super::refusal::code_of;
use super::video::Video;
use crate::engine::{Control, Engine};
use crate::error::{Error, ErrorKind, Result};
use crate::events::{Event, EventSink, JobEvent, StageProgress};
use crate::media::footage::{Filter, Picture};
use crate::request::Submission;
use crate::request::like::Like;
use crate::weights::Purpose;
use image::ExtendedColorType;
use image::codecs::jpeg::JpegEncoder;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

/// How often a job may start without finishing a pass. After that, it is taken to be what kills the server.
const FRUITLESS_STARTS_MAX: u32 = 16;
const PROGRESS_PERIOD: Duration = Duration::from_millis(500);
const THUMBNAIL_PIXELS_MAX: u32 = 640;
const PREVIEW_PIXELS_MAX: u32 = 1280;
const JPEG_QUALITY: u8 = 85;

pub struct Worker {
    thread: JoinHandle<Result>,
    held_budget_bytes: Arc<AtomicU64>,
}

/// What the worker's thread needs to run jobs.
struct Shop {
    queue: Arc<Queue>,
    defaults: Arc<Defaults>,
    console: Console,
    held_budget_bytes: Arc<AtomicU64>,
}

impl Worker {
    pub fn start(queue: Arc<Queue>, defaults: Arc<Defaults>, idle: Duration, console: Console) -> Result<Self> {
        // Planned times are for a GPU, so the CPU has no estimates until it has made a video.
        if defaults.has_gpu {
            queue.set_pace(1.0);
        }
        let held_budget_bytes = Arc::<AtomicU64>::default();
        let shop = Shop { queue, defaults, console, held_budget_bytes: held_budget_bytes.clone() };
        let thread = std::thread::Builder::new().name("h3run-worker".into()).spawn(move || shop.work(idle));
        Ok(Self { thread: thread.map_err(Error::no_thread)?, held_budget_bytes })
    }

    /// The budget of the engine while it holds an arena, and otherwise 0. A later job can take that arena over.
    pub fn held_budget_bytes(&self) -> Arc<AtomicU64> {
        self.held_budget_bytes.clone()
    }

    pub fn has_ended(&self) -> bool {
        self.thread.is_finished()
    }

    pub fn join(self) -> Result {
        self.thread.join().unwrap_or_else(|_| Err(Error::failed("the server's worker failed, which is a bug")))
    }
}

impl Shop {
    fn work(&self, idle: Duration) -> Result {
        let mut engine = None::<Engine>;
        loop {
            let (video, stop) = match self.queue.next(idle) {
                Next::Job(video, stop) => (video, stop),
                Next::Idle => {
                    if self.release(&mut engine) {
                        (self.console.log)("No job has come, so the memory is given back.");
                    }
                    continue;
                }
                Next::Closed => {
                    abandon(engine);
                    return Ok(());
                }
            };
            let own = engine.get_or_insert_with(Engine::keeping_weights);
            let result = catch_unwind(AssertUnwindSafe(|| self.run(own, &video, stop)));
            let result = result.unwrap_or_else(|_| Err(Error::failed("the job failed, which is a bug")));
            let has_failed = result.as_ref().is_err_and(|error| error.kind() != ErrorKind::Interrupted);
            self.end(&video, result);
            if has_failed && own.has_faulted() {
                abandon(engine);
                let error = Error::failed("the GPU has faulted, and only a new process can use it");
                return Err(error.remedy("start the server again, and it goes on with the next job"));
            }
            // What a failed job has left in the engine is not trusted.
            if has_failed {
                self.release(&mut engine);
            }
        }
    }

    /// Frees the arena and closes the checkpoints. Returns whether there were any.
    fn release(&self, engine: &mut Option<Engine>) -> bool {
        let was_held = engine.take().is_some();
        self.held_budget_bytes.store(0, SeqCst);
        was_held
    }

    fn run(&self, engine: &mut Engine, video: &Video, stop: Arc<AtomicBool>) -> Result {
        let (Video { folder, record, .. }, began) = (video, Instant::now());
        if record.fruitless_starts >= FRUITLESS_STARTS_MAX {
            return Err(Error::failed(format!(
                "the server has died {FRUITLESS_STARTS_MAX} times while it ran this job"
            )));
        }
        self.queue.set_fruitless_starts(record.number, record.fruitless_starts + 1)?;
        (self.console.log)(&format!("{}: begun", folder.id));
        let settings = self.defaults.settings_for(record.settings()?, folder, record.outcome.has_whole_latents);
        let shows_previews = !settings.sampling.no_preview;
        let submission = Submission { shows_previews, ..Submission::new(settings, Like::default(), Vec::new())? };

        let watcher = Arc::new(Watcher::new(self, video.clone()));
        let listening = Arc::downgrade(&watcher);
        // The reference is weak, so that events from a thread that outlives the job are dropped.
        let events = EventSink::new(move |event| listening.upgrade().map_or((), |watcher| watcher.hear(event)));
        let resolved = engine.resolve(submission, Purpose::Run, Control { events, stop })?;
        self.held_budget_bytes.store(resolved.planners.budget().bytes, SeqCst);
        let admitted = engine.admit(resolved)?;
        let time = engine.run(admitted, began, &mut |_| ())?;
        if !watcher.is_resumed.load(SeqCst) && record.outcome.planned_seconds > 0.0 {
            self.queue.set_pace(time.seconds / record.outcome.planned_seconds);
        }
        Ok(())
    }

    fn end(&self, video: &Video, result: Result) {
        let (id, number, log) = (&video.folder.id, video.record.number, self.console.log);
        let error = match result.and_then(|()| self.queue.finish(number, None)) {
            Ok(()) => return log(&format!("{id}: written to {}", self.queue.video_file(video).display())),
            Err(error) if error.kind() == ErrorKind::Interrupted && self.queue.is_closed() => {
                _ = self.queue.set_fruitless_starts(number, 0);
                return log(&format!("{id}: stopped; the next server goes on with it"));
            }
            Err(error) if error.kind() == ErrorKind::Interrupted => {
                log(&format!("{id}: cancelled"));
                error
            }
            Err(error) => {
                log(&format!("error: {id}: {error}"));
                error
            }
        };
        let message = self.defaults.with_plain_names(error.to_string(), &video.folder);
        if let Err(error) = self.queue.finish(number, Some(Failure { code: code_of(error.kind()).into(), message })) {
            log(&format!("error: {id}: {error}"));
        }
    }
}

fn abandon(engine: Option<Engine>) {
    if let Some(engine) = engine {
        engine.abandon();
    }
}

/// Follows a job's events, on whichever thread they come from. None comes from the hot path.
struct Watcher {
    queue: Arc<Queue>,
    console: Console,
    video: Video,
    began: Instant,
    /// When the clients were last told of progress, and after how many passes.
    last_told: Mutex<Option<(Instant, usize)>>,
    is_resumed: AtomicBool,
    has_made_pass: AtomicBool,
}

impl Watcher {
    fn new(Shop { queue, console, .. }: &Shop, video: Video) -> Self {
        Self {
            queue: queue.clone(),
            console: *console,
            video,
            began: Instant::now(),
            last_told: Mutex::default(),
            is_resumed: false.into(),
            has_made_pass: false.into(),
        }
    }

    fn hear(&self, event: Event) {
        let number = self.video.record.number;
        match event {
            Event::Job(JobEvent::StageAdvanced(now)) => return self.advance(now),
            Event::Job(JobEvent::StageEnded { .. }) => return,
            Event::Job(JobEvent::Previewed { passes_done, size, scaled, .. }) => {
                let size = shrunk(size, PREVIEW_PIXELS_MAX);
                let preview = jpeg(&Picture { size, rgb: scaled(size) }).map(|bytes| (passes_done, bytes.into()));
                return self.queue.change(number, |video| {
                    if let Some(running) = &mut video.running {
                        running.preview = preview;
                    }
                });
            }
            Event::Job(JobEvent::FirstFrame { size, rgb }) => {
                let picture =
                    Picture { size, rgb: rgb.into() }.resized(shrunk(size, THUMBNAIL_PIXELS_MAX), Filter::Bicubic);
                // A video is worth having without its thumbnail.
                _ = jpeg(&picture).map(|bytes| std::fs::write(self.video.folder.thumbnail(), bytes));
                return;
            }
            Event::Job(JobEvent::Resuming { passes_done, passes, .. }) => {
                self.is_resumed.store(true, SeqCst);
                return (self.console.log)(&format!(
                    "{}: Resuming after pass {passes_done} of {passes}",
                    self.video.folder.id
                ));
            }
            _ => {}
        }
        for line in (self.console.words)(event) {
            if line.starts_with("warning: ") {
                (self.console.log)(&format!("{}: {line}", self.video.folder.id));
            }
        }
    }

    fn advance(&self, now: StageProgress) {
        let mut last_told = self.last_told.lock().unwrap_or_else(PoisonError::into_inner);
        let has_made_pass = last_told.is_some_and(|(_, passes_done)| 0 < passes_done && passes_done < now.passes_done);
        if last_told
            .is_some_and(|(time, passes_done)| time.elapsed() < PROGRESS_PERIOD && passes_done == now.passes_done)
        {
            return;
        }
        *last_told = Some((Instant::now(), now.passes_done));
        if has_made_pass && !self.has_made_pass.swap(true, SeqCst) {
            _ = self.queue.set_fruitless_starts(self.video.record.number, 0);
        }
        let spent = self.began.elapsed().as_secs_f64();
        let percent = (99.0 * spent / (spent + now.take_left.as_secs_f64())) as u32;
        self.queue.change(self.video.record.number, |video| {
            if let Some(running) = &mut video.running {
                (running.stage, running.percent) = (Some(now), percent.max(running.percent));
            }
        });
    }
}

/// Scales a size down until its longer side is at most `pixels_max`.
fn shrunk(size: [u32; 2], pixels_max: u32) -> [u32; 2] {
    let longer = size[0].max(size[1]).max(pixels_max);
    size.map(|side| (side * pixels_max / longer).max(1))
}

fn jpeg(Picture { size: [width, height], rgb }: &Picture) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    JpegEncoder::new_with_quality(&mut bytes, JPEG_QUALITY)
        .encode(rgb, *width, *height, ExtendedColorType::Rgb8)
        .ok()?;
    Some(bytes)
}
