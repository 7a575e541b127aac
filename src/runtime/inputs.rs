//! The host's tables, which `Upload` ops copy into the arena.

use h3run_plan::Input;
use std::collections::BTreeMap;

/// The bytes of each table.
pub type Inputs = BTreeMap<Input, Vec<u8>>;

pub fn bytes_of<T: bytemuck::Pod>(values: impl AsRef<[T]>) -> Vec<u8> {
    bytemuck::cast_slice(values.as_ref()).into()
}
