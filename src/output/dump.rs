//! `--dump`: every stage's result in one safetensors file. All sizes are known, so results stream to their places.

use crate::error::Result;
use crate::store::files::PendingFile;
use crate::store::latents::{About, LatentShape, SavedSoundtrack, preamble};
use h3run_plan::{AUDIO_CHANNELS, AUDIO_HOP_SAMPLES, Modality, Model};
use safetensors::Dtype;
use serde_json::json;
use std::os::unix::fs::FileExt;

const FORMAT_VERSION: &str = "1";

/// The tensors, in the order in which they lie in the file, which keeps each aligned.
#[derive(Clone, Copy)]
pub enum Section {
    TokenIds,
    PromptEmbeds,
    /// The video's latents, and then the audio's.
    Latents,
    Left = 4,
    Video,
    /// The sound's right channel, which is the second half of the tensor that `Left` begins.
    Right,
}

pub struct Dump {
    file: PendingFile,
    /// Where the next bytes of each section go.
    cursors_bytes: Vec<u64>,
}

impl Dump {
    /// Writes the header and the tokens. A decode has no `token_ids`, so its first two tensors are empty.
    pub fn new(file: PendingFile, model: &Model, shape: LatentShape, token_ids: &[u32], about: &About) -> Result<Self> {
        let (tokens, [video, audio], [width, height]) = (token_ids.len() as u32, shape.dims(), shape.canvas);
        let samples = shape.latents(Modality::Audio) * AUDIO_HOP_SAMPLES;
        let mut metadata = json!({ "format": "h3run-dump", "version": FORMAT_VERSION });
        if let Some(soundtrack) = &about.soundtrack {
            metadata["soundtrack"] = json!(SavedSoundtrack { path: None, ..soundtrack.clone() }).to_string().into();
        }
        let (preamble, mut cursors_bytes) = preamble(
            metadata,
            &[
                ("token_ids", Dtype::I64, &[tokens]),
                ("prompt_embeds", Dtype::F32, &[tokens, model.text_encoder.hidden_size]),
                ("latents", Dtype::F32, &video),
                ("audio_latents", Dtype::F32, &audio),
                ("audio", Dtype::F32, &[AUDIO_CHANNELS, samples]),
                ("video", Dtype::U8, &[shape.frames, height, width, 3]),
            ],
        );
        cursors_bytes.push(cursors_bytes[Section::Left as usize] + size_of::<f32>() as u64 * u64::from(samples));
        file.attempt(|file| file.write_all_at(&preamble, 0))?;
        let mut dump = Self { file, cursors_bytes };
        dump.append(Section::TokenIds, &Vec::from_iter(token_ids.iter().flat_map(|&id| i64::from(id).to_le_bytes())))?;
        Ok(dump)
    }

    pub fn append(&mut self, section: Section, bytes: &[u8]) -> Result {
        let cursor_bytes = &mut self.cursors_bytes[section as usize];
        self.file.attempt(|file| file.write_all_at(bytes, *cursor_bytes))?;
        *cursor_bytes += bytes.len() as u64;
        Ok(())
    }

    pub fn finish(self) -> Result {
        self.file.commit().map(drop)
    }
}
