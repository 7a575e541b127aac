//! Names that come from outside and end up in paths. No value of these types can lead out of the cache.

use std::fmt::{self, Display};

use crate::error::{Error, Result};

/// The Hub stores any larger file outside git, in LFS.
pub const GIT_FILE_BYTES_MAX: u64 = 64 << 20;

#[derive(Clone, PartialEq)]
pub struct Id {
    pub owner: String,
    pub name: String,
    /// A branch, tag or commit. It may contain slashes, as `refs/pr/1` does.
    pub revision: RepoPath,
}

impl Id {
    pub fn parse(text: &str) -> Result<Self> {
        let (repo, revision) = text.split_once('@').unwrap_or((text, "main"));
        match (repo.split_once('/'), RepoPath::parse(revision)) {
            (Some((owner, name)), Ok(revision)) if is_hub_name(owner) && is_hub_name(name) => {
                Ok(Self { owner: owner.into(), name: name.into(), revision })
            }
            _ => {
                Err(Error::bad_input(format!("{text:?} is not a Hub id"))
                    .remedy("write owner/name or owner/name@revision"))
            }
        }
    }
}

impl Display for Id {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}/{}", self.owner, self.name)?;
        if self.revision.as_str() == "main" { Ok(()) } else { write!(formatter, "@{}", self.revision) }
    }
}

/// Splits `owner/name[@revision]/path` into the id and the path. Only a revision such as `refs/pr/1` may have slashes.
pub fn split_file_id(text: &str) -> Option<(&str, &str)> {
    let id_segments = if text.split('/').nth(1)?.ends_with("@refs") { 4 } else { 2 };
    let (slash, _) = text.match_indices('/').nth(id_segments - 1)?;
    let (id, file) = (&text[..slash], &text[slash + 1..]);
    (Id::parse(id).is_ok() && RepoPath::parse(file).is_ok()).then_some((id, file))
}

fn is_hub_name(text: &str) -> bool {
    is_token(text, 96) && !text.ends_with(['-', '.']) && !text.contains("--") && !text.contains("..")
}

fn is_token(text: &str, bytes_max: usize) -> bool {
    (1..=bytes_max).contains(&text.len())
        && !text.starts_with(['-', '.'])
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
}

fn is_hex(text: &str) -> bool {
    text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

/// A relative path with no `.`, `..` or empty segment.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct RepoPath(String);

impl RepoPath {
    pub fn parse(text: &str) -> Result<Self> {
        if text.split('/').any(|part| matches!(part, "" | "." | "..")) || text.contains(char::is_control) {
            return Err(Error::bad_input(format!("{text:?} is not a path inside a repository"))
                .remedy("the index that names it is damaged"));
        }
        Ok(Self(text.into()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl Display for RepoPath {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

#[derive(Clone, PartialEq)]
pub struct Commit(String);

impl Commit {
    pub fn parse(text: &str) -> Option<Self> {
        (matches!(text.len(), 40 | 64) && is_hex(text)).then(|| Self(text.into()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

/// Identifies a file's contents, and names its blob.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Etag(String);

impl Etag {
    pub fn parse(header: &str) -> Option<Self> {
        let text = header.trim_start_matches("W/").trim_matches('"');
        is_token(text, 200).then(|| Self(text.into()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The file's SHA-256, if the tag may be one. Large files are tagged with their SHA-256. Small ones are tagged with
    /// their git object id, which looks the same in a repository that uses SHA-256.
    pub fn sha256_hex(&self) -> Option<&str> {
        (self.0.len() == 64 && is_hex(&self.0)).then_some(&self.0)
    }
}
