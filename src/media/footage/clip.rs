//! Streams a clip's frames, upright, in sRGB and at 24 frames a second or at its own rate.

use std::ops::Range;
use std::path::{Path, PathBuf};

use super::animation;
use super::kind::Contents;
use super::picture::Picture;
use super::sound::Sound;
use super::timing::{Repeats, plan_repeats, repeats_of_delays};
use super::video_track::VideoTrack;
use crate::error::{Error, Result};

/// A clip that was cut without re-encoding may have a few packets that decode to no frame. Up to this many are made up
/// for by repeating the last frame. If more are lost, the file counts as damaged.
const LOST_FRAMES_MAX: usize = 16;

#[derive(Clone, Debug)]
pub struct Clip {
    /// The size at which a player shows the clip: upright, and with square pixels.
    pub size: [u32; 2],
    /// The length after conversion to 24 frames a second.
    pub frames: u32,
    pub has_sound: bool,
    /// Whether the file goes on past the limit that it was probed with.
    pub is_cut: bool,
    /// When each of its own frames begins, counted from the first, and then when the last one ends.
    pub edges_seconds: Vec<f64>,
    path: PathBuf,
    decoder: Decoder,
    /// How many times each decoded frame is shown. Zero drops it.
    repeats: Vec<u32>,
}

#[derive(Clone, Debug)]
enum Decoder {
    Ffmpeg(VideoTrack),
    Animation { reading_bytes: u64 },
}

/// Reads a clip's own frames, in order.
pub struct OwnFrames<'a> {
    clip: &'a Clip,
    decoder: Box<dyn Iterator<Item = Result<Picture>> + 'a>,
    /// The index of the frame that the decoder gives next.
    next: usize,
    /// How many frames the clip should have.
    count: usize,
    latest: Option<Picture>,
}

impl OwnFrames<'_> {
    /// The frame of this index, which must not be lower than the one before.
    pub fn get(&mut self, index: usize) -> Result<&Picture> {
        while self.next <= index || self.latest.is_none() {
            if let Some(frame) = self.decoder.next() {
                self.latest = Some(frame?);
            } else if self.latest.is_none() || self.count.saturating_sub(self.next) > LOST_FRAMES_MAX {
                let bound = if self.latest.is_none() && self.next > 0 { "at most" } else { "only" };
                let problem = format!("{bound} {} of {} frames could be decoded", self.next, self.count);
                return Err(
                    Error::bad_file(&self.clip.path, problem).remedy("copy it again, or export it again as MP4")
                );
            }
            self.next += 1;
        }
        Ok(self.latest.as_ref().expect("the loop ends only once there is a frame"))
    }
}

impl Clip {
    /// Measures the first `frames_max / 24` seconds of a clip, without keeping any pixels.
    pub fn probe(path: &Path, frames_max: u32) -> Result<Self> {
        let (size, has_sound, decoder, Repeats { counts: repeats, is_cut, edges_seconds }) = match Contents::of(path)? {
            Contents::Still => {
                let error = Error::bad_file(path, "it is a still picture, and a clip is needed");
                return Err(error.remedy("give a clip, or give the picture as --image or --reference-image"));
            }
            Contents::Animation { header, delays_seconds } => {
                let decoder = Decoder::Animation { reading_bytes: header.reading_bytes };
                (header.upright_size(), false, decoder, repeats_of_delays(&delays_seconds, frames_max))
            }
            Contents::Streams(streams) => {
                let Some(stream) = streams.stream("video") else {
                    let error = Error::bad_file(path, "it has no video");
                    return Err(error.remedy("give a clip, or pass this file as a sound"));
                };
                let track = VideoTrack::new(path, &streams, stream)?;
                let repeats = plan_repeats(path, streams.container(), stream, frames_max)?;
                (track.size, streams.stream("audio").is_some(), Decoder::Ffmpeg(track), repeats)
            }
        };
        if repeats.is_empty() {
            return Err(
                Error::bad_file(path, "it has less than one frame at 24 frames a second").remedy("give a longer clip")
            );
        }
        let frames = repeats.iter().sum();
        Ok(Self { size, frames, has_sound, is_cut, edges_seconds, path: path.to_owned(), decoder, repeats })
    }

    /// Measures the first `frames_max / 24` seconds of its sound, if it has any.
    pub fn sound(&self, frames_max: u32) -> Result<Option<Sound>> {
        if self.has_sound { Sound::probe_if_any(&self.path, frames_max) } else { Ok(None) }
    }

    /// For fingerprints: names all that is done to the file's levels, apart from turning them upright.
    pub fn conversions(&self) -> Vec<String> {
        match &self.decoder {
            Decoder::Ffmpeg(track) => track.conversions.clone(),
            Decoder::Animation { .. } => vec!["animation".into()],
        }
    }

    /// The most memory that reading a frame and scaling it to `size` take at once. ffmpeg's own is not counted.
    pub fn loading_bytes(&self, size: [u32; 2]) -> u64 {
        let decoder_bytes = if let Decoder::Animation { reading_bytes } = self.decoder { reading_bytes } else { 0 };
        // The latest frame is kept, and a copy of it is handed out.
        let kept_bytes = 3 * u64::from(self.size[0]) * u64::from(self.size[1]);
        decoder_bytes + kept_bytes + Picture::resizing_bytes(self.size, size)
    }

    /// Calls `visit` once for each of `frames`, unless there is an error. They are counted at 24 a second, and must be
    /// within `self.frames`.
    pub fn for_each_frame(&self, frames: Range<u32>, mut visit: impl FnMut(Picture) -> Result) -> Result {
        if frames.is_empty() {
            return Ok(());
        }
        let (Some(first), Some(last)) = (self.decoded_as(frames.start), self.decoded_as(frames.end - 1)) else {
            let problem = format!("it has {} frames at 24 a second, and {} are needed", self.frames, frames.end);
            return Err(Error::bad_file(&self.path, problem).remedy("give a longer clip"));
        };
        let mut own = self.decode(first..last + 1, self.repeats.len())?;
        let mut shown_from: u32 = self.repeats[..first].iter().sum();
        for index in first..=last {
            let (frame, shown_to) = (own.get(index)?, shown_from + self.repeats[index]);
            for _ in shown_from.max(frames.start)..shown_to.min(frames.end) {
                visit(frame.clone())?;
            }
            shown_from = shown_to;
        }
        Ok(())
    }

    pub fn own_frame_count(&self) -> usize {
        self.edges_seconds.len() - 1
    }

    pub fn seconds(&self) -> f64 {
        self.edges_seconds[self.own_frame_count()]
    }

    /// The index of the frame of its own that is shown at this time. The last one stays for ever.
    pub fn own_frame_at(&self, seconds: f64) -> usize {
        self.edges_seconds[1..self.own_frame_count()].partition_point(|&start| start <= seconds)
    }

    /// Starts decoding these of its own frames.
    pub fn own_frames(&self, indices: Range<usize>) -> Result<OwnFrames<'_>> {
        self.decode(indices, self.own_frame_count())
    }

    fn decode(&self, indices: Range<usize>, count: usize) -> Result<OwnFrames<'_>> {
        // A frame that turns out to be lost needs an earlier one to stand in for it.
        let first = indices.start.min(count.saturating_sub(LOST_FRAMES_MAX + 1));
        let decoder: Box<dyn Iterator<Item = Result<Picture>>> = match &self.decoder {
            Decoder::Ffmpeg(track) => Box::new(track.decode(&self.path, first..indices.end)?),
            Decoder::Animation { .. } => Box::new(animation::frames(&self.path, first)?),
        };
        Ok(OwnFrames { clip: self, decoder, next: first, count, latest: None })
    }

    /// The index of the decoded frame that is shown as number `frame`.
    fn decoded_as(&self, frame: u32) -> Option<usize> {
        let mut shown = 0;
        self.repeats.iter().position(|repeats| {
            shown += repeats;
            shown > frame
        })
    }
}
