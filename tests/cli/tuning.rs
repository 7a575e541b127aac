//! Tuning the int8 matmuls, which must never change a video.

use super::{Run, Sandbox, tensors};
use serde_json::Value;
use std::path::PathBuf;

const REQUEST: &str = "--model-path base --lora lora --device cuda --linear int8 --decoder-linear int8 --prompt fox \
                       --height 32 --width 32 --num-frames 22 --passes 1";

/// With a cache of its own, so that no other test's tuning is seen or changed.
fn run(sandbox: &Sandbox, words: &str) -> Run {
    Run::of(sandbox.command(words).env("XDG_CACHE_HOME", sandbox.path("cache"))).succeeds()
}

fn choices_file(sandbox: &Sandbox) -> PathBuf {
    let name = sandbox.list("cache/h3run").into_iter().find(|name| name.starts_with("tuning-")).unwrap();
    sandbox.path("cache/h3run").join(name)
}

#[test]
fn cuda_tuning_happens_once_and_no_choice_changes_a_byte() {
    let sandbox = Sandbox::with_base();
    if !sandbox.has_gpu() {
        return;
    }
    tensors::write(&sandbox.path("lora"), &super::loras::comfy_lora(), &[]);
    let generate = || {
        let said = run(&sandbox, &format!("{REQUEST} --dump dump")).stderr;
        assert!(!said.contains("other bytes"), "{said}");
        (sandbox.read("dump"), said.contains("Tuning"))
    };
    let (first, has_tuned) = generate();
    assert!(has_tuned);
    // No convolution, and no sparse or 8-bit attention.
    let families = sandbox.list("cache/h3run").iter().filter(|name| name.starts_with("kernels-")).count();
    assert!((6..=10).contains(&families), "{families}");

    let mut file: Value = serde_json::from_slice(&std::fs::read(choices_file(&sandbox)).unwrap()).unwrap();
    for method in ["256x128", "cuBLASLt 3"] {
        file["choices"].as_array_mut().unwrap().iter_mut().for_each(|choice| choice["method"] = method.into());
        std::fs::write(choices_file(&sandbox), file.to_string()).unwrap();
        assert!(generate() == (first.clone(), false), "{method}");
    }

    std::fs::write(choices_file(&sandbox), "{ damaged").unwrap();
    let table = run(&sandbox, &format!("tune {REQUEST}")).stdout;
    assert_eq!(table.lines().count(), 1 + file["choices"].as_array().unwrap().len(), "{table}");
    assert!(["cuBLASLt 1", "128x256", "LoRA", "SwiGLU"].iter().all(|word| table.contains(word)), "{table}");
    assert!(generate() == (first, false));
    assert!(run(&sandbox, "tune --model-path base --device cuda").stdout.contains("nothing to tune"));
}

#[test]
fn the_cpu_is_not_tuned() {
    Sandbox::new().run("tune --model-path model --device cpu --linear int8").fails(2, &["--device", "only a GPU"]);
}
