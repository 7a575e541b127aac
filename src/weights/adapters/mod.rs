//! Files that change the DiT's weights: LoRAs and LoKrs, in any trainer's style, with PEFT's settings for them.
//!
//! [`lora::LoraFile`] opens either kind.

mod block_diagonal;
pub mod head_bank;
mod lokr;
pub mod lora;
mod lora_names;
mod lora_order;
pub mod lora_scale;
pub mod peft;
pub mod time_fit;
