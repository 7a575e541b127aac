//! Stereo AAC-LC for a whole clip.

use std::io;

use rusty_aac::{AacEncoder, AacEncoderConfig};

pub const BITS_PER_SECOND: u32 = 320_000;
pub const SAMPLES_PER_PACKET: u32 = 1024;
/// The decoded sound is late by this much, because the first packet only primes the decoder's overlap.
pub const DELAY_SAMPLES: u32 = SAMPLES_PER_PACKET;

/// Cuts or pads each channel to `samples` samples, and returns the packets that cover those and the delay.
pub fn encode(channels: [&[f32]; 2], samples: usize, sample_rate_hz: u32) -> io::Result<Vec<Vec<u8>>> {
    let mut encoder = AacEncoder::new(AacEncoderConfig { bitrate_bps: BITS_PER_SECOND, ..Default::default() });
    let [left, right] = channels.map(|channel| fit(channel, samples));
    encoder.push_pcm_planar(&[&left, &right], sample_rate_hz).map_err(io::Error::other)?;
    drop((left, right));
    encoder.finish();
    // After `finish`, the only error is the end of the stream.
    Ok(std::iter::from_fn(|| encoder.next_packet().ok()).map(|packet| packet.data).collect())
}

fn fit(channel: &[f32], samples: usize) -> Vec<f32> {
    let in_range = |sample: &f32| if sample.is_nan() { 0.0 } else { sample.clamp(-1.0, 1.0) };
    (0..samples).map(|index| channel.get(index).map_or(0.0, in_range)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_channel_is_brought_into_range_and_to_length() {
        assert_eq!(fit(&[0.5, f32::NAN, f32::INFINITY, -3.0], 6), [0.5, 0.0, 1.0, -1.0, 0.0, 0.0]);
        assert_eq!(fit(&[0.5, 0.25], 1), [0.5]);
    }

    #[test]
    fn packets_just_cover_the_delay_and_the_sound() {
        for (samples, packets) in [(1, 2), (1024, 2), (1025, 3)] {
            assert_eq!(encode([&[], &[]], samples, 32_000).unwrap().len(), packets);
        }
    }
}
