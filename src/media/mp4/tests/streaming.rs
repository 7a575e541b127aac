//! Sound that arrives in blocks, and that is too long to be encoded at once.

use rusty_aac::{AacEncoder, AacEncoderConfig};

use super::*;
use crate::media::mp4::aac;
use crate::media::mp4::scratch::Scratch;

const PACKET: usize = aac::SAMPLES_PER_PACKET as usize;

fn packets(sound: &[f32], samples: usize) -> Vec<Vec<u8>> {
    let (mut encoder, scratch) = (aac::Encoder::default(), Scratch::new(tempfile::tempfile().unwrap()));
    encoder.push([sound; 2], &scratch).unwrap();
    let extents = encoder.finish(samples, 32_000, &scratch).unwrap();
    extents.into_iter().map(|extent| scratch.read(extent).unwrap()).collect()
}

#[test]
fn the_order_and_the_blocks_do_not_change_the_bytes() {
    let format = canvas(32, 32);
    let [left, right] = [200.0, 1500.0].map(|start_hz| sweep(70_000, start_hz));
    let frames = || (0..39).map(|frame| waves(format, frame));
    // This one gets no more sound than it keeps.
    let expected = std::fs::read(write_clip(format, frames(), [&left[..52_000], &right[..52_000]])).unwrap();
    for (block_samples, blocks_per_frame) in [(70_000, 1), (1, 70_000), (1333, 1), (32_768, 0), (1025, 3)] {
        let mut writer = writer(format, Quality::High);
        let mut blocks = left.chunks(block_samples).zip(right.chunks(block_samples));
        for rgb in frames() {
            blocks.by_ref().take(blocks_per_frame).for_each(|block| writer.push_sound(block.into()).unwrap());
            writer.push_frame(&rgb).unwrap();
        }
        blocks.for_each(|block| writer.push_sound(block.into()).unwrap());
        assert!(std::fs::read(finish(writer, &Tags::default())).unwrap() == expected, "blocks of {block_samples}");
    }
}

#[test]
fn sound_is_brought_into_range_and_to_length() {
    assert_eq!(packets(&[0.5, f32::NAN, f32::INFINITY, -3.0], 6), packets(&[0.5, 0.0, 1.0, -1.0, 0.0, 0.0, 1.0], 6));
}

#[test]
fn packets_just_cover_the_delay_and_the_sound() {
    // The long ones end around the end of a segment.
    for (samples, count) in [(1, 2), (1024, 2), (1025, 3), (512 * PACKET, 513), (512 * PACKET + 1, 514)] {
        assert_eq!(packets(&[], samples).len(), count);
    }
}

#[test]
fn a_spliced_sound_has_the_packets_of_one_encoded_whole() {
    let sound = Vec::from_iter((0..1000 * PACKET + 5).map(|index| 0.3 * (index as f32 * 0.07).sin()));
    let mut whole = AacEncoder::new(AacEncoderConfig { bitrate_bps: aac::BITS_PER_SECOND, ..Default::default() });
    whole.push_pcm_planar(&[&sound, &sound], 32_000).unwrap();
    whole.finish();
    let whole = std::iter::from_fn(|| whole.next_packet().ok()).map(|packet| packet.data);
    assert!(whole.eq(packets(&sound, sound.len())));
}

#[test]
fn windows_match_at_a_seam_where_the_segments_disagree() {
    if !has_ffmpeg() {
        return;
    }
    // The second segment starts at packet 480. The soft clicks there are attacks to the first segment, which is
    // otherwise silent, but not to the second, which is loud.
    let mut sound = vec![0.0; 576 * PACKET];
    (478..486).for_each(|packet| sound[packet * PACKET + 700..][..24].fill(0.02));
    sound[520 * PACKET..].copy_from_slice(&sweep(56 * PACKET, 200.0));
    let format = Mp4Format { frames_per_second: 1, ..canvas(32, 32) };
    let clip = write_clip(format, (0..19).map(|frame| waves(format, frame)), [&sound, &sound]);
    let [decoded, _] = decoded_sound(clip.path());
    for packet in 478..486 {
        let span = packet * PACKET..(packet + 1) * PACKET;
        let snr_db = snr_db(&sound[span.clone()], &decoded[span]);
        assert!(snr_db > 25.0, "packet {packet}: {snr_db} dB");
    }

    // Window sequences 1 and 2 end with a short slope, and 2 and 3 start with one.
    let sequences_of = |sound: &[f32]| Vec::from_iter(packets(sound, sound.len()).iter().map(|it| (it[1] >> 5) & 3));
    let (sequences, second_alone) = (sequences_of(&sound), sequences_of(&sound[480 * PACKET..]));
    assert_eq!([&sequences[481..486], &second_alone[1..6]], [[2; 5], [0; 5]]);
    assert!(sequences.windows(2).all(|pair| matches!(pair[0], 1 | 2) == matches!(pair[1], 2 | 3)));
}
