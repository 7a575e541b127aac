//! H3 has two DiTs: one for references, and one for all else. A command may need both.

use crate::error::Result;
use h3run_plan::Component;

/// Something for each DiT that a command uses.
#[derive(Clone)]
pub struct PerDit<T> {
    /// The value for the first shot's DiT, which also serves programs that run no DiT.
    pub first: T,
    /// The other DiT and its value, if a later shot needs it.
    pub second: Option<(Component, T)>,
}

impl<T> PerDit<T> {
    pub fn of(&self, dit: Component) -> &T {
        match &self.second {
            Some((own, second)) if *own == dit => second,
            _ => &self.first,
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        [&self.first].into_iter().chain(self.second.as_ref().map(|(_, second)| second))
    }

    pub fn try_map<U>(&self, mut convert: impl FnMut(&T) -> Result<U>) -> Result<PerDit<U>> {
        let first = convert(&self.first)?;
        let Some((dit, second)) = &self.second else { return Ok(PerDit { first, second: None }) };
        Ok(PerDit { first, second: Some((*dit, convert(second)?)) })
    }
}
