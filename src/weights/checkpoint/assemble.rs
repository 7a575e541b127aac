//! Opens a checkpoint: first the components that are at hand, and then, after one download, those that have no config.

use super::component::OpenedComponent;
use super::{Checkpoint, Config};
use crate::error::{Error, ErrorKind, Result};
use crate::events::{ScaleDoubt, WeightsEvent, emit};
use crate::weights::adapters::lora::LoraFile;
use crate::weights::adapters::lora_scale::is_named_by_peft;
use crate::weights::adapters::peft::CONFIG_FILE;
use crate::weights::components::OFFICIAL_ID;
use crate::weights::formats::decoder_file;
use crate::weights::formats::statistics::Statistics;
use crate::weights::formats::tensor_names::FIRST_GATE;
use crate::weights::formats::{infer, nvfp4_dit, quantised};
use crate::weights::options::{DecoderChoice, LoraChoice, Purpose, UpscalerChoice, UpscalerNeed, WeightOptions};
use crate::weights::recipe::{FASTH3_FILE, Recipe};
use crate::weights::search::decoder::{self, FoundDecoder};
use crate::weights::search::finder::{ComponentError, Finder, Location};
use crate::weights::search::{light_decoder, upscaler};
use crate::weights::sources::local_files::file_name;
use crate::weights::sources::store::Store;
use crate::weights::sources::store_pool::StorePool;
use h3run_plan::{Component, LIGHT_DECODER_CHANNELS, Model};
use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::path::Path;
use std::rc::Rc;
use std::sync::atomic::AtomicBool;

impl Checkpoint {
    /// Opens the components that a request on this DiT uses. It reads headers and configs, but no weights.
    /// A Hub file that has no config must be fetched for its header, which `Purpose::Plan` refuses to do.
    ///
    /// Call [`Self::announce`] afterwards to tell the user what was found.
    pub fn open(options: WeightOptions, dit: Component, needs_encoders: bool, purpose: Purpose) -> Result<Self> {
        let mut this = Self { needs_encoders, ..Self::empty(options, purpose)? };
        let mut unfetched = this.add_at_hand(&[&[dit, Component::TextEncoder], this.vaes()].concat(), purpose)?;
        let hub_loras = this.find_loras()?;
        this.add_upscaler(purpose)?;
        let decoder = this.find_decoder(purpose, &mut unfetched)?;
        this.add_unfetched(unfetched, hub_loras, purpose)?;
        this.add_decoders(decoder)?;
        this.add_loras(dit, purpose)?;
        if this.needs_encoders {
            this.check_vision_tower()?;
            this.config.model.check_encoders().map_err(|problem| this.blame(problem))?;
        }
        this.announcements.extend(this.recipe.announcement());
        Ok(this)
    }

    /// Opens only the two decoders. The rest of the model is a stand-in that must not be traced.
    pub fn open_decoders(options: WeightOptions) -> Result<Self> {
        let mut this = Self::empty(options, Purpose::Run)?;
        let mut unfetched = this.add_at_hand(this.vaes(), Purpose::Run)?;
        let decoder = this.find_decoder(Purpose::Run, &mut unfetched)?;
        this.add_unfetched(unfetched, Vec::new(), Purpose::Run)?;
        this.add_decoders(decoder)?;
        Ok(this)
    }

    /// Looks for one component in a local folder, as its own flag would, without checking it against the others.
    pub fn look_for(component: Component, folder: &Path) -> Result<(), ComponentError> {
        let mut this = Self::empty(WeightOptions::default(), Purpose::Plan)?;
        let finder = Finder { has_references: component == Component::TransformerRef, stores: &this.stores };
        let (location, _) = finder.given(folder, component)?;
        this.add(&location, component)
    }

    fn empty(options: WeightOptions, purpose: Purpose) -> Result<Self> {
        let [video_statistics, audio_statistics] = [Component::VideoVae, Component::AudioVae].map(Statistics::official);
        let this = Self {
            config: Config { model: Model::official(), video_statistics, audio_statistics },
            recipe: Recipe::default(),
            options,
            components: Vec::new(),
            loras: Vec::new(),
            host_tensors: BTreeMap::new(),
            stores: StorePool::new(purpose == Purpose::Refresh),
            base: OnceCell::new(),
            needs_encoders: false,
            announcements: Vec::new(),
        };
        // A bad `--model-path` is refused even if every component has a path of its own.
        if this.options.model_path.is_some() {
            this.base()?;
        }
        Ok(this)
    }

    /// The VAEs to open. With another decoder, the video VAE is needed only to encode pictures and clips. One that the
    /// user names is still checked, since saved latents remember it.
    fn vaes(&self) -> &'static [Component] {
        let needs_video_vae =
            self.needs_encoders || self.options.vae.is_some() || self.options.decoder == DecoderChoice::Full;
        if needs_video_vae { &[Component::VideoVae, Component::AudioVae] } else { &[Component::AudioVae] }
    }

    /// Finds or fetches the upscaler, if it is needed. A file that the user names is checked in any case.
    fn add_upscaler(&mut self, purpose: Purpose) -> Result {
        let need = self.options.upscaler_need;
        let found = match self.options.upscaler.clone() {
            UpscalerChoice::File(path) => upscaler::check_given(&path).map(|()| Some(path))?,
            UpscalerChoice::Auto if need == UpscalerNeed::None => None,
            UpscalerChoice::Auto => {
                match upscaler::find(self.given_base().as_deref(), purpose, &mut self.announcements) {
                    Err(error) if need == UpscalerNeed::OfPreset && error.kind() != ErrorKind::Interrupted => {
                        self.announcements.push(WeightsEvent::UpscalerLeftOut { cause: error.to_string() });
                        return Ok(());
                    }
                    found => found?,
                }
            }
        };
        match found {
            _ if need == UpscalerNeed::None => {}
            Some(path) => self.add(&Location::File(path), Component::Upscaler)?,
            None => self.config.model.variant.upscaler_channels = Some(upscaler::PUBLISHED_CHANNELS),
        }
        Ok(())
    }

    /// The store of `--model-path`, if that was given.
    fn given_base(&self) -> Option<Rc<Store>> {
        self.options.model_path.as_ref().and(self.base.get().cloned())
    }

    /// Finds or fetches the decoder. If an optional one cannot be had, this adds the video VAE, or lists it as `unfetched`.
    fn find_decoder(&mut self, purpose: Purpose, unfetched: &mut Vec<(Component, Location)>) -> Result<FoundDecoder> {
        let error = match decoder::find(
            &self.options.decoder,
            self.given_base().as_deref(),
            purpose,
            &mut self.announcements,
        ) {
            Err(error) if self.options.is_decoder_optional && error.kind() != ErrorKind::Interrupted => error,
            found => return found,
        };
        // This is said at once, since it explains the download or the error that may follow.
        emit(WeightsEvent::DecoderLeftOut { cause: error.without_remedy().to_string() });
        let has_video_vae = self.vaes().contains(&Component::VideoVae);
        self.options.decoder = DecoderChoice::Full;
        if !has_video_vae {
            unfetched.extend(self.add_at_hand(&[Component::VideoVae], purpose)?);
        }
        Ok(FoundDecoder::Full)
    }

    /// Opens the decoder, and the light one for previews. This comes after the video VAE, a part of which it may replace.
    fn add_decoders(&mut self, found: FoundDecoder) -> Result {
        let suits_light_decoder = self.config.model.transformer.in_channels == LIGHT_DECODER_CHANNELS;
        match &found {
            FoundDecoder::Full => {}
            FoundDecoder::Light(_) if suits_light_decoder => self.config.model.variant.has_light_decoder = true,
            FoundDecoder::Light(_) => {
                let problem = format!(
                    "the light decoder takes latents of {LIGHT_DECODER_CHANNELS} channels, and this DiT's differ"
                );
                return Err(Error::bad_input(problem).remedy("give --decoder full"));
            }
            FoundDecoder::AssumedSol => self.config.model.assume_sol_decoder(),
            FoundDecoder::Replacement(path) => {
                self.add(&Location::File(path.clone()), Component::Decoder)?;
                self.config.model.check_replacement_decoder().map_err(|problem| self.blame(problem))?;
            }
        }
        self.find_video_statistics()?;
        let is_previewed = self.options.wants_light_preview && suits_light_decoder;
        let light_file = match found {
            FoundDecoder::Light(path) => path,
            _ if is_previewed => light_decoder::at_hand(self.given_base().as_deref(), &mut self.announcements),
            _ => None,
        };
        let variant = &mut self.config.model.variant;
        variant.has_light_preview = is_previewed && (light_file.is_some() || variant.has_light_decoder);
        if let Some(path) = light_file {
            self.add(&Location::File(path), Component::LightDecoder)?;
        }
        Ok(())
    }

    /// Gives a replacement decoder and the upscaler the statistics of the checkpoint's video VAE, whether or not this
    /// request opens that. If there is none at hand, they take those of the decoder's own file, or else the official ones.
    fn find_video_statistics(&mut self) -> Result {
        let needs_them = self.component(Component::Decoder).or(self.component(Component::Upscaler));
        let (None, Some(fallback)) = (self.component(Component::VideoVae), needs_them) else { return Ok(()) };
        let channels = self.config.model.vae.latent_channels;
        let of_video_vae = self.base.get().and_then(|base| {
            let finder = Finder { has_references: false, stores: &self.stores };
            let (location, _) = finder.within(base, Component::VideoVae).ok()?;
            OpenedComponent::open(&location, Component::VideoVae).ok()?.statistics(channels).ok()
        });
        let (statistics, announcement) = match of_video_vae {
            Some(statistics) => (statistics, None),
            None if fallback.component == Component::Upscaler => return Ok(()),
            None => (fallback.statistics(channels)?, fallback.statistics_announcement()?),
        };
        self.config.video_statistics = statistics;
        self.announcements.extend(announcement);
        Ok(())
    }

    fn base(&self) -> Result<Rc<Store>> {
        if let Some(store) = self.base.get() {
            return Ok(store.clone());
        }
        let store =
            self.stores.open("--model-path", self.options.model_path.as_deref().unwrap_or(Path::new(OFFICIAL_ID)))?;
        Ok(self.base.get_or_init(|| store).clone())
    }

    /// Opens the components that need no large download, so that their errors come first. Returns the others.
    fn add_at_hand(&mut self, components: &[Component], purpose: Purpose) -> Result<Vec<(Component, Location)>> {
        let has_references = components.contains(&Component::TransformerRef);
        let mut unfetched = Vec::new();
        for &component in components {
            let finder = Finder { has_references, stores: &self.stores };
            let WeightOptions { model_path, transformer, text_encoder, vae, audio_vae, .. } = &self.options;
            let given = match component {
                Component::TextEncoder => text_encoder,
                Component::Transformer | Component::TransformerRef => transformer,
                Component::VideoVae => vae,
                Component::AudioVae => audio_vae,
                Component::LightDecoder | Component::Decoder | Component::Upscaler => &None,
            };
            let (location, announcement) = match given {
                Some(path) => finder.given(path, component)?,
                None if model_path.is_none() && purpose == Purpose::Plan => continue,
                None => finder.within(&self.base()?, component)?,
            };
            self.announcements.extend(announcement);
            match OpenedComponent::unfetched_file(&location, component)? {
                Some(_) => unfetched.push((component, location)),
                None => self.add(&location, component)?,
            }
        }
        Ok(unfetched)
    }

    /// Checks that each LoRA exists, and replaces the path of each Hub LoRA with its path in the cache. Returns the
    /// files that still have to be fetched.
    fn find_loras(&mut self) -> Result<Vec<(Rc<Store>, String)>> {
        let mut unfetched = Vec::new();
        for LoraChoice { path, strength, .. } in &mut self.options.loras {
            let Some((id, file)) = Store::split_hub_file(path) else {
                LoraFile::open(path, *strength)?;
                continue;
            };
            let blame = |error: Error| error.at(format!("--lora {} is not a local file", path.display()));
            let store = self.stores.open_on_hub(id).map_err(blame)?;
            if !store.offers(file).map_err(blame)? {
                return Err(blame(Error::bad_input(format!("{id} has no file {file}")).remedy("check the spelling")));
            }
            let cached = store.path(file);
            // PEFT keeps the LoRA's scale in a file of its own. A cache that another tool filled may not know of it.
            if is_named_by_peft(&cached) {
                match store.has(&Path::new(file).with_file_name(CONFIG_FILE).to_string_lossy()) {
                    Ok(_) => {}
                    Err(_) if cached.exists() => self.announcements.push(WeightsEvent::LoraScaleInDoubt {
                        name: file_name(path),
                        doubt: ScaleDoubt::ConfigOutOfReach { file: CONFIG_FILE },
                    }),
                    Err(error) => return Err(blame(error)),
                }
            }
            if !cached.exists() {
                unfetched.push((store, file.into()));
            }
            *path = cached;
        }
        Ok(unfetched)
    }

    /// Fetches the remaining components together with `other_files`, opens them, and checks the whole model.
    fn add_unfetched(
        &mut self,
        components: Vec<(Component, Location)>,
        other_files: Vec<(Rc<Store>, String)>,
        purpose: Purpose,
    ) -> Result {
        let mut files = Vec::new();
        for (component, location) in &components {
            files.extend(OpenedComponent::unfetched_file(location, *component)?);
        }
        files.extend(other_files);
        if purpose == Purpose::Plan && !files.is_empty() {
            let list = String::from_iter(files.iter().map(|(_, file)| format!("\n  {file}")));
            return Err(Error::bad_input("the plan depends on files that are not downloaded yet")
                .remedy(format!("run `h3run pull` with the same flags to fetch them:{list}")));
        }
        // Signals are not handled yet. Ctrl-C ends the process, and the next run resumes the partial file.
        self.stores.fetch(&files, &AtomicBool::new(false))?;
        for (component, location) in &components {
            self.add(location, *component)?;
        }
        self.config.model.check().map_err(|problem| self.blame(problem))
    }

    /// Opens one component, and records its dimensions and its quantisation in the model.
    fn add(&mut self, location: &Location, component: Component) -> Result<(), ComponentError> {
        let mut opened = OpenedComponent::open(location, component)?;
        let Config { model, video_statistics, audio_statistics } = &mut self.config;
        match component {
            Component::TextEncoder => (model.text_encoder, model.vision) = opened.qwen()?,
            Component::Transformer | Component::TransformerRef => {
                (model.transformer, model.variant.time_curve) = opened.dit()?;
                model.variant.output_heads = opened.output_heads(&model.transformer)?;
                model.variant.is_made_for_nvfp4 = nvfp4_dit::has_layers(&opened.catalog)?;
                self.recipe = recipe_of(&opened, location, model.variant.output_heads.map(|heads| heads.count))?;
                self.announcements.extend(opened.choose_qkv_layout(self.options.qkv_layout, &model.transformer)?);
            }
            Component::VideoVae => {
                model.vae = opened.video_vae()?;
                *video_statistics = opened.statistics(model.vae.latent_channels)?;
                self.announcements.extend(opened.statistics_announcement()?);
            }
            Component::AudioVae => {
                model.audio_vae = opened.audio_vae()?;
                model.variant.is_audio_norm_folded = opened.lists("decoder.conv_pre.weight")?;
                *audio_statistics = opened.statistics(model.audio_vae.latent_channels)?;
                self.announcements.extend(opened.statistics_announcement()?);
            }
            Component::Decoder => {
                let (decoder, dims) = opened.replacement_decoder()?;
                model.replace_decoder(decoder, dims);
                model.variant.quantised.extend(decoder_file::packed_layers(&opened.catalog)?);
            }
            Component::Upscaler => {
                model.variant.upscaler_channels = Some(infer::size(&opened.catalog, "conv_in.weight")?[0])
            }
            Component::LightDecoder => {}
        }
        if opened.catalog.is_listed() {
            model.variant.quantised.extend(quantised::read(&opened.catalog, &mut self.announcements)?);
        }
        self.components.push(opened);
        Ok(())
    }

    /// llama.cpp's files keep the vision tower apart, in a file that h3run does not read.
    fn check_vision_tower(&self) -> Result {
        match self.component(Component::TextEncoder) {
            Some(opened) if self.config.model.vision.depth == 0 && opened.is_gguf()? => {
                let problem =
                    "it has no vision tower, which a request with inputs needs, and h3run reads no `mmproj` file";
                let remedy = "give --text-encoder a file that has one, such as those of unsloth/MiniMax-H3-GGUF";
                Err(Error::bad_file(&opened.catalog.path(), problem).remedy(remedy))
            }
            _ => Ok(()),
        }
    }

    /// Turns a failed check of the model into an error that names a file. A component that was assumed cannot be at
    /// fault, so the first one that was opened is named in its place.
    fn blame(&self, (component, problem): (Component, String)) -> Error {
        self.component(component)
            .or(self.components.first())
            .map_or(Error::failed(problem.clone()), |opened| opened.damaged(problem))
    }
}

/// A DiT's recipe before any LoRA: from its side file, else from its output heads, else from its name.
fn recipe_of(dit: &OpenedComponent, location: &Location, heads: Option<u32>) -> Result<Recipe> {
    let recipe = match location {
        Location::Folder { store, root, name } => Recipe::of_checkpoint(store, root, name)?,
        _ => Recipe::by_name(&dit.catalog.path()),
    };
    match (recipe.heads, heads) {
        (None, Some(count)) => Ok(Recipe::of_dit_heads(count, dit.lists(FIRST_GATE)?)),
        (Some(stated), _) if Some(stated) != heads => {
            let count = heads.unwrap_or(1);
            Err(dit.damaged(format!("{FASTH3_FILE} is for {stated} output heads, and this DiT has {count}")))
        }
        _ => Ok(recipe),
    }
}
