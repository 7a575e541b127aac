//! Edits that leave the rest of their source alone.

use super::checks::{assert_close, has_ffmpeg};
use super::edits::run;
use super::{Sandbox, tensor};
use image::{GrayImage, Luma};

const NOISE: &str = "-f lavfi -i anoisesrc=r=48000:a=0.3:seed=1,lowpass=3000";
const FRAME_BYTES: usize = 42 * 34 * 3;

/// Writes a lossless clip of 42x34 with sound. `filter` follows the picture's source.
fn write_clip(sandbox: &Sandbox, name: &str, rate: &str, seconds: f64, filter: &str) {
    let picture = format!("-f lavfi -i testsrc2=s=42x34:r={rate}:d={seconds},format=rgb24{filter}");
    sandbox.tool("ffmpeg", &format!("-y {picture} {NOISE} -t {seconds} -vsync vfr -c:v png -c:a pcm_f32le {name}"));
}

fn frames_of(sandbox: &Sandbox, input: &str) -> Vec<Vec<u8>> {
    let bytes = sandbox.tool("ffmpeg", &format!("-i {input} -vsync passthrough -pix_fmt rgb24 -f rawvideo -"));
    bytes.chunks(FRAME_BYTES).map(<[u8]>::to_vec).collect()
}

/// The left channel, at the file's own rate.
fn sound_of(sandbox: &Sandbox, file: &str) -> Vec<f32> {
    bytemuck::pod_collect_to_vec(&sandbox.tool("ffmpeg", &format!("-i {file} -af pan=mono|c0=c0 -f f32le -")))
}

fn times_of(sandbox: &Sandbox, file: &str) -> Vec<f64> {
    let listed =
        sandbox.tool("ffprobe", &format!("-select_streams v -show_entries packet=pts_time -of csv=p=0 {file}"));
    String::from_utf8(listed).unwrap().lines().map(|line| line.parse().unwrap()).collect()
}

fn changed<T: PartialEq>(old: &[T], new: &[T]) -> Vec<usize> {
    assert_eq!(old.len(), new.len());
    (0..old.len()).filter(|&index| old[index] != new[index]).collect()
}

/// Edits `clip.mov` into `out.mp4`. Returns the indices of the frames and of the samples that differ from the source's.
fn edit(sandbox: &Sandbox, flags: &str) -> [Vec<usize>; 2] {
    run(sandbox, &format!("--source clip.mov --passes 1 {flags} --save-frames frames -o out.mp4 --report report"));
    let [old, new] = ["clip.mov", "frames/sound.wav"].map(|file| sound_of(sandbox, file));
    let samples = old.len().min(new.len());
    [
        changed(&frames_of(sandbox, "clip.mov"), &frames_of(sandbox, "frames/frame-%06d.png")),
        changed(&old[..samples], &new[..samples]),
    ]
}

fn shots_sampled(sandbox: &Sandbox) -> usize {
    sandbox.report("report")["pass_seconds"].as_array().unwrap().len()
}

#[test]
fn a_redo_keeps_the_frames_the_times_and_the_sound_of_its_source_at_any_rate() {
    if !has_ffmpeg() {
        return;
    }
    let sandbox = Sandbox::new();
    let uneven = r",select=not(between(n\,5\,9))*mod(n+1\,7)";
    for (rate, filter) in [("24000/1001", ""), ("25", ""), ("30", ""), ("60", ""), ("30", uneven)] {
        write_clip(&sandbox, "clip.mov", rate, 0.9, filter);
        let [frames, samples] = edit(&sandbox, "--redo 0.41:0.71");
        let (times, new_times) = (times_of(&sandbox, "clip.mov"), times_of(&sandbox, "out.mp4"));
        assert!(
            times.len() == new_times.len() && times.iter().zip(new_times).all(|(old, new)| (old - new).abs() < 1e-4)
        );
        assert_eq!(
            frames,
            Vec::from_iter((0..times.len()).filter(|&frame| (0.41..0.71).contains(&times[frame]))),
            "{rate}"
        );
        assert_eq!([samples[0], samples[samples.len() - 1]], [19_681, 34_078], "{rate}");
        // Noise that is late by one sample would be 30 % off.
        let [old, new] = ["clip.mov", "out.mp4"].map(|file| sound_of(&sandbox, file));
        assert_close(rate, &new[36_000..41_000], &old[36_000..41_000], 0.1);
    }
    assert_eq!(
        sandbox.tool("ffprobe", "-select_streams v -show_entries stream=width,height -of csv=p=0 out.mp4"),
        b"42,34\n"
    );
}

#[test]
fn distant_ranges_get_a_window_each_and_near_ones_share_one() {
    if !has_ffmpeg() {
        return;
    }
    let sandbox = Sandbox::new();
    write_clip(&sandbox, "clip.mov", "30", 30.0, "");
    let flags = "--redo 25:25.5 --redo 28: --keep video";
    let [frames, samples] = edit(&sandbox, flags);
    assert!(frames.is_empty() && shots_sampled(&sandbox) == 2);
    assert!(samples.iter().all(|sample| (1_200_000..1_224_000).contains(sample) || *sample >= 1_344_000));
    assert!(samples.len() > 119_000, "{}", samples.len());

    let [frames, samples] = edit(&sandbox, "--redo 25:25.5 --redo 26:26.1 --keep audio");
    assert_eq!(frames, Vec::from_iter((750..765).chain(780..783)));
    assert!(samples.is_empty() && shots_sampled(&sandbox) == 1);
}

#[test]
fn a_window_is_the_same_shot_as_that_part_of_the_clip_alone() {
    if !has_ffmpeg() {
        return;
    }
    let sandbox = Sandbox::new();
    write_clip(&sandbox, "clip.mov", "24", 12.0, "");
    GrayImage::new(32, 32).save(sandbox.path("guide.png")).unwrap();
    let flags = "--passes 1 --width 32 --height 32 --no-decode --save-latents";
    run(&sandbox, &format!("--source clip.mov --redo 6.5:7.5 --guide 160:guide.png {flags} a"));
    // The window is frames 102 to 226.
    let trims = "-vf trim=start_frame=102:end_frame=226,setpts=PTS-STARTPTS -af atrim=4.25,asetpts=PTS-STARTPTS";
    sandbox.tool("ffmpeg", &format!("-i clip.mov {trims} -c:v png -c:a pcm_f32le part.mov"));
    run(&sandbox, &format!("--source part.mov --redo 2.25:3.25 --guide 58:guide.png {flags} b"));
    for name in ["latents", "audio_latents"] {
        assert_close(name, &tensor(&sandbox.read("a"), name).1, &tensor(&sandbox.read("b"), name).1, 0.02);
    }
}

#[test]
fn a_long_clip_is_restyled_window_by_window() {
    if !has_ffmpeg() {
        return;
    }
    let sandbox = Sandbox::new();
    write_clip(&sandbox, "clip.mov", "25", 7.2, "");
    let [frames, samples] = edit(&sandbox, "--strength 0.5 --keep audio");
    assert!(frames.len() == 180 && samples.is_empty() && shots_sampled(&sandbox) == 2);
}

#[test]
fn a_mask_leaves_every_pixel_outside_it_even_if_it_moves_and_like_makes_the_edit_again() {
    if !has_ffmpeg() {
        return;
    }
    let sandbox = Sandbox::new();
    write_clip(&sandbox, "clip.mov", "30", 0.9, "");
    let is_marked = |frame: usize, x: usize, y: usize| (frame..frame + 10).contains(&x) && (4..20).contains(&y);
    for frame in 0..27 {
        let mask = GrayImage::from_fn(42, 34, |x, y| Luma([255 * u8::from(is_marked(frame, x as usize, y as usize))]));
        mask.save(sandbox.path(&format!("mask-{frame}.png"))).unwrap();
    }
    sandbox.tool("ffmpeg", "-framerate 30 -i mask-%d.png -c:v png mask.mov");
    for (mask, moves) in [("mask-0.png", false), ("mask.mov", true)] {
        edit(&sandbox, &format!("--mask {mask} --keep audio"));
        let [old, new] = ["clip.mov", "frames/frame-%06d.png"].map(|input| frames_of(&sandbox, input));
        for (frame, (old, new)) in old.iter().zip(new).enumerate() {
            let pixels = changed(old.as_chunks::<3>().0, new.as_chunks().0);
            let is_inside = |pixel: &usize| is_marked(if moves { frame } else { 0 }, pixel % 42, pixel / 42);
            assert!(pixels.len() > 150 && pixels.iter().all(is_inside), "{mask}, frame {frame}");
        }
    }
    sandbox.run("--like out.mp4 --device cpu -o again.mp4").succeeds();
    assert!(sandbox.media_of("again.mp4") == sandbox.media_of("out.mp4"));
}

#[test]
fn long_latents_are_redone_in_a_window_and_keep_all_else() {
    let sandbox = Sandbox::new();
    run(&sandbox, "--width 32 --height 32 --num-frames 379 --passes 1 --no-decode --save-latents old");
    run(&sandbox, "--source old --redo 10:11 --seed 1 --no-decode --save-latents new").says(&["124 frames"]);
    for (name, step, count, expected) in [("latents", 4, 112, 71..78), ("audio_latents", 1, 632, 400..440)] {
        let [old, new] = ["old", "new"].map(|file| tensor(&sandbox.read(file), name).1);
        let times =
            std::collections::BTreeSet::from_iter(changed(&old, &new).into_iter().map(|index| index / step % count));
        assert!(times.iter().copied().eq(expected), "{name}: {times:?}");
    }
}

#[test]
fn a_source_that_h3run_made_gives_its_prompt_and_settings() {
    let sandbox = Sandbox::new();
    sandbox.generate("--sampler renoise --seed 5 --preset fast --no-decode --save-latents old").succeeds();
    sandbox
        .run("--source old --redo 0:0.5 --device cpu --no-decode --save-latents new")
        .succeeds()
        .says(&["From old:"]);
    sandbox.write("lines", r#"{"source": "old", "redo": "0:0.5"}"#);
    sandbox.run("--batch lines --device cpu --no-decode --save-latents line").succeeds();
    assert!(sandbox.read("line") == sandbox.read("new"));
    let settings = sandbox.json("info new")["settings"].take();
    assert!(settings["prompt"] == "fox" && settings["sampler"] == "renoise" && settings["model_path"] == "model");
    assert!(settings["seed"] == 0 && settings["preset"].is_null(), "{settings}");
    sandbox.run("--source old --redo 0:0.5 --device cpu -p hen --passes 2 --no-decode --save-latents new").succeeds();
    let settings = sandbox.json("info new")["settings"].take();
    assert!(settings["prompt"] == "hen" && settings["passes"] == 2 && settings["steps"].is_null(), "{settings}");
}

#[test]
fn a_second_of_ten_minutes_costs_about_one_shot() {
    if !has_ffmpeg() {
        return;
    }
    let sandbox = Sandbox::empty();
    sandbox.tool("ffmpeg", "-f lavfi -i color=s=1344x768:r=24:d=1 -preset ultrafast second.mp4");
    let figures = |flags: &str| {
        let plan = sandbox.json(&format!("plan --device cuda --memory 8GiB {flags}"));
        [&plan["estimate"]["seconds"], &plan["smallest_budget_bytes"], &plan["allowance_bytes"]]
            .map(|figure| figure.as_f64().unwrap())
    };
    let [one_minute, ten_minutes] = [59, 599].map(|loops| {
        sandbox.tool("ffmpeg", &format!("-y -stream_loop {loops} -i second.mp4 -c copy long.mp4"));
        figures("--source long.mp4 --redo 50:51")
    });
    let shot = figures("");
    assert!(ten_minutes[0] < 2.0 * shot[0] && ten_minutes[1] < 2.0 * shot[1], "{ten_minutes:?} {shot:?}");
    assert_eq!(one_minute[1..], ten_minutes[1..]);
}

impl Sandbox {
    /// The length of the prompt that an edit would take. That tells prompts of different lengths apart.
    #[track_caller]
    pub fn planned_tokens(&self, flags: &str) -> String {
        let plan = self.json(&format!("plan {flags} --device cpu"));
        plan["request"].as_str().unwrap().split(", ").find(|part| part.ends_with("tokens")).unwrap().to_string()
    }
}

#[test]
fn an_edit_takes_the_prompt_of_the_part_that_it_redoes() {
    if !has_ffmpeg() {
        return;
    }
    let (sandbox, small) = (Sandbox::new(), "--model-path model --device cpu --width 32 --height 32 --passes 1");
    let [fox, owl, elk] = ["fox", "owl,owl", "elk,elk,elk"];
    let make = |flags: &str| _ = sandbox.run(&format!("{small} {flags}")).succeeds();
    make(&format!("--prompt {fox} --num-frames 39 -o old.mp4 --save-latents old.st"));
    make(&format!("--prompt {owl} --num-frames 56 --continue old.st -o joined.mp4 --save-latents joined.st"));
    // These latents hold only the new shot, since it follows a clip.
    make(&format!("--prompt {elk} --num-frames 56 --continue joined.mp4 -o longer.mp4 --save-latents last.st"));
    let line = |prompt, frames| format!(r#"{{"prompt": "{prompt}", "num_frames": {frames}"#);
    sandbox.write("film", format!("{}}}\n{}, \"cut\": true}}", line(owl, 56), line(elk, 56)));
    make("--continue old.st --film film -o film.mp4 --save-latents scene.st");
    let scenes = Vec::from_iter(sandbox.list("").into_iter().filter(|name| name.starts_with("scene")));
    sandbox.run(&format!("decode {} --device cpu -o decoded.mp4", scenes[1])).succeeds();

    // A new prompt stays with the shot that it has redone, and the other shots keep theirs.
    make(&format!("--prompt {elk} --source joined.st --redo 1.7: -o edited.mp4"));

    let tokens = [fox, owl, elk].map(|prompt| sandbox.planned_tokens(&format!("--model-path model --prompt {prompt}")));
    assert!(tokens[0] != tokens[1] && tokens[1] != tokens[2] && tokens[0] != tokens[2], "{tokens:?}");
    for (source, range, prompt) in [
        ("joined.mp4", "0:1", 0),
        ("joined.st", "0:1", 0),
        ("joined.st", "1.7:", 1),
        ("longer.mp4", "0:1", 0),
        ("longer.mp4", "1.7:2.2", 1),
        ("longer.mp4", "2.4:", 2),
        ("last.st", "0:1", 2),
        ("film.mp4", "0:1", 0),
        (&scenes[0], "1.7:", 1),
        (&scenes[1], "0:1", 2),
        ("decoded.mp4", "0:1", 2),
        ("edited.mp4", "0:1", 0),
        ("edited.mp4", "1.7:", 2),
        ("joined.st", "0:1 --seconds 2", 0),
    ] {
        let planned = sandbox.planned_tokens(&format!("--source {source} --redo {range}"));
        assert_eq!(planned, tokens[prompt], "{source} {range}");
    }
    sandbox.run("--source joined.st --strength 0.5 --short-edge 64").fails(2, &["different prompts", "--prompt"]);
}

#[test]
fn the_references_of_a_continuation_stay_with_its_shot_through_edits() {
    if !has_ffmpeg() {
        return;
    }
    let (sandbox, small) = (Sandbox::new(), "--model-path model --device cpu --width 32 --height 32 --passes 1");
    sandbox.write("a.png", include_bytes!("../golden/inputs/wide.png"));
    let owl = "--prompt owl --reference-image a.png --reference-image-short-edge 64";
    sandbox.run(&format!("{small} --prompt fox --num-frames 39 -o old.mp4")).succeeds();
    sandbox.run(&format!("{small} {owl} --num-frames 56 --continue old.mp4 -o joined.mp4")).succeeds();
    sandbox.run("--source joined.mp4 --redo 0:1 --device cpu -o edited.mp4").succeeds();
    for (range, flags) in [("0:1", "--prompt fox"), ("1.7:", owl)] {
        let edit = format!("--source edited.mp4 --redo {range}");
        assert_eq!(sandbox.planned_tokens(&edit), sandbox.planned_tokens(&format!("{edit} {flags}")), "{range}");
    }
}

#[test]
fn latents_without_metadata_pass_no_prompt_on() {
    let (sandbox, small) = (Sandbox::new(), "--model-path model --device cpu --width 32 --height 32 --passes 1");
    let private = "--prompt secret --num-frames 39 --no-metadata --no-decode --save-latents old.st";
    sandbox.run(&format!("{small} {private}")).succeeds();
    sandbox.run(&format!("{small} --prompt owl --num-frames 56 --continue old.st -o joined.mp4")).succeeds();
    assert!(sandbox.holds("joined.mp4", "owl") && !sandbox.holds("joined.mp4", "secret"));
    sandbox.run("--source old.st --strength 0.5 --device cpu").fails(2, &["there is no prompt"]);
}
