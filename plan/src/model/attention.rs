//! Attention over rows of `[q; k; v]`, by the method that the run asks for.

use crate::trace::Tracer;
use crate::{Attention, Heads, Request, Tensor};

#[derive(Clone, Copy)]
pub enum Method {
    Exact {
        causal: bool,
        /// Attention stays within runs of this many rows.
        sequence_rows: u32,
    },
}

/// FastH3's attention between whole tiles. The layer adds it to each row, times that row's gate.
#[derive(Clone, Copy)]
pub struct Coarse {
    /// A row for each tile, as wide as q.
    pub values: Tensor,
    /// One column.
    pub tile_of_row: Tensor,
}

impl Method {
    /// For the DiT's blocks. Any tables that it needs are uploaded once, for all passes.
    pub fn for_dit(_p: &mut Tracer, request: &Request) -> Self {
        Self::Exact { causal: false, sequence_rows: request.rows() }
    }

    /// The result replaces q.
    pub fn attend(self, p: &mut Tracer, qkv: Tensor, heads: Heads) -> Option<Coarse> {
        let Self::Exact { causal, sequence_rows } = self;
        p.run(Attention { qkv, heads, sequences: qkv.shape.rows / sequence_rows, causal }.into());
        None
    }
}
