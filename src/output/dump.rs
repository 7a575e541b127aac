//! `--dump`: every stage's result in one safetensors file. All sizes are known, so results stream to their places.

use super::PendingFile;
use crate::error::Result;
use crate::executor::Sink;
use crate::inputs::LatentLayout;
use h3run_plan::{AUDIO_CHANNELS, AUDIO_HOP_SAMPLES, Model, Output, Request};
use serde_json::json;
use std::os::unix::fs::FileExt;

const FORMAT_VERSION: &str = "1";

/// In the order in which they lie in the file, which keeps each aligned.
#[derive(Clone, Copy)]
enum Section {
    TokenIds,
    PromptEmbeds,
    Latents,
    AudioLatents,
    Audio,
    Video,
}

pub struct Dump {
    file: PendingFile,
    /// Where the next bytes of each section go.
    cursors_bytes: [u64; 6],
    last_pass: u32,
    layout: LatentLayout,
    audio_shape: [usize; 2],
    /// These arrive as rows, and are reordered once they are whole.
    latent_rows: Vec<u8>,
    audio_rows: Vec<u8>,
}

impl Dump {
    pub fn new(file: PendingFile, model: &Model, request: &Request, token_ids: &[u32]) -> Result<Self> {
        let layout = LatentLayout::new(model.transformer.in_channels, request);
        let (audio_width, audio_latents) = (model.transformer.audio_in_channels, request.audio_latents());
        let sections: [(&str, &str, u64, &[u32]); 6] = [
            ("token_ids", "I64", 8, &[request.tokens]),
            ("prompt_embeds", "F32", 4, &[request.tokens, model.text_encoder.hidden_size]),
            ("latents", "F32", 4, &layout.shape.map(|size| size as u32)),
            ("audio_latents", "F32", 4, &[AUDIO_CHANNELS, audio_width, audio_latents]),
            ("audio", "F32", 4, &[AUDIO_CHANNELS, audio_latents * AUDIO_HOP_SAMPLES]),
            ("video", "U8", 1, &[request.frames, request.height, request.width, 3]),
        ];
        let mut header = json!({ "__metadata__": { "format": "h3run-dump", "version": FORMAT_VERSION } });
        let mut end_bytes = 0;
        let starts_bytes = sections.map(|(name, dtype, element_bytes, shape)| {
            let start_bytes = end_bytes;
            end_bytes += shape.iter().fold(element_bytes, |bytes, &size| bytes * u64::from(size));
            header[name] = json!({ "dtype": dtype, "shape": shape, "data_offsets": [start_bytes, end_bytes] });
            start_bytes
        });
        let mut text = header.to_string().into_bytes();
        text.resize(text.len().next_multiple_of(8), b' ');
        let preamble = [&(text.len() as u64).to_le_bytes()[..], &text].concat();
        file.attempt(|file| file.write_all_at(&preamble, 0))?;

        let mut dump = Self {
            file,
            cursors_bytes: starts_bytes.map(|start_bytes| preamble.len() as u64 + start_bytes),
            last_pass: request.schedule.passes() - 1,
            layout,
            audio_shape: [audio_latents as usize, audio_width as usize],
            latent_rows: Vec::new(),
            audio_rows: Vec::new(),
        };
        dump.append(Section::TokenIds, &Vec::from_iter(token_ids.iter().flat_map(|&id| i64::from(id).to_le_bytes())))?;
        Ok(dump)
    }

    pub fn finish(mut self) -> Result {
        let reorder = |rows: Vec<u8>, indices: &mut dyn Iterator<Item = usize>| -> Vec<u8> {
            indices.flat_map(|index| rows.as_chunks::<4>().0[index]).collect()
        };
        let latents = reorder(std::mem::take(&mut self.latent_rows), &mut self.layout.row_indices());
        self.append(Section::Latents, &latents)?;

        let [length, width] = self.audio_shape;
        let planes = 0..AUDIO_CHANNELS as usize * width;
        let mut indices =
            planes.flat_map(|plane| (0..length).map(move |t| (plane / width * length + t) * width + plane % width));
        let audio_latents = reorder(std::mem::take(&mut self.audio_rows), &mut indices);
        self.append(Section::AudioLatents, &audio_latents)?;
        self.file.commit().map(drop)
    }

    fn append(&mut self, section: Section, bytes: &[u8]) -> Result {
        let cursor_bytes = &mut self.cursors_bytes[section as usize];
        self.file.attempt(|file| file.write_all_at(bytes, *cursor_bytes))?;
        *cursor_bytes += bytes.len() as u64;
        Ok(())
    }
}

impl Sink for Dump {
    fn accept(&mut self, output: Output, bytes: &[u8]) -> Result {
        match output {
            Output::PromptEmbeds => self.append(Section::PromptEmbeds, bytes)?,
            Output::Latents { pass } if pass == self.last_pass => self.latent_rows.extend_from_slice(bytes),
            Output::AudioLatents { pass } if pass == self.last_pass => self.audio_rows.extend_from_slice(bytes),
            Output::Latents { .. } | Output::AudioLatents { .. } | Output::TileProbes => {}
            Output::Frames => self.append(Section::Video, bytes)?,
            Output::Audio => self.append(Section::Audio, bytes)?,
        }
        Ok(())
    }
}
