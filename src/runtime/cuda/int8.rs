//! Launches an int8 matmul, by the method that was chosen for its shape.

use super::arguments::Operand;
use super::hopper;
use super::hopper_shapes::MATMUL_COLS;
use super::int8_method::{FINISH, Int8Shape, Method, Tile};
use super::launcher::{Launcher, WARP_THREADS};
use super::params::Int8MatmulParams;
use crate::error::Result;
use h3run_plan::{Int8Matmul, Matmul};

// This must match `kernels/matmul_int8.cu`.
const WARP_SIDE: u32 = 64;
/// The most weights in one stripe: half of GB10's L2 cache. The activations and the results pass through the other
/// half.
const STRIPE_BYTES_MAX: u32 = 12 << 20;

fn method_for(launcher: &Launcher, k: &Int8Matmul<Operand>) -> Method {
    let shape = Int8Shape::of(&k.map(&mut |operand, _| operand.shape));
    launcher.int8_methods.get(&shape).copied().unwrap_or(Method::USUAL)
}

pub fn prepare(launcher: &mut Launcher, k: &Int8Matmul<Operand>) -> Result {
    let Method::Library { candidate } = method_for(launcher, k) else { return Ok(()) };
    slabs(k).try_for_each(|slab| launcher.blas.prepare(&sums_of(&slab), candidate))
}

pub fn launch(launcher: &Launcher, k: &Int8Matmul<Operand>) -> Result {
    match method_for(launcher, k) {
        Method::Fused(tile) => launch_tiles(launcher, k, tile),
        Method::Wgmma => hopper::int8_matmul(launcher, k, params(k, MATMUL_COLS)),
        Method::Library { candidate } => slabs(k).try_for_each(|slab| {
            launcher.matmul(&sums_of(&slab), candidate)?;
            launch_tiles(launcher, &slab, FINISH)
        }),
    }
}

/// The cuBLASLt matmul that fills `k.sums`.
pub fn sums_of(k: &Int8Matmul<Operand>) -> Matmul<Operand> {
    Matmul::new(k.x.rows(0, k.sums.shape.rows), k.weight, k.sums)
}

/// Cuts the matmul into runs of rows whose sums fit the scratch.
fn slabs(k: &Int8Matmul<Operand>) -> impl Iterator<Item = Int8Matmul<Operand>> {
    let (rows, slab_rows) = (k.y.shape.rows, k.sums.shape.rows);
    (0..rows).step_by(slab_rows as usize).map(move |first| {
        let count = slab_rows.min(rows - first);
        let [x, x_scales, y] = [k.x, k.x_scales, k.y].map(|all| all.rows(first, count));
        let lora_inner = k.lora_inner.map(|all| all.rows(first, count));
        Int8Matmul { x, x_scales, lora_inner, y, sums: k.sums.rows(0, count), ..*k }
    })
}

fn launch_tiles(launcher: &Launcher, k: &Int8Matmul<Operand>, tile: Tile) -> Result {
    let (down, across) = (k.y.shape.rows.div_ceil(tile.rows), k.weight.shape.rows.div_ceil(tile.cols));
    let warps = tile.rows / WARP_SIDE * (tile.cols / WARP_SIDE);
    launcher.on_grid(tile.kernel, [down * across, 1, 1], warps * WARP_THREADS, &params(k, tile.cols))
}

/// The parameters for a kernel whose tiles have `tile_cols` of the weight's rows.
fn params(k: &Int8Matmul<Operand>, tile_cols: u32) -> Int8MatmulParams {
    let across = k.weight.shape.rows.div_ceil(tile_cols);
    let stripes = across.div_ceil((STRIPE_BYTES_MAX / (tile_cols * k.weight.shape.cols)).max(1));
    Int8MatmulParams {
        x: k.x.into(),
        x_scales: k.x_scales.into(),
        weight: k.weight.into(),
        weight_scales: k.weight_scales.into(),
        bias: k.bias.into(),
        lora_inner: k.lora_inner.into(),
        lora_up: k.lora_up.into(),
        y: k.y.into(),
        sums: k.sums.into(),
        has_swiglu: k.has_swiglu.into(),
        stripe_tiles: across.div_ceil(stripes),
    }
}
