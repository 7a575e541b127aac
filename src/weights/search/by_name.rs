//! Finds a weight file in ComfyUI's folders, or in a checkpoint's, by its name alone.

use crate::error::{Error, Result};
use crate::weights::options::WeightOptions;
use crate::weights::sources::local_files::weight_files;
use crate::weights::sources::store::Store;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

/// The levels of folders that are searched. People sort their LoRAs into a few.
const DEPTH_MAX: usize = 4;

/// The weight files below `folder` whose paths end in `name`, with or without its extension.
pub fn files_named(folder: &Path, name: &Path) -> Vec<PathBuf> {
    let is_named = |path: &PathBuf| path.ends_with(name) || path.with_extension("").ends_with(name);
    weight_files(folder, DEPTH_MAX).into_iter().filter(is_named).collect()
}

/// Finds the file of `--lora NAME`. A name that is found nowhere is returned as it is, for opening it to report.
pub fn find_lora(name: &Path, options: &WeightOptions) -> Result<PathBuf> {
    if name.symlink_metadata().is_ok() || name.is_absolute() {
        return Ok(name.into());
    }
    // A DiT that is named alone lies in ComfyUI's `diffusion_models`, beside `loras`.
    let of_dit =
        options.transformer.iter().filter_map(|file| Some(std::path::absolute(file).ok()?.parent()?.parent()?.into()));
    let roots = options.model_path.clone().into_iter().chain(of_dit);
    for folder in roots.flat_map(|root: PathBuf| ["loras", "models/loras"].map(|folder| root.join(folder))) {
        let exact = [name.into(), name.with_added_extension("safetensors")].map(|name| folder.join(name));
        let found =
            exact.into_iter().find(|path| path.exists()).map_or_else(|| files_named(&folder, name), |path| vec![path]);
        if BTreeSet::from_iter(found.iter().map(|path| path.canonicalize().ok())).len() > 1 {
            let problem = format!("it could be {} or {}", found[0].display(), found[1].display());
            return Err(Error::bad_file(name, problem).at("--lora").remedy("give its folder too"));
        }
        if let Some(path) = found.into_iter().next() {
            return Ok(path);
        }
    }
    // ComfyUI's repository on the Hub has the same folders.
    let is_bare = name.components().count() == 1;
    let repository = options.model_path.as_ref().filter(|path| is_bare && Store::is_hub_id(path));
    let has_extension = name.extension().is_some_and(|extension| extension == "safetensors");
    let file = if has_extension { name.into() } else { name.with_added_extension("safetensors") };
    Ok(repository.map_or_else(|| name.into(), |id| id.join("loras").join(file)))
}
