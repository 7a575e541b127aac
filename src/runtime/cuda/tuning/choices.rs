//! The methods that were chosen for one GPU, and their file in the user's cache.

use crate::error::Result;
use crate::runtime::cache;
use crate::runtime::cuda::blas;
use crate::runtime::cuda::compile::Compiler;
use crate::runtime::cuda::driver::Gpu;
use crate::runtime::cuda::family::Family;
use crate::runtime::cuda::int8_method::{Int8Shape, Method};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;

const FORMAT_VERSION: u32 = 1;

pub struct Choices {
    path: Option<PathBuf>,
    /// The method for each shape, with the rows at which it was timed.
    methods: BTreeMap<Int8Shape, (u32, Method)>,
}

#[derive(Deserialize, Serialize)]
struct ChoicesFile {
    version: u32,
    choices: Vec<Choice>,
}

#[derive(Deserialize, Serialize)]
struct Choice {
    shape: Int8Shape,
    rows: u32,
    method: String,
}

impl Choices {
    /// Reads the choices from the cache. Other kernels, another driver or another cuBLASLt have another file, and one
    /// that cannot be used counts as empty.
    pub fn load(gpu: &Gpu) -> Result<Self> {
        let compiler = Compiler::for_gpu(gpu)?;
        let kernels = [Family::MatmulInt8, Family::HopperMatmulInt8].map(|family| compiler.key(family));
        let software = format!("{kernels:?} {:?} {:?}", gpu.driver_version, blas::version()?);
        let path = cache::path(&format!("tuning-{}-{:08x}.json", gpu.uuid, crc32fast::hash(software.as_bytes())));
        let file = path.as_ref().and_then(|path| serde_json::from_slice(&std::fs::read(path).ok()?).ok());
        let choices =
            file.into_iter().filter(|file: &ChoicesFile| file.version == FORMAT_VERSION).flat_map(|file| file.choices);
        let methods = choices.filter_map(|Choice { shape, rows, method }| {
            Some((shape, (rows, Method::all(gpu.uses_wgmma).find(|known| known.to_string() == method)?)))
        });
        Ok(Self { methods: methods.collect(), path })
    }

    pub fn save(&self) -> io::Result<()> {
        let choices =
            self.methods.iter().map(|(&shape, &(rows, method))| Choice { shape, rows, method: method.to_string() });
        let file = ChoicesFile { version: FORMAT_VERSION, choices: choices.collect() };
        cache::write(self.path.as_ref().ok_or(io::ErrorKind::NotFound)?, &serde_json::to_vec_pretty(&file)?)
    }

    pub fn insert(&mut self, shape: Int8Shape, rows: u32, method: Method) {
        self.methods.insert(shape, (rows, method));
    }

    /// The rows at which a shape was timed, or 0 if it has not been.
    pub fn rows_timed(&self, shape: &Int8Shape) -> u32 {
        self.methods.get(shape).map_or(0, |&(rows, _)| rows)
    }

    pub fn methods(&self) -> BTreeMap<Int8Shape, Method> {
        self.methods.iter().map(|(&shape, &(_, method))| (shape, method)).collect()
    }
}
