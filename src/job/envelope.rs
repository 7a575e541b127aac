//! The user's own envelope, from `--plan`.

use crate::error::{Error, Result};
use crate::request::settings::DeviceChoice;
use crate::request::{Defaults, Shot};
use crate::weights::read_text;
use h3run_plan::{Device, Envelope, EnvelopeError, Layout, Model, Request, Schedule, Target};
use std::path::{Path, PathBuf};

const FILE_BYTES_MAX: u64 = 1 << 20;

pub struct EnvelopeFile {
    path: PathBuf,
    envelope: Envelope,
}

impl EnvelopeFile {
    pub fn read(path: &Path) -> Result<Self> {
        let envelope =
            Envelope::parse(&read_text(path, FILE_BYTES_MAX)?).map_err(|error| Error::bad_file(path, error))?;
        Ok(Self { path: path.into(), envelope })
    }

    /// The envelope's device, unless `--device` contradicts it.
    pub fn device(&self, choice: DeviceChoice) -> Result<DeviceChoice> {
        let planned = if self.envelope.device == Device::Cuda { DeviceChoice::Cuda } else { DeviceChoice::Cpu };
        if choice != DeviceChoice::Auto && choice != planned {
            let error = Error::bad_file(&self.path, "its `device` is not the one that --device asks for");
            return Err(error.remedy("change one of them"));
        }
        Ok(planned)
    }

    /// The envelope's longest sequence, which `plan` shows unless flags ask for another.
    pub fn largest(&self) -> Result<Defaults> {
        let requests = self.envelope.largest_requests().map_err(|problem| Error::bad_file(&self.path, problem))?;
        Ok(requests.into_iter().max_by_key(Request::rows).map_or(Defaults::USUAL, |request| Defaults {
            canvas: [request.width, request.height],
            frames: request.frames,
            passes: request.schedule.passes(),
            tokens: self.envelope.tokens_max,
            ..Defaults::USUAL
        }))
    }

    pub fn place(&self, model: &Model, target: Target, shots: &[&Shot]) -> Result<(PathBuf, Layout)> {
        let schedules = || shots.iter().map(|shot| &shot.request.schedule);
        let method = schedules().map(Schedule::method).max().unwrap_or_default();
        match self.envelope.plan(model, &[target], schedules().any(Schedule::skips_passes), method) {
            Ok(layout) => Ok((self.path.clone(), layout)),
            Err(error @ EnvelopeError::OverBudget { .. }) => Err(Error::does_not_fit(error).at(self.path.display())),
            Err(error @ EnvelopeError::Unsound(_)) => Err(Error::failed(error).at(self.path.display())),
            Err(error) => Err(Error::bad_file(&self.path, error)),
        }
    }
}
