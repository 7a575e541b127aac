//! A transformer layer's products, and the fused steps between them.
//!
//! An 8-bit product costs no pass of its own: the step before it writes a [`Activations`], and the step after it reads a
//! [`MatmulOutput`].

use super::Access::{self, Read, Write};
use super::Heads;

/// The widest row that can be quantised, which a block of threads holds in its registers.
pub const QUANTISED_COLS_MAX: u32 = 16_384;
/// The largest group of columns that is rotated together: what one warp holds.
pub const ROTATION_MAX: u32 = 256;

/// `y = factor * x weightᵀ`. The consumer adds any bias: fused into the product, it slows cuBLASLt sixfold on GB10.
#[derive(Clone, Debug)]
pub struct Matmul<T> {
    pub x: T,
    pub weight: T,
    pub y: T,
    pub factor: f32,
    /// Adds to `y` instead of replacing it.
    pub accumulate: bool,
}

/// Stands for `values * row_scales * col_scales + lora + bias`.
#[derive(Clone, Copy, Debug)]
pub struct MatmulOutput<T> {
    pub values: T,
    /// One column.
    pub row_scales: Option<T>,
    /// One row.
    pub col_scales: Option<T>,
    /// What LoRAs add to an 8-bit product.
    pub lora: Option<T>,
    pub bias: Option<T>,
}

/// The input of a product: as floats, as 8-bit codes, or both.
#[derive(Clone, Copy, Debug)]
pub struct Activations<T> {
    pub values: Option<T>,
    /// Each row, rotated and then divided by its entry in the one column of `scales`.
    pub quantised: Option<T>,
    pub scales: Option<T>,
    /// Columns are rotated in groups of this power of four, by ConvRot's Hadamard matrix. 1 is no rotation.
    pub rotation: u32,
}

/// `gate * product`.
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
    /// A layer norm subtracts the mean; an RMS norm does not.
    pub centred: bool,
    pub eps: f32,
}

/// `x += branch`.
#[derive(Clone, Debug)]
pub struct Residual<T> {
    pub x: T,
    pub branch: Gated<T>,
    /// For each row of `x`, its row of the gate; otherwise the first.
    pub classes: Option<T>,
}

/// `x += branch`, and then `y = norm(x)`. Either step may be absent.
#[derive(Clone, Debug)]
pub struct AddNorm<T> {
    pub x: T,
    pub branch: Option<Gated<T>>,
    pub norm: Option<Norm<T>>,
    /// For each row of `x`, its row of the gate, the scale and the shift; otherwise the first.
    pub classes: Option<T>,
    pub y: Activations<T>,
}

/// On rows of `[q; k; v]`: adds the bias, then RMS-normalises and rotates each head of q and k.
#[derive(Clone, Debug)]
pub struct QkNormRope<T> {
    pub qkv: T,
    /// Where the rows come from. Without it they are changed in place.
    pub source: Option<MatmulOutput<T>>,
    pub bias: Option<T>,
    /// Two rows: for q, and for k.
    pub weights: Option<T>,
    /// Rows of `[cos; sin]`, repeated down `qkv`. With n of each, element i of a head pairs with element i + n.
    pub rope: Option<T>,
    /// The row of `rope` that the first row of `qkv` takes.
    pub first_position: u32,
    pub heads: Heads,
    pub eps: f32,
}

/// `y = value * silu(gate)`, where `x` is `[value; gate]`.
#[derive(Clone, Debug)]
pub struct SwiGlu<T> {
    pub x: MatmulOutput<T>,
    pub y: Activations<T>,
}

/// From packed weights to floats: `y = rotate(codes * block_scales * row_scales) * col_scales`.
#[derive(Clone, Copy, Debug)]
pub struct Dequantise<T> {
    /// Bytes hold two e2m1 numbers each, of which the high nibble is the even column.
    pub quantised: T,
    /// An e4m3 number for each 16 columns, in NVFP4's tiles of 128 rows by 4 numbers.
    pub block_scales: Option<T>,
    /// One row, with an entry for each row of `y`.
    pub row_scales: Option<T>,
    pub col_scales: Option<T>,
    pub y: T,
    /// As in a [`Activations`]. The rotation is its own inverse.
    pub rotation: u32,
}

impl<T> Matmul<T> {
    pub fn new(x: T, weight: T, y: T) -> Self {
        Self { x, weight, y, factor: 1.0, accumulate: false }
    }
}

impl<T> MatmulOutput<T> {
    pub fn plain(values: T, bias: Option<T>) -> Self {
        Self { values, row_scales: None, col_scales: None, lora: None, bias }
    }

    pub(super) fn map<U>(&self, convert: &mut impl FnMut(&T, Access) -> U) -> MatmulOutput<U> {
        mapped!(convert, MatmulOutput, self: values: Read; row_scales?, col_scales?, lora?, bias?;)
    }
}

impl<T> Activations<T> {
    pub fn plain(values: T) -> Self {
        Self { values: Some(values), quantised: None, scales: None, rotation: 1 }
    }

    pub(super) fn map<U>(&self, convert: &mut impl FnMut(&T, Access) -> U) -> Activations<U> {
        let [values, quantised, scales] =
            [&self.values, &self.quantised, &self.scales].map(|operand| Some(convert(operand.as_ref()?, Write)));
        Activations { values, quantised, scales, rotation: self.rotation }
    }
}

impl<T> Gated<T> {
    pub(super) fn map<U>(&self, convert: &mut impl FnMut(&T, Access) -> U) -> Gated<U> {
        mapped!(convert, Gated, self: ; gate?; ; matmul: self.matmul.map(convert))
    }
}

impl<T> Norm<T> {
    pub(super) fn map<U>(&self, convert: &mut impl FnMut(&T, Access) -> U) -> Norm<U> {
        mapped!(convert, Norm, self: weight: Read; scale?, shift?; centred, eps)
    }
}

impl<T> AddNorm<T> {
    /// Only the change of form. It is the start of every other use.
    pub fn feed(x: T, y: Activations<T>) -> Self {
        Self { x, branch: None, norm: None, classes: None, y }
    }
}
