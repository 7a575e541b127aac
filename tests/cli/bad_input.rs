//! Bad flags and bad files: the right status, the cause named, and nothing left behind.

use super::{Run, SMALL, Sandbox};

const SHARD: &str = "model/transformer/shard-1.safetensors";

#[test]
fn bad_flags_are_named() {
    let sandbox = Sandbox::new();
    for (flags, fragments) in [
        ("--height 100", &["--height 100", "multiple of 32"][..]),
        ("--width 0", &["--width 0"]),
        ("--width 99999968", &["at most 3840"]),
        ("--num-frames 0", &["--num-frames"]),
        ("--num-frames -5", &["--num-frames"]),
        ("--num-frames 99999", &["--num-frames", "3609"]),
        ("--seconds nan", &["--seconds"]),
        ("--seconds 5 --num-frames 124", &["--seconds", "--num-frames"]),
        ("--steps 1", &["--steps", "2..=501"]),
        ("--steps 8 --passes 8", &["--steps", "--passes"]),
        ("--timesteps 250,999", &["--timesteps", "must fall"]),
        ("--timesteps 0.9,0.5", &["--timesteps", "from 1 to 1000"]),
        ("--video-shift 0", &["--video-shift"]),
        ("--height 2144 --width 3840 --num-frames 3600", &["the limits are"]),
        ("--num-gpus 4", &["--num-gpus", "--device cpu"]),
        ("--num-gpus 0", &["--num-gpus"]),
        ("--leader spark", &["--leader", "HOST:PORT"]),
        ("--torch-compile", &["--torch-compile", "leave it out"]),
        ("--compile-mode default", &["--compile-mode", "PyTorch"]),
        ("--memory 6", &["--memory", "6GiB"]),
        ("--plan nowhere.toml", &["nowhere.toml"]),
    ] {
        sandbox
            .limited("-d 195000", &format!("--model-path model --prompt fox --device cpu {flags}"))
            .fails(2, fragments);
    }
    sandbox.run("--model-path nowhere --prompt fox").fails(2, &["--model-path nowhere", "no such folder"]);
    sandbox.run("--model-path . --prompt fox").fails(2, &["transformer/config.json", "diffusers layout"]);
    sandbox.run("demo --keep-model model").fails(2, &["--keep-model", "not empty"]);
    assert_eq!(sandbox.list(""), ["model"]);
}

#[test]
fn bad_prompts_are_named() {
    let sandbox = Sandbox::new();
    sandbox.run("--model-path model").fails(2, &["--prompt"]);
    Run::of(sandbox.command("--model-path model --prompt").arg(" \n")).fails(2, &["--prompt", "empty"]);
    for (bytes, cause) in [
        (&b"\xef\xbb\xbf\r\n"[..], "empty"),
        (b"caf\xe9", "not UTF-8"),
        (b"f\0o\0x\0", "not UTF-8"),
        (&[b'a'; 2 << 20], "limit of 1.0 MiB"),
        (&[b'a'; 40_000], "from 1 to 32768"),
    ] {
        sandbox.write("prompt.txt", bytes);
        sandbox
            .limited("-d 195000", &format!("--model-path model {SMALL} --prompt-file prompt.txt"))
            .fails(2, &[cause]);
    }
}

#[test]
fn places_that_cannot_be_written_are_refused_before_the_work() {
    let sandbox = Sandbox::new();
    sandbox.write("file", "kept");
    for (flags, fragments) in [
        ("--output file", ["--output file", ".mp4"]),
        ("--output clip.mov", ["--output clip.mov", ".mp4"]),
        ("--output file/clip.mp4", ["--output file/clip.mp4", "cannot write"]),
        ("--dump model", ["--dump model", "not an ordinary file"]),
        ("--report file/report.json", ["--report file/report.json", "cannot write"]),
        ("--dump file --report ./file", ["--dump file", "same file"]),
    ] {
        let run = sandbox.refusal(flags);
        run.fails(2, &fragments);
        assert!(!run.stderr.contains("done in"));
    }
    assert_eq!((sandbox.read("file"), sandbox.list("outputs")), (b"kept".to_vec(), vec![]));
}

#[test]
fn damaged_shards_are_named_and_trailing_bytes_are_not_damage() {
    let sandbox = Sandbox::new();
    let whole = sandbox.read(SHARD);
    let edited = |from: &str, to: &str| {
        let at = whole.windows(from.len()).position(|window| window == from.as_bytes()).unwrap();
        [&whole[..at], to.as_bytes(), &whole[at + from.len()..]].concat()
    };
    let header = |text: &str| [&(text.len() as u64).to_le_bytes()[..], text.as_bytes(), &[0; 8]].concat();
    for (bytes, cause) in [
        (whole[..whole.len() - 100].to_vec(), "cut short by 100 bytes"),
        (Vec::new(), "cut short"),
        (b"version https://git-lfs.github.com/spec/v1\n".to_vec(), "Git LFS pointer"),
        (b"<!DOCTYPE html><html>".to_vec(), "web page"),
        (vec![0xff; 64], "past the limit"),
        (edited("[0,", "[8,"), "header is damaged"),
        (b"\n\n<html><body>".to_vec(), "web page"),
        (
            header(
                r#"{"a":{"dtype":"U8","shape":[4],"data_offsets":[0,4]},
                    "b":{"dtype":"U8","shape":[4],"data_offsets":[2,6]}}"#,
            ),
            "header is damaged",
        ),
        (
            header(r#"{"a":{"dtype":"F32","shape":[4294967296,4294967296],"data_offsets":[0,18446744073709551615]}}"#),
            "header is damaged",
        ),
        (header(r#"{"a":{"dtype":"U8","shape":[1000000000000],"data_offsets":[0,1000000000000]}}"#), "cut short"),
        ((15u64 << 20).to_le_bytes().into(), "cut short"),
        (edited("to_q.weight", "to_z.weight"), "has no tensor `"),
        (edited("[256,72]", "[72,256]"), "has the shape [72, 256]"),
        (edited("\"BF16\"", "\"I16\" "), "is stored as I16"),
    ] {
        sandbox.write(SHARD, bytes);
        sandbox.refusal("").fails(2, &["shard-1.safetensors", cause]);
    }
    std::fs::remove_file(sandbox.path(SHARD)).unwrap();
    sandbox.refusal("").fails(2, &["shard-1.safetensors", "missing"]);
    std::os::unix::fs::symlink("../../blobs/gone", sandbox.path(SHARD)).unwrap();
    sandbox.refusal("").fails(2, &["shard-1.safetensors", "a link to ../../blobs/gone, which is missing"]);
    std::fs::remove_file(sandbox.path(SHARD)).unwrap();
    assert_eq!(sandbox.list("outputs"), [""; 0]);

    // One more byte of header leaves every tensor unaligned.
    let (length, rest) = whole.split_first_chunk().unwrap();
    let (text, data) = rest.split_at(u64::from_le_bytes(*length) as usize);
    let dumps = [whole.clone(), [&(text.len() as u64 + 1).to_le_bytes()[..], text, b" ", data, b"trailing"].concat()]
        .map(|bytes| {
            sandbox.write(SHARD, bytes);
            sandbox.dump("--model-path model").0
        });
    assert!(dumps[0] == dumps[1]);
}

#[test]
fn bad_configs_are_named() {
    let sandbox = Sandbox::new();
    for (file, from, to, cause) in [
        (
            "transformer/config.json",
            "\"num_layers\": 5",
            "\"num_layers\": 4000000000",
            "`num_layers` must be from 1 to 256",
        ),
        ("transformer/config.json", "\"attention_head_dim\": 128", "\"attention_head_dim\": 96", "64 or 128"),
        ("transformer/config.json", "\"ffn_dim\": 104", "\"ffn_dim\": 112", "the model needs [224, 72]"),
        ("transformer/config.json", "\"num_layers\": 5", "\"num_layers\": 6", "lists no tensor"),
        ("text_encoder/config.json", "\"num_key_value_heads\": 1", "\"num_key_value_heads\": 0", "num_key_value_heads"),
        ("vae/config.json", "latents_std", "latent_std", "missing field `latents_std`"),
        ("audio_vae/config.json", "}", "", "audio_vae/config.json"),
        ("scheduler/scheduler_config.json", "12.0", "-1", "`shift` must be positive"),
        ("tokenizer/tokenizer.json", "{", "<html>", "tokenizer.json"),
    ] {
        let file = format!("model/{file}");
        let text = String::from_utf8(sandbox.read(&file)).unwrap();
        sandbox.write(&file, text.replace(from, to));
        sandbox.refusal("").fails(2, &[cause]);
        sandbox.write(&file, text);
    }
}

#[test]
fn a_result_that_is_not_finite_stops_the_run_and_replaces_nothing() {
    // The first fills the file with the largest finite values, and the others with NaN.
    for (file, byte, cause) in [
        (SHARD, 0x7f, "latents are not finite after pass 1"),
        (SHARD, 0xff, "shard-1.safetensors: some of its weights are not finite"),
        ("model/audio_vae/diffusion_pytorch_model.safetensors", 0xff, "some of its weights are not finite"),
    ] {
        let sandbox = Sandbox::new();
        let mut shard = sandbox.read(file);
        let data_start = 8 + u64::from_le_bytes(*shard.first_chunk().unwrap()) as usize;
        shard[data_start..].fill(byte);
        sandbox.write(file, shard);
        sandbox.write("clip.mp4", "kept");
        sandbox.generate("--output clip.mp4 --dump dump").fails(1, &[cause]);
        assert_eq!(sandbox.read("clip.mp4"), b"kept");
        assert_eq!(
            Vec::from_iter(sandbox.list("").iter().filter(|name| !name.ends_with(".resume"))),
            ["clip.mp4", "model"]
        );
    }
}

#[test]
fn a_request_that_does_not_fit_is_refused_with_figures() {
    let sandbox = Sandbox::new();
    sandbox.generate("--memory 100MiB").fails(3, &["stage needs", "there is 100.0 MiB", "smallest budget"]);
    assert_eq!(sandbox.list(""), ["model"]);
}

#[test]
fn without_a_gpu_a_large_model_does_not_go_to_the_cpu_unasked() {
    let sandbox = Sandbox::new();
    let run = |flags| {
        Run::of(sandbox.command(&format!("--model-path model --prompt fox {flags}")).env("CUDA_VISIBLE_DEVICES", ""))
    };
    run("--device cuda").fails(2, &["no usable GPU"]);
    assert!(run("--short-edge 32 --num-frames 22 --steps 2").succeeds().stderr.contains("on the CPU"));

    let config = String::from_utf8(sandbox.read("model/transformer/config.json")).unwrap();
    sandbox.write("model/transformer/config.json", config.replace(": 72", ": 16384").replace(": 104", ": 16384"));
    run("").fails(2, &["no usable GPU", "--device cpu"]);
}

/// Only the simulator's libraries can be taken away one at a time.
#[test]
fn cuda_libraries_that_are_missing_are_named() {
    let sandbox = Sandbox::new();
    if std::env::var_os("CUDASIM").is_none() {
        return super::checks::skip("simulator", "this needs the CUDA simulator");
    }
    let folders = Vec::from_iter(std::env::split_paths(&std::env::var_os("LD_LIBRARY_PATH").unwrap()));
    for (missing, status, package) in
        [("libcuda.", 2, "driver"), ("libnvrtc", 1, "cuda-nvrtc-13-0"), ("libcublas", 1, "libcublas-13-0")]
    {
        std::fs::create_dir(sandbox.path(missing)).unwrap();
        for library in folders.iter().flat_map(|folder| folder.read_dir().into_iter().flatten().flatten()) {
            let name = library.file_name().into_string().unwrap();
            if !name.starts_with(missing) {
                _ = std::os::unix::fs::symlink(library.path(), sandbox.path(missing).join(name));
            }
        }
        let mut command = sandbox.command("--model-path model --prompt fox --device cuda");
        Run::of(command.env("LD_LIBRARY_PATH", sandbox.path(missing)))
            .fails(status, &[missing, "not installed", package]);
    }
}
