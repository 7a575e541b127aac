//! The files that each take makes, and their names.

use crate::error::{Error, Result};
use crate::store::files::{OutputName, is_taken, numbered_video, replaceable_frames};
use crate::store::latents::About;
use serde::{Deserialize, Serialize};
use std::path::{Path, PathBuf};

/// The paths that the user gave for a take's files. They may hold the [`FIELDS`].
#[derive(Clone)]
pub struct OutputPaths {
    /// A folder or a file.
    pub video: Option<PathBuf>,
    pub dump: Option<PathBuf>,
    pub latents: Option<PathBuf>,
    /// A folder.
    pub frames: Option<PathBuf>,
    /// The preview's file. Takes may share it, and then each replaces the last one's.
    pub preview: Option<PathBuf>,
    /// The name of the first frame's file, without its ending.
    pub image: Option<String>,
}

const FIELDS: [&str; 4] = ["{line}", "{take}", "{seed}", "{image}"];

/// Where one take's files go.
#[derive(Clone)]
pub struct Destinations {
    /// The paths, with the take's numbers filled in.
    pub paths: OutputPaths,
    /// How many scenes the take has. Each has a file of latents.
    scenes: usize,
    /// The number in the names of its numbered files. It is the take's place in its command, until the take begins
    /// and reserves one that is free.
    pub number: u64,
    /// Those of its numbered files that exist already, and that h3run can show it made for this very take.
    pub replaceable: Vec<PathBuf>,
    /// The side files that get the number, as the user named them.
    unnumbered: Vec<(FileKind, PathBuf)>,
}

/// The kinds of a take's files. All but the video are *side files*.
#[derive(Clone, Copy, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum FileKind {
    Video,
    Latents,
    Dump,
    Frames,
}

/// One of the files that a finished take has.
pub struct TakeFile {
    pub kind: FileKind,
    /// The scene whose latents it holds, and otherwise 0.
    pub scene: usize,
    pub path: PathBuf,
    /// Whether its name has the take's number, so that h3run chose it and not the user.
    pub is_numbered: bool,
}

/// What the names of a take's files can have in them. Lines and takes count from 1.
#[derive(Clone, Copy)]
pub struct Numbers {
    pub line: usize,
    pub take: usize,
    pub takes: usize,
    pub seed: u64,
}

impl FileKind {
    pub fn flag(self) -> &'static str {
        match self {
            Self::Video => "--output",
            Self::Latents => "--save-latents",
            Self::Dump => "--dump",
            Self::Frames => "--save-frames",
        }
    }
}

impl Numbers {
    pub const ALONE: Self = Self { line: 1, take: 1, takes: 1, seed: 0 };
}

impl OutputPaths {
    pub fn of_image(self, image: Option<&Path>) -> Self {
        Self { image: image.and_then(Path::file_stem).map(|stem| stem.to_string_lossy().into()), ..self }
    }

    /// Refuses a word in braces that nothing would fill in. A folder that exists may have any name.
    pub fn check_fields(&self) -> Result {
        let Self { video, dump, latents, frames, preview, image } = self;
        let flags = ["--output", "--dump", "--save-latents", "--save-frames", "--preview"];
        for (flag, path) in flags.into_iter().zip([video, dump, latents, frames, preview]) {
            let Some(path) = path else { continue };
            let existing = path.ancestors().find(|folder| folder.is_dir()).unwrap_or(Path::new(""));
            let rest = path.strip_prefix(existing).unwrap_or(path).to_string_lossy();
            for (start, _) in rest.match_indices('{') {
                let Some(length) = rest[start..].find('}') else { continue };
                let field = &rest[start..=start + length];
                let is_word = field[1..].starts_with(char::is_alphabetic);
                let error = if field == "{image}" && image.is_none() {
                    Error::bad_input("there is no picture for {image}").remedy("add --image, or leave that out")
                } else if is_word && !FIELDS.contains(&field) {
                    Error::bad_input(format!("h3run does not know {field}"))
                        .remedy(format!("use {}", FIELDS.join(", ")))
                } else {
                    continue;
                };
                return Err(error.at(format!("{flag} {}", path.display())));
            }
        }
        Ok(())
    }

    /// Fills in the fields of a name. The photo's name comes last, since it may have braces of its own.
    fn fill(&self, template: &Path, Numbers { line, take, seed, .. }: Numbers) -> PathBuf {
        let Some(mut text) = template.to_str().map(String::from) else { return template.into() };
        let values = [Some(line.to_string()), Some(take.to_string()), Some(seed.to_string()), self.image.clone()];
        for (field, value) in FIELDS.into_iter().zip(values) {
            if let Some(value) = value {
                text = text.replace(field, &value);
            }
        }
        text.into()
    }
}

impl Destinations {
    /// Fills in a take's paths. With several takes, a side file whose name is no template gets the take's number.
    pub fn new(given: &OutputPaths, numbers: Numbers, scenes: usize) -> Self {
        let OutputPaths { video, dump, latents, frames, preview, image } = given;
        let mut unnumbered = Vec::new();
        for (kind, path) in [(FileKind::Dump, dump), (FileKind::Latents, latents), (FileKind::Frames, frames)] {
            if let Some(path) = path.as_ref().filter(|path| numbers.takes > 1 && given.fill(path, numbers) == **path) {
                unnumbered.push((kind, path.clone()));
            }
        }
        let [video, dump, latents, frames, preview] =
            [video, dump, latents, frames, preview].map(|path| path.as_deref().map(|path| given.fill(path, numbers)));
        let paths = OutputPaths { video, dump, latents, frames, preview, image: image.clone() };
        let number = numbers.take as u64;
        Self { paths, scenes, number, replaceable: Vec::new(), unnumbered }.with_number(number)
    }

    pub fn with_number(&self, number: u64) -> Self {
        let mut paths = self.paths.clone();
        for (kind, unnumbered) in &self.unnumbered {
            let path = match kind {
                // A video is numbered within its folder, and never by a change to its name.
                FileKind::Video => continue,
                FileKind::Latents => &mut paths.latents,
                FileKind::Dump => &mut paths.dump,
                FileKind::Frames => &mut paths.frames,
            };
            *path = Some(numbered(unnumbered, number));
        }
        Self { paths, number, ..self.clone() }
    }

    /// The folder in which the video gets a number, unless it has a name of its own.
    pub fn video_folder(&self) -> Result<Option<&Path>> {
        match &self.paths.video {
            Some(output) if OutputName::video(output, self.number)?.path().is_none() => Ok(Some(output)),
            _ => Ok(None),
        }
    }

    /// All of the take's files. The first stands for the take: it is the video, or else the latents.
    pub fn files(&self) -> Result<Vec<TakeFile>> {
        let video = match self.video_folder()? {
            Some(folder) => Some(self.video_in(folder)),
            None => self.file(FileKind::Video, &self.paths.video),
        };
        let latents = (0..self.scenes).filter_map(|scene| self.latents_of_scene(scene));
        let others = [self.file(FileKind::Dump, &self.paths.dump), self.file(FileKind::Frames, &self.paths.frames)];
        Ok(video.into_iter().chain(latents).chain(others.into_iter().flatten()).collect())
    }

    fn video_in(&self, folder: &Path) -> TakeFile {
        TakeFile { kind: FileKind::Video, scene: 0, path: numbered_video(folder, self.number), is_numbered: true }
    }

    fn file(&self, kind: FileKind, path: &Option<PathBuf>) -> Option<TakeFile> {
        let is_numbered = self.unnumbered.iter().any(|own| own.0 == kind);
        Some(TakeFile { kind, scene: 0, path: path.clone()?, is_numbered })
    }

    /// The file for a scene's latents. Scenes cannot be joined as latents, so each has its own.
    pub fn latents_of_scene(&self, scene: usize) -> Option<TakeFile> {
        let whole = self.file(FileKind::Latents, &self.paths.latents)?;
        let path = if self.scenes > 1 { numbered(&whole.path, scene as u64 + 1) } else { whole.path };
        Some(TakeFile { scene, path, ..whole })
    }

    /// How a file is to get its name, which says what it may replace.
    pub fn name_of(&self, file: &TakeFile) -> Result<OutputName> {
        let (flag, replaces) = (file.kind.flag(), self.replaceable.contains(&file.path));
        match (file.kind, &self.paths.video) {
            (FileKind::Video, Some(output)) if !(file.is_numbered && replaces) => {
                OutputName::video(output, self.number)
            }
            _ if file.is_numbered => Ok(OutputName::derived(flag, &file.path, replaces)),
            (FileKind::Frames, _) => OutputName::frames(&file.path),
            (FileKind::Latents, _) if self.paths.latents.as_ref() != Some(&file.path) => name_of_scene(&file.path),
            _ => OutputName::file(flag, &file.path),
        }
    }

    /// Where a file is written. That differs from its path if the user named a link.
    pub fn target_of(&self, file: &TakeFile) -> Result<PathBuf> {
        Ok(self.name_of(file)?.path().unwrap_or(&file.path).into())
    }

    /// The names of the video, the dump and the latents, as the user gave them.
    pub fn names(&self) -> Result<[Option<OutputName>; 3]> {
        let files = self.as_one_scene().files()?;
        let name = |kind| files.iter().find(|file| file.kind == kind).map(|file| self.name_of(file)).transpose();
        Ok([name(FileKind::Video)?, name(FileKind::Dump)?, name(FileKind::Latents)?])
    }

    /// The folder of frames, if the user gave its whole name.
    pub fn named_frames(&self) -> Option<&Path> {
        let is_numbered = self.unnumbered.iter().any(|own| own.0 == FileKind::Frames);
        if is_numbered { None } else { self.paths.frames.as_deref() }
    }

    /// Refuses a named folder of frames that holds anything which h3run did not make.
    pub fn check_frames(&self) -> Result {
        if let Some(folder) = self.named_frames() {
            replaceable_frames(&OutputName::frames(folder)?)?;
        }
        Ok(())
    }

    fn as_one_scene(&self) -> Self {
        Self { scenes: 1, ..self.clone() }
    }

    pub fn preview_name(&self) -> Result<Option<OutputName>> {
        self.paths.preview.as_deref().map(|path| OutputName::file("--preview", path)).transpose()
    }

    /// The folder of the first of the files. The take's resume state goes there too.
    pub fn folder(&self) -> Result<PathBuf> {
        let Some(first) = self.as_one_scene().files()?.into_iter().next() else { return Ok(PathBuf::new()) };
        Ok(self.name_of(&first)?.folder().into())
    }
}

/// The name of a scene's file. The user did not choose it, so it replaces only the latents of a film or of an edit's
/// windows.
fn name_of_scene(path: &Path) -> Result<OutputName> {
    let is_of_film = About::of_file(path)
        .is_some_and(|about| ["shots", "windows"].iter().any(|&key| about.parsed_settings().contains_key(key)));
    let name = OutputName::derived(FileKind::Latents.flag(), path, is_of_film);
    if is_taken(path) && !is_of_film {
        return Err(name.refusal("a scene would replace it, and it is not from a film").remedy("give another name"));
    }
    Ok(name)
}

/// Adds a number to a name: `dump.safetensors` becomes `dump-0002.safetensors`.
fn numbered(path: &Path, number: u64) -> PathBuf {
    let mut name = path.file_stem().unwrap_or_default().to_owned();
    name.push(format!("-{number:04}"));
    path.with_file_name(name).with_added_extension(path.extension().unwrap_or_default())
}
