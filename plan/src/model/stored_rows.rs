//! Rows of a weight matrix in the form in which they stay in memory, and how they become floats.

use super::module_rows::ModuleRows;
use crate::DType::{self, F8, F32, I8, U8};
use crate::trace::Tracer;
use crate::weights::GroupBuilder;
use crate::{
    Activations, BlockType, CODEBOOK_LEVELS, DecodeBlocks, Dequantise, ExpandGroups, GroupedInt8, Kernel,
    NVFP4_BLOCK_COLS, QuantFormat, QuantiseOnLoad, StoredFormat, StoredQuantisation, Tensor,
};
use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Quantisation {
    pub format: QuantFormat,
    /// Columns are rotated in groups of this size before they are quantised. 1 means no rotation.
    pub rotation: u32,
}

/// Neighbouring rows of a weight matrix that are stored in one format.
pub struct StoredRows {
    pub rows: u32,
    pub values: Tensor,
    /// How `values` are packed, if no matmul reads them as they are.
    pub packing: Option<Packing>,
    /// The form of the values once they are unpacked. `None` means floats.
    pub quantisation: Option<Quantisation>,
    pub block_scales: Option<Tensor>,
    pub row_scales: Option<Tensor>,
    pub col_scales: Option<Tensor>,
}

pub enum Packing {
    /// The values are GGUF's blocks, a row of bytes for each.
    Gguf(BlockType),
    /// w4a8 or w6a8. Each module has its own codebook, if any, which is listed with the rows that it serves.
    Grouped { group_scales: Tensor, codebooks: Vec<(Range<u32>, Option<Tensor>)> },
}

impl StoredRows {
    pub fn floats(values: Tensor) -> Self {
        let rows = values.shape.rows;
        Self { rows, values, packing: None, quantisation: None, block_scales: None, row_scales: None, col_scales: None }
    }

    /// Weights that the file has as floats. With a `quantisation`, the reader quantises them as they arrive, so that
    /// they take less room.
    pub fn from_floats(
        w: &mut GroupBuilder,
        dtype: DType,
        run: &[ModuleRows],
        input_shape: &[u32],
        quantisation: Option<Quantisation>,
        is_quantised_on_device: bool,
    ) -> Self {
        let (rows, cols, published) = (total_rows(run), input_shape.iter().product(), w.published);
        let values = w.reserve(quantisation.map_or(dtype, |wanted| wanted.format.dtype()), rows, cols);
        let row_scales = quantisation.map(|_| w.reserve(F32, 1, rows));
        for (piece, rows) in spans(run) {
            let part = piece.fill(w, values.rows(&rows), "weight", input_shape);
            part.published = published;
            part.is_quantised_on_device = is_quantised_on_device;
            part.quantise_on_load = quantisation.zip(row_scales).map(|(Quantisation { rotation, .. }, scales)| {
                QuantiseOnLoad { cols, rotation, scales_offset_bytes: scales.cols(&rows).offset_bytes }
            });
        }
        Self { quantisation, row_scales, ..Self::floats(values) }
    }

    /// Weights that the file has quantised, which are read as they are.
    pub fn from_quantised(
        w: &mut GroupBuilder,
        stored: StoredQuantisation,
        run: &[ModuleRows],
        input_shape: &[u32],
    ) -> Self {
        let inputs = input_shape.iter().product();
        let this = match stored.format {
            StoredFormat::Plain(format) => Self::from_plain(w, format, run, inputs),
            StoredFormat::Grouped(grouped) => Self::from_grouped(w, grouped, run, inputs),
            StoredFormat::Gguf(block_type) => Self::from_blocks(w, block_type, run, input_shape),
        };
        let col_scales = stored.has_input_scales.then(|| w.vector(&format!("{}.pre_quant_scale", run[0].name), inputs));
        Self { quantisation: Quantisation::of(stored), col_scales, ..this }
    }

    fn from_plain(w: &mut GroupBuilder, format: QuantFormat, run: &[ModuleRows], inputs: u32) -> Self {
        let (rows, is_nvfp4) = (total_rows(run), format == QuantFormat::Nvfp4);
        let values = w.reserve(format.dtype(), rows, inputs);
        let block_scales = is_nvfp4.then(|| w.reserve(F8, rows, inputs / NVFP4_BLOCK_COLS));
        let row_scales = w.reserve(F32, 1, rows);
        fill_rows(w, run, values.as_stored(), "weight");
        if let Some(scales) = block_scales {
            fill_rows(w, run, scales, "weight_scale");
        }
        fill_rows(w, run, row_scales.reshape(rows), if is_nvfp4 { "weight_scale_2" } else { "weight_scale" });
        Self { block_scales, row_scales: Some(row_scales), ..Self::floats(values) }
    }

    fn from_grouped(w: &mut GroupBuilder, grouped: GroupedInt8, run: &[ModuleRows], inputs: u32) -> Self {
        let rows = total_rows(run);
        let values = w.reserve(I8, rows, inputs * grouped.bits / 8);
        let group_scales = w.reserve(grouped.scale_dtype, rows, inputs.div_ceil(grouped.group_cols));
        let row_scales = w.reserve(F32, 1, rows);
        fill_rows(w, run, values, "weight");
        fill_rows(w, run, group_scales, "weight_s_rel");
        fill_rows(w, run, row_scales.reshape(rows), "weight_scale");
        let codebooks = Vec::from_iter(spans(run).map(|(piece, rows)| {
            let name = format!("{}.weight_codebook", piece.name);
            (rows, grouped.has_codebook.then(|| w.vector(&name, CODEBOOK_LEVELS)))
        }));
        let packing = Some(Packing::Grouped { group_scales, codebooks });
        Self { packing, row_scales: Some(row_scales), ..Self::floats(values) }
    }

    /// A piece that does not fill whole blocks gets room here, and is refused when its tensor is located.
    fn from_blocks(w: &mut GroupBuilder, block_type: BlockType, run: &[ModuleRows], input_shape: &[u32]) -> Self {
        let blocks_of =
            |piece: &ModuleRows| blocks_in(block_type, piece.rows.len() as u32, input_shape.iter().product());
        let (values, mut start) = (w.reserve(U8, run.iter().map(blocks_of).sum(), block_type.bytes()), 0);
        for piece in run {
            piece.fill(w, values.rows(&(start..start + blocks_of(piece))), "weight", input_shape);
            start += blocks_of(piece);
        }
        Self { rows: total_rows(run), packing: Some(Packing::Gguf(block_type)), ..Self::floats(values) }
    }

    /// The rows of an embedding table for the `tokens` tokens of the run's prompt number `prompt`.
    pub fn token_rows(
        w: &mut GroupBuilder,
        dtype: DType,
        module: &str,
        shape: [u32; 2],
        [prompt, tokens]: [u32; 2],
    ) -> Self {
        let stored = w.variant.quantised.get(&w.full_name(module)).copied();
        let mut read = |dtype, [rows, cols]: [u32; 2], suffix: &str, stored_cols| {
            let place = w.reserve(dtype, rows, cols);
            w.fill(place, &format!("{module}.{suffix}"), &[shape[0], stored_cols]).rows_of_prompt = Some(prompt);
            place
        };
        if let Some(StoredQuantisation { format: StoredFormat::Gguf(block_type), .. }) = stored {
            let blocks = read(U8, [blocks_in(block_type, tokens, shape[1]), block_type.bytes()], "weight", shape[1]);
            return Self { rows: tokens, packing: Some(Packing::Gguf(block_type)), ..Self::floats(blocks) };
        }
        let quantisation = stored.and_then(Quantisation::of);
        let values =
            read(quantisation.map_or(dtype, |form| form.format.dtype()), [tokens, shape[1]], "weight", shape[1]);
        let row_scales = quantisation.map(|_| read(F32, [tokens, 1], "weight_scale", 1).reshape(1));
        Self { quantisation, row_scales, ..Self::floats(values) }
    }

    /// Writes the weights into `y` as floats.
    pub fn dequantise_into(&self, p: &mut Tracer, y: Tensor) {
        let &Self { values, quantisation, block_scales, row_scales, col_scales, .. } = self;
        let quantised = match self.packing {
            None => values,
            Some(Packing::Grouped { .. }) => self.as_int8(p, "expanded_weight", y.shape.cols),
            Some(Packing::Gguf(block_type)) => {
                let y = Activations::plain(y);
                return p.run(Kernel::DecodeBlocks(DecodeBlocks { blocks: values, block_type, delta: None, y }));
            }
        };
        let rotation = quantisation.map_or(1, |stored| stored.rotation);
        p.run(Kernel::Dequantise(Dequantise { quantised, block_scales, row_scales, col_scales, y, rotation }));
    }

    /// The values of weights whose form is int8. Grouped ones are expanded into a buffer called `name`.
    pub fn as_int8(&self, p: &mut Tracer, name: &'static str, cols: u32) -> Tensor {
        let Some(Packing::Grouped { group_scales, codebooks }) = &self.packing else { return self.values };
        let all = p.buffer(name, I8, self.rows, cols);
        for (rows, codebook) in codebooks {
            let [packed, group_scales, y] = [self.values, *group_scales, all].map(|whole| whole.rows(rows));
            p.run(Kernel::ExpandGroups(ExpandGroups { packed, group_scales, codebook: *codebook, y }));
        }
        all
    }

    pub fn block_type(&self) -> Option<BlockType> {
        if let Some(Packing::Gguf(block_type)) = self.packing { Some(block_type) } else { None }
    }
}

impl Quantisation {
    /// The form that stored weights have once they are unpacked. `None` means floats.
    fn of(stored: StoredQuantisation) -> Option<Self> {
        Some(Self { format: stored.format.matmul_format()?, rotation: stored.rotation })
    }
}

/// Has each piece's rows of one of its module's tensors read into `all`, in the type that the file has.
fn fill_rows(w: &mut GroupBuilder, run: &[ModuleRows], all: Tensor, suffix: &str) {
    for (piece, rows) in spans(run) {
        piece.fill(w, all.rows(&rows), suffix, &[all.shape.cols]).published = all.shape.dtype;
    }
}

fn blocks_in(block_type: BlockType, rows: u32, cols: u32) -> u32 {
    (u64::from(rows) * u64::from(cols)).div_ceil(block_type.values().into()) as u32
}

fn total_rows(run: &[ModuleRows]) -> u32 {
    run.iter().map(|piece| piece.rows.len() as u32).sum()
}

/// Each piece, and the rows that it has in the matrix of the whole `run`.
fn spans<'a>(run: &'a [ModuleRows<'a>]) -> impl Iterator<Item = (&'a ModuleRows<'a>, Range<u32>)> {
    run.iter().map(|piece| (piece, piece.first_output - run[0].first_output..piece.outputs().end - run[0].first_output))
}
