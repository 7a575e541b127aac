//! H3's own limits on the number and the shape of a request's input files.

use crate::error::{Error, Result};
use std::path::{Path, PathBuf};

const REFERENCES_MAX: usize = 12;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReferenceKind {
    Image,
    Video,
    Audio,
}

impl ReferenceKind {
    pub const ALL: [Self; 3] = [Self::Image, Self::Video, Self::Audio];

    /// The name of the flag, without its dashes.
    pub fn flag(self) -> &'static str {
        ["reference-image", "reference-video", "reference-audio"][self as usize]
    }

    fn count_max(self) -> usize {
        if self == Self::Image { 9 } else { 3 }
    }
}

/// Refuses a combination of keyframes and references that H3 does not accept.
pub fn check_counts(has_keyframes: bool, references: &[(ReferenceKind, PathBuf)]) -> Result {
    let count = |kind| references.iter().filter(|reference| reference.0 == kind).count();
    Err(if has_keyframes && !references.is_empty() {
        Error::bad_input("H3 takes keyframes (--image, --last-image) or references, but not both")
            .remedy("leave one kind out")
    } else if let Some(kind) = ReferenceKind::ALL.into_iter().find(|&kind| count(kind) > kind.count_max()) {
        let (flag, given, most) = (kind.flag(), count(kind), kind.count_max());
        Error::bad_input(format!("--{flag} is given {given} times, and H3 takes at most {most}"))
    } else if references.len() > REFERENCES_MAX {
        let given = references.len();
        Error::bad_input(format!("there are {given} references, and H3 takes at most {REFERENCES_MAX} in all"))
    } else if !references.is_empty() && count(ReferenceKind::Audio) == references.len() {
        Error::bad_input("--reference-audio cannot stand alone")
            .remedy("add a --reference-image or a --reference-video")
    } else {
        return Ok(());
    })
}

/// Returns width over height. A ratio that H3 does not accept is refused, with the caller's `remedy`.
pub fn aspect_ratio(path: &Path, [width, height]: [u32; 2], remedy: &str) -> Result<f64> {
    let ratio = f64::from(width) / f64::from(height);
    if !(0.25..=4.0).contains(&ratio) {
        return Err(
            Error::bad_file(path, format!("it is {width}x{height}, which is outside 1:4 to 4:1")).remedy(remedy)
        );
    }
    Ok(ratio)
}
