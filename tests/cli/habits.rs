//! Saved defaults, small habits, prompt help, and the ways out.

use super::checks::{assert_close, has_ffmpeg};
use super::{Run, SMALL, Sandbox, tensor, tensors};
use std::fs::File;

impl Sandbox {
    pub fn write_config(&self, text: &str) {
        std::fs::create_dir_all(self.path("config/h3run")).unwrap();
        self.write("config/h3run/config.toml", text);
    }

    fn request(&self, words: &str) -> String {
        self.json(&format!("plan --device cuda --passes 1 --memory 90GiB {words}"))["request"].as_str().unwrap().into()
    }
}

#[test]
fn saved_defaults_give_way_to_flags_and_the_run_says_what_it_took() {
    let sandbox = Sandbox::new();
    let text =
        "model_path = '~/model'\ndevice = 'cpu'\nshort-edge = 32\nseconds = 0.9\nsteps = 2\nseed = 5\nquiet = false\n";
    sandbox.write_config(&format!("\u{feff}{}", text.replace('\n', "\r\n")));
    let run = |flags: &str| Run::of(sandbox.command(flags).env("HOME", sandbox.path(""))).succeeds();
    let said =
        run("-p fox -o a.mp4 --passes 2 --dump saved").says(&["config.toml: ", "--short-edge 32", "--seed 5"]).stderr;
    assert!(!said.contains("--steps"), "{said}");
    let typed = "-p fox --model-path model --device cpu --short-edge 32 --num-frames 22 --passes 2";
    assert!(!run(&format!("{typed} --seed 5 --no-config --dump typed")).stderr.contains("config.toml"));
    assert!(sandbox.read("saved") == sandbox.read("typed"));
    assert!(run("plan --seeds 1,2").stdout.contains("22 frames"));
    run("decode saved");

    for (text, cause) in [
        ("colour = 'red'", r#"no key "colour""#),
        ("steps = 'many'", "--steps"),
        ("steps = ", "line 1"),
        ("quiet = 1", "true or false"),
        ("version = 2", "upgrade"),
        ("version = '1'", "without quotes"),
        ("preset = 'quick'", "exact, fast, faster, draft"),
        ("negative_prompt = 'blur'", "without guidance"),
    ] {
        sandbox.write_config(text);
        sandbox.run(typed).fails(2, &["config.toml", cause]);
    }
}

#[test]
fn a_repeated_flag_overrides_the_earlier_one() {
    let sandbox = Sandbox::empty();
    assert!(sandbox.request("--short-edge 480 --short-edge 64 --passes 3").contains("128x64"));
    let passes = |lists: &str| sandbox.run(&format!("plan --device cuda --memory 9GiB {lists}")).succeeds().stdout;
    assert!(passes("--timesteps 999,500 --timesteps 900,600,300").contains("3 DiT passes"));
    assert!(passes("--timesteps 999,500 --timesteps 400,300").contains("4 DiT passes"));
}

#[test]
fn a_lora_is_found_by_name_in_comfyuis_folder_and_its_steps_are_passes() {
    let sandbox = Sandbox::empty();
    assert!(
        std::process::Command::new("cp")
            .arg("-r")
            .arg(tensors::model())
            .arg(sandbox.path("m"))
            .status()
            .unwrap()
            .success()
    );
    let name = "minimax_h3_fl2v_turbo_8step_v1.0";
    for folder in ["fast", "old"] {
        std::fs::create_dir_all(sandbox.path(&format!("m/loras/{folder}"))).unwrap();
    }
    tensors::write(&sandbox.path(&format!("m/loras/fast/{name}.safetensors")), &super::loras::comfy_lora(), &[]);
    let plan = |flags: &str| sandbox.run(&format!("plan --model-path m --device cpu --short-edge 32 {flags}"));
    plan(&format!("--lora {name}:0.5 --steps 8")).succeeds().says(&["at strength 0.5", "--steps 8 is 7 DiT passes"]);
    assert!(!plan(&format!("--lora {name}.safetensors --passes 7")).succeeds().stderr.contains("--steps"));
    sandbox.write(&format!("m/loras/old/{name}.safetensors"), "");
    plan(&format!("--lora {name}")).fails(2, &["loras/fast", "loras/old"]);
    plan(&format!("--lora fast/{name}")).succeeds();
    plan("--lora nowhere").fails(2, &["nowhere"]);
}

#[test]
fn ratios_sizes_seeds_and_foreign_flags() {
    let sandbox = Sandbox::new();
    for (flags, canvas) in [("9:16", "768x1344"), ("1:1 --short-edge 480", "480x480"), ("2 --width 640", "640x320")] {
        assert!(sandbox.request(&format!("--aspect {flags}")).starts_with(canvas), "{flags}");
    }
    for (flags, cause) in [
        ("--aspect 1:9", "1:4 to 4:1"),
        ("--aspect 1:1", "--aspect: --width and --height"),
        ("--width 1280 --height 720", "the nearest are --height 704 or 736"),
        ("--negative-prompt blur", "without guidance"),
        ("--seeds 4-1", "rising ranges"),
        ("--seeds 0-99999999999999", "at most 1000"),
        ("--output -", "standard output"),
        ("--preview p.jpg", ".png"),
    ] {
        sandbox.generate(flags).fails(2, &[cause]);
    }
    let seed = |said: String| said.split_once("Seed: ").unwrap().1.lines().next().unwrap().to_owned();
    let [first, second] =
        ["a", "b"].map(|file| seed(sandbox.generate(&format!("--seed random --dump {file}")).succeeds().stderr));
    sandbox.generate(&format!("--seed {second} --dump c")).succeeds();
    assert!(first != second && sandbox.read("b") == sandbox.read("c"));
}

#[test]
fn a_dash_reads_standard_input() {
    let sandbox = Sandbox::new();
    sandbox.write("prompt", "fox\n");
    sandbox.write("lines", r#"{"prompt": "fox", "image": "wide.png"}"#);
    sandbox.write("wide.png", include_bytes!("../golden/inputs/wide.png"));
    let piped = |file: &str, flags: &str| {
        let mut command = sandbox.command(&format!("--model-path model {SMALL} --dump dump {flags}"));
        Run::of(command.stdin(File::open(sandbox.path(file)).unwrap()))
    };
    sandbox.generate("--image wide.png --dump expected").succeeds();
    for (file, flags) in [
        ("prompt", "--prompt-file - --image wide.png"),
        ("prompt", "-p - --image wide.png"),
        ("wide.png", "-p fox --image -"),
        ("lines", "--batch -"),
    ] {
        piped(file, flags).succeeds();
        assert!(sandbox.read("dump") == sandbox.read("expected"), "{flags}");
    }
    piped("prompt", "-p fox --image -").fails(2, &["standard input: "]);
    piped("prompt", "--prompt-file - --image -").fails(2, &["already reads standard input"]);
}

#[test]
fn an_interrupted_run_says_which_command_goes_on() {
    let sandbox = Sandbox::new();
    let flags = "--model-path model --prompt fox --device cpu --short-edge 64 --num-frames 39 --passes 60 --output out";
    sandbox.stop(&format!("{flags} --fresh"), "INT").says(&["without --fresh, this command goes on"]);
    sandbox.stop(flags, "INT").says(&["Resuming", "the same command goes on"]);
}

#[test]
fn prompt_prints_a_skeleton_and_slips_are_warned_of_but_never_refused() {
    let sandbox = Sandbox::new();
    sandbox.write("wide.png", include_bytes!("../golden/inputs/wide.png"));
    let plain = sandbox.run("prompt -p Rain.").succeeds().stdout;
    assert!(plain.starts_with("integrated_multimodal_description:") && plain.contains("Rain."), "{plain}");
    let referring = sandbox.run("prompt --reference-image wide.png").succeeds().stdout;
    assert!(referring.contains("subject_definitions:") && referring.contains("<Picture 1>"), "{referring}");

    sandbox.write("slips", "[Shot 1] <Picture 2> says <d>[English] Hi. [Shot 2] At 00:09.000, night falls.");
    let said = sandbox.run(&format!("--model-path model {SMALL} --prompt-file slips")).succeeds().stderr;
    for slip in ["<Picture 2>", "</d>", "00:09.000"] {
        assert!(said.lines().any(|line| line.starts_with("warning: ") && line.contains(slip)), "{slip}: {said}");
    }
}

#[test]
fn saved_frames_are_the_decoded_ones_and_quality_changes_only_the_mp4() {
    let sandbox = Sandbox::new();
    for quality in ["low", "high"] {
        sandbox.generate(&format!("--quality {quality} -o {quality}.mp4 --save-frames f --dump dump")).succeeds();
    }
    assert!(sandbox.read("low.mp4").len() < sandbox.read("high.mp4").len());
    let names = sandbox.list("f");
    assert_eq!((names.len(), &names[0][..], &names[22][..]), (23, "frame-000000.png", "sound.wav"));
    let frames = names[..22].iter().flat_map(|name| image::open(sandbox.path("f").join(name)).unwrap().into_bytes());
    assert!(Vec::from_iter(frames.map(f32::from)) == tensor(&sandbox.read("dump"), "video").1);
    let [index, media] =
        [b"moov", b"mdat"].map(|kind| sandbox.read("high.mp4").windows(4).position(|word| word == kind));
    assert!(index.is_some() && index < media);
    if has_ffmpeg() {
        assert_close(
            "sound",
            &sandbox.sound_of("f/sound.wav"),
            &tensor(&sandbox.read("dump"), "audio").1[..29_334],
            0.0,
        );
    }
    sandbox.generate("--save-frames model").fails(2, &["--save-frames model", "something else"]);
    sandbox.generate("--save-frames f -o f/a.mp4").fails(2, &["--save-frames f", "of their own"]);
}

#[test]
fn help_begins_with_the_common_flags() {
    let help = Sandbox::empty().run("--help").succeeds().stdout;
    let common = help.split_once("Common flags:").unwrap();
    assert!(!common.0.contains("--seed") && common.1.trim_start().starts_with("-p, --prompt"), "{help}");
    assert!(
        ["--output", "--model-path", "--image", "--preset"]
            .iter()
            .all(|flag| common.1.find(flag) < common.1.find("--guide"))
    );
}
