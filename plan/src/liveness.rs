//! What programs ask of an arena: how large each buffer must be, and which buffers are alive together.

use crate::layout::ALIGNMENT_BYTES;
use crate::{Base, Op, Program, Stage};
use std::collections::HashSet;

/// The union of the needs of one or more programs. Buffers are indices into `names`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Demand {
    pub names: Vec<String>,
    pub capacities_bytes: Vec<u64>,
    /// For each stage, the different sets of buffers that are alive at one op, in order of first appearance.
    pub stages: Vec<(Stage, Vec<Vec<usize>>)>,
}

impl Demand {
    pub fn of(program: &Program) -> Self {
        let mut demand = Self::default();
        demand.add(program);
        demand
    }

    pub fn add(&mut self, program: &Program) {
        let buffers: Vec<usize> = program.buffers.iter().map(|name| self.buffer(name)).collect();
        let held = program.stages.iter().flat_map(|stage| program.held(stage));
        for value in held.chain(program.values.iter().copied()) {
            let capacity = &mut self.capacities_bytes[buffers[value.buffer as usize]];
            *capacity = value.bytes.next_multiple_of(ALIGNMENT_BYTES).max(*capacity);
        }

        let (mut lifetimes, mut alive) = (Lifetimes::of(program), Vec::new());
        for stage in &program.stages {
            let held: Vec<usize> = program.held(stage).map(|value| buffers[value.buffer as usize]).collect();
            let moments = self.moments(stage.id);
            let mut seen: HashSet<Vec<usize>> = moments.iter().cloned().collect();
            let mut moment = Vec::new();
            for (index, op) in stage.ops.iter().enumerate() {
                let (born, died) = lifetimes.step(op);
                alive.extend(born.iter().map(|&buffer| buffers[buffer as usize]));
                if index == 0 || !born.is_empty() {
                    moment.clear();
                    moment.extend(alive.iter().chain(&held));
                    moment.sort_unstable();
                    if !seen.contains(&moment) {
                        seen.insert(moment.clone());
                        moments.push(moment.clone());
                    }
                }
                alive.retain(|&buffer| died.iter().all(|&dead| buffers[dead as usize] != buffer));
            }
        }
    }

    /// The most that is alive at once, which no placement can beat.
    pub fn lower_bound_bytes(&self) -> u64 {
        self.stages.iter().map(|(_, moments)| self.most_alive_bytes(moments)).max().unwrap_or(0)
    }

    pub(crate) fn most_alive_bytes(&self, moments: &[Vec<usize>]) -> u64 {
        moments.iter().map(|alive| alive.iter().map(|&buffer| self.capacities_bytes[buffer]).sum()).max().unwrap_or(0)
    }

    fn buffer(&mut self, name: &str) -> usize {
        self.names.iter().position(|known| known == name).unwrap_or_else(|| {
            self.names.push(name.into());
            self.capacities_bytes.push(0);
            self.names.len() - 1
        })
    }

    fn moments(&mut self, stage: Stage) -> &mut Vec<Vec<usize>> {
        let index = self.stages.iter().position(|(name, _)| *name == stage).unwrap_or_else(|| {
            self.stages.push((stage, Vec::new()));
            self.stages.len() - 1
        });
        &mut self.stages[index].1
    }
}

/// Fills each buffer with NaN before its value is first written and after it is last used, so that any use of dead
/// memory spoils the result.
pub fn poison_dead_memory(program: &Program) -> Program {
    let (mut poisoned, mut lifetimes) = (program.clone(), Lifetimes::of(program));
    for stage in &mut poisoned.stages {
        for op in std::mem::take(&mut stage.ops) {
            let (born, died) = lifetimes.step(&op);
            stage.ops.extend(born.iter().map(|&buffer| Op::Poison(buffer)));
            stage.ops.push(op);
            stage.ops.extend(died.iter().map(|&buffer| Op::Poison(buffer)));
        }
    }
    poisoned
}

/// Walks a program's ops in order. A value is alive at the op that first names it, and at the one that last does.
struct Lifetimes<'a> {
    program: &'a Program,
    uses: Vec<u32>,
    uses_so_far: Vec<u32>,
    born: Vec<u32>,
    died: Vec<u32>,
}

impl<'a> Lifetimes<'a> {
    fn of(program: &'a Program) -> Self {
        let mut uses = vec![0; program.values.len()];
        program.ops().for_each(|op| for_each_value(op, |value| uses[value] += 1));
        Self { program, uses_so_far: vec![0; uses.len()], uses, born: Vec::new(), died: Vec::new() }
    }

    /// The buffers whose values begin and end at the next op.
    fn step(&mut self, op: &Op) -> (&[u32], &[u32]) {
        self.born.clear();
        self.died.clear();
        for_each_value(op, |value| {
            let buffer = self.program.values[value].buffer;
            if self.uses_so_far[value] == 0 {
                self.born.push(buffer);
            }
            self.uses_so_far[value] += 1;
            if self.uses_so_far[value] == self.uses[value] {
                self.died.push(buffer);
            }
        });
        (&self.born, &self.died)
    }
}

fn for_each_value(op: &Op, mut visit: impl FnMut(usize)) {
    op.for_each_operand(|tensor, _| {
        if let Base::Value(value) = tensor.base {
            visit(value as usize);
        }
    });
}
