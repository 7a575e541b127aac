//! Finds boxes in an MP4 file, reading only their headers, and builds those that `mp4_atom` has no type for.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::ops::Range;

use mp4_atom::{FourCC, Header, ReadFrom};

const HEADER_BYTES_MIN: u64 = 8;

/// The range of the file that a box holds, after its header.
pub type Body = Range<u64>;

/// The kind and the body of each box in `parent`. A box that does not fit in it ends the list with an error.
pub fn children(file: &File, parent: Body) -> impl Iterator<Item = io::Result<(FourCC, Body)>> {
    let mut rest = parent;
    std::iter::from_fn(move || {
        // QuickTime may end a list with four bytes of zeros.
        if rest.end.saturating_sub(rest.start) < HEADER_BYTES_MIN {
            return None;
        }
        let child = first_box(file, &rest);
        rest.start = child.as_ref().map_or(rest.end, |(_, body)| body.end);
        Some(child)
    })
}

/// The body of the first box of this kind in `parent`.
pub fn child(file: &File, parent: Body, kind: impl Into<FourCC>) -> io::Result<Option<Body>> {
    let kind = kind.into();
    for child in children(file, parent) {
        let (found, body) = child?;
        if found == kind {
            return Ok(Some(body));
        }
    }
    Ok(None)
}

/// Reads a range whose size the caller has checked.
pub fn read(mut file: &File, range: Body) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; range.end.saturating_sub(range.start) as usize];
    file.seek(SeekFrom::Start(range.start))?;
    file.read_exact(&mut bytes)?;
    Ok(bytes)
}

fn first_box(mut file: &File, within: &Body) -> io::Result<(FourCC, Body)> {
    file.seek(SeekFrom::Start(within.start))?;
    let Header { kind, size } = Header::read_from(&mut file).map_err(io::Error::other)?;
    let start = file.stream_position()?;
    let end = size.map_or(Some(within.end), |size| start.checked_add(size as u64));
    match end.filter(|end| (start..=within.end).contains(end)) {
        Some(end) => Ok((kind, start..end)),
        None => Err(io::Error::new(ErrorKind::InvalidData, format!("the box at byte {} is too long", within.start))),
    }
}

/// Builds a box whose body is `parts`, one after another.
pub fn raw_box(kind: &[u8; 4], parts: &[&[u8]]) -> io::Result<Vec<u8>> {
    let box_bytes = HEADER_BYTES_MIN as usize + parts.iter().map(|part| part.len()).sum::<usize>();
    let size = u32::try_from(box_bytes).map_err(io::Error::other)?.to_be_bytes();
    Ok([&[&size[..], kind], parts].concat().concat())
}
