//! Performs `Step::Sample` on the leader: the noise and the inputs go in, and the state and the previews come out.

use super::inputs::{Noise, row_classes};
use super::making::Making;
use super::resolved::Resolved;
use super::runner::Runner;
use super::states::States;
use super::tags::about_shot;
use crate::error::Result;
use crate::events::{JobEvent, emit};
use crate::job::ProgramSpec;
use crate::output::Movie;
use crate::output::preview::{Colours, Previewer};
use crate::request::Take;
use crate::runtime::executor::Sink;
use crate::runtime::inputs::Inputs;
use crate::store::files::PendingFile;
use crate::store::latents::{LatentShape, Latents};
use h3run_plan::{Item, Modality, Numerics, Output, Request, SamplerState, Spooled};
use std::path::Path;

/// What the shots of a job have in common.
pub struct Sampler {
    has_previews: bool,
    /// The colours for previews of latents. Previews by the light decoder need none.
    colours: Option<Colours>,
    /// The arithmetic of the command's first shot, which the user was told of at the start.
    announced: Option<Numerics>,
}

impl Sampler {
    pub fn new(resolved: &Resolved, has_previews: bool) -> Self {
        Self {
            has_previews,
            colours: None,
            announced: resolved.shots().next().map(|shot| resolved.planners.numerics(shot)),
        }
    }

    pub fn fit_colours(&mut self, runner: &mut Runner, states: &States, spec: &ProgramSpec) -> Result {
        let resolved = states.resolved;
        let weights =
            resolved.checkpoint(&spec.request).locate(&spec.sketch().0.groups, &[], &resolved.control.stop)?;
        let stamps = weights.files.iter().map(|file| states.stamps.of(file)).collect::<Result<Vec<_>>>()?;
        let decode = |inputs, sink: &mut dyn Sink| runner.trace_and_run(spec, inputs, sink);
        self.colours =
            Some(Colours::cached_or_fitted(&stamps, &spec.request, resolved.model().vae.latent_channels, decode)?);
        Ok(())
    }

    pub fn sample(
        &mut self,
        runner: &mut Runner,
        making: &mut Making,
        index: usize,
        scene: usize,
        spec: &ProgramSpec,
        feeds_movie: bool,
    ) -> Result {
        let (states, take, resolved) = (making.states, &making.take, runner.resolved);
        let (shot, model, first_pass) = (&take.shots[index], resolved.model(), making.start.first_passes[index]);
        let (request, has_passes_left) = (&shot.request, !making.start.is_sampled(index));
        let numerics = resolved.planners.numerics(shot);
        if Some(&numerics) != self.announced.as_ref() {
            emit(JobEvent::OtherNumerics { numerics: &numerics });
        }
        let mut latents = Latents::new(LatentShape::new(model, request), about_shot(states, take, index, first_pass)?);
        if first_pass > 0 {
            latents.load(making.saved_state(index, first_pass)?)?;
        }

        let (mut noise, mut inputs) = (Noise::draw(&model.transformer, request, shot.seed), Inputs::new());
        if has_passes_left && let Some(edit) = &shot.setup.edit {
            let given = std::mem::take(&mut making.given).into_rows(model, edit, request, making.reels.get(scene));
            let given = given.map_err(|error| shot.setup.blame(error))?;
            inputs = edit.start_from(given, &mut noise.latents, row_classes(request), request);
        }
        inputs.extend(shot.setup.load_inputs(&resolved.control.stop)?);
        states.check_inputs_unchanged(shot).map_err(|error| shot.setup.blame(error))?;
        // Saved latents take the place of the noise.
        inputs.extend(noise.to_inputs().into_iter().chain(latents.to_inputs()));
        let program = runner.trace(spec)?;
        spool_pass_noise(runner, request, first_pass, noise)?;

        let previewer = if self.has_previews && has_passes_left {
            Some(self.start_previews(resolved, take, request)?)
        } else {
            None
        };
        let movie = if feeds_movie { Some(&mut making.movie) } else { None };
        let mut outputs = ShotOutputs { latents, state: &states.of(take)[index].path, movie, previewer };
        runner.run(spec, &program, inputs, &mut outputs)?;
        if let Some(previewer) = outputs.previewer {
            previewer.finish(self.colours.as_mut());
        }
        Ok(())
    }

    fn start_previews(&self, resolved: &Resolved, take: &Take, request: &Request) -> Result<Previewer> {
        let name = take.destinations.preview_name()?;
        if let Some(name) = &name {
            resolved.file_uses.check_again(name)?;
        }
        Ok(Previewer::start(resolved.model(), request, self.colours.as_ref(), name.and_then(|name| name.real_path())))
    }
}

/// Draws the noise that re-noising adds. A resumed shot draws that of its earlier passes too, so that the later ones
/// get the same.
fn spool_pass_noise(runner: &Runner, Request { schedule, .. }: &Request, first_pass: u32, mut noise: Noise) -> Result {
    if !schedule.renoises(first_pass) {
        return Ok(());
    }
    let mut writers = Modality::BOTH.map(|modality| runner.spool.writer(Spooled::own(Item::PassNoise(modality))));
    for _ in (0..schedule.passes()).filter(|&pass| schedule.renoises(pass)) {
        runner.resolved.control.check()?;
        for (writer, rows) in writers.iter_mut().zip(noise.of_next_pass()) {
            writer.write(bytemuck::cast_slice(&rows))?;
        }
    }
    Ok(())
}

/// Where the results of a shot's program go.
struct ShotOutputs<'a> {
    /// The latest pass's latents, until the next pass's begin to arrive.
    latents: Latents,
    /// The file in which the latents are saved after every pass.
    state: &'a Path,
    movie: Option<&'a mut Movie>,
    previewer: Option<Previewer>,
}

impl Sink for ShotOutputs<'_> {
    fn accept(&mut self, output: Output, bytes: &[u8]) -> Result {
        if let Some(previewer) = &mut self.previewer {
            previewer.accept(output, bytes)?;
        }
        let Output::State { state, pass } = output else {
            return self.movie.as_mut().map_or(Ok(()), |movie| movie.accept(output, bytes));
        };
        // The audio's latents are the last thing that a pass sends.
        if self.latents.append(state, bytes) && state == SamplerState::Latents(Modality::Audio) {
            self.latents.about.passes_done = pass + 1;
            self.latents.write(PendingFile::of_own(self.state)?)?;
        }
        Ok(())
    }
}
