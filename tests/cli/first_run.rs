//! The README's first real command, from an empty cache, against a server on loopback.

use super::checks::page_cache_bytes;
use super::hub_server::{COMMIT, HubServer, files_below};
use super::{Run, Sandbox, checks, layouts, loras, tensors};
use std::fs;

const LORA: &str = "loras/minimax_h3_fl2v_turbo_8step_v1.0_comfyui_bf16.safetensors";
const SIZE: &str = "--height 32 --width 32 --num-frames 22";

/// Serves a tiny ComfyUI set and a LoRA under their published names, and the official repository for its tokenizer.
fn serve(sandbox: &Sandbox) -> HubServer {
    layouts::write_comfy(sandbox);
    let folder = sandbox.path("comfy/models");
    for (written, published) in [
        ("text_encoders/sorted/qwen", "text_encoders/qwen3vl_32b_minimax_h3_nvfp4_awq"),
        ("vae/video", "vae/minimax_h3_video_vae_int8_convrot"),
        ("vae/audio", "vae/minimax_h3_audio_vae_fp32"),
    ] {
        let path = |stem| folder.join(format!("{stem}.safetensors"));
        fs::rename(path(written), path(published)).unwrap();
    }
    tensors::write(&folder.join(LORA), &loras::comfy_lora(), &[]);
    let server = HubServer::start("Comfy-Org/MiniMax-H3", &folder);
    server.publish("MiniMaxAI/MiniMax-H3", COMMIT, tensors::model());
    // With real hashes, each file is read back to be checked, as it is after a real download.
    for path in files_below(&folder) {
        let sha256 = ring::digest::digest(&ring::digest::SHA256, &fs::read(&path).unwrap());
        let file = path.strip_prefix(&folder).unwrap().to_str().unwrap();
        server.behaviour().etags.insert(file.into(), hex::encode(sha256));
    }
    server
}

/// The arguments of the first command in the README that has a prompt.
fn readme_arguments() -> Vec<String> {
    let readme = include_str!("../../README.md").replace("\\\n", " ");
    let line = readme.lines().find(|line| line.starts_with("h3run ") && line.contains("--prompt")).unwrap();
    let words = line.split('"').enumerate().flat_map(|(index, text)| {
        let is_quoted = index % 2 == 1;
        if is_quoted { vec![text] } else { text.split_whitespace().collect() }
    });
    words.skip(1).map(String::from).collect()
}

/// Returns what the run said.
fn make_a_video(sandbox: &Sandbox, flags: &str) -> String {
    let server = serve(sandbox);
    let said = Run::of(sandbox.online(&server, flags).args(readme_arguments())).succeeds().stderr;
    assert_eq!(&sandbox.read("outputs/h3run-0001.mp4")[4..8], b"ftyp");
    assert!(said.contains("tensors used") && said.contains("8 DiT passes"), "{said}");
    assert_eq!(said.matches("Fetching").count(), 1, "{said}");
    assert_eq!(server.transfers().iter().filter(|(file, _)| file.ends_with(".safetensors")).count(), 5);
    said
}

fn assert_page_cache_is_spared(sandbox: &Sandbox) {
    let blobs = Vec::from_iter(files_below(&sandbox.path("hf")).into_iter().filter(|path| !path.is_symlink()));
    let Some(cached_bytes) = page_cache_bytes(&blobs) else { return };
    let total_bytes: u64 = blobs.iter().map(|path| path.metadata().unwrap().len()).sum();
    println!("{cached_bytes} of {total_bytes} bytes are in the page cache");
    let of_each =
        || Vec::from_iter(blobs.chunks(1).map(|file| (page_cache_bytes(file), file[0].metadata().unwrap().len())));
    assert!(cached_bytes < total_bytes / 10, "cached and total bytes of each file: {:?}", of_each());
}

#[test]
fn the_readmes_first_command_makes_a_video_and_spares_the_page_cache() {
    let sandbox = Sandbox::with_base();
    make_a_video(&sandbox, &format!("{SIZE} --device cpu"));
    assert_page_cache_is_spared(&sandbox);
}

#[test]
fn cuda_runs_the_readmes_first_command_and_spares_the_page_cache() {
    let sandbox = Sandbox::with_base();
    if !sandbox.has_gpu() {
        return;
    }
    let said = make_a_video(&sandbox, SIZE);
    assert!(said.contains("(sm_"), "{said}");
    if said.contains("(sm_121)") {
        assert_page_cache_is_spared(&sandbox);
    } else {
        checks::skip("gb10", "a GPU with memory of its own reads through the page cache, so that was not measured");
    }
}

#[test]
fn plan_asks_for_a_pull_and_after_it_the_command_works_offline() {
    let sandbox = Sandbox::with_base();
    let server = serve(&sandbox);
    let online = |command: &str| Run::of(sandbox.online(&server, command).args(readme_arguments()));
    online("plan").fails(2, &["h3run pull", "minimax_h3_audio_vae_fp32", LORA]);
    assert_eq!(server.transfers(), []);

    online("pull --memory 1MiB --device cuda").succeeds();
    assert_page_cache_is_spared(&sandbox);
    for command in ["plan", ""] {
        Run::of(sandbox.command(&format!("{command} {SIZE} --device cpu")).args(readme_arguments())).succeeds();
    }
}

#[test]
fn the_set_is_checked_as_a_whole_before_any_of_it_is_fetched() {
    let sandbox = Sandbox::with_base();
    let server = serve(&sandbox);
    let run = |flags: &str| Run::of(sandbox.online(&server, flags).args(readme_arguments()));
    run("--lora typo.safetensors").fails(2, &["has no file loras/typo.safetensors"]);
    run("--lora Comfy-Org/MiniMax-H3/typo.safetensors").fails(2, &["--lora", "has no file typo.safetensors"]);
    server.behaviour().header_overrides.insert("x-linked-size", 10_u64.pow(18).to_string());
    run("").fails(1, &["needs 5.00 EB"]);
    assert_eq!(server.transfers(), []);
}
