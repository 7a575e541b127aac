//! One take that the leader is making: its open files, and what each step leaves for the next.

use super::given_rows::GivenRows;
use super::runner::Runner;
use super::shot_index;
use super::states::States;
use super::tags::{about_take, with_music};
use crate::error::{Error, Result};
use crate::events::{JobEvent, emit};
use crate::job::{Piece, ProgramSpec, TakeStart};
use crate::output::{Movie, Splicer};
use crate::request::Take;
use crate::request::edit::Splice;
use crate::store::destinations::{FileKind, reserve_number};
use crate::store::files::Reservation;
use crate::store::latents::{About, LatentFile, Reel};
use crate::store::resume::Manifest;
use h3run_plan::Phase;
use std::path::PathBuf;

pub struct Making<'a> {
    pub states: &'a States<'a>,
    pub start: &'a TakeStart,
    /// A copy of `start.take`, with the number that its files have been given.
    pub take: Take,
    pub movie: Movie,
    /// The latents of each scene, as far as its shots have been joined.
    pub reels: Vec<Reel>,
    /// What has been encoded for the next shot.
    pub given: GivenRows,
    /// What writes the frames of an edited clip, once it has begun.
    splicer: Option<Splicer<'a>>,
    about: About,
    manifest: Option<Manifest>,
    _number: Reservation,
}

impl<'a> Making<'a> {
    pub fn begin(
        states: &'a States<'a>,
        start: &'a TakeStart,
        tags_each_shot: bool,
        mut manifest: Option<Manifest>,
    ) -> Result<Self> {
        let (resolved, about) = (states.resolved, about_take(states, &start.take, tags_each_shot)?);
        let (destinations, _number) = reserve_number(&start.take.destinations, &about, &resolved.file_uses)?;
        for file in destinations.files()?.iter().filter(|file| !file.is_numbered) {
            resolved.file_uses.check_again(&destinations.name_of(file)?)?;
        }
        if let Some(manifest) = &mut manifest {
            manifest.take.destinations = destinations.clone();
        }
        let take = Take { destinations, ..start.take.clone() };
        let of_video = with_music(about.clone(), states, &take)?;
        let movie = Movie::begin(&take, resolved.model(), &of_video, &resolved.submission.settings.run)?;
        let reels = Vec::from_iter(take.timeline.earlier_latents().cloned().map(Reel::new));
        Ok(Self {
            states,
            start,
            take,
            movie,
            reels,
            given: GivenRows::default(),
            splicer: None,
            about,
            manifest,
            _number,
        })
    }

    pub fn announce_shot(&self, index: usize) {
        let (shot, count, is_made) = (&self.take.shots[index], self.take.shots.len(), self.start.is_sampled(index));
        emit(JobEvent::ShotBegan {
            number: index + 1,
            count,
            place: shot.setup.spec.place.as_deref(),
            seed: shot.seed,
            is_made,
        });
    }

    pub fn announce_resuming(&self, shot: usize) {
        let (passes_done, passes) = (self.start.first_passes[shot], self.take.shots[shot].passes());
        emit(JobEvent::Resuming { passes_done, passes, state: &self.states.of(&self.take)[shot].path });
    }

    pub fn rescale(&mut self, runner: &mut Runner, shot: usize, phase: Phase, piece: &Piece) -> Result {
        let shot = self.take.shots[shot].in_phase(phase);
        self.given.rescale(runner, &shot, piece, self.reels.last()).map_err(|error| shot.setup.blame(error))
    }

    pub fn encode_media(&mut self, runner: &mut Runner, shot: usize, phase: Phase, program: &ProgramSpec) -> Result {
        let shot = self.take.shots[shot].in_phase(phase);
        self.given.encode(runner, &shot, program).map_err(|error| shot.setup.blame(error))
    }

    pub fn enlarge(&mut self, runner: &mut Runner, index: usize, program: &ProgramSpec) -> Result {
        let (shot, draft_passes) = (&self.take.shots[index], self.take.shots[index].request.schedule.draft_passes());
        let draft = if draft_passes > 0 { Some(self.saved_state(index, draft_passes)?.into()) } else { None };
        self.given.enlarge(runner, shot, draft, program).map_err(|error| shot.setup.blame(error))
    }

    /// Opens a shot's state, and fails unless it has had exactly `passes_done` passes.
    pub fn saved_state(&self, shot: usize, passes_done: u32) -> Result<LatentFile> {
        let state = &self.states.of(&self.take)[shot];
        match state.load(self.states.resolved.model(), &self.take.shots[shot].request)? {
            Some(saved) if saved.about.passes_done == passes_done => Ok(saved),
            _ => Err(Error::bad_file(&state.path, "it changed after the run began").remedy("run the command again")),
        }
    }

    pub fn join_shot(&mut self, shot: usize, scene: usize) -> Result {
        let file = self.saved_state(shot, self.take.shots[shot].passes())?.into();
        match self.reels.get_mut(scene) {
            Some(reel) => reel.append(file),
            None => self.reels.push(Reel::new(file)),
        }
        Ok(())
    }

    pub fn save_latents(&self, scene: usize) -> Result {
        let Some(file) = self.take.destinations.latents_of_scene(scene) else { return Ok(()) };
        let name = self.take.destinations.name_of(&file)?;
        if !file.is_numbered {
            self.states.resolved.file_uses.check_again(&name)?;
        }
        let timeline = &self.take.timeline;
        self.reels[scene].write(name.begin()?, &self.about.of_part(&timeline.reels()[scene], timeline.frames()))
    }

    pub fn copy_clip(&mut self, runner: &Runner) -> Result {
        self.movie.copy_clip(&self.take.timeline, &runner.resolved.control.stop, || runner.keep_alive())
    }

    pub fn splice_latents(&mut self) {
        if let Some(Splice::Latents(splice)) = &self.take.timeline.splice {
            let first_frames = self.take.timeline.scenes.iter().map(|scene| scene.frames.start);
            self.reels = vec![splice.join(&Vec::from_iter(first_frames.zip(&self.reels)))];
        }
    }

    pub fn splice_frames(&mut self, runner: &Runner) -> Result {
        let timeline = &self.start.take.timeline;
        let splicer = match (&mut self.splicer, timeline.clip_splice()) {
            (Some(splicer), _) => splicer,
            (none, Some(splice)) => none.insert(Splicer::new(timeline, splice)?),
            (None, None) => return Err(Error::unexpected("a step that splices no clip")),
        };
        splicer.advance(&mut self.movie, || runner.resolved.control.check().and_then(|()| runner.keep_alive()))
    }

    pub fn begin_scene(&mut self, scene: usize) {
        self.movie.begin_scene(&self.take.timeline, scene);
    }

    pub fn dump_latents(&mut self, scene: usize) -> Result {
        self.reels[scene].for_each_part(&mut |bytes| self.movie.dump_latents(bytes))
    }

    /// Gives the take's files their names. Returns the video's path, or else those of the latents.
    pub fn finish(self, keeps_states: bool) -> Result<Vec<PathBuf>> {
        let Self { states, take, movie, manifest, _number, .. } = self;
        let video = movie.finish(&take.timeline, &states.resolved.control.stop)?;
        // Clips and sounds have been read again for the MP4.
        for shot in &take.shots {
            states.check_inputs_unchanged(shot)?;
        }
        if let Some(music) = &take.timeline.music {
            states.stamps.check_unchanged(&music.track.path)?;
        }
        let files = take.destinations.files()?;
        let paths = match (video, manifest) {
            (Some(video), Some(manifest)) => vec![manifest.commit(video)?],
            (Some(video), None) => vec![video.commit()?],
            (None, manifest) => {
                if let Some(manifest) = manifest {
                    manifest.enter_latents()?;
                }
                files.iter().map(|file| file.path.clone()).collect()
            }
        };
        for file in
            files.iter().filter(|file| file.is_numbered && file.kind != FileKind::Video && !paths.contains(&file.path))
        {
            emit(JobEvent::SideFileNumbered { flag: file.kind.flag(), path: &file.path });
        }
        if keeps_states {
            shot_index::announce_and_write(states, &take, &paths[0])?;
        } else {
            states.remove(&take);
        }
        Ok(paths)
    }
}
