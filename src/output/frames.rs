//! Puts whole frames together from the blocks in which they leave the arena.

use crate::error::Result;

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
