//! The sums, on given times. No test depends on a measured one.

use super::timer::Samples;
use super::*;
use crate::doctor::work::{kernels, signature};
use crate::runtime::executor::Sink;
use crate::runtime::testing::gpu;
use crate::testing::allocations::share_hot_threads;
use crate::weights::tiny;
use h3run_plan::{Output, Schedule, trace};

pub fn request([width, height, frames]: [u32; 3], tokens: u32, passes: u32) -> Request {
    let schedule = Schedule::even(passes, [1.0; 2]).unwrap();
    Request { width, height, frames, tokens, schedule, conditions: Default::default() }
}

pub fn narrow_model() -> Model {
    let mut model = tiny::model();
    // NVFP4 matmuls need multiples of 64.
    (model.transformer.hidden_size, model.transformer.ffn_dim) = (64, 128);
    // The simulator is slow over this many samples.
    (model.audio_vae.resblock_kernel_sizes, model.audio_vae.resblock_dilation_sizes) = (vec![3], vec![vec![1]]);
    model.audio_vae.decoder_dim = 32;
    model
}

/// One pass of the default request, in which every kernel takes a second.
fn pass(model: &Model, target: Target) -> StageTime {
    let request = request([1344, 768, 124], 512, 1);
    let (program, share) = (trace(model, &request, target), kept_share(&model.variant, target, &request));
    let stage = program.stages.iter().find(|stage| stage.id == Stage::Denoise).unwrap();
    let steps =
        tally(stage, &kernels(stage).map(|kernel| (signature(kernel), vec![0.5, 1.0, 9.0])).collect(), share).unwrap();
    assert_eq!(steps.iter().map(|step| step.seconds).sum::<f64>(), kernels(stage).count() as f64);
    assert!(tally(stage, &Samples::new(), share).is_err());
    StageTime { name: Stage::Denoise, seconds: 0.0, kernel_seconds: 0.0, read_seconds: None, steps }
}

#[test]
fn a_pass_does_the_arithmetic_that_the_models_dimensions_call_for() {
    // 512 tokens, two channels of 207 latents, and 37 frames of 24 by 42 patches.
    let (rows, layers) = (f64::from(512 + 2 * 207 + 37 * 24 * 42), 50.0);
    let (width, inner, ffn) = (5376.0, 56.0 * 128.0, 14_336.0);
    let matmul_flops = 2.0 * rows * layers * width * (4.0 * inner + 3.0 * ffn);
    let attention = 4.0 * rows * rows * inner * layers;
    let lossy = Target { matmuls: MatmulPrecision::Int8, is_attention_8bit: true, ..Target::new(Device::Cuda) };
    for target in [Target::new(Device::Cuda), lossy] {
        let pass = pass(&Model::official(), target);
        assert!((1.0..1.001).contains(&(pass.sum_over(Family::Matmul, |step| step.total_flops) / matmul_flops)));
        assert_eq!(pass.sum_over(Family::Attention, |step| step.total_flops), attention);
    }

    // Each of 660 tiles of video keeps 66 of them and the 15 others, which keep all.
    let mut sparse = Model::official();
    sparse.variant.sparsity = Some(FASTH3_SPARSITY);
    let expected = attention * f64::from(660 * (66 + 15) + 15 * 675) / (675.0 * 675.0);
    assert!(
        (1.0..1.01).contains(&(pass(&sparse, lossy).sum_over(Family::Attention, |step| step.total_flops) / expected))
    );
}

#[test]
fn a_lora_adds_two_thin_matmuls_to_each_matrix_of_a_block() {
    let target = Target { matmuls: MatmulPrecision::Int8, ..Target::new(Device::Cuda) };
    let flops = |model: &Model| pass(model, target).sum_over(Family::Matmul, |step| step.total_flops);
    // The inputs and the outputs of q, k, v and out, and of up and down.
    let sides = 4.0 * (5376.0 + 7168.0) + (5376.0 + 2.0 * 14_336.0) + (14_336.0 + 5376.0);
    assert_eq!(
        flops(&with_lora(&Model::official())) - flops(&Model::official()),
        2.0 * 38_222.0 * 50.0 * 128.0 * sides
    );
}

#[test]
fn a_result_that_is_not_finite_is_noted_and_does_not_end_the_timing() {
    let mut noted = None;
    let mut watch = timer::FiniteWatch(&mut noted);
    watch.accept(Output::Frames, &[0xff; 4]).unwrap();
    watch.accept(Output::PromptEmbeds, &1f32.to_ne_bytes()).unwrap();
    watch.accept(Output::Audio, &f32::NAN.to_ne_bytes()).unwrap();
    assert!(watch.takes_non_finite());
    assert_eq!(noted.unwrap(), "on random weights, the result Audio is not finite");
}

/// Every result stays finite, though the simulator's fresh memory is NaN, and every op of the deeper model has a time.
#[test]
fn cuda_a_few_layers_give_the_time_of_every_stage() {
    let Some(gpu) = gpu() else { return };
    let (_threads, model) = (share_hot_threads(), narrow_model());
    let speed = measure(&gpu, None, &model, &request([32, 32, 22], 3, 7), Some(1.0)).unwrap();
    let exact = &speed.modes[0];
    let names = Vec::from_iter(exact.stages.iter().map(|stage| stage.name.name()));
    assert_eq!(names, ["text", "modulation", "denoise", "video_decode", "audio_decode"]);
    assert_eq!(exact.stages[2].kernel_seconds, 7.0 * exact.pass_seconds);
    // At a byte a second, the disk decides.
    assert_eq!(exact.request_seconds, exact.stages.iter().map(|stage| stage.read_seconds).sum());
    let attention = exact.stages[2].steps.iter().find(|step| step.work.name == "attention").unwrap();
    let h3run_plan::DitDims { num_layers, num_attention_heads, .. } = model.transformer;
    assert!(attention.calls * attention.work.shape[1] == num_layers * num_attention_heads && num_layers > LAYERS);
    assert!(speed.modes[1].stages[2].steps.iter().any(|step| step.work.name == "product" && step.work.dtype == "i8"));

    assert!(speed.problem().is_none() && !speed.is_partial() && !speed.has_wrong_results, "{speed}");
    let lora_steps = &speed.lora.as_ref().unwrap().mode.stages[2].steps;
    assert!(lora_steps.iter().any(|step| step.work.name == "product" && step.work.shape[1] == LORA_RANK));
    let draft = &speed.draft.as_ref().unwrap().stages;
    assert_eq!(Vec::from_iter(draft.iter().map(|stage| stage.name)), [Stage::Denoise, Stage::VideoDecode]);
    assert!(draft[1].steps.iter().any(|step| step.work.name == "convolve"));
    let names = |input: &EncodedInput| Vec::from_iter(input.stages.iter().map(|stage| stage.name.name())).join(" ");
    assert_eq!(
        Vec::from_iter(speed.encoders.iter().map(names)),
        ["vision video_encode", "vision video_encode audio_encode"]
    );
}
