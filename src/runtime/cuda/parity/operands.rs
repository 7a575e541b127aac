//! Operands with seeded contents, and a way to run one kernel over them on the CPU.

use crate::error::{Error, Result};
use crate::runtime::backend::View;
use crate::runtime::quantise;
use crate::runtime::random::Generator;
use crate::runtime::reader::Conversion;
use h3run_plan::{DType, Kernel, Shape};

/// A tensor on the host. Whatever its type, its values are held as f32, already rounded to that type.
#[derive(Clone, Debug)]
pub struct Data {
    pub shape: Shape,
    pub values: Vec<f32>,
}

impl Data {
    /// Uniformly distributed from `-spread` to `spread`.
    pub fn random(generator: &mut Generator, dtype: DType, [rows, cols]: [u32; 2], spread: f32) -> Self {
        let values = Vec::from_iter((0..rows * cols).map(|_| spread * (2.0 * generator.uniform() - 1.0)));
        Self { shape: Shape::dense(dtype, rows, cols), values: decode(dtype, &encode(dtype, &values)) }
    }

    pub fn integers(cols: u32, values: impl IntoIterator<Item = u32>) -> Self {
        let values = Vec::from_iter(values.into_iter().map(|value| value as f32));
        Self { shape: Shape::dense(DType::I32, values.len() as u32 / cols, cols), values }
    }

    /// An output, which is NaN until it is written.
    pub fn blank(dtype: DType, [rows, cols]: [u32; 2]) -> Self {
        Self { shape: Shape::dense(dtype, rows, cols), values: vec![f32::NAN; (rows * cols) as usize] }
    }

    /// The same values, with a gap after each row.
    pub fn strided(self, stride: u32) -> Self {
        Self { shape: Shape { stride, ..self.shape }, ..self }
    }

    #[cfg(test)]
    pub fn row(&self, row: usize) -> &[f32] {
        &self.values[row * self.shape.cols as usize..][..self.shape.cols as usize]
    }
}

pub fn encode(dtype: DType, values: &[f32]) -> Vec<u8> {
    match dtype {
        DType::I32 => values.iter().flat_map(|&value| (value as i32).to_ne_bytes()).collect(),
        DType::U8 => values.iter().map(|&value| value as u8).collect(),
        DType::I8 => values.iter().map(|&value| value as i8 as u8).collect(),
        DType::F8 => values.iter().map(|&value| quantise::to_e4m3(value)).collect(),
        DType::F4 => {
            values.chunks(2).map(|pair| quantise::to_e2m1(pair[0]) << 4 | quantise::to_e2m1(pair[1])).collect()
        }
        to => Conversion { from: DType::F32, to }.to_vec(bytemuck::cast_slice(values)),
    }
}

pub fn decode(dtype: DType, bytes: &[u8]) -> Vec<f32> {
    match dtype {
        DType::U8 => bytes.iter().map(|&byte| byte.into()).collect(),
        DType::I8 | DType::F8 => bytes.iter().map(|&byte| quantise::decode(dtype, byte)).collect(),
        DType::F4 => bytes.iter().flat_map(|byte| [byte >> 4, byte & 0xf].map(quantise::from_e2m1)).collect(),
        DType::I32 => bytes.as_chunks().0.iter().map(|&word| i32::from_ne_bytes(word) as f32).collect(),
        from => bytemuck::pod_collect_to_vec(&Conversion { from, to: DType::F32 }.to_vec(bytes)),
    }
}

/// Returns each of the kernel's outputs. As in a run on the CPU, 16-bit floats become f32, except for a matmul's bf16
/// weights. Gaps between rows are removed.
pub fn run_on_cpu(kernel: &Kernel<Data>, threads: usize) -> Result<Vec<Vec<f32>>> {
    const WORKSPACE_BYTES: u64 = 4 << 20;
    let (mut end_bytes, mut uploads, mut outputs) = (WORKSPACE_BYTES, Vec::new(), Vec::new());
    let placed = kernel.map(|data, access| {
        let is_weight = matches!(kernel, Kernel::Matmul(k) if std::ptr::eq(&k.weight, data));
        let dtype = match data.shape.dtype {
            DType::Bf16 if is_weight => DType::Bf16,
            DType::Bf16 | DType::F16 => DType::F32,
            other => other,
        };
        let view = View { offset_bytes: end_bytes, shape: Shape::dense(dtype, data.shape.rows, data.shape.cols) };
        end_bytes += view.shape.extent_bytes().next_multiple_of(256);
        uploads.push((view.offset_bytes, encode(dtype, &data.values)));
        if access.is_result() {
            outputs.push(view);
        }
        view
    });

    let mut backend = crate::runtime::cpu::open(end_bytes, 0..WORKSPACE_BYTES)?.backend;
    backend.poison(0..end_bytes)?;
    for (offset_bytes, bytes) in &uploads {
        backend.upload(*offset_bytes, bytes)?;
    }
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build();
    pool.map_err(Error::no_thread)?.install(|| backend.run(&placed))?;
    Result::from_iter(outputs.into_iter().map(|View { offset_bytes, shape }| {
        let mut bytes = vec![0; shape.extent_bytes() as usize];
        backend.download(offset_bytes, &mut bytes)?;
        Ok(decode(shape.dtype, &bytes))
    }))
}
