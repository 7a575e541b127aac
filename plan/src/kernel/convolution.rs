//! Convolutions over frames, as implicit GEMMs. A frame has a row for each pixel, and a column for each channel.
//!
//! A group norm between two convolutions needs no pass over the frames. The first one sums its result as it writes it,
//! [`GroupNorm`] turns those sums into a scale and a shift, and the second one applies these as it reads.

/// The height and the width of a patch: the output pixels that one CUDA block computes.
pub const CONV_PATCH: [u32; 2] = [8, 16];

/// `y = relu(convolution + bias + residual)`. Each of the three last steps is optional.
///
/// Output frame n ends its window at input frame `n * time_stride + lead_frames`. With no lead it is causal.
#[derive(Clone, Debug)]
pub struct Convolve<T> {
    /// Whole frames, whose channels are a multiple of 8. They have the weight's type, which is f16 or f32.
    pub x: T,
    /// The frames before `x`, oldest first. Any others that a window reaches count as zeros.
    pub earlier: Option<T>,
    /// The result of a [`GroupNorm`]. With it, `x` is read as `silu(x * scale + shift)`. It excludes `earlier`.
    pub norm: Option<T>,
    /// A row for each output channel, holding `[frame, y, x, channel]`.
    pub weight: T,
    pub bias: Option<T>,
    pub residual: Option<T>,
    /// The result, whose channels are a multiple of 2.
    pub y: T,
    /// A row for each patch of each frame of `y`: the sum of each channel, and then the sum of its squares.
    pub moments: Option<T>,
    pub window: ConvWindow,
    pub has_relu: bool,
    /// Adds to `y` instead of replacing it. There is then no `residual`.
    pub accumulate: bool,
}

/// The [`Convolve::moments`] of frames that no convolution has written. `window` gives only their size.
#[derive(Clone, Debug)]
pub struct PatchMoments<T> {
    pub x: T,
    pub moments: T,
    pub window: ConvWindow,
}

/// The factors that normalise each group of channels in each frame. All three operands are f32.
#[derive(Clone, Debug)]
pub struct GroupNorm<T> {
    /// The sums and the sums of squares, as [`Convolve`] writes them.
    pub moments: T,
    /// Two rows: the norm's weight and its bias.
    pub affine: T,
    /// A row for each frame: the scale of each channel, and then its shift. With one row, all the frames count as one.
    pub y: T,
    /// The pixels in one frame.
    pub pixels: u32,
    pub groups: u32,
    pub eps: f32,
}

/// The geometry of a convolution over frames. `kernels/convolution.cu` declares the same struct.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct ConvWindow {
    /// The size of an input frame as it is stored.
    pub height: u32,
    pub width: u32,
    /// The input is read as if each pixel were repeated `2^upsample_log2` times each way.
    pub upsample_log2: u32,
    /// The window's height, and also its width.
    pub taps: u32,
    pub stride: u32,
    pub time_stride: u32,
    /// How far the window reaches ahead in time. Frames past the last count as zeros.
    pub lead_frames: u32,
    /// The padding above and to the left. The other two edges get as much as they need.
    pub padding: u32,
    pub padding_mode: PaddingMode,
}

/// What a convolution reads outside the frame. The numbers are shared with `kernels/convolution.cu`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum PaddingMode {
    Zeros = 0,
    Reflect = 1,
}

impl ConvWindow {
    /// The output's height and width.
    pub fn output_size(self) -> [u32; 2] {
        [self.height, self.width].map(|side| (side << self.upsample_log2) / self.stride)
    }

    /// The patches down and across one output frame.
    pub fn patches(self) -> [u32; 2] {
        [0, 1].map(|axis| self.output_size()[axis].div_ceil(CONV_PATCH[axis]))
    }
}

impl<T> Convolve<T> {
    /// A convolution with none of the optional steps.
    pub fn new(x: T, weight: T, y: T, window: ConvWindow) -> Self {
        let (has_relu, accumulate) = (false, false);
        Self {
            x,
            earlier: None,
            norm: None,
            weight,
            bias: None,
            residual: None,
            y,
            moments: None,
            window,
            has_relu,
            accumulate,
        }
    }
}

/// A pixel shuffle by two, into 8-bit RGB. Channel `4 * colour + 2 * dy + dx` of `x` is a level from 0 to 1, and
/// becomes that colour of pixel `(2y + dy, 2x + dx)`. `y` is `[height, width * 3]`.
#[derive(Clone, Debug)]
pub struct PixelShuffle<T> {
    pub x: T,
    pub y: T,
}
