//! What a line takes from the file that it edits or continues, if h3run made that.

use super::like::Like;
use super::lines::Line;
use super::settings::{EditSettings, Layer, Settings};
use super::sound_choice::SoundChoice;
use crate::error::Result;
use crate::store::destinations::NamedFile;
use crate::store::latents::{About, LatentFile};
use h3run_plan::Modality;

/// Gives a batch's line the prompt and the settings of its source, where neither it nor the command has its own.
pub fn with_settings_of_source(mut line: Line, command: &Settings, inputs: &mut Vec<NamedFile>) -> Result<Line> {
    if line.settings.shot.edit.source.is_some() {
        let inherited = Like::of_source(&line.settings.clone().over(command), command);
        let inherited = inherited.map_err(|error| error.on_line(&line.place))?;
        inputs.extend(inherited.inputs());
        line.settings.fill_from(&inherited);
    }
    Ok(line)
}

/// Gives a shot the soundtrack that the latents which it continues or edits were made to fit, and adds that to `inputs`.
pub fn inherit_soundtrack(edit: &mut EditSettings, inputs: &mut Vec<NamedFile>) -> Result {
    // `--keep video` asks for new sound.
    if edit.soundtrack.is_some() || edit.no_soundtrack || edit.kept_modality() == Some(Modality::Video) {
        return Ok(());
    }
    let Some(latents) = edit.r#continue.as_ref().or(edit.source.as_ref()) else { return Ok(()) };
    if latents.is_file()
        && About::of_file(latents).is_some_and(|about| about.soundtrack.is_some())
        && let Some((path, _)) = SoundChoice::AsSampled.soundtrack_for(&LatentFile::open(latents)?)?
    {
        inputs.push(NamedFile { source: "--soundtrack".into(), path: path.clone() });
        edit.soundtrack = Some(path);
    }
    Ok(())
}
