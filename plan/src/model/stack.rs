//! What the blocks of one transformer share: their settings, and the residual stream that runs through them.

use super::activations::{BufferNames, buffer_names};
use super::attention::Method;
use super::layer::{Layer, Modulation, PreNorm};
use super::linear::RowPrecision;
use super::shares::Shares;
use crate::trace::Tracer;
use crate::{Activations, AddNorm, DType, DitDims, Gated, Heads, Kernel, Norm, Ranks, Residual, Tensor};
use std::ops::Range;

const NORMED: BufferNames = buffer_names!("normed");

#[derive(Clone, Copy)]
pub struct Stack {
    pub dtype: DType,
    pub heads: Heads,
    pub norm_eps: f32,
    /// The epsilon of the norm on q and k, or `None` if they are rotated but not normalised.
    pub qk_norm_eps: Option<f32>,
    pub rope: Option<Tensor>,
    pub attention: Method,
}

/// The residual stream, or a run of its rows that all have one precision.
#[derive(Clone, Copy)]
pub struct Hidden {
    pub x: Tensor,
    /// `x` after the norm of the branch that runs next.
    pub normed: Activations<Tensor>,
    pub precision: RowPrecision,
    /// For each row, the row of the AdaLN tables that applies to it.
    classes: Option<Tensor>,
}

/// A run of normalised rows without their residual stream, which another rank may have.
#[derive(Clone, Copy)]
pub struct Normed {
    pub forms: Activations<Tensor>,
    pub precision: RowPrecision,
}

/// A run of rows that all have one precision.
pub trait Rows: Copy {
    fn as_normed(&self) -> Normed;
    fn rows(self, rows: &Range<u32>) -> Self;
}

impl Rows for Hidden {
    fn as_normed(&self) -> Normed {
        Normed { forms: self.normed, precision: self.precision }
    }

    fn rows(self, rows: &Range<u32>) -> Self {
        let classes = self.classes.map(|all| all.rows(rows));
        Self { x: self.x.rows(rows), normed: self.normed.rows(rows), classes, ..self }
    }
}

impl Rows for Normed {
    fn as_normed(&self) -> Normed {
        *self
    }

    fn rows(self, rows: &Range<u32>) -> Self {
        Self { forms: self.forms.rows(rows), ..self }
    }
}

/// Cuts a stream's segments into chunks of about `chunk_rows`. Each comes with its rows in the stream.
pub fn chunks<R: Rows>(p: &Tracer, stream: &[R], chunk_rows: u32) -> impl Iterator<Item = (Range<u32>, R)> + use<R> {
    let mut end = 0;
    let segments = Vec::from_iter(stream.iter().map(|&segment| {
        let (start, Normed { forms, precision }) = (end, segment.as_normed());
        end += forms.row_count();
        let chunks = p.chunks_of(forms.row_count(), precision.padded(chunk_rows));
        chunks.map(move |rows| (start + rows.start..start + rows.end, segment.rows(&rows)))
    }));
    segments.into_iter().flatten()
}

impl Stack {
    /// The settings of the DiT's blocks. Its refiner has the same, with no `rope`.
    pub fn dit(dims: &DitDims, dtype: DType, rope: Option<Tensor>, attention: Method) -> Self {
        let (norm_eps, qk_norm_eps) = (dims.norm_eps, Some(dims.qk_norm_eps));
        Self { dtype, heads: dims.heads(), norm_eps, qk_norm_eps, rope, attention }
    }

    /// Starts a residual stream through `layers`, by applying the first layer's first norm.
    pub fn begin<'a>(&self, p: &mut Tracer, x: Tensor, layers: impl IntoIterator<Item = &'a Layer>) -> Hidden {
        let (rows, m) = (x.shape.rows, Modulation::default());
        let (segments, shares) = ([(rows, RowPrecision::AboveFourBit)], Shares::even(Ranks::ONE, rows));
        self.begin_segments(p, (x, None), &segments, &shares, layers, m).1[0]
    }

    /// Like [`Self::begin`], with the AdaLN `m` and for a sequence whose `segments` each have a number of rows and a
    /// precision. `x` and its classes are this rank's share. Returns room for the whole sequence's normalised rows, and
    /// this rank's stream.
    pub fn begin_segments<'a>(
        &self,
        p: &mut Tracer,
        (x, classes): (Tensor, Option<Tensor>),
        segments: &[(u32, RowPrecision)],
        shares: &Shares,
        layers: impl IntoIterator<Item = &'a Layer>,
        m: Modulation,
    ) -> (Vec<Normed>, Vec<Hidden>) {
        let norms = Vec::from_iter(layers.into_iter().flat_map(|w| [w.attn.pre_norm(m), w.mlp.pre_norm(m)]));
        // The segments of each precision share one set of buffers, where each 4-bit segment starts at a whole tile.
        let room = |&(count, precision): &(u32, RowPrecision)| precision.padded(count);
        let (mut buffers, mut start, mut sequence, mut stream) = ([None; 2], 0, Vec::new(), Vec::new());
        for segment @ &(count, precision) in segments {
            let (all, used) = buffers[precision as usize].get_or_insert_with(|| {
                let rows = segments.iter().filter(|other| other.1 == precision).map(room).sum();
                (Activations::buffers(p, NORMED, rows, precision, norms.iter().flat_map(|norm| norm.consumers())), 0)
            });
            let forms = all.rows(&(*used..*used + count));
            sequence.push(Normed { forms, precision });
            if let Some([part, rows]) = shares.own_part_of(&(start..start + count)) {
                let classes = classes.map(|all| all.rows(&rows));
                let hidden = Hidden { x: x.rows(&rows), normed: forms.rows(&part), precision, classes };
                self.normalise(p, hidden, None, norms[0]);
                stream.push(hidden);
            }
            (start, *used) = (start + count, *used + room(segment));
        }
        (sequence, stream)
    }

    /// `x += branch`, and in the same kernel `normed = next(x)`.
    pub fn add_norm(&self, p: &mut Tracer, hidden: Hidden, branch: Gated<Tensor>, next: Option<PreNorm>) {
        match next {
            Some(next) => self.normalise(p, hidden, Some(branch), next),
            None => p.run(Kernel::Residual(Residual { x: hidden.x, branch, classes: hidden.classes })),
        }
    }

    fn normalise(&self, p: &mut Tracer, hidden: Hidden, branch: Option<Gated<Tensor>>, next: PreNorm) {
        let (Hidden { x, normed, precision, classes }, PreNorm { weights: w, modulation: m, .. }) = (hidden, next);
        let (shift, centred) = (w.bias.or(m.shift), w.bias.is_some());
        let norm = Some(Norm { weight: w.weight, scale: m.scale, shift, centred, eps: self.norm_eps });
        p.run(Kernel::AddNorm(AddNorm { x, branch, norm, classes, y: normed.only_for(precision, next.consumers()) }));
    }
}

/// An RMS norm that stands alone, such as the one after a stack's last block.
pub fn rms_norm(p: &mut Tracer, y: Tensor, x: Tensor, weight: Tensor, eps: f32, m: Modulation) -> Tensor {
    let norm = Some(Norm { weight, scale: m.scale, shift: m.shift, centred: false, eps });
    p.run(Kernel::AddNorm(AddNorm { norm, ..AddNorm::convert(x, Activations::plain(y)) }));
    y
}
