//! The weights that a program needs, in groups that arrive and leave together.

use crate::layout::ALIGNMENT_BYTES;
use crate::{Base, DType, Shape, Tensor};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Component {
    TextEncoder,
    Transformer,
    TransformerRef,
    VideoVae,
    AudioVae,
}

/// One tensor of the checkpoint, and what it becomes in its group.
#[derive(Clone, Debug)]
pub struct Part {
    /// Its name in the diffusers layout.
    pub name: String,
    pub shape: Vec<u32>,
    /// Its type in the official release.
    pub published: DType,
    pub dtype: DType,
    pub offset_bytes: u64,
    pub elements: u64,
    /// Only the rows that the prompt's tokens name are read, in the prompt's order.
    pub by_token: bool,
}

#[derive(Clone, Debug)]
pub struct Group {
    pub component: Component,
    pub parts: Vec<Part>,
    pub bytes: u64,
}

impl Group {
    /// What reading it takes from the official release.
    pub fn published_bytes(&self) -> u64 {
        self.parts.iter().map(|part| part.elements * part.published.bytes()).sum()
    }
}

/// A declared group, and the model's view of it.
pub(crate) struct Weights<T> {
    pub group: u32,
    pub tensors: T,
}

/// Lays out one group. Names are relative to its prefix.
pub(crate) struct GroupBuilder {
    index: u32,
    prefix: String,
    group: Group,
    pub published: DType,
}

impl GroupBuilder {
    pub fn new(index: u32, component: Component, prefix: String) -> Self {
        let published = match component {
            Component::TextEncoder | Component::Transformer | Component::TransformerRef => DType::Bf16,
            Component::VideoVae | Component::AudioVae => DType::F32,
        };
        Self { index, prefix, group: Group { component, parts: Vec::new(), bytes: 0 }, published }
    }

    pub fn finish(self) -> Group {
        self.group
    }

    /// A tensor of any rank, as a matrix with a row for each index of its first axis.
    pub fn matrix(&mut self, dtype: DType, name: &str, shape: &[u32]) -> Tensor {
        let tensor = self.start(Shape::dense(dtype, shape[0], shape[1..].iter().product()));
        self.push(dtype, name, shape, tensor.shape.elements());
        tensor
    }

    /// Several matrices of `cols` columns, one below the other, so that one product serves them all.
    pub fn stacked(&mut self, dtype: DType, parts: &[(&str, u32)], cols: u32) -> Tensor {
        let tensor = self.start(Shape::dense(dtype, parts.iter().map(|part| part.1).sum(), cols));
        for &(name, rows) in parts {
            self.push(dtype, name, &[rows, cols], u64::from(rows) * u64::from(cols));
        }
        tensor
    }

    /// Vectors are small, so they are always f32.
    pub fn vector(&mut self, name: &str, len: u32) -> Tensor {
        self.vectors(&[name], len)
    }

    /// A row for each name.
    pub fn vectors(&mut self, names: &[&str], len: u32) -> Tensor {
        let tensor = self.start(Shape::dense(DType::F32, names.len() as u32, len));
        for name in names {
            self.push(DType::F32, name, &[len], len.into());
        }
        tensor
    }

    /// The rows of an embedding table that a prompt of `tokens` uses.
    pub fn token_rows(&mut self, dtype: DType, name: &str, shape: [u32; 2], tokens: u32) -> Tensor {
        let tensor = self.start(Shape::dense(dtype, tokens, shape[1]));
        self.push(dtype, name, &shape, tensor.shape.elements()).by_token = true;
        tensor
    }

    fn start(&mut self, shape: Shape) -> Tensor {
        self.group.bytes = self.group.bytes.next_multiple_of(ALIGNMENT_BYTES);
        Tensor { base: Base::Group(self.index), offset_bytes: self.group.bytes, shape }
    }

    fn push(&mut self, dtype: DType, name: &str, shape: &[u32], elements: u64) -> &mut Part {
        let (name, offset_bytes) = (format!("{}{name}", self.prefix), self.group.bytes);
        let (shape, published, index) = (shape.to_vec(), self.published, self.group.parts.len());
        self.group.bytes += elements * dtype.bytes();
        self.group.parts.push(Part { name, shape, published, dtype, offset_bytes, elements, by_token: false });
        &mut self.group.parts[index]
    }
}
