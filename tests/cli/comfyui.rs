//! `--like` and `info` on graphs that are shaped like ComfyUI's templates for H3.

use super::Sandbox;
use super::checks::has_ffmpeg;
use image::RgbImage;
use serde_json::{Value, json};

fn node(class: &str, inputs: Value) -> Value {
    json!({ "class_type": class, "inputs": inputs })
}

/// A text-to-video graph, in which one switch turns on a Turbo LoRA and its number of steps.
fn text_graph() -> Value {
    let switch = |off: &str, on: &str| {
        node("ComfySwitchNode", json!({ "switch": ["turbo", 0], "on_false": [off, 0], "on_true": [on, 0] }))
    };
    json!({
        "dit": node("UNETLoader", json!({ "unet_name": "dit.safetensors", "weight_dtype": "default" })),
        "clip": node("CLIPLoader", json!({ "clip_name": "qwen.safetensors", "type": "minimax" })),
        "vae": node("VAELoader", json!({ "vae_name": "video.safetensors" })),
        "avae": node("VAELoader", json!({ "vae_name": "audio.safetensors" })),
        "lora": node("LoraLoaderModelOnly", json!({
            "model": ["dit", 0], "lora_name": "h3\\turbo.safetensors", "strength_model": 0.8,
        })),
        "turbo": node("PrimitiveBoolean", json!({ "value": false })),
        "many": node("PrimitiveInt", json!({ "value": 20 })),
        "few": node("PrimitiveInt", json!({ "value": 8 })),
        "model": switch("dit", "lora"),
        "steps": switch("many", "few"),
        "size": node("ResolutionSelector", json!({ "aspect_ratio": "16:9 (Widescreen)", "megapixels": 0.4, "multiple": 32 })),
        "seconds": node("PrimitiveFloat", json!({ "value": 5.5 })),
        "frames": node("ComfyMathExpression", json!({
            "expression": "round(a * 24) + (5 - round(a * 24) % 17) % 17", "values.a": ["seconds", 0],
        })),
        "h3": node("MiniMaxH3ImageToVideo", json!({
            "clip": ["clip", 0], "vae": ["vae", 0], "prompt": "A fox's \"NaN\".",
            "width": ["size", 0], "height": ["size", 1], "length": ["frames", 1],
        })),
        "guider": node("BasicGuider", json!({ "model": ["model", 0], "conditioning": ["h3", 0] })),
        "sigmas": node("BasicScheduler", json!({
            "model": ["model", 0], "scheduler": "simple", "steps": ["steps", 0], "denoise": 1.0,
        })),
        "method": node("KSamplerSelect", json!({ "sampler_name": "res_multistep" })),
        "noise": node("RandomNoise", json!({ "noise_seed": u64::MAX - 2 })),
        "9:1": node("SamplerCustomAdvanced", json!({
            "noise": ["noise", 0], "guider": ["guider", 0], "sampler": ["method", 0], "sigmas": ["sigmas", 0],
            "latent_image": ["h3", 1],
        })),
        "picture": node("VAEDecode", json!({ "samples": ["9:1", 0], "vae": ["vae", 0] })),
        "sound": node("VAEDecodeAudio", json!({ "samples": ["9:1", 0], "vae": ["avae", 0] })),
        "video": node("CreateVideo", json!({ "images": ["picture", 0], "audio": ["sound", 0], "fps": 24 })),
        "save": node("SaveVideo", json!({ "video": ["video", 0] })),
        "unused": node("SomeOtherNode", json!({})),
    })
}

/// Lays out a ComfyUI in `ui`, with empty weights and two pictures.
fn with_comfyui() -> Sandbox {
    let sandbox = Sandbox::empty();
    for file in ["diffusion_models/dit", "text_encoders/qwen", "vae/video", "vae/audio", "loras/h3/turbo"] {
        let path = format!("ui/models/{file}.safetensors");
        std::fs::create_dir_all(sandbox.path(&path).parent().unwrap()).unwrap();
        sandbox.write(&path, "");
    }
    for folder in ["ui/input", "ui/output"] {
        std::fs::create_dir(sandbox.path(folder)).unwrap();
    }
    for name in ["a", "b"] {
        RgbImage::new(600, 1200).save(sandbox.path(&format!("ui/input/{name}.png"))).unwrap();
    }
    sandbox
}

/// The settings of a file in `ui/output`, with paths from `ui`, and the warnings.
fn read(sandbox: &Sandbox, name: &str) -> (Value, String) {
    let run = sandbox.run(&format!("info ui/output/{name} --format json")).succeeds();
    let home = format!("{}/", sandbox.path("ui").canonicalize().unwrap().display());
    (serde_json::from_str::<Value>(&run.stdout.replace(&home, "")).unwrap()["settings"].take(), run.stderr)
}

fn read_graph(sandbox: &Sandbox, graph: &Value) -> (Value, String) {
    sandbox.write("ui/output/graph.json", format!("\u{feff}{graph:#}").replace('\n', "\r\n"));
    read(sandbox, "graph.json")
}

fn text_request(changes: Value) -> Value {
    let mut request = json!({
        "prompt": "A fox's \"NaN\".", "seed": u64::MAX - 2, "width": 864, "height": 480, "num_frames": 141,
        "passes": 20, "sampler": "res_multistep", "video_shift": 12, "audio_shift": 3, "model_path": "models",
        "transformer": "models/diffusion_models/dit.safetensors", "text_encoder": "models/text_encoders/qwen.safetensors",
        "vae": "models/vae/video.safetensors", "audio_vae": "models/vae/audio.safetensors",
    });
    request.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    request
}

#[test]
fn the_text_keyframe_and_reference_graphs_give_the_requests_that_they_describe() {
    let (sandbox, mut graph) = (with_comfyui(), text_graph());
    assert_eq!(read_graph(&sandbox, &graph), (text_request(json!({})), String::new()));

    graph["a"] = node("LoadImage", json!({ "image": "a.png" }));
    graph["b"] = node("LoadImage", json!({ "image": "b.png [input]" }));
    let mut keyframes = graph.clone();
    keyframes["turbo"]["inputs"]["value"] = true.into();
    keyframes["shift"] =
        node("MiniMaxH3SigmaShift", json!({ "model": ["model", 0], "shift_video": 6.0, "shift_audio": 2.5 }));
    keyframes["guider"]["inputs"]["model"] = json!(["shift", 0]);
    keyframes["scaled"] =
        node("ImageScaleToTotalPixels", json!({ "image": ["a", 0], "megapixels": 0.5, "resolution_steps": 32 }));
    keyframes["size"] = node("GetImageSize", json!({ "image": ["scaled", 0] }));
    keyframes["h3"]["inputs"]["first_frame"] = json!(["a", 0]);
    keyframes["h3"]["inputs"]["last_frame"] = json!(["b", 0]);
    let expected = text_request(json!({
        "image": "input/a.png", "last_image": "input/b.png", "fit": "stretch", "width": 512, "height": 1024, "passes": 8,
        "lora": "models/loras/h3/turbo.safetensors:0.8", "video_shift": 6, "audio_shift": 2.5,
    }));
    assert_eq!(read_graph(&sandbox, &keyframes), (expected, String::new()));

    sandbox.write("ui/input/voice.wav", "");
    graph["voice"] = node("LoadAudio", json!({ "audio": "voice.wav" }));
    graph["h3"]["class_type"] = "MiniMaxH3ReferenceToVideo".into();
    for (name, source) in
        [("ref_images.ref_image_0", "b"), ("ref_images.ref_image_1", "a"), ("ref_audios.ref_audio_0", "voice")]
    {
        graph["h3"]["inputs"][name] = json!([source, 0]);
    }
    graph["guide"] = node("MiniMaxH3AddGuide", json!({ "positive": ["h3", 0], "image": ["a", 0], "frame_idx": -1 }));
    graph["guider"]["inputs"]["conditioning"] = json!(["guide", 0]);
    let expected = text_request(json!({
        "reference_image": ["input/b.png", "input/a.png"], "reference_audio": "input/voice.wav",
        "reference_image_short_edge": 448, "guide": "-1:input/a.png",
    }));
    assert_eq!(read_graph(&sandbox, &graph), (expected, String::new()));
}

#[test]
fn a_graph_is_read_from_a_png_and_from_an_mp4() {
    let sandbox = with_comfyui();
    let graph = text_graph().to_string().replacen(r#""class_type""#, r#""is_changed":[NaN],"class_type""#, 1);
    let mut encoder = png::Encoder::new(std::fs::File::create(sandbox.path("ui/output/a.png")).unwrap(), 1, 1);
    encoder.add_text_chunk("prompt".into(), graph.clone()).unwrap();
    encoder.write_header().unwrap().write_image_data(&[0]).unwrap();
    assert_eq!(read(&sandbox, "a.png").0, text_request(json!({})));
    if !has_ffmpeg() {
        return;
    }
    let in_comment = format!("comment={}", json!({ "prompt": graph }));
    for (tag, flags) in [(format!("prompt={graph}"), "-movflags use_metadata_tags"), (in_comment, "")] {
        let words = format!("-v error -y -f lavfi -i color=s=32x32:d=0.1 {flags} -metadata");
        let mut ffmpeg = sandbox.confined(std::process::Command::new("ffmpeg"), &words);
        assert!(ffmpeg.args([&tag, "ui/output/a.mp4"]).status().unwrap().success());
        assert_eq!(read(&sandbox, "a.mp4").0, text_request(json!({})));
    }
}

#[test]
fn each_node_that_cannot_be_followed_is_named() {
    let (sandbox, mut graph) = (with_comfyui(), text_graph());
    graph["cache"] = node("EasyCache", json!({ "model": ["model", 0] }));
    graph["guider"]["inputs"]["model"] = json!(["cache", 0]);
    graph["sharper"] = node("ImageSharpen", json!({ "image": ["picture", 0] }));
    graph["method"]["inputs"]["sampler_name"] = "er_sde".into();
    graph["sigmas"]["inputs"] = json!({ "scheduler": "beta", "steps": 6 });
    graph["seconds"]["inputs"]["value"] = json!(["frames", 0]);
    let (settings, said) = read_graph(&sandbox, &graph);
    for fragment in ["cache (EasyCache)", "sharper (ImageSharpen)", "\"er_sde\"", "\"beta\"", "give --num-frames"] {
        assert!(said.contains(fragment), "{fragment}: {said}");
    }
    assert!(!said.contains("unused") && !said.contains("LoraLoader"), "{said}");
    assert_eq!(settings["transformer"], "models/diffusion_models/dit.safetensors");
    assert_eq!(settings["timesteps"], "1000,834,667,500,334,167");

    for (text, fragment) in [(r#"{"nodes": []}"#, "Export (API)"), ("{}", "no sampler"), ("{", "no JSON object")] {
        sandbox.write("bad.json", text);
        sandbox.run("--like bad.json").fails(2, &["bad.json", fragment]);
    }
}

#[test]
fn a_graph_makes_the_video_of_its_flags_and_comfyuis_words_get_a_pointer() {
    let (sandbox, mut graph) = (Sandbox::new(), text_graph());
    graph["many"]["inputs"]["value"] = 2.into();
    graph["h3"]["inputs"]["prompt"] = "fox".into();
    sandbox.write("graph.json", graph.to_string());
    let flags = "--model-path model --device cpu --width 32 --height 32 --num-frames 22 --no-decode --save-latents";
    sandbox.run(&format!("--like graph.json {flags} a")).succeeds().says(&["other noise", "is not in --model-path"]);
    let own =
        format!("-p fox --seed {} --passes 2 --sampler res_multistep --video-shift 12 --audio-shift 3", u64::MAX - 2);
    sandbox.run(&format!("{own} {flags} b")).succeeds();
    assert!(sandbox.read("a") == sandbox.read("b"));

    for flag in ["--denoise 0.5", "--cfg 4", "--scheduler=beta"] {
        sandbox.run(&format!("-p fox {flag}")).fails(2, &["docs/comfyui.md"]);
    }
    for before in ["", "plan", "--seed 1"] {
        super::Run::of(sandbox.command(before).arg("A fox in the snow.")).fails(2, &["use -p"]);
    }
    sandbox.run("plna").fails(2, &["'plan'"]);
}
