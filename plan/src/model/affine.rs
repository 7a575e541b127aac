//! The small affine layers at the ends of each network.

use super::linear::Linear;
use crate::trace::Tracer;
use crate::weights::GroupBuilder;
use crate::{ActivationFn, Activations, AddNorm, DType, Elementwise, Kernel, Norm, Tensor};

pub struct Affine {
    pub weight: Linear,
    pub bias: Tensor,
}

impl Affine {
    pub fn new(w: &mut GroupBuilder, dtype: DType, name: &str, shape: &[u32]) -> Self {
        Self { weight: Linear::new(w, dtype, name, shape), bias: w.vector(&format!("{name}.bias"), shape[0]) }
    }

    /// The same layer for a transformer block, where the kernel after the matmul adds the bias.
    pub fn into_linear(self) -> Linear {
        Linear { bias: Some(self.bias), ..self.weight }
    }

    pub fn apply(&self, p: &mut Tracer, name: &'static str, x: Tensor) -> Tensor {
        let y = p.buffer(name, x.shape.dtype, x.shape.rows, self.weight.outputs);
        self.weight.multiply(p, y, x);
        p.add_bias(y, self.bias)
    }

    /// Computes in f32, and rounds to the type of `y` once the bias is in.
    pub fn apply_into(&self, p: &mut Tracer, y: Tensor, x: Tensor, activation: ActivationFn) -> Tensor {
        let matmul = p.buffer_like("matmul", DType::F32, y);
        self.weight.multiply(p, matmul, x);
        p.elementwise(Elementwise { bias: Some(self.bias), activation, ..Elementwise::copy(matmul, y) })
    }
}

pub struct LayerNorm {
    pub weight: Tensor,
    pub bias: Tensor,
    eps: f32,
}

impl LayerNorm {
    pub fn new(w: &mut GroupBuilder, name: &str, width: u32, eps: f32) -> Self {
        Self { weight: w.vector(&format!("{name}.weight"), width), bias: w.vector(&format!("{name}.bias"), width), eps }
    }

    pub fn apply(&self, p: &mut Tracer, name: &'static str, dtype: DType, x: Tensor) -> Tensor {
        let (&Self { weight, bias, eps }, y) = (self, p.buffer_like(name, dtype, x));
        let norm = Some(Norm { weight, scale: None, shift: Some(bias), centred: true, eps });
        p.run(Kernel::AddNorm(AddNorm { norm, ..AddNorm::convert(x, Activations::plain(y)) }));
        y
    }
}

/// `y = x * factors + offsets`, where `by` is a row of offsets and a row of factors.
pub fn rescale(p: &mut Tracer, y: Tensor, x: Tensor, by: Tensor) -> Tensor {
    p.elementwise(Elementwise { scale: Some(by.row(1)), bias: Some(by.row(0)), ..Elementwise::copy(x, y) })
}

/// Undoes the normalisation of latents.
pub fn denormalise(p: &mut Tracer, x: Tensor, statistics: Tensor) -> Tensor {
    let y = p.buffer_like("denormalised", DType::F32, x);
    rescale(p, y, x, statistics)
}
