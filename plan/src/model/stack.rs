//! What the blocks of one transformer share: their settings, and the residual stream that runs through them.

use super::attention::Method;
use super::layer::{Layer, Modulation, PreNorm};
use super::matmul::BufferNames;
use crate::trace::Tracer;
use crate::{Activations, AddNorm, DType, DitDims, Gated, Heads, Kernel, Norm, Residual, Tensor};
use std::ops::Range;

const NORMED: BufferNames = ["normed", "normed_quantised", "normed_scales"];

#[derive(Clone, Copy)]
pub struct Stack {
    pub dtype: DType,
    pub heads: Heads,
    pub norm_eps: f32,
    /// `None` where q and k are rotated but not normalised.
    pub qk_norm_eps: Option<f32>,
    pub rope: Option<Tensor>,
    pub attention: Method,
}

/// The residual stream.
#[derive(Clone, Copy)]
pub struct Hidden {
    pub x: Tensor,
    /// `x` after the norm of the branch that runs next.
    pub normed: Activations<Tensor>,
    /// For each row, the row of the AdaLN tables that applies to it.
    classes: Option<Tensor>,
}

impl Hidden {
    pub fn rows(self, rows: &Range<u32>) -> Self {
        Self { x: self.x.rows(rows), normed: self.normed.rows(rows), classes: self.classes.map(|all| all.rows(rows)) }
    }
}

impl Stack {
    /// The settings of the DiT's blocks. Its refiner has the same, with no `rope`.
    pub fn dit(dims: &DitDims, dtype: DType, rope: Option<Tensor>, attention: Method) -> Self {
        let (norm_eps, qk_norm_eps) = (dims.norm_eps, Some(dims.qk_norm_eps));
        Self { dtype, heads: dims.heads(), norm_eps, qk_norm_eps, rope, attention }
    }

    /// Starts a residual stream through `layers`, by applying the first layer's first norm with the AdaLN `m`.
    pub fn begin<'a>(
        &self,
        p: &mut Tracer,
        x: Tensor,
        classes: Option<Tensor>,
        layers: impl IntoIterator<Item = &'a Layer>,
        m: Modulation,
    ) -> Hidden {
        let norms = Vec::from_iter(layers.into_iter().flat_map(|w| [w.attn.pre_norm(m), w.mlp.pre_norm(m)]));
        let normed = Activations::buffers(p, NORMED, x.shape.rows, norms.iter().flat_map(|norm| norm.consumers()));
        let hidden = Hidden { x, normed, classes };
        self.normalise(p, hidden, None, norms[0]);
        hidden
    }

    /// `x += branch`, and in the same kernel `normed = next(x)`.
    pub fn add_norm(&self, p: &mut Tracer, hidden: Hidden, branch: Gated<Tensor>, next: Option<PreNorm>) {
        match next {
            Some(next) => self.normalise(p, hidden, Some(branch), next),
            None => p.run(Kernel::Residual(Residual { x: hidden.x, branch, classes: hidden.classes })),
        }
    }

    fn normalise(&self, p: &mut Tracer, hidden: Hidden, branch: Option<Gated<Tensor>>, next: PreNorm) {
        let (Hidden { x, normed, classes }, PreNorm { weights: w, modulation: m, .. }) = (hidden, next);
        let (shift, centred) = (w.bias.or(m.shift), w.bias.is_some());
        let norm = Some(Norm { weight: w.weight, scale: m.scale, shift, centred, eps: self.norm_eps });
        p.run(Kernel::AddNorm(AddNorm { x, branch, norm, classes, y: normed.only_for(next.consumers()) }));
    }
}

/// An RMS norm that stands alone, such as the one after a stack's last block.
pub fn rms_norm(p: &mut Tracer, y: Tensor, x: Tensor, weight: Tensor, eps: f32, m: Modulation) -> Tensor {
    let norm = Some(Norm { weight, scale: m.scale, shift: m.shift, centred: false, eps });
    p.run(Kernel::AddNorm(AddNorm { norm, ..AddNorm::convert(x, Activations::plain(y)) }));
    y
}
