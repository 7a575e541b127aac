//! The size of a clip's latents, and the two orders of their elements: that of files, and that of the arena's rows.

use super::layout::LatentLayout;
use h3run_plan::{
    AUDIO_CHANNELS, CHUNK_FRAMES, CHUNK_LATENTS, EDGE_PIXELS_MAX, FILM_FRAMES_MAX, LATENT_PIXELS, Modality, Model,
    PATCH_PIXELS, Request, TAIL_FRAMES, TAIL_LATENTS, audio_latents_in, round_frames, video_latents_in,
};

const CHANNELS_MAX: u32 = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LatentShape {
    pub canvas: [u32; 2],
    pub frames: u32,
    /// The latent channels of the video and of the audio.
    pub channels: [u32; 2],
}

impl LatentShape {
    pub fn new(model: &Model, request: &Request) -> Self {
        Self::of_size(model, request.canvas(), request.frames)
    }

    pub fn of_size(model: &Model, canvas: [u32; 2], frames: u32) -> Self {
        Self { canvas, frames, channels: [model.vae.latent_channels, model.audio_vae.latent_channels] }
    }

    /// The shape that has these [`Self::dims`], if they are those of one clip within the limits.
    pub fn of_dims(dims: &[Vec<u32>; 2]) -> Option<Self> {
        let (&[video_channels, latent_frames, height, width], &[_, audio_channels, _]) = (&dims[0][..], &dims[1][..])
        else {
            return None;
        };
        let chunks = latent_frames.checked_sub(TAIL_LATENTS)? / CHUNK_LATENTS;
        let shape = Self {
            canvas: [width, height].map(|side| side.saturating_mul(LATENT_PIXELS)),
            frames: chunks.saturating_mul(CHUNK_FRAMES).saturating_add(TAIL_FRAMES),
            channels: [video_channels, audio_channels],
        };
        let is_edge = |edge: &u32| (1..=EDGE_PIXELS_MAX).contains(edge) && edge.is_multiple_of(PATCH_PIXELS);
        let is_within_limits = shape.canvas.iter().all(is_edge)
            && (round_frames(1)..=FILM_FRAMES_MAX).contains(&shape.frames)
            && shape.channels.iter().all(|count| (1..=CHANNELS_MAX).contains(count));
        (is_within_limits && shape.dims() == *dims).then_some(shape)
    }

    /// The two tensors' shapes in a file.
    pub fn dims(self) -> [Vec<u32>; 2] {
        let ([width, height], [video, audio]) = (self.canvas.map(|side| side / LATENT_PIXELS), self.channels);
        let [video_latents, audio_latents] = Modality::BOTH.map(|modality| self.latents(modality));
        [vec![video, video_latents, height, width], vec![AUDIO_CHANNELS, audio, audio_latents]]
    }

    /// The number of a modality's latents in time.
    pub fn latents(self, modality: Modality) -> u32 {
        match modality {
            Modality::Video => video_latents_in(self.frames),
            Modality::Audio => audio_latents_in(self.frames),
        }
    }

    /// The number of planes in a file's tensor, each of which runs through time, and a plane's elements at each time.
    pub fn planes(self, modality: Modality) -> (u32, usize) {
        match modality {
            Modality::Video => (self.channels[0], (self.canvas[0] * self.canvas[1] / LATENT_PIXELS.pow(2)) as usize),
            Modality::Audio => (AUDIO_CHANNELS * self.channels[1], 1),
        }
    }

    pub fn elements(self, modality: Modality) -> usize {
        let (planes, elements) = self.planes(modality);
        planes as usize * self.latents(modality) as usize * elements
    }

    pub fn row_width(self, modality: Modality) -> usize {
        let latents_per_row = if modality == Modality::Video { (PATCH_PIXELS / LATENT_PIXELS).pow(2) } else { 1 };
        (latents_per_row * self.channels[modality as usize]) as usize
    }

    /// For each element of `latents` steps in time, in the order of files, its index in the rows.
    pub fn row_indices(self, modality: Modality, latents: u32) -> Box<dyn Iterator<Item = usize>> {
        if modality == Modality::Video {
            return Box::new(LatentLayout::of_size(self.channels[0], latents, self.canvas).row_indices());
        }
        let (length, width) = (latents as usize, self.row_width(modality));
        let plane = move |plane| (0..length).map(move |t| (plane / width * length + t) * width + plane % width);
        Box::new((0..self.planes(modality).0 as usize).flat_map(plane))
    }
}
