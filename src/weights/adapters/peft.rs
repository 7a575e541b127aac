//! PEFT's settings for an adapter. PEFT saves them beside the weights, and diffusers in the file's metadata.

use crate::error::{Error, Result};
use crate::weights::formats::tensor_names::{unwrappings, without_torch_wrappers};
use fancy_regex::Regex;
use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::Value;
use std::collections::BTreeMap;

pub const CONFIG_FILE: &str = "adapter_config.json";

/// Settings that change what an adapter computes, and that need not show in its tensors' names.
const OTHER_METHODS: [&str; 8] = [
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "target_parameters",
];
/// The values of `init_lora_weights` with which PEFT also rewrites the base weights.
const BASE_CHANGING_INITS: [&str; 5] = ["pissa", "olora", "corda", "loftq", "lora_ga"];

pub struct PeftConfig {
    pub is_lokr: bool,
    pub rank: PerModule,
    pub alpha: PerModule,
    /// Whether the scale is alpha over the square root of the rank.
    pub is_rank_stabilised: bool,
}

/// A number for all modules, and others for those whose names match a pattern.
pub struct PerModule {
    pub default: Option<f32>,
    patterns: Vec<(Regex, f32)>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Setting {
    Numbers(#[serde(deserialize_with = "in_order")] Vec<(String, f32)>),
    Other(Value),
}

type Settings = BTreeMap<String, Setting>;

impl PeftConfig {
    /// Parses PEFT's settings. `tensor_name` is that of any of the adapter's tensors. The caller must add the place to
    /// an error.
    pub fn parse(text: &str, tensor_name: &str) -> Result<Self> {
        let settings = serde_json::from_str(text).map_err(|error| {
            Error::bad_input("it is not a JSON object").caused_by(error).remedy("download or save the LoRA again")
        })?;
        let settings = of_the_dit(settings, tensor_name);
        let word = |key: &str| settings.get(key).and_then(Setting::as_value).and_then(Value::as_str);
        let kind = word("peft_type").unwrap_or("LORA").to_uppercase();
        let unsupported = |what: String| {
            Err(Error::bad_input(format!("it asks for {what}, which h3run does not have"))
                .remedy("convert the adapter to a plain LoRA"))
        };
        if !["LORA", "LOKR"].contains(&kind.as_str()) {
            return unsupported(format!("the `peft_type` {kind}"));
        }
        if let Some(key) = OTHER_METHODS.iter().find(|key| settings.get(**key).is_some_and(Setting::is_set)) {
            return unsupported(format!("`{key}`"));
        }
        let changes_base = |init: &&str| BASE_CHANGING_INITS.iter().any(|name| init.to_lowercase().starts_with(name));
        if let Some(init) = word("init_lora_weights").filter(changes_base) {
            return unsupported(format!("base weights that the `init_lora_weights` {init} has changed"));
        }
        let is_rank_stabilised = match settings.get("use_rslora").map(Setting::as_value) {
            None | Some(Some(Value::Null)) => false,
            Some(Some(&Value::Bool(is_set))) => is_set,
            _ => return Err(malformed("use_rslora", "true or false")),
        };
        let is_lokr = kind == "LOKR";
        let rank = PerModule::read(&settings, "r", "rank_pattern")?;
        if rank.default.iter().chain(rank.patterns.iter().map(|(_, rank)| rank)).any(|&rank| rank < 1.0) {
            return Err(malformed("r", "at least 1, and so must the ranks in `rank_pattern`"));
        }
        let alpha = PerModule::read(&settings, if is_lokr { "alpha" } else { "lora_alpha" }, "alpha_pattern")?;
        Ok(Self { is_lokr, rank, alpha, is_rank_stabilised })
    }

    pub fn declares_scale(&self) -> bool {
        self.alpha.default.is_some() || !self.alpha.patterns.is_empty() || self.is_rank_stabilised
    }
}

impl PerModule {
    fn read(settings: &Settings, key: &str, pattern_key: &str) -> Result<Self> {
        let default = match settings.get(key).map(Setting::as_value) {
            None | Some(Some(Value::Null)) => None,
            Some(value) => {
                let number = value.and_then(Value::as_f64).map(|number| number as f32);
                Some(number.filter(|number| number.is_finite()).ok_or_else(|| malformed(key, "a number"))?)
            }
        };
        let pairs = match settings.get(pattern_key) {
            None | Some(Setting::Other(Value::Null)) => &[][..],
            Some(Setting::Numbers(pairs)) if pairs.iter().all(|(_, number)| number.is_finite()) => pairs,
            Some(_) => return Err(malformed(pattern_key, "an object that gives each pattern a number")),
        };
        // A pattern must match the end of a module's name, from its start or from just after a dot.
        let patterns = pairs.iter().map(|(pattern, number)| {
            let rule = format!("made of regular expressions, and {pattern:?} is none");
            Ok((Regex::new(&format!(r"(?:^|\.)(?:{pattern})$")).map_err(|_| malformed(pattern_key, &rule))?, *number))
        });
        Ok(Self { default, patterns: patterns.collect::<Result<_>>()? })
    }

    /// The number of the first pattern that matches. `module` is named as in the adapter's file, where it has prefixes
    /// that PEFT did not see.
    pub fn matched(&self, module: &str) -> Option<f32> {
        let plain = without_torch_wrappers(module);
        let names = || unwrappings(module).chain(unwrappings(&plain));
        let matches = |pattern: &Regex| names().any(|name| pattern.is_match(name).unwrap_or(false));
        self.patterns.iter().find(|(pattern, _)| matches(pattern)).map(|&(_, number)| number)
    }
}

impl Setting {
    fn as_value(&self) -> Option<&Value> {
        if let Self::Other(value) = self { Some(value) } else { None }
    }

    fn is_set(&self) -> bool {
        match self {
            Self::Numbers(pairs) => !pairs.is_empty(),
            Self::Other(Value::Array(list)) => !list.is_empty(),
            Self::Other(value) => !matches!(value, Value::Null | Value::Bool(false)),
        }
    }
}

/// The DiT's part of the settings. diffusers puts a component's name in front of each key, and may save the settings of
/// several components.
fn of_the_dit(settings: Settings, tensor_name: &str) -> Settings {
    let prefix_of = |key: &str| key.rfind('.').map_or(String::new(), |dot| key[..=dot].into());
    let prefixes = settings.keys().map(|key| prefix_of(key)).filter(|prefix| !prefix.starts_with("text_encoder"));
    let prefix = prefixes.max_by_key(|prefix| (tensor_name.starts_with(prefix), prefix == "transformer."));
    let own = |(key, setting): (String, Setting)| Some((key.strip_prefix(prefix.as_ref()?)?.into(), setting));
    settings.into_iter().filter_map(own).collect()
}

/// Reads an object's entries in the order of the text, which decides among patterns that match the same module.
fn in_order<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<(String, f32)>, D::Error> {
    struct Entries;

    impl<'de> Visitor<'de> for Entries {
        type Value = Vec<(String, f32)>;

        fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
            f.write_str("an object of numbers")
        }

        fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
            std::iter::from_fn(|| map.next_entry().transpose()).collect()
        }
    }
    deserializer.deserialize_map(Entries)
}

fn malformed(key: &str, rule: &str) -> Error {
    Error::bad_input(format!("`{key}` must be {rule}")).remedy("correct it, or save the LoRA again")
}
