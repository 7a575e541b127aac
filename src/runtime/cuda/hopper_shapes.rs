//! The blocks of Hopper's kernels. These numbers must match `kernels/hopper_*.cu`.

use h3run_plan::TILE_ROWS;

pub const WARPGROUP_THREADS: u32 = 128;
/// The threads in a block of dense attention or of the matmul: one warpgroup that loads and two that compute, 64 rows
/// each.
pub const THREADS: u32 = 3 * WARPGROUP_THREADS;
pub const ROWS: u32 = 128;
/// The rows of the weights in one tile of the matmul.
pub const MATMUL_COLS: u32 = 256;
/// A block of dense 8-bit attention has this many warpgroups, each with one tile of queries.
pub const DENSE_8BIT_GROUPS: u32 = 3;
/// The widest row of a box that TMA can swizzle.
pub const BOX_ROW_BYTES: u32 = 128;

const ATTENTION_STAGES: u32 = 2;
const ATTENTION_8BIT_STAGES: u32 = 4;
const MATMUL_STAGES: u32 = 4;
/// The shared memory for aligning the tiles to 1 KiB, and for the barriers and the scales that follow them.
const SPARE_BYTES: u32 = 2048;

/// The dynamic shared memory of one of Hopper's kernels, or `None` for any other.
pub fn shared_bytes(kernel: &str) -> Option<u32> {
    let attention = |head: u32| (1 + 2 * ATTENTION_STAGES) * ROWS * head * 2;
    let attention_8bit = |head: u32, groups: u32| (groups + 2 * ATTENTION_8BIT_STAGES) * TILE_ROWS * head;
    let tiles_bytes = match kernel {
        "hopper_attention_bf16_64" | "hopper_attention_f16_64" => attention(64),
        "hopper_attention_bf16_128" | "hopper_attention_f16_128" => attention(128),
        "hopper_attention_8bit_64" => attention_8bit(64, DENSE_8BIT_GROUPS),
        "hopper_attention_8bit_128" => attention_8bit(128, DENSE_8BIT_GROUPS),
        "hopper_attention_8bit_sparse_64" => attention_8bit(64, 1),
        "hopper_attention_8bit_sparse_128" => attention_8bit(128, 1),
        "hopper_matmul_int8" => MATMUL_STAGES * (ROWS + MATMUL_COLS) * BOX_ROW_BYTES,
        _ => return None,
    };
    Some(tiles_bytes + SPARE_BYTES)
}
