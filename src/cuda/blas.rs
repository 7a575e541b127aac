//! Products through cuBLASLt, with their descriptors made beforehand and their workspace in the arena.
//!
//! Each shape takes the heuristic's first choice. Timing the candidates would let rounding differ between runs.

use super::compile::missing_library;
use super::driver::Span;
use crate::error::{Error, Result};
use cudarc::cublaslt::{result, sys};
use cudarc::driver::CudaStream;
use h3run_plan::{DType, Linear, Shape};
use std::collections::HashMap;
use std::ffi::c_void;
use std::ptr::{from_ref, null_mut};

/// An operand's address, or any offset that is aligned alike, and its shape.
pub type Placed = (u64, Shape);

/// For the weight, `x` and `y`: the shape, and the alignment in bytes.
type Key = [(Shape, u32); 3];

pub struct Blas {
    handle: sys::cublasLtHandle_t,
    workspace: Span,
    products: HashMap<Key, Product>,
}

// SAFETY: cuBLASLt's handles may be used from any thread.
unsafe impl Send for Blas {}

struct Product {
    operation: sys::cublasLtMatmulDesc_t,
    layouts: [sys::cublasLtMatrixLayout_t; 3],
    preference: sys::cublasLtMatmulPreference_t,
    algorithm: sys::cublasLtMatmulAlgo_t,
}

impl From<result::CublasError> for Error {
    fn from(error: result::CublasError) -> Self {
        Self::Failed(format!("cuBLASLt failed with {:?}", error.0))
    }
}

fn key(Linear { x, weight, y, .. }: &Linear<Placed>) -> Key {
    [weight, x, y].map(|&(address, shape)| (shape, 1 << (address | 256).trailing_zeros()))
}

/// Major, minor and patch.
pub fn cublaslt_version() -> Result<[usize; 3]> {
    // SAFETY: loading NVIDIA's library runs only its own initialisers.
    if !unsafe { sys::is_culib_present() } {
        return Err(missing_library("cuBLASLt (libcublasLt.so.13)", "libcublas-13-0"));
    }
    // SAFETY: the library is loaded, and the call needs no handle and no GPU.
    let version = unsafe { sys::cublasLtGetVersion() };
    Ok([version / 10_000, version / 100 % 100, version % 100])
}

impl Blas {
    pub fn new(workspace: Span) -> Result<Self> {
        cublaslt_version()?;
        Ok(Self { handle: result::create_handle()?, workspace, products: HashMap::new() })
    }

    pub fn prepare(&mut self, linear: &Linear<Placed>) -> Result {
        let key = key(linear);
        if !self.products.contains_key(&key) {
            self.products.insert(key, self.choose(key)?);
        }
        Ok(())
    }

    /// cuBLASLt's matrices are column-major, so it computes `yᵀ = weight xᵀ` from the transposes that lie in memory.
    fn choose(&self, key: Key) -> Result<Product> {
        use sys::cublasLtMatmulPreferenceAttributes_t::*;
        const TRANSPOSE: i32 = 1;
        let algorithm = sys::cublasLtMatmulAlgo_t { data: [0; 8] };
        let mut p = Product { operation: null_mut(), layouts: [null_mut(); 3], preference: null_mut(), algorithm };
        // Plain f32 accumulation: f32 operands are not rounded to tf32.
        // For e4m3 the default scale mode is the scalar one, which alone both GB10 and Hopper have, with scales of 1.
        p.operation = if key[0].0.dtype == DType::I8 {
            result::create_matmul_desc(sys::cublasComputeType_t::CUBLAS_COMPUTE_32I, data_type(DType::I32))?
        } else {
            result::create_matmul_desc(sys::cublasComputeType_t::CUBLAS_COMPUTE_32F, data_type(DType::F32))?
        };
        p.preference = result::create_matmul_pref()?;
        for (layout, (shape, _)) in p.layouts.iter_mut().zip(key) {
            *layout = result::create_matrix_layout(
                data_type(shape.dtype),
                shape.cols.into(),
                shape.rows.into(),
                shape.stride.into(),
            )?;
        }
        let ([weight, x, y], [weight_alignment, x_alignment, y_alignment]) = (p.layouts, key.map(|(_, bytes)| bytes));
        let choices = [
            (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, weight_alignment),
            (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, x_alignment),
            (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, y_alignment),
            (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, y_alignment),
            // The other ways of splitting a sum round its parts to the output's type.
            (
                CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32,
            ),
        ];
        // SAFETY: the descriptors are live, and each attribute has the type and the size that is documented for it.
        unsafe {
            let transpose_a = sys::cublasLtMatmulDescAttributes_t::CUBLASLT_MATMUL_DESC_TRANSA;
            result::set_matmul_desc_attribute(p.operation, transpose_a, untyped(&TRANSPOSE), size_of::<i32>())?;
            let workspace_bytes = untyped(&self.workspace.bytes);
            result::set_matmul_pref_attribute(
                p.preference,
                CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                workspace_bytes,
                size_of::<u64>(),
            )?;
            for (attribute, value) in choices {
                result::set_matmul_pref_attribute(p.preference, attribute, untyped(&value), size_of::<u32>())?;
            }
            let found = result::get_matmul_algo_heuristic(self.handle, p.operation, weight, x, y, y, p.preference);
            p.algorithm =
                found.map_err(|e| Error::Failed(format!("cuBLASLt has no kernel for {key:?}: {:?}", e.0)))?.algo;
        }
        Ok(p)
    }

    pub fn multiply(&self, stream: &CudaStream, linear: &Linear<Placed>) -> Result {
        let unprepared = || Error::Failed(format!("no product was prepared for {linear:?}"));
        let Product { operation, layouts: [weight, x, y], algorithm, .. } =
            self.products.get(&key(linear)).ok_or_else(unprepared)?;
        let pointer = |operand: Placed| operand.0 as *mut c_void;
        // Both have the type of the sums.
        let [alpha, beta] = [linear.factor, linear.accumulate.into()]
            .map(|factor: f32| if linear.x.1.dtype == DType::I8 { factor as u32 } else { factor.to_bits() });
        stream.context().bind_to_thread()?;
        // SAFETY: the descriptors are live and describe these operands, which are device memory. With a beta of zero
        // the stale contents of `y` are not read.
        Ok(unsafe {
            result::matmul(
                self.handle,
                *operation,
                untyped(&alpha),
                untyped(&beta),
                pointer(linear.weight),
                *weight,
                pointer(linear.x),
                *x,
                pointer(linear.y),
                *y,
                pointer(linear.y),
                *y,
                algorithm,
                self.workspace.address as *mut c_void,
                self.workspace.bytes as usize,
                stream.cu_stream().cast(),
            )
        }?)
    }
}

fn untyped<T>(value: &T) -> *const c_void {
    from_ref(value).cast()
}

fn data_type(dtype: DType) -> sys::cudaDataType {
    match dtype {
        DType::F32 => sys::cudaDataType::CUDA_R_32F,
        DType::Bf16 => sys::cudaDataType::CUDA_R_16BF,
        DType::F16 => sys::cudaDataType::CUDA_R_16F,
        DType::I32 => sys::cudaDataType::CUDA_R_32I,
        DType::U8 => sys::cudaDataType::CUDA_R_8U,
        DType::I8 => sys::cudaDataType::CUDA_R_8I,
        DType::F8 => sys::cudaDataType::CUDA_R_8F_E4M3,
    }
}

impl Drop for Product {
    fn drop(&mut self) {
        // SAFETY: each descriptor that is not null is live, and is not used again.
        unsafe {
            _ = (!self.operation.is_null()).then(|| result::destroy_matmul_desc(self.operation));
            _ = (!self.preference.is_null()).then(|| result::destroy_matmul_pref(self.preference));
            self.layouts
                .iter()
                .filter(|layout| !layout.is_null())
                .for_each(|&layout| _ = result::destroy_matrix_layout(layout));
        }
    }
}

impl Drop for Blas {
    fn drop(&mut self) {
        // SAFETY: the handle is live, and is not used again.
        _ = unsafe { result::destroy_handle(self.handle) };
    }
}
