//! A weight matrix as it lies in its group: floats or packed codes, with the factors of any LoRAs beside it.

use crate::DType::{self, F8, F32, I8};
use crate::weights::GroupBuilder;
use crate::{
    Dequantise, Device, FUSED_QKV, MatmulPrecision, QUANTISED_COLS_MAX, QuantFormat, QuantiseOnLoad, ROTATION_MAX,
    StoredQuantisation, Tensor,
};
use std::ops::Range;

/// The columns that share one of NVFP4's scales.
pub const NVFP4_BLOCK_COLS: u32 = 16;

/// The form of both operands of an 8-bit product.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Quantisation {
    pub dtype: DType,
    pub rotation: u32,
}

/// Neighbouring rows that are stored alike.
#[derive(Clone, Copy)]
pub struct StoredRows {
    pub quantised: Tensor,
    pub block_scales: Option<Tensor>,
    pub row_scales: Option<Tensor>,
    pub col_scales: Option<Tensor>,
    pub rotation: u32,
}

/// A LoRA's side branch: `y[outputs] += scale * x downᵀ upᵀ`. It is never merged, which would round it away.
#[derive(Clone)]
pub struct LoraBranch {
    pub down: Option<Tensor>,
    pub up: Tensor,
    pub outputs: Range<u32>,
    pub scale: f32,
}

pub struct Linear {
    pub slabs: Vec<StoredRows>,
    pub sides: Vec<LoraBranch>,
    /// Of an exact product's operands, on this device.
    pub dtype: DType,
    pub outputs: u32,
    pub inputs: u32,
    /// `None` for an exact product.
    pub coding: Option<Quantisation>,
}

/// A module's name, its rows, and how they are packed.
type Module<'a> = (&'a str, u32, Option<StoredQuantisation>);

impl Linear {
    /// `shape` is the stored one, whose axes after the first are the inputs.
    pub fn new(w: &mut GroupBuilder, dtype: DType, module: &str, shape: &[u32]) -> Self {
        Self::stacked(w, dtype, &[(module, shape[0])], &shape[1..])
    }

    /// Several modules, each with its rows, one below the other, so that one product serves them all.
    pub fn stacked(w: &mut GroupBuilder, dtype: DType, modules: &[(&str, u32)], input_shape: &[u32]) -> Self {
        let modules: Vec<Module> = modules
            .iter()
            .map(|&(name, rows)| (name, rows, w.variant.quantised.get(&w.full_name(name)).copied()))
            .collect();
        let (outputs, inputs) = (modules.iter().map(|module| module.1).sum(), input_shape.iter().product());
        let coding = choose_coding(w, &modules, outputs, inputs);

        let share_a_slab = |a: &Module, b: &Module| a.2 == b.2 && !a.2.is_some_and(|packing| packing.has_input_scales);
        let slabs = Vec::from_iter(modules.chunk_by(share_a_slab).map(|run| match run[0].2 {
            Some(packing) => StoredRows::packed(w, packing, run, inputs),
            None => StoredRows::floats(w, dtype, run, input_shape, coding),
        }));

        let (dtype, mut sides) = (w.target.float(dtype), Vec::new());
        if modules.len() > 1 && modules[0].0 == "attn.to_q" {
            LoraBranch::declare(w, dtype, FUSED_QKV, 0..outputs, &mut sides);
        }
        spans(&modules).for_each(|(name, rows)| LoraBranch::declare(w, dtype, name, rows, &mut sides));
        Self { slabs, sides, dtype, outputs, inputs, coding }
    }
}

/// Each module's name, and its rows among those of all.
fn spans<'a>(modules: &[Module<'a>]) -> impl Iterator<Item = (&'a str, Range<u32>)> {
    modules.iter().scan(0, |end, &(name, rows, _)| {
        *end += rows;
        Some((name, *end - rows..*end))
    })
}

fn choose_coding(w: &GroupBuilder, modules: &[Module], outputs: u32, inputs: u32) -> Option<Quantisation> {
    // cuBLASLt's 8-bit kernels need rows of whole 16-byte vectors.
    let suits_kernels = outputs.is_multiple_of(16) && inputs.is_multiple_of(16) && inputs <= QUANTISED_COLS_MAX;
    if w.target.device == Device::Cpu || !suits_kernels {
        return None;
    }
    let stored = modules[0].2.filter(|first| !first.has_input_scales && modules.iter().all(|m| m.2 == Some(*first)));
    let dtype = match w.matmuls {
        MatmulPrecision::Exact => return None,
        MatmulPrecision::Auto => {
            stored.filter(|packing| packing.format.dtype() == I8 && !packing.wants_full_precision)?.format.dtype()
        }
        MatmulPrecision::Int8 => I8,
        MatmulPrecision::Fp8 => F8,
    };
    let largest = (1 << (inputs.trailing_zeros() & !1)).min(ROTATION_MAX);
    Some(Quantisation {
        dtype,
        rotation: stored.filter(|packing| packing.format.dtype() == dtype).map_or(largest, |p| p.rotation),
    })
}

impl StoredRows {
    fn of(quantised: Tensor) -> Self {
        Self { quantised, block_scales: None, row_scales: None, col_scales: None, rotation: 1 }
    }

    /// With a `coding`, the reader quantises them, so that they take half the room.
    fn floats(
        w: &mut GroupBuilder,
        dtype: DType,
        run: &[Module],
        input_shape: &[u32],
        coding: Option<Quantisation>,
    ) -> Self {
        let (rows, cols) = (run.iter().map(|module| module.1).sum(), input_shape.iter().product());
        let Quantisation { dtype, rotation } = coding.unwrap_or(Quantisation { dtype, rotation: 1 });
        let (quantised, row_scales) = (w.reserve(dtype, rows, cols), coding.map(|_| w.reserve(F32, 1, rows)));
        let published = w.published;
        for (name, rows) in spans(run) {
            let part =
                w.fill(quantised.rows(&rows), &format!("{name}.weight"), &[&[rows.len() as u32], input_shape].concat());
            let scales_offset_bytes = row_scales.map(|scales| scales.cols(&rows).offset_bytes);
            part.quantise_on_load =
                scales_offset_bytes.map(|scales_offset_bytes| QuantiseOnLoad { cols, rotation, scales_offset_bytes });
            part.published = published;
        }
        Self { row_scales, rotation, ..Self::of(quantised) }
    }

    fn packed(w: &mut GroupBuilder, packing: StoredQuantisation, run: &[Module], inputs: u32) -> Self {
        let (rows, is_nvfp4) = (run.iter().map(|module| module.1).sum(), packing.format == QuantFormat::Nvfp4);
        let quantised = w.reserve(packing.format.dtype(), rows, inputs);
        let block_scales = is_nvfp4.then(|| w.reserve(F8, rows, inputs / NVFP4_BLOCK_COLS));
        let row_scales = w.reserve(F32, 1, rows);
        for (name, rows) in spans(run) {
            let mut fill = |place: Tensor, suffix: &str| {
                w.fill(place, &format!("{name}.{suffix}"), &[place.shape.rows, place.shape.cols]).published =
                    place.shape.dtype;
            };
            fill(quantised.rows(&rows).as_stored(), "weight");
            block_scales.inspect(|scales| fill(scales.rows(&rows), "weight_scale"));
            let column = row_scales.cols(&rows).reshape(rows.len() as u32);
            fill(column, if is_nvfp4 { "weight_scale_2" } else { "weight_scale" });
        }
        let col_scales = packing.has_input_scales.then(|| w.vector(&format!("{}.pre_quant_scale", run[0].0), inputs));
        Self { quantised, block_scales, row_scales: Some(row_scales), col_scales, rotation: packing.rotation }
    }

    /// The rows of an embedding table that one of the run's prompts uses.
    pub fn token_rows(
        w: &mut GroupBuilder,
        dtype: DType,
        module: &str,
        shape: [u32; 2],
        [prompt, tokens]: [u32; 2],
    ) -> Self {
        let packing = w.variant.quantised.get(&w.full_name(module)).copied();
        let mut rows_of = |dtype, suffix: &str, cols| {
            let place = w.reserve(dtype, tokens, cols);
            w.fill(place, &format!("{module}.{suffix}"), &[shape[0], cols]).rows_of_prompt = Some(prompt);
            place
        };
        let quantised = rows_of(packing.map_or(dtype, |packing| packing.format.dtype()), "weight", shape[1]);
        let row_scales = packing.map(|_| rows_of(F32, "weight_scale", 1).reshape(1));
        Self { row_scales, rotation: packing.map_or(1, |packing| packing.rotation), ..Self::of(quantised) }
    }

    pub fn dequantise_into(self, y: Tensor) -> Dequantise<Tensor> {
        let Self { quantised, block_scales, row_scales, col_scales, rotation } = self;
        Dequantise { quantised, block_scales, row_scales, col_scales, y, rotation }
    }
}

impl LoraBranch {
    fn declare(w: &mut GroupBuilder, dtype: DType, module: &str, outputs: Range<u32>, sides: &mut Vec<Self>) {
        for adapter in w.variant.adapters.get(&w.full_name(module)).into_iter().flatten() {
            let mut factor = |suffix: &str, shape @ [rows, cols]: [u32; 2]| {
                let place = w.reserve(dtype, rows, cols);
                w.fill(place, &format!("{module}.{suffix}"), &shape).lora = Some(adapter.lora);
                place
            };
            let down = adapter.rank.map(|rank| factor("down", [rank, adapter.inputs]));
            let up = factor("up", [outputs.len() as u32, adapter.rank.unwrap_or(adapter.inputs)]);
            sides.push(Self { down, up, outputs: outputs.clone(), scale: adapter.scale });
        }
    }
}
