//! `--sheet`: one picture with a labelled strip of frames for each of a command's takes.
//!
//! The frames are read back from the MP4s, so takes that an earlier run made are shown too.

use crate::error::{Error, Result};
use crate::media::Fit;
use crate::media::footage::{Clip, Picture};
use crate::request::Take;
use crate::store::files::{PendingFile, last_name};
use font8x8::UnicodeFonts;
use h3run_plan::FILM_FRAMES_MAX;
use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

const GLYPH_PIXELS: usize = 8;
const MARGIN_PIXELS: usize = 8;
const STRIP_WIDTH: usize = 1024;
const FRAME_HEIGHT: usize = 144;
/// The room for a title at twice the font's size, and two lines at its own.
const LABEL_HEIGHT: usize = 52;
const CELL: [usize; 2] = [STRIP_WIDTH + 2 * MARGIN_PIXELS, LABEL_HEIGHT + FRAME_HEIGHT + MARGIN_PIXELS];
const BACKGROUND_LEVEL: u8 = 24;

#[derive(Default)]
pub struct Sheet {
    /// Each take's MP4 and the lines of its label, by the take's place in its command.
    takes: BTreeMap<usize, (PathBuf, [String; 3])>,
}

/// One row of cells. The sheet is written a row at a time, so its size does not count towards the memory.
struct Row {
    width: usize,
    pixels: Vec<[u8; 3]>,
}

impl Sheet {
    /// Adds a finished take. `flags` are those of its LoRAs, its preset and its quality.
    pub fn add(&mut self, take: &Take, video: &Path, flags: &str) {
        let title = format!("{}  seed {}", last_name(video), take.numbers.seed);
        let details = Vec::from_iter(take.place.as_deref().into_iter().chain([flags])).join("  ");
        let prompt = take.prompt().chars().take(STRIP_WIDTH / GLYPH_PIXELS).collect();
        self.takes.insert(take.numbers.take, (video.into(), [title, details, prompt]));
    }

    pub fn is_empty(&self) -> bool {
        self.takes.is_empty()
    }

    pub fn write(&self, file: PendingFile, stop: &AtomicBool) -> Result<PathBuf> {
        let takes = Vec::from_iter(self.takes.values());
        // This many columns make the sheet about square.
        let columns = (takes.len() * CELL[1] / CELL[0]).isqrt().max(1);
        let [width, height] = [columns * CELL[0], takes.len().div_ceil(columns) * CELL[1]];
        let mut png = file.attempt(|file| {
            let mut encoder = png::Encoder::new(file.try_clone()?, width as u32, height as u32);
            encoder.set_color(png::ColorType::Rgb);
            Ok(encoder.write_header()?)
        })?;
        let mut stream = file.attempt(|_| Ok(png.stream_writer()?))?;
        for takes in takes.chunks(columns) {
            let mut row = Row { width, pixels: vec![[BACKGROUND_LEVEL; 3]; width * CELL[1]] };
            for (column, (video, [title, details, prompt])) in takes.iter().enumerate() {
                if stop.load(Relaxed) {
                    return Err(Error::interrupted());
                }
                let left = column * CELL[0] + MARGIN_PIXELS;
                row.draw_text(title, [left, 8], 2);
                row.draw_text(details, [left, 29], 1);
                row.draw_text(prompt, [left, 40], 1);
                row.draw_strip(video, left).map_err(|error| error.at("--sheet"))?;
            }
            file.attempt(|_| stream.write_all(row.pixels.as_flattened()))?;
        }
        file.attempt(|_| stream.finish().map_err(io::Error::other))?;
        file.attempt(|_| png.finish().map_err(io::Error::other))?;
        file.commit()
    }
}

impl Row {
    /// Draws as many frames as fit, evenly spaced from the video's first to its last.
    fn draw_strip(&mut self, video: &Path, left: usize) -> Result {
        let clip = Clip::probe(video, FILM_FRAMES_MAX)?;
        let natural_width = FRAME_HEIGHT * clip.size[0] as usize / clip.size[1] as usize;
        let count = (STRIP_WIDTH / natural_width.max(1)).clamp(2, 8);
        let width = natural_width.clamp(1, STRIP_WIDTH / count);
        let wanted = Vec::from_iter((0..count).map(|index| index * (clip.frames as usize - 1) / (count - 1)));
        let mut number = 0;
        clip.for_each_frame(0..clip.frames, |frame| {
            for index in (0..count).filter(|&index| wanted[index] == number) {
                let small = Fit::Crop.apply(&frame, [width as u32, FRAME_HEIGHT as u32]);
                self.draw_picture(&small, [left + index * width, LABEL_HEIGHT]);
            }
            number += 1;
            Ok(())
        })
    }

    fn draw_picture(&mut self, picture: &Picture, [left, top]: [usize; 2]) {
        for (y, line) in picture.rgb.as_chunks().0.chunks(picture.size[0] as usize).enumerate() {
            self.pixels[(top + y) * self.width + left..][..line.len()].copy_from_slice(line);
        }
    }

    /// Draws as much of a text as fits a strip. A character that the font lacks becomes a question mark.
    fn draw_text(&mut self, text: &str, [left, top]: [usize; 2], scale: usize) {
        let side = GLYPH_PIXELS * scale;
        for (index, character) in text.chars().take(STRIP_WIDTH / side).enumerate() {
            let glyph = font8x8::BASIC_FONTS.get(character).or(font8x8::LATIN_FONTS.get(character));
            let glyph = glyph.or(font8x8::BASIC_FONTS.get('?')).unwrap_or_default();
            for y in 0..side {
                for x in (0..side).filter(|x| glyph[y / scale] >> (x / scale) & 1 == 1) {
                    self.pixels[(top + y) * self.width + left + index * side + x] = [u8::MAX; 3];
                }
            }
        }
    }
}
