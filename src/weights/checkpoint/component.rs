//! One component that has been found: its tensors, and its dimensions, from its config or else from their shapes.

use crate::error::{Error, Result};
use crate::events::{QkvReason, WeightsEvent};
use crate::weights::components::{flag_of, folder_of, is_dit};
use crate::weights::formats::catalog::Catalog;
use crate::weights::formats::decoder_file;
use crate::weights::formats::header::Header;
use crate::weights::formats::infer;
use crate::weights::formats::nvfp4_dit::{self, PACKED_FILE};
use crate::weights::formats::output_heads::{self, HEADS_MAX};
use crate::weights::formats::qkv_order;
use crate::weights::formats::statistics::Statistics;
use crate::weights::formats::tensor_names::{QkvLayout, RowSelection};
use crate::weights::search::finder::{ComponentError, Location, holds};
use crate::weights::sources::local_files::file_name;
use crate::weights::sources::store::Store;
use h3run_plan::{
    AudioDims, Component, DitDims, HeadForm, Model, OutputHeads, ReplacementDecoder, TextDims, TimeCurve, VideoDims,
    VisionDims,
};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use std::rc::Rc;

/// Each key of the DiT's config as the original release names it, and as diffusers does.
const ORIGINAL_KEYS: [(&str, &str); 7] = [
    ("token_refiner_num_layers", "num_refiner_layers"),
    ("ffn_hidden_size", "ffn_dim"),
    ("latents_dim", "in_channels"),
    ("audio_latents_dim", "audio_in_channels"),
    ("timestep_input_dim", "freq_dim"),
    ("time_embed_hidden_size", "time_embed_hidden_dim"),
    ("rope_inv_freq_len", "rope_freq_dim"),
];

/// How the names of Comfy-Org's pruned DiTs end. Nobody gives a file such a name by joining the official shards.
const COMFY_PRUNED_ENDINGS: [&str; 3] =
    ["2va_pruned_bf16.safetensors", "2va_pruned_int8_convrot.safetensors", "2va_pruned_fp8_scaled.safetensors"];

pub struct OpenedComponent {
    pub component: Component,
    pub catalog: Catalog,
    /// The config's file name in the catalog's store, and its fields. A loose weight file has no config.
    config: Option<(String, Map<String, Value>)>,
    /// Whether the config is in the original release's format, and not in that of diffusers.
    is_original: bool,
}

impl OpenedComponent {
    /// Opens a component. Fused qkv tensors get the order that is usual for the kind of checkpoint, until
    /// [`Self::choose_qkv_layout`].
    pub fn open(location: &Location, component: Component) -> Result<Self> {
        let mut this = Self::open_shards(location, component)?;
        if is_dit(component) && this.has_config() {
            this.catalog.is_modelopt = nvfp4_dit::is_modelopt(&this.catalog)?;
        }
        if let Some(file) = this.packed_file()? {
            this.catalog.add_file(file)?;
        }
        Ok(this)
    }

    /// The large file on the Hub that [`Self::open`] would fetch for its header, if there is one.
    pub fn unfetched_file(location: &Location, component: Component) -> Result<Option<(Rc<Store>, String)>> {
        match location {
            Location::Unfetched { store, file } => Ok(Some((store.clone(), file.clone()))),
            Location::Folder { store, .. } if store.is_hub() && is_dit(component) => {
                let file = Self::open_shards(location, component)?.packed_file()?;
                Ok(file.filter(|file| !store.path(file).exists()).map(|file| (store.clone(), file)))
            }
            Location::Folder { .. } | Location::File(_) => Ok(None),
        }
    }

    /// FastVideo's file of NVFP4 layers, if this is a DiT whose shards need one.
    fn packed_file(&self) -> Result<Option<String>> {
        let Some((config, _)) = self.config.as_ref().filter(|_| is_dit(self.component)) else { return Ok(None) };
        let folder = config.trim_end_matches("config.json");
        Ok(nvfp4_dit::needs_packed_file(&self.catalog)?.then(|| format!("{folder}{PACKED_FILE}")))
    }

    /// Like [`Self::open`], but it reads no file that the config and the index leave out.
    pub fn open_shards(location: &Location, component: Component) -> Result<Self> {
        let (store, folder) = match location {
            Location::Folder { store, root, name } => (store.clone(), format!("{root}{name}")),
            Location::File(path) => return Self::of_file(path, component),
            Location::Unfetched { store, file } => return Self::of_file(&store.path(file), component),
        };
        let file = format!("{folder}/config.json");
        let fields: Map<String, Value> = store.json(&file)?;
        let is_original = ["ffn_hidden_size", "source_safetensors_path"].iter().any(|key| fields.contains_key(*key));
        let stem = match component {
            Component::VideoVae if is_original => "source/model",
            _ if is_original || component == Component::TextEncoder => "model",
            _ => "diffusion_pytorch_model",
        };
        let catalog =
            Catalog::of_shards(store, format!("{folder}/{stem}.safetensors"), component, QkvLayout::Interleaved)?;
        Ok(Self { component, catalog, config: Some((file, fields)), is_original })
    }

    fn of_file(path: &std::path::Path, component: Component) -> Result<Self> {
        if !holds(path, component)? {
            let (flag, part) = (flag_of(component), folder_of(component));
            let error = match decoder_file::describe(&Header::read(path)?) {
                Some(decoder) => Error::bad_input(format!("it is {decoder}, and not H3's {part}"))
                    .remedy("give it to --decoder instead"),
                None if file_name(path) == PACKED_FILE => {
                    Error::bad_input("it has only a DiT's NVFP4 layers").remedy("give its folder, which has the rest")
                }
                None => Error::bad_input(format!("it is not H3's {part}")).remedy("give the file that is"),
            };
            return Err(error.at(format!("{flag} {}", path.display())));
        }
        let (store, file) = Store::beside(path)?;
        let mut catalog = Catalog::of_file(store, file, component, QkvLayout::Interleaved);
        if !matches!(component, Component::VideoVae | Component::Decoder) {
            // Wan2GP's unquantised files are the official shards joined together, so they keep the official order of
            // rows. Their metadata names the revision that they came from.
            let header = catalog.header(0)?;
            let is_quantised = header.names().iter().any(|name| name.ends_with("weight_scale"));
            let is_joined = header.metadata("source_revision").is_some() && !is_quantised;
            catalog.qkv_layout = if is_joined { QkvLayout::Interleaved } else { QkvLayout::Stacked };
        }
        Ok(Self { component, catalog, config: None, is_original: false })
    }

    pub fn has_config(&self) -> bool {
        self.config.is_some()
    }

    pub fn is_gguf(&self) -> Result<bool> {
        Ok(self.catalog.sole_header()?.is_some_and(Header::is_gguf))
    }

    /// An error that names the config, or the weight file if there is no config.
    pub fn damaged(&self, problem: impl std::fmt::Display) -> Error {
        match &self.config {
            Some((file, _)) => self.catalog.store.damaged(file, problem),
            None => self.catalog.damaged(problem),
        }
    }

    fn parse<T: DeserializeOwned>(&self, fields: Map<String, Value>) -> Result<T, ComponentError> {
        serde_json::from_value(fields.into()).map_err(|error| match self.of_another_model() {
            Some(error) => ComponentError::Absent(error),
            None => self.damaged(error).into(),
        })
    }

    /// The error for a component of another diffusers model, if its config says that it is one. Those have the same
    /// folders as H3.
    fn of_another_model(&self) -> Option<Error> {
        let (file, fields) = self.config.as_ref()?;
        let class = fields.get("_class_name")?.as_str().filter(|class| !class.contains("H3"))?;
        let (store, flag) = (&self.catalog.store, flag_of(self.component));
        let source = store.repo().map_or_else(|| store.path("").display().to_string(), |repo| repo.id());
        let problem = format!("{source} is not an H3 model: its {file} describes a {class:?}");
        Some(Error::bad_input(problem).remedy(format!("give H3's with --model-path or {flag}")))
    }

    fn fields(&self) -> Option<Map<String, Value>> {
        self.config.as_ref().map(|(_, fields)| fields.clone())
    }

    /// Whether a tensor is there, as far as can be told without a download.
    pub fn lists(&self, name: &str) -> Result<bool> {
        Ok(self.catalog.is_listed() && self.catalog.has(name)?)
    }

    /// Settles the order of rows of a DiT whose q, k and v are fused, and says why. The user's word comes first, then
    /// what the weights show, and then what is usual for the kind of file.
    pub fn choose_qkv_layout(
        &mut self,
        given: Option<QkvLayout>,
        dims: &DitDims,
    ) -> Result<Option<WeightsEvent<'static>>> {
        let first = if self.catalog.is_listed() {
            self.catalog.entries()?.get("transformer_blocks.0.attn.to_q.weight")
        } else {
            None
        };
        if first.is_none_or(|entry| entry.rows == RowSelection::All) {
            let Some(layout) = given else { return Ok(None) };
            self.catalog.set_qkv_layout(layout);
            return Ok(Some(WeightsEvent::QkvLayoutIgnored));
        }
        let (usual, name) = (self.catalog.qkv_layout, file_name(&self.catalog.path()));
        let has_known_origin = usual == QkvLayout::Interleaved
            || self.is_gguf()?
            || COMFY_PRUNED_ENDINGS.iter().any(|ending| name.ends_with(ending));
        let (layout, reason) = match (given, qkv_order::shown_by_weights(&self.catalog, dims.heads())) {
            (Some(given), Some(shown)) if given != shown => (given, QkvReason::GivenAgainstWeights),
            (Some(given), _) => (given, QkvReason::Given),
            (None, Some(shown)) => (shown, QkvReason::Weights),
            (None, None) => (usual, if has_known_origin { QkvReason::Origin } else { QkvReason::Guess }),
        };
        self.catalog.set_qkv_layout(layout);
        Ok(Some(WeightsEvent::QkvLayoutChosen { is_interleaved: layout == QkvLayout::Interleaved, reason }))
    }

    /// A DiT's output heads, if it has several. Its config says so, or else the shape of its head.
    pub fn output_heads(&self, dims: &DitDims) -> Result<Option<OutputHeads>> {
        let configured = match self.config.as_ref().and_then(|(_, fields)| fields.get("pdd_steps")?.as_u64()) {
            None | Some(0 | 1) => None,
            Some(count) if count <= HEADS_MAX.into() => Some(count as u32),
            Some(_) => return Err(self.damaged(format!("`pdd_steps` must be at most {HEADS_MAX}"))),
        };
        // A damaged file, or one that differs from its config, is reported when its tensors are located.
        let head = self.catalog.has_at_hand("proj_out.weight").then(|| self.catalog.find("proj_out.weight"));
        let Some(Ok(head)) = head else {
            return Ok(configured.map(|count| OutputHeads { count, form: HeadForm::Whole }));
        };
        let head_rows = dims.patch_size.iter().fold(dims.in_channels, |rows, &side| rows.saturating_mul(side));
        Ok(match (configured, output_heads::count_in(&head.info.shape, head_rows)) {
            (Some(count), _) => Some(OutputHeads { count, form: HeadForm::Whole }),
            (None, Some(count)) => Some(OutputHeads { count, form: output_heads::form_of(&head, count) }),
            (None, None) => None,
        })
    }

    pub fn dit(&self) -> Result<(DitDims, TimeCurve), ComponentError> {
        let official = Model::official().transformer;
        let dims = match self.fields() {
            None => infer::dit(&self.catalog, official)?,
            Some(mut fields) => {
                if self.is_original {
                    fields.entry("rope_theta").or_insert(official.rope_theta.into());
                    for (original, key) in ORIGINAL_KEYS {
                        fields.remove(original).map(|value| fields.insert(key.into(), value));
                    }
                }
                self.parse(fields)?
            }
        };
        let configured_rank = self.config.as_ref().and_then(|(_, fields)| fields.get("adaln_rank")?.as_u64());
        let curve = if self.lists("adaln_t_table")? {
            let [rows, rank] = infer::size(&self.catalog, "adaln_t_table")?;
            TimeCurve::Table { rows, rank }
        } else if let Some(rank) = configured_rank {
            TimeCurve::Reduced { rank: rank.try_into().unwrap_or(u32::MAX) }
        } else if self.lists("adaln_basis.weight")? {
            TimeCurve::Reduced { rank: infer::size(&self.catalog, "adaln_basis.weight")?[0] }
        } else {
            TimeCurve::Embedded
        };
        Ok((dims, curve))
    }

    pub fn qwen(&self) -> Result<(TextDims, VisionDims), ComponentError> {
        #[derive(Deserialize)]
        struct Outer {
            text_config: Map<String, Value>,
            #[serde(default)]
            vision_config: VisionDims,
        }
        let Some(fields) = self.fields() else {
            let official = Model::official();
            return Ok((
                infer::text(&self.catalog, official.text_encoder)?,
                infer::vision(&self.catalog, official.vision)?,
            ));
        };
        let Outer { text_config: mut fields, vision_config } = self.parse(fields)?;
        // Versions 4 and 5 of transformers nest the RoPE settings under different keys.
        for key in ["rope_scaling", "rope_parameters"] {
            if let Some(Value::Object(nested)) = fields.remove(key) {
                fields.extend(nested);
            }
        }
        if fields.get("attention_bias") == Some(&Value::Bool(true)) {
            return Err(self.damaged("`attention_bias` must be false").into());
        }
        Ok((self.parse(fields)?, vision_config))
    }

    /// The video VAE's dimensions. The original release's configs give no widths, so those are inferred from the
    /// tensors, here and for audio.
    pub fn video_vae(&self) -> Result<VideoDims, ComponentError> {
        match self.fields() {
            Some(fields) if !self.is_original => self.parse(fields),
            _ => Ok(infer::video(&self.catalog, Model::official().vae)?),
        }
    }

    pub fn replacement_decoder(&self) -> Result<(ReplacementDecoder, VideoDims)> {
        let dims = infer::video_decoder(&self.catalog, Model::official().vae)?;
        let tiled = ReplacementDecoder::Tiled { layers: dims.decoder_num_layers };
        Ok((if decoder_file::is_sol(self.catalog.header(0)?) { ReplacementDecoder::Sol } else { tiled }, dims))
    }

    pub fn audio_vae(&self) -> Result<AudioDims, ComponentError> {
        match self.fields() {
            Some(fields) if !self.is_original => self.parse(fields),
            _ => Ok(infer::audio(&self.catalog, Model::official().audio_vae)?),
        }
    }

    /// A VAE's statistics, from its config or from the tensors that ComfyUI adds. An official file without its config
    /// has neither, and gets the official values.
    pub fn statistics(&self, channels: u32) -> Result<Statistics, ComponentError> {
        let statistics = if let Some(fields) = self.fields() {
            self.parse(fields)?
        } else if self.catalog.has("latents_mean")? {
            let read = |name| self.catalog.find(name)?.floats();
            Statistics { latents_mean: read("latents_mean")?, latents_std: read("latents_std")? }
        } else {
            Statistics::official(self.component)
        };
        if [&statistics.latents_mean, &statistics.latents_std].iter().any(|list| list.len() != channels as usize) {
            return Err(self
                .damaged(format!("`latents_mean` and `latents_std` must each hold {channels} numbers"))
                .into());
        }
        Ok(statistics)
    }

    /// Says so if [`Self::statistics`] falls back on the official values.
    pub fn statistics_announcement(&self) -> Result<Option<WeightsEvent<'static>>> {
        let has_own = self.has_config() || self.catalog.has("latents_mean")?;
        Ok((!has_own).then(|| WeightsEvent::OfficialStatisticsUsed { path: self.catalog.path() }))
    }
}
