//! The environment variables that Hugging Face's own tools obey.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::proxy::Proxies;
use crate::error::{Error, Result};

/// How to reach the Hub and its cache. It is not `Debug`, so that the token cannot reach a log.
#[derive(Clone)]
pub struct Settings {
    /// The folder that holds the `models--owner--name` folders.
    pub cache: PathBuf,
    pub endpoint: String,
    pub token: Option<String>,
    pub offline: bool,
    pub proxies: Proxies,
    /// How long a connection may stay silent.
    pub timeout: Duration,
    /// The pause after a first failure. It doubles with each further one.
    pub retry_pause: Duration,
}

impl Settings {
    pub fn from_env() -> Result<Self> {
        Self::from_variables(|name| std::env::var(name).ok(), std::env::home_dir())
    }

    pub(super) fn from_variables(lookup: impl Fn(&str) -> Option<String>, home: Option<PathBuf>) -> Result<Self> {
        let first = |names: &[&str]| names.iter().filter_map(|name| lookup(name)).find(|value| !value.is_empty());
        let flag = |names: &[&str]| {
            first(names).is_some_and(|value| matches!(value.to_uppercase().as_str(), "1" | "ON" | "YES" | "TRUE"))
        };
        let path = |names: &[&str]| first(names).map(|text| expand_path(&text, home.as_deref(), &lookup));

        let hf_home = path(&["HF_HOME"])
            .or_else(|| Some(path(&["XDG_CACHE_HOME"])?.join("huggingface")))
            .or_else(|| Some(home.as_ref()?.join(".cache/huggingface")));
        let cache = path(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"])
            .or_else(|| Some(hf_home.as_ref()?.join("hub")))
            .ok_or_else(|| Error::bad_input("there is no home folder to hold the model cache").remedy("set HF_HOME"))?;

        let token = if flag(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"]) {
            None
        } else if let Some(token) = first(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]).as_deref().and_then(clean_token) {
            Some(token)
        } else if let Some(file) = path(&["HF_TOKEN_PATH"]).or_else(|| Some(hf_home?.join("token"))) {
            match std::fs::read_to_string(&file) {
                Ok(text) => clean_token(&text),
                Err(error) if error.kind() == ErrorKind::NotFound => None,
                Err(error) => return Err(Error::bad_file(&file, error).remedy("repair it or set HF_TOKEN")),
            }
        } else {
            None
        };

        let timeout_seconds = match first(&["HF_HUB_DOWNLOAD_TIMEOUT"]) {
            None => 10,
            Some(text) => text.trim().parse::<u32>().ok().filter(|&seconds| seconds > 0).ok_or_else(|| {
                Error::bad_input(format!("HF_HUB_DOWNLOAD_TIMEOUT is {text:?}"))
                    .remedy("set it to a whole number of seconds")
            })?,
        };
        Ok(Self {
            cache,
            endpoint: first(&["HF_ENDPOINT"]).unwrap_or_else(|| "https://huggingface.co".into()),
            token,
            offline: flag(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]),
            proxies: Proxies::from_variables(&lookup),
            timeout: Duration::from_secs(timeout_seconds.into()),
            retry_pause: Duration::from_secs(1),
        })
    }
}

/// Expands a leading `~`, `$NAME` and `${NAME}`. As in Python, a variable that is not set is left as it is written.
fn expand_path(text: &str, home: Option<&Path>, lookup: impl Fn(&str) -> Option<String>) -> PathBuf {
    let (mut expanded, mut rest) = match (home, text.strip_prefix('~')) {
        (Some(home), Some(rest)) if rest.is_empty() || rest.starts_with('/') => (home.as_os_str().to_owned(), rest),
        _ => (Default::default(), text),
    };
    while let Some((before, after)) = rest.split_once('$') {
        let (name, following) = after.strip_prefix('{').and_then(|inner| inner.split_once('}')).unwrap_or_else(|| {
            after.split_at(after.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(after.len()))
        });
        expanded.push(before);
        expanded.push(lookup(name).as_deref().unwrap_or(&rest[before.len()..rest.len() - following.len()]));
        rest = following;
    }
    expanded.push(rest);
    expanded.into()
}

fn clean_token(text: &str) -> Option<String> {
    Some(text.trim().replace(['\r', '\n'], "")).filter(|token| !token.is_empty())
}
