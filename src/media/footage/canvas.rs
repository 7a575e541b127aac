//! The canvas of an animated PNG or WebP. Each frame is a rectangle that is drawn on it, and may be taken off again.

use png::{BlendOp, DisposeOp};

use super::checks::Decoded;
use super::samples::{Levels, rgba_of};

pub struct Canvas {
    size: [u32; 2],
    /// What the next frame is drawn on.
    pixels: Vec<[u8; 4]>,
}

/// Where a frame goes, and how. WebP's ways are among PNG's, so those name both.
pub struct Placement {
    pub corner: [u32; 2],
    pub size: [u32; 2],
    pub blend: BlendOp,
    pub dispose: DisposeOp,
}

impl Canvas {
    /// A transparent canvas. Browsers ignore the background colour that a file suggests.
    pub fn new(size: [u32; 2]) -> Self {
        Self { size, pixels: vec![[0; 4]; size[0] as usize * size[1] as usize] }
    }

    pub fn check_holds(&self, Placement { corner, size, .. }: &Placement) -> Decoded<()> {
        let holds = |axis: usize| size[axis] > 0 && corner[axis].saturating_add(size[axis]) <= self.size[axis];
        if holds(0) && holds(1) { Ok(()) } else { Err("a frame lies outside the picture".into()) }
    }

    /// Returns the whole canvas, as it is shown with this frame.
    pub fn draw(&mut self, frame: &Levels, placement: &Placement) -> Decoded<Levels> {
        self.check_holds(placement)?;
        let ([left, top], [width, height]) = (placement.corner.map(|at| at as usize), placement.size);
        let mut shown = self.pixels.clone();
        let rows = frame.values.chunks_exact(width as usize * frame.channels).take(height as usize);
        for (y, row) in (top..).zip(rows) {
            for (at, pixel) in (y * self.size[0] as usize + left..).zip(row.chunks_exact(frame.channels)) {
                shown[at] = match placement.blend {
                    BlendOp::Source => rgba_of(pixel),
                    BlendOp::Over => over(rgba_of(pixel), shown[at]),
                };
                match placement.dispose {
                    DisposeOp::None => self.pixels[at] = shown[at],
                    DisposeOp::Background => self.pixels[at] = [0; 4],
                    DisposeOp::Previous => {}
                }
            }
        }
        Ok(Levels { channels: 4, values: shown.into_flattened() })
    }
}

/// Blends one pixel over another. Neither's colour is multiplied by its alpha.
fn over(upper: [u8; 4], lower: [u8; 4]) -> [u8; 4] {
    let (upper_weight, lower_weight) = (255 * u32::from(upper[3]), u32::from(255 - upper[3]) * u32::from(lower[3]));
    let total = upper_weight + lower_weight;
    let level = |channel: usize| {
        let sum = upper_weight * u32::from(upper[channel]) + lower_weight * u32::from(lower[channel]);
        (sum + total / 2).checked_div(total).unwrap_or(0) as u8
    };
    [level(0), level(1), level(2), ((total + 127) / 255) as u8]
}
