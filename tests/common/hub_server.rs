//! A mock Hub on loopback that serves folders as repositories, and records the requests it gets.
//!
//! As on the real Hub, a `.safetensors` file redirects to another origin and has its hash and size on the redirect,
//! and any other file redirects to a relative address.

#![allow(dead_code)] // Each test crate uses a different part.

use std::collections::{HashMap, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::{fs, thread};

use serde_json::json;

/// A repository's first commit. `main` and `refs/pr/1` point to its latest.
pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    /// Percent-decoded, without the query.
    pub path: String,
    pub to_storage_host: bool,
    pub authorization: Option<String>,
    pub range_start: Option<usize>,
}

/// What goes wrong with one transfer of a file's contents.
#[derive(Clone, Copy)]
pub enum Fault {
    CutAfterBytes(usize),
    /// Keeps the connection open and silent.
    StallAfterBytes(usize),
    FlipLastByte,
    AddAByte,
    Status(u16),
}

#[derive(Default)]
pub struct Behaviour {
    /// Gates the repository behind this token.
    pub required_token: Option<String>,
    pub ignores_range: bool,
    /// Each transfer takes one from the front.
    pub faults: VecDeque<Fault>,
    /// ETags by file. The rest get 40 hex digits, as files kept in git do, since std has no SHA-256.
    pub etags: HashMap<String, String>,
    /// Headers whose values are replaced in every response that has them. Names are in lower case.
    pub header_overrides: HashMap<&'static str, String>,
    pub claimed_commit: Option<String>,
    /// Answers as a real mirror does: with no redirects, no error codes, and 403 for a repository that it lacks.
    pub is_mirror: bool,
    pub lists_no_files: bool,
    /// Replies to requests with these methods have no Content-Length.
    pub methods_without_length: Vec<&'static str>,
    /// Every request that has a token gets 401.
    pub rejects_tokens: bool,
    /// Each request takes a status and its headers from the front, in place of its reply.
    pub refusals: VecDeque<(u16, Vec<(&'static str, String)>)>,
}

struct Snapshot {
    repo: String,
    commit: String,
    folder: PathBuf,
}

pub struct HubServer(Arc<State>);

struct State {
    snapshots: Mutex<Vec<Snapshot>>,
    transfers: Mutex<Vec<(String, usize)>>,
    hub: SocketAddr,
    storage: SocketAddr,
    behaviour: Mutex<Behaviour>,
    requests: Mutex<Vec<Request>>,
    is_closed: AtomicBool,
}

impl HubServer {
    /// Serves `folder` as `repo`, which is owner/name, until dropped.
    pub fn start(repo: &str, folder: &Path) -> Self {
        let [hub, storage] = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let state = Arc::new(State {
            snapshots: Mutex::default(),
            transfers: Mutex::default(),
            hub: hub.local_addr().unwrap(),
            storage: storage.local_addr().unwrap(),
            behaviour: Mutex::default(),
            requests: Mutex::default(),
            is_closed: AtomicBool::new(false),
        });
        for listener in [hub, storage] {
            let state = state.clone();
            thread::spawn(move || {
                for stream in listener.incoming().flatten().take_while(|_| !state.is_closed.load(Ordering::SeqCst)) {
                    let state = state.clone();
                    thread::spawn(move || state.serve(&stream));
                }
            });
        }
        let server = Self(state);
        server.publish(repo, COMMIT, folder);
        server
    }

    /// Adds a repository, or a newer commit of one.
    pub fn publish(&self, repo: &str, commit: &str, folder: &Path) {
        let snapshot = Snapshot { repo: repo.into(), commit: commit.into(), folder: folder.into() };
        self.0.snapshots.lock().unwrap().push(snapshot);
    }

    /// The value for `HF_ENDPOINT`.
    pub fn endpoint(&self) -> String {
        format!("http://{}", self.0.hub)
    }

    pub fn behaviour(&self) -> MutexGuard<'_, Behaviour> {
        self.0.behaviour.lock().unwrap()
    }

    pub fn requests(&self) -> Vec<Request> {
        self.0.requests.lock().unwrap().clone()
    }

    pub fn forget_requests(&self) {
        self.0.requests.lock().unwrap().clear();
        self.0.transfers.lock().unwrap().clear();
    }

    /// The file and first byte of each request for contents, in order.
    pub fn transfers(&self) -> Vec<(String, usize)> {
        self.0.transfers.lock().unwrap().clone()
    }
}

impl Drop for HubServer {
    fn drop(&mut self) {
        self.0.is_closed.store(true, Ordering::SeqCst);
        // Wakes the listeners, so that they see the flag.
        let _ = [self.0.hub, self.0.storage].map(TcpStream::connect);
    }
}

#[derive(Default)]
struct Reply {
    status: u16,
    headers: Vec<(&'static str, String)>,
    body: Vec<u8>,
    fault: Option<Fault>,
}

impl Reply {
    fn new(status: u16) -> Self {
        Self { status, ..Self::default() }
    }

    fn with(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.push((name, value.to_string()));
        self
    }
}

impl State {
    fn serve(&self, mut stream: &TcpStream) -> io::Result<()> {
        let lines: Vec<_> =
            BufReader::new(stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
        let header = |name: &str| {
            let mut fields = lines.iter().filter_map(|line| line.split_once(": "));
            fields.find(|field| field.0.eq_ignore_ascii_case(name)).map(|field| field.1)
        };
        let mut words = lines.first().ok_or(io::ErrorKind::UnexpectedEof)?.split([' ', '?']);
        let request = Request {
            method: words.next().unwrap().into(),
            path: percent_decode(words.next().unwrap()),
            to_storage_host: stream.local_addr()? == self.storage,
            authorization: header("authorization").map(str::to_owned),
            range_start: header("range").and_then(|text| text.strip_prefix("bytes=")?.strip_suffix('-')?.parse().ok()),
        };

        let mut behaviour = self.behaviour.lock().unwrap();
        let reply = self.reply(&request, &mut behaviour);
        let mut head = format!("HTTP/1.1 {} Mock\r\nconnection: close\r\n", reply.status);
        let has_length = !behaviour.methods_without_length.contains(&request.method.as_str());
        let length = has_length.then(|| ("content-length", reply.body.len().to_string()));
        for (name, value) in reply.headers.iter().chain(&length) {
            head += &format!("{name}: {}\r\n", behaviour.header_overrides.get(name).unwrap_or(value));
        }
        drop(behaviour);
        let sent_bytes = match reply.fault {
            _ if request.method == "HEAD" => 0,
            Some(Fault::CutAfterBytes(bytes) | Fault::StallAfterBytes(bytes)) => bytes.min(reply.body.len()),
            _ => reply.body.len(),
        };
        self.requests.lock().unwrap().push(request);
        stream.write_all(format!("{head}\r\n").as_bytes())?;
        stream.write_all(&reply.body[..sent_bytes])?;
        if let Some(Fault::StallAfterBytes(_)) = reply.fault {
            stream.read_to_end(&mut Vec::new())?;
        }
        Ok(())
    }

    fn reply(&self, request: &Request, behaviour: &mut Behaviour) -> Reply {
        if let Some((status, headers)) = behaviour.refusals.pop_front() {
            return Reply { headers, ..Reply::new(status) };
        }
        if behaviour.rejects_tokens && request.authorization.is_some() {
            return Reply::new(401).with("x-error-message", "Invalid credentials in Authorization header");
        }
        let snapshots = self.snapshots.lock().unwrap();
        if let Some((index, file)) = request.path.strip_prefix("/contents/").and_then(|rest| rest.split_once('/')) {
            return self.file_reply(request, behaviour, &snapshots[index.parse::<usize>().unwrap()], file, None);
        }
        let route = match request.path.strip_prefix("/api/models/") {
            Some(rest) => rest.split_once("/revision/").map(|(repo, revision)| (repo, revision, None)),
            None => request.path[1..]
                .split_once("/resolve/")
                .and_then(|(repo, rest)| rest.split_once('/').map(|(revision, file)| (repo, revision, Some(file)))),
        };
        let Some((repo, revision, file)) = route.filter(|route| snapshots.iter().any(|known| known.repo == route.0))
        else {
            return match behaviour.is_mirror {
                true => Reply { body: b"not mirrored\n".into(), ..Reply::new(403) },
                false => Reply::new(401),
            };
        };
        let is_asked =
            |known: &Snapshot| known.repo == repo && ["main", "refs/pr/1", &known.commit].contains(&revision);
        let Some(index) = snapshots.iter().rposition(is_asked) else {
            return behaviour.error(404, "RevisionNotFound");
        };
        let snapshot = &snapshots[index];
        if let Some(file) = file {
            return self.file_reply(request, behaviour, snapshot, file, (!behaviour.is_mirror).then_some(index));
        }
        let mut model = json!({ "id": repo, "sha": behaviour.claimed_commit.as_ref().unwrap_or(&snapshot.commit) });
        if !behaviour.lists_no_files {
            let names = files_below(&snapshot.folder).into_iter();
            model["siblings"] =
                names.map(|path| json!({ "rfilename": path.strip_prefix(&snapshot.folder).unwrap() })).collect();
        }
        Reply { body: model.to_string().into(), ..Reply::new(200) }
    }

    /// The contents, or with `redirect_index` a redirect to those of the snapshot that has that index.
    fn file_reply(
        &self,
        request: &Request,
        behaviour: &mut Behaviour,
        snapshot: &Snapshot,
        file: &str,
        redirect_index: Option<usize>,
    ) -> Reply {
        let required = behaviour.required_token.as_ref().map(|token| format!("Bearer {token}"));
        if !request.to_storage_host && required.is_some() && request.authorization != required {
            return behaviour.error(if request.authorization.is_some() { 403 } else { 401 }, "GatedRepo");
        }
        let Ok(contents) = fs::read(snapshot.folder.join(file)) else { return behaviour.error(404, "EntryNotFound") };
        let etag = format!("\"{}\"", behaviour.etags.get(file).cloned().unwrap_or_else(|| made_up_etag(&contents)));
        let Some(index) = redirect_index else {
            if request.method == "GET" {
                self.transfers.lock().unwrap().push((file.into(), request.range_start.unwrap_or(0)));
            }
            let etag = if request.to_storage_host { format!("\"{}\"", "f".repeat(64)) } else { etag };
            return contents_reply(request, behaviour, contents).with("etag", etag);
        };
        let location = format!("/contents/{index}/{}?signature=%22x%22", percent_encode(file));
        if file.ends_with(".safetensors") {
            Reply::new(302)
                .with("location", format!("http://{}{location}", self.storage))
                .with("x-linked-etag", etag)
                .with("x-linked-size", contents.len())
        } else {
            Reply::new(307).with("location", location)
        }
        .with("x-repo-commit", &snapshot.commit)
    }
}

impl Behaviour {
    fn error(&self, status: u16, code: &str) -> Reply {
        if self.is_mirror { Reply::new(status) } else { Reply::new(status).with("x-error-code", code) }
    }
}

pub fn files_below(folder: &Path) -> Vec<PathBuf> {
    let paths = folder.read_dir().into_iter().flatten().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files_below(&path) } else { vec![path] }).collect()
}

fn contents_reply(request: &Request, behaviour: &mut Behaviour, mut body: Vec<u8>) -> Reply {
    let fault = if request.method == "GET" { behaviour.faults.pop_front() } else { None };
    match fault {
        Some(Fault::Status(status)) => return Reply::new(status),
        Some(Fault::FlipLastByte) => *body.last_mut().unwrap() ^= 1,
        Some(Fault::AddAByte) => body.push(0),
        _ => {}
    }
    match request.range_start.filter(|_| !behaviour.ignores_range) {
        None => Reply { body, fault, ..Reply::new(200) },
        Some(start) if start >= body.len() => Reply::new(416),
        Some(start) => Reply { body: body[start..].to_vec(), fault, ..Reply::new(206) }
            .with("content-range", format!("bytes {start}-{}/{}", body.len() - 1, body.len())),
    }
}

fn made_up_etag(contents: &[u8]) -> String {
    let mut hasher = DefaultHasher::new();
    contents.hash(&mut hasher);
    format!("{:040x}", hasher.finish())
}

fn percent_encode(path: &str) -> String {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"/.-_".contains(&byte);
    path.bytes().map(|byte| if is_plain(byte) { char::from(byte).into() } else { format!("%{byte:02X}") }).collect()
}

fn percent_decode(text: &str) -> String {
    let mut pieces = text.split('%');
    let mut bytes = pieces.next().unwrap().as_bytes().to_vec();
    for piece in pieces {
        bytes.push(u8::from_str_radix(&piece[..2], 16).unwrap());
        bytes.extend(piece[2..].bytes());
    }
    String::from_utf8(bytes).unwrap()
}
