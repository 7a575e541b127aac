//! Plays an animated PNG. Each frame is a rectangle that is drawn on the canvas, and may be taken off again.

use png::{BlendOp, DisposeOp};

use super::super::checks::Decoded;
use super::super::samples::{Levels, rgba_of};
use super::{PngReader, has_hidden_picture};

pub struct Frames {
    reader: PngReader,
    canvas: Vec<[u8; 4]>,
    /// The latest frame, as the decoder gives it.
    decoded: Vec<u8>,
}

impl Frames {
    pub(super) fn new(mut reader: PngReader) -> Decoded<Self> {
        let mut decoded = vec![0; reader.output_buffer_size().ok_or("it is too large")?];
        if has_hidden_picture(reader.info()) {
            reader.next_frame(&mut decoded)?;
        }
        let (width, height) = reader.info().size();
        Ok(Self { reader, canvas: vec![[0; 4]; width as usize * height as usize], decoded })
    }

    /// Returns the whole canvas, as it is shown with the next frame.
    pub fn draw_next(&mut self) -> Decoded<Levels> {
        let output = self.reader.next_frame(&mut self.decoded)?;
        let frame = self.reader.info().frame_control.ok_or("a frame has no place")?;
        let (width, channels) = (self.reader.info().width as usize, output.color_type.samples());
        let mut shown = self.canvas.clone();
        let rows = self.decoded.chunks_exact(output.line_size).take(frame.height as usize);
        // The decoder has checked that the frame lies within the canvas.
        for (y, row) in (frame.y_offset as usize..).zip(rows) {
            for (at, pixel) in (y * width + frame.x_offset as usize..).zip(row.chunks_exact(channels)) {
                shown[at] = match frame.blend_op {
                    BlendOp::Source => rgba_of(pixel),
                    BlendOp::Over => over(rgba_of(pixel), shown[at]),
                };
                match frame.dispose_op {
                    DisposeOp::None => self.canvas[at] = shown[at],
                    DisposeOp::Background => self.canvas[at] = [0; 4],
                    DisposeOp::Previous => {}
                }
            }
        }
        Ok(Levels { channels: 4, values: shown.into_flattened() })
    }
}

/// Neither pixel's colour is multiplied by its alpha.
fn over(upper: [u8; 4], lower: [u8; 4]) -> [u8; 4] {
    let (upper_weight, lower_weight) = (255 * u32::from(upper[3]), u32::from(255 - upper[3]) * u32::from(lower[3]));
    let total = upper_weight + lower_weight;
    let level = |channel: usize| {
        let sum = upper_weight * u32::from(upper[channel]) + lower_weight * u32::from(lower[channel]);
        (sum + total / 2).checked_div(total).unwrap_or(0) as u8
    };
    [level(0), level(1), level(2), ((total + 127) / 255) as u8]
}
