//! A take's shots, laid out in time. All the seeds of a line share one timeline.

use super::edit::Recording;
use super::shot::Setup;
use crate::error::Result;
use crate::media::footage::Picture;
use crate::media::{Fit, Soundtrack, SourceClip};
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
    /// How far into the soundtrack the video begins. It is 0, unless only a later part of a video is decoded.
    pub soundtrack_first_frame: u32,
    /// Whether it is a film, whose shots' states are kept so that a change redoes no more than it must.
    pub is_film: bool,
}

/// Shots that continue one another. Their latents are joined, and decoded as one clip.
pub struct Scene {
    /// Indices into [`Timeline::setups`].
    pub shots: Range<usize>,
    /// Its frames in the video. After a clip, the first of them are that clip's last.
    pub frames: Range<u32>,
}

impl Timeline {
    pub fn frames(&self) -> u32 {
        self.scenes.last().map_or(0, |scene| scene.frames.end)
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
            if let Some(mask) = &setup.spec.settings.edit.mask {
                most_bytes = most_bytes.max(Picture::loading_bytes(mask, self.canvas)?);
            }
        }
        let clips = self.recordings().filter_map(Recording::clip);
        Ok(clips.map(|clip| clip.picture.loading_bytes(self.canvas)).fold(most_bytes, u64::max))
    }
}
