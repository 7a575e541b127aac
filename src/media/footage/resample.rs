//! Converts a sound's rate as torchaudio does, one range of samples at a time.

use std::f64::consts::PI;
use std::ops::Range;

/// The filter is torchaudio's default: a sinc under a Hann window, with this many zero crossings to each side.
const ZERO_CROSSINGS: f64 = 6.0;
/// The filter's cutoff, as a fraction of the Nyquist frequency of the lower of the two rates.
const CUTOFF: f64 = 0.99;

/// A polyphase filter. It keeps no state, so a sample has the same value in whichever range it is computed.
pub struct Resampler {
    /// In each period, `inputs` samples become `outputs`.
    inputs: u64,
    outputs: u64,
}

impl Resampler {
    /// A filter between two rates, which must be positive.
    pub fn new(from_hz: u32, to_hz: u32) -> Self {
        let periods_per_second = greatest_common_divisor(from_hz, to_hz);
        Self { inputs: (from_hz / periods_per_second).into(), outputs: (to_hz / periods_per_second).into() }
    }

    /// How many samples a sound of `input_samples` becomes.
    pub fn length(&self, input_samples: u64) -> u64 {
        let exact = (u128::from(input_samples) * u128::from(self.outputs)) as f64 / self.inputs as f64;
        // torchaudio rounds the length to f32. That is followed only as far as f32 can count.
        let rounded = if exact < f64::from(1 << f32::MANTISSA_DIGITS) { f64::from(exact as f32) } else { exact };
        rounded.ceil() as u64
    }

    /// A range of the input that holds every sample on which `outputs` depend.
    pub fn inputs_of(&self, outputs: &Range<u64>) -> Range<u64> {
        let position = |output: u64| (u128::from(output) * u128::from(self.inputs) / u128::from(self.outputs)) as u64;
        // The margin covers the rounding of the position, and of the phase in `taps`.
        let reach = self.radius_samples() as u64 + 2 + (self.inputs >> f32::MANTISSA_DIGITS);
        position(outputs.start).saturating_sub(reach)..position(outputs.end) + reach
    }

    /// Computes `outputs` from `input`, whose first sample is number `input_start` of the sound. All else is silence.
    ///
    /// It holds the taps of one phase at a time, because an unusual rate such as 44,101 Hz has thousands of phases.
    pub fn convert(&self, input: &[f32], input_start: u64, outputs: Range<u64>) -> Vec<f32> {
        let input_at = |index: u64| input.get(index.checked_sub(input_start)? as usize).copied();
        if self.inputs == self.outputs {
            return outputs.map(|index| input_at(index).unwrap_or(0.0)).collect();
        }
        let mut converted = vec![0.0; (outputs.end - outputs.start) as usize];
        for (place, first) in outputs.take(self.outputs as usize).enumerate() {
            let taps = self.taps(first % self.outputs);
            let same_phase = converted[place..].iter_mut().step_by(self.outputs as usize);
            for (period, output) in (first / self.outputs..).zip(same_phase) {
                let term = |&(offset, weight): &(i64, f64)| {
                    Some(weight * f64::from(input_at((period * self.inputs).checked_add_signed(offset)?)?))
                };
                *output = taps.iter().filter_map(term).sum::<f64>() as f32;
            }
        }
        converted
    }

    /// Each weight of one phase, with the offset of its input sample from the start of the period.
    fn taps(&self, phase: u64) -> Vec<(i64, f64)> {
        // The phase is rounded to f32, as in torchaudio. At unusual rates, exact phases would give samples that differ
        // from torchaudio's by about 1e-3.
        let centre = f64::from(phase as f32 / self.outputs as f32) * self.inputs as f64;
        let (crossings_per_sample, radius) = (self.crossings_per_sample(), self.radius_samples());
        let weight_of = |offset: i64| {
            let angle = (offset as f64 - centre) * crossings_per_sample * PI;
            let sinc = if angle == 0.0 { 1.0 } else { angle.sin() / angle };
            sinc * (angle / (2.0 * ZERO_CROSSINGS)).cos().powi(2) * crossings_per_sample
        };
        let offsets = (centre - radius).ceil() as i64..=(centre + radius).floor() as i64;
        offsets.map(|offset| (offset, weight_of(offset))).collect()
    }

    fn crossings_per_sample(&self) -> f64 {
        CUTOFF * self.inputs.min(self.outputs) as f64 / self.inputs as f64
    }

    fn radius_samples(&self) -> f64 {
        ZERO_CROSSINGS / self.crossings_per_sample()
    }
}

fn greatest_common_divisor(a: u32, b: u32) -> u32 {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}
