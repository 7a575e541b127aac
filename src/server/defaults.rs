//! The settings that the server was started with, which are the defaults of every request.

use super::folder::JobFolder;
use super::options::ServerOptions;
use super::record::flags_of;
use super::video::{MODEL, public_settings, size_text};
use crate::engine::Resolved;
use crate::error::{Error, Result};
use crate::request::Submission;
use crate::request::like::Like;
use crate::request::settings::{Layer, Settings};
use crate::weights::weight_files;
use serde_json::{Value, json};
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

/// The levels of folders in which LoRAs are listed. People sort them into a few.
const LORA_DEPTH_MAX: usize = 4;

pub struct Defaults {
    /// The settings that a request may override. A job keeps these as they were when it was accepted.
    pub of_video: Settings,
    /// The weights, the device and the memory.
    of_run: Settings,
    lora_folders: Vec<PathBuf>,
    /// The files of `--lora`.
    own_loras: Vec<PathBuf>,
    /// The reply to `GET /v1/server`, apart from the list of LoRAs.
    description: Value,
    pub has_gpu: bool,
}

impl Defaults {
    pub fn new(settings: &Settings, options: &ServerOptions) -> Result<Self> {
        let (mut of_video, mut of_run) =
            (Settings { shot: settings.shot.clone(), ..Settings::default() }, Settings::default());
        (of_video.run.lossy, of_video.run.quality) = (settings.run.lossy.clone(), settings.run.quality);
        (of_run.weights, of_run.run.preferences) = (settings.weights.clone(), settings.run.preferences.clone());
        (of_run.weights.lora, of_run.weights.lora_strength) = (Vec::new(), Vec::new());
        (of_run.run.plan, of_run.sampling.no_preview) = (settings.run.plan.clone(), settings.sampling.no_preview);
        refuse_unused(settings, &of_video.clone().over(&of_run))?;

        of_video.shot.edit.no_soundtrack = false;
        for (_, path) in of_video.paths_mut() {
            *path = full_path(path);
        }
        let mut own_loras = Vec::new();
        for lora in Submission::without_takes(settings.clone(), Vec::new())?.weights.loras {
            let order = lora.qkv_layout.map_or(String::new(), |layout| format!(":{}", layout.tag()));
            of_video.weights.lora.push(format!("{}:{}{order}", full_path(&lora.path).display(), lora.strength).into());
            own_loras.push(full_path(&lora.path));
        }
        if let Some(folder) = options.loras.as_ref().filter(|folder| !folder.is_dir()) {
            return Err(Error::bad_file(folder, "there is no such folder").at("--loras").remedy("check the path"));
        }
        let of_comfy =
            settings.weights.model_path.iter().flat_map(|root| ["loras", "models/loras"].map(|own| root.join(own)));
        let lora_folders = of_comfy.chain(options.loras.clone()).map(|folder| full_path(&folder)).collect();
        let description = json!({ "upload_bytes_max": options.upload_size.0 });
        Ok(Self { of_video, of_run, lora_folders, own_loras, description, has_gpu: false })
    }

    /// A request with only a prompt, for checking the defaults at start. Its output is in `folder`, but it never runs.
    pub fn trial(&self, folder: &Path) -> Result<Submission> {
        let mut settings = self.of_video.clone();
        (settings.shot.prompt, settings.run.preferences.output) =
            (Some("A fox.".into()), Some(folder.join("trial.mp4")));
        settings.shot.prompt_file = None;
        Submission::new(settings.over(&self.of_run), Like::default(), Vec::new())
    }

    /// Fills in the description with the device, the size and the length that [`Self::trial`] resolved to.
    pub fn describing(mut self, trial: &Resolved) -> Self {
        let request = &trial.takes[0].shots[0].request;
        self.description["model"] = MODEL.into();
        self.description["device"] = trial.machine.to_string().into();
        self.description["size"] = size_text(request.canvas()).into();
        self.description["frames"] = request.frames.into();
        self.description["settings"] = public_settings(&flags_of(&self.of_video)).into();
        Self { has_gpu: trial.machine.gpu().is_some(), ..self }
    }

    /// A message for the client of a job, without the server's folders.
    pub fn with_plain_names(&self, message: String, job: &JobFolder) -> String {
        let named = [self.of_video.paths(), self.of_run.paths()].concat().into_iter().map(|(_, path)| full_path(&path));
        let mut folders = Vec::from_iter(named.filter_map(|path| Some(path.parent()?.to_owned())));
        folders.extend(self.lora_folders.iter().cloned().chain([job.path.clone()]).chain(std::env::home_dir()));
        // A folder must go before those that hold it.
        folders.sort_by_key(|folder| Reverse(folder.as_os_str().len()));
        let mut message = job.with_plain_names(message);
        for folder in folders.iter().filter(|folder| folder.is_absolute() && folder.parent().is_some()) {
            message = message.replace(&format!("{}/", folder.display()), "");
        }
        message
    }

    pub fn description(&self) -> Value {
        let mut description = self.description.clone();
        description["loras"] = self.loras().into_keys().collect();
        description
    }

    /// The LoRAs that a client may choose, by name. The folders are read each time, so a new file needs no restart.
    pub fn loras(&self) -> BTreeMap<String, PathBuf> {
        let mut loras = BTreeMap::new();
        for folder in &self.lora_folders {
            for path in weight_files(folder, LORA_DEPTH_MAX) {
                if let Some(name) = path.strip_prefix(folder).ok().and_then(Path::to_str) {
                    loras.insert(name.to_string(), path.clone());
                }
            }
        }
        for path in &self.own_loras {
            loras.retain(|_, other| other != path);
            loras.insert(path.file_name().unwrap_or_default().to_string_lossy().into(), path.clone());
        }
        loras
    }

    /// The settings to run a job with: `of_video`, the paths in its folder, and the server's weights and device.
    pub fn settings_for(&self, of_video: Settings, folder: &JobFolder, saves_latents: bool) -> Settings {
        let mut settings = folder.locate(of_video);
        settings.run.preferences.output = Some(folder.new_video());
        // Latents record their soundtrack's path, with which an upload could name any of the server's files.
        settings.shot.edit.no_soundtrack = settings.shot.edit.soundtrack.is_none();
        settings.takes.save_latents = saves_latents.then(|| folder.latents());
        settings.over(&self.of_run)
    }
}

/// The absolute path of a file, so that a restart in another folder finds it. A Hub id is left as it is.
fn full_path(path: &Path) -> PathBuf {
    std::path::absolute(path).ok().filter(|full| full.exists()).unwrap_or(path.into())
}

/// Refuses a flag that is not among the `used` ones.
fn refuse_unused(settings: &Settings, used: &Settings) -> Result {
    let used = used.flags();
    let is_used = |name: &str| {
        ["lora", "lora-strength", "no-config", "keep-going", "no-lora"].contains(&name)
            || used.iter().any(|flag| flag.name == name)
    };
    match settings.flags().into_iter().find(|flag| !is_used(&flag.name)) {
        Some(flag) => {
            Err(Error::bad_input("a server has no use for it").at(format!("--{}", flag.name)).remedy("leave it out"))
        }
        None => Ok(()),
    }
}
