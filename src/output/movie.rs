//! All that a take's decoders make, on its way into the MP4 and any dump.

use super::dump::{Dump, Section};
use super::frames::FrameBuffer;
use super::splice::Splice;
use super::stills::Stills;
use super::video::Video;
use crate::error::{Error, Result};
use crate::media::Soundtrack;
use crate::media::mp4::Mp4Format;
use crate::request::settings::RunSettings;
use crate::request::{Take, Timeline, format_of, samples_in};
use crate::runtime::executor::Sink;
use crate::store::files::PendingFile;
use crate::store::latents::{About, LatentShape};
use h3run_plan::{Model, OVERLAP_FRAMES, Output};
use std::ops::Range;
use std::sync::atomic::AtomicBool;

/// The length of the fade from a clip's own sound: 20 ms. The audio VAE does not keep phase, so a cut would click.
const FADE_SAMPLES: u64 = 640;

pub struct Movie {
    video: Option<Video>,
    dump: Option<Dump>,
    /// A sound that takes the place of the decoded one in the MP4, but not in the dump.
    soundtrack: Option<Soundtrack>,
    frames: FrameBuffer,
    /// Decoded frames that a continued clip has already supplied.
    frames_to_skip: u32,
    /// The sound of the latest program: its left channel, and then its right.
    window: Vec<f32>,
    splice: Splice,
}

impl Movie {
    pub fn begin(take: &Take, model: &Model, about: &About, run: &RunSettings) -> Result<Self> {
        let (Timeline { canvas, scenes, soundtrack, .. }, paths) = (&*take.timeline, &take.destinations.paths);
        let mut format = format_of(*canvas);
        if let Some(soundtrack) = soundtrack {
            format = Mp4Format { sample_rate_hz: soundtrack.mp4_rate_hz(), ..format };
        }
        let [video, dump, _] = take.destinations.names()?;
        let stills = paths.frames.as_deref().map(|folder| Stills::begin(folder, format)).transpose()?;
        let shape = LatentShape::of_size(model, *canvas, scenes[0].frames.len() as u32);
        let token_ids = take.shots.last().map_or(&[][..], |shot| &shot.token_ids);
        Ok(Self {
            video: video.map(|name| Video::new(name.begin()?, stills, format, about, run)).transpose()?,
            dump: dump.map(|name| Dump::new(name.begin()?, model, shape, token_ids, about)).transpose()?,
            soundtrack: soundtrack.clone(),
            frames: FrameBuffer::new(*canvas),
            frames_to_skip: 0,
            window: Vec::new(),
            splice: Splice::default(),
        })
    }

    /// Copies the clip that the take continues. Its own frames are used to the last, so none passes through the VAE.
    pub fn copy_clip(&mut self, timeline: &Timeline, stop: &AtomicBool, on_frame: impl Fn() -> Result) -> Result {
        let (Some(video), Some(clip)) = (&mut self.video, timeline.earlier_clip()) else { return Ok(()) };
        let frames = clip.picture.frames;
        clip.for_each_frame(0..frames, timeline.canvas, timeline.fit, stop, |frame| {
            on_frame()?;
            video.push_frame(&frame.rgb)
        })?;
        self.frames_to_skip = OVERLAP_FRAMES;
        // Where its own sound ends early, the new shot's takes over, as far back as that reaches.
        let fade_end = samples_in(frames) - clip.missing_samples().min(samples_in(OVERLAP_FRAMES) - FADE_SAMPLES);
        let fade = fade_end - FADE_SAMPLES..fade_end;
        if self.soundtrack.is_none() {
            clip.for_each_sound_block(fade.start, |block| video.push_sound(block))?;
            self.splice = Splice::after_clip(fade.start, clip.read_sound(fade)?);
        }
        Ok(())
    }

    pub fn begin_scene(&mut self, frames: &Range<u32>) {
        self.splice.begin_scene(samples_in(frames.start)..samples_in(frames.end));
    }

    /// Passes on these samples of the sound that the latest program decoded.
    pub fn end_window(&mut self, samples: Range<usize>) -> Result {
        let window = std::mem::take(&mut self.window);
        let channels = <[_; 2]>::from(window.split_at(window.len() / 2)).map(|channel| &channel[samples.clone()]);
        for (section, channel) in [Section::Left, Section::Right].into_iter().zip(channels) {
            self.dump(section, bytemuck::cast_slice(channel))?;
        }
        let (Some(video), None) = (&mut self.video, &self.soundtrack) else { return Ok(()) };
        video.push_sound(self.splice.push(channels).each_ref().map(Vec::as_slice))
    }

    /// Adds the next bytes of the finished latents to the dump, in the order of files.
    pub fn dump_latents(&mut self, bytes: &[u8]) -> Result {
        self.dump(Section::Latents, bytes)
    }

    /// Puts the other files in place, and returns the MP4, which has no name yet. `frames` is the video's place in any
    /// soundtrack.
    pub fn finish(mut self, frames: Range<u32>) -> Result<Option<PendingFile>> {
        if let Some((video, soundtrack)) = self.video.as_mut().zip(self.soundtrack) {
            video.push_soundtrack(&soundtrack, frames)?;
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
                    if self.frames_to_skip > 0 {
                        self.frames_to_skip -= 1;
                    } else if let Some(video) = &mut self.video {
                        video.push_frame(rgb)?;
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
