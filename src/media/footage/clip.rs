//! Streams a clip's frames, upright and at 24 frames a second.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::ffmpeg::{Contents, Tool, positive};
use super::timing::plan_repeats;
use super::{Picture, check_size};
use crate::error::{Error, Result};

/// A rough cut leaves a few packets that give no frame, and the last frame stands in for them. More means damage.
const LOST_FRAMES_MAX: usize = 16;

#[derive(Clone, Debug)]
pub struct Clip {
    /// Upright and with square pixels, as a player shows it.
    pub size: [u32; 2],
    /// At 24 frames a second.
    pub frames: u32,
    pub has_sound: bool,
    path: PathBuf,
    stream_index: String,
    /// How often each decoded frame is shown.
    repeats: Vec<u32>,
}

impl Clip {
    /// Looks at the first `frames_max / 24` seconds and holds no pixels.
    pub fn probe(path: &Path, frames_max: u32) -> Result<Self> {
        let contents = Contents::of(path)?;
        let no_video = || Error::bad_file(path, "has no video. Give a clip, or pass this file as a sound");
        let stream = contents.stream("video").ok_or_else(no_video)?;
        let size = displayed_size(stream);
        check_size(path, size)?;
        let repeats = plan_repeats(path, contents.container(), stream, frames_max)?;
        if repeats.is_empty() {
            return Err(Error::bad_file(path, "has less than one frame at 24 frames a second. Give a longer clip"));
        }
        Ok(Self {
            size,
            frames: repeats.iter().sum(),
            has_sound: contents.stream("audio").is_some(),
            path: path.to_owned(),
            stream_index: stream["index"].to_string(),
            repeats,
        })
    }

    /// Calls `visit` exactly `frames` times, unless there is an error.
    pub fn for_each_frame(&self, mut visit: impl FnMut(Picture) -> Result) -> Result {
        let ([width, height], index, count) = (self.size, &self.stream_index, self.repeats.len());
        let frame_bytes = width as usize * height as usize * 3;
        let options = format!(
            "-map 0:{index} -vf scale={width}:{height} -r 24 -frames:v {count} -pix_fmt rgb24 -f rawvideo pipe:1"
        );
        // The same rate in and out passes each frame once. The option made for that differs between versions.
        let mut ffmpeg = Tool::start("ffmpeg", "-nostdin -r 24", &self.path, &options)?;
        let mut frame = Picture { size: self.size, rgb: Vec::new() };
        for (decoded, &repeats) in self.repeats.iter().enumerate() {
            let mut rgb = Vec::with_capacity(frame_bytes);
            ffmpeg.read_up_to(frame_bytes as u64, &mut rgb)?;
            if rgb.len() == frame_bytes {
                frame.rgb = rgb;
            } else if decoded == 0 || count - decoded > LOST_FRAMES_MAX {
                return Err(ffmpeg.failure(format!("only {decoded} of {count} frames could be decoded")));
            }
            (0..repeats).try_for_each(|_| visit(frame.clone()))?;
        }
        Ok(())
    }
}

/// ffmpeg turns the frames itself.
fn displayed_size(stream: &Value) -> [u32; 2] {
    let [width, height] = ["width", "height"].map(|key| positive(&stream[key]).unwrap_or(0.0));
    let width = (width * positive(&stream["sample_aspect_ratio"]).unwrap_or(1.0)).round();
    let mut side_data = stream["side_data_list"].as_array().into_iter().flatten();
    let degrees = side_data.find_map(|entry| entry["rotation"].as_f64()).unwrap_or(0.0);
    let is_sideways = (degrees.rem_euclid(180.0) - 90.0).abs() < 1.0;
    if is_sideways { [height as u32, width as u32] } else { [width as u32, height as u32] }
}
