//! Performs `Step::EncodePrompts`, which every rank does for itself.

use super::inputs;
use super::runner::Runner;
use crate::error::Result;
use crate::job::ProgramSpec;
use crate::request::Shot;
use crate::runtime::executor::Discard;
use crate::runtime::inputs::Inputs;
use h3run_plan::{Item, Op, Spooled};
use std::collections::BTreeSet;

/// Runs the shared program. Inputs and results go through the spool, so only one shot's are in memory at a time.
pub fn encode(runner: &mut Runner, spec: &ProgramSpec, shots: &[Shot]) -> Result {
    let (program, resolved) = (runner.trace(spec)?, runner.resolved);
    let mut wanted = vec![BTreeSet::new(); shots.len()];
    for op in program.ops() {
        if let Op::Restore(Spooled { take, item: Item::Input(input) }, ..) = *op {
            wanted[take as usize].insert(input);
        }
    }
    for ((index, shot), wanted) in (0..).zip(shots).zip(wanted).filter(|(_, wanted)| !wanted.is_empty()) {
        resolved.control.check()?;
        let config = &resolved.checkpoint(&shot.request).weights.config;
        let mut loaded = shot.setup.load_inputs(&resolved.control.stop)?;
        for input in wanted {
            let table = loaded.remove(&input).unwrap_or_else(|| inputs::compute(input, config, &shot.request));
            runner.spool.write(Spooled { take: index, item: Item::Input(input) }, 0, &table)?;
        }
    }
    runner.run_alone(spec, &program, Inputs::new(), &mut Discard)
}
