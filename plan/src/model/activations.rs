//! The buffers for a matmul's input. The matmuls that consume it decide which forms it needs: floats, quantised, or
//! both.

use super::linear::{Linear, RowPrecision};
use super::stored_rows::Quantisation;
use crate::DType::{F8, F32};
use crate::trace::Tracer;
use crate::{Activations, NVFP4_BLOCK_COLS, NVFP4_TILE, QuantFormat, Tensor};
use std::ops::Range;

/// The names of the buffers for each form of one matrix.
#[derive(Clone, Copy)]
pub struct FormNames {
    pub floats: &'static str,
    pub quantised: &'static str,
    pub scales: &'static str,
    pub block_scales: &'static str,
}

/// A set of names for each [`RowPrecision`], since both can be alive together.
pub type BufferNames = [FormNames; 2];

macro_rules! buffer_names {
    ($stem:literal) => {
        [$crate::model::activations::form_names!($stem), $crate::model::activations::form_names!($stem, "_nvfp4")]
    };
}

macro_rules! form_names {
    ($($stem:literal),+) => {
        $crate::model::activations::FormNames {
            floats: concat!($($stem),+),
            quantised: concat!($($stem,)+ "_quantised"),
            scales: concat!($($stem,)+ "_scales"),
            block_scales: concat!($($stem,)+ "_blocks"),
        }
    };
}
pub(super) use {buffer_names, form_names};

/// Whether a layer needs its input as floats. A LoKr or a whole difference of weights does, before any rotation, even
/// beside a quantised matmul.
fn reads_floats(consumer: &Linear, precision: RowPrecision) -> bool {
    consumer.quantisation_for(precision).is_none() || !consumer.loras.are_low_rank()
}

impl Activations<Tensor> {
    /// Makes a buffer for each form that one of `consumers` reads. All the consumers have the same input width.
    pub(crate) fn buffers<'a>(
        p: &mut Tracer,
        names: BufferNames,
        rows: u32,
        precision: RowPrecision,
        consumers: impl IntoIterator<Item = &'a Linear>,
    ) -> Self {
        let names = names[precision as usize];
        let mut all = Self { values: None, quantised: None, scales: None, block_scales: None, rotation: 1 };
        for consumer in consumers {
            if reads_floats(consumer, precision) && all.values.is_none() {
                all.values = Some(p.buffer(names.floats, consumer.dtype, rows, consumer.inputs));
            }
            if all.quantised.is_none() {
                let form = consumer.quantisation_for(precision);
                all = Self { values: all.values, ..Self::quantised_buffers(p, names, [rows, consumer.inputs], form) };
            }
        }
        all
    }

    /// Makes buffers for the quantised form alone. For an exact matmul there are none.
    pub(crate) fn quantised_buffers(
        p: &mut Tracer,
        names: FormNames,
        [rows, cols]: [u32; 2],
        form: Option<Quantisation>,
    ) -> Self {
        let (is_nvfp4, tiled_rows) =
            (form.is_some_and(|form| form.format == QuantFormat::Nvfp4), rows.next_multiple_of(NVFP4_TILE[0]));
        Self {
            values: None,
            quantised: form.map(|form| p.buffer(names.quantised, form.format.dtype(), rows, cols)),
            scales: form.map(|_| p.buffer(names.scales, F32, rows, 1)),
            block_scales: is_nvfp4.then(|| p.buffer(names.block_scales, F8, tiled_rows, cols / NVFP4_BLOCK_COLS)),
            rotation: form.map_or(1, |form| form.rotation),
        }
    }

    /// Leaves out the forms that none of `consumers` reads. The quantised consumers must agree on their form.
    pub(crate) fn only_for<'a>(
        self,
        precision: RowPrecision,
        mut consumers: impl Iterator<Item = &'a Linear> + Clone,
    ) -> Self {
        let form = consumers.clone().find_map(|consumer| consumer.quantisation_for(precision));
        let values = if consumers.any(|consumer| reads_floats(consumer, precision)) { self.values } else { None };
        match form {
            Some(form) => Self { values, rotation: form.rotation, ..self },
            None => Self { values, quantised: None, scales: None, block_scales: None, rotation: 1 },
        }
    }

    pub(crate) fn rows(self, rows: &Range<u32>) -> Self {
        let [values, quantised, scales] = [self.values, self.quantised, self.scales].map(|form| Some(form?.rows(rows)));
        let block_scales = self.block_scales.map(|scales| {
            assert!(rows.start.is_multiple_of(NVFP4_TILE[0]), "4-bit rows must start at a whole tile of scales");
            scales.rows(&(rows.start..rows.end.next_multiple_of(NVFP4_TILE[0])))
        });
        Self { values, quantised, scales, block_scales, ..self }
    }

    pub(crate) fn row_count(self) -> u32 {
        self.values.or(self.quantised).map_or(0, |form| form.shape.rows)
    }
}
