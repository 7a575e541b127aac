//! FastVideo's decoders, which are the video VAE's with other blocks.

use crate::checks::assert_close;
use crate::tensors::{self, Format, Tensor, Tensors, is_block_matrix};
use crate::{Sandbox, tensor};
use safetensors::Dtype;

const PACKED: &str = "fastvideo_h3_decoder_nvfp4_packed_v1";
const PLAIN: &str = "fastvideo_h3_decoder_nvfp4_deploy_v1";
const REQUEST: &str = "--model-path base --steps 2";

/// A decoder of two blocks in FastVideo's packed layout, and a whole VAE with the weights that it stands for. The second
/// block is one of `skip_blocks`.
fn decoder(is_rotated: bool) -> (Tensors, Tensors) {
    let mut vae = tensors::read(&tensors::model().join("vae"));
    let second_block =
        vae.iter().map(|(name, t)| (name.replace("transformer_blocks.0", "transformer_blocks.1"), t.clone()));
    vae.extend(Vec::from_iter(second_block));
    let is_packed = |name: &str| is_block_matrix(name) && name.contains("blocks.0");
    let (mut stored, mut meant) = tensors::quantised(&vae, |name| is_packed(name).then_some(Format::Nvfp4));
    stored.retain(|name, _| name.starts_with("decoder.") || name.starts_with("post_quant_conv."));
    for module in vae.keys().filter(|name| is_packed(name)).filter_map(|name| name.strip_suffix(".weight")) {
        let [mut values, blocks, scale, input_scales, _] =
            ["weight", "weight_scale", "weight_scale_2", "pre_quant_scale", "comfy_quant"]
                .map(|role| stored.remove(&format!("{module}.{role}")).unwrap());
        values.bytes.iter_mut().for_each(|byte| *byte = byte.rotate_left(4));
        let scalar = |value: f32| Tensor::new(Dtype::F32, &[], &[value]);
        let parts = [
            ("packed_weight", values),
            ("weight_inv_scale", Tensor { dtype: if is_rotated { Dtype::F8_E4M3 } else { Dtype::U8 }, ..blocks }),
            ("weight_global_sf", scalar(scale.values()[0].recip())),
            ("input_amax", scalar(3.0)),
        ];
        stored.extend(parts.map(|(role, tensor)| (format!("{module}.{role}"), tensor)));

        // This format has no scale for each input.
        let (weight, input_scales) = (meant.get_mut(&format!("{module}.weight")).unwrap(), input_scales.values());
        let mut values = Vec::from_iter(weight.values().iter().zip(input_scales.iter().cycle()).map(|(x, by)| x / by));
        if is_rotated {
            for four in values.as_chunks_mut::<4>().0 {
                *four = [3, 2, 1, 0].map(|negated| four.iter().sum::<f32>() / 2.0 - four[negated]);
            }
        }
        *weight = Tensor::new(Dtype::F32, &weight.shape, &values);
    }
    (stored, meant)
}

fn write(sandbox: &Sandbox, tensors: &Tensors, format: &str, rotation_group: &str) {
    let settings = format!(r#"{{"student_layers": 2, "skip_blocks": [1], "rotation_group": {rotation_group}}}"#);
    tensors::write(&sandbox.path("decoder.safetensors"), tensors, &[("format", format), ("nvfp4_metadata", &settings)]);
}

/// The frames that the ordinary VAE gives with these weights.
fn frames_of_vae(sandbox: &Sandbox, weights: &Tensors) -> Vec<f32> {
    let mut config = tensors::config("vae");
    config["decoder_num_layers"] = 2.into();
    tensors::write_component(&sandbox.path("vae"), "vae", weights);
    sandbox.write("vae/config.json", config.to_string());
    tensor(&sandbox.dump(&format!("{REQUEST} --vae vae --save-latents latents")).0, "video").1
}

#[test]
fn both_formats_decode_as_a_vae_with_their_weights_does() {
    let sandbox = Sandbox::with_base();
    let decoded = || {
        let (dump, said) = sandbox.dump(&format!("{REQUEST} --decoder decoder.safetensors --output video.mp4"));
        assert!(sandbox.holds("video.mp4", "replacement decoder of depth 2"));
        (tensor(&dump, "video").1, said.contains("NVFP4 in the video decoder"))
    };
    for (is_rotated, group) in [(false, "null"), (true, "4")] {
        let (stored, meant) = decoder(is_rotated);
        write(&sandbox, &stored, PACKED, group);
        assert!(decoded() == (frames_of_vae(&sandbox, &meant), true), "groups of {group}");
    }

    let (_, mut plain) = decoder(false);
    plain.retain(|name, _| name.starts_with("decoder.") || name.starts_with("post_quant_conv."));
    for (_, weight) in plain.iter_mut().filter(|(name, _)| is_block_matrix(name)) {
        *weight = Tensor::new(Dtype::BF16, &weight.shape, &weight.values());
    }
    write(&sandbox, &plain, PLAIN, "null");
    assert!(decoded() == (frames_of_vae(&sandbox, &plain), false));
}

#[test]
fn a_file_that_would_give_other_values_is_refused() {
    let (sandbox, (whole, _)) = (Sandbox::with_base(), decoder(false));
    let refuses = |cause: &str| {
        sandbox.refusal("--model-path base --decoder decoder.safetensors").fails(2, &["decoder.safetensors", cause]);
    };
    for (format, group, cause) in [
        ("fastvideo_h3_decoder_nvfp4_packed_v2", "null", "upgrade h3run"),
        (PLAIN, "16", "decoder-nvfp4.safetensors"),
        (PACKED, "32", "groups of 32"),
        (PACKED, "", "nvfp4_metadata"),
    ] {
        write(&sandbox, &whole, format, group);
        refuses(cause);
    }
    let mut changed = whole.clone();
    let divisor = "decoder.transformer_blocks.0.ff.net.2.weight_global_sf";
    changed.insert(divisor.into(), Tensor::new(Dtype::F32, &[], &[0.0]));
    write(&sandbox, &changed, PACKED, "null");
    refuses(divisor);
    sandbox.refusal("--model-path base --vae decoder.safetensors").fails(2, &["FastVideo's", "give it to --decoder"]);
}

#[test]
fn cuda_packed_weights_agree_with_the_cpu() {
    let sandbox = Sandbox::with_base();
    if !sandbox.has_gpu() {
        return;
    }
    let (stored, meant) = decoder(true);
    write(&sandbox, &stored, PACKED, "4");
    let expected = frames_of_vae(&sandbox, &meant);
    sandbox.run("decode latents --model-path base --device cuda --decoder decoder.safetensors --dump dump").succeeds();
    assert_close("video", &tensor(&sandbox.read("dump"), "video").1, &expected, 0.004);
}
