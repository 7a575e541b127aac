//! Dense, sparse, windowed and 8-bit attention. These are the references for `kernels/attention*.cu`.

mod exact;
mod quantised;
mod sol;
mod tiles;
pub mod windows;

use super::memory::{Matrix, Workspace};
use h3run_plan::AttentionKernel;

pub fn run(kernel: AttentionKernel<Matrix>, workspace: &Workspace) {
    match kernel {
        AttentionKernel::Exact(k) => exact::dense(k, workspace),
        AttentionKernel::TileMeans(k) => tiles::means(k),
        AttentionKernel::SelectTiles(k) => tiles::select(k, workspace),
        AttentionKernel::SplitTiles(k) => tiles::split(k),
        AttentionKernel::ColumnMoments(k) => sol::column_moments(k),
        AttentionKernel::RouteTiles(k) => sol::route(k),
        AttentionKernel::Sparse(k) => exact::sparse(k, workspace),
        AttentionKernel::QuantiseTiles(k) => quantised::quantise(k, workspace),
        AttentionKernel::Quantised(k) => quantised::attend(k),
    }
}
