//! Helpers for the unit tests.

#[allow(unsafe_code)]
pub mod allocations;
#[path = "../../tests/common/checks.rs"]
pub mod checks;
