//! The pieces of a checkpoint's modules from which one linear layer is stacked.

use crate::weights::GroupBuilder;
use crate::{Part, StoredQuantisation, Tensor};
use std::ops::Range;

/// Neighbouring rows of one linear module of the checkpoint, and their place among a layer's outputs.
#[derive(Clone)]
pub struct ModuleRows<'a> {
    pub name: &'a str,
    /// The rows that the whole module has.
    pub module_rows: u32,
    pub rows: Range<u32>,
    pub first_output: u32,
    pub stored: Option<StoredQuantisation>,
}

impl ModuleRows<'_> {
    pub fn outputs(&self) -> Range<u32> {
        self.first_output..self.first_output + self.rows.len() as u32
    }

    /// Has these rows of one of the module's tensors read into `place`. `row_shape` is its shape after the first axis.
    pub fn fill<'w>(&self, w: &'w mut GroupBuilder, place: Tensor, suffix: &str, row_shape: &[u32]) -> &'w mut Part {
        let part = w.fill(place, &format!("{}.{suffix}", self.name), &[&[self.module_rows], row_shape].concat());
        part.rows = Some(self.rows.clone()).filter(|rows| *rows != (0..self.module_rows));
        part
    }
}
