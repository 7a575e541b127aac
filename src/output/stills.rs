//! `--save-frames`: every frame as a PNG, and the sound as a WAV, in a folder that appears only when it is whole.

use crate::error::Result;
use crate::media::footage::Picture;
use crate::media::lossless::{WavWriter, write_png};
use crate::media::mp4::Mp4Format;
use crate::store::files::{OutputName, PendingFrames, seal};
use std::fs::File;
use std::path::Path;

const SOUND_FILE: &str = "sound.wav";

pub struct Stills {
    folder: PendingFrames,
    format: Mp4Format,
    sound: WavWriter,
    frames: u32,
}

impl Stills {
    pub fn begin(folder: &Path, format: Mp4Format) -> Result<Self> {
        let folder = PendingFrames::begin(OutputName::frames(folder)?)?;
        let sound = folder.attempt(SOUND_FILE, |path| WavWriter::new(File::create(path)?, format.sample_rate_hz))?;
        Ok(Self { folder, format, sound, frames: 0 })
    }

    pub fn push_frame(&mut self, rgb: &[u8]) -> Result {
        let picture = Picture { size: [self.format.width, self.format.height], rgb: rgb.into() };
        let name = format!("frame-{:06}.png", self.frames);
        self.frames += 1;
        self.folder.attempt(&name, |path| {
            write_png(File::create(path)?, &picture)?;
            seal::add(path)
        })
    }

    pub fn push_sound(&mut self, channels: [&[f32]; 2]) -> Result {
        self.folder.attempt(SOUND_FILE, |_| self.sound.push(channels))
    }

    /// Gives the folder its name.
    pub fn finish(self) -> Result {
        self.folder.attempt(SOUND_FILE, |path| {
            self.sound.finish()?;
            seal::add(path)
        })?;
        self.folder.commit()
    }
}
