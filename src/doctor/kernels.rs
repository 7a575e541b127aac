//! Every CUDA kernel against its reference on the CPU.

use super::report::{DISTRUST, Findings};
use crate::error::{Error, Result};
use crate::runtime::cuda::parity::{CASES, Parity};
use crate::runtime::cuda::{Gpu, Images};
use serde::Serialize;
use std::fmt;

#[derive(Serialize)]
pub struct Kernels {
    launches: usize,
    cases: Vec<Case>,
}

#[derive(Serialize)]
struct Case {
    name: &'static str,
    problem: Option<String>,
}

pub fn check(gpu: &Gpu, images: &Images) -> Result<Kernels> {
    let mut parity = Parity::new(gpu, images)?;
    let cases =
        CASES.iter().map(|&(name, case)| Case { name, problem: case(&mut parity).err().map(|e| e.to_string()) });
    Ok(Kernels { cases: cases.collect(), launches: parity.launches() })
}

impl Kernels {
    fn failures(&self) -> impl Iterator<Item = (&str, &str)> {
        self.cases.iter().filter_map(|case| Some((case.name, case.problem.as_deref()?)))
    }
}

impl Findings for Kernels {
    fn problem(&self) -> Option<Error> {
        self.failures().next().map(|(name, problem)| Error::failed(format!("{name}: {problem}")))
    }
}

impl fmt::Display for Kernels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (all, wrong) = (self.cases.len(), self.failures().count());
        writeln!(f, "{} of {all} cases agree with the CPU, over {} launches", all - wrong, self.launches)?;
        for (name, problem) in self.failures() {
            writeln!(f, "{name}: {problem}")?;
        }
        if wrong > 0 {
            writeln!(f, "{DISTRUST}")?;
        }
        Ok(())
    }
}
