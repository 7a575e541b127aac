//! The small biased products at the ends of each network.

use crate::trace::Tracer;
use crate::weights::GroupBuilder;
use crate::{Activation, DType, Elementwise, Tensor};

pub struct Affine {
    pub weight: Tensor,
    pub bias: Tensor,
}

impl Affine {
    pub fn new(w: &mut GroupBuilder, dtype: DType, name: &str, shape: &[u32]) -> Self {
        Self {
            weight: w.matrix(dtype, &format!("{name}.weight"), shape),
            bias: w.vector(&format!("{name}.bias"), shape[0]),
        }
    }

    pub fn apply(&self, p: &mut Tracer, name: &'static str, x: Tensor) -> Tensor {
        let y = p.linear(name, x, self.weight);
        p.add_bias(y, self.bias)
    }

    /// Computes in f32, and rounds to the type of `y` once the bias is in.
    pub fn apply_into(&self, p: &mut Tracer, y: Tensor, x: Tensor, activation: Activation) -> Tensor {
        let product = p.buffer_like("product", DType::F32, y);
        p.linear_into(product, x, self.weight);
        p.elementwise(Elementwise { bias: Some(self.bias), activation, ..Elementwise::copy(product, y) })
    }
}

/// Undoes the normalisation of latents. `statistics` is a row of means and a row of standard deviations.
pub fn denormalise(p: &mut Tracer, x: Tensor, statistics: Tensor) -> Tensor {
    let y = p.buffer_like("denormalised", DType::F32, x);
    p.elementwise(Elementwise {
        scale: Some(statistics.row(1)),
        bias: Some(statistics.row(0)),
        ..Elementwise::copy(x, y)
    })
}
