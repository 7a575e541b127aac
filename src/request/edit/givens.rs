//! The files and the earlier shots that a shot starts from.

use super::recording::Recording;
use super::soundtrack::SoundtrackPart;
use crate::events::{MediaEvent, emit};
use crate::media::{Fit, MaskFile, SourceClip};
use crate::request::format::samples_in;
use h3run_plan::{
    AUDIO_HOP_SAMPLES, CHUNK_FRAMES, CHUNK_LATENTS, Modality, OVERLAP_FRAMES, SAMPLE_RATE_HZ, audio_latents_in,
    video_latents_in,
};
use std::rc::Rc;

/// The latents that a shot shares with what it continues: the video's, and the audio's.
pub const OVERLAP_LATENTS: [u32; 2] = [video_latents_in(OVERLAP_FRAMES), audio_latents_in(OVERLAP_FRAMES)];

/// What a shot goes on from.
#[derive(Clone)]
pub enum Past {
    /// The file of `--continue`.
    Recording(Recording),
    /// The shots before it in its film.
    Shots,
}

/// Where a window begins in its source.
#[derive(Clone, Copy)]
pub struct SourceStart {
    pub frame: u32,
    pub sample: u64,
}

impl SourceStart {
    /// The same place among the latents of the video and of the audio.
    pub fn latents(self) -> [u32; 2] {
        let hop_samples = u64::from(AUDIO_HOP_SAMPLES);
        [self.frame / CHUNK_FRAMES * CHUNK_LATENTS, ((self.sample + hop_samples / 2) / hop_samples) as u32]
    }
}

/// What a shot is given.
#[derive(Clone)]
pub struct Givens {
    pub source: Option<Recording>,
    /// The shot's place in the source, if it is a window that will be spliced into that.
    pub window: Option<SourceStart>,
    pub mask: Option<Rc<MaskFile>>,
    pub past: Option<Past>,
    pub soundtrack: Option<SoundtrackPart>,
    pub fit: Fit,
    /// The canvas of the source's latents, if the upscaler takes them to the shot's.
    pub enlarged_from: Option<[u32; 2]>,
    /// The canvas of the latents that it goes on from, if that is not its own. It is so for a draft.
    pub past_canvas: Option<[u32; 2]>,
}

impl Givens {
    pub fn source_start(&self) -> SourceStart {
        self.window.unwrap_or(SourceStart { frame: 0, sample: 0 })
    }

    /// Whether a soundtrack gives the sound of the frames that the shot shares with its past, too.
    pub fn has_soundtrack_from_start(&self) -> bool {
        self.soundtrack.as_ref().is_some_and(|part| part.first_latent == 0)
    }

    pub(super) fn past_recording(&self) -> Option<&Recording> {
        if let Some(Past::Recording(recording)) = &self.past { Some(recording) } else { None }
    }

    /// The clip whose own sound the shot goes on from.
    pub(super) fn past_clip_for_sound(&self) -> Option<&SourceClip> {
        if self.has_soundtrack_from_start() { None } else { self.past_recording()?.clip().map(Rc::as_ref) }
    }

    /// The latents of sound that the shot takes from its past. Those that a clip's sound does not fill are made anew.
    pub(super) fn past_sound_latents(&self) -> u32 {
        let missing_samples = self.past_clip_for_sound().map_or(0, SourceClip::missing_samples);
        // Before a shot's own soundtrack, nothing is made anew, so what is missing is encoded as silence.
        let missing_samples = if self.soundtrack.is_some() { 0 } else { missing_samples };
        let overlap = u64::from(OVERLAP_LATENTS[Modality::Audio as usize]);
        overlap.saturating_sub(missing_samples.div_ceil(AUDIO_HOP_SAMPLES.into())) as u32
    }

    pub(super) fn announce_missing_sound(&self) {
        if let Some(clip) = self.past_clip_for_sound()
            && clip.missing_samples() > 0
            && self.soundtrack.is_none()
        {
            let samples = [clip.missing_samples(), clip.missing_samples().min(samples_in(OVERLAP_FRAMES))];
            let [missing_seconds, generated_seconds] = samples.map(|count| count as f64 / f64::from(SAMPLE_RATE_HZ));
            emit(MediaEvent::SoundGenerated { path: &clip.path, missing_seconds, generated_seconds });
        }
    }

    /// Lists each conversion of the givens, for the fingerprint. Reading one as it is stored counts as none.
    pub(super) fn conversions(&self, canvas: [u32; 2]) -> Vec<String> {
        let mut all = Vec::new();
        for (role, recording) in [("source", self.source.as_ref()), ("past", self.past_recording())] {
            let own = recording.map(|recording| recording.conversions(canvas, self.fit)).unwrap_or_default();
            all.extend(own.into_iter().map(|conversion| format!("{role}: {conversion}")));
        }
        if self.source_start().frame > 0 {
            all.push(format!("source: from frame {}", self.source_start().frame));
        }
        if let Some(from) = self.enlarged_from {
            all.push(format!("source: enlarged from {from:?}"));
        }
        if let Some(clip) = self.past_clip_for_sound()
            && clip.missing_samples() > 0
        {
            all.push(format!("past: {} latents of sound", self.past_sound_latents()));
        }
        if let Some(part) = &self.soundtrack {
            all.extend(part.track.sound.conversion.iter().map(|conversion| format!("soundtrack: {conversion}")));
            if part.first_latent > 0 {
                all.push(format!("soundtrack: from latent {}", part.first_latent));
            }
            if part.margins != [0, 0] || self.past.is_some() {
                all.push(format!("soundtrack: margins {:?}", part.margins));
            }
        }
        all
    }
}
