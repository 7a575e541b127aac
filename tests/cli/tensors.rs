//! A small model in the forms that users have. This goes from diffusers' names to the others, the opposite way from
//! h3run, and shares no value with it.

use h3run_plan::Model;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

pub const HEAD_ROWS: usize = 128;

#[derive(Clone)]
pub struct Tensor {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

pub type Tensors = BTreeMap<String, Tensor>;

/// A seeded stream of numbers.
pub struct Dice(pub u64);

impl Dice {
    pub fn below(&mut self, count: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 33) as usize % count
    }

    /// -1, 0 or 1.
    pub fn signs(&mut self, count: usize) -> Vec<f32> {
        (0..count).map(|_| self.below(3) as f32 - 1.0).collect()
    }
}

impl Tensor {
    pub fn new(dtype: Dtype, shape: &[usize], values: &[f32]) -> Self {
        let bytes = values.iter().flat_map(|&value| match dtype {
            Dtype::BF16 => half::bf16::from_f32(value).to_le_bytes().to_vec(),
            Dtype::F16 => half::f16::from_f32(value).to_le_bytes().to_vec(),
            Dtype::I8 => vec![value as i8 as u8],
            _ => value.to_le_bytes().to_vec(),
        });
        Self { dtype, shape: shape.into(), bytes: bytes.collect() }
    }

    pub fn text(text: &str) -> Self {
        Self { dtype: Dtype::U8, shape: vec![text.len()], bytes: text.into() }
    }

    pub fn values(&self) -> Vec<f32> {
        match self.dtype {
            Dtype::BF16 => self.bytes.as_chunks().0.iter().map(|&x| half::bf16::from_le_bytes(x).to_f32()).collect(),
            _ => bytemuck::pod_collect_to_vec(&self.bytes),
        }
    }

    /// The power of two at or below its largest value.
    pub fn magnitude(&self) -> f32 {
        self.values().iter().fold(0f32, |most, value| most.max(value.abs())).log2().floor().exp2()
    }

    fn row_blocks(&self, rows: usize) -> Vec<&[u8]> {
        self.bytes.chunks(self.bytes.len() / self.shape[0] * rows).collect()
    }
}

/// In the diffusers layout. It has the head sizes and other constants that a bare file cannot show, and widths that
/// every quantised format fits.
pub fn model() -> &'static Path {
    static FOLDER: OnceLock<PathBuf> = OnceLock::new();
    FOLDER.get_or_init(|| {
        let mut model = Model::official();
        let Model { text_encoder: text, vision, transformer: dit, vae, audio_vae: audio, .. } = &mut model;
        (text.vocab_size, text.hidden_size, text.intermediate_size) = (272, 128, 128);
        (text.num_attention_heads, text.num_key_value_heads) = (1, 1);
        (vision.hidden_size, vision.num_heads, vision.intermediate_size) = (72, 1, 16);
        (vision.out_hidden_size, vision.num_position_embeddings) = (128, 36);
        (dit.hidden_size, dit.ffn_dim, dit.num_layers, dit.num_refiner_layers) = (256, 128, 2, 1);
        (dit.num_attention_heads, dit.text_dim, dit.time_embed_hidden_dim, dit.time_embed_dim) = (2, 128, 32, 32);
        (vae.decoder_num_layers, vae.decoder_num_attention_heads, vae.decoder_ffn_mult) = (1, 2, 2);
        (vae.encoder.block_out_channels, vae.encoder.layers_per_block) = (vec![32; 6], 1);
        (audio.latent_dim, audio.decoder_dim, audio.encoder.encoder_dim) = (64, 128, 2);
        let folder = tempfile::tempdir_in(crate::paths::scratch()).unwrap().keep();
        h3run::for_benchmarks::write_random_model(&folder, &model).unwrap();
        folder
    })
}

/// Of a file, or of all those in a folder.
pub fn read(path: &Path) -> Tensors {
    let files =
        path.read_dir().map_or(vec![path.into()], |entries| entries.map(|entry| entry.unwrap().path()).collect());
    let mut tensors = Tensors::new();
    for file in files.iter().filter(|file| file.extension().is_some_and(|ending| ending == "safetensors")) {
        for (name, view) in SafeTensors::deserialize(&std::fs::read(file).unwrap()).unwrap().tensors() {
            tensors.insert(name, Tensor { dtype: view.dtype(), shape: view.shape().into(), bytes: view.data().into() });
        }
    }
    tensors
}

pub fn write(path: &Path, tensors: &Tensors, metadata: &[(&str, &str)]) {
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    let views = tensors.iter().map(|(name, t)| (name, TensorView::new(t.dtype, t.shape.clone(), &t.bytes).unwrap()));
    let metadata = metadata.iter().map(|&(key, value)| (key.into(), value.into())).collect();
    std::fs::write(path, safetensors::serialize(views, Some(metadata)).unwrap()).unwrap();
}

pub fn config(component: &str) -> serde_json::Value {
    serde_json::from_slice(&std::fs::read(model().join(component).join("config.json")).unwrap()).unwrap()
}

/// A folder like that of the model's `component`, with other weights.
pub fn write_component(folder: &Path, component: &str, tensors: &Tensors) {
    let stem = if component == "text_encoder" { "model" } else { "diffusion_pytorch_model" };
    write(&folder.join(format!("{stem}.safetensors")), tensors, &[]);
    std::fs::write(folder.join("config.json"), config(component).to_string()).unwrap();
}

/// q, k and v become one tensor, in turns of `head_rows` if that is given, and `[value; gate]` becomes `[gate; value]`.
fn fused(tensors: &Tensors, head_rows: Option<usize>, renames: &str) -> Tensors {
    let kept = tensors.iter().filter(|(name, _)| !name.contains(".to_k.") && !name.contains(".to_v."));
    Tensors::from_iter(kept.map(|(name, tensor)| {
        let follows_rows =
            !tensor.shape.is_empty() && !["comfy_quant", "pre_quant", "lora_A"].iter().any(|word| name.contains(word));
        let mut result = tensor.clone();
        if follows_rows && name.contains(".to_q.") {
            let rows = head_rows.unwrap_or(tensor.shape[0]);
            let parts =
                [".to_q.", ".to_k.", ".to_v."].map(|part| tensors[&name.replace(".to_q.", part)].row_blocks(rows));
            result.bytes =
                (0..parts[0].len()).flat_map(|head| parts.iter().flat_map(move |part| part[head])).copied().collect();
            result.shape[0] *= 3;
        } else if follows_rows && name.contains(".ff.net.0.proj.") {
            result.bytes.rotate_left(tensor.bytes.len() / 2);
        }
        let rules = renames.split_whitespace().map(|rule| rule.split_once('>').unwrap());
        (rules.fold(format!("^{name}"), |name, (from, to)| name.replace(from, to)).replace('^', ""), result)
    }))
}

pub fn original_dit(tensors: &Tensors, head_rows: Option<usize>) -> Tensors {
    let renames = "^transformer_blocks>blocks refiner_blocks>blocks ^proj_in>video_patch_proj \
        context_embedder>condition_proj ^audio_proj_in>audio_patch_proj ^proj_out>final_layer.video_out \
        ^audio_proj_out>final_layer.audio_out linear_1>proj_in linear_2>proj_out norm_out.norm>final_layer.norm \
        norm_out.linear>final_layer.adaln_proj.linear norm_q>q_norm norm_k>k_norm to_q.>qkv_proj. \
        to_out.0>out_proj ff.net.0.proj>mlp.fc1 ff.net.2>mlp.fc2";
    fused(tensors, head_rows, renames)
}

pub fn original_vae(tensors: &Tensors) -> Tensors {
    let renames = "down_blocks>down resnets>block conv_shortcut>nin_shortcut downsamplers.0>downsample to_q.>to_qkv. \
        decoder.proj_in>decoder.x_embedder to_out.0>to_out ff.net.0.proj>ff.w1 ff.net.2>ff.w2";
    fused(tensors, Some(64), renames)
}

pub fn comfy_text_encoder(tensors: &Tensors) -> Tensors {
    fused(tensors, None, "language_model.> model.visual>visual")
}

#[derive(Clone, Copy)]
pub enum Format {
    Int8,
    ConvRot(usize),
    Fp8,
    Nvfp4,
}

/// Gives random quantised values to each matrix that `format_of` names. Returns the stored tensors, and the weights
/// that they stand for, which are so chosen that bf16 holds them exactly.
pub fn quantised(tensors: &Tensors, format_of: impl Fn(&str) -> Option<Format>) -> (Tensors, Tensors) {
    let (mut stored, mut meant, mut dice) = (tensors.clone(), tensors.clone(), Dice(1));
    for (name, tensor) in tensors.iter().filter(|(_, tensor)| tensor.shape.len() == 2) {
        let (Some(module), Some(format)) = (name.strip_suffix(".weight"), format_of(name)) else { continue };
        let (parts, values) = random_codes(&mut dice, format, [tensor.shape[0], tensor.shape[1]], tensor.magnitude());
        stored.extend(parts.into_iter().map(|(suffix, part)| (format!("{module}.{suffix}"), part)));
        meant.insert(name.clone(), Tensor::new(tensor.dtype, &tensor.shape, &values));
        assert!(meant[name].values() == values, "{name} is rounded");
    }
    (stored, meant)
}

fn random_codes(
    dice: &mut Dice,
    format: Format,
    shape @ [rows, cols]: [usize; 2],
    size: f32,
) -> (Vec<(&'static str, Tensor)>, Vec<f32>) {
    let cells = || (0..rows).flat_map(|row| (0..cols).map(move |col| (row, col)));
    let raw = |dtype, shape: [usize; 2], bytes| Tensor { dtype, shape: shape.into(), bytes };
    let e4m3 = |value: u8| {
        (1.0 + f32::from(value & 7) / 8.0)
            * (f32::from(value >> 3 & 15) - 7.0).exp2()
            * if value < 128 { 1.0 } else { -1.0 }
    };
    match format {
        Format::Int8 | Format::ConvRot(_) => {
            let group = if let Format::ConvRot(group) = format { group } else { 1 };
            let quantised = dice.signs(rows * cols);
            let scales = Vec::from_iter((0..rows).map(|_| size / (1 << dice.below(3)) as f32));
            // The Kronecker power of a matrix that is negative on its other diagonal.
            let sign = |a: usize, b: usize| {
                (0..group.ilog(4))
                    .map(|digit| if (a ^ b) >> (2 * digit) & 3 == 3 { -0.5 } else { 0.5 })
                    .product::<f32>()
            };
            let signs = Vec::from_iter((0..group).map(|b| sign(0, b)));
            let values = cells().map(|(row, col)| {
                let quantised = &quantised[row * cols + col / group * group..][..group];
                scales[row]
                    * quantised.iter().enumerate().map(|(b, value)| value * signs[(col % group) ^ b]).sum::<f32>()
            });
            let tag =
                format!(r#"{{"format": "int8_tensorwise", "convrot": {}, "convrot_groupsize": {group}}}"#, group > 1);
            let (weight, scale) =
                (Tensor::new(Dtype::I8, &shape, &quantised), Tensor::new(Dtype::F32, &[rows, 1], &scales));
            (vec![("weight", weight), ("weight_scale", scale), ("comfy_quant", Tensor::text(&tag))], values.collect())
        }
        Format::Fp8 => {
            let quantised = Vec::from_iter(cells().map(|_| (0x28 + dice.below(24) + 128 * dice.below(2)) as u8));
            let values = quantised.iter().map(|&value| e4m3(value) * size).collect();
            let (scale, tag) = (Tensor::new(Dtype::F32, &[], &[size]), Tensor::text(r#"{"format": "float8_e4m3fn"}"#));
            (
                vec![("weight", raw(Dtype::F8_E4M3, shape, quantised)), ("weight_scale", scale), ("comfy_quant", tag)],
                values,
            )
        }
        Format::Nvfp4 => {
            let quantised = Vec::from_iter((0..rows * cols / 2).map(|_| dice.below(256) as u8));
            let blocks = Vec::from_iter((0..rows * cols / 16).map(|_| (0x30 + dice.below(16)) as u8));
            let inputs = Vec::from_iter((0..cols).map(|col| [1.0, 0.5, 2.0][col % 3]));
            let values = cells().map(|(row, col)| {
                let nibble = quantised[(row * cols + col) / 2] >> (4 - col % 2 * 4) & 15;
                let number = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][usize::from(nibble & 7)]
                    * if nibble < 8 { 1.0 } else { -1.0 };
                let block =
                    (row / 128 * (cols / 64) + col / 64) * 512 + row % 32 * 16 + row % 128 / 32 * 4 + col / 16 % 4;
                number * e4m3(blocks[block]) * size / 8.0 * inputs[col]
            });
            let values = values.collect();
            let parts = vec![
                ("weight", raw(Dtype::U8, [rows, cols / 2], quantised)),
                ("weight_scale", raw(Dtype::F8_E4M3, [rows, cols / 16], blocks)),
                ("weight_scale_2", Tensor::new(Dtype::F32, &[], &[size / 8.0])),
                ("pre_quant_scale", Tensor::new(Dtype::BF16, &[cols], &inputs)),
                ("comfy_quant", Tensor::text(r#"{"format": "nvfp4"}"#)),
            ];
            (parts, values)
        }
    }
}

/// One of the four matrices of a block.
pub fn is_block_matrix(name: &str) -> bool {
    name.contains("transformer_blocks") && (name.contains(".attn.to_") || name.contains(".ff."))
}
