//! Starting from pictures, clips and sounds. `src/footage` tests each form of file.

use super::checks::has_ffmpeg;
use super::{Run, SMALL, Sandbox};
use image::codecs::png::PngEncoder;
use image::{ImageEncoder, Rgb, RgbImage, RgbaImage, imageops};
use serde_json::Value;
use std::os::unix::fs::PermissionsExt;

const RUN: &str = "--model-path model --prompt fox --device cpu --short-edge 32 --num-frames 22 --steps 2";

fn photo(width: u32, height: u32) -> RgbImage {
    RgbImage::from_fn(width, height, |x, y| Rgb([(5 * x) as u8, (7 * y) as u8, (x * y) as u8]))
}

/// With `photo.png`, and the clip and the sound of the golden files.
fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    photo(30, 60).save(sandbox.path("photo.png")).unwrap();
    sandbox.write("clip.mov", include_bytes!("../golden/inputs/clip.mov"));
    sandbox.write("voice.wav", include_bytes!("../golden/inputs/voice.wav"));
    sandbox
}

fn dump(sandbox: &Sandbox, flags: &str) -> Vec<u8> {
    sandbox.run(&format!("{RUN} {flags} --dump dump")).succeeds();
    sandbox.read("dump")
}

/// Each stage's name, and the bytes that it read.
fn stages(sandbox: &Sandbox, flags: &str) -> Vec<(String, u64)> {
    sandbox.run(&format!("{RUN} {flags} --report report.json")).succeeds();
    let report: Value = serde_json::from_slice(&sandbox.read("report.json")).unwrap();
    let stage = |stage: &Value| (stage["name"].as_str().unwrap().into(), stage["read_bytes"].as_u64().unwrap());
    report["stages"].as_array().unwrap().iter().map(stage).collect()
}

fn names(stages: Vec<(String, u64)>) -> String {
    Vec::from_iter(stages.into_iter().map(|stage| stage.0)).join(" ")
}

#[test]
fn a_photo_rotated_by_exif_gives_the_same_video_as_the_upright_one() {
    let sandbox = sandbox();
    let mut file = Vec::new();
    let mut encoder = PngEncoder::new(&mut file);
    // One entry: orientation 6, which is to be turned clockwise.
    encoder.set_exif_metadata(b"II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0\x06\0\0\0\0\0\0\0".to_vec()).unwrap();
    encoder.write_image(&imageops::rotate270(&photo(30, 60)), 60, 30, image::ExtendedColorType::Rgb8).unwrap();
    sandbox.write("-phone:1.JPG", file);

    let upright = dump(&sandbox, "--image photo.png");
    assert_eq!(super::tensor(&upright, "video").0, [22, 64, 32, 3], "the canvas follows the picture");
    assert!(dump(&sandbox, "--image -phone:1.JPG") == upright);
    assert!(dump(&sandbox, "--last-image photo.png") != upright);
}

#[test]
fn both_encoders_see_a_transparent_picture_over_white() {
    let sandbox = sandbox();
    let mut flat = photo(30, 60);
    let see_through = RgbaImage::from_fn(30, 60, |x, y| {
        let [red, green, blue] = flat[(x, y)].0;
        image::Rgba([red, green, blue, if x < 9 { 0 } else { 255 }])
    });
    see_through.save(sandbox.path("alpha.png")).unwrap();
    imageops::replace(&mut flat, &RgbImage::from_pixel(9, 60, Rgb([255; 3])), 0, 0);
    flat.save(sandbox.path("flat.png")).unwrap();
    assert!(dump(&sandbox, "--image alpha.png") == dump(&sandbox, "--image flat.png"));
    sandbox.run(&format!("plan {RUN} --image alpha.png")).succeeds().says(&["alpha.png has transparent pixels"]);
}

#[test]
fn a_keyframe_is_cropped_to_a_canvas_that_was_chosen() {
    let sandbox = sandbox();
    photo(36, 32).save(sandbox.path("near.png")).unwrap();
    for (flags, said) in [
        ("--image photo.png --width 32 --height 32", "is cropped"),
        ("--last-image photo.png --aspect 1:1", "is cropped"),
        ("--image photo.png --width 32 --height 32 --fit stretch", "stretched by 100 % to 32x32; --fit crop"),
        ("--image near.png --width 32 --height 32", "is cropped"),
        ("--image near.png", "stretched by 12 %"),
        ("--image near.png --width 32 --height 32 --fit follow", "stretched by 12 %"),
    ] {
        sandbox.run(&format!("plan {RUN} {flags}")).succeeds().says(&[said]);
    }

    photo(32, 64).save(sandbox.path("tall.png")).unwrap();
    imageops::crop_imm(&photo(32, 64), 0, 16, 32, 32).to_image().save(sandbox.path("middle.png")).unwrap();
    assert!(dump(&sandbox, "--image tall.png --width 32 --height 32") == dump(&sandbox, "--image middle.png"));
    assert!(sandbox.holds("outputs/h3run-0001.mp4", r#""fit":"auto""#));
    assert!(sandbox.holds("outputs/h3run-0002.mp4", r#""fit":"follow""#));
}

#[test]
fn a_heic_photo_is_a_keyframe_and_a_missing_decoder_is_named() {
    if !has_ffmpeg() {
        return;
    }
    let sandbox = sandbox();
    sandbox.write("photo.heic", include_bytes!("../golden/photos/tiled.heic"));
    assert_eq!(super::tensor(&dump(&sandbox, "--image photo.heic"), "video").0, [22, 32, 64, 3]);

    let with_path = || Run::of(sandbox.command(&format!("{RUN} --image photo.heic")).env("PATH", sandbox.path("")));
    with_path().fails(2, &["photo.heic", "install ffmpeg"]);
    sandbox.write("ffmpeg", "#!/bin/sh\necho 'Decoder (codec hevc) not found for input stream #0:0' >&2\nexit 1\n");
    std::fs::set_permissions(sandbox.path("ffmpeg"), std::fs::Permissions::from_mode(0o755)).unwrap();
    with_path().fails(2, &["photo.heic", "no decoder", "HEIC needs HEVC"]);
}

#[test]
fn only_the_stages_and_weights_that_the_inputs_need_are_used() {
    let sandbox = sandbox();
    let text_only = stages(&sandbox, "");
    let rest = "denoise video_decode audio_decode";
    assert_eq!(names(text_only.clone()), format!("text modulation {rest}"));
    assert_eq!(
        names(stages(&sandbox, "--last-image photo.png")),
        format!("vision text modulation video_encode {rest}")
    );

    // With every tensor and setting of the encoders gone, a text-only run reads the same.
    for index in
        ["text_encoder/model", "vae/diffusion_pytorch_model"].map(|stem| format!("model/{stem}.safetensors.index.json"))
    {
        let mut listed: Value = serde_json::from_slice(&sandbox.read(&index)).unwrap();
        listed["weight_map"]
            .as_object_mut()
            .unwrap()
            .retain(|name, _| !name.contains("visual.") && !name.starts_with("encoder."));
        sandbox.write(&index, listed.to_string());
    }
    let config = String::from_utf8(sandbox.read("model/text_encoder/config.json")).unwrap();
    sandbox.write("model/text_encoder/config.json", config.replace("vision_config", "unused"));
    std::fs::remove_dir_all(sandbox.path("model/transformer_ref")).unwrap();
    assert_eq!(stages(&sandbox, ""), text_only);
    sandbox.run(&format!("{RUN} --image photo.png")).fails(2, &["text_encoder/config.json", "vision_config"]);
    sandbox
        .run(&format!("{RUN} --reference-image photo.png"))
        .fails(2, &["no transformer_ref/config.json", "--transformer"]);
}

#[test]
fn references_use_their_own_dit_in_the_order_given() {
    if !has_ffmpeg() {
        return;
    }
    let sandbox = sandbox();
    std::fs::remove_dir_all(sandbox.path("model/transformer")).unwrap();
    let image = "--reference-image photo.png --reference-image-short-edge 32";
    assert!(!names(stages(&sandbox, image)).contains("audio_encode"));
    assert!(names(stages(&sandbox, "--reference-video clip.mov")).contains("video_encode audio_encode"));
    let [first, last] =
        [format!("--reference-audio voice.wav {image}"), format!("{image} --reference-audio voice.wav")];
    assert!(dump(&sandbox, &first) != dump(&sandbox, &last));
}

#[test]
fn h3s_limits_and_bad_inputs_are_refused_by_name() {
    let sandbox = sandbox();
    photo(90, 20).save(sandbox.path("strip.png")).unwrap();
    sandbox.write("text.png", "not a picture");
    sandbox.write("half.png", &sandbox.read("photo.png")[..200]);
    let times = |kind: &str, count| format!("--reference-{kind} any ").repeat(count);
    for (flags, fragments) in [
        (times("image", 10), ["--reference-image", "at most 9"]),
        (times("video", 4), ["--reference-video", "at most 3"]),
        (times("image", 1) + &times("audio", 4), ["--reference-audio", "at most 3"]),
        (times("image", 9) + &times("video", 3) + &times("audio", 1), ["13 references", "at most 12"]),
        (times("audio", 2), ["--reference-audio", "cannot stand alone"]),
        (times("image", 1) + "--last-image photo.png", ["keyframes", "not both"]),
        ("--image strip.png".into(), ["strip.png", "give --height and --width"]),
        ("--reference-image strip.png".into(), ["strip.png", "1:4 to 4:1"]),
        ("--image nowhere.png".into(), ["nowhere.png", ""]),
        ("--image text.png".into(), ["text.png", "PNG"]),
        ("--image half.png".into(), ["half.png", ""]),
    ] {
        sandbox.run(&format!("{RUN} {flags}")).fails(2, &fragments);
    }
    assert_eq!(sandbox.list("outputs"), [""; 0]);
    sandbox.run(&format!("plan --model-path model {SMALL} --image strip.png")).succeeds();

    let without_ffmpeg = Run::of(sandbox.command(&format!("{RUN} --reference-video clip.mov")).env("PATH", ""));
    assert!(without_ffmpeg.status != Some(0) && without_ffmpeg.stderr.contains("ffmpeg"), "{without_ffmpeg:?}");
}
