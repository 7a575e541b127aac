//! The weights that a program needs, in groups that arrive and leave together.

use crate::layout::ALIGNMENT_BYTES;
use crate::{Base, Component, DType, MatmulPrecision, Shape, Target, Tensor, Variant};
use std::ops::Range;

/// One tensor of the checkpoint or of a LoRA, and what it becomes in its group.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Part {
    /// Its name in the diffusers layout. The names of a LoRA's factors end in `.down` and `.up`.
    pub name: String,
    pub shape: Vec<u32>,
    /// Its type in the published files, from which `plan` works out sizes without reading a header.
    pub published: DType,
    pub dtype: DType,
    pub offset_bytes: u64,
    pub elements: u64,
    /// An index into the run's LoRAs, if it comes from one.
    pub lora: Option<u32>,
    /// The tensor's rows that go to this place, if not all of them do.
    pub rows: Option<Range<u32>>,
    /// For an embedding table: the index of a prompt. Only the rows of that prompt's tokens are read, in their order.
    pub rows_of_prompt: Option<u32>,
    /// How its rows are quantised as they arrive, if they are.
    pub quantise_on_load: Option<QuantiseOnLoad>,
    /// Whether it arrives as bf16 and is quantised later. The file may then have it in any type of floats.
    pub is_quantised_on_device: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QuantiseOnLoad {
    pub cols: u32,
    pub rotation: u32,
    /// Where the first row's scale goes, within the group.
    pub scales_offset_bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Group {
    pub component: Component,
    pub parts: Vec<Part>,
    pub bytes: u64,
    /// Which half of a DiT layer it is, and so which of the ring's slots it takes. Such a layer streams as two groups,
    /// its attention and its MLP, so that the ring is one layer long and not two.
    pub half: Option<usize>,
    /// The ranges of its bytes that are not read from a file, but computed from those that are.
    pub converted: Vec<Range<u64>>,
}

impl Group {
    pub fn loaded_bytes(&self) -> u64 {
        self.bytes - self.converted.iter().map(|range| range.end - range.start).sum::<u64>()
    }
}

/// A declared group, and the model's view of it.
pub(crate) struct Declared<T> {
    pub group: u32,
    pub tensors: T,
}

/// Lays out one group. Names are relative to its prefix.
pub(crate) struct GroupBuilder<'a> {
    index: u32,
    prefix: String,
    group: Group,
    pub variant: &'a Variant,
    pub target: Target,
    /// The type in the published files. This and `matmuls` apply to the tensors that are declared after they are set.
    pub published: DType,
    pub matmuls: MatmulPrecision,
}

impl<'a> GroupBuilder<'a> {
    pub fn new(index: u32, component: Component, prefix: String, variant: &'a Variant, target: Target) -> Self {
        let published = match component {
            Component::TextEncoder | Component::Transformer | Component::TransformerRef => DType::Bf16,
            Component::VideoVae | Component::AudioVae | Component::Decoder => DType::F32,
            Component::LightDecoder => DType::F16,
            Component::Upscaler => DType::Bf16,
        };
        let group = Group { component, parts: Vec::new(), bytes: 0, half: None, converted: Vec::new() };
        Self { index, prefix, group, variant, target, published, matmuls: MatmulPrecision::Exact }
    }

    pub fn finish(self) -> Group {
        self.group
    }

    pub fn full_name(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    /// A tensor of any rank, as a matrix with a row for each index of its first axis.
    pub fn matrix(&mut self, dtype: DType, name: &str, shape: &[u32]) -> Tensor {
        let tensor = self.reserve(dtype, shape[0], shape[1..].iter().product());
        self.fill(tensor, name, shape);
        tensor
    }

    /// Vectors are small, so they are always f32.
    pub fn vector(&mut self, name: &str, len: u32) -> Tensor {
        self.vectors(&[name], len)
    }

    /// Several vectors as one matrix, with a row for each name.
    pub fn vectors(&mut self, names: &[impl AsRef<str>], len: u32) -> Tensor {
        let tensor = self.reserve(DType::F32, names.len() as u32, len);
        for (row, name) in (0..).zip(names) {
            self.fill(tensor.row(row), name.as_ref(), &[len]);
        }
        tensor
    }

    /// Room for a matrix, which [`Self::fill`] must then cover.
    pub fn reserve(&mut self, dtype: DType, rows: u32, cols: u32) -> Tensor {
        let (offset_bytes, shape) =
            (self.group.bytes.next_multiple_of(ALIGNMENT_BYTES), Shape::dense(dtype, rows, cols));
        self.group.bytes = offset_bytes + shape.extent_bytes();
        Tensor { base: Base::Group(self.index), offset_bytes, shape }
    }

    /// Room for a matrix that the device computes from the group's other tensors, once for each load.
    pub fn reserve_converted(&mut self, dtype: DType, rows: u32, cols: u32) -> Tensor {
        let tensor = self.reserve(dtype, rows, cols);
        self.group.converted.push(tensor.offset_bytes..self.group.bytes);
        tensor
    }

    /// Records that the checkpoint's tensor `name`, of the given `shape`, is to be read into `place`.
    pub fn fill(&mut self, place: Tensor, name: &str, shape: &[u32]) -> &mut Part {
        assert!(place.shape.is_dense());
        let (dtype, index) = (place.shape.dtype, self.group.parts.len());
        self.group.parts.push(Part {
            name: self.full_name(name),
            shape: shape.into(),
            published: if dtype.bits() <= 8 { dtype } else { self.published },
            dtype,
            offset_bytes: place.offset_bytes,
            elements: place.shape.elements(),
            lora: None,
            rows: None,
            rows_of_prompt: None,
            quantise_on_load: None,
            is_quantised_on_device: false,
        });
        &mut self.group.parts[index]
    }
}
