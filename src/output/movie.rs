//! All that a take's decoders make, on its way into the MP4 and any dump.

use super::dump::{Dump, Section};
use super::frames::{FrameBuffer, HeldFrames};
use super::mix::Mix;
use super::track::Track;
use super::video::Video;
use crate::error::{Error, Result};
use crate::request::settings::RunSettings;
use crate::request::{Take, Timeline, samples_in};
use crate::runtime::executor::Sink;
use crate::store::files::PendingFile;
use crate::store::latents::{About, LatentShape};
use h3run_plan::{Model, OVERLAP_FRAMES, Output, SAMPLE_RATE_HZ};
use std::ops::Range;
use std::sync::atomic::AtomicBool;

pub struct Movie {
    pub(super) video: Option<Video>,
    dump: Option<Dump>,
    frames: FrameBuffer,
    /// Decoded frames that a continued clip has already supplied.
    frames_to_skip: u32,
    /// In an edit of a clip, the decoded frames wait here to be spliced into it.
    pub(super) held: Option<HeldFrames>,
    /// The sound of the latest program: its left channel, and then its right.
    window: Vec<f32>,
    /// The decoded sound, each sample at its place in the video.
    generated: Option<Track>,
    /// The place of the next decoded sample, and the samples of the current scene that are used.
    next_sample: u64,
    used_samples: Range<u64>,
}

impl Movie {
    pub fn begin(take: &Take, model: &Model, about: &About, run: &RunSettings) -> Result<Self> {
        let (timeline, frames_folder) = (&*take.timeline, take.destinations.paths.frames.as_deref());
        let [video, dump, _] = take.destinations.names()?;
        let video = video.map(|name| Video::new(name.begin()?, frames_folder, timeline, about, run)).transpose()?;
        let (mut generated, mut held) = (None, None);
        if let Some(video) = &video {
            generated = Some(video.attempt(|folder| Track::new(folder, SAMPLE_RATE_HZ))?);
            if timeline.clip_splice().is_some() {
                held = Some(video.attempt(|folder| HeldFrames::new(folder, timeline.canvas))?);
            }
        }
        let shape = LatentShape::of_size(model, timeline.canvas, timeline.reels()[0].len() as u32);
        let of_dump = about.of_part(&timeline.reels()[0], timeline.frames());
        let token_ids = take.shots.last().map_or(&[][..], |shot| &shot.token_ids);
        Ok(Self {
            video,
            dump: dump.map(|name| Dump::new(name.begin()?, model, shape, token_ids, &of_dump)).transpose()?,
            frames: FrameBuffer::new(timeline.canvas),
            frames_to_skip: 0,
            held,
            window: Vec::new(),
            generated,
            next_sample: 0,
            used_samples: 0..0,
        })
    }

    /// Copies all the frames of the clip that the take continues. The decoded copies of its last 39 are skipped later.
    pub fn copy_clip(&mut self, timeline: &Timeline, stop: &AtomicBool, on_frame: impl Fn() -> Result) -> Result {
        let (Some(video), Some(clip)) = (&mut self.video, timeline.earlier_clip()) else { return Ok(()) };
        self.frames_to_skip = OVERLAP_FRAMES;
        clip.for_each_frame(0..clip.picture.frames, timeline.canvas, timeline.fit, stop, |frame| {
            on_frame()?;
            video.push_frame(&frame.rgb)
        })
    }

    pub fn begin_scene(&mut self, timeline: &Timeline, scene: usize) {
        let frames = &timeline.reels()[scene];
        // An edit's windows may overlap in their context, which must not replace what the one before has redone.
        let first_used = timeline.clip_splice().map_or(frames.start, |splice| splice.first_frame_for(scene));
        self.next_sample = samples_in(frames.start);
        self.used_samples = samples_in(first_used)..samples_in(frames.end);
        if let Some(held) = &mut self.held {
            held.begin_scene(scene, frames.start);
        }
    }

    /// Passes on these samples of the sound that the latest program decoded.
    pub fn end_window(&mut self, samples: Range<usize>) -> Result {
        let window = std::mem::take(&mut self.window);
        let channels = <[_; 2]>::from(window.split_at(window.len() / 2)).map(|channel| &channel[samples.clone()]);
        for (section, channel) in [Section::Left, Section::Right].into_iter().zip(channels) {
            self.dump(section, bytemuck::cast_slice(channel))?;
        }
        let (Some(video), Some(generated)) = (&self.video, &mut self.generated) else { return Ok(()) };
        let start = self.next_sample;
        self.next_sample += samples.len() as u64;
        let [first, end] =
            [self.used_samples.start, self.used_samples.end].map(|edge| edge.clamp(start, self.next_sample));
        let used = channels.map(|channel| &channel[(first - start) as usize..(end - start) as usize]);
        video.attempt(|_| generated.write(first, used))
    }

    /// Adds the next bytes of the finished latents to the dump. They must be laid out as in a file of latents.
    pub fn dump_latents(&mut self, bytes: &[u8]) -> Result {
        self.dump(Section::Latents, bytes)
    }

    /// Gives the video its sound, and puts the other files in place. Returns the MP4, which has no name yet.
    pub fn finish(mut self, timeline: &Timeline, stop: &AtomicBool) -> Result<Option<PendingFile>> {
        if let Some((video, generated)) = self.video.as_mut().zip(self.generated) {
            Mix::new(video, stop)?.write(timeline, &generated)?;
        }
        if let Some(dump) = self.dump {
            dump.finish()?;
        }
        self.video.map(Video::finish).transpose()
    }

    fn dump(&mut self, section: Section, bytes: &[u8]) -> Result {
        self.dump.as_mut().map_or(Ok(()), |dump| dump.append(section, bytes))
    }
}

impl Sink for Movie {
    fn accept(&mut self, output: Output, bytes: &[u8]) -> Result {
        match output {
            Output::PromptEmbeds => self.dump(Section::PromptEmbeds, bytes)?,
            Output::Frames => {
                self.frames.push(bytes, |rgb| {
                    match (&mut self.video, &mut self.held) {
                        _ if self.frames_to_skip > 0 => self.frames_to_skip -= 1,
                        (Some(video), Some(held)) => video.attempt(|_| held.push(rgb))?,
                        (Some(video), None) => video.push_frame(rgb)?,
                        (None, _) => {}
                    }
                    Ok(())
                })?;
                self.dump(Section::Video, bytes)?;
            }
            Output::Audio => self.window.extend(bytes.as_chunks().0.iter().copied().map(f32::from_ne_bytes)),
            Output::Probes(_) | Output::Preview { .. } => {}
            Output::State { .. } | Output::Encoded(_) => return Err(Error::unexpected(output)),
        }
        Ok(())
    }
}
