//! Sol-Attn, skipped passes and the multistep sampler. `golden.rs` checks their values.

use super::{Sandbox, assert_dumps_close, tensors};
use safetensors::Dtype;

/// Five tiles of rows, so that some are far enough apart to be skipped.
const FIVE_TILES: &str = "--model-path model --height 128 --width 128 --num-frames 39 --no-decode --save-latents st";
const SOL: &str = "--sparse-attention sol --sol-min-rows 0";

fn latents(sandbox: &Sandbox, flags: &str) -> (Vec<f32>, String) {
    let said = sandbox.small(&format!("{FIVE_TILES} {flags}")).succeeds().stderr;
    (super::tensor(&sandbox.read("st"), "latents").1, said)
}

#[test]
fn sol_is_dense_with_a_very_negative_tau_a_short_sequence_or_only_exact_passes() {
    let sandbox = Sandbox::new();
    let dense = latents(&sandbox, "").0;
    let (sparse, said) = latents(&sandbox, SOL);
    assert!(sparse != dense && said.contains("lossy, with Sol-Attn at tau 1.3 from pass 1"), "{said}");
    super::checks::assert_close("latents", &latents(&sandbox, &format!("{SOL} --sol-tau -1e9")).0, &dense, 1e-5);
    for (flags, note) in [
        ("--sparse-attention sol".into(), "fewer than --sol-min-rows 12288"),
        (format!("{SOL} --exact-passes 2"), "--exact-passes covers every pass"),
    ] {
        let (result, said) = latents(&sandbox, &flags);
        assert!(result == dense && said.contains(note) && said.contains("Arithmetic: exact"), "{said}");
    }
}

#[test]
fn sol_works_with_keyframes_references_and_a_lora() {
    let sandbox = Sandbox::with_base();
    sandbox.write("wide.png", include_bytes!("../golden/inputs/wide.png"));
    tensors::write(&sandbox.path("lora"), &super::loras::comfy_lora(), &[]);
    for flags in ["--image wide.png --lora lora", "--reference-image wide.png --reference-image-short-edge 64"] {
        let dump = |more: &str| sandbox.dump(&format!("--model-path base {flags} {more}"));
        let (routed, said) = dump(&format!("{SOL} --sol-tau -1e9"));
        assert!(said.contains("Sol-Attn at"), "{said}");
        assert_dumps_close(&routed, &dump("").0, 1e-5);
    }
}

#[test]
fn a_shortcut_that_cannot_be_taken_is_refused_by_name() {
    let sandbox = Sandbox::new();
    for (flags, fragments) in [
        ("--sol-tau 1", ["--sol-tau", "add --sparse-attention sol"]),
        ("--preset fast --sparse-attention none --sol-min-rows 5", ["--sol-min-rows", "not in use"]),
        ("--sparse-attention sol --sol-tau nan", ["--sol-tau", "give a number"]),
        ("--full-every 0", ["--full-every", "1..=500"]),
        ("--sampler heun", ["--sampler", "res_multistep"]),
    ] {
        sandbox.refusal(flags).fails(2, &fragments);
    }
    sandbox.generate("--save-latents st --no-decode").succeeds();
    sandbox.run("decode st --sparse-attention sol").fails(2, &["--sparse-attention", "does not run the DiT"]);
}

#[test]
fn fasth3_keeps_its_own_sparsity() {
    let sandbox = Sandbox::with_base();
    let mut dit = tensors::read(&tensors::model().join("transformer"));
    for block in 0..2 {
        let gate = tensors::Tensor::new(Dtype::BF16, &[256, 256], &vec![0.0; 256 * 256]);
        dit.insert(format!("transformer_blocks.{block}.attn.to_gate_compress.weight"), gate);
    }
    tensors::write_component(&sandbox.path("gated"), "transformer", &dit);
    let run = |flags| sandbox.small(&format!("plan --model-path base --transformer gated --vsa-sparsity 0.5 {flags}"));
    run("--sparse-attention sol").fails(2, &["--sparse-attention", "FastH3's own"]);
    let said = run("--preset fast --exact-passes 1").succeeds().stderr;
    assert!(
        said.contains("lossy, with sparse attention at 0.5\n") && said.contains("in the exact passes too"),
        "{said}"
    );
}

#[test]
fn skipping_is_warned_of_only_with_few_passes() {
    let sandbox = Sandbox::new();
    let said =
        |steps| sandbox.small(&format!("plan --model-path model --full-every 2 --steps {steps}")).succeeds().stderr;
    assert!(said(9).contains("as few as 8 passes") && said(9).contains("3 of 8 passes skipped"), "{}", said(9));
    assert!(!said(21).contains("few-step") && said(21).contains("7 of 20 passes skipped"), "{}", said(21));
}

#[test]
fn a_flag_that_changes_nothing_is_noted() {
    let sandbox = Sandbox::new();
    for (flags, note) in [("--full-every 2", "skips nothing here"), ("--exact-passes 1", "changes nothing without")] {
        let said = sandbox.small(&format!("plan --model-path model {flags}")).succeeds().stderr;
        assert!(said.contains(note) && said.contains("Arithmetic: exact"), "{said}");
    }
}

#[test]
fn each_shortcut_has_its_own_state_and_resumes_to_the_same_bytes() {
    let sandbox = Sandbox::new();
    let base = "--model-path model --prompt fox --device cpu --height 128 --width 128 --num-frames 39 --passes 14";
    let all = format!("{base} {SOL} --sol-tau 1 --full-every 3 --exact-passes 1 --sampler res_multistep");
    sandbox.run(&format!("{all} --output whole.mp4")).succeeds();
    for tag in ["Sol-Attn at tau 1 from pass 2", "one full pass in 3 from pass 2", r#""sampler":"res_multistep""#] {
        assert!(sandbox.holds("whole.mp4", tag), "{tag}");
    }

    let flags = format!("{all} --output out/clip.mp4");
    for round in 0..4 {
        assert_eq!(sandbox.stop(&flags, "KILL").stderr.contains("Resuming"), round > 0);
    }
    assert!(sandbox.holds(&sandbox.states()[0], r#""version":"2""#));
    for (from, to) in
        [("tau 1", "tau 2"), ("every 3", "every 2"), ("passes 1 ", "passes 2 "), ("res_multistep", "euler")]
    {
        assert!(!sandbox.stop(&flags.replace(from, to), "KILL").stderr.contains("Resuming"), "{to}");
    }
    assert!(sandbox.resumed_at_pass(&flags).0 >= 4);
    assert!(sandbox.read("out/clip.mp4") == sandbox.read("whole.mp4"));
}

#[test]
fn finished_latents_have_no_history() {
    let sandbox = Sandbox::new();
    sandbox.small("--model-path model --steps 6 --full-every 2 --sampler res_multistep --save-latents st").succeeds();
    assert!(sandbox.holds("st", r#""version":"2""#) && !sandbox.holds("st", "velocity"));
}

#[test]
fn lines_of_a_batch_may_differ_in_their_shortcuts_under_one_envelope() {
    let sandbox = Sandbox::new();
    sandbox.write("mine.toml", super::planning::ENVELOPE.replace("steps_max = 3", "steps_max = 7"));
    sandbox.write("takes", "{}\n{\"full_every\": 2, \"exact_passes\": 0}\n{\"sampler\": \"res_multistep\"}");
    let request = "--model-path model --width 64 --steps 6";
    sandbox.small(&format!("{request} --batch takes --plan mine.toml --dump dump.st")).succeeds();
    let alone = ["", "--full-every 2 --exact-passes 0", "--sampler res_multistep"]
        .map(|flags| sandbox.dump(&format!("{request} {flags}")).0);
    assert!(alone == [1, 2, 3].map(|take| sandbox.read(&format!("dump-000{take}.st"))));
    assert!(alone[0] != alone[1] && alone[0] != alone[2]);
}
