//! Reads a HEIC or AVIF photo.
//!
//! The container is read here, and ffmpeg decodes only the tiles. ffmpeg itself joins them only in its newest versions,
//! and the libheif of Debian 12 and Ubuntu 24.04 refuses the photos of recent iPhones.

mod items;
mod layer;

use std::path::{Path, PathBuf};

use image::metadata::Orientation;
use mp4_atom::{Atom, Auxc, Clap, Colr, Imir, Irot};

use super::checks::{Decoded, damaged, decode};
use super::colour::Colours;
use super::samples::{Header, Levels};
use super::truncation::check_whole;
use crate::error::Result;
use items::Items;
use layer::Layer;

/// The names that mark an auxiliary picture as alpha. Others hold depth, or the gains that make HDR of an ordinary
/// photo.
const ALPHA_URNS: [&str; 2] = ["urn:mpeg:mpegB:cicp:systems:auxiliary:alpha", "urn:mpeg:hevc:2015:auxid:1"];
/// The memory for each pixel: the result as RGBA, and the RGB that is made from it.
const RESULT_BYTES_PER_PIXEL: u64 = 4 + 3;

pub struct Heif {
    pub header: Header,
    path: PathBuf,
    items: Items,
    colour: Layer,
    alpha: Option<Layer>,
    /// The top left of the part that is shown.
    corner: [u32; 2],
    /// An ICC profile, code points, or both.
    descriptions: Vec<Colr>,
    yuv_options: String,
}

impl Heif {
    pub fn open(path: &Path) -> Result<Self> {
        check_whole(path)?;
        let items = decode(path, Items::read)?;
        let (colour, alpha) = layers(&items).map_err(|cause| damaged(path, cause))?;
        for layer in alpha.iter().chain([&colour]) {
            layer.check_size(path)?;
        }
        Self::new(path, items, colour, alpha).map_err(|cause| damaged(path, cause))
    }

    fn new(path: &Path, items: Items, colour: Layer, alpha: Option<Layer>) -> Decoded<Self> {
        let View { corner, size, orientation } = View::of(&items, colour.size)?;
        // A grid may leave the description to its tiles.
        let properties = [items.primary, colour.tiles[0]].into_iter().flat_map(|item| items.properties(item));
        let descriptions = properties.filter(|property| property.kind == Colr::KIND);
        let descriptions = Vec::from_iter(descriptions.filter_map(|property| property.decode().ok()));
        let yuv_options = yuv_options(&descriptions)?;
        // A tile's bytes are held twice, and once more in a temporary file, which may be in memory.
        let reading_bytes = 3 * items.file_bytes
            + alpha.iter().chain([&colour]).map(Layer::reading_bytes).sum::<u64>()
            + RESULT_BYTES_PER_PIXEL * u64::from(size[0]) * u64::from(size[1]);
        let header = Header { size, orientation, reading_bytes };
        Ok(Self { header, path: path.into(), items, colour, alpha, corner, descriptions, yuv_options })
    }

    /// The picture's colours. A profile comes before code points.
    pub fn colours(&self) -> Colours {
        let mut colours = None;
        for description in &self.descriptions {
            match description {
                Colr::Prof { profile } | Colr::Ricc { profile } => return Colours::of_icc(profile, true),
                &Colr::Nclx { colour_primaries, transfer_characteristics, .. } if colours.is_none() => {
                    colours = Some(Colours::of_code_points(colour_primaries, transfer_characteristics));
                }
                _ => {}
            }
        }
        colours.unwrap_or(Colours::Srgb)
    }

    pub fn check_decoder(&self) -> Result {
        self.colour.check_decoder(&self.path, &self.items)
    }

    /// Decodes the picture as RGBA, with `colours` applied.
    pub fn read(&self, colours: &Colours) -> Result<Levels> {
        let rgb = self.colour.read(&self.path, &self.items, &self.yuv_options, colours)?;
        let alpha = match &self.alpha {
            Some(layer) => Some((layer.read(&self.path, &self.items, "in_range=pc:", &Colours::Srgb)?, layer.size)),
            None => None,
        };
        let is_premultiplied = self.items.references(b"prem").any(|(from, _)| from == self.items.primary);
        let ([left, top], [width, height], whole) = (self.corner, self.header.size, self.colour.size);
        let mut pixels = Vec::with_capacity(width as usize * height as usize);
        for y in top..top + height {
            for x in left..left + width {
                // The alpha may be of another size than the colour.
                let index = |size: [u32; 2]| {
                    let scaled = |at: u32, axis: usize| at as usize * size[axis] as usize / whole[axis] as usize;
                    scaled(y, 1) * size[0] as usize + scaled(x, 0)
                };
                let opacity = alpha.as_ref().map_or(u8::MAX, |(levels, size)| levels[index(*size)][1]);
                let colour = rgb[y as usize * whole[0] as usize + x as usize];
                let [red, green, blue] = if is_premultiplied { unmultiplied(colour, opacity) } else { colour };
                pixels.push([red, green, blue, opacity]);
            }
        }
        Ok(Levels { channels: 4, values: pixels.into_flattened() })
    }
}

/// The colour of the primary picture, and any alpha.
fn layers(items: &Items) -> Decoded<(Layer, Option<Layer>)> {
    let is_alpha = |item| items.property::<Auxc>(item).is_ok_and(|it| ALPHA_URNS.contains(&it.aux_type.as_str()));
    let alpha = items.references(b"auxl").find(|&(from, to)| to == items.primary && is_alpha(from));
    Ok((Layer::of(items, items.primary)?, alpha.map(|(item, _)| Layer::of(items, item)).transpose()?))
}

fn unmultiplied(colour: [u8; 3], alpha: u8) -> [u8; 3] {
    let alpha = u32::from(alpha).max(1);
    colour.map(|level| ((255 * u32::from(level) + alpha / 2) / alpha).min(255) as u8)
}

/// The options for ffmpeg's `scale` filter with which the container's matrix and range override those of the tiles.
fn yuv_options(descriptions: &[Colr]) -> Decoded<String> {
    for description in descriptions {
        let &Colr::Nclx { matrix_coefficients, full_range_flag, .. } = description else { continue };
        // These are the code points of ITU-T H.273.
        let matrix = match matrix_coefficients {
            0 => return Ok(String::new()),
            1 => "bt709",
            2 => "auto",
            4 => "fcc",
            5 | 6 => "bt601",
            7 => "smpte240m",
            9 | 10 => "bt2020",
            other => return Err(format!("ffmpeg does not convert its colour matrix, number {other}").into()),
        };
        return Ok(format!("in_color_matrix={matrix}:in_range={}:", if full_range_flag { "pc" } else { "tv" }));
    }
    Ok(String::new())
}

/// The part of the coded picture that is shown, and how it is turned. EXIF's orientation does not count in HEIF.
struct View {
    corner: [u32; 2],
    size: [u32; 2],
    orientation: Orientation,
}

impl View {
    /// Reads the view from the picture's properties. The standard's order is to crop, to turn anticlockwise, and to
    /// mirror.
    fn of(items: &Items, whole: [u32; 2]) -> Decoded<Self> {
        use Orientation::*;
        let (mut corner, mut size) = ([0, 0], whole);
        if let Ok(crop) = items.property::<Clap>(items.primary) {
            let axes = [
                (crop.clean_aperture_width_n, crop.clean_aperture_width_d, crop.horiz_off_n, crop.horiz_off_d),
                (crop.clean_aperture_height_n, crop.clean_aperture_height_d, crop.vert_off_n, crop.vert_off_d),
            ];
            for (axis, (length, length_divisor, offset, offset_divisor)) in axes.into_iter().enumerate() {
                size[axis] = length.checked_div(length_divisor).ok_or("its crop is damaged")?.min(whole[axis]);
                // The offset is from the centre of the whole to that of the part.
                let spare = whole[axis] - size[axis];
                let start = f64::from(spare) / 2.0 + f64::from(offset) / f64::from(offset_divisor);
                corner[axis] = (start as u32).min(spare);
            }
        }
        let turns = items.property::<Irot>(items.primary).map_or(0, |rotation| usize::from(rotation.angle));
        let orientation = match items.property::<Imir>(items.primary).map(|mirror| mirror.axis & 1) {
            Err(_) => [NoTransforms, Rotate270, Rotate180, Rotate90][turns],
            // Top and bottom change places.
            Ok(0) => [FlipVertical, Rotate90FlipH, FlipHorizontal, Rotate270FlipH][turns],
            Ok(_) => [FlipHorizontal, Rotate270FlipH, FlipVertical, Rotate90FlipH][turns],
        };
        Ok(Self { corner, size, orientation })
    }
}
