//! Turns the nodes of ComfyUI's H3 templates into flags.

use super::files::{Files, bare_name};
use super::graph::{Graph, Node};
use super::values::Values;
use crate::error::{Error, Result};
use crate::events::{JobEvent, emit};
use crate::request::settings::{Settings, keys_of, parse};
use h3run_plan::{FRAMES_PER_SECOND, PASSES_MAX, PATCH_PIXELS};
use std::path::Path;

const SAMPLERS: [&str; 4] = ["SamplerCustomAdvanced", "SamplerCustom", "KSampler", "KSamplerAdvanced"];
const PROMPT_NODES: [&str; 2] = ["MiniMaxH3ImageToVideo", "MiniMaxH3ReferenceToVideo"];
/// Nodes that only decode, show or save the result.
const PLAIN_NODES: [&str; 11] = [
    "VAEDecode",
    "VAEDecodeTiled",
    "VAEDecodeAudio",
    "CreateVideo",
    "SaveVideo",
    "SaveImage",
    "SaveAudio",
    "PreviewImage",
    "PreviewAudio",
    "PreviewAny",
    "VHS_VideoCombine",
];
/// The nodes that load a picture, a clip or a sound, each with the input that names the file.
const LOADERS: [(&str, &str); 4] =
    [("LoadImage", "image"), ("LoadVideo", "file"), ("LoadAudio", "audio"), ("VHS_LoadVideo", "video")];
/// ComfyUI's shifts for the video and the sound, where no node sets them. It keeps them under any LoRA.
const USUAL_SHIFTS: [f64; 2] = [12.0, 3.0];
/// The timesteps among which ComfyUI's `simple` scheduler picks.
const TIMESTEPS: u32 = 1000;
const REFERENCE_SHORT_EDGE_MAX: f64 = 2048.0;

struct Reader<'a> {
    values: Values<'a>,
    /// The flags so far, each as `--name=value`.
    words: Vec<String>,
}

/// The settings that a graph describes. `path` is the file that it comes from.
pub fn settings_of(json: &str, path: &Path, typed: &Settings, saved: &Settings) -> Result<Settings> {
    let blame = |error: Error| error.at(path.display());
    let graph = Graph::parse(json).map_err(blame)?;
    let mut reader = Reader { values: Values::new(&graph, Files::new(path, typed, saved)), words: Vec::new() };
    reader.read().map_err(blame)?;
    let mut settings = parse::from_words(&reader.words, &keys_of::<Settings>()).map_err(blame)?;
    if settings.shot.inputs.keyframes().is_empty() || typed.shot.size.has_shape() {
        settings.shot.inputs.fit = None;
    }
    settings.weights.model_path = reader.values.files.model_path.clone();
    Ok(settings)
}

fn warn(node: &Node, problem: &str) {
    emit(JobEvent::NodeNotFollowed { node: &format!("{} ({})", node.id, node.class), problem });
}

impl<'a> Reader<'a> {
    fn push(&mut self, flag: &str, value: impl std::fmt::Display) {
        self.words.push(format!("--{flag}={value}"));
    }

    /// Gives an input's number to a flag. Warns if it has none.
    fn push_number(&mut self, flag: &str, node: &'a Node, name: &str) {
        // A seed may have more digits than an f64 holds.
        let whole = self.values.value(node, name).and_then(|value| value.as_u64());
        match (whole, self.values.number(node, name)) {
            (Some(whole), _) => self.push(flag, whole),
            (None, Some(number)) => self.push(flag, number),
            (None, None) => warn(node, &format!("its {name} cannot be worked out; give --{flag}")),
        }
    }

    /// Warns unless an input is absent, or has the only value that h3run supports.
    fn expect(&self, node: &'a Node, name: &str, usual: f64, advice: &str) {
        if let Some(number) = self.values.number(node, name).filter(|&number| number != usual) {
            warn(node, &format!("its {name} of {number} is taken as {usual}{advice}"));
        }
    }

    fn read(&mut self) -> Result {
        let (sampler, prompt_node) = self.first_sampler()?;
        let guider = self.values.source(sampler, "guider").unwrap_or(sampler);
        for node in [sampler, prompt_node] {
            self.values.follow(node);
        }
        if ["BasicGuider", "CFGGuider"].contains(&guider.class.as_str()) {
            self.values.follow(guider);
        }
        self.expect(guider, "cfg", 1.0, ", since H3 runs without guidance");
        self.read_prompt_and_size(sampler, prompt_node);
        self.read_keyframes(prompt_node);
        self.read_references(prompt_node);
        self.read_guides(guider);
        self.read_noise_and_sampler(sampler);
        self.read_schedule(self.values.source(sampler, "sigmas").unwrap_or(sampler));
        self.read_model(guider);

        let in_use = self.values.nodes_in_use(sampler);
        self.read_other_weights(prompt_node, &in_use);
        for node in in_use.into_iter().filter(|node| !self.values.has_followed(node)) {
            if PLAIN_NODES.contains(&node.class.as_str()) {
                for name in ["fps", "frame_rate"] {
                    self.expect(node, name, FRAMES_PER_SECOND.into(), "");
                }
            } else {
                warn(node, "h3run cannot follow it, so it is left out");
            }
        }
        Ok(())
    }

    fn conditioning(&self, guider: &'a Node) -> Vec<&'a Node> {
        self.values.chain(guider, &["conditioning", "positive"])
    }

    /// The sampler that starts from an empty latent, and the node that has its prompt.
    fn first_sampler(&self) -> Result<(&'a Node, &'a Node)> {
        let mut found = Vec::new();
        for sampler in self.values.graph.nodes().filter(|node| SAMPLERS.contains(&node.class.as_str())) {
            let chain = self.conditioning(self.values.source(sampler, "guider").unwrap_or(sampler));
            if let Some(prompt_node) = chain.into_iter().find(|node| PROMPT_NODES.contains(&node.class.as_str())) {
                found.push((sampler, prompt_node));
            }
        }
        found.sort_by_key(|(sampler, _)| self.empty_latent(sampler).is_none());
        for (other, _) in found.iter().skip(1) {
            warn(other, "h3run cannot follow it, so it is left out");
        }
        found.first().copied().ok_or_else(|| {
            let problem = format!("its graph has no sampler that takes its prompt from {}", PROMPT_NODES.join(" or "));
            Error::bad_input(problem).remedy("give one that is built on ComfyUI's templates for H3")
        })
    }

    fn empty_latent(&self, sampler: &'a Node) -> Option<&'a Node> {
        let is_empty =
            |node: &&Node| node.class == "EmptyMiniMaxH3LatentAV" || PROMPT_NODES.contains(&node.class.as_str());
        self.values.source(sampler, "latent_image").filter(is_empty)
    }

    fn read_prompt_and_size(&mut self, sampler: &'a Node, prompt_node: &'a Node) {
        match self.values.text(prompt_node, "prompt") {
            Some(prompt) => self.push("prompt", prompt),
            None => warn(prompt_node, "its prompt cannot be worked out; give --prompt"),
        }
        let sized = self.empty_latent(sampler).unwrap_or(prompt_node);
        self.values.follow(sized);
        for (flag, name) in [("width", "width"), ("height", "height"), ("num-frames", "length")] {
            self.push_number(flag, sized, name);
        }
    }

    /// The file that an input's picture, clip or sound comes from. One that is not found keeps its bare name.
    fn file(&self, node: &'a Node, name: &str) -> Option<String> {
        let first = self.values.source(node, name)?;
        for source in [first].into_iter().chain(self.values.chain(first, &["image", "images", "video", "audio"])) {
            // h3run scales a picture itself, and reads a clip's frames and sound from its file.
            if ["GetVideoComponents", "ImageScaleToTotalPixels"].contains(&source.class.as_str()) {
                self.values.follow(source);
            }
            let Some((_, input)) = LOADERS.iter().find(|(class, _)| *class == source.class) else { continue };
            let given = self.values.text(source, input)?;
            self.values.follow(source);
            let path = self.values.files.input(&given).unwrap_or_else(|| {
                warn(source, &format!("{given:?} is neither in ComfyUI's input folder, nor in or below this one"));
                bare_name(&given)
            });
            return Some(path.display().to_string());
        }
        warn(node, &format!("its {name} does not come from a file, so it is left out"));
        None
    }

    fn read_keyframes(&mut self, node: &'a Node) {
        let [first, last] = ["first_frame", "last_frame"].map(|name| self.file(node, name));
        // ComfyUI stretches the first frame, and crops the last.
        self.push("fit", if first.is_some() { "stretch" } else { "crop" });
        for (flag, path) in [("image", first), ("last-image", last)] {
            if let Some(path) = path {
                self.push(flag, path);
            }
        }
    }

    fn read_references(&mut self, node: &'a Node) {
        for (flag, group) in [("image", "ref_images"), ("video", "ref_videos"), ("audio", "ref_audios")] {
            for name in node.inputs_under(group) {
                let Some(path) = self.file(node, name) else { continue };
                let of_sound = name.replace("ref_videos.ref_video_", "ref_video_audios.ref_video_audio_");
                if flag == "video" && self.file(node, &of_sound).as_ref() != Some(&path) {
                    warn(node, &format!("its {name} is not given its own sound, but h3run uses any that {path} has"));
                }
                self.push(&format!("reference-{flag}"), path);
            }
        }
        let edges =
            Vec::from_iter(node.inputs_under("ref_images").iter().filter_map(|name| self.short_edge(node, name)));
        let Some(&edge) = edges.iter().max() else { return };
        if edges.iter().any(|&own| own != edge) {
            warn(node, &format!("its pictures get short edges of {edges:?}, and h3run gives them all {edge}"));
        }
        self.push("reference-image-short-edge", edge);
    }

    /// The short edge of a reference picture, which ComfyUI scales down to the video's area or to a fixed edge.
    fn short_edge(&self, node: &'a Node, name: &str) -> Option<u32> {
        let area = self.values.number(node, "width")? * self.values.number(node, "height")?;
        // A picture that is not at hand counts as a large square.
        let [width, height] = self.values.picture_size(self.values.source(node, name)?).unwrap_or([1e4; 2]);
        let scale = match self.values.text(node, "ref_image_size").as_deref() {
            Some("max") => REFERENCE_SHORT_EDGE_MAX / width.min(height),
            _ => (area / (width * height)).sqrt(),
        };
        let patches = (width.min(height) * scale.min(1.0) / f64::from(PATCH_PIXELS)).round_ties_even();
        Some((patches as u32).max(1).saturating_mul(PATCH_PIXELS))
    }

    fn read_guides(&mut self, guider: &'a Node) {
        for node in self.conditioning(guider).into_iter().rev().filter(|node| node.class == "MiniMaxH3AddGuide") {
            let Some(frame) = self.values.number(node, "frame_idx") else { continue };
            self.values.follow(node);
            let mut paths = Vec::from_iter(["image", "audio"].into_iter().filter_map(|name| self.file(node, name)));
            paths.dedup();
            for path in paths {
                self.push("guide", format!("{frame}:{path}"));
            }
        }
    }

    fn read_noise_and_sampler(&mut self, sampler: &'a Node) {
        let noise = self.values.source(sampler, "noise").filter(|node| node.class == "RandomNoise").unwrap_or(sampler);
        self.values.follow(noise);
        self.push_number("seed", noise, if noise.inputs.contains_key("seed") { "seed" } else { "noise_seed" });

        let choice = self.values.source(sampler, "sampler").unwrap_or(sampler);
        let Some(name) = self.values.text(choice, "sampler_name") else { return };
        self.values.follow(choice);
        match name.as_str() {
            "euler" | "res_multistep" => self.push("sampler", name),
            "lcm" => self.push("sampler", "renoise"),
            _ => warn(choice, &format!("h3run has no sampler {name:?}, so it uses its default")),
        }
    }

    fn read_schedule(&mut self, node: &'a Node) {
        let Some(scheduler) = self.values.text(node, "scheduler") else { return };
        self.values.follow(node);
        if scheduler != "simple" {
            warn(node, &format!("h3run has no scheduler {scheduler:?}, so it uses `simple`"));
        }
        self.expect(node, "denoise", 1.0, "; to start from a clip, give --source and --strength");
        self.expect(node, "start_at_step", 0.0, "");
        match self.values.number(node, "steps").map(|steps| steps as u32) {
            // `simple` picks whole timesteps, so its steps are evenly spaced only if their number divides 1000.
            Some(steps @ 1..=PASSES_MAX) if !TIMESTEPS.is_multiple_of(steps) => {
                let timesteps = (0..steps).map(|step| (TIMESTEPS - TIMESTEPS * step / steps).to_string());
                self.push("timesteps", Vec::from_iter(timesteps).join(","));
            }
            _ => self.push_number("passes", node, "steps"),
        }
    }

    /// Reads the DiT, and then the LoRAs and the shifts in the order in which they are applied.
    fn read_model(&mut self, guider: &'a Node) {
        let mut shifts = USUAL_SHIFTS;
        for node in self.values.chain(guider, &["model"]).into_iter().rev() {
            match node.class.as_str() {
                "UNETLoader" => self.read_weights("transformer", node, "unet_name"),
                "LoraLoaderModelOnly" | "LoraLoader" => self.read_lora(node),
                "MiniMaxH3SigmaShift" => {
                    if let [Some(video), Some(audio)] =
                        ["shift_video", "shift_audio"].map(|name| self.values.number(node, name))
                    {
                        shifts = [video, audio];
                        self.values.follow(node);
                    }
                }
                _ => {}
            }
        }
        self.push("video-shift", shifts[0]);
        self.push("audio-shift", shifts[1]);
    }

    fn read_lora(&mut self, node: &'a Node) {
        let Some(name) = self.values.text(node, "lora_name") else { return };
        let Some(strength) = self.values.number(node, "strength_model") else { return };
        self.values.follow(node);
        if strength != 0.0 {
            let path = self.values.files.weights(&name).unwrap_or_else(|| bare_name(&name));
            self.push("lora", format!("{}:{strength}", path.display()));
        }
    }

    fn read_other_weights(&mut self, prompt_node: &'a Node, in_use: &[&'a Node]) {
        if let Some(node) = self.values.chain(prompt_node, &["clip"]).pop().filter(|node| node.class == "CLIPLoader") {
            self.read_weights("text-encoder", node, "clip_name");
        }
        for (flag, decoders) in [("vae", &["VAEDecode", "VAEDecodeTiled"][..]), ("audio-vae", &["VAEDecodeAudio"])] {
            let decoder = in_use.iter().find(|node| decoders.contains(&node.class.as_str()));
            let loader = decoder.and_then(|node| self.values.source(node, "vae"));
            let loader = loader.or_else(|| self.values.source(prompt_node, &flag.replace('-', "_")));
            if let Some(node) = loader.filter(|node| node.class == "VAELoader") {
                self.read_weights(flag, node, "vae_name");
            }
        }
    }

    fn read_weights(&mut self, flag: &str, node: &'a Node, input: &str) {
        let Some(name) = self.values.text(node, input) else { return };
        self.values.follow(node);
        match self.values.files.weights(&name) {
            Some(path) => self.push(flag, path.display()),
            None => warn(node, &format!("{name:?} is not in --model-path, so that model's own part takes its place")),
        }
    }
}
