//! Reads a clip's timestamps: which frames are shown at 24 frames a second, and when its sound starts.

use std::io::{BufRead, BufReader};
use std::path::Path;

use serde_json::Value;

use super::ffmpeg::Tool;
use super::streams::{FileStreams, positive};
use crate::error::Result;

pub const FRAMES_PER_SECOND: f64 = h3run_plan::FRAMES_PER_SECOND as f64;
/// Packets are stored in decoding order, so a frame that is shown before the time limit may come after this many that
/// are shown after it.
const REORDERED_PACKETS_MAX: usize = 32;
/// Containers round timestamps, and cameras jitter. The frame rate counts as constant if no frame is further than this
/// from its regular time.
const JITTER_FRAMES_MAX: f64 = 0.25;

/// A clip's frames at 24 a second.
#[derive(Default)]
pub struct Repeats {
    /// How many times each decoded frame is shown. The list ends with the last frame that is shown at all.
    pub counts: Vec<u32>,
    /// Whether the clip goes on past the limit.
    pub is_cut: bool,
    /// When each of the clip's own frames begins, counted from the first, and then when the last one ends.
    pub edges_seconds: Vec<f64>,
}

#[derive(Default)]
struct FrameTimes {
    /// The time at which each frame starts, in display order.
    starts_seconds: Vec<f64>,
    last_duration_seconds: Option<f64>,
}

pub fn plan_repeats(path: &Path, container: &str, stream: &Value, frames_max: u32) -> Result<Repeats> {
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
    let ffprobe = list(path, stream, entries)?;
    let times = read_frame_times(ffprobe, usual_seconds, f64::from(frames_max) / FRAMES_PER_SECOND)?;
    Ok(repeats_of(&times, &rates, frames_max))
}

/// The repeats of an animation, whose file says how long each frame is shown.
pub fn repeats_of_delays(delays_seconds: &[f64], frames_max: u32) -> Repeats {
    let (mut starts_seconds, mut end_seconds) = (Vec::new(), 0.0);
    // Delays are whole milliseconds, so 24 frames a second are saved as 41 or 42 each. Equal frames may be merged.
    let nearest = |seconds: f64| (seconds * FRAMES_PER_SECOND).round().max(1.0) / FRAMES_PER_SECOND;
    let is_near = |&seconds: &f64| (seconds - nearest(seconds)).abs() < nearest(seconds) * FRAMES_PER_SECOND * 1e-3;
    let is_own_rate = delays_seconds.iter().all(is_near);
    for &seconds in delays_seconds {
        starts_seconds.push(end_seconds);
        end_seconds += if is_own_rate { nearest(seconds) } else { seconds };
    }
    let last_duration_seconds = starts_seconds.last().map(|start| end_seconds - start);
    let rate = delays_seconds.len() as f64 / end_seconds;
    repeats_of(&FrameTimes { starts_seconds, last_duration_seconds }, &[rate], frames_max)
}

/// The repeats of frames that have these times. `rates` are those that the frames may be regular at, the likeliest
/// first.
fn repeats_of(times: &FrameTimes, rates: &[f64], frames_max: u32) -> Repeats {
    let usual_seconds = rates.first().unwrap_or(&FRAMES_PER_SECOND).recip();
    let (Some(first), Some(last)) = (times.starts_seconds.first(), times.starts_seconds.last()) else {
        return Repeats::default();
    };

    let starts = times.starts_seconds.iter().map(|start| start - first);
    let fits =
        |rate: &&f64| starts.clone().zip(0..).all(|(at, n)| (at * *rate - f64::from(n)).abs() <= JITTER_FRAMES_MAX);
    let slot = |edge: f64| (edge + 0.5) as u32;
    let end = last - first + times.last_duration_seconds.unwrap_or(usual_seconds);
    let edges_seconds = Vec::from_iter(starts.clone().chain([end]));
    let slots: Vec<u32> = match rates.iter().find(fits) {
        // Rounding decides which frame wins a tie, so the arithmetic is done in the same order as in diffusers.
        Some(rate) => (0..=starts.len()).map(|index| slot(index as f64 * (FRAMES_PER_SECOND / rate))).collect(),
        None => edges_seconds.iter().map(|seconds| slot(seconds * FRAMES_PER_SECOND)).collect(),
    };
    let mut counts: Vec<u32> = slots.windows(2).map(|pair| pair[1].min(frames_max).saturating_sub(pair[0])).collect();
    counts.truncate(counts.iter().rposition(|&count| count > 0).map_or(0, |last| last + 1));
    Repeats { counts, is_cut: slots.iter().any(|&slot| slot > frames_max), edges_seconds }
}

/// How long after the first frame of its video a file's sound starts. It is 0 for a file that lacks either.
pub fn sound_delay_seconds(path: &Path, contents: &FileStreams) -> Result<f64> {
    let (Some(video), Some(audio)) = (contents.stream("video"), contents.stream("audio")) else { return Ok(0.0) };
    let start_seconds = |stream: &Value| match contents.container() {
        // AVI has no timestamps, and ffmpeg's guesses are late by as many frames as the decoder holds back.
        "avi" => Ok(stream["start_time"].as_str().and_then(|text| text.parse().ok())),
        _ => first_decoded_seconds(path, stream),
    };
    let delay_seconds = start_seconds(audio)?.zip(start_seconds(video)?).map(|(audio, video)| audio - video);
    // A smaller offset is a container's rounding, or Opus's pre-skip counted twice.
    Ok(delay_seconds.filter(|seconds| seconds.abs() * FRAMES_PER_SECOND > JITTER_FRAMES_MAX).unwrap_or(0.0))
}

/// The time of the first thing that a stream's decoder gives. The stream's own `start_time` may be earlier: it can
/// count an encoder's delay, or the frames of a broadcast that come before its first key frame.
fn first_decoded_seconds(path: &Path, stream: &Value) -> Result<Option<f64>> {
    let mut ffprobe = list(path, stream, "frame=best_effort_timestamp_time")?;
    let mut lines = BufReader::new(&mut ffprobe).lines();
    match lines.find(|line| line.as_ref().map_or(true, |line| line.starts_with("frame|"))) {
        Some(Ok(line)) => Ok(seconds(&line, &["best_effort_timestamp_time"])),
        Some(Err(cause)) => Err(ffprobe.failure(cause)),
        None => ffprobe.finish().map(|()| None),
    }
}

/// Starts ffprobe, which prints a line for each packet or frame of `stream`.
fn list<'a>(path: &'a Path, stream: &Value, entries: &str) -> Result<Tool<'a>> {
    let options = format!("-select_streams {} -show_entries {entries} -of compact", stream["index"]);
    Tool::start("ffprobe", "", path, &options)
}

fn field<'a>(line: &'a str, key: &str) -> Option<&'a str> {
    let value = line.split('|').find_map(|pair| pair.strip_prefix(key)?.strip_prefix('='))?;
    // Version 4.4 puts no separator between the last field and a frame's side data.
    Some(value.trim_end_matches("side_data"))
}

/// The value of the first of `keys` that has one.
fn seconds(line: &str, keys: &[&str]) -> Option<f64> {
    keys.iter().find_map(|key| field(line, key)?.parse().ok())
}

/// Reads the frames' times from ffprobe, and stops soon after `seconds_max`.
fn read_frame_times(mut ffprobe: Tool, usual_seconds: f64, seconds_max: f64) -> Result<FrameTimes> {
    let mut times = FrameTimes::default();
    let (mut late_count, mut latest_seconds) = (0, f64::NEG_INFINITY);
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
        // A clip that was cut without re-encoding keeps packets that are decoded but not shown.
        let is_discarded = field(&line, "flags").is_some_and(|flags| flags.contains('D'));
        if is_discarded || !(line.starts_with("packet|") || line.starts_with("frame|")) {
            continue;
        }
        let start_seconds = seconds(&line, &["pts_time", "best_effort_timestamp_time"])
            .unwrap_or_else(|| times.starts_seconds.last().map_or(0.0, |previous| previous + usual_seconds));
        times.starts_seconds.push(start_seconds);
        if start_seconds >= latest_seconds {
            latest_seconds = start_seconds;
            times.last_duration_seconds = seconds(&line, &["duration_time", "pkt_duration_time"]);
        }
        late_count += usize::from(start_seconds - times.starts_seconds[0] > seconds_max);
    }
    times.starts_seconds.sort_unstable_by(f64::total_cmp);
    Ok(times)
}
