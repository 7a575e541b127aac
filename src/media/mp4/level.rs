//! Chooses the H.264 level that a stream really keeps to. The encoder's own choice ignores the size of its output.

use super::format::Mp4Format;
use super::scratch::Extent;

const MACROBLOCK_PIXELS: u32 = 16 * 16;
/// The size of an uncompressed macroblock in 8-bit 4:2:0.
const MACROBLOCK_BYTES: f64 = 384.0;
/// With this flag, Baseline's level 1.1 means the lower level 1b.
const CONSTRAINT_SET_3: u8 = 0x10;

struct Level {
    /// Ten times the level's number.
    idc: u8,
    macroblocks_per_second: u32,
    kilobits_per_second: u32,
    /// The size of the coded picture buffer.
    buffer_kilobits: u32,
    compression_min: u32,
}

const fn level(idc: u8, [macroblocks_per_second, kilobits_per_second, buffer_kilobits]: [u32; 3], min: u32) -> Level {
    Level { idc, macroblocks_per_second, kilobits_per_second, buffer_kilobits, compression_min: min }
}

/// MaxMBPS, MaxBR, MaxCPB and MinCR from table A-1 of H.264, without level 1b. The units are the Baseline profile's.
const LEVELS: [Level; 19] = [
    level(10, [1485, 64, 175], 2),
    level(11, [3000, 192, 500], 2),
    level(12, [6000, 384, 1000], 2),
    level(13, [11_880, 768, 2000], 2),
    level(20, [11_880, 2000, 2000], 2),
    level(21, [19_800, 4000, 4000], 2),
    level(22, [20_250, 4000, 4000], 2),
    level(30, [40_500, 10_000, 10_000], 2),
    level(31, [108_000, 14_000, 14_000], 4),
    level(32, [216_000, 20_000, 20_000], 4),
    level(40, [245_760, 20_000, 25_000], 4),
    level(41, [245_760, 50_000, 62_500], 2),
    level(42, [522_240, 50_000, 62_500], 2),
    level(50, [589_824, 135_000, 135_000], 2),
    level(51, [983_040, 240_000, 240_000], 2),
    level(52, [2_073_600, 240_000, 240_000], 2),
    level(60, [4_177_920, 240_000, 240_000], 2),
    level(61, [8_355_840, 480_000, 480_000], 2),
    level(62, [16_711_680, 800_000, 800_000], 2),
];

/// Raises the level in a sequence parameter set to the lowest that admits `frames`, or else to the highest.
///
/// It is never lowered, because the encoder's level is the lowest that admits the canvas and the frame rate.
pub fn raise_to_fit(sequence_parameters: &mut [u8], format: Mp4Format, frames: &[Extent]) {
    if let [_header, _profile, constraints, idc, ..] = sequence_parameters {
        let fitting = LEVELS.iter().find(|level| level.idc >= *idc && level.admits(format, frames));
        *idc = fitting.unwrap_or(&LEVELS[LEVELS.len() - 1]).idc;
        *constraints &= !CONSTRAINT_SET_3;
    }
}

impl Level {
    fn admits(&self, format: Mp4Format, frames: &[Extent]) -> bool {
        let frame_seconds = f64::from(format.frames_per_second).recip();
        let [bytes_per_second, buffer_bytes] =
            [self.kilobits_per_second, self.buffer_kilobits].map(|kilobits| f64::from(kilobits) * 1000.0 / 8.0);
        let sizes_bytes = frames.iter().map(|frame| f64::from(frame.size_bytes));
        let mean_fits = sizes_bytes.clone().sum::<f64>() <= bytes_per_second * frame_seconds * frames.len() as f64;

        // The buffer starts full and refills at the level's rate, and each frame must be in it when its turn comes.
        let mut buffered_bytes = buffer_bytes;
        let bursts_fit = sizes_bytes.clone().all(|size_bytes| {
            let left_bytes = buffered_bytes - size_bytes;
            buffered_bytes = buffer_bytes.min(left_bytes + bytes_per_second * frame_seconds);
            left_bytes >= 0.0
        });

        // MinCR limits a frame by the macroblocks that the level can decode since the frame before. The first frame
        // gets its own macroblocks, or those of the shortest frame that the level allows.
        let macroblocks_in = |seconds: f64| f64::from(self.macroblocks_per_second) * seconds;
        let shortest_frame_seconds = if self.idc < 60 { 1.0 / 172.0 } else { 1.0 / 300.0 };
        let own_macroblocks = f64::from(format.width * format.height / MACROBLOCK_PIXELS);
        let allowances = std::iter::once(own_macroblocks.max(macroblocks_in(shortest_frame_seconds)))
            .chain(std::iter::repeat(macroblocks_in(frame_seconds)));
        let frames_fit = sizes_bytes.zip(allowances).all(|(size_bytes, macroblocks)| {
            size_bytes * f64::from(self.compression_min) <= macroblocks * MACROBLOCK_BYTES
        });
        mean_fits && bursts_fit && frames_fit
    }
}
