//! The device and the arithmetic that a program is traced for.

use crate::{DType, Ranks};

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Device {
    Cpu,
    Cuda,
}

/// The arithmetic of the DiT's matmuls on a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MatmulPrecision {
    /// int8 for weights that are stored so, and otherwise exact.
    Auto,
    Exact,
    Int8,
    Fp8,
    /// 4 bits for the rows of video, and at least 8 for those of text and audio.
    Nvfp4,
}

/// The settings of Sol-Attn.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sol {
    /// A tile is kept if its score is this many standard deviations above the mean.
    pub tau: f32,
    /// The shortest sequence that uses it. Shorter ones stay dense, since they would gain little.
    pub min_rows: u32,
}

/// What a program depends on besides the model and the request. The budget is not here: it cannot change a result.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Target {
    pub device: Device,
    /// The arithmetic of the DiT's matmuls. This and the two flags below mean nothing on the CPU, which computes in
    /// f32.
    pub matmuls: MatmulPrecision,
    pub is_attention_8bit: bool,
    /// Whether the video decoder's matmuls are int8 even if its file is not.
    pub is_decoder_int8: bool,
    /// Sol-Attn's settings. They are ignored for a DiT that has FastH3's own sparse attention.
    pub sol: Option<Sol>,
    /// Rows that go through a matmul at once. That of one group of heads is narrower, and takes more in proportion.
    pub chunk_rows: u32,
    /// The video decoder takes as many whole chunks of frames as have this many tiles, and at least one.
    pub batch_tiles: u32,
    /// This rank, and the number of ranks, which must be one of [`DitDims::rank_counts`](crate::DitDims::rank_counts)
    /// and changes no result.
    pub ranks: Ranks,
}

impl Target {
    /// The default settings. At 8,192 rows a matmul takes twenty times as long as fetching its weights from memory, and
    /// at 32 tiles the decoder computes for longer than it takes to stream.
    pub const fn new(device: Device) -> Self {
        Self {
            device,
            matmuls: MatmulPrecision::Auto,
            is_attention_8bit: false,
            is_decoder_int8: false,
            sol: None,
            chunk_rows: 8192,
            batch_tiles: 32,
            ranks: Ranks::ONE,
        }
    }

    pub fn uses_nvfp4(self) -> bool {
        self.device == Device::Cuda && self.matmuls == MatmulPrecision::Nvfp4
    }

    /// The type of a tensor that is `on_cuda` on a GPU.
    pub(crate) fn float(self, on_cuda: DType) -> DType {
        if self.device == Device::Cuda { on_cuda } else { DType::F32 }
    }

    pub const fn workspace_bytes(self) -> u64 {
        match self.device {
            // What NVIDIA recommends for cuBLASLt on Hopper and later.
            Device::Cuda => 32 << 20,
            Device::Cpu => 64 << 20,
        }
    }
}
