//! Events from preparing a GPU, and the link to other ranks, for a program.

use h3run_plan::{Ranks, Shape};
use std::fmt::Display;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

pub enum RuntimeEvent<'a> {
    Tuning { shapes: usize },
    MethodDiffers { method: &'a dyn Display, shape: &'a dyn Display },
    OtherAlgorithm { weight: Shape, rows: u32 },
    TuningNotSaved { error: &'a io::Error },
    LinkSetUpBadly { warning: &'a str },
    WaitingForRanks { ranks: Ranks, gpu: u32, address: SocketAddr, patience: Duration },
}
