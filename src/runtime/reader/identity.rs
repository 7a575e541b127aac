//! Tells whether a path still leads to the file that was checked, and whether that is unchanged.

use crate::error::{Error, Result};
use rustix::fs::{Stat, fstat, stat};
use std::ffi::{CString, OsStr};
use std::fs::File;
use std::hash::{Hash, Hasher};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

#[derive(Clone, Debug)]
pub struct FileIdentity {
    /// In the form that needs no allocation to be looked up.
    path: CString,
    status: Stat,
}

impl FileIdentity {
    /// `file` is what `path` was opened as.
    pub fn of(file: &File, path: &Path) -> io::Result<Self> {
        Ok(Self { path: CString::new(path.as_os_str().as_bytes())?, status: fstat(file)? })
    }

    /// Call it after reading: a write changes the file's time before it changes the bytes.
    ///
    /// That is the time of the last change of any kind, since a copy can restore the time of modification.
    pub fn check(&self) -> Result {
        if stat(&*self.path).is_ok_and(|now| key(&now) == key(&self.status)) {
            return Ok(());
        }
        let path = Path::new(OsStr::from_bytes(self.path.as_bytes()));
        let error = Error::bad_file(path, "it was changed, replaced or removed after the run began");
        Err(error.remedy("run the command again, and leave its files alone until it ends"))
    }
}

impl Hash for FileIdentity {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        key(&self.status).hash(hasher);
    }
}

fn key(status: &Stat) -> impl PartialEq + Hash + use<> {
    (status.st_ino, status.st_size, status.st_ctime, status.st_ctime_nsec)
}
