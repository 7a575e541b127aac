//! Finds the weights of a run, in any supported layout and format, and maps each tensor to byte ranges of files.
//!
//! [`Checkpoint::open`] finds each component, reads its dimensions and its quantisation, and adds the LoRAs. Once a
//! program has been traced, [`Checkpoint::locate`] checks every tensor that it needs.
//!
//! Each folder uses only those in the rows below it.
//!
//! | Folder | Job |
//! |---|---|
//! | `checkpoint` | One model, put together from its components and LoRAs |
//! | `search`, `adapters` | Which file holds a component. LoRAs and LoKrs. |
//! | `formats` | Headers, tensor names, row orders and quantisation |
//! | `sources` | Local folders and the Hugging Face Hub |

mod adapters;
mod checkpoint;
mod components;
mod formats;
mod model_name;
mod options;
mod recipe;
mod search;
mod sources;
pub mod tiny;
mod tokenizer;

pub use checkpoint::{Checkpoint, Config};
pub use components::{COMPONENTS, flag_of, folder_of};
pub use formats::format_tag::parse as parse_format_tag;
pub use formats::header::{Header, dtype_of};
pub use formats::statistics::Statistics;
pub use formats::tensor_names::QkvLayout;
pub use options::{DecoderChoice, LoraChoice, Purpose, UpscalerChoice, UpscalerNeed, WeightOptions};
pub use recipe::Recipe;
pub use search::by_name::{files_named, find_lora};
pub use search::finder::ComponentError;
pub use sources::hub;
pub use sources::local_files::{read_text, weight_files};
pub use sources::store::Store;
pub use tokenizer::Tokenizer;
