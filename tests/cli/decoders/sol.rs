//! Finding Sol-H3-VAE, and decoding with it.

use super::sol_reference::SolReference;
use crate::checks::assert_close;
use crate::hub_server::HubServer;
use crate::layouts::write_comfy;
use crate::machine::has_simulator;
use crate::tensors::{self, Format, Tensor, Tensors};
use crate::{Run, SMALL, Sandbox, ranks, tensor};
use h3run_plan::Model;
use safetensors::Dtype;

const FILE: &str = "model/vae/minimax_h3_sol_vae.safetensors";
const COMFY_FILE: &str = "vae/minimax_h3_sol_vae_int8_convrot.safetensors";
const NVIDIA_ID: &str = "Efficient-Large-Model/Sol-H3-VAE";

impl Sandbox {
    /// Writes a decoder of two heads to [`FILE`], and returns its tensors.
    fn add_sol_decoder(&self, blocks: u32) -> Tensors {
        let mut model = Model::official();
        let vae = &mut model.vae;
        (vae.decoder_num_layers, vae.decoder_num_attention_heads, vae.decoder_ffn_mult) = (blocks, 2, 1);
        h3run::for_benchmarks::write_sol_decoder(&self.path("model"), &model).unwrap();
        tensors::read(&self.path(FILE))
    }
}

/// The tensors of an int8 file, and the weights that they stand for.
fn in_int8(floats: &Tensors) -> (Tensors, Tensors) {
    tensors::quantised(floats, |name| name.contains(".blocks.").then_some(Format::ConvRot(16)))
}

/// Compares a dump's frames with the reference's for its latents.
#[track_caller]
fn assert_decoded_by(sandbox: &Sandbox, dump: &[u8], weights: &Tensors) {
    let (config, (shape, mut latents)) = (sandbox.report("model/vae/config.json"), tensor(dump, "latents"));
    for (channel, values) in latents.chunks_mut(shape[1..].iter().product()).enumerate() {
        let [mean, deviation] =
            ["latents_mean", "latents_std"].map(|key| config[key][channel].as_f64().unwrap() as f32);
        values.iter_mut().for_each(|value| *value = *value * deviation + mean);
    }
    let expected = SolReference::new(weights).decode(&latents, [shape[1], shape[2], shape[3]]);
    // This lets about one level in a thousand round the other way.
    assert_close("video", &tensor(dump, "video").1, &expected, 3e-4);
}

#[test]
fn either_file_gives_the_frames_of_the_reference() {
    let sandbox = Sandbox::new();
    let floats = sandbox.add_sol_decoder(3);
    let with_bare_names = floats.iter().map(|(name, tensor)| (name.replace("decoder.", ""), tensor.clone()));
    tensors::write(&sandbox.path("nvidia"), &with_bare_names.collect(), &[]);
    let (stored, meant) = in_int8(&floats);
    tensors::write(&sandbox.path("comfy"), &stored, &[]);
    // Windows end within both wide frames. In the small one the global rows weigh most, and its clip has three segments,
    // whose context is all that three blocks can reach.
    for (words, weights) in [
        ("--decoder nvidia --width 288 --height 160", &floats),
        ("--decoder comfy --width 32 --height 288 --num-frames 39", &meant),
        ("--decoder sol --num-frames 328", &floats),
    ] {
        let (dump, said) = sandbox.dump(&format!("--model-path model --steps 2 {words}"));
        assert!(said.contains("the Sol decoder"), "{said}");
        assert_decoded_by(&sandbox, &dump, weights);
    }
}

#[test]
fn a_long_clip_has_the_same_frames_in_one_program_and_in_segments_and_like_makes_it_again() {
    let sandbox = Sandbox::new();
    sandbox.add_sol_decoder(6);
    for shard in 0..3 {
        sandbox.write(&format!("model/vae/shard-{shard}.safetensors"), "");
    }
    let request = "--model-path model --decoder sol --num-frames 192 --steps 2";
    sandbox.small(&format!("{request} --output whole.mp4 --preview preview.png")).succeeds().says(&[FILE]);
    assert!(sandbox.holds("whole.mp4", "Sol decoder") && sandbox.holds("whole.mp4", "--decoder=sol"));
    sandbox.small(&format!("{request} --save-latents latents --no-decode")).succeeds();
    sandbox.run("decode latents --device cpu --decoder sol --memory 1GiB --output segments.mp4").succeeds();
    sandbox.run("--like whole.mp4 --device cpu --output again.mp4").succeeds();
    assert!(sandbox.holds("segments.mp4", "--decoder=sol"));
    for other in ["segments.mp4", "again.mp4"] {
        assert!(sandbox.media_of(other) == sandbox.media_of("whole.mp4"), "{other}");
    }
}

#[test]
fn the_demo_brings_its_own() {
    Sandbox::empty().run("demo --device cpu --decoder sol").succeeds().says(&["the Sol decoder"]);
}

#[test]
fn a_film_has_the_frames_of_its_joined_latents() {
    let sandbox = Sandbox::new();
    let weights = sandbox.add_sol_decoder(3);
    sandbox.write("film.txt", "fox\nowl\n");
    let (dump, _) = sandbox.dump("--model-path model --decoder sol --film film.txt --num-frames 124 --steps 2");
    assert_eq!(tensor(&dump, "video").0[0], 209);
    assert_decoded_by(&sandbox, &dump, &weights);
}

#[test]
fn it_is_never_taken_for_the_video_vae() {
    let sandbox = Sandbox::with_base();
    write_comfy(&sandbox);
    let (stored, _) = in_int8(&sandbox.add_sol_decoder(2));
    let (file, request) = (format!("comfy/models/{COMFY_FILE}"), "--model-path comfy --tokenizer base --steps 2");
    tensors::write(&sandbox.path(&file), &stored, &[]);
    let said = sandbox.small(request).succeeds().says(&["vae/video.safetensors"]).stderr;
    assert!(!said.contains("Sol"), "{said}");
    sandbox.small(&format!("{request} --decoder sol")).succeeds().says(&[&file, "int8 ConvRot in the video decoder"]);
    sandbox.small(&format!("{request} --vae {file}")).fails(2, &["--vae", &file, "it is Sol-H3-VAE", "--decoder"]);

    std::fs::remove_file(sandbox.path("comfy/models/vae/video.safetensors")).unwrap();
    sandbox.small(request).fails(2, &["minimax_h3_video_vae_int8_convrot.safetensors"]);
    sandbox.small(&format!("{request} --decoder sol")).succeeds().says(&["official ones are used"]);
}

#[test]
fn a_wrong_or_damaged_file_is_refused_before_sampling() {
    let sandbox = Sandbox::new();
    let whole = sandbox.add_sol_decoder(2);
    let zeros = |shape: &[usize]| Some(Tensor::new(Dtype::F32, shape, &vec![0.0; shape.iter().product()]));
    for (name, replacement, cause) in [
        ("decoder.blocks.1.scale2", None, "no tensor"),
        ("decoder.register_tokens", zeros(&[1, 3, 128]), "four tokens"),
        ("decoder.x_embedder.weight", zeros(&[128, 16]), "has the shape"),
        ("decoder.blocks.1.attn.to_qkv.bias", zeros(&[128]), "has the shape"),
    ] {
        let mut changed = whole.clone();
        changed.remove(name);
        changed.extend(replacement.map(|tensor| (name.into(), tensor)));
        tensors::write(&sandbox.path(FILE), &changed, &[]);
        sandbox.refusal("--decoder sol").fails(2, &[FILE, cause]);
    }
    sandbox.write(FILE, &sandbox.read(FILE)[..100_000]);
    sandbox.refusal("--decoder sol").fails(2, &[FILE, "cut short", "download it again"]);
}

#[test]
fn it_is_fetched_only_for_a_run_and_only_with_the_right_hash() {
    let sandbox = Sandbox::new();
    sandbox.refusal("--decoder sol").fails(2, &["the Sol decoder", "offline", NVIDIA_ID, "--decoder full"]);
    sandbox.small("plan --model-path model --decoder sol").succeeds().says(&["the Sol decoder"]);

    let (stored, _) = in_int8(&sandbox.add_sol_decoder(2));
    std::fs::remove_file(sandbox.path(FILE)).unwrap();
    tensors::write(&sandbox.path("nvidia/sol_h3_vae.safetensors"), &stored, &[]);
    let server = HubServer::start(NVIDIA_ID, &sandbox.path("nvidia"));
    let pull = |model: &str| {
        Run::of(&mut sandbox.online(&server, &format!("pull --model-path {model} --decoder sol {SMALL}")))
    };
    pull("model").fails(1, &["the Sol decoder", "sol_h3_vae.safetensors", "SHA-256"]);
    sandbox.refusal("--decoder sol").fails(2, &["offline"]);

    // A repository that has ComfyUI's copy gives that, and none of the video VAE's weights.
    tensors::write(&sandbox.path(&format!("model/{COMFY_FILE}")), &stored, &[]);
    server.publish("owner/h3", crate::hub_server::COMMIT, &sandbox.path("model"));
    pull("owner/h3").succeeds();
    assert!(server.transfers().iter().all(|(file, _)| !file.starts_with("vae/shard")));
    sandbox.small("--model-path owner/h3 --decoder sol --steps 2").succeeds().says(&[COMFY_FILE]);
}

#[test]
fn cuda_f16_and_int8_agree_with_the_cpu_and_two_ranks_with_one() {
    let sandbox = Sandbox::new();
    if !sandbox.has_gpu() {
        return;
    }
    sandbox.add_sol_decoder(2);
    sandbox.latents("--model-path model --width 160 --steps 2");
    let decode = |words: &str| format!("decode latents {words} --dump dump --output video.mp4");
    let video = || tensor(&sandbox.read("dump"), "video").1;
    for (decoder, limit) in [("sol --decoder-linear int8", 0.03), ("sol", 0.004)] {
        let [expected, actual] = ["cpu", "cuda"].map(|device| {
            sandbox.run(&decode(&format!("--device {device} --decoder {decoder}"))).succeeds();
            video()
        });
        assert_close(decoder, &actual, &expected, limit);
        assert_eq!(sandbox.holds("video.mp4", "int8 products in video_decode"), decoder != "sol");
    }
    if has_simulator() {
        let alone = video();
        std::fs::remove_file(sandbox.path("dump")).unwrap();
        for rank in sandbox.start_pair([&decode("--device cuda --decoder sol"); 2].map(String::as_str)) {
            ranks::finish(rank).succeeds();
        }
        assert!(video() == alone);
    }
}
