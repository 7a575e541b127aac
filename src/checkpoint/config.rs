//! What a checkpoint's `config.json` files say.

use super::{Store, folder_of};
use crate::error::{Error, Result};
use h3run_plan::{Component, Model};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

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

    pub fn read(store: &Store) -> Result<Self> {
        let model = Model {
            transformer: store.json(&file_of(Component::Transformer))?,
            text_encoder: text_dims(store)?,
            vae: store.json(&file_of(Component::VideoVae))?,
            audio_vae: store.json(&file_of(Component::AudioVae))?,
        };
        model.check().map_err(|(component, problem)| store.damaged(&file_of(component), problem))?;
        Ok(Self {
            video_statistics: statistics(store, Component::VideoVae, model.vae.latent_channels)?,
            audio_statistics: statistics(store, Component::AudioVae, model.audio_vae.latent_channels)?,
            shifts: [shift(store, "scheduler")?, shift(store, "audio_scheduler")?],
            model,
        })
    }
}

fn text_dims<T: DeserializeOwned>(store: &Store) -> Result<T> {
    #[derive(Deserialize)]
    struct Outer {
        text_config: serde_json::Map<String, Value>,
    }
    let file = file_of(Component::TextEncoder);
    let mut fields = store.json::<Outer>(&file)?.text_config;
    // Where transformers 5 saves it.
    if let Some(theta) = fields.get("rope_parameters").and_then(|rope| rope.get("rope_theta")) {
        fields.insert("rope_theta".into(), theta.clone());
    }
    if fields.get("attention_bias") == Some(&Value::Bool(true)) {
        return Err(store.damaged(&file, "`attention_bias` must be false"));
    }
    serde_json::from_value(fields.into()).map_err(|error| store.damaged(&file, error))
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
