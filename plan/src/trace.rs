//! The recorder that the model is written against.

use crate::layout::ALIGNMENT_BYTES;
use crate::program::RING_SLOTS;
use crate::program::Value;
use crate::weights::{Declared, GroupBuilder};
use crate::{
    Base, Component, DType, Elementwise, Group, Input, Item, Kernel, Matmul, Op, Program, Shape, Spooled, Stage,
    StageOps, Target, Tensor, Transfer, Variant,
};
use std::cell::Cell;
use std::ops::Range;
use std::rc::Rc;

/// How much of each loop is recorded.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Detail {
    Whole,
    /// At most three iterations of each kind. Such a program has the whole one's buffers and lifetimes, but must never
    /// be run.
    Outline,
}

pub(crate) struct Tracer<'a> {
    pub target: Target,
    pub variant: &'a Variant,
    /// In a program for several takes: the one whose ops are being recorded, and whose inputs are in the spool.
    pub take: Option<u32>,
    detail: Detail,
    /// How many ops of the whole program each op that is being recorded stands for.
    copies: Rc<Cell<u64>>,
    /// In an outline: how many ops of the whole program each op so far stands for.
    op_copies: Vec<u64>,
    program: Program,
    stage: StageOps,
    /// The buffers of this stage, by their short names.
    names: Vec<(&'static str, u32)>,
}

impl<'a> Tracer<'a> {
    pub fn new(variant: &'a Variant, target: Target, detail: Detail) -> Self {
        let workspace = Value { buffer: 0, bytes: target.workspace_bytes() };
        let program = Program {
            stages: vec![],
            buffers: vec!["workspace".into()],
            values: vec![],
            groups: vec![],
            workspace,
            list_bytes: 0,
        };
        let stage =
            StageOps { id: Stage::Text, ops: vec![], ring: workspace, slots_bytes: [0; RING_SLOTS], kept: None };
        Self {
            target,
            variant,
            take: None,
            detail,
            copies: Rc::new(Cell::new(1)),
            op_copies: vec![],
            program,
            stage,
            names: vec![],
        }
    }

    /// Returns the program and, for an outline, how many ops of the whole program each of its ops stands for.
    pub fn finish(self) -> (Program, Vec<u64>) {
        (self.program, self.op_copies)
    }

    pub fn stage<R>(&mut self, id: Stage, body: impl FnOnce(&mut Self) -> R) -> R {
        (self.stage.id, self.stage.slots_bytes, self.stage.kept) = (id, [0; RING_SLOTS], None);
        self.names.clear();
        let result = body(self);
        self.stage.ring = self.place("ring", self.stage.slots_bytes.iter().sum());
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

    /// Declares a layer as two groups. See [`Group::half`].
    pub fn declare_halves<T>(
        &mut self,
        component: Component,
        prefix: &str,
        build: impl FnOnce(&mut [GroupBuilder; 2]) -> T,
    ) -> ([Declared<()>; 2], T) {
        let groups = [0, 1].map(|half| self.program.groups.len() as u32 + half);
        let mut builders =
            groups.map(|group| GroupBuilder::new(group, component, prefix.into(), self.variant, self.target));
        let tensors = build(&mut builders);
        self.program.groups.extend((0..).zip(builders).map(|(half, w)| Group { half: Some(half), ..w.finish() }));
        (groups.map(|group| Declared { group, tensors: () }), tensors)
    }

    /// Runs `body` while `weights` hold a slot.
    pub fn with<T, R>(&mut self, weights: &Declared<T>, body: impl FnOnce(&mut Self, &T) -> R) -> R {
        let Group { bytes, half, .. } = self.program.groups[weights.group as usize];
        for slot_bytes in &mut self.stage.slots_bytes[half.map_or(0..RING_SLOTS, |slot| slot..slot + 1)] {
            *slot_bytes = bytes.next_multiple_of(ALIGNMENT_BYTES).max(*slot_bytes);
        }
        self.push(Op::Acquire(weights.group));
        let result = body(self, &weights.tensors);
        self.push(Op::Release(weights.group));
        result
    }

    /// Records ops that a resident layer runs only once. See [`Op::BeginConversion`].
    pub fn once_per_load<R>(&mut self, convert: impl FnOnce(&mut Self) -> R) -> R {
        self.push(Op::BeginConversion);
        let result = convert(self);
        self.push(Op::EndConversion);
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
        self.program.list_bytes += self.copies.get() * size_of::<Value>() as u64;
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
        self.program.list_bytes += self.copies.get() * size_of::<Op>() as u64;
        if self.detail == Detail::Outline {
            self.op_copies.push(self.copies.get());
        }
        self.stage.ops.push(op);
    }

    /// Records an exchange. With no transfer there is no op, so one rank alone has none.
    pub fn exchange(&mut self, transfers: impl IntoIterator<Item = Transfer>) {
        let mut transfers = Vec::from_iter(transfers);
        transfers.shrink_to_fit();
        if !transfers.is_empty() {
            self.program.list_bytes += self.copies.get() * size_of_val(&transfers[..]) as u64;
            self.push(Op::Exchange(transfers));
        }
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
        self.chunks_of(x.shape.rows, self.target.chunk_rows)
    }

    /// `0..count` in runs of at most `size`, as a loop for [`Self::repeat`].
    pub fn chunks_of(&self, count: u32, size: u32) -> impl Iterator<Item = Range<u32>> + use<> {
        self.repeat(0..count.div_ceil(size)).map(move |index| index * size..count.min((index + 1) * size))
    }

    /// The indices of a loop in which all iterations but the first and the last record the same ops on the same
    /// buffers. In an outline, the second iteration stands for all of those. The loop must be run to its end.
    pub fn repeat(&self, mut indices: Range<u32>) -> impl Iterator<Item = u32> + use<> {
        let (copies, outer_copies, start) = (self.copies.clone(), self.copies.get(), indices.start);
        let is_cut = self.detail == Detail::Outline && indices.len() > 3;
        std::iter::from_fn(move || {
            let index = indices.next();
            let left_out = if is_cut && index == Some(start + 1) { indices.len() as u32 - 1 } else { 0 };
            indices.start += left_out;
            copies.set(outer_copies * u64::from(1 + left_out));
            index
        })
    }

    /// Like [`Self::repeat`], for a loop whose iterations are of a few kinds. An outline has the first, the second and
    /// the last iteration of each kind.
    pub fn repeat_by_kind<K: Copy + PartialEq, F: Fn(u32) -> K>(
        &self,
        indices: Range<u32>,
        kind_of: F,
    ) -> impl Iterator<Item = (u32, K)> + use<K, F> {
        let (copies, outer_copies, is_outline) =
            (self.copies.clone(), self.copies.get(), self.detail == Detail::Outline);
        let all = Vec::from_iter(indices.map(|index| (index, kind_of(index))));
        let recorded = Vec::from_iter(all.iter().enumerate().filter_map(|(position, &(index, kind))| {
            let alike = |others: &[(u32, K)]| others.iter().filter(|other| other.1 == kind).count() as u64;
            match (alike(&all[..position]), alike(&all[position + 1..])) {
                (1, later @ 1..) if is_outline => Some((index, kind, later)),
                (2.., 1..) if is_outline => None,
                _ => Some((index, kind, 1)),
            }
        }));
        let mut recorded = recorded.into_iter();
        std::iter::from_fn(move || {
            let next = recorded.next();
            copies.set(outer_copies * next.map_or(1, |(_, _, stands_for)| stands_for));
            next.map(|(index, kind, _)| (index, kind))
        })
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
