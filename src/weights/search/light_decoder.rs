//! Finds TAEH3, the light video decoder: in ComfyUI's folder, or at its author's address.

use super::finder::holds;
use crate::error::{Error, Result};
use crate::events::{PickReason, WeightsEvent, emit};
use crate::runtime::cache;
use crate::weights::options::Purpose;
use crate::weights::sources::hub::{PinnedFile, Settings};
use crate::weights::sources::local_files::{file_name, weight_files};
use crate::weights::sources::store::Store;
use h3run_plan::Component::LightDecoder;
use std::path::PathBuf;

/// Where ComfyUI keeps it, within its models folder.
pub const COMFY_FILE: &str = "vae_approx/taeh3.safetensors";
/// Ollin Boer Bohan's release, under the MIT licence.
const PINNED: PinnedFile = PinnedFile {
    url: "https://raw.githubusercontent.com/madebyollin/taehv/62f7591f59dfbb4c3c02b7a621d180a9eeaba26c/safetensors/\
          taeh3.safetensors",
    sha256: "4fd022bfcab08772fe0536b17ea1a3bbb5625be11e397868d1c5d891863d4c13",
};

/// Returns `None` for a plan that would have to fetch the file. `base` is `--model-path`.
pub fn find(
    base: Option<&Store>,
    purpose: Purpose,
    announcements: &mut Vec<WeightsEvent<'static>>,
) -> Result<Option<PathBuf>> {
    match base.map(|base| in_comfy_folder(base, announcements)).transpose()?.flatten() {
        Some(path) => Ok(Some(path)),
        None => cached(purpose),
    }
}

/// The light decoder's file if it is on this machine, for previews, which can do without it. A file that cannot be
/// opened counts as absent.
pub fn at_hand(base: Option<&Store>, announcements: &mut Vec<WeightsEvent<'static>>) -> Option<PathBuf> {
    find(base, Purpose::Plan, announcements).ok().flatten()
}

fn in_comfy_folder(base: &Store, announcements: &mut Vec<WeightsEvent<'static>>) -> Result<Option<PathBuf>> {
    let folders = ["vae_approx", "models/vae_approx"].map(|folder| base.path(folder));
    let mut files = Vec::from_iter(folders.iter().flat_map(|folder| weight_files(folder, 1)));
    // Other models' tiny decoders lie in the same folder, and some have the same shapes, so the name counts too.
    files.retain(|path| file_name(path).contains("h3"));
    let mut first_damage = Ok(None);
    for path in files {
        match holds(&path, LightDecoder) {
            Ok(true) => {
                let (component, reason) = ("light decoder", PickReason::HasItsTensors);
                announcements.push(WeightsEvent::FilePicked { component, path: path.clone(), reason });
                return Ok(Some(path));
            }
            // This is said at once, since it explains the download or the error that may follow.
            Ok(false) => emit(WeightsEvent::NotTaeh3 { path }),
            Err(error) => first_damage = first_damage.and(Err(error)),
        }
    }
    first_damage
}

fn cached(purpose: Purpose) -> Result<Option<PathBuf>> {
    let remedy = format!("give --decoder full; or download it yourself, and put it at ComfyUI's {COMFY_FILE}");
    let path = cache::path(&format!("taeh3-{}.safetensors", &PINNED.sha256[..8]));
    match path {
        Some(path) if PINNED.is_at(&path) => Ok(Some(path)),
        _ if purpose == Purpose::Plan => Ok(None),
        Some(path) => PINNED.fetch(&path, &Settings::from_env()?).map(|()| Some(path)),
        None => Err(Error::bad_input(format!("there is no home folder to hold {}", PINNED.url))),
    }
    .map_err(|error| error.at("the light decoder").remedy(remedy))
}
