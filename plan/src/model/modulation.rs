//! The parts of the DiT that do not depend on the latents, run once: the text refiner, and AdaLN for every pass.

use super::adaln::AdaLnTables;
use super::affine::Affine;
use super::attention::Method;
use super::block::plain_block;
use super::layer::{Layer, Modulation};
use super::light_decode::LightDecoder;
use super::output_heads;
use super::stack::{Stack, rms_norm};
use crate::ActivationFn::Identity;
use crate::DType::Bf16;
use crate::trace::Tracer;
use crate::{Component, DitDims, Modality, Request, Tensor};

pub struct Prepared {
    pub text: Tensor,
    pub tables: AdaLnTables,
    /// For a DiT with several output heads: the output layer of each pass, for the video and for the audio.
    pub heads: Option<[Vec<Affine>; 2]>,
    pub previewer: Option<LightDecoder>,
}

/// Records the work that all passes share. If `spooled` names a take, its AdaLN tables are read from the spool instead
/// of being computed.
pub fn prepare(p: &mut Tracer, dims: &DitDims, request: &Request, prompt: Tensor, spooled: Option<u32>) -> Prepared {
    let text = refine(p, request.transformer(), dims, prompt);
    let tables = match spooled {
        Some(take) => AdaLnTables::restore(p, dims, request, take),
        None => AdaLnTables::compute(p, dims, request),
    };
    let heads = p.variant.output_heads;
    let heads = heads.map(|heads| Modality::BOTH.map(|modality| output_heads::fuse(p, dims, request, heads, modality)));
    let previewer =
        (p.variant.has_light_preview && p.target.ranks.is_leader()).then(|| LightDecoder::load_for_later_stage(p));
    Prepared { text, tables, heads, previewer }
}

fn refine(p: &mut Tracer, dit: Component, dims: &DitDims, prompt: Tensor) -> Tensor {
    let (dtype, width) = (prompt.shape.dtype, dims.hidden_size);
    let hidden = p.buffer("hidden", dtype, prompt.shape.rows, width);
    let embedder = p.declare(dit, "", |w| Affine::new(w, Bf16, "context_embedder", &[width, dims.text_dim]));
    p.with(&embedder, |p, w| w.apply_into(p, hidden, prompt, Identity));

    let stack = Stack::dit(dims, dtype, None, Method::Exact { causal: false, sequence_rows: hidden.shape.rows });
    for index in 0..dims.num_refiner_layers {
        let layer = p.declare(dit, format!("token_refiner.refiner_blocks.{index}."), |w| {
            let first_norm = w.vector("norm1.weight", width);
            Layer::refiner(w, dims, first_norm)
        });
        p.with(&layer, |p, w| plain_block(p, &stack, w, hidden));
    }

    let text = p.buffer_like("refined_text", dtype, hidden);
    let norm = p.declare(dit, "", |w| w.vector("token_refiner.final_norm.weight", width));
    p.with(&norm, |p, &w| rms_norm(p, text, hidden, w, dims.final_norm_eps, Modulation::default()))
}
