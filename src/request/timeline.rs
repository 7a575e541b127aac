//! A take's shots, laid out in time. All the seeds of a line share one timeline.

use super::edit::{ClipSplice, Recording, Splice};
use super::format::format_of;
use super::like::FilmShot;
use super::settings::Framing;
use super::settings::values::{Dimensions, frames_in};
use super::shot::Setup;
use crate::error::{Error, Result};
use crate::media::mp4::Mp4Format;
use crate::media::{Fit, Soundtrack, SourceClip, mp4_rate_hz};
use crate::store::latents::LatentFile;
use h3run_plan::{CHUNK_FRAMES, CHUNK_LATENTS, OVERLAP_FRAMES};
use std::ops::Range;
use std::rc::Rc;

pub struct Timeline {
    pub canvas: [u32; 2],
    /// What the first shot continues. `decode` has this, and no shot.
    pub earlier: Option<Recording>,
    /// How the frames of `earlier` meet the canvas.
    pub fit: Fit,
    pub setups: Vec<Rc<Setup>>,
    pub scenes: Vec<Scene>,
    pub soundtrack: Option<Soundtrack>,
    /// How far into the soundtrack the video begins. It is 0, unless it begins with latents from a later part.
    pub soundtrack_first_frame: u32,
    pub music: Option<Music>,
    /// How the scenes go back into the source, if they are windows of one.
    pub splice: Option<Splice>,
    /// The shots of the video that it edits, if that is a film or has been continued.
    pub source_shots: Vec<FilmShot>,
    /// The shots of `earlier`, for which a later edit needs other prompts than this take's.
    pub earlier_shots: Vec<FilmShot>,
    /// Whether it is a film, whose shots' states are kept so that a change redoes no more than it must.
    pub is_film: bool,
}

/// The sound of `--music`, and the factor for its samples.
pub struct Music {
    pub track: Soundtrack,
    pub gain: f32,
}

/// Shots that continue one another. Their latents are joined, and decoded as one clip.
pub struct Scene {
    /// Indices into [`Timeline::setups`].
    pub shots: Range<usize>,
    /// Its frames in the video. After a clip, the first of them are that clip's last.
    pub frames: Range<u32>,
}

impl Timeline {
    /// The video's length, at 24 frames a second.
    pub fn frames(&self) -> u32 {
        match &self.splice {
            Some(Splice::Clip(splice)) => splice.frames,
            Some(Splice::Latents(splice)) => splice.file.shape.frames,
            None => self.scenes.last().map_or(0, |scene| scene.frames.end),
        }
    }

    /// The frames of each run of latents that is saved and decoded: each scene's, or those of the whole source.
    pub fn reels(&self) -> Vec<Range<u32>> {
        match &self.splice {
            Some(Splice::Latents(_)) => Vec::from_iter(Some(0..self.frames())),
            _ => self.scenes.iter().map(|scene| scene.frames.clone()).collect(),
        }
    }

    /// Whether it is an edit that was given no prompt, so that each window has that of a shot of its source.
    pub fn has_prompts_of_source(&self) -> bool {
        let window = self.setups.first().and_then(|setup| setup.spec.window.as_ref());
        !self.source_shots.is_empty() && window.is_some_and(|window| window.whole.prompt.is_none())
    }

    pub fn clip_splice(&self) -> Option<&ClipSplice> {
        if let Some(Splice::Clip(splice)) = &self.splice { Some(splice) } else { None }
    }

    /// The size and the rates of the video. Its sound has the rate of an edited clip's, or else the highest of any file's.
    pub fn format(&self) -> Mp4Format {
        let (mut format, music) = (format_of(self.canvas), self.music.as_ref().map(|music| &music.track));
        let tracks = self.soundtrack.iter().chain(music).chain(self.soundtracks_of_shots().map(|(_, track)| track));
        format.sample_rate_hz = tracks.map(|track| mp4_rate_hz(&track.sound)).fold(format.sample_rate_hz, u32::max);
        if let Some(splice) = self.clip_splice() {
            ([format.width, format.height], format.frames_per_second) =
                (splice.size, splice.times.nominal_frames_per_second());
            if let (Some(sound), None) = (&splice.sound, &self.soundtrack) {
                format.sample_rate_hz = mp4_rate_hz(sound);
            }
        }
        format
    }

    /// The size of the video and its length, once it is cropped and trimmed.
    pub fn framed(&self, Framing { crop, trim }: Framing) -> Result<([u32; 2], u32)> {
        let Mp4Format { width, height, .. } = self.format();
        let size = crop.map_or([width, height], |Dimensions(size)| size);
        if size[0] > width || size[1] > height {
            let error = Error::bad_input(format!("the video is only {width}x{height}")).at("--crop");
            return Err(error.remedy("give a smaller size, or a larger canvas"));
        }
        let frames = trim.map_or(self.frames(), frames_in);
        if frames > self.frames() {
            let error = Error::bad_input(format!("that is {frames} frames, and the video has {}", self.frames()));
            return Err(error.at("--trim").remedy("give fewer seconds"));
        }
        let redo =
            self.setups.first().filter(|_| !self.is_film).map_or(&[][..], |own| &own.spec.given_settings().edit.redo);
        let is_cut_off = |range: &[f64; 2]| trim.is_some_and(|seconds| range[0] >= seconds);
        if !redo.is_empty() && redo.iter().all(is_cut_off) {
            let error = Error::bad_input("the video would end before anything is redone").at("--redo");
            return Err(error.remedy("give an earlier range, or more seconds"));
        }
        Ok((size, frames))
    }

    /// The soundtrack of each shot that has its own, with the frames that it lies under.
    pub fn soundtracks_of_shots(&self) -> impl Iterator<Item = (Range<u32>, &Soundtrack)> {
        let own = self.setups.iter().enumerate().filter(|(_, setup)| setup.spec.has_own_soundtrack);
        own.filter_map(|(shot, setup)| {
            Some((self.new_frames_of(shot), &setup.edit.as_ref()?.givens.soundtrack.as_ref()?.track))
        })
    }

    /// The frames that a shot adds to the video.
    pub fn new_frames_of(&self, shot: usize) -> Range<u32> {
        let (setup, first) = (&self.setups[shot], self.first_frame_of(shot));
        let continues = setup.edit.as_ref().is_some_and(|edit| edit.givens.past.is_some());
        first + if continues { OVERLAP_FRAMES } else { 0 }..first + setup.size.frames
    }

    pub fn earlier_clip(&self) -> Option<&Rc<SourceClip>> {
        self.earlier.as_ref()?.clip()
    }

    pub fn earlier_latents(&self) -> Option<&Rc<LatentFile>> {
        self.earlier.as_ref()?.latents()
    }

    /// What it continues, and the source of each of its shots.
    pub fn recordings(&self) -> impl Iterator<Item = &Recording> {
        self.earlier.iter().chain(self.setups.iter().filter_map(|setup| setup.edit.as_ref()?.givens.source.as_ref()))
    }

    /// The frame of the video at which a shot begins, counting those that it shares with the shot before.
    pub fn first_frame_of(&self, shot: usize) -> u32 {
        let scene = self.scene_of(shot);
        let later = &self.setups[shot + 1..scene.shots.end];
        let later_frames: u32 = later.iter().map(|later| later.size.frames - OVERLAP_FRAMES).sum();
        scene.frames.end - later_frames - self.setups[shot].size.frames
    }

    /// The video latent of its scene at which a shot begins.
    pub fn first_latent_in_scene(&self, shot: usize) -> u32 {
        (self.first_frame_of(shot) - self.scene_of(shot).frames.start) / CHUNK_FRAMES * CHUNK_LATENTS
    }

    fn scene_of(&self, shot: usize) -> &Scene {
        self.scenes.iter().find(|scene| scene.shots.contains(&shot)).expect("every shot is in a scene")
    }

    /// The memory for decoding its pictures and clips. They are decoded one at a time, so only the largest counts.
    pub fn loading_bytes(&self) -> Result<u64> {
        let mut most_bytes = 0;
        for setup in &self.setups {
            for file in setup.files.iter() {
                most_bytes = most_bytes.max(file.loading_bytes()?);
            }
            if let Some(mask) = setup.edit.as_ref().and_then(|edit| edit.givens.mask.as_ref()) {
                most_bytes = most_bytes.max(mask.loading_bytes(self.canvas)?);
            }
        }
        if let Some(splice) = self.clip_splice() {
            most_bytes = most_bytes.max(splice.writing_bytes(self.canvas)?);
        }
        let clips = self.recordings().filter_map(Recording::clip);
        Ok(clips.map(|clip| clip.picture.loading_bytes(self.canvas)).fold(most_bytes, u64::max))
    }
}
