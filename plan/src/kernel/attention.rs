//! Attention, and the steps that prepare its faster forms.

use super::Access;

#[derive(Clone, Copy, Debug)]
pub struct Heads {
    pub query: u32,
    pub key_value: u32,
    pub size: u32,
}

#[derive(Clone, Debug)]
pub enum AttentionKernel<T> {
    Exact(Attention<T>),
}

/// Softmax attention within each of `sequences` equal runs of rows of `[q; k; v]`. The result replaces q.
#[derive(Clone, Debug)]
pub struct Attention<T> {
    pub qkv: T,
    pub heads: Heads,
    pub sequences: u32,
    pub causal: bool,
}

impl<T> AttentionKernel<T> {
    pub(super) fn map<U>(&self, convert: &mut impl FnMut(&T, Access) -> U) -> AttentionKernel<U> {
        use Access::Update;
        match self {
            Self::Exact(k) => {
                AttentionKernel::Exact(mapped!(convert, Attention, k: qkv: Update;; heads, sequences, causal))
            }
        }
    }
}

impl<T> From<Attention<T>> for super::Kernel<T> {
    fn from(attention: Attention<T>) -> Self {
        Self::Attention(AttentionKernel::Exact(attention))
    }
}
