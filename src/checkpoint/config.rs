//! What a checkpoint's `config.json` files say.

use super::{Store, folder_of};
use crate::error::{Error, Result};
use h3run_plan::{Component, Condition, Model, TextDims, VisionDims};
use serde::Deserialize;

use serde_json::{Map, Value};

/// For each channel of a VAE's latents.
#[derive(Clone, Debug, Deserialize)]
pub struct Statistics {
    pub latents_mean: Vec<f32>,
    pub latents_std: Vec<f32>,
}

#[derive(Clone, Debug)]
pub struct Config {
    pub model: Model,
    pub video_statistics: Statistics,
    pub audio_statistics: Statistics,
    /// For video, and for audio.
    pub shifts: [f64; 2],
}

#[derive(Deserialize)]
struct Scheduler {
    shift: f64,
    #[serde(default)]
    stochastic_sampling: bool,
}

fn file_of(component: Component) -> String {
    format!("{}/config.json", folder_of(component))
}

impl Config {
    /// The shifts of the official release.
    pub const OFFICIAL_SHIFTS: [f64; 2] = [12.0, 3.0];

    /// Of the parts that a request with these conditions uses.
    pub fn read(store: &Store, conditions: &[Condition]) -> Result<Self> {
        let dit = Component::transformer_for(conditions);
        let transformer = store.json(&file_of(dit))?;
        let (text_encoder, vision) = qwen_dims(store)?;
        let (vae, audio_vae) = (store.json(&file_of(Component::VideoVae))?, store.json(&file_of(Component::AudioVae))?);
        let model = Model { transformer, text_encoder, vision, vae, audio_vae, variant: Default::default() };
        let checked = model.check().and_then(|()| if conditions.is_empty() { Ok(()) } else { model.check_encoders() });
        checked.map_err(|(part, problem)| {
            store.damaged(&file_of(if part == Component::Transformer { dit } else { part }), problem)
        })?;
        Ok(Self {
            video_statistics: statistics(store, Component::VideoVae, model.vae.latent_channels)?,
            audio_statistics: statistics(store, Component::AudioVae, model.audio_vae.latent_channels)?,
            shifts: [shift(store, "scheduler")?, shift(store, "audio_scheduler")?],
            model,
        })
    }
}

fn qwen_dims(store: &Store) -> Result<(TextDims, VisionDims)> {
    #[derive(Deserialize)]
    struct Outer {
        text_config: Map<String, Value>,
        #[serde(default)]
        vision_config: VisionDims,
    }
    let file = file_of(Component::TextEncoder);
    let Outer { text_config: mut fields, vision_config } = store.json(&file)?;
    // Where transformers 4 and 5 keep the rotary settings.
    for key in ["rope_scaling", "rope_parameters"] {
        if let Some(Value::Object(nested)) = fields.remove(key) {
            fields.extend(nested);
        }
    }
    if fields.get("attention_bias") == Some(&Value::Bool(true)) {
        return Err(store.damaged(&file, "`attention_bias` must be false"));
    }
    Ok((serde_json::from_value(fields.into()).map_err(|error| store.damaged(&file, error))?, vision_config))
}

fn statistics(store: &Store, component: Component, channels: u32) -> Result<Statistics> {
    let file = file_of(component);
    let statistics: Statistics = store.json(&file)?;
    if [&statistics.latents_mean, &statistics.latents_std].iter().any(|list| list.len() != channels as usize) {
        return Err(store.damaged(&file, format!("`latents_mean` and `latents_std` must each hold {channels} numbers")));
    }
    Ok(statistics)
}

fn shift(store: &Store, folder: &str) -> Result<f64> {
    let file = format!("{folder}/scheduler_config.json");
    match store.json(&file)? {
        Scheduler { stochastic_sampling: true, .. } => Err(Error::bad_file(
            &store.path(&file),
            "h3run has no `stochastic_sampling`; set it to false for Euler steps",
        )),
        Scheduler { shift, .. } if shift > 0.0 => Ok(shift),
        _ => Err(store.damaged(&file, "`shift` must be positive")),
    }
}
