//! What a take's MP4 and its latents say about how they were made. It is enough to make them again.

use super::edit::Recording;
use super::output::{About, SavedSoundtrack, last_name};
use super::resolve::Pipeline;
use super::resume::{FileRecord, WeightRecords};
use super::segments::frame_segments;
use super::shot::Shot;
use super::take::Take;
use crate::error::Result;
use crate::events::{PipelineEvent, emit};
use h3run_plan::Numerics;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use std::collections::BTreeSet;

impl Pipeline {
    /// For a finished take. A film's tags give its first shot's settings, and then each shot's in `shots`.
    pub(super) fn about_take(&self, take: &Take) -> Result<About> {
        let Some(last) = take.shots.last() else { return self.about_decoding(take) };
        let shots = take.shots.iter().filter(|_| take.is_film).map(|shot| self.shot_settings(shot, true));
        let mut settings = self.settings(&take.shots[0])?;
        settings.extend(given_fields(json!({
            "num_frames": take.frames(),
            "continue": take.earlier.as_ref().map(|earlier| last_name(earlier.path())),
            "soundtrack": take.soundtrack.as_ref().map(|soundtrack| last_name(&soundtrack.path)),
            "shots": shots.collect::<Result<Vec<_>>>()?,
            "weights": self.weights_of(take.shots.iter()),
        })));
        let (passes_done, settings) = (last.request.schedule.passes(), Value::Object(settings).to_string());
        let (soundtrack, of_last) = (self.saved_soundtrack(take, 0)?, self.about_shot(take, take.shots.len() - 1)?);
        Ok(About { passes_done, prompt: take.prompt(), settings, soundtrack, ..of_last })
    }

    pub(super) fn about_shot(&self, take: &Take, index: usize) -> Result<About> {
        let shot = &take.shots[index];
        let mut about = About {
            fingerprint: shot.state().fingerprint.clone(),
            passes_done: shot.first_pass,
            passes: shot.request.schedule.passes(),
            prompt: shot.options.prompt.clone().unwrap_or_default(),
            settings: Value::Object(self.settings(shot)?).to_string(),
            soundtrack: self.saved_soundtrack(take, take.first_frame_of(index))?,
            no_metadata: !self.options.has_metadata,
            ..About::default()
        };
        about.set_decoders(&self.decoder_paths);
        Ok(about)
    }

    fn saved_soundtrack(&self, take: &Take, first_frame: u32) -> Result<Option<SavedSoundtrack>> {
        let Some(soundtrack) = &take.soundtrack else { return Ok(None) };
        let path = std::path::absolute(&soundtrack.path).ok().filter(|path| path.to_str().is_some());
        Ok(Some(SavedSoundtrack { file: self.stamps.record(&soundtrack.path)?, path, first_frame }))
    }

    /// For `--like`: warns of each part of the weights that is not what the earlier video was made with.
    pub(super) fn compare_weights(&self) {
        let used = self.weights_of(self.shots());
        for (flag, expected) in &self.expected_weights {
            let is_used = |file: &&FileRecord| used.get(flag).into_iter().flatten().any(|own| own.matches(file));
            if let Some(file) = expected.iter().find(|file| !is_used(file)).filter(|_| used.contains_key(flag)) {
                emit(PipelineEvent::WeightsDiffer { flag, name: &file.name });
            }
        }
    }

    pub(super) fn weights_of<'a>(&self, shots: impl Iterator<Item = &'a Shot>) -> WeightRecords {
        let (kinds, mut all) = (BTreeSet::from_iter(shots.map(Shot::kind)), WeightRecords::new());
        for (flag, files) in kinds.iter().flat_map(|kind| &self.weight_stamps[kind].records) {
            all.entry(flag.clone()).or_default().extend(files.iter().cloned());
        }
        all
    }

    fn about_decoding(&self, take: &Take) -> Result<About> {
        let file = take.earlier.as_ref().and_then(Recording::latents);
        let mut about = file.map(|file| file.about.clone()).unwrap_or_default();
        for piece in frame_segments(take.canvas, take.frames()).take(1) {
            let outline = &self.needs(&piece.request, piece.scope).outline;
            about.set_decoder_tags(Numerics::of_decoder(&self.model().variant, outline).tags());
        }
        if let Some(soundtrack) = &take.soundtrack {
            note_new_soundtrack(&mut about, self.stamps.record(&soundtrack.path)?);
        }
        Ok(about)
    }

    /// About the device, the weights, the arithmetic and the shot.
    fn settings(&self, shot: &Shot) -> Result<Map<String, Value>> {
        let own = json!({
            "version": 1, "h3run": env!("CARGO_PKG_VERSION"), "device": self.machine.tag(),
            "lossy": self.numerics(shot).tags(), "weights": self.weights_of([shot].into_iter()),
        });
        let of_run = given_fields(own).chain(given_fields(self.run_tags.clone().into()));
        // The description cannot hold a NUL, so such a prompt is given exactly among the flags.
        let has_nul = shot.options.prompt.as_ref().is_some_and(|prompt| prompt.contains('\0'));
        Ok(of_run.chain(self.shot_settings(shot, has_nul)?).collect())
    }

    /// Its flags are those that were given, and then the seed and the size as they were resolved.
    fn shot_settings(&self, shot: &Shot, with_prompt: bool) -> Result<Map<String, Value>> {
        let (options, request, mut settings) = (&shot.options, &shot.request, shot.settings());
        let resolved =
            [("width", request.width.into()), ("height", request.height.into()), ("num-frames", request.frames.into())];
        let resolved =
            [("seed", shot.seed)].into_iter().chain(resolved).map(|(name, value)| format!("--{name}={value}"));
        let prompt = options.prompt.iter().filter(|_| with_prompt).map(|prompt| format!("--prompt={prompt}"));
        let files = options.paths.iter().map(|path| self.stamps.record(path)).collect::<Result<Vec<_>>>()?;
        // The flags give only a file's last name, so two files of one name can be told apart only by their order.
        let has_namesakes = files.iter().any(|file| files.iter().any(|other| other.name == file.name && other != file));
        let [video_shift, audio_shift] = shot.shifts;
        settings.extend(given_fields(json!({
            "flags": Vec::from_iter(options.flags.iter().cloned().chain(resolved).chain(prompt)),
            "files": BTreeSet::from_iter(&files), "files_in_order": has_namesakes.then_some(&files),
            "aspect": options.size.aspect, "is_shape_default": options.size.is_shape_default().then_some(true),
            "video_shift": video_shift, "audio_shift": audio_shift,
        })));
        Ok(settings)
    }
}

/// Decoding may be given a sound that the latents were not made to.
fn note_new_soundtrack(about: &mut About, sound: FileRecord) {
    let mut settings = about.parsed_settings();
    let files = settings.get("files").and_then(|files| Vec::<FileRecord>::deserialize(files).ok()).unwrap_or_default();
    if !(settings.contains_key("soundtrack") && files.iter().any(|file| file.matches(&sound))) {
        settings.extend(given_fields(json!({ "soundtrack": sound.name, "decoded_with_soundtrack": sound })));
        about.set_settings(settings);
    }
}

/// An object's fields, without those that are null or empty.
fn given_fields(object: Value) -> impl Iterator<Item = (String, Value)> {
    let fields = if let Value::Object(fields) = object { fields } else { Map::new() };
    fields.into_iter().filter(|(_, value)| !value.is_null() && value.as_array().is_none_or(|list| !list.is_empty()))
}
