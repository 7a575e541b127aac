//! Tells a file that was cut short in copying. ffmpeg would play what is left, and report success.
//!
//! Most containers are a row of parts that each state their size. The last part of a cut file runs past its end.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::checks::open_file;
use crate::error::{Error, Result};

/// Enough for an Ogg page's header, and for the start of three packets of a transport stream.
const HEAD_BYTES: usize = 400;
/// A program that writes to a pipe cannot go back to fill in a size, and leaves one of at least this.
const UNKNOWN_RIFF_BYTES_MIN: u64 = 0x7FFF_0000;
/// How far a WAV file may fall short of its stated size. Some programs count the header in that size.
const WAV_SLACK_BYTES: u64 = 64;
const ASF_HEADER: [u8; 4] = [0x30, 0x26, 0xB2, 0x75];
const ASF_DATA: [u8; 4] = [0x36, 0x26, 0xB2, 0x75];
const MATROSKA_HEADER: [u8; 4] = [0x1A, 0x45, 0xDF, 0xA3];
const MATROSKA_SEGMENT: [u8; 4] = [0x18, 0x53, 0x80, 0x67];

/// The start of a part, with zeros past the end of the file.
type Head = [u8; HEAD_BYTES];
/// Gives the size of a part. `None` ends the walk: nothing more can be told, or what follows is not the container's.
type PartBytes = fn(&Head) -> Option<u64>;

pub fn check_whole(path: &Path) -> Result {
    if is_cut(&open_file(path)?).map_err(|cause| Error::unreadable(path, cause))? {
        Err(cut_short(path))
    } else {
        Ok(())
    }
}

pub fn cut_short(path: &Path) -> Error {
    Error::bad_file(path, "it is cut short, as if its copy or its download had stopped")
        .remedy("copy it again; or, to use the part that is there, rewrite it with `ffmpeg -i FILE -c copy NEW_FILE`")
}

fn is_cut(file: &File) -> io::Result<bool> {
    let (file_bytes, start) = (file.metadata()?.len(), head_at(file, 0)?);
    let has_sync_bytes = |first: usize, step: usize| (0..3).all(|packet| start[first + packet * step] == b'G');
    let part_bytes: PartBytes = match &start[..4] {
        _ if matches!(&start[4..8], b"ftyp" | b"moov" | b"mdat" | b"wide" | b"free") => mp4_box,
        word if word == MATROSKA_HEADER => return is_matroska_cut(file, file_bytes),
        word if word == ASF_HEADER => asf_object,
        b"RIFF" | b"FORM" => riff_chunk,
        b"OggS" => ogg_page,
        b"FLV\x01" => flv_tag,
        b"\0\0\x01\xBA" => program_stream_packet,
        b"GIF8" => return is_gif_cut(file),
        [b'I', b'D', b'3', _] | [0xFF, 0xE0..=0xFF, ..] => mp3_part,
        _ if has_sync_bytes(0, 188) => return Ok(file_bytes % 188 != 0),
        _ if has_sync_bytes(4, 192) => return Ok(file_bytes % 192 != 0),
        _ => return Ok(false),
    };
    let mut offset_bytes = 0;
    while offset_bytes < file_bytes {
        let Some(bytes) = part_bytes(&head_at(file, offset_bytes)?) else { break };
        offset_bytes = offset_bytes.saturating_add(bytes.max(1));
    }
    Ok(offset_bytes > file_bytes)
}

fn head_at(file: &File, offset_bytes: u64) -> io::Result<Head> {
    let mut head = [0; HEAD_BYTES];
    file.read_at(&mut head, offset_bytes)?;
    Ok(head)
}

fn big_endian(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |value, &byte| value << 8 | u64::from(byte))
}

fn little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte))
}

/// The length of an MP4 box. Only those that the standards name count, since cameras append data of their own.
fn mp4_box(head: &Head) -> Option<u64> {
    const KINDS: [&[u8]; 12] =
        [b"ftyp", b"moov", b"mdat", b"moof", b"meta", b"free", b"skip", b"wide", b"uuid", b"sidx", b"styp", b"emsg"];
    match big_endian(&head[..4]) {
        _ if !KINDS.contains(&&head[4..8]) => None,
        0 => None,
        1 => Some(big_endian(&head[8..16])),
        bytes => Some(bytes),
    }
}

/// The length of a chunk of WAV, AVI or WebP, or of AIFF, which differs in its byte order. A long AVI is several such
/// chunks.
fn riff_chunk(head: &Head) -> Option<u64> {
    let bytes = match &head[..4] {
        b"RIFF" => little_endian(&head[4..8]),
        b"FORM" => big_endian(&head[4..8]),
        _ => return None,
    };
    let slack_bytes = if matches!(&head[8..12], b"AVI " | b"AVIX" | b"WEBP") { 0 } else { WAV_SLACK_BYTES };
    (bytes < UNKNOWN_RIFF_BYTES_MIN).then(|| (8 + bytes).saturating_sub(slack_bytes))
}

fn asf_object(head: &Head) -> Option<u64> {
    (head.starts_with(&ASF_HEADER) || head.starts_with(&ASF_DATA)).then(|| little_endian(&head[16..24]))
}

fn ogg_page(head: &Head) -> Option<u64> {
    let segments = &head[27..][..head[26].into()];
    head.starts_with(b"OggS").then(|| 27 + segments.iter().map(|&bytes| 1 + u64::from(bytes)).sum::<u64>())
}

/// The length of an FLV file's header or of one tag, with the four bytes after it that repeat a size.
fn flv_tag(head: &Head) -> Option<u64> {
    match head[0] {
        b'F' => Some(big_endian(&head[5..9]) + 4),
        // Sound, video and script.
        8 | 9 | 18 => Some(11 + big_endian(&head[1..4]) + 4),
        _ => None,
    }
}

fn program_stream_packet(head: &Head) -> Option<u64> {
    match head[..4] {
        // A pack's header, of MPEG-2 or else of MPEG-1.
        [0, 0, 1, 0xBA] if head[4] >> 6 == 1 => Some(14 + u64::from(head[13] & 7)),
        [0, 0, 1, 0xBA] => Some(12),
        [0, 0, 1, 0xBB..=0xFF] => Some(6 + big_endian(&head[4..6])),
        _ => None,
    }
}

/// The length of an ID3 tag; or of all the frames, if the first is a Xing header that counts their bytes.
fn mp3_part(head: &Head) -> Option<u64> {
    const HAS_FRAMES: u64 = 1;
    const HAS_BYTES: u64 = 2;
    if head.starts_with(b"ID3") {
        return Some(10 + head[6..10].iter().fold(0, |bytes, &digit| bytes << 7 | u64::from(digit)));
    }
    let xing = &head[head[..40].windows(4).position(|word| matches!(word, b"Xing" | b"Info"))?..];
    let flags = big_endian(&xing[4..8]);
    let bytes = big_endian(&xing[if flags & HAS_FRAMES == 0 { 8 } else { 12 }..][..4]);
    // Some encoders count tags too, which may have been edited since. ffmpeg allows for them with the same sixteenth.
    (flags & HAS_BYTES != 0).then_some(bytes - bytes / 16)
}

/// Whether a Matroska file ends within an element. An element of unknown size, as a live recording has, is entered.
fn is_matroska_cut(file: &File, file_bytes: u64) -> io::Result<bool> {
    let mut offset_bytes = 0;
    while offset_bytes < file_bytes {
        let head = head_at(file, offset_bytes)?;
        // The leading zeros of an ID and of a size say how many more bytes it has.
        let id_bytes = head[0].leading_zeros() as usize + 1;
        let size_bytes = head[id_bytes].leading_zeros() as usize + 1;
        if id_bytes > 4 || size_bytes > 8 {
            return Ok(false);
        }
        let unknown_size = (1 << (7 * size_bytes)) - 1;
        let size = big_endian(&head[id_bytes..][..size_bytes]) & unknown_size;
        offset_bytes += (id_bytes + size_bytes) as u64;
        if size != unknown_size {
            offset_bytes += size;
            if head.starts_with(&MATROSKA_SEGMENT) {
                break;
            }
        }
    }
    Ok(offset_bytes > file_bytes)
}

fn is_gif_cut(file: &File) -> io::Result<bool> {
    match skip_gif(&mut BufReader::new(file)) {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(true),
        result => result.map(|()| false),
    }
}

/// Viewers do without the byte that ends a GIF, so only a block that stops midway is an error.
fn skip_gif(file: &mut BufReader<&File>) -> io::Result<()> {
    const EXTENSION: u8 = 0x21;
    const IMAGE: u8 = 0x2C;
    let mut buffer = [0; 3 * 256];
    let palette_bytes = |flags: u8| if flags & 0x80 == 0 { 0 } else { 3 << ((flags & 7) + 1) };
    file.read_exact(&mut buffer[..13])?;
    let flags = buffer[10];
    file.read_exact(&mut buffer[..palette_bytes(flags)])?;
    while let Some(&kind @ (EXTENSION | IMAGE)) = file.fill_buf()?.first() {
        file.consume(1);
        if kind == IMAGE {
            file.read_exact(&mut buffer[..9])?;
            let flags = buffer[8];
            file.read_exact(&mut buffer[..palette_bytes(flags)])?;
        }
        // An extension's label or an image's code size, and then runs of bytes that each start with their length.
        let mut run_bytes = 1;
        while run_bytes > 0 {
            file.read_exact(&mut buffer[..=run_bytes])?;
            run_bytes = buffer[run_bytes].into();
        }
    }
    Ok(())
}
