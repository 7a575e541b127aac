//! The plans that `build.rs` bakes: an envelope for each, with the weights and the preset that it is traced for.

use crate::{Envelope, EnvelopeError, Layout, MatmulPrecision, Model, Preset, SamplerMethod, Target, Variant};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BakedFor {
    Official,
    Comfy,
    ComfyTurbo,
}

impl BakedFor {
    pub fn nearest_to(variant: &Variant) -> Self {
        match (variant.quantised.is_empty(), variant.adapters.is_empty()) {
            (true, _) => Self::Official,
            (false, true) => Self::Comfy,
            (false, false) => Self::ComfyTurbo,
        }
    }
}

#[derive(Clone, Copy)]
pub struct BakedEnvelope {
    pub name: &'static str,
    /// The contents of its file in `plan/envelopes/`.
    pub text: &'static str,
    pub weights: BakedFor,
    pub preset: Preset,
}

macro_rules! envelopes {
    ($($name:literal: $weights:ident $preset:ident,)*) => {
        &[$(BakedEnvelope {
            name: $name,
            text: include_str!(concat!("../envelopes/", $name, ".toml")),
            weights: BakedFor::$weights,
            preset: Preset::$preset,
        }),*]
    };
}

/// The usual requests. Any other is planned at start, in about 0.2 s.
pub const BAKED_ENVELOPES: &[BakedEnvelope] = envelopes![
    "480p-5s": Official Exact,
    "768p-5s": Official Exact,
    "768p-5s-keyframes": Official Exact,
    "768p-15s": Official Exact,
    "comfy-480p-5s": Comfy Exact,
    "comfy-768p-5s": Comfy Exact,
    "comfy-768p-5s-keyframes": Comfy Exact,
    "comfy-768p-15s": Comfy Exact,
    "comfy-fast-768p-5s": Comfy Fast,
    "comfy-fast-768p-5s-keyframes": Comfy Fast,
    "comfy-draft-768p-5s": Comfy Draft,
    "comfy-turbo-768p-5s": ComfyTurbo Exact,
    "comfy-turbo-fast-768p-5s": ComfyTurbo Fast,
    "comfy-turbo-draft-768p-5s": ComfyTurbo Draft,
];

impl BakedEnvelope {
    pub fn model(self) -> Model {
        let mut model = match self.weights {
            BakedFor::Official => Model::official(),
            BakedFor::Comfy => Model::comfy(),
            BakedFor::ComfyTurbo => Model::comfy().with_turbo_lora(),
        };
        model.variant.has_light_decoder = self.preset.has_light_decoder();
        model
    }

    pub fn plan(self) -> Result<(Envelope, Layout), EnvelopeError> {
        let envelope = Envelope::parse(self.text)?;
        let mut targets = vec![Target { device: envelope.device, ..self.preset.target() }];
        // One plan serves the int8 files with int8 matmuls and with exact ones.
        if (self.weights, self.preset) == (BakedFor::Comfy, Preset::Exact) {
            targets.push(Target { matmuls: MatmulPrecision::Exact, ..targets[0] });
        }
        let skips_passes = self.preset.full_every(envelope.steps_max - 1) > 1;
        // Presets and Turbo LoRAs are mostly for ComfyUI's users, whose templates use res_multistep.
        let is_plain = self.preset == Preset::Exact && self.weights != BakedFor::ComfyTurbo;
        let method = if is_plain { SamplerMethod::Euler } else { SamplerMethod::ResMultistep };
        envelope.plan(&self.model(), &targets, skips_passes, method).map(|layout| (envelope, layout))
    }
}
