//! The one check of every path that a command writes: against every path that it reads, and against each other.

use super::read_files::ReadFiles;
use super::take_files::Destinations;
use crate::error::{Error, Result};
use crate::store::files::own_names::is_own_name;
use crate::store::files::{FileId, OutputName, real_path};
use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

/// What a command does with which file. All the paths in it are [real](real_path).
#[derive(Default)]
pub struct FileUses {
    pub read: ReadFiles,
    /// The outputs whose names the user gave, each with its flag and path for messages.
    named: HashMap<PathBuf, String>,
    /// The ids of the named outputs that exist, since two hard links are one file too.
    named_ids: HashSet<FileId>,
    /// The numbered side files, as they would be if every number were free.
    numbered: HashSet<PathBuf>,
    previews: HashSet<PathBuf>,
    /// Every folder that an output lies in, however deep.
    folders: HashSet<PathBuf>,
    must_be_writable: bool,
}

impl FileUses {
    /// Begins with the files that belong to no take, each with its flag.
    pub fn new(read: ReadFiles, of_command: &[(&str, Option<&Path>)], must_be_writable: bool) -> Result<Self> {
        let mut uses = Self { read, must_be_writable, ..Self::default() };
        for (flag, path) in of_command {
            if let Some(path) = path {
                uses.add_named(&OutputName::file(flag, path)?)?;
            }
        }
        Ok(uses)
    }

    pub fn add(&mut self, destinations: &Destinations) -> Result {
        for file in destinations.files()? {
            let name = destinations.name_of(&file)?;
            if file.is_numbered { self.add_numbered(&name)? } else { self.add_named(&name)? }
        }
        match destinations.preview_name()? {
            Some(name) if self.previews.insert(real_path(name.target())) => self.add_named(&name),
            _ => Ok(()),
        }
    }

    /// Whether a numbered file could have this path without getting in the way of another.
    pub fn leaves_free(&self, path: &Path) -> bool {
        let real = real_path(path);
        !self.named.contains_key(&real) && !self.folders.contains(&real) && self.read.lost_with(path).is_none()
    }

    /// Checks an output again just before it is begun, since a link made during the run may now lead elsewhere.
    pub fn check_again(&self, name: &OutputName) -> Result {
        self.read.check_spared_by(name)?;
        match name.real_path() {
            Some(path) if self.named.get(&path) != Some(&name.place) && !self.previews.contains(&path) => {
                Err(name.refusal("it has led to another file since the run began").remedy("run the command again"))
            }
            _ => Ok(()),
        }
    }

    /// Adds a numbered file. It will take a name that is free, so it can replace nothing.
    fn add_numbered(&mut self, name: &OutputName) -> Result {
        self.add_folder_of(name)?;
        match name.real_path() {
            Some(path) if !self.numbered.insert(path.clone()) => Err(named_twice(name, &path)),
            _ => Ok(()),
        }
    }

    fn add_named(&mut self, name: &OutputName) -> Result {
        self.read.check_spared_by(name)?;
        self.add_folder_of(name)?;
        let path = real_path(name.target());
        if is_own_name(&path) {
            return Err(name.refusal("h3run keeps that name for resuming").remedy("give another"));
        }
        if self.folders.contains(&path) {
            return Err(holds_other_outputs(&name.place));
        }
        if self.named.contains_key(&path) || FileId::of(&path).is_some_and(|id| !self.named_ids.insert(id)) {
            return Err(named_twice(name, &path));
        }
        self.named.insert(path, name.place.clone());
        Ok(())
    }

    fn add_folder_of(&mut self, name: &OutputName) -> Result {
        name.check_length()?;
        if self.must_be_writable {
            name.check_writable()?;
        }
        for folder in real_path(name.folder()).ancestors() {
            if let Some(place) = self.named.get(folder) {
                return Err(holds_other_outputs(place));
            }
            self.folders.insert(folder.into());
        }
        Ok(())
    }
}

fn named_twice(name: &OutputName, path: &Path) -> Error {
    name.refusal(format!("another take or another output names the same file, {}", path.display()))
        .remedy("give each its own, or give --output a folder or a template such as {line}-{seed}.mp4")
}

/// The error for an output that other outputs would lie inside.
fn holds_other_outputs(place: &str) -> Error {
    Error::bad_input("other outputs go inside it").at(place).remedy("give them a folder of their own")
}
