//! Memory for the checks that read files.

use crate::error::{Error, Result};
use memmap2::MmapMut;

/// A buffer that is aligned for direct reads. Its pages are present, so that no page fault is timed.
pub fn staging(bytes: usize) -> Result<MmapMut> {
    let mut map =
        MmapMut::map_anon(bytes).map_err(|error| Error::failed(format!("no memory to read into: {error}")))?;
    _ = map.advise(memmap2::Advice::HugePage);
    map.fill(0);
    Ok(map)
}
