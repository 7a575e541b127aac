//! Finds each component: in a folder that has a config, or among loose files such as ComfyUI's.

use super::catalog::Catalog;
use super::names::QkvLayout;
use super::{COMFY_ID, OFFICIAL_ID, Store, Stores, flag_of, folder_of};
use crate::error::{Error, Result};
use h3run_plan::{Component, TEXT_LAYERS};
use std::cmp::Reverse;
use std::path::{Path, PathBuf};
use std::rc::Rc;

/// Below one of ComfyUI's folders, where people sort their models into more.
const DEPTH_MAX: usize = 3;

pub enum Place {
    /// `root` is empty or ends in a slash. The schedule's files are in it, and the config in `root` + `name`.
    Folder {
        store: Rc<Store>,
        root: String,
        name: String,
    },
    File(PathBuf),
    /// A file of a Hub repository. It has no config, so nothing is known of the part until it has been fetched.
    Unfetched {
        store: Rc<Store>,
        file: String,
    },
}

pub struct Finder<'a> {
    /// Text and keyframes have one DiT, and references another.
    pub has_references: bool,
    pub stores: &'a Stores,
    pub notes: &'a mut Vec<String>,
}

impl Finder<'_> {
    /// The official release's folder for this request, and then the other one.
    pub fn partitions(&self) -> [&'static str; 2] {
        if self.has_references { ["Ref2VA", "FL2VA"] } else { ["FL2VA", "Ref2VA"] }
    }

    /// What a component's own flag names: a file, its folder, or a whole checkpoint to take it from.
    pub fn given(&mut self, path: &Path, component: Component) -> Result<Place> {
        if path.is_dir() && path.join("config.json").exists() {
            return in_folder(path);
        }
        if path.is_dir() || (path.extension().is_none_or(|ending| ending != "safetensors") && Store::is_hub_id(path)) {
            return self.within(&self.stores.open(flag_of(component), path)?, component);
        }
        // A file of an official folder means that folder, which has the config and says the order of rows.
        let name = file_name(path);
        let folder =
            path.parent().map(|folder| if folder.ends_with("source") { folder.join("..") } else { folder.into() });
        let is_official = ["model.", "model-0", "diffusion_pytorch_model"].iter().any(|stem| name.starts_with(stem));
        if let Some(folder) =
            folder.filter(|folder| is_official && path.exists() && folder.join("config.json").exists())
        {
            return in_folder(&Path::new(".").join(folder));
        }
        if is_dit(component) && self.is_for_other_partition(path) {
            let [needed, other] = self.partitions();
            self.notes
                .push(format!("warning: by its name {name} is {other}'s DiT, and this request is for {needed}'s"));
        }
        Ok(Place::File(path.into()))
    }

    pub fn within(&mut self, store: &Rc<Store>, component: Component) -> Result<Place> {
        match self.configured_folder(store, component)? {
            Some(place) => Ok(place),
            None => self.loose_file(store, component),
        }
    }

    fn configured_folder(&self, store: &Rc<Store>, component: Component) -> Result<Option<Place>> {
        let [partition, other] = self.partitions();
        let original = match component {
            Component::VideoVae => "video_vae",
            Component::TransformerRef => "transformer",
            _ => folder_of(component),
        };
        let mut candidates = vec![(String::new(), folder_of(component))];
        if let Some(own) = partition_of(store)? {
            if is_dit(component) && !own.eq_ignore_ascii_case(partition) {
                return Err(Error::bad_file(
                    &store.path(""),
                    format!(
                        "it is the {other} half of H3, and this request needs {partition}; give that folder or \
                         their parent"
                    ),
                ));
            }
            candidates = vec![(String::new(), original)];
        }
        candidates.push((format!("{partition}/"), original));
        candidates.extend((!is_dit(component)).then(|| (format!("{other}/"), original)));

        // The official repository holds the same weights in both layouts, so take the one that has most in the cache.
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
                let place = Place::Folder { store: store.clone(), root, name: name.into() };
                if has_weights {
                    return Ok(Some(place));
                }
                without_weights.get_or_insert(place);
            }
        }
        Ok(without_weights)
    }

    fn loose_file(&mut self, store: &Rc<Store>, component: Component) -> Result<Place> {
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
        for path in files.into_iter().filter(|path| !(is_dit(component) && self.is_for_other_partition(path))) {
            match holds(&path, component) {
                Ok(true) => candidates.push(path),
                Err(error) if file_name(&path) == usual => return Err(error),
                Err(error)
                    if is_named_for_h3(&path)
                        && file_name(&path).contains("audio") == (component == Component::AudioVae) =>
                {
                    refusal = Some(error)
                }
                _ => {}
            }
        }
        // Other models use text encoders of the same family.
        if component == Component::TextEncoder && candidates.iter().any(|path| is_named_for_h3(path)) {
            candidates.retain(|path| is_named_for_h3(path));
        }
        let usual_file = format!("{}/{usual}", folders[0]);
        let (path, reason) = match (&candidates[..], candidates.iter().find(|path| file_name(path) == usual)) {
            ([only], _) => (only.clone(), "the only one for this request".into()),
            (all, Some(path)) => (path.clone(), format!("ComfyUI's default among {}; {flag} takes another", all.len())),
            ([], _) if store.offers(&usual_file)? => (store.path(&usual_file), "ComfyUI's default".into()),
            ([], _) => return Err(refusal.map_or_else(|| self.lacks(store, component, &usual_file), Ok)?),
            (all, None) => {
                let list = String::from_iter(all.iter().map(|path| format!("\n  {flag} {}", path.display())));
                return Err(Error::bad_file(&root, format!("it holds several files that would do; choose one:{list}")));
            }
        };
        self.notes.push(format!("Found {}: {} ({reason})", folder_of(component), path.display()));
        Ok(if path.exists() { Place::File(path) } else { Place::Unfetched { store: store.clone(), file: usual_file } })
    }

    /// The error for a store in which a component was not found.
    fn lacks(&self, store: &Rc<Store>, component: Component, comfy_file: &str) -> Result<Error> {
        let (folder, flag, [partition, _]) = (folder_of(component), flag_of(component), self.partitions());
        let lack = format!(
            "it has no {folder}/config.json as in the diffusers layout, no {partition}/ folder, and no file like \
             ComfyUI's {comfy_file}"
        );
        let remedy = format!("give a whole checkpoint, or that part with {flag}");
        let Some(id) = store.repo().map(|repo| repo.id()) else {
            return Ok(Error::bad_file(&store.path(""), format!("{lack}; {remedy}")));
        };
        Ok(Error::bad_input(if self.has_dit(store)? {
            format!("{id}: {lack}; {remedy}")
        } else {
            format!(
                "{id} is not an H3 model in a layout that h3run can fetch: {lack}; give the id of one, such as \
                 {OFFICIAL_ID} or {COMFY_ID}, or download an H3 file and give it with {flag}"
            )
        }))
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

    /// The folders in which ComfyUI looks, and the file that its templates load.
    fn comfy_names(&self, component: Component) -> (&'static [&'static str], &'static str) {
        let dits = &["diffusion_models", "unet"];
        match component {
            Component::Transformer => (dits, "minimax_h3_fl2va_pruned_int8_convrot.safetensors"),
            Component::TransformerRef => (dits, "minimax_h3_ref2va_pruned_int8_convrot.safetensors"),
            Component::TextEncoder => (&["text_encoders", "clip"], "qwen3vl_32b_minimax_h3_nvfp4_awq.safetensors"),
            Component::VideoVae => (&["vae"], "minimax_h3_video_vae_int8_convrot.safetensors"),
            Component::AudioVae => (&["vae"], "minimax_h3_audio_vae_fp32.safetensors"),
        }
    }

    /// Both DiTs have the same tensors, so only a name can tell. One that says neither may be either.
    pub fn is_for_other_partition(&self, path: &Path) -> bool {
        let [is_fl2va, is_ref2va] = ["fl2v", "ref2v"].map(|word| file_name(path).contains(word));
        if self.has_references { is_fl2va && !is_ref2va } else { is_ref2va && !is_fl2va }
    }
}

fn is_dit(component: Component) -> bool {
    matches!(component, Component::Transformer | Component::TransformerRef)
}

/// In lower case.
pub fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().to_lowercase()
}

fn is_named_for_h3(path: &Path) -> bool {
    file_name(path).contains("h3")
}

fn in_folder(folder: &Path) -> Result<Place> {
    let folder = if folder.file_name().is_some() { Ok(folder.into()) } else { folder.canonicalize() };
    let (store, name) = Store::beside(&folder.map_err(|error| Error::failed(error.to_string()))?)?;
    Ok(Place::Folder { store, root: String::new(), name })
}

/// Which half of the official release a folder is, if it is one.
fn partition_of(store: &Store) -> Result<Option<String>> {
    if store.is_hub() || !store.has("model_index.json")? {
        return Ok(None);
    }
    let index: serde_json::Value = store.json("model_index.json")?;
    Ok(index["_minimax_h3"]["partition"].as_str().map(String::from))
}

/// In order. GGUF files are among them, so that they can be refused by name.
pub fn weight_files(folder: &Path, depth: usize) -> Vec<PathBuf> {
    let mut paths = Vec::from_iter(folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()));
    paths.sort();
    let files =
        paths.into_iter().filter(|path| !file_name(path).starts_with('.')).flat_map(|path| match path.extension() {
            _ if path.is_dir() => depth.checked_sub(1).map_or(Vec::new(), |depth| weight_files(&path, depth)),
            Some(ending) if ["safetensors", "sft", "gguf"].iter().any(|known| ending.eq_ignore_ascii_case(known)) => {
                vec![path]
            }
            _ => Vec::new(),
        });
    files.collect()
}

/// Whether a file has a tensor that only this component of H3 has.
pub fn holds(path: &Path, component: Component) -> Result<bool> {
    let (store, file) = Store::beside(path)?;
    Catalog::of_file(store, file, component, QkvLayout::Stacked).has(&match component {
        Component::TextEncoder => format!("model.language_model.layers.{}.self_attn.q_norm.weight", TEXT_LAYERS - 1),
        Component::Transformer | Component::TransformerRef => "token_refiner.final_norm.weight".into(),
        Component::VideoVae => "decoder.register_tokens".into(),
        Component::AudioVae => "dec_in_proj.weight".into(),
    })
}
