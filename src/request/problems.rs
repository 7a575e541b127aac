//! The lines of a batch that cannot be made. They are collected, so that they can all be listed at once or skipped.

use super::submission::Submission;
use crate::error::{Error, ErrorKind, Result};
use crate::events::{JobEvent, emit};
use std::collections::BTreeMap;

/// Something for each of a command's lines, by the line's index.
pub type Lines<T> = BTreeMap<usize, T>;

pub struct Problems {
    is_batch: bool,
    keeps_going: bool,
    errors: Lines<Error>,
}

impl Problems {
    pub fn new(submission: &Submission) -> Self {
        let (is_batch, keeps_going) = (submission.is_batch(), submission.settings.sampling.keep_going);
        Self { is_batch, keeps_going, errors: BTreeMap::new() }
    }

    /// Passes each line through `phase`, and drops those that fail. It is an error if that leaves none. Outside a batch
    /// there is only one line, so its error is returned at once.
    pub fn sift<T, U>(&mut self, lines: Lines<T>, mut phase: impl FnMut(T) -> Result<U>) -> Result<Lines<U>> {
        let mut good = Lines::new();
        for (index, line) in lines {
            match phase(line) {
                Ok(line) => _ = good.insert(index, line),
                Err(error) if !self.is_batch || error.kind() == ErrorKind::Interrupted => return Err(error),
                Err(error) => _ = self.errors.insert(index, error),
            }
        }
        if good.is_empty() { Err(Error::all(self.errors.values().cloned())) } else { Ok(good) }
    }

    /// Drops the lines that fail `check`, as [`Self::sift`] does.
    pub fn check<T>(&mut self, lines: Lines<T>, mut check: impl FnMut(&T) -> Result) -> Result<Lines<T>> {
        self.sift(lines, |line| check(&line).map(|()| line))
    }

    /// Whether the command will be refused, whatever else is found.
    pub fn is_fatal(&self) -> bool {
        !self.errors.is_empty() && !self.keeps_going
    }

    /// Refuses the command, or else reports the lines that it leaves out and returns the kinds of their errors.
    pub fn settle(&self) -> Result<Vec<ErrorKind>> {
        if self.is_fatal() {
            return Err(Error::all(self.errors.values().cloned()));
        }
        for problem in self.errors.values() {
            emit(JobEvent::Skipped { problem });
        }
        Ok(self.errors.values().map(Error::kind).collect())
    }
}
