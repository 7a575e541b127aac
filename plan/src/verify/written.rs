//! Which bytes of a value have been written.
//!
//! A dense write is a run of bytes. A strided write, such as one group of heads within the rows of `[q; k; v]`, is a
//! rectangle. Rectangles that share an edge are merged, and one that grows as wide as its rows becomes a run. So the
//! work does not depend on the number of rows. A read that this cannot show to be covered is refused.

use crate::{Shape, Tensor};
use std::ops::Range;

#[derive(Clone, Default)]
pub struct Written {
    /// Ranges of bytes, in order, with a gap between each and the next.
    runs: Vec<Range<u64>>,
    rectangles: Vec<Rectangle>,
}

/// A part of a value, when the value is seen as rows of `stride_bytes`.
#[derive(Clone)]
struct Rectangle {
    stride_bytes: u64,
    rows: Range<u64>,
    cols_bytes: Range<u64>,
}

impl Written {
    pub fn clear(&mut self) {
        self.runs.clear();
        self.rectangles.clear();
    }

    pub fn add(&mut self, tensor: Tensor) {
        if tensor.shape.is_dense() {
            self.add_run(span_bytes(tensor));
        }
        // A single row is dense, but it may also be the last row of a rectangle.
        if tensor.shape.stride > tensor.shape.cols
            && let Some(rectangle) = Rectangle::of(tensor)
        {
            self.add_rectangle(rectangle);
        }
    }

    pub fn covers(&self, tensor: Tensor) -> bool {
        // A view of every nth row is covered if the rows between them are covered too.
        let with_rows_between = |written: &Rectangle| {
            let Shape { dtype, rows, stride, .. } = tensor.shape;
            let step = (dtype.bytes_of(stride.into()) / written.stride_bytes) as u32;
            let shape = Shape { rows: (rows - 1) * step + 1, stride: stride.checked_div(step)?, ..tensor.shape };
            (step > 1 && stride.is_multiple_of(step)).then_some(Tensor { shape, ..tensor })
        };
        self.has_run(span_bytes(tensor))
            || self.covers_rectangle(tensor)
            || self.rectangles.iter().filter_map(with_rows_between).any(|whole| self.covers_rectangle(whole))
    }

    fn covers_rectangle(&self, tensor: Tensor) -> bool {
        let Some(read) = Rectangle::of(tensor) else { return false };
        let comparable = self.rectangles.iter().filter(|written| written.stride_bytes == read.stride_bytes);
        let rest = comparable
            .fold(vec![read.clone()], |rest, written| rest.iter().flat_map(|part| part.without(written)).collect());
        rest.iter().all(|part| self.has_run(part.span_bytes()))
    }

    fn has_run(&self, span: Range<u64>) -> bool {
        self.runs.iter().any(|run| run.start <= span.start && span.end <= run.end)
    }

    fn add_run(&mut self, span: Range<u64>) {
        let runs = &mut self.runs;
        let touching =
            runs.partition_point(|run| run.end < span.start)..runs.partition_point(|run| run.start <= span.end);
        let merged = runs.drain(touching.clone()).fold(span, |a, b| hull(&a, &b));
        runs.insert(touching.start, merged);
    }

    fn add_rectangle(&mut self, mut new: Rectangle) {
        while let Some(index) = self.rectangles.iter().position(|old| old.merges_with(&new)) {
            let old = self.rectangles.swap_remove(index);
            (new.rows, new.cols_bytes) = (hull(&old.rows, &new.rows), hull(&old.cols_bytes, &new.cols_bytes));
        }
        if new.cols_bytes == (0..new.stride_bytes) {
            self.add_run(new.span_bytes());
        }
        self.rectangles.push(new);
    }
}

impl Rectangle {
    /// The rectangle of a view, or `None` if its rows repeat or straddle the value's rows.
    fn of(Tensor { offset_bytes, shape, .. }: Tensor) -> Option<Self> {
        let [stride_bytes, width_bytes] = [shape.stride, shape.cols].map(|count| shape.dtype.bytes_of(count.into()));
        let (row, col_bytes) = (offset_bytes.checked_div(stride_bytes)?, offset_bytes % stride_bytes);
        let (rows, cols_bytes) = (row..row + u64::from(shape.rows), col_bytes..col_bytes + width_bytes);
        (cols_bytes.end <= stride_bytes).then_some(Self { stride_bytes, rows, cols_bytes })
    }

    /// The range from its first byte to its last, with the gaps between its rows.
    fn span_bytes(&self) -> Range<u64> {
        let Self { stride_bytes, rows, cols_bytes } = self;
        rows.start * stride_bytes + cols_bytes.start..(rows.end - 1) * stride_bytes + cols_bytes.end
    }

    /// Whether the two together are a rectangle.
    fn merges_with(&self, other: &Self) -> bool {
        let touch = |a: &Range<u64>, b: &Range<u64>| a.start <= b.end && b.start <= a.end;
        let side_by_side = self.rows == other.rows && touch(&self.cols_bytes, &other.cols_bytes);
        let stacked = self.cols_bytes == other.cols_bytes && touch(&self.rows, &other.rows);
        self.stride_bytes == other.stride_bytes && (side_by_side || stacked)
    }

    /// The parts above, below, to the left and to the right of `other`.
    fn without(&self, other: &Self) -> impl Iterator<Item = Self> + use<> {
        let [above, level, below] = split(&self.rows, &other.rows);
        let [left, _, right] = split(&self.cols_bytes, &other.cols_bytes);
        let (stride_bytes, all) = (self.stride_bytes, &self.cols_bytes);
        let parts = [(above, all.clone()), (below, all.clone()), (level.clone(), left), (level, right)];
        let parts = parts.into_iter().filter(|(rows, cols_bytes)| !rows.is_empty() && !cols_bytes.is_empty());
        parts.map(move |(rows, cols_bytes)| Self { stride_bytes, rows, cols_bytes })
    }
}

fn span_bytes(tensor: Tensor) -> Range<u64> {
    tensor.offset_bytes..tensor.offset_bytes + tensor.shape.extent_bytes()
}

fn hull(a: &Range<u64>, b: &Range<u64>) -> Range<u64> {
    a.start.min(b.start)..a.end.max(b.end)
}

/// The parts of `whole` that lie before, within and after `by`.
fn split(whole: &Range<u64>, by: &Range<u64>) -> [Range<u64>; 3] {
    let [start, end] = [by.start, by.end].map(|edge| edge.clamp(whole.start, whole.end));
    [whole.start..start, start..end, end..whole.end]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tensor::chunks;
    use crate::{Base, DType};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    const SIDE: u32 = 5;
    const VALUE: Tensor =
        Tensor { base: Base::Value(0), offset_bytes: 0, shape: Shape::dense(DType::Bf16, SIDE, SIDE) };

    fn range() -> impl Strategy<Value = Range<u32>> {
        (0..SIDE, 0..SIDE).prop_map(|(a, b)| a.min(b)..a.max(b) + 1)
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 3000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_read_is_covered_exactly_when_each_element_was_written(
            writes in prop::collection::vec((range(), range()), 0..10),
            (rows, cols) in (range(), range()),
        ) {
            let mut written = Written::default();
            writes.iter().for_each(|(rows, cols)| written.add(VALUE.rows(rows).cols(cols)));
            let has = |row, col| writes.iter().any(|(rows, cols)| rows.contains(&row) && cols.contains(&col));
            let expected = rows.clone().all(|row| cols.clone().all(|col| has(row, col)));
            prop_assert_eq!(written.covers(VALUE.rows(&rows).cols(&cols)), expected);
        }
    }

    #[test]
    fn every_second_row_is_covered_only_in_the_columns_and_rows_that_were_written() {
        let mut written = Written::default();
        written.add(VALUE.rows(&(0..4)).cols(&(0..3)));
        let every_second = |rows, cols| {
            let all = VALUE.cols(&cols);
            Tensor { shape: Shape { rows, stride: 2 * SIDE, ..all.shape }, ..all }
        };
        assert!(written.covers(every_second(2, 1..3)));
        assert!(!written.covers(every_second(2, 1..4)) && !written.covers(every_second(3, 1..3)));
    }

    #[test]
    fn groups_of_columns_in_chunks_of_rows_add_up_to_the_whole() {
        let mut written = Written::default();
        for cols in chunks(SIDE, 2) {
            assert!(!written.covers(VALUE.reshape(1)));
            chunks(SIDE, 2).for_each(|rows| written.add(VALUE.rows(&rows).cols(&cols)));
            assert!(written.covers(VALUE.cols(&(0..cols.end))) && written.rectangles.len() == 1);
        }
        assert!(written.covers(VALUE.reshape(1)));
    }
}
