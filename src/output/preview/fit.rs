//! Fits the table of colours to the user's own decoder, and keeps it in the cache.
//!
//! The first fit decodes random latents. Those are not what a decoder was trained on, so a real video adds its samples
//! too, if it has previews and one program both samples and decodes it.

use super::colours::ColourSums;
use crate::error::Result;
use crate::output::frames::FrameBuffer;
use crate::runtime::cache;
use crate::runtime::executor::Sink;
use crate::runtime::inputs::{Inputs, bytes_of};
use crate::runtime::random::Generator;
use crate::store::fingerprint::Fingerprint;
use crate::store::latents::LatentLayout;
use h3run_plan::{
    CHUNK_FRAMES, Input, Modality, Output, PREVIEW_FRAMES_MAX, Request, SamplerState, TAIL_FRAMES, first_frame_of,
};
use std::path::PathBuf;

/// Random latents are alike within squares of this side, as the latents of a picture are.
const BLOB_LATENTS: usize = 2;

/// The clip that the first fit decodes. It is one tile at most, and long enough to have all the frames of a preview.
pub fn fitting_request(canvas: [u32; 2]) -> Request {
    let frames = (PREVIEW_FRAMES_MAX - 1) * CHUNK_FRAMES + TAIL_FRAMES;
    Request::of_size([canvas[0].min(canvas[1]).clamp(128, 256); 2], frames)
}

pub struct Colours {
    pub sums: ColourSums,
    /// The file in the cache. There is none if the user has no home folder.
    path: Option<PathBuf>,
}

impl Colours {
    /// Loads the table for the decoder that has these `stamps`, or fits one by running `decode` on [`fitting_request`].
    pub fn cached_or_fitted(
        stamps: &[String],
        request: &Request,
        channels: u32,
        decode: impl FnOnce(Inputs, &mut dyn Sink) -> Result,
    ) -> Result<Self> {
        let path = cache::path(&format!("colours-{}.json", &Fingerprint::new().with(stamps).finish()[..16]));
        if let Some(sums) = path.as_ref().and_then(|path| ColourSums::load(path, channels)) {
            return Ok(Self { sums, path });
        }
        let rows = random_rows(LatentLayout::new(channels, request));
        let frames = Vec::from_iter(rows.chunks(rows.len() / request.latent_frames() as usize));
        let shown = Vec::from_iter(request.preview_latents().flat_map(|latent| frames[latent as usize]).copied());
        let mut sampler = ColourSampler::new(ColourSums::new(channels), request, channels, &shown);
        let inputs = Inputs::from([(Input::State(SamplerState::Latents(Modality::Video)), bytes_of(rows))]);
        decode(inputs, &mut sampler)?;
        let mut colours = Self { sums: ColourSums::new(channels), path };
        colours.update(sampler);
        Ok(colours)
    }

    pub fn update(&mut self, sampler: ColourSampler) {
        self.sums = sampler.sums;
        if let Some(path) = &self.path {
            self.sums.save(path);
        }
    }
}

/// Random latents, with the variance of 1 that normalised latents have.
fn random_rows(layout: LatentLayout) -> Vec<f32> {
    let ([.., width], mut generator) = (layout.shape, Generator::new(0));
    let (coarse, fine) = (generator.normal(layout.elements()), generator.normal(layout.elements()));
    let corner = |index: usize| index - index % BLOB_LATENTS - index / width % BLOB_LATENTS * width;
    layout.to_rows(&Vec::from_iter((0..fine.len()).map(|index| 0.8 * coarse[corner(index)] + 0.6 * fine[index])))
}

/// Reorders the rows of some latent frames into the order that [`ColourSums::add_frame`] takes.
pub fn by_cell(rows: &[f32], request: &Request, channels: u32) -> Vec<Vec<f32>> {
    let indices = LatentLayout::new(channels, request).frame_indices();
    rows.chunks(indices.len()).map(|frame| indices.iter().map(|&index| frame[index as usize]).collect()).collect()
}

/// Watches decoded frames go by, and adds those that a preview shows to the sums.
pub struct ColourSampler {
    sums: ColourSums,
    /// The number of each such frame, and its latents.
    shown: Vec<(u32, Vec<f32>)>,
    frames: FrameBuffer,
    next_frame: u32,
    width: u32,
}

impl ColourSampler {
    /// Makes a sampler. `rows` are those of the frames in [`Request::preview_latents`].
    pub fn new(sums: ColourSums, request: &Request, channels: u32, rows: &[f32]) -> Self {
        let shown = request.preview_latents().map(first_frame_of).zip(by_cell(rows, request, channels)).collect();
        Self { sums, shown, frames: FrameBuffer::new(request.canvas()), next_frame: 0, width: request.width }
    }
}

impl Sink for ColourSampler {
    fn accept(&mut self, output: Output, bytes: &[u8]) -> Result {
        self.frames.push(if output == Output::Frames { bytes } else { &[] }, |rgb| {
            if let Some((_, latents)) = self.shown.iter().find(|(frame, _)| *frame == self.next_frame) {
                self.sums.add_frame(latents, rgb, self.width);
            }
            self.next_frame += 1;
            Ok(())
        })
    }
}
