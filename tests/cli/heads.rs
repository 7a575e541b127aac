//! Models with several output heads: each form of them gives one result, and what does not fit them is refused.

use super::checks::assert_close;
use super::layouts::write_comfy;
use super::loras::{comfy_lora, dit};
use super::machine::has_simulator;
use super::odd_files::assert_both_refuse;
use super::ranks::request;
use super::tensors::{self, Dice, Tensor, Tensors};
use super::{Sandbox, tensor};
use safetensors::Dtype;
use serde_json::json;

const HEADS: usize = 32;
const NAMES: [&str; 4] = ["proj_out.weight", "proj_out.bias", "audio_proj_out.weight", "audio_proj_out.bias"];
const REFERENCE: &str = "--reference-image wide.png --reference-image-short-edge 32";

/// One of the DiT's tensors, and what each head adds to it: a multiple of one random change.
struct Bank {
    own: Tensor,
    change: Vec<f32>,
}

impl Bank {
    fn of(name: &str) -> Self {
        let own = dit().remove(name).unwrap();
        let (signs, size) = (Dice(name.len() as u64).signs(own.values().len()), own.magnitude() / 4.0);
        Self { change: signs.iter().map(|sign| sign * size).collect(), own }
    }

    fn multiple(head: usize) -> f32 {
        (head * 7 % 5) as f32 - 1.0
    }

    fn with(&self, multiple: f32) -> Vec<f32> {
        self.own.values().iter().zip(&self.change).map(|(own, change)| own + multiple * change).collect()
    }

    fn stacked(&self, head: impl Fn(usize) -> Vec<f32>) -> Tensor {
        let shape = [&[HEADS * self.own.shape[0]], &self.own.shape[1..]].concat();
        Tensor::new(Dtype::F32, &shape, &Vec::from_iter((0..HEADS).flat_map(head)))
    }

    fn whole(&self) -> Tensor {
        self.stacked(|head| self.with(Self::multiple(head)))
    }

    /// Each head less the first. The first itself is whole, or else less the DiT's.
    fn offsets(&self, is_first_whole: bool) -> Tensor {
        let scaled = |multiple: f32| self.change.iter().map(|change| multiple * change).collect();
        self.stacked(|head| match head {
            0 if is_first_whole => self.with(Self::multiple(0)),
            0 => scaled(Self::multiple(0)),
            _ => scaled(Self::multiple(head) - Self::multiple(0)),
        })
    }
}

fn banks(form: impl Fn(&Bank) -> Tensor) -> Tensors {
    NAMES.map(|name| (name.to_string(), form(&Bank::of(name)))).into()
}

fn joined(a: Tensors, b: Tensors) -> Tensors {
    a.into_iter().chain(b).collect()
}

/// A LoRA like Alibaba's, whose heads have an axis of their own.
fn acc_lora() -> Tensors {
    joined(comfy_lora(), banks(|bank| Tensor { shape: [&[HEADS], &bank.own.shape[..]].concat(), ..bank.whole() }))
}

/// A LoRA like Kijai's copies. The rank of a weight's factors is its number of columns.
fn kijai_lora() -> Tensors {
    let mut lora = comfy_lora();
    for (name, offsets) in tensors::original_dit(&banks(|bank| bank.offsets(false)), None) {
        let (rows, cols) = (offsets.shape[0], offsets.shape.get(1).copied().unwrap_or(1));
        // `down` moves each column on by one and doubles it, so that a missing transpose shows.
        let down = Vec::from_iter((0..cols * cols).map(|at| 2.0 * f32::from((at / cols + 1) % cols == at % cols)));
        let values = offsets.values();
        let up = Vec::from_iter((0..rows * cols).map(|at| values[at / cols * cols + (at + 1) % cols] / 2.0));
        let shape = offsets.shape.iter().flat_map(|&size| (size as i64).to_le_bytes()).collect();
        let tensors = [
            ("lora_up.weight", Tensor::new(Dtype::F32, &[rows, cols], &up)),
            ("lora_down.weight", Tensor::new(Dtype::F32, &[cols, cols], &down)),
            ("reshape_weight", Tensor { dtype: Dtype::I64, shape: vec![offsets.shape.len()], bytes: shape }),
        ];
        lora.extend(
            tensors
                .map(|(role, tensor)| (format!("diffusion_model.{}.{role}", name.trim_end_matches(".weight")), tensor)),
        );
    }
    lora
}

fn with_gates(mut dit: Tensors) -> Tensors {
    let keys =
        dit.clone().into_iter().filter(|(name, _)| name.starts_with("transformer_blocks") && name.contains("to_k"));
    dit.extend(keys.map(|(name, tensor)| (name.replace("to_k", "to_gate_compress"), tensor)));
    dit
}

/// Writes FastVideo's folder `omni`, and ComfyUI's file `omni.safetensors`.
fn write_omni(sandbox: &Sandbox) {
    sandbox.write("wide.png", include_bytes!("../golden/inputs/wide.png"));
    tensors::write_component(
        &sandbox.path("omni/transformer_ref"),
        "transformer",
        &with_gates(joined(dit(), banks(Bank::whole))),
    );
    let settings = json!({
        "pdd_steps": 32, "pdd_step_indices": [0, 4, 8, 12, 16, 20, 24, 28, 32], "grid_max_t": 0.999, "vsa_sparsity": 0.9,
        "vsa_tile_size": 128, "vsa_ref_policy": "p2_multi_region", "vsa_ref_keep_rate": 0.1, "transformer_forwards": 8,
    });
    sandbox.write("omni/fastvideo_inference.json", settings.to_string());
    let comfy = with_gates(joined(dit(), banks(|bank| bank.offsets(true))));
    tensors::write(&sandbox.path("omni.safetensors"), &tensors::original_dit(&comfy, None), &[]);
}

#[test]
fn one_pass_uses_the_mean_of_all_heads_by_the_lengths_of_their_steps() {
    let sandbox = Sandbox::with_base();
    let mean = |name: &str| {
        let shift = if name.starts_with("audio") { 3.0 } else { 12.0 };
        let sigma =
            |head: usize| shift * (HEADS - head) as f32 / (HEADS as f32 + (shift - 1.0) * (HEADS - head) as f32);
        let (bank, multiple) =
            (Bank::of(name), (0..HEADS).map(|head| Bank::multiple(head) * (sigma(head) - sigma(head + 1))).sum());
        (name.to_string(), Tensor::new(Dtype::F32, &bank.own.shape, &bank.with(multiple)))
    };
    tensors::write_component(&sandbox.path("mean"), "transformer", &joined(dit(), NAMES.map(mean).into()));
    tensors::write_component(&sandbox.path("heads"), "transformer", &joined(dit(), banks(Bank::whole)));
    let latents = |dit: &str| sandbox.latents(&format!("--model-path base --steps 2 --transformer {dit}")).0;
    assert_close("latents", &latents("heads"), &latents("mean"), 1e-5);
}

#[test]
fn every_form_of_an_acc_lora_gives_the_result_of_a_dit_with_its_heads() {
    let sandbox = Sandbox::with_base();
    tensors::write_component(&sandbox.path("heads"), "transformer", &joined(dit(), banks(Bank::whole)));
    tensors::write(&sandbox.path("blocks"), &comfy_lora(), &[]);
    let expected = sandbox.latents("--model-path base --transformer heads --lora blocks").0;
    let set = |form: &dyn Fn(&Bank) -> Tensor| {
        let heads = tensors::original_dit(&banks(form), None);
        joined(
            comfy_lora(),
            super::loras::renamed(&heads, |name| name.replace(".weight", ".set_weight").replace(".bias", ".set_bias")),
        )
    };
    let forms = [
        ("acc", acc_lora()),
        ("kijai", kijai_lora()),
        ("set", set(&Bank::whole)),
        ("set_offsets", set(&|bank| bank.offsets(true))),
    ];
    for (name, lora) in forms {
        tensors::write(&sandbox.path(name), &lora, &[]);
        let (latents, said) = sandbox.latents(&format!("--model-path base --lora {name}"));
        assert_close(name, &latents, &expected, 1e-5);
        assert!(said.contains("an Acc LoRA, going by its 32 output heads: 8 passes"), "{said}");
    }
    tensors::write(&sandbox.path("acc"), &acc_lora(), &[("pdd_block_size", "2")]);
    let plan = sandbox.run("plan --model-path base --lora acc --short-edge 64 --preset fast").succeeds();
    assert!(plan.stdout.contains("16 DiT passes") && !plan.stderr.contains("skipped"), "{plan:?}");
}

#[test]
fn what_does_not_fit_the_heads_is_refused_by_name() {
    let sandbox = Sandbox::with_base();
    write_omni(&sandbox);
    tensors::write(&sandbox.path("acc"), &acc_lora(), &[]);
    tensors::write(&sandbox.path("turbo_4step"), &comfy_lora(), &[]);
    let bias = ("final_layer.video_out.diff_b".to_string(), Tensor::new(Dtype::F32, &[96], &[0.0; 96]));
    tensors::write(&sandbox.path("last"), &[bias].into(), &[]);
    let without = |mut lora: Tensors, name: &str| {
        lora.retain(|own, _| !own.contains(name));
        lora
    };
    tensors::write(&sandbox.path("partial"), &without(acc_lora(), "audio_proj_out.bias"), &[]);
    tensors::write(&sandbox.path("unpaired"), &without(kijai_lora(), "video_out.lora_down"), &[]);
    for (flags, fragments) in [
        ("acc --sampler renoise", ["--sampler renoise: an Acc LoRA has 32 output heads", "Euler"]),
        ("acc --sampler res_multistep", ["--sampler res_multistep", "Euler"]),
        ("acc --steps 9 --full-every 2", ["--full-every", "a skipped pass"]),
        ("acc --steps 7", ["--passes", "divides 32, and not 6"]),
        ("acc --timesteps 1000,700", ["--timesteps", "multiples of 31.25"]),
        ("acc --timesteps 909.375,857.143,666.667", ["upscale: an Acc LoRA", "--passes 2 --strength 0.25"]),
        ("acc --video-shift 6", ["--video-shift", "a shift of 12"]),
        ("acc:0.5", ["32 output heads replace the DiT's", "a strength of 1"]),
        ("acc --lora turbo_4step", ["turbo_4step: by its name it is a 4-step Turbo model", "an Acc LoRA"]),
        ("acc --lora last", ["video_out.diff_b` changes the DiT's output head", "has 32"]),
        ("acc --transformer omni.safetensors", ["acc: it brings 32 output heads", "FastH3 Omni has its own"]),
        ("partial", ["32 output heads", "lacks their `audio_proj_out.bias`"]),
        ("unpaired", ["video_out.lora_up.weight` lacks the rest of its pair", "download"]),
    ] {
        assert_both_refuse(&sandbox, &format!("--model-path base --lora {flags}"), &fragments);
    }

    let (file, flags) = ("omni/fastvideo_inference.json", format!("--model-path base --transformer omni {REFERENCE}"));
    let settings = String::from_utf8(sandbox.read(file)).unwrap();
    for (from, to, fragment) in [
        ("32", "36", "is for 36 output heads, and this DiT has 32"),
        (",12,", ",8,", "`pdd_step_indices` must rise"),
        ("p2_multi", "p1_single", "`vsa_ref_policy`"),
    ] {
        sandbox.write(file, settings.replace(from, to));
        assert_both_refuse(&sandbox, &flags, &[fragment]);
    }
}

#[test]
fn omni_has_its_own_schedule_in_both_layouts_and_resumes() {
    let sandbox = Sandbox::with_base();
    write_omni(&sandbox);
    let flags = |dit: &str| {
        let size = "--device cpu --height 32 --width 32 --num-frames 22";
        format!("--model-path base --transformer {dit} {REFERENCE} --prompt fox {size} -v --output out")
    };
    let mut dumps = Vec::new();
    for (dit, clue) in [("omni", "fastvideo_inference.json"), ("omni.safetensors", "its 32 output heads")] {
        let said = [
            &format!("FastH3 Omni, going by {clue}: 8 passes"),
            "[0.9990, 0.9872, 0.9720, ",
            "sparse attention at 0.9",
        ];
        sandbox.run(&format!("{} --dump dump", flags(dit))).succeeds().says(&said);
        dumps.push(tensor(&sandbox.read("dump"), "latents").1);
    }
    assert_close("latents", &dumps[1], &dumps[0], 1e-5);

    let long = format!("{} --passes 32 --dump", flags("omni"));
    sandbox.run(&format!("{long} whole")).succeeds();
    sandbox.stop(&format!("{long} resumed"), "TERM").fails(130, &["interrupted"]);
    assert!(
        sandbox.resumed_at_pass(&format!("{long} resumed")).0 > 0 && sandbox.read("resumed") == sandbox.read("whole")
    );
}

#[test]
fn a_folder_gives_omni_only_to_references_and_fasth3_only_to_the_rest() {
    let sandbox = Sandbox::with_base();
    write_comfy(&sandbox);
    write_omni(&sandbox);
    let (flags, folder) = ("plan --model-path comfy --tokenizer base", "comfy/models/diffusion_models");
    std::fs::remove_file(sandbox.path(super::layouts::DIT)).unwrap();
    sandbox.write(&format!("{folder}/first.safetensors"), sandbox.read("omni.safetensors"));
    sandbox.small(flags).fails(2, &["a request without references needs", "only Ref2VA's, first.safetensors"]);
    let fasth3 = tensors::original_dit(&with_gates(dit()), None);
    tensors::write(&sandbox.path(&format!("{folder}/fasth3_8step_v2.safetensors")), &fasth3, &[]);
    sandbox.small(flags).succeeds().says(&["fasth3_8step_v2.safetensors (the only one"]);
    sandbox.small(&format!("{flags} {REFERENCE}")).succeeds().says(&["first.safetensors (the only one"]);
    sandbox
        .small("plan --model-path base --transformer omni.safetensors")
        .succeeds()
        .says(&["by its tensors omni.safetensors is Ref2VA's"]);
}

#[test]
fn cuda_fuses_heads_as_the_cpu_does_and_two_ranks_equal_one() {
    let Some(sandbox) = has_simulator().then(Sandbox::with_base) else { return };
    tensors::write(&sandbox.path("kijai"), &kijai_lora(), &[]);
    let [on_gpu, on_cpu] =
        ["cuda", "cpu"].map(|device| sandbox.latents(&format!("--model-path base --lora kijai --device {device}")).0);
    assert_close("latents", &on_gpu, &on_cpu, 2e-2);
    write_omni(&sandbox);
    let omni = format!(
        "--model-path base --transformer omni.safetensors {REFERENCE} --preset fast --passes 1 --width 288 --height 128"
    );
    sandbox.assert_pair_equals_one(&request(&omni));
}
