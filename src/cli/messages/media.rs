//! The words for events from reading pictures, clips and sounds.

use super::job::seconds;
use crate::cli::terminal::say;
use crate::events::{CutReason, MediaEvent};

pub fn tell(event: MediaEvent) {
    say(match event {
        MediaEvent::Stretched { path, size: [width, height], canvas: [canvas_width, canvas_height], share } => format!(
            "warning: {} is {width}x{height}, and is stretched by {:.0} % to {canvas_width}x{canvas_height}; \
             --fit crop keeps its shape",
            path.display(),
            100.0 * share
        ),
        MediaEvent::Scaled { path, size: [width, height], canvas: [canvas_width, canvas_height] } => {
            format!("note: {} is {width}x{height}, and is scaled to {canvas_width}x{canvas_height}", path.display())
        }
        MediaEvent::Cropped { path, size: [width, height], canvas: [canvas_width, canvas_height] } => format!(
            "note: {} is {width}x{height}, and is cropped around its centre to fill {canvas_width}x{canvas_height}",
            path.display()
        ),
        MediaEvent::ClipCut { path, frames, reason } => format!(
            "warning: {} is cut to its first {} ({:.2} s), since {}",
            path.display(),
            if frames == 1 { "frame".into() } else { format!("{frames} frames") },
            seconds(frames),
            match reason {
                CutReason::VideoEnds => "the video is no longer",
                CutReason::WholeChunks => "H3 encodes 17n + 5 frames",
            }
        ),
        MediaEvent::SoundCut { path, seconds } => {
            format!("warning: the sound of {} is cut to its first {seconds:.2} s, where the video ends", path.display())
        }
        MediaEvent::SoundPadded { path, seconds } => {
            format!("note: {} ends after {seconds:.2} s, and is padded with silence", path.display())
        }
        MediaEvent::LastFrameHeld { path, frames } => {
            format!("note: {} is shorter than the video, so its last frame is held for {frames} more", path.display())
        }
        MediaEvent::SizeNotKept { path, size: [width, height], new_size: [new_width, new_height] } => format!(
            "warning: {} is {width}x{height}, which h3run's MP4s cannot be, so this one is {new_width}x{new_height}",
            path.display()
        ),
        MediaEvent::RateNotKept { path, rate_hz, new_rate_hz } => format!(
            "note: the sound of {} is at {rate_hz} Hz, which h3run's MP4s cannot be, so it becomes {new_rate_hz} Hz",
            path.display()
        ),
        MediaEvent::Transparent { path } => {
            format!("note: {} has transparent pixels, and is laid over white", path.display())
        }
        MediaEvent::MaskRead { path, is_in_alpha, marked, patches } => format!(
            "note: the {} part of {} is redone, which is {marked} of {patches} patches",
            if is_in_alpha { "transparent" } else { "white" },
            path.display()
        ),
        MediaEvent::SoundGenerated { path, missing_seconds, generated_seconds } => format!(
            "note: the last {missing_seconds:.2} s of {} have no sound, so sound is generated for the last \
             {generated_seconds:.2} s",
            path.display()
        ),
    });
}
