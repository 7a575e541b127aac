//! The recorder that the model is written against.

use crate::layout::ALIGNMENT_BYTES;
use crate::program::Value;
use crate::residency::RING_SLOTS;
use crate::tensor::chunks;
use crate::weights::{Declared, GroupBuilder};
use crate::{
    Base, Component, DType, Elementwise, Input, Item, Kernel, Matmul, Op, Program, Shape, Spooled, Stage, StageOps,
    Tensor, Variant,
};
use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Device {
    Cpu,
    Cuda,
}

/// The arithmetic of the DiT's products on a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MatmulPrecision {
    /// int8 for weights that are stored so, and otherwise exact.
    Auto,
    Exact,
    Int8,
    Fp8,
}

/// What a program depends on besides the model and the request. The budget is not here: it cannot change a result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    pub device: Device,
    /// These two mean nothing on the CPU, which computes in f32.
    pub matmuls: MatmulPrecision,
    pub is_attention_8bit: bool,
    /// Rows that go through a product at once.
    pub chunk_rows: u32,
    /// The video decoder takes as many whole chunks of frames as have this many tiles, and at least one.
    pub batch_tiles: u32,
}

impl Target {
    /// At 8,192 rows a product takes twenty times as long as fetching its weights from memory, and at 32 tiles the
    /// decoder computes for longer than it takes to stream.
    pub const fn new(device: Device) -> Self {
        Self { device, matmuls: MatmulPrecision::Auto, is_attention_8bit: false, chunk_rows: 8192, batch_tiles: 32 }
    }

    /// The type of a tensor that is `on_cuda` on a GPU.
    pub(crate) fn float(self, on_cuda: DType) -> DType {
        if self.device == Device::Cuda { on_cuda } else { DType::F32 }
    }

    pub fn workspace_bytes(self) -> u64 {
        match self.device {
            // What NVIDIA recommends for cuBLASLt on Hopper and later.
            Device::Cuda => 32 << 20,
            Device::Cpu => 64 << 20,
        }
    }
}

pub(crate) struct Tracer<'a> {
    pub target: Target,
    pub variant: &'a Variant,
    /// In a program for several takes: the one whose ops are being recorded, and whose inputs are in the spool.
    pub take: Option<u32>,
    program: Program,
    stage: StageOps,
    /// The buffers of this stage, by their short names.
    names: Vec<(&'static str, u32)>,
}

impl<'a> Tracer<'a> {
    pub fn new(variant: &'a Variant, target: Target) -> Self {
        let workspace = Value { buffer: 0, bytes: target.workspace_bytes() };
        let program =
            Program { stages: vec![], buffers: vec!["workspace".into()], values: vec![], groups: vec![], workspace };
        let stage = StageOps { id: Stage::Text, ops: vec![], ring: workspace, slot_bytes: 0, kept: None };
        Self { target, variant, take: None, program, stage, names: vec![] }
    }

    pub fn finish(self) -> Program {
        self.program
    }

    pub fn stage<R>(&mut self, id: Stage, body: impl FnOnce(&mut Self) -> R) -> R {
        (self.stage.id, self.stage.slot_bytes, self.stage.kept) = (id, 0, None);
        self.names.clear();
        let result = body(self);
        self.stage.ring = self.place("ring", RING_SLOTS as u64 * self.stage.slot_bytes);
        self.program.stages.push(StageOps { ops: std::mem::take(&mut self.stage.ops), ..self.stage });
        result
    }

    pub fn declare<T>(
        &mut self,
        component: Component,
        prefix: impl Into<String>,
        build: impl FnOnce(&mut GroupBuilder) -> T,
    ) -> Declared<T> {
        let group = self.program.groups.len() as u32;
        let mut builder = GroupBuilder::new(group, component, prefix.into(), self.variant, self.target);
        let tensors = build(&mut builder);
        self.program.groups.push(builder.finish());
        Declared { group, tensors }
    }

    /// Runs `body` while `weights` hold a slot.
    pub fn with<T, R>(&mut self, weights: &Declared<T>, body: impl FnOnce(&mut Self, &T) -> R) -> R {
        let bytes = self.program.groups[weights.group as usize].bytes;
        self.stage.slot_bytes = self.stage.slot_bytes.max(bytes.next_multiple_of(ALIGNMENT_BYTES));
        self.push(Op::Acquire(weights.group));
        let result = body(self, &weights.tensors);
        self.push(Op::Release(weights.group));
        result
    }

    /// Gives `weights` a place of their own until the stage ends. A stage has one such group.
    pub fn keep<T>(&mut self, weights: Declared<T>) -> T {
        let place = self.place("kept_weights", self.program.groups[weights.group as usize].bytes);
        self.stage.kept = Some((weights.group, place));
        self.push(Op::Acquire(weights.group));
        weights.tensors
    }

    /// A new value, not yet written.
    pub fn buffer(&mut self, name: &'static str, dtype: DType, rows: u32, cols: u32) -> Tensor {
        let shape = Shape::dense(dtype, rows, cols);
        let (index, value) = (self.program.values.len() as u32, self.place(name, shape.extent_bytes()));
        self.program.values.push(value);
        Tensor { base: Base::Value(index), offset_bytes: 0, shape }
    }

    /// A new value of the size of `like`.
    pub fn buffer_like(&mut self, name: &'static str, dtype: DType, like: Tensor) -> Tensor {
        self.buffer(name, dtype, like.shape.rows, like.shape.cols)
    }

    pub fn upload(&mut self, name: &'static str, input: Input, dtype: DType, rows: u32, cols: u32) -> Tensor {
        let tensor = self.buffer(name, dtype, rows, cols);
        self.push(match self.take {
            Some(take) => Op::Restore(Spooled { take, item: Item::Input(input) }, 0, tensor),
            None => Op::Upload(input, tensor),
        });
        tensor
    }

    pub fn save(&mut self, take: u32, item: Item, tensor: Tensor) {
        self.push(Op::Save(Spooled { take, item }, 0, tensor));
    }

    pub fn restore(&mut self, name: &'static str, take: u32, item: Item, shape: Shape) -> Tensor {
        let tensor = self.buffer(name, shape.dtype, shape.rows, shape.cols);
        self.push(Op::Restore(Spooled { take, item }, 0, tensor));
        tensor
    }

    pub fn push(&mut self, op: Op) {
        self.stage.ops.push(op);
    }

    pub fn run(&mut self, kernel: Kernel<Tensor>) {
        self.push(Op::Compute(kernel));
    }

    pub fn elementwise(&mut self, kernel: Elementwise<Tensor>) -> Tensor {
        let y = kernel.y;
        self.run(Kernel::Elementwise(kernel));
        y
    }

    pub fn copy(&mut self, name: &'static str, dtype: DType, x: Tensor) -> Tensor {
        let y = self.buffer_like(name, dtype, x);
        self.elementwise(Elementwise::copy(x, y))
    }

    pub fn add_bias(&mut self, x: Tensor, bias: Tensor) -> Tensor {
        self.elementwise(Elementwise::add(bias.broadcast(x.shape.rows), x))
    }

    pub fn matmul(&mut self, name: &'static str, x: Tensor, weight: Tensor) -> Tensor {
        let y = self.buffer(name, x.shape.dtype, x.shape.rows, weight.shape.rows);
        self.matmul_into(y, x, weight)
    }

    pub fn matmul_into(&mut self, y: Tensor, x: Tensor, weight: Tensor) -> Tensor {
        assert_eq!([x.shape.rows, weight.shape.rows, x.shape.cols], [y.shape.rows, y.shape.cols, weight.shape.cols]);
        self.run(Kernel::Matmul(Matmul::new(x, weight, y)));
        y
    }

    /// The rows of `x`, a chunk at a time. Small requests take the same path, so all have the same lifetimes.
    pub fn chunks(&self, x: Tensor) -> impl Iterator<Item = Range<u32>> + use<> {
        chunks(x.shape.rows, self.target.chunk_rows)
    }

    fn place(&mut self, name: &'static str, bytes: u64) -> Value {
        let known = self.names.iter().find(|(known, _)| *known == name).map(|(_, buffer)| *buffer);
        let buffer = known.unwrap_or_else(|| {
            let buffer = self.program.buffers.len() as u32;
            self.program.buffers.push(format!("{}.{name}", self.stage.id));
            self.names.push((name, buffer));
            buffer
        });
        Value { buffer, bytes }
    }
}
