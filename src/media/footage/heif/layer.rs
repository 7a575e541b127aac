//! One coded picture of a HEIF file, which is its colour or its alpha. ffmpeg decodes its tiles as frames of a video.

use std::fs::File;
use std::io::{BufWriter, Seek, Write};
use std::path::Path;

use mp4_atom::{Av1c, Hvcc, Ispe};

use super::super::checks::{Decoded, check_size, damaged};
use super::super::colour::{BLACK, Colours};
use super::super::ffmpeg::Tool;
use super::super::raw_video::{SCALE_FLAGS, pixel_format, read_pixels};
use super::items::Items;
use crate::error::{Error, Result};

#[derive(Clone, Copy, PartialEq)]
enum Codec {
    Hevc,
    Av1,
}

/// A grid of tiles. A picture that is not tiled is a grid of one.
pub struct Layer {
    pub size: [u32; 2],
    /// The tiles' items, in rows from the top. The last row and column may reach past the picture.
    pub tiles: Vec<u32>,
    tile_size: [u32; 2],
    columns: usize,
    codec: Codec,
}

impl Layer {
    pub fn of(items: &Items, item: u32) -> Decoded<Self> {
        let size_of = |item| items.property::<Ispe>(item).map(|extent| [extent.width, extent.height]);
        let (size, tiles, [columns, rows]) = if &items.kind(item)? == b"grid" {
            let (size, counts) = parse_grid(&items.data(item)?).ok_or("its grid is damaged")?;
            let tiles = items.references(b"dimg").filter(|&(from, _)| from == item).map(|(_, tile)| tile);
            (size, Vec::from_iter(tiles), counts)
        } else {
            (size_of(item)?, vec![item], [1, 1])
        };
        if tiles.len() != columns * rows {
            return Err("some of its tiles are missing".into());
        }
        let codec = match &items.kind(tiles[0])? {
            b"hvc1" => Codec::Hevc,
            b"av01" => Codec::Av1,
            other => return Err(format!("it is coded as {}, not as HEVC or AV1", other.escape_ascii()).into()),
        };
        let tile_size = size_of(tiles[0])?;
        let covers = |axis: usize, count: usize| u64::from(tile_size[axis]) * count as u64 >= u64::from(size[axis]);
        if !covers(0, columns) || !covers(1, rows) {
            return Err("its tiles do not cover it".into());
        }
        Ok(Self { size, tiles, tile_size, columns, codec })
    }

    pub fn check_size(&self, path: &Path) -> Result {
        check_size(path, self.size)?;
        check_size(path, self.tile_size)
    }

    /// The most memory that [`Self::read`] takes at once: the picture, and one tile.
    pub fn reading_bytes(&self) -> u64 {
        [self.size, self.tile_size].map(|[width, height]| 3 * u64::from(width) * u64::from(height)).iter().sum()
    }

    /// Decodes and joins the tiles. `yuv_options` are for ffmpeg's `scale` filter, each with a colon after it.
    pub fn read(&self, path: &Path, items: &Items, yuv_options: &str, colours: &Colours) -> Result<Vec<[u8; 3]>> {
        let ([width, height], tile_width) = (self.size.map(|side| side as usize), self.tile_size[0] as usize);
        let mut ffmpeg = self.decode(path, items, &self.tiles, yuv_options, colours)?;
        let mut rgb = vec![[0; 3]; width * height];
        for index in 0..self.tiles.len() {
            let tile = self.next_tile(path, &mut ffmpeg, colours)?;
            let (left, top) = (index % self.columns * tile_width, index / self.columns * self.tile_size[1] as usize);
            let columns = left.min(width)..(left + tile_width).min(width);
            for (row, of_tile) in rgb.chunks_exact_mut(width).skip(top).zip(tile.chunks_exact(tile_width)) {
                row[columns.clone()].copy_from_slice(&of_tile[..columns.len()]);
            }
        }
        Ok(rgb)
    }

    /// Decodes one pixel of the first tile.
    pub fn check_decoder(&self, path: &Path, items: &Items) -> Result {
        let mut ffmpeg = self.decode(path, items, &self.tiles[..1], "", &Colours::Srgb)?;
        read_pixels(&mut ffmpeg, &Colours::Srgb, BLACK, 1)?.map(drop).ok_or_else(|| lost_tile(path))
    }

    fn next_tile(&self, path: &Path, ffmpeg: &mut Tool, colours: &Colours) -> Result<Vec<[u8; 3]>> {
        let count = self.tile_size[0] as usize * self.tile_size[1] as usize;
        read_pixels(ffmpeg, colours, BLACK, count)?.ok_or_else(|| lost_tile(path))
    }

    fn decode<'a>(
        &self,
        path: &'a Path,
        items: &Items,
        tiles: &[u32],
        yuv_options: &str,
        colours: &Colours,
    ) -> Result<Tool<'a>> {
        let stream = self.write_stream(path, items, tiles)?;
        let ([width, height], format) = (self.tile_size, pixel_format(colours));
        // An encoder may pad a tile. It is cropped as RGB, since subsampled chroma cannot be cut at an odd pixel.
        let filters = format!("scale=iw:ih:{yuv_options}{SCALE_FLAGS},format={format},crop={width}:{height}:0:0");
        let container = if self.codec == Codec::Hevc { "hevc" } else { "ivf" };
        // A tile that is damaged must stop ffmpeg, or the later ones would move up into its place.
        let input_options = format!("-nostdin -xerror -r 24 -f {container}");
        Tool::start_on(stream, &input_options, path, &format!("-vf {filters} -r 24 -f rawvideo pipe:1"))
    }

    /// Returns a temporary file.
    fn write_stream(&self, path: &Path, items: &Items, tiles: &[u32]) -> Result<File> {
        let no_room = |cause| {
            let error = Error::failed("its tiles cannot be written to a temporary file").caused_by(cause);
            error.at(path.display()).remedy("make room in /tmp, or set TMPDIR to another folder")
        };
        let mut stream = BufWriter::new(tempfile::tempfile().map_err(no_room)?);
        if self.codec == Codec::Av1 {
            stream.write_all(&ivf_header(self.tile_size, tiles.len() as u32)).map_err(no_room)?;
        }
        for (index, &tile) in (0..).zip(tiles) {
            let frame = if self.codec == Codec::Hevc { hevc_frame(items, tile) } else { ivf_frame(items, tile, index) };
            stream.write_all(&frame.map_err(|cause| damaged(path, cause))?).map_err(no_room)?;
        }
        stream.rewind().map_err(no_room)?;
        stream.into_inner().map_err(|error| no_room(error.into_error()))
    }
}

fn lost_tile(path: &Path) -> Error {
    damaged(path, "ffmpeg finds no picture in one of its tiles")
}

/// Returns the picture's size, and the numbers of columns and of rows.
fn parse_grid(data: &[u8]) -> Option<([u32; 2], [usize; 2])> {
    let ([_, flags, last_row, last_column], sides) = data.split_first_chunk()?;
    let side_bytes = if flags & 1 == 0 { 2 } else { 4 };
    let mut sides = sides.chunks_exact(side_bytes).map(big_endian);
    Some(([sides.next()?, sides.next()?], [last_column, last_row].map(|&last| usize::from(last) + 1)))
}

fn big_endian(bytes: &[u8]) -> u32 {
    bytes.iter().fold(0, |value, &byte| value << 8 | u32::from(byte))
}

/// One tile as a sequence of its own, in the form of H.265's annex B: the parameter sets, the slices, and an end.
fn hevc_frame(items: &Items, tile: u32) -> Decoded<Vec<u8>> {
    const START_CODE: [u8; 4] = [0, 0, 0, 1];
    const END_OF_SEQUENCE: [u8; 2] = [36 << 1, 1];
    let (config, data) = (items.property::<Hvcc>(tile)?, items.data(tile)?);
    let mut units = Vec::from_iter(config.arrays.iter().flat_map(|array| &array.nalus).map(Vec::as_slice));
    let mut rest = &data[..];
    while let Some((length, after)) = rest.split_at_checked(usize::from(config.length_size_minus_one) + 1) {
        let (unit, after) = after.split_at_checked(big_endian(length) as usize).ok_or("a tile is damaged")?;
        units.push(unit);
        rest = after;
    }
    units.push(&END_OF_SEQUENCE);
    Ok(Vec::from_iter(units.into_iter().flat_map(|unit| [&START_CODE[..], unit])).concat())
}

fn ivf_header(size: [u32; 2], frames: u32) -> Vec<u8> {
    const VERSION_AND_HEADER_BYTES: [u8; 4] = [0, 0, 32, 0];
    let size = size.map(|side| (side as u16).to_le_bytes());
    let rate_and_length = [24, 1, frames, 0].map(u32::to_le_bytes);
    [b"DKIF", &VERSION_AND_HEADER_BYTES[..], b"AV01", size.as_flattened(), rate_and_length.as_flattened()].concat()
}

fn ivf_frame(items: &Items, tile: u32, index: u64) -> Decoded<Vec<u8>> {
    const TEMPORAL_DELIMITER: [u8; 2] = [0x12, 0];
    let (config, data) = (items.property::<Av1c>(tile)?.config_obus, items.data(tile)?);
    let data = data.strip_prefix(&TEMPORAL_DELIMITER).unwrap_or(&data);
    let bytes = (TEMPORAL_DELIMITER.len() + config.len() + data.len()) as u32;
    Ok([&bytes.to_le_bytes()[..], &index.to_le_bytes(), &TEMPORAL_DELIMITER, &config, data].concat())
}
