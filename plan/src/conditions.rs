//! The pictures, clips and sounds that a request starts from, as far as their sizes go.

use crate::Component;
use crate::geometry::*;

/// The shortest clip in a prompt, which gives the vision tower two frames.
pub const CLIP_FRAMES_MIN: u32 = VISION_FRAME_STEP + 1;
/// The distance between the frames that the vision tower sees. It gets two of each second, and takes them in pairs.
pub const VISION_FRAME_STEP: u32 = FRAMES_PER_SECOND / 2;
pub const VISION_BLOCK_FRAMES: u32 = 2;
/// The side of one of the vision tower's patches. Two by two of them make one token, of [`PATCH_PIXELS`] a side.
pub const VISION_PATCH_PIXELS: u32 = 16;
pub const VISION_PATCHES_PER_TOKEN: u32 = 4;
pub const VISION_PATCH_VALUES: u32 = 3 * VISION_BLOCK_FRAMES * VISION_PATCH_PIXELS * VISION_PATCH_PIXELS;
/// Pictures enter the DiT with this timestep, and so with a trace of noise.
pub const CONDITION_TIMESTEP: f32 = 0.999;
pub const CONDITION_EDGE_PIXELS_MAX: u32 = 16_384;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    FirstFrame,
    LastFrame,
    Reference,
    /// An input that is placed at a frame of the video. The text encoder does not see it.
    Guide {
        frame: u32,
        /// The latents of its sound past the end of the video. They are encoded and then dropped, since the last ones
        /// that are used depend on them.
        extra_sound_latents: u32,
    },
    /// An input that is encoded on its own, to give the latents that an edit starts from.
    Source,
}

/// A picture or a clip, as resized for the video encoder.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Footage {
    /// Width and height.
    pub size: [u32; 2],
    /// The length, which is one for a picture.
    pub frames: u32,
}

/// One picture, clip or sound. Its rows in the packed sequence are those of its sound, and then those of its footage.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Condition {
    pub role: Role,
    pub footage: Option<Footage>,
    /// The sound's latents in one channel, or zero for no sound.
    pub sound_latents: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Conditions {
    pub items: Vec<Condition>,
    /// Where the tokens of each vision block begin in the prompt.
    pub block_starts: Vec<u32>,
    /// For the video and the audio: whether some of its rows are given, and stay as they are.
    pub keeps_rows: [bool; 2],
}

impl Footage {
    pub fn is_still(self) -> bool {
        self.frames == 1
    }

    /// The chunks that are encoded before the tail. A clip is cut down to `17n + 5` frames: up to 17 frames give a tail
    /// alone, and up to 21 are padded to 22.
    pub fn whole_chunks(self) -> u32 {
        if self.frames <= CHUNK_FRAMES { 0 } else { (self.frames.saturating_sub(TAIL_FRAMES) / CHUNK_FRAMES).max(1) }
    }

    /// The frames that the video encoder reads.
    pub fn encoded_frames(self) -> u32 {
        self.frames.min(self.whole_chunks() * CHUNK_FRAMES + TAIL_FRAMES)
    }

    pub fn latent_frames(self) -> u32 {
        if self.is_still() { 1 } else { self.whole_chunks() * CHUNK_LATENTS + TAIL_LATENTS }
    }

    /// Its rows in the packed sequence.
    pub fn rows(self) -> u32 {
        self.latent_frames() * (self.size[0] / PATCH_PIXELS) * (self.size[1] / PATCH_PIXELS)
    }

    /// Pairs of frames, within each of which the vision tower attends. A lone frame is doubled.
    pub fn vision_blocks(self) -> u32 {
        self.frames.div_ceil(VISION_FRAME_STEP).div_ceil(VISION_BLOCK_FRAMES)
    }

    /// The size at which the vision tower sees it. Qwen3-VL bounds a picture's pixels, and those of a whole clip.
    pub fn vision_size(self) -> [u32; 2] {
        let (frames, least, most) = if self.is_still() {
            (1, 65_536.0, 16_777_216.0)
        } else {
            (VISION_BLOCK_FRAMES * self.vision_blocks(), 4096.0, 25_165_824.0)
        };
        let (sides, step) = (self.size.map(f64::from), f64::from(PATCH_PIXELS));
        let pixels = f64::from(frames) * sides[0] * sides[1];
        sides.map(|side| match pixels {
            _ if pixels > most => (side / (pixels / most).sqrt() / step).floor().max(1.0) as u32 * PATCH_PIXELS,
            _ if pixels < least => (side * (least / pixels).sqrt() / step).ceil() as u32 * PATCH_PIXELS,
            _ => side as u32,
        })
    }

    pub fn tokens_per_block(self) -> u32 {
        self.vision_size().map(|side| side / PATCH_PIXELS).iter().product()
    }

    pub fn vision_patches(self) -> u32 {
        self.vision_blocks() * self.tokens_per_block() * VISION_PATCHES_PER_TOKEN
    }
}

impl Condition {
    pub fn sound_rows(self) -> u32 {
        AUDIO_CHANNELS * self.sound_latents
    }

    pub fn footage_rows(self) -> u32 {
        self.footage.map_or(0, Footage::rows)
    }

    /// The latents that the audio encoder makes for one channel, including those that are dropped.
    pub fn encoded_sound_latents(self) -> u32 {
        let Role::Guide { extra_sound_latents, .. } = self.role else { return self.sound_latents };
        self.sound_latents + extra_sound_latents
    }

    /// Whether the text encoder is shown it, under a label.
    pub fn is_in_prompt(self) -> bool {
        matches!(self.role, Role::FirstFrame | Role::LastFrame | Role::Reference)
    }
}

impl Conditions {
    /// Conditions whose labels have an assumed length, for a plan made without a tokenizer. Also returns the number of
    /// tokens that come before the prompt's own.
    pub fn with_assumed_labels(items: Vec<Condition>) -> (Self, u32) {
        /// More than any label with its markers takes, such as `<Audio 1>: <Video 1>: <10.2 seconds>`.
        const LABEL_TOKENS: u32 = 24;
        let (mut conditions, mut tokens) = (Self { items, ..Self::default() }, 0u32);
        let blocks = Vec::from_iter(conditions.blocks());
        for footage in blocks {
            conditions.block_starts.push(tokens.saturating_add(LABEL_TOKENS - 1));
            tokens = tokens.saturating_add(LABEL_TOKENS + footage.tokens_per_block());
        }
        (conditions, tokens)
    }

    /// Each picture or clip, with its index among the items.
    pub fn footage(&self) -> impl Iterator<Item = (u32, Footage)> {
        (0..).zip(&self.items).filter_map(|(index, item)| Some((index, item.footage?)))
    }

    /// The footage that goes through the vision tower.
    pub fn footage_in_prompt(&self) -> impl Iterator<Item = (u32, Footage)> {
        self.footage().filter(|&(index, _)| self.items[index as usize].is_in_prompt())
    }

    /// The footage of each vision block.
    pub fn blocks(&self) -> impl Iterator<Item = Footage> {
        self.footage_in_prompt().flat_map(|(_, footage)| std::iter::repeat_n(footage, footage.vision_blocks() as usize))
    }

    pub fn needs_vision(&self) -> bool {
        self.footage_in_prompt().next().is_some()
    }

    pub fn footage_rows(&self) -> u32 {
        self.items.iter().map(|item| item.footage_rows()).sum()
    }

    pub fn sound_rows(&self) -> u32 {
        self.items.iter().map(|item| item.sound_rows()).sum()
    }
}

impl Component {
    /// References have a DiT of their own.
    pub fn transformer_for(items: &[Condition]) -> Self {
        if items.iter().any(|item| item.role == Role::Reference) { Self::TransformerRef } else { Self::Transformer }
    }
}

/// The `[y, x]` of each cell of a grid, two by two: the order of the vision tower's patches and of the DiT's latents.
pub fn by_patch([width, height]: [u32; 2]) -> impl Iterator<Item = [u32; 2]> {
    (0..width * height).map(move |index| {
        let (patch, corner) = (index / 4, index % 4);
        [patch / (width / 2) * 2 + corner / 2, patch % (width / 2) * 2 + corner % 2]
    })
}

/// Refuses sizes at which counts could overflow, and sound with nothing to see.
pub(crate) fn check(items: &[Condition]) -> Result<(), String> {
    let is_edge = |edge: u32| (1..=CONDITION_EDGE_PIXELS_MAX).contains(&edge) && edge.is_multiple_of(PATCH_PIXELS);
    for item in items {
        let Some(Footage { size: [width, height], frames }) = item.footage else { continue };
        let frames_min = if item.is_in_prompt() { CLIP_FRAMES_MIN } else { TAIL_FRAMES };
        if !is_edge(width) || !is_edge(height) || !(frames == 1 || (frames_min..=FRAMES_MAX).contains(&frames)) {
            return Err(format!(
                "an input of {width}x{height}x{frames} needs sides that are multiples of {PATCH_PIXELS}, up to \
                 {CONDITION_EDGE_PIXELS_MAX}, and either one frame or from {frames_min} to {FRAMES_MAX}"
            ));
        }
    }
    if items.iter().map(|item| u64::from(item.footage_rows())).sum::<u64>() > ROWS_MAX.into() {
        return Err(format!("the inputs alone are past the limit of {ROWS_MAX} rows; give fewer or smaller ones"));
    }
    let in_prompt = || items.iter().filter(|item| item.is_in_prompt());
    if in_prompt().count() > 0 && in_prompt().all(|item| item.footage.is_none()) {
        return Err("a sound needs a picture or a clip beside it".into());
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clips_are_cut_as_the_reference_cuts_them() {
        let clips = [1, 13, 17, 18, 22, 38, 39, 124].map(|frames| Footage { size: [96, 64], frames });
        assert_eq!(clips.map(Footage::latent_frames), [1, 2, 2, 7, 7, 7, 12, 37]);
        assert_eq!(clips.map(Footage::encoded_frames), [1, 5, 5, 18, 22, 22, 39, 124]);
        assert_eq!(clips.map(Footage::vision_blocks), [1, 1, 1, 1, 1, 2, 2, 6]);
    }

    #[test]
    fn the_vision_tower_sees_what_qwens_processors_give_it() {
        let seen = |size, frames| Footage { size, frames }.vision_size();
        assert_eq!(seen([64, 96], 1), [224, 320]);
        assert_eq!(seen([1344, 768], 124), [1344, 768]);
        assert_eq!(seen([1344, 768], 362), [1152, 640]);
    }
}
