//! Operands as the kernels take them. All zeros is an absent one.

use super::driver::Span;
use h3run_plan::{Activations, MatmulOutput, Shape};

#[derive(Clone, Copy, Debug)]
pub struct Operand {
    pub address: u64,
    pub shape: Shape,
}

impl Operand {
    pub fn new(span: Span, shape: Shape) -> Self {
        assert!(shape.extent_bytes() <= span.bytes);
        Self { address: span.address, shape }
    }
}

/// `Matrix` of `kernels/common.cuh`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Matrix {
    address: u64,
    rows: u32,
    cols: u32,
    stride: u32,
    dtype: u32,
}

/// `Activations` of `kernels/quantise.cu`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct FeedArgument([Matrix; 3], u32);

pub fn m(operand: impl Into<Option<Operand>>) -> Matrix {
    operand.into().map_or_else(Matrix::default, |Operand { address, shape }| Matrix {
        address,
        rows: shape.rows,
        cols: shape.cols,
        stride: shape.stride,
        dtype: shape.dtype as u32,
    })
}

/// `MatmulOutput` of `kernels/quantise.cu`.
pub fn matmul(operand: impl Into<Option<MatmulOutput<Operand>>>) -> [Matrix; 5] {
    let matrices = |p: MatmulOutput<Operand>| [Some(p.values), p.row_scales, p.col_scales, p.lora, p.bias].map(m);
    operand.into().map(matrices).unwrap_or_default()
}

pub fn feed(Activations { values, quantised, scales, rotation }: Activations<Operand>) -> FeedArgument {
    FeedArgument([values, quantised, scales].map(m), rotation)
}
