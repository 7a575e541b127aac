//! MiniMax H3 as a flat list of recorded ops, and the planner that gives every byte of it a place.
//!
//! ```text
//! build.rs   trace(each worst case of an envelope) -> Demand -> place -> bind -> a baked Layout
//! planning   outline(the request) -> a baked Layout that it fits, or else place -> its own Layout
//! running    trace(the request) -> bind(that Layout) -> Bound -> Residency
//! ```
//!
//! This crate is a part of `h3run`, which pins its exact version. It is no interface for other programs.

#![forbid(unsafe_code)]

mod baked;
mod bytes;
mod comfy;
mod component;
mod conditions;
mod cost;
mod dim_checks;
mod dims;
mod encoder_dims;
mod envelope;
mod fit;
mod forecast;
mod geometry;
mod kernel;
mod layout;
mod liveness;
mod modality;
mod model;
mod numerics;
mod outline;
mod place;
mod preset;
mod program;
mod quant;
mod ranks;
mod request;
mod residency;
mod sampler;
mod sampler_state;
mod schedule;
mod segments;
mod sol;
mod sparse;
mod stage;
mod target;
mod tensor;
mod tiles;
mod trace;
mod variant;
mod verify;
mod weights;

pub use baked::{BAKED_ENVELOPES, BakedEnvelope, BakedFor};
pub use bytes::Bytes;
pub use component::Component;
pub use conditions::*;
pub use cost::{Arithmetic, Cost, Operation, kept_share};
pub use dims::{AudioDims, DitDims, Model, TEXT_LAYERS, TextDims, VideoDims};
pub use encoder_dims::{AudioEncoderDims, VideoEncoderDims, VisionDims};
pub use envelope::{Envelope, EnvelopeError};
pub use fit::Misfit;
pub use forecast::Forecast;
pub use geometry::*;
pub use kernel::*;
pub use layout::{ALIGNMENT_BYTES, Buffer, Layout, StagePeak};
pub use liveness::{Demand, poison_dead_memory};
pub use modality::Modality;
pub use model::*;
pub use numerics::Numerics;
pub use outline::Outline;
pub use preset::{Preset, SKIPPING_PASSES_MIN};
pub use program::{Input, Item, Op, Output, Program, Spooled, StageOps, UpscalerTable};
pub use quant::{BlockType, CODEBOOK_LEVELS, GroupedInt8, QuantFormat, StoredFormat};
pub use ranks::{Direction, LEADER, RANKS_MAX, Ranks, Traffic, Transfer};
pub use request::*;
pub use residency::{Home, Load, Residency, StageLoads};
pub use sampler_state::SamplerState;
pub use schedule::{Phase, SamplerMethod, Schedule, Shortcuts};
pub use segments::Segment;
pub use sol::ForcedTiles;
pub use sparse::{NO_ROW, Region, SparseTable, SparseTiling, TILE_ROWS};
pub use stage::Stage;
pub use target::{Device, MatmulPrecision, Sol, Target};
pub use tensor::{Base, DType, Shape, Tensor};
pub use tiles::{Axis, Tiling};
pub use variant::*;
pub use verify::{BindError, Bound, Unpaired, bind, check_exchanges};
pub use weights::{Group, Part, QuantiseOnLoad};
