//! Takes pixels from ffmpeg, which converts them to RGBA. Their colours and their alpha are applied here.

use super::colour::{Colours, over};
use super::ffmpeg::Tool;
use crate::error::Result;

/// swscale's flags. With the default ones, it takes a shortcut from YUV that is one to two levels too dark.
pub const SCALE_FLAGS: &str = "flags=bicubic+accurate_rnd+full_chroma_int";
/// White in swscale's 16-bit RGB, which is its 8-bit scale times 256.
const DEEP_WHITE: f32 = 255.0 * 256.0;
/// Pixels are read this many at a time, so a frame is never held in ffmpeg's wider form.
const RUN_PIXELS: usize = 1 << 14;

/// What to ask of ffmpeg. HDR would show bands at 8 bits.
pub fn pixel_format(colours: &Colours) -> &'static str {
    if matches!(colours, Colours::Hdr(_)) { "rgba64le" } else { "rgba" }
}

/// The next `count` pixels as sRGB, over the grey level `background`. `None` if ffmpeg has finished before the last.
pub fn read_pixels(ffmpeg: &mut Tool, colours: &Colours, background: u8, count: usize) -> Result<Option<Vec<[u8; 3]>>> {
    let pixel_bytes = if matches!(colours, Colours::Hdr(_)) { 8 } else { 4 };
    let (mut rgb, mut bytes) = (Vec::with_capacity(count), Vec::new());
    while rgb.len() < count {
        let run_bytes = RUN_PIXELS.min(count - rgb.len()) * pixel_bytes;
        bytes.clear();
        ffmpeg.read_up_to(run_bytes as u64, &mut bytes)?;
        if bytes.len() < run_bytes {
            return Ok(None);
        }
        let Colours::Hdr(map) = colours else {
            colours.paint(bytes.as_chunks().0, background, &mut rgb);
            continue;
        };
        for &[red, green, blue, [_, alpha]] in bytes.as_chunks::<2>().0.as_chunks::<4>().0 {
            let signals = [red, green, blue].map(|sample| f32::from(u16::from_le_bytes(sample)) / DEEP_WHITE);
            rgb.push(over(map.apply(signals), alpha, background));
        }
    }
    Ok(Some(rgb))
}
