//! The schedule that a checkpoint or a LoRA was trained for, read from the files beside it or recognised by its name.

use super::formats::output_heads::HEADS_MAX;
use super::model_name::ModelName;
use super::sources::local_files::file_name;
use super::sources::store::Store;
use crate::error::{Error, Result};
use crate::events::{RecipeClue, WeightsEvent, emit};
use h3run_plan::{SamplerMethod, SparseLayout};
use serde::Deserialize;
use serde_json::Value;
use std::path::Path;

/// The timestep shifts for video and for audio.
pub const OFFICIAL_SHIFTS: [f64; 2] = [12.0, 3.0];
pub(super) const FASTH3_FILE: &str = "fastvideo_inference.json";
/// What FastH3 Omni was trained with, for a file that has no `FASTH3_FILE` beside it.
const OMNI_TOP_SIGMA: f32 = 0.999;
const OMNI_SPARSITY: f64 = 0.9;
const OMNI_CLIP_SHARE: f64 = 0.1;
/// The output heads that one pass of each published model covers.
const HEADS_PER_PASS: u32 = 4;

/// How the names begin that trainers give to every file. Only the folders around such a file say what it is.
const GENERIC_NAMES: [&str; 4] = ["adapter_model", "adapter.", "pytorch_lora_weights", "lora_model"];

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Recipe {
    /// The name of the few-step model that was recognised. It is empty for a model that takes any number of passes.
    pub name: String,
    /// How the model was recognised, if it was.
    #[serde(skip)]
    clue: Option<RecipeClue>,
    /// The files that were not recognised, although their names suggest a few-step model.
    #[serde(skip)]
    suspects: Vec<String>,
    /// The file that was not recognised, but whose name gives `passes`.
    #[serde(skip)]
    counted: Option<String>,
    pub passes: Option<u32>,
    /// The timestep of each pass, on a scale of 0 to 1000 and before the shift is applied.
    pub timesteps: Vec<f64>,
    pub shifts: [f64; 2],
    /// The factor of every noise level, and of the first noise.
    pub top_sigma: f32,
    /// The number of output heads, if there are several.
    #[serde(skip)]
    pub heads: Option<u32>,
    pub sparsity: Option<f64>,
    #[serde(skip)]
    pub sparse_layout: SparseLayout,
    /// Whether the model expects fresh noise at every pass.
    renoises: bool,
    /// The alpha to use if the LoRA's file declares none.
    pub alpha: Option<f32>,
    /// The `alpha` of another file, whose name this one's begins with.
    #[serde(skip)]
    pub namesakes_alpha: Option<f32>,
    /// This and the next three fields say which names the recipe applies to, as `recipes.toml` explains.
    words: Vec<String>,
    unless: Vec<String>,
    steps: Option<u32>,
    major_version: Option<u32>,
}

impl Default for Recipe {
    fn default() -> Self {
        Self {
            name: String::new(),
            clue: None,
            suspects: Vec::new(),
            counted: None,
            passes: None,
            timesteps: Vec::new(),
            shifts: OFFICIAL_SHIFTS,
            top_sigma: 1.0,
            heads: None,
            sparsity: None,
            sparse_layout: SparseLayout::FastH3,
            renoises: false,
            alpha: None,
            namesakes_alpha: None,
            words: Vec::new(),
            unless: Vec::new(),
            steps: None,
            major_version: None,
        }
    }
}

#[derive(Deserialize)]
struct SchedulerConfig {
    shift: f64,
    #[serde(default)]
    stochastic_sampling: bool,
}

/// The contents of `FASTH3_FILE`.
#[derive(Deserialize)]
struct FastH3Settings {
    dmd_denoising_steps: Option<Vec<f64>>,
    transformer_forwards: Option<usize>,
    guidance_scale: Option<f64>,
    vsa_sparsity: Option<f64>,
    vsa_tile_size: Option<u32>,
    video_scheduler_shift: Option<f64>,
    audio_scheduler_shift: Option<f64>,
    vsa_ref_policy: Option<String>,
    vsa_ref_keep_rate: Option<f64>,
    pdd_steps: Option<u32>,
    pdd_step_indices: Option<Vec<u32>>,
    grid_max_t: Option<f32>,
}

impl FastH3Settings {
    /// The tiles of attention, or what h3run lacks for them.
    fn sparse_layout(&self) -> Result<SparseLayout, &'static str> {
        match (self.vsa_tile_size.unwrap_or(64), self.vsa_ref_policy.as_deref()) {
            (64, None) => Ok(SparseLayout::FastH3),
            (128, Some("p2_multi_region")) => {
                Ok(SparseLayout::Omni { clip_share: self.vsa_ref_keep_rate.unwrap_or(OMNI_CLIP_SHARE) })
            }
            (_, None) => Err("tiles of other than 64 rows"),
            (_, Some(_)) => Err("a `vsa_ref_policy` other than FastH3 Omni's, with its tiles of 128 rows"),
        }
    }

    /// The timestep of each pass, or the rule that they break.
    fn timesteps(&self) -> Result<Vec<f64>, &'static str> {
        let (timesteps, rule) = match self.pdd_steps {
            None => (
                self.dmd_denoising_steps.clone().unwrap_or_default(),
                "`dmd_denoising_steps` must fall from at most 1000 to at least 1, with a step for each of `transformer_forwards`",
            ),
            Some(heads) => {
                let starts = match self.pdd_step_indices.as_deref() {
                    Some([starts @ .., end]) if *end == heads && heads <= HEADS_MAX && starts.first() == Some(&0) => {
                        starts
                    }
                    _ => &[],
                };
                (
                    starts.iter().map(|&head| 1000.0 * (1.0 - f64::from(head) / f64::from(heads))).collect(),
                    "`pdd_step_indices` must rise from 0 to `pdd_steps`, with a step for each of `transformer_forwards`",
                )
            }
        };
        let falls = timesteps.is_sorted_by(|a, b| a > b) && timesteps.iter().all(|step| (1.0..=1000.0).contains(step));
        let is_counted = self.transformer_forwards.is_none_or(|count| count == timesteps.len());
        if falls && is_counted && !timesteps.is_empty() { Ok(timesteps) } else { Err(rule) }
    }
}

impl Recipe {
    /// The sampler to use if the user names none.
    pub fn method(&self) -> SamplerMethod {
        if self.renoises { SamplerMethod::Renoise } else { SamplerMethod::default() }
    }

    /// What to tell the user, if the model was recognised as one with a schedule or a sampler of its own.
    pub(super) fn announcement(&self) -> Option<WeightsEvent<'static>> {
        let Some(clue) = self.clue.clone() else { return self.renoises.then_some(WeightsEvent::SchedulersRenoise) };
        let (name, passes) = (self.name.clone(), self.own_passes());
        Some(WeightsEvent::RecipeRecognised { name, clue, passes, shifts: self.shifts, sampler: self.method().tag() })
    }

    /// Says so if a run does not use the model's own sampler.
    pub fn note_other_sampler(&self, used: SamplerMethod) {
        if used != self.method()
            && let Some(own) = self.method().tag()
        {
            emit(WeightsEvent::OwnSamplerOverridden { own, used: used.tag().unwrap_or("euler") });
        }
    }

    /// Warns that the passes were taken from a name, or that a file looks like an unknown few-step model. It is for a
    /// run whose number of passes the user has not chosen.
    pub fn warn_of_unknown_schedules(&self) {
        if let Some(name) = &self.counted {
            emit(WeightsEvent::PassesTakenFromName { name, passes: self.own_passes() });
        } else if self.clue.is_none() {
            self.suspects.iter().for_each(|name| emit(WeightsEvent::ScheduleUnknown { name }));
        }
    }

    fn own_passes(&self) -> u32 {
        self.passes.unwrap_or(self.timesteps.len() as u32)
    }

    /// Looks a file's name up in `recipes.toml`.
    pub(super) fn by_name(path: &Path) -> Self {
        #[derive(Deserialize)]
        struct Table {
            known: Vec<Recipe>,
        }
        let is_generic = GENERIC_NAMES.iter().any(|stem| file_name(path).starts_with(stem));
        let name = if is_generic { path.to_string_lossy().to_lowercase() } else { file_name(path) };
        let table: Table = toml::from_str(include_str!("recipes.toml")).expect("a built-in table is valid");
        let (parsed, mut namesakes_alpha) = (ModelName::new(&name), None);
        for known in table.known.into_iter().filter(|known| known.applies_to(&parsed)) {
            // An alpha belongs to one file, and a longer name may be that of a later release.
            if known.alpha.is_some() && known.words.last().is_some_and(|word| parsed.goes_on_after(word)) {
                namesakes_alpha = known.alpha;
            } else {
                return Self { clue: Some(RecipeClue::FileName(name)), namesakes_alpha, ..known };
            }
        }
        Self::unrecognised(name)
    }

    fn applies_to(&self, name: &ModelName) -> bool {
        let has_steps = match self.steps {
            Some(steps) => name.steps() == Some(steps),
            None => name.steps().is_none_or(|steps| steps == self.own_passes()),
        };
        let has_version = self.major_version.zip(name.major_version()).is_none_or(|(own, named)| own == named);
        let has = |word: &String| name.has(word);
        has_steps && has_version && self.words.iter().all(has) && !self.unless.iter().any(has)
    }

    fn unrecognised(name: String) -> Self {
        let parsed = ModelName::new(&name);
        match parsed.steps() {
            Some(steps) => Self { passes: Some(steps), counted: Some(name), ..Self::default() },
            None if parsed.suggests_few_steps() => Self { suspects: vec![name], ..Self::default() },
            None => Self::default(),
        }
    }

    /// The recipe of a DiT that has `count` output heads of its own, and no side file. Only Omni has gates as well.
    pub(super) fn of_dit_heads(count: u32, has_gates: bool) -> Self {
        let plain = Self::of_heads("a DiT from parallel decoding distillation", count, None);
        if !has_gates {
            return plain;
        }
        Self {
            name: "FastH3 Omni".into(),
            top_sigma: OMNI_TOP_SIGMA,
            sparsity: Some(OMNI_SPARSITY),
            sparse_layout: SparseLayout::Omni { clip_share: OMNI_CLIP_SHARE },
            ..plain
        }
    }

    /// The recipe of a DiT once a LoRA has brought it `count` output heads.
    pub(super) fn with_lora_heads(&self, count: u32, passes: Option<u32>) -> Self {
        Self {
            sparsity: self.sparsity,
            sparse_layout: self.sparse_layout,
            ..Self::of_heads("an Acc LoRA", count, passes)
        }
    }

    fn of_heads(name: &str, count: u32, passes: Option<u32>) -> Self {
        let usual_passes = if count.is_multiple_of(HEADS_PER_PASS) { count / HEADS_PER_PASS } else { count };
        let (clue, passes) = (Some(RecipeClue::OutputHeads(count)), passes.or(Some(usual_passes)));
        Self { name: name.into(), clue, passes, heads: Some(count), ..Self::default() }
    }

    /// Whether it was recognised as a model with a schedule of its own.
    pub(super) fn is_known(&self) -> bool {
        self.clue.is_some()
    }

    /// The recipe of a DiT once LoRAs are added. The first LoRA that was recognised sets the schedule. If neither one
    /// nor the DiT was, the first whose name has a number of steps sets the passes.
    pub(super) fn with_loras<'a>(mut self, loras: impl Iterator<Item = &'a Self> + Clone) -> Self {
        if let Some(known) = loras.clone().find(|lora| lora.clue.is_some()) {
            return Self {
                sparsity: known.sparsity.or(self.sparsity),
                sparse_layout: self.sparse_layout,
                ..known.clone()
            };
        }
        if self.clue.is_none()
            && let Some(lora) = loras.clone().find(|lora| lora.counted.is_some())
        {
            return Self { passes: lora.passes, counted: lora.counted.clone(), ..self };
        }
        self.suspects.extend(loras.flat_map(|lora| lora.suspects.clone()));
        self
    }

    /// Reads the recipe from the files beside a DiT's folder, `root` + `name`. `root` is empty or ends in a slash.
    pub fn of_checkpoint(store: &Store, root: &str, name: &str) -> Result<Self> {
        let checkpoint = store.repo().map_or_else(|| file_name(&store.path("")), |repo| repo.id().to_lowercase());
        // A folder that is not called `transformer` may lie among anything, so only its own name counts.
        let mut recipe =
            Self::unrecognised(if name.starts_with("transformer") { checkpoint } else { name.to_lowercase() });
        let mut renoises = [false; 2];
        for (index, (folder, stream)) in [("scheduler", "video"), ("audio_scheduler", "audio")].into_iter().enumerate()
        {
            let (config, model_index) =
                (format!("{root}{folder}/scheduler_config.json"), format!("{root}model_index.json"));
            // The original layout keeps its shifts in model_index.json. Asking the Hub for a scheduler config as well
            // would fail offline.
            let may_have_config = root.is_empty() || store.path(&config).exists() || !store.is_hub();
            if may_have_config && store.has(&config)? {
                let SchedulerConfig { shift, stochastic_sampling } = store.json(&config)?;
                (recipe.shifts[index], renoises[index]) = (positive(store, &config, shift)?, stochastic_sampling);
            } else if store.has(&model_index)? {
                let shift = store.json::<Value>(&model_index)?["_minimax_h3"]["sigma_shift_scales"][stream].as_f64();
                recipe.shifts[index] = positive(store, &model_index, shift.unwrap_or(OFFICIAL_SHIFTS[index]))?;
            }
        }
        if renoises[0] != renoises[1] {
            let problem = "`stochastic_sampling` is set for only one of `scheduler` and `audio_scheduler`";
            return Err(Error::bad_file(&store.path(root), problem).remedy("set it for both, or for neither"));
        }
        recipe.renoises = renoises[0];
        // The official release has no such file, and asking the Hub for it would make a complete cache fail offline.
        let file = format!("{root}{FASTH3_FILE}");
        if store.is_official() || !store.has(&file)? { Ok(recipe) } else { recipe.with_fasth3_settings(store, &file) }
    }

    fn with_fasth3_settings(self, store: &Store, file: &str) -> Result<Self> {
        let settings: FastH3Settings = store.json(file)?;
        let unsupported = |what: &str| {
            let problem = format!("it asks for {what}, which h3run does not have");
            Error::bad_file(&store.path(file), problem).remedy("use FastH3's Preview v1, 8-Step V2 or Omni")
        };
        let sparse_layout = settings.sparse_layout().map_err(unsupported)?;
        if settings.guidance_scale.is_some_and(|scale| scale != 1.0) {
            return Err(unsupported("guidance"));
        }
        let timesteps = settings.timesteps().map_err(|rule| store.damaged(file, rule))?;
        for (key, share) in [("vsa_sparsity", settings.vsa_sparsity), ("vsa_ref_keep_rate", settings.vsa_ref_keep_rate)]
        {
            if share.is_some_and(|share| !(0.0..=1.0).contains(&share)) {
                return Err(store.damaged(file, format!("`{key}` must be from 0 to 1")));
            }
        }
        let top_sigma = settings.pdd_steps.and(settings.grid_max_t).unwrap_or(1.0);
        if !(0.5..=1.0).contains(&top_sigma) {
            return Err(store.damaged(file, "`grid_max_t` must be from 0.5 to 1"));
        }
        let shifts = [
            positive(store, file, settings.video_scheduler_shift.unwrap_or(self.shifts[0]))?,
            positive(store, file, settings.audio_scheduler_shift.unwrap_or(self.shifts[1]))?,
        ];
        Ok(Self {
            name: if settings.pdd_steps.is_some() { "FastH3 Omni" } else { "FastH3" }.into(),
            clue: Some(RecipeClue::SideFile(FASTH3_FILE)),
            counted: None,
            passes: None,
            timesteps,
            shifts,
            top_sigma,
            heads: settings.pdd_steps,
            sparsity: settings.vsa_sparsity,
            sparse_layout,
            ..self
        })
    }
}

fn positive(store: &Store, file: &str, shift: f64) -> Result<f64> {
    if shift > 0.0 { Ok(shift) } else { Err(store.damaged(file, "each `shift` must be positive")) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn by_name(name: &str) -> Recipe {
        Recipe::by_name(Path::new(&format!("{name}.safetensors")))
    }

    #[test]
    fn published_names_give_their_schedules() {
        let known = |name: &str| {
            let recipe = by_name(name);
            recipe.clue.is_some().then_some((recipe.own_passes(), recipe.shifts[0], recipe.alpha))
        };
        for (name, expected) in [
            ("minimax_h3_fl2v_turbo_4step_v0.1", (4, 12.0, Some(8.0))),
            ("minimax_h3_fl2v_turbo_4step_v0.1_comfyui_resized_avg_rank_21", (4, 12.0, None)),
            ("minimax_h3_fl2v_turbo_4step_v1.0_768p_comfyui_bf16", (4, 6.0, None)),
            ("loras/MiniMax_H3_FL2V_Turbo_8step_v1.0_comfyui_bf16 (1)", (8, 12.0, None)),
            ("minimax_h3_ref2v_turbo_8step_v1.0_768p_bf16", (8, 12.0, None)),
            ("minimax_h3_turbo_4step_ema_ckpt850_pruned_comfyui", (6, 12.0, None)),
            ("fastvideo_fasth3_8step_v2_pruned_int8_convrot", (8, 10.0, None)),
            ("FastVideo-FastH3-4-step-Preview-v1-LoRA/vsa-datafree/adapter_model", (4, 12.0, None)),
            ("minimax_h3_pdmd_2step_lora_avg_rank_38_bf16", (2, 12.0, None)),
            ("minimax_h3_pdmd_4step_lora_avg_rank_57_bf16", (4, 12.0, None)),
            ("pdmd_2NFE_lora/lora_model_0", (2, 12.0, None)),
            ("minimax_h3_DMAD_4step_full_lora_avg_rank_39_bf16", (4, 12.0, None)),
            ("dmad_minimax_h3_4step_lora_critic", (4, 12.0, None)),
            ("minimax_h3_4step_lora_flashgen_v1.0_768p_bf16", (4, 12.0, None)),
            ("minimax_h3_t2va_flashgen_4step_v1.0_768p_bf16", (4, 12.0, None)),
            ("minimax_h3_larryvrh_v4_step600_ema", (6, 12.0, None)),
            ("minimax_h3_taomate_3step_lora_avg_rank_19_bf16", (3, 12.0, None)),
            ("TaoMate-H3-3step-ComfyUI", (3, 12.0, None)),
            ("minimax_h3_fused_refdelta_r1024_turbo8_mystic07_int8_convrot", (8, 12.0, None)),
            ("minimax_h3_turbo8_int8", (8, 12.0, None)),
            ("minimax_h3_fl2v_turbo_4step_v0.1_bf16 (1)", (4, 12.0, Some(8.0))),
            ("minimax_h3_fl2v_turbo_4step_v0.1_768p_sla_bf16", (4, 6.0, None)),
            ("minimax_h3_fl2v_turbo_4step_v0.1_768p_sla_comfyui_bf16", (4, 6.0, None)),
            ("Pika-Labs/Pika-H3-Flex/fl2va/adapter", (6, 12.0, None)),
            ("pika_h3_flex_ref2va_v1_bf16", (6, 12.0, None)),
            ("pika_h3_flex_turbo_8step_hd_ref2va", (8, 12.0, None)),
        ] {
            assert_eq!(known(name), Some(expected), "{name}");
        }
        assert_eq!([known("turbo_4step/watercolour"), known("turbo_24step")], [None; 2]);
    }

    #[test]
    fn a_longer_name_does_not_get_the_recipe_of_an_older_model() {
        for (name, passes) in [
            ("minimax_h3_fl2v_turbo_4step_v0.1_hd", 4),
            ("minimax_h3_fl2v_turbo_4step_v0.1.2", 4),
            ("minimax_h3_turbo_8step_v5", 8),
            ("minimax_h3_turbo_2step", 2),
            ("minimax_h3_taomate_5step", 5),
            ("fastvideo_fasth3_8step_v3", 8),
            ("pika_h3_flex_turbo_2step_draft_ref2va", 2),
            ("pika_h3_flex_4step", 4),
            ("h3_turbo4_merged_12step", 12),
        ] {
            let recipe = by_name(name);
            assert_eq!((recipe.passes, recipe.alpha, recipe.sparsity), (Some(passes), None, None), "{name}");
            assert!(recipe.timesteps.is_empty() && !recipe.renoises, "{name}");
        }
    }

    #[test]
    fn a_known_model_comes_before_a_step_count_and_a_lora_before_the_dit() {
        let passes = |dit: &str, loras: &[&str]| {
            by_name(dit).with_loras(Vec::from_iter(loras.iter().map(|name| by_name(name))).iter()).passes
        };
        assert_eq!(passes("h3_fast10step", &["style"]), Some(10));
        assert_eq!(passes("h3_fast10step", &["style", "quick6step"]), Some(6));
        assert_eq!(passes("h3_turbo8", &["two_step_dance"]), Some(8));
        assert_eq!(passes("h3", &["two_step_dance", "turbo_4step"]), Some(4));
    }

    #[test]
    fn other_names_that_suggest_few_steps_are_suspected() {
        for name in ["h3_lightning", "H3_DMD2", "h3_few_step", "h3_distilled/adapter_model"] {
            assert_eq!(by_name(name).suspects.len(), 1, "{name}");
        }
        for name in [
            "minimax_h3_fl2va_pruned_int8_convrot",
            "h3_step_2000",
            "style_v2_step500",
            "style_8_steps_1500",
            "style_3000steps",
            "handmade_accordion",
            "dubstep_conference",
            "turbo_4step/watercolour",
        ] {
            assert!(by_name(name).suspects.is_empty() && by_name(name).passes.is_none(), "{name}");
        }
    }
}
