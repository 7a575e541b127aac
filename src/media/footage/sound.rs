//! Reads a sound as stereo at 32 kHz.

use std::f64::consts::PI;
use std::path::Path;

use super::FRAMES_PER_SECOND;
use super::ffmpeg::{Contents, Tool, positive};
use crate::error::{Error, Result};

const SAMPLES_PER_SECOND: usize = 32_000;
/// The filter is torchaudio's default: a sinc under a Hann window, with this many zero crossings to each side.
const ZERO_CROSSINGS: f64 = 6.0;
/// As a share of the lower Nyquist frequency.
const CUTOFF: f64 = 0.99;

/// Left and right at 32 kHz, cut to `frames_max / 24` seconds, from a sound file or a clip's soundtrack.
pub fn read_sound(path: &Path, frames_max: u32) -> Result<[Vec<f32>; 2]> {
    let contents = Contents::of(path)?;
    let no_sound = || Error::bad_file(path, "has no sound. Give a sound file or a clip with a soundtrack");
    let stream = contents.stream("audio").ok_or_else(no_sound)?;
    let rate_hz = positive(&stream["sample_rate"]).ok_or_else(no_sound)?;
    // ffmpeg would spread mono at -3 dB, and without `rematrix_maxval` its downmix passes full scale.
    let channels = if stream["channels"] == 1 { 1 } else { 2 };
    let options = format!("-map 0:a:0 -af aresample=rematrix_maxval=1 -ac {channels} -ar {rate_hz} -f f32le pipe:1");
    // diffusers cuts before it converts the rate.
    let samples_max = (f64::from(frames_max) / FRAMES_PER_SECOND * rate_hz) as u64;
    let mut bytes = Vec::new();
    let bytes_max = samples_max.saturating_mul((channels * size_of::<f32>()) as u64);
    Tool::start("ffmpeg", "-nostdin", path, &options)?.read_up_to(bytes_max, &mut bytes)?;

    let instants = bytes.as_chunks().0.chunks_exact(channels);
    let sides = [0, channels - 1].map(|side| Vec::from_iter(instants.clone().map(|at| f32::from_le_bytes(at[side]))));
    if sides[0].is_empty() {
        return Err(no_sound());
    }
    if !sides.iter().flatten().all(|sample| sample.is_finite()) {
        return Err(Error::bad_file(path, "has samples that are infinite or not numbers. Export it again"));
    }
    Ok(sides.map(|samples| resample(samples, rate_hz as usize)))
}

/// Works through one phase of the filter at a time, so that an odd rate needs no table.
pub(super) fn resample(samples: Vec<f32>, rate_hz: usize) -> Vec<f32> {
    if rate_hz == SAMPLES_PER_SECOND {
        return samples;
    }
    // In each period, `inputs` samples become `outputs`.
    let periods_per_second = greatest_common_divisor(rate_hz, SAMPLES_PER_SECOND);
    let (inputs, outputs) = (rate_hz / periods_per_second, SAMPLES_PER_SECOND / periods_per_second);
    let crossings_per_sample = CUTOFF * inputs.min(outputs) as f64 / inputs as f64;
    let radius = ZERO_CROSSINGS / crossings_per_sample;
    // torchaudio rounds the length and the phases to f32. At odd rates the latter moves samples by about 1e-3.
    let length = (((samples.len() * outputs) as f64 / inputs as f64) as f32).ceil() as usize;
    let mut resampled = vec![0.0; length];
    for phase in 0..outputs.min(length) {
        let centre = f64::from(phase as f32 / outputs as f32) * inputs as f64;
        let weight_of = |offset: isize| {
            let angle = (offset as f64 - centre) * crossings_per_sample * PI;
            let sinc = if angle == 0.0 { 1.0 } else { angle.sin() / angle };
            sinc * (angle / (2.0 * ZERO_CROSSINGS)).cos().powi(2) * crossings_per_sample
        };
        let offsets = (centre - radius).ceil() as isize..=(centre + radius).floor() as isize;
        let taps: Vec<(isize, f64)> = offsets.map(|offset| (offset, weight_of(offset))).collect();
        for (period, output) in resampled[phase..].iter_mut().step_by(outputs).enumerate() {
            let term = |&(offset, weight): &(isize, f64)| {
                Some(weight * f64::from(*samples.get((period * inputs).checked_add_signed(offset)?)?))
            };
            *output = taps.iter().filter_map(term).sum::<f64>() as f32;
        }
    }
    resampled
}

fn greatest_common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}
