//! h3run's own folder in the user's cache. Everything in it can be made or fetched again.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

/// The path of a file in h3run's cache, or `None` if the user has no home folder.
pub fn path(file: &str) -> Option<PathBuf> {
    let base = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    Some(base.or_else(|| Some(std::env::home_dir()?.join(".cache")))?.join("h3run").join(file))
}

/// Writes a file so that another process sees the old one or the whole new one, and never a part.
pub fn write(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    std::fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(bytes)?;
    Ok(file.persist(path).map(drop)?)
}
