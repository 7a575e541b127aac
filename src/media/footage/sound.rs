//! Reads a sound as stereo at 32 kHz.

use std::f64::consts::PI;
use std::path::Path;

use super::ffmpeg::{FileStreams, Tool, positive};
use super::timing::FRAMES_PER_SECOND;
use crate::error::{Error, Result};

const SAMPLES_PER_SECOND: usize = 32_000;
/// The filter is torchaudio's default: a sinc under a Hann window, with this many zero crossings to each side.
const ZERO_CROSSINGS: f64 = 6.0;
/// The filter's cutoff, as a fraction of the Nyquist frequency of the lower of the two rates.
const CUTOFF: f64 = 0.99;

/// Reads a sound file or a clip's soundtrack, up to `frames_max / 24` seconds. Returns the left and right channels.
pub fn read_sound(path: &Path, frames_max: u32) -> Result<[Vec<f32>; 2]> {
    let contents = FileStreams::of(path)?;
    let no_sound = || Error::bad_file(path, "it has no sound").remedy("give a sound file or a clip with a soundtrack");
    let stream = contents.stream("audio").ok_or_else(no_sound)?;
    let rate_hz = positive(&stream["sample_rate"]).ok_or_else(no_sound)?;
    // Mono is read as mono and duplicated here, because ffmpeg would lower it by 3 dB. `rematrix_maxval` keeps a
    // downmix of surround sound within full scale.
    let channels = if stream["channels"] == 1 { 1 } else { 2 };
    let options = format!("-map 0:a:0 -af aresample=rematrix_maxval=1 -ac {channels} -ar {rate_hz} -f f32le pipe:1");
    // To match diffusers, the sound is cut to length before it is resampled.
    let samples_max = (f64::from(frames_max) / FRAMES_PER_SECOND * rate_hz) as u64;
    let mut bytes = Vec::new();
    let bytes_max = samples_max.saturating_mul((channels * size_of::<f32>()) as u64);
    Tool::start("ffmpeg", "-nostdin", path, &options)?.read_up_to(bytes_max, &mut bytes)?;

    let instants = bytes.as_chunks().0.chunks_exact(channels);
    let stereo =
        [0, channels - 1].map(|channel| Vec::from_iter(instants.clone().map(|at| f32::from_le_bytes(at[channel]))));
    if stereo[0].is_empty() {
        return Err(no_sound());
    }
    if !stereo.iter().flatten().all(|sample| sample.is_finite()) {
        return Err(Error::bad_file(path, "it has samples that are infinite or not numbers").remedy("export it again"));
    }
    Ok(stereo.map(|samples| resample(samples, rate_hz as usize)))
}

/// Polyphase resampling. It holds the taps of one phase at a time, because an unusual rate such as 44,101 Hz has
/// thousands of phases.
pub(super) fn resample(samples: Vec<f32>, rate_hz: usize) -> Vec<f32> {
    if rate_hz == SAMPLES_PER_SECOND {
        return samples;
    }
    // In each period, `inputs` samples become `outputs`.
    let periods_per_second = greatest_common_divisor(rate_hz, SAMPLES_PER_SECOND);
    let (inputs, outputs) = (rate_hz / periods_per_second, SAMPLES_PER_SECOND / periods_per_second);
    let crossings_per_sample = CUTOFF * inputs.min(outputs) as f64 / inputs as f64;
    let radius = ZERO_CROSSINGS / crossings_per_sample;
    // The length and the phases are rounded to f32, as in torchaudio. At unusual rates, exact phases would give samples
    // that differ from torchaudio's by about 1e-3.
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
