//! HEIC and AVIF. `tests/golden/photos.py` makes the files, which have four flat quarters.

use std::path::{Path, PathBuf};

use image::{RgbImage, imageops};

use super::{Folder, assert_near, assert_refused, frames, pixel, position};
use crate::media::footage::{MediaKind, Picture};
use crate::testing::checks::has_ffmpeg;

const QUARTERS: [[u8; 3]; 4] = [[200, 60, 50], [60, 160, 70], [40, 80, 190], [220, 200, 30]];
const WHITE: [u8; 3] = [255; 3];

fn photo(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/golden/photos").join(name)
}

fn with_last(last: [u8; 3]) -> [[u8; 3]; 4] {
    [QUARTERS[0], QUARTERS[1], QUARTERS[2], last]
}

/// Looks at every pixel but those near an edge between two quarters.
#[track_caller]
fn assert_quarters(what: &str, picture: &Picture, expected: &[[u8; 3]]) {
    let [width, height] = picture.size;
    for y in (0..height).filter(|y| y.abs_diff(height / 2) > 6) {
        for x in (0..width).filter(|x| x.abs_diff(width / 2) > 6) {
            let quarter = 2 * usize::from(y > height / 2) + usize::from(x > width / 2);
            assert_near(what, pixel(picture, [x, y]), expected[quarter], 4);
        }
    }
}

#[test]
fn tiles_crops_alpha_and_colours_are_as_a_viewer_shows_them() {
    if !has_ffmpeg() {
        return;
    }
    for (name, size, expected) in [
        ("tiled.heic", [150, 100], QUARTERS),
        ("transparent.heic", [75, 49], with_last(WHITE)),
        ("cropped.avif", [24, 20], [QUARTERS[1]; 4]),
        ("premultiplied.avif", [64, 64], with_last([237, 227, 142])),
        ("hlg.avif", [64, 64], [[237; 3]; 4]),
    ] {
        let (picture, _) = Picture::read(&photo(name)).unwrap();
        assert_eq!((picture.size, Picture::size_of(&photo(name)).unwrap()), (size, size), "{name}");
        assert_eq!(MediaKind::of(&photo(name)).unwrap(), MediaKind::Picture);
        assert_quarters(name, &picture, &expected);
    }
    assert_near("Display P3", pixel(&Picture::read(&photo("p3.heic")).unwrap().0, [8, 8]), [217, 42, 38], 3);
}

#[test]
fn a_photo_is_turned_and_then_mirrored() {
    if !has_ffmpeg() {
        return;
    }
    let (folder, mut bytes) = (Folder::new(), std::fs::read(photo("turned.avif")).unwrap());
    let [turns_at, axis_at] = [b"irot", b"imir"].map(|kind| position(&bytes, kind) + 4);
    let mut turned = RgbImage::from_raw(2, 2, with_last(WHITE).concat()).unwrap();
    for turns in 0..4 {
        for (axis, expected) in [(0, imageops::flip_vertical(&turned)), (1, imageops::flip_horizontal(&turned))] {
            (bytes[turns_at], bytes[axis_at]) = (turns, axis);
            let (picture, _) = Picture::read(&folder.write("a.avif", &bytes)).unwrap();
            assert_eq!(picture.size, if turns % 2 == 0 { [192, 128] } else { [128, 192] });
            assert_quarters(&format!("{turns} turns, axis {axis}"), &picture, expected.as_chunks().0);
        }
        turned = imageops::rotate270(&turned);
    }
}

#[test]
fn an_animated_avif_is_a_clip_with_its_alpha() {
    if !has_ffmpeg() {
        return;
    }
    assert_eq!(MediaKind::of(&photo("animated.avif")).unwrap(), MediaKind::Clip);
    let frames = frames(&photo("animated.avif"), 99);
    assert_eq!(frames.len(), 6);
    for (frame, last) in frames.iter().step_by(2).zip([WHITE, QUARTERS[3], WHITE]) {
        assert_quarters("a frame", frame, &with_last(last));
    }
}

#[test]
fn a_damaged_photo_is_refused_and_never_crashes() {
    let (folder, whole) = (Folder::new(), std::fs::read(photo("tiled.heic")).unwrap());
    let path = folder.write("a.heic", &whole[..whole.len() - 9]);
    assert_refused(Picture::size_of(&path), &path, "cut short");
    let mut refusals = 0;
    for at in 0..position(&whole, b"mdat") {
        for value in [0, 0xFF] {
            let mut bytes = whole.clone();
            bytes[at] = value;
            refusals += usize::from(Picture::loading_bytes(&folder.write("a.heic", bytes), [32, 32]).is_err());
        }
    }
    assert!(refusals > 100);
}
