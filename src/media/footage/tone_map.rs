//! Maps HDR to the ordinary range. It is done here because ffmpeg's filters for it are not in every build.
//!
//! HDR's reference white becomes a light grey, and the highlights above it share the levels that are left. Darker
//! colours keep their brightness, and all keep their hue.

/// BT.2408's reference white.
const WHITE_NITS: f64 = 203.0;
/// The peak of HLG's reference display, and of most PQ masters. Anything brighter is clipped.
const PEAK_NITS: f64 = 1000.0;
/// The peak in reference whites, in which all light is counted.
const PEAK: f64 = PEAK_NITS / WHITE_NITS;
/// Light up to this is left as it is.
const KNEE: f64 = 2.0 / 3.0;
/// BT.2100's system gamma at that peak, and its weights for luminance.
const HLG_GAMMA: f64 = 1.2;
const LUMINANCE_WEIGHTS: [f32; 3] = [0.2627, 0.6780, 0.0593];
/// The gamma of BT.1886, with which the MP4's levels are shown.
const DISPLAY_GAMMA: f64 = 2.4;
const TABLE_STEPS: usize = 4096;

#[derive(Clone, Copy, PartialEq)]
pub enum HdrTransfer {
    Hlg,
    Pq,
}

pub struct ToneMap {
    /// From a signal to light: the scene's for HLG, and the display's for PQ.
    light: Table,
    /// For HLG: from the square root of the scene's luminance to the factor that gives the display's light.
    display_gain: Option<Table>,
    to_srgb_primaries: [[f32; 3]; 3],
    /// From the square root of light to a level.
    level: Table,
}

impl ToneMap {
    pub fn new(transfer: HdrTransfer, to_srgb_primaries: [[f32; 3]; 3]) -> Self {
        let is_hlg = transfer == HdrTransfer::Hlg;
        Self {
            light: Table::of(if is_hlg { hlg_scene_light } else { pq_display_light }),
            display_gain: is_hlg.then(|| Table::of(|root| PEAK * (root * root).powf(HLG_GAMMA - 1.0))),
            to_srgb_primaries,
            level: Table::of(|root| (255.0 * (root * root).powf(DISPLAY_GAMMA.recip())).round()),
        }
    }

    /// From signals between 0 and 1 to levels.
    pub fn apply(&self, signals: [f32; 3]) -> [u8; 3] {
        let dot = |a: [f32; 3], b: [f32; 3]| a[0] * b[0] + a[1] * b[1] + a[2] * b[2];
        let light = signals.map(|signal| self.light.at(signal));
        let gain = self.display_gain.as_ref().map_or(1.0, |gain| gain.at(dot(light, LUMINANCE_WEIGHTS).sqrt()));
        let light = self.to_srgb_primaries.map(|row| (gain * dot(row, light)).max(0.0));
        let share = kept_share(light[0].max(light[1]).max(light[2]));
        light.map(|light| self.level.at((share * light).sqrt()) as u8)
    }
}

/// The factor for a colour whose strongest channel has this light. The curve leaves the knee without a corner, and
/// reaches 1 at the peak.
fn kept_share(light: f32) -> f32 {
    const BEND: f32 = (1.0 / (1.0 - KNEE) - 1.0 / (PEAK - KNEE)) as f32;
    let excess = light - KNEE as f32;
    if excess <= 0.0 { 1.0 } else { (KNEE as f32 + excess / (1.0 + BEND * excess)).min(1.0) / light }
}

/// BT.2100's inverse OETF, from 0 to 1.
fn hlg_scene_light(signal: f64) -> f64 {
    const A: f64 = 0.178_832_77;
    let (b, c) = (1.0 - 4.0 * A, 0.5 - A * (4.0 * A).ln());
    if signal <= 0.5 { signal * signal / 3.0 } else { (((signal - c) / A).exp() + b) / 12.0 }
}

/// BT.2100's EOTF, in reference whites.
fn pq_display_light(signal: f64) -> f64 {
    let [m1, m2] = [2610.0 / 16384.0, 2523.0 / 32.0];
    let [c1, c2, c3] = [3424.0 / 4096.0, 2413.0 / 128.0, 2392.0 / 128.0];
    let power = signal.powf(1.0 / m2);
    10_000.0 / WHITE_NITS * ((power - c1).max(0.0) / (c2 - c3 * power)).powf(1.0 / m1)
}

/// A function's values from 0 to 1.
struct Table(Vec<f32>);

impl Table {
    fn of(function: fn(f64) -> f64) -> Self {
        Self((0..=TABLE_STEPS).map(|step| function(step as f64 / TABLE_STEPS as f64) as f32).collect())
    }

    fn at(&self, x: f32) -> f32 {
        self.0[((x * TABLE_STEPS as f32 + 0.5) as usize).min(TABLE_STEPS)]
    }
}
