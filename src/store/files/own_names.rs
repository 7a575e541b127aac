//! The names that h3run keeps for the files from which it resumes. It replaces and removes those without asking.

use super::paths::last_name;
use std::path::Path;

pub const STATE_ENDING: &str = "resume";
pub const MARKER_ENDING: &str = "done";
pub const MANIFEST: &str = "h3run-manifest.json";
/// The folder beside a film that holds the state of each of its shots. It stays when the film is finished.
pub const SHOTS_FOLDER: &str = "h3run-shots";

pub fn is_own_name(path: &Path) -> bool {
    let name = last_name(path);
    let is_state = path.extension().is_some_and(|ending| ending == STATE_ENDING || ending == MARKER_ENDING);
    name == MANIFEST || name == SHOTS_FOLDER || (name.starts_with("h3run-") && is_state)
}
