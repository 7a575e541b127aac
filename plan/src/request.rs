//! The size of a request, and the geometry that follows from it.

use crate::geometry::*;
use crate::{Component, Conditions, Phase, SamplerMethod, Schedule, Shortcuts};
use std::ops::Range;

#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    pub width: u32,
    pub height: u32,
    pub frames: u32,
    /// The tokens of the prompt, with the labels and vision blocks that come before it.
    pub tokens: u32,
    pub schedule: Schedule,
    pub conditions: Conditions,
}

/// All of a request that its memory depends on, apart from its number of tokens.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RequestShape {
    canvas: [u32; 2],
    frames: u32,
    passes: u32,
    shortcuts: Shortcuts,
    method: SamplerMethod,
    draft: (u32, Phase),
    conditions: Conditions,
}

impl Request {
    /// A request for a program that does not run the DiT, and so depends only on the size.
    pub fn of_size([width, height]: [u32; 2], frames: u32) -> Self {
        let schedule = Schedule::even(1, [1.0; 2]).expect("one pass is a schedule");
        Self { width, height, frames, tokens: 1, schedule, conditions: Conditions::default() }
    }

    pub fn canvas(&self) -> [u32; 2] {
        [self.width, self.height]
    }

    pub fn shape(&self) -> RequestShape {
        let Self { width, height, frames, tokens: _, schedule, conditions } = self;
        let (canvas, passes, shortcuts) = ([*width, *height], schedule.passes(), schedule.shortcuts());
        RequestShape {
            canvas,
            frames: *frames,
            passes,
            shortcuts,
            method: schedule.method(),
            draft: (schedule.draft_passes(), schedule.phase()),
            conditions: conditions.clone(),
        }
    }

    pub fn frame_chunks(&self) -> u32 {
        (self.frames - TAIL_FRAMES) / CHUNK_FRAMES
    }

    pub fn latent_frames(&self) -> u32 {
        video_latents_in(self.frames)
    }

    /// The latent frames that a preview shows, evenly spread. Each begins a chunk, and so stands for a single frame and
    /// can be decoded alone.
    pub fn preview_latents(&self) -> impl Iterator<Item = u32> + use<> {
        let (last, count) = (self.frame_chunks(), PREVIEW_FRAMES_MAX.min(self.frame_chunks() + 1));
        (0..count).map(move |index| index * last / (count - 1) * CHUNK_LATENTS)
    }

    pub fn rows_per_frame(&self) -> u32 {
        (self.width / PATCH_PIXELS) * (self.height / PATCH_PIXELS)
    }

    pub fn video_rows(&self) -> u32 {
        self.latent_frames() * self.rows_per_frame()
    }

    pub fn audio_latents(&self) -> u32 {
        audio_latents_in(self.frames)
    }

    pub fn audio_rows(&self) -> u32 {
        AUDIO_CHANNELS * self.audio_latents()
    }

    /// The rows of the packed sequence: text, then each condition, then audio, then video.
    pub fn rows(&self) -> u32 {
        self.tokens
            + self.conditions.sound_rows()
            + self.conditions.footage_rows()
            + self.audio_rows()
            + self.video_rows()
    }

    /// The video's rows in the packed sequence, which are its last.
    pub fn video_range(&self) -> Range<u32> {
        self.rows() - self.video_rows()..self.rows()
    }

    pub fn audio_range(&self) -> Range<u32> {
        self.video_range().start - self.audio_rows()..self.video_range().start
    }

    pub fn transformer(&self) -> Component {
        Component::transformer_for(&self.conditions.items)
    }

    /// Refuses a request that is malformed or past a limit. Tracing cannot fail afterwards.
    pub fn check(&self) -> Result<(), String> {
        let Self { width, height, frames, tokens, .. } = *self;
        let is_edge = |edge: u32| (1..=EDGE_PIXELS_MAX).contains(&edge) && edge.is_multiple_of(PATCH_PIXELS);
        if !is_edge(width) || !is_edge(height) {
            return Err(format!(
                "a canvas of {width}x{height} needs sides that are multiples of {PATCH_PIXELS}, up to {EDGE_PIXELS_MAX}"
            ));
        }
        if frames > FRAMES_MAX || frames != round_frames(frames) {
            return Err(format!("{frames} frames is not 17n + 5, from 22 to {FRAMES_MAX}"));
        }
        if !(1..=TOKENS_MAX).contains(&tokens) {
            return Err(format!(
                "the prompt, with any pictures and clips, has {tokens} tokens, and must have from 1 to {TOKENS_MAX}"
            ));
        }
        crate::conditions::check(&self.conditions.items)?;
        let (rows, passes) = (self.rows(), self.schedule.passes());
        if rows > ROWS_MAX || u64::from(rows) * u64::from(passes) > ROW_PASSES_MAX {
            return Err(format!(
                "{width}x{height}x{frames} is {rows} rows for each of {passes} passes; the limits are {ROWS_MAX} rows \
                 and {ROW_PASSES_MAX} rows times passes, so ask for a smaller canvas, fewer frames or fewer steps"
            ));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn geometry_matches_the_reference() {
        let schedule = Schedule::even(7, [12.0, 3.0]).unwrap();
        let short =
            Request { width: 832, height: 480, frames: 39, tokens: 10, schedule, conditions: Default::default() };
        assert_eq!((short.latent_frames(), short.video_rows(), short.audio_latents()), (12, 4680, 65));
        let long = Request { frames: 124, ..short };
        assert_eq!((long.video_rows(), long.audio_rows()), (14_430, 414));
    }
}
