//! From flags to the pipeline's options. Flags that are two ways of saying one thing become one option here.

use super::args::{GenerateArgs, RunArgs, WeightArgs};
use super::record;
use super::settings::Settings;
use super::takes::takes;
use super::terminal;
use super::values::lora_strength;
use crate::error::{Error, Result};
use crate::pipeline::{Options, RunOptions};
use crate::weights::{DecoderChoice, LoraChoice, QkvLayout, Store, WeightOptions, find_lora};
use clap::ValueEnum;
use std::path::Path;

/// For a command that makes no video. It refuses a bad line even with `--keep-going`, and has no previews on the
/// terminal.
pub fn options(settings: &Settings) -> Result<Options> {
    let args: GenerateArgs = settings.flags.parse()?;
    let takes = takes(settings, &args)?;
    let GenerateArgs { fresh: is_fresh, no_decode, save_latents, preview, batch, .. } = args;
    let weights = weight_options(&args.weights, args.run.lossy.decoder(!no_decode))?;
    let (decodes, is_batch, run) = (!no_decode, batch.is_some(), run_options(&args.run)?);
    let [save_latents, preview] = [save_latents, preview].map(|path| path.filter(|_| run.ranks.ranks().is_leader()));
    Ok(Options {
        takes,
        run_tags: record::of_run(&settings.flags, &args.weights, &weights),
        expected_weights: settings.like.weights.clone(),
        weights: WeightOptions { wants_light_preview: preview.is_some(), ..weights },
        run: RunOptions { is_fresh, decodes, save_latents, preview, is_batch, ..run },
    })
}

/// For a command that makes videos.
pub fn options_to_run(settings: &Settings) -> Result<Options> {
    let (options, keeps_going) = (options(settings)?, settings.flags.has("keep-going"));
    let shows_previews = terminal::can_draw_in_colour() && !settings.flags.has("no-preview");
    Ok(Options { run: RunOptions { keeps_going, shows_previews, ..options.run }, ..options })
}

/// Only the leader writes files.
pub fn run_options(args: &RunArgs) -> Result<RunOptions> {
    let ranks = args.ranks.options()?;
    let [dump, report, save_frames] =
        [&args.dump, &args.report, &args.save_frames].map(|path| path.clone().filter(|_| ranks.ranks().is_leader()));
    Ok(RunOptions {
        device: args.device,
        ranks,
        lossy: args.lossy.options(),
        memory: args.memory,
        envelope: args.plan.clone(),
        io: args.io,
        output: args.output.clone(),
        decodes: true,
        save_latents: None,
        dump,
        report,
        save_frames,
        preview: None,
        shows_previews: false,
        quality: args.quality,
        has_metadata: !args.no_metadata,
        is_batch: false,
        keeps_going: false,
        is_fresh: false,
    })
}

pub fn weight_options(args: &WeightArgs, decoder: DecoderChoice) -> Result<WeightOptions> {
    let WeightArgs {
        model_path, transformer, text_encoder, vae, audio_vae, tokenizer, qkv_layout, vsa_sparsity, ..
    } = args.clone();
    if !args.lora_strength.is_empty() && args.lora_strength.len() != args.lora.len() {
        return Err(Error::bad_input("give one for each --lora, or write --lora FILE:STRENGTH").at("--lora-strength"));
    }
    let options = WeightOptions {
        model_path,
        transformer,
        text_encoder,
        vae,
        audio_vae,
        tokenizer,
        qkv_layout,
        loras: Vec::new(),
        sparsity: vsa_sparsity,
        decoder,
        wants_light_preview: false,
    };
    let mut loras = Vec::new();
    for (index, given) in args.lora.iter().enumerate() {
        let (name, own_strength, qkv_layout) = split_lora(given)?;
        let flag_strength = args.lora_strength.get(index).copied();
        if own_strength.is_some() && flag_strength.is_some() {
            let problem = format!("--lora {} has a strength, and so has --lora-strength", given.display());
            return Err(Error::bad_input(problem).remedy("give one"));
        }
        let strength = own_strength.or(flag_strength).unwrap_or(1.0);
        loras.push(LoraChoice { path: find_lora(name, &options)?, strength, qkv_layout });
    }
    Ok(WeightOptions { loras, ..options })
}

/// A `--lora` as its file, its strength and its order of qkv rows. A file's own name may have colons in it.
fn split_lora(given: &Path) -> Result<(&Path, Option<f32>, Option<QkvLayout>)> {
    let Some(text) = given.to_str() else { return Ok((given, None, None)) };
    if given.exists() {
        return Ok((given, None, None));
    }
    let (rest, qkv_layout) = split_qkv_layout(text);
    if Path::new(rest).exists() {
        return Ok((Path::new(rest), None, qkv_layout));
    }
    let (name, strength) = split_strength(rest);
    // What is left may still be a file and something mistyped.
    let is_lora = |name: &str| Path::new(name).exists() || Store::split_hub_file(Path::new(name)).is_some();
    if !is_lora(name) && name.match_indices(':').any(|(colon, _)| is_lora(&name[..colon])) {
        let remedy = "give a number from -100 to 100, then `stacked` or `interleaved`, or only one of the two";
        return Err(Error::bad_input(format!("--lora {text}: after the colon, {remedy}")));
    }
    Ok((Path::new(name), strength, qkv_layout))
}

/// A `--lora` as its file, and the rest of its text. It goes by the text alone, so it suits files that are elsewhere.
pub fn split_lora_text(text: &str) -> (&str, &str) {
    let (name, _) = split_strength(split_qkv_layout(text).0);
    text.split_at(name.len())
}

fn split_qkv_layout(text: &str) -> (&str, Option<QkvLayout>) {
    match text.rsplit_once(':').map(|(start, ending)| (start, QkvLayout::from_str(ending, true))) {
        Some((start, Ok(layout))) => (start, Some(layout)),
        _ => (text, None),
    }
}

fn split_strength(text: &str) -> (&str, Option<f32>) {
    match text.rsplit_once(':').map(|(start, ending)| (start, lora_strength(ending))) {
        Some((start, Ok(strength))) => (start, Some(strength)),
        _ => (text, None),
    }
}
