//! Presets, NVFP4 matmuls, and what `h3run plan` says that they cost.

use super::layouts::write_comfy;
use super::machine::has_simulator;
use super::{Run, Sandbox, assert_dumps_close, checks, tensors};
use serde_json::Value;

/// With any GPU hidden, so the plan is for a GB10.
fn plan(sandbox: &Sandbox, flags: &str) -> Run {
    Run::of(sandbox.command(&format!("plan --device cuda {flags}")).env("CUDA_VISIBLE_DEVICES", ""))
}

#[test]
fn a_preset_is_its_flags_and_a_flag_overrides_its_part() {
    let sandbox = Sandbox::new();
    let of = |flags: &str| {
        let run = plan(&sandbox, &format!("{flags} --format json")).succeeds();
        (run.stderr.lines().find(|line| line.starts_with("Arithmetic")).unwrap().to_string(), run.stdout)
    };
    let fast = "--attention 8bit --sparse-attention sol";
    let int8 = "--linear int8 --decoder-linear int8";
    for (preset, flags) in [
        ("--preset exact", String::new()),
        ("--preset fast --passes 16", format!("{fast} --passes 16 {int8} --full-every 2")),
        ("--preset fast --passes 15", format!("{fast} --passes 15 {int8}")),
        ("--preset fast --passes 15 --linear bf16", format!("{fast} --passes 15")),
        ("--preset fast --passes 15 --decoder-linear auto", format!("{fast} --passes 15 --linear int8")),
        ("--preset draft", format!("{fast} --linear nvfp4 --full-every 2 --decoder light --draft-passes 24")),
        ("--preset faster --passes 4", format!("{fast} --passes 4 {int8} --decoder sol --draft-passes 2")),
        (
            "--preset draft --linear fp8 --attention bf16 --sparse-attention none --full-every 1 --decoder full --draft-passes 0",
            "--linear fp8 --decoder-linear int8".into(),
        ),
    ] {
        assert!(of(preset) == of(&flags), "{preset}");
    }
}

#[test]
fn the_plan_gives_the_work_an_estimate_and_the_smallest_budget() {
    let sandbox = Sandbox::new();
    let json = |flags: &str| -> Value {
        serde_json::from_str(&plan(&sandbox, &format!("{flags} --format json")).succeeds().stdout).unwrap()
    };
    let [exact, fast, draft] = ["exact", "fast", "draft"].map(|preset| json(&format!("--preset {preset}")));
    let seconds = |plan: &Value| plan["estimate"]["seconds"].as_f64().unwrap();
    assert!(seconds(&draft) < seconds(&fast) && seconds(&fast) < 0.4 * seconds(&exact));
    assert!(exact["plan"].as_str().unwrap().starts_with("768p-5s,"), "{}", exact["plan"]);
    assert_eq!([&exact, &fast, &draft].map(|plan| &plan["planned_at"]), ["build", "start", "start"]);
    assert_eq!(exact["estimate"]["source"], "gb10");

    // Each of 49 passes has 50 blocks, which attend over 38,222 rows with 56 heads of 128.
    let denoise = &exact["stages"][2];
    assert_eq!(denoise["flops"]["attention_bf16"], 49.0 * 50.0 * 4.0 * 38_222f64.powi(2) * 56.0 * 128.0);
    assert!(denoise["moved_bytes"].as_u64() > fast["stages"][2]["moved_bytes"].as_u64());

    let text = plan(&sandbox, "").succeeds().stdout;
    assert!(text.contains("estimated from GB10's published rates") && text.contains("matmul_bf16"), "{text}");
    let smallest = text.lines().find_map(|line| line.strip_prefix("Smallest: ")).unwrap();
    plan(&sandbox, smallest).succeeds();
    let too_few_bytes = exact["smallest_budget_bytes"].as_u64().unwrap() - (1 << 20);
    plan(&sandbox, &format!("--memory {}MiB", too_few_bytes >> 20)).fails(3, &["smallest budget"]);
    assert!(sandbox.json("plan --device cpu --model-path model --short-edge 32")["estimate"].is_null());
}

#[test]
fn the_cpu_takes_a_presets_shortcuts_and_says_that_it_stays_in_f32() {
    let said = Sandbox::new().run("demo --device cpu --preset draft").succeeds().stderr;
    assert!(said.contains("the CPU computes in f32") && said.contains("the light decoder"), "{said}");
}

#[test]
fn cuda_nvfp4_is_refused_on_other_gpus_and_a_preset_leaves_it_out() {
    if !has_simulator() {
        return;
    }
    let sandbox = Sandbox::new();
    let on = |device, flags| sandbox.simulated(&format!("plan --device cuda {flags}"), &[("CUDASIM_DEVICE", device)]);
    on("h100", "--linear nvfp4").fails(2, &["--linear nvfp4", "sm_120 or sm_121", "sm_90", "--linear int8"]);
    let said = on("h100", "--preset draft").succeeds().stderr;
    assert!(said.contains("the preset leaves out NVFP4") && said.contains("with int8 matmuls"), "{said}");
    assert!(on("gb10", "--preset draft").succeeds().stderr.contains("NVFP4 matmuls in denoise"));
    on("gb10", "--linear nvfp4 --model-path model").fails(2, &["--linear nvfp4", "multiples of 64"]);
}

#[test]
fn cuda_the_estimate_uses_what_the_doctor_measured() {
    if !has_simulator() {
        return;
    }
    let sandbox = Sandbox::new();
    let cache = sandbox.path("cache");
    let run = |words| sandbox.simulated(words, &[("XDG_CACHE_HOME", cache.to_str().unwrap())]).succeeds().stdout;
    let plan = "plan --device cuda --preset draft";
    assert!(run(plan).contains("estimated from GB10's"));
    run("doctor --skip context,disk,kernels,pipeline,rows --width 64 --height 32 --num-frames 22 --tokens 3");
    let text = run(plan);
    assert!(text.contains("from the doctor's measurements on this GPU") && text.contains("the disk"), "{text}");
}

#[test]
fn the_light_decoder_refuses_int8() {
    plan(&Sandbox::new(), "--preset draft --decoder-linear int8")
        .fails(2, &["--decoder-linear int8", "--decoder full"]);
}

#[test]
fn cuda_a_float_decoder_runs_in_int8_and_the_tags_follow_the_decoder_that_is_used() {
    let sandbox = Sandbox::with_base();
    if !sandbox.has_gpu() {
        return;
    }
    let (request, tag) = ("--model-path base --device cuda --steps 2", "int8 products in video_decode");
    let exact = sandbox.dump(&format!("{request} --output exact.mp4")).0;
    let int8 = sandbox.dump(&format!("{request} --decoder-linear int8 --output int8.mp4 --save-latents latents")).0;
    let [expected, actual] = [&exact, &int8].map(|dump| super::tensor(dump, "video").1);
    checks::assert_close("video", &actual, &expected, 0.03);
    assert!(actual != expected && sandbox.holds("int8.mp4", tag) && !sandbox.holds("exact.mp4", tag));
    for (flags, video, is_int8) in [("", expected, false), ("--preset fast", actual, true)] {
        sandbox.run(&format!("decode latents --device cuda {flags} --output later.mp4 --dump later")).succeeds();
        assert!(super::tensor(&sandbox.read("later"), "video").1 == video, "{flags}");
        assert_eq!([tag, "--decoder-linear=int8"].map(|text| sandbox.holds("later.mp4", text)), [is_int8; 2]);
    }
}

/// 4-bit rounding leaves room only to see gross faults, such as a LoRA that is left out.
#[test]
fn cuda_nvfp4_converts_int8_weights_and_keeps_a_lora() {
    let sandbox = Sandbox::with_base();
    if !sandbox.has_gpu() {
        return;
    }
    if sandbox.run("plan --device cuda --linear nvfp4").stderr.contains("need sm_120") {
        return checks::skip("nvfp4", "this GPU has no 4-bit tensor cores");
    }
    let equivalent = write_comfy(&sandbox);
    tensors::write(&sandbox.path("lora"), &super::loras::comfy_lora(), &[]);
    let [without, with] = ["", "--lora lora:16"].map(|lora| sandbox.dump(&format!("{equivalent} {lora}")).0);
    let (actual, said) =
        sandbox.dump("--model-path comfy --tokenizer base --device cuda --linear nvfp4 --lora lora:16");
    assert!(said.contains("NVFP4 matmuls in denoise"), "{said}");
    // To show above the noise of 4 bits, this LoRA is several times as large as the weights. It is rounded with them, so
    // its own term carries that noise too.
    assert_dumps_close(&actual, &with, 0.35);
    let distance = |other: &[u8]| -> f32 {
        let [a, b] = [&actual[..], other].map(|dump| super::tensor(dump, "latents").1);
        a.iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum::<f32>().sqrt()
    };
    assert!(2.0 * distance(&with) < distance(&without), "{} {}", distance(&with), distance(&without));
}
