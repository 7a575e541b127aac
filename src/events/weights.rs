//! Events from finding, fetching and opening weights.

use std::path::Path;
use std::time::Duration;

pub enum WeightsEvent<'a> {
    Fetching { bytes: u64, folder: &'a Path, model_page: &'a str },
    Fetched { done_bytes: u64, total_bytes: u64, time_left: Duration },
    WaitingForLock { path: &'a Path },
    RateLimited { answer: &'a str, pause: Duration },
    TokenRejected { answer: &'a str },
    Refreshed { id: &'a str, old_commit: &'a str, new_commit: &'a str },
}
