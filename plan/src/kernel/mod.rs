//! The arithmetic that a back end must provide, at the grain of fused kernels.
//!
//! `T` is the type of an operand: a [`Tensor`](crate::Tensor) in a program, and an address in a back end. The only way
//! from one to the other is [`Kernel::map`]. The planner derives lifetimes from the same function, so a kernel cannot
//! touch memory that was not planned for it.

/// Rebuilds a kernel's struct with each operand converted. Leaving out a field is a compile error.
///
/// After `k:` come up to four lists, separated by semicolons:
/// 1. required operands, as `name: Access`;
/// 2. optional operands that are only read, as `name?`;
/// 3. fields that are copied as they are;
/// 4. any other fields, as `name: value`.
macro_rules! mapped {
    ($convert:ident, $kind:ident, $k:ident: $($operand:ident: $access:expr),*; $($optional:ident?),*; $($plain:ident),*
        $(; $($other:ident: $value:expr),*)?) => {
        $kind {
            $($operand: $convert(&$k.$operand, $access),)*
            $($optional: $k.$optional.as_ref().map(|operand| $convert(operand, Access::Read)),)*
            $($plain: $k.$plain,)*
            $($($other: $value,)*)?
        }
    };
}

mod access;
mod attention;
mod convolution;
mod layer;
mod unpack;
mod windows;

pub use access::Access;
pub use attention::*;
pub use convolution::*;
pub use layer::*;
pub use unpack::*;
pub use windows::*;

#[derive(Clone, Debug)]
pub enum Kernel<T> {
    Matmul(Matmul<T>),
    Int8Matmul(Int8Matmul<T>),
    Dequantise(Dequantise<T>),
    Requantise(Requantise<T>),
    DecodeBlocks(DecodeBlocks<T>),
    ExpandGroups(ExpandGroups<T>),
    AddNorm(AddNorm<T>),
    QkNormRope(QkNormRope<T>),
    Attention(AttentionKernel<T>),
    Windows(WindowKernel<T>),
    SwiGlu(SwiGlu<T>),
    Residual(Residual<T>),
    Elementwise(Elementwise<T>),
    Gather(Gather<T>),
    MixBlocks(MixBlocks<T>),
    Stitch(Stitch<T>),
    WeightNorm(WeightNorm<T>),
    Unfold(Unfold<T>),
    UpsampleSnake(UpsampleSnake<T>),
    Downsample(Downsample<T>),
    Snake(Snake<T>),
    Rope(Rope<T>),
    Interpolate(Interpolate<T>),
    Transpose(Transpose<T>),
    PatchMoments(PatchMoments<T>),
    GroupNorm(GroupNorm<T>),
    Convolve(Convolve<T>),
    PixelShuffle(PixelShuffle<T>),
}

/// The function that [`Elementwise`] applies. The numbers are shared with `kernels/elementwise.cu`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum ActivationFn {
    Identity = 0,
    Silu = 1,
    /// Clamps to between -1 and 1.
    Clamp = 2,
    Gelu = 3,
    GeluTanh = 4,
    /// Turns a log-variance into a standard deviation: `exp(clamp(x, -30, 20) / 2)`.
    Deviation = 5,
    RoundToF16 = 6,
    /// `3 tanh(x / 3)`.
    SoftClamp = 7,
    /// `1 / x`, where an `x` nearer to zero than 2^-60 counts as 2^-60.
    Reciprocal = 8,
}

/// `y = factor * activation(x * scale + bias)`. `x` is u8 or floats of any width, and counts as zero if absent.
///
/// `scale` and `bias` have one row, or as many as `y`.
#[derive(Clone, Debug)]
pub struct Elementwise<T> {
    pub x: Option<T>,
    pub scale: Option<T>,
    pub bias: Option<T>,
    pub y: T,
    pub activation: ActivationFn,
    pub factor: f32,
    /// Adds to `y` instead of replacing it.
    pub accumulate: bool,
}

/// Each element of `y` is the element of the flattened `x` that `indices` names.
#[derive(Clone, Debug)]
pub struct Gather<T> {
    pub x: T,
    pub indices: T,
    pub y: T,
}

/// LoKr's mixing of blocks of columns. Each row of `x` has a block of columns for each column of `weight`, and each row
/// of `y` one for each of its rows. Block `i` of `y` is the sum over `j` of `weight[i, j]` times block `j` of `x`.
/// `weight` is f32.
#[derive(Clone, Debug)]
pub struct MixBlocks<T> {
    pub x: T,
    pub weight: T,
    pub y: T,
}

/// Blends the video decoder's overlapping tiles into frames. `y` is `[frames * height, width * 3]`. It gets finished
/// pixels if it is u8, and otherwise the decoder's raw values.
#[derive(Clone, Debug)]
pub struct Stitch<T> {
    /// A row for each patch, holding `[channel, frame, y, x]`.
    pub tiles: T,
    pub bias: T,
    /// For each pixel row and then each pixel column, its [`Axis::locate`](crate::Axis::locate). Without it, one tile
    /// covers the frame.
    pub axes: Option<T>,
    /// Raw frames of the previous chunk, from which the first frames fade in.
    pub carry: Option<T>,
    pub y: T,
    pub geometry: StitchGeometry,
}

/// How the decoder's output is arranged in tiles and patches. `kernels/video.cu` declares the same struct.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct StitchGeometry {
    pub first_frame: u32,
    pub height: u32,
    pub tiles_across: u32,
    pub rows_per_tile: u32,
    pub patches_down: u32,
    pub patches_across: u32,
    pub patch_pixels: u32,
    pub patch_frames: u32,
    pub pixel_mean: [f32; 3],
    pub pixel_std: [f32; 3],
}

/// Weight normalisation: `y = gain * direction / |direction|`, row by row.
#[derive(Clone, Debug)]
pub struct WeightNorm<T> {
    pub direction: T,
    /// The gain of each row. Without it, `direction` is the weight already.
    pub gain: Option<T>,
    pub y: T,
    /// For a transposed convolution, its number of taps. `[in, out, tap]` is then written as `[out, in, tap]`.
    pub transpose_taps: Option<u32>,
}

/// The window of a 1D convolution, as [`Unfold`] uses it. `kernels/audio.cu` declares the same struct.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Window {
    pub taps: u32,
    pub first: i32,
    pub step: i32,
    /// The input is read as if each sample were followed by `upsample - 1` zeros.
    pub upsample: u32,
    pub stride: u32,
}

/// im2col, which turns a 1D convolution into a matmul:
/// `y[t, channel * taps + tap] = x[t * stride + first + tap * step, channel]`. Outside a sequence, `x` is zero.
#[derive(Clone, Debug)]
pub struct Unfold<T> {
    pub x: T,
    pub y: T,
    pub sequences: u32,
    pub window: Window,
}

/// Doubles the sample rate through `filter`, then adds `sin²(x e^alpha) / e^beta`. Edges are replicated.
#[derive(Clone, Debug)]
pub struct UpsampleSnake<T> {
    pub x: T,
    pub filter: T,
    pub alpha: T,
    pub beta: T,
    pub y: T,
    pub sequences: u32,
}

/// Halves the sample rate through `filter`. Edges are replicated.
#[derive(Clone, Debug)]
pub struct Downsample<T> {
    pub x: T,
    pub filter: T,
    pub y: T,
    pub sequences: u32,
}

/// `y = x + sin²(alpha x) / alpha`.
#[derive(Clone, Debug)]
pub struct Snake<T> {
    pub x: T,
    pub alpha: T,
    pub y: T,
}

/// Like [`QkNormRope`], but with no norm. It rotates every element of a head, and heads may have any even size.
#[derive(Clone, Debug)]
pub struct Rope<T> {
    pub qkv: T,
    pub bias: Option<T>,
    pub rope: T,
}

/// `y[row]` is the sum over i of `shares[row, i] * table[indices[row, i]]`.
#[derive(Clone, Debug)]
pub struct Interpolate<T> {
    pub table: T,
    pub indices: T,
    pub shares: T,
    pub y: T,
}

/// Transposes each row, taken as a matrix with `run` columns. If `y` is wider than `x`, each row of that
/// transpose is padded with zeros.
#[derive(Clone, Debug)]
pub struct Transpose<T> {
    pub x: T,
    pub y: T,
    pub run: u32,
}

impl<T> Kernel<T> {
    /// Converts each operand. `convert` is also told how the kernel accesses it.
    pub fn map<U>(&self, mut convert: impl FnMut(&T, Access) -> U) -> Kernel<U> {
        use Access::{Read, Update, Write};
        let convert = &mut convert;
        macro_rules! map {
            ($kind:ident, $($fields:tt)*) => { Kernel::$kind(mapped!(convert, $kind, $($fields)*)) };
        }
        match self {
            Self::Matmul(k) => {
                let access = if k.accumulate { Update } else { Write };
                let scales = k.block_scales.as_ref().map(|both| both.each_ref().map(|scales| convert(scales, Read)));
                map!(Matmul, k: x: Read, weight: Read, y: access;; factor, accumulate; block_scales: scales)
            }
            Self::Int8Matmul(k) => Kernel::Int8Matmul(k.map(convert)),
            Self::Dequantise(k) => {
                map!(Dequantise, k: quantised: Read, y: Write; block_scales?, row_scales?, col_scales?; rotation)
            }
            Self::Requantise(k) => map!(Requantise, k: weight: Read; row_scales?, delta?;; y: k.y.map(convert)),
            Self::DecodeBlocks(k) => map!(DecodeBlocks, k: blocks: Read; delta?; block_type; y: k.y.map(convert)),
            Self::ExpandGroups(k) => map!(ExpandGroups, k: packed: Read, group_scales: Read, y: Write; codebook?;),
            Self::AddNorm(k) => {
                let access = if k.branch.is_some() { Update } else { Read };
                let branch = k.branch.as_ref().map(|branch| branch.map(convert));
                let norm = k.norm.as_ref().map(|norm| norm.map(convert));
                map!(AddNorm, k: x: access; classes?;; branch: branch, norm: norm, y: k.y.map(convert))
            }
            Self::QkNormRope(k) => map!(
                QkNormRope, k: ; weights?, rope?; first_position, sequence_rows, heads, eps;
                qkv: k.qkv.map(convert, Update),
                tile_means: k.tile_means.as_ref().map(|means| convert(means, Update))
            ),
            Self::Attention(k) => Kernel::Attention(k.map(convert)),
            Self::Windows(k) => Kernel::Windows(k.map(convert)),
            Self::SwiGlu(k) => Kernel::SwiGlu(SwiGlu { x: k.x.map(convert, Read), y: k.y.map(convert) }),
            Self::Residual(k) => map!(Residual, k: x: Update; classes?;; branch: k.branch.map(convert)),
            Self::Elementwise(k) => {
                let access = if k.accumulate { Update } else { Write };
                map!(Elementwise, k: y: access; x?, scale?, bias?; activation, factor, accumulate)
            }
            Self::Gather(k) => map!(Gather, k: x: Read, indices: Read, y: Write;;),
            Self::MixBlocks(k) => map!(MixBlocks, k: x: Read, weight: Read, y: Write;;),
            Self::Stitch(k) => map!(Stitch, k: tiles: Read, bias: Read, y: Write; axes?, carry?; geometry),
            Self::WeightNorm(k) => map!(WeightNorm, k: direction: Read, y: Write; gain?; transpose_taps),
            Self::Unfold(k) => map!(Unfold, k: x: Read, y: Write;; sequences, window),
            Self::UpsampleSnake(k) => {
                map!(UpsampleSnake, k: x: Read, filter: Read, alpha: Read, beta: Read, y: Write;; sequences)
            }
            Self::Snake(k) => map!(Snake, k: x: Read, alpha: Read, y: Write;;),
            Self::Rope(k) => map!(Rope, k: qkv: Update, rope: Read; bias?;),
            Self::Interpolate(k) => map!(Interpolate, k: table: Read, indices: Read, shares: Read, y: Write;;),
            Self::Transpose(k) => map!(Transpose, k: x: Read, y: Write;; run),
            Self::PatchMoments(k) => map!(PatchMoments, k: x: Read, moments: Write;; window),
            Self::GroupNorm(k) => map!(GroupNorm, k: moments: Read, affine: Read, y: Write;; pixels, groups, eps),
            Self::Convolve(k) => map!(
                Convolve, k: x: Read, weight: Read, y: if k.accumulate { Update } else { Write };
                earlier?, norm?, bias?, residual?; window, has_relu, accumulate;
                moments: k.moments.as_ref().map(|moments| convert(moments, Write))
            ),
            Self::PixelShuffle(k) => map!(PixelShuffle, k: x: Read, y: Write;;),
            Self::Downsample(k) => map!(Downsample, k: x: Read, filter: Read, y: Write;; sequences),
        }
    }
}

impl<T> Elementwise<T> {
    /// Fills `y` with zeros.
    pub fn zero(y: T) -> Self {
        Self { x: None, scale: None, bias: None, y, activation: ActivationFn::Identity, factor: 1.0, accumulate: false }
    }

    pub fn copy(x: T, y: T) -> Self {
        Self { x: Some(x), ..Self::zero(y) }
    }

    pub fn add(x: T, y: T) -> Self {
        Self { accumulate: true, ..Self::copy(x, y) }
    }
}
