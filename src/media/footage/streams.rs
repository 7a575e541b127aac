//! What ffprobe says of a file's container and streams, and which of the streams a player plays.

use std::cmp::Reverse;
use std::path::Path;

use serde_json::Value;

use super::ffmpeg::Tool;
use super::truncation::check_whole;
use crate::error::Result;

pub struct FileStreams(Value);

impl FileStreams {
    /// Asks ffprobe for a file's streams. A file that was cut short is refused.
    pub fn of(path: &Path) -> Result<Self> {
        check_whole(path)?;
        let options = "-show_streams -show_entries format=format_name:format_tags=compatible_brands -of json";
        let mut ffprobe = Tool::start("ffprobe", "", path, options)?;
        let mut json = Vec::new();
        ffprobe.read_up_to(u64::MAX, &mut json)?;
        serde_json::from_str(&String::from_utf8_lossy(&json)).map(Self).map_err(|cause| ffprobe.failure(cause))
    }

    pub fn container(&self) -> &str {
        self.0["format"]["format_name"].as_str().unwrap_or_default()
    }

    /// Whether it is an animated AVIF or HEIC.
    pub fn is_heif_sequence(&self) -> bool {
        let brands = self.0["format"]["tags"]["compatible_brands"].as_str().unwrap_or_default();
        brands.contains("msf1") || brands.contains("avis")
    }

    /// The stream that a player plays, of those whose `kind` is "video" or "audio". It is the first that is marked as
    /// a default. Thumbnails, commentaries and unknown codecs are a last resort.
    pub fn stream(&self, kind: &str) -> Option<&Value> {
        self.streams(kind).min_by_key(|stream| {
            let is = |disposition: &str| stream["disposition"][disposition] == 1;
            let is_known = stream["codec_name"].as_str().is_some_and(|name| name != "unknown");
            let is_thumbnail = is("timed_thumbnails") || is("still_image") || stream["nb_frames"] == "1";
            let is_extra = is("comment") || is("visual_impaired") || is("hearing_impaired");
            Reverse((is_known, !is_thumbnail, is("default"), !is_extra))
        })
    }

    /// Names the stream that is played, unless it is the first of its kind.
    pub fn later_track(&self, kind: &str) -> Option<String> {
        let (played, first) = (&self.stream(kind)?["index"], &self.streams(kind).next()?["index"]);
        (played != first).then(|| format!("{kind} track {played}"))
    }

    /// The streams of one kind. Cover art does not count as video. Nor does a text file, which ffmpeg's `tty` would
    /// draw as one.
    pub fn streams(&self, kind: &str) -> impl Iterator<Item = &Value> {
        let (streams, is_text) = (self.0["streams"].as_array().into_iter().flatten(), self.container() == "tty");
        streams.filter(move |stream| {
            stream["codec_type"] == kind && stream["disposition"]["attached_pic"] != 1 && !is_text
        })
    }
}

/// Parses a field such as `1920`, `"44100"`, `"30000/1001"` or `"4:3"`. Zero becomes `None`, because ffprobe writes
/// zero for a value that it does not know.
pub fn positive(field: &Value) -> Option<f64> {
    let value = field.as_f64().or_else(|| {
        let text = field.as_str()?;
        let (numerator, denominator) = text.split_once(['/', ':']).unwrap_or((text, "1"));
        Some(numerator.parse::<f64>().ok()? / denominator.parse::<f64>().ok()?)
    });
    value.filter(|value| value.is_finite() && *value > 0.0)
}
