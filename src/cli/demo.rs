//! The tiny model with random weights, on which h3run can be tried without a download.

use super::args::DemoArgs;
use super::commands::generate;
use super::gather::set_style;
use super::terminal::say;
use crate::error::{Error, Result};
use crate::request::settings::Settings;
use crate::weights::{DecoderChoice, tiny};
use h3run_plan::Bytes;
use std::io;
use std::path::Path;

pub fn demo(DemoArgs { keep_model, run }: DemoArgs) -> Result {
    let mut settings = Settings { run, ..Settings::default() };
    set_style(&settings);
    let scratch = tempfile::tempdir().map_err(unwritable)?;
    let folder = keep_model.unwrap_or_else(|| scratch.path().join("demo"));
    if folder.read_dir().is_ok_and(|mut entries| entries.next().is_some()) {
        let place = format!("--keep-model {}", folder.display());
        return Err(Error::bad_input("the folder is not empty").at(place).remedy("name a new one"));
    }
    let (decoder, has_draft_passes) =
        (settings.run.lossy.decoder(true), settings.run.lossy.preset().has_draft_passes());
    write_model(&folder, &[decoder], has_draft_passes).map_err(unwritable)?;
    (settings.shot.size.width, settings.shot.size.height) = (Some(96), Some(64));
    settings.shot.prompt = Some("A robotic arm pours liquid into a glass.".into());
    generate(on_tiny_model(&folder, settings))
}

/// Gives `settings` a tiny model with the parts of every preset. The model is written to `folder`, unless it is there.
pub fn use_tiny_model(folder: &Path, settings: Settings) -> Result<Settings> {
    if !folder.exists() {
        // The folder gets its name only when it is whole.
        let scratch = tempfile::tempdir_in(folder.parent().unwrap_or(folder)).map_err(unwritable)?;
        let written = write_model(scratch.path(), &[DecoderChoice::Light, DecoderChoice::Sol], true);
        written.and_then(|()| std::fs::rename(scratch.path(), folder)).map_err(unwritable)?;
    }
    Ok(on_tiny_model(folder, settings))
}

fn write_model(folder: &Path, decoders: &[DecoderChoice], has_upscaler: bool) -> io::Result<()> {
    tiny::write(folder, &tiny::model())?;
    if decoders.contains(&DecoderChoice::Light) {
        tiny::write_light_decoder(folder)?;
    }
    if decoders.contains(&DecoderChoice::Sol) {
        tiny::write_sol_decoder(folder, &tiny::model())?;
    }
    if has_upscaler {
        tiny::write_upscaler(folder)?;
    }
    Ok(())
}

/// The settings, over those of a video that is small enough for any CPU.
fn on_tiny_model(folder: &Path, settings: Settings) -> Settings {
    say("This demo runs the whole pipeline on a tiny model with random weights, so its picture and sound are noise.");
    let mut small = Settings::default();
    let (size, schedule) = (&mut small.shot.size, &mut small.shot.schedule);
    (size.short_edge, size.num_frames, schedule.passes) = (Some(64), Some(107), Some(2));
    (small.weights.model_path, small.run.no_config) = (Some(folder.into()), true);
    small.run.preferences.prompt_cache = Some(Bytes(0));
    settings.over(&small)
}

fn unwritable(cause: io::Error) -> Error {
    Error::failed("cannot write the demo's model").caused_by(cause)
}
