//! The ways in which a run can end badly, each with its exit status.

use std::fmt::Display;
use std::path::Path;

pub type Result<T = (), E = Error> = std::result::Result<T, E>;

/// Each message names the file or flag, the cause and the remedy.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// A bad request or a bad file.
    #[error("{0}")]
    BadInput(String),
    #[error("{0}")]
    DoesNotFit(String),
    #[error("interrupted")]
    Interrupted,
    #[error("{0}")]
    Failed(String),
}

impl Error {
    pub fn bad_file(path: &Path, problem: impl Display) -> Self {
        Self::BadInput(format!("{}: {problem}", path.display()))
    }

    /// With `place` before its message.
    pub fn within(self, place: &str) -> Self {
        match self {
            Self::BadInput(message) => Self::BadInput(format!("{place}{message}")),
            Self::DoesNotFit(message) => Self::DoesNotFit(format!("{place}{message}")),
            Self::Failed(message) => Self::Failed(format!("{place}{message}")),
            Self::Interrupted => self,
        }
    }

    pub fn exit_status(&self) -> u8 {
        match self {
            Self::Failed(_) => 1,
            Self::BadInput(_) => 2,
            Self::DoesNotFit(_) => 3,
            Self::Interrupted => 130,
        }
    }
}
