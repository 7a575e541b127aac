//! Every job that the server knows, in memory and on disk.
//!
//! A job is accepted by writing its record, finished by renaming its video into the output folder, and deleted by
//! removing the record. Each of those is atomic, so a kill can lose no job and repeat none.

use super::folder::{ID_START, InputRoom, JobFolder};
use super::options::ServerOptions;
use super::record::{FORMAT_VERSION, Failure, JobRecord, Outcome, now, sync_folder};
use super::refusal::{Answer, Refusal};
use super::video::{Running, Video};
use crate::error::{Error, Result};
use crate::store::files::last_name;
use crate::store::files::own_names::STATE_ENDING;
use axum::http::StatusCode;
use serde_json::{Value, json};
use std::collections::{BTreeMap, VecDeque};
use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use tokio::sync::broadcast;

const FOLDER: &str = "h3run-queue";
/// The most events that a client may fall behind. Its stream then ends, and it must ask for the list again.
const EVENTS_MAX: usize = 256;
const DELETED_MAX: usize = 100;

pub struct Queue {
    output: PathBuf,
    folder: PathBuf,
    room: Arc<InputRoom>,
    length_max: usize,
    /// The jobs in memory. This lock is never held during a write, so no answer waits for the disk.
    state: Mutex<State>,
    /// The lock that makes a write and its change of `state` one step. It is taken before `state`.
    disk: Mutex<()>,
    has_work: Condvar,
    events: broadcast::Sender<Change>,
    _lock: File,
}

/// The name and the data of an event.
pub type Change = (&'static str, Arc<str>);

#[derive(Default)]
struct State {
    /// The jobs, by their numbers.
    videos: BTreeMap<u64, Video>,
    last_number: u64,
    /// The ids and the numbers of the jobs that were deleted last, newest first.
    deleted: VecDeque<(String, u64)>,
    /// The running job, and the flag that stops it.
    running: Option<(u64, Arc<AtomicBool>)>,
    /// The ratio of the latest job's real time to its planned time.
    pace: Option<f64>,
    is_closed: bool,
}

pub struct NewJob {
    pub folder: Arc<JobFolder>,
    pub flags: Vec<String>,
    pub outcome: Outcome,
    pub remixed_from: Option<String>,
}

pub enum Next {
    Job(Video, Arc<AtomicBool>),
    Idle,
    Closed,
}

impl Queue {
    pub fn open(output: &Path, options: &ServerOptions) -> Result<Self> {
        let unusable = |cause| {
            Error::bad_file(output, "the server cannot use it")
                .at("--output")
                .caused_by(cause)
                .remedy("give a folder that can be written")
        };
        let output = std::path::absolute(output).map_err(unusable)?;
        let folder = output.join(FOLDER);
        fs::create_dir_all(&output)
            .and_then(|()| DirBuilder::new().recursive(true).mode(0o700).create(&folder))
            .map_err(unusable)?;
        let _lock = File::create(folder.join("lock")).map_err(unusable)?;
        if _lock.try_lock().is_err() {
            return Err(Error::bad_file(&output, "another server is using it")
                .at("--output")
                .remedy("give another folder"));
        }
        let (file_bytes_max, total_bytes_max) = (options.upload_size.0, options.upload_total.0);
        let queue = Self {
            room: Arc::new(InputRoom { file_bytes_max, total_bytes_max, used_bytes: 0.into() }),
            length_max: options.queue_length as usize,
            state: Mutex::default(),
            disk: Mutex::default(),
            has_work: Condvar::new(),
            events: broadcast::Sender::new(EVENTS_MAX),
            output,
            folder,
            _lock,
        };
        for entry in queue.folder.read_dir().map_err(unusable)? {
            let path = entry.map_err(unusable)?.path();
            if last_name(&path).starts_with(ID_START) {
                queue.load(JobFolder::open(path, &queue.room))?;
            }
        }
        Ok(queue)
    }

    fn load(&self, folder: JobFolder) -> Result {
        if !folder.record().exists() {
            return Ok(());
        }
        let video = Video { record: JobRecord::read(&folder.record())?.into(), folder: folder.into(), running: None };
        let (number, file) = (video.record.number, self.video_file(&video));
        // The MP4 was removed by hand, or the server was killed halfway through deleting the job.
        if video.is_completed() && !file.exists() {
            return fs::remove_file(video.folder.record()).map_err(Error::failed);
        }
        let is_made = video.record.is_unfinished() && (file.exists() || video.folder.new_video().exists());
        let mut state = self.state();
        state.last_number = number.max(state.last_number);
        state.videos.insert(number, video);
        drop(state);
        if is_made { self.finish(number, None) } else { Ok(()) }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn disk(&self) -> MutexGuard<'_, ()> {
        self.disk.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn new_folder(&self) -> Answer<JobFolder> {
        JobFolder::create(&self.folder, &self.room)
    }

    pub fn video_file(&self, video: &Video) -> PathBuf {
        self.output.join(format!("{}.mp4", video.folder.id))
    }

    pub fn find(&self, id: &str) -> Answer<Video> {
        let video = self.state().videos.values().rfind(|video| video.folder.id == id).cloned();
        video.ok_or_else(|| Refusal::not_found(format!("there is no video {id:?}")))
    }

    /// The number of a video, even a recently deleted one, so that a client can delete as it pages through the list.
    pub fn number_of(&self, id: &str) -> Answer<u64> {
        let deleted = self.state().deleted.iter().find(|(own, _)| own == id).map(|&(_, number)| number);
        deleted.map_or_else(|| Ok(self.find(id)?.record.number), Ok)
    }

    /// Up to `count` videos that follow the one numbered `after`.
    pub fn page(&self, after: Option<u64>, is_newest_first: bool, count: usize) -> Vec<Video> {
        let state = self.state();
        if is_newest_first {
            state.videos.range(..after.unwrap_or(u64::MAX)).rev().take(count).map(|(_, video)| video.clone()).collect()
        } else {
            state
                .videos
                .range(after.map_or(0, |number| number + 1)..)
                .take(count)
                .map(|(_, video)| video.clone())
                .collect()
        }
    }

    pub fn to_json(&self, video: &Video) -> Value {
        video.to_json(self.pace())
    }

    pub fn pace(&self) -> Option<f64> {
        self.state().pace
    }

    pub fn set_pace(&self, pace: f64) {
        self.state().pace = Some(pace);
    }

    pub fn subscribe(&self) -> broadcast::Receiver<Change> {
        self.events.subscribe()
    }

    /// Refuses if the queue has no room for `count` more jobs.
    pub fn check_room(&self, count: usize) -> Answer<()> {
        let waiting = self.state().videos.values().filter(|video| video.record.is_unfinished()).count();
        if waiting + count <= self.length_max {
            return Ok(());
        }
        let message = format!("the queue has {waiting} of its {} jobs; wait, or raise --queue-length", self.length_max);
        Err(Refusal::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", message))
    }

    /// Accepts all the jobs or none.
    pub fn add(&self, jobs: Vec<NewJob>) -> Answer<Vec<Video>> {
        jobs.iter().try_for_each(|job| job.folder.sync())?;
        let (_disk, mut videos) = (self.disk(), Vec::<Video>::new());
        self.check_room(jobs.len())?;
        let first_number = self.state().last_number + 1;
        for (number, NewJob { folder, flags, outcome, remixed_from }) in (first_number..).zip(jobs) {
            let record = Arc::new(JobRecord {
                version: FORMAT_VERSION,
                number,
                created_at: now(),
                completed_at: None,
                flags,
                remixed_from,
                outcome,
                failure: None,
                fruitless_starts: 0,
            });
            let written = record.write(&folder.record());
            videos.push(Video { folder, record, running: None });
            if let Err(error) = written {
                videos.iter().for_each(|video| _ = fs::remove_file(video.folder.record()));
                return Err(error.into());
            }
        }
        let mut state = self.state();
        for video in &videos {
            state.last_number = video.record.number;
            state.videos.insert(video.record.number, video.clone());
            self.announce("video", &video.to_json(state.pace));
        }
        self.has_work.notify_all();
        Ok(videos)
    }

    /// Removes a job and its video, and stops it if it is running. The last user of its folder removes that.
    pub fn delete(&self, id: &str) -> Answer<()> {
        let (_disk, video) = (self.disk(), self.find(id)?);
        let file = self.video_file(&video);
        if file.exists() {
            fs::remove_file(file).map_err(Refusal::of_disk)?;
        }
        fs::remove_file(video.folder.record()).map_err(Refusal::of_disk)?;
        let mut state = self.state();
        state.videos.remove(&video.record.number);
        state.deleted.push_front((id.into(), video.record.number));
        state.deleted.truncate(DELETED_MAX);
        if let Some((_, stop)) = state.running.as_ref().filter(|(number, _)| *number == video.record.number) {
            stop.store(true, SeqCst);
        }
        drop(state);
        self.announce("deleted", &json!({ "id": id }));
        Ok(sync_folder(&video.folder.path)?)
    }

    /// Waits for the oldest unfinished job, for at most `patience`, and marks it as running.
    pub fn next(&self, patience: Duration) -> Next {
        let first = |state: &State| state.videos.values().find(|video| video.record.is_unfinished()).cloned();
        let waited = self
            .has_work
            .wait_timeout_while(self.state(), patience, |state| !state.is_closed && first(state).is_none());
        let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        match first(&state) {
            _ if state.is_closed => Next::Closed,
            None => Next::Idle,
            Some(video) => {
                let stop = Arc::<AtomicBool>::default();
                state.running = Some((video.record.number, stop.clone()));
                drop(state);
                self.change(video.record.number, |video| video.running = Some(Running::default()));
                Next::Job(video, stop)
            }
        }
    }

    /// Stops the running job, which stays in the queue, and starts no other.
    pub fn close(&self) {
        let mut state = self.state();
        state.is_closed = true;
        if let Some((_, stop)) = &state.running {
            stop.store(true, SeqCst);
        }
        self.has_work.notify_all();
    }

    pub fn is_closed(&self) -> bool {
        self.state().is_closed
    }

    /// Changes a job in memory, if it is still there, and tells the clients.
    pub fn change(&self, number: u64, change: impl FnOnce(&mut Video)) {
        let state = &mut *self.state();
        if let Some(video) = state.videos.get_mut(&number) {
            change(video);
            self.announce("video", &video.to_json(state.pace));
        }
    }

    pub fn set_fruitless_starts(&self, number: u64, fruitless_starts: u32) -> Result {
        let _disk = self.disk();
        let Some(video) = self.state().videos.get(&number).cloned() else { return Ok(()) };
        let record = JobRecord { fruitless_starts, ..JobRecord::clone(&video.record) };
        record.write(&video.folder.record())?;
        self.state().videos.entry(number).and_modify(|video| video.record = record.into());
        Ok(())
    }

    /// Ends a job, unless it has been deleted. Without a `failure`, its video moves to the output folder.
    pub fn finish(&self, number: u64, failure: Option<Failure>) -> Result {
        let _disk = self.disk();
        let Some(video) = self.state().videos.get(&number).cloned() else { return Ok(()) };
        if failure.is_none() && video.folder.new_video().exists() {
            let renamed = fs::rename(video.folder.new_video(), self.video_file(&video));
            renamed.map_err(|cause| {
                Error::failed("the video cannot be moved").at(self.output.display()).caused_by(cause)
            })?;
            sync_folder(&self.output)?;
        }
        for path in video.folder.path.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()) {
            // These are the state and the unfinished files of a run that failed or was killed.
            if path.extension() == Some(STATE_ENDING.as_ref()) || last_name(&path).starts_with('.') {
                _ = fs::remove_file(path);
            }
        }
        let record = JobRecord { completed_at: Some(now()), failure, ..JobRecord::clone(&video.record) };
        // If the disk is full, the job still ends in memory. The next server finds it unfinished.
        let written = record.write(&video.folder.record());
        self.change(number, |video| (video.record, video.running) = (record.into(), None));
        written
    }

    fn announce(&self, name: &'static str, data: &Value) {
        // There may be no one to hear it.
        _ = self.events.send((name, data.to_string().into()));
    }
}
