//! The families of kernels that are loaded on the GPU.

use super::compile::{Compiler, Images, side_by_side};
use super::driver::{Gpu, Module};
use super::family::Family;
use super::int8_method::{FINISH, FUSED};
use super::layout::Params;
use super::{hopper_shapes, params};
use crate::error::{Error, Result};
use cudarc::driver::{CudaContext, CudaStream};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

pub struct Kernels {
    context: Arc<CudaContext>,
    compiler: Compiler,
    modules: BTreeMap<Family, Module>,
}

impl Kernels {
    pub fn load(gpu: &Gpu, images: &Images) -> Result<Self> {
        let mut kernels = Self { context: gpu.context()?, compiler: Compiler::for_gpu(gpu)?, modules: BTreeMap::new() };
        kernels.add(images)?;
        Ok(kernels)
    }

    /// Compiles and loads those of `families` that are not loaded yet.
    /// It compiles one at a time, since the arena may already hold most of the memory that the run may use.
    pub fn complete(&mut self, families: impl IntoIterator<Item = Family>) -> Result {
        let missing = BTreeSet::from_iter(families.into_iter().filter(|family| !self.modules.contains_key(family)));
        if missing.is_empty() {
            return Ok(());
        }
        self.add(&self.compiler.images(missing, 1, &AtomicBool::new(false))?)
    }

    fn add(&mut self, images: &Images) -> Result {
        let context = &self.context;
        let loaded = side_by_side(&images.of_family, images.threads, |(&family, image)| {
            let kernels = params::kernels_of(family).into_iter().map(|name| (name, dynamic_shared_bytes(name)));
            Ok((family, Module::load(context, image, kernels)?))
        })?;
        self.modules.extend(loaded);
        Ok(())
    }

    /// Refuses a kernel that does not take a `P`.
    pub fn launch<P: Params>(
        &self,
        stream: &CudaStream,
        name: &str,
        grid: [u32; 3],
        threads: u32,
        params: &P,
    ) -> Result {
        let Some((family, _)) = P::KERNELS.iter().find(|(_, own)| *own == name) else {
            return Err(Error::failed(format!("the CUDA kernel {name:?} does not take {}", P::NAME)));
        };
        let Some(module) = self.modules.get(family) else {
            return Err(Error::failed(format!("{} is not loaded for the CUDA kernel {name:?}", family.file().0)));
        };
        module.launch(stream, name, grid, threads, params)
    }
}

fn dynamic_shared_bytes(kernel: &str) -> u32 {
    match FUSED.iter().chain([&FINISH]).find(|tile| tile.kernel == kernel) {
        Some(tile) => tile.shared_bytes,
        None => hopper_shapes::shared_bytes(kernel).unwrap_or(0),
    }
}
