//! Reads which pixels of a picture are marked: the white ones, or the transparent ones.

use std::path::Path;

use image::{DynamicImage, GrayImage};

use super::picture::Picture;
use super::samples::{Levels, Samples};
use super::still::Still;
use crate::error::{Error, Result};

const HALF: u8 = 128;
/// A level this near to 0 or to 255 counts as that.
const NOISE_LEVELS: u8 = 16;
/// Of the opaque pixels of a drawing in black and white, at most one in this many is something else.
const PIXELS_PER_STRAY: u64 = 50;

pub struct Mask {
    pub size: [u32; 2],
    /// Whether transparency marks it, and not white.
    pub is_in_alpha: bool,
    /// The upright mask, with 1 for each pixel that is marked and otherwise 0.
    marks: Vec<u8>,
}

impl Mask {
    /// Reads a mask in either convention. A mask editor saves the frame itself, with the painted part transparent. A
    /// paint program may save white strokes on a transparent layer, which is the opposite. They are told apart by what
    /// is opaque.
    pub fn read(path: &Path) -> Result<Self> {
        let Samples { header, levels, .. } = Still::open(path)?.read()?;
        let is_in_alpha = levels.pixels().any(|pixel| !is_full(pixel[3])) && !is_drawn_in_white(&levels);
        let is_marked = |pixel: [u8; 4]| if is_in_alpha { pixel[3] < HALF } else { is_visibly_white(pixel) };
        let marks = Vec::from_iter(levels.pixels().map(|pixel| u8::from(is_marked(pixel))));
        drop(levels);
        if !marks.contains(&1) {
            let lack = if is_in_alpha { "no part that is at least half transparent" } else { "no white" };
            let error = Error::bad_file(path, format!("it has {lack}, so it would redo nothing of the picture"));
            return Err(
                error.remedy("paint the part to redo white or erase it, or give --keep video for the sound alone")
            );
        }
        let marks = GrayImage::from_raw(header.size[0], header.size[1], marks);
        let mut image = DynamicImage::from(marks.expect("there is a mark for each pixel"));
        image.apply_orientation(header.orientation);
        Ok(Self { size: header.upright_size(), is_in_alpha, marks: image.into_bytes() })
    }

    /// The mask that one frame of a clip is. It marks what is white.
    pub fn of_frame(frame: &Picture) -> Self {
        let is_marked = |&[red, green, blue]: &[u8; 3]| u8::from(is_visibly_white([red, green, blue, u8::MAX]));
        Self { size: frame.size, is_in_alpha: false, marks: frame.rgb.as_chunks().0.iter().map(is_marked).collect() }
    }

    /// For each square of `cell_pixels` on the canvas, in rows, whether a marked pixel falls in it. The mask is scaled
    /// to the size `scaled`, and the canvas is the middle of that. Nothing is averaged, so no stroke is too thin.
    pub fn cells(&self, scaled: [u64; 2], canvas: [u32; 2], cell_pixels: u32) -> Vec<bool> {
        let [columns, rows] = canvas.map(|side| (side / cell_pixels) as usize);
        let cells_of = |axis: usize, pixel: usize| {
            let [from, to, kept] = [self.size[axis].into(), scaled[axis], canvas[axis].into()].map(|side| side as f64);
            let [start, end] = [pixel, pixel + 1].map(|edge| edge as f64 * to / from - ((to - kept) / 2.0).floor());
            // These are the canvas's pixels whose centres it covers, and the one in which its own centre lies.
            let centre = ((start + end) / 2.0).floor();
            let (first, past) = ((start - 0.5).ceil().min(centre), (end - 0.5).ceil().max(centre + 1.0));
            let [first, past] = [first, past].map(|edge| edge.clamp(0.0, kept) as usize);
            first / cell_pixels as usize..past.div_ceil(cell_pixels as usize)
        };
        let of_column = Vec::from_iter((0..self.size[0] as usize).map(|x| cells_of(0, x)));
        let mut cells = vec![false; columns * rows];
        for (y, marks) in self.marks.chunks_exact(self.size[0] as usize).enumerate() {
            for row in cells_of(1, y) {
                for (x, _) in marks.iter().enumerate().filter(|&(_, &mark)| mark == 1) {
                    cells[row * columns..][of_column[x].clone()].fill(true);
                }
            }
        }
        cells
    }
}

/// Whether some of it is white, and all that is opaque is black or white.
fn is_drawn_in_white(levels: &Levels) -> bool {
    let (mut opaque, mut strays) = (0, 0);
    for [red, green, blue, alpha] in levels.pixels() {
        if is_full(alpha) {
            let is_plain = red.max(green).max(blue) < NOISE_LEVELS || is_full(red.min(green).min(blue));
            (opaque, strays) = (opaque + 1, strays + u64::from(!is_plain));
        }
    }
    strays * PIXELS_PER_STRAY <= opaque && levels.pixels().any(is_visibly_white)
}

fn is_full(level: u8) -> bool {
    level > u8::MAX - NOISE_LEVELS
}

/// Whether a pixel is at least half opaque, and at least half as bright as white by BT.601's luma in Pillow's fixed
/// point.
fn is_visibly_white([red, green, blue, alpha]: [u8; 4]) -> bool {
    let luma = (19_595 * u32::from(red) + 38_470 * u32::from(green) + 7471 * u32::from(blue) + 0x8000) >> 16;
    alpha >= HALF && luma >= HALF.into()
}
