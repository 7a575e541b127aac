//! Finds the files that a graph names. ComfyUI keeps them in `input/` and `models/`, beside its `output/`.

use crate::request::settings::Settings;
use crate::store::files::real_path;
use crate::store::search::paths_named;
use crate::weights::files_named;
use std::path::{Component, Path, PathBuf};

pub struct Files {
    /// The weights that the user has chosen, or else the `models/` of the ComfyUI that saved the graph.
    pub model_path: Option<PathBuf>,
    /// The folders that may be ComfyUI's own.
    homes: Vec<PathBuf>,
    graph_folder: PathBuf,
}

impl Files {
    pub fn new(graph: &Path, typed: &Settings, saved: &Settings) -> Self {
        let chosen = typed.weights.model_path.clone().or(saved.weights.model_path.clone());
        let mut homes = Vec::new();
        for path in [graph].into_iter().chain(chosen.as_deref()) {
            homes
                .extend(real_path(path).ancestors().filter(|folder| folder.join("models").is_dir()).map(PathBuf::from));
        }
        let beside =
            homes.iter().map(|home| home.join("models")).find(|models| models.join("diffusion_models").is_dir());
        Self { model_path: chosen.or(beside), homes, graph_folder: graph.parent().unwrap_or(graph).into() }
    }

    /// A picture, a clip or a sound. The name may end in the folder that it is in, as in `fox.png [output]`.
    pub fn input(&self, given: &str) -> Option<PathBuf> {
        let (name, folder) = split_folder(given);
        let in_homes = self.homes.iter().map(|home| home.join(folder).join(&name)).find(|path| path.is_file());
        let below = || paths_named(name.file_name()?, &[&self.graph_folder, Path::new("")]).find(|path| path.is_file());
        in_homes.or_else(below)
    }

    pub fn weights(&self, given: &str) -> Option<PathBuf> {
        let (folder, name) = (self.model_path.as_ref()?, split_folder(given).0);
        let names = [name.as_path(), Path::new(name.file_name()?)];
        names.into_iter().find_map(|name| files_named(folder, name).into_iter().next())
    }
}

/// The name of a file that a graph names, without any folder.
pub fn bare_name(given: &str) -> PathBuf {
    split_folder(given).0.file_name().unwrap_or_default().into()
}

/// A name as a path that cannot leave its folder, and which of ComfyUI's folders that is.
fn split_folder(given: &str) -> (PathBuf, &'static str) {
    let annotated = ["input", "output", "temp"]
        .into_iter()
        .find_map(|folder| Some((given.strip_suffix(&format!(" [{folder}]"))?, folder)));
    let (name, folder) = annotated.unwrap_or((given, "input"));
    let name = PathBuf::from(name.replace('\\', "/"));
    (name.components().filter(|part| matches!(part, Component::Normal(_))).collect(), folder)
}
