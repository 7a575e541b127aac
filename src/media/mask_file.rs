//! The file of `--mask`: a picture, or a clip for something that moves.

use super::fit::Fit;
use super::footage::{Clip, Mask, MediaKind, OwnFrames, Picture};
use crate::error::{Error, Result};
use crate::events::{MediaEvent, emit};
use h3run_plan::{FILM_FRAMES_MAX, FRAMES_PER_SECOND, PATCH_PIXELS};
use std::ops::Range;
use std::path::{Path, PathBuf};

/// The soft edge is as wide as the picture's short side over this, which makes 8 pixels at 768p.
const SHORT_SIDES_PER_EDGE: u32 = 96;
/// Times that are this close count as equal, since containers round them to milliseconds.
const ROUNDING_SECONDS: f64 = 1e-3;

pub struct MaskFile {
    pub path: PathBuf,
    clip: Option<Clip>,
    canvas: [u32; 2],
    fit: Fit,
    /// The marked patches of each frame at 24 a second, from `first_frame` on. A picture has one list for all frames.
    patches: Vec<Vec<bool>>,
    first_frame: u32,
}

/// Gives a mask as a weight for each pixel, which is 0 outside it and rises to 255 within a soft edge inside it.
pub struct MaskWeights<'a> {
    file: &'a MaskFile,
    frames: Option<OwnFrames<'a>>,
    size: [u32; 2],
    /// The latest weights, with the index of the frame that they come from.
    latest: Option<(usize, Vec<u8>)>,
}

impl MaskFile {
    /// Reads which patches of the canvas are marked in these frames.
    pub fn open(path: &Path, canvas: [u32; 2], fit: Fit, frames: Range<u32>) -> Result<Self> {
        let (clip, patches, size, is_in_alpha) = if MediaKind::of(path)? == MediaKind::Clip {
            let clip = Clip::probe(path, FILM_FRAMES_MAX)?;
            let (patches, size) = (patches_of_clip(&clip, canvas, fit, frames.clone())?, clip.size);
            (Some(clip), patches, size, false)
        } else {
            let mask = Mask::read(path)?;
            (None, vec![fit.marked_patches(&mask, canvas)], mask.size, mask.is_in_alpha)
        };
        fit.announce_scaling(path, size, canvas);
        let file = Self { path: path.into(), clip, canvas, fit, patches, first_frame: frames.start };
        let all = file.patches_in(frames);
        let marked = all.iter().filter(|&&is_marked| is_marked).count();
        if marked == 0 {
            let (problem, remedy) = match file.clip {
                Some(_) => ("none of it is white in the part that is edited", "paint the part to redo white"),
                None => ("all that it marks is cropped off", "give a mask of the canvas's shape, or --fit stretch"),
            };
            return Err(Error::bad_file(path, format!("{problem}, so it would redo nothing")).remedy(remedy));
        }
        emit(MediaEvent::MaskRead { path, is_in_alpha, marked, patches: all.len() });
        Ok(file)
    }

    pub fn clip(&self) -> Option<&Clip> {
        self.clip.as_ref()
    }

    /// For each patch, whether it is marked in any of these frames.
    pub fn patches_in(&self, frames: Range<u32>) -> Vec<bool> {
        let mut all = vec![false; self.patches[0].len()];
        for frame in frames {
            let index = (frame.saturating_sub(self.first_frame) as usize).min(self.patches.len() - 1);
            add(&mut all, &self.patches[index]);
        }
        all
    }

    /// The most memory that reading it, and making weights of `size`, takes at once.
    pub fn loading_bytes(&self, size: [u32; 2]) -> Result<u64> {
        self.clip.as_ref().map_or_else(|| Picture::loading_bytes(&self.path, size), |clip| Ok(clip.loading_bytes(size)))
    }

    pub fn weights(&self, size: [u32; 2]) -> Result<MaskWeights<'_>> {
        let frames = self.clip.as_ref().map(|clip| clip.own_frames(0..clip.own_frame_count())).transpose()?;
        Ok(MaskWeights { file: self, frames, size, latest: None })
    }
}

fn add(all: &mut [bool], patches: &[bool]) {
    for (all, own) in all.iter_mut().zip(patches) {
        *all |= own;
    }
}

/// For each frame at 24 a second, the patches that are marked by any frame of the clip's own that it stands for.
fn patches_of_clip(clip: &Clip, canvas: [u32; 2], fit: Fit, frames: Range<u32>) -> Result<Vec<Vec<bool>>> {
    // A frame of the source is redone from the nearest frame at 24 a second, under the mask that is shown as it begins.
    let nearest = |frame: u32| {
        let [from, to] = [-0.5, 0.5].map(|side| (f64::from(frame) + side) / f64::from(FRAMES_PER_SECOND));
        let (first, last) = (clip.own_frame_at(from), clip.own_frame_at(to));
        let began_earlier = first < last && clip.edges_seconds[first] < from - ROUNDING_SECONDS;
        first + usize::from(began_earlier)..last + 1
    };
    let (mut decoder, mut all) = (clip.own_frames(nearest(frames.start).start..nearest(frames.end).end)?, Vec::new());
    for frame in frames {
        let mut patches = vec![false; (canvas[0] / PATCH_PIXELS * (canvas[1] / PATCH_PIXELS)) as usize];
        for index in nearest(frame) {
            add(&mut patches, &fit.marked_patches(&Mask::of_frame(decoder.get(index)?), canvas));
        }
        all.push(patches);
    }
    Ok(all)
}

impl MaskWeights<'_> {
    /// The weights at this time, which must not be earlier than the one before.
    pub fn at(&mut self, seconds: f64) -> Result<&[u8]> {
        let MaskFile { path, clip, canvas, fit, .. } = self.file;
        let index = clip.as_ref().map_or(0, |clip| clip.own_frame_at(seconds + ROUNDING_SECONDS));
        let weights = match self.latest.take() {
            Some((own, weights)) if own == index => weights,
            _ => {
                let mask = match &mut self.frames {
                    Some(frames) => Mask::of_frame(frames.get(index)?),
                    None => Mask::read(path)?,
                };
                soften(&fit.marked_cells(&mask, *canvas, self.size, 1), self.size)
            }
        };
        Ok(&self.latest.insert((index, weights)).1)
    }
}

/// Weighs each marked pixel by its distance from the nearest that is not marked. The picture's border is no edge.
fn soften(marks: &[bool], [width, height]: [u32; 2]) -> Vec<u8> {
    let edge_pixels = (width.min(height) / SHORT_SIDES_PER_EDGE).max(2);
    let (step, width) = (u32::from(u8::MAX).div_ceil(edge_pixels) as u8, width as usize);
    let mut weights = Vec::from_iter(marks.iter().map(|&is_marked| if is_marked { u8::MAX } else { 0 }));
    // One sweep carries the distances down and to the right, and the same sweep over the reversed picture the other way.
    for _ in 0..2 {
        for index in 0..weights.len() {
            let left = if index % width > 0 { weights[index - 1] } else { u8::MAX };
            let above = if index >= width { weights[index - width] } else { u8::MAX };
            weights[index] = weights[index].min(left.min(above).saturating_add(step));
        }
        weights.reverse();
    }
    weights
}
