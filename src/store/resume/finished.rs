//! Finds which of a command's takes earlier runs have finished.
//!
//! A take is known by what it is, and not by where it went. If its files are now asked for under other names, as after
//! a line is inserted above `{line}.mp4`, they are copied there.

use super::copies::{FileCopy, copy_all};
use super::manifest::{Entry, Manifest};
use crate::error::Result;
use crate::store::destinations::{Destinations, FileKind, FileUses, TakeFile};
use crate::store::files::{FileId, is_taken, last_name, number_of_video, real_path, replaceable_frames};
use crate::store::fingerprint::sha256_of_output;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};

pub enum Standing {
    /// The take has all its files, and this is the first of them.
    Finished(PathBuf),
    /// The take has to be made, and may replace what an earlier run has left of it.
    Unfinished(Destinations),
}

/// An entry, and the folder of the manifest that it is in.
struct Record<'a> {
    entry: Entry,
    folder: &'a Path,
}

/// One of the files that are asked of a take, and what a record has to offer for it.
struct Wanted {
    file: TakeFile,
    sha256: Option<String>,
    is_in_place: bool,
    /// Where the record says that it is.
    recorded_path: Option<PathBuf>,
}

/// A take's files under the number that a record gives.
struct Comparison {
    destinations: Destinations,
    files: Vec<Wanted>,
}

/// The standing of each manifest's take. Every manifest is searched for each, since a take may have changed its folder.
pub fn find_finished(manifests: &[&Manifest], uses: &FileUses) -> Result<Vec<Standing>> {
    let mut records = Vec::new();
    for manifest in BTreeMap::from_iter(manifests.iter().map(|manifest| (&manifest.path, manifest))).into_values() {
        records.extend(manifest.read()?.into_iter().map(|entry| Record { entry, folder: &manifest.folder }));
    }
    let keys = BTreeSet::from_iter(manifests.iter().map(|manifest| manifest.key.as_str()));
    let mut search = Search { records: &records, keys, uses, hashes: HashMap::new(), copies: Vec::new() };
    let (mut standings, mut new_entries) = (Vec::new(), Vec::new());
    for manifest in manifests {
        let Some(found) = search.whole_take(manifest)? else {
            standings.push(Standing::Unfinished(search.remains(manifest)?));
            continue;
        };
        let entry = found.to_entry(manifest)?;
        if !records.iter().any(|record| record.folder == manifest.folder && record.entry == entry) {
            new_entries.push((manifest, entry));
        }
        standings.push(Standing::Finished(found.files[0].file.path.clone()));
    }
    copy_all(search.copies)?;
    for (manifest, entry) in new_entries {
        manifest.enter(entry)?;
    }
    Ok(standings)
}

struct Search<'a> {
    records: &'a [Record<'a>],
    /// The keys of all the command's takes.
    keys: BTreeSet<&'a str>,
    uses: &'a FileUses,
    /// The hashes of the files that have been looked at. Nothing is copied until the search is over.
    hashes: HashMap<PathBuf, Option<String>>,
    copies: Vec<FileCopy>,
}

impl Search<'_> {
    /// The take's files, if a record accounts for them all. It also queues any copies that they need.
    fn whole_take(&mut self, manifest: &Manifest) -> Result<Option<Comparison>> {
        let mut best: Option<(Comparison, Vec<FileCopy>)> = None;
        for record in self.records.iter().filter(|record| record.entry.key == manifest.key) {
            if let Some(comparison) = self.compare(manifest, record)?
                && let Some(copies) = self.copies_for(&comparison)?
                && best.as_ref().is_none_or(|(_, fewest)| copies.len() < fewest.len())
            {
                best = Some((comparison, copies));
            }
        }
        let Some((comparison, copies)) = best else { return Ok(None) };
        self.copies.extend(copies);
        Ok(Some(comparison))
    }

    /// The destinations of a take that has to be made. It keeps the number of an earlier making that lacks only a side
    /// file, or whose named video it replaces.
    fn remains(&mut self, manifest: &Manifest) -> Result<Destinations> {
        let asked = &manifest.take.destinations;
        let main = &asked.files()?[0];
        let name = last_name(&asked.target_of(main)?);
        for record in self.records {
            let Entry { key, file, .. } = &record.entry;
            let is_replaced = !main.is_numbered && *file == name && !self.keys.contains(key.as_str());
            if record.folder == manifest.folder
                && (*key == manifest.key || is_replaced)
                && let Some(Comparison { mut destinations, files }) = self.compare(manifest, record)?
                && files.iter().any(|wanted| wanted.is_in_place && wanted.file.is_numbered)
            {
                let own = files.into_iter().filter(|wanted| wanted.is_in_place);
                destinations.replaceable = own.map(|wanted| wanted.file.path).collect();
                return Ok(destinations);
            }
        }
        Ok(asked.clone())
    }

    /// Compares the take's files with a record's. Returns `None` if its video needs a number in this folder, and the
    /// record has none to give.
    fn compare(&mut self, manifest: &Manifest, Record { entry, folder }: &Record) -> Result<Option<Comparison>> {
        let asked = &manifest.take.destinations;
        let video_number = number_of_video(Path::new(&entry.file));
        let destinations = asked.with_number(entry.number.or(video_number).unwrap_or(asked.number));
        let mut files = destinations.files()?;
        if files[0].kind == FileKind::Video && files[0].is_numbered {
            if video_number.is_none() || FileId::of(folder) != FileId::of(&manifest.folder) {
                return Ok(None);
            }
            files[0].path.set_file_name(&entry.file);
        }
        let mut wanted = Vec::new();
        for (index, file) in files.into_iter().enumerate() {
            let side_file = entry.side_files.iter().find(|own| (own.kind, own.scene) == (file.kind, file.scene));
            let recorded = if index == 0 {
                Some((&entry.file, &entry.sha256))
            } else {
                side_file.map(|own| (&own.path, &own.sha256))
            };
            let sha256 = recorded.map(|(_, sha256)| sha256.clone());
            let is_in_place = sha256.is_some() && self.sha256_of(&file.path) == sha256;
            wanted.push(Wanted {
                file,
                sha256,
                is_in_place,
                recorded_path: recorded.map(|(path, _)| folder.join(path)),
            });
        }
        Ok(Some(Comparison { destinations, files: wanted }))
    }

    /// The copies that would complete a take, or `None` if a file is missing or something is in its way.
    fn copies_for(&mut self, Comparison { destinations, files }: &Comparison) -> Result<Option<Vec<FileCopy>>> {
        let mut copies = Vec::new();
        for Wanted { file, sha256, recorded_path, .. } in files.iter().filter(|wanted| !wanted.is_in_place) {
            let Some(from) = recorded_path.as_ref().filter(|path| self.sha256_of(path) == *sha256) else {
                return Ok(None);
            };
            let (to, target) = (destinations.name_of(file)?, real_path(&file.path));
            let is_blocked = if file.is_numbered {
                let is_promised = self.copies.iter().any(|other| other.target == target);
                is_taken(&file.path) || is_promised || !self.uses.leaves_free(&file.path)
            } else {
                file.kind == FileKind::Frames && replaceable_frames(&to).is_err()
            };
            if is_blocked {
                return Ok(None);
            }
            copies.push(FileCopy { from: real_path(from), to, target });
        }
        Ok(Some(copies))
    }

    fn sha256_of(&mut self, path: &Path) -> Option<String> {
        self.hashes.entry(real_path(path)).or_insert_with(|| sha256_of_output(path).ok()).clone()
    }
}

impl Comparison {
    /// The manifest's entry for a take whose files are all accounted for.
    fn to_entry(&self, manifest: &Manifest) -> Result<Entry> {
        let sha256 = |wanted: &Wanted| wanted.sha256.clone().unwrap_or_default();
        let side_files = self.files[1..].iter().map(|wanted| manifest.side_file(&wanted.file, sha256(wanted)));
        let main_file = self.destinations.target_of(&self.files[0].file)?;
        Ok(manifest.entry(&main_file, sha256(&self.files[0]), self.destinations.number, side_files.collect()))
    }
}
