//! A running `h3run serve`, and a client for it.

use serde_json::Value;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

/// Dropping it kills the server.
pub struct Served {
    pub child: Child,
    /// The link that the server has printed.
    pub link: String,
    /// Its address on loopback.
    pub address: String,
    agent: ureq::Agent,
}

pub struct Reply {
    pub status: u16,
    pub headers: ureq::http::HeaderMap,
    pub body: Vec<u8>,
}

impl Reply {
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap()
    }

    #[track_caller]
    pub fn ok(&self) -> Value {
        assert_eq!(self.status, 200, "{}", String::from_utf8_lossy(&self.body));
        self.json()
    }
}

impl Served {
    /// Starts the server, and waits until it listens.
    pub fn start(command: &mut Command) -> Self {
        let (mut child, mut line) = (command.stdout(Stdio::piped()).spawn().unwrap(), String::new());
        BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        let link = line.trim().strip_prefix("Serving at ").expect("the server has not started").to_string();
        let address = format!("127.0.0.1:{}", url::Url::parse(&link).unwrap().port().unwrap());
        let config = ureq::Agent::config_builder().http_status_as_error(false).proxy(None);
        let config = config.max_idle_connections(64).max_idle_connections_per_host(64);
        Self { child, link, address, agent: config.timeout_global(Some(Duration::from_secs(120))).build().into() }
    }

    pub fn send(&self, method: &str, path: &str, headers: &[(&str, &str)], body: &[u8]) -> Reply {
        let mut request = ureq::http::Request::builder().method(method).uri(format!("http://{}{path}", self.address));
        for (name, value) in headers {
            request = request.header(*name, *value);
        }
        let (head, mut body) = self.agent.run(request.body(body).unwrap()).unwrap().into_parts();
        Reply { status: head.status.as_u16(), headers: head.headers, body: body.read_to_vec().unwrap() }
    }

    pub fn get(&self, path: &str) -> Reply {
        self.send("GET", path, &[], &[])
    }

    pub fn post(&self, path: &str, body: Value) -> Reply {
        self.send("POST", path, &[("content-type", "application/json")], body.to_string().as_bytes())
    }

    /// Queues a job, and returns its id.
    #[track_caller]
    pub fn create(&self, body: Value) -> String {
        self.post("/v1/videos", body).ok()["id"].as_str().unwrap().into()
    }

    /// Polls a video until `is_done` says so, and returns it.
    #[track_caller]
    pub fn wait_for(&self, id: &str, is_done: impl Fn(&Value) -> bool) -> Value {
        let began = Instant::now();
        loop {
            let video = self.get(&format!("/v1/videos/{id}")).ok();
            if is_done(&video) {
                return video;
            }
            assert!(video["completed_at"].is_null() && began.elapsed() < Duration::from_secs(300), "{video}");
            std::thread::sleep(Duration::from_millis(5));
        }
    }

    /// Waits for a video, and downloads it.
    #[track_caller]
    pub fn download(&self, id: &str) -> Vec<u8> {
        self.wait_for(id, |video| video["status"] == "completed");
        let reply = self.get(&format!("/v1/videos/{id}/content"));
        assert_eq!((reply.status, reply.headers["content-type"].to_str().unwrap()), (200, "video/mp4"));
        reply.body
    }

    /// A figure of the server's process, such as `VmRSS` of `status` in KiB, or `rchar` of `io` in bytes.
    pub fn figure(&self, file: &str, name: &str) -> u64 {
        let text = std::fs::read_to_string(format!("/proc/{}/{file}", self.child.id())).unwrap();
        let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).unwrap();
        value.split_whitespace().next().unwrap().parse().unwrap()
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
