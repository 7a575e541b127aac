//! Faults in mid-run. None may end as a wrong video with exit status 0.

use super::checks::has_ffmpeg;
use super::tensors::Dice;
use super::{Run, SMALL, Sandbox};
use safetensors::{Dtype, SafeTensors};
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

/// A tensor of the tiny model, as its place in a file.
#[derive(Clone)]
struct Place {
    file: PathBuf,
    name: String,
    dtype: Dtype,
    offset_bytes: usize,
    elements: usize,
}

impl Place {
    /// Returns what was there.
    fn swap(&self, element: usize, bytes: &[u8]) -> Vec<u8> {
        let file = std::fs::File::options().read(true).write(true).open(&self.file).unwrap();
        let (mut old, offset_bytes) = (bytes.to_vec(), (self.offset_bytes + element * bytes.len()) as u64);
        file.read_exact_at(&mut old, offset_bytes).and_then(|()| file.write_all_at(bytes, offset_bytes)).unwrap();
        old
    }

    fn bytes_of(&self, value: f32) -> Vec<u8> {
        match self.dtype {
            Dtype::F32 => value.to_le_bytes().into(),
            Dtype::F16 => half::f16::from_f32(value).to_le_bytes().into(),
            _ => half::bf16::from_f32(value).to_le_bytes().into(),
        }
    }
}

impl Sandbox {
    fn tensors_in(&self, folder: &str) -> Vec<Place> {
        let files = self.list(folder).into_iter().filter(|name| name.ends_with(".safetensors"));
        Vec::from_iter(files.map(|name| self.path(folder).join(name)).flat_map(|file| {
            let (header_bytes, header) = SafeTensors::read_metadata(&std::fs::read(&file).unwrap()).unwrap();
            Vec::from_iter(header.offset_keys().into_iter().map(|name| {
                let info = header.info(&name).unwrap();
                let (offset_bytes, elements) = (8 + header_bytes + info.data_offsets.0, info.shape.iter().product());
                Place { file: file.clone(), dtype: info.dtype, name, offset_bytes, elements }
            }))
        }))
    }

    pub fn plant_nan(&self, folder: &str, name: &str, element: usize) {
        let place = self.tensors_in(folder).into_iter().find(|place| place.name == name).unwrap();
        place.swap(element, &place.bytes_of(f32::NAN));
    }
}

#[test]
fn a_nan_in_any_kind_of_tensor_fails_the_run_or_is_unused() {
    if !has_ffmpeg() {
        return;
    }
    let (sandbox, mut dice) = (Sandbox::new(), Dice(17));
    sandbox.add_light_decoder();
    sandbox.write("wide.png", include_bytes!("../golden/inputs/wide.png"));
    sandbox.write("voice.wav", include_bytes!("../golden/inputs/voice.wav"));
    let (mut kinds, mut clean, mut failed) = (BTreeMap::<_, Vec<Place>>::new(), BTreeMap::new(), 0);
    for folder in ["text_encoder", "transformer", "vae", "audio_vae", "vae_approx"] {
        for place in sandbox.tensors_in(&format!("model/{folder}")) {
            // The index of a layer is no part of its kind.
            let kind = Vec::from_iter(place.name.split('.').filter(|word| word.parse::<u32>().is_err())).join(".");
            kinds.entry((folder, kind)).or_default().push(place);
        }
    }
    for ((folder, kind), places) in &kinds {
        let is_decoder = ["decoder.", "dec_in", "post_quant"].iter().any(|start| kind.starts_with(start));
        let flags = match *folder {
            "vae_approx" => "--decoder light",
            "audio_vae" if !is_decoder => "--guide 0:voice.wav",
            "vae" if !is_decoder => "--guide 0:wide.png",
            _ if kind.contains("visual") => "--image wide.png",
            _ => "",
        };
        let run = || sandbox.generate(&format!("{flags} --dump dump -o out.mp4 --fresh"));
        let clean = clean.entry(flags).or_insert_with(|| (run().succeeds(), sandbox.read("dump")).1);
        let place = &places[dice.below(places.len())];
        let element = dice.below(place.elements);
        let (old, run) = (place.swap(element, &place.bytes_of(f32::NAN)), run());
        place.swap(element, &old);
        if run.status == Some(0) {
            assert!(sandbox.read("dump") == *clean, "{} of {}", element, place.name);
        } else {
            run.fails(1, &["not finite"]);
            failed += 1;
        }
    }
    println!("{failed} of {} kinds of tensor failed the run", kinds.len());
    assert!(kinds.len() > 100 && failed > kinds.len() * 9 / 10);
}

#[test]
fn finite_weights_that_overflow_in_a_decoders_last_step_fail_and_keep_the_state() {
    for (folder, name, what) in [
        ("vae", "decoder.norm_out.weight", "picture"),
        ("audio_vae", "decoder.activation_post.downsample.lowpass.filter", "sound"),
    ] {
        let sandbox = Sandbox::new();
        let place =
            sandbox.tensors_in(&format!("model/{folder}")).into_iter().find(|place| place.name == name).unwrap();
        (0..place.elements).for_each(|element| _ = place.swap(element, &place.bytes_of(3e38)));
        sandbox.generate("--output out").fails(1, &[&format!("the decoded {what} is not finite")]);
        assert_eq!((sandbox.list("out").len(), sandbox.states().len()), (1, 1));
    }
}

#[test]
fn weights_that_change_during_a_run_stop_it_and_leave_sound_state() {
    let flags = "--model-path model -p fox --device cpu --short-edge 64 --num-frames 39 --passes 60 -o out --dump dump";
    let sandbox = Sandbox::new();
    sandbox.run(&format!("{flags} -o whole.mp4")).succeeds();
    let (whole, shard) = (sandbox.read("dump"), "model/vae/shard-0.safetensors");
    let original = sandbox.read(shard);
    let mut other = original.clone();
    *other.iter_mut().nth_back(3).unwrap() ^= 1;
    for is_replaced in [true, false] {
        let (child, modified) = (sandbox.start(flags), sandbox.path(shard).metadata().unwrap().modified().unwrap());
        sandbox.write(if is_replaced { "new" } else { shard }, &other);
        is_replaced.then(|| std::fs::rename(sandbox.path("new"), sandbox.path(shard)).unwrap());
        std::fs::File::open(sandbox.path(shard)).unwrap().set_modified(modified).unwrap();
        Run::from(child.wait_with_output().unwrap()).fails(2, &[shard, "after the run began"]);
        sandbox.write(shard, &original);
        assert!(sandbox.resumed_at_pass(flags).0 > 0 && sandbox.read("dump") == whole);
    }
}

#[test]
fn a_name_that_is_too_long_is_refused_before_any_work() {
    let (sandbox, name) = (Sandbox::new(), "é".repeat(128));
    for flag in ["--output", "--save-latents", "--dump", "--report", "--save-frames"] {
        for command in ["", "plan"] {
            let run = sandbox.run(&format!("{command} --model-path model -p fox {SMALL} {flag} new/{name}.mp4"));
            run.fails(2, &[flag, "260 bytes", "shorten it"]);
        }
    }
    sandbox.generate(&format!("--output {}.mp4", "a".repeat(251))).succeeds();
}

#[test]
fn a_failed_allocation_exits_with_3() {
    let sandbox = Sandbox::new();
    let run_within =
        |kilobytes: u32| sandbox.limited(&format!("-d {kilobytes}"), &format!("--model-path model -p fox {SMALL}"));
    let runs = (10_000..250_000).step_by(20_000).map(run_within);
    let failures = Vec::from_iter(runs.filter(|run| run.status != Some(0)));
    // An orderly refusal also exits with 3, so the allocator's own message must be among them.
    assert!(failures.iter().any(|run| run.stderr.contains("the system refused an allocation")));
    for run in failures {
        run.fails(3, &["memory"]);
    }
    run_within(4_000_000).succeeds();
}

#[test]
fn latents_remember_a_model_whose_path_is_not_utf8() {
    let (sandbox, folder) = (Sandbox::new(), OsStr::from_bytes(b"mod\xe8le"));
    std::fs::rename(sandbox.path("model"), sandbox.path("").join(folder)).unwrap();
    Run::of(sandbox.command(&format!("-p fox {SMALL} --save-latents st -o a.mp4 --model-path")).arg(folder)).succeeds();
    sandbox.run("decode st --device cpu -o b.mp4").succeeds();
    assert!(sandbox.read("a.mp4") == sandbox.read("b.mp4"));
}

#[test]
fn a_nul_in_the_prompt_does_not_cut_the_description() {
    if !has_ffmpeg() {
        return;
    }
    let sandbox = Sandbox::new();
    sandbox.write("lines", r#"{"prompt": "before\u0000after", "output": "a.mp4"}"#);
    sandbox.generate("--batch lines").succeeds();
    let description = sandbox.tool("ffprobe", "-show_entries format_tags=description -of csv=p=0 a.mp4");
    assert_eq!(String::from_utf8(description).unwrap(), "before\u{fffd}after\n");
}
