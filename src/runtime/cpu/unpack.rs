//! Decoding packed weights. These are the references for `kernels/unpack.cu`.

use super::memory::{Matrix, Workspace};
use super::quantise::store_activations;
use super::rows::combine;
use crate::runtime::gguf_blocks::{RUN_VALUES, decode_run};
use crate::runtime::quantise::from_e4m3;
use h3run_plan::{DType, DecodeBlocks, ExpandGroups};

pub fn decode_blocks(DecodeBlocks { blocks, block_type, delta, y }: DecodeBlocks<Matrix>, workspace: &Workspace) {
    let block_values = block_type.values() as usize;
    store_activations(y, workspace, |row, y| {
        let indices = (row * y.len()..).step_by(RUN_VALUES);
        for (run, index) in y.as_chunks_mut().0.iter_mut().zip(indices) {
            *run = decode_run(block_type, blocks.row_of(index / block_values), index % block_values);
        }
        combine(y, &delta, row, |y, term| y + term);
    });
}

pub fn expand_groups(ExpandGroups { packed, group_scales, codebook, y }: ExpandGroups<Matrix>) {
    let group_cols = y.cols() / group_scales.cols();
    y.for_each_row(|row, y: &mut [i8]| {
        let (low, top) = packed.row_of::<u8>(row).split_at(y.len() / 2);
        let zero = if top.is_empty() { 8.0 } else { 32.0 };
        for (group, y) in y.chunks_mut(group_cols).enumerate() {
            let scale = match group_scales.dtype() {
                DType::F8 => from_e4m3(group_scales.row_of(row)[group]),
                _ => group_scales.row(row)[group],
            };
            for (col, y) in (group * group_cols..).zip(y) {
                let top_bits = top.get(col / 4).map_or(0, |byte| byte >> (col % 4 * 2) & 3);
                let index = (low[col / 2] >> (col % 2 * 4) & 15) | top_bits << 4;
                let level =
                    codebook.as_ref().map_or(f32::from(index) - zero, |levels| levels.row(0)[usize::from(index)]);
                *y = (level * scale).round_ties_even().clamp(-127.0, 127.0) as i8;
            }
        }
    });
}

#[cfg(test)]
mod tests {
    use crate::runtime::testing::{Data, decode, run_on_cpu};
    use crate::testing::checks::assert_close;
    use h3run_plan::{Activations, BlockType, DType, DecodeBlocks, ExpandGroups, Kernel, Shape};
    use safetensors::{Dtype, SafeTensors};

    /// A tensor that another implementation made. A field in the wrong place still gives plausible numbers.
    fn golden(case: &str, name: &str) -> Option<Data> {
        let file = SafeTensors::deserialize(include_bytes!("../../../tests/golden/packed.safetensors")).unwrap();
        let tensor = file.tensor(&format!("{case}.{name}")).ok()?;
        let dtype = match tensor.dtype() {
            Dtype::F32 => DType::F32,
            Dtype::I8 => DType::I8,
            Dtype::F8_E4M3 => DType::F8,
            _ => DType::U8,
        };
        let shape = Shape::dense(dtype, tensor.shape()[0] as u32, tensor.shape()[1] as u32);
        Some(Data { shape, values: decode(dtype, tensor.data()) })
    }

    #[test]
    fn blocks_decode_as_in_the_gguf_package_even_across_rows() {
        for block_type in BlockType::ALL {
            let [blocks, expected] = ["blocks", "values"].map(|name| golden(block_type.name(), name).unwrap());
            let y = Activations::plain(Data::blank(DType::F32, [expected.values.len() as u32 / 24, 24]));
            let kernel = Kernel::DecodeBlocks(DecodeBlocks { blocks, block_type, delta: None, y });
            assert_close(block_type.name(), &run_on_cpu(&kernel, 2)[0], &expected.values, 1e-6);
        }
    }

    #[test]
    fn groups_expand_as_in_comfy_kitchen() {
        for case in ["w4a8_codebook", "w4a8_even", "w6a8"] {
            let [packed, group_scales, expected] =
                ["packed", "scales", "values"].map(|name| golden(case, name).unwrap());
            let y = Data::blank(DType::I8, [expected.shape.rows, expected.shape.cols]);
            let kernel =
                Kernel::ExpandGroups(ExpandGroups { packed, group_scales, codebook: golden(case, "codebook"), y });
            assert_eq!(run_on_cpu(&kernel, 2)[0], expected.values, "{case}");
        }
    }
}
