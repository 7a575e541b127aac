//! The families of kernels. Each is one `.cu` file of `kernels/`, which is compiled by itself and only if a run needs it.

use h3run_plan::{Attention, AttentionKernel, DType, Kernel, Op, Program, Shape};

/// The name and the text of a file of `kernels/`.
macro_rules! embedded {
    ($file:literal) => {
        ($file, include_str!(concat!("../../../kernels/", $file)))
    };
}

/// Every header that a family may include.
pub const HEADERS: &[(&str, &str)] = &[
    embedded!("attention.cuh"),
    embedded!("attention_8bit.cuh"),
    embedded!("attention_tiles.cuh"),
    embedded!("common.cuh"),
    embedded!("convolution.cuh"),
    embedded!("hopper.cuh"),
    embedded!("matmul_int8.cuh"),
    embedded!("mma.cuh"),
    embedded!("quantise.cuh"),
];

/// A file of kernels that is compiled as one. The slowest to compile come first, so that threads which take them in
/// this order end together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Family {
    Convolution,
    MatmulInt8,
    Attention8Bit,
    HopperAttention8Bit,
    ConvolutionF32,
    Attention,
    HopperMatmulInt8,
    HopperAttention,
    Transformer,
    AttentionSparse,
    AttentionWindows,
    Quantise,
    Unpack,
    AttentionSol,
    Encoders,
    QuantiseTiles,
    AttentionTiles,
    Audio,
    Elementwise,
    Video,
}

impl Family {
    /// Its file's name and text.
    pub fn file(self) -> (&'static str, &'static str) {
        match self {
            Self::Convolution => embedded!("convolution.cu"),
            Self::MatmulInt8 => embedded!("matmul_int8.cu"),
            Self::Attention8Bit => embedded!("attention_8bit.cu"),
            Self::HopperAttention8Bit => embedded!("hopper_attention_8bit.cu"),
            Self::ConvolutionF32 => embedded!("convolution_f32.cu"),
            Self::Attention => embedded!("attention.cu"),
            Self::HopperMatmulInt8 => embedded!("hopper_matmul_int8.cu"),
            Self::HopperAttention => embedded!("hopper_attention.cu"),
            Self::Transformer => embedded!("transformer.cu"),
            Self::AttentionSparse => embedded!("attention_sparse.cu"),
            Self::AttentionWindows => embedded!("attention_windows.cu"),
            Self::Quantise => embedded!("quantise.cu"),
            Self::Unpack => embedded!("unpack.cu"),
            Self::AttentionSol => embedded!("attention_sol.cu"),
            Self::Encoders => embedded!("encoders.cu"),
            Self::QuantiseTiles => embedded!("quantise_tiles.cu"),
            Self::AttentionTiles => embedded!("attention_tiles.cu"),
            Self::Audio => embedded!("audio.cu"),
            Self::Elementwise => embedded!("elementwise.cu"),
            Self::Video => embedded!("video.cu"),
        }
    }

    pub fn needs_wgmma(self) -> bool {
        matches!(self, Self::HopperAttention | Self::HopperAttention8Bit | Self::HopperMatmulInt8)
    }

    /// The families that a program needs. Some may be listed more than once.
    pub fn of_program(program: &Program, uses_wgmma: bool) -> impl Iterator<Item = Self> {
        let kernels = program.ops().filter_map(|op| if let Op::Compute(kernel) = op { Some(kernel) } else { None });
        kernels.flat_map(move |kernel| Self::of_kernel(&kernel.map(|tensor, _| tensor.shape), uses_wgmma)).copied()
    }

    /// The families that a kernel needs. There are two where tuning chooses, and none for a matmul of cuBLASLt's.
    pub fn of_kernel(kernel: &Kernel<Shape>, uses_wgmma: bool) -> &'static [Self] {
        match kernel {
            Kernel::Matmul(_) => &[],
            Kernel::Int8Matmul(_) if uses_wgmma => &[Self::MatmulInt8, Self::HopperMatmulInt8],
            Kernel::Int8Matmul(_) => &[Self::MatmulInt8],
            Kernel::Attention(kernel) => match kernel {
                AttentionKernel::Exact(k) if uses_wgmma && suits_wgmma(k, k.qkv) => &[Self::HopperAttention],
                AttentionKernel::Exact(_) => &[Self::Attention],
                AttentionKernel::Quantised(_) if uses_wgmma => &[Self::HopperAttention8Bit],
                AttentionKernel::Quantised(_) => &[Self::Attention8Bit],
                AttentionKernel::QuantiseTiles(_) => &[Self::QuantiseTiles],
                AttentionKernel::Sparse(_) => &[Self::AttentionSparse],
                AttentionKernel::TileMeans(_) | AttentionKernel::SelectTiles(_) | AttentionKernel::SplitTiles(_) => {
                    &[Self::AttentionTiles]
                }
                AttentionKernel::ColumnMoments(_) | AttentionKernel::RouteTiles(_) => &[Self::AttentionSol],
            },
            Kernel::Windows(_) => &[Self::AttentionWindows],
            Kernel::Convolve(k) if k.x.dtype == DType::F32 => &[Self::ConvolutionF32],
            Kernel::Convolve(_) => &[Self::Convolution],
            Kernel::Dequantise(_) | Kernel::Requantise(_) => &[Self::Quantise],
            Kernel::DecodeBlocks(_) | Kernel::ExpandGroups(_) => &[Self::Unpack],
            Kernel::AddNorm(_) | Kernel::QkNormRope(_) | Kernel::SwiGlu(_) | Kernel::Residual(_) => {
                &[Self::Transformer]
            }
            Kernel::Elementwise(_) | Kernel::Gather(_) | Kernel::MixBlocks(_) => &[Self::Elementwise],
            Kernel::Stitch(_) | Kernel::PixelShuffle(_) => &[Self::Video],
            Kernel::WeightNorm(_) | Kernel::Unfold(_) | Kernel::UpsampleSnake(_) | Kernel::Downsample(_) => {
                &[Self::Audio]
            }
            Kernel::Snake(_)
            | Kernel::Rope(_)
            | Kernel::Interpolate(_)
            | Kernel::Transpose(_)
            | Kernel::PatchMoments(_)
            | Kernel::GroupNorm(_) => &[Self::Encoders],
        }
    }
}

/// Whether Hopper's dense attention takes this op, whose operand has the shape `qkv`. It takes the DiT's and the video
/// decoder's. The encoders' run once, on few rows, and stay on mma.sync.
pub fn suits_wgmma<T>(&Attention { heads, causal, .. }: &Attention<T>, qkv: Shape) -> bool {
    qkv.dtype.bits() == 16 && [64, 128].contains(&heads.size) && heads.query == heads.key_value && !causal
}
