//! The kernels in which a row of the result depends on only that row of the activations: matmuls, and the steps
//! between them. The CPU back end runs the same kernel on operands that are cut down to the sampled rows.
//! Sol-Attn's routing is cut down likewise, to one head.

use super::block_scales;
use super::sample::{Expected, Sample, choose, limit_for};
use crate::error::{Error, Result};
use crate::runtime::backend::{Backend, View};
use crate::runtime::cuda::parity::operands::{Data, run_on_cpu};
use crate::runtime::random::Generator;
use h3run_plan::{Activations, AttentionKernel, DType, Heads, Kernel, NVFP4_TILE, RouteTiles, Shape};

const SEEDED_ROWS: usize = 6;
/// The random columns that are sampled from a matmul. A whole matrix of weights would take 600 MB on the host.
const SEEDED_COLS: usize = 96;

/// The expected rows of each of the kernel's results. It is empty for a kernel that does not work row by row.
pub fn expect(
    kernel: &Kernel<View>,
    backend: &mut dyn Backend,
    generator: &mut Generator,
    threads: usize,
) -> Result<Vec<Expected>> {
    let Some(sampled) = cut_down(kernel, generator) else { return Ok(Vec::new()) };
    let (mut outputs, mut failure) = (Vec::new(), None);
    let operands = sampled.map(|sample, access| {
        let [rows, cols] = sample.size();
        let stored_rows = if sample.is_tiled { rows.next_multiple_of(NVFP4_TILE[0]) } else { rows };
        let mut data = Data::blank(sample.view.shape.dtype, [stored_rows, cols]);
        if access.is_input() {
            match sample.download(backend) {
                Ok(values) if sample.is_tiled => data.values = block_scales::to_tiles(&values, cols as usize),
                Ok(values) => data.values = values,
                Err(error) => failure = Some(error),
            }
        }
        if access.is_result() {
            outputs.push(sample.clone());
        }
        data
    });
    if let Some(error) = failure {
        return Err(error);
    }
    check_classes(&operands)?;

    let results = outputs.into_iter().zip(run_on_cpu(&operands, threads)?).map(|(sample, values)| {
        let Shape { dtype, cols, .. } = sample.view.shape;
        if sample.is_tiled {
            let rows = (0..sample.rows.len()).flat_map(|row| block_scales::row_of(&values, row, cols as usize));
            // A block's scale is rounded, like its values, from numbers that the GPU has rounded to bf16.
            return Expected { values: rows.collect(), sample, run_cols: cols as usize, limit: 2.0 * limit_for(dtype) };
        }
        // A result of one column is the scales of quantised rows, which come from values in bf16.
        let limit = limit_for(if cols == 1 { DType::Bf16 } else { dtype });
        Expected { run_cols: sample.size()[1] as usize, sample, values, limit }
    });
    Ok(results.collect())
}

fn cut_down(kernel: &Kernel<View>, generator: &mut Generator) -> Option<Kernel<Sample>> {
    // Beside the number of rows, these are the operands that have a row for each class, and so are needed whole.
    let (count, tables): (u32, Vec<&Option<View>>) = match kernel {
        Kernel::Matmul(k) => (k.y.shape.rows, Vec::new()),
        Kernel::Int8Matmul(k) => (k.y.shape.rows, Vec::new()),
        Kernel::Requantise(k) => (k.weight.shape.rows, Vec::new()),
        Kernel::Attention(AttentionKernel::RouteTiles(k)) => return Some(last_head(k)),
        Kernel::SwiGlu(k) => (k.x.values.shape.rows, Vec::new()),
        Kernel::QkNormRope(k) => (k.qkv.values.shape.rows, vec![&k.weights]),
        Kernel::Residual(k) => (k.x.shape.rows, vec![&k.branch.gate]),
        Kernel::AddNorm(k) => {
            let of_norm = k.norm.iter().flat_map(|norm| [&norm.scale, &norm.shift]);
            (k.x.shape.rows, of_norm.chain(k.branch.iter().map(|branch| &branch.gate)).collect())
        }
        _ => return None,
    };
    let rows = choose(count, SEEDED_ROWS, generator);
    let mut sampled = kernel.map(|view, _| {
        let is_whole = view.shape.rows == 1 || tables.iter().copied().flatten().any(|table| std::ptr::eq(table, view));
        Sample::of(*view, if is_whole { (0..view.shape.rows).collect() } else { rows.clone() })
    });
    match &mut sampled {
        Kernel::Matmul(k) => {
            k.weight.rows = choose(k.weight.view.shape.rows, SEEDED_COLS, generator);
            k.y.cols = Some(k.weight.rows.clone());
            if let Some([of_x, of_weight]) = &mut k.block_scales {
                (of_x.is_tiled, of_weight.is_tiled, of_weight.rows) = (true, true, k.weight.rows.clone());
            }
        }
        Kernel::Requantise(k) => {
            if let Some(scales) = &mut k.row_scales {
                scales.cols = Some(rows.clone());
            }
            mark_tiled(&mut k.y);
        }
        Kernel::AddNorm(k) => mark_tiled(&mut k.y),
        Kernel::SwiGlu(k) => mark_tiled(&mut k.y),
        Kernel::Int8Matmul(k) => {
            let (width, halves) = (k.y.view.shape.cols, 0..1 + u32::from(k.has_swiglu));
            let cols = choose(width, SEEDED_COLS, generator);
            let outputs = Vec::from_iter(halves.flat_map(|half| cols.iter().map(move |col| half * width + col)));
            k.lora_up.iter_mut().chain([&mut k.weight]).for_each(|matrix| matrix.rows = outputs.clone());
            k.bias.iter_mut().chain([&mut k.weight_scales]).for_each(|row| row.cols = Some(outputs.clone()));
            (k.y.cols, k.sums.cols) = (Some(cols), Some(outputs));
        }
        Kernel::QkNormRope(k) => {
            if let Some(rope) = &mut k.rope {
                rope.rows = rows.iter().map(|row| (k.first_position + row) % rope.view.shape.rows).collect();
            }
            (k.first_position, k.tile_means) = (0, None);
        }
        _ => {}
    }
    Some(sampled)
}

fn mark_tiled(y: &mut Activations<Sample>) {
    if let Some(scales) = &mut y.block_scales {
        scales.is_tiled = true;
    }
}

/// The routing of the last head alone. Every tile's routing depends on every other tile, so rows cannot be sampled.
fn last_head(k: &RouteTiles<View>) -> Kernel<Sample> {
    // The operand's columns are `parts` equal runs, each of which has a share for each head.
    let of_head = |view: View, parts: u32| {
        let (part_cols, head_cols) = (view.shape.cols / parts, view.shape.cols / parts / k.heads.query);
        let cols = (1..=parts).flat_map(|part| part * part_cols - head_cols..part * part_cols);
        Sample { cols: Some(cols.collect()), ..Sample::of(view, (0..view.shape.rows).collect()) }
    };
    let routing = RouteTiles {
        means: of_head(k.means, 3),
        key_moments: of_head(k.key_moments, 1),
        kept: of_head(k.kept, 1),
        pooled_scores: of_head(k.pooled_scores, 1),
        pooled_values: of_head(k.pooled_values, 1),
        heads: Heads { query: 1, key_value: 1, ..k.heads },
        rows: k.rows,
        exact: k.exact,
        tau: k.tau,
    };
    routing.into()
}

/// Refuses row classes that are out of range. The CPU indexes by them, and they come from the GPU, where a wrong kernel
/// may have overwritten them.
fn check_classes(kernel: &Kernel<Data>) -> Result {
    let (classes, tables) = match kernel {
        Kernel::Residual(k) => (&k.classes, [k.branch.gate.as_ref(), None]),
        Kernel::AddNorm(k) => {
            let gate = k.branch.as_ref().and_then(|branch| branch.gate.as_ref());
            (&k.classes, [gate, k.norm.as_ref().and_then(|norm| norm.scale.as_ref())])
        }
        _ => return Ok(()),
    };
    let count = tables.into_iter().flatten().map(|table| table.shape.rows).min().unwrap_or(u32::MAX);
    if classes.iter().flat_map(|classes| &classes.values).all(|class| (0.0..count as f32).contains(class)) {
        return Ok(());
    }
    Err(Error::failed("a kernel has overwritten the rows' classes on the GPU; report this as a bug"))
}
