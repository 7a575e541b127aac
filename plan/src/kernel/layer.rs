//! A transformer layer's matmuls, and the fused steps between them.
//!
//! The step before a quantised matmul quantises as it writes [`Activations`]. An [`Int8Matmul`] applies its own scales.
//! For FP8 and NVFP4, the step after the matmul applies them as it reads a [`MatmulOutput`].

use super::Access::{self, Read, Scratch, Write};
use super::Heads;

/// The widest row that can be quantised. A CUDA block must hold the whole row in its registers.
pub const QUANTISED_COLS_MAX: u32 = 16_384;
/// The largest group of columns that can be rotated together. One warp must hold the whole group.
pub const ROTATION_MAX: u32 = 256;
/// The columns that share one of NVFP4's block scales.
pub const NVFP4_BLOCK_COLS: u32 = 16;
/// Block scales are stored in swizzled tiles that cover this many rows and columns. So a view of 4-bit rows must start
/// at a whole tile, and its scales are padded with zeros to the end of one.
pub const NVFP4_TILE: [u32; 2] = [128, 64];
/// The GPUs on which h3run multiplies in NVFP4.
pub const NVFP4_ARCHITECTURES: [u32; 2] = [120, 121];

/// `y = factor * x weightᵀ`. The consumer adds any bias, because a fused bias slows cuBLASLt sixfold on GB10.
#[derive(Clone, Debug)]
pub struct Matmul<T> {
    pub x: T,
    pub weight: T,
    /// For NVFP4 operands: the block scales of `x` and of `weight`.
    pub block_scales: Option<[T; 2]>,
    pub y: T,
    pub factor: f32,
    /// Adds to `y` instead of replacing it.
    pub accumulate: bool,
}

/// `y = (x weightᵀ) * x_scales * weight_scales + bias + lora_inner lora_upᵀ`, with exact sums of the int8 operands.
#[derive(Clone, Copy, Debug)]
pub struct Int8Matmul<T> {
    pub x: T,
    /// The scale of each row of `x`, as one column.
    pub x_scales: T,
    pub weight: T,
    /// The scale of each output, as one row.
    pub weight_scales: T,
    pub bias: Option<T>,
    /// The LoRA branch's second matmul. Both operands are bf16, and their width is a multiple of 8.
    pub lora_inner: Option<T>,
    pub lora_up: Option<T>,
    pub y: T,
    /// Whether the result is taken as `[value; gate]`, so that `y` is `value * silu(gate)`.
    pub has_swiglu: bool,
    /// Room for the i32 sums of some rows, for a GPU on which cuBLASLt and a second kernel beat the fused one.
    pub sums: T,
}

/// A matmul's raw result, which its consumer reads as `values * row_scales * col_scales + lora + bias`.
#[derive(Clone, Copy, Debug)]
pub struct MatmulOutput<T> {
    pub values: T,
    /// The activations' scales, as one column.
    pub row_scales: Option<T>,
    /// The weight's scales, as one row.
    pub col_scales: Option<T>,
    /// What LoKrs and whole differences of weights add to an FP8 or NVFP4 matmul, with any LoRAs beside them.
    pub lora: Option<T>,
    pub bias: Option<T>,
}

/// The input of a matmul: as floats, quantised, or both.
#[derive(Clone, Copy, Debug)]
pub struct Activations<T> {
    pub values: Option<T>,
    /// Each row, rotated and then divided by its entry in the one column of `scales`.
    pub quantised: Option<T>,
    pub scales: Option<T>,
    /// For 4-bit values: each block's further e4m3 scale, in tiles of [`NVFP4_TILE`].
    pub block_scales: Option<T>,
    /// Columns are rotated in groups of this power of four, by ConvRot's Hadamard matrix. 1 is no rotation.
    pub rotation: u32,
}

/// `gate * matmul`.
#[derive(Clone, Copy, Debug)]
pub struct Gated<T> {
    pub matmul: MatmulOutput<T>,
    pub gate: Option<T>,
}

/// `norm(x) * weight * (1 + scale) + shift`, row by row.
#[derive(Clone, Copy, Debug)]
pub struct Norm<T> {
    pub weight: T,
    pub scale: Option<T>,
    pub shift: Option<T>,
    /// Whether the mean is subtracted, as in a layer norm and not in an RMS norm.
    pub centred: bool,
    pub eps: f32,
}

/// `x += branch`.
#[derive(Clone, Debug)]
pub struct Residual<T> {
    pub x: T,
    pub branch: Gated<T>,
    /// For each row of `x`, which row of the gate it uses. Without this, all use the first.
    pub classes: Option<T>,
}

/// `x += branch`, and then `y = norm(x)`. Either step may be absent.
#[derive(Clone, Debug)]
pub struct AddNorm<T> {
    pub x: T,
    pub branch: Option<Gated<T>>,
    pub norm: Option<Norm<T>>,
    /// For each row of `x`, which row of the gate, the scale and the shift it uses. Without this, all use the first.
    pub classes: Option<T>,
    pub y: Activations<T>,
}

/// On rows of `[q; k; v]`, in place: finishes the matmul, then applies an RMS norm and RoPE to each head of q and k.
#[derive(Clone, Debug)]
pub struct QkNormRope<T> {
    pub qkv: MatmulOutput<T>,
    /// The norm's weights: one row for q, and one for k.
    pub weights: Option<T>,
    /// A row of `[cos; sin]` for each position, used cyclically if `qkv` has more rows. With n cosines, element i of a
    /// head pairs with element i + n.
    pub rope: Option<T>,
    /// The mean of each tile that `qkv` reaches into, which saves Sol-Attn from reading all the rows again. Each row of
    /// the result adds its share to its tile's mean, in order, so the means do not depend on the chunks.
    pub tile_means: Option<T>,
    /// Where the first row of `qkv` lies in the sequence, and so in `rope`.
    pub first_position: u32,
    /// The rows of the whole sequence, from which the last tile's length follows.
    pub sequence_rows: u32,
    pub heads: Heads,
    pub eps: f32,
}

/// `y = value * silu(gate)`, where `x` is `[value; gate]`.
#[derive(Clone, Debug)]
pub struct SwiGlu<T> {
    pub x: MatmulOutput<T>,
    pub y: Activations<T>,
}

/// Turns quantised weights into floats: `y = rotate(quantised * block_scales * row_scales) * col_scales`.
#[derive(Clone, Copy, Debug)]
pub struct Dequantise<T> {
    /// The stored weights. In a 4-bit weight, each byte's high nibble is the even column.
    pub quantised: T,
    /// An e4m3 number for each 16 columns, in NVFP4's tiles of 128 rows by 4 numbers.
    pub block_scales: Option<T>,
    /// The scale of each row of `y`, as one row.
    pub row_scales: Option<T>,
    pub col_scales: Option<T>,
    pub y: T,
    /// The size of the rotated groups, as in [`Activations`]. The rotation is its own inverse.
    pub rotation: u32,
}

/// Quantises weights into the form that `y` has: `y = weight * row_scales + delta`, with the sum in f32.
#[derive(Clone, Debug)]
pub struct Requantise<T> {
    /// The source, in floats or in 8 bits.
    pub weight: T,
    /// The scale of each row of `y`, as one row.
    pub row_scales: Option<T>,
    /// What LoRAs add to the weights.
    pub delta: Option<T>,
    pub y: Activations<T>,
}

impl<T> Matmul<T> {
    pub fn new(x: T, weight: T, y: T) -> Self {
        Self { x, weight, block_scales: None, y, factor: 1.0, accumulate: false }
    }
}

impl<T> Dequantise<T> {
    /// A plain conversion, with no scales and no rotation. `x` may be floats.
    pub fn copy(x: T, y: T) -> Self {
        Self { quantised: x, block_scales: None, row_scales: None, col_scales: None, y, rotation: 1 }
    }
}

impl<T> Int8Matmul<T> {
    pub fn map<U>(&self, convert: &mut impl FnMut(&T, Access) -> U) -> Int8Matmul<U> {
        mapped!(
            convert, Int8Matmul, self: x: Read, x_scales: Read, weight: Read, weight_scales: Read, y: Write,
            sums: Scratch; bias?, lora_inner?, lora_up?; has_swiglu
        )
    }
}

impl<T> MatmulOutput<T> {
    pub fn plain(values: T, bias: Option<T>) -> Self {
        Self { values, row_scales: None, col_scales: None, lora: None, bias }
    }

    /// Whether `values` is the result already.
    pub fn is_finished(&self) -> bool {
        [&self.row_scales, &self.col_scales, &self.lora, &self.bias].iter().all(|step| step.is_none())
    }

    pub(super) fn map<U>(&self, convert: &mut impl FnMut(&T, Access) -> U, access: Access) -> MatmulOutput<U> {
        mapped!(convert, MatmulOutput, self: values: access; row_scales?, col_scales?, lora?, bias?;)
    }
}

impl<T> Activations<T> {
    pub fn plain(values: T) -> Self {
        Self { values: Some(values), quantised: None, scales: None, block_scales: None, rotation: 1 }
    }

    pub(super) fn map<U>(&self, convert: &mut impl FnMut(&T, Access) -> U) -> Activations<U> {
        let [values, quantised, scales, block_scales] =
            [&self.values, &self.quantised, &self.scales, &self.block_scales]
                .map(|operand| Some(convert(operand.as_ref()?, Write)));
        Activations { values, quantised, scales, block_scales, rotation: self.rotation }
    }
}

impl<T> Gated<T> {
    pub(super) fn map<U>(&self, convert: &mut impl FnMut(&T, Access) -> U) -> Gated<U> {
        mapped!(convert, Gated, self: ; gate?; ; matmul: self.matmul.map(convert, Read))
    }
}

impl<T> Norm<T> {
    pub(super) fn map<U>(&self, convert: &mut impl FnMut(&T, Access) -> U) -> Norm<U> {
        mapped!(convert, Norm, self: weight: Read; scale?, shift?; centred, eps)
    }
}

impl<T> AddNorm<T> {
    /// Only casts or quantises `x` into `y`, with no residual add and no norm.
    pub fn convert(x: T, y: Activations<T>) -> Self {
        Self { x, branch: None, norm: None, classes: None, y }
    }
}
