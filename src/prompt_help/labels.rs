//! The labels by which a prompt names a request's inputs, and the fields that it is expected to have.

use h3run_plan::{FRAMES_PER_SECOND, Request, Role};
use std::fmt;

pub const DESCRIPTION: &str = "integrated_multimodal_description";
pub const DEFINITIONS: &str = "subject_definitions";
pub const SUMMARY: &str = "summary";
pub const RETENTION: &str = "retention_analysis";
pub const DETAILED_DESCRIPTION: &str = "detailed_description";
pub const SOUNDSCAPE: &str = "overall_soundscape";
pub const MUSIC: &str = "non_diegetic_music";

/// For a request from text or from keyframes.
pub const BASE_FIELDS: &[&str] = &[DESCRIPTION, SOUNDSCAPE, MUSIC];
pub const REFERENCE_FIELDS: &[&str] = &[DEFINITIONS, SUMMARY, RETENTION, DETAILED_DESCRIPTION, SOUNDSCAPE, MUSIC];

/// The format gives meanings to square and angle brackets, and single braces are common in prose and in JSON.
pub const PLACEHOLDER_START: &str = "{{";
pub const PLACEHOLDER_END: &str = "}}";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Picture,
    Video,
    Audio,
    /// No input has this label. The prompt defines it.
    Subject,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Label {
    pub kind: Kind,
    /// Each kind is counted on its own, from 1.
    pub number: u32,
}

/// One track of an input. A clip with sound has two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Track {
    pub label: Label,
    /// The input's index among the request's conditions.
    pub item: usize,
    pub role: Role,
    /// Whether it is the sound that came with a clip.
    pub is_soundtrack: bool,
}

impl Kind {
    pub fn word(self) -> &'static str {
        ["Picture", "Video", "Audio", "Subject"][self as usize]
    }
}

impl fmt::Display for Label {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "<{} {}>", self.kind.word(), self.number)
    }
}

/// In the order in which the text encoder reads them. It is shown no guide and no source, so those have no label.
pub fn tracks(request: &Request) -> Vec<Track> {
    let (mut tracks, mut counts) = (Vec::new(), [0; 3]);
    for (item, condition) in request.conditions.items.iter().enumerate().filter(|(_, item)| item.is_in_prompt()) {
        let heard = (condition.sound_latents > 0).then_some(Kind::Audio);
        let seen = condition.footage.map(|footage| if footage.is_still() { Kind::Picture } else { Kind::Video });
        for kind in heard.into_iter().chain(seen) {
            counts[kind as usize] += 1;
            let label = Label { kind, number: counts[kind as usize] };
            let is_soundtrack = kind == Kind::Audio && seen.is_some();
            tracks.push(Track { label, item, role: condition.role, is_soundtrack });
        }
    }
    tracks
}

pub fn has_references(request: &Request) -> bool {
    request.conditions.items.iter().any(|item| item.role == Role::Reference)
}

/// To two decimals, as the keyframe lines have it.
pub fn seconds(frames: u32) -> String {
    format!("{:.2}", f64::from(frames) / f64::from(FRAMES_PER_SECOND))
}

/// Whether a terminal would act on it: a control character, a line separator, or a change of writing direction.
pub fn is_unprintable(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use h3run_plan::{Condition, Footage};

    const fn input(role: Role, frames: u32, sound_latents: u32) -> Condition {
        let footage = if frames > 0 { Some(Footage { size: [64, 64], frames }) } else { None };
        Condition { role, footage, sound_latents }
    }

    pub const FIRST: Condition = input(Role::FirstFrame, 1, 0);
    pub const LAST: Condition = input(Role::LastFrame, 1, 0);
    pub const PICTURE: Condition = input(Role::Reference, 1, 0);
    pub const CLIP: Condition = input(Role::Reference, 22, 37);
    pub const SOUND: Condition = input(Role::Reference, 0, 37);
    pub const GUIDE: Condition = input(Role::Guide { frame: 5, extra_sound_latents: 0 }, 22, 37);

    /// The inputs of a request in each mode.
    pub const MODES: [&[Condition]; 7] =
        [&[], &[GUIDE], &[FIRST], &[LAST], &[FIRST, LAST], &[PICTURE], &[GUIDE, CLIP, PICTURE, SOUND, PICTURE]];

    /// It lasts 5.17 seconds.
    pub fn request_with(items: &[Condition]) -> Request {
        let mut request = Request::of_size([64, 64], 124);
        request.conditions.items = items.to_vec();
        request
    }

    /// Seeded texts of the format's own pieces, whole and broken, between characters of every width.
    pub fn jumbles(count: usize) -> impl Iterator<Item = String> {
        const PIECES: &str = "<d>|</d>|[English]|[|]|<|>|<Picture |<Subject |<audio|Picture |[Shot |[Shot 1]|\
            [Shot 2] At |00:|03.500|1|2>|0|4294967295|99999999999999999999|:|.|,| | is |\n|\"|“|”| says |(S1)|{{|}}|\
            embedding:|summary:|subject_definitions:|detailed_description:|integrated_multimodal_description:|\
            non_diegetic_music:|For the target video, at|is fully referenced.|fox|é|狐|🦊|\u{1b}|\0|\u{85}|\u{202e}";
        let (pieces, mut state) = (Vec::from_iter(PIECES.split('|')), 16u64);
        let mut below = move |bound: usize| {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
            (state >> 33) as usize % bound
        };
        (0..count).map(move |_| (0..below(60)).map(|_| pieces[below(pieces.len())]).collect())
    }

    #[test]
    fn each_kind_is_counted_on_its_own_and_guides_have_no_label() {
        let source = input(Role::Source, 124, 207);
        let tracks = tracks(&request_with(&[GUIDE, SOUND, CLIP, PICTURE, source, PICTURE]));
        let labels = Vec::from_iter(tracks.iter().map(|track| track.label.to_string()));
        assert_eq!(labels, ["<Audio 1>", "<Audio 2>", "<Video 1>", "<Picture 1>", "<Picture 2>"]);
        assert_eq!(Vec::from_iter(tracks.iter().map(|track| track.item)), [1, 2, 2, 3, 5]);
        assert_eq!(Vec::from_iter(tracks.iter().map(|track| track.is_soundtrack)), [false, true, false, false, false]);
    }

    #[test]
    fn a_last_frame_alone_is_the_first_picture() {
        assert_eq!(tracks(&request_with(&[LAST]))[0].label.to_string(), "<Picture 1>");
    }
}
