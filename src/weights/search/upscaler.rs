//! Finds the latent upscaler: where the user says, in ComfyUI's folder, or on the Hub.

use super::finder::holds;
use crate::error::{Error, Result};
use crate::events::{PickReason, WeightsEvent};
use crate::weights::options::Purpose;
use crate::weights::sources::hub::{PinnedOnHub, Settings};
use crate::weights::sources::local_files::{file_name, weight_files};
use crate::weights::sources::store::Store;
use h3run_plan::Component::Upscaler;
use std::path::{Path, PathBuf};

/// Where ComfyUI keeps it, within its models folder.
pub const COMFY_FILE: &str = "latent_upscale_models/minimax_h3_latent_upscaler_3d_conv_v1_bf16.safetensors";
/// The width of the published file, which a plan assumes if it has none.
pub const PUBLISHED_CHANNELS: u32 = 512;
/// Its author's release, under the Apache 2.0 licence.
const PINNED: PinnedOnHub = PinnedOnHub {
    id: "LBH-123-AI/Minimax_h3_latent_Upscaler",
    file: "minimax_h3_latent_upscaler_3d_conv_v1/minimax_h3_latent_upscaler_3d_conv_v1_bf16.safetensors",
    sha256: "4f57821f5837f32f7142b67d815606dbd7550f194e5c769f7d6c3f83b146a5e6",
};
/// How many levels are searched below ComfyUI's folder, since people sort their models into subfolders.
const DEPTH_MAX: usize = 3;

/// Checks the file of `--upscaler`.
pub fn check_given(path: &Path) -> Result {
    let problem = match path.is_file() {
        true if holds(path, Upscaler)? => return Ok(()),
        true => "it does not have the tensors of H3's 3D latent upscaler",
        false => "there is no such file",
    };
    let error = Error::bad_input(problem).at(format!("--upscaler {}", path.display()));
    Err(error.remedy(format!("give --upscaler auto, or download {} from {}", PINNED.file, PINNED.id)))
}

/// Returns `None` for a plan that would have to fetch the file. `base` is `--model-path`.
pub fn find(
    base: Option<&Store>,
    purpose: Purpose,
    announcements: &mut Vec<WeightsEvent<'static>>,
) -> Result<Option<PathBuf>> {
    if let Some(base) = base
        && let Some(path) = in_comfy_folder(base)?
    {
        let (component, reason) = ("upscaler", PickReason::HasItsTensors);
        announcements.push(WeightsEvent::FilePicked { component, path: path.clone(), reason });
        return Ok(Some(path));
    }
    let settings = Settings::from_env()?;
    if purpose == Purpose::Plan {
        return Ok(PINNED.cached(&settings));
    }
    let remedy = format!("download {} from {}, and give that to --upscaler", PINNED.file, PINNED.id);
    PINNED.fetch(&settings).map(Some).map_err(|error| error.at("the upscaler").remedy(remedy))
}

fn in_comfy_folder(base: &Store) -> Result<Option<PathBuf>> {
    let usual_name = file_name(Path::new(COMFY_FILE));
    let folders = ["latent_upscale_models", "models/latent_upscale_models"].map(|folder| base.path(folder));
    let mut found = Vec::new();
    for path in folders.iter().flat_map(|folder| weight_files(folder, DEPTH_MAX)) {
        if file_name(&path) == usual_name {
            return check_given(&path).map(|()| Some(path));
        }
        // Other models' upscalers lie in the same folder, and may be damaged or in other formats.
        if holds(&path, Upscaler).unwrap_or(false) {
            found.push(path);
        }
    }
    if found.len() > 1 {
        let list = String::from_iter(found.iter().map(|path| format!("\n  --upscaler {}", path.display())));
        return Err(Error::bad_file(&base.path(""), "it holds several upscalers").remedy(format!("choose one:{list}")));
    }
    Ok(found.pop())
}
