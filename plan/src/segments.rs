//! Cuts a clip into the segments that a video decoder takes one at a time, so that the clip's length changes no buffer.

use crate::{CHUNK_LATENTS, TAIL_LATENTS, Variant};
use std::ops::Range;

/// The chunks that a segment decodes. With this many, reading the decoder's weights again takes a small part of its time.
const SEGMENT_CHUNKS: u32 = 8;
/// The chunks that the Sol decoder reads on each side of those, as context. Decoding a clip whole has a reach of twelve,
/// and that would take four times the work and the memory.
const SOL_CONTEXT_CHUNKS: u32 = 1;

/// Some whole chunks of a clip, with the two latents that follow them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Segment {
    pub is_first: bool,
    pub is_last: bool,
}

impl Segment {
    pub const WHOLE: Self = Self { is_first: true, is_last: true };

    /// The segments of a clip of this many chunks, each with the chunks that it reads. Those of the Sol decoder overlap.
    pub fn cut(variant: &Variant, chunks: u32) -> Vec<(Self, Range<u32>)> {
        let overlap = if variant.has_sol_decoder() { 2 * SOL_CONTEXT_CHUNKS } else { 0 };
        let count = chunks.saturating_sub(overlap).div_ceil(SEGMENT_CHUNKS).max(1);
        Vec::from_iter((0..count).map(|index| {
            let (segment, start) = (Self { is_first: index == 0, is_last: index + 1 == count }, index * SEGMENT_CHUNKS);
            (segment, start..chunks.min(start + SEGMENT_CHUNKS + overlap))
        }))
    }

    /// Of a segment's latent frames, those that the Sol decoder turns into pixels. The others are context.
    pub(crate) fn without_context(self, latent_frames: u32) -> Range<u32> {
        let context = SOL_CONTEXT_CHUNKS * CHUNK_LATENTS;
        let start = if self.is_first { 0 } else { context };
        start..if self.is_last { latent_frames } else { latent_frames - context - TAIL_LATENTS }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ReplacementDecoder;

    #[test]
    fn the_sol_decoders_segments_give_each_latent_once_and_have_a_bounded_size() {
        let variant = Variant { replacement_decoder: Some(ReplacementDecoder::Sol), ..Variant::default() };
        for chunks in 1..50 {
            let mut given = Vec::new();
            for (segment, read) in Segment::cut(&variant, chunks) {
                let own = segment.without_context(read.len() as u32 * CHUNK_LATENTS + TAIL_LATENTS);
                given.extend(own.map(|latent| read.start * CHUNK_LATENTS + latent));
                assert!(read.len() <= 10 && (segment == Segment::WHOLE) == (chunks <= 10));
            }
            assert_eq!(given, Vec::from_iter(0..chunks * CHUNK_LATENTS + TAIL_LATENTS));
        }
    }
}
