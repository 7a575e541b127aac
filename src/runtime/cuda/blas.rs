//! Matmuls through cuBLASLt, with their descriptors made beforehand and their workspace in the arena.
//!
//! One algorithm serves every row count of a matmul, and it never uses split-K. So a row's result does not depend on
//! which chunk the row is in, or on which rank has it. Floats always get the heuristic's first choice, since choosing
//! by timing would let rounding differ between runs. Integer sums are exact, so an int8 matmul may ask for a later
//! candidate.

use super::arguments::Operand;
use super::driver::DeviceSpan;
use super::int8_method::LIBRARY_CANDIDATES;
use super::loader::{self, Loaded, Version, functions};
use crate::error::{Error, Result};
use crate::events::{RuntimeEvent, emit};
use cudarc::cublaslt::sys::{
    cublasComputeType_t as ComputeType, cublasLtHandle_t as Handle, cublasLtMatmulAlgo_t as Algorithm,
    cublasLtMatmulDesc_t as Operation, cublasLtMatmulDescAttributes_t as OperationAttribute,
    cublasLtMatmulHeuristicResult_t as Heuristic, cublasLtMatmulMatrixScale_t as ScaleMode,
    cublasLtMatmulPreference_t as Preference, cublasLtMatmulPreferenceAttributes_t as PreferenceAttribute,
    cublasLtMatrixLayout_t as Layout, cublasLtReductionScheme_t as ReductionScheme, cublasStatus_t as Status,
    cudaDataType as DataType,
};
use cudarc::driver::CudaStream;
use h3run_plan::{DType, Matmul, Shape};
use std::collections::{HashMap, HashSet};
use std::ffi::{c_int, c_void};
use std::ptr::{from_ref, null_mut};
use std::sync::OnceLock;

/// The heuristic is always asked about this many rows. At other counts it has been seen to pick a stream-K kernel
/// that is over three times slower on GB10.
const HEURISTIC_ROWS: u32 = 4096;
/// The coarsest alignment from which cuBLASLt gains anything.
const ALIGNMENT_BYTES_MAX: u64 = 256;

/// A host or device address, as the C API takes it.
type Pointer = *const c_void;

functions!(CublasLt {
    fn cublasLtGetVersion() -> usize;
    fn cublasLtCreate(*mut Handle) -> Status;
    fn cublasLtDestroy(Handle) -> Status;
    fn cublasLtMatmulDescCreate(*mut Operation, ComputeType, DataType) -> Status;
    fn cublasLtMatmulDescSetAttribute(Operation, OperationAttribute, Pointer, usize) -> Status;
    fn cublasLtMatmulDescDestroy(Operation) -> Status;
    fn cublasLtMatrixLayoutCreate(*mut Layout, DataType, u64, u64, i64) -> Status;
    fn cublasLtMatrixLayoutDestroy(Layout) -> Status;
    fn cublasLtMatmulPreferenceCreate(*mut Preference) -> Status;
    fn cublasLtMatmulPreferenceSetAttribute(Preference, PreferenceAttribute, Pointer, usize) -> Status;
    fn cublasLtMatmulPreferenceDestroy(Preference) -> Status;
    fn cublasLtMatmulAlgoGetHeuristic(
        Handle, Operation, Layout, Layout, Layout, Layout, Preference, c_int, *mut Heuristic, *mut c_int
    ) -> Status;
    fn cublasLtMatmulAlgoCheck(
        Handle, Operation, Layout, Layout, Layout, Layout, *const Algorithm, *mut Heuristic
    ) -> Status;
    fn cublasLtMatmul(
        Handle, Operation, Pointer, Pointer, Layout, Pointer, Layout, Pointer, Pointer, Layout, Pointer, Layout,
        *const Algorithm, Pointer, usize, Pointer
    ) -> Status;
});

/// The package with cuBLASLt. Its number is the toolkit's: it has had cuBLAS 13.1 since CUDA 13.0 Update 2.
pub(super) const CUBLAS_PACKAGE: &str = "libcublas-13-0";

fn library() -> Result<&'static Loaded<CublasLt>> {
    static LIBRARY: OnceLock<Option<Loaded<CublasLt>>> = OnceLock::new();
    let version_of = |api: &CublasLt| {
        // SAFETY: the call needs no handle and no GPU.
        let number = unsafe { (api.cublasLtGetVersion)() } as u32;
        Some([number / 10_000, number / 100 % 100, number % 100])
    };
    let loaded = LIBRARY.get_or_init(|| loader::load("cublasLt", version_of)).as_ref();
    loaded.ok_or_else(|| loader::unusable("cuBLASLt (libcublasLt.so.13) is not installed", CUBLAS_PACKAGE))
}

/// Fails if cuBLASLt is missing.
pub fn version() -> Result<Version> {
    Ok(library()?.version)
}

fn check(status: Status) -> Result {
    match status {
        Status::CUBLAS_STATUS_SUCCESS => Ok(()),
        Status::CUBLAS_STATUS_ALLOC_FAILED => {
            Err(Error::does_not_fit("cuBLASLt could not allocate memory")
                .remedy("close other programs or lower --memory"))
        }
        _ => Err(Error::failed(format!("cuBLASLt failed with {status:?}"))),
    }
}

/// What cuBLASLt is told about a matmul. Both arrays are in the order weight, `x`, `y`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Problem {
    shapes: [Shape; 3],
    alignments_bytes: [u32; 3],
    /// Which of the heuristic's algorithms is wanted.
    candidate: usize,
}

impl Problem {
    fn of(Matmul { x, weight, y, .. }: &Matmul<Operand>, candidate: usize) -> Self {
        assert!(candidate == 0 || x.shape.dtype == DType::I8, "only exact sums may use another algorithm");
        // This is the alignment that every row has, so it is the same wherever a chunk of rows begins.
        let alignment_bytes = |&Operand { address, shape }: &Operand| {
            1 << (address | shape.dtype.bytes_of(shape.stride.into()) | ALIGNMENT_BYTES_MAX).trailing_zeros()
        };
        Self {
            shapes: [weight.shape, x.shape, y.shape],
            alignments_bytes: [weight, x, y].map(alignment_bytes),
            candidate,
        }
    }

    /// What the heuristic is asked about. The rows and the strides depend on the number of ranks, so they are left out.
    fn usual(self) -> Self {
        let [weight, x, y] = self.shapes;
        let [x, y] = [x, y].map(|shape| Shape::dense(shape.dtype, HEURISTIC_ROWS, shape.cols));
        Self { shapes: [weight, x, y], ..self }
    }
}

/// One of cuBLASLt's opaque objects, which is destroyed when this is dropped.
struct Owned<T: Copy> {
    raw: T,
    destroy: unsafe extern "C" fn(T) -> Status,
}

impl<T> Owned<*mut T> {
    fn new(
        create: impl FnOnce(&mut *mut T) -> Status,
        destroy: unsafe extern "C" fn(*mut T) -> Status,
    ) -> Result<Self> {
        let mut raw = null_mut();
        check(create(&mut raw)).map(|()| Self { raw, destroy })
    }
}

impl<T: Copy> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the object is live, and is not used again.
        unsafe { (self.destroy)(self.raw) };
    }
}

/// What cuBLASLt needs to know of one matmul. Its matrices are column-major, so it sees each row-major operand
/// transposed, and these describe `yᵀ = weight xᵀ`.
struct Descriptors {
    operation: Owned<Operation>,
    weight: Owned<Layout>,
    x: Owned<Layout>,
    y: Owned<Layout>,
}

pub struct Blas {
    api: CublasLt,
    prepared: HashMap<Problem, (Descriptors, Algorithm)>,
    /// The weights of the float matmuls that have not had their usual algorithm.
    substituted: HashSet<Shape>,
    handle: Owned<Handle>,
    workspace: DeviceSpan,
}

// SAFETY: cuBLASLt's objects may be used from any thread.
unsafe impl Send for Blas {}

impl Blas {
    pub fn new(workspace: DeviceSpan) -> Result<Self> {
        let api = library()?.functions;
        // SAFETY: the pointer is to a live handle.
        let handle = Owned::new(|handle| unsafe { (api.cublasLtCreate)(handle) }, api.cublasLtDestroy)?;
        Ok(Self { api, prepared: HashMap::new(), substituted: HashSet::new(), handle, workspace })
    }

    /// Makes a matmul's descriptors and chooses its algorithm. Any offset with the same alignment can stand in for an
    /// operand's address.
    pub fn prepare(&mut self, matmul: &Matmul<Operand>, candidate: usize) -> Result {
        let problem = Problem::of(matmul, candidate);
        if !self.prepared.contains_key(&problem) {
            let descriptors = self.describe(problem)?;
            let usual = self.candidates(problem.usual()).ok().and_then(|all| all.get(candidate).copied());
            let algorithm = match usual.filter(|algorithm| self.supports(&descriptors, algorithm)) {
                Some(algorithm) => algorithm,
                None => self.substitute(problem)?,
            };
            self.prepared.insert(problem, (descriptors, algorithm));
        }
        Ok(())
    }

    /// Finds another algorithm, where cuBLASLt refuses the usual one at this row count. That is better than no video,
    /// but it may round floats differently, and ranks cut the rows differently. So the user is told, once for each
    /// weight.
    fn substitute(&mut self, problem: Problem) -> Result<Algorithm> {
        let ([weight, x, _], algorithm) = (problem.shapes, self.candidates(problem)?[0]);
        if weight.dtype != DType::I8 && self.substituted.insert(weight) {
            emit(RuntimeEvent::OtherAlgorithm { weight, rows: x.rows });
        }
        Ok(algorithm)
    }

    /// How many algorithms the heuristic offers.
    pub fn candidate_count(&self, matmul: &Matmul<Operand>) -> usize {
        self.candidates(Problem::of(matmul, 0).usual()).map_or(0, |all| all.len())
    }

    fn describe(&self, Problem { shapes: [weight, x, y], .. }: Problem) -> Result<Descriptors> {
        const TRANSPOSE: i32 = 1;
        let api = &self.api;
        // Floats are summed in plain f32, so f32 operands are not rounded to tf32. FP8 keeps the default scale mode, a
        // scalar of 1, which is the only mode that GB10 and Hopper share.
        let (compute_type, scale_type) = match weight.dtype {
            DType::I8 => (ComputeType::CUBLAS_COMPUTE_32I, DataType::CUDA_R_32I),
            _ => (ComputeType::CUBLAS_COMPUTE_32F, DataType::CUDA_R_32F),
        };
        // SAFETY: each call writes one object through a live pointer, and the attribute has its documented type.
        unsafe {
            let create = |raw: &mut _| (api.cublasLtMatmulDescCreate)(raw, compute_type, scale_type);
            let operation = Owned::new(create, api.cublasLtMatmulDescDestroy)?;
            let transpose_a = OperationAttribute::CUBLASLT_MATMUL_DESC_TRANSA;
            let set = |attribute, value: &i32| {
                check((api.cublasLtMatmulDescSetAttribute)(operation.raw, attribute, untyped(value), 4))
            };
            set(transpose_a, &TRANSPOSE)?;
            if weight.dtype == DType::F4 {
                let per_block = ScaleMode::CUBLASLT_MATMUL_MATRIX_SCALE_VEC16_UE4M3 as i32;
                set(OperationAttribute::CUBLASLT_MATMUL_DESC_A_SCALE_MODE, &per_block)?;
                set(OperationAttribute::CUBLASLT_MATMUL_DESC_B_SCALE_MODE, &per_block)?;
                // The heuristic wants to see aligned addresses, but does not read them. Each call sets the real ones.
                self.set_block_scales(&operation, [self.workspace.address; 2])?;
            }
            let layout = |Shape { dtype, rows, cols, stride }| {
                let create = |raw: &mut _| {
                    (api.cublasLtMatrixLayoutCreate)(raw, data_type(dtype), cols.into(), rows.into(), stride.into())
                };
                Owned::new(create, api.cublasLtMatrixLayoutDestroy)
            };
            Ok(Descriptors { operation, weight: layout(weight)?, x: layout(x)?, y: layout(y)? })
        }
    }

    fn set_block_scales(&self, operation: &Owned<Operation>, [of_x, of_weight]: [u64; 2]) -> Result {
        use OperationAttribute::{
            CUBLASLT_MATMUL_DESC_A_SCALE_POINTER as A, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER as B,
        };
        [(A, of_weight), (B, of_x)].iter().try_for_each(|(attribute, address)| {
            // SAFETY: the object is live, and the attribute is an address, which is copied.
            check(unsafe { (self.api.cublasLtMatmulDescSetAttribute)(operation.raw, *attribute, untyped(address), 8) })
        })
    }

    /// The heuristic's choices among the algorithms without split-K, best first. There is at least one.
    fn candidates(&self, problem: Problem) -> Result<Vec<Algorithm>> {
        use PreferenceAttribute::*;
        let (api, Descriptors { operation, weight, x, y }) = (&self.api, self.describe(problem)?);
        let [weight_alignment, x_alignment, y_alignment] = problem.alignments_bytes;
        let no_split = ReductionScheme::CUBLASLT_REDUCTION_SCHEME_NONE as u32;
        let attributes: [(_, &[u8]); _] = [
            (CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, bytemuck::bytes_of(&self.workspace.bytes)),
            (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, bytemuck::bytes_of(&weight_alignment)),
            (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, bytemuck::bytes_of(&x_alignment)),
            (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, bytemuck::bytes_of(&y_alignment)),
            (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, bytemuck::bytes_of(&y_alignment)),
            (CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, bytemuck::bytes_of(&no_split)),
        ];
        let (mut found, mut count) = ([empty_heuristic(); LIBRARY_CANDIDATES], 0);
        // SAFETY: the objects are live, each attribute has its documented type, and there is room for the results.
        let status = unsafe {
            let create = |raw: &mut _| (api.cublasLtMatmulPreferenceCreate)(raw);
            let preference = Owned::new(create, api.cublasLtMatmulPreferenceDestroy)?;
            for (attribute, value) in attributes {
                let set = api.cublasLtMatmulPreferenceSetAttribute;
                check(set(preference.raw, attribute, value.as_ptr().cast(), value.len()))?;
            }
            let ask = api.cublasLtMatmulAlgoGetHeuristic;
            ask(
                self.handle.raw,
                operation.raw,
                weight.raw,
                x.raw,
                y.raw,
                y.raw,
                preference.raw,
                found.len() as c_int,
                found.as_mut_ptr(),
                &mut count,
            )
        };
        let usable = found[..count as usize].iter().filter(|found| check(found.state).is_ok());
        let algorithms = Vec::from_iter(usable.map(|found| found.algo));
        if algorithms.is_empty() {
            return Err(Error::failed(format!("cuBLASLt has no kernel for {problem:?}: {status:?}")));
        }
        check(status).map(|()| algorithms)
    }

    fn supports(&self, Descriptors { operation, weight, x, y }: &Descriptors, algorithm: &Algorithm) -> bool {
        let (ask, mut found) = (self.api.cublasLtMatmulAlgoCheck, empty_heuristic());
        // SAFETY: the objects are live, and there is room for the result.
        let status =
            unsafe { ask(self.handle.raw, operation.raw, weight.raw, x.raw, y.raw, y.raw, algorithm, &mut found) };
        check(status).and(check(found.state)).is_ok() && found.workspaceSize as u64 <= self.workspace.bytes
    }

    pub fn multiply(&self, stream: &CudaStream, matmul: &Matmul<Operand>, candidate: usize) -> Result {
        let unprepared = || Error::failed(format!("no matmul was prepared for {matmul:?}"));
        let (Descriptors { operation, weight, x, y }, algorithm) =
            self.prepared.get(&Problem::of(matmul, candidate)).ok_or_else(unprepared)?;
        let address = |operand: Operand| operand.address as Pointer;
        // Alpha and beta have the accumulator's type, which is i32 for int8 and otherwise f32.
        let [alpha, beta] = [matmul.factor, matmul.accumulate.into()]
            .map(|factor: f32| if matmul.x.shape.dtype == DType::I8 { factor as u32 } else { factor.to_bits() });
        if let Some(block_scales) = matmul.block_scales {
            self.set_block_scales(operation, block_scales.map(|scales| scales.address))?;
        }
        stream.context().bind_to_thread()?;
        // SAFETY: the descriptors are live and describe these operands, which are device memory. With a beta of zero
        // the stale contents of `y` are not read.
        check(unsafe {
            (self.api.cublasLtMatmul)(
                self.handle.raw,
                operation.raw,
                untyped(&alpha),
                address(matmul.weight),
                weight.raw,
                address(matmul.x),
                x.raw,
                untyped(&beta),
                address(matmul.y),
                y.raw,
                address(matmul.y),
                y.raw,
                algorithm,
                self.workspace.address as Pointer,
                self.workspace.bytes as usize,
                stream.cu_stream().cast(),
            )
        })
    }
}

fn untyped<T>(value: &T) -> Pointer {
    from_ref(value).cast()
}

fn empty_heuristic() -> Heuristic {
    let (algo, state) = (Algorithm { data: [0; 8] }, Status::CUBLAS_STATUS_SUCCESS);
    Heuristic { algo, workspaceSize: 0, state, wavesCount: 0.0, reserved: [0; 4] }
}

fn data_type(dtype: DType) -> DataType {
    match dtype {
        DType::F32 => DataType::CUDA_R_32F,
        DType::Bf16 => DataType::CUDA_R_16BF,
        DType::F16 => DataType::CUDA_R_16F,
        DType::I32 => DataType::CUDA_R_32I,
        DType::F4 => DataType::CUDA_R_4F_E2M1,
        DType::U8 => DataType::CUDA_R_8U,
        DType::I8 => DataType::CUDA_R_8I,
        DType::F8 => DataType::CUDA_R_8F_E4M3,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::testing::gpu;
    use std::cell::RefCell;

    thread_local! {
        /// The latest layout's row count, and a list with the row count and reduction mask of each heuristic query.
        static SEEN: RefCell<(u64, Vec<(u64, u32)>)> = RefCell::default();
    }

    unsafe extern "C" fn spy_on_layout(raw: *mut Layout, kind: DataType, cols: u64, rows: u64, stride: i64) -> Status {
        SEEN.with_borrow_mut(|seen| seen.0 = rows);
        // SAFETY: the arguments are passed on unchanged.
        unsafe { (library().unwrap().functions.cublasLtMatrixLayoutCreate)(raw, kind, cols, rows, stride) }
    }

    unsafe extern "C" fn spy_on_preference(
        raw: Preference,
        name: PreferenceAttribute,
        value: Pointer,
        size: usize,
    ) -> Status {
        // SAFETY: the mask is a u32, and the arguments are passed on unchanged.
        unsafe {
            if name == PreferenceAttribute::CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK {
                SEEN.with_borrow_mut(|(rows, queries)| queries.push((*rows, *value.cast())));
            }
            (library().unwrap().functions.cublasLtMatmulPreferenceSetAttribute)(raw, name, value, size)
        }
    }

    #[test]
    fn cuda_every_chunk_of_a_matmul_gets_one_algorithm_that_splits_no_sum() {
        let Some(gpu) = gpu() else { return };
        let _context = gpu.context().unwrap();
        let mut blas = Blas::new(DeviceSpan { address: 0, bytes: 32 << 20 }).unwrap();
        blas.api.cublasLtMatrixLayoutCreate = spy_on_layout;
        blas.api.cublasLtMatmulPreferenceSetAttribute = spy_on_preference;
        let whole = |rows, cols| Operand { address: 0, shape: Shape::dense(DType::Bf16, rows, cols) };
        // Rows of 80 bytes give chunks whose first addresses are aligned differently.
        for (first_row, rows) in [(0, 8192), (8192, 5454), (3, 1), (8, 130)] {
            let chunk = |cols| whole(16_384, cols).rows(first_row, rows);
            blas.prepare(&Matmul::new(chunk(14_336), whole(40, 14_336), chunk(40)), 0).unwrap();
        }
        assert_eq!(SEEN.take().1, [(4096, 0); 4]);
        let algorithms = Vec::from_iter(blas.prepared.values().map(|(_, algorithm)| algorithm.data));
        assert_eq!(algorithms, [algorithms[0]; 4]);
        assert!(blas.substituted.is_empty());
    }

    unsafe extern "C" fn refuse(
        _: Handle,
        _: Operation,
        _: Layout,
        _: Layout,
        _: Layout,
        _: Layout,
        _: *const Algorithm,
        _: *mut Heuristic,
    ) -> Status {
        Status::CUBLAS_STATUS_NOT_SUPPORTED
    }

    #[test]
    fn cuda_a_refused_algorithm_is_reported_only_where_sums_are_rounded() {
        let Some(gpu) = gpu() else { return };
        let _context = gpu.context().unwrap();
        let mut blas = Blas::new(DeviceSpan { address: 0, bytes: 32 << 20 }).unwrap();
        blas.api.cublasLtMatmulAlgoCheck = refuse;
        let dense = |dtype, rows, cols| Operand { address: 0, shape: Shape::dense(dtype, rows, cols) };
        for (operands, sums) in [(DType::I8, DType::I32), (DType::Bf16, DType::Bf16)] {
            blas.prepare(&Matmul::new(dense(operands, 7, 64), dense(operands, 32, 64), dense(sums, 7, 32)), 0).unwrap();
        }
        assert_eq!(blas.substituted, [Shape::dense(DType::Bf16, 32, 64)].into());
    }
}
