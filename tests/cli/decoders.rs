//! The decoders that can replace the video VAE's. This file has TAEH3, whose frames `golden.rs` checks.

mod fastvideo;
mod sol;
mod sol_reference;

use super::Sandbox;
use super::tensors::{self, Tensor};
use safetensors::Dtype;

const FILE: &str = "model/vae_approx/taeh3.safetensors";

impl Sandbox {
    pub fn add_light_decoder(&self) {
        h3run::for_benchmarks::write_light_decoder(&self.path("model")).unwrap();
    }
}

#[test]
fn it_needs_no_video_vae_and_decodes_saved_latents_to_the_same_file() {
    let sandbox = Sandbox::new();
    sandbox.add_light_decoder();
    sandbox.write("model/vae_approx/h3_junk.safetensors", "junk");
    sandbox.refusal("--decoder light --vae nowhere").fails(2, &["nowhere"]);
    sandbox.generate("--output full.mp4 --save-latents of-full").succeeds();
    let said = sandbox.generate("--decoder light --output light.mp4 --save-latents of-light").succeeds().stderr;
    assert!(said.contains(FILE) && said.contains("lossy, with the light decoder"), "{said}");
    assert!(sandbox.holds("light.mp4", "light decoder") && !sandbox.holds("full.mp4", "light decoder"));

    sandbox.run("decode of-light --device cpu --output full-later.mp4").succeeds();
    assert!(sandbox.media_of("full-later.mp4") == sandbox.media_of("full.mp4"));
    assert!(!sandbox.holds("full-later.mp4", "light decoder") && sandbox.holds("full-later.mp4", "--decoder=full"));
    std::fs::rename(sandbox.path(FILE), sandbox.path("mine")).unwrap();
    sandbox.write("model/vae/shard-1.safetensors", "");
    sandbox.run("decode of-full --device cpu --decoder mine --output light-later.mp4").succeeds();
    assert!(sandbox.media_of("light-later.mp4") == sandbox.media_of("light.mp4"));
    assert!(sandbox.holds("light-later.mp4", "light decoder") && sandbox.holds("light-later.mp4", "--decoder=light"));
}

#[test]
fn another_decoder_of_the_same_name_is_not_taken_for_it() {
    let sandbox = Sandbox::new();
    let flat = [("1.weight".into(), Tensor::new(Dtype::F16, &[64, 24, 3, 3], &[0.0; 64 * 24 * 9]))];
    tensors::write(&sandbox.path(FILE), &flat.into(), &[]);
    sandbox.refusal(&format!("--decoder {FILE}")).fails(2, &[FILE, "tensors of TAEH3", "--decoder light"]);
    sandbox.refusal("--decoder lite").fails(2, &["--decoder lite", "`light`"]);

    let offline = sandbox.refusal("--decoder light");
    offline.fails(2, &["the light decoder", "offline mode", "vae_approx/taeh3.safetensors"]);
    assert!(offline.stderr.contains("is not TAEH3"), "{offline:?}");
    sandbox.generate("--preset draft --no-decode --save-latents st").succeeds();
    // A plan needs only its shapes, which never change.
    sandbox.small("plan --model-path model --decoder light").succeeds();
}

#[test]
fn a_file_that_is_cut_short_is_refused_before_sampling() {
    let sandbox = Sandbox::new();
    sandbox.add_light_decoder();
    sandbox.write(FILE, &sandbox.read(FILE)[..100_000]);
    sandbox.refusal("--decoder light").fails(2, &[FILE, "cut short"]);
}

#[test]
fn a_preset_that_cannot_get_its_decoder_uses_the_full_one_and_records_that() {
    let sandbox = Sandbox::new();
    sandbox.generate("--preset draft --output first.mp4").succeeds().says(&["leaves out its decoder", "offline mode"]);
    assert!(sandbox.holds("first.mp4", "--decoder=full") && !sandbox.holds("first.mp4", "light decoder"));
    sandbox.add_light_decoder();
    sandbox.run("--like first.mp4 --device cpu --output again.mp4").succeeds();
    assert!(sandbox.media_of("again.mp4") == sandbox.media_of("first.mp4"));
}
