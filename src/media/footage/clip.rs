//! Streams a clip's frames, upright and at 24 frames a second.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::checks::check_size;
use super::ffmpeg::{FileStreams, Tool, positive};
use super::picture::Picture;
use super::timing::plan_repeats;
use crate::error::{Error, Result};

/// A clip that was cut without re-encoding may have a few packets that decode to no frame. Up to this many are made up
/// for by repeating the last frame. If more are lost, the file counts as damaged.
const LOST_FRAMES_MAX: usize = 16;

#[derive(Clone, Debug)]
pub struct Clip {
    /// The size at which a player shows the clip: upright, and with square pixels.
    pub size: [u32; 2],
    /// The length after conversion to 24 frames a second.
    pub frames: u32,
    pub has_sound: bool,
    path: PathBuf,
    stream_index: String,
    /// How many times each decoded frame is shown. Zero drops it.
    repeats: Vec<u32>,
}

impl Clip {
    /// Measures the first `frames_max / 24` seconds of a clip, without keeping any pixels.
    pub fn probe(path: &Path, frames_max: u32) -> Result<Self> {
        let contents = FileStreams::of(path)?;
        let no_video = || Error::bad_file(path, "it has no video").remedy("give a clip, or pass this file as a sound");
        let stream = contents.stream("video").ok_or_else(no_video)?;
        let size = displayed_size(stream);
        check_size(path, size)?;
        let repeats = plan_repeats(path, contents.container(), stream, frames_max)?;
        if repeats.is_empty() {
            return Err(
                Error::bad_file(path, "it has less than one frame at 24 frames a second").remedy("give a longer clip")
            );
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
        // With the same rate on its input and its output, ffmpeg neither drops nor repeats a frame. It has an option
        // for that, but the option's name depends on the version.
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

/// The size of the frames once their pixels are square and ffmpeg has applied the stream's rotation.
fn displayed_size(stream: &Value) -> [u32; 2] {
    let [width, height] = ["width", "height"].map(|key| positive(&stream[key]).unwrap_or(0.0));
    let width = (width * positive(&stream["sample_aspect_ratio"]).unwrap_or(1.0)).round();
    let mut side_data = stream["side_data_list"].as_array().into_iter().flatten();
    let degrees = side_data.find_map(|entry| entry["rotation"].as_f64()).unwrap_or(0.0);
    let is_sideways = (degrees.rem_euclid(180.0) - 90.0).abs() < 1.0;
    if is_sideways { [height as u32, width as u32] } else { [width as u32, height as u32] }
}
