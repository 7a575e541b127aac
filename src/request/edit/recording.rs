//! The file of `--source` or `--continue`: saved latents, or any clip.

use crate::error::{Error, Result};
use crate::media::{Fit, SourceClip};
use crate::store::fingerprint::Stamps;
use crate::store::latents::{About, LatentFile};
use h3run_plan::PATCH_PIXELS;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::rc::Rc;

#[derive(Clone)]
pub enum Recording {
    Latents(Rc<LatentFile>),
    Clip(Rc<SourceClip>),
}

impl Recording {
    /// Opens latents or a clip. A clip is measured only as far as `frames_max`.
    pub fn open(path: &Path, frames_max: u32) -> Result<Self> {
        if !is_safetensors(path) {
            return Ok(Self::Clip(SourceClip::probe(path, frames_max)?.into()));
        }
        let file = LatentFile::open(path)?;
        let About { passes_done, passes, .. } = file.about;
        if passes_done < passes {
            let problem = format!("these latents have had only {passes_done} of their {passes} passes");
            return Err(Error::bad_file(path, problem).remedy("finish that run, with --save-latents"));
        }
        Ok(Self::Latents(file.into()))
    }

    pub fn path(&self) -> &Path {
        match self {
            Self::Latents(file) => &file.path,
            Self::Clip(clip) => &clip.path,
        }
    }

    pub fn size(&self) -> [u32; 2] {
        match self {
            Self::Latents(file) => file.shape.canvas,
            Self::Clip(clip) => clip.picture.size,
        }
    }

    pub fn frames(&self) -> u32 {
        match self {
            Self::Latents(file) => file.shape.frames,
            Self::Clip(clip) => clip.picture.frames,
        }
    }

    pub fn latents(&self) -> Option<&Rc<LatentFile>> {
        if let Self::Latents(file) = self { Some(file) } else { None }
    }

    pub fn clip(&self) -> Option<&Rc<SourceClip>> {
        if let Self::Clip(clip) = self { Some(clip) } else { None }
    }

    /// Says how its frames will be scaled, if they will be.
    pub fn announce_fit(&self, canvas: [u32; 2], fit: Fit) {
        fit.announce_scaling(self.path(), self.size(), canvas);
    }

    /// The canvas from which the upscaler takes it to a larger one, and the fit that this amounts to. A clip is encoded at
    /// about its own size. There is no such canvas unless `canvas` is larger.
    pub fn enlarging(&self, canvas: [u32; 2], fit: Fit) -> Result<(Option<[u32; 2]>, Fit)> {
        let own = self.size();
        let (from, fit) = match self {
            Self::Clip(_) if own.iter().all(|side| side.is_multiple_of(PATCH_PIXELS)) && !fit.crops(own, canvas) => {
                (own, fit)
            }
            Self::Clip(_) => {
                let scale = (f64::from(own[0]) / f64::from(canvas[0])).min(f64::from(own[1]) / f64::from(canvas[1]));
                let patches = canvas.map(|side| (f64::from(side / PATCH_PIXELS) * scale).round().max(1.0) as u32);
                (patches.map(|count| count.saturating_mul(PATCH_PIXELS)), fit)
            }
            Self::Latents(_) if own == canvas || own[0] > canvas[0] || own[1] > canvas[1] => return Ok((None, fit)),
            Self::Latents(_) if fit == Fit::Crop && Fit::Auto.crops(own, canvas) => {
                let error = Error::bad_input("the upscaler stretches latents to the canvas, and cannot crop them");
                return Err(error.at("--fit crop").remedy("give a canvas of their shape, or leave --upscaler out"));
            }
            Self::Latents(_) => (own, Fit::Stretch),
        };
        let is_larger = from != canvas && from[0] <= canvas[0] && from[1] <= canvas[1];
        Ok((is_larger.then_some(from), fit))
    }

    /// Lists each conversion of its frames and its sound that `fit` does not imply, for the fingerprint.
    pub fn conversions(&self, canvas: [u32; 2], fit: Fit) -> Vec<String> {
        let mut conversions = self.clip().map(|clip| clip.conversions()).unwrap_or_default();
        if fit != Fit::Crop && fit.crops(self.size(), canvas) {
            conversions.push("crop".into());
        }
        conversions
    }

    /// What stands for it in a fingerprint. Latents count by their values, so saving them again changes nothing.
    pub fn stamp(&self, stamps: &Stamps) -> Result<String> {
        self.latents().map_or_else(|| stamps.of(self.path()), |file| Ok(file.values_sha256.clone()))
    }
}

/// Whether the file starts as safetensors does: a length in eight bytes, and then JSON. The name counts too, so that
/// damaged latents are not reported as a clip.
pub fn is_safetensors(path: &Path) -> bool {
    let mut start = [0; 9];
    let is_read = path.is_file() && File::open(path).and_then(|file| file.read_exact_at(&mut start, 0)).is_ok();
    (is_read && matches!(start, [.., 0, 0, 0, 0, b'{'])) || path.extension().is_some_and(|end| end == "safetensors")
}
