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

mod attention;
mod convolution;
mod layer;

pub use attention::*;
pub use convolution::*;
pub use layer::*;

/// How a kernel uses an operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
    /// Read, then overwritten in place.
    Update,
}

#[derive(Clone, Debug)]
pub enum Kernel<T> {
    Matmul(Matmul<T>),
    Dequantise(Dequantise<T>),
    Requantise(Requantise<T>),
    AddNorm(AddNorm<T>),
    QkNormRope(QkNormRope<T>),
    Attention(AttentionKernel<T>),
    SwiGlu(SwiGlu<T>),
    Residual(Residual<T>),
    Elementwise(Elementwise<T>),
    Gather(Gather<T>),
    Stitch(Stitch<T>),
    WeightNorm(WeightNorm<T>),
    Unfold(Unfold<T>),
    UpsampleSnake(UpsampleSnake<T>),
    Downsample(Downsample<T>),
    Snake(Snake<T>),
    Rope(Rope<T>),
    Interpolate(Interpolate<T>),
    Transpose(Transpose<T>),
    GroupNorm(GroupNorm<T>),
    UnfoldFrames(UnfoldFrames<T>),
    Convolve(Convolve<T>),
    PixelShuffle(PixelShuffle<T>),
}

/// The numbers are shared with `kernels/elementwise.cu`.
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

/// Blends the video decoder's overlapping tiles into frames. `y` is `[frames * height, width * 3]`. It gets finished
/// pixels if it is u8, and otherwise the decoder's raw values.
#[derive(Clone, Debug)]
pub struct Stitch<T> {
    /// A row for each patch, holding `[channel, frame, y, x]`.
    pub tiles: T,
    pub bias: T,
    /// For each pixel row and then each pixel column, its [`Axis::locate`](crate::Axis::locate).
    pub axes: T,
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
    /// Without it, `direction` is the weight already.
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

/// `y = silu(norm(x) * weight + bias)`, normalised over each group of channels in each frame.
#[derive(Clone, Debug)]
pub struct GroupNorm<T> {
    pub x: T,
    /// Two rows: the weight and the bias.
    pub affine: T,
    pub y: T,
    pub frames: u32,
    pub groups: u32,
    pub eps: f32,
}

/// The input's size and the window of a convolution over frames. `kernels/encoders.cu` declares the same struct.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct FrameWindow {
    pub height: u32,
    pub width: u32,
    /// The window's height, and also its width.
    pub taps: u32,
    pub stride: u32,
    /// The padding above and to the left. Every edge is padded by reflection.
    pub padding: u32,
}

/// im2col for one output frame of a 3D convolution. `y` has a row for each output pixel, which holds that pixel's
/// window as `[frame, y, x, channel]`.
#[derive(Clone, Debug)]
pub struct UnfoldFrames<T> {
    pub x: T,
    pub y: T,
    pub window: FrameWindow,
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
            Self::Dequantise(k) => {
                map!(Dequantise, k: quantised: Read, y: Write; block_scales?, row_scales?, col_scales?; rotation)
            }
            Self::Requantise(k) => map!(Requantise, k: quantised: Read, row_scales: Read;;; y: k.y.map(convert)),
            Self::AddNorm(k) => {
                let access = if k.branch.is_some() { Update } else { Read };
                let branch = k.branch.as_ref().map(|branch| branch.map(convert));
                let norm = k.norm.as_ref().map(|norm| norm.map(convert));
                map!(AddNorm, k: x: access; classes?;; branch: branch, norm: norm, y: k.y.map(convert))
            }
            Self::QkNormRope(k) => {
                let access = if k.source.is_some() { Write } else { Update };
                let source = k.source.as_ref().map(|source| source.map(convert));
                map!(QkNormRope, k: qkv: access; bias?, weights?, rope?; first_position, heads, eps; source: source)
            }
            Self::Attention(k) => Kernel::Attention(k.map(convert)),
            Self::SwiGlu(k) => Kernel::SwiGlu(SwiGlu { x: k.x.map(convert), y: k.y.map(convert) }),
            Self::Residual(k) => map!(Residual, k: x: Update; classes?;; branch: k.branch.map(convert)),
            Self::Elementwise(k) => {
                let access = if k.accumulate { Update } else { Write };
                map!(Elementwise, k: y: access; x?, scale?, bias?; activation, factor, accumulate)
            }
            Self::Gather(k) => map!(Gather, k: x: Read, indices: Read, y: Write;;),
            Self::Stitch(k) => map!(Stitch, k: tiles: Read, bias: Read, axes: Read, y: Write; carry?; geometry),
            Self::WeightNorm(k) => map!(WeightNorm, k: direction: Read, y: Write; gain?; transpose_taps),
            Self::Unfold(k) => map!(Unfold, k: x: Read, y: Write;; sequences, window),
            Self::UpsampleSnake(k) => {
                map!(UpsampleSnake, k: x: Read, filter: Read, alpha: Read, beta: Read, y: Write;; sequences)
            }
            Self::Snake(k) => map!(Snake, k: x: Read, alpha: Read, y: Write;;),
            Self::Rope(k) => map!(Rope, k: qkv: Update, rope: Read; bias?;),
            Self::Interpolate(k) => map!(Interpolate, k: table: Read, indices: Read, shares: Read, y: Write;;),
            Self::Transpose(k) => map!(Transpose, k: x: Read, y: Write;; run),
            Self::GroupNorm(k) => map!(GroupNorm, k: x: Read, affine: Read, y: Write;; frames, groups, eps),
            Self::UnfoldFrames(k) => map!(UnfoldFrames, k: x: Read, y: Write;; window),
            Self::Convolve(k) => {
                map!(Convolve, k: x: Read, weight: Read, y: Write; earlier?, bias?, residual?; window, has_relu)
            }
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
