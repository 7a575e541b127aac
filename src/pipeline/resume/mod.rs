//! What a take leaves beside its output, so that the same command can go on from where it stopped.
//!
//! Files are named after the take's fingerprint, so no other request can use them or overwrite them.

mod fingerprint;
mod journal;

pub use fingerprint::{Fingerprint, Stamps};
pub use journal::Journal;

use crate::error::{Error, Result};
use crate::events::{PipelineEvent, emit};
use crate::pipeline::output::{About, Destinations, Latents, PendingFile};
use h3run_plan::{Model, Request};
use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

const STATE_ENDING: &str = "resume";

#[derive(Clone)]
pub struct State {
    /// The latents after the latest pass.
    pub path: PathBuf,
    pub fingerprint: String,
    /// Exists from when the take is finished until its whole batch is.
    marker: PathBuf,
}

impl State {
    pub fn new(fingerprint: String, destinations: &Destinations) -> Result<Self> {
        let (Destinations { video, dump, latents }, folder) = (destinations, destinations.folder()?);
        let file = |fingerprint: &str, ending: &str| folder.join(format!("h3run-{}.{ending}", &fingerprint[..16]));
        // The same take with other output files has yet to be made, so the marker depends on their names.
        let names = [video, dump, latents].map(|path| Some(path.as_ref()?.as_os_str().as_bytes()));
        let marker = file(&Fingerprint::new().with((&fingerprint, names)).finish(), "done");
        Ok(Self { path: file(&fingerprint, STATE_ENDING), fingerprint, marker })
    }

    /// Damaged state is set aside, and then counts as none.
    pub fn load(&self, model: &Model, request: &Request) -> Result<Option<Latents>> {
        if self.path.symlink_metadata().is_err() {
            return Ok(None);
        }
        let suits = |found: &Latents| {
            found.shapes() == Latents::new(model, request, About::default()).shapes()
                && (1..=request.schedule.passes()).contains(&found.about.passes_done)
        };
        let problem = match Latents::read(&self.path) {
            Ok((found, _)) if found.about.fingerprint != self.fingerprint => {
                Error::bad_input("it belongs to another request")
            }
            Ok((found, _)) if suits(&found) => return Ok(Some(found)),
            Ok(_) => Error::bad_input("it does not suit this request"),
            Err(error) => error.without_remedy(),
        };
        let aside = self.path.with_extension("damaged");
        std::fs::rename(&self.path, &aside).map_err(|error| {
            Error::bad_file(&self.path, "it is damaged, and cannot be moved").caused_by(error).remedy("delete it")
        })?;
        emit(PipelineEvent::StateDamaged { problem: &problem, moved_to: &aside });
        Ok(None)
    }

    /// The file that this take made, if an earlier run of its batch finished it.
    pub fn finished_as(&self) -> Option<PathBuf> {
        let path = PathBuf::from(OsStr::from_bytes(&std::fs::read(&self.marker).ok()?));
        path.is_file().then_some(path)
    }

    pub fn mark_finished(&self, output: &Path) -> Result {
        let file = PendingFile::of_own(&self.marker)?;
        file.attempt(|mut file| file.write_all(std::path::absolute(output)?.as_os_str().as_bytes()))?;
        file.commit()?;
        _ = std::fs::remove_file(&self.path);
        Ok(())
    }

    /// Failure is ignored, since a file that stays does no harm.
    pub fn remove(&self) {
        _ = [&self.path, &self.marker].map(std::fs::remove_file);
    }
}

/// Reports the saved state in these takes' folders that belongs to none of them.
pub fn mention_other_states(states: &[State]) {
    let own = BTreeSet::from_iter(states.iter().map(|state| &state.path));
    for folder in BTreeSet::from_iter(own.iter().filter_map(|path| path.parent())) {
        let paths = folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
        let is_other = |path: &PathBuf| path.extension() == Some(STATE_ENDING.as_ref()) && !own.contains(path);
        let others = Vec::from_iter(paths.filter(is_other));
        if let Some(first) = others.iter().min() {
            emit(PipelineEvent::OtherStatesFound { first, count: others.len() });
        }
    }
}
