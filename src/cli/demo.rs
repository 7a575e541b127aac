//! `h3run demo`: the whole pipeline, on a tiny model that it writes.

use super::args::{DemoArgs, GenerateArgs, ScheduleArgs, SizeArgs, TakeArgs, WeightArgs};
use super::generate::generate;
use super::say;
use crate::error::{Error, Result};
use crate::weights::tiny;

pub fn demo(DemoArgs { keep_model, run }: DemoArgs) -> Result {
    let failed = |error| Error::failed(format!("cannot write the demo's model: {error}"));
    let scratch = tempfile::tempdir().map_err(failed)?;
    let folder = keep_model.unwrap_or_else(|| scratch.path().join("demo"));
    if folder.read_dir().is_ok_and(|mut entries| entries.next().is_some()) {
        return Err(Error::bad_input(format!(
            "--keep-model {}: the folder is not empty; name a new one",
            folder.display()
        )));
    }
    tiny::write(&folder, &tiny::model()).map_err(failed)?;
    say("This demo runs the whole pipeline on a tiny model with random weights, so its picture and sound are noise.");
    let take = TakeArgs {
        prompt: Some("A robotic arm pours liquid into a glass.".into()),
        size: SizeArgs { width: Some(96), height: Some(64), num_frames: Some(107), ..SizeArgs::default() },
        schedule: ScheduleArgs { passes: Some(2), ..ScheduleArgs::default() },
        ..TakeArgs::default()
    };
    let weights = WeightArgs { model_path: Some(folder), ..WeightArgs::default() };
    generate(&GenerateArgs { take, weights, run, ..GenerateArgs::default() })
}
