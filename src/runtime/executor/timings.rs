//! How long a run took, by pass and by stage.

use h3run_plan::Stage;

#[derive(Debug, Default, serde::Serialize)]
pub struct Timings {
    pub pass_seconds: Vec<f64>,
    pub stages: Vec<StageTiming>,
}

#[derive(Debug, serde::Serialize)]
pub struct StageTiming {
    pub name: Stage,
    pub seconds: f64,
    pub read_bytes: u64,
    /// How long the device was idle because weights had not arrived.
    pub read_wait_seconds: f64,
}

impl Timings {
    /// Adds another run's timings. Stages that have the same name are summed.
    pub fn add(&mut self, other: Self) {
        self.pass_seconds.extend(other.pass_seconds);
        for stage in other.stages {
            match self.stages.iter_mut().find(|known| known.name == stage.name) {
                Some(known) => {
                    known.seconds += stage.seconds;
                    known.read_bytes += stage.read_bytes;
                    known.read_wait_seconds += stage.read_wait_seconds;
                }
                None => self.stages.push(stage),
            }
        }
    }
}
