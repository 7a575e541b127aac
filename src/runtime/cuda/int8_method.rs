//! The ways to compute an int8 matmul. All of them give the same bytes.

use h3run_plan::{Int8Matmul, Shape};
use serde::{Deserialize, Serialize};
use std::fmt;

/// One kernel of `kernels/matmul_int8.cu`, whose numbers these must match.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tile {
    pub kernel: &'static str,
    pub rows: u32,
    pub cols: u32,
    pub shared_bytes: u32,
}

const fn tile(kernel: &'static str, [rows, cols]: [u32; 2], depth_bytes: u32, stages: u32) -> Tile {
    Tile { kernel, rows, cols, shared_bytes: (rows + cols) * depth_bytes * stages }
}

pub const FUSED: [Tile; 3] = [
    tile("matmul_int8_128x128", [128, 128], 64, 3),
    tile("matmul_int8_128x256", [128, 256], 64, 4),
    tile("matmul_int8_256x128", [256, 128], 128, 2),
];
pub const FINISH: Tile = tile("finish_int8", [128, 128], 64, 3);
/// How many of the heuristic's algorithms are tried.
pub const LIBRARY_CANDIDATES: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    Fused(Tile),
    /// The fused kernel of `kernels/hopper_matmul_int8.cu`.
    Wgmma,
    /// One of cuBLASLt's algorithms, counted from 0 in the heuristic's order, followed by [`FINISH`].
    Library {
        candidate: usize,
    },
}

impl Method {
    /// The method for a shape that has not been timed.
    pub const USUAL: Self = Self::Fused(FUSED[0]);

    /// The methods that a GPU has. cuBLASLt's first choice comes first.
    pub fn all(uses_wgmma: bool) -> impl Iterator<Item = Self> {
        let of_library = (0..LIBRARY_CANDIDATES).map(|candidate| Self::Library { candidate });
        of_library.chain(FUSED.map(Self::Fused)).chain(uses_wgmma.then_some(Self::Wgmma))
    }
}

/// These names are also those in the cache.
impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fused(Tile { rows, cols, .. }) => write!(f, "{rows}x{cols}"),
            Self::Wgmma => write!(f, "wgmma"),
            Self::Library { candidate } => write!(f, "cuBLASLt {}", candidate + 1),
        }
    }
}

/// What a method is chosen for. It leaves out the rows, so that one choice serves every prompt and size of video.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub struct Int8Shape {
    pub outputs: u32,
    pub inputs: u32,
    /// The rank of all the LoRAs together, or 0.
    pub lora_rank: u32,
    pub has_swiglu: bool,
}

impl Int8Shape {
    pub fn of(&Int8Matmul { weight, lora_up, has_swiglu, .. }: &Int8Matmul<Shape>) -> Self {
        Self { outputs: weight.rows, inputs: weight.cols, lora_rank: lora_up.map_or(0, |up| up.cols), has_swiglu }
    }
}

impl fmt::Display for Int8Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{}", self.outputs, self.inputs)?;
        if self.lora_rank > 0 {
            write!(f, ", LoRA {}", self.lora_rank)?;
        }
        if self.has_swiglu { write!(f, ", SwiGLU") } else { Ok(()) }
    }
}
