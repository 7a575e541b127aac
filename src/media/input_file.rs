//! A picture, clip or sound that a request is conditioned on.
//!
//! A file is at first only measured, which is enough to plan the request or to refuse it. It is decoded once the
//! request is known to fit.

use super::encoder_inputs::EncoderInputs;
use super::fit::Fit;
use super::footage::{Clip, MediaKind, Picture, Sound};
use super::limits::{ReferenceKind, aspect_ratio};
use super::source::seconds_of;
use crate::error::{Error, Result};
use crate::events::{CutReason, MediaEvent, emit};
use crate::runtime::inputs::Inputs;
use h3run_plan::{
    AUDIO_HOP_SAMPLES, AUDIO_LATENTS_PER_SECOND, CLIP_FRAMES_MIN, Condition, FRAMES_MAX, FRAMES_PER_SECOND, Footage,
    Input, PATCH_PIXELS, Request, Role, TAIL_FRAMES, canvas_for, floor_frames,
};
use serde_json::json;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// A guide's sound is encoded for this long past the end of the video, which is further than the encoder looks ahead.
const LOOK_AHEAD_FRAMES: u32 = FRAMES_PER_SECOND;

/// A file that has been measured.
#[derive(Clone)]
pub struct InputFile {
    pub condition: Condition,
    pub path: PathBuf,
    /// The clip, unless the file is a picture or a sound.
    clip: Option<Clip>,
    /// Either `Stretch` or `Crop`.
    fit: Fit,
    sound: Option<Sound>,
    /// Names what is done to the file's own levels, and any track that is not its first.
    conversions: Vec<String>,
}

/// The settings that decide how references are resized, and where clips and sounds are cut off.
pub struct Sizing {
    pub image_short_edge: u32,
    pub clip_short_edge: u32,
    pub frames_max: u32,
}

impl InputFile {
    fn new(path: &Path, condition: Condition, clip: Option<Clip>, fit: Fit, sound: Option<Sound>) -> Result<Self> {
        let mut conversions = match &clip {
            Some(clip) => clip.conversions(),
            None if condition.footage.is_some() => Picture::conversions(path)?,
            None => Vec::new(),
        };
        conversions.extend(sound.as_ref().and_then(|sound| sound.conversion.clone()));
        Ok(Self { condition, path: path.into(), clip, fit, sound, conversions })
    }

    pub fn keyframe(path: &Path, role: Role, canvas: [u32; 2], fit: Fit) -> Result<Self> {
        let size = Picture::size_of(path)?;
        fit.announce(path, size, canvas);
        let condition = Condition { role, footage: Some(Footage { size: canvas, frames: 1 }), sound_latents: 0 };
        Self::new(path, condition, None, if fit.crops(size, canvas) { Fit::Crop } else { Fit::Stretch }, None)
    }

    pub fn reference(kind: ReferenceKind, path: &Path, sizing: &Sizing) -> Result<Self> {
        let clip = if kind == ReferenceKind::Video { Some(Clip::probe(path, sizing.frames_max)?) } else { None };
        let footage = match &clip {
            Some(clip) => Some(reference_footage(path, clip, sizing.clip_short_edge)?),
            None if kind == ReferenceKind::Image => {
                let size = Picture::size_of(path)?;
                aspect_ratio(path, size, "crop it")?;
                let scale = f64::from(sizing.image_short_edge) / f64::from(size[0].min(size[1]));
                let patches =
                    size.map(|side| (f64::from(side) * scale / f64::from(PATCH_PIXELS)).round_ties_even() as u32);
                Some(Footage { size: patches.map(|count| count * PATCH_PIXELS), frames: 1 })
            }
            None => None,
        };
        let sound = sound_of(path, clip.as_ref(), kind == ReferenceKind::Audio, sizing.frames_max)?;
        if let Some(sound) = sound.as_ref().filter(|sound| sound.is_cut) {
            emit(MediaEvent::SoundCut { path, seconds: seconds_of(sound.samples) });
        }
        let condition = Condition { role: Role::Reference, footage, sound_latents: latents_of(sound.as_ref()) };
        Self::new(path, condition, clip, Fit::Stretch, sound)
    }

    /// Measures a guide at `frame`, which counts from the end if it is negative. Only the size of `request` matters.
    pub fn guide(frame: i64, path: &Path, request: &Request) -> Result<Self> {
        let (length, canvas, fit) = (request.frames, request.canvas(), Fit::Crop);
        if !(-i64::from(length)..length.into()).contains(&frame) {
            let remedy = format!("give a frame from 0 to {}, or from -{length} to -1", length - 1);
            let place = if frame < 0 { "before the start" } else { "past the end" };
            return Err(Error::bad_input(format!("it lies {place} of the video's {length} frames")).remedy(remedy));
        }
        let (frame, kind) = (frame.rem_euclid(length.into()) as u32, MediaKind::of(path)?);
        let clip = if kind == MediaKind::Clip { Some(Clip::probe(path, FRAMES_MAX)?) } else { None };
        let footage = match &clip {
            Some(clip) => Some((clip.size, guide_frames(path, clip, length - frame)?)),
            None if kind == MediaKind::Picture => Some((Picture::size_of(path)?, 1)),
            None => None,
        };
        if let Some((size, _)) = footage {
            fit.announce(path, size, canvas);
        }

        let sound = sound_of(path, clip.as_ref(), kind == MediaKind::Sound, length - frame + LOOK_AHEAD_FRAMES)?;
        let room = request.audio_latents() - (frame * AUDIO_LATENTS_PER_SECOND).div_ceil(FRAMES_PER_SECOND);
        let sound_latents = latents_of(sound.as_ref()).min(room);
        let extra_sound_latents = latents_of(sound.as_ref()) - sound_latents;
        // A sound that ends with the video may still reach into one latent more than there is room for.
        if extra_sound_latents > 1 {
            emit(MediaEvent::SoundCut { path, seconds: f64::from(room) / f64::from(AUDIO_LATENTS_PER_SECOND) });
        }
        let footage = footage.map(|(_, frames)| Footage { size: canvas, frames });
        let condition = Condition { role: Role::Guide { frame, extra_sound_latents }, footage, sound_latents };
        Self::new(path, condition, clip, fit, sound)
    }

    /// The same file for a shot on another canvas. Only a reference has a size of its own.
    pub fn on_canvas(&self, canvas: [u32; 2]) -> Self {
        let mut file = self.clone();
        if let Some(footage) = &mut file.condition.footage
            && file.condition.role != Role::Reference
        {
            footage.size = canvas;
        }
        file
    }

    /// Everything but the file's contents that decides what the model is given: the role, the size, the length and any
    /// conversions.
    ///
    /// This goes into the fingerprint of saved resume state. If its JSON changes by a byte, interrupted runs start
    /// again from the beginning.
    pub fn treatment(&self) -> impl serde::Serialize {
        let Condition { role, footage, sound_latents } = self.condition;
        let role = match role {
            Role::FirstFrame => json!(0),
            Role::LastFrame => json!(1),
            Role::Reference => json!(2),
            Role::Guide { frame, .. } => json!([3, frame]),
            Role::Source => json!(4),
        };
        let footage = footage.map(|footage| (footage.size, footage.frames));
        let mut parts = vec![role, json!(footage), json!(sound_latents), json!(self.fit == Fit::Crop)];
        parts.extend(self.conversions.iter().map(|conversion| json!(conversion)));
        parts
    }

    /// The most memory that [`Self::load`] takes at once, beside what it leaves in `inputs`.
    pub fn loading_bytes(&self) -> Result<u64> {
        let Some(footage) = self.condition.footage else { return Ok(0) };
        let frame_bytes = match &self.clip {
            Some(clip) => clip.loading_bytes(footage.size),
            None => Picture::loading_bytes(&self.path, footage.size)?,
        };
        Ok(frame_bytes + Picture::resizing_bytes(footage.size, footage.vision_size()))
    }

    /// Decodes the file into `inputs`. `item` is its index among the request's conditions.
    pub fn load(&self, item: u32, inputs: &mut Inputs, stop: &AtomicBool) -> Result {
        if let Some(sound) = &self.sound {
            let samples = sound.read(0..u64::from(self.condition.encoded_sound_latents() * AUDIO_HOP_SAMPLES))?;
            inputs.insert(Input::Sound(item), bytemuck::cast_slice(&samples.concat()).into());
        }
        let Some(footage) = self.condition.footage else { return Ok(()) };
        let mut frames = EncoderInputs::new(footage, self.condition.is_in_prompt());
        match &self.clip {
            None => frames.push(self.fit.read_picture(&self.path, footage.size)?),
            Some(clip) => clip.for_each_frame(0..footage.frames, |frame| {
                frames.push(self.fit.apply(&frame, footage.size));
                if stop.load(Relaxed) { Err(Error::interrupted()) } else { Ok(()) }
            })?,
        }
        inputs.extend([(Input::Pixels(item), frames.pixels), (Input::Patches(item), frames.patches)]);
        Ok(())
    }
}

/// Measures a file's sound. A clip may have one, and a file that `is_sound` must.
fn sound_of(path: &Path, clip: Option<&Clip>, is_sound: bool, frames_max: u32) -> Result<Option<Sound>> {
    match clip {
        Some(clip) => clip.sound(frames_max),
        None if is_sound => Sound::probe(path, frames_max).map(Some),
        None => Ok(None),
    }
}

/// The latents of a sound. The last is padded with silence.
fn latents_of(sound: Option<&Sound>) -> u32 {
    sound.map_or(0, |sound| sound.samples.div_ceil(AUDIO_HOP_SAMPLES.into()) as u32)
}

fn reference_footage(path: &Path, clip: &Clip, short_edge: u32) -> Result<Footage> {
    if clip.frames < CLIP_FRAMES_MIN {
        let problem = format!("it lasts {} of the {CLIP_FRAMES_MIN} frames at 24 fps that a clip needs", clip.frames);
        return Err(Error::bad_file(path, problem).remedy("give a longer one, or a --reference-image"));
    }
    let footage =
        Footage { size: canvas_for(aspect_ratio(path, clip.size, "crop it")?, short_edge), frames: clip.frames };
    if clip.is_cut || footage.encoded_frames() < clip.frames {
        let reason = if clip.is_cut { CutReason::VideoEnds } else { CutReason::WholeChunks };
        emit(MediaEvent::ClipCut { path, frames: footage.encoded_frames(), reason });
    }
    Ok(footage)
}

/// The frames that a guide keeps: its first `17n + 5`, or one if it has fewer than five. They must fit within `room`.
fn guide_frames(path: &Path, clip: &Clip, room: u32) -> Result<u32> {
    let frames = if clip.frames < TAIL_FRAMES { 1 } else { floor_frames(clip.frames) };
    if frames > room {
        let problem = format!("its {frames} frames would go past the end of the video, which has {room} left");
        return Err(Error::bad_file(path, problem).remedy("start it earlier, shorten it, or make the video longer"));
    }
    if frames < clip.frames {
        emit(MediaEvent::ClipCut { path, frames, reason: CutReason::WholeChunks });
    }
    Ok(frames)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_treatment_serialises_as_saved_resume_states_expect() {
        let json = |role, footage, sound_latents, fit| {
            let condition = Condition { role, footage, sound_latents };
            let file =
                InputFile { condition, path: PathBuf::new(), clip: None, fit, sound: None, conversions: Vec::new() };
            serde_json::to_string(&file.treatment()).unwrap()
        };
        let still = Some(Footage { size: [64, 32], frames: 1 });
        assert_eq!(json(Role::FirstFrame, still, 0, Fit::Stretch), "[0,[[64,32],1],0,false]");
        assert_eq!(json(Role::LastFrame, still, 0, Fit::Crop), "[1,[[64,32],1],0,true]");
        assert_eq!(json(Role::Reference, None, 40, Fit::Stretch), "[2,null,40,false]");
        let guide = Role::Guide { frame: 7, extra_sound_latents: 2 };
        assert_eq!(json(guide, None, 40, Fit::Crop), "[[3,7],null,40,true]");
    }

    #[test]
    fn the_treatment_changes_only_for_a_file_that_is_not_read_as_it_is_stored() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("a.png");
        for (alpha, canvas, expected) in [
            (255, [64, 32], "[0,[[64,32],1],0,false]"),
            (255, [32, 32], "[0,[[32,32],1],0,true]"),
            (254, [64, 32], r#"[0,[[64,32],1],0,false,"over white"]"#),
        ] {
            image::RgbaImage::from_pixel(4, 2, image::Rgba([9, 9, 9, alpha])).save(&path).unwrap();
            let file = InputFile::keyframe(&path, Role::FirstFrame, canvas, Fit::default()).unwrap();
            assert_eq!(serde_json::to_string(&file.treatment()).unwrap(), expected);
        }
    }
}
