//! Multiplying by a [`Linear`], exactly or quantised, whatever form its weights are stored in.

use super::activations::{BufferNames, buffer_names};
use super::linear::{Linear, LoraBranch, Quantisation, RowPrecision};
use crate::DType::{self, F4, I8, I32};
use crate::trace::Tracer;
use crate::{Activations, AddNorm, Elementwise, Kernel, Matmul, MatmulOutput, NVFP4_TILE, Requantise, Tensor};

pub const WEIGHT: BufferNames = buffer_names!("weight");

/// A [`Linear`] whose weights are in the form that its matmul reads.
pub struct PreparedLinear {
    weight: WeightOperand,
    /// The same weights, for rows of 4 bits.
    nvfp4: Option<WeightOperand>,
    bias: Option<Tensor>,
    loras: Vec<LoraBranch>,
    dtype: DType,
}

#[derive(Clone, Copy)]
struct WeightOperand {
    values: Tensor,
    /// Quantised weights have one row of scales, with an entry for each output.
    scales: Option<Tensor>,
    block_scales: Option<Tensor>,
}

impl WeightOperand {
    fn exact(values: Tensor) -> Self {
        Self { values, scales: None, block_scales: None }
    }

    /// Weights that have been quantised as if they were activations, with a row for each output.
    fn quantised(Activations { quantised, scales, block_scales, .. }: Activations<Tensor>) -> Self {
        let values = quantised.expect("the buffers were made for a quantised form");
        Self { values, scales: scales.map(|column| column.reshape(1)), block_scales }
    }
}

impl Linear {
    /// Converts weights that are stored in another form than the matmul reads. That is done once for all chunks.
    pub fn prepare(&self, p: &mut Tracer, names: BufferNames) -> PreparedLinear {
        let weight = self.stored_as(self.quantisation).unwrap_or_else(|| self.convert(p, names));
        let nvfp4 =
            self.nvfp4.map(|form| self.stored_as(Some(form)).unwrap_or_else(|| requantise(p, names, weight, form)));
        PreparedLinear { weight, nvfp4, bias: self.bias, loras: self.loras.clone(), dtype: self.dtype }
    }

    fn stored_as(&self, form: Option<Quantisation>) -> Option<WeightOperand> {
        let [stored] = self.stored[..] else { return None };
        let weight =
            WeightOperand { values: stored.values, scales: stored.row_scales, block_scales: stored.block_scales };
        (stored.quantisation == form && stored.col_scales.is_none()).then_some(weight)
    }

    fn convert(&self, p: &mut Tracer, [names, _]: BufferNames) -> WeightOperand {
        let (floats, mut start) = (p.buffer(names.floats, self.dtype, self.outputs, self.inputs), 0);
        for stored in &self.stored {
            p.run(Kernel::Dequantise(stored.dequantise_into(floats.rows(&(start..start + stored.values.shape.rows)))));
            start += stored.values.shape.rows;
        }
        if self.quantisation.is_none() {
            return WeightOperand::exact(floats);
        }
        let y = Activations::quantised_buffers(p, names, [self.outputs, self.inputs], self.quantisation);
        p.run(Kernel::AddNorm(AddNorm::convert(floats, y)));
        WeightOperand::quantised(y)
    }

    /// `y = x weightᵀ` in one exact matmul, without the bias.
    pub fn multiply(&self, p: &mut Tracer, y: Tensor, x: Tensor) -> Tensor {
        self.prepare(p, WEIGHT).multiply(p, y, &[x])
    }
}

/// From int8 to NVFP4. The int8 weights are already rotated, so they are not rotated again.
fn requantise(p: &mut Tracer, [_, names]: BufferNames, int8: WeightOperand, form: Quantisation) -> WeightOperand {
    let (quantised, row_scales) =
        (int8.values, int8.scales.expect("weights that are not stored as NVFP4 have been made int8"));
    let size = [quantised.shape.rows, quantised.shape.cols];
    let y = Activations::quantised_buffers(p, names, size, Some(Quantisation { rotation: 1, ..form }));
    p.run(Kernel::Requantise(Requantise { quantised, row_scales, y }));
    WeightOperand::quantised(y)
}

impl PreparedLinear {
    /// The rows that go through the matmul at once. int8 sums are twice as wide as bf16, so they get half as many.
    pub fn chunk_rows(&self, p: &Tracer, precision: RowPrecision) -> u32 {
        match precision {
            RowPrecision::FourBit => p.target.chunk_rows.next_multiple_of(NVFP4_TILE[0]),
            RowPrecision::AboveFourBit => {
                p.target.chunk_rows.div_ceil(if self.weight.values.shape.dtype == I8 { 2 } else { 1 })
            }
        }
    }

    /// The layer that computes one block of `count` outputs. It must be exact, and its LoRAs must cover all outputs.
    pub fn row_block(&self, index: u32, count: u32) -> Self {
        let cut = |lora: &LoraBranch| LoraBranch { up: lora.up.row_block(index, count), outputs: 0..count, ..*lora };
        let weight = WeightOperand::exact(self.weight.values.row_block(index, count));
        Self { weight, loras: self.loras.iter().map(cut).collect(), ..*self }
    }

    /// An exact matmul of `inputs[0]`, without the bias. Each LoRA reads the first of `inputs` that has its width.
    pub fn multiply(&self, p: &mut Tracer, y: Tensor, inputs: &[Tensor]) -> Tensor {
        p.matmul_into(y, inputs[0], self.weight.values);
        self.add_loras(p, y, inputs, true)
    }

    /// Runs the matmul into a buffer called `name`. The kernel that reads the result applies any scales and bias.
    pub fn forward(&self, p: &mut Tracer, name: &'static str, x: Activations<Tensor>) -> MatmulOutput<Tensor> {
        let (rows, outputs) = (x.row_count(), self.weight.values.shape.rows);
        let is_4_bit = x.quantised.is_some_and(|quantised| quantised.shape.dtype == F4);
        let weight = self.nvfp4.filter(|_| is_4_bit).unwrap_or(self.weight);
        let (Some(quantised), Some(_)) = (x.quantised, weight.scales) else {
            let y = p.buffer(name, self.dtype, rows, outputs);
            return MatmulOutput::plain(self.multiply(p, y, x.values.as_slice()), self.bias);
        };
        let values = p.buffer(name, if quantised.shape.dtype == I8 { I32 } else { self.dtype }, rows, outputs);
        let block_scales = x.block_scales.zip(weight.block_scales).map(Into::into);
        p.run(Kernel::Matmul(Matmul { block_scales, ..Matmul::new(quantised, weight.values, values) }));
        let lora = self.loras.first().map(|first| {
            let (lora, leaves_gaps) = (p.buffer_like("lora", self.dtype, values), first.outputs != (0..outputs));
            if leaves_gaps {
                p.elementwise(Elementwise::zero(lora));
            }
            self.add_loras(p, lora, x.values.as_slice(), leaves_gaps)
        });
        MatmulOutput { values, row_scales: x.scales, col_scales: weight.scales, lora, bias: self.bias }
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
