//! Stereo sound in a temporary file. It can be read and written anywhere, and its length takes no memory.

use crate::media::footage::Resampler;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

const PAIR_BYTES: u64 = size_of::<[f32; 2]>() as u64;
const BLOCK_SAMPLES: u64 = 1 << 15;

pub struct Track {
    file: File,
    pub rate_hz: u32,
    /// The end of what has been written. All that has not been written is silent.
    samples: u64,
}

/// Where one sound lies over another, and for how many samples it fades in and out within that range.
pub struct Overlay {
    pub samples: Range<u64>,
    pub fades: [u64; 2],
}

/// Cuts a range of samples into blocks.
pub fn blocks(samples: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    samples.clone().step_by(BLOCK_SAMPLES as usize).map(move |start| start..samples.end.min(start + BLOCK_SAMPLES))
}

impl Track {
    pub fn new(folder: &Path, rate_hz: u32) -> io::Result<Self> {
        Ok(Self { file: tempfile::tempfile_in(folder)?, rate_hz, samples: 0 })
    }

    pub fn write(&mut self, start: u64, [left, right]: [&[f32]; 2]) -> io::Result<()> {
        if left.is_empty() {
            return Ok(());
        }
        let pairs = Vec::from_iter(left.iter().zip(right).map(|(&left, &right)| [left, right]));
        self.samples = self.samples.max(start + pairs.len() as u64);
        self.file.write_all_at(bytemuck::cast_slice(&pairs), start * PAIR_BYTES)
    }

    pub fn read(&self, samples: Range<u64>) -> io::Result<[Vec<f32>; 2]> {
        let mut pairs = vec![[0.0_f32; 2]; (samples.end - samples.start) as usize];
        let written = self.samples.clamp(samples.start, samples.end) - samples.start;
        self.file
            .read_exact_at(bytemuck::cast_slice_mut(&mut pairs[..written as usize]), samples.start * PAIR_BYTES)?;
        Ok([0, 1].map(|channel| pairs.iter().map(|pair| pair[channel]).collect()))
    }

    /// Reads a range of the samples that it would have at another rate.
    pub fn read_at(&self, rate_hz: u32, samples: Range<u64>) -> io::Result<[Vec<f32>; 2]> {
        let resampler = Resampler::new(self.rate_hz, rate_hz);
        let inputs = resampler.inputs_of(&samples);
        Ok(self.read(inputs.clone())?.map(|channel| resampler.convert(&channel, inputs.start, samples.clone())))
    }

    /// Puts one block of an overlay in place of what is there. The block begins at the sample `start`.
    pub fn cover(&mut self, overlay: &Overlay, start: u64, block: [&[f32]; 2]) -> io::Result<()> {
        let mut channels = self.read(start..start + block[0].len() as u64)?;
        for (channel, block) in channels.iter_mut().zip(block) {
            for ((sample, old), &new) in (start..).zip(channel).zip(block) {
                let weight = overlay.weight_at(sample);
                *old = if weight < 1.0 { *old + (new - *old) * weight } else { new };
            }
        }
        self.write(start, [&channels[0], &channels[1]])
    }
}

impl Overlay {
    fn weight_at(&self, sample: u64) -> f32 {
        let distances = [sample - self.samples.start, self.samples.end - 1 - sample];
        let weight = |side: usize| {
            if distances[side] < self.fades[side] { distances[side] as f32 / self.fades[side] as f32 } else { 1.0 }
        };
        weight(0).min(weight(1))
    }
}
