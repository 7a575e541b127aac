//! How much memory a run may take, and the checks that keep it from freezing the machine.

mod budget;
mod claims;
pub mod system;
mod watchdog;

pub use budget::Budget;
pub use claims::Claim;
pub use watchdog::Watchdog;
