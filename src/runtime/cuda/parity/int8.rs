//! Cases for the int8 matmul, by each of its methods.

use super::{Data, Parity};
use crate::error::{Error, Result};
use crate::runtime::cuda::int8_method::{Int8Shape, Method};
use h3run_plan::DType::{self, Bf16, F16, F32, I8, I32};
use h3run_plan::{Int8Matmul, Kernel};

impl Parity {
    pub(in crate::runtime::cuda) fn int8_matmul(
        &mut self,
        rows: u32,
        shape: Int8Shape,
        dtype: DType,
    ) -> Int8Matmul<Data> {
        let Int8Shape { outputs, inputs, lora_rank, has_swiglu } = shape;
        let cols = if has_swiglu { outputs / 2 } else { outputs };
        Int8Matmul {
            x: self.quantised(I8, [rows, inputs]),
            x_scales: Data::random(&mut self.generator, F32, [rows, 1], 1e-4),
            weight: self.quantised(I8, [outputs, inputs]),
            weight_scales: self.random(F32, [1, outputs]),
            bias: (dtype == F16).then(|| self.random(F32, [1, outputs])),
            lora_inner: (lora_rank > 0).then(|| self.random(Bf16, [rows, lora_rank])),
            lora_up: (lora_rank > 0).then(|| self.random(Bf16, [outputs, lora_rank])),
            y: Data::blank(dtype, [rows, cols]).strided(cols + 24),
            has_swiglu,
            sums: Data::blank(I32, [rows.div_ceil(2), outputs]),
        }
    }

    /// Compares the usual method with the CPU, and then every other with the usual one, bit for bit.
    pub(in crate::runtime::cuda) fn check_every_method(&mut self, matmul: Int8Matmul<Data>) -> Result {
        let (shape, kernel) = (Int8Shape::of(&matmul.map(&mut |data, _| data.shape)), Kernel::Int8Matmul(matmul));
        self.check(kernel.clone())?;
        let usual = self.run_on_gpu(&kernel)?.remove(0).1;
        for method in Method::all(self.launcher.uses_wgmma).filter(|&method| method != Method::USUAL) {
            self.launcher.int8_methods.insert(shape, method);
            let own = self.run_on_gpu(&kernel)?.remove(0).1;
            if bytemuck::cast_slice::<_, u32>(&own) != bytemuck::cast_slice::<_, u32>(&usual) {
                return Err(Error::failed(format!("for {shape}, {method} gives other bytes than {}", Method::USUAL)));
            }
        }
        Ok(())
    }
}

/// Compares every method on several shapes. The last two are deeper than the pipeline is long, and end within a tile in
/// every direction.
pub fn every_method(t: &mut Parity) -> Result {
    for (rows, [outputs, inputs, lora_rank], has_swiglu, dtype) in [
        (1, [16, 16, 0], false, Bf16),
        (37, [48, 80, 8], true, F16),
        (261, [272, 400, 0], false, F16),
        (130, [304, 336, 136], true, Bf16),
    ] {
        let matmul = t.int8_matmul(rows, Int8Shape { outputs, inputs, lora_rank, has_swiglu }, dtype);
        t.check_every_method(matmul)?;
    }
    Ok(())
}
