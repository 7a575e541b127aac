//! Fuses the [output heads](OutputHeads) that each pass covers into one, before the first pass.

use super::affine::Affine;
use super::linear::Linear;
use crate::DType::F32;
use crate::trace::Tracer;
use crate::weights::GroupBuilder;
use crate::{
    DitDims, Elementwise, HEAD_BIAS_OFFSETS, HEAD_MODULES, HeadForm, Kernel, Matmul, Modality, OutputHeads, Request,
    SamplerState, Tensor, Transpose,
};

/// For each pass, the stored heads that it sums, each with its factor.
type Mixture = Vec<Vec<(u32, f32)>>;

/// The output layer of each pass, for one modality.
pub fn fuse(p: &mut Tracer, dims: &DitDims, request: &Request, heads: OutputHeads, modality: Modality) -> Vec<Affine> {
    let ([_, channels], width) = (SamplerState::Latents(modality).size(dims, request), dims.hidden_size);
    let (module, passes) = (HEAD_MODULES[modality as usize], request.schedule.passes());
    let names = [["video_heads", "video_head_biases"], ["audio_heads", "audio_head_biases"]][modality as usize];
    let (weights, biases) =
        (p.buffer(names[0], F32, passes * channels, width), p.buffer(names[1], F32, passes, channels));
    let (mixture, all_rows) = (mixture(request, heads, modality), heads.count * channels);
    let layer = |w: &mut GroupBuilder, rows| {
        w.published = F32;
        Affine::new(w, F32, module, &[rows, width])
    };

    if let HeadForm::Factors { lora, ranks, scales } = heads.form {
        let (rank, scale) = (ranks[modality as usize], scales[modality as usize]);
        let group = p.declare(request.transformer(), "", |w| {
            let factors = [("up", all_rows, rank), ("down", rank, width)].map(|(role, rows, cols)| {
                let place = w.reserve(F32, rows, cols);
                w.fill(place, &format!("{module}.{role}"), &[rows, cols]).lora = Some(lora);
                place
            });
            (layer(w, channels), factors, w.vector(&format!("{module}.{HEAD_BIAS_OFFSETS}"), all_rows))
        });
        p.with(&group, |p, &(ref own, [up, down], bias_offsets)| {
            let mixed_up = p.buffer("head_up", F32, passes * channels, rank);
            mix(p, mixed_up, up, &mixture);
            let transposed = p.buffer("head_down", F32, width, rank);
            p.run(Kernel::Transpose(Transpose { x: down.reshape(1), y: transposed.reshape(1), run: width }));
            p.run(Kernel::Matmul(Matmul { factor: scale, ..Matmul::new(mixed_up, transposed, weights) }));
            let own_weight = own.weight.as_floats(p, "stored_heads");
            p.add_bias(weights.reshape(passes), own_weight.reshape(1));
            mix(p, biases, bias_offsets.reshape(heads.count), &mixture);
            p.add_bias(biases, own.bias);
        });
    } else {
        let group = p.declare(request.transformer(), "", |w| layer(w, all_rows));
        p.with(&group, |p, stored| {
            let stored_weights = stored.weight.as_floats(p, "stored_heads");
            mix(p, weights, stored_weights, &mixture);
            mix(p, biases, stored.bias.reshape(heads.count), &mixture);
        });
    }
    let of_pass = |pass| Affine { weight: Linear::computed(weights.row_block(pass, channels)), bias: biases.row(pass) };
    (0..passes).map(of_pass).collect()
}

fn mixture(request: &Request, heads: OutputHeads, modality: Modality) -> Mixture {
    Vec::from_iter((0..request.schedule.passes()).map(|pass| {
        let mut terms = request.schedule.head_shares(heads.count, modality, pass);
        // The shares add up to one, so the head that the others are offsets from counts once.
        if heads.form != HeadForm::Whole {
            terms.retain(|&(head, _)| head > 0);
            terms.insert(0, (0, 1.0));
        }
        terms
    }))
}

/// Fills `fused`, which has a block of rows for each pass, from `stored`, which has one for each head.
fn mix(p: &mut Tracer, fused: Tensor, stored: Tensor, mixture: &Mixture) {
    let rows = fused.shape.rows / mixture.len() as u32;
    for (pass, terms) in (0..).zip(mixture) {
        for (index, &(head, factor)) in terms.iter().enumerate() {
            let copy = Elementwise::copy(stored.row_block(head, rows), fused.row_block(pass, rows));
            p.elementwise(Elementwise { factor, accumulate: index > 0, ..copy });
        }
    }
}
