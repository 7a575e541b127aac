//! Finds the weights of a run, in any supported layout and format, and maps each tensor to byte ranges of files.
//!
//! [`Checkpoint::open`] (in `open`) finds each component (`find`), lists its tensors under their diffusers names
//! (`catalog`, `names`), reads its dimensions (`opened`, `infer`) and its quantisation (`quantised`), and adds the
//! LoRAs (`lora`). Once a program has been traced, [`Checkpoint::locate`] (in `locate`) checks every tensor that it
//! needs. Files come from a local folder or from the Hugging Face Hub (`store`, `hub`).

mod block_diagonal;
mod by_name;
mod catalog;
mod checkpoint;
mod components;
mod files;
mod find;
mod format_tag;
mod header;
pub mod hub;
mod infer;
mod interpretation;
mod light_decoder;
mod locate;
mod lokr;
mod lora;
mod lora_names;
mod lora_order;
mod lora_scale;
mod model_name;
mod names;
mod open;
mod opened;
mod options;
mod output_heads;
mod peft;
mod qkv_order;
mod quantised;
mod recipe;
mod statistics;
mod store;
mod stores;
pub mod tiny;
mod tokenizer;

pub use by_name::{files_named, find_lora};
pub use checkpoint::{Checkpoint, Config};
pub use components::{COMPONENTS, flag_of, folder_of};
pub use files::read_text;
pub use find::ComponentError;
pub use header::{Header, dtype_of};
pub use names::QkvLayout;
pub use options::{DecoderChoice, LoraChoice, Purpose, WeightOptions};
pub use recipe::Recipe;
pub use statistics::Statistics;
pub use store::Store;
pub use tokenizer::Tokenizer;
