//! A LoRA with full-width AdaLN factors acts on a pruned DiT as on the DiT that it was pruned from.

use super::checks::assert_close;
use super::hub_server::HubServer;
use super::loras::dit;
use super::tensors::{self, Dice, Tensor, Tensors, model};
use super::{Run, SMALL, Sandbox};
use safetensors::Dtype;

const ROWS: usize = 257;
const RANK: usize = 4;
const WIDTH: usize = 32;

fn layer_with_silu(dit: &Tensors, module: &str, x: &[f32]) -> Vec<f32> {
    let [weight, bias] = ["weight", "bias"].map(|role| dit[&format!("time_embedder.{module}.{role}")].values());
    let sums =
        weight.chunks(x.len()).zip(bias).map(|(row, bias)| bias + row.iter().zip(x).map(|(a, b)| a * b).sum::<f32>());
    sums.map(|sum| sum / (1.0 + (-sum).exp())).collect()
}

fn embedding(dit: &Tensors, timestep: f32) -> Vec<f32> {
    let angles = (0..128).map(|index| timestep / 1e4f32.powf(index as f32 / 128.0));
    let features = Vec::from_iter(angles.clone().map(f32::cos).chain(angles.map(f32::sin)));
    layer_with_silu(dit, "linear_2", &layer_with_silu(dit, "linear_1", &features))
}

/// Writes the DiT `full`, which reads only the first channels of its embedding, and `pruned.safetensors`, whose table has
/// those channels. The LoRA `wide` reads all of them. `row_at` says which timestep each row of the table stands for.
fn write_models(sandbox: &Sandbox, row_at: impl Fn(usize) -> usize) {
    let (mut full, mut pruned, mut lora, mut dice) = (dit(), dit(), Tensors::new(), Dice(3));
    for (name, tensor) in full.iter_mut().filter(|(name, _)| name.ends_with(".linear.weight")) {
        let (mut values, rows) = (tensor.values(), tensor.shape[0]);
        let kept = Vec::from_iter(values.chunks(WIDTH).flat_map(|row| &row[..RANK]).copied());
        pruned.insert(name.clone(), Tensor::new(Dtype::F32, &[rows, RANK], &kept));
        values.chunks_mut(WIDTH).for_each(|row| row[RANK..].fill(0.0));
        *tensor = Tensor::new(Dtype::BF16, &tensor.shape, &values);
        for (role, shape) in [("lora_A", [2, WIDTH]), ("lora_B", [rows, 2])] {
            let factor = Vec::from_iter(dice.signs(shape[0] * shape[1]).iter().map(|sign| sign / 4.0));
            lora.insert(name.replace("weight", &format!("{role}.weight")), Tensor::new(Dtype::BF16, &shape, &factor));
        }
    }
    let table = (0..ROWS).flat_map(|row| embedding(&full, row_at(row) as f32 / (ROWS - 1) as f32)[..RANK].to_vec());
    pruned.retain(|name, _| !name.starts_with("time_embedder"));
    pruned.insert("adaln_t_table".into(), Tensor::new(Dtype::F32, &[ROWS, RANK], &Vec::from_iter(table)));
    tensors::write_component(&sandbox.path("full"), "transformer", &full);
    tensors::write(&sandbox.path("pruned.safetensors"), &tensors::original_dit(&pruned, None), &[]);
    tensors::write(&sandbox.path("wide"), &lora, &[]);
}

#[test]
fn the_fit_gives_the_result_of_the_unpruned_dit_and_reports_its_error() {
    let sandbox = Sandbox::with_base();
    write_models(&sandbox, |row| row);
    let latents = |flags: &str| sandbox.latents(&format!("--model-path base --transformer {flags}"));
    let [(fitted, said), (expected, _), (plain, _)] =
        ["pruned.safetensors --lora wide", "full --lora wide", "full"].map(latents);
    assert_close("latents", &fitted, &expected, 1e-4);
    let distance = |a: &[f32]| a.iter().zip(&expected).map(|(a, b)| (a - b).abs()).sum::<f32>();
    assert!(distance(&plain) > 100.0 * distance(&fitted));
    let error: f32 = said.split_once("a relative error of ").unwrap().1.lines().next().unwrap().parse().unwrap();
    assert!(error > 0.0 && error < 1e-3 && said.contains("AdaLN LoRA fitted to the pruned DiT"), "{said}");

    write_models(&sandbox, |row| row * row * 7 % ROWS);
    let flags = "--model-path base --transformer pruned.safetensors --lora wide";
    sandbox.small(flags).fails(2, &["pruned.safetensors: its table fits the time embedding", "_pruned_comfyui"]);
}

#[test]
fn only_the_embedder_is_fetched_and_only_once() {
    let sandbox = Sandbox::with_base();
    write_models(&sandbox, |row| row);
    let server = HubServer::start("MiniMaxAI/MiniMax-H3", model());
    let parts = "--text-encoder base --vae base --audio-vae base --tokenizer base --transformer pruned.safetensors";
    let words = format!("{parts} --lora wide --prompt fox {SMALL} --no-decode --save-latents");
    let run = |mut command: std::process::Command| Run::of(command.env("XDG_CACHE_HOME", sandbox.path("cache")));
    let offline = || run(sandbox.command(&format!("{words} again")));
    offline().fails(2, &["wide: on a pruned DiT, its AdaLN factors need the official time embedder", "Hub in reach"]);

    run(sandbox.online(&server, &format!("{words} first")))
        .succeeds()
        .says(&["Fetching the time embedder", "relative error"]);
    let snapshot = format!("hf/hub/models--MiniMaxAI--MiniMax-H3/snapshots/{}/transformer", super::hub_server::COMMIT);
    assert_eq!(sandbox.list(&snapshot), ["diffusion_pytorch_model.safetensors.index.json"]);
    assert_eq!(tensors::read(&sandbox.path("cache/h3run/time_embedders")).len(), 4);

    offline().succeeds();
    let latents = |file: &str| super::tensor(&sandbox.read(file), "latents").1;
    assert_eq!(latents("again"), latents("first"));
}
