//! Comparing takes and making one again: the keys and the forms of a batch, drawn seeds, the sheet, and `info`.

use super::checks::has_ffmpeg;
use super::{Run, SMALL, Sandbox, paths, tensor};
use image::{Rgb, RgbImage};
use std::process::Command;

fn latents_of(sandbox: &Sandbox, file: &str) -> Vec<f32> {
    tensor(&sandbox.read(file), "latents").1
}

fn photo(sandbox: &Sandbox, file: &str, level: u8) {
    std::fs::create_dir_all(sandbox.path(file).parent().unwrap()).unwrap();
    RgbImage::from_pixel(32, 32, Rgb([level; 3])).save(sandbox.path(file)).unwrap();
}

/// Writes `style.safetensors`, a LoRA of rank 1 for the tiny model.
fn write_lora(sandbox: &Sandbox) {
    let config = sandbox.report("model/transformer/config.json");
    let size = |key: &str| config[key].as_u64().unwrap() as usize;
    let shapes =
        [("A", [1, size("hidden_size")]), ("B", [size("num_attention_heads") * size("attention_head_dim"), 1])];
    let values = vec![0.3_f32; shapes[0].1[1].max(shapes[1].1[0])];
    let tensors = shapes.map(|(factor, shape)| {
        let bytes = bytemuck::cast_slice(&values[..shape[0] * shape[1]]);
        let view = safetensors::tensor::TensorView::new(safetensors::Dtype::F32, shape.into(), bytes).unwrap();
        (format!("transformer_blocks.0.attn.to_v.lora_{factor}.weight"), view)
    });
    sandbox.write("style.safetensors", safetensors::serialize(tensors, None).unwrap());
}

#[test]
fn lines_with_their_own_loras_presets_seeds_and_quality_equal_the_commands_alone() {
    let sandbox = Sandbox::new();
    write_lora(&sandbox);
    let lines = [
        r#"{"seeds": [1, 2]}"#,
        r#"{"lora": [], "preset": "fast", "quality": "low", "seed": 1}"#,
        r#"{"lora": "style.safetensors:0.5", "seed": 1}"#,
    ];
    sandbox.write("lines", lines.join("\n"));
    let batch = "--batch lines --lora style.safetensors -o {take}.mp4";
    sandbox.generate(batch).succeeds().says(&["Next come the lines with --preset fast --quality low"]);
    for (take, flags) in [
        (2, "--lora style.safetensors --seed 2"),
        (3, "--preset fast --quality low --seed 1"),
        (4, "--lora style.safetensors:0.5 --seed 1"),
    ] {
        sandbox.generate(&format!("{flags} -o alone.mp4")).succeeds();
        assert!(sandbox.read("alone.mp4") == sandbox.read(&format!("{take}.mp4")), "{flags}");
    }
    assert!(sandbox.media_of("1.mp4") != sandbox.media_of("4.mp4"));
    assert_eq!(sandbox.generate(batch).succeeds().stderr.matches("an earlier run of this batch made").count(), 4);

    for (second, flags, fragments) in [
        (r#"{"lora": "gone.safetensors"}"#, "", ["line 2", "gone.safetensors"]),
        (r#"{"quality": "low"}"#, "-o same.mp4", ["line 2", "names the same file"]),
        (r#"{"quality": "low"}"#, "--report report", ["--report", "split the batch"]),
        (r#"{"quality": "low"}"#, "--num-gpus 2 --rank 0", ["--num-gpus", "split the batch"]),
    ] {
        sandbox.write("lines", format!("{{}}\n{second}"));
        sandbox.generate(&format!("--batch lines {flags}")).fails(2, &fragments);
    }
    assert!(sandbox.list("outputs").is_empty());
}

#[test]
fn a_batch_may_be_plain_prompts_and_its_paths_may_begin_with_a_tilde() {
    let sandbox = Sandbox::new();
    photo(&sandbox, "home/a.png", 9);
    sandbox.write("prompts.txt", "\u{feff}# Foxes\r\n\r\n[Shot 1] A fox. \r\n{\"image\": \"~/a.png\"}\r\n");
    let words = format!("--model-path model -p hen {SMALL} --batch prompts.txt --no-decode --save-latents {{line}}.st");
    Run::of(sandbox.command(&words).env("HOME", sandbox.path("home"))).succeeds();
    assert_eq!(sandbox.json("info 3.st")["settings"]["prompt"], "[Shot 1] A fox.");
    assert_eq!(sandbox.json("info 4.st")["settings"]["image"], "a.png");
    sandbox.write("prompts.txt", "A fox.\n\"prompt\": \"A hen.\"}");
    sandbox.generate("--batch prompts.txt").fails(2, &["line 2", "JSON object"]);
}

#[test]
fn a_folder_of_photos_makes_a_take_of_each() {
    let sandbox = Sandbox::new();
    photo(&sandbox, "photos/{seed}.png", 9);
    photo(&sandbox, "photos/b.JPG", 200);
    for other in ["photos/._b.JPG", "photos/notes.txt"] {
        sandbox.write(other, "no picture");
    }
    sandbox.generate("--image photos --no-decode --save-latents out/{image}.st").succeeds();
    assert_eq!(sandbox.list("out"), ["b.st", "h3run-manifest.json", "{seed}.st"]);
    sandbox.generate("--image photos/b.JPG --no-decode --save-latents alone").succeeds();
    assert!(latents_of(&sandbox, "alone") == latents_of(&sandbox, "out/b.st"));
    for (flags, fragments) in [
        ("-o {name}.mp4", ["does not know {name}", "{image}"]),
        ("-o {image}.mp4", ["{image}", "add --image"]),
        ("--image out", ["out", "no PNG"]),
        ("--image photos --sheet photos/{seed}.png", ["--sheet", "would also replace"]),
    ] {
        sandbox.generate(flags).fails(2, &fragments);
    }
}

#[test]
fn drawn_seeds_are_shared_by_the_lines_and_last_until_the_command_succeeds() {
    let sandbox = Sandbox::new();
    let flags = "--batch lines --seeds random:3 --keep-going --no-decode --save-latents out/{line}-{seed}";
    let seeds_of = |line: &str| {
        Vec::from_iter(sandbox.list("out").iter().filter_map(|name| name.strip_prefix(line).map(String::from)))
    };
    sandbox.write("lines", "{}\n{\"quality\": \"low\"}\n{\"steps\": 0}");
    assert_eq!(sandbox.generate(flags).status, Some(2));
    assert!(seeds_of("1-").len() == 3 && seeds_of("1-") == seeds_of("2-"));
    sandbox.write("lines", "{}\n{\"quality\": \"low\"}");
    sandbox.generate(flags).succeeds();
    assert_eq!([seeds_of("1-").len(), seeds_of("2-").len()], [3, 3]);
    sandbox.generate(flags).succeeds();
    assert_eq!(seeds_of("1-").len(), 6);
    sandbox.generate("--seeds random").fails(2, &["random:8"]);
}

#[test]
fn a_sheet_has_a_label_and_the_frames_of_each_take() {
    let sandbox = Sandbox::new();
    let words = format!("--model-path model -p fox {SMALL} --seeds 1,2 -o {{seed}}.mp4 --sheet sheet.png");
    Run::of(sandbox.command(&words).env("PATH", "")).fails(2, &["--sheet", "install ffmpeg"]);
    if !has_ffmpeg() {
        return;
    }
    sandbox.run(&words).succeeds().says(&["Also written: --sheet sheet.png"]);
    let sheet = image::open(sandbox.path("sheet.png")).unwrap().into_rgb8();
    let part =
        |top: u32, [width, height]: [u32; 2]| image::imageops::crop_imm(&sheet, 8, top, width, height).to_image();
    let row_height = sheet.height() / 2;
    assert!(part(0, [300, 26]) != part(row_height, [300, 26]), "the titles differ");
    for (row, video) in [(0, "1.mp4"), (1, "2.mp4")] {
        let words = format!("-i {video} -frames:v 1 -vf format=rgb24,scale=144:144:flags=lanczos -f rawvideo -");
        let levels = |bytes: Vec<u8>| Vec::from_iter(bytes.into_iter().map(f32::from));
        let shown = levels(part(row * row_height + 52, [144, 144]).into_raw());
        super::checks::assert_close(video, &shown, &levels(sandbox.tool("ffmpeg", &words)), 0.1);
    }
}

#[test]
fn the_command_that_info_prints_makes_the_same_file() {
    let sandbox = Sandbox::new();
    photo(&sandbox, "it's.png", 9);
    let prompt = "-A fox's \"$(touch made)\" `touch made`\nEND";
    sandbox.write("prompt", prompt);
    sandbox
        .write("film", "{\"image\": \"it's.png\"}\n{\"cut\": true, \"prompt\": \"END\", \"guide\": \"-1:it's.png\"}");
    for (flags, file) in [("--image it's.png --seed 3", "a.mp4"), ("--film film", "b.mp4")] {
        sandbox.run(&format!("--model-path model --prompt-file prompt {SMALL} {flags} -o {file}")).succeeds();
        let command = sandbox.run(&format!("info {file}")).succeeds().stdout;
        let script = format!("h3run() {{ \"$0\" \"$@\" --device cpu -o again.mp4; }}\n{command}");
        Run::of(sandbox.confined(Command::new("sh"), "-ec").arg(script).arg(paths::h3run())).succeeds();
        assert!(sandbox.media_of("again.mp4") == sandbox.media_of(file) && !sandbox.path("made").exists(), "{command}");
    }
    assert_eq!(sandbox.json("info a.mp4")["settings"]["prompt"], prompt);
    assert_eq!(sandbox.json("info b.mp4")["shots"][1]["cut"], true);
    sandbox.run("info it's.png").fails(2, &["it's.png", "no graph"]);
}

#[test]
fn like_finds_files_that_were_outside_the_working_folder() {
    let (sandbox, elsewhere) = (Sandbox::empty(), Sandbox::new());
    photo(&elsewhere, "a.png", 9);
    let up = format!("../{}", elsewhere.0.path().file_name().unwrap().display());
    let model = elsewhere.path("model");
    sandbox.run(&format!("-p fox {SMALL} --image {up}/a.png --model-path {} -o a.mp4", model.display())).succeeds();
    sandbox.run("--like a.mp4 --device cpu -o b.mp4").succeeds();
    assert!(sandbox.media_of("a.mp4") == sandbox.media_of("b.mp4") && !sandbox.holds("a.mp4", &up[3..]));
}

#[test]
fn a_plan_gives_the_time_of_the_whole_batch() {
    let sandbox = Sandbox::empty();
    sandbox.write("lines", "{\"seeds\": \"1-3\"}\n{\"quality\": \"low\", \"seeds\": \"1-2\"}");
    let plan = sandbox.json("plan -p fox --batch lines --device cuda --passes 8 --memory 9GiB");
    let ratio = plan["batch"]["estimated_seconds"].as_f64().unwrap() / plan["estimate"]["seconds"].as_f64().unwrap();
    assert!(plan["batch"]["takes"] == 5 && (4.5..5.1).contains(&ratio), "{ratio}");
}
