//! The words and progress bars for events from finding, fetching, opening and verifying weights.

use crate::cli::terminal::{clear_bar, new_bar, say};
use crate::events::{PickReason, QkvReason, RecipeClue, ScaleDoubt, WeightsEvent};
use crate::weights::hub::LOGIN_REMEDY;
use indicatif::{DecimalBytes, HumanDuration, ProgressBar, ProgressFinish, ProgressStyle};
use std::collections::BTreeSet;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

const FETCH_TEMPLATE: &str = "{wide_bar} {decimal_bytes} of {decimal_total_bytes}, {decimal_bytes_per_sec}, {eta} left";
const HASH_TEMPLATE: &str = "Hashing {wide_bar} {decimal_bytes} of {decimal_total_bytes}, {eta} left";
/// Where stderr is not a terminal, a download gets a line of progress this often.
const FETCH_LINE_PERIOD: Duration = Duration::from_secs(30);
/// Where stderr is not a terminal, each hashed file of at least this size gets a line of progress.
const LARGE_FILE_BYTES: u64 = 256 << 20;

pub fn tell(event: WeightsEvent) {
    use WeightsEvent::*;
    match event {
        FilePicked { component, path, reason } => {
            say(format_args!("Found {component}: {} ({})", path.display(), describe_pick(reason)))
        }
        FilePassedOver { cause } => say(format_args!("warning: a file is passed over: {cause}")),
        DitOfOtherPartition { name, sign, named, needed } => {
            say(format_args!("warning: by its {sign} {name} is {named}'s DiT, and this request is for {needed}'s"))
        }
        LoraNamedForOtherPartition { name, named, needed } => {
            say(format_args!("warning: by its name {name} is for {named}, and this request uses {needed}"))
        }
        QkvLayoutChosen { is_interleaved, reason } => say(describe_qkv(is_interleaved, reason)),
        QkvLayoutIgnored => say("note: this DiT stores q, k and v apart, so --qkv-layout has no effect"),
        LoraQkvLayoutChosen { name, is_interleaved, reason } => say(describe_lora_qkv(&name, is_interleaved, reason)),
        LoraQkvLayoutIgnored { name } => {
            say(format_args!("note: LoRA {name} has no fused qkv tensor, so the order after its name has no effect"))
        }
        NotTaeh3 { path } => {
            say(format_args!("note: by its tensors {} is not TAEH3, so it is not used", path.display()))
        }
        DecoderLeftOut { cause } => {
            say(format_args!("warning: the preset leaves out its decoder, and uses the slower full one: {cause}"))
        }
        UpscalerLeftOut { cause } => say(format_args!("warning: the preset leaves out its half-size passes: {cause}")),
        FetchingPinned { url, path } => say(format_args!("Fetching {url} to {}", path.display())),
        OfficialStatisticsUsed { path } => {
            say(format_args!("note: {} has no latent statistics, so the official ones are used", path.display()))
        }
        FormatTagsDiffer { path, tensor } => say(format_args!(
            "warning: in {} the header and the layer's own tag give different formats for `{tensor}`; the header's is \
             used, as in ComfyUI",
            path.display()
        )),
        LoraScaleInDoubt { name, doubt } => say(format_args!("warning: LoRA {name}: {}", describe_doubt(doubt))),
        LoraApplied { name, tensors, modules, strength, scales, scale_source } => say(format_args!(
            "LoRA {name}: all {tensors} tensors used, in {modules} modules, at strength {strength} and effective \
             scale {}{}",
            describe_scales(&scales, strength),
            scale_source.map_or(String::new(), |source| format!(", going by its {source}"))
        )),
        TimeEmbeddingFitted { source, error } => say(format_args!(
            "Full-width AdaLN factors are projected on the pruned DiT's table, which fits the time embedding of {} with \
             a relative error of {error:.1e}",
            source.display()
        )),
        PassesTakenFromName { name, passes } => say(format_args!(
            "warning: by its name {name} is a {passes}-step model, so it gets {passes} passes; give any shifts or \
             sampler that its authors ask for, or --passes if it is no few-step model"
        )),
        ScheduleUnknown { name } => say(format_args!(
            "warning: by its name {name} may be a few-step model, and h3run does not know its schedule; give --passes, \
             and any shifts or sampler that its authors ask for"
        )),
        RecipeRecognised { name, clue, passes, shifts: [video, audio], sampler } => {
            let sampler = sampler.map_or(String::new(), |sampler| format!(" and the sampler {sampler}"));
            let clue = match clue {
                RecipeClue::FileName(file) => format!("the name {file}"),
                RecipeClue::SideFile(file) => file.into(),
                RecipeClue::OutputHeads(count) => format!("its {count} output heads"),
            };
            say(format_args!(
                "This is {name}, going by {clue}: {passes} passes with shifts {video} and {audio}{sampler}, unless \
                 flags say otherwise"
            ))
        }
        SchedulersRenoise => {
            say("The schedulers ask for `stochastic_sampling`: the sampler is renoise, unless --sampler says otherwise")
        }
        OwnSamplerOverridden { own, used } => {
            say(format_args!("note: the sampler is {used}, as --sampler says, and not this model's own, {own}"))
        }

        FetchBegan { total_bytes, folder, model_page } => {
            say(format_args!(
                "Fetching {} to {}\nUse of the model is subject to its licence: see {model_page}",
                DecimalBytes(total_bytes),
                folder.display()
            ));
            *current_bar() = Some(ByteBar::new(FETCH_TEMPLATE, total_bytes));
        }
        FetchAdvanced { bytes } => with_bar(|bar| bar.add_fetched(bytes)),
        FetchExtended { bytes } => with_bar(|bar| bar.display.inc_length(bytes)),
        WaitingForLock { path } => say(format_args!("Waiting for another download to release {}", path.display())),
        RateLimited { answer, pause } => say(format_args!("{answer}; waiting {} s, as it asks", pause.as_secs())),
        TokenRejected { answer } => say(format_args!(
            "warning: {answer}, so the token may have expired, and h3run tries without it; {LOGIN_REMEDY}"
        )),
        Refreshed { id, old_commit, new_commit } if old_commit == new_commit => {
            say(format_args!("{id} is already at its newest commit, {new_commit}"))
        }
        Refreshed { id, old_commit, new_commit } => {
            say(format_args!("{id} moved from commit {old_commit} to {new_commit}"))
        }

        HashingBegan { total_bytes } => *current_bar() = Some(ByteBar::new(HASH_TEMPLATE, total_bytes)),
        HashingAdvanced { bytes } => with_bar(|bar| bar.display.inc(bytes)),
        FileHashed { bytes } => with_bar(|bar| bar.note_hashed_file(bytes)),
        FetchEnded | HashingEnded => {
            *current_bar() = None;
            clear_bar();
        }
    }
}

fn describe_pick(reason: PickReason) -> String {
    match reason {
        PickReason::OnlyCandidate => "the only one for this request".into(),
        PickReason::ComfyDefaultAmong { candidates, flag } => {
            format!("ComfyUI's default among {candidates}; {flag} takes another")
        }
        PickReason::HasItsTensors => "by its name and its tensors".into(),
        PickReason::TensorsAlone => "by its tensors".into(),
        PickReason::ComfyDefault => "ComfyUI's default".into(),
    }
}

fn describe_qkv(is_interleaved: bool, reason: QkvReason) -> String {
    let (order, origin, other) = match is_interleaved {
        true => ("interleaved", "the official release", "stacked"),
        false => ("stacked", "ComfyUI's files", "interleaved"),
    };
    match reason {
        QkvReason::Given => format!("qkv rows: {order}, as --qkv-layout says"),
        QkvReason::GivenAgainstWeights => format!(
            "warning: qkv rows: {order}, as --qkv-layout says, but the weights look {other}; if the video is noise, \
             leave the flag out"
        ),
        QkvReason::Metadata => format!("qkv rows: {order}, as the metadata says"),
        QkvReason::Weights => format!("qkv rows: {order}, as the weights show"),
        QkvReason::Origin => {
            format!("qkv rows: {order}, as in {origin}; if the video is noise, try --qkv-layout {other}")
        }
        QkvReason::Guess => format!(
            "warning: qkv rows: {order}, as in {origin}, which is a guess, since the weights do not show their order; \
             if the file was joined from the official shards, or the video is noise, give --qkv-layout {other}"
        ),
    }
}

fn describe_lora_qkv(name: &str, is_interleaved: bool, reason: QkvReason) -> String {
    let (order, other) = if is_interleaved { ("interleaved", "stacked") } else { ("stacked", "interleaved") };
    let start = format!("LoRA {name}: qkv rows {order}");
    match reason {
        QkvReason::Given => format!("{start}, as --lora says"),
        QkvReason::GivenAgainstWeights => {
            format!("warning: {start}, as --lora says, but its weights look {other}; if in doubt, leave `:{order}` out")
        }
        QkvReason::Metadata => format!("{start}, as its metadata says"),
        QkvReason::Weights => format!("{start}, as its weights show"),
        QkvReason::Origin => format!("{start}, as in the pruned DiT that it was trained on"),
        QkvReason::Guess => format!(
            "warning: {start}, as in the official release, which is a guess, since the file does not show their order; \
             if it was trained on ComfyUI's files, write --lora FILE[:STRENGTH]:{other}"
        ),
    }
}

fn describe_doubt(doubt: ScaleDoubt) -> String {
    const REMEDY: &str = "if that is wrong, make up for it with the strength";
    match doubt {
        ScaleDoubt::AlphasDiffer { used: (source, alpha), unused: (other_source, other_alpha) } => format!(
            "its {source} gives an alpha of {alpha} and its {other_source} one of {other_alpha}, and {alpha} is used; \
             {REMEDY}"
        ),
        ScaleDoubt::OneAlphaForSeveralRanks { key, alpha } => format!(
            "its metadata has one `{key}`, {alpha}, for modules of several ranks, and it is applied to each, as in \
             diffusers; if a converter has already multiplied it in, remove that key"
        ),
        ScaleDoubt::TakenAsFolded { key, alpha } => format!(
            "its factors look converted, so the `{key}` of {alpha} in its metadata is taken as already multiplied in; \
             {REMEDY}"
        ),
        ScaleDoubt::NamesakeHasAlpha { alpha } => format!(
            "it declares no alpha, and its name begins with that of a LoRA which needs an alpha of {alpha}; if it is a \
             plain copy of that one, give it that name again"
        ),
        ScaleDoubt::SharedConfig { file } => format!(
            "the {file} beside it is not used, since the folder has several weight files; if it belongs to this one, \
             move the two into a folder of their own"
        ),
        ScaleDoubt::ConfigOutOfReach { file } => {
            format!("the Hub cannot be asked for the {file} that may give its scale; run once with the Hub in reach")
        }
    }
}

/// Lists a LoRA's scales. One that has only full differences has no branches, and is scaled by its strength alone.
fn describe_scales(scales: &[f32], strength: f32) -> String {
    let distinct = BTreeSet::from_iter(scales.iter().map(f32::to_string));
    match distinct.len() {
        0 => strength.to_string(),
        1..=4 => Vec::from_iter(distinct).join(" and "),
        count => format!("{count} values of alpha over rank"),
    }
}

/// The progress of a download or of hashing: a bar on a terminal, and occasional lines in a log. Dropping it clears
/// the bar.
struct ByteBar {
    display: ProgressBar,
    last_line: Instant,
}

/// The one bar for both fetching and hashing, which never happen at once.
fn current_bar() -> MutexGuard<'static, Option<ByteBar>> {
    static BAR: Mutex<Option<ByteBar>> = Mutex::new(None);
    BAR.lock().unwrap_or_else(PoisonError::into_inner)
}

fn with_bar(update: impl FnOnce(&mut ByteBar)) {
    if let Some(bar) = current_bar().as_mut() {
        update(bar);
    }
}

impl ByteBar {
    fn new(template: &str, total_bytes: u64) -> Self {
        let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
        let display = new_bar(total_bytes).with_style(style).with_finish(ProgressFinish::AndClear);
        Self { display, last_line: Instant::now() }
    }

    fn add_fetched(&mut self, bytes: u64) {
        self.display.inc(bytes);
        if self.display.is_hidden() && self.last_line.elapsed() >= FETCH_LINE_PERIOD {
            self.last_line = Instant::now();
            say(format_args!("Fetched {}, {} left", self.done_of_total(), HumanDuration(self.display.eta())));
        }
    }

    fn note_hashed_file(&self, bytes: u64) {
        if self.display.is_hidden() && bytes >= LARGE_FILE_BYTES {
            say(format_args!("Hashed {}", self.done_of_total()));
        }
    }

    fn done_of_total(&self) -> String {
        format!("{} of {}", DecimalBytes(self.display.position()), DecimalBytes(self.display.length().unwrap_or(0)))
    }
}
