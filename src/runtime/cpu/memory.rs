//! The one place where offsets into the host arena become references.
//!
//! Bounds, types, and the disjointness of one kernel's operands are checked here. One thing is not: that the reader
//! writes only to bytes which no op is using. The verifier guarantees that, together with `Acquire` and `Release`.

use super::simd::Lanes;
use crate::runtime::backend::View;
use bytemuck::Pod;
use h3run_plan::{Access, DType, Kernel};
use memmap2::{Advice, MmapMut, MmapRaw};
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};
use std::{io, slice};

/// The size of each thread's scratch in the workspace.
pub const SCRATCH_LANES: usize = (1 << 20) / size_of::<Lanes>();
const SCRATCH_BYTES: u64 = (SCRATCH_LANES * size_of::<Lanes>()) as u64;
const OPERANDS_MAX: usize = 16;

pub struct Arena {
    map: Arc<MmapRaw>,
    workspace_bytes: Range<u64>,
    /// A lock for each thread's part of the workspace.
    locks: Vec<Mutex<()>>,
}

/// Asks for huge pages, because Linux splits a direct read into small pages into many more requests.
pub fn map_pages(bytes: usize) -> io::Result<MmapMut> {
    let map = MmapMut::map_anon(bytes)?;
    _ = map.advise(Advice::HugePage);
    Ok(map)
}

fn start_of(map: &MmapRaw, range: &Range<u64>) -> *mut u8 {
    assert!(range.start <= range.end && range.end <= map.len() as u64, "{range:?} is outside the arena");
    map.as_mut_ptr().wrapping_add(range.start as usize)
}

impl Arena {
    pub fn new(bytes: u64, workspace_bytes: Range<u64>) -> io::Result<Self> {
        let map = map_pages(bytes as usize)?;
        let locks =
            (0..(workspace_bytes.end - workspace_bytes.start) / SCRATCH_BYTES).map(|_| Mutex::new(())).collect();
        Ok(Self { map: Arc::new(map.into()), workspace_bytes, locks })
    }

    pub fn threads_max(&self) -> usize {
        self.locks.len()
    }

    pub fn writer(&self) -> ArenaWriter {
        ArenaWriter(self.map.clone())
    }

    pub fn bytes(&mut self, range: Range<u64>) -> &mut [u8] {
        // SAFETY: the range is inside the mapping, and `&mut self` excludes every operand.
        unsafe { slice::from_raw_parts_mut(start_of(&self.map, &range), (range.end - range.start) as usize) }
    }

    /// Borrows a kernel's operands and its scratch from the arena. Panics if an output overlaps anything else.
    pub fn lend(&mut self, kernel: &Kernel<View>) -> (Kernel<Matrix<'_>>, Workspace<'_>) {
        let mut lent = heapless::Vec::<_, OPERANDS_MAX>::from([(self.workspace_bytes.clone(), true)]);
        let kernel = kernel.map(|&View { offset_bytes, shape }, access| {
            let (span, writable) = (offset_bytes..offset_bytes + shape.extent_bytes(), access != Access::Read);
            let clashes = |(other, other_writable): &(Range<u64>, bool)| {
                (writable || *other_writable) && span.start < other.end && other.start < span.end
            };
            assert!(!lent.iter().any(clashes), "an output overlaps another operand");
            assert!(!writable || shape.rows == 1 || shape.stride >= shape.cols, "an output's rows overlap");
            assert!(lent.push((span.clone(), writable)).is_ok(), "too many operands");
            let (rows, cols, stride) = (shape.rows as usize, shape.cols as usize, shape.stride as usize);
            Matrix {
                start: start_of(&self.map, &span),
                rows,
                cols,
                stride,
                dtype: shape.dtype,
                writable,
                arena: PhantomData,
            }
        });
        (kernel, Workspace(self))
    }
}

pub struct ArenaWriter(Arc<MmapRaw>);

impl ArenaWriter {
    pub fn write(&self, offset_bytes: u64, bytes: &[u8]) {
        let start = start_of(&self.0, &(offset_bytes..offset_bytes + bytes.len() as u64));
        // SAFETY: the range is inside the mapping. The reader writes a slot only between its release and its next
        // acquisition, and gives each of its threads different bytes.
        unsafe { start.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) }
    }
}

pub struct Workspace<'a>(&'a Arena);

impl Workspace<'_> {
    /// Lends this thread's scratch, with stale contents. `work` must not call rayon, which could run another
    /// task on this thread while the scratch is locked.
    pub fn with_scratch(&self, work: impl FnOnce(&mut [Lanes])) {
        let Arena { map, workspace_bytes, locks } = self.0;
        let thread = rayon::current_thread_index().unwrap_or(0) % locks.len();
        let _exclusive = locks[thread].lock().unwrap_or_else(PoisonError::into_inner);
        let offset = workspace_bytes.start + thread as u64 * SCRATCH_BYTES;
        // SAFETY: the range is inside the mapping, `lend` keeps operands off it, and the lock excludes other threads.
        let bytes = unsafe {
            slice::from_raw_parts_mut(start_of(map, &(offset..offset + SCRATCH_BYTES)), SCRATCH_BYTES as usize)
        };
        work(bytemuck::cast_slice_mut(bytes));
    }
}

/// A strided matrix that is borrowed from the arena: shared if it is an input, and exclusive if it is writable.
pub struct Matrix<'a> {
    start: *mut u8,
    rows: usize,
    cols: usize,
    stride: usize,
    dtype: DType,
    writable: bool,
    arena: PhantomData<&'a ()>,
}

// SAFETY: a matrix is a borrow of plain numbers, which can be changed only through `&mut`, like a slice's.
unsafe impl Send for Matrix<'_> {}
// SAFETY: as above.
unsafe impl Sync for Matrix<'_> {}

impl<'a> Matrix<'a> {
    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn cols(&self) -> usize {
        self.cols
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn row(&self, row: usize) -> &[f32] {
        self.row_of(row)
    }

    pub fn row_of<T: Pod>(&self, row: usize) -> &[T] {
        // SAFETY: `row_start` checked the row and the type, and nothing else may write these elements.
        unsafe { slice::from_raw_parts(self.row_start(row), self.stored(self.cols)) }
    }

    /// All of an f32 input, with the gaps between its rows, and the number of elements from one row to the next.
    pub fn with_gaps(&self) -> (&[f32], usize) {
        assert!(!self.writable);
        // SAFETY: `row_start` checked the type, and `lend` keeps outputs off all of an input's span.
        (unsafe { slice::from_raw_parts(self.row_start(0), (self.rows - 1) * self.stride + self.cols) }, self.stride)
    }

    pub fn row_mut<T: Pod>(&mut self, row: usize) -> &mut [T] {
        assert!(self.writable);
        // SAFETY: `row_start` checked the row and the type, and no other matrix has these elements.
        unsafe { slice::from_raw_parts_mut(self.row_start(row), self.stored(self.cols)) }
    }

    #[inline]
    fn row_start<T>(&self, row: usize) -> *mut T {
        let is_stored_type = size_of::<T>() as u64 == self.dtype.bits().div_ceil(8);
        assert!(row < self.rows && is_stored_type && self.start.cast::<T>().is_aligned());
        self.start.cast::<T>().wrapping_add(row * self.stored(self.stride))
    }

    /// The length of the slice that holds `count` values. 4-bit values are read as bytes, two to each.
    #[inline]
    fn stored(&self, count: usize) -> usize {
        if self.dtype == DType::F4 { count / 2 } else { count }
    }

    pub fn reborrow(&mut self) -> Matrix<'_> {
        Matrix { arena: PhantomData, ..*self }
    }

    fn split_rows(self, at: usize) -> (Self, Self) {
        assert!(at <= self.rows);
        let start = self.start.wrapping_add(at * self.dtype.bytes_of(self.stride as u64) as usize);
        (Self { rows: at, ..self }, Self { start, rows: self.rows - at, ..self })
    }

    pub fn split_cols(self, at: usize) -> (Self, Self) {
        assert!(at <= self.cols);
        let start = self.start.wrapping_add(self.dtype.bytes_of(at as u64) as usize);
        (Self { cols: at, ..self }, Self { start, cols: self.cols - at, ..self })
    }

    /// Visits tiles of at most `[rows, cols]` in parallel, each with its first row and column.
    pub fn for_each_tile(self, size: [usize; 2], visit: impl Fn([usize; 2], Matrix<'a>) + Sync) {
        self.fork([0, 0], size, &visit);
    }

    /// Visits every row in parallel.
    pub fn for_each_row<T: Pod>(self, visit: impl Fn(usize, &mut [T]) + Sync) {
        const ELEMENTS_PER_TASK: usize = 1 << 14;
        let size = [ELEMENTS_PER_TASK.div_ceil(self.cols), self.cols];
        self.for_each_tile(size, |[first, _], mut tile| {
            (0..tile.rows).for_each(|row| visit(first + row, tile.row_mut(row)));
        });
    }

    /// Visits the tiles in parallel, by halving. `rayon::join` is the only way of starting parallel work in rayon that
    /// does not allocate.
    fn fork(self, [row, col]: [usize; 2], size: [usize; 2], visit: &(impl Fn([usize; 2], Matrix<'a>) + Sync)) {
        let half = |count: usize, size: usize| count.div_ceil(size) / 2 * size;
        let ((first, second), corner) = match (half(self.rows, size[0]), half(self.cols, size[1])) {
            (0, 0) => return visit([row, col], self),
            (rows, 0) => (self.split_rows(rows), [row + rows, col]),
            (_, cols) => (self.split_cols(cols), [row, col + cols]),
        };
        rayon::join(|| first.fork([row, col], size, visit), || second.fork(corner, size, visit));
    }
}
