//! The sampler: how the latents move from one noise level to the next.

use crate::DType::F32;
use crate::trace::Tracer;
use crate::{
    DitDims, Elementwise, Input, Item, Modality, Op, Output, Request, SamplerMethod, SamplerState, Schedule, Spooled,
    Tensor,
};
use std::cell::Cell;
use std::ops::Range;

/// A skipped pass extrapolates no further than this many times the distance between the two latest full passes.
const EXTRAPOLATION_MAX: f32 = 2.0;

impl SamplerState {
    pub(crate) fn upload(self, p: &mut Tracer, dims: &DitDims, request: &Request) -> Tensor {
        let [rows, cols] = self.size(dims, request);
        p.upload(self.name(), Input::State(self), F32, rows, cols)
    }
}

/// The sampler of one modality.
pub(crate) struct Sampler<'a> {
    modality: Modality,
    schedule: &'a Schedule,
    /// The program's first pass, with whose noise the spool begins.
    first_pass: u32,
    pub latents: Tensor,
    /// The latest velocity and the previous one, if any pass is skipped.
    velocities: Option<[Tensor; 2]>,
    denoised: Option<Tensor>,
    keeps_rows: bool,
    /// For the video: the clean latents that the current pass predicts, which previews show.
    clean: Cell<Option<Tensor>>,
}

/// A part of a velocity: `weight * (x + bias)`.
struct Term {
    x: Tensor,
    bias: Option<Tensor>,
    weight: f32,
}

impl<'a> Sampler<'a> {
    /// Uploads the state that the program's first pass starts from.
    pub fn begin(p: &mut Tracer, dims: &DitDims, request: &'a Request, modality: Modality, first_pass: u32) -> Self {
        let (schedule, latents) = (&request.schedule, SamplerState::Latents(modality).upload(p, dims, request));
        let mut upload = |state: SamplerState| state.upload(p, dims, request);
        let velocities = schedule.skips_passes().then(|| velocity_states(modality).map(&mut upload));
        let denoised =
            (schedule.method() == SamplerMethod::ResMultistep).then(|| upload(SamplerState::Denoised(modality)));
        let keeps_rows = request.conditions.keeps_rows[modality as usize];
        Self { modality, schedule, first_pass, latents, velocities, denoised, keeps_rows, clean: Cell::new(None) }
    }

    /// Moves some rows of the latents to the next noise level. The DiT's velocity for them is `output + bias`.
    pub fn step(&self, p: &mut Tracer, pass: u32, rows: &Range<u32>, output: Tensor, bias: Tensor) {
        let bias = Some(bias);
        self.advance(p, pass, rows, &[Term { x: output, bias, weight: 1.0 }]);
        if let Some([latest, previous]) = self.velocities {
            p.elementwise(Elementwise::copy(latest.rows(rows), previous.rows(rows)));
            p.elementwise(Elementwise { bias, ..Elementwise::copy(output, latest.rows(rows)) });
        }
    }

    /// The step of a skipped pass. Its velocity lies on the line through those of the two latest full passes, as a
    /// function of sigma. After only one full pass, it is that pass's.
    pub fn step_without_dit(&self, p: &mut Tracer, pass: u32) {
        let [latest, previous] = self.velocities.expect("a schedule that skips passes keeps velocities");
        let earlier = self.schedule.own_passes().start..pass;
        let mut sigmas = earlier.rev().filter(|&earlier| self.schedule.is_full(earlier)).map(|full| self.sigma(full));
        let reach = sigmas.next().zip(sigmas.next()).map_or(0.0, |(latest, previous)| {
            ((self.sigma(pass) - latest) / (latest - previous)).min(EXTRAPOLATION_MAX)
        });
        for rows in p.chunks(self.latents) {
            let term = |(all, weight): (Tensor, f32)| Term { x: all.rows(&rows), bias: None, weight };
            self.advance(p, pass, &rows, &[(latest, 1.0 + reach), (previous, -reach)].map(term));
        }
    }

    /// Takes one step with the velocity that is the sum of `terms`.
    fn advance(&self, p: &mut Tracer, pass: u32, rows: &Range<u32>, terms: &[Term]) {
        let latents = self.latents.rows(rows);
        let add_velocity = |p: &mut Tracer, distance: f32, y: Tensor| {
            for &Term { x, bias, weight } in terms {
                p.elementwise(Elementwise { bias, factor: weight * distance, ..Elementwise::add(x, y) });
            }
        };
        if self.modality == Modality::Video {
            let all = self.clean.get().unwrap_or_else(|| p.buffer_like("clean", F32, self.latents));
            self.clean.set(Some(all));
            let clean = p.elementwise(Elementwise::copy(latents, all.rows(rows)));
            add_velocity(p, self.sigma(pass), clean);
        }
        if self.schedule.ends_draft(self.modality, pass) {
            return add_velocity(p, self.sigma(pass), latents);
        }
        if self.schedule.renoises(self.modality, pass) {
            add_velocity(p, self.sigma(pass), latents);
            return self.renoise(p, pass, latents);
        }
        add_velocity(p, self.sigma(pass) - self.sigma(pass + 1), latents);
        let Some(previous) = self.denoised.map(|all| all.rows(rows)) else { return };
        // The same velocity, followed the rest of the way, leads to the clean latents.
        let denoised = p.copy("prediction", F32, latents);
        add_velocity(p, self.sigma(pass + 1), denoised);
        let weight = self.schedule.multistep_weights(pass)[self.modality as usize];
        for (x, factor) in [(denoised, weight), (previous, -weight)] {
            p.elementwise(Elementwise { factor, ..Elementwise::add(x, latents) });
        }
        p.elementwise(Elementwise::copy(denoised, previous));
    }

    /// Mixes some rows of clean latents with fresh noise, to the next pass's level.
    fn renoise(&self, p: &mut Tracer, pass: u32, clean: Tensor) {
        // The noise takes the buffer that `res_multistep` uses at this point, so that one plan serves both.
        let (noise, sigma) = (p.buffer_like("prediction", F32, clean), self.sigma(pass + 1));
        let offset_bytes = u64::from(pass - self.first_pass) * self.latents.shape.extent_bytes() + clean.offset_bytes;
        p.push(Op::Restore(Spooled::own(Item::PassNoise(self.modality)), offset_bytes, noise));
        p.elementwise(Elementwise { factor: (1.0 - sigma) / sigma, ..Elementwise::add(clean, noise) });
        p.elementwise(Elementwise { factor: sigma, ..Elementwise::copy(noise, clean) });
    }

    /// Undoes the pass in the kept rows. No other row depends on the step that they took.
    fn restore_kept_rows(&self, p: &mut Tracer, pass: u32) {
        let (rows, cols, is_last) =
            (self.latents.shape.rows, self.latents.shape.cols, pass + 1 == self.schedule.own_passes().end);
        let input = if is_last { Input::KeptLatents } else { Input::KeptAnchor };
        let mask = p.upload("redo_mask", Input::RedoMask(self.modality), F32, rows, cols);
        for x in self.clean.get().into_iter().chain([self.latents]) {
            let merged = p.upload("kept_rows", input(self.modality), F32, rows, cols);
            p.elementwise(Elementwise { scale: Some(mask), ..Elementwise::add(x, merged) });
            p.elementwise(Elementwise::copy(merged, x));
        }
    }

    /// Sends out the state that the pass has changed, with the latents last. The video's also returns its prediction.
    pub fn end_pass(&self, p: &mut Tracer, pass: u32) -> Option<Tensor> {
        if self.keeps_rows {
            self.restore_kept_rows(p, pass);
        }
        let mut download = |state, tensor| p.push(Op::Download(Output::State { state, pass }, tensor));
        if self.schedule.is_full(pass)
            && let Some([latest, previous]) = self.velocities
        {
            download(SamplerState::Velocity(self.modality), latest);
            download(SamplerState::PreviousVelocity(self.modality), previous);
        }
        if let Some(denoised) = self.denoised {
            download(SamplerState::Denoised(self.modality), denoised);
        }
        download(SamplerState::Latents(self.modality), self.latents);
        self.clean.take()
    }

    fn sigma(&self, pass: u32) -> f32 {
        self.schedule.sigmas(self.modality)[pass as usize]
    }
}

fn velocity_states(modality: Modality) -> [SamplerState; 2] {
    [SamplerState::Velocity(modality), SamplerState::PreviousVelocity(modality)]
}
