//! What the text encoder reads: a label and the vision blocks of each input, and then the prompt.

use crate::error::{Error, Result};
use crate::weights::Tokenizer;
use h3run_plan::{Condition, Conditions, FRAMES_PER_SECOND, VISION_BLOCK_FRAMES, VISION_FRAME_STEP};
use std::iter::repeat_n;

const PROMPT_TOKENS_MAX: usize = 32_768;

pub fn present(tokenizer: &Tokenizer, prompt: &str, items: Vec<Condition>) -> Result<(Vec<u32>, Conditions)> {
    let (mut ids, mut block_starts, mut counts) = (Vec::new(), Vec::new(), [0; 3]);
    let mut label = |kind: usize| {
        counts[kind] += 1;
        tokenizer.encode(&format!("<{} {}>: ", ["Picture", "Video", "Audio"][kind], counts[kind]))
    };
    for item in items.iter().filter(|item| item.is_in_prompt()) {
        if item.sound_latents > 0 {
            ids.extend(label(2)?);
        }
        let Some(footage) = item.footage else { continue };
        ids.extend(label(usize::from(!footage.is_still()))?);
        let pad = tokenizer.marker(if footage.is_still() { "<|image_pad|>" } else { "<|video_pad|>" })?;
        for block in 0..footage.vision_blocks() {
            if !footage.is_still() {
                // Halfway between the block's two frames, of which the second may be the first again.
                let first = block * VISION_BLOCK_FRAMES * VISION_FRAME_STEP;
                let second = Some(first + VISION_FRAME_STEP).filter(|frame| *frame < footage.frames).unwrap_or(first);
                let seconds = f64::from(first + second) / f64::from(2 * FRAMES_PER_SECOND);
                ids.extend(tokenizer.encode(&format!("<{seconds:.1} seconds>"))?);
            }
            ids.push(tokenizer.marker("<|vision_start|>")?);
            block_starts.push(ids.len() as u32);
            ids.extend(repeat_n(pad, footage.tokens_per_block() as usize));
            ids.push(tokenizer.marker("<|vision_end|>")?);
        }
    }

    let own = tokenizer.encode(prompt)?;
    if own.len() > PROMPT_TOKENS_MAX {
        return Err(Error::bad_input(format!(
            "the prompt has {} tokens, and must have from 1 to {PROMPT_TOKENS_MAX}",
            own.len()
        )));
    }
    ids.extend(own);
    Ok((ids, Conditions { items, block_starts, ..Conditions::default() }))
}
