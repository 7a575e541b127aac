//! Cases for a layer's matmuls, and for the steps between them.

use super::{Data, Parity};
use crate::error::Result;
use h3run_plan::DType::{self, Bf16, F8, F16, F32, I8};
use h3run_plan::*;

impl Parity {
    pub(super) fn quantised(&mut self, dtype: DType, size: [u32; 2]) -> Data {
        Data::random(&mut self.generator, dtype, size, 127.0)
    }

    /// The output of an FP8 matmul, with scales, a LoRA branch and a bias.
    pub(super) fn scaled_sums(&mut self, size @ [rows, cols]: [u32; 2]) -> MatmulOutput<Data> {
        MatmulOutput {
            values: Data::random(&mut self.generator, Bf16, size, 1e5),
            row_scales: Some(Data::random(&mut self.generator, F32, [rows, 1], 1e-5)),
            col_scales: Some(self.random(F32, [1, cols])),
            lora: Some(self.random(Bf16, size)),
            bias: Some(self.random(F32, [1, cols])),
        }
    }
}

fn quantised(dtype: DType, size: [u32; 2], rotation: u32, values: Option<DType>) -> Activations<Data> {
    let (quantised, scales) = (Some(Data::blank(dtype, size)), Some(Data::blank(F32, [size[0], 1])));
    Activations {
        values: values.map(|dtype| Data::blank(dtype, size)),
        quantised,
        scales,
        block_scales: None,
        rotation,
    }
}

pub fn matmul(t: &mut Parity) -> Result {
    for (input, output, [rows, cols, depth]) in
        [(Bf16, Bf16, [37, 72, 40]), (Bf16, F32, [3, 24, 8]), (F16, F16, [131, 8, 64]), (F32, F32, [70, 1, 14])]
    {
        let (x, weight) = (t.random(input, [rows, depth]).strided(3 * depth), t.random(input, [cols, depth]));
        t.check(Kernel::Matmul(Matmul::new(x, weight, Data::blank(output, [rows, cols]))))?;
    }
    let (x, weight, y) = (t.random(Bf16, [9, 21]), t.random(Bf16, [24, 21]), t.random(Bf16, [9, 24]).strided(72));
    t.check(Kernel::Matmul(Matmul { factor: -0.3, accumulate: true, ..Matmul::new(x, weight, y) }))
}

pub fn linear_in_8_bits(t: &mut Parity) -> Result {
    super::int8::every_method(t)?;
    if !t.has_fp8 {
        return Ok(());
    }
    let (x, weight) = (t.quantised(F8, [37, 80]), t.quantised(F8, [48, 80]));
    t.check(Kernel::Matmul(Matmul::new(x, weight, Data::blank(Bf16, [37, 48]))))
}

pub fn dequantise(t: &mut Parity) -> Result {
    for (dtype, rotation) in [(I8, 1), (I8, 4), (I8, 16), (F8, 64), (I8, 256), (Bf16, 1)] {
        let size = [5, 3 * rotation.max(8)];
        let (quantised, row_scales) = (t.quantised(dtype, size), (dtype != Bf16).then(|| t.random(F32, [1, 5])));
        let y = Data::blank(if rotation == 4 { Bf16 } else { F32 }, size);
        t.check(Kernel::Dequantise(Dequantise {
            quantised,
            block_scales: None,
            row_scales,
            col_scales: None,
            y,
            rotation,
        }))?;
    }
    // This range covers all sixteen 4-bit values.
    let quantised = Data::random(&mut t.generator, DType::F4, [256, 128], 6.0);
    let [row_scales, col_scales] = [256, 128].map(|count| Some(t.random(F32, [1, count])));
    let (block_scales, y) = (Some(t.quantised(F8, [256, 8])), Data::blank(F32, [256, 128]));
    t.check(Kernel::Dequantise(Dequantise { quantised, block_scales, row_scales, col_scales, y, rotation: 1 }))
}

pub fn norm(t: &mut Parity) -> Result {
    for (input, output, cols, modulated) in
        [(Bf16, Bf16, 5376, true), (F32, F16, 264, false), (Bf16, F32, 8, true), (F32, Bf16, 16_392, false)]
    {
        let x = Data::random(&mut t.generator, input, [7, cols], 1e7);
        let (weight, y) = (t.random(F32, [1, cols]), Activations::plain(Data::blank(output, [7, cols])));
        let shift = Some(t.random(input, [3, cols]).strided(6 * cols));
        let (scale, classes) = modulated.then(|| (t.random(Bf16, [3, cols]), t.indices([7, 1], 3))).unzip();
        let norm = Some(Norm { weight, scale, shift, centred: !modulated, eps: 1e-5 });
        t.check(Kernel::AddNorm(AddNorm { x, branch: None, norm, classes, y }))?;
    }
    Ok(())
}

pub fn add_norm_and_quantise(t: &mut Parity) -> Result {
    for (dtype, cols, rotation, values) in [
        (I8, 5376, 256, None),
        (F8, 2112, 64, Some(Bf16)),
        (I8, QUANTISED_COLS_MAX, 1, None),
        (I8, 1040, 16, Some(F16)),
    ] {
        let size = [5, cols];
        let branch = Some(Gated { matmul: t.scaled_sums(size), gate: Some(t.random(Bf16, [3, cols])) });
        let norm = Some(Norm { weight: t.random(F32, [1, cols]), scale: None, shift: None, centred: false, eps: 1e-5 });
        let (x, classes, y) =
            (t.random(F32, size), Some(t.indices([5, 1], 3)), quantised(dtype, size, rotation, values));
        t.check(Kernel::AddNorm(AddNorm { x, branch, norm, classes, y: y.clone() }))?;
        let x = t.random(Bf16, size).strided(3 * cols);
        t.check(Kernel::AddNorm(AddNorm::convert(x, y)))?;
    }
    Ok(())
}

pub fn qk_norm_rope(t: &mut Parity) -> Result {
    for (dtype, [query, key_value, size], pairs, biased, is_scaled, has_means) in [
        (Bf16, [3, 3, 128], Some(48), false, false, false),
        (Bf16, [4, 1, 128], Some(64), false, true, false),
        (Bf16, [2, 1, 64], None, false, false, false),
        (F16, [3, 3, 64], Some(24), true, false, false),
        (Bf16, [1, 1, 128], Some(48), false, false, true),
        (Bf16, [1, 1, 64], Some(24), false, true, true),
    ] {
        // With means, the rows begin within one tile, cover the next, and end the sequence within a third.
        let (rows, cols) = (if has_means { 121 } else { 21 }, (query + 2 * key_value) * size);
        let qkv = if is_scaled {
            t.scaled_sums([rows, cols])
        } else {
            MatmulOutput::plain(
                t.random(dtype, [rows, cols]).strided(2 * cols),
                biased.then(|| t.random(F32, [1, cols])),
            )
        };
        let kernel = QkNormRope {
            qkv,
            weights: (!biased).then(|| t.random(F32, [2, size])),
            rope: pairs.map(|pairs| t.random(F32, [7, 2 * pairs])),
            tile_means: has_means.then(|| t.random(F32, [3, cols])),
            first_position: 76,
            sequence_rows: 76 + rows,
            heads: Heads { query, key_value, size },
            eps: 1e-5,
        };
        t.check(Kernel::QkNormRope(kernel))?;
    }
    Ok(())
}

pub fn swiglu(t: &mut Parity) -> Result {
    for (dtype, spread, biased) in [(Bf16, 300.0, false), (F16, 3.0, true)] {
        let x = Data::random(&mut t.generator, dtype, [23, 208], spread);
        let x = MatmulOutput::plain(x, biased.then(|| t.random(F32, [1, 208])));
        t.check(Kernel::SwiGlu(SwiGlu { x, y: Activations::plain(Data::blank(dtype, [23, 104])) }))?;
    }
    let x = t.scaled_sums([3, 2 * 14_336]);
    t.check(Kernel::SwiGlu(SwiGlu { x, y: quantised(I8, [3, 14_336], 256, Some(Bf16)) }))
}

pub fn residual(t: &mut Parity) -> Result {
    for (stream, dtype, biased, classes) in [(Bf16, Bf16, false, 3), (F32, F16, true, 1), (F32, Bf16, false, 0)] {
        let (x, values) = (t.random(stream, [29, 72]), t.random(dtype, [29, 72]));
        let matmul = MatmulOutput::plain(values, biased.then(|| t.random(F32, [1, 72])));
        let gate = (classes > 0).then(|| t.random(stream, [classes, 72]).strided(144));
        let classes = (classes > 1).then(|| t.indices([29, 1], classes));
        t.check(Kernel::Residual(Residual { x, branch: Gated { matmul, gate }, classes }))?;
    }
    Ok(())
}
