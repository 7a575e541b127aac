//! Reports a download's progress as events.

use std::path::Path;

use crate::events::{WeightsEvent, emit};

/// Reports a download's progress. Dropping it reports the end, so that a failure ends the progress bar too.
pub struct DownloadProgress {
    is_reported: bool,
}

impl DownloadProgress {
    pub fn begin(total_bytes: u64, folder: &Path, model_page: &str) -> Self {
        emit(WeightsEvent::FetchBegan { total_bytes, folder, model_page });
        Self { is_reported: true }
    }

    /// A progress that reports nothing, for small files.
    pub fn silent() -> Self {
        Self { is_reported: false }
    }

    pub fn advance(&self, bytes: u64) {
        self.report(WeightsEvent::FetchAdvanced { bytes });
    }

    /// Accounts for bytes that must be fetched again.
    pub fn extend(&self, bytes: u64) {
        self.report(WeightsEvent::FetchExtended { bytes });
    }

    fn report(&self, event: WeightsEvent) {
        if self.is_reported {
            emit(event);
        }
    }
}

impl Drop for DownloadProgress {
    fn drop(&mut self) {
        self.report(WeightsEvent::FetchEnded);
    }
}
