//! The names of flags, as sets. In files, they are written with underscores.

/// Those that describe one shot, which a line of a batch or a film can have.
pub const SHOT_KEYS: &[&str] = &[
    "prompt",
    "prompt-file",
    "seed",
    "width",
    "height",
    "short-edge",
    "aspect",
    "num-frames",
    "seconds",
    "steps",
    "passes",
    "timesteps",
    "video-shift",
    "audio-shift",
    "sampler",
    "full-every",
    "exact-passes",
    "image",
    "last-image",
    "fit",
    "reference-image",
    "reference-video",
    "reference-audio",
    "reference-image-short-edge",
    "guide",
    "continue",
    "soundtrack",
    "source",
    "strength",
    "redo",
    "mask",
    "keep",
];

/// Those of them whose value is a picture, a clip, a sound or latents. A guide's has its frame in front.
pub const INPUT_KEYS: &[&str] = &[
    "image",
    "last-image",
    "reference-image",
    "reference-video",
    "reference-audio",
    "guide",
    "continue",
    "soundtrack",
    "source",
    "mask",
];

/// The flags that name a file or a folder to write. Every other flag that takes a path only reads it.
pub const OUTPUT_KEYS: &[&str] = &["output", "save-latents", "save-frames", "dump", "report", "preview"];

/// The components that can each have a path of their own.
pub const PART_KEYS: &[&str] = &["transformer", "text-encoder", "vae", "audio-vae", "tokenizer"];

pub const WEIGHT_KEYS: &[&str] = &[
    "model-path",
    "transformer",
    "text-encoder",
    "vae",
    "audio-vae",
    "tokenizer",
    "lora",
    "lora-strength",
    "qkv-layout",
    "vsa-sparsity",
];

pub const LOSSY_KEYS: &[&str] =
    &["preset", "linear", "attention", "sparse-attention", "sol-tau", "sol-min-rows", "decoder", "decoder-linear"];

/// Those that a config file can have and that do not change the frames or the sound.
pub const MACHINE_KEYS: &[&str] = &[
    "output",
    "device",
    "memory",
    "io",
    "progress",
    "quiet",
    "verbose",
    "no-metadata",
    "preview",
    "no-preview",
    "keep-going",
];

/// Those of the above that take no value.
pub const SWITCHES: &[&str] = &["quiet", "verbose", "no-metadata", "no-preview", "keep-going"];
