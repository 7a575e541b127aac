//! Animated PNG and WebP, which need no ffmpeg.

use image::ExtendedColorType;
use image::codecs::webp::WebPEncoder;
use png::{BlendOp, DisposeOp};

use super::{Folder, assert_refused, frames};
use crate::media::footage::{Clip, MediaKind, Picture};

/// Flat frames of 2x2, whose level is their number.
fn apng(delays_ms: &[u16]) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut encoder = png::Encoder::new(&mut bytes, 2, 2);
    encoder.set_animated(delays_ms.len() as u32, 0).unwrap();
    let mut writer = encoder.write_header().unwrap();
    for (level, &delay_ms) in (0..).zip(delays_ms) {
        writer.set_frame_delay(delay_ms, 1000).unwrap();
        writer.write_image_data(&[level; 4]).unwrap();
    }
    writer.finish().unwrap();
    bytes
}

/// The frames of [`apng`], as a WebP.
fn webp(delays_ms: &[u16]) -> Vec<u8> {
    webp_of((0..).zip(delays_ms).map(|(level, &delay_ms)| (2, [level, level, level, 255], delay_ms, 2)))
}

/// On a canvas of 2x2, each frame is a flat square at the top left: its side, its pixel, its delay and its flags.
fn webp_of(frames: impl IntoIterator<Item = (u8, [u8; 4], u16, u8)>) -> Vec<u8> {
    let chunk = |kind: &[u8], data: &[u8]| [kind, &(data.len() as u32).to_le_bytes(), data].concat();
    let mut body =
        [&b"WEBP"[..], &chunk(b"VP8X", &[0x12, 0, 0, 0, 1, 0, 0, 1, 0, 0]), &chunk(b"ANIM", &[0; 6])].concat();
    for (side, pixel, delay_ms, flags) in frames {
        let (mut still, pixels) = (Vec::new(), pixel.repeat((side * side).into()));
        WebPEncoder::new_lossless(&mut still)
            .encode(&pixels, side.into(), side.into(), ExtendedColorType::Rgba8)
            .unwrap();
        let place = [0, 0, 0, 0, 0, 0, side - 1, 0, 0, side - 1, 0, 0];
        body.extend(chunk(b"ANMF", &[&place[..], &delay_ms.to_le_bytes(), &[0, flags], &still[12..]].concat()));
    }
    chunk(b"RIFF", &body)
}

#[test]
fn taking_off_a_webps_frame_leaves_the_rest_of_the_canvas() {
    let bytes = webp_of([(2, [10, 10, 10, 255], 42, 0), (1, [20, 20, 20, 255], 42, 1), (2, [99, 99, 99, 0], 42, 0)]);
    let folder = Folder::new();
    let shown = frames(&folder.write("a.webp", bytes), 9);
    assert_eq!(Vec::from_iter(shown.iter().map(|frame| [frame.rgb[0], frame.rgb[3]])), [[10, 10], [20, 10], [255, 10]]);
}

#[test]
fn an_animation_is_a_clip_that_follows_its_delays() {
    let folder = Folder::new();
    for encode in [apng, webp] {
        for (delays_ms, expected) in [
            (&[250, 125, 42][..], vec![0, 0, 0, 0, 0, 0, 1, 1, 1, 2]),
            (&[33; 5], vec![0, 1, 3, 4]),
            // As ComfyUI saves 24 frames a second.
            (&[41; 39], Vec::from_iter(0..39)),
            (&[0, 10], vec![0, 0, 1, 1, 1]),
        ] {
            let path = folder.write("a", encode(delays_ms));
            assert_eq!(MediaKind::of(&path).unwrap(), MediaKind::Clip);
            assert_eq!(Vec::from_iter(frames(&path, 99).iter().map(|frame| frame.rgb[0])), expected);
            assert_eq!(Picture::read(&path).unwrap().0.rgb, [0; 12]);
        }
        let (bytes, mut levels) = (encode(&[42; 60]), Vec::new());
        let clip = Clip::probe(&folder.write("a", &bytes), 50).unwrap();
        let keep = |frame: Picture| {
            levels.push(frame.rgb[0]);
            Ok(())
        };
        clip.for_each_frame(47..50, keep).unwrap();
        assert_eq!((levels, clip.is_cut), (vec![47, 48, 49], true));

        let path = folder.write("a", &bytes[..bytes.len() * 9 / 10]);
        assert_refused(Clip::probe(&path, 5), &path, "cut short");
        assert_eq!(MediaKind::of(&folder.write("a", encode(&[2000]))).unwrap(), MediaKind::Picture);
    }
}

#[test]
fn a_pngs_frames_are_drawn_and_taken_off_as_they_say() {
    let mut bytes = Vec::new();
    let mut encoder = png::Encoder::new(&mut bytes, 2, 1);
    encoder.set_color(png::ColorType::GrayscaleAlpha);
    encoder.set_animated(4, 0).unwrap();
    encoder.set_sep_def_img(true).unwrap();
    encoder.set_frame_delay(1, 24).unwrap();
    let mut writer = encoder.write_header().unwrap();
    writer.write_image_data(&[99, 255, 99, 255]).unwrap();
    writer.write_image_data(&[10, 255, 20, 255]).unwrap();
    writer.set_frame_dimension(1, 1).unwrap();
    writer.set_blend_op(BlendOp::Over).unwrap();
    for (x, pixel, dispose) in
        [(1, [220, 128], DisposeOp::Previous), (0, [40, 255], DisposeOp::Background), (1, [7, 0], DisposeOp::None)]
    {
        writer.set_frame_position(x, 0).unwrap();
        writer.set_dispose_op(dispose).unwrap();
        writer.write_image_data(&pixel).unwrap();
    }
    writer.finish().unwrap();
    let folder = Folder::new();
    let path = folder.write("a.png", bytes);
    let levels = |picture: &Picture| [picture.rgb[0], picture.rgb[3]];
    assert_eq!(Vec::from_iter(frames(&path, 99).iter().map(levels)), [[10, 20], [10, 120], [40, 20], [255, 20]]);
    assert_eq!(levels(&Picture::read(&path).unwrap().0), [10, 20]);
}
