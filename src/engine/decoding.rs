//! Resolves `h3run decode`: one take with no shot, which begins and ends with a file of latents.

use super::arithmetic;
use super::checkpoints::OpenCheckpoint;
use super::holdings::Holdings;
use super::machine::decoder_parameters;
use super::resolve::{check_channels, file_uses};
use super::resolved::{Control, Resolved};
use crate::error::{Error, Result};
use crate::events::{JobEvent, emit};
use crate::job::planner::Planner;
use crate::job::{PerDit, Planners, TokenLimits};
use crate::media::{Fit, Soundtrack};
use crate::request::edit::Recording;
use crate::request::settings::values::MusicChoice;
use crate::request::{DrawnSeeds, Music, Scene, SoundChoice, Submission, Take, Timeline, format_of, output_paths};
use crate::store::destinations::{Destinations, NamedFile, Numbers};
use crate::store::latents::{About, LatentFile, LatentShape};
use crate::weights::{Checkpoint, DecoderChoice, WeightOptions};
use h3run_plan::Target;
use std::path::Path;
use std::rc::Rc;

pub fn resolve(
    holdings: &mut Holdings,
    path: &Path,
    sound: SoundChoice,
    mut submission: Submission,
    control: Control,
) -> Result<Resolved> {
    if submission.settings.run.plan.is_some() {
        return Err(Error::bad_input("decoding is planned at start").at("--plan").remedy("leave the flag out"));
    }
    if let Some(flag) = arithmetic::sol_flag(&submission.settings.run.lossy) {
        return Err(Error::bad_input("decoding does not run the DiT").at(flag).remedy("leave the flag out"));
    }
    let (device, meeting) = (submission.ranks.device(&submission.settings.run)?, submission.ranks.meeting()?);
    let file = LatentFile::open(path)?;
    format_of(file.shape.canvas).check()?;
    let About { passes_done, passes, no_metadata, .. } = file.about;
    if passes_done < passes {
        emit(JobEvent::LatentsUnfinished { passes_done, passes });
    }
    submission.settings.run.preferences.no_metadata |= no_metadata;
    submission.weights = with_remembered_decoders(submission.weights, &file.about);
    submission.inputs.push(NamedFile { source: "the latents".into(), path: path.into() });
    let timeline = Rc::new(timeline_of(file, sound, submission.settings.takes.music.as_ref())?);
    if let Some(soundtrack) = &timeline.soundtrack {
        submission.inputs.push(NamedFile { source: "--soundtrack".into(), path: soundtrack.path.clone() });
    }
    let (run, ranks) = (&submission.settings.run, &submission.ranks);
    let outputs = output_paths(&submission.settings);
    outputs.check_fields()?;
    let destinations = Destinations::new(&outputs, Numbers::ALONE, 1);
    let mut file_uses = file_uses(&submission, true)?;
    file_uses.add(&destinations)?;
    destinations.check_frames()?;
    timeline.framed(run.framing)?;

    let machine = holdings.machine(device, ranks.local_rank());
    if meeting.is_some() {
        machine.check_link()?;
    }
    machine.check_software(device)?;
    arithmetic::check(&run.lossy, &machine)?;
    let checkpoint = OpenCheckpoint::new(Checkpoint::open_decoders(submission.weights.clone())?);
    checkpoint.weights.announce();
    check_channels(&timeline, checkpoint.model())?;
    let machine = machine.or_cpu_for(device, decoder_parameters(checkpoint.model()));
    machine.check_usable()?;
    let budget = holdings.budget(&machine)?.capped(run.preferences.memory);
    let target =
        Target { ranks: ranks.ranks(), ..arithmetic::decoding_target(&run.lossy, &machine, checkpoint.model())? };
    let each = PerDit { first: Planner::new(checkpoint.model(), target, budget).into(), second: None };
    let take =
        Take { place: None, numbers: Numbers::ALONE, is_seed_random: false, timeline, shots: Vec::new(), destinations };
    Ok(Resolved {
        submission,
        takes: vec![take],
        machine,
        checkpoints: PerDit { first: checkpoint, second: None },
        planners: Planners { each, token_limits: TokenLimits::default() },
        control,
        meeting,
        file_uses,
        drawn_seeds: DrawnSeeds::default(),
        skipped: Vec::new(),
        later_parts: Vec::new(),
    })
}

fn timeline_of(file: LatentFile, sound: SoundChoice, music: Option<&MusicChoice>) -> Result<Timeline> {
    let LatentShape { canvas, frames, .. } = file.shape;
    let (soundtrack, soundtrack_first_frame) = match sound.soundtrack_for(&file)? {
        Some((path, first_frame)) => (
            Some(Soundtrack::probe(&path, first_frame + frames).map_err(|error| error.at("--soundtrack"))?),
            first_frame,
        ),
        None => (None, 0),
    };
    let music = match music {
        Some(MusicChoice { path, gain }) => {
            Some(Music { track: Soundtrack::probe(path, frames).map_err(|error| error.at("--music"))?, gain: *gain })
        }
        None => None,
    };
    let (earlier, scenes) = (Some(Recording::Latents(file.into())), vec![Scene { shots: 0..0, frames: 0..frames }]);
    let (fit, setups) = (Fit::default(), Vec::new());
    Ok(Timeline {
        canvas,
        earlier,
        fit,
        setups,
        scenes,
        soundtrack,
        soundtrack_first_frame,
        music,
        splice: None,
        source_shots: Vec::new(),
        earlier_shots: Vec::new(),
        is_film: false,
    })
}

/// Unless `--model-path` is given, the decoders are those that sampling was given.
fn with_remembered_decoders(weights: WeightOptions, about: &About) -> WeightOptions {
    if weights.model_path.is_some() {
        return weights;
    }
    let [model_path, vae, audio_vae] = about.decoders();
    if let Some(path) = &model_path {
        emit(JobEvent::ModelPathRemembered { path });
    }
    // The other decoders can do without a VAE that has been moved since.
    let vae = weights.vae.or(vae.filter(|path| weights.decoder == DecoderChoice::Full || path.exists()));
    WeightOptions { model_path, vae, audio_vae: weights.audio_vae.or(audio_vae), ..weights }
}
