//! How long the MP4 of a 1344x768 clip of 124 frames takes, with its sound, on one core and on more.
//!
//! The clip is drawn here: a textured landscape that pans and zooms, with grain. `H3RUN_BENCH_FILE` names a real one,
//! which ffmpeg reads.

use h3run::for_benchmarks::{Mp4Format, Mp4Writer, Quality, Tags, encoding_seconds};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use std::ffi::OsStr;
use std::process::Command;
use std::time::Instant;

const FORMAT: Mp4Format = Mp4Format { width: 1344, height: 768, frames_per_second: 24, sample_rate_hz: 32_000 };
const FRAMES: u32 = 124;
const FRAME_BYTES: usize = 3 * FORMAT.width as usize * FORMAT.height as usize;
const ROUNDS: usize = 5;

/// A number from -1 to 1 that looks random.
fn hash(x: u32, y: u32) -> f32 {
    let mixed = x.wrapping_mul(0x9E37_79B1) ^ y.wrapping_mul(0x85EB_CA77);
    ((mixed ^ (mixed >> 15)).wrapping_mul(0x2C1B_3C6D) >> 16) as f32 / 32_768.0 - 1.0
}

/// Random values at whole coordinates, interpolated between them.
fn value_noise(x: f32, y: f32) -> f32 {
    let (column, row) = (x as u32, y as u32);
    let mix = |from: f32, to: f32, share: f32| from + (to - from) * share;
    let along = |row| mix(hash(column, row), hash(column + 1, row), x - column as f32);
    mix(along(row), along(row + 1), y - row as f32)
}

fn drawn_clip() -> Vec<u8> {
    let mut clip = Vec::with_capacity(FRAMES as usize * FRAME_BYTES);
    for frame in 0..FRAMES {
        let (zoom, pan) = (1.0 - 0.001 * frame as f32, 2.3 * frame as f32);
        for pixel in 0..FORMAT.width * FORMAT.height {
            let (x, y) = (zoom * (pixel % FORMAT.width) as f32 + pan, zoom * (pixel / FORMAT.width) as f32);
            let [hills, rocks, grass] = [160.0, 23.0, 4.0].map(|size| value_noise(x / size, y / size));
            let level = 120.0 + 30.0 * rocks + 12.0 * grass + 1.5 * hash(pixel, frame);
            clip.extend([level + 50.0 * hills, level + 20.0 * hills, level - 30.0 * hills].map(|level| level as u8));
        }
    }
    clip
}

/// A short file is repeated.
fn read_clip(path: &OsStr) -> Vec<u8> {
    let Mp4Format { width, height, .. } = FORMAT;
    let arguments = format!("-frames:v {FRAMES} -vf scale={width}:{height} -pix_fmt rgb24 -f rawvideo -");
    let mut ffmpeg = Command::new("ffmpeg");
    let output = ffmpeg.args(["-v", "error", "-stream_loop", "-1", "-i"]).arg(path).args(arguments.split(' ')).output();
    let output = output.expect("H3RUN_BENCH_FILE needs ffmpeg");
    assert!(output.stdout.len() == FRAMES as usize * FRAME_BYTES, "{}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

/// The seconds that the MP4 takes on these cores, and its size in bytes.
fn encode(clip: &[u8], sound: &[f32], cores: &[usize]) -> (f64, u64) {
    let mut allowed = CpuSet::new();
    for &core in cores {
        allowed.set(core);
    }
    // The encoders' threads inherit this, and the writer counts its cores by it.
    sched_setaffinity(None, &allowed).unwrap();
    let [scratch, file] = [(); 2].map(|()| tempfile::tempfile_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
    let began = Instant::now();
    let mut writer = Mp4Writer::new(scratch, FORMAT, Quality::default()).unwrap();
    for rgb in clip.chunks(FRAME_BYTES) {
        writer.push_frame(rgb).unwrap();
    }
    writer.push_sound([sound, sound]).unwrap();
    writer.finish(&file, &Tags::default()).unwrap();
    (began.elapsed().as_secs_f64(), file.metadata().unwrap().len())
}

fn main() {
    let clip = std::env::var_os("H3RUN_BENCH_FILE").map_or_else(drawn_clip, |path| read_clip(&path));
    let sample = |index: u32| 0.3 * (0.07 * index as f32).sin() + 0.02 * hash(index, 0);
    let sound = Vec::from_iter((0..FORMAT.samples_in(FRAMES) as u32).map(sample));
    let allowed = sched_getaffinity(None).unwrap();
    let cores = Vec::from_iter((0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)));
    let counts = Vec::from_iter([1, 2, 4].into_iter().filter(|&count| count <= cores.len()));

    // The counts take turns, so that a change in the machine's load falls on them all.
    let mut results = vec![Vec::new(); counts.len()];
    for _ in 0..ROUNDS {
        for (&count, results) in counts.iter().zip(&mut results) {
            results.push(encode(&clip, &sound, &cores[..count]));
        }
    }
    for results in &mut results {
        results.sort_by(|a, b| a.0.total_cmp(&b.0));
    }
    println!("The median of {ROUNDS} rounds. The target for two cores is 1.7 times the speed of one.");
    println!("cores  seconds  speed  estimate  bytes");
    for (count, own) in counts.into_iter().zip(&results) {
        let (seconds, bytes) = own[ROUNDS / 2];
        let speed = results[0][ROUNDS / 2].0 / seconds;
        let estimate = encoding_seconds(FORMAT, Quality::default(), FRAMES, count);
        println!("{count:5}  {seconds:7.2}  {speed:5.2}  {estimate:8.2}  {bytes}");
    }
}
