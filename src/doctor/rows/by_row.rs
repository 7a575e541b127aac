//! The kernels in which a row of the result depends on only that row of the activations: matmuls, and the steps
//! between them. The CPU back end runs the same kernel on operands that are cut down to the sampled rows.

use super::sample::{Expected, Sample, choose, limit_for};
use crate::error::{Error, Result};
use crate::runtime::backend::{Backend, View};
use crate::runtime::cuda::parity::operands::{Data, run_on_cpu};
use crate::runtime::random::Generator;
use h3run_plan::{DType, Kernel, Shape};

const SEEDED_ROWS: usize = 6;
/// A matmul's columns are sampled too, because a whole matrix of weights would take 600 MB on the host.
const SEEDED_COLS: usize = 96;

/// One for each of the kernel's results, or none if it is another kind of kernel.
pub fn expect(
    kernel: &Kernel<View>,
    backend: &mut dyn Backend,
    generator: &mut Generator,
    threads: usize,
) -> Result<Vec<Expected>> {
    let Some(sampled) = cut_down(kernel, generator) else { return Ok(Vec::new()) };
    let (mut outputs, mut failure) = (Vec::new(), None);
    let operands = sampled.map(|sample, access| {
        let mut data = Data::blank(sample.view.shape.dtype, sample.size());
        if access.is_input() {
            match sample.download(backend) {
                Ok(values) => data.values = values,
                Err(error) => failure = Some(error),
            }
        }
        outputs.extend(access.is_result().then(|| sample.clone()));
        data
    });
    failure.map_or(Ok(()), Err)?;
    check_classes(&operands)?;

    let results = outputs.into_iter().zip(run_on_cpu(&operands, threads)?).map(|(sample, values)| {
        let Shape { dtype, cols, .. } = sample.view.shape;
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
        Sample { view: *view, rows: if is_whole { (0..view.shape.rows).collect() } else { rows.clone() }, cols: None }
    });
    match &mut sampled {
        Kernel::Matmul(k) => {
            k.weight.rows = choose(k.weight.view.shape.rows, SEEDED_COLS, generator);
            k.y.cols = Some(k.weight.rows.clone());
        }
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

/// The CPU indexes by the classes, which come from the GPU, where a wrong kernel may have overwritten them.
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
