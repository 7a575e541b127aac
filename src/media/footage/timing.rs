//! Chooses the frames of a clip that are shown at 24 frames a second.

use std::io::{BufRead, BufReader};
use std::path::Path;

use serde_json::Value;

use super::ffmpeg::{Tool, positive};
use crate::error::Result;

pub const FRAMES_PER_SECOND: f64 = h3run_plan::FRAMES_PER_SECOND as f64;
/// Packets are stored in decoding order, so a frame that is shown before the time limit may come after this many that
/// are shown after it.
const REORDERED_PACKETS_MAX: usize = 32;
/// Containers round timestamps, and cameras jitter. The frame rate counts as constant if no frame is further than this
/// from its regular time.
const JITTER_FRAMES_MAX: f64 = 0.25;

struct FrameTime {
    start_seconds: f64,
    duration_seconds: Option<f64>,
}

/// How many times each decoded frame is shown. The list ends with the last frame that is shown at all.
pub fn plan_repeats(path: &Path, container: &str, stream: &Value, frames_max: u32) -> Result<Vec<u32>> {
    let rates: Vec<f64> = ["avg_frame_rate", "r_frame_rate"].iter().filter_map(|key| positive(&stream[key])).collect();
    let usual_seconds = rates.first().unwrap_or(&FRAMES_PER_SECOND).recip();
    // Listing packets is fast because it needs no decoding. With other containers and codecs, though, a packet may hold
    // half a frame or a hidden one, or may have no timestamp.
    let packets_are_frames = ["mov,", "matroska,"].iter().any(|name| container.starts_with(name))
        && !["vp8", "mpeg4"].iter().any(|name| stream["codec_name"] == *name);
    let entries = match packets_are_frames {
        true => "packet=pts_time,duration_time,flags",
        false => "frame=best_effort_timestamp_time,duration_time,pkt_duration_time",
    };
    let options = format!("-select_streams {} -show_entries {entries} -of compact", stream["index"]);
    let ffprobe = Tool::start("ffprobe", "", path, &options)?;
    let times = read_frame_times(ffprobe, usual_seconds, f64::from(frames_max) / FRAMES_PER_SECOND)?;
    let (Some(first), Some(last)) = (times.first(), times.last()) else { return Ok(Vec::new()) };

    let starts = times.iter().map(|time| time.start_seconds - first.start_seconds);
    let fits =
        |rate: &&f64| starts.clone().zip(0..).all(|(at, n)| (at * *rate - f64::from(n)).abs() <= JITTER_FRAMES_MAX);
    let edges: Vec<f64> = match rates.iter().find(fits) {
        // Rounding decides which frame wins a tie, so the arithmetic is done in the same order as in diffusers.
        Some(rate) => (0..=times.len()).map(|index| index as f64 * (FRAMES_PER_SECOND / rate)).collect(),
        None => {
            let end = last.start_seconds - first.start_seconds + last.duration_seconds.unwrap_or(usual_seconds);
            starts.chain([end]).map(|seconds| seconds * FRAMES_PER_SECOND).collect()
        }
    };
    let slot = |edge: f64| ((edge + 0.5) as u32).min(frames_max);
    let mut repeats: Vec<u32> = edges.windows(2).map(|pair| slot(pair[1]).saturating_sub(slot(pair[0]))).collect();
    repeats.truncate(repeats.iter().rposition(|&count| count > 0).map_or(0, |last| last + 1));
    Ok(repeats)
}

/// Returns the frames' times in display order. Reading stops soon after `seconds_max`.
fn read_frame_times(mut ffprobe: Tool, usual_seconds: f64, seconds_max: f64) -> Result<Vec<FrameTime>> {
    let mut times: Vec<FrameTime> = Vec::new();
    let mut late_count = 0;
    let mut lines = BufReader::new(&mut ffprobe).lines();
    while late_count <= REORDERED_PACKETS_MAX {
        let Some(line) = lines.next() else {
            ffprobe.finish()?;
            break;
        };
        let line = match line {
            Ok(line) => line,
            Err(cause) => return Err(ffprobe.failure(cause)),
        };
        let field = |key: &str| line.split('|').find_map(|pair| pair.strip_prefix(key)?.strip_prefix('='));
        let seconds = |keys: [&str; 2]| keys.into_iter().find_map(|key| field(key)?.parse::<f64>().ok());
        // A clip that was cut without re-encoding keeps packets that are decoded but not shown.
        let is_discarded = field("flags").is_some_and(|flags| flags.contains('D'));
        if is_discarded || !(line.starts_with("packet|") || line.starts_with("frame|")) {
            continue;
        }
        let start_seconds = seconds(["pts_time", "best_effort_timestamp_time"])
            .unwrap_or_else(|| times.last().map_or(0.0, |previous| previous.start_seconds + usual_seconds));
        times.push(FrameTime { start_seconds, duration_seconds: seconds(["duration_time", "pkt_duration_time"]) });
        late_count += usize::from(start_seconds - times[0].start_seconds > seconds_max);
    }
    times.sort_by(|a, b| a.start_seconds.total_cmp(&b.start_seconds));
    Ok(times)
}
