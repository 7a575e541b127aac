//! Who may use the server, and how much of it.

use super::served::Served;
use super::{MULTIPART, PHOTO, PROMPT, fox, id_of, multipart};
use crate::Sandbox;
use crate::checks::has_ffmpeg;
use serde_json::json;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

impl Served {
    fn connect(&self) -> TcpStream {
        let stream = TcpStream::connect(&self.address).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        stream
    }

    /// Sends the start of a request, and returns all that comes back until the server hangs up.
    fn answer_to(&self, start: &[u8]) -> String {
        let (mut stream, mut answer) = (self.connect(), Vec::new());
        stream.write_all(start).unwrap();
        let ended = stream.read_to_end(&mut answer);
        assert!(ended.is_ok() || ended.is_err_and(|error| error.kind() == std::io::ErrorKind::ConnectionReset));
        String::from_utf8_lossy(&answer).into()
    }
}

#[test]
fn another_sites_page_cannot_use_it() {
    let sandbox = Sandbox::new();
    let server = sandbox.serve("");
    assert!(server.link.starts_with("http://127.0.0.1:") && !server.link.contains("token"));
    assert!(sandbox.run("serve --help").succeeds().stdout.contains("[default: 127.0.0.1:8300]"));
    let with = |path, header| server.send("GET", path, &[header], &[]);
    for host in ["localhost:1234", "[::1]:8300", "127.0.0.1"] {
        with("/v1/videos", ("host", host)).ok();
    }
    for host in ["other.example", "localhost.other.example", "192.0.2.1:8300"] {
        for path in ["/", "/v1/videos"] {
            with(path, ("host", host)).refuses(403, "--allow-host");
        }
    }
    let own_origin = format!("http://{}", server.address);
    with("/v1/videos", ("origin", &own_origin)).ok();
    for header in [
        ("origin", "http://other.example"),
        ("origin", "null"),
        ("origin", "http://127.0.0.1:1"),
        ("sec-fetch-site", "same-site"),
    ] {
        with("/v1/videos", header).refuses(403, "another site");
        server.send("POST", "/v1/videos", &[MULTIPART, header], &multipart(&[PROMPT])).refuses(403, "another site");
    }
    let page = server.get("/");
    assert!(
        page.status == 200
            && page.headers["content-security-policy"].to_str().unwrap().contains("frame-ancestors 'none'")
    );
    assert!(!page.headers.contains_key("access-control-allow-origin") && sandbox.job_folders() == 0);
}

#[test]
fn beyond_loopback_it_needs_a_token_that_only_its_owner_can_read() {
    let (sandbox, file) = (Sandbox::new(), "videos/h3run-queue/token");
    let mut tokens = Vec::new();
    for flags in ["--listen 0.0.0.0:0", "--allow-host spark.example"] {
        let server = sandbox.serve(flags);
        let token = server.link.split_once("/#token=").unwrap().1.to_string();
        assert_eq!(sandbox.read(file), format!("{token}\n").as_bytes());
        assert_eq!(sandbox.path(file).metadata().unwrap().permissions().mode() & 0o777, 0o600);
        for path in ["/v1/videos", "/v1/events", "/v1/server", "/v1/models", "/v1/videos/a/content"] {
            server.get(path).refuses(401, "token");
        }
        server.post("/v1/videos", fox()).refuses(401, "token");
        let with = |header| server.send("GET", "/v1/videos", &[header], &[]);
        let (wrong, bearer) = (format!("Bearer {}", &token[1..]), format!("Bearer {token}"));
        with(("authorization", &wrong)).refuses(401, "token");
        with(("authorization", &bearer)).ok();
        let session = server.send("POST", "/v1/session", &[("authorization", &bearer)], &[]);
        let (cookie, rules) = session.headers["set-cookie"].to_str().unwrap().split_once(';').unwrap();
        assert!(rules.contains("HttpOnly") && rules.contains("SameSite=Strict"));
        with(("cookie", cookie)).ok();
        assert!(!sandbox.holds("log", &token));
        tokens.push(token);
    }
    assert!(tokens[0] == tokens[1] && tokens[0].len() == 48);
}

#[test]
fn a_client_names_no_path_no_url_and_no_hub_id() {
    let sandbox = Sandbox::new();
    sandbox.write("wide.png", PHOTO);
    let server = sandbox.serve("");
    let with = |key: &str, value| server.post("/v1/videos", json!({ "prompt": "fox", key: value }));
    let (photo, url) = (sandbox.path("wide.png"), format!("http://{}/icon.svg", server.address));
    let keys = "image last_image input_reference reference_image reference_video reference_audio continue soundtrack source mask music";
    for key in keys.split(' ') {
        with(key, json!(photo)).refuses(400, "cannot name a path");
        with(key, json!({ "image_url": url })).refuses(400, "fetches nothing");
        with(key, json!({ "id": "../../wide.png" })).refuses(404, "there is no video");
    }
    with("guide", json!("0:wide.png")).refuses(400, "cannot name a path");
    with("input_reference", json!({ "file_id": "file-1" })).refuses(400, "upload the file");
    for key in [
        "output",
        "prompt_file",
        "model_path",
        "vae",
        "decoder",
        "upscaler",
        "like",
        "batch",
        "dump",
        "save_latents",
        "plan",
    ] {
        with(key, json!("wide.png")).refuses(400, "there is no key");
    }
    for lora in ["wide.png", "../model/vae/shard-0.safetensors", "owner/name/file.safetensors"] {
        with("lora", json!(lora)).refuses(400, "not in the list");
    }
    server.upload(&[PROMPT, ("lora", Some("a.safetensors"), PHOTO)]).refuses(400, "not in the list");
    server.upload(&[PROMPT, ("guide[0:wide.png]", Some("a.png"), PHOTO)]).refuses(400, "takes no file in this form");
    server.get("/v1/videos/..%2Ftoken/content").refuses(404, "there is no video");
    assert_eq!(sandbox.job_folders(), 0);

    // An upload stays in its job's folder, whatever its name.
    let id = id_of(server.upload(&[PROMPT, ("image", Some("../../../../<b>a.png"), PHOTO)]));
    assert_eq!(sandbox.list(&format!("videos/h3run-queue/{id}/inputs/0")), ["_b_a.png"]);
}

#[test]
fn an_upload_cannot_be_a_playlist_of_the_servers_files() {
    if !has_ffmpeg() {
        return;
    }
    let sandbox = Sandbox::new();
    sandbox.tool("ffmpeg", "-f lavfi -i sine=d=2 private.ts");
    let server = sandbox.serve("");
    let hls = format!(
        "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXT-X-MEDIA-SEQUENCE:0\n#EXTINF:2,\n{}\n#EXT-X-ENDLIST\n",
        sandbox.path("private.ts").display()
    );
    for (name, text) in [("a.m3u8", &hls[..]), ("a.wav", "ffconcat version 1.0\nfile private.ts\n")] {
        server
            .upload(&[PROMPT, ("soundtrack", Some(name), text.as_bytes())])
            .refuses(400, &format!("{name}: it is a playlist"));
    }
    server.download(&id_of(server.upload(&[PROMPT, ("soundtrack", Some("a.ts"), &sandbox.read("private.ts"))])));
}

#[test]
fn uploads_and_the_queue_have_limits_and_a_bad_job_is_refused_when_it_is_submitted() {
    let sandbox = Sandbox::new();
    let server = sandbox.serve("--upload-size 20KiB --upload-total 30KiB --queue-length 3 --memory 600MiB");
    let padded = |kib: usize| [PHOTO, &vec![0; (kib << 10) - PHOTO.len()]].concat();
    let with_photo = |kib| server.upload(&[PROMPT, ("image", Some("a.png"), &padded(kib))]);
    with_photo(21).refuses(413, "--upload-size");
    server.upload(&[("guide[0]", Some("a.png"), &b"1"[..]); 33]).refuses(413, "at most 32 files");
    server.upload(&[PROMPT; 201]).refuses(413, "at most 200 fields");
    let first = id_of(with_photo(20));
    with_photo(20).refuses(413, "--upload-total");
    server.download(&first);
    server.delete(&first).ok();
    server.download(&id_of(with_photo(20)));
    // These are refused by their stated length, with no byte of the body read.
    for content_type in [MULTIPART.1, "application/json"] {
        let head = format!(
            "POST /v1/videos HTTP/1.1\r\nhost: localhost\r\ncontent-type: {content_type}\r\ncontent-length: 9000000000\r\n\r\n"
        );
        assert!(server.answer_to(head.as_bytes()).starts_with("HTTP/1.1 413"));
    }

    let with = |key: &str, value| server.post("/v1/videos", json!({ "prompt": "fox", key: value }));
    with("size", json!("1920x1080")).refuses(400, "not enough memory");
    with("size", json!("101x50")).refuses(400, "even numbers");
    with("seconds", json!("NaN")).refuses(400, "give a number");
    with("negative_prompt", json!("blur")).refuses(400, "without guidance");
    with("seeds", json!("1-4")).refuses(429, "--queue-length");
    server.post("/v1/videos", json!({})).refuses(400, "prompt");
    server.post("/v1/videos", json!([1])).refuses(400, "not a JSON object");
    server.upload(&[PROMPT, ("image", Some("notes.png"), b"text")]).refuses(400, "notes.png");
    server.send("POST", "/v1/videos", &[("content-type", "text/plain")], b"{}").refuses(415, "Content-Type");

    server.keep_busy();
    with("seeds", json!("1-2")).ok();
    server.post("/v1/videos", fox()).refuses(429, "the queue has 3");
    assert_eq!(sandbox.job_folders(), 4);
}

/// A client that is not told would send its next request into the closed connection.
#[test]
fn a_reply_that_leaves_a_body_unread_says_that_the_connection_closes() {
    let sandbox = Sandbox::new();
    let server = sandbox.serve("");
    for (start, status) in [
        ("POST /v1/videos HTTP/1.1\r\ncontent-type: text/plain", 415),
        ("POST /v1/videos HTTP/1.1\r\norigin: null", 403),
        ("POST /v1/nothing HTTP/1.1", 404),
        ("PUT /v1/videos HTTP/1.1", 405),
        ("POST /v1/session HTTP/1.1", 204),
    ] {
        for length in ["content-length: 2", "transfer-encoding: chunked"] {
            let answer = server.answer_to(format!("{start}\r\nhost: localhost\r\n{length}\r\n\r\n").as_bytes());
            let has_status = answer.starts_with(&format!("HTTP/1.1 {status}"));
            assert!(has_status && answer.contains("connection: close"), "{answer}");
        }
    }
    assert!(!server.get("/v1/videos").headers.contains_key("connection"), "polling keeps its connection");
}

/// Most clients read the reply only once they have sent everything, and these uploads outgrow a socket's buffers.
#[test]
fn a_client_that_is_still_sending_gets_its_refusal() {
    let sandbox = Sandbox::new();
    let server = sandbox.serve("--upload-size 20KiB");
    let body = multipart(&[PROMPT, ("image", Some("a.png"), &vec![0; 64 << 20])]);
    server.send("POST", "/v1/videos", &[MULTIPART], &body).refuses(413, "--upload-size");
    server.send("POST", "/v1/videos", &[MULTIPART, ("origin", "null")], &body).refuses(403, "another site");
    assert_eq!(sandbox.job_folders(), 0);
}

#[test]
fn a_client_that_stalls_is_dropped_and_too_many_are_turned_away() {
    let sandbox = Sandbox::new();
    let server = sandbox.serve("--client-timeout 2");
    for start in ["", "GET /v1/videos HTTP/1.1\r\nhost: loc"] {
        assert!(!server.answer_to(start.as_bytes()).contains("200"));
    }
    let (head, body) = (
        format!("POST /v1/videos HTTP/1.1\r\nhost: localhost\r\ncontent-type: {}\r\n", MULTIPART.1),
        multipart(&[("image", Some("a.png"), PHOTO)]),
    );
    let start = [format!("{head}content-length: {}\r\n\r\n", body.len()).as_bytes(), &body[..body.len() / 2]].concat();
    let answer = server.answer_to(&start);
    assert!(
        answer.starts_with("HTTP/1.1 408") && answer.contains("too slowly") && sandbox.job_folders() == 0,
        "{answer}"
    );
    drop(server);

    let server = sandbox.serve("");
    let _idle = Vec::from_iter((0..256).map(|_| server.connect()));
    assert!(server.answer_to(b"").starts_with("HTTP/1.1 503"));
}

#[test]
fn a_server_that_could_make_nothing_does_not_start() {
    let sandbox = Sandbox::new();
    let (server, small) = (sandbox.serve(""), "serve --model-path model --device cpu --short-edge 32");
    let refused = |flags: &str, fragments: &[&str]| sandbox.run(&format!("{small} {flags}")).fails(2, fragments);
    refused(&format!("--listen {} -o other", server.address), &["--listen", "give another"]);
    refused("--listen 127.0.0.1:0 -o videos", &["another server is using it"]);
    for (flags, fragment) in [
        ("--film a", "no use for it"),
        ("--dump a", "no use for it"),
        ("--vae a", "a: it is missing"),
        ("--loras a", "no such folder"),
    ] {
        refused(&format!("--listen 127.0.0.1:0 -o other {flags}"), &[fragment]);
    }
}
