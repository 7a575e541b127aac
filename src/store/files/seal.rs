//! The proof that a saved frame or sound is h3run's own, so that a later run may replace it.
//!
//! Each file ends in a standard text field for the software's name, which holds a checksum of the file's name and of
//! all its earlier bytes. A file that was edited or renamed no longer matches, and is the user's.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;

/// The chunk that must come last in a PNG.
const PNG_END: &[u8] = b"\0\0\0\0IEND\xae\x42\x60\x82";
/// Where a WAV states the size of all that follows its first eight bytes.
const RIFF_SIZE_OFFSET: u64 = 4;

#[derive(Clone, Copy)]
enum Format {
    Png,
    Wav,
}

impl Format {
    fn of(path: &Path) -> Self {
        if path.extension().is_some_and(|ending| ending == "wav") { Self::Wav } else { Self::Png }
    }

    /// The last bytes of a sealed file. Their number does not depend on the checksum.
    fn trailer(self, checksum: u32) -> Vec<u8> {
        let text = format!("h3run {checksum:08x}");
        match self {
            Self::Png => {
                let data = [b"Software\0", text.as_bytes()].concat();
                let chunk = [b"tEXt", &data[..]].concat();
                let [length, crc] = [data.len() as u32, crc32fast::hash(&chunk)].map(u32::to_be_bytes);
                [&length, &chunk[..], &crc, PNG_END].concat()
            }
            // The text ends in a NUL, and a second one gives the chunk an even length.
            Self::Wav => riff_chunk(b"LIST", &[b"INFO", &riff_chunk(b"ISFT", (text + "\0\0").as_bytes())[..]].concat()),
        }
    }
}

fn riff_chunk(name: &[u8; 4], data: &[u8]) -> Vec<u8> {
    [name, &(data.len() as u32).to_le_bytes(), data].concat()
}

/// Seals a PNG or a WAV that has just been written.
pub fn add(path: &Path) -> io::Result<()> {
    let (file, format) = (File::options().write(true).open(path)?, Format::of(path));
    let mut body_bytes = file.metadata()?.len();
    match format {
        Format::Png => body_bytes -= PNG_END.len() as u64,
        Format::Wav => {
            let size = body_bytes + format.trailer(0).len() as u64 - 8;
            file.write_all_at(&(size as u32).to_le_bytes(), RIFF_SIZE_OFFSET)?;
        }
    }
    file.write_all_at(&format.trailer(checksum(path, body_bytes)?), body_bytes)
}

/// Whether this is an ordinary file that h3run wrote under this name, and that has not changed since.
pub fn is_intact(path: &Path) -> io::Result<bool> {
    let (found, format) = (path.symlink_metadata()?, Format::of(path));
    let mut trailer = format.trailer(0);
    if !found.is_file() || found.len() < trailer.len() as u64 {
        return Ok(false);
    }
    let body_bytes = found.len() - trailer.len() as u64;
    File::open(path)?.read_exact_at(&mut trailer, body_bytes)?;
    // The first test spares reading all of a large file that is plainly another program's.
    Ok(trailer.windows(5).any(|word| word == b"h3run") && trailer == format.trailer(checksum(path, body_bytes)?))
}

fn checksum(path: &Path, body_bytes: u64) -> io::Result<u32> {
    let mut body = BufReader::with_capacity(1 << 16, File::open(path)?.take(body_bytes));
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(path.file_name().unwrap_or_default().as_encoded_bytes());
    while !body.fill_buf()?.is_empty() {
        hasher.update(body.buffer());
        body.consume(body.buffer().len());
    }
    Ok(hasher.finalize())
}
