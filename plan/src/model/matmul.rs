//! Multiplying by a prepared linear layer, exactly or quantised, with any LoRA branch.

use super::lora::Loras;
use crate::DType::{self, F4, I8, I32};
use crate::trace::Tracer;
use crate::{Activations, Elementwise, Int8Matmul, Kernel, Matmul, MatmulOutput, NVFP4_TILE, Tensor};
use std::ops::Range;

/// A linear layer whose weights are in the forms that its matmuls read.
pub struct PreparedLinear {
    pub usual: Form,
    /// The form for rows of 4 bits.
    pub nvfp4: Option<Form>,
    pub bias: Option<Tensor>,
    pub dtype: DType,
}

/// The weights for rows of one precision, with the LoRAs that have not been merged into them.
pub struct Form {
    pub weight: WeightOperand,
    pub loras: Loras,
    /// The LoRAs' `down` factors, joined and quantised like the weights. Without it, they read the input as floats.
    pub down: Option<WeightOperand>,
    /// The LoRAs' `up` factors, joined. Without it, each is added by itself after the matmul.
    pub up: Option<Tensor>,
}

#[derive(Clone, Copy)]
pub struct WeightOperand {
    pub values: Tensor,
    /// The scales of quantised weights: one row, with an entry for each output.
    pub scales: Option<Tensor>,
    pub block_scales: Option<Tensor>,
}

impl WeightOperand {
    pub fn exact(values: Tensor) -> Self {
        Self { values, scales: None, block_scales: None }
    }

    /// Weights that have been quantised as if they were activations, with a row for each output.
    pub fn quantised(Activations { quantised, scales, block_scales, .. }: Activations<Tensor>) -> Self {
        let values = quantised.expect("the buffers were made for a quantised form");
        Self { values, scales: scales.map(|column| column.reshape(1)), block_scales }
    }

    fn outputs(self) -> u32 {
        self.values.shape.rows
    }

    fn for_outputs(self, outputs: &Range<u32>) -> Self {
        let block_scales = self.block_scales.map(|all| {
            assert!(outputs.start.is_multiple_of(NVFP4_TILE[0]), "4-bit rows must start at a whole tile of scales");
            all.rows(&(outputs.start..outputs.end.next_multiple_of(NVFP4_TILE[0]).min(all.shape.rows)))
        });
        Self { values: self.values.rows(outputs), scales: self.scales.map(|all| all.cols(outputs)), block_scales }
    }

    /// The matmul in FP8 or NVFP4. Its result lacks the scales of both operands' rows.
    fn unscaled_matmul(self, x: Activations<Tensor>, y: Tensor) -> Matmul<Tensor> {
        let block_scales = x.block_scales.zip(self.block_scales).map(Into::into);
        Matmul { block_scales, ..Matmul::new(x.quantised.expect("both operands are quantised"), self.values, y) }
    }

    /// The matmul in int8, with no bias and no LoRA. A `y` that is half as wide as the outputs gets SwiGLU's result.
    fn int8_matmul(self, p: &mut Tracer, x: Activations<Tensor>, y: Tensor) -> Int8Matmul<Tensor> {
        let [x, x_scales, weight_scales] =
            [x.quantised, x.scales, self.scales].map(|part| part.expect("both operands are quantised"));
        let (weight, has_swiglu) = (self.values, y.shape.cols != self.outputs());
        // Sums are twice as wide as bf16, so there is room for half a chunk of them. Those of `up` are by far the
        // largest. Under the same name they would make the buffer that large during attention too, when memory peaks.
        let name = if has_swiglu { "up_sums" } else { "sums" };
        let sums = p.buffer(name, I32, y.shape.rows.min(p.target.chunk_rows.div_ceil(2)), self.outputs());
        Int8Matmul {
            x,
            x_scales,
            weight,
            weight_scales,
            bias: None,
            lora_inner: None,
            lora_up: None,
            y,
            has_swiglu,
            sums,
        }
    }
}

impl Form {
    fn for_outputs(&self, outputs: &Range<u32>) -> Self {
        Self {
            weight: self.weight.for_outputs(outputs),
            loras: self.loras.for_outputs(outputs),
            down: self.down,
            up: self.up.map(|all| all.rows(outputs)),
        }
    }

    fn multiply_exactly(&self, p: &mut Tracer, y: Tensor, inputs: &[Tensor], lora_inner: Option<Tensor>) -> Tensor {
        p.matmul_into(y, inputs[0], self.weight.values);
        self.add_loras(p, y, inputs, lora_inner);
        y
    }

    fn add_loras(&self, p: &mut Tracer, y: Tensor, inputs: &[Tensor], lora_inner: Option<Tensor>) {
        if let Some(inner) = lora_inner {
            self.loras.project_up(p, y, inner);
        }
        self.loras.add_lokrs(p, y, inputs);
    }

    /// Multiplies in int8, with a kernel that also adds the bias and the LoRA branch.
    fn multiply_int8(
        &self,
        p: &mut Tracer,
        y: Tensor,
        x: Activations<Tensor>,
        bias: Option<Tensor>,
        inner: Option<Tensor>,
    ) {
        let Some((inner, up)) = inner.zip(self.up) else {
            let matmul = self.weight.int8_matmul(p, x, y);
            return p.run(Kernel::Int8Matmul(Int8Matmul { bias, ..matmul }));
        };
        let blocks = self.loras.up_blocks(self.weight.outputs());
        for [outputs, cols] in &blocks {
            // A layer with SwiGLU has one block, whose `y` is narrower than its outputs.
            let y = if blocks.len() == 1 { y } else { y.cols(outputs) };
            let matmul = self.weight.for_outputs(outputs).int8_matmul(p, x, y);
            p.run(Kernel::Int8Matmul(Int8Matmul {
                bias: bias.map(|all| all.cols(outputs)),
                lora_inner: Some(inner.cols(cols)),
                lora_up: Some(up.rows(outputs).cols(cols)),
                ..matmul
            }));
        }
    }

    /// Multiplies in FP8 or NVFP4. Returns what the consumer must add to the scaled result, if anything.
    fn multiply_unscaled(
        &self,
        p: &mut Tracer,
        y: Tensor,
        x: Activations<Tensor>,
        inner: Option<Tensor>,
    ) -> Option<Tensor> {
        let matmul = self.weight.unscaled_matmul(x, y);
        if let Some((inner, up)) = inner.zip(self.up) {
            // The LoRA's term is written first, and the main matmul adds to it. That matmul is limited by arithmetic, so
            // reading `y` costs it little, whereas the LoRA's small matmul is limited by memory.
            for [outputs, cols] in &self.loras.up_blocks(self.weight.outputs()) {
                p.matmul_into(y.cols(outputs), inner.cols(cols), up.rows(outputs).cols(cols));
            }
            p.run(Kernel::Matmul(Matmul { accumulate: true, ..matmul }));
            return None;
        }
        p.run(Kernel::Matmul(matmul));
        if self.loras.is_empty() {
            return None;
        }
        let lora = p.buffer_like("lora", y.shape.dtype, y);
        p.elementwise(Elementwise::zero(lora));
        self.add_loras(p, lora, x.values.as_slice(), inner);
        Some(lora)
    }
}

impl PreparedLinear {
    /// The layer that computes only these outputs.
    pub fn for_outputs(&self, outputs: &Range<u32>) -> Self {
        Self {
            usual: self.usual.for_outputs(outputs),
            nvfp4: self.nvfp4.as_ref().map(|form| form.for_outputs(outputs)),
            bias: self.bias.map(|all| all.cols(outputs)),
            dtype: self.dtype,
        }
    }

    fn form_for(&self, x: Activations<Tensor>) -> &Form {
        match (&self.nvfp4, x.quantised) {
            (Some(nvfp4), Some(quantised)) if quantised.shape.dtype == F4 => nvfp4,
            _ => &self.usual,
        }
    }

    /// Whether rows like these need the LoRAs' inner matrix.
    pub fn has_lora_branch(&self, x: Activations<Tensor>) -> bool {
        self.form_for(x).loras.has_branches()
    }

    /// Room for the LoRAs' inner matrix, or `None` if no rows need it.
    pub fn lora_inner_buffer(&self, p: &mut Tracer, rows: u32) -> Option<Tensor> {
        // If any form has a branch, the usual one has.
        let loras = &self.usual.loras;
        loras.has_branches().then(|| p.buffer("lora_inner", self.dtype, rows, loras.inner_width()))
    }

    /// Fills these rows of the inner matrix, if they need it.
    pub fn project_down(&self, p: &mut Tracer, inner: Tensor, x: Activations<Tensor>) {
        let form = self.form_for(x);
        match form.down {
            Some(down) if down.values.shape.dtype == I8 => {
                let matmul = down.int8_matmul(p, x, inner);
                p.run(Kernel::Int8Matmul(matmul));
            }
            Some(down) => p.run(Kernel::Matmul(down.unscaled_matmul(x, inner))),
            None => form.loras.project_down(p, inner, x.values.as_slice()),
        }
    }

    fn lora_inner(&self, p: &mut Tracer, x: Activations<Tensor>) -> Option<Tensor> {
        if !self.has_lora_branch(x) {
            return None;
        }
        let inner = self.lora_inner_buffer(p, x.row_count())?;
        self.project_down(p, inner, x);
        Some(inner)
    }

    /// An exact matmul of `inputs[0]`, without the bias. Each LoRA reads the first of `inputs` that has its width.
    pub fn multiply(&self, p: &mut Tracer, y: Tensor, inputs: &[Tensor]) -> Tensor {
        let lora_inner = self.lora_inner_buffer(p, y.shape.rows);
        if let Some(inner) = lora_inner {
            self.usual.loras.project_down(p, inner, inputs);
        }
        self.usual.multiply_exactly(p, y, inputs, lora_inner)
    }

    /// Runs the matmul into a buffer called `name`. The kernel that reads the result does whatever is left to do.
    pub fn forward(&self, p: &mut Tracer, name: &'static str, x: Activations<Tensor>) -> MatmulOutput<Tensor> {
        let lora_inner = self.lora_inner(p, x);
        let y = p.buffer(name, self.dtype, x.row_count(), self.usual.weight.outputs());
        self.forward_into(p, y, x, lora_inner)
    }

    /// Multiplies `x` into `y`. `lora_inner` is its rows of the inner matrix, after [`Self::project_down`].
    pub fn forward_into(
        &self,
        p: &mut Tracer,
        y: Tensor,
        x: Activations<Tensor>,
        lora_inner: Option<Tensor>,
    ) -> MatmulOutput<Tensor> {
        let form = self.form_for(x);
        match form.weight.values.shape.dtype {
            I8 => {
                form.multiply_int8(p, y, x, self.bias, lora_inner);
                form.loras.add_lokrs(p, y, x.values.as_slice());
                MatmulOutput::plain(y, None)
            }
            DType::F8 | F4 => {
                let lora = form.multiply_unscaled(p, y, x, lora_inner);
                MatmulOutput { values: y, row_scales: x.scales, col_scales: form.weight.scales, lora, bias: self.bias }
            }
            _ => {
                let x = x.values.expect("an exact matmul's input has floats");
                MatmulOutput::plain(form.multiply_exactly(p, y, &[x], lora_inner), self.bias)
            }
        }
    }

    /// The matmul and then SwiGLU, in one kernel. `None` unless the matmul is in int8, which no GELU layer is.
    /// Also `None` with a LoKr, whose result has to be added between the two.
    pub fn forward_with_swiglu(&self, p: &mut Tracer, name: &'static str, x: Activations<Tensor>) -> Option<Tensor> {
        let form = self.form_for(x);
        if form.weight.values.shape.dtype != I8 || form.loras.has_lokr() {
            return None;
        }
        let lora_inner = self.lora_inner(p, x);
        let y = p.buffer(name, self.dtype, x.row_count(), form.weight.outputs() / 2);
        form.multiply_int8(p, y, x, self.bias, lora_inner);
        Some(y)
    }
}
