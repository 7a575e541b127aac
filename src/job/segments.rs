//! Cuts latents of any length into pieces of a fixed size. Decoding those gives the same result as one program that
//! decodes them all.

use super::planners::Planners;
use super::program::ProgramSpec;
use h3run_plan::{
    AUDIO_HOP_SAMPLES, AUDIO_LATENTS_PER_SECOND, CHUNK_FRAMES, CHUNK_LATENTS, FRAMES_PER_SECOND, Modality, Request,
    Scope, Segment, TAIL_FRAMES, audio_latents_in, round_frames,
};
use std::ops::Range;

/// The length of a window of sound: five seconds, without the margins.
const WINDOW_LATENTS: u32 = 200;

/// One program of a decoder, and the latents that it reads.
pub struct Piece {
    pub program: ProgramSpec,
    pub modality: Modality,
    pub latents: Range<u32>,
}

pub fn frame_segments(planners: &Planners, canvas: [u32; 2], frames: u32) -> impl Iterator<Item = Piece> {
    let chunks = (frames - TAIL_FRAMES) / CHUNK_FRAMES;
    Segment::cut(&planners.model().variant, chunks).into_iter().map(move |(segment, read)| {
        let request = Request::of_size(canvas, read.len() as u32 * CHUNK_FRAMES + TAIL_FRAMES);
        let latents = read.start * CHUNK_LATENTS..read.start * CHUNK_LATENTS + request.latent_frames();
        Piece { program: planners.program(request, Scope::DecodeFrames(segment)), modality: Modality::Video, latents }
    })
}

/// The program of the first segment, which has the weights and the arithmetic of them all.
pub fn first_frame_segment(planners: &Planners, canvas: [u32; 2], frames: u32) -> ProgramSpec {
    frame_segments(planners, canvas, frames).next().expect("a clip has at least one chunk").program
}

/// Cuts the sound into windows with margins. Each comes with the range of its samples that lies between the margins.
pub fn sound_windows(
    planners: &Planners,
    canvas: [u32; 2],
    frames: u32,
) -> impl Iterator<Item = (Piece, Range<usize>)> {
    let (count, margin) = (audio_latents_in(frames), planners.model().audio_vae.decoder_reach_latents());
    (0..count).step_by(WINDOW_LATENTS as usize).map(move |start| {
        let end = count.min(start + WINDOW_LATENTS);
        let latents = start.saturating_sub(margin)..count.min(end + margin);
        let [first, last] = [start, end].map(|latent| ((latent - latents.start) * AUDIO_HOP_SAMPLES) as usize);
        // The request has the size of the video under this window, so that the forecast counts the open MP4.
        let own_frames = round_frames((end - start) * FRAMES_PER_SECOND / AUDIO_LATENTS_PER_SECOND);
        let scope = Scope::DecodeSound { latents: latents.len() as u32 };
        let program = planners.program(Request::of_size(canvas, own_frames), scope);
        (Piece { program, modality: Modality::Audio, latents }, first..last)
    })
}
