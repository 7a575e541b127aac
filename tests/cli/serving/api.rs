//! What the server makes, and how it says so.

use super::{PHOTO, PROMPT, Part, fox, id_of};
use crate::checks::has_ffmpeg;
use crate::{Sandbox, loras, tensor, tensors};
use serde_json::{Value, json};
use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;

#[test]
fn each_video_is_that_of_the_same_request_on_the_command_line() {
    let sandbox = Sandbox::with_base();
    sandbox.write("wide.png", PHOTO);
    tensors::write(&sandbox.path("loras/sorted/style.safetensors"), &loras::comfy_lora(), &[]);
    let server = sandbox.serve("--model-path base --loras loras");
    assert_eq!(server.get("/v1/server").ok()["loras"], json!(["sorted/style.safetensors"]));
    sandbox.write("loras/bad.safetensors", "text");
    let refusal = server.post("/v1/videos", json!({ "prompt": "fox", "lora": "bad" })).json().to_string();
    assert!(refusal.contains("bad.safetensors") && !refusal.contains("loras/"), "{refusal}");
    // The weights stay from one job to the next, and so must not carry a LoRA over.
    let jobs = [
        (server.create(json!({ "prompt": "fox", "seed": 3 })), "--seed 3"),
        (
            server.create(json!({ "prompt": "fox", "lora": "sorted/style:0.5" })),
            "--lora loras/sorted/style.safetensors:0.5",
        ),
        (id_of(server.upload(&[PROMPT, ("input_reference", Some("../a photo.png"), PHOTO)])), "--image wide.png"),
        (
            id_of(server.upload(&[PROMPT, ("guide[-1]", Some("a.png"), PHOTO), ("passes", None, b"3")])),
            "--guide -1:wide.png --passes 3",
        ),
    ];
    for (id, flags) in jobs {
        assert!(
            sandbox.served_media(&server, &id) == sandbox.made_directly(&format!("--model-path base {flags}")),
            "{flags}"
        );
    }
}

#[test]
fn any_size_and_length_are_met_and_a_video_can_be_remixed_extended_edited_and_upscaled() {
    if !has_ffmpeg() {
        return;
    }
    let sandbox = Sandbox::with_upscaler();
    let server = sandbox.serve("");
    let assert_made = |id: &str, size: &str, frames: u32| {
        sandbox.write("served.mp4", server.download(id));
        let entries = "-select_streams v -show_entries stream=width,height,nb_frames -of csv=p=0:s=x served.mp4";
        assert_eq!(String::from_utf8(sandbox.tool("ffprobe", entries)).unwrap().trim(), format!("{size}x{frames}"));
        let video = server.get(&format!("/v1/videos/{id}")).ok();
        let seconds: f64 = video["seconds"].as_str().unwrap().parse().unwrap();
        assert!(video["size"] == size && (seconds * 24.0).round() == f64::from(frames), "{video}");
    };
    let first = server.create(json!({ "prompt": "fox", "size": "50x20", "seconds": "2", "passes": 1 }));
    assert_made(&first, "50x20", 48);
    let remix = server.post(&format!("/v1/videos/{first}/remix"), json!({ "prompt": "hare" })).ok();
    assert_eq!((&remix["remixed_from_video_id"], &remix["prompt"]), (&json!(first), &json!("hare")));
    let longer = id_of(server.post("/v1/videos/extensions", json!({ "video": { "id": first }, "seconds": "1" })));
    let edited = id_of(server.post("/v1/videos/edits", json!({ "video": { "id": first }, "redo": "0.5:1" })));
    let start = json!({ "video": { "id": first }, "redo": "0.5:1", "seconds": 1.25 });
    let start = id_of(server.post("/v1/videos/edits", start));
    let larger =
        id_of(server.post(&format!("/v1/videos/{first}/upscale"), json!({ "short_edge": 40, "timesteps": 500 })));
    // Each has its own copy of what it starts from.
    server.delete(&first).ok();
    assert_made(remix["id"].as_str().unwrap(), "50x20", 48);
    assert_made(&longer, "50x20", 72);
    assert_made(&edited, "50x20", 48);
    assert_made(&start, "50x20", 30);
    assert_made(&larger, "100x40", 48);
}

#[test]
fn a_request_takes_from_its_original_what_it_leaves_out() {
    let sandbox = Sandbox::with_upscaler();
    let server = sandbox.serve("");
    let plan = |path: &str, body| server.post(&format!("/v1/videos/{path}?plan=true"), body);
    let fields: [Part; 6] = [
        ("prompt", None, b"<Picture 1> runs"),
        ("image", Some("a.png"), PHOTO),
        ("size", None, b"32x64"),
        ("seconds", None, b"1"),
        ("passes", None, b"1"),
        ("full_every", None, b"2"),
    ];
    let first = id_of(server.upload(&fields));
    server.download(&first);
    let remix = format!("{first}/remix");
    assert_eq!(plan(&remix, json!({ "short_edge": 64 })).ok()["size"], "64x128");
    let has_picture = |plan: Value| !plan["warnings"].to_string().contains("Picture 1");
    assert!(has_picture(plan(&remix, json!({})).ok()) && !has_picture(plan(&remix, json!({ "image": [] })).ok()));
    plan(&format!("{first}/upscale"), json!({ "short_edge": 64, "passes": 2 })).refuses(400, "lose the picture");

    // The 24 frames that are shown have latents for 39. Each extension must get to frames of its own.
    let extend =
        |id: &str, seconds| server.post("/v1/videos/extensions", json!({ "video": { "id": id }, "seconds": seconds }));
    extend(&first, "0.5").refuses(400, "at least 0.667");
    let second = id_of(extend(&first, "1"));
    server.download(&second);
    let third = id_of(extend(&second, "1"));
    assert_eq!(server.wait_for(&third, |video| video["status"] == "completed")["seconds"], "3");
    let latents = sandbox.read(&format!("videos/h3run-queue/{third}/latents.safetensors"));
    assert_eq!(tensor(&latents, "latents").0[1], 22, "those are 73 frames");
    assert_eq!(plan(&format!("{second}/remix"), json!({ "seconds": 2 })).ok()["seconds"], "3");

    if has_ffmpeg() {
        let edit = server.post("/v1/videos/edits", json!({ "video": { "id": first }, "redo": "0:0.5" })).ok();
        assert!(
            edit["settings"]["image"] == json!(["a.png"]) && edit["settings"].get("full_every").is_none(),
            "{edit}"
        );
        let edited = sandbox.served_media(&server, edit["id"].as_str().unwrap());
        sandbox.write("a.png", PHOTO);
        sandbox.run(&format!("--source videos/{first}.mp4 --redo 0:0.5 --device cpu -o direct.mp4")).succeeds();
        assert!(edited == sandbox.media_of("direct.mp4") && edit["seed"] == 1);
    }
    std::fs::remove_file(sandbox.path(&format!("videos/{first}.mp4"))).unwrap();
    plan("edits", json!({ "video": { "id": first } })).refuses(404, "have been removed");
}

#[test]
fn the_old_part_of_an_extended_video_is_redone_with_its_own_prompt() {
    if !has_ffmpeg() {
        return;
    }
    let sandbox = Sandbox::new();
    let server = sandbox.serve("--width 32 --passes 1");
    let made = |path: &str, body: Value| {
        let video = server.post(&format!("/v1/videos{path}"), body).ok();
        let media = sandbox.served_media(&server, video["id"].as_str().unwrap());
        (video, media)
    };
    let (first, _) = made("", json!({ "prompt": "fox", "num_frames": 39 }));
    let (longer, _) = made("/extensions", json!({ "video": { "id": first["id"] }, "prompt": "owl", "seconds": 0.5 }));
    let redo =
        |prompt: Value| made("/edits", json!({ "video": { "id": longer["id"] }, "redo": "0:1", "prompt": prompt }));
    let (edited, media) = redo(Value::Null);
    assert!(media == redo("fox".into()).1 && media != redo("owl".into()).1);
    let next = server.post("/v1/videos/extensions", json!({ "video": { "id": edited["id"] }, "seconds": 0.5 })).ok();
    assert!(edited["prompt"] == "owl" && next["prompt"] == "owl", "{edited} {next}");
}

#[test]
fn the_list_has_pages_and_a_video_has_ranges_and_a_thumbnail() {
    let sandbox = Sandbox::new();
    let server = sandbox.serve("");
    let ids = server.post("/v1/videos", json!({ "prompt": "fox", "seeds": "4-6" })).ok()["ids"].clone();
    let [first, second, third] = [0, 1, 2].map(|index| ids[index].as_str().unwrap());
    let seeds_of = |query: &str| {
        let page = server.get(&format!("/v1/videos?{query}")).ok();
        let seeds = page["data"].as_array().unwrap().iter().map(|video| video["seed"].as_u64().unwrap());
        (Vec::from_iter(seeds), page["has_more"] == true)
    };
    assert_eq!(seeds_of("limit=2"), (vec![6, 5], true));
    assert_eq!(seeds_of(&format!("limit=2&after={second}")), (vec![4], false));
    assert_eq!(seeds_of(&format!("order=asc&after={first}")), (vec![5, 6], false));

    let (whole, content) = (server.download(third), format!("/v1/videos/{third}/content"));
    assert!(whole == sandbox.read(&format!("videos/{third}.mp4")));
    let part = server.send("GET", &content, &[("range", "bytes=4-99")], &[]);
    assert!(part.status == 206 && part.body == whole[4..100]);
    let thumbnail = image::load_from_memory(&server.get(&format!("{content}?variant=thumbnail")).body).unwrap();
    assert_eq!((thumbnail.width(), thumbnail.height()), (64, 32));
    server.get(&format!("{content}?variant=spritesheet")).refuses(400, "video, thumbnail or preview");

    assert_eq!(server.delete(third).ok()["deleted"], true);
    server.get(&content).refuses(404, "there is no video");
    assert_eq!((sandbox.list("videos").len(), sandbox.job_folders()), (3, 2));
    assert_eq!(server.get("/v1/models").ok()["data"][0]["id"], "minimax-h3");
    server.get("/v1/videos/%ff").refuses(404, "no such path");
    server.get("/v1/nothing").refuses(404, "no such path");
}

#[test]
fn a_plan_queues_nothing_and_events_tell_of_progress_and_previews() {
    let sandbox = Sandbox::new();
    let server = sandbox.serve("");
    let plan = server.post("/v1/videos?plan=true", json!({ "prompt": "<Picture 2> runs", "aspect": "9:16" })).ok();
    assert!(plan["size"] == "32x64" && plan["passes"] == 2 && plan["memory_bytes"].as_u64() > Some(0), "{plan}");
    assert!(plan["warnings"].to_string().contains("Picture 2") && plan["skeleton"].as_str().unwrap().contains("runs"));
    assert_eq!(sandbox.job_folders(), 0);

    let mut stream = TcpStream::connect(&server.address).unwrap();
    stream.set_read_timeout(Some(std::time::Duration::from_secs(120))).unwrap();
    write!(stream, "GET /v1/events HTTP/1.1\r\nhost: localhost\r\n\r\n").unwrap();
    let mut lines = BufReader::new(stream).lines().map(Result::unwrap);
    lines.find(|line| line.contains("ready")).unwrap();
    let id = server.keep_busy();
    let mut videos = lines.filter_map(|line| serde_json::from_str::<Value>(line.strip_prefix("data: ")?).ok());
    assert_eq!(videos.next().unwrap()["status"], "queued");
    let video = videos.find(|video| video["preview_pass"].is_u64() && video["passes"] == 400).unwrap();
    assert!(video["status"] == "in_progress" && video["seconds_left"].as_f64() > Some(0.0), "{video}");
    image::load_from_memory(&server.get(&format!("/v1/videos/{id}/content?variant=preview")).body).unwrap();
    server.get(&format!("/v1/videos/{id}/content")).refuses(409, "not completed");

    // Deleting cancels, and the next job runs.
    let next = server.create(fox());
    server.delete(&id).ok();
    assert!(videos.any(|data| data == json!({ "id": id })));
    server.download(&next);
    assert_eq!(sandbox.job_folders(), 1);
}

#[test]
fn cuda_jobs_with_other_presets_share_one_server() {
    let sandbox = Sandbox::new();
    if !sandbox.has_gpu() {
        return;
    }
    let (server, small) =
        (sandbox.serve("--device cuda --passes 1"), json!({ "prompt": "fox", "width": 32, "preset": "fast" }));
    server.download(&server.create(fox()));
    let directly = sandbox.made_directly("--device cuda --passes 1 --width 32 --preset fast");
    assert!(sandbox.served_media(&server, &server.create(small)) == directly);
}
