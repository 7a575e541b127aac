//! The words for events from resolving, resuming and running takes.

use super::progress;
use crate::cli::terminal::{say, say_event, say_in_detail};
use crate::engine::Machine;
use crate::error::Error;
use crate::events::{JobEvent, LastSeen};
use crate::request::Take;
use h3run_plan::{Bytes, FRAMES_PER_SECOND, Request};
use serde_json::json;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

static IS_FRESH: AtomicBool = AtomicBool::new(false);

/// Notes `--fresh`, with which the advice on how to resume differs.
pub fn set_is_fresh(is_fresh: bool) {
    IS_FRESH.store(is_fresh, Relaxed);
}

fn with_colon(place: Option<&str>) -> String {
    place.map(|place| format!("{place}: ")).unwrap_or_default()
}

pub fn tell(event: JobEvent) {
    use JobEvent::*;
    say(match event {
        StageAdvanced(now) => return progress::show(now),
        StageEnded { stage, took } => return progress::end(stage, took),

        PromptsCached { prompts, tables } => {
            return say_in_detail(format_args!("From the cache: prompt embeddings {prompts}, AdaLN tables {tables}"));
        }

        FramesRoundedUp { asked, frames } => {
            format!("note: H3 makes 17n + 5 frames, at least 22, so {asked} is rounded up to {frames}")
        }
        UntrainedLength { frames } => {
            format!(
                "warning: H3 was trained on clips of 4 to 15 s, so {:.1} s may look or sound worse",
                seconds(frames)
            )
        }
        StartsFromSigmas { sigmas: [video, audio] } => format!(
            "note: the source starts at sigma {video:.2} for the picture and {audio:.2} for the sound, where 1 is pure \
             noise"
        ),
        SourceIgnored { path } => format!(
            "warning: at this --strength all of {} is redone from noise; lower it to leave some of the source",
            path.display()
        ),
        NotInLatents { path } => format!(
            "note: saved latents hold only what the model makes, so {} itself goes into the MP4 alone",
            path.display()
        ),
        GpuUnusable { reason } => format!("warning: {reason}, so only a small model can run, on the CPU"),
        CublasLtOutdated { warning } => format!("warning: {warning}"),
        QuantisingIgnoredOnCpu => {
            "note: the CPU computes in f32, so the 8-bit or 4-bit arithmetic that was asked for is not used".into()
        }
        PresetReduced { left_out, instead, reason } => {
            format!("note: {reason}, so the preset leaves out {left_out} and uses {instead}")
        }
        TooShortForSol { rows, min_rows } => {
            format!("note: {rows} rows are fewer than --sol-min-rows {min_rows}, so attention stays dense")
        }
        EveryPassIsExact => "note: --exact-passes covers every pass, so attention stays dense".into(),
        OwnSparsityInExactPasses => {
            "note: FastH3 was trained with its sparse attention, and uses it in the exact passes too".into()
        }
        NoPassIsSkipped { passes, exact_passes } => format!(
            "note: --full-every skips nothing here: of {passes} passes, the {exact_passes} exact ones, the next and \
             the last always run"
        ),
        ExactPassesUnused => "note: --exact-passes changes nothing without --full-every or Sol-Attn".into(),
        SkippingFewSteps { passes } => format!(
            "warning: with a few-step model, or as few as {passes} passes, skipping some changes the video and the \
             sound a lot; --full-every 1 skips none"
        ),
        LatentsUnfinished { passes_done, passes } => {
            format!(
                "warning: these latents have had {passes_done} of their {passes} passes, so the video will be noisy"
            )
        }
        ModelPathRemembered { path } => format!("note: taking --model-path {}, as when sampling", path.display()),
        SoundtrackRemembered { path } => format!("note: taking --soundtrack {}, as when sampling", path.display()),
        SoundtrackUnknown { name } => format!(
            "warning: an earlier h3run sampled these latents to {name:?} and did not save where that is, so the video \
             gets the model's version of it; give --soundtrack for the original"
        ),

        WaitingForOtherRun { state } => {
            format!("note: another run is using {}, so this one waits until that has ended", state.display())
        }
        EarlierRunKilled { last_seen: None } => "warning: the last run here was killed.".into(),
        EarlierRunKilled {
            last_seen: Some(LastSeen { stage, progress, plan, available_at_start_bytes, available_bytes }),
        } => format!(
            "warning: the last run here was killed in the {stage} stage ({progress}). Its plan was {plan}. Available \
             memory was {} when it began, and {} when last seen.",
            Bytes(available_at_start_bytes),
            Bytes(available_bytes)
        ),
        OtherStatesFound { first, count } => format!(
            "note: {} is the state of another request, device or set of weights{}; it is not used",
            first.display(),
            if count > 1 { format!(", like {} more", count - 1) } else { String::new() }
        ),
        StateDamaged { problem, moved_to } => format!(
            "warning: the saved state is damaged ({problem}), so it is set aside as {} and the take starts over",
            moved_to.display()
        ),
        TakeAlreadyMade { path } => {
            format!("note: an earlier run of this batch made {}; --fresh makes it again", path.display())
        }

        ArenaShared { takes, forecast } => format!("{takes} takes share one arena. Memory forecast: {forecast}"),
        PartBegan { flags, forecast, numerics } => {
            let flags = if flags.is_empty() { "no LoRA, preset or quality" } else { flags };
            say(format_args!("Next come the lines with {flags}. Memory forecast: {forecast}"));
            format!("Arithmetic: {numerics}")
        }
        SheetWritten { path } => format!("Also written: --sheet {}", path.display()),
        BudgetFell { budget, forecast } => {
            format!("note: there is now only {budget}, so fewer layers are resident: {forecast}")
        }
        AllocationRefused { refused_bytes, next_bytes } => format!(
            "warning: an arena of {} could not be allocated, so h3run tries {}, with fewer resident layers",
            Bytes(refused_bytes),
            Bytes(next_bytes)
        ),
        GraceExpired { cause } => exit_though_stuck(cause),

        TakeBegan { number, count, place, seed } => {
            let line = match place {
                None if count == 1 => format!("Seed: {seed}"),
                _ => format!("Take {number} of {count}: {}seed {seed}", with_colon(place)),
            };
            return say_event(
                "take",
                json!({ "number": number, "count": count, "place": place, "seed": seed }),
                Some(line),
            );
        }
        ShotBegan { number, count, place, seed, is_made } => {
            let earlier = if is_made { ", made by an earlier run" } else { "" };
            let line = format!("Shot {number} of {count}: {}seed {seed}{earlier}", with_colon(place));
            let fields = json!({ "number": number, "count": count, "place": place, "seed": seed, "is_made": is_made });
            return say_event("shot", fields, Some(line));
        }
        Previewed { passes_done, passes, path, size, scaled } => {
            let fields =
                json!({ "passes_done": passes_done, "passes": passes, "path": path.map(Path::to_string_lossy) });
            say_event("preview", fields, None);
            return progress::preview(size, scaled, passes_done == passes);
        }
        FirstFrame { .. } => return,
        PreviewFailed { problem } => format!("warning: the run goes on without its preview: {problem}"),
        Skipped { problem } => format!("error: {problem} (skipped)"),
        WeightsDiffer { flag, name } => format!(
            "warning: the weights of --{flag} differ from those that the video of --like was made with, such as {}",
            name.escape_debug()
        ),
        InputDiffers { flag, path } => {
            format!("warning: {} differs from the --{flag} that the video was made with", path.display())
        }
        InputsUnexplained { names } => format!(
            "warning: the video was made from {}, but its older tags do not say how; add --image, --last-image or the \
             references to use them",
            names.join(" and ").escape_debug()
        ),
        SoundAddedLater { video, name } => format!(
            "warning: {} got the sound of {} only when it was decoded, so this video will not have it; add \
             --save-latents, and then use `h3run decode --soundtrack`",
            video.display(),
            name.escape_debug()
        ),
        NodeNotFollowed { node, problem } => format!("warning: ComfyUI's node {node}: {problem}"),
        NoiseDiffersFromComfyUi => {
            "note: ComfyUI draws other noise for the sound, so the same seed will not give the very same video".into()
        }
        StepsAreNotPasses { steps } => format!(
            "warning: --steps {steps} is {} DiT passes, and this model was trained for {steps}; give --passes {steps}",
            steps - 1
        ),
        SideFileNumbered { flag, path } => format!("Also written: {flag} {}", path.display()),
        OutsideWindows { flag, path } => {
            format!("note: {flag} {} lies outside the part that is redone, so it is not used", path.display())
        }
        ShotPlaced { number, place, frames } => {
            let [start, end] = frames.map(seconds);
            let clock = |seconds: f64| format!("{}:{:06.3}", seconds as u32 / 60, seconds % 60.0);
            let line = format!("Shot {number} runs from {} to {}", clock(start), clock(end));
            let fields = json!({ "number": number, "place": place, "start_seconds": start, "end_seconds": end });
            return say_event("chapter", fields, Some(line));
        }
        SettingsInherited { source, settings } => format!("From {}: {settings}", source.display()),
        ShotsKept { folder } => format!(
            "note: {} keeps each shot and an index of them, so that a change redoes only what follows from it; delete \
             it when the film is final",
            folder.display()
        ),
        OtherNumerics { numerics } => format!("Arithmetic: {numerics}"),
        Resuming { passes_done, passes, state } => {
            format!("Resuming after pass {passes_done} of {passes}, from {}; --fresh starts over", state.display())
        }
        StateKept { state } => {
            let way = if IS_FRESH.load(Relaxed) { "without --fresh, this command" } else { "the same command" };
            format!("The state is kept in {}; {way} goes on from there.", state.display())
        }
    });
}

/// Ends a process that still runs after the watchdog has stopped its job. It may be stuck on a frozen terminal, so
/// another thread tries to give the reason.
fn exit_though_stuck(cause: &Error) -> ! {
    let line = format!("error: {cause}");
    _ = std::thread::Builder::new().spawn(move || say(line));
    std::thread::sleep(Duration::from_millis(500));
    // Unlike `std::process::exit`, this flushes nothing and runs no handler, so it cannot block.
    signal_hook::low_level::exit(cause.kind().exit_status().into())
}

/// A take in one line. `request` is that of one of its shots.
pub fn describe(take: &Take, request: &Request, machine: &Machine) -> String {
    let Request { width, height, frames, tokens, schedule, .. } = request;
    let counted = |count: u32, one: &str, many: &str| format!("{count} {}", if count == 1 { one } else { many });
    let (total, shots) = (take.timeline.frames(), counted(take.shots.len() as u32, "shot", "shots"));
    let whole = match (take.timeline.is_film, &take.timeline.earlier) {
        (true, _) => format!(", in a film of {shots} and {total} frames ({:.2} s)", seconds(total)),
        (false, Some(_)) => format!(", to end a video of {total} frames ({:.2} s)", seconds(total)),
        (false, None) if take.timeline.splice.is_some() => {
            format!(", in {shots} to be spliced into a source of {:.2} s", seconds(total))
        }
        (false, None) => String::new(),
    };
    format!(
        "{width}x{height}, {frames} frames ({:.2} s), {}, {} over {} rows, on {machine}{whole}",
        seconds(*frames),
        counted(*tokens, "token", "tokens"),
        counted(schedule.passes(), "DiT pass", "DiT passes"),
        request.rows(),
    )
}

pub fn seconds(frames: u32) -> f64 {
    f64::from(frames) / f64::from(FRAMES_PER_SECOND)
}
