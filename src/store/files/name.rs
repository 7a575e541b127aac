//! The name that the user gives an output. It can be checked without creating anything.

use super::paths::{folder_of, or_here, real_path};
use crate::error::{Error, Result};
use rustix::fs::Access;
use std::io;
use std::path::{Path, PathBuf};

/// Endings of other formats. A path with one is refused, since the user meant a file and not a folder.
const OTHER_FORMATS: [&str; 9] = ["avi", "gif", "m4v", "mkv", "mov", "png", "wav", "webm", "webp"];

/// Linux's limit, less room for the names of h3run's own files in the same folder.
const PATH_BYTES_MAX: usize = 4000;

pub struct OutputName {
    /// The flag and the path as the user gave them, for messages.
    pub place: String,
    pub(super) naming: Naming,
}

pub(super) enum Naming {
    /// This path, whatever is there.
    Replace(PathBuf),
    /// This path, if nothing is there. It is for a name that h3run chose, and not the user.
    New(PathBuf),
    /// The first unused number in this folder, from `first` on.
    NextIn { folder: PathBuf, first: u64 },
}

impl OutputName {
    /// The name that `--output` gives: an `.mp4` file, or a folder in which the video is to have this number.
    pub fn video(output: &Path, number: u64) -> Result<Self> {
        let ending = output.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        let is_folder = output.is_dir() || ends_in_slash(output);
        if !is_folder && ending == "mp4" {
            return Self::file("--output", output);
        }
        let place = format!("--output {}", output.display());
        if !is_folder && (output.exists() || OTHER_FORMATS.contains(&ending.as_str())) {
            return Err(Error::bad_input("h3run writes MP4")
                .at(place)
                .remedy("give a folder, or a file name that ends in .mp4"));
        }
        Ok(Self { place, naming: Naming::NextIn { folder: output.into(), first: number } })
    }

    /// A name for trying out a folder that no flag names.
    pub fn within(folder: PathBuf) -> Self {
        Self { place: folder.display().to_string(), naming: Naming::NextIn { folder, first: 1 } }
    }

    /// A file that is replaced if it exists.
    pub fn file(flag: &str, path: &Path) -> Result<Self> {
        let name = Self::replacing(flag, path);
        let is_special = path.metadata().is_ok_and(|found| !found.is_file());
        if path.file_name().is_none() || ends_in_slash(path) || is_special {
            return Err(Error::bad_input("it is not an ordinary file").at(name.place).remedy("give the name of one"));
        }
        Ok(name)
    }

    /// The name that `--save-frames` gives: a folder, which is replaced as a whole.
    pub fn frames(path: &Path) -> Result<Self> {
        // The final slash is dropped, since it would hide that the path is a link.
        let name = Self::replacing("--save-frames", path.components().as_path());
        if path.file_name().is_none() || path.metadata().is_ok_and(|found| !found.is_dir()) {
            let error = Error::bad_input("something else is there").at(name.place);
            return Err(error.remedy("name a new or an empty folder"));
        }
        Ok(name)
    }

    /// A name that replaces what is there. A link is followed, so its target is replaced and the link is kept.
    fn replacing(flag: &str, path: &Path) -> Self {
        let target = if path.is_symlink() { real_path(path) } else { path.into() };
        Self { place: format!("{flag} {}", path.display()), naming: Naming::Replace(target) }
    }

    /// A name that h3run has derived from that of `flag`. What is there stays, unless `replaces` is set.
    pub fn derived(flag: &str, path: &Path, replaces: bool) -> Self {
        let naming = if replaces { Naming::Replace(path.into()) } else { Naming::New(path.into()) };
        Self { place: format!("{flag} {}", path.display()), naming }
    }

    pub fn folder(&self) -> &Path {
        self.naming.folder()
    }

    /// The file, or the folder in which a video gets its number.
    pub fn target(&self) -> &Path {
        self.naming.path()
    }

    /// The file's path. A video that has yet to get its number has none.
    pub fn path(&self) -> Option<&Path> {
        match &self.naming {
            Naming::Replace(path) | Naming::New(path) => Some(path),
            Naming::NextIn { .. } => None,
        }
    }

    /// A path that is the same for every spelling of the file, even if its folder does not exist yet.
    pub fn real_path(&self) -> Option<PathBuf> {
        self.path().map(real_path)
    }

    pub fn refusal(&self, problem: impl std::fmt::Display) -> Error {
        Error::bad_input(problem).at(&self.place)
    }

    /// The nearest folder that exists. The others would be made inside it.
    fn existing_folder(&self) -> &Path {
        self.folder().ancestors().map(or_here).find(|folder| folder.exists()).unwrap_or(self.folder())
    }

    /// Refuses a name that is too long. A file gets its name last, so it would otherwise fail after the whole run.
    pub fn check_length(&self) -> Result {
        let name_bytes_max = rustix::fs::statvfs(self.existing_folder()).map_or(255, |found| found.f_namemax as usize);
        let path = std::path::absolute(self.naming.path()).unwrap_or_default();
        let problem = match path.iter().map(|name| name.len()).max() {
            Some(bytes) if bytes > name_bytes_max => {
                format!("a name in it has {bytes} bytes, and this file system allows {name_bytes_max}")
            }
            _ if path.as_os_str().len() > PATH_BYTES_MAX => format!("the path is longer than {PATH_BYTES_MAX} bytes"),
            _ => return Ok(()),
        };
        Err(Error::bad_input(problem).at(&self.place).remedy("shorten it"))
    }

    pub fn check_writable(&self) -> Result {
        let existing = self.existing_folder();
        if !existing.is_dir() {
            return Err(self.unwritable(io::ErrorKind::NotADirectory.into()));
        }
        rustix::fs::access(existing, Access::WRITE_OK | Access::EXEC_OK).map_err(|error| self.unwritable(error.into()))
    }

    pub(super) fn unwritable(&self, error: io::Error) -> Error {
        Error::bad_input(format!("cannot write there ({})", error.kind()))
            .at(&self.place)
            .remedy("choose another place")
    }
}

impl Naming {
    pub fn path(&self) -> &Path {
        let (Self::Replace(path) | Self::New(path) | Self::NextIn { folder: path, .. }) = self;
        path
    }

    pub fn folder(&self) -> &Path {
        match self {
            Self::Replace(path) | Self::New(path) => folder_of(path),
            Self::NextIn { folder, .. } => or_here(folder),
        }
    }
}

fn ends_in_slash(path: &Path) -> bool {
    path.as_os_str().as_encoded_bytes().ends_with(b"/")
}

/// The video of this number, in a folder that `--output` names.
pub fn numbered_video(folder: &Path, number: u64) -> PathBuf {
    folder.join(format!("h3run-{number:04}.mp4"))
}

/// The reverse of [`numbered_video`].
pub fn number_of_video(path: &Path) -> Option<u64> {
    let number = path.file_name()?.to_str()?.strip_prefix("h3run-")?.strip_suffix(".mp4")?.parse().ok()?;
    path.ends_with(numbered_video(Path::new(""), number)).then_some(number)
}
