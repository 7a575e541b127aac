//! A linear layer's weights as they lie in their group: floats or quantised, with the factors of any LoRAs beside them.

use super::lora::Loras;
use super::module_rows::ModuleRows;
use super::stored_rows::{Quantisation, StoredRows};
use crate::DType::{self, F4, F8, F32};
use crate::weights::GroupBuilder;
use crate::{
    Activations, Device, FUSED_QKV, MatmulPrecision, NVFP4_BLOCK_COLS, NVFP4_TILE, QUANTISED_COLS_MAX, QuantFormat,
    ROTATION_MAX, StoredQuantisation, Tensor,
};

pub struct Linear {
    /// The weights. There are several runs of rows if the modules that make up this layer are stored in different
    /// formats.
    pub stored: Vec<StoredRows>,
    pub bias: Option<Tensor>,
    pub loras: Loras,
    /// The type of an exact matmul's operands on this device.
    pub dtype: DType,
    pub outputs: u32,
    pub inputs: u32,
    /// The form of both operands of the matmul. `None` means that it is exact.
    pub quantisation: Option<Quantisation>,
    /// The form of both operands for rows of [`RowPrecision::FourBit`]. Without it, those rows are like the others.
    pub nvfp4: Option<Quantisation>,
    /// Room for the weights in that form, unless they are stored so. It is in their group, and so stays as long as they do.
    pub converted: Option<Activations<Tensor>>,
}

/// The precision in which some rows are multiplied. With NVFP4 matmuls, only a part of the sequence is in 4 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RowPrecision {
    /// int8, FP8 or exact: whatever the layer uses without NVFP4.
    AboveFourBit,
    FourBit,
}

impl RowPrecision {
    /// Rounds a number of rows up, so that the rows after them can begin a view.
    pub fn padded(self, rows: u32) -> u32 {
        if self == Self::FourBit { rows.next_multiple_of(NVFP4_TILE[0]) } else { rows }
    }
}

impl Linear {
    /// A layer of one module. `shape` is as the file has it: the outputs, and then one or more axes that together make
    /// the inputs.
    pub fn new(w: &mut GroupBuilder, dtype: DType, module: &str, shape: &[u32]) -> Self {
        Self::stacked(w, dtype, &[(module, shape[0])], &shape[1..])
    }

    /// Stacks modules that read the same input, so that one matmul serves them all. Each is a name and its outputs.
    pub fn stacked(w: &mut GroupBuilder, dtype: DType, modules: &[(&str, u32)], input_shape: &[u32]) -> Self {
        Self::interleaved(w, dtype, modules, input_shape, u32::MAX)
    }

    /// Like [`Self::stacked`], but the modules take turns to give `run_rows` of the outputs.
    pub fn interleaved(
        w: &mut GroupBuilder,
        dtype: DType,
        whole_modules: &[(&str, u32)],
        input_shape: &[u32],
        run_rows: u32,
    ) -> Self {
        let (mut modules, mut outputs, inputs) = (Vec::new(), 0, input_shape.iter().product());
        for start in (0..whole_modules[0].1).step_by(run_rows as usize) {
            for &(name, module_rows) in whole_modules {
                let (rows, stored) =
                    (start..module_rows.min(start + run_rows), w.variant.quantised.get(&w.full_name(name)).copied());
                let piece = ModuleRows { name, module_rows, rows, first_output: outputs, stored };
                outputs = piece.outputs().end;
                modules.push(piece);
            }
        }
        let quantisation = choose_quantisation(w, &modules, outputs, inputs);

        let (computed_dtype, mut loras) = (w.target.float(dtype), Loras::default());
        if modules.len() > 1 && modules[0].name == "attn.to_q" {
            let within_fused = (0..3).cycle().zip(&modules).map(|(third, piece)| {
                let rows = third * piece.module_rows + piece.rows.start..third * piece.module_rows + piece.rows.end;
                ModuleRows { name: FUSED_QKV, module_rows: outputs, rows, ..*piece }
            });
            loras.declare(w, computed_dtype, &Vec::from_iter(within_fused));
        }
        for (name, _) in whole_modules {
            loras.declare(
                w,
                computed_dtype,
                &Vec::from_iter(modules.iter().filter(|piece| piece.name == *name).cloned()),
            );
        }

        // A LoRA branch beside an FP8 matmul is slow. So these weights stay floats until the device has merged the LoRA.
        let merges = quantisation.is_some_and(|form| form.format == QuantFormat::Fp8)
            && !loras.is_empty()
            && loras.are_low_rank();
        let on_load = if merges { None } else { quantisation };
        let is_alike =
            |a: &ModuleRows, b: &ModuleRows| a.stored == b.stored && !a.stored.is_some_and(|s| s.has_input_scales);
        let stored = Vec::from_iter(modules.chunk_by(is_alike).map(|run| match run[0].stored {
            Some(stored) => StoredRows::from_quantised(w, stored, run, input_shape),
            None => StoredRows::from_floats(w, dtype, run, input_shape, on_load, merges),
        }));

        // Weights that become NVFP4 keep the rotation that they have, in the file or as int8.
        let is_nvfp4 = w.matmuls == MatmulPrecision::Nvfp4 && w.target.uses_nvfp4();
        let nvfp4 = match quantisation.or(stored[0].quantisation) {
            Some(form) if is_nvfp4 => Some(Quantisation { format: QuantFormat::Nvfp4, ..form }),
            _ => None,
        };
        let converted = (nvfp4.is_some() && !is_stored_as(&stored, nvfp4)).then(|| reserve_nvfp4(w, outputs, inputs));
        Self { stored, bias: None, loras, dtype: computed_dtype, outputs, inputs, quantisation, nvfp4, converted }
    }

    /// A layer whose f32 weights the device has computed.
    pub fn computed(weight: Tensor) -> Self {
        Self {
            stored: vec![StoredRows::floats(weight)],
            bias: None,
            loras: Loras::default(),
            dtype: F32,
            outputs: weight.shape.rows,
            inputs: weight.shape.cols,
            quantisation: None,
            nvfp4: None,
            converted: None,
        }
    }

    /// Whether a matmul of this form can read the weights as they arrive.
    pub fn is_stored_as(&self, form: Option<Quantisation>) -> bool {
        is_stored_as(&self.stored, form)
    }

    /// The form of both operands for rows of this precision. `None` means that the matmul is exact.
    pub fn quantisation_for(&self, precision: RowPrecision) -> Option<Quantisation> {
        match precision {
            RowPrecision::FourBit => self.nvfp4.or(self.quantisation),
            RowPrecision::AboveFourBit => self.quantisation,
        }
    }
}

fn is_stored_as(stored: &[StoredRows], form: Option<Quantisation>) -> bool {
    matches!(stored, [only] if only.quantisation == form && only.packing.is_none() && only.col_scales.is_none())
}

fn reserve_nvfp4(w: &mut GroupBuilder, rows: u32, cols: u32) -> Activations<Tensor> {
    Activations {
        values: None,
        quantised: Some(w.reserve_converted(F4, rows, cols)),
        scales: Some(w.reserve_converted(F32, rows, 1)),
        block_scales: Some(w.reserve_converted(F8, rows.next_multiple_of(NVFP4_TILE[0]), cols / NVFP4_BLOCK_COLS)),
        rotation: 1,
    }
}

fn choose_quantisation(w: &GroupBuilder, modules: &[ModuleRows], outputs: u32, inputs: u32) -> Option<Quantisation> {
    // The 8-bit kernels need rows of whole 16-byte vectors.
    let suits_kernels = outputs.is_multiple_of(16) && inputs.is_multiple_of(16) && inputs <= QUANTISED_COLS_MAX;
    if w.target.device == Device::Cpu || !suits_kernels {
        return None;
    }
    let is_shared = |first: &StoredQuantisation| modules.iter().all(|module| module.stored == Some(*first));
    let stored = modules[0].stored.filter(|first| !first.has_input_scales && is_shared(first));
    let stored_in = |format| stored.filter(|stored| stored.format.matmul_format() == Some(format));
    let format = match w.matmuls {
        MatmulPrecision::Exact => return None,
        MatmulPrecision::Auto if stored_in(QuantFormat::Int8).is_none_or(|s| s.wants_full_precision) => return None,
        // This is the form for the rows that stay above 4 bits. Quantising a 4-bit file again would only add error.
        MatmulPrecision::Nvfp4 if stored_in(QuantFormat::Nvfp4).is_some() || w.variant.is_made_for_nvfp4 => {
            return None;
        }
        MatmulPrecision::Auto | MatmulPrecision::Int8 | MatmulPrecision::Nvfp4 => QuantFormat::Int8,
        MatmulPrecision::Fp8 => QuantFormat::Fp8,
    };
    // Weights that are already in the format keep their rotation. Others get the largest power of four that fits.
    let largest = (1 << (inputs.trailing_zeros() & !1)).min(ROTATION_MAX);
    Some(Quantisation { format, rotation: stored_in(format).map_or(largest, |s| s.rotation) })
}
