//! Lays out the frames of a picture or a clip for the two encoders that read them.

use super::footage::{Filter, Picture};
use h3run_plan::{Footage, VISION_BLOCK_FRAMES, VISION_FRAME_STEP, VISION_PATCH_PIXELS, VISION_PATCH_VALUES, by_patch};

pub struct EncoderInputs {
    footage: Footage,
    frames_pushed: u32,
    /// For the video VAE's encoder: whole frames of packed RGB.
    pub pixels: Vec<u8>,
    /// For the text encoder's vision tower: every `VISION_FRAME_STEP`th frame, resized and cut into patches.
    pub patches: Vec<u8>,
}

impl EncoderInputs {
    /// Empty inputs for one picture or clip. It gets patches only if it `is_in_prompt`.
    pub fn new(footage: Footage, is_in_prompt: bool) -> Self {
        let pixels =
            Vec::with_capacity(footage.encoded_frames() as usize * 3 * (footage.size[0] * footage.size[1]) as usize);
        let patches = if is_in_prompt { footage.vision_patches() } else { 0 };
        Self { footage, frames_pushed: 0, pixels, patches: vec![0; patches as usize * VISION_PATCH_VALUES as usize] }
    }

    /// Adds the next frame, which must already have the footage's size.
    pub fn push(&mut self, frame: Picture) {
        if self.frames_pushed < self.footage.encoded_frames() {
            self.pixels.extend_from_slice(&frame.rgb);
        }
        if !self.patches.is_empty() && self.frames_pushed.is_multiple_of(VISION_FRAME_STEP) {
            self.add_patches(
                &frame.resized(self.footage.vision_size(), Filter::Bicubic),
                self.frames_pushed / VISION_FRAME_STEP,
            );
        }
        self.frames_pushed += 1;
    }

    /// Cuts a frame into patches. A patch spans a pair of frames, and is laid out as `[channel, frame, y, x]`. The
    /// first frame of a pair is written to both places, so that a picture, or a clip's unpaired last frame, is paired
    /// with itself.
    fn add_patches(&mut self, frame: &Picture, index: u32) {
        const SIDE: usize = VISION_PATCH_PIXELS as usize;
        let block_bytes = self.patches.len() / self.footage.vision_blocks() as usize;
        let block = &mut self.patches[(index / VISION_BLOCK_FRAMES) as usize * block_bytes..][..block_bytes];
        let places = by_patch(frame.size.map(|side| side / VISION_PATCH_PIXELS));
        for (patch, [down, across]) in block.chunks_mut(VISION_PATCH_VALUES as usize).zip(places) {
            let planes = (0..).zip(patch.chunks_mut(SIDE * SIDE));
            for (plane, values) in
                planes.filter(|(plane, _)| plane % VISION_BLOCK_FRAMES >= index % VISION_BLOCK_FRAMES)
            {
                for (pixel, value) in values.iter_mut().enumerate() {
                    let (y, x) = (down as usize * SIDE + pixel / SIDE, across as usize * SIDE + pixel % SIDE);
                    *value = frame.rgb[(y * frame.size[0] as usize + x) * 3 + (plane / VISION_BLOCK_FRAMES) as usize];
                }
            }
        }
    }
}
