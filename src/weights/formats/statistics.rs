//! The statistics with which a VAE's latents are normalised.

use crate::weights::components::folder_of;
use h3run_plan::Component;
use serde::Deserialize;
use std::collections::BTreeMap;

/// The mean and the standard deviation of each channel of a VAE's latents.
#[derive(Clone, Debug, Deserialize)]
pub struct Statistics {
    pub latents_mean: Vec<f32>,
    pub latents_std: Vec<f32>,
}

impl Statistics {
    pub fn official(vae: Component) -> Self {
        let all: BTreeMap<String, Self> =
            toml::from_str(include_str!("statistics.toml")).expect("a built-in table is valid");
        all[folder_of(vae)].clone()
    }
}
