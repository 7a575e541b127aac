//! The noise levels of each pass. Video and audio share positions, and each has its own shift.

use crate::PASSES_MAX;

#[derive(Clone, Debug, PartialEq)]
pub struct Schedule {
    video_sigmas: Vec<f32>,
    audio_sigmas: Vec<f32>,
}

impl Schedule {
    /// Evenly spaced positions from 1 to 0, in the f32 arithmetic of the reference. Shifts are `[video, audio]`.
    pub fn even(passes: u32, shifts: [f64; 2]) -> Result<Self, String> {
        check_passes(passes as usize)?;
        let step = 1.0 / passes as f32;
        // PyTorch's linspace counts each half from its own end.
        let position = |i: u32| if i < passes.div_ceil(2) { 1.0 - step * i as f32 } else { step * (passes - i) as f32 };
        let shifted = |shift: f64, q: f32| shift as f32 * q / (1.0 + (shift - 1.0) as f32 * q);
        Self::new(shifts.map(|shift| (0..=passes).map(|i| shifted(shift, position(i))).collect()))
    }

    /// One pass at each of `positions`, which lie between 1 and 0 and are not yet shifted.
    pub fn at(positions: &[f64], shifts: [f64; 2]) -> Result<Self, String> {
        check_passes(positions.len())?;
        let shifted = |shift: f64, q: &f64| (shift * q / (1.0 + (shift - 1.0) * q)) as f32;
        Self::new(shifts.map(|shift| positions.iter().chain(&[0.0]).map(|q| shifted(shift, q)).collect()))
    }

    fn new([video_sigmas, audio_sigmas]: [Vec<f32>; 2]) -> Result<Self, String> {
        if [&video_sigmas, &audio_sigmas].iter().all(|sigmas| sigmas.is_sorted_by(|a, b| a > b)) {
            Ok(Self { video_sigmas, audio_sigmas })
        } else {
            Err("the noise level must fall at every pass; use fewer passes or milder shifts".into())
        }
    }

    pub fn passes(&self) -> u32 {
        self.video_sigmas.len() as u32 - 1
    }

    /// One for each pass, and a final zero.
    pub fn video_sigmas(&self) -> &[f32] {
        &self.video_sigmas
    }

    pub fn audio_sigmas(&self) -> &[f32] {
        &self.audio_sigmas
    }
}

fn check_passes(passes: usize) -> Result<(), String> {
    match u32::try_from(passes) {
        Ok(1..=PASSES_MAX) => Ok(()),
        _ => Err(format!("that is {passes} DiT passes, and there must be from 1 to {PASSES_MAX}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_close(actual: &[f32], expected: &[f32]) {
        assert_eq!(actual.len(), expected.len());
        assert!(actual.iter().zip(expected).all(|(a, e)| (a - e).abs() < 2e-7), "{actual:?}");
    }

    #[test]
    fn each_stream_has_its_own_sigmas() {
        let schedule = Schedule::even(4, [12.0, 3.0]).unwrap();
        assert_eq!(schedule.passes(), 4);
        assert_close(schedule.video_sigmas(), &[1.0, 0.972_973, 0.923_076_9, 0.8, 0.0]);
        assert_close(schedule.audio_sigmas(), &[1.0, 0.9, 0.75, 0.5, 0.0]);
        let given = Schedule::at(&[1.0, 0.75, 0.5, 0.25], [12.0, 3.0]).unwrap();
        assert_close(given.video_sigmas(), schedule.video_sigmas());
    }

    #[test]
    fn a_schedule_that_does_not_fall_is_refused() {
        assert!(Schedule::at(&[0.5, 0.75], [12.0, 3.0]).is_err());
        assert!(Schedule::at(&[0.5, 0.0], [12.0, 3.0]).is_err());
        assert!(Schedule::even(4, [f64::NAN, 3.0]).is_err());
        assert!(Schedule::even(0, [12.0, 3.0]).is_err());
        assert!(Schedule::even(PASSES_MAX, [12.0, 3.0]).is_ok());
    }
}
