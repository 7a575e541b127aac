//! `h3run upscale` as an edit: the upscaler enlarges a source, and a few passes refine it.
//!
//! The recipe is that of NVIDIA's Open-H3-Regenerate-2K.

use super::edit::Recording;
use super::like::Like;
use super::settings::values::Dimensions;
use super::settings::{Framing, KeepChoice, Layer, SamplerChoice, Settings};
use crate::error::{Error, Result};
use crate::weights::UpscalerChoice;
use h3run_plan::{FRAMES_MAX, PATCH_PIXELS};
use std::path::Path;

const USUAL_SHORT_EDGE: u32 = 1080;
/// The passes' sigmas, times 1000. They are used as they are, with a shift of 1.
pub const REFINING_TIMESTEPS: [f64; 3] = [909.375, 857.143, 666.667];
const WIDESCREEN: f64 = 16.0 / 9.0;
/// H3's canvases for 16:9 are rounded, and differ from it by less than this share.
const WIDESCREEN_TOLERANCE: f64 = 0.03;
/// The flags that ask for another kind of work.
const REFUSED: [&str; 11] =
    ["source", "continue", "like", "batch", "film", "redo", "mask", "keep", "width", "height", "aspect"];

/// The settings of an edit that upscales this file: the recipe, with `typed` overriding it.
pub fn upscaling(file: &Path, typed: Settings) -> Result<Settings> {
    let source = Recording::open(file, FRAMES_MAX)?;
    let framing = if source.latents().is_some() { Like::framing_of(file) } else { Framing::default() };
    let mut settings = upscaling_from(file, source.size(), framing, typed)?;
    // With a prompt of its own, an edit leaves out the source's keyframes and references, as the recipe does.
    if settings.shot.prompt.is_none() && settings.shot.prompt_file.is_none() {
        settings.shot.prompt = Like::only_prompt_of(file);
    }
    Ok(settings)
}

/// As [`upscaling`], but given the source's `size`, and the `framing` that gave the part of it which was shown. It does
/// not read the file, and so takes no prompt from it.
pub fn upscaling_from(source: &Path, size: [u32; 2], framing: Framing, mut typed: Settings) -> Result<Settings> {
    if let Some(flag) = typed.flags().into_iter().find(|flag| REFUSED.contains(&flag.name.as_str())) {
        let error = Error::bad_input("upscaling has no use for it").at(format!("--{}", flag.name));
        return Err(error.remedy("leave it out, or make an edit with --source and --upscaler"));
    }
    if typed.shot.schedule.pass_count().is_some() && typed.shot.edit.strength.is_none() {
        let error = Error::bad_input("those passes would start from noise, and lose the picture").at("--passes");
        return Err(error.remedy("add --strength, or give --timesteps instead"));
    }
    let old_shown @ [width, height] = framing.crop.map_or(size, |Dimensions(crop)| crop);
    let short_edge = typed.shot.size.short_edge.take().unwrap_or(USUAL_SHORT_EDGE);
    let refuse = |problem: String, remedy| Err(Error::bad_input(problem).at("--short-edge").remedy(remedy));
    if short_edge <= width.min(height) {
        return refuse(format!("the source is {width}x{height} already"), "give a larger one");
    }
    if !short_edge.is_multiple_of(2) {
        return refuse(format!("an MP4 cannot have {short_edge} rows"), "give an even number");
    }
    let (canvas, shown) =
        if old_shown == size { sizes(size, short_edge) } else { cropped_sizes(size, old_shown, short_edge) };

    let mut recipe = Settings::default();
    (recipe.shot.size.width, recipe.shot.size.height) = (Some(canvas[0]), Some(canvas[1]));
    recipe.run.framing.crop = (shown != canvas).then_some(Dimensions(shown));
    recipe.run.framing.trim = framing.trim.filter(|_| typed.shot.size.frames().is_none());
    (recipe.shot.edit.source, recipe.weights.upscaler) = (Some(source.into()), Some(UpscalerChoice::Auto));
    // The two shapes differ too little for a stretch to show, whereas cropping would shift the picture.
    recipe.shot.inputs.fit = Some(crate::media::Fit::Stretch);
    if typed.shot.edit.soundtrack.is_none() {
        recipe.shot.edit.keep = Some(KeepChoice::Audio);
    }
    let schedule = &mut recipe.shot.schedule;
    schedule.draft_passes = Some(0);
    if typed.shot.schedule.pass_count().is_none() {
        (schedule.timesteps, schedule.video_shift) = (REFINING_TIMESTEPS.into(), Some(1.0));
        schedule.sampler = Some(SamplerChoice::Euler);
    }
    Ok(typed.over(&recipe))
}

/// The canvas that is sampled, and the part of it that the video shows.
fn sizes([width, height]: [u32; 2], short_edge: u32) -> ([u32; 2], [u32; 2]) {
    let mut ratio = f64::from(width.max(height)) / f64::from(width.min(height));
    let is_widescreen = (ratio / WIDESCREEN - 1.0).abs() < WIDESCREEN_TOLERANCE;
    if is_widescreen {
        ratio = WIDESCREEN;
    }
    let rounded = |side: u32, multiple: u32| (f64::from(side) * ratio / f64::from(multiple)).round() as u32 * multiple;
    let short_side = short_edge.next_multiple_of(PATCH_PIXELS);
    let long_side = rounded(short_side, PATCH_PIXELS);
    let (canvas, shown) = ([long_side, short_side], [rounded(short_edge, 2).min(long_side), short_edge]);
    let turned = |[long, short]: [u32; 2]| if width >= height { [long, short] } else { [short, long] };
    (turned(canvas), turned(shown))
}

/// As [`sizes`], for a source of which only the `crop` was shown. The same part of the picture is shown again.
fn cropped_sizes(size: [u32; 2], crop: [u32; 2], short_edge: u32) -> ([u32; 2], [u32; 2]) {
    let scale = f64::from(short_edge) / f64::from(crop[0].min(crop[1]));
    let scaled = |side: u32, multiple: u32| {
        ((f64::from(side) * scale / f64::from(multiple)).round() as u32).saturating_mul(multiple)
    };
    let shown = crop.map(|side| scaled(side, 2));
    ([0, 1].map(|axis| scaled(size[axis], PATCH_PIXELS).max(shown[axis].next_multiple_of(PATCH_PIXELS))), shown)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_usual_canvases_become_the_sizes_of_screens() {
        for source in [[1344, 768], [832, 480], [1280, 720]] {
            assert_eq!(sizes(source, 1080), ([1920, 1088], [1920, 1080]));
            assert_eq!(sizes(source, 1440), ([2560, 1440], [2560, 1440]));
        }
        assert_eq!(sizes([768, 1344], 1080), ([1088, 1920], [1080, 1920]));
        assert_eq!(sizes([768, 768], 1080), ([1088, 1088], [1080, 1080]));
        assert_eq!(sizes([1024, 768], 1080), ([1440, 1088], [1440, 1080]));
        assert_eq!(cropped_sizes([1280, 736], [1280, 720], 1080), ([1920, 1120], [1920, 1080]));
    }
}
