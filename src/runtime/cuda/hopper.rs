//! Launches Hopper's kernels, which load their operands through TMA and multiply them by wgmma.

use super::arguments::Operand;
use super::driver::{Boxes, DeviceSpan, TensorMap};
use super::grid::attention_block_flops;
use super::hopper_shapes::{BOX_ROW_BYTES, DENSE_8BIT_GROUPS, MATMUL_COLS, ROWS, THREADS, WARPGROUP_THREADS};
use super::launcher::Launcher;
use super::params::{HopperAttention8BitParams, HopperAttentionParams, HopperInt8MatmulParams, Int8MatmulParams};
use crate::error::{Error, Result};
use h3run_plan::{Attention, DType, Int8Matmul, QuantisedAttention, QuantisedTiles, Shape, TILE_ROWS};

/// Launches dense attention, which must suit wgmma.
pub fn attention(launcher: &Launcher, &Attention { qkv, heads, sequences, .. }: &Attention<Operand>) -> Result {
    let name = match (qkv.shape.dtype, heads.size) {
        (DType::Bf16, 64) => "hopper_attention_bf16_64",
        (DType::Bf16, _) => "hopper_attention_bf16_128",
        (_, 64) => "hopper_attention_f16_64",
        (_, _) => "hopper_attention_f16_128",
    };
    let (boxes, length) = (in_boxes_of_rows(launcher, qkv, sequences)?, qkv.shape.rows / sequences);
    let params =
        |first_block| HopperAttentionParams { boxes, qkv: qkv.into(), heads: heads.query, length, first_block };
    // Blocks of one head are neighbours, so its keys and values are shared through the L2 cache.
    let grid = [length.div_ceil(ROWS), heads.query, sequences];
    launcher.in_slices(name, grid, THREADS, attention_block_flops(ROWS, length, heads.size), params)
}

pub fn attention_8bit(launcher: &Launcher, k: &QuantisedAttention<Operand>) -> Result {
    let QuantisedTiles { keys, values, tile_info } = k.quantised;
    let (size, all_tiles) = (keys.shape.cols / TILE_ROWS, keys.shape.rows);
    let heads = k.queries.shape.cols / size;
    let name = match (k.queries.shape.dtype, size, k.pattern.is_some()) {
        (DType::Bf16, 64, false) => "hopper_attention_8bit_64",
        (DType::Bf16, 128, false) => "hopper_attention_8bit_128",
        (DType::Bf16, 64, true) => "hopper_attention_8bit_sparse_64",
        (DType::Bf16, 128, true) => "hopper_attention_8bit_sparse_128",
        (dtype, ..) => return Err(Error::failed(format!("no attention kernel takes {dtype:?} heads of {size}"))),
    };
    let (groups, grid) = match k.pattern {
        Some(_) => (1, [all_tiles, 1, 1]),
        None => (DENSE_8BIT_GROUPS, [k.queries.shape.rows.div_ceil(DENSE_8BIT_GROUPS * TILE_ROWS), heads, 1]),
    };
    let key_boxes = in_boxes_of_tiles(launcher, keys, [size, TILE_ROWS])?;
    let value_boxes = in_boxes_of_tiles(launcher, values, [TILE_ROWS, size])?;
    let params = |first_block| HopperAttention8BitParams {
        key_boxes,
        value_boxes,
        queries: k.queries.into(),
        tile_info: tile_info.into(),
        value_means: k.value_means.into(),
        pattern: k.pattern.map(Into::into).unwrap_or_default(),
        first_block,
    };
    let block_flops = attention_block_flops(groups * TILE_ROWS, all_tiles / heads * TILE_ROWS, size);
    launcher.in_slices(name, grid, groups * WARPGROUP_THREADS, block_flops, params)
}

/// Launches the fused int8 matmul. `matmul` has the parameters for tiles of [`MATMUL_COLS`].
pub fn int8_matmul(launcher: &Launcher, k: &Int8Matmul<Operand>, matmul: Int8MatmulParams) -> Result {
    assert!(k.bias.is_none_or(|bias| bias.shape.dtype == DType::F32), "the kernel reads a bias as f32");
    // Without a LoRA, the kernel does not look at its maps.
    let boxes = |operand: Option<Operand>| in_boxes_of_rows(launcher, operand.unwrap_or(k.x), 1);
    let params = HopperInt8MatmulParams {
        x: boxes(Some(k.x))?,
        weight: boxes(Some(k.weight))?,
        lora_inner: boxes(k.lora_inner)?,
        lora_up: boxes(k.lora_up)?,
        matmul,
    };
    let tiles = k.y.shape.rows.div_ceil(ROWS) * k.weight.shape.rows.div_ceil(MATMUL_COLS);
    launcher.on_grid("hopper_matmul_int8", [tiles.min(launcher.multiprocessors), 1, 1], THREADS, &params)
}

/// A matrix that is cut into equal `planes` of rows. A box that reaches past the end of a plane gets zeros there.
fn in_boxes_of_rows(launcher: &Launcher, Operand { address, shape }: Operand, planes: u32) -> Result<TensorMap> {
    let (element_bytes, rows) = (shape.dtype.bytes() as u32, shape.rows / planes);
    let stride_bytes = shape.dtype.bytes_of(shape.stride.into());
    let boxes = Boxes {
        address,
        element_bytes,
        size: [shape.cols, rows, planes],
        strides_bytes: [stride_bytes, stride_bytes * u64::from(rows)],
        box_size: [BOX_ROW_BYTES / element_bytes, ROWS],
    };
    TensorMap::new(launcher.stream.context(), boxes)
}

/// A matrix of bytes, each of whose rows holds one tile of `rows` by `cols`. A box is one tile.
fn in_boxes_of_tiles(launcher: &Launcher, tiles: Operand, [cols, rows]: [u32; 2]) -> Result<TensorMap> {
    let boxes = Boxes {
        address: tiles.address,
        element_bytes: 1,
        size: [cols, rows, tiles.shape.rows],
        strides_bytes: [cols.into(), tiles.shape.stride.into()],
        box_size: [cols, rows],
    };
    TensorMap::new(launcher.stream.context(), boxes)
}

/// Calls the driver function that only Hopper's launches use, since cudarc allocates when it first calls one.
pub fn warm_up(launcher: &Launcher, any: DeviceSpan) -> Result {
    in_boxes_of_tiles(launcher, Operand::new(any, Shape::dense(DType::I8, 1, 64)), [64, 1]).map(drop)
}
