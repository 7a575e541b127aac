//! All the memory that a run will take.

use crate::Bytes;
use std::fmt;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
pub struct Forecast {
    pub arena_bytes: u64,
    /// The host buffers that weights pass through on their way from the disk.
    pub staging_bytes: u64,
    /// The allowance for what cannot be placed in the arena: the process, the ops, the MP4 encoders and the CUDA
    /// context.
    pub allowance_bytes: u64,
}

impl Forecast {
    pub fn total_bytes(self) -> u64 {
        self.arena_bytes + self.overhead_bytes()
    }

    /// Everything but the arena.
    pub fn overhead_bytes(self) -> u64 {
        self.staging_bytes + self.allowance_bytes
    }
}

impl fmt::Display for Forecast {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [arena, staging, allowance] = [self.arena_bytes, self.staging_bytes, self.allowance_bytes].map(Bytes);
        write!(f, "{} = arena {arena} + staging {staging} + allowance {allowance}", Bytes(self.total_bytes()))
    }
}
