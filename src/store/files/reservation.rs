//! How runs that share a folder keep off each other's states, frames and numbers.
//!
//! A run lists the paths that it is using in a [hidden file](super::hidden), in each of their folders. The list counts
//! only while it is locked, so it ends with its process, however that ends.

use super::hidden::{builder, create_locked, hidden_files};
use super::name::Naming;
use super::paths::folder_of;
use crate::error::Result;
use std::collections::{BTreeMap, HashSet};
use std::fs::{self, TryLockError};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;
use tempfile::{NamedTempFile, TempPath};

const ENDING: &str = ".using";
const LIST_BYTES_MAX: u64 = 4 << 20;
const BACK_OFF_MICROSECONDS_MAX: u64 = 20_000;

/// A set of paths that no other run can reserve until this is dropped.
#[derive(Default)]
pub struct Reservation {
    /// One list for each file system. Other folders get a hard link to it, since a batch may have more folders than
    /// a process can have open files.
    lists: Vec<NamedTempFile>,
    links: Vec<TempPath>,
}

impl Reservation {
    /// Reserves all of the paths or none. The inner error is one that another run has. Their folders must exist.
    pub fn try_new(paths: &[PathBuf]) -> Result<Result<Self, &Path>> {
        let mut folders = BTreeMap::<&Path, Vec<(String, &Path)>>::new();
        for path in paths {
            folders.entry(folder_of(path)).or_default().push((entry_of(path), path));
        }
        let list = String::from_iter(folders.values().flatten().map(|(entry, _)| format!("{entry}\n")));
        loop {
            let mut own = Self::default();
            if let Some(path) = own.first_in_use(&folders) {
                return Ok(Err(path));
            }
            for folder in folders.keys() {
                own.publish(&list, folder).map_err(|error| Naming::Replace(folder.into()).failure(error))?;
            }
            if own.first_in_use(&folders).is_none() {
                return Ok(Ok(own));
            }
            // Another run published its list in the same moment. Both step back, each for a time of its own.
            drop(own);
            std::thread::sleep(Duration::from_micros(RandomState::new().hash_one(()) % BACK_OFF_MICROSECONDS_MAX));
        }
    }

    fn publish(&mut self, list: &str, folder: &Path) -> io::Result<()> {
        for file in &self.lists {
            if let Ok(link) = builder(ENDING).make_in(folder, |link| fs::hard_link(file.path(), link)) {
                self.links.push(link.into_temp_path());
                return Ok(());
            }
        }
        let mut file = create_locked(folder, ENDING)?;
        file.write_all(list.as_bytes())?;
        self.lists.push(file);
        Ok(())
    }

    /// The first of the wanted paths that another run has. This also removes the lists that killed runs have left.
    fn first_in_use<'a>(&self, folders: &BTreeMap<&Path, Vec<(String, &'a Path)>>) -> Option<&'a Path> {
        let own = self.lists.iter().map(NamedTempFile::path).chain(self.links.iter().map(|link| &**link));
        let own_names: HashSet<_> = own.map(Path::file_name).collect();
        for (folder, wanted) in folders {
            for (path, file) in hidden_files(folder, ENDING).filter(|(path, _)| !own_names.contains(&path.file_name()))
            {
                let mut list = String::new();
                match file.try_lock_shared() {
                    Ok(()) => _ = fs::remove_file(path),
                    Err(TryLockError::WouldBlock) => _ = file.take(LIST_BYTES_MAX).read_to_string(&mut list),
                    // On a file system without locks, a live run cannot be told from a killed one.
                    Err(TryLockError::Error(_)) => {}
                }
                let used: HashSet<&str> = list.lines().collect();
                if let Some((_, path)) = wanted.iter().find(|(entry, _)| used.contains(entry.as_str())) {
                    return Some(path);
                }
            }
        }
        None
    }
}

/// A path as a line of a list. The folder counts by its inode, which is the same in every container that mounts it.
fn entry_of(path: &Path) -> String {
    let inode = folder_of(path).metadata().map_or(0, |found| found.ino());
    format!("{inode} {}", path.file_name().unwrap_or_default().as_encoded_bytes().escape_ascii())
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::Barrier;

    #[test]
    fn of_those_who_ask_for_a_path_at_once_exactly_one_gets_it() {
        let root = tempfile::tempdir().unwrap();
        let paths = ["a/state", "b/state"].map(|path| root.path().join(path));
        for path in &paths {
            fs::create_dir(folder_of(path)).unwrap();
        }
        for _ in 0..10 {
            let barrier = Barrier::new(4);
            let ask = || {
                barrier.wait();
                Reservation::try_new(&paths).unwrap().ok()
            };
            let answers = std::thread::scope(|scope| [(); 4].map(|()| scope.spawn(ask)).map(|own| own.join().unwrap()));
            assert_eq!(answers.iter().flatten().count(), 1);
            assert_eq!(Reservation::try_new(&paths[1..]).unwrap().err(), Some(&*paths[1]));
            assert!(Reservation::try_new(&[root.path().join("b/other")]).unwrap().is_ok());
        }
        assert!(paths.iter().all(|path| folder_of(path).read_dir().unwrap().next().is_none()));
    }
}
