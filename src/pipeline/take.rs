//! A take: one video to be made. It has one shot, or those of a film, and may begin with a recording.

use super::edit::Recording;
use super::output::{Destinations, LatentFile, TakeFile};
use super::resume::State;
use super::segments::{frame_segments, sound_windows};
use super::shot::Shot;
use crate::error::{Error, Result};
use crate::media::{Fit, Soundtrack};
use h3run_plan::{Model, OVERLAP_FRAMES, Request, Scope};
use std::ops::Range;
use std::path::Path;
use std::rc::Rc;

#[derive(Clone)]
pub struct Take {
    /// The line of a batch file, for messages.
    pub place: Option<String>,
    /// That line's index among the command's, and its number in the file.
    pub line: usize,
    pub line_number: usize,
    pub seed: u64,
    pub is_seed_random: bool,
    pub canvas: [u32; 2],
    /// What the first shot continues. `decode` has this and no shot.
    pub earlier: Option<Recording>,
    pub fit: Fit,
    pub shots: Vec<Shot>,
    pub scenes: Vec<Scene>,
    pub soundtrack: Option<Soundtrack>,
    /// How far into the soundtrack the video begins. It is 0, unless only a later part of a video is decoded.
    pub soundtrack_first_frame: u32,
    /// A film's shots are kept when it is finished, so that a change to it redoes no more than it must.
    pub is_film: bool,
    pub destinations: Destinations,
}

/// Shots that continue one another. Their latents are joined, and decoded as one clip.
#[derive(Clone)]
pub struct Scene {
    /// Indices into [`Take::shots`].
    pub shots: Range<usize>,
    /// Its frames in the video. After a clip, the first of them are that clip's last.
    pub frames: Range<u32>,
}

impl Take {
    /// With no shot yet.
    pub fn new(canvas: [u32; 2], destinations: Destinations) -> Self {
        Self {
            place: None,
            line: 0,
            line_number: 0,
            seed: 0,
            is_seed_random: false,
            canvas,
            earlier: None,
            fit: Fit::default(),
            shots: Vec::new(),
            scenes: Vec::new(),
            soundtrack: None,
            soundtrack_first_frame: 0,
            is_film: false,
            destinations,
        }
    }

    /// Whether one program samples and decodes it all.
    pub fn is_single_shot(&self) -> bool {
        self.earlier.is_none() && !self.is_film
    }

    pub fn frames(&self) -> u32 {
        self.scenes.last().map_or(0, |scene| scene.frames.end)
    }

    /// The passes of all its shots that an earlier run has made.
    pub fn passes_done(&self) -> u32 {
        self.shots.iter().map(|shot| shot.first_pass).sum()
    }

    pub fn states(&self) -> impl Iterator<Item = &State> {
        self.shots.iter().map(Shot::state)
    }

    /// Where a take that is not in a batch records that it is finished, until its command ends.
    pub fn marker(&self) -> &Path {
        &self.states().last().expect("only a take that samples has a marker").marker
    }

    /// For a finished take. A film's shots stay.
    pub fn remove_passing_state(&self) {
        self.states().filter(|_| !self.is_film).for_each(|state| _ = std::fs::remove_file(&state.path));
    }

    /// Those of all its shots.
    pub fn prompt(&self) -> String {
        Vec::from_iter(self.shots.iter().filter_map(|shot| shot.options.prompt.as_deref())).join("\n\n")
    }

    /// The latents that it continues, and those of its sources.
    pub fn latent_files(&self) -> impl Iterator<Item = &Rc<LatentFile>> {
        let sources = self.shots.iter().filter_map(|shot| shot.edit.as_ref()?.givens.source.as_ref());
        self.earlier.iter().chain(sources).filter_map(Recording::latents)
    }

    /// See [`Destinations::files`].
    pub fn files(&self) -> Result<Vec<TakeFile>> {
        self.destinations.files(self.scenes.len())
    }

    /// Where `--save-latents` puts a scene.
    pub fn latents_file(&self, scene: usize) -> Option<TakeFile> {
        self.destinations.latents_of_scene(scene, self.scenes.len())
    }

    /// The frame of the video at which a shot begins, counting those that it shares with the shot before.
    pub fn first_frame_of(&self, shot: usize) -> u32 {
        let scene = self.scenes.iter().find(|scene| scene.shots.contains(&shot)).expect("every shot is in a scene");
        let later_frames: u32 =
            self.shots[shot + 1..scene.shots.end].iter().map(|later| later.request.frames - OVERLAP_FRAMES).sum();
        scene.frames.end - later_frames - self.shots[shot].request.frames
    }

    /// Names this take's line in an error.
    pub fn blame(&self, error: Error) -> Error {
        self.place.iter().fold(error, Error::at)
    }

    /// What a shot's own program would do if it were made alone and from the start.
    pub fn whole_scope(&self) -> Scope {
        Scope::Sample { first_pass: 0, decodes: self.is_single_shot(), shared: None }
    }

    /// What is left for a shot's own program to do.
    pub fn scope(&self, index: usize) -> Option<Scope> {
        let (shot, decodes) = (&self.shots[index], self.is_single_shot() && self.destinations.video.is_some());
        // A dump holds the last prompt's embeddings too, so it needs the text encoder even after the last pass.
        let is_dumped = self.destinations.dump.is_some() && index + 1 == self.shots.len();
        if shot.is_sampled() && !is_dumped {
            return decodes.then_some(Scope::Decode);
        }
        Some(Scope::Sample { first_pass: shot.first_pass, decodes, shared: shot.shared })
    }

    /// With a soundtrack, only a dump has a use for the decoded sound.
    pub fn decodes_sound(&self) -> bool {
        self.soundtrack.is_none() || self.destinations.dump.is_some()
    }

    /// The programs that are left to run, in order, on the leader. A shot's is for its worst case.
    pub fn programs<'a>(&'a self, model: &'a Model) -> impl Iterator<Item = (Request, Scope)> + 'a {
        let of_shots = self.shots.iter().enumerate().flat_map(|(index, shot)| {
            let edit = shot.edit.iter().filter(|_| !shot.is_sampled());
            let own = self.scope(index).map(|scope| (shot.worst_case(), scope));
            edit.flat_map(|edit| edit.programs(&shot.request)).chain(own)
        });
        let scenes = self.scenes.iter().filter(|_| !self.is_single_shot() && self.destinations.video.is_some());
        let pieces = scenes.map(|scene| scene.frames.len() as u32).flat_map(|frames| {
            let windows = sound_windows(&model.audio_vae, frames).filter(|_| self.decodes_sound());
            frame_segments(self.canvas, frames).chain(windows.map(|window| window.piece))
        });
        of_shots.chain(pieces.map(|piece| (piece.request, piece.scope)))
    }
}
