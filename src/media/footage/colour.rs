//! What a file's levels mean, and how they become the sRGB that the model takes.
//!
//! BT.709 has the primaries of sRGB, and h3run writes it with the model's own levels. So the ordinary transfer curves
//! of video count as sRGB's, and such levels are left as they are.

use std::sync::Arc;

use moxcms::{
    CicpColorPrimaries, CicpProfile, ColorPrimaries, ColorProfile, DataColorSpace, Layout, MatrixCoefficients,
    ToneReprCurve, TransferCharacteristics, Transform8BitExecutor, TransformOptions, XyY, curve_from_gamma,
};

use super::tone_map::{HdrTransfer, ToneMap};

/// Code points of ITU-T H.273, which video, HEIF and PNG all use.
pub mod code {
    pub const UNSPECIFIED: u16 = 2;
    pub const BT709_PRIMARIES: u16 = 1;
    pub const BT2020_PRIMARIES: u16 = 9;
    pub const DCI_P3_PRIMARIES: u16 = 11;
    pub const DISPLAY_P3_PRIMARIES: u16 = 12;
    pub const LINEAR_TRANSFER: u16 = 8;
    pub const PQ_TRANSFER: u16 = 16;
    pub const HLG_TRANSFER: u16 = 18;
}

/// What shows through a picture or an animation, as on a web page; and through a video, as in a player.
pub const WHITE: u8 = u8::MAX;
pub const BLACK: u8 = 0;

#[derive(Clone)]
pub enum Colours {
    Srgb,
    /// The level of sRGB for each of a grey picture's.
    Grey(Arc<[u8; 256]>),
    Rgb(Arc<Transform8BitExecutor>),
    /// CMYK. Only a JPEG has inks, and its reader converts them.
    Inks(Arc<Transform8BitExecutor>),
    Hdr(Arc<ToneMap>),
}

impl Colours {
    /// The colours of an ICC profile. One that is damaged, or that is not for such a picture, is ignored, as viewers
    /// ignore it.
    pub fn of_icc(bytes: &[u8], is_grey: bool) -> Self {
        let Ok(profile) = ColorProfile::new_from_slice(bytes) else { return Self::Srgb };
        if let Some(CicpProfile { color_primaries, transfer_characteristics, .. }) = profile.cicp
            && hdr_transfer(transfer_characteristics as u16).is_some()
        {
            return Self::of_code_points(color_primaries as u16, transfer_characteristics as u16);
        }
        match profile.color_space {
            DataColorSpace::Rgb => Self::of_rgb(&profile),
            DataColorSpace::Gray if is_grey => Self::of_grey(&profile),
            DataColorSpace::Cmyk => to_srgb(&profile, Layout::Rgba).map_or(Self::Srgb, Self::Inks),
            _ => Self::Srgb,
        }
    }

    /// The colours that H.273's code points name. The primaries of SD video are so near to sRGB's that they are left
    /// alone.
    pub fn of_code_points(primaries: u16, transfer: u16) -> Self {
        let mut profile = match (primaries, hdr_transfer(transfer)) {
            (code::BT2020_PRIMARIES, _) | (code::UNSPECIFIED, Some(_)) => with_primaries(CicpColorPrimaries::Bt2020),
            (code::DCI_P3_PRIMARIES, _) => with_primaries(CicpColorPrimaries::Smpte431),
            (code::DISPLAY_P3_PRIMARIES, _) => with_primaries(CicpColorPrimaries::Smpte432),
            (_, None) if transfer != code::LINEAR_TRANSFER => return Self::Srgb,
            _ => plain_srgb(),
        };
        if let Some(transfer) = hdr_transfer(transfer) {
            return Self::Hdr(ToneMap::new(transfer, profile.transform_matrix(&plain_srgb()).to_f32().v).into());
        }
        if transfer == code::LINEAR_TRANSFER {
            set_curve(&mut profile, curve_from_gamma(1.0));
        }
        Self::of_rgb(&profile)
    }

    /// What is left out is sRGB's.
    pub fn of_parts(gamma: Option<f32>, chromaticities: Option<(XyY, ColorPrimaries)>) -> Self {
        let mut profile = plain_srgb();
        if let Some(gamma) = gamma {
            set_curve(&mut profile, curve_from_gamma(gamma));
        }
        if let Some((white, primaries)) = chromaticities {
            profile.update_rgb_colorimetry(white, primaries);
        }
        Self::of_rgb(&profile)
    }

    /// The colours of an RGB profile. The many that describe sRGB itself differ in their rounding, which must not
    /// change a picture.
    fn of_rgb(profile: &ColorProfile) -> Self {
        const LEVELS: [u8; 6] = [0, 32, 80, 128, 192, 255];
        let Some(transform) = to_srgb(profile, Layout::Rgb) else { return Self::Srgb };
        let cube = LEVELS.map(|red| LEVELS.map(|green| LEVELS.map(|blue| [red, green, blue])));
        let levels = cube.as_flattened().as_flattened().as_flattened();
        let mut converted = levels.to_vec();
        let is_converted = transform.transform(levels, &mut converted).is_ok();
        let is_changed = levels.iter().zip(converted).any(|(old, new)| old.abs_diff(new) > ROUNDING_LEVELS_MAX);
        if is_converted && is_changed { Self::Rgb(transform) } else { Self::Srgb }
    }

    fn of_grey(profile: &ColorProfile) -> Self {
        let (levels, mut rgb): ([u8; 256], _) = (std::array::from_fn(|level| level as u8), [0; 3 * 256]);
        let Some(transform) = to_srgb(profile, Layout::Gray) else { return Self::Srgb };
        let is_converted = transform.transform(&levels, &mut rgb).is_ok();
        let converted = levels.map(|level| rgb[3 * usize::from(level)]);
        let is_changed = levels.iter().zip(converted).any(|(old, new)| old.abs_diff(new) > ROUNDING_LEVELS_MAX);
        if is_converted && is_changed { Self::Grey(converted.into()) } else { Self::Srgb }
    }

    /// For fingerprints: names what is done to the levels, if anything is.
    pub fn conversion(&self) -> Option<String> {
        match self {
            Self::Srgb => None,
            Self::Grey(_) | Self::Rgb(_) | Self::Inks(_) => Some("colour profile".into()),
            Self::Hdr(_) => Some("tone map".into()),
        }
    }

    /// Converts a run of RGBA pixels, lays them over the grey level `background`, and appends them to `rgb`.
    pub fn paint(&self, pixels: &[[u8; 4]], background: u8, rgb: &mut Vec<[u8; 3]>) {
        let start = rgb.len();
        let colours = pixels.iter().map(|&[red, green, blue, _]| [red, green, blue]);
        match self {
            Self::Srgb | Self::Inks(_) => rgb.extend(colours),
            Self::Grey(levels) => rgb.extend(colours.map(|[level, ..]| [levels[usize::from(level)]; 3])),
            Self::Hdr(map) => rgb.extend(colours.map(|levels| map.apply(levels.map(|level| f32::from(level) / 255.0)))),
            Self::Rgb(transform) => {
                let colours = Vec::from_iter(colours);
                rgb.resize(start + colours.len(), [0; 3]);
                let converted = transform.transform(colours.as_flattened(), rgb[start..].as_flattened_mut());
                converted.expect("both sides have the same whole number of pixels");
            }
        }
        for (colour, &[.., alpha]) in rgb[start..].iter_mut().zip(pixels) {
            *colour = over(*colour, alpha, background);
        }
    }
}

/// A profile that moves no level further than this is taken for sRGB.
const ROUNDING_LEVELS_MAX: u8 = 2;

/// Blends levels and not light, as viewers do.
pub fn over(colour: [u8; 3], alpha: u8, background: u8) -> [u8; 3] {
    if alpha == u8::MAX {
        return colour;
    }
    let behind = u32::from(background) * u32::from(u8::MAX - alpha);
    colour.map(|level| ((u32::from(level) * u32::from(alpha) + behind + 127) / 255) as u8)
}

fn hdr_transfer(transfer: u16) -> Option<HdrTransfer> {
    match transfer {
        code::PQ_TRANSFER => Some(HdrTransfer::Pq),
        code::HLG_TRANSFER => Some(HdrTransfer::Hlg),
        _ => None,
    }
}

/// sRGB's profile, without the code points that would override a change to its curves.
fn plain_srgb() -> ColorProfile {
    let mut profile = ColorProfile::new_srgb();
    profile.cicp = None;
    profile
}

fn with_primaries(color_primaries: CicpColorPrimaries) -> ColorProfile {
    let mut profile = ColorProfile::new_from_cicp(CicpProfile {
        color_primaries,
        transfer_characteristics: TransferCharacteristics::Srgb,
        matrix_coefficients: MatrixCoefficients::Identity,
        full_range: true,
    });
    profile.cicp = None;
    profile
}

fn set_curve(profile: &mut ColorProfile, curve: ToneReprCurve) {
    [profile.red_trc, profile.green_trc, profile.blue_trc] = [(); 3].map(|()| Some(curve.clone()));
}

/// The transform to sRGB. It works in floats, since the library's fixed point is several levels off in the dark
/// channels of a saturated colour.
fn to_srgb(profile: &ColorProfile, layout: Layout) -> Option<Arc<Transform8BitExecutor>> {
    let options = TransformOptions { prefer_fixed_point: false, ..TransformOptions::default() };
    profile.create_transform_8bit(layout, &plain_srgb(), Layout::Rgb, options).ok()
}
