//! Multiplying by a [`Linear`], exactly or quantised, whatever form its weights are stored in.

use super::linear::{Linear, LoraBranch, Quantisation};
use crate::DType::{self, F32, I8, I32};
use crate::trace::Tracer;
use crate::{Activations, AddNorm, Elementwise, Kernel, Matmul, MatmulOutput, Tensor};
use std::ops::Range;

/// The names of the buffers for one matrix: as floats, quantised, and the scales of the quantised form.
pub type BufferNames = [&'static str; 3];
pub const WEIGHT: BufferNames = ["weight", "weight_quantised", "weight_scales"];

/// A [`Linear`] whose weights are in the form that its matmul reads.
pub struct PreparedLinear {
    weight: Tensor,
    /// A quantised matmul has one row of scales, with an entry for each output.
    scales: Option<Tensor>,
    bias: Option<Tensor>,
    loras: Vec<LoraBranch>,
    dtype: DType,
}

impl Linear {
    /// Converts weights that are stored in another form than the matmul reads. That is done once for all chunks.
    pub fn prepare(&self, p: &mut Tracer, names: BufferNames) -> PreparedLinear {
        let Self { bias, dtype, .. } = *self;
        let prepared = |weight, scales| PreparedLinear { weight, scales, bias, loras: self.loras.clone(), dtype };
        if let [stored] = self.stored[..]
            && stored.quantisation == self.quantisation
            && stored.col_scales.is_none()
        {
            return prepared(stored.values, stored.row_scales);
        }
        let (floats, mut start) = (p.buffer(names[0], dtype, self.outputs, self.inputs), 0);
        for stored in &self.stored {
            p.run(Kernel::Dequantise(stored.dequantise_into(floats.rows(&(start..start + stored.values.shape.rows)))));
            start += stored.values.shape.rows;
        }
        let Some(Quantisation { format, rotation }) = self.quantisation else { return prepared(floats, None) };
        let quantised = p.buffer_like(names[1], format.dtype(), floats);
        let scales = p.buffer(names[2], F32, self.outputs, 1);
        let y = Activations { values: None, quantised: Some(quantised), scales: Some(scales), rotation };
        p.run(Kernel::AddNorm(AddNorm::convert(floats, y)));
        prepared(quantised, Some(scales.reshape(1)))
    }

    /// `y = x weightᵀ` in one exact matmul, without the bias.
    pub fn multiply(&self, p: &mut Tracer, y: Tensor, x: Tensor) -> Tensor {
        self.prepare(p, WEIGHT).multiply(p, y, &[x])
    }

    /// A LoRA branch reads the input as floats, before any rotation, even beside a quantised matmul.
    fn reads_floats(&self) -> bool {
        self.quantisation.is_none() || !self.loras.is_empty()
    }
}

impl PreparedLinear {
    /// The rows of `x` in chunks. An int8 matmul's sums are twice as wide as bf16, so its chunks are half as long.
    pub fn chunks(&self, p: &Tracer, x: Tensor) -> impl Iterator<Item = Range<u32>> + use<> {
        p.chunks_of(x.shape.rows, p.target.chunk_rows.div_ceil(if self.weight.shape.dtype == I8 { 2 } else { 1 }))
    }

    pub fn is_exact(&self) -> bool {
        self.scales.is_none()
    }

    /// The layer that computes one block of `count` outputs. It must be exact, and its LoRAs must cover all outputs.
    pub fn row_block(&self, index: u32, count: u32) -> Self {
        let cut = |lora: &LoraBranch| LoraBranch { up: lora.up.row_block(index, count), outputs: 0..count, ..*lora };
        Self { weight: self.weight.row_block(index, count), loras: self.loras.iter().map(cut).collect(), ..*self }
    }

    /// An exact matmul of `inputs[0]`, without the bias. Each LoRA reads the first of `inputs` that has its width.
    pub fn multiply(&self, p: &mut Tracer, y: Tensor, inputs: &[Tensor]) -> Tensor {
        p.matmul_into(y, inputs[0], self.weight);
        self.add_loras(p, y, inputs, true)
    }

    /// Runs the matmul into a buffer called `name`. The kernel that reads the result applies any scales and bias.
    pub fn forward(&self, p: &mut Tracer, name: &'static str, x: Activations<Tensor>) -> MatmulOutput<Tensor> {
        let (rows, outputs) = (x.row_count(), self.weight.shape.rows);
        let (Some(quantised), Some(_)) = (x.quantised, self.scales) else {
            let y = p.buffer(name, self.dtype, rows, outputs);
            return MatmulOutput::plain(self.multiply(p, y, x.values.as_slice()), self.bias);
        };
        let values = p.buffer(name, if quantised.shape.dtype == I8 { I32 } else { self.dtype }, rows, outputs);
        p.matmul_into(values, quantised, self.weight);
        let lora = self.loras.first().map(|first| {
            let (lora, leaves_gaps) = (p.buffer_like("lora", self.dtype, values), first.outputs != (0..outputs));
            if leaves_gaps {
                p.elementwise(Elementwise::zero(lora));
            }
            self.add_loras(p, lora, x.values.as_slice(), leaves_gaps)
        });
        MatmulOutput { values, row_scales: x.scales, col_scales: self.scales, lora, bias: self.bias }
    }

    /// If `y` is not yet written, the first LoRA replaces its contents.
    fn add_loras(&self, p: &mut Tracer, y: Tensor, inputs: &[Tensor], is_written: bool) -> Tensor {
        for (index, LoraBranch { down, up, outputs, scale }) in self.loras.iter().enumerate() {
            let x = inputs.iter().find(|x| x.shape.cols == down.unwrap_or(*up).shape.cols);
            let x = *x.expect("a LoRA's width was checked when it was read");
            let inner = down.map_or(x, |down| p.matmul("lora_inner", x, down));
            let accumulate = is_written || index > 0;
            p.run(Kernel::Matmul(Matmul { factor: *scale, accumulate, ..Matmul::new(inner, *up, y.cols(outputs)) }));
        }
        y
    }
}

impl Activations<Tensor> {
    /// Makes a buffer for each form that one of `consumers` reads. All the consumers have the same input width.
    pub(crate) fn buffers<'a>(
        p: &mut Tracer,
        names: BufferNames,
        rows: u32,
        consumers: impl IntoIterator<Item = &'a Linear>,
    ) -> Self {
        let mut all = Self { values: None, quantised: None, scales: None, rotation: 1 };
        for consumer in consumers {
            if consumer.reads_floats() && all.values.is_none() {
                all.values = Some(p.buffer(names[0], consumer.dtype, rows, consumer.inputs));
            }
            if all.quantised.is_none() {
                all = Self { values: all.values, ..Self::quantised_buffers(p, names, rows, consumer) };
            }
        }
        all
    }

    /// Makes buffers for the quantised form alone. For an exact matmul there are none.
    pub(crate) fn quantised_buffers(p: &mut Tracer, names: BufferNames, rows: u32, consumer: &Linear) -> Self {
        let wanted = consumer.quantisation;
        Self {
            values: None,
            quantised: wanted.map(|wanted| p.buffer(names[1], wanted.format.dtype(), rows, consumer.inputs)),
            scales: wanted.map(|_| p.buffer(names[2], F32, rows, 1)),
            rotation: wanted.map_or(1, |wanted| wanted.rotation),
        }
    }

    /// Leaves out the forms that none of `consumers` reads. The quantised consumers must agree on their form.
    pub(crate) fn only_for<'a>(self, consumers: impl Iterator<Item = &'a Linear> + Clone) -> Self {
        let wanted = consumers.clone().find_map(|consumer| consumer.quantisation);
        Self {
            values: self.values.filter(|_| consumers.into_iter().any(Linear::reads_floats)),
            quantised: wanted.and(self.quantised),
            scales: wanted.and(self.scales),
            rotation: wanted.map_or(1, |wanted| wanted.rotation),
        }
    }

    pub(crate) fn rows(self, rows: &Range<u32>) -> Self {
        let [values, quantised, scales] = [self.values, self.quantised, self.scales].map(|form| Some(form?.rows(rows)));
        Self { values, quantised, scales, ..self }
    }

    fn row_count(self) -> u32 {
        self.values.or(self.quantised).map_or(0, |form| form.shape.rows)
    }
}
