//! Everything that the Hub client tells the user, other than errors and the progress bar.

use std::fmt::{self, Display};
use std::path::Path;
use std::time::Duration;

use indicatif::{DecimalBytes, HumanDuration};

pub const LOGIN_REMEDY: &str = "run `hf auth login`, or set HF_TOKEN to a valid token";

pub enum Notice<'a> {
    Fetching { bytes: u64, folder: &'a Path, model_page: &'a str },
    Fetched { done_bytes: u64, total_bytes: u64, time_left: Duration },
    WaitingForLock { path: &'a Path },
    RateLimited { answer: &'a str, pause: Duration },
    TokenRejected { answer: &'a str },
    Refreshed { id: &'a str, old_commit: &'a str, new_commit: &'a str },
}

impl Notice<'_> {
    pub fn tell(self) {
        crate::cli::say(self);
    }
}

impl Display for Notice<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Self::Fetching { bytes, folder, model_page } => write!(
                f,
                "Fetching {} to {}\nUse of the model is subject to its licence: see {model_page}",
                DecimalBytes(bytes),
                folder.display()
            ),
            Self::Fetched { done_bytes, total_bytes, time_left } => {
                let (done, total) = (DecimalBytes(done_bytes), DecimalBytes(total_bytes));
                write!(f, "Fetched {done} of {total}, {} left", HumanDuration(time_left))
            }
            Self::WaitingForLock { path } => write!(f, "Waiting for another download to release {}", path.display()),
            Self::RateLimited { answer, pause } => write!(f, "{answer}; waiting {} s, as it asks", pause.as_secs()),
            Self::TokenRejected { answer } => write!(
                f,
                "warning: {answer}, so the token may have expired, and h3run tries without it; {LOGIN_REMEDY}"
            ),
            Self::Refreshed { id, old_commit, new_commit } if old_commit == new_commit => {
                write!(f, "{id} is already at its newest commit, {new_commit}")
            }
            Self::Refreshed { id, old_commit, new_commit } => {
                write!(f, "{id} moved from commit {old_commit} to {new_commit}")
            }
        }
    }
}
