//! Finds the decoder that `--decoder` asks for.

use super::finder::holds;
use super::{light_decoder, sol_decoder};
use crate::error::{Error, Result};
use crate::events::WeightsEvent;
use crate::weights::options::{DecoderChoice, Purpose};
use crate::weights::sources::store::Store;
use h3run_plan::Component;
use std::path::{Path, PathBuf};

pub enum FoundDecoder {
    Full,
    /// TAEH3. A plan does not need the file, since its sizes are fixed.
    Light(Option<PathBuf>),
    /// Sol-H3-VAE, or a decoder like the video VAE's.
    Replacement(PathBuf),
    /// Sol-H3-VAE, for a plan that would have to fetch it.
    AssumedSol,
}

/// Fetches the file if need be, unless this is for a plan. `base` is `--model-path`.
pub fn find(
    choice: &DecoderChoice,
    base: Option<&Store>,
    purpose: Purpose,
    announcements: &mut Vec<WeightsEvent<'static>>,
) -> Result<FoundDecoder> {
    Ok(match choice {
        DecoderChoice::Full => FoundDecoder::Full,
        DecoderChoice::Light => FoundDecoder::Light(light_decoder::find(base, purpose, announcements)?),
        DecoderChoice::Sol => {
            sol_decoder::find(base, purpose, announcements)?.map_or(FoundDecoder::AssumedSol, FoundDecoder::Replacement)
        }
        DecoderChoice::File(path) => identify(path)?,
    })
}

fn identify(path: &Path) -> Result<FoundDecoder> {
    let refusal = |problem: &str| Error::bad_input(problem).at(format!("--decoder {}", path.display()));
    if !path.is_file() {
        return Err(refusal("there is no such file").remedy("give `full`, `sol`, `light`, or a decoder's file"));
    }
    if holds(path, Component::LightDecoder)? {
        return Ok(FoundDecoder::Light(Some(path.into())));
    }
    if holds(path, Component::Decoder)? {
        return Ok(FoundDecoder::Replacement(path.into()));
    }
    let problem = "it is not Sol-H3-VAE or a decoder like H3's, and it lacks the tensors of TAEH3, whose file name a 2D \
                   preview decoder shares";
    Err(refusal(problem).remedy("give --decoder sol or --decoder light, which find or fetch the right file"))
}
