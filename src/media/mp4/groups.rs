//! Encodes a clip's groups of pictures side by side, each on a thread of its own.
//!
//! Every group starts with a key frame, and its length depends on the quality alone. So the number of threads cannot
//! change a byte.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};

use super::colour::Yuv420;
use super::format::{Mp4Format, Quality};
use super::h264::{self, FrameInfo};
use super::mux::Movie;
use super::scratch::{Extent, Scratch};

/// The most frames that wait for a thread or are being encoded, in all groups together.
const QUEUE_FRAMES: usize = 32;
/// The length of a short group. The lengths are such that five seconds, 124 frames, are shared out almost evenly.
const SHORT_GROUP_FRAMES: usize = 16;
const LONG_GROUP_FRAMES: usize = 32;

/// The frames in a group. Key frames cost the most at a coarse quantiser, which is chosen for a small file, so its
/// groups are longer.
fn group_frames(quality: Quality) -> usize {
    match quality {
        Quality::Low | Quality::Medium => LONG_GROUP_FRAMES,
        Quality::High | Quality::Best => SHORT_GROUP_FRAMES,
    }
}

/// Frames arrive in order, so a group must be queued whole before the next can start. On average a busy thread then
/// has half of its group left, and more threads than this would wait for room in the queue.
fn threads_max(group_frames: usize) -> usize {
    2 * QUEUE_FRAMES / group_frames
}

/// An estimate of the time that a clip's picture takes to encode on this many cores, if its frames are all at hand.
pub fn encoding_seconds(format: Mp4Format, quality: Quality, frames: u32, cores: usize) -> f64 {
    // A release build without nasm took about 2.8 s for 124 frames of 1344x768, on one x86-64 core. `cargo bench
    // --bench encoding` prints its own times beside this estimate.
    const PIXELS_PER_SECOND: f64 = 45e6;
    let (frames, group_frames) = (frames as usize, group_frames(quality));
    let round_frames = cores.clamp(1, threads_max(group_frames)) * group_frames;
    let busiest_thread_frames = frames / round_frames * group_frames + group_frames.min(frames % round_frames);
    busiest_thread_frames as f64 * format.pixels() as f64 / PIXELS_PER_SECOND
}

/// A frame's place in the queue. It is given back when this is dropped, even by a thread that has failed.
struct Place(Sender<()>);

impl Drop for Place {
    fn drop(&mut self) {
        _ = self.0.send(());
    }
}

/// A frame that waits to be encoded. The fields are dropped in order, so the picture is freed before another can take
/// its place.
struct QueuedFrame {
    picture: Yuv420,
    _place: Place,
}

struct Group {
    /// The way to the group's thread, which ends once this has been dropped and the queued frames are done.
    frames: Option<Sender<QueuedFrame>>,
    thread: JoinHandle<io::Result<Vec<(Extent, FrameInfo)>>>,
}

impl Group {
    fn start(mut encoder: h264::Encoder, scratch: Arc<Scratch>) -> io::Result<Self> {
        let (frames, queue) = mpsc::channel::<QueuedFrame>();
        let thread = thread::Builder::new().name("h3run-h264".into()).spawn(move || {
            let mut stored = Vec::new();
            for frame in queue {
                let encoded = encoder.encode(&frame.picture)?;
                stored.push((scratch.append(&encoded.sample)?, encoded.info));
            }
            Ok(stored)
        })?;
        Ok(Self { frames: Some(frames), thread })
    }

    fn finish(self) -> io::Result<Vec<(Extent, FrameInfo)>> {
        drop(self.frames);
        self.thread.join().unwrap_or_else(|_| Err(io::Error::other("the H.264 encoder crashed")))
    }
}

pub struct GroupEncoders {
    format: Mp4Format,
    quality: Quality,
    threads: usize,
    scratch: Arc<Scratch>,
    frames_pushed: u32,
    /// The groups that are being encoded, the oldest first. Only the newest still takes frames.
    running: VecDeque<Group>,
    /// Holds a message for each free place in the queue.
    free_places: (Sender<()>, Receiver<()>),
}

impl GroupEncoders {
    pub fn new(format: Mp4Format, quality: Quality, cores: usize, scratch: Arc<Scratch>) -> Self {
        let threads = cores.clamp(1, threads_max(group_frames(quality)));
        let free_places = mpsc::channel();
        for _ in 0..QUEUE_FRAMES {
            _ = free_places.0.send(());
        }
        Self { format, quality, threads, scratch, frames_pushed: 0, running: VecDeque::new(), free_places }
    }

    /// The memory of a full queue and of the most encoders that run at once, at any quality and on any machine.
    pub fn bytes_for(pixels: u64) -> u64 {
        let queue_bytes = pixels.saturating_mul(3 * QUEUE_FRAMES as u64 / 2);
        let encoders_bytes = h264::Encoder::bytes_for(pixels).saturating_mul(threads_max(SHORT_GROUP_FRAMES) as u64);
        queue_bytes.saturating_add(encoders_bytes)
    }

    /// Queues a frame of packed RGB, after waiting for room. Groups that have ended meanwhile are added to `movie`.
    pub fn push(&mut self, rgb: &[u8], movie: &mut Movie) -> io::Result<()> {
        if (self.frames_pushed as usize).is_multiple_of(group_frames(self.quality)) {
            self.start_group(movie)?;
        }
        self.free_places.1.recv().map_err(io::Error::other)?;
        let place = Place(self.free_places.0.clone());
        let picture = Yuv420::from_rgb(rgb, self.format.width as usize, self.format.height as usize);
        if let Some(Group { frames: Some(frames), .. }) = self.running.back() {
            // This fails only if the thread has failed, and finishing its group says why.
            _ = frames.send(QueuedFrame { picture, _place: place });
        }
        self.frames_pushed += 1;
        Ok(())
    }

    /// Adds the remaining groups to `movie`.
    pub fn finish(mut self, movie: &mut Movie) -> io::Result<()> {
        self.wait_until_running(0, movie)
    }

    fn start_group(&mut self, movie: &mut Movie) -> io::Result<()> {
        if let Some(newest) = self.running.back_mut() {
            newest.frames = None;
        }
        self.wait_until_running(self.threads - 1, movie)?;
        let encoder = h264::Encoder::new(self.format.frames_per_second, self.quality, self.frames_pushed);
        self.running.push_back(Group::start(encoder, self.scratch.clone())?);
        Ok(())
    }

    fn wait_until_running(&mut self, groups: usize, movie: &mut Movie) -> io::Result<()> {
        while self.running.len() > groups
            && let Some(oldest) = self.running.pop_front()
        {
            for (sample, info) in oldest.finish()? {
                movie.add_frame(sample, info);
            }
        }
        Ok(())
    }
}

/// An abandoned clip's threads must not hold memory while the next clip's do.
impl Drop for GroupEncoders {
    fn drop(&mut self) {
        for group in self.running.drain(..) {
            _ = group.finish();
        }
    }
}
