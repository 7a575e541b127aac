//! How a picture or a frame is fitted to a canvas of another shape.

use super::footage::{Filter, Mask, Picture};
use crate::error::Result;
use crate::events::{MediaEvent, emit};
use h3run_plan::PATCH_PIXELS;
use std::path::Path;

/// The largest difference in ratio that is neither cropped by default nor reported. Rounding a canvas to multiples of
/// 32 changes a 16:9 picture's ratio by 1.6 %, which nobody sees.
const UNNOTICED_STRETCH: f64 = 0.02;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Fit {
    /// Crops, unless the canvas follows the input or the shapes are within 2 %
    #[default]
    Auto,
    /// Keeps all of it, and changes its shape
    Stretch,
    /// Keeps its shape, and loses two edges
    Crop,
    /// What `Auto` is on a canvas that follows an input: it stretches as far as rounding the canvas explains. The flag
    /// takes it so that `--like`, which gives the canvas in pixels, can make such a video again.
    #[value(hide = true)]
    Follow,
}

impl Fit {
    /// The fit for a canvas that takes its shape from an input.
    pub fn following(self) -> Self {
        if self == Self::Auto { Self::Follow } else { self }
    }

    /// The flag's value.
    pub fn name(self) -> String {
        clap::ValueEnum::to_possible_value(&self).expect("no value is skipped").get_name().into()
    }

    /// Whether a picture of this size is cropped to the canvas, and not stretched.
    pub fn crops(self, size: [u32; 2], canvas: [u32; 2]) -> bool {
        match self {
            Self::Auto => stretch_share(size, canvas) > UNNOTICED_STRETCH,
            Self::Stretch => false,
            Self::Crop => true,
            Self::Follow => Self::Auto.crops(size, canvas) && !rounds_to(size, canvas),
        }
    }

    pub fn apply(self, picture: &Picture, canvas: [u32; 2]) -> Picture {
        if self.crops(picture.size, canvas) {
            picture.covering(canvas)
        } else {
            picture.resized(canvas, Filter::Lanczos)
        }
    }

    pub fn read_picture(self, path: &Path, canvas: [u32; 2]) -> Result<Picture> {
        let (picture, is_transparent) = Picture::read(path)?;
        if is_transparent {
            emit(MediaEvent::Transparent { path });
        }
        Ok(self.apply(&picture, canvas))
    }

    /// For each patch of the canvas, in rows, whether the mask marks any of it.
    pub fn marked_patches(self, mask: &Mask, canvas: [u32; 2]) -> Vec<bool> {
        self.marked_cells(mask, canvas, canvas, PATCH_PIXELS)
    }

    /// The same for squares of `cell_pixels`, on a picture of `size` that the canvas is stretched to.
    pub(super) fn marked_cells(self, mask: &Mask, canvas: [u32; 2], size: [u32; 2], cell_pixels: u32) -> Vec<bool> {
        let is_cropped = self.crops(mask.size, canvas);
        let scaled = if is_cropped { Picture::covering_size(mask.size, canvas) } else { canvas.map(u64::from) };
        let stretched = [0, 1].map(|axis| scaled[axis] * u64::from(size[axis]) / u64::from(canvas[axis]));
        mask.cells(stretched, size, cell_pixels)
    }

    /// Reports a stretch or a crop that would be seen. Returns whether there is one.
    pub fn announce(self, path: &Path, size: [u32; 2], canvas: [u32; 2]) -> bool {
        let share = stretch_share(size, canvas);
        if share <= UNNOTICED_STRETCH {
            return false;
        }
        if self.crops(size, canvas) {
            emit(MediaEvent::Cropped { path, size, canvas });
        } else {
            emit(MediaEvent::Stretched { path, size, canvas, share });
        }
        true
    }

    /// Like [`Self::announce`], for a file that the user may expect to keep its size.
    pub fn announce_scaling(self, path: &Path, size: [u32; 2], canvas: [u32; 2]) {
        if !self.announce(path, size, canvas) && size != canvas {
            emit(MediaEvent::Scaled { path, size, canvas });
        }
    }
}

/// How much stretching would distort it, so that 0.1 is by 10 %.
fn stretch_share(size: [u32; 2], canvas: [u32; 2]) -> f64 {
    let stretch = f64::from(canvas[0]) * f64::from(size[1]) / (f64::from(canvas[1]) * f64::from(size[0]));
    stretch.max(stretch.recip()) - 1.0
}

/// Whether, at some scale, both of its sides round to the canvas's.
fn rounds_to(size: [u32; 2], canvas: [u32; 2]) -> bool {
    let half_patch = f64::from(PATCH_PIXELS) / 2.0;
    let scale = |axis: usize, offset: f64| (f64::from(canvas[axis]) + offset) / f64::from(size[axis]);
    scale(0, -half_patch) <= scale(1, half_patch) && scale(1, -half_patch) <= scale(0, half_patch)
}

#[cfg(test)]
mod tests {
    use super::*;
    use h3run_plan::canvas_for;

    #[test]
    fn only_a_canvas_that_follows_the_picture_stretches_it_visibly() {
        assert!(!Fit::Auto.crops([1920, 1080], [1344, 768]));
        assert!(Fit::Auto.crops([1280, 720], [1280, 704]));
        assert!(Fit::Follow.crops([4032, 3024], [1344, 768]));
        for short_edge in [32, 64, 480, 768] {
            for width in (250..=4000).step_by(7) {
                let canvas = canvas_for(f64::from(width) / 1000.0, short_edge);
                assert!(!Fit::Follow.crops([width, 1000], canvas), "{width}x1000 on {canvas:?}");
            }
        }
    }
}
