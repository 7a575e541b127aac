//! Events from preparing a GPU for a program.

use std::fmt::Display;
use std::io;

pub enum RuntimeEvent<'a> {
    Tuning { shapes: usize },
    MethodDiffers { method: &'a dyn Display, shape: &'a dyn Display },
    TuningNotSaved { error: &'a io::Error },
}
