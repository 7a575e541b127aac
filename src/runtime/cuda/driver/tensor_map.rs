//! Describes a tensor to Hopper's Tensor Memory Accelerator (TMA), which copies boxes of it to shared memory.

use crate::error::Result;
use cudarc::driver::CudaContext;
use cudarc::driver::sys::{self, CUtensorMapDataType as DataType, CUtensorMapSwizzle as Swizzle};

/// A tensor of three axes, and the boxes in which it is copied. Arrays begin with the axis whose elements are neighbours.
pub struct Boxes {
    pub address: u64,
    /// The size of an element: 1 or 2.
    pub element_bytes: u32,
    pub size: [u32; 3],
    /// The strides of the second and the third axis. They and the address are multiples of 16.
    pub strides_bytes: [u64; 2],
    /// The width and the height of a box. A box is one deep, and its rows have 64 or 128 bytes. They arrive swizzled,
    /// as wgmma reads them.
    pub box_size: [u32; 2],
}

/// The driver's opaque description, with the alignment of `TensorMap` in `kernels/hopper.cuh`.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub struct TensorMap([u64; 16]);

impl TensorMap {
    /// Encodes the description. The driver only does arithmetic here, and allocates nothing.
    pub fn new(context: &CudaContext, boxes: Boxes) -> Result<Self> {
        let Boxes { address, element_bytes, size, strides_bytes, box_size: [cols, rows] } = boxes;
        let data_type = match element_bytes {
            1 => DataType::CU_TENSOR_MAP_DATA_TYPE_UINT8,
            _ => DataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
        };
        let swizzle = match cols * element_bytes {
            64 => Swizzle::CU_TENSOR_MAP_SWIZZLE_64B,
            _ => Swizzle::CU_TENSOR_MAP_SWIZZLE_128B,
        };
        let (size, box_size, element_strides) = (size.map(u64::from), [cols, rows, 1], [1; 3]);
        let mut map = sys::CUtensorMap { opaque: [0; 16] };
        context.bind_to_thread()?;
        // SAFETY: each array has the length that three axes need, and the host never dereferences the address.
        let status = unsafe {
            sys::cuTensorMapEncodeTiled(
                &mut map,
                data_type,
                3,
                address as *mut _,
                size.as_ptr(),
                strides_bytes.as_ptr(),
                box_size.as_ptr(),
                element_strides.as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                swizzle,
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        };
        status.result()?;
        Ok(Self(map.opaque))
    }
}
