//! The low-precision formats of weights and activations.

use crate::DType;

/// A format of quantised weights. Every format has one f32 scale for each row.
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
