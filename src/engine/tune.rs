//! Tunes the int8 matmuls of a command's takes, in place of running them.

use super::resolved::Resolved;
use crate::error::{Error, Result};
use crate::memory::Budget;
use crate::request::settings::DeviceChoice;
use crate::runtime::cuda::{self, Timed, Workload};
use h3run_plan::Scope;
use std::collections::HashSet;

/// Times the int8 matmuls again. It refuses what a run would refuse for lack of memory, though it needs less.
pub fn tune(resolved @ Resolved { machine, planners, .. }: &Resolved) -> Result<Vec<Timed>> {
    let Some(gpu) = machine.gpu() else {
        let error = Error::bad_input("only a GPU is tuned, and this request would not run on one").at("--device");
        return Err(error.remedy("use --device cuda, and see `h3run doctor` if no GPU is found"));
    };
    machine.check_software(DeviceChoice::Cuda)?;
    resolved.job(resolved.starts_from_scratch(), false)?;
    let (mut workload, mut shapes) = (Workload::default(), HashSet::new());
    for shot in resolved.shots().filter(|shot| shapes.insert(shot.request.shape())) {
        workload.add(&planners.of(&shot.request).trace(&planners.worst_case(shot), Scope::WHOLE));
    }
    if workload.is_empty() {
        return Ok(Vec::new());
    }
    let workspace_bytes = planners.each.first.target.workspace_bytes();
    Budget::confirm_available(Some(gpu), workspace_bytes + workload.bytes())?;
    cuda::tune_again(gpu, &workload, workspace_bytes)
}
