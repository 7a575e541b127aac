//! Finds each component: in a folder that has a config, or among loose files such as ComfyUI's.

use super::file_kind::{self, FastDit, catalog_of};
use crate::error::{Error, Result};
use crate::events::{PickReason, WeightsEvent};
use crate::weights::components::{COMFY_ID, OFFICIAL_ID, flag_of, folder_of, is_dit};
use crate::weights::formats::decoder_file;
use crate::weights::sources::local_files::{file_name, weight_files};
use crate::weights::sources::store::Store;
use crate::weights::sources::store_pool::StorePool;
use h3run_plan::{Component, TEXT_LAYERS};
use std::cmp::Reverse;
use std::path::{Path, PathBuf};
use std::rc::Rc;

/// How many levels are searched below one of ComfyUI's folders, since people sort their models into subfolders.
const DEPTH_MAX: usize = 3;
/// The words by which a file's name says that it is for FL2VA, and for Ref2VA.
const PARTITION_WORDS: [&str; 2] = ["fl2v", "ref2v"];

pub enum Location {
    /// A component's folder, `root` + `name`, which holds its config. `root` is empty or ends in a slash, and holds the
    /// schedulers' files.
    Folder { store: Rc<Store>, root: String, name: String },
    /// A local weight file with no config.
    File(PathBuf),
    /// A file on the Hub with no config, so that nothing is known of the component until the file has been fetched.
    Unfetched { store: Rc<Store>, file: String },
}

/// Why a component could not be opened, for a caller that treats the reasons differently.
pub enum ComponentError {
    /// The folder does not have this component of H3.
    Absent(Error),
    /// Several files would do, and only the user can choose.
    Ambiguous(Error),
    Other(Error),
}

impl From<Error> for ComponentError {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

impl From<ComponentError> for Error {
    fn from(error: ComponentError) -> Self {
        let (ComponentError::Absent(error) | ComponentError::Ambiguous(error) | ComponentError::Other(error)) = error;
        error
    }
}

/// Where a component is, and anything that the user should be told about that choice.
type SearchResult = Result<(Location, Vec<WeightsEvent<'static>>), ComponentError>;

pub struct Finder<'a> {
    /// Whether the request has references. H3 has one DiT for text and keyframes (FL2VA), and another for references
    /// (Ref2VA).
    pub has_references: bool,
    pub stores: &'a StorePool,
}

impl Finder<'_> {
    /// The official release's folders, or partitions, for its two DiTs: the one that this request needs, and then the
    /// other.
    pub fn partitions(&self) -> [&'static str; 2] {
        if self.has_references { ["Ref2VA", "FL2VA"] } else { ["FL2VA", "Ref2VA"] }
    }

    /// Resolves the path given to a component's own flag: a file, the component's folder, or a whole checkpoint.
    pub fn given(&self, path: &Path, component: Component) -> SearchResult {
        if path.is_dir() && path.join("config.json").exists() {
            return Ok((in_folder(path)?, Vec::new()));
        }
        let is_named_as_file = path.extension().is_some_and(|ending| ending == "safetensors" || ending == "gguf");
        if path.is_dir() || (!is_named_as_file && Store::is_hub_id(path)) {
            return self.within(&self.stores.open(flag_of(component), path)?, component);
        }
        // A file in an official folder stands for that folder, whose config also tells the order of the qkv rows.
        let name = file_name(path);
        let folder =
            path.parent().map(|folder| if folder.ends_with("source") { folder.join("..") } else { folder.into() });
        let is_official = ["model.", "model-0", "diffusion_pytorch_model"].iter().any(|stem| name.starts_with(stem));
        if let Some(folder) =
            folder.filter(|folder| is_official && path.exists() && folder.join("config.json").exists())
        {
            return Ok((in_folder(&Path::new(".").join(folder))?, Vec::new()));
        }
        let [needed, named] = self.partitions();
        let sign = if is_dit(component) { self.sign_of_other_dit(path) } else { None };
        let warning = sign.map(|sign| WeightsEvent::DitOfOtherPartition { name, sign, named, needed });
        Ok((Location::File(path.into()), Vec::from_iter(warning)))
    }

    /// Searches a whole checkpoint, or ComfyUI's models folder.
    pub fn within(&self, store: &Rc<Store>, component: Component) -> SearchResult {
        match self.configured_folder(store, component)? {
            Some(location) => Ok((location, Vec::new())),
            None => self.loose_file(store, component),
        }
    }

    fn configured_folder(&self, store: &Rc<Store>, component: Component) -> Result<Option<Location>> {
        let [partition, other] = self.partitions();
        let original = match component {
            Component::VideoVae => "video_vae",
            Component::TransformerRef => "transformer",
            _ => folder_of(component),
        };
        let mut candidates = vec![(String::new(), folder_of(component))];
        if let Some(own) = partition_of(store)? {
            if is_dit(component) && !own.eq_ignore_ascii_case(partition) {
                let problem = format!("it is the {other} half of H3, and this request needs {partition}");
                return Err(Error::bad_file(&store.path(""), problem).remedy("give that folder or their parent"));
            }
            candidates = vec![(String::new(), original)];
        }
        candidates.push((format!("{partition}/"), original));
        if !is_dit(component) {
            candidates.push((format!("{other}/"), original));
        }

        // The official repository holds the same weights in both layouts, so prefer the layout of which most is cached.
        if store.is_hub() {
            candidates.sort_by_cached_key(|(root, name)| {
                let files = weight_files(&store.path(&format!("{root}{name}")), 1);
                Reverse(files.iter().filter_map(|file| Some(file.metadata().ok()?.len())).sum::<u64>())
            });
        }

        // A partial download may have every config, and the weights of only one layout.
        let mut without_weights = None;
        for (root, name) in candidates {
            if store.has(&format!("{root}{name}/config.json"))? {
                let has_weights = store.is_hub() || !weight_files(&store.path(&format!("{root}{name}")), 1).is_empty();
                let location = Location::Folder { store: store.clone(), root, name: name.into() };
                if has_weights {
                    return Ok(Some(location));
                }
                without_weights.get_or_insert(location);
            }
        }
        Ok(without_weights)
    }

    fn loose_file(&self, store: &Rc<Store>, component: Component) -> SearchResult {
        let (folders, usual) = self.comfy_names(component);
        let (root, flag) = (store.path(""), flag_of(component));
        let models = if root.join("models").is_dir() && !root.join(folders[0]).is_dir() {
            root.join("models")
        } else {
            root.clone()
        };
        let mut files = weight_files(&models, 0);
        files.extend(folders.iter().flat_map(|folder| weight_files(&models.join(folder), DEPTH_MAX)));

        let (mut candidates, mut refusal) = (Vec::new(), None);
        let (other_dits, files): (Vec<_>, _) =
            files.into_iter().partition(|path| is_dit(component) && self.sign_of_other_dit(path).is_some());
        for path in files {
            match holds(&path, component) {
                Ok(true) => candidates.push(path),
                Err(error) if file_name(&path) == usual => return Err(error.into()),
                Err(error)
                    if is_named_for_h3(&path)
                        && file_name(&path).contains("audio") == (component == Component::AudioVae) =>
                {
                    refusal = Some(error)
                }
                _ => {}
            }
        }
        // Other models use Qwen text encoders too, so prefer a file that is named for H3.
        if component == Component::TextEncoder && candidates.iter().any(|path| is_named_for_h3(path)) {
            candidates.retain(|path| is_named_for_h3(path));
        }
        let usual_file = format!("{}/{usual}", folders[0]);
        let (path, reason) = match (&candidates[..], candidates.iter().find(|path| file_name(path) == usual)) {
            ([only], _) => (only.clone(), PickReason::OnlyCandidate),
            (all, Some(path)) => (path.clone(), PickReason::ComfyDefaultAmong { candidates: all.len(), flag }),
            ([], _) if store.offers(&usual_file)? => (store.path(&usual_file), PickReason::ComfyDefault),
            ([], _) => {
                let other_dit = other_dits.iter().find(|path| holds(path, component).unwrap_or(false));
                return Err(match (refusal, other_dit) {
                    (Some(error), _) => ComponentError::Other(error),
                    (None, Some(other)) => ComponentError::Absent(self.only_other_dit(&root, other, &usual_file)),
                    (None, None) => ComponentError::Absent(self.absence(store, component, &usual_file)?),
                });
            }
            (all, None) => {
                let line = |path: &PathBuf| {
                    format!("\n  {flag} {}  # {}", path.display(), file_kind::describe(path, component))
                };
                let list = String::from_iter(all.iter().map(line));
                let error = Error::bad_file(&root, "it holds several files that would do");
                return Err(ComponentError::Ambiguous(error.remedy(format!("choose one:{list}"))));
            }
        };
        // The file that cannot be read may be the one that the user meant.
        let mut announcements =
            Vec::from_iter(refusal.map(|error| WeightsEvent::FilePassedOver { cause: error.to_string() }));
        announcements.push(WeightsEvent::FilePicked { component: folder_of(component), path: path.clone(), reason });
        let location = if path.exists() {
            Location::File(path)
        } else {
            Location::Unfetched { store: store.clone(), file: usual_file }
        };
        Ok((location, announcements))
    }

    /// The error for a folder whose only DiT, `other`, is for another kind of request.
    fn only_other_dit(&self, folder: &Path, other: &Path, comfy_file: &str) -> Error {
        let ([needed, named], name) = (self.partitions(), file_name(other));
        let request = if self.has_references { "references need" } else { "a request without references needs" };
        let problem = format!("{request} H3's other DiT, {needed}, and it has only {named}'s, {name}");
        Error::bad_file(folder, problem).remedy(format!(
            "download {comfy_file} from {COMFY_ID} and put it beside that one, or give --transformer {COMFY_ID} to \
             have it fetched"
        ))
    }

    /// The error for a store in which a component was not found.
    fn absence(&self, store: &Rc<Store>, component: Component, comfy_file: &str) -> Result<Error> {
        let (folder, flag, [partition, _]) = (folder_of(component), flag_of(component), self.partitions());
        let lack = format!(
            "it has no {folder}/config.json as in the diffusers layout, no {partition}/ folder, and no file like \
             ComfyUI's {comfy_file}"
        );
        let remedy = format!("give a whole checkpoint, or that part with {flag}");
        let Some(id) = store.repo().map(|repo| repo.id()) else {
            return Ok(Error::bad_file(&store.path(""), lack).remedy(remedy));
        };
        if self.has_dit(store)? {
            return Ok(Error::bad_input(lack).at(id).remedy(remedy));
        }
        let problem = format!("{id} is not an H3 model in a layout that h3run can fetch: {lack}");
        Ok(Error::bad_input(problem).remedy(format!(
            "give the id of one, such as {OFFICIAL_ID} or {COMFY_ID}, or download an H3 file and give it with {flag}"
        )))
    }

    fn has_dit(&self, store: &Rc<Store>) -> Result<bool> {
        for dit in [Component::Transformer, Component::TransformerRef] {
            let (folders, usual) = self.comfy_names(dit);
            if self.configured_folder(store, dit)?.is_some() || store.offers(&format!("{}/{usual}", folders[0]))? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The folders in which ComfyUI looks for a component, and the file that its workflow templates load.
    fn comfy_names(&self, component: Component) -> (&'static [&'static str], &'static str) {
        let dits = &["diffusion_models", "unet"];
        match component {
            Component::Transformer => (dits, "minimax_h3_fl2va_pruned_int8_convrot.safetensors"),
            Component::TransformerRef => (dits, "minimax_h3_ref2va_pruned_int8_convrot.safetensors"),
            Component::TextEncoder => (&["text_encoders", "clip"], "qwen3vl_32b_minimax_h3_nvfp4_awq.safetensors"),
            Component::Decoder => (&["vae"], "minimax_h3_sol_vae_int8_convrot.safetensors"),
            Component::VideoVae => (&["vae"], "minimax_h3_video_vae_int8_convrot.safetensors"),
            Component::AudioVae => (&["vae"], "minimax_h3_audio_vae_fp32.safetensors"),
            Component::LightDecoder => (&["vae_approx"], "taeh3.safetensors"),
            Component::Upscaler => {
                (&["latent_upscale_models"], "minimax_h3_latent_upscaler_3d_conv_v1_bf16.safetensors")
            }
        }
    }

    /// What shows that a file is the DiT which this request does not need: its "name" or its "tensors". The two official
    /// DiTs have the same tensors, so one whose name mentions neither partition is accepted for both.
    fn sign_of_other_dit(&self, path: &Path) -> Option<&'static str> {
        if PARTITION_WORDS.iter().any(|word| file_name(path).contains(word)) {
            return self.is_for_other_partition(path).then_some("name");
        }
        let other = if self.has_references { FastDit::FastH3 } else { FastDit::Omni };
        (file_kind::fast_dit(path) == Some(other)).then_some("tensors")
    }

    /// Whether a file's name mentions only the partition that this request does not need.
    pub fn is_for_other_partition(&self, path: &Path) -> bool {
        let [is_fl2va, is_ref2va] = PARTITION_WORDS.map(|word| file_name(path).contains(word));
        if self.has_references { is_fl2va && !is_ref2va } else { is_ref2va && !is_fl2va }
    }
}

fn is_named_for_h3(path: &Path) -> bool {
    file_name(path).contains("h3")
}

fn in_folder(folder: &Path) -> Result<Location> {
    let folder = if folder.file_name().is_some() { Ok(folder.into()) } else { folder.canonicalize() };
    let (store, name) = Store::beside(&folder.map_err(Error::failed)?)?;
    Ok(Location::Folder { store, root: String::new(), name })
}

/// Which partition of the official release a folder is, if it is one.
fn partition_of(store: &Store) -> Result<Option<String>> {
    if store.is_hub() || !store.has("model_index.json")? {
        return Ok(None);
    }
    let index: serde_json::Value = store.json("model_index.json")?;
    Ok(index["_minimax_h3"]["partition"].as_str().map(String::from))
}

/// Whether a file has a tensor that only this component of H3 has.
pub fn holds(path: &Path, component: Component) -> Result<bool> {
    let catalog = catalog_of(path, component)?;
    if component == Component::VideoVae && decoder_file::describe(catalog.header(0)?).is_some() {
        return Ok(false);
    }
    catalog.has(&match component {
        Component::TextEncoder => format!("model.language_model.layers.{}.self_attn.q_norm.weight", TEXT_LAYERS - 1),
        Component::Transformer | Component::TransformerRef => "token_refiner.final_norm.weight".into(),
        Component::VideoVae | Component::Decoder => "decoder.register_tokens".into(),
        Component::AudioVae => "dec_in_proj.weight".into(),
        // This layer doubles the frames. The 2D decoder of the same name has no such layer.
        Component::LightDecoder => "decoder.19.conv.weight".into(),
        Component::Upscaler => "in_blocks.1.dwconv.weight".into(),
    })
}
