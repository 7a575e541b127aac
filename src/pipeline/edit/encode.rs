//! Turns what a shot is given into latents: by reading them, or by running the VAEs' encoders.

use super::{Edit, Given, OVERLAP_LATENTS, Recording};
use crate::error::{Error, Result};
use crate::media::Fit;
use crate::media::footage::Picture;
use crate::pipeline::inputs::bytes_of;
use crate::pipeline::output::{FrameBuffer, LatentShape, Reel};
use crate::pipeline::runner::Runner;
use crate::pipeline::segments::{frame_segments, samples_in};
use crate::runtime::executor::{Sink, SpoolWriter};
use crate::runtime::inputs::Inputs;
use h3run_plan::{
    AUDIO_CHANNELS, AUDIO_HOP_SAMPLES, Condition, Input, Item, Modality, OVERLAP_FRAMES, Output, Request, Scope,
    Spooled,
};

impl Edit {
    /// The given rows of the video and of the audio, with zeros where nothing is given. `scene` is all that the shot
    /// continues.
    pub fn given_rows(&self, runner: &mut Runner, request: &Request, scene: Option<&Reel>) -> Result<[Vec<f32>; 2]> {
        let shape = LatentShape::new(runner.model(), request);
        let mut rows = Modality::BOTH.map(|modality| vec![0.0; shape.elements(modality)]);
        for modality in Modality::BOTH {
            let file = self.source_for(modality, request).and_then(Recording::latents);
            if let Some(file) = file.filter(|file| modality == Modality::Audio || file.shape.canvas == shape.canvas) {
                rows[modality as usize] = Reel::new(file.clone()).rows(modality, 0..shape.latents(modality))?;
            }
        }
        let mut encoded = self.encode(runner, request)?.0.map(Vec::into_iter);
        for (given, condition) in self.to_encode(request) {
            let counts = [condition.footage_rows(), condition.sound_rows()];
            for (modality, count) in Modality::BOTH.into_iter().zip(counts).filter(|(_, count)| *count > 0) {
                let values = encoded[modality as usize].by_ref().take(count as usize * shape.row_width(modality));
                let mut values = Vec::from_iter(values);
                if let (Given::Soundtrack, Some(part)) = (given, &self.givens.soundtrack) {
                    values = part.without_margins(&values);
                }
                overwrite_start(&mut rows[modality as usize], &values, modality);
            }
        }
        let Some(scene) = scene else { return Ok(rows) };
        for modality in Modality::BOTH {
            // The scene's last latents may have been encoded without the rest of the song, or from another sound.
            if modality == Modality::Audio && self.givens.soundtrack.is_some() {
                continue;
            }
            let end = scene.shape.latents(modality);
            let overlap = scene.rows(modality, end - OVERLAP_LATENTS[modality as usize]..end)?;
            overwrite_start(&mut rows[modality as usize], &overlap, modality);
        }
        Ok(rows)
    }

    fn encode(&self, runner: &mut Runner, request: &Request) -> Result<Encoded> {
        let mut encoded = Encoded::default();
        let Some(encoding) = self.encoding(request) else { return Ok(encoded) };
        let (program, mut inputs) = (runner.trace(&encoding, Scope::Encode)?, Inputs::new());
        for (item, (given, condition)) in (0..).zip(self.to_encode(request)) {
            if condition.footage.is_some() {
                let pixels = runner.spool.writer(Spooled::own(Item::Input(Input::Pixels(item))));
                self.spool_pixels(runner, given, request, pixels)?;
            }
            if condition.sound_latents > 0 {
                inputs.insert(Input::Sound(item), bytes_of(self.samples(given, condition)?.concat()));
            }
        }
        runner.run(&program, inputs, &mut encoded)?;
        Ok(encoded)
    }

    fn recording(&self, given: Given) -> &Recording {
        let recording = if matches!(given, Given::Past) { self.past_recording() } else { self.givens.source.as_ref() };
        recording.expect("only what is given is encoded")
    }

    fn spool_pixels(&self, runner: &mut Runner, given: Given, request: &Request, mut pixels: SpoolWriter) -> Result {
        let (recording, canvas, fit) = (self.recording(given), request.canvas(), self.givens.fit);
        match recording {
            Recording::Clip(clip) => {
                let end = if matches!(given, Given::Past) { recording.frames() } else { request.frames };
                let start = if matches!(given, Given::Past) { end - OVERLAP_FRAMES } else { 0 };
                clip.for_each_frame(start..end, canvas, fit, runner.stop(), |frame| pixels.write(&frame.rgb))
            }
            Recording::Latents(file) => {
                let (reel, size) = (Reel::new(file.clone()), recording.size());
                let mut scaler = Scaler { frames: FrameBuffer::new(size), size, canvas, fit, pixels };
                frame_segments(size, request.frames).try_for_each(|segment| segment.decode(runner, &reel, &mut scaler))
            }
        }
    }

    /// A clip with no sound gives silence.
    fn samples(&self, given: Given, condition: Condition) -> Result<[Vec<f32>; 2]> {
        if let (Given::Soundtrack, Some(part)) = (given, &self.givens.soundtrack) {
            return part.read_samples();
        }
        let clip = self.recording(given).clip().expect("the sound of latents needs no encoding");
        let start = if matches!(given, Given::Past) { samples_in(clip.picture.frames - OVERLAP_FRAMES) } else { 0 };
        clip.read_sound(start..start + u64::from(condition.sound_latents * AUDIO_HOP_SAMPLES))
    }
}

/// The audio's rows are the left channel's and then the right's, so it has two starts.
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
