//! `--model-path` as a Hub id, against a server on loopback.

use super::hub_server::{COMMIT, HubServer};
use super::{Run, SMALL, Sandbox, layouts, tensors};
use std::fs;
use std::time::Instant;

const INDEX: &str = "model/text_encoder/model.safetensors.index.json";

#[test]
fn the_default_model_is_fetched_once_and_only_as_far_as_it_is_needed() {
    let sandbox = Sandbox::new();
    let mut index: serde_json::Value = serde_json::from_slice(&sandbox.read(INDEX)).unwrap();
    index["weight_map"]["lm_head.weight"] = "unused.safetensors".into();
    sandbox.write(INDEX, index.to_string());
    sandbox.write("model/text_encoder/unused.safetensors", "never read");
    let server = HubServer::start("MiniMaxAI/MiniMax-H3", &sandbox.path("model"));
    let run = |words: &str| {
        let prompt = "A robotic arm pours liquid into a glass, cinematic lighting.";
        Run::of(sandbox.online(&server, words).args(["--prompt", prompt]))
    };
    let shards = || {
        Vec::from_iter(
            server.transfers().into_iter().map(|(file, _)| file).filter(|file| file.ends_with(".safetensors")),
        )
    };

    run("plan --model-path MiniMaxAI/MiniMax-H3 --device cpu --short-edge 64").succeeds();
    assert_eq!(shards(), [""; 0]);

    let first =
        run("--device cpu --num-gpus 1 --height 64 --width 96 --num-frames 25 --steps 8 --output outputs/h3_smoke");
    assert!(first.succeeds().stderr.contains("licence"));
    assert_eq!(sandbox.list("outputs/h3_smoke"), ["h3run-0001.mp4"]);
    assert!(shards().len() == 10 && !shards().iter().any(|file| file.contains("unused")), "{:?}", shards());

    server.forget_requests();
    run(SMALL).succeeds();
    assert!(server.requests().is_empty());

    // ComfyUI's files have no tokenizer, and the official one serves.
    fs::remove_dir_all(sandbox.path("model/tokenizer")).unwrap();
    run(&format!("--model-path model {SMALL}")).succeeds();
    assert!(server.requests().is_empty());
}

#[test]
fn a_mirror_serves_a_run_and_the_next_one_works_offline() {
    let sandbox = Sandbox::new();
    let server = HubServer::start("owner/h3", &sandbox.path("model"));
    server.behaviour().is_mirror = true;
    let words = format!("--model-path owner/h3 --prompt fox {SMALL}");
    Run::of(&mut sandbox.online(&server, &words)).succeeds();
    assert!(sandbox.path(&format!("hf/hub/models--owner--h3/.no_exist/{COMMIT}/fastvideo_inference.json")).exists());
    sandbox.run(&words).succeeds();
}

#[test]
fn another_model_is_refused_as_not_h3_before_its_weights_are_fetched() {
    let sandbox = Sandbox::with_base();
    for file in [
        "gpt/config.json",
        "gpt/model.safetensors",
        "gpt/tokenizer.json",
        "flux/transformer/config.json",
        "flux/transformer/diffusion_pytorch_model.safetensors",
    ] {
        fs::create_dir_all(sandbox.path(file).parent().unwrap()).unwrap();
        sandbox.write(file, r#"{"_class_name": "FluxTransformer2DModel"}"#);
    }
    let server = HubServer::start("owner/gpt", &sandbox.path("gpt"));
    server.publish("owner/flux", COMMIT, &sandbox.path("flux"));
    for is_mirror in [true, false] {
        server.behaviour().is_mirror = is_mirror;
        for (command, id) in
            ["", "plan", "pull"].into_iter().flat_map(|word| [(word, "owner/gpt"), (word, "owner/flux")])
        {
            Run::of(&mut sandbox.online(&server, &format!("{command} --model-path {id} --prompt fox")))
                .fails(2, &[&format!("{id} is not an H3 model")]);
        }
        fs::remove_dir_all(sandbox.path("hf")).unwrap();
    }
    assert!(server.transfers().iter().all(|(file, _)| file.ends_with("config.json")));
}

#[test]
fn a_cached_half_of_the_official_release_is_used_by_id() {
    let sandbox = Sandbox::with_base();
    layouts::write_halves(&sandbox);
    let expected = sandbox.dump("--model-path h3/FL2VA").0;
    let cached = sandbox.path("hf/hub/models--MiniMaxAI--MiniMax-H3");
    ["refs", "snapshots"].iter().for_each(|folder| fs::create_dir_all(cached.join(folder)).unwrap());
    fs::write(cached.join("refs/main"), COMMIT).unwrap();
    fs::remove_dir_all(sandbox.path("h3/Ref2VA")).unwrap();
    fs::rename(sandbox.path("h3"), cached.join("snapshots").join(COMMIT)).unwrap();

    let server = HubServer::start("MiniMaxAI/MiniMax-H3", tensors::model());
    Run::of(&mut sandbox.online(&server, "pull --short-edge 64")).succeeds();
    assert!(server.requests().is_empty(), "{:?}", server.requests());
    assert!(sandbox.dump("").0 == expected);
}

#[test]
fn a_rate_limit_and_an_expired_login_are_explained_and_survived() {
    let sandbox = Sandbox::new();
    let server = HubServer::start("MiniMaxAI/MiniMax-H3", &sandbox.path("model"));
    let headers = vec![("ratelimit", r#""api";r=0;t=1"#.into()), ("x-error-message", "Slow down".into())];
    server.behaviour().refusals = [(429, headers)].into();
    server.behaviour().rejects_tokens = true;
    let (mut command, start) = (sandbox.online(&server, "pull --short-edge 64"), Instant::now());
    let said = Run::of(command.env("HF_HUB_DISABLE_IMPLICIT_TOKEN", "0").env("HF_TOKEN", "expired")).succeeds().stderr;
    assert!(said.contains("(Slow down); waiting 2 s") && start.elapsed().as_secs() >= 2, "{said}");
    assert!(said.contains("Invalid credentials") && said.matches("hf auth login").count() == 1, "{said}");
}

#[test]
fn offline_with_no_cache_says_so() {
    Sandbox::new().run("--prompt fox").fails(2, &["MiniMaxAI/MiniMax-H3", "HF_HUB_OFFLINE"]);
}
