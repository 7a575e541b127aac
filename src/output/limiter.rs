//! Turns a sound down just where it would clip. It looks ahead, so the gain has fallen before a peak comes.

/// A decibel below full scale, which leaves room for the overshoot of AAC.
const CEILING: f32 = 0.89;
/// The gain moves in straight lines over steps of this many samples, about 6 ms.
const STEP_SAMPLES: usize = 256;
/// The most that the gain recovers in a step. From half, it is back in about 0.15 s.
const RELEASE_PER_STEP: f32 = 0.02;

#[derive(Default)]
pub struct Limiter {
    /// The samples that wait for the step after them.
    waiting: [Vec<f32>; 2],
    /// The gain at the first of those.
    gain: Option<f32>,
}

impl Limiter {
    /// Takes a block, and returns as much of the result as is settled.
    pub fn push(&mut self, block: [&[f32]; 2]) -> [Vec<f32>; 2] {
        for (waiting, block) in self.waiting.iter_mut().zip(block) {
            waiting.extend(block);
        }
        self.release((self.waiting[0].len() / STEP_SAMPLES).saturating_sub(1) * STEP_SAMPLES)
    }

    pub fn finish(mut self) -> [Vec<f32>; 2] {
        self.release(self.waiting[0].len())
    }

    fn release(&mut self, samples: usize) -> [Vec<f32>; 2] {
        for start in (0..samples).step_by(STEP_SAMPLES) {
            // Both ends of the line are low enough for this step, so all of it is.
            let own_max = self.gain_max(start);
            let from = self.gain.unwrap_or(own_max);
            let to = (from + RELEASE_PER_STEP).min(own_max).min(self.gain_max(start + STEP_SAMPLES));
            for channel in &mut self.waiting {
                for (index, sample) in channel[start..].iter_mut().take(STEP_SAMPLES).enumerate() {
                    *sample *= from + (to - from) * index as f32 / STEP_SAMPLES as f32;
                }
            }
            self.gain = Some(to);
        }
        self.waiting.each_mut().map(|channel| channel.drain(..samples).collect())
    }

    /// The highest gain at which the step that begins here stays under the ceiling.
    fn gain_max(&self, start: usize) -> f32 {
        let samples = self.waiting.iter().flat_map(|channel| channel.iter().skip(start).take(STEP_SAMPLES));
        CEILING / samples.fold(CEILING, |peak, sample| peak.max(sample.abs()))
    }
}
