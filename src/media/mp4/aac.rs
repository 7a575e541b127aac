//! Stereo AAC-LC of any length, in bounded memory.
//!
//! The library's encoder does not stream: it keeps all of its input until it is finished. So a long sound is encoded in
//! overlapping segments, which are spliced. That works because a packet depends only on its two packets' worth of
//! samples and on its choice of window.

use std::io;
use std::ops::Range;

use rusty_aac::{AacEncoder, AacEncoderConfig};

use super::scratch::{Extent, Scratch};

pub const BITS_PER_SECOND: u32 = 320_000;
pub const SAMPLES_PER_PACKET: u32 = 1024;
/// The decoded sound is late by this much, because the first packet only primes the decoder's overlap.
pub const DELAY_SAMPLES: u32 = SAMPLES_PER_PACKET;

/// Sound is stored in blocks of about a second. Neighbouring segments share one.
const BLOCK_PACKETS: usize = 32;
const BLOCK_SAMPLES: usize = BLOCK_PACKETS * SAMPLES_PER_PACKET as usize;
const SEGMENT_BLOCKS: usize = 16;

/// Sound that waits unencoded in the scratch file, because its length is not known until the picture ends.
#[derive(Default)]
pub struct Encoder {
    blocks: Vec<Extent>,
    /// The block that is not full yet, as pairs of left and right.
    tail: Vec<[f32; 2]>,
}

impl Encoder {
    pub fn push(&mut self, [left, right]: [&[f32]; 2], scratch: &Scratch) -> io::Result<()> {
        let in_range = |sample: &f32| if sample.is_nan() { 0.0 } else { sample.clamp(-1.0, 1.0) };
        for (left, right) in left.iter().zip(right) {
            self.tail.push([left, right].map(in_range));
            if self.tail.len() == BLOCK_SAMPLES {
                self.store_tail(scratch)?;
            }
        }
        Ok(())
    }

    /// Cuts or pads the sound to `samples` samples, and returns the packets that cover those and the delay.
    pub fn finish(mut self, samples: usize, sample_rate_hz: u32, scratch: &Scratch) -> io::Result<Vec<Extent>> {
        const STEP_PACKETS: usize = (SEGMENT_BLOCKS - 1) * BLOCK_PACKETS;
        self.store_tail(scratch)?;
        let mut stored = Vec::with_capacity(samples.div_ceil(SAMPLES_PER_PACKET as usize) + 1);
        // The packets that the previous segment made of the shared block.
        let mut shared = Vec::new();
        for start in (0..samples).step_by(STEP_PACKETS * SAMPLES_PER_PACKET as usize) {
            let end = samples.min(start + SEGMENT_BLOCKS * BLOCK_SAMPLES);
            let mut packets = self.encode_segment(start..end, sample_rate_hz, scratch)?;
            let seam = seam(&shared, &packets);
            packets[..seam].swap_with_slice(&mut shared[..seam]);
            if end < samples {
                shared = packets.drain(STEP_PACKETS..).take(BLOCK_PACKETS).collect();
            }
            for packet in packets {
                stored.push(scratch.append(&packet)?);
            }
            if end == samples {
                break;
            }
        }
        Ok(stored)
    }

    fn store_tail(&mut self, scratch: &Scratch) -> io::Result<()> {
        self.blocks.push(scratch.append(bytemuck::cast_slice(&self.tail))?);
        self.tail.clear();
        Ok(())
    }

    /// Encodes a range of samples, which must start with a block.
    fn encode_segment(&self, samples: Range<usize>, rate_hz: u32, scratch: &Scratch) -> io::Result<Vec<Vec<u8>>> {
        let mut encoder = AacEncoder::new(AacEncoderConfig { bitrate_bps: BITS_PER_SECOND, ..Default::default() });
        for start in samples.clone().step_by(BLOCK_SAMPLES) {
            let mut pairs: Vec<[f32; 2]> = match self.blocks.get(start / BLOCK_SAMPLES) {
                Some(&block) => bytemuck::pod_collect_to_vec(&scratch.read(block)?),
                None => Vec::new(),
            };
            pairs.resize(BLOCK_SAMPLES.min(samples.end - start), [0.0; 2]);
            encoder.push_pcm(pairs.as_flattened(), 2, rate_hz).map_err(io::Error::other)?;
        }
        encoder.finish();
        // After `finish`, the only error is the end of the stream.
        Ok(std::iter::from_fn(|| encoder.next_packet().ok()).map(|packet| packet.data).collect())
    }
}

/// The first packet to take from the `later` of two encodings of the same sound.
///
/// Overlapping windows cancel each other's aliasing only if their slopes match. The encoder judges an attack against
/// the level of its whole input, so two segments may choose different windows, and the seam goes where they agree. They
/// can disagree for a whole block only on attacks that are far quieter than the rest of one segment. The seam is never
/// at the later one's first packet, which lacks the sound before it.
fn seam(earlier: &[Vec<u8>], later: &[Vec<u8>]) -> usize {
    let agrees = |&index: &usize| window_sequence(&earlier[index]) == window_sequence(&later[index]);
    (1..earlier.len()).find(agrees).unwrap_or(earlier.len())
}

/// The two bits that name a packet's window. Before them come 3 bits of type, 4 of tag, `common_window` and a reserved
/// bit.
fn window_sequence(packet: &[u8]) -> Option<u8> {
    packet.get(1).map(|byte| (byte >> 5) & 0b11)
}
