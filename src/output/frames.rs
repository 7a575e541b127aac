//! Puts whole frames together from the blocks in which they leave the arena, and holds them until they are used.

use crate::error::Result;
use crate::media::footage::Picture;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

pub struct FrameBuffer {
    /// The start of a frame whose end has not arrived.
    frame: Vec<u8>,
    frame_bytes: usize,
}

impl FrameBuffer {
    pub fn new([width, height]: [u32; 2]) -> Self {
        Self { frame: Vec::new(), frame_bytes: 3 * (width * height) as usize }
    }

    /// Calls `visit` with each frame that these bytes complete.
    pub fn push(&mut self, mut bytes: &[u8], mut visit: impl FnMut(&[u8]) -> Result) -> Result {
        self.frame.reserve_exact(self.frame_bytes - self.frame.len());
        while !bytes.is_empty() {
            let (head, rest) = bytes.split_at(bytes.len().min(self.frame_bytes - self.frame.len()));
            self.frame.extend_from_slice(head);
            if self.frame.len() == self.frame_bytes {
                visit(&self.frame)?;
                self.frame.clear();
            }
            bytes = rest;
        }
        Ok(())
    }
}

/// The frames of the latest segment that was decoded, in a temporary file.
pub struct HeldFrames {
    file: File,
    size: [u32; 2],
    scene: usize,
    /// Their numbers in the video.
    frames: Range<u32>,
}

impl HeldFrames {
    pub fn new(folder: &Path, size: [u32; 2]) -> io::Result<Self> {
        Ok(Self { file: tempfile::tempfile_in(folder)?, size, scene: 0, frames: 0..0 })
    }

    pub fn begin_scene(&mut self, scene: usize, first_frame: u32) {
        (self.scene, self.frames) = (scene, first_frame..first_frame);
    }

    pub fn push(&mut self, rgb: &[u8]) -> io::Result<()> {
        self.file.write_all_at(rgb, (self.frames.len() * rgb.len()) as u64)?;
        self.frames.end += 1;
        Ok(())
    }

    /// A frame of a scene, if it is held.
    pub fn get(&self, scene: usize, frame: u32) -> io::Result<Option<Picture>> {
        if scene != self.scene || !self.frames.contains(&frame) {
            return Ok(None);
        }
        let mut rgb = vec![0; 3 * (self.size[0] * self.size[1]) as usize];
        let offset_bytes = u64::from(frame - self.frames.start) * rgb.len() as u64;
        self.file.read_exact_at(&mut rgb, offset_bytes)?;
        Ok(Some(Picture { size: self.size, rgb }))
    }

    /// Lets the next frames take the place of these.
    pub fn clear(&mut self) {
        self.frames.start = self.frames.end;
    }
}
