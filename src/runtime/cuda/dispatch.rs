//! Chooses the kernel and the grid for each op, and fills in the kernel's parameters.

use super::arguments::Operand;
use super::launcher::{Launcher, VECTOR};
use super::params::*;
use super::{attention, int8, windows};
use crate::error::Result;
use h3run_plan::{AddNorm, CONV_PATCH, Convolve, DType, GroupNorm, Kernel, QkNormRope, Shape};

const GROUP_NORM_THREADS: u32 = 256;
// This must match `kernels/convolution.cuh`.
const CONVOLUTION_THREADS: u32 = 128;

/// Makes the allocations that launching this kernel needs, so that the launch itself makes none.
pub fn prepare(launcher: &mut Launcher, kernel: &Kernel<Operand>) -> Result {
    match kernel {
        Kernel::Matmul(k) => launcher.blas.prepare(k, 0),
        Kernel::Int8Matmul(k) => int8::prepare(launcher, k),
        _ => Ok(()),
    }
}

pub fn launch(launcher: &Launcher, kernel: &Kernel<Operand>) -> Result {
    match kernel {
        Kernel::Matmul(k) => launcher.matmul(k, 0),
        Kernel::Int8Matmul(k) => int8::launch(launcher, k),
        Kernel::Attention(k) => attention::launch(launcher, k),
        Kernel::Windows(k) => windows::launch(launcher, k),
        Kernel::AddNorm(k) => add_norm(launcher, k),
        Kernel::QkNormRope(k) => qk_norm_rope(launcher, k),
        Kernel::SwiGlu(k) => {
            let Shape { rows, cols, .. } = k.x.values.shape;
            let params = SwiGluParams { x: k.x.into(), y: k.y.into() };
            launcher.by_row("swiglu", [rows, cols / 2], &params)
        }
        Kernel::Residual(k) => {
            let params = GatedResidualParams {
                x: k.x.into(),
                branch: k.branch.matmul.into(),
                gate: k.branch.gate.into(),
                classes: k.classes.into(),
            };
            launcher.by_cell("gated_residual", k.x, VECTOR, &params)
        }
        Kernel::Dequantise(k) => {
            let params = DequantiseParams {
                quantised: k.quantised.into(),
                block_scales: k.block_scales.into(),
                row_scales: k.row_scales.into(),
                col_scales: k.col_scales.into(),
                y: k.y.into(),
                rotation: k.rotation,
            };
            launcher.by_cell("dequantise", k.y, VECTOR, &params)
        }
        Kernel::Requantise(k) => {
            let params = RequantiseParams {
                weight: k.weight.into(),
                row_scales: k.row_scales.into(),
                delta: k.delta.into(),
                y: k.y.into(),
            };
            launcher.by_row("requantise", [k.weight.shape.rows, k.weight.shape.cols], &params)
        }
        Kernel::DecodeBlocks(k) => {
            let Shape { rows, cols, .. } = k.y.quantised.or(k.y.values).expect("the weights get some form").shape;
            let (blocks, delta) = (k.blocks.into(), k.delta.into());
            let params = DecodeBlocksParams { blocks, delta, y: k.y.into(), block_type: k.block_type, cols };
            launcher.by_row("decode_blocks", [rows, cols], &params)
        }
        Kernel::ExpandGroups(k) => {
            let params = ExpandGroupsParams {
                packed: k.packed.into(),
                group_scales: k.group_scales.into(),
                codebook: k.codebook.into(),
                y: k.y.into(),
            };
            launcher.by_cell("expand_groups", k.y, VECTOR, &params)
        }
        Kernel::Convolve(k) => convolve(launcher, k),
        Kernel::PixelShuffle(k) => {
            launcher.by_cell("pixel_shuffle", k.y, 3, &PixelShuffleParams { x: k.x.into(), y: k.y.into() })
        }
        Kernel::Elementwise(k) => {
            let params = ElementwiseParams {
                x: k.x.into(),
                scale: k.scale.into(),
                bias: k.bias.into(),
                y: k.y.into(),
                activation: k.activation,
                factor: k.factor,
                accumulate: k.accumulate.into(),
            };
            launcher.by_cell("elementwise", k.y, 1, &params)
        }
        Kernel::Gather(k) => {
            let params = GatherParams { x: k.x.into(), indices: k.indices.into(), y: k.y.into() };
            launcher.by_cell("gather", k.y, 1, &params)
        }
        Kernel::MixBlocks(k) => {
            let params = MixBlocksParams { x: k.x.into(), weight: k.weight.into(), y: k.y.into() };
            launcher.by_cell("mix_blocks", k.y, 1, &params)
        }
        Kernel::Stitch(k) => {
            let params = StitchParams {
                tiles: k.tiles.into(),
                bias: k.bias.into(),
                axes: k.axes.into(),
                carry: k.carry.into(),
                y: k.y.into(),
                geometry: k.geometry,
            };
            launcher.by_cell("stitch", k.y, 3, &params)
        }
        Kernel::WeightNorm(k) => {
            let params = WeightNormParams {
                direction: k.direction.into(),
                gain: k.gain.into(),
                y: k.y.into(),
                transpose_taps: k.transpose_taps.unwrap_or(0),
            };
            launcher.by_row("weight_norm", [k.direction.shape.rows, k.direction.shape.cols], &params)
        }
        Kernel::Unfold(k) => {
            let length = k.x.shape.rows / k.sequences;
            let params = UnfoldParams { x: k.x.into(), y: k.y.into(), length, window: k.window };
            launcher.by_cell("unfold", k.y, 1, &params)
        }
        Kernel::UpsampleSnake(k) => {
            let length = k.x.shape.rows / k.sequences;
            let params = UpsampleSnakeParams {
                x: k.x.into(),
                filter: k.filter.into(),
                alpha: k.alpha.into(),
                beta: k.beta.into(),
                y: k.y.into(),
                length,
            };
            launcher.by_cell("upsample_snake", k.y, 1, &params)
        }
        Kernel::Downsample(k) => {
            let length = k.x.shape.rows / k.sequences;
            let params = DownsampleParams { x: k.x.into(), filter: k.filter.into(), y: k.y.into(), length };
            launcher.by_cell("downsample", k.y, 1, &params)
        }
        Kernel::Snake(k) => {
            let params = SnakeParams { x: k.x.into(), alpha: k.alpha.into(), y: k.y.into() };
            launcher.by_cell("snake", k.y, 1, &params)
        }
        Kernel::Rope(k) => {
            let params = RopeWholeHeadsParams { qkv: k.qkv.into(), bias: k.bias.into(), rope: k.rope.into() };
            launcher.by_cell("rope_whole_heads", k.qkv, 2, &params)
        }
        Kernel::Interpolate(k) => {
            let params = InterpolateParams {
                table: k.table.into(),
                indices: k.indices.into(),
                shares: k.shares.into(),
                y: k.y.into(),
            };
            launcher.by_cell("interpolate", k.y, 1, &params)
        }
        Kernel::Transpose(k) => {
            let params = TransposeRowsParams { x: k.x.into(), y: k.y.into(), run: k.run };
            launcher.by_cell("transpose_rows", k.y, 1, &params)
        }
        Kernel::PatchMoments(k) => {
            let ([height, width], [patch_height, patch_width]) = (k.window.output_size(), CONV_PATCH);
            let params = PatchMomentsParams {
                x: k.x.into(),
                moments: k.moments.into(),
                height,
                width,
                patch_height,
                patch_width,
            };
            launcher.by_cell("patch_moments", k.moments, 2, &params)
        }
        Kernel::GroupNorm(k) => {
            let GroupNorm { moments, affine, y, pixels, groups, eps } = *k;
            let params =
                GroupNormParams { moments: moments.into(), affine: affine.into(), y: y.into(), pixels, groups, eps };
            launcher.on_grid("group_norm", [y.shape.rows, 1, 1], GROUP_NORM_THREADS, &params)
        }
    }
}

fn convolve(launcher: &Launcher, k: &Convolve<Operand>) -> Result {
    let (name, outputs) = match k.y.shape.cols {
        _ if k.x.shape.dtype == DType::F32 => ("convolve_f32", 64),
        ..=16 => ("convolve_16", 16),
        17..=64 => ("convolve_64", 64),
        _ => ("convolve_128", 128),
    };
    let params = ConvolveParams {
        x: k.x.into(),
        earlier: k.earlier.into(),
        norm: k.norm.into(),
        weight: k.weight.into(),
        bias: k.bias.into(),
        residual: k.accumulate.then_some(k.y).or(k.residual).into(),
        y: k.y.into(),
        moments: k.moments.into(),
        window: k.window,
        has_relu: k.has_relu.into(),
    };
    let frames = k.y.shape.rows / k.window.output_size().iter().product::<u32>();
    let grid = [frames * k.window.patches().iter().product::<u32>(), k.y.shape.cols.div_ceil(outputs), 1];
    launcher.on_grid(name, grid, CONVOLUTION_THREADS, &params)
}

fn add_norm(launcher: &Launcher, &AddNorm { x, branch, norm, classes, y }: &AddNorm<Operand>) -> Result {
    let params = AddNormParams {
        x: x.into(),
        branch: branch.map(|branch| branch.matmul.into()).unwrap_or_default(),
        gate: branch.and_then(|branch| branch.gate).into(),
        weight: norm.map(|norm| norm.weight).into(),
        scale: norm.and_then(|norm| norm.scale).into(),
        shift: norm.and_then(|norm| norm.shift).into(),
        classes: classes.into(),
        y: y.into(),
        centred: norm.is_some_and(|norm| norm.centred).into(),
        eps: norm.map_or(0.0, |norm| norm.eps),
    };
    launcher.by_row("add_norm", [x.shape.rows, x.shape.cols], &params)
}

fn qk_norm_rope(launcher: &Launcher, k: &QkNormRope<Operand>) -> Result {
    let query_cols = k.heads.query * k.heads.size;
    let query_key_cols = query_cols + k.heads.key_value * k.heads.size;
    let stored_cols = if k.qkv.is_finished() { query_key_cols } else { k.qkv.values.shape.cols };
    // The columns of v need threads only if they change or have means.
    let covered =
        k.tile_means.unwrap_or(Operand { shape: Shape { cols: stored_cols, ..k.qkv.values.shape }, ..k.qkv.values });
    let params = QkNormRopeParams {
        qkv: k.qkv.into(),
        weights: k.weights.into(),
        rope: k.rope.into(),
        tile_means: k.tile_means.into(),
        first_position: k.first_position,
        sequence_rows: k.sequence_rows,
        cols: covered.shape.cols,
        stored_cols,
        query_cols,
        query_key_cols,
        head_size: k.heads.size,
        eps: k.eps,
    };
    launcher.by_cell("qk_norm_rope", covered, VECTOR, &params)
}
