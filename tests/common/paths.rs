//! Where the tests find the binary, the checkout and room for their files.
//!
//! `.ci/gpu` runs tests that were built on another machine, so a variable in the environment overrides the path that
//! cargo gave when it compiled them.

#![allow(dead_code, reason = "each test binary uses some of these")]

use std::path::PathBuf;

macro_rules! path_from {
    ($variable:literal) => {
        std::env::var_os($variable).map_or_else(|| PathBuf::from(env!($variable)), PathBuf::from)
    };
}

pub fn h3run() -> PathBuf {
    path_from!("CARGO_BIN_EXE_h3run")
}

/// A folder on a disk, which direct reads need. /tmp may be in memory.
pub fn scratch() -> PathBuf {
    path_from!("CARGO_TARGET_TMPDIR")
}

pub fn in_checkout(path: &str) -> PathBuf {
    path_from!("CARGO_MANIFEST_DIR").join(path)
}
