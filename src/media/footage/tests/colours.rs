//! Levels, matrices, HDR, profiles and alpha.

use image::codecs::{jpeg::JpegEncoder, png::PngEncoder, webp::WebPEncoder};
use image::{ExtendedColorType as Color, ImageEncoder};
use moxcms::ColorProfile;
use std::path::PathBuf;

use super::{Folder, assert_near, assert_refused, frames, pixel};
use crate::media::footage::{Clip, Picture};
use crate::testing::checks::has_ffmpeg;

/// Red's and blue's shares of luma.
const BT601: [f64; 2] = [0.299, 0.114];
const BT709: [f64; 2] = [0.2126, 0.0722];
const BT2020: [f64; 2] = [0.2627, 0.0593];
/// This colour of Display P3 is that of sRGB, by the two standards' matrices.
const IN_P3: [u8; 3] = [200, 60, 50];
const IN_SRGB: [u8; 3] = [217, 42, 38];

/// Limited-range Y, U and V on the scale of 8 bits, from signals between 0 and 1.
fn yuv([red, green, blue]: [f64; 3], [red_share, blue_share]: [f64; 2]) -> [f64; 3] {
    let luma = red_share * red + (1.0 - red_share - blue_share) * green + blue_share * blue;
    let chroma = |signal: f64, share: f64| 128.0 + 112.0 * (signal - luma) / (1.0 - share);
    [16.0 + 219.0 * luma, chroma(blue, blue_share), chroma(red, red_share)]
}

/// One flat frame in 4:2:0, of 8 or 10 bits. `tags` are for ffmpeg's `setparams` filter.
fn flat_clip(folder: &Folder, [width, height]: [usize; 2], bits: u32, yuv: [f64; 3], tags: &str) -> PathBuf {
    let mut bytes = Vec::new();
    for (level, count) in yuv.into_iter().zip([4, 1, 1]) {
        let sample = ((level * f64::from(1 << (bits - 8))).round() as u16).to_le_bytes();
        bytes.extend(sample[..bits.div_ceil(8) as usize].repeat(count * width * height / 4));
    }
    folder.write("raw", bytes);
    let format = if bits == 8 { "yuv420p" } else { "yuv420p10le" };
    let input = format!("-f rawvideo -pix_fmt {format} -s {width}x{height} -r 24 -i raw");
    // Versions of ffmpeg take the tags either from the frames or from these options.
    let options = tags.replace("color_", "-color_").replace("colorspace", "-colorspace").replace([':', '='], " ");
    let filter = if tags.is_empty() { "null".into() } else { format!("setparams={tags}") };
    folder.ffmpeg(&format!("{input} -vf {filter} {options} -c:v ffv1"), "a.mkv")
}

fn first_pixel(path: &std::path::Path) -> [u8; 3] {
    pixel(&frames(path, 1)[0], [1, 1])
}

fn signals(levels: [u8; 3]) -> [f64; 3] {
    levels.map(|level| f64::from(level) / 255.0)
}

#[test]
fn yuv_is_read_at_its_own_levels() {
    if !has_ffmpeg() {
        return;
    }
    let folder = Folder::new();
    for (bits, levels) in [(8, [60, 110, 60]), (8, [128; 3]), (10, [200, 60, 50]), (10, [255; 3])] {
        let path = flat_clip(&folder, [32, 16], bits, yuv(signals(levels), BT709), "colorspace=bt709");
        assert_near(&format!("{bits} bits"), first_pixel(&path), levels, 0);
        assert_eq!(Clip::probe(&path, 1).unwrap().conversions(), ["accurate levels"]);
    }
    let rgb = folder.ffmpeg("-i a.mkv -c:v png -pix_fmt rgb24", "a.mov");
    assert!(Clip::probe(&rgb, 1).unwrap().conversions().is_empty());
}

#[test]
fn chroma_stays_in_its_place() {
    if !has_ffmpeg() {
        return;
    }
    // Only the chroma of column 16 has any colour.
    let chroma = [[128; 8], [200, 128, 128, 128, 128, 128, 128, 128]].concat().repeat(4);
    let folder = Folder::new();
    folder.write("raw", [vec![128; 32 * 8], chroma.clone(), chroma].concat());
    let path = folder.ffmpeg("-f rawvideo -pix_fmt yuv420p -s 32x8 -r 24 -i raw -c:v ffv1", "a.mkv");
    let frame = &frames(&path, 1)[0];
    assert_near("either side", pixel(frame, [15, 4]), pixel(frame, [17, 4]), 1);
}

#[test]
fn an_untagged_clip_is_bt709_unless_it_is_sd() {
    if !has_ffmpeg() {
        return;
    }
    let (folder, green) = (Folder::new(), [60, 160, 70]);
    for (size, shares, tags) in [
        ([1280, 16], BT709, ""),
        ([16, 720], BT709, ""),
        ([1024, 576], BT601, ""),
        ([1280, 16], BT601, "colorspace=smpte170m"),
    ] {
        let path = flat_clip(&folder, size, 8, yuv(signals(green), shares), tags);
        assert_near(&format!("{size:?} {tags}"), first_pixel(&path), green, 1);
    }
    let path = flat_clip(&folder, [16, 16], 8, [128.0; 3], "colorspace=ycgco");
    assert_refused(Clip::probe(&path, 1), &path, "ycgco");
}

/// The light that a colour of BT.709 has under BT.1886 with a white of 203 nits, in BT.2020's primaries (BT.2087).
fn nits(levels: [u8; 3]) -> [f64; 3] {
    let light = signals(levels).map(|signal| 203.0 * signal.powf(2.4));
    [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]
        .map(|row| (0..3).map(|channel| row[channel] * light[channel]).sum())
}

fn pq(nits: [f64; 3]) -> [f64; 3] {
    nits.map(|nits| (nits / 1e4).powf(0.1593017578125))
        .map(|power| ((0.8359375 + 18.8515625 * power) / (1.0 + 18.6875 * power)).powf(78.84375))
}

fn hlg(nits: [f64; 3]) -> [f64; 3] {
    let luminance = (0.2627 * nits[0] + 0.6780 * nits[1] + 0.0593 * nits[2]) / 1e3;
    nits.map(|nits| nits / 1e3 * luminance.powf(-0.2 / 1.2)).map(|light| {
        if light <= 1.0 / 12.0 {
            (3.0 * light).sqrt()
        } else {
            0.17883277 * (12.0 * light - 0.28466892).ln() + 0.55991073
        }
    })
}

#[test]
fn hdr_keeps_ordinary_colours_and_has_room_for_highlights() {
    if !has_ffmpeg() {
        return;
    }
    let folder = Folder::new();
    for (transfer, encode) in [("arib-std-b67", hlg as fn(_) -> _), ("smpte2084", pq)] {
        let tags = format!("colorspace=bt2020nc:color_primaries=bt2020:color_trc={transfer}");
        for (nits, expected) in [
            (nits([200, 60, 50]), [200, 60, 50]),
            (nits([40; 3]), [40; 3]),
            ([203.0; 3], [237; 3]),
            ([1000.0; 3], [255; 3]),
        ] {
            let path = flat_clip(&folder, [16, 16], 10, yuv(encode(nits), BT2020), &tags);
            assert_near(transfer, first_pixel(&path), expected, 2);
        }
    }
}

#[test]
fn a_clip_with_wide_primaries_becomes_srgb() {
    if !has_ffmpeg() {
        return;
    }
    let (folder, tags) = (Folder::new(), "colorspace=bt709:color_primaries=smpte432:color_trc=bt709");
    for (levels, expected) in [(IN_P3, IN_SRGB), ([90; 3], [90; 3])] {
        let path = flat_clip(&folder, [16, 16], 10, yuv(signals(levels), BT709), tags);
        assert_near("Display P3", first_pixel(&path), expected, 1);
    }
}

#[test]
fn a_clips_hidden_colours_never_show() {
    if !has_ffmpeg() {
        return;
    }
    let folder = Folder::new();
    folder.write("raw", [[0, 200, 0, 0].repeat(16), [200, 0, 0, 255].repeat(16)].concat().repeat(2 * 16));
    for (codec, name) in [("png", "a.mov"), ("prores_ks -profile:v 4444", "b.mov"), ("libvpx-vp9", "a.webm")] {
        let format = if name == "a.webm" { "-pix_fmt yuva420p -lossless 1" } else { "" };
        let input = "-f rawvideo -pix_fmt rgba -s 32x16 -r 24 -i raw";
        let frame = &frames(&folder.ffmpeg(&format!("{input} -c:v {codec} {format}"), name), 1)[0];
        assert_near(codec, pixel(frame, [4, 8]), [0; 3], 0);
        assert_near(codec, pixel(frame, [28, 8]), [200, 0, 0], 3);
    }
}

/// A flat picture as PNG, JPEG and WebP.
fn with_profile(folder: &Folder, pixel: &[u8], profile: &[u8]) -> [PathBuf; 3] {
    fn write(mut encoder: impl ImageEncoder, pixel: &[u8], profile: &[u8]) {
        encoder.set_icc_profile(profile.into()).unwrap();
        encoder.write_image(&pixel.repeat(64), 8, 8, if pixel.len() == 1 { Color::L8 } else { Color::Rgb8 }).unwrap();
    }
    let [mut png, mut jpeg, mut webp] = [Vec::new(), Vec::new(), Vec::new()];
    write(PngEncoder::new(&mut png), pixel, profile);
    write(JpegEncoder::new_with_quality(&mut jpeg, 100), pixel, profile);
    write(WebPEncoder::new_lossless(&mut webp), pixel, profile);
    [("a.png", png), ("a.jpg", jpeg), ("a.webp", webp)].map(|(name, bytes)| folder.write(name, bytes))
}

#[test]
fn a_profile_is_applied_unless_it_is_srgb_or_damaged() {
    let folder = Folder::new();
    let [p3, srgb] = [ColorProfile::new_display_p3(), ColorProfile::new_srgb()].map(|it| it.encode().unwrap());
    for (profile, expected) in [(&p3[..], IN_SRGB), (&srgb, IN_P3), (&p3[..100], IN_P3)] {
        for path in with_profile(&folder, &IN_P3, profile) {
            let levels_max = if path.ends_with("a.jpg") { 2 } else { u8::from(expected == IN_SRGB) };
            assert_near(path.to_str().unwrap(), pixel(&Picture::read(&path).unwrap().0, [1, 1]), expected, levels_max);
            assert_eq!(Picture::conversions(&path).unwrap().is_empty(), expected == IN_P3);
        }
    }
    // Half of white's light is level 188 in sRGB.
    for path in &with_profile(&folder, &[128], &ColorProfile::new_gray_with_gamma(1.0).encode().unwrap())[..2] {
        assert_near("grey", pixel(&Picture::read(path).unwrap().0, [1, 1]), [188; 3], 1);
    }
}

#[test]
fn a_png_may_describe_its_colours_without_a_profile() {
    let folder = Folder::new();
    let words = |values: &[u32]| Vec::from_iter(values.iter().flat_map(|value| value.to_be_bytes()));
    for (kind, data, levels, expected) in [
        (b"cICP", vec![12, 13, 0, 1], IN_P3, IN_SRGB),
        (b"cICP", vec![1, 1, 0, 1], IN_P3, IN_P3),
        (b"cICP", vec![9, 18, 0, 1], [191; 3], [237; 3]),
        (b"cHRM", words(&[31270, 32900, 68000, 32000, 26500, 69000, 15000, 6000]), IN_P3, IN_SRGB),
        (b"cHRM", words(&[31270, 32900, 64000, 33000, 30000, 60000, 15000, 6000]), IN_P3, IN_P3),
        (b"gAMA", words(&[100_000]), [128; 3], [188; 3]),
        (b"gAMA", words(&[45455]), [20; 3], [20; 3]),
    ] {
        let mut bytes = Vec::new();
        let mut encoder = png::Encoder::new(&mut bytes, 1, 1);
        encoder.set_color(png::ColorType::Rgb);
        let mut writer = encoder.write_header().unwrap();
        writer.write_chunk(png::chunk::ChunkType(*kind), &data).unwrap();
        writer.write_image_data(&levels).unwrap();
        writer.finish().unwrap();
        let (picture, _) = Picture::read(&folder.write("a.png", bytes)).unwrap();
        assert_near(&format!("{data:?}"), pixel(&picture, [0, 0]), expected, u8::from(levels != expected));
    }
}
