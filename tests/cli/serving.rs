//! `h3run serve`, through HTTP. The tests with OpenAI's SDK and with a browser are in `tests/clients`.

mod api;
mod guards;
mod queue;
#[path = "../common/served.rs"]
mod served;

use super::{Sandbox, with_defaults};
use serde_json::{Value, json};
use served::{Reply, Served};
use std::process::Command;

/// The defaults of the servers here, which the command line is given too.
const SMALL: &str = "--model-path model --device cpu --short-edge 32 --num-frames 22 --passes 2";

impl Sandbox {
    fn server_command(&self, words: &str) -> Command {
        let words = with_defaults(words, &format!("--listen 127.0.0.1:0 -o videos {SMALL}"));
        let mut command = self.command(&format!("serve {words}"));
        command.stderr(std::fs::File::options().create(true).append(true).open(self.path("log")).unwrap());
        command
    }

    fn serve(&self, words: &str) -> Served {
        Served::start(&mut self.server_command(words))
    }

    /// The video that the command line makes, with the servers' defaults.
    fn made_directly(&self, words: &str) -> Vec<u8> {
        self.run(&with_defaults(words, &format!("--prompt fox -o direct.mp4 {SMALL}"))).succeeds();
        self.media_of("direct.mp4")
    }

    /// A video's encoded frames and sound, once the server has made it.
    #[track_caller]
    fn served_media(&self, server: &Served, id: &str) -> Vec<u8> {
        self.write("served.mp4", server.download(id));
        self.media_of("served.mp4")
    }

    fn job_folders(&self) -> usize {
        self.list("videos/h3run-queue").iter().filter(|name| name.starts_with("video_")).count()
    }
}

impl Reply {
    /// With an error in OpenAI's shape, whose message holds `fragment`.
    #[track_caller]
    fn refuses(&self, status: u16, fragment: &str) {
        let error = &self.json()["error"];
        assert!(
            self.status == status && error["message"].as_str().unwrap().contains(fragment),
            "{} {error}",
            self.status
        );
        assert!(error["type"].is_string() && error["code"].is_string() && error.get("param").is_some(), "{error}");
    }
}

/// A field of a form: its key, the name of its file if it is one, and its contents.
type Part<'a> = (&'a str, Option<&'a str>, &'a [u8]);

const PROMPT: Part = ("prompt", None, b"fox");
const PHOTO: &[u8] = include_bytes!("../golden/inputs/wide.png");
const MULTIPART: (&str, &str) = ("content-type", "multipart/form-data; boundary=edge-of-a-part");

fn multipart(parts: &[Part]) -> Vec<u8> {
    let mut body = Vec::new();
    for (key, name, bytes) in parts {
        let name = name.map_or(String::new(), |name| format!("; filename=\"{name}\""));
        body.extend(
            format!("--edge-of-a-part\r\nContent-Disposition: form-data; name=\"{key}\"{name}\r\n\r\n").bytes(),
        );
        body.extend([bytes, &b"\r\n"[..]].concat());
    }
    [body, b"--edge-of-a-part--\r\n".into()].concat()
}

impl Served {
    fn upload(&self, parts: &[Part]) -> Reply {
        self.send("POST", "/v1/videos", &[MULTIPART], &multipart(parts))
    }

    fn delete(&self, id: &str) -> Reply {
        self.send("DELETE", &format!("/v1/videos/{id}"), &[], &[])
    }

    /// Starts a job that runs for minutes, and waits until it is under way.
    fn keep_busy(&self) -> String {
        let id = self.create(json!({ "prompt": "fox", "short_edge": 128, "num_frames": 124, "passes": 400 }));
        self.wait_for(&id, |video| video["passes_done"].as_u64() > Some(0));
        id
    }
}

#[track_caller]
fn id_of(reply: Reply) -> String {
    reply.ok()["id"].as_str().unwrap().into()
}

fn fox() -> Value {
    json!({ "prompt": "fox" })
}
