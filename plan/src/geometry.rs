//! How frames, pixels and samples map to latents and rows, and the limits on each.

pub const FRAMES_PER_SECOND: u32 = 24;
pub const SAMPLE_RATE_HZ: u32 = 32_000;
pub const AUDIO_CHANNELS: u32 = 2;
/// Samples for each audio latent.
pub const AUDIO_HOP_SAMPLES: u32 = 800;
pub const AUDIO_LATENTS_PER_SECOND: u32 = SAMPLE_RATE_HZ / AUDIO_HOP_SAMPLES;
/// Pixels along each side of a video latent.
pub const LATENT_PIXELS: u32 = 16;
/// Frames that a video latent decodes to.
pub const LATENT_FRAMES: u32 = 4;
/// Pixels along each side of a row of the DiT, which holds two by two latents.
pub const PATCH_PIXELS: u32 = 32;
/// A clip is `n` chunks and a tail: `17n + 5` frames, from `5n + 2` latents.
pub const CHUNK_FRAMES: u32 = 17;
pub const CHUNK_LATENTS: u32 = 5;
pub const TAIL_FRAMES: u32 = 5;
pub const TAIL_LATENTS: u32 = 2;
/// A shot that continues another starts with this much of it. It is the shortest clip whose picture and sound both end
/// on a whole latent.
pub const OVERLAP_FRAMES: u32 = 39;
pub const PREVIEW_FRAMES_MAX: u32 = 4;

// The limits keep every count within 32 bits, and the list of ops within a few hundred MiB.
pub const EDGE_PIXELS_MAX: u32 = 3840;
pub const FRAMES_MAX: u32 = 3609;
/// The longest film: a day. It bounds all the shots of a video together, and any clip that they continue.
pub const FILM_FRAMES_MAX: u32 = 24 * 3600 * FRAMES_PER_SECOND;
/// The longest prompt, with its pictures. The text encoder has no more positions.
pub const TOKENS_MAX: u32 = 262_144;
pub const PASSES_MAX: u32 = 500;
pub const ROWS_MAX: u32 = 1 << 21;
pub const ROW_PASSES_MAX: u64 = 1 << 26;

/// The latent frames of a clip. `frames` must be `17n + 5`.
pub const fn video_latents_in(frames: u32) -> u32 {
    (frames - TAIL_FRAMES) / CHUNK_FRAMES * CHUNK_LATENTS + TAIL_LATENTS
}

/// The audio latents of a clip, in one channel. They are rounded, so the sound may be up to 8.3 ms longer or shorter
/// than the picture.
pub const fn audio_latents_in(frames: u32) -> u32 {
    (frames * AUDIO_LATENTS_PER_SECOND + FRAMES_PER_SECOND / 2) / FRAMES_PER_SECOND
}

/// The first of the frames that a video latent stands for. In each chunk, the first latent has one and the rest four.
pub fn first_frame_of(latent: u32) -> u32 {
    latent / CHUNK_LATENTS * CHUNK_FRAMES + (latent % CHUNK_LATENTS * LATENT_FRAMES).saturating_sub(LATENT_FRAMES - 1)
}

/// The longest `17n + 5` within `frames`, which must be at least 5.
pub fn floor_frames(frames: u32) -> u32 {
    frames - (frames - TAIL_FRAMES) % CHUNK_FRAMES
}

/// The shortest length of at least `frames` that the video decoder can make. `frames` is at most [`FRAMES_MAX`].
pub fn round_frames(frames: u32) -> u32 {
    frames.saturating_sub(TAIL_FRAMES).div_ceil(CHUNK_FRAMES).max(1) * CHUNK_FRAMES + TAIL_FRAMES
}

/// Width and height for an aspect ratio. Each side is rounded after the area is capped, so the cap can be exceeded.
pub fn canvas_for(width_over_height: f64, short_edge: u32) -> [u32; 2] {
    let edge = f64::from(short_edge);
    let sides = [edge * width_over_height.max(1.0), edge / width_over_height.min(1.0)];
    let scale = ((1.75 * edge * edge).floor() / (sides[0] * sides[1])).sqrt().min(1.0);
    sides.map(|side| ((side * scale / f64::from(PATCH_PIXELS)).round_ties_even() as u32).max(1) * PATCH_PIXELS)
}

/// The canvas of draft passes: half of each side. Where that is no whole number of patches, it is the nearby canvas
/// whose shape is closest, and the upscaler's two factors then differ a little.
pub fn draft_canvas(canvas: [u32; 2]) -> [u32; 2] {
    let patches = canvas.map(|side| side / PATCH_PIXELS);
    if patches.iter().all(|count| count.is_multiple_of(2)) {
        return canvas.map(|side| side / 2);
    }
    let (short, ratio) = (patches[0].min(patches[1]), f64::from(canvas[0]) / f64::from(canvas[1]));
    let with_short_side = |half: u32| patches.map(|count| (2 * count * half + short) / (2 * short) * PATCH_PIXELS);
    let distortion = |[width, height]: [u32; 2]| (f64::from(width) / f64::from(height) / ratio).ln().abs();
    let [smaller, larger] = [(short / 2).max(1), short.div_ceil(2)].map(with_short_side);
    if distortion(smaller) < distortion(larger) { smaller } else { larger }
}

/// Every canvas that a ratio from 1:4 to 4:1 can give.
pub fn default_canvases(short_edge: u32) -> Vec<[u32; 2]> {
    // Fine enough to find the canvases that only a sliver of ratios rounds to.
    const STEPS: i32 = 1 << 15;
    let ratios = (-STEPS..=STEPS).map(|step| 4f64.powf(f64::from(step) / f64::from(STEPS)));
    let mut canvases: Vec<_> = ratios.map(|ratio| canvas_for(ratio, short_edge)).collect();
    canvases.dedup();
    canvases
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_round_up_to_a_length_that_decodes() {
        assert_eq!([1, 5, 22, 23, 25, 124, 360, 3600].map(round_frames), [22, 22, 22, 39, 39, 124, 362, FRAMES_MAX]);
    }

    #[test]
    fn a_draft_has_about_half_of_each_side_and_nearly_the_same_shape() {
        let canvases = [[1344, 768], [832, 480], [480, 832], [96, 64], [32, 32]];
        assert_eq!(canvases.map(draft_canvas), [[672, 384], [448, 256], [256, 448], [64, 32], [32, 32]]);
        for canvas in [480, 720, 768, 1080].into_iter().flat_map(default_canvases) {
            let [across, down] = [0, 1].map(|axis| f64::from(canvas[axis]) / f64::from(draft_canvas(canvas)[axis]));
            assert!((1.75..2.3).contains(&across) && (across / down - 1.0).abs() < 0.07, "{canvas:?}");
        }
    }

    #[test]
    fn canvases_match_the_reference() {
        assert_eq!(canvas_for(16.0 / 9.0, 768), [1344, 768]);
        assert_eq!(canvas_for(16.0 / 9.0, 480), [832, 480]);
        assert_eq!(canvas_for(0.75, 768), [768, 1024]);
        let canvases = default_canvases(768);
        assert_eq!(canvases.len(), 95);
        assert_eq!(canvases.iter().filter(|[width, height]| width * height > 1344 * 768).count(), 26);
    }
}
