//! Brings a [`Linear`]'s weights and LoRAs into the form that its matmuls read, whatever form they are stored in.
//!
//! Beside a quantised matmul, low-rank LoRAs take one of two ways. Where the weights are rounded on the device anyway,
//! the LoRAs are *merged* into them first, and the matmul has no more to do. Weights that are used as they are stored
//! would round a small change away, so there the LoRAs run as a branch, whose `down` is quantised like the weights.
//! Either way a LoRA's own term has the relative error of the matmul, which adds next to nothing to the whole.

use super::activations::FormNames;
use super::linear::Linear;
use super::lora::Loras;
use super::matmul::{Form, PreparedLinear, WeightOperand};
use super::stored_rows::{Quantisation, StoredRows};
use crate::DType::{Bf16, F32, I8};
use crate::trace::Tracer;
use crate::{
    ActivationFn, Activations, AddNorm, DecodeBlocks, Dequantise, Elementwise, Kernel, Requantise, Tensor, Transpose,
};
use std::ops::Range;

/// The names of the buffers that one form of a layer's weights may need.
#[derive(Clone, Copy)]
pub struct OperandNames {
    pub weight: FormNames,
    pub lora_down: FormNames,
    pub lora_up: &'static str,
    pub lora_up_scaled: &'static str,
    pub lora_delta: &'static str,
}

/// A set of names for each [`RowPrecision`](super::linear::RowPrecision), since both can be alive together.
pub type WeightNames = [OperandNames; 2];

macro_rules! weight_names {
    ($stem:literal) => {
        [weight_names!($stem, ""), weight_names!($stem, "_nvfp4")]
    };
    ($stem:literal, $precision:literal) => {
        $crate::model::prepare::OperandNames {
            weight: $crate::model::activations::form_names!($stem, $precision),
            lora_down: $crate::model::activations::form_names!($stem, $precision, "_lora_down"),
            lora_up: concat!($stem, $precision, "_lora_up"),
            lora_up_scaled: concat!($stem, $precision, "_lora_up_scaled"),
            lora_delta: concat!($stem, $precision, "_lora_delta"),
        }
    };
}
pub(super) use weight_names;

pub const WEIGHT: WeightNames = weight_names!("weight");

impl Linear {
    /// Brings the weights into the forms that their matmuls read, once for all chunks of rows.
    pub fn prepare(&self, p: &mut Tracer, [names, nvfp4_names]: WeightNames) -> PreparedLinear {
        let (weight, loras) = match self.stored_as(self.quantisation) {
            Some(weight) => (weight, self.loras.clone()),
            None => self.convert(p, names),
        };
        let nvfp4 = self.nvfp4.map(|form| {
            let (weight, loras) = match self.stored_as(Some(form)) {
                Some(weight) => (weight, self.loras.clone()),
                None => p.once_per_load(|p| self.requantise(p, nvfp4_names, weight, &loras, form)),
            };
            self.with_loras(p, nvfp4_names, weight, loras, Some(form))
        });
        let usual = self.with_loras(p, names, weight, loras, self.quantisation);
        PreparedLinear { usual, nvfp4, bias: self.bias, dtype: self.dtype }
    }

    /// `y = x weightᵀ` in one exact matmul, without the bias.
    pub fn multiply(&self, p: &mut Tracer, y: Tensor, x: Tensor) -> Tensor {
        self.prepare(p, WEIGHT).multiply(p, y, &[x])
    }

    fn stored_as(&self, form: Option<Quantisation>) -> Option<WeightOperand> {
        let StoredRows { values, row_scales: scales, block_scales, .. } = self.stored[0];
        self.is_stored_as(form).then_some(WeightOperand { values, scales, block_scales })
    }

    /// Converts the weights from the stored form to that of [`Linear::quantisation`]. Also returns the LoRAs that were
    /// not merged.
    fn convert(&self, p: &mut Tracer, names: OperandNames) -> (WeightOperand, Loras) {
        if self.quantisation.is_none() {
            return (WeightOperand::exact(self.as_floats(p, names.weight.floats)), self.loras.clone());
        }
        if let [only] = &self.stored[..]
            && only.quantisation == self.quantisation
            && only.col_scales.is_none()
        {
            // Only their packing keeps a matmul from reading these.
            let values = only.as_int8(p, names.weight.quantised, self.inputs);
            return (WeightOperand { values, scales: only.row_scales, block_scales: None }, self.loras.clone());
        }
        if self.stored.iter().all(|stored| stored.block_type().is_some()) {
            return self.decode_blocks(p, names);
        }
        let floats = self.as_floats(p, names.weight.floats);
        // Rows that are stored in this very form would round to the values that they have, and lose a small change.
        let is_rounded_anew = self.stored.iter().all(|stored| stored.quantisation != self.quantisation);
        let (delta, loras) =
            if is_rounded_anew { self.merge(p, names, &self.loras, 1) } else { (None, self.loras.clone()) };
        let y = Activations::quantised_buffers(p, names.weight, [self.outputs, self.inputs], self.quantisation);
        p.run(Kernel::Requantise(Requantise { weight: floats, row_scales: None, delta, y }));
        (WeightOperand::quantised(y), loras)
    }

    /// Like [`Self::convert`], for GGUF's blocks, which are quantised without ever being floats in memory.
    fn decode_blocks(&self, p: &mut Tracer, names: OperandNames) -> (WeightOperand, Loras) {
        let (delta, loras) = self.merge(p, names, &self.loras, 1);
        let all = Activations::quantised_buffers(p, names.weight, [self.outputs, self.inputs], self.quantisation);
        for (stored, rows) in self.stored_with_rows() {
            let block_type = stored.block_type().expect("all the rows are in blocks");
            let (delta, y) = (delta.map(|delta| delta.rows(&rows)), all.rows(&rows));
            p.run(Kernel::DecodeBlocks(DecodeBlocks { blocks: stored.values, block_type, delta, y }));
        }
        (WeightOperand::quantised(all), loras)
    }

    /// Each run of stored rows, and its place among the outputs.
    fn stored_with_rows(&self) -> impl Iterator<Item = (&StoredRows, Range<u32>)> {
        self.stored.iter().scan(0, |end, stored| {
            *end += stored.rows;
            Some((stored, *end - stored.rows..*end))
        })
    }

    /// The weights without any LoRA, in a buffer called `name` unless they are stored as floats.
    pub fn as_floats(&self, p: &mut Tracer, name: &'static str) -> Tensor {
        if let Some(stored) = self.stored_as(None) {
            return stored.values;
        }
        let floats = p.buffer(name, self.dtype, self.outputs, self.inputs);
        for (stored, rows) in self.stored_with_rows() {
            stored.dequantise_into(p, floats.rows(&rows));
        }
        floats
    }

    /// Converts the weights from int8 to NVFP4, into the layer's own slot. Also returns those of `loras` that were not
    /// merged.
    fn requantise(
        &self,
        p: &mut Tracer,
        names: OperandNames,
        int8: WeightOperand,
        loras: &Loras,
        form: Quantisation,
    ) -> (WeightOperand, Loras) {
        // The int8 weights are rotated already, so the change must be, and their sum is not rotated again.
        let (delta, loras) = self.merge(p, names, loras, form.rotation);
        let y = self.converted.expect("weights that are not stored as NVFP4 have room for it");
        p.run(Kernel::Requantise(Requantise { weight: int8.values, row_scales: int8.scales, delta, y }));
        (WeightOperand::quantised(y), loras)
    }

    /// What `loras` add to the weights, with its columns rotated, and the LoRAs that are then left to run as a branch.
    fn merge(&self, p: &mut Tracer, names: OperandNames, loras: &Loras, rotation: u32) -> (Option<Tensor>, Loras) {
        if loras.is_empty() || !loras.are_low_rank() {
            return (None, loras.clone());
        }
        let mut down = loras.joined_down(p);
        if rotation > 1 {
            let rotated = p.buffer_like("lora_down_rotated", F32, down);
            p.run(Kernel::Dequantise(Dequantise { rotation, ..Dequantise::copy(down, rotated) }));
            down = rotated;
        }
        let transposed = p.buffer("lora_down_transposed", Bf16, self.inputs, loras.inner_width());
        p.run(Kernel::Transpose(Transpose { x: down.reshape(1), y: transposed.reshape(1), run: self.inputs }));
        let up = loras.joined_up(p, names.lora_up, self.outputs);
        (Some(p.matmul(names.lora_delta, up, transposed)), Loras::default())
    }

    /// Prepares the factors of the LoRAs that run as a branch beside a matmul of this `form`.
    fn with_loras(
        &self,
        p: &mut Tracer,
        names: OperandNames,
        weight: WeightOperand,
        loras: Loras,
        form: Option<Quantisation>,
    ) -> Form {
        let is_int8 = weight.values.shape.dtype == I8;
        if form.is_none() || !loras.has_branches() || !(is_int8 || loras.are_low_rank()) {
            return Form { weight, loras, down: None, up: None };
        }
        let up = loras.joined_up(p, names.lora_up, self.outputs);
        if !loras.are_low_rank() {
            return Form { weight, loras, down: None, up: Some(up) };
        }
        let floats = loras.joined_down(p);
        let y = Activations::quantised_buffers(p, names.lora_down, [loras.inner_width(), self.inputs], form);
        p.run(Kernel::AddNorm(AddNorm::convert(floats, y)));
        let down = WeightOperand::quantised(y);
        if is_int8 {
            return Form { weight, loras, down: Some(down), up: Some(up) };
        }

        // The next kernel multiplies an FP8 or NVFP4 matmul's result by the input's scales and the weights' scales. The
        // LoRA's term is part of that result, so it must hold neither. `x · down` already lacks the input's scales.
        // Here `up` is multiplied by the scales of `down`, and divided by those of the weights.
        // A scale of zero would cancel the LoRA. Inverting the scales twice turns it into a tiny one.
        let inverses = reciprocal(p, "inverse_scales", weight.scales.expect("quantised weights have scales"));
        let scales = reciprocal(p, names.weight.scales, inverses);
        let scaled = p.buffer_like(names.lora_up_scaled, Bf16, up);
        let scaling =
            Dequantise { row_scales: Some(inverses), col_scales: down.scales, ..Dequantise::copy(up, scaled) };
        p.run(Kernel::Dequantise(scaling));
        Form { weight: WeightOperand { scales: Some(scales), ..weight }, loras, down: Some(down), up: Some(scaled) }
    }
}

fn reciprocal(p: &mut Tracer, name: &'static str, x: Tensor) -> Tensor {
    let y = p.buffer_like(name, F32, x);
    p.elementwise(Elementwise { activation: ActivationFn::Reciprocal, ..Elementwise::copy(x, y) })
}
