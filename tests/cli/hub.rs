//! `--model-path` as a Hub id, against a server on loopback.

use super::hub_server::HubServer;
use super::{Run, Sandbox};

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
        let mut command = sandbox.command(words);
        command.args(["--prompt", "A robotic arm pours liquid into a glass, cinematic lighting."]);
        Run::of(
            command
                .env_remove("HF_HUB_OFFLINE")
                .env_remove("HF_TOKEN")
                .env("NO_PROXY", "*")
                .env("HF_ENDPOINT", server.endpoint()),
        )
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
    run(super::SMALL).succeeds();
    assert!(server.requests().is_empty());

    // ComfyUI's files have no tokenizer, and the official one serves.
    std::fs::remove_dir_all(sandbox.path("model/tokenizer")).unwrap();
    run(&format!("--model-path model {}", super::SMALL)).succeeds();
    assert!(server.requests().is_empty());
}

#[test]
fn offline_with_no_cache_says_so() {
    Sandbox::new().run("--prompt fox").fails(2, &["MiniMaxAI/MiniMax-H3", "HF_HUB_OFFLINE"]);
}
