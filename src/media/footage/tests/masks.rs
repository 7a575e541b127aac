use image::{Rgba, RgbaImage};

use super::{Folder, assert_refused};
use crate::error::Result;
use crate::media::Fit;
use crate::media::footage::Mask;

const BLACK: [u8; 4] = [0, 0, 0, 255];
const WHITE: [u8; 4] = [255; 4];

/// For each patch of a canvas of 4x2 patches, whether it is marked.
fn patches(folder: &Folder, [width, height]: [u32; 2], paint: impl Fn(u32, u32) -> [u8; 4]) -> Result<String> {
    let path = folder.write("mask.png", "");
    RgbaImage::from_fn(width, height, |x, y| Rgba(paint(x, y))).save(&path).unwrap();
    let marked = Fit::Auto.marked_patches(&Mask::read(&path)?, [128, 64]);
    Ok(marked.into_iter().map(|is_marked| if is_marked { '1' } else { '0' }).collect())
}

#[test]
fn the_painted_part_is_white_or_transparent() {
    let folder = Folder::new();
    let with = |sky, ground, painted| {
        let paint = move |x, y| {
            if x > 100 && y > 40 {
                painted
            } else if y < 32 {
                sky
            } else {
                ground
            }
        };
        patches(&folder, [128, 64], paint)
    };
    for (sky, ground, painted) in [
        (BLACK, BLACK, WHITE),
        // From a mask editor, over a frame, over a grey frame and over black.
        ([170, 200, 240, 255], [50, 80, 40, 255], [50, 80, 40, 0]),
        ([200, 200, 200, 255], [90, 90, 90, 255], [0, 0, 0, 77]),
        (BLACK, BLACK, [0; 4]),
        // White on a transparent layer, whatever that hides.
        ([0; 4], [255, 255, 255, 0], WHITE),
        ([255, 255, 255, 0], BLACK, WHITE),
    ] {
        assert_eq!(with(sky, ground, painted).unwrap(), "00000001", "{sky:?} {ground:?} {painted:?}");
    }
    let faint = with([170, 200, 240, 255], BLACK, [0, 0, 0, 200]);
    assert_refused(faint, &folder.0.path().join("mask.png"), "half transparent");
}

#[test]
fn a_thin_stroke_survives_scaling_and_nothing_spreads() {
    let folder = Folder::new();
    let white_where = |size, is_white: fn(u32, u32) -> bool| {
        patches(&folder, size, |x, y| if is_white(x, y) { WHITE } else { BLACK }).unwrap()
    };
    assert_eq!(white_where([1000, 500], |x, _| x == 600), "00100010");
    assert_eq!(white_where([1000, 500], |x, y| x >= 500 && y < 250), "00110000");
    assert_eq!(white_where([4, 2], |x, y| (x, y) == (1, 1)), "00000100");
    assert_eq!(white_where([2, 1], |x, _| x == 0), "11001100");
    // A square mask is cropped, as its source is.
    assert_eq!(white_where([256, 256], |x, y| y < 64 || (x, y) == (0, 191)), "00001000");
}
