//! The pictures, clips and sounds that a request starts from.
//!
//! They are first only measured, so that the request can be planned and refused, and are decoded once it fits.

use crate::error::{Error, Result};
use crate::events::{MediaEvent, emit};
use crate::media::footage::{Clip, Filter, Picture, read_sound};
use crate::runtime::inputs::Inputs;
use h3run_plan::{
    AUDIO_HOP_SAMPLES, CLIP_FRAMES_MIN, Condition, Footage, Input, PATCH_PIXELS, Role, VISION_BLOCK_FRAMES,
    VISION_FRAME_STEP, VISION_PATCH_PIXELS, VISION_PATCH_VALUES, by_patch, canvas_for,
};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

const REFERENCES_MAX: usize = 12;
/// Rounding a canvas to multiples of 32 changes a 16:9 picture's ratio by 1.6 %, which nobody sees.
const UNNOTICED_STRETCH: f64 = 0.02;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReferenceKind {
    Image,
    Video,
    Audio,
}

impl ReferenceKind {
    pub const ALL: [Self; 3] = [Self::Image, Self::Video, Self::Audio];

    pub fn flag(self) -> &'static str {
        ["reference-image", "reference-video", "reference-audio"][self as usize]
    }

    fn count_max(self) -> usize {
        if self == Self::Image { 9 } else { 3 }
    }
}

/// How a picture is brought to its size.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Fit {
    #[default]
    Stretch,
    Crop,
}

enum Pixels {
    Picture(Fit),
    Clip(Clip),
}

/// A file that has been measured.
pub struct InputFile {
    pub condition: Condition,
    pub path: PathBuf,
    pixels: Option<Pixels>,
    /// The left channel and then the right, each padded to whole latents. Sound is small, and is read at once.
    samples: Vec<f32>,
}

/// What sets the size of references.
pub struct Sizing {
    pub image_short_edge: u32,
    pub clip_short_edge: u32,
    pub frames_max: u32,
}

/// H3's own limits.
pub fn check_counts(has_keyframes: bool, references: &[(ReferenceKind, PathBuf)]) -> Result {
    let count = |kind| references.iter().filter(|reference| reference.0 == kind).count();
    let problem = if has_keyframes && !references.is_empty() {
        "H3 takes keyframes (--image, --last-image) or references, but not both; leave one kind out".into()
    } else if let Some(kind) = ReferenceKind::ALL.into_iter().find(|&kind| count(kind) > kind.count_max()) {
        format!("--{} is given {} times, and H3 takes at most {}", kind.flag(), count(kind), kind.count_max())
    } else if references.len() > REFERENCES_MAX {
        format!("there are {} references, and H3 takes at most {REFERENCES_MAX} in all", references.len())
    } else if !references.is_empty() && count(ReferenceKind::Audio) == references.len() {
        "--reference-audio cannot stand alone; add a --reference-image or a --reference-video".into()
    } else {
        return Ok(());
    };
    Err(Error::bad_input(problem))
}

/// Width over height, if it is one that H3 knows.
pub fn aspect_ratio(path: &Path, [width, height]: [u32; 2], remedy: &str) -> Result<f64> {
    let ratio = f64::from(width) / f64::from(height);
    if !(0.25..=4.0).contains(&ratio) {
        return Err(Error::bad_file(path, format!("it is {width}x{height}, which is outside 1:4 to 4:1; {remedy}")));
    }
    Ok(ratio)
}

impl InputFile {
    pub fn keyframe(path: &Path, role: Role, canvas: [u32; 2], fit: Fit) -> Result<Self> {
        let [width, height] = Picture::size_of(path)?;
        let stretch = f64::from(canvas[0]) * f64::from(height) / (f64::from(canvas[1]) * f64::from(width));
        let stretch = stretch.max(stretch.recip()) - 1.0;
        if fit == Fit::Stretch && stretch > UNNOTICED_STRETCH {
            emit(MediaEvent::Stretched { path, size: [width, height], canvas, share: stretch });
        }
        let condition = Condition { role, footage: Some(Footage { size: canvas, frames: 1 }), sound_latents: 0 };
        Ok(Self { condition, path: path.into(), pixels: Some(Pixels::Picture(fit)), samples: Vec::new() })
    }

    pub fn reference(kind: ReferenceKind, path: &Path, sizing: &Sizing) -> Result<Self> {
        let (footage, pixels) = match kind {
            ReferenceKind::Image => {
                let size = Picture::size_of(path)?;
                aspect_ratio(path, size, "crop it")?;
                let scale = f64::from(sizing.image_short_edge) / f64::from(size[0].min(size[1]));
                let patches =
                    size.map(|side| (f64::from(side) * scale / f64::from(PATCH_PIXELS)).round_ties_even() as u32);
                Some((
                    Footage { size: patches.map(|count| count * PATCH_PIXELS), frames: 1 },
                    Pixels::Picture(Fit::Stretch),
                ))
            }
            ReferenceKind::Video => {
                let clip = Clip::probe(path, sizing.frames_max)?;
                if clip.frames < CLIP_FRAMES_MIN {
                    let problem =
                        format!("it lasts {} of the {CLIP_FRAMES_MIN} frames at 24 fps that a clip needs", clip.frames);
                    return Err(Error::bad_file(path, format!("{problem}; give a longer one, or a --reference-image")));
                }
                let size = canvas_for(aspect_ratio(path, clip.size, "crop it")?, sizing.clip_short_edge);
                Some((Footage { size, frames: clip.frames }, Pixels::Clip(clip)))
            }
            ReferenceKind::Audio => None,
        }
        .unzip();

        let has_sound = kind == ReferenceKind::Audio || matches!(&pixels, Some(Pixels::Clip(clip)) if clip.has_sound);
        let mut channels = if has_sound { read_sound(path, sizing.frames_max)? } else { Default::default() };
        let sound_latents = (channels[0].len() as u32).div_ceil(AUDIO_HOP_SAMPLES);
        channels.iter_mut().for_each(|channel| channel.resize((sound_latents * AUDIO_HOP_SAMPLES) as usize, 0.0));
        let condition = Condition { role: Role::Reference, footage, sound_latents };
        Ok(Self { condition, path: path.into(), pixels, samples: channels.concat() })
    }

    /// All but its file that decides what it becomes.
    pub fn treatment(&self) -> impl serde::Serialize {
        let Condition { role, footage, sound_latents } = self.condition;
        let is_cropped = matches!(self.pixels, Some(Pixels::Picture(Fit::Crop)));
        (role as u8, footage.map(|footage| (footage.size, footage.frames)), sound_latents, is_cropped)
    }

    /// Decodes it once, for both encoders. `item` is its place among the conditions.
    pub fn load(&self, item: u32, inputs: &mut Inputs, stop: &AtomicBool) -> Result {
        inputs.insert(Input::Sound(item), bytemuck::cast_slice(&self.samples).into());
        let Some((footage, pixels)) = self.condition.footage.zip(self.pixels.as_ref()) else { return Ok(()) };
        let mut frames = Frames::new(footage);
        match pixels {
            Pixels::Picture(fit) => {
                let (picture, is_transparent) = Picture::read(&self.path)?;
                if is_transparent {
                    emit(MediaEvent::Transparent { path: &self.path });
                }
                frames.push(if *fit == Fit::Crop {
                    picture.covering(footage.size)
                } else {
                    picture.resized(footage.size, Filter::Lanczos)
                });
            }
            Pixels::Clip(clip) => clip.for_each_frame(|frame| {
                frames.push(frame.resized(footage.size, Filter::Lanczos));
                if stop.load(Relaxed) { Err(Error::interrupted()) } else { Ok(()) }
            })?,
        }
        inputs.extend([(Input::Pixels(item), frames.pixels), (Input::Patches(item), frames.patches)]);
        Ok(())
    }
}

/// Collects what the video encoder and the vision tower each take of some footage.
struct Frames {
    footage: Footage,
    count: u32,
    pixels: Vec<u8>,
    patches: Vec<u8>,
}

impl Frames {
    fn new(footage: Footage) -> Self {
        let pixels =
            Vec::with_capacity(footage.encoded_frames() as usize * 3 * (footage.size[0] * footage.size[1]) as usize);
        Self {
            footage,
            count: 0,
            pixels,
            patches: vec![0; footage.vision_patches() as usize * VISION_PATCH_VALUES as usize],
        }
    }

    fn push(&mut self, frame: Picture) {
        if self.count < self.footage.encoded_frames() {
            self.pixels.extend_from_slice(&frame.rgb);
        }
        if self.count.is_multiple_of(VISION_FRAME_STEP) {
            self.add_patches(
                &frame.resized(self.footage.vision_size(), Filter::Bicubic),
                self.count / VISION_FRAME_STEP,
            );
        }
        self.count += 1;
    }

    /// A patch is `[channel, frame, y, x]`. The first frame of a pair also fills the second, which may never come.
    fn add_patches(&mut self, frame: &Picture, index: u32) {
        const SIDE: usize = VISION_PATCH_PIXELS as usize;
        let block_bytes = self.patches.len() / self.footage.vision_blocks() as usize;
        let block = &mut self.patches[(index / VISION_BLOCK_FRAMES) as usize * block_bytes..][..block_bytes];
        let places = by_patch(frame.size.map(|side| side / VISION_PATCH_PIXELS));
        for (patch, [down, across]) in block.chunks_mut(VISION_PATCH_VALUES as usize).zip(places) {
            let planes = (0..).zip(patch.chunks_mut(SIDE * SIDE));
            for (plane, values) in
                planes.filter(|(plane, _)| plane % VISION_BLOCK_FRAMES >= index % VISION_BLOCK_FRAMES)
            {
                for (pixel, value) in values.iter_mut().enumerate() {
                    let (y, x) = (down as usize * SIDE + pixel / SIDE, across as usize * SIDE + pixel % SIDE);
                    *value = frame.rgb[(y * frame.size[0] as usize + x) * 3 + (plane / VISION_BLOCK_FRAMES) as usize];
                }
            }
        }
    }
}
