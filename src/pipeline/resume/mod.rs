//! What a take leaves beside its output, so that the same command can go on from where it stopped.
//!
//! Files are named after the take's fingerprint. So no other request can use them, or overwrite them.

mod fingerprint;
mod journal;

pub use fingerprint::{Fingerprint, Stamps};
pub use journal::Journal;

use crate::cli::say;
use crate::error::{Error, Result};
use crate::pipeline::output::{Destinations, Latents, PendingFile};
use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

const STATE_ENDING: &str = "resume";

pub struct State {
    /// The latents after the latest pass.
    pub path: PathBuf,
    pub fingerprint: String,
    /// Says that the take is finished, while its batch is not.
    marker: PathBuf,
}

impl State {
    pub fn new(folder: &Path, fingerprint: String, Destinations { video, dump, latents }: &Destinations) -> Self {
        let file = |fingerprint: &str, ending: &str| folder.join(format!("h3run-{}.{ending}", &fingerprint[..16]));
        // A take that is asked for under other names is not finished.
        let names = [video, dump, latents].map(|path| Some(path.as_ref()?.as_os_str().as_bytes()));
        let marker = file(&Fingerprint::new().with((&fingerprint, names)).finish(), "done");
        Self { path: file(&fingerprint, STATE_ENDING), fingerprint, marker }
    }

    /// Damaged state is set aside. `expected` has this take's shapes and number of passes.
    pub fn load(&self, expected: &Latents) -> Result<Option<Latents>> {
        if self.path.symlink_metadata().is_err() {
            return Ok(None);
        }
        let problem = match Latents::read(&self.path) {
            Ok((found, _)) if found.about.fingerprint != self.fingerprint => "it belongs to another request".into(),
            Ok((found, _))
                if found.shapes() == expected.shapes()
                    && (1..=expected.about.passes).contains(&found.about.passes_done) =>
            {
                return Ok(Some(found));
            }
            Ok(_) => "it does not suit this request".into(),
            Err(error) => error.to_string().rsplit_once(';').map_or(String::new(), |(cause, _)| cause.into()),
        };
        let aside = self.path.with_extension("damaged");
        std::fs::rename(&self.path, &aside).map_err(|error| {
            Error::bad_file(&self.path, format!("it is damaged, and cannot be moved ({error}); delete it"))
        })?;
        say(format_args!(
            "warning: the saved state is damaged ({problem}), so it is set aside as {} and the take starts over",
            aside.display()
        ));
        Ok(None)
    }

    /// Within a batch that is not over: the file that this take made.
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

    /// A file that is already gone, or that stays, does no harm.
    pub fn remove(&self) {
        _ = [&self.path, &self.marker].map(std::fs::remove_file);
    }
}

/// Tells of the state in these takes' folders that is none of theirs.
pub fn mention_other_states(states: &[State]) {
    let own = BTreeSet::from_iter(states.iter().map(|state| &state.path));
    for folder in BTreeSet::from_iter(own.iter().filter_map(|path| path.parent())) {
        let paths = folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
        let is_other = |path: &PathBuf| path.extension() == Some(STATE_ENDING.as_ref()) && !own.contains(path);
        let others = Vec::from_iter(paths.filter(is_other));
        if let Some(first) = others.iter().min() {
            let more = if others.len() > 1 { format!(", like {} more", others.len() - 1) } else { String::new() };
            say(format_args!(
                "note: {} is the state of another request, device or set of weights{more}; it is not used",
                first.display()
            ));
        }
    }
}
