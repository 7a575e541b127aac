//! Tensors are strided matrices: views into a value or into a group of weights.

use std::ops::Range;

/// The type of a tensor's elements. The numbers are shared with `kernels/common.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum DType {
    F32 = 0,
    Bf16 = 1,
    F16 = 2,
    I32 = 3,
    U8 = 4,
    I8 = 5,
    /// e4m3, which has no infinity.
    F8 = 6,
    /// e2m1, two to a byte.
    F4 = 7,
}

impl DType {
    pub const fn bits(self) -> u64 {
        match self {
            Self::F32 | Self::I32 => 32,
            Self::Bf16 | Self::F16 => 16,
            Self::U8 | Self::I8 | Self::F8 => 8,
            Self::F4 => 4,
        }
    }

    /// The size of one value, for a type that is no narrower than a byte.
    pub const fn bytes(self) -> u64 {
        self.bytes_of(1)
    }

    /// The size of `elements` values, which must fill whole bytes.
    pub const fn bytes_of(self, elements: u64) -> u64 {
        let bits = elements * self.bits();
        assert!(bits.is_multiple_of(8), "a view of 4-bit values must start and end on a whole byte");
        bits / 8
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    pub dtype: DType,
    pub rows: u32,
    pub cols: u32,
    /// Elements from one row to the next.
    pub stride: u32,
}

impl Shape {
    pub const fn dense(dtype: DType, rows: u32, cols: u32) -> Self {
        Self { dtype, rows, cols, stride: cols }
    }

    pub const fn is_dense(self) -> bool {
        self.rows == 1 || self.stride == self.cols
    }

    pub const fn elements(self) -> u64 {
        self.rows as u64 * self.cols as u64
    }

    /// The bytes from the first element to the end of the last.
    pub const fn extent_bytes(self) -> u64 {
        self.dtype.bytes_of((self.rows as u64 - 1) * self.stride as u64 + self.cols as u64)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Base {
    /// An index into [`Program::values`](crate::Program::values).
    Value(u32),
    /// An index into [`Program::groups`](crate::Program::groups).
    Group(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tensor {
    pub base: Base,
    pub offset_bytes: u64,
    pub shape: Shape,
}

impl Tensor {
    pub(crate) fn rows(self, rows: &Range<u32>) -> Self {
        assert!(rows.start < rows.end && rows.end <= self.shape.rows, "rows {rows:?} of {self:?}");
        let skipped = u64::from(rows.start) * u64::from(self.shape.stride);
        self.view(skipped, Shape { rows: rows.end - rows.start, ..self.shape })
    }

    pub(crate) fn cols(self, cols: &Range<u32>) -> Self {
        assert!(cols.start < cols.end && cols.end <= self.shape.cols, "columns {cols:?} of {self:?}");
        self.view(cols.start.into(), Shape { cols: cols.end - cols.start, ..self.shape })
    }

    /// One of the equal blocks of `count` rows.
    pub(crate) fn row_block(self, index: u32, count: u32) -> Self {
        self.rows(&(index * count..(index + 1) * count))
    }

    pub(crate) fn row(self, index: u32) -> Self {
        self.row_block(index, 1)
    }

    /// One of the equal blocks of `count` columns.
    pub(crate) fn col_block(self, index: u32, count: u32) -> Self {
        self.cols(&(index * count..(index + 1) * count))
    }

    pub(crate) fn split_cols<const N: usize>(self) -> [Self; N] {
        std::array::from_fn(|index| self.col_block(index as u32, self.shape.cols / N as u32))
    }

    /// The same elements in `rows` rows.
    pub(crate) fn reshape(self, rows: u32) -> Self {
        let cols = self.shape.elements() / u64::from(rows);
        let shape = Shape::dense(self.shape.dtype, rows, cols as u32);
        assert!(self.shape.is_dense() && shape.elements() == self.shape.elements(), "{self:?} in {rows} rows");
        Self { shape, ..self }
    }

    /// 4-bit values as the bytes that hold them, which is how files store them. Other tensors are returned unchanged.
    pub(crate) fn as_stored(self) -> Self {
        let Shape { dtype: DType::F4, rows, cols, stride } = self.shape else { return self };
        Self { shape: Shape { dtype: DType::U8, rows, cols: cols / 2, stride: stride / 2 }, ..self }
    }

    /// A single row, read as if it were repeated.
    pub(crate) fn broadcast(self, rows: u32) -> Self {
        assert_eq!(self.shape.rows, 1);
        Self { shape: Shape { rows, stride: 0, ..self.shape }, ..self }
    }

    fn view(self, skipped_elements: u64, shape: Shape) -> Self {
        Self { base: self.base, offset_bytes: self.offset_bytes + shape.dtype.bytes_of(skipped_elements), shape }
    }
}

/// `0..count` in runs of at most `size`.
pub(crate) fn chunks(count: u32, size: u32) -> impl Iterator<Item = Range<u32>> {
    (0..count).step_by(size as usize).map(move |start| start..count.min(start + size))
}
