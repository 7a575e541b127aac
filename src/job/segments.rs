//! Cuts latents of any length into pieces of a fixed size. Decoding those gives the result of decoding them whole.

use super::planners::Planners;
use super::program::ProgramSpec;
use h3run_plan::{
    AUDIO_HOP_SAMPLES, AUDIO_LATENTS_PER_SECOND, CHUNK_FRAMES, CHUNK_LATENTS, FRAMES_PER_SECOND, Modality, Request,
    Scope, Segment, TAIL_FRAMES, audio_latents_in, round_frames,
};
use std::ops::Range;

/// The chunks in a segment. With this many, reading the decoder's weights again takes a small part of its time.
const SEGMENT_CHUNKS: u32 = 8;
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
    (0..chunks).step_by(SEGMENT_CHUNKS as usize).map(move |first| {
        let count = SEGMENT_CHUNKS.min(chunks - first);
        let (request, start) = (Request::of_size(canvas, count * CHUNK_FRAMES + TAIL_FRAMES), first * CHUNK_LATENTS);
        let latents = start..start + request.latent_frames();
        let scope = Scope::DecodeFrames(Segment { is_first: first == 0, is_last: first + count == chunks });
        Piece { program: planners.program(request, scope), modality: Modality::Video, latents }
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
