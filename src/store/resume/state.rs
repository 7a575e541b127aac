//! A shot's saved state. Its file is named after the shot's fingerprint, so no other request can use or overwrite it.

use crate::error::{Error, Result};
use crate::events::{JobEvent, emit};
use crate::store::destinations::OutputPaths;
use crate::store::files::own_names::{MARKER_ENDING, STATE_ENDING};
use crate::store::fingerprint::Fingerprint;
use crate::store::latents::{LatentFile, LatentShape};
use h3run_plan::{Model, Request, draft_canvas};
use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

#[derive(Clone)]
pub struct State {
    /// The latents after the latest pass.
    pub path: PathBuf,
    pub fingerprint: String,
    /// A file that exists from when the take is finished until its whole command is. A batch has a manifest instead.
    pub marker: PathBuf,
}

impl State {
    pub fn new(fingerprint: String, folder: &Path, OutputPaths { video, dump, latents, .. }: &OutputPaths) -> Self {
        let file = |fingerprint: &str, ending: &str| folder.join(format!("h3run-{}.{ending}", &fingerprint[..16]));
        // The same take with other output files has yet to be made, so the marker depends on their names.
        let names = [video, dump, latents].map(|path| Some(path.as_ref()?.as_os_str().as_bytes()));
        let marker = file(&Fingerprint::new().with((&fingerprint, names)).finish(), MARKER_ENDING);
        Self { path: file(&fingerprint, STATE_ENDING), fingerprint, marker }
    }

    /// Opens the saved state, if there is any. Damaged state is set aside, and then counts as none.
    pub fn load(&self, model: &Model, request: &Request) -> Result<Option<LatentFile>> {
        if self.path.symlink_metadata().is_err() {
            return Ok(None);
        }
        let suits = |found: &LatentFile| {
            let is_draft = found.about.passes_done <= request.schedule.draft_passes();
            let canvas = if is_draft { draft_canvas(request.canvas()) } else { request.canvas() };
            found.shape == LatentShape::of_size(model, canvas, request.frames)
                && (1..=request.schedule.passes()).contains(&found.about.passes_done)
        };
        let problem = match LatentFile::open(&self.path) {
            Ok(found) if found.about.fingerprint != self.fingerprint => {
                Error::bad_input("it belongs to another request")
            }
            Ok(found) if suits(&found) => return Ok(Some(found)),
            Ok(_) => Error::bad_input("it does not suit this request"),
            Err(error) => error.without_remedy(),
        };
        let aside = self.path.with_extension("damaged");
        std::fs::rename(&self.path, &aside).map_err(|error| {
            Error::bad_file(&self.path, "it is damaged, and cannot be moved").caused_by(error).remedy("delete it")
        })?;
        emit(JobEvent::StateDamaged { problem: &problem, moved_to: &aside });
        Ok(None)
    }

    /// Removes the state and the marker. Failure is ignored, since a file that stays does no harm.
    pub fn remove(&self) {
        _ = [&self.path, &self.marker].map(std::fs::remove_file);
    }

    pub fn remove_marker(&self) {
        _ = std::fs::remove_file(&self.marker);
    }
}

/// Reports the saved state in these takes' folders that belongs to none of them.
pub fn mention_other_states<'a>(states: impl Iterator<Item = &'a State>) {
    let own = BTreeSet::from_iter(states.map(|state| &state.path));
    for folder in BTreeSet::from_iter(own.iter().filter_map(|path| path.parent())) {
        let paths = folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
        let is_other = |path: &PathBuf| path.extension() == Some(STATE_ENDING.as_ref()) && !own.contains(path);
        let others = Vec::from_iter(paths.filter(is_other));
        if let Some(first) = others.iter().min() {
            emit(JobEvent::OtherStatesFound { first, count: others.len() });
        }
    }
}
