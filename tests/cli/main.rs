//! The `h3run` command, as a user runs it, on the tiny model.

mod bad_input;
mod batches;
#[path = "../common/checks.rs"]
mod checks;
mod choosing;
mod clashes;
mod comfyui;
mod decoders;
mod decoding;
mod drafts;
mod edits;
mod faults;
mod films;
mod first_run;
mod fuzz;
mod generating;
mod gguf;
mod golden;
mod habits;
mod heads;
mod hub;
#[path = "../common/hub_server.rs"]
mod hub_server;
mod inputs;
mod large_pictures;
mod layouts;
mod like;
mod lokr;
mod lora_formats;
mod lora_orders;
mod lora_scales;
mod loras;
mod machine;
mod odd_files;
mod overnight;
mod packed;
#[path = "../common/paths.rs"]
mod paths;
mod planning;
mod presets;
mod prompt_cache;
mod pty;
mod pulling;
mod ranks;
mod ranks_failing;
mod released;
mod resuming;
mod scores;
mod serving;
mod sharing;
mod shortcuts;
mod side_files;
mod splices;
mod tensors;
mod time_fit;
mod tuning;
mod upscaling;
mod wall_time;
mod watching;

use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::OnceLock;

/// The smallest request there is.
const SMALL: &str = "--device cpu --height 32 --width 32 --num-frames 22 --steps 2";

/// Written once by `h3run demo`.
fn tiny_model() -> &'static Path {
    static FOLDER: OnceLock<PathBuf> = OnceLock::new();
    FOLDER.get_or_init(|| {
        let folder = tempfile::tempdir_in(paths::scratch()).unwrap().keep();
        let mut demo = Command::new(paths::h3run());
        Run::of(demo.current_dir(&folder).args("demo --device cpu --keep-model model".split(' '))).succeeds();
        folder.join("model")
    })
}

/// A cache that can hold no prompts, since a file stands in their folder's place. So every run computes its own.
fn shared_cache() -> &'static Path {
    static FOLDER: OnceLock<PathBuf> = OnceLock::new();
    FOLDER.get_or_init(|| {
        let folder = paths::scratch().join("cache");
        std::fs::create_dir_all(folder.join("h3run")).unwrap();
        std::fs::write(folder.join("h3run/prompts"), "").unwrap();
        folder
    })
}

/// An empty working folder, but for a copy of the tiny model in `model`.
struct Sandbox(tempfile::TempDir);

impl Sandbox {
    fn empty() -> Self {
        // The system's temporary folder may be in memory, where no page can leave the page cache.
        Self(tempfile::tempdir_in(paths::scratch()).unwrap())
    }

    fn new() -> Self {
        let sandbox = Self::empty();
        assert!(Command::new("cp").arg("-r").arg(tiny_model()).arg(sandbox.path("model")).status().unwrap().success());
        sandbox
    }

    /// With a link to the model of [`tensors::model`] in `base`, and no other.
    fn with_base() -> Self {
        let sandbox = Self::empty();
        std::os::unix::fs::symlink(tensors::model(), sandbox.path("base")).unwrap();
        sandbox
    }

    fn path(&self, file: &str) -> PathBuf {
        self.0.path().join(file)
    }

    fn read(&self, file: &str) -> Vec<u8> {
        std::fs::read(self.path(file)).unwrap()
    }

    fn write(&self, file: &str, bytes: impl AsRef<[u8]>) {
        std::fs::write(self.path(file), bytes).unwrap();
    }

    /// The names in a folder, hidden ones too.
    fn list(&self, folder: &str) -> Vec<String> {
        let entries = std::fs::read_dir(self.path(folder)).into_iter().flatten();
        let mut names = Vec::from_iter(entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()));
        names.sort();
        names
    }

    /// It cannot reach the Hub, or the user's cache of it.
    fn command(&self, words: &str) -> Command {
        self.confined(Command::new(paths::h3run()), words)
    }

    /// Under a limit of the shell's `ulimit`.
    fn limited(&self, limit: &str, words: &str) -> Run {
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!(r#"ulimit {limit} && exec "$0" "$@""#)]).arg(paths::h3run());
        Run::of(&mut self.confined(shell, words))
    }

    /// A small request that is to be refused, which must not take 200 MB.
    fn refusal(&self, words: &str) -> Run {
        self.limited("-d 195000", &with_defaults(words, &format!("--model-path model --prompt fox {SMALL}")))
    }

    /// A small request, where `words` do not say otherwise.
    fn small(&self, words: &str) -> Run {
        let passes = if words.contains("--timesteps") { "" } else { "--steps 3" };
        self.run(&with_defaults(
            words,
            &format!("--prompt fox --device cpu --height 32 --width 32 --num-frames 22 {passes}"),
        ))
    }

    /// The dump of a small request, and what the run said.
    fn dump(&self, words: &str) -> (Vec<u8>, String) {
        let said = self.small(&format!("{words} --dump dump")).succeeds().stderr;
        (self.read("dump"), said)
    }

    /// The video's latents and then the sound's, and what the run said. This spares the decoding, which is most of the
    /// time that a small request takes.
    fn latents(&self, words: &str) -> (Vec<f32>, String) {
        let said = self.small(&format!("{words} --save-latents latents --no-decode")).succeeds().stderr;
        (["latents", "audio_latents"].map(|name| tensor(&self.read("latents"), name).1).concat(), said)
    }

    fn json(&self, words: &str) -> serde_json::Value {
        serde_json::from_str(&self.run(&format!("{words} --format json")).succeeds().stdout).unwrap()
    }

    /// Runs `ffmpeg` or `ffprobe`, and returns its standard output.
    fn tool(&self, program: &str, words: &str) -> Vec<u8> {
        let output = self.confined(Command::new(program), &format!("-v error {words}")).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        output.stdout
    }

    /// The left channel of a file's sound, at 32 kHz.
    fn sound_of(&self, file: &str) -> Vec<f32> {
        bytemuck::pod_collect_to_vec(
            &self.tool("ffmpeg", &format!("-i {file} -af pan=mono|c0=c0 -ar 32000 -f f32le -")),
        )
    }

    /// All the bytes of a file's frames, as RGB.
    fn frames_of(&self, file: &str) -> Vec<f32> {
        self.tool("ffmpeg", &format!("-i {file} -pix_fmt rgb24 -f rawvideo -")).into_iter().map(f32::from).collect()
    }

    /// An MP4's encoded frames and sound, without its index and its tags.
    fn media_of(&self, file: &str) -> Vec<u8> {
        let bytes = self.read(file);
        bytes[bytes.windows(4).position(|word| word == b"mdat").unwrap()..].to_vec()
    }

    fn report(&self, file: &str) -> serde_json::Value {
        serde_json::from_slice(&self.read(file)).unwrap()
    }

    /// Whether a file holds this text, as an MP4 does its tags.
    fn holds(&self, file: &str, text: &str) -> bool {
        String::from_utf8_lossy(&self.read(file)).contains(text)
    }

    fn confined(&self, mut command: Command, words: &str) -> Command {
        command.current_dir(self.0.path()).args(words.split_whitespace());
        // The tests share compiled kernels with one another, and nothing with the user.
        command.env("XDG_CACHE_HOME", shared_cache());
        command.env("XDG_CONFIG_HOME", self.path("config"));
        command.env("HF_HUB_OFFLINE", "1").env("HF_HOME", self.path("hf")).env("HF_HUB_CACHE", self.path("hf/hub"));
        command
    }

    /// It reaches `server`, and no other Hub.
    fn online(&self, server: &hub_server::HubServer, words: &str) -> Command {
        let mut command = self.command(words);
        command.env("HF_HUB_OFFLINE", "0").env("HF_ENDPOINT", server.endpoint()).env("no_proxy", "*");
        command.env("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1");
        command
    }

    fn run(&self, words: &str) -> Run {
        Run::of(&mut self.command(words))
    }

    fn generate(&self, words: &str) -> Run {
        self.run(&format!("--model-path model --prompt fox {SMALL} {words}"))
    }

    /// Whether `--device cuda` can run here.
    fn has_gpu(&self) -> bool {
        let is_assumed = self.run("plan --device cuda --steps 2 --memory 9GiB").succeeds().stdout.contains("(assumed)");
        if is_assumed {
            checks::skip("cuda", "there is no GPU");
        }
        !is_assumed
    }
}

#[derive(Debug)]
struct Run {
    status: Option<i32>,
    stdout: String,
    stderr: String,
}

impl From<Output> for Run {
    fn from(output: Output) -> Self {
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self { status: output.status.code(), stdout: text(output.stdout), stderr: text(output.stderr) }
    }
}

impl Run {
    fn of(command: &mut Command) -> Self {
        command.output().unwrap().into()
    }

    #[track_caller]
    fn succeeds(self) -> Self {
        assert_eq!(self.status, Some(0), "{}", self.stderr);
        self
    }

    #[track_caller]
    fn says(self, fragments: &[&str]) -> Self {
        assert!(fragments.iter().all(|fragment| self.stderr.contains(fragment)), "{}", self.stderr);
        self
    }

    /// With a message that holds each of `fragments`.
    #[track_caller]
    fn fails(&self, status: i32, fragments: &[&str]) {
        let message = self.stderr.split_once("error: ").map_or("", |(_, message)| message);
        assert!(self.status == Some(status) && fragments.iter().all(|fragment| message.contains(fragment)), "{self:?}");
        assert!(self.stdout.is_empty() && !self.stderr.contains("panicked"), "{self:?}");
    }
}

/// `defaults` are pairs of a flag and its value.
fn with_defaults(words: &str, defaults: &str) -> String {
    let defaults = Vec::from_iter(defaults.split_whitespace());
    let missing = defaults.chunks(2).filter(|pair| !words.split(' ').any(|word| word == pair[0]));
    format!("{words} {}", Vec::from_iter(missing.flatten().copied()).join(" "))
}

/// Frames are rounded to 8 bits, which a limit cannot be finer than.
#[track_caller]
fn assert_dumps_close(actual: &[u8], expected: &[u8], limit: f64) {
    for (name, limit) in ["prompt_embeds", "latents", "audio_latents", "audio"]
        .map(|name| (name, limit))
        .into_iter()
        .chain([("video", limit.max(1e-3))])
    {
        checks::assert_close(name, &tensor(actual, name).1, &tensor(expected, name).1, limit);
    }
}

/// A tensor of a safetensors file: its shape, and its elements as f32.
fn tensor(file: &[u8], name: &str) -> (Vec<usize>, Vec<f32>) {
    let tensor = safetensors::SafeTensors::deserialize(file).unwrap().tensor(name).unwrap();
    let values = match tensor.dtype() {
        safetensors::Dtype::U8 => tensor.data().iter().map(|&byte| byte.into()).collect(),
        safetensors::Dtype::I64 => {
            tensor.data().as_chunks().0.iter().map(|&id| i64::from_le_bytes(id) as f32).collect()
        }
        _ => bytemuck::pod_collect_to_vec(tensor.data()),
    };
    (tensor.shape().into(), values)
}
