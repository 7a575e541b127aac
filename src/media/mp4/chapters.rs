//! Chapters, as a track of text that the picture's track refers to. QuickTime, VLC and ffmpeg all read that form.

use std::io;

use mp4_atom::{self as mp4, Encode};

use super::boxes::raw_box;

const TRACK_ID: u32 = 3;
const VERSION_AND_FLAGS: [u8; 4] = [0; 4];
/// A title is cut to this many characters.
const TITLE_CHARACTERS_MAX: usize = 80;

#[derive(Clone)]
pub struct Chapter {
    pub first_frame: u32,
    pub title: String,
}

impl Chapter {
    /// The track's sample: the title after its length, and a box which says that it is UTF-8.
    pub(super) fn sample(&self) -> io::Result<Vec<u8>> {
        let title = String::from_iter(self.title.chars().take(TITLE_CHARACTERS_MAX));
        let encoding = raw_box(b"encd", &[&0x100_u32.to_be_bytes()])?;
        Ok([&(title.len() as u16).to_be_bytes(), title.as_bytes(), &encoding].concat())
    }
}

/// The box with which another track names this one as its chapters.
pub fn reference() -> io::Result<Vec<u8>> {
    raw_box(b"tref", &[&raw_box(b"chap", &[&TRACK_ID.to_be_bytes()])?])
}

/// The track, whose samples lie together at `offset_bytes`. `edges_ticks` are when each chapter begins, and then when
/// the last ends, on the movie's own clock.
pub fn track(
    chapters: &[Chapter],
    edges_ticks: &[u64],
    ticks_per_second: u32,
    offset_bytes: u64,
) -> io::Result<Vec<u8>> {
    let (count, duration) = (chapters.len() as u32, edges_ticks[chapters.len()]);
    let sizes = chapters.iter().map(|chapter| Ok(chapter.sample()?.len() as u32)).collect::<io::Result<_>>()?;
    let durations = edges_ticks.windows(2).map(|edges| (edges[1] - edges[0]).try_into().unwrap_or(u32::MAX));
    let one_chunk = mp4::StscEntry { first_chunk: 1, samples_per_chunk: count, sample_description_index: 1 };
    let table = [
        raw_box(b"stsd", &[&VERSION_AND_FLAGS, &1_u32.to_be_bytes(), &text_description()?])?,
        encoded(mp4::Stts {
            entries: durations.map(|sample_delta| mp4::SttsEntry { sample_count: 1, sample_delta }).collect(),
        })?,
        encoded(mp4::Stsc { entries: vec![one_chunk] })?,
        encoded(mp4::Stsz { samples: mp4::StszSamples::Different { sizes } })?,
        encoded(mp4::Co64 { entries: vec![offset_bytes] })?,
    ];
    let in_this_file = mp4::Dinf { dref: mp4::Dref { entries: vec![mp4::DrefEntry::Url(mp4::Url::default())] } };
    let information = [media_header()?, encoded(in_this_file)?, raw_box(b"stbl", &[&table.concat()])?];
    let media = [
        encoded(mp4::Mdhd { timescale: ticks_per_second, duration, language: "und".into(), ..Default::default() })?,
        encoded(mp4::Hdlr { handler: b"text".into(), ..Default::default() })?,
        raw_box(b"minf", &[&information.concat()])?,
    ];
    // The track is not enabled, since a player would then show the titles as subtitles.
    let header = mp4::Tkhd { track_id: TRACK_ID, duration, enabled: false, in_movie: true, ..Default::default() };
    raw_box(b"trak", &[&encoded(header)?, &raw_box(b"mdia", &[&media.concat()])?])
}

fn encoded(atom: impl Encode) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    atom.encode(&mut bytes).map_err(io::Error::other)?;
    Ok(bytes)
}

/// QuickTime's description of text. The flags, the colours, the box and the style are zeros, since it is never drawn.
fn text_description() -> io::Result<Vec<u8>> {
    let (reserved, data_reference, layout_and_style) = ([0; 6], 1_u16.to_be_bytes(), [0; 44]);
    raw_box(b"text", &[&reserved, &data_reference, &layout_and_style])
}

/// QuickTime's header for media that are neither picture nor sound, with the matrix that leaves text as it is.
fn media_header() -> io::Result<Vec<u8>> {
    let matrix = [0x1_0000_u32, 0, 0, 0, 0x1_0000, 0, 0, 0, 0x4000_0000].map(u32::to_be_bytes);
    let drawing_mode_and_balance = [0; 12];
    let parts = [
        raw_box(b"gmin", &[&VERSION_AND_FLAGS, &drawing_mode_and_balance])?,
        raw_box(b"text", &[matrix.as_flattened()])?,
    ];
    raw_box(b"gmhd", &[&parts.concat()])
}
