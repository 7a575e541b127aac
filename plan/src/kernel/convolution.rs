//! Convolutions over frames, as implicit GEMMs. A frame has a row for each pixel, and a column for each channel.

/// `y = relu(convolution + bias + residual)`, for one output frame. Each of the three last steps is optional.
#[derive(Clone, Debug)]
pub struct Convolve<T> {
    /// The latest input frame. Its channels are a multiple of 8.
    pub x: T,
    /// For a causal convolution in time: the frames before `x`, oldest first.
    pub earlier: Option<T>,
    /// A row for each output channel, holding `[frame, y, x, channel]`.
    pub weight: T,
    pub bias: Option<T>,
    pub residual: Option<T>,
    /// Its channels are a multiple of 2.
    pub y: T,
    pub window: ConvWindow,
    pub has_relu: bool,
}

/// `kernels/convolution.cu` declares the same struct.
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
    /// The padding above and to the left. The other two edges get as much as they need.
    pub padding: u32,
    pub padding_mode: PaddingMode,
}

/// The numbers are shared with `kernels/convolution.cu`.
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
}

/// A pixel shuffle by two, into 8-bit RGB. Channel `4 * colour + 2 * dy + dx` of `x` is a level from 0 to 1, and
/// becomes that colour of pixel `(2y + dy, 2x + dx)`. `y` is `[height, width * 3]`.
#[derive(Clone, Debug)]
pub struct PixelShuffle<T> {
    pub x: T,
    pub y: T,
}
