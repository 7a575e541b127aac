//! Settles the size, the frames' times and the sound of the video that an edit's windows are spliced into.

use super::edit::{ClipSplice, Givens, LatentSplice, Recording, Span, Splice};
use super::shot::Setup;
use crate::error::Result;
use crate::events::{MediaEvent, emit};
use crate::media::mp4::Mp4Format;
use crate::media::{SourceClip, mp4_rate_hz};
use h3run_plan::Modality;

/// How an edit's windows go back into its source, or `None` for enlarged latents, which are replaced whole. `frames` is
/// the result's length at 24 a second, and `first` is the first window.
pub fn splice_of(spans: Vec<Span>, frames: u32, first: &Setup) -> Result<Option<Splice>> {
    let (edit, kept) = (first.edit.as_ref().expect("a window has a source"), first.spec.settings.edit.kept_modality());
    let Givens { source, mask, fit, enlarged_from, .. } = edit.givens.clone();
    let clip = match source.expect("a window has a source") {
        Recording::Latents(_) if enlarged_from.is_some() => return Ok(None),
        Recording::Latents(file) => return Ok(Some(Splice::Latents(LatentSplice { file, spans, kept }))),
        Recording::Clip(clip) => clip,
    };
    let path = &clip.path;
    // The length at 24 frames a second is rounded, and so may fall short of the clip's own by a part of a frame.
    let sound = clip.picture.sound(frames + 1)?;
    if let Some(sound) = sound.as_ref().filter(|sound| mp4_rate_hz(sound) != sound.rate_hz) {
        emit(MediaEvent::RateNotKept { path, rate_hz: sound.rate_hz, new_rate_hz: mp4_rate_hz(sound) });
    }
    if let Some((mask, own)) = mask.as_ref().and_then(|mask| Some((mask, mask.clip()?)))
        && own.frames + 1 < frames
    {
        emit(MediaEvent::LastFrameHeld { path: &mask.path, frames: frames - own.frames });
    }
    Ok(Some(Splice::Clip(ClipSplice {
        frames,
        spans,
        // What the upscaler has enlarged is a new picture, even if no pass changes it.
        redoes_picture: kept != Some(Modality::Video) || enlarged_from.is_some(),
        redoes_sound: kept != Some(Modality::Audio),
        mask,
        size: if enlarged_from.is_some() { first.size.canvas() } else { size_of(&clip, first) },
        fit,
        times: ClipSplice::times_of(&clip, frames),
        sound,
        clip,
    })))
}

/// The clip's own size, unless flags ask for another or an MP4 cannot have it. Then it is the canvas.
fn size_of(clip: &SourceClip, first: &Setup) -> [u32; 2] {
    let (asked, own, canvas) = (first.spec.settings.size, clip.picture.size, first.size.canvas());
    if asked.has_shape() || asked.short_edge.is_some() || first.fit.crops(own, canvas) {
        first.fit.announce_scaling(&clip.path, own, canvas);
        return canvas;
    }
    let size = if Mp4Format::can_have_size(own) { own } else { canvas };
    let encoded = size.map(|side| side / 2 * 2);
    if encoded != own {
        emit(MediaEvent::SizeNotKept { path: &clip.path, size: own, new_size: encoded });
    }
    size
}
