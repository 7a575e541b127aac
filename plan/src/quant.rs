//! The low-precision formats of weights and activations.

use crate::DType;
use std::fmt;

/// A format in which quantised matrices are multiplied. Every format has one f32 scale for each row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum QuantFormat {
    Int8,
    Fp8,
    /// 4-bit floats, with a further e4m3 scale for each block of 16 columns.
    Nvfp4,
}

impl QuantFormat {
    /// The type of the quantised values.
    pub const fn dtype(self) -> DType {
        match self {
            Self::Int8 => DType::I8,
            Self::Fp8 => DType::F8,
            Self::Nvfp4 => DType::F4,
        }
    }
}

/// How a file stores a matrix's quantised values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StoredFormat {
    /// As a matmul of that format reads them.
    Plain(QuantFormat),
    Grouped(GroupedInt8),
    Gguf(BlockType),
}

/// comfy-kitchen's w4a8 and w6a8: int8 values, each stored as a level of a few bits times its group's scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GroupedInt8 {
    /// 4 or 6.
    pub bits: u32,
    pub group_cols: u32,
    /// `F8` or `F32`.
    pub scale_dtype: DType,
    /// Whether a table of [`CODEBOOK_LEVELS`] gives the levels. Without one, they are evenly spaced.
    pub has_codebook: bool,
}

pub const CODEBOOK_LEVELS: u32 = 16;

/// A quantised type of GGUF, whose blocks each hold a run of values and its scales. The numbers are those of the file
/// format, and are shared with `kernels/unpack.cu`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[repr(u32)]
pub enum BlockType {
    Q4_0 = 2,
    Q4_1 = 3,
    Q5_0 = 6,
    Q5_1 = 7,
    Q8_0 = 8,
    Q2K = 10,
    Q3K = 11,
    Q4K = 12,
    Q5K = 13,
    Q6K = 14,
}

impl StoredFormat {
    /// The format of the matmul that takes these values without rounding them again, if there is one.
    pub fn matmul_format(self) -> Option<QuantFormat> {
        match self {
            Self::Plain(format) => Some(format),
            Self::Grouped(_) => Some(QuantFormat::Int8),
            Self::Gguf(_) => None,
        }
    }
}

/// These names are part of fingerprints, so they cannot change.
impl fmt::Display for StoredFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Plain(QuantFormat::Int8) => f.write_str("int8"),
            Self::Plain(QuantFormat::Fp8) => f.write_str("FP8"),
            Self::Plain(QuantFormat::Nvfp4) => f.write_str("NVFP4"),
            Self::Grouped(GroupedInt8 { bits, .. }) => write!(f, "w{bits}a8"),
            Self::Gguf(block_type) => f.write_str(block_type.name()),
        }
    }
}

impl BlockType {
    pub const ALL: [Self; 10] = [
        Self::Q8_0,
        Self::Q6K,
        Self::Q5K,
        Self::Q5_1,
        Self::Q5_0,
        Self::Q4K,
        Self::Q4_1,
        Self::Q4_0,
        Self::Q3K,
        Self::Q2K,
    ];

    pub const fn name(self) -> &'static str {
        match self {
            Self::Q4_0 => "Q4_0",
            Self::Q4_1 => "Q4_1",
            Self::Q5_0 => "Q5_0",
            Self::Q5_1 => "Q5_1",
            Self::Q8_0 => "Q8_0",
            Self::Q2K => "Q2_K",
            Self::Q3K => "Q3_K",
            Self::Q4K => "Q4_K",
            Self::Q5K => "Q5_K",
            Self::Q6K => "Q6_K",
        }
    }

    /// The values in one block.
    pub const fn values(self) -> u32 {
        match self {
            Self::Q4_0 | Self::Q4_1 | Self::Q5_0 | Self::Q5_1 | Self::Q8_0 => 32,
            Self::Q2K | Self::Q3K | Self::Q4K | Self::Q5K | Self::Q6K => 256,
        }
    }

    /// The size of one block.
    pub const fn bytes(self) -> u32 {
        match self {
            Self::Q4_0 => 18,
            Self::Q4_1 => 20,
            Self::Q5_0 => 22,
            Self::Q5_1 => 24,
            Self::Q8_0 => 34,
            Self::Q2K => 84,
            Self::Q3K => 110,
            Self::Q4K => 144,
            Self::Q5K => 176,
            Self::Q6K => 210,
        }
    }

    /// The size of this many values, if they fill whole blocks.
    pub fn bytes_of(self, values: u64) -> Option<u64> {
        let blocks = values / u64::from(self.values());
        if values.is_multiple_of(self.values().into()) { blocks.checked_mul(self.bytes().into()) } else { None }
    }
}
