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
use crate::runtime::inputs::{Inputs, bytes_of};
use crate::store::files::PendingFile;
use crate::store::latents::{LatentShape, Latents};
use h3run_plan::{Input, Item, Modality, Numerics, Output, Request, SamplerState, Schedule, Spooled};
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
        let (request, model, whole) = (&spec.request, resolved.model(), &take.shots[index]);
        let (schedule, has_passes_left) = (&request.schedule, !making.start.is_sampled(index));
        let shot = whole.in_phase(schedule.phase());
        let first_pass = making.start.first_passes[index].max(schedule.own_passes().start);
        let numerics = resolved.planners.numerics(whole);
        if Some(&numerics) != self.announced.as_ref() && first_pass == making.start.first_passes[index] {
            emit(JobEvent::OtherNumerics { numerics: &numerics });
        }
        let mut latents = Latents::new(LatentShape::new(model, request), about_shot(states, take, index, first_pass)?);
        if first_pass > schedule.own_passes().start {
            latents.load(making.saved_state(index, first_pass)?)?;
        } else if first_pass > 0 {
            latents.load_sound_of_draft(making.saved_state(index, first_pass)?)?;
        }

        let mut noise = Noise::of_phase(&model.transformer, whole, schedule.phase());
        let (given, classes) = (std::mem::take(&mut making.given), row_classes_of_phase(&whole.request, request));
        let mut inputs = if has_passes_left && let Some(edit) = &shot.setup.edit {
            let given = given.into_rows(model, edit, request, making.reels.get(scene));
            edit.start_from(given.map_err(|error| shot.setup.blame(error))?, &mut noise.latents, classes, request)
        } else {
            noise.start_at_top_of(schedule);
            let (sigma, enlarged) = (schedule.first_sigma(Modality::Video), given.into_enlarged().unwrap_or_default());
            for (x, clean) in noise.latents[Modality::Video as usize].iter_mut().zip(enlarged) {
                *x = (1.0 - sigma) * clean + sigma * *x;
            }
            Inputs::from([(Input::RowClasses, bytes_of(classes))])
        };
        inputs.extend(shot.setup.load_inputs(&resolved.control.stop)?);
        states.check_inputs_unchanged(&shot).map_err(|error| shot.setup.blame(error))?;
        // Saved latents take the place of the noise.
        inputs.extend(noise.to_inputs().into_iter().chain(latents.to_inputs()));
        let program = runner.trace(spec)?;
        spool_pass_noise(runner, schedule, first_pass, noise)?;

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
fn spool_pass_noise(runner: &Runner, schedule: &Schedule, first_pass: u32, mut noise: Noise) -> Result {
    let mut writers = Modality::BOTH.map(|modality| runner.spool.writer(Spooled::own(Item::PassNoise(modality))));
    for pass in schedule.own_passes() {
        runner.resolved.control.check()?;
        for (modality, rows) in noise.of_next_pass(schedule, pass) {
            if pass >= first_pass {
                writers[modality as usize].write(bytemuck::cast_slice(&rows))?;
            }
        }
    }
    Ok(())
}

/// AdaLN's class for each row of one phase. The prompt's rows are those of the full size, with its vision blocks.
fn row_classes_of_phase(whole: &Request, phase: &Request) -> Vec<u32> {
    let (mut classes, tokens) = (row_classes(phase), whole.tokens as usize);
    classes[..tokens].copy_from_slice(&row_classes(whole)[..tokens]);
    classes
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
