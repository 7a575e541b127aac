pub mod inputs;
pub mod memory;
pub mod output;
pub mod planner;
pub mod prompt;
pub mod resume;
#[cfg(test)]
mod tests;
