//! The order of a job's steps. It is written here and nowhere else.

use super::planners::Planners;
use super::prompts::SharedPrompts;
use super::segments::{Piece, frame_segments, sound_windows};
use super::step::Step;
use crate::output::preview::fitting_request;
use crate::request::edit::{Given, Rescaled, Splice};
use crate::request::{Shot, Take};
use h3run_plan::{AUDIO_HOP_SAMPLES, Phase, Ranks, Scope};

/// A take, and how far earlier runs have got with it.
#[derive(Clone)]
pub struct TakeStart {
    pub take: Take,
    /// For each shot, the passes that are already saved.
    pub first_passes: Vec<u32>,
}

/// Lists this rank's steps. A follower's list lacks the programs that the leader runs alone.
pub fn steps(takes: &[TakeStart], planners: &Planners, has_previews: bool) -> Vec<Step> {
    let (model, ranks, mut steps) = (planners.model(), planners.ranks(), Vec::new());
    let prompts = SharedPrompts::new(takes.iter().flat_map(TakeStart::shots_to_run));
    steps.extend(prompts.programs(planners).into_iter().map(Step::EncodePrompts));
    if has_previews && !model.variant.has_light_preview && takes.iter().any(TakeStart::has_passes_left) {
        let request = fitting_request(takes[0].take.timeline.canvas);
        steps.push(Step::FitColours(planners.program(request, Scope::DecodeAlone)));
    }

    for (index, start @ TakeStart { take, first_passes }) in takes.iter().enumerate() {
        let (timeline, paths) = (&take.timeline, &take.destinations.paths);
        let decodes_at_once = decodes_with_sampling(take, ranks) && start.has_passes_left();
        let announces_shots = timeline.is_film || take.shots.len() > 1;
        let splices_latents = matches!(timeline.splice, Some(Splice::Latents(_)));
        steps.push(Step::BeginTake { take: index, tags_each_shot: timeline.is_film });

        for (scene, shots) in timeline.scenes.iter().map(|scene| scene.shots.clone()).enumerate() {
            for shot in shots {
                let (own, first_pass, is_sampled) = (&take.shots[shot], first_passes[shot], start.is_sampled(shot));
                if announces_shots {
                    steps.push(Step::AnnounceShot { shot });
                }
                if first_pass > 0 && !(announces_shots && is_sampled) {
                    steps.push(Step::AnnounceResuming { shot });
                }
                for phase in own.phases() {
                    let schedule = &phase.request.schedule;
                    let (has_passes_left, is_final) =
                        (first_pass < schedule.own_passes().end, schedule.phase() == Phase::Final);
                    if has_passes_left {
                        steps.extend(steps_before_sampling(start, shot, &phase, planners));
                    }
                    if has_passes_left || (is_final && start.runs_sampler(shot)) {
                        let (decodes, phase) = (decodes_at_once && is_final, schedule.phase());
                        let scope = Scope::Sample { first_pass, decodes, shared: prompts.place_of(own) };
                        let feeds_movie = is_final && shot + 1 == take.shots.len();
                        let program = planners.sampling(own, phase, scope);
                        steps.push(Step::Sample { shot, phase, scene, program, feeds_movie });
                    }
                }
                if !decodes_at_once || paths.dump.is_some() {
                    steps.push(Step::JoinShot { shot, scene });
                }
            }
            if paths.latents.is_some() && !splices_latents {
                steps.push(Step::SaveLatents { scene });
            }
        }
        if splices_latents {
            steps.push(Step::SpliceLatents);
            if paths.latents.is_some() {
                steps.push(Step::SaveLatents { scene: 0 });
            }
        }

        // Decoding comes last, since it is the one part that a killed run has to do again.
        if paths.video.is_some() {
            if timeline.earlier_clip().is_some() {
                steps.push(Step::CopyClip);
            }
            for (scene, frames) in timeline.reels().iter().map(|frames| frames.len() as u32).enumerate() {
                steps.push(Step::BeginScene { scene });
                if decodes_at_once {
                    let samples = take.shots[0].request.audio_latents() * AUDIO_HOP_SAMPLES;
                    steps.push(Step::KeepSound { samples: 0..samples as usize });
                } else {
                    steps.extend(decoding_steps(take, scene, frames, planners));
                }
                if paths.dump.is_some() {
                    steps.push(Step::DumpLatents { scene });
                }
            }
        }
        if index + 1 == takes.len() {
            steps.push(Step::ReleaseFollowers);
        }
        if paths.video.is_some() && timeline.clip_splice().is_some() {
            steps.push(Step::SpliceFrames);
        }
        steps.push(Step::FinishTake { keeps_states: timeline.is_film });
    }
    steps.retain(|step| step.program().is_none_or(|program| program.runs_on_this_rank()));
    steps
}

/// The steps that turn what one phase of a shot is given into latents of its size. `own` is the shot in that phase.
fn steps_before_sampling(start: &TakeStart, shot: usize, own: &Shot, planners: &Planners) -> Vec<Step> {
    let (phase, mut steps) = (own.request.schedule.phase(), Vec::new());
    if let Some(Rescaled { given, canvas, frames }) = own.rescaled() {
        let first = if given == Given::Past { start.take.timeline.first_latent_in_scene(shot) } else { 0 };
        for Piece { program, modality, latents } in frame_segments(planners, canvas, frames) {
            let piece = Piece { program, modality, latents: first + latents.start..first + latents.end };
            steps.push(Step::Rescale { shot, phase, piece });
        }
    }
    if let Some(encoding) = own.encoding() {
        steps.push(Step::EncodeMedia { shot, phase, program: planners.program(encoding, Scope::Encode) });
    }
    // Once a pass has followed the upscaler, the saved state holds what came of an enlarged draft.
    let draft_passes = own.request.schedule.draft_passes();
    if let Some((request, scope)) = own.enlarging()
        && (draft_passes == 0 || start.first_passes[shot] <= draft_passes)
    {
        steps.push(Step::Enlarge { shot, program: planners.program(request, scope) });
    }
    steps
}

/// The steps that decode as much of a scene as the take has a use for. A dump has a use for all of it.
fn decoding_steps(take: &Take, scene: usize, frames: u32, planners: &Planners) -> Vec<Step> {
    let (timeline, has_dump, mut steps) = (&take.timeline, take.destinations.paths.dump.is_some(), Vec::new());
    let splice = timeline.clip_splice();
    // Followers help to decode frames, and do not know of a dump.
    if splice.is_none_or(|splice| splice.redoes_picture) || has_dump || planners.ranks() != Ranks::ONE {
        for piece in frame_segments(planners, timeline.canvas, frames) {
            steps.push(Step::Decode { scene, piece });
            if splice.is_some() {
                steps.push(Step::SpliceFrames);
            }
        }
    }
    if (timeline.soundtrack.is_none() && splice.is_none_or(|splice| splice.redoes_sound)) || has_dump {
        for (piece, samples) in sound_windows(planners, timeline.canvas, frames) {
            steps.extend([Step::Decode { scene, piece }, Step::KeepSound { samples }]);
        }
    }
    steps
}

/// Whether one program both samples and decodes the take, so that one baked plan or envelope covers all of it.
///
/// Latents that are to be saved must be written between the two. Only the leader knows of that, so several ranks
/// always use two programs.
fn decodes_with_sampling(Take { timeline, shots, destinations, .. }: &Take, ranks: Ranks) -> bool {
    let is_one_shot = shots.len() == 1 && !timeline.is_film && timeline.earlier.is_none() && timeline.splice.is_none();
    is_one_shot && destinations.paths.video.is_some() && destinations.paths.latents.is_none() && ranks == Ranks::ONE
}

/// The scope of a shot's program, if its take were made alone and from the start.
pub fn whole_scope(take: &Take, ranks: Ranks) -> Scope {
    Scope::Sample { first_pass: 0, decodes: decodes_with_sampling(take, ranks), shared: None }
}

impl TakeStart {
    pub fn from_scratch(take: &Take) -> Self {
        Self { take: take.clone(), first_passes: vec![0; take.shots.len()] }
    }

    pub fn is_sampled(&self, shot: usize) -> bool {
        self.first_passes[shot] == self.take.shots[shot].passes()
    }

    fn has_passes_left(&self) -> bool {
        (0..self.take.shots.len()).any(|shot| !self.is_sampled(shot))
    }

    /// Whether the shot's program runs. The last shot's runs even with no pass left, if a dump needs its embeddings.
    fn runs_sampler(&self, shot: usize) -> bool {
        !self.is_sampled(shot) || (self.take.destinations.paths.dump.is_some() && shot + 1 == self.take.shots.len())
    }

    fn shots_to_run(&self) -> impl Iterator<Item = &Shot> {
        self.take.shots.iter().enumerate().filter(|(index, _)| self.runs_sampler(*index)).map(|(_, shot)| shot)
    }
}
