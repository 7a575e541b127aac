//! Finds Sol-H3-VAE: in ComfyUI's folder, or on the Hub.

use crate::error::Result;
use crate::events::{PickReason, WeightsEvent};
use crate::weights::formats::decoder_file::is_sol;
use crate::weights::formats::header::Header;
use crate::weights::options::Purpose;
use crate::weights::sources::hub::{PinnedOnHub, Settings};
use crate::weights::sources::local_files::{file_name, weight_files};
use crate::weights::sources::store::Store;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;

/// Where ComfyUI keeps its int8 copy, within its models folder and in its repository.
const COMFY_FILE: &str = "vae/minimax_h3_sol_vae_int8_convrot.safetensors";
/// NVIDIA's release, in f32.
const PINNED: PinnedOnHub = PinnedOnHub {
    id: "Efficient-Large-Model/Sol-H3-VAE",
    file: "sol_h3_vae.safetensors",
    sha256: "8658f1e85b5997c4ba716406a2f148bfa36cf97d4d5fcd402c7bd341f54e77a1",
};
/// How many levels are searched below ComfyUI's folder, since people sort their models into subfolders.
const DEPTH_MAX: usize = 3;

/// Returns `None` for a plan that would have to fetch the file. `base` is `--model-path`.
pub fn find(
    base: Option<&Store>,
    purpose: Purpose,
    announcements: &mut Vec<WeightsEvent<'static>>,
) -> Result<Option<PathBuf>> {
    if let Some(base) = base
        && let Some(path) = in_comfy_folder(base)?
    {
        let (component, reason) = ("Sol decoder", PickReason::TensorsAlone);
        announcements.push(WeightsEvent::FilePicked { component, path: path.clone(), reason });
        return Ok(Some(path));
    }
    on_hub(base, purpose).map_err(|error| {
        let PinnedOnHub { id, file, .. } = PINNED;
        let remedy = format!("give --decoder full; or download {file} from {id}, and give that to --decoder");
        error.at("the Sol decoder").remedy(remedy)
    })
}

/// Of several copies, this takes ComfyUI's int8 one, and otherwise the first by name.
fn in_comfy_folder(base: &Store) -> Result<Option<PathBuf>> {
    let folders = ["vae", "models/vae"].map(|folder| base.path(folder));
    let mut files = Vec::from_iter(folders.iter().flat_map(|folder| weight_files(folder, DEPTH_MAX)));
    files.extend(weight_files(&base.path(""), 0));
    files.sort_by_key(|path| !path.ends_with(COMFY_FILE));
    let mut first_damage = Ok(None);
    for path in files {
        match Header::read(&path) {
            Ok(header) if is_sol(&header) => return Ok(Some(path)),
            // Other models' files lie in the same folder, and may be damaged or in other formats.
            Err(error) if ["sol", "h3", "vae"].iter().all(|word| file_name(&path).contains(word)) => {
                first_damage = first_damage.and(Err(error));
            }
            _ => {}
        }
    }
    first_damage
}

fn on_hub(base: Option<&Store>, purpose: Purpose) -> Result<Option<PathBuf>> {
    let settings = Settings::from_env()?;
    let cached = PINNED.cached(&settings);
    if cached.is_some() || purpose == Purpose::Plan {
        return Ok(cached);
    }
    // ComfyUI's copy is under a third of the size, so it is taken if --model-path is a repository that has it.
    if let Some(base) = base
        && base.offers(COMFY_FILE)?
    {
        base.fetch(&[COMFY_FILE.into()], &AtomicBool::new(false))?;
        return Ok(Some(base.path(COMFY_FILE)));
    }
    PINNED.fetch(&settings).map(Some)
}
