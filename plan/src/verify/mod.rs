//! Binding a program to a layout: the argument that running it is safe.
//!
//! This shares nothing with liveness or placement. It plays the program on a model of the arena, in which a write
//! destroys whatever shares its addresses, and checks that every read finds the value it names, fully written.

mod pairing;
mod written;

pub use pairing::{Unpaired, check_exchanges};

use crate::layout::ALIGNMENT_BYTES;
use crate::{Access, Base, Buffer, Bytes, Layout, Op, Program, Stage, StageOps, StagePeak, Tensor};
use written::Written;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BindError {
    #[error("the plan has no place for `{0}`")]
    Missing(String),
    #[error("`{name}` needs {needed}, and the plan gives it {capacity}")]
    TooSmall { name: String, needed: Bytes, capacity: Bytes },
    #[error("in {stage}, `{name}` {problem}")]
    Unsound { stage: Stage, name: String, problem: &'static str },
}

/// A program with a verified place for every buffer. The executor accepts nothing else.
#[derive(Debug)]
pub struct Bound<'a> {
    program: &'a Program,
    layout: Layout,
    /// The places of the buffers. They and `stages` are in the order that the program has them.
    buffers: Vec<Buffer>,
    stages: Vec<StagePeak>,
}

impl<'a> Bound<'a> {
    pub fn program(&self) -> &'a Program {
        self.program
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    pub fn buffer(&self, index: u32) -> &Buffer {
        &self.buffers[index as usize]
    }

    /// A stage's peak. Above it, the arena is free for the whole of the stage.
    pub fn stage(&self, index: usize) -> &StagePeak {
        &self.stages[index]
    }
}

pub fn bind<'a>(program: &'a Program, layout: &Layout) -> Result<Bound<'a>, BindError> {
    let buffers = (program.buffers.iter())
        .map(|name| layout.buffers.iter().find(|b| b.name == *name).cloned().ok_or(BindError::Missing(name.clone())))
        .collect::<Result<Vec<_>, _>>()?;
    let stages = (program.stages.iter())
        .map(|stage| {
            let planned = layout.stages.iter().find(|planned| planned.id == stage.id);
            planned.cloned().ok_or(BindError::Missing(stage.id.to_string()))
        })
        .collect::<Result<Vec<_>, _>>()?;

    let held = program.stages.iter().flat_map(|stage| program.held(stage));
    for value in held.chain(program.values.iter().copied()) {
        let Buffer { name, capacity_bytes, .. } = &buffers[value.buffer as usize];
        if value.bytes > *capacity_bytes {
            let (needed, capacity) = (Bytes(value.bytes), Bytes(*capacity_bytes));
            return Err(BindError::TooSmall { name: name.to_string(), needed, capacity });
        }
    }

    let mut arena = ArenaModel::new(program, &buffers);
    for (stage, planned) in program.stages.iter().zip(&stages) {
        arena.play(stage, planned.peak_bytes).map_err(|(culprit, problem)| {
            let name = match culprit {
                Culprit::Buffer(index) => program.buffers[index].clone(),
                Culprit::Group(index) => program.groups[index as usize].parts[0].name.clone(),
            };
            BindError::Unsound { stage: stage.id, name, problem }
        })?;
    }
    Ok(Bound { program, layout: layout.clone(), buffers, stages })
}

#[derive(Clone, Copy)]
enum Culprit {
    Buffer(usize),
    Group(u32),
}

type Checked = Result<(), (Culprit, &'static str)>;

fn require(holds: bool, culprit: Culprit, problem: &'static str) -> Checked {
    if holds { Ok(()) } else { Err((culprit, problem)) }
}

#[derive(Clone, Default)]
struct Contents {
    value: Option<u32>,
    written: Written,
    /// Shares addresses with the ring, the workspace or the resident layers of this stage.
    forbidden: bool,
    /// Whether it was computed from nothing but the weights of the group that holds a slot.
    is_from_weights: bool,
}

struct ArenaModel<'a> {
    program: &'a Program,
    buffers: &'a [Buffer],
    /// For each buffer, those that share an address with it, itself included.
    overlaps: Vec<Vec<usize>>,
    contents: Vec<Contents>,
    /// The kept group, and the group that holds a slot.
    acquired: [Option<u32>; 2],
    /// Which of the converted bytes of the group that holds a slot have been written.
    converted: Written,
    /// During a conversion: the buffers that it has written.
    conversion: Option<Vec<usize>>,
}

impl<'a> ArenaModel<'a> {
    fn new(program: &'a Program, buffers: &'a [Buffer]) -> Self {
        let share = |a: &Buffer, b: &Buffer| a.offset_bytes < b.end_bytes() && b.offset_bytes < a.end_bytes();
        let overlaps =
            buffers.iter().map(|a| (0..buffers.len()).filter(|&b| share(a, &buffers[b])).collect()).collect();
        let contents = vec![Contents::default(); buffers.len()];
        Self {
            program,
            buffers,
            overlaps,
            contents,
            acquired: [None; 2],
            converted: Written::default(),
            conversion: None,
        }
    }

    fn play(&mut self, stage: &StageOps, peak_bytes: u64) -> Checked {
        self.begin(stage, peak_bytes)?;
        let mut operands = Vec::new();
        for op in &stage.ops {
            match *op {
                Op::Acquire(group) => {
                    let is_kept = stage.kept.is_some_and(|(kept, _)| kept == group);
                    let [first, second] = stage.slots_bytes;
                    let slot = self.program.groups[group as usize].half;
                    let slot_bytes = slot.map_or(first.min(second), |slot| stage.slots_bytes[slot]);
                    let room_bytes = match stage.kept {
                        Some((_, place)) if is_kept => place.bytes,
                        _ => slot_bytes,
                    };
                    require(
                        self.program.groups[group as usize].bytes <= room_bytes,
                        Culprit::Group(group),
                        "overflows",
                    )?;
                    let before = self.acquired[usize::from(!is_kept)].replace(group);
                    require(before.is_none(), Culprit::Group(group), "is acquired while another group is held")?;
                }
                Op::Release(group) => {
                    require(self.acquired[1].take() == Some(group), Culprit::Group(group), "is released unacquired")?;
                    require(self.conversion.is_none(), Culprit::Group(group), "is released during its conversion")?;
                    self.converted.clear();
                    self.contents.iter_mut().for_each(|contents| contents.is_from_weights = false);
                }
                Op::BeginConversion => self.conversion = Some(Vec::new()),
                // A conversion may be skipped, so nothing may rely on what it leaves outside its group.
                Op::EndConversion => {
                    for buffer in self.conversion.take().unwrap_or_default() {
                        self.contents[buffer].value = None;
                    }
                }
                Op::Poison(buffer) => self.destroy(buffer as usize)?,
                _ => {}
            }
            operands.clear();
            op.for_each_operand(|tensor, access| operands.push((*tensor, access)));
            self.execute(&operands, matches!(op, Op::Exchange(_)))?;
            self.follow_weights(&operands, matches!(op, Op::Compute(_)))?;
        }
        Ok(())
    }

    /// Notes which results depend on the weights alone. Those of a conversion must, since later passes reuse them.
    fn follow_weights(&mut self, operands: &[(Tensor, Access)], is_kernel: bool) -> Checked {
        let is_from_weights = is_kernel
            && operands.iter().filter(|(_, access)| access.is_input()).all(|(tensor, _)| {
                match self.culprit(tensor.base) {
                    Culprit::Buffer(buffer) => self.contents[buffer].is_from_weights,
                    Culprit::Group(group) => self.acquired[1] == Some(group),
                }
            });
        for (tensor, _) in operands.iter().filter(|(_, access)| access.is_result()) {
            let culprit = self.culprit(tensor.base);
            require(is_from_weights || self.conversion.is_none(), culprit, "is converted from more than weights")?;
            if let Culprit::Buffer(buffer) = culprit {
                self.contents[buffer].is_from_weights &= is_from_weights;
                if let Some(written) = &mut self.conversion {
                    written.push(buffer);
                }
            }
        }
        Ok(())
    }

    fn begin(&mut self, stage: &StageOps, peak_bytes: u64) -> Checked {
        self.acquired = [None; 2];
        for (index, (contents, buffer)) in self.contents.iter_mut().zip(self.buffers).enumerate() {
            require(buffer.offset_bytes.is_multiple_of(ALIGNMENT_BYTES), Culprit::Buffer(index), "is misaligned")?;
            contents.forbidden = buffer.end_bytes() > peak_bytes;
        }
        for held in self.program.held(stage) {
            self.destroy(held.buffer as usize)?;
            self.overlaps[held.buffer as usize].iter().for_each(|&other| self.contents[other].forbidden = true);
        }
        self.contents.iter_mut().filter(|contents| contents.forbidden).for_each(|contents| contents.value = None);
        Ok(())
    }

    fn destroy(&mut self, buffer: usize) -> Checked {
        let problem = "overlaps the weights or the workspace, or lies above the stage's peak";
        require(!self.contents[buffer].forbidden, Culprit::Buffer(buffer), problem)?;
        self.overlaps[buffer].iter().for_each(|&other| self.contents[other].value = None);
        Ok(())
    }

    /// Outputs claim their memory before inputs are looked at, since a kernel reads and writes at the same time.
    ///
    /// An exchange moves plain runs of bytes, so its operands may be different parts of one value.
    fn execute(&mut self, operands: &[(Tensor, Access)], is_exchange: bool) -> Checked {
        if let Some((tensor, _)) = operands.iter().find(|(tensor, _)| is_exchange && !tensor.shape.is_dense()) {
            return Err((self.culprit(tensor.base), "is exchanged with gaps between its rows"));
        }
        let end_bytes = |tensor: &Tensor| tensor.offset_bytes + tensor.shape.extent_bytes();
        let meet = |a: &Tensor, b: &Tensor| {
            a.base == b.base && (!is_exchange || (a.offset_bytes < end_bytes(b) && b.offset_bytes < end_bytes(a)))
        };
        for (index, &(tensor, access)) in operands.iter().enumerate().filter(|(_, (_, access))| *access != Access::Read)
        {
            let (value, buffer) = match tensor.base {
                Base::Value(value) => (value, self.program.values[value as usize].buffer as usize),
                Base::Group(group) => {
                    let is_allowed =
                        self.conversion.is_some() && access == Access::Write && self.is_converted(tensor, group);
                    require(is_allowed, Culprit::Group(group), "is written to")?;
                    continue;
                }
            };
            let aliased = operands.iter().enumerate().any(|(other, (t, _))| other != index && meet(t, &tensor));
            let rows_are_apart = tensor.shape.rows == 1 || tensor.shape.stride >= tensor.shape.cols;
            require(!aliased && rows_are_apart, Culprit::Buffer(buffer), "is both an output and another operand")?;
            if !access.is_input() && self.contents[buffer].value != Some(value) {
                self.destroy(buffer)?;
                self.contents[buffer].value = Some(value);
                self.contents[buffer].written.clear();
                self.contents[buffer].is_from_weights = true;
            }
        }
        operands.iter().try_for_each(|&(tensor, access)| self.touch(tensor, access))
    }

    /// Whether a view of a group lies in bytes that no file fills.
    fn is_converted(&self, tensor: Tensor, group: u32) -> bool {
        let end_bytes = tensor.offset_bytes + tensor.shape.extent_bytes();
        let mut ranges = self.program.groups[group as usize].converted.iter();
        ranges.any(|range| range.start <= tensor.offset_bytes && end_bytes <= range.end)
    }

    fn culprit(&self, base: Base) -> Culprit {
        match base {
            Base::Value(value) => Culprit::Buffer(self.program.values[value as usize].buffer as usize),
            Base::Group(group) => Culprit::Group(group),
        }
    }

    fn touch(&mut self, tensor: Tensor, access: Access) -> Checked {
        let end_bytes = tensor.offset_bytes + tensor.shape.extent_bytes();
        let value = match tensor.base {
            Base::Value(value) => value,
            Base::Group(group) => {
                let culprit = Culprit::Group(group);
                require(end_bytes <= self.program.groups[group as usize].bytes, culprit, "is viewed past its end")?;
                require(self.acquired.contains(&Some(group)), culprit, "is used while not acquired")?;
                if access.is_result() {
                    self.converted.add(tensor);
                }
                let is_there = !self.is_converted(tensor, group) || self.converted.covers(tensor);
                return require(is_there, culprit, "is read before it is converted");
            }
        };
        let place = self.program.values[value as usize];
        let (culprit, contents) = (Culprit::Buffer(place.buffer as usize), &mut self.contents[place.buffer as usize]);
        require(end_bytes <= place.bytes, culprit, "is viewed past its end")?;
        require(contents.value == Some(value), culprit, "is overwritten while it is alive")?;
        if access.is_input() {
            return require(contents.written.covers(tensor), culprit, "is read before it is written");
        }
        if access.is_result() {
            contents.written.add(tensor);
        }
        Ok(())
    }
}
