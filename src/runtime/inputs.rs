//! The host's tables, which `Upload` ops copy into the arena.

use h3run_plan::Input;
use std::collections::BTreeMap;

/// The bytes of each table.
pub type Inputs = BTreeMap<Input, Vec<u8>>;
