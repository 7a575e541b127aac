//! Multiplying by a [`Linear`], exactly or in 8 bits, whatever form it is stored in.

use super::linear::{Linear, LoraBranch, Quantisation};
use crate::DType::{self, F32, I8, I32};
use crate::tensor::chunks;
use crate::trace::Tracer;
use crate::{Activations, AddNorm, Elementwise, Kernel, Matmul, MatmulOutput, Tensor};
use std::ops::Range;

/// The buffers of a matrix that has to change form: its floats, its codes and its scales.
pub type Names = [&'static str; 3];
pub const WEIGHT: Names = ["weight", "weight_codes", "weight_scales"];

/// A matrix in the form that its product takes.
pub struct PreparedLinear {
    weight: Tensor,
    /// For an 8-bit product: one row, with an entry for each output.
    scales: Option<Tensor>,
    sides: Vec<LoraBranch>,
    dtype: DType,
}

impl Linear {
    /// Packed weights that the product cannot take as they are, are widened here, once for all chunks.
    pub fn ready(&self, p: &mut Tracer, names: Names) -> PreparedLinear {
        let ready = |weight, scales| PreparedLinear { weight, scales, sides: self.sides.clone(), dtype: self.dtype };
        if let [slab] = self.slabs[..] {
            let stored =
                slab.row_scales.map(|_| Quantisation { dtype: slab.quantised.shape.dtype, rotation: slab.rotation });
            if stored == self.coding && slab.col_scales.is_none() {
                return ready(slab.quantised, slab.row_scales);
            }
        }
        let (floats, mut start) = (p.buffer(names[0], self.dtype, self.outputs, self.inputs), 0);
        for slab in &self.slabs {
            p.run(Kernel::Dequantise(slab.dequantise_into(floats.rows(&(start..start + slab.quantised.shape.rows)))));
            start += slab.quantised.shape.rows;
        }
        let Some(Quantisation { dtype, rotation }) = self.coding else { return ready(floats, None) };
        let (quantised, scales) = (p.buffer_like(names[1], dtype, floats), p.buffer(names[2], F32, self.outputs, 1));
        let y = Activations { values: None, quantised: Some(quantised), scales: Some(scales), rotation };
        p.run(Kernel::AddNorm(AddNorm::convert(floats, y)));
        ready(quantised, Some(scales.reshape(1)))
    }

    /// For an exact product that is done once.
    pub fn multiply(&self, p: &mut Tracer, y: Tensor, x: Tensor) -> Tensor {
        self.ready(p, WEIGHT).multiply(p, y, &[x])
    }

    /// A LoRA acts on the input as it is, before any rotation.
    fn takes_floats(&self) -> bool {
        self.coding.is_none() || !self.sides.is_empty()
    }
}

impl PreparedLinear {
    /// The rows of `x`, a chunk at a time. Sums of int8 are twice as wide as bf16, so half as many are held.
    pub fn chunks(&self, p: &Tracer, x: Tensor) -> impl Iterator<Item = Range<u32>> + use<> {
        chunks(x.shape.rows, p.target.chunk_rows.div_ceil(if self.weight.shape.dtype == I8 { 2 } else { 1 }))
    }

    pub fn is_exact(&self) -> bool {
        self.scales.is_none()
    }

    /// Some outputs of an exact matrix whose LoRAs act on all of it.
    pub fn row_block(&self, index: u32, count: u32) -> Self {
        let cut = |lora: &LoraBranch| LoraBranch { up: lora.up.row_block(index, count), outputs: 0..count, ..*lora };
        Self { weight: self.weight.row_block(index, count), sides: self.sides.iter().map(cut).collect(), ..*self }
    }

    /// An exact product with `inputs[0]`. Each LoRA takes the first of `inputs` that has its width.
    pub fn multiply(&self, p: &mut Tracer, y: Tensor, inputs: &[Tensor]) -> Tensor {
        p.matmul_into(y, inputs[0], self.weight);
        self.add_sides(p, y, inputs, true)
    }

    /// The product of `x`, as the next step reads it.
    pub fn matmul(
        &self,
        p: &mut Tracer,
        name: &'static str,
        x: Activations<Tensor>,
        bias: Option<Tensor>,
    ) -> MatmulOutput<Tensor> {
        let (rows, outputs) = (x.rows_count(), self.weight.shape.rows);
        let (Some(quantised), Some(_)) = (x.quantised, self.scales) else {
            let y = p.buffer(name, self.dtype, rows, outputs);
            return MatmulOutput::plain(self.multiply(p, y, x.values.as_slice()), bias);
        };
        let values = p.buffer(name, if quantised.shape.dtype == I8 { I32 } else { self.dtype }, rows, outputs);
        p.matmul_into(values, quantised, self.weight);
        let lora = self.sides.first().map(|first| {
            let (lora, leaves_gaps) = (p.buffer_like("lora", self.dtype, values), first.outputs != (0..outputs));
            if leaves_gaps {
                p.elementwise(Elementwise::zero(lora));
            }
            self.add_sides(p, lora, x.values.as_slice(), leaves_gaps)
        });
        MatmulOutput { values, row_scales: x.scales, col_scales: self.scales, lora, bias }
    }

    fn add_sides(&self, p: &mut Tracer, y: Tensor, inputs: &[Tensor], is_written: bool) -> Tensor {
        for (index, LoraBranch { down, up, outputs, scale }) in self.sides.iter().enumerate() {
            let x = inputs.iter().find(|x| x.shape.cols == down.unwrap_or(*up).shape.cols);
            let x = *x.expect("a LoRA's width was checked when it was read");
            let inner = down.map_or(x, |down| p.matmul("side_inner", x, down));
            let accumulate = is_written || index > 0;
            p.run(Kernel::Matmul(Matmul { factor: *scale, accumulate, ..Matmul::new(inner, *up, y.cols(outputs)) }));
        }
        y
    }
}

impl Activations<Tensor> {
    /// Buffers for every form in which one of `consumers` wants its input. They all have one width.
    pub(crate) fn buffers<'a>(
        p: &mut Tracer,
        names: Names,
        rows: u32,
        consumers: impl IntoIterator<Item = &'a Linear>,
    ) -> Self {
        let mut feed = Self { values: None, quantised: None, scales: None, rotation: 1 };
        for consumer in consumers {
            if consumer.takes_floats() && feed.values.is_none() {
                feed.values = Some(p.buffer(names[0], consumer.dtype, rows, consumer.inputs));
            }
            if feed.quantised.is_none() {
                feed = Self { values: feed.values, ..Self::code_buffers(p, names, rows, consumer) };
            }
        }
        feed
    }

    /// With no floats, and so empty for an exact product.
    pub(crate) fn code_buffers(p: &mut Tracer, names: Names, rows: u32, consumer: &Linear) -> Self {
        Self {
            values: None,
            quantised: consumer.coding.map(|coding| p.buffer(names[1], coding.dtype, rows, consumer.inputs)),
            scales: consumer.coding.map(|_| p.buffer(names[2], F32, rows, 1)),
            rotation: consumer.coding.map_or(1, |coding| coding.rotation),
        }
    }

    /// Only the forms that `consumers` want. Those that want codes want the same ones.
    pub(crate) fn for_only<'a>(self, consumers: impl Iterator<Item = &'a Linear> + Clone) -> Self {
        let coding = consumers.clone().find_map(|consumer| consumer.coding);
        Self {
            values: self.values.filter(|_| consumers.into_iter().any(Linear::takes_floats)),
            quantised: coding.and(self.quantised),
            scales: coding.and(self.scales),
            rotation: coding.map_or(1, |coding| coding.rotation),
        }
    }

    pub(crate) fn rows(self, rows: &Range<u32>) -> Self {
        let [values, quantised, scales] = [self.values, self.quantised, self.scales].map(|form| Some(form?.rows(rows)));
        Self { values, quantised, scales, ..self }
    }

    fn rows_count(self) -> u32 {
        self.values.or(self.quantised).map_or(0, |form| form.shape.rows)
    }
}
