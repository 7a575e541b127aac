//! The noise levels of each pass, and which passes run the DiT. Video and audio share positions, and each has its own
//! shift.

use crate::{Modality, PASSES_MAX};
use std::ops::Range;

#[derive(Clone, Debug, PartialEq)]
pub struct Schedule {
    video_sigmas: Vec<f32>,
    audio_sigmas: Vec<f32>,
    /// Where each pass starts before the shift, from 1 to 0, and a final zero.
    positions: Vec<f64>,
    /// The shifts of the video and of the audio.
    shifts: [f64; 2],
    /// The noise level at position 1.
    top_sigma: f32,
    shortcuts: Shortcuts,
    method: SamplerMethod,
    /// How many of the passes run at about half the width and height, before the upscaler.
    draft_passes: u32,
    phase: Phase,
}

/// The passes before the upscaler, or those after it. Each phase is a request of its own size, on the same schedule.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Phase {
    Draft {
        /// How much shorter the sequence is than at the full size.
        rows_saved: u32,
    },
    /// Without draft passes, this phase has all the passes.
    Final,
}

/// How a pass moves the latents. The methods are ordered by the buffers that they need, so a plan with room for one
/// also serves those before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum SamplerMethod {
    #[default]
    Euler,
    /// Goes all the way to the predicted clean latents, and adds fresh noise for the next level.
    Renoise,
    /// Euler's step, corrected by how the predicted clean latents have changed since the pass before.
    ResMultistep,
}

impl SamplerMethod {
    /// Its name in fingerprints and tags. Euler has none, since state that was saved without one must still be found.
    pub fn tag(self) -> Option<&'static str> {
        match self {
            Self::Euler => None,
            Self::Renoise => Some("renoise"),
            Self::ResMultistep => Some("res_multistep"),
        }
    }
}

/// Which passes may do less than the whole DiT with dense attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shortcuts {
    /// This many leading passes are never skipped, and do not use Sol-Attn.
    pub exact_passes: u32,
    /// After those, one pass in this many runs the DiT. It is 1 if no pass is skipped.
    pub full_every: u32,
}

impl Schedule {
    /// Evenly spaced positions from 1 to 0, in the f32 arithmetic of the reference. Shifts are `[video, audio]`.
    pub fn even(passes: u32, shifts: [f64; 2]) -> Result<Self, String> {
        check_passes(passes as usize)?;
        let step = 1.0 / passes as f32;
        // PyTorch's linspace counts each half from its own end.
        let position = |i: u32| if i < passes.div_ceil(2) { 1.0 - step * i as f32 } else { step * (passes - i) as f32 };
        let shifted = |shift: f64, q: f32| shift as f32 * q / (1.0 + (shift - 1.0) as f32 * q);
        let positions = (0..=passes).map(|i| 1.0 - f64::from(i) / f64::from(passes)).collect();
        Self::new(shifts.map(|shift| (0..=passes).map(|i| shifted(shift, position(i))).collect()), positions, shifts)
    }

    /// One pass at each of `positions`, which lie between 1 and 0 and are not yet shifted.
    pub fn at(positions: &[f64], shifts: [f64; 2]) -> Result<Self, String> {
        check_passes(positions.len())?;
        let positions = [positions, &[0.0]].concat();
        Self::new(shifts.map(|shift| positions.iter().map(|&q| shifted(shift, q) as f32).collect()), positions, shifts)
    }

    fn new([video_sigmas, audio_sigmas]: [Vec<f32>; 2], positions: Vec<f64>, shifts: [f64; 2]) -> Result<Self, String> {
        if [&video_sigmas, &audio_sigmas].iter().all(|sigmas| sigmas.is_sorted_by(|a, b| a > b)) {
            let shortcuts = Shortcuts { exact_passes: (video_sigmas.len() as u32 - 1) / 5, full_every: 1 };
            Ok(Self {
                video_sigmas,
                audio_sigmas,
                positions,
                shifts,
                top_sigma: 1.0,
                shortcuts,
                method: SamplerMethod::Euler,
                draft_passes: 0,
                phase: Phase::Final,
            })
        } else {
            Err("the noise level must fall at every pass; use fewer passes or milder shifts".into())
        }
    }

    /// Runs the DiT in one of every `full_every` passes after the `exact_passes`, which default to a fifth of them.
    pub fn with_shortcuts(self, full_every: u32, exact_passes: Option<u32>) -> Self {
        let exact_passes = exact_passes.unwrap_or(self.passes() / 5).min(self.passes());
        // A skipped pass needs a full one before it and the last one after it.
        let full_every = if exact_passes + 3 <= self.passes() { full_every } else { 1 };
        Self { shortcuts: Shortcuts { exact_passes, full_every }, ..self }
    }

    /// Multiplies every noise level by `top_sigma`, for a model that was not trained from pure noise.
    pub fn with_top_sigma(mut self, top_sigma: f32) -> Self {
        for sigma in self.video_sigmas.iter_mut().chain(&mut self.audio_sigmas) {
            *sigma *= top_sigma;
        }
        Self { top_sigma, ..self }
    }

    /// The factor of the first noise.
    pub fn top_sigma(&self) -> f32 {
        self.top_sigma
    }

    /// Whether each pass covers the steps of a whole number of a DiT's [output heads](crate::OutputHeads).
    pub fn suits_heads(&self, count: u32) -> bool {
        let places = Vec::from_iter(self.positions.iter().map(|position| position * f64::from(count)));
        places.iter().all(|place| (place - place.round()).abs() < 1e-3) && places.is_sorted_by(|a, b| a - b > 0.5)
    }

    /// The output heads that a pass covers, each with its step's share of the pass's fall in sigma. In a schedule that
    /// does not suit them, which only a plan can have, they are the nearest ones.
    pub fn head_shares(&self, count: u32, modality: Modality, pass: u32) -> Vec<(u32, f32)> {
        let head_at = |pass: u32| ((1.0 - self.positions[pass as usize]) * f64::from(count)).round() as u32;
        let first = head_at(pass).min(count - 1);
        let end = head_at(pass + 1).max(first + 1);
        let sigma = |head: u32| shifted(self.shifts[modality as usize], 1.0 - f64::from(head) / f64::from(count));
        (first..end)
            .map(|head| (head, ((sigma(head) - sigma(head + 1)) / (sigma(first) - sigma(end))) as f32))
            .collect()
    }

    pub fn with_method(self, method: SamplerMethod) -> Self {
        Self { method, ..self }
    }

    /// `draft_passes` must leave at least one pass.
    pub fn with_draft_passes(self, draft_passes: u32) -> Self {
        assert!(draft_passes < self.passes());
        Self { draft_passes, ..self }
    }

    pub fn in_phase(self, phase: Phase) -> Self {
        Self { phase, ..self }
    }

    pub fn draft_passes(&self) -> u32 {
        self.draft_passes
    }

    pub fn phase(&self) -> Phase {
        self.phase
    }

    /// The passes of its own phase.
    pub fn own_passes(&self) -> Range<u32> {
        if self.phase == Phase::Final { self.draft_passes..self.passes() } else { 0..self.draft_passes }
    }

    /// The noise level at which its own phase begins.
    pub fn first_sigma(&self, modality: Modality) -> f32 {
        self.sigmas(modality)[self.own_passes().start as usize]
    }

    /// Whether this pass leaves a modality as the clean latents that it predicts, for the upscaler, and takes no step.
    pub fn ends_draft(&self, modality: Modality, pass: u32) -> bool {
        modality == Modality::Video && pass + 1 == self.draft_passes
    }

    pub fn method(&self) -> SamplerMethod {
        self.method
    }

    /// The weights of `res_multistep`'s correction in a pass, for the video and the audio.
    pub fn multistep_weights(&self, pass: u32) -> [f32; 2] {
        if pass == 0 || pass == self.draft_passes || pass + 1 == self.passes() {
            return [0.0; 2];
        }
        let [before, now, next] = [pass - 1, pass, pass + 1].map(|pass| f64::from(self.video_sigmas[pass as usize]));
        let weight = ((now / next).ln() - 1.0 + next / now) / (before / now).ln();
        // ComfyUI steps the audio on the video's sigmas, as a rescaled latent. This is that step, scaled back.
        let audio_scale = self.shifts[0] / self.shifts[1] * f64::from(self.audio_sigmas[pass as usize + 1]) / next;
        [weight as f32, (weight * audio_scale) as f32]
    }

    /// Whether a pass ends by adding fresh noise. The last one never does.
    pub fn renoises(&self, modality: Modality, pass: u32) -> bool {
        self.method == SamplerMethod::Renoise && pass + 1 < self.passes() && !self.ends_draft(modality, pass)
    }

    pub fn shortcuts(&self) -> Shortcuts {
        self.shortcuts
    }

    pub fn skips_passes(&self) -> bool {
        self.shortcuts.full_every > 1
    }

    /// Whether a pass runs the DiT. Any other is skipped, and extrapolates its velocity.
    pub fn is_full(&self, pass: u32) -> bool {
        let Shortcuts { exact_passes, full_every } = self.shortcuts;
        let is_at_edge_of_phase =
            pass + 1 == self.draft_passes || pass == self.draft_passes || pass + 1 == self.passes();
        pass < exact_passes || (pass - exact_passes).is_multiple_of(full_every) || is_at_edge_of_phase
    }

    pub fn full_passes(&self) -> u32 {
        (0..self.passes()).filter(|&pass| self.is_full(pass)).count() as u32
    }

    pub fn passes(&self) -> u32 {
        self.video_sigmas.len() as u32 - 1
    }

    /// The video's noise levels: one for each pass, and a final zero.
    pub fn video_sigmas(&self) -> &[f32] {
        &self.video_sigmas
    }

    pub fn audio_sigmas(&self) -> &[f32] {
        &self.audio_sigmas
    }

    pub fn sigmas(&self, modality: Modality) -> &[f32] {
        match modality {
            Modality::Video => &self.video_sigmas,
            Modality::Audio => &self.audio_sigmas,
        }
    }
}

fn shifted(shift: f64, position: f64) -> f64 {
    shift * position / (1.0 + (shift - 1.0) * position)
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
    fn the_exact_passes_the_next_every_nth_and_the_last_are_full() {
        let full = |passes, every, exact| {
            let schedule = Schedule::even(passes, [12.0, 3.0]).unwrap().with_shortcuts(every, exact);
            assert_eq!(schedule.skips_passes(), schedule.full_passes() < passes);
            Vec::from_iter((0..passes).filter(|&pass| schedule.is_full(pass)))
        };
        assert_eq!(full(10, 3, None), [0, 1, 2, 5, 8, 9]);
        assert_eq!(full(8, 2, Some(0)), [0, 2, 4, 6, 7]);
        assert_eq!(full(3, 9, None), [0, 2]);
        assert_eq!(full(4, 2, Some(2)), [0, 1, 2, 3]);
        assert_eq!(full(2, 2, Some(500)), [0, 1]);
    }

    #[test]
    fn no_history_crosses_from_the_draft_passes_to_the_others() {
        let schedule = Schedule::even(12, [12.0, 3.0]).unwrap().with_shortcuts(4, Some(0)).with_draft_passes(6);
        assert_eq!(Vec::from_iter((0..12).filter(|&pass| schedule.is_full(pass))), [0, 4, 5, 6, 8, 11]);
        assert!(schedule.multistep_weights(5)[1] > 0.0 && schedule.multistep_weights(6) == [0.0; 2]);
        assert_eq!(schedule.own_passes(), 6..12);
        let draft = schedule.with_method(SamplerMethod::Renoise).in_phase(Phase::Draft { rows_saved: 1 });
        assert_eq!(draft.own_passes(), 0..6);
        assert_eq!(Modality::BOTH.map(|modality| draft.renoises(modality, 5)), [false, true]);
    }

    #[test]
    fn multistep_has_comfyuis_weights_and_plain_steps_at_both_ends() {
        let schedule = Schedule::even(8, [12.0, 12.0]).unwrap();
        for (pass, expected) in (0..).zip([0.0, 0.01018, 0.01460, 0.02259, 0.03935, 0.08401, 0.27782, 0.0]) {
            assert!(schedule.multistep_weights(pass).iter().all(|weight| (weight - expected).abs() < 1e-5), "{pass}");
        }
    }

    #[test]
    fn omni_has_its_published_sigmas_and_shares_of_heads() {
        let schedule = Schedule::even(8, [12.0, 3.0]).unwrap().with_top_sigma(0.999);
        let is_near = |actual: &[f32], expected: &[f32]| {
            actual.len() == expected.len() && actual.iter().zip(expected).all(|(a, e)| (a - e).abs() < 1e-6)
        };
        let sigmas = [0.999, 0.987_247, 0.972, 0.951_429, 0.922_154, 0.877_171, 0.7992, 0.630_947, 0.0];
        assert!(is_near(schedule.video_sigmas(), &sigmas));
        let last = [[0.123_077, 0.173_219, 0.261_843, 0.441_86], [0.210_526, 0.233_918, 0.261_438, 0.294_118]];
        for (modality, expected) in Modality::BOTH.into_iter().zip(last) {
            let (heads, shares): (Vec<_>, Vec<_>) = schedule.head_shares(32, modality, 7).into_iter().unzip();
            assert!(heads == [28, 29, 30, 31] && is_near(&shares, &expected), "{shares:?}");
        }
        let suits = |passes| Schedule::even(passes, [12.0, 3.0]).unwrap().suits_heads(32);
        assert_eq!([1, 4, 6, 8, 32, 64].map(suits), [true, true, false, true, true, false]);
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
