//! Named sets of lossy options.

use crate::{Device, MatmulPrecision, Sol, Target};

/// The shortest schedule in which a preset skips passes. A shorter one is a few-step model's, or close to one, and
/// would lose too much quality.
pub const SKIPPING_PASSES_MIN: u32 = 16;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Preset {
    #[default]
    Exact,
    Fast,
    Faster,
    Draft,
}

impl Preset {
    /// The preset's arithmetic on a GPU that has every kind of tensor core.
    pub fn target(self) -> Target {
        let exact = Target::new(Device::Cuda);
        let fast = Target {
            matmuls: MatmulPrecision::Int8,
            is_attention_8bit: true,
            is_decoder_int8: true,
            sol: Some(Sol::USUAL),
            ..exact
        };
        match self {
            Self::Exact => exact,
            Self::Fast | Self::Faster => fast,
            Self::Draft => Target { matmuls: MatmulPrecision::Nvfp4, ..fast },
        }
    }

    /// See [`Shortcuts::full_every`](crate::Shortcuts::full_every).
    pub fn full_every(self, passes: u32) -> u32 {
        if self != Self::Exact && passes >= SKIPPING_PASSES_MIN { 2 } else { 1 }
    }

    /// Whether half of the passes run at half size.
    pub fn has_draft_passes(self) -> bool {
        matches!(self, Self::Faster | Self::Draft)
    }

    pub fn has_light_decoder(self) -> bool {
        self == Self::Draft
    }
}
