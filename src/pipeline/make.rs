//! Makes one take: samples each of its shots, decodes each of its scenes, and writes its files.

use super::edit::Recording;
use super::inputs::Noise;
use super::output::{About, LatentFile, LatentShape, Latents, Movie, PendingFile, Reel, ShotOutputs};
use super::preview::{Colours, Previewer};
use super::resume::Manifest;
use super::runner::Runner;
use super::segments::{frame_segments, sound_windows};
use super::shot::Shot;
use super::take::{Scene, Take};
use crate::error::{Error, Result};
use crate::events::{PipelineEvent, emit};
use crate::runtime::inputs::Inputs;
use h3run_plan::{AUDIO_HOP_SAMPLES, Item, Modality, Scope, Spooled};
use std::path::PathBuf;
use std::rc::Rc;

impl Runner<'_> {
    /// Returns the video's path, or else those of the latents.
    pub fn make(&mut self, take: &Take, manifest: Option<&Manifest>) -> Result<Vec<PathBuf>> {
        let about = self.pipeline.about_take(take)?;
        let of_first_scene = about.starting_at(take.scenes[0].frames.start);
        let mut movie = Movie::begin(take, self.model(), &of_first_scene, &self.pipeline.options)?;
        if take.is_single_shot() {
            self.make_single_shot(take, &about, &mut movie)?;
        } else {
            self.make_scenes(take, &about, &mut movie)?;
        }
        self.part_after_last_take()?;
        let video = movie.finish(take.soundtrack_first_frame..take.soundtrack_first_frame + take.frames())?;
        // A soundtrack and a continued clip have been read again for the MP4.
        take.shots.iter().take(1).try_for_each(|shot| self.check_files_unchanged(shot))?;
        match (video, manifest) {
            (Some(video), Some(manifest)) => Ok(vec![manifest.commit(video)?]),
            (Some(video), None) => Ok(vec![video.commit()?]),
            (None, _) => {
                if let Some(manifest) = manifest {
                    manifest.enter_latents()?;
                }
                Ok(take.files()?.into_iter().map(|file| file.path).collect())
            }
        }
    }

    pub(super) fn check_files_unchanged(&self, shot: &Shot) -> Result {
        shot.options.paths.iter().try_for_each(|path| self.pipeline.stamps.check_unchanged(path))
    }

    /// Its own program decodes it too.
    fn make_single_shot(&mut self, take: &Take, about: &About, movie: &mut Movie) -> Result {
        let shot = &take.shots[0];
        let latents = self.starting_latents(shot, About { passes_done: shot.first_pass, ..about.clone() })?;
        movie.begin_scene(&take.scenes[0].frames);
        let (state, final_latents) = (shot.state().path.clone(), self.begin_latents(take, 0)?);
        let mut outputs = ShotOutputs { latents, state, final_latents, movie: Some(movie), previewer: None };
        outputs.save_if_sampled()?;
        take.scope(0).map(|scope| self.sample(take, shot, scope, None, &mut outputs)).transpose()?;
        let latents = outputs.latents;
        if movie.has_dump() {
            movie.dump_latents(&latents.to_bytes())?;
        }
        let samples = (shot.request.audio_latents() * AUDIO_HOP_SAMPLES) as usize;
        take.destinations.video.iter().try_for_each(|_| movie.end_window(0..samples))
    }

    /// Decoding comes last, since it is the one part that a killed run has to do again.
    fn make_scenes(&mut self, take: &Take, about: &About, movie: &mut Movie) -> Result {
        let mut reels = Vec::new();
        for (index, scene) in take.scenes.iter().enumerate() {
            let reel = self.sample_scene(take, scene, movie)?;
            if let Some(file) = self.begin_latents(take, index)? {
                reel.write(file, &about.starting_at(scene.frames.start))?;
            }
            reels.push(reel);
        }
        if take.destinations.video.is_none() {
            return Ok(());
        }
        if let Some(clip) = take.earlier.as_ref().and_then(Recording::clip) {
            movie.begin_with_clip(clip, take, self.stop(), || self.keep_alive())?;
        }
        for (scene, reel) in take.scenes.iter().zip(&reels) {
            movie.begin_scene(&scene.frames);
            frame_segments(take.canvas, reel.shape.frames).try_for_each(|piece| piece.decode(self, reel, movie))?;
            let mut windows =
                sound_windows(&self.model().audio_vae, reel.shape.frames).filter(|_| take.decodes_sound());
            windows.try_for_each(|window| window.decode(self, reel, movie))?;
            if movie.has_dump() {
                reel.for_each_part(&mut |bytes| movie.dump_latents(bytes))?;
            }
        }
        Ok(())
    }

    fn sample_scene(&mut self, take: &Take, scene: &Scene, movie: &mut Movie) -> Result<Reel> {
        let earlier = take.earlier.as_ref().and_then(Recording::latents).filter(|_| scene.shots.start == 0);
        let mut reel = earlier.map(|file| Reel::new(file.clone()));
        for index in scene.shots.clone() {
            let (shot, count, scope) = (&take.shots[index], take.shots.len(), take.scope(index));
            if take.is_film {
                let (number, place, is_made) = (index + 1, shot.options.place.as_deref(), shot.is_sampled());
                emit(PipelineEvent::ShotBegan { number, count, place, seed: shot.seed, is_made });
            }
            if let Some(scope) = scope {
                let latents = self.starting_latents(shot, self.pipeline.about_shot(take, index)?)?;
                let (state, movie) = (shot.state().path.clone(), (index + 1 == count).then_some(&mut *movie));
                let mut outputs = ShotOutputs { latents, state, final_latents: None, movie, previewer: None };
                self.sample(take, shot, scope, reel.as_ref(), &mut outputs)?;
            }
            let file = Rc::new(self.saved_state(shot, shot.request.schedule.passes())?);
            match &mut reel {
                Some(reel) => reel.append(file),
                None => reel = Some(Reel::new(file)),
            }
        }
        Ok(reel.expect("a scene has a shot, or else is the latents that are decoded"))
    }

    /// Runs a shot's own program, after any that its edit needs. `scene` is what the shot continues.
    fn sample(
        &mut self,
        take: &Take,
        shot: &Shot,
        scope: Scope,
        scene: Option<&Reel>,
        outputs: &mut ShotOutputs,
    ) -> Result {
        let (request, mut inputs) = (&shot.request, Inputs::new());
        self.mention_numerics(shot);
        outputs.previewer = self.start_previews(take, shot)?;
        let mut noise = (scope != Scope::Decode).then(|| Noise::draw(&self.model().transformer, request, shot.seed));
        if let Some(noise) = &mut noise {
            if let Some(edit) = shot.edit.as_ref().filter(|_| !shot.is_sampled()) {
                let given = edit.given_rows(self, request, scene).map_err(|error| shot.blame(error))?;
                inputs = edit.start_from(given, &mut noise.latents, request);
            }
            inputs.extend(shot.load_inputs(self.stop())?.into_iter().chain(noise.to_inputs()));
            self.check_files_unchanged(shot).map_err(|error| shot.blame(error))?;
        }
        inputs.extend(outputs.latents.to_inputs());
        let traced = self.trace_shot(shot, scope)?;
        noise.map(|noise| self.spool_pass_noise(shot, noise)).transpose()?;
        self.run(&traced, inputs, outputs)?;
        outputs.previewer.take().into_iter().for_each(|previewer| previewer.finish(self.colours.as_mut()));
        Ok(())
    }

    fn start_previews(&mut self, take: &Take, shot: &Shot) -> Result<Option<Previewer>> {
        if shot.is_sampled() || !self.pipeline.has_previews() {
            return Ok(None);
        }
        if self.colours.is_none() && !self.model().variant.has_light_preview {
            self.colours = Some(Colours::cached_or_fitted(self, self.pipeline.takes[0].canvas)?);
        }
        let name = take.destinations.preview_name()?;
        if let Some(name) = &name {
            self.pipeline.file_uses.check_again(name)?;
        }
        let path = name.and_then(|name| name.real_path());
        Ok(Some(Previewer::start(self.model(), &shot.request, self.colours.as_ref(), path)))
    }

    /// A resumed shot draws the noise of its earlier passes too, so that the later ones get the same.
    fn spool_pass_noise(&self, shot: &Shot, mut noise: Noise) -> Result {
        let schedule = &shot.request.schedule;
        let mut writers = Modality::BOTH.map(|modality| self.spool.writer(Spooled::own(Item::PassNoise(modality))));
        for _ in (0..schedule.passes()).filter(|&pass| schedule.renoises(pass) && schedule.renoises(shot.first_pass)) {
            self.pipeline.signals.check()?;
            for (writer, rows) in writers.iter_mut().zip(noise.of_next_pass()) {
                writer.write(bytemuck::cast_slice(&rows))?;
            }
        }
        Ok(())
    }

    /// They are empty if the shot starts from noise.
    fn starting_latents(&self, shot: &Shot, about: About) -> Result<Latents> {
        let (passes_done, passes) = (about.passes_done, about.passes);
        let mut latents = Latents::new(LatentShape::new(self.model(), &shot.request), about);
        // The state is read a second time, because a batch could not keep those of all its takes in memory.
        if passes_done > 0 {
            latents.load(self.saved_state(shot, passes_done)?)?;
            emit(PipelineEvent::Resuming { passes_done, passes, state: &shot.state().path });
        }
        Ok(latents)
    }

    fn saved_state(&self, shot: &Shot, passes_done: u32) -> Result<LatentFile> {
        let saved = shot.state().load(self.model(), &shot.request)?;
        saved.filter(|saved| saved.about.passes_done == passes_done).ok_or_else(|| {
            Error::bad_file(&shot.state().path, "it changed after the run began").remedy("run the command again")
        })
    }

    fn begin_latents(&self, take: &Take, scene: usize) -> Result<Option<PendingFile>> {
        let Some(file) = take.latents_file(scene) else { return Ok(None) };
        let name = take.destinations.name_of(&file)?;
        if !file.is_numbered {
            self.pipeline.file_uses.check_again(&name)?;
        }
        name.begin().map(Some)
    }
}
