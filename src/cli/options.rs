//! From flags to the pipeline's options. Flags that are two ways of saying one thing become one option here.

use super::args::{
    GenerateArgs, InputArgs, RunArgs, SamplerChoice, ScheduleArgs, SizeArgs, TakeArgs, WeightArgs, frames_in,
};
use super::batch::{self, LineArgs};
use crate::error::{Error, Result};
use crate::pipeline::{InputOptions, Options, RunOptions, ScheduleOptions, SizeOptions, TakeOptions, last_name};
use crate::weights::{DecoderChoice, Store, WeightOptions};
use h3run_plan::{Bytes, Role, SamplerMethod};
use serde_json::{Map, Value, json};
use std::path::{Path, PathBuf};

const TAKES_MAX: usize = 1000;
const PROMPT_BYTES_MAX: u64 = 1 << 20;

pub fn options(args: &GenerateArgs) -> Result<Options> {
    let (is_fresh, decodes, save_latents) = (args.fresh, !args.no_decode, args.save_latents.clone());
    Ok(Options {
        takes: takes(args)?,
        weights: weight_options(&args.weights, args.run.lossy.decoder(decodes))?,
        weight_tags: weight_tags(&args.weights),
        run: RunOptions { is_fresh, decodes, save_latents, ..run_options(&args.run) },
    })
}

fn takes(args: &GenerateArgs) -> Result<Vec<TakeOptions>> {
    let default_seeds = if args.seeds.is_empty() { vec![args.take.seed.unwrap_or(0)] } else { args.seeds.clone() };
    let (mut takes, mut count) = (Vec::new(), 0);
    let mut add = |place: Option<String>, LineArgs { take, output }| {
        let seeds = take.seed.map_or_else(|| default_seeds.clone(), |seed| vec![seed]);
        count += seeds.len();
        if count > TAKES_MAX {
            return Err(Error::bad_input(format!("one command makes at most {TAKES_MAX} takes")).remedy("split it"));
        }
        takes.push(TakeOptions { place, seeds, output, ..take_options(take)? });
        Ok(())
    };
    match &args.batch {
        Some(path) => batch::for_each_line(path, &args.take, |place, line| add(Some(place.into()), line))?,
        None => add(None, LineArgs { take: args.take.clone(), output: None })?,
    }
    Ok(takes)
}

fn take_options(args: TakeArgs) -> Result<TakeOptions> {
    let prompt = prompt(&args)?;
    let SizeArgs { height, width, short_edge, num_frames, seconds } = args.size;
    let size = SizeOptions { width, height, short_edge, frames: num_frames.or(seconds.map(frames_in)) };

    let InputArgs { image, last_image, fit, references, reference_image_short_edge } = args.inputs;
    let keyframes = [(Role::FirstFrame, image), (Role::LastFrame, last_image)];
    let keyframes = keyframes.into_iter().filter_map(|(role, path)| Some((role, path?))).collect();
    let inputs =
        InputOptions { keyframes, fit: fit.unwrap_or_default(), references: references.0, reference_image_short_edge };

    let ScheduleArgs { steps, passes, timesteps, video_shift, audio_shift, full_every, exact_passes, sampler } =
        args.schedule;
    let schedule = ScheduleOptions {
        passes: passes.or(steps.map(|steps| steps - 1)),
        timesteps,
        video_shift,
        audio_shift,
        full_every,
        exact_passes,
        method: match sampler {
            None | Some(SamplerChoice::Euler) => SamplerMethod::Euler,
            Some(SamplerChoice::ResMultistep) => SamplerMethod::ResMultistep,
        },
    };
    Ok(TakeOptions { place: None, prompt, seeds: Vec::new(), output: None, size, inputs, schedule })
}

fn prompt(args: &TakeArgs) -> Result<Option<String>> {
    let (prompt, place) = match (&args.prompt, &args.prompt_file) {
        (Some(prompt), _) => (prompt.clone(), "--prompt".into()),
        // The newlines with which an editor ends the file are no part of the prompt.
        (None, Some(path)) => (
            batch::read_lines(path, PROMPT_BYTES_MAX)?.trim_end_matches('\n').into(),
            format!("--prompt-file {}", path.display()),
        ),
        (None, None) => return Ok(None),
    };
    if prompt.trim().is_empty() {
        return Err(Error::bad_input("the prompt is empty").at(place).remedy("describe the video"));
    }
    if prompt.len() as u64 > PROMPT_BYTES_MAX {
        let problem = format!("the prompt is longer than the limit of {}", Bytes(PROMPT_BYTES_MAX));
        return Err(Error::bad_input(problem).at(place).remedy("shorten it"));
    }
    Ok(Some(prompt))
}

pub fn run_options(args: &RunArgs) -> RunOptions {
    RunOptions {
        device: args.device,
        lossy: args.lossy.options(),
        memory: args.memory,
        envelope: args.plan.clone(),
        io: args.io,
        output: args.output.clone(),
        decodes: true,
        save_latents: None,
        dump: args.dump.clone(),
        report: args.report.clone(),
        is_fresh: false,
    }
}

/// The flags as the user typed them, but without folders.
fn weight_tags(args: &WeightArgs) -> Map<String, Value> {
    let name = |path: &Option<PathBuf>| path.as_deref().map(last_name);
    let tags = json!({
        "model": name(&args.model_path), "transformer": name(&args.transformer),
        "text_encoder": name(&args.text_encoder), "vae": name(&args.vae), "audio_vae": name(&args.audio_vae),
        "loras": Vec::from_iter(args.lora.iter().map(|path| last_name(path))), "lora_strengths": args.lora_strength,
    });
    tags.as_object().cloned().unwrap_or_default()
}

pub fn weight_options(args: &WeightArgs, decoder: DecoderChoice) -> Result<WeightOptions> {
    let WeightArgs {
        model_path, transformer, text_encoder, vae, audio_vae, tokenizer, qkv_layout, vsa_sparsity, ..
    } = args.clone();
    if !args.lora_strength.is_empty() && args.lora_strength.len() != args.lora.len() {
        return Err(Error::bad_input("give one for each --lora, or write --lora FILE:STRENGTH").at("--lora-strength"));
    }
    let loras = args.lora.iter().enumerate().map(|(index, given)| {
        match (split_strength(given)?, args.lora_strength.get(index)) {
            ((_, Some(_)), Some(_)) => Err(Error::bad_input(format!(
                "--lora {} has a strength, and so has --lora-strength; give one",
                given.display()
            ))),
            ((path, own), flag) => Ok((path, own.or(flag.copied()).unwrap_or(1.0))),
        }
    });
    let loras = loras.collect::<Result<_>>()?;
    Ok(WeightOptions {
        model_path,
        transformer,
        text_encoder,
        vae,
        audio_vae,
        tokenizer,
        qkv_layout,
        loras,
        sparsity: vsa_sparsity,
        decoder,
    })
}

/// A file's own name may have a colon in it.
fn split_strength(given: &Path) -> Result<(PathBuf, Option<f32>)> {
    let Some((path, text)) = given.to_str().filter(|_| !given.exists()).and_then(|text| text.rsplit_once(':')) else {
        return Ok((given.into(), None));
    };
    match super::args::strength(text) {
        Ok(strength) => Ok((path.into(), Some(strength))),
        Err(remedy) if Path::new(path).exists() || Store::split_hub_file(Path::new(path)).is_some() => {
            Err(Error::bad_input(format!("--lora {}: after the colon, {remedy}", given.display())))
        }
        Err(_) => Ok((given.into(), None)),
    }
}
