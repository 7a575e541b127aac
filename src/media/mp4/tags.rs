//! The metadata that records how a clip was made, as iTunes items in `moov/udta/meta/ilst`.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::Path;

use mp4_atom::{self as mp4, Encode, FourCC};

use super::boxes::{self, Body, raw_box};
use crate::error::{Error, Result};
use crate::media::footage::open_file;

const PROMPT_ITEM: &[u8; 4] = b"desc";
const SETTINGS_ITEM: &[u8; 4] = b"\xa9cmt";
const ENCODER_ITEM: &[u8; 4] = b"\xa9too";
const VERSION_AND_FLAGS: [u8; 4] = [0; 4];
const UTF8_TYPE: [u8; 4] = 1_u32.to_be_bytes();
const ANY_LOCALE: [u8; 4] = [0; 4];
/// The limit for a tag, far above the longest prompt. It bounds the memory that a damaged file can ask for.
const TEXT_BYTES_MAX: u64 = 16 << 20;

/// A tag's kind among iTunes' items, if it has one, and its key in a file that names its tags.
type Item<'a> = (Option<&'a [u8; 4]>, &'a str);

/// The texts that record how a clip was made. Each text is stored in full, as UTF-8, and an empty one is left out. A
/// NUL becomes U+FFFD, because ffprobe would take it for the end of the text.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tags {
    /// Shown by ffprobe as `description`.
    pub prompt: String,
    /// Shown as `comment`.
    pub settings_json: String,
    /// Shown as `encoder`.
    pub encoder: String,
}

impl Tags {
    /// Reads an MP4 file's tags, and none of its media. A tag that the file lacks is empty.
    pub fn read(path: &Path) -> Result<Self> {
        let items = [(PROMPT_ITEM, "description"), (SETTINGS_ITEM, "comment"), (ENCODER_ITEM, "encoder")];
        let [prompt, settings_json, encoder] = Self::read_texts(path, items.map(|(kind, key)| (Some(kind), key)))?;
        Ok(Self { prompt, settings_json, encoder })
    }

    /// Reads a tag that another program has given a name of its own. It is empty if the file lacks it.
    pub fn read_named(path: &Path, key: &str) -> Result<String> {
        Self::read_texts(path, [(None, key)]).map(|[text]| text)
    }

    fn read_texts<const N: usize>(path: &Path, wanted: [Item; N]) -> Result<[String; N]> {
        let file = open_file(path)?;
        let remedy = "give an MP4 file that h3run made";
        if !boxes::read(&file, 4..8).is_ok_and(|kind| kind == b"ftyp") {
            return Err(Error::bad_file(path, "it is not an MP4 file").remedy(remedy));
        }
        Self::read_items(&file, wanted).map_err(|cause| {
            Error::bad_file(path, "it is damaged or incomplete, and its tags cannot be read")
                .caused_by(cause)
                .remedy(remedy)
        })
    }

    fn read_items<const N: usize>(file: &File, wanted: [Item; N]) -> io::Result<[String; N]> {
        let mut texts = wanted.map(|_| String::new());
        let movie =
            boxes::child(file, 0..file.metadata()?.len(), b"moov")?.ok_or_else(|| invalid("it has no index"))?;
        let Some(user_data) = boxes::child(file, movie, b"udta")? else { return Ok(texts) };
        let Some(meta) = boxes::child(file, user_data, b"meta")? else { return Ok(texts) };
        let meta = meta.start + VERSION_AND_FLAGS.len() as u64..meta.end;
        let Some(items) = boxes::child(file, meta.clone(), b"ilst")? else { return Ok(texts) };
        let keys = boxes::child(file, meta, b"keys")?;
        for (text, (kind, key)) in texts.iter_mut().zip(wanted) {
            let kind = match &keys {
                Some(keys) => kind_of_key(file, keys.clone(), key)?,
                None => kind.map(FourCC::from),
            };
            if let Some(kind) = kind
                && let Some(item) = boxes::child(file, items.clone(), kind)?
            {
                *text = read_text(file, item)?;
            }
        }
        Ok(texts)
    }

    /// The `udta` box, or nothing if every tag is empty. It is built here because `mp4::Ilst` has no comment.
    pub(super) fn user_data(&self) -> io::Result<Vec<u8>> {
        let texts = [(PROMPT_ITEM, &self.prompt), (SETTINGS_ITEM, &self.settings_json), (ENCODER_ITEM, &self.encoder)];
        let mut items = Vec::new();
        for (kind, text) in texts.into_iter().filter(|(_, text)| !text.is_empty()) {
            let text = text.replace('\0', "\u{FFFD}");
            items.extend(raw_box(kind, &[&raw_box(b"data", &[&UTF8_TYPE, &ANY_LOCALE, text.as_bytes()])?])?);
        }
        if items.is_empty() {
            return Ok(items);
        }
        let mut handler = Vec::new();
        mp4::Hdlr { handler: b"mdir".into(), ..Default::default() }.encode(&mut handler).map_err(io::Error::other)?;
        raw_box(b"udta", &[&raw_box(b"meta", &[&VERSION_AND_FLAGS, &handler, &raw_box(b"ilst", &[&items])?])?])
    }
}

/// The kind of the item that has a key. With `-movflags use_metadata_tags`, ffmpeg names the tags in a `keys` box, and
/// an item's kind is its key's number.
fn kind_of_key(file: &File, keys: Body, key: &str) -> io::Result<Option<FourCC>> {
    let entries = keys.start + (VERSION_AND_FLAGS.len() + size_of::<u32>()) as u64..keys.end;
    for (entry, number) in boxes::children(file, entries).zip(1..=u32::MAX) {
        let (_, name) = entry?;
        if name.end - name.start == key.len() as u64 && boxes::read(file, name)? == key.as_bytes() {
            return Ok(Some(number.into()));
        }
    }
    Ok(None)
}

fn read_text(file: &File, item: Body) -> io::Result<String> {
    let data = boxes::child(file, item, b"data")?.ok_or_else(|| invalid("a tag has no value"))?;
    if data.end - data.start > TEXT_BYTES_MAX {
        return Err(invalid(&format!("a tag is longer than {} MiB", TEXT_BYTES_MAX >> 20)));
    }
    let data = boxes::read(file, data)?;
    let text = data.strip_prefix(&UTF8_TYPE).and_then(|rest| str::from_utf8(rest.get(ANY_LOCALE.len()..)?).ok());
    text.map(String::from).ok_or_else(|| invalid("a tag is not UTF-8 text"))
}

fn invalid(problem: &str) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, problem)
}
