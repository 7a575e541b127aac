//! The hashes that Hugging Face's tools leave beside what they download.

use crate::runtime::reader::{ByteSource, Files};
use crate::weights::read_text;
use ring::digest::{Algorithm, Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};
use std::io;
use std::path::{Path, PathBuf};

/// Linux follows at most this many links in a row.
const LINKS_MAX: usize = 40;
const METADATA_BYTES_MAX: u64 = 4096;
/// The Hub stores any larger file outside git, in LFS.
const GIT_FILE_BYTES_MAX: u64 = 64 << 20;

/// The SHA-256 of a large file, or the git object id of a small one, in hexadecimal.
pub struct RecordedHash(String);

impl RecordedHash {
    /// The hash that the downloader recorded. In the Hub's cache, it is the name of the blob that `path` links to.
    /// Otherwise it is in the metadata that `hf download --local-dir` wrote for `path`, or for any link target on the
    /// way to the file.
    pub fn recorded_for(path: &Path) -> Option<Self> {
        // Only a name directly in `blobs/` counts. A blob may itself link into `blobs/XX/`, where the names look
        // similar but are not the file's SHA-256.
        let of_blob = |step: &PathBuf| {
            if step.parent()?.ends_with("blobs") { Self::parse(step.file_name()?.to_str()?) } else { None }
        };
        let steps = links(path);
        steps.iter().find_map(of_blob).or_else(|| steps.iter().find_map(|step| Self::noted_for(step)))
    }

    fn noted_for(path: &Path) -> Option<Self> {
        let path = path.parent()?.canonicalize().ok()?.join(path.file_name()?);
        path.ancestors().skip(1).find_map(|root| {
            let note = root.join(".cache/huggingface/download").join(path.strip_prefix(root).ok()?);
            let note = Some(note.with_added_extension("metadata")).filter(|note| note.is_file())?;
            // The metadata file has three lines: the commit, the hash and the time.
            Self::parse(read_text(&note, METADATA_BYTES_MAX).ok()?.lines().nth(1)?.trim())
        })
    }

    fn parse(text: &str) -> Option<Self> {
        (matches!(text.len(), 40 | 64) && hex::decode(text).is_ok()).then(|| Self(text.to_lowercase()))
    }

    /// Hashes the first of `files`, which is `bytes` long. `buffer` must be aligned for direct I/O. `advance` is called
    /// with the size of each read.
    pub fn matches(&self, files: &Files, bytes: u64, buffer: &mut [u8], advance: impl Fn(u64)) -> io::Result<bool> {
        let of_git = |algorithm: &'static Algorithm| {
            let mut context = Context::new(algorithm);
            context.update(format!("blob {bytes}\0").as_bytes());
            context
        };
        let mut contexts = match self.0.len() {
            40 => vec![of_git(&SHA1_FOR_LEGACY_USE_ONLY)],
            // A git repository may use SHA-256 for its object ids, so a small file could have either kind of hash.
            _ if bytes <= GIT_FILE_BYTES_MAX => vec![Context::new(&SHA256), of_git(&SHA256)],
            _ => vec![Context::new(&SHA256)],
        };
        let mut offset_bytes = 0;
        while offset_bytes < bytes {
            let count = match files.read_at(0, buffer, offset_bytes) {
                Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                outcome => outcome?,
            };
            contexts.iter_mut().for_each(|context| context.update(&buffer[..count]));
            offset_bytes += count as u64;
            advance(count as u64);
        }
        Ok(contexts.into_iter().any(|context| hex::encode(context.finish()) == self.0))
    }
}

/// `path`, followed by the target of each link in the chain.
fn links(path: &Path) -> Vec<PathBuf> {
    let follow = |link: &PathBuf| Some(link.parent()?.join(link.read_link().ok()?));
    std::iter::successors(Some(path.into()), follow).take(LINKS_MAX).collect()
}
