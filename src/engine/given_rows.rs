//! Turns what a shot is given into latents: by reading them, or by running the VAEs' encoders or the upscaler.

use super::inputs::upscaler_tables;
use super::runner::Runner;
use crate::error::{Error, Result};
use crate::job::{Piece, ProgramSpec};
use crate::media::footage::Picture;
use crate::media::{Fit, SourceClip};
use crate::output::FrameBuffer;
use crate::request::edit::{Edit, Given, OVERLAP_LATENTS, Recording, Rescaled};
use crate::request::{Shot, samples_in};
use crate::runtime::executor::{Sink, SpoolWriter};
use crate::runtime::inputs::{Inputs, bytes_of};
use crate::store::latents::{LatentFile, LatentShape, Reel};
use h3run_plan::{
    AUDIO_CHANNELS, AUDIO_HOP_SAMPLES, Condition, Input, Item, Modality, Model, OVERLAP_FRAMES, Output, Request,
    SamplerState, Scope, Spooled,
};
use std::rc::Rc;

/// What the steps before a shot's sampling have made of what it is given.
#[derive(Default)]
pub struct GivenRows {
    /// The sink for latents that are rescaled, which lasts across all of their segments.
    scaler: Option<Scaler>,
    encoded: Encoded,
    /// The video's rows, if the upscaler has made them.
    enlarged: Option<Vec<f32>>,
}

impl GivenRows {
    /// `scene` has the latents of the latest shots, which this one may continue.
    pub fn rescale(&mut self, runner: &mut Runner, shot: &Shot, piece: &Piece, scene: Option<&Reel>) -> Result {
        let (edit, canvas) = (shot.setup.edit.as_ref().expect("only an edit is given latents"), shot.request.canvas());
        let Rescaled { given, canvas: size, frames } = shot.rescaled().expect("the step has something to rescale");
        let scaler = match &mut self.scaler {
            Some(scaler) => scaler,
            None => {
                let index = edit.to_encode(&shot.request).iter().position(|(own, _)| *own == given);
                let item = pixels_of(index.expect("what is rescaled is then encoded") as u32);
                runner.spool.reserve([(item, 3 * u64::from(canvas[0] * canvas[1]) * u64::from(frames))])?;
                // The upscaler will stretch a draft to the shot's canvas, so its past is stretched the other way.
                let fit = if given == Given::Past { Fit::Stretch } else { shot.setup.fit };
                let (frames, pixels) = (FrameBuffer::new(size), runner.spool.writer(item));
                self.scaler.insert(Scaler { frames, size, canvas, fit, pixels })
            }
        };
        match (given, scene, edit.givens.source.as_ref().and_then(Recording::latents)) {
            (Given::Past, Some(scene), _) => runner.decode(piece, scene, scaler),
            (Given::Source, _, Some(file)) => runner.decode(piece, &Reel::new(file.clone()), scaler),
            _ => Err(Error::unexpected("a step that rescales no latents")),
        }
    }

    /// Runs the upscaler on the state that a shot's `draft` passes have left, or else on its source.
    pub fn enlarge(
        &mut self,
        runner: &mut Runner,
        shot: &Shot,
        draft: Option<Rc<LatentFile>>,
        spec: &ProgramSpec,
    ) -> Result {
        let Some((request, Scope::Upscale { from })) = shot.enlarging() else {
            return Err(Error::unexpected("a step that enlarges nothing"));
        };
        let shape = LatentShape::of_size(runner.resolved.model(), from, request.frames);
        let givens = shot.setup.edit.as_ref().map(|edit| &edit.givens);
        let source = givens.and_then(|givens| givens.source.as_ref()?.latents());
        let first = givens.map_or(0, |givens| givens.source_start().latents()[Modality::Video as usize]);
        let rows = match draft.as_ref().or(source) {
            Some(file) => Reel::new(file.clone()).rows(Modality::Video, first..first + request.latent_frames())?,
            // A source that is a clip is the first of the things that were encoded.
            None => self.encoded.0[Modality::Video as usize].drain(..shape.elements(Modality::Video)).collect(),
        };
        let (mut inputs, mut result) = (upscaler_tables(shape.channels[0], from, request.canvas()), Encoded::default());
        inputs.insert(Input::State(SamplerState::Latents(Modality::Video)), bytes_of(rows));
        runner.trace_and_run(spec, inputs, &mut result)?;
        self.enlarged = Some(std::mem::take(&mut result.0[Modality::Video as usize]));
        Ok(())
    }

    /// The upscaler's result, for a shot that is given nothing else.
    pub fn into_enlarged(self) -> Option<Vec<f32>> {
        self.enlarged
    }

    pub fn encode(&mut self, runner: &mut Runner, shot: &Shot, spec: &ProgramSpec) -> Result {
        let (edit, request) = (shot.setup.edit.as_ref().expect("only an edit has media to encode"), &shot.request);
        let (program, mut inputs) = (runner.trace(spec)?, Inputs::new());
        for (item, (given, condition)) in (0..).zip(edit.to_encode(request)) {
            // The pixels of latents are in the spool already.
            if let Some(footage) = condition.footage
                && let Some(clip) = clip_of(edit, given)
            {
                let start = if matches!(given, Given::Past) {
                    clip.picture.frames - OVERLAP_FRAMES
                } else {
                    edit.givens.source_start().frame
                };
                let (mut pixels, stop) = (runner.spool.writer(pixels_of(item)), &runner.resolved.control.stop);
                clip.for_each_frame(start..start + footage.frames, footage.size, edit.givens.fit, stop, |frame| {
                    pixels.write(&frame.rgb)
                })?;
            }
            if condition.sound_latents > 0 {
                inputs.insert(Input::Sound(item), bytes_of(samples(edit, given, condition)?.concat()));
            }
        }
        runner.run(spec, &program, inputs, &mut self.encoded)
    }

    /// The given rows of the video and the audio, with zeros where none is given. `scene` is what the shot continues.
    pub fn into_rows(
        self,
        model: &Model,
        edit: &Edit,
        request: &Request,
        scene: Option<&Reel>,
    ) -> Result<[Vec<f32>; 2]> {
        let shape = LatentShape::new(model, request);
        let mut rows = Modality::BOTH.map(|modality| vec![0.0; shape.elements(modality)]);
        for modality in Modality::BOTH {
            let file = edit.source_for(modality, request).and_then(Recording::latents);
            if let Some(file) = file.filter(|file| modality == Modality::Audio || file.shape.canvas == shape.canvas) {
                let first = edit.givens.source_start().latents()[modality as usize];
                rows[modality as usize] =
                    Reel::new(file.clone()).rows(modality, first..first + shape.latents(modality))?;
            }
        }
        let is_enlarged = self.enlarged.is_some();
        if let Some(enlarged) = self.enlarged {
            rows[Modality::Video as usize] = enlarged;
        }
        let mut encoded = self.encoded.0.map(Vec::into_iter);
        for (given, condition) in edit.to_encode(request) {
            // The upscaler has taken the rows of a source that it enlarged.
            let footage_rows = if is_enlarged && given == Given::Source { 0 } else { condition.footage_rows() };
            let counts = [footage_rows, condition.sound_rows()];
            for (modality, count) in Modality::BOTH.into_iter().zip(counts).filter(|(_, count)| *count > 0) {
                let values = encoded[modality as usize].by_ref().take(count as usize * shape.row_width(modality));
                let mut values = Vec::from_iter(values);
                if let (Given::Soundtrack, Some(part)) = (given, &edit.givens.soundtrack) {
                    values = part.without_margins(&values);
                }
                overwrite_start(&mut rows[modality as usize], &values, modality);
            }
        }
        let Some(scene) = scene else { return Ok(rows) };
        for modality in Modality::BOTH {
            // The scene's last latents may have been encoded without the rest of the song, or from another sound.
            if modality == Modality::Audio && edit.givens.has_soundtrack_from_start() {
                continue;
            }
            // A draft has had them rescaled.
            if modality == Modality::Video && edit.givens.past_canvas.is_some() {
                continue;
            }
            let end = scene.shape.latents(modality);
            let overlap = scene.rows(modality, end - OVERLAP_LATENTS[modality as usize]..end)?;
            overwrite_start(&mut rows[modality as usize], &overlap, modality);
        }
        Ok(rows)
    }
}

fn pixels_of(item: u32) -> Spooled {
    Spooled::own(Item::Input(Input::Pixels(item)))
}

fn clip_of(edit: &Edit, given: Given) -> Option<&Rc<SourceClip>> {
    let recording = if matches!(given, Given::Past) { edit.past_recording() } else { edit.givens.source.as_ref() };
    recording?.clip()
}

/// The sound to encode. A clip with no sound gives silence.
fn samples(edit: &Edit, given: Given, condition: Condition) -> Result<[Vec<f32>; 2]> {
    if let (Given::Soundtrack, Some(part)) = (given, &edit.givens.soundtrack) {
        return part.read_samples();
    }
    let clip = clip_of(edit, given).expect("the sound of latents needs no encoding");
    let start = if matches!(given, Given::Past) {
        samples_in(clip.picture.frames - OVERLAP_FRAMES)
    } else {
        edit.givens.source_start().sample
    };
    clip.read_sound(start..start + u64::from(condition.sound_latents * AUDIO_HOP_SAMPLES))
}

/// Copies `start` over the first rows. The audio's are the left channel's and then the right's, so it has two starts.
fn overwrite_start(rows: &mut [f32], start: &[f32], modality: Modality) {
    let runs = if modality == Modality::Audio { AUDIO_CHANNELS as usize } else { 1 };
    for (run, start) in rows.chunks_mut(rows.len() / runs).zip(start.chunks(start.len() / runs)) {
        run[..start.len()].copy_from_slice(start);
    }
}

/// The rows of all the clips, and those of all the sounds.
#[derive(Default)]
struct Encoded([Vec<f32>; 2]);

impl Sink for Encoded {
    fn accept(&mut self, output: Output, bytes: &[u8]) -> Result {
        let Output::Encoded(modality) = output else { return Err(Error::unexpected(output)) };
        self.0[modality as usize].extend(bytes.as_chunks().0.iter().copied().map(f32::from_ne_bytes));
        Ok(())
    }
}

/// Takes decoded frames to the canvas, and leaves them for the encoder.
struct Scaler {
    frames: FrameBuffer,
    size: [u32; 2],
    canvas: [u32; 2],
    fit: Fit,
    pixels: SpoolWriter,
}

impl Sink for Scaler {
    fn accept(&mut self, output: Output, bytes: &[u8]) -> Result {
        if output != Output::Frames {
            return Ok(());
        }
        self.frames.push(bytes, |rgb| {
            self.pixels.write(&self.fit.apply(&Picture { size: self.size, rgb: rgb.into() }, self.canvas).rgb)
        })
    }
}
