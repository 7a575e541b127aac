//! The Hub's HTTP protocol: its URLs, redirects and refusals.

use std::io::{self, Read};
use std::iter;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use serde::Deserialize;
use ureq::Body;
use ureq::http::{Method, Response, Uri};

use super::answer::{self, header};
use super::names::{Commit, Etag, GIT_FILE_BYTES_MAX, Id, RepoPath};
use super::settings::Settings;
use super::transport::{Failure, Transport};
use super::wait::{self, Background};
use super::{address, cache};
use crate::error::{Error, Result};
use crate::events::{WeightsEvent, emit};

pub const LOGIN_REMEDY: &str = "run `hf auth login`, or set HF_TOKEN to a valid token";

const REDIRECTS_MAX: usize = 10;
/// Queries are retried only a few times, so that a wrong endpoint is reported promptly.
const QUERY_RETRIES: u32 = 2;
/// The longest pause that is granted. The Hub counts requests in windows of five minutes, so a longer one is not one of
/// its rate limits.
const REQUESTED_PAUSE_MAX: Duration = Duration::from_secs(15 * 60);
const REQUESTED_PAUSES_MAX: u32 = 5;

/// A commit, and its files if the server lists them.
pub struct Revision {
    pub commit: Commit,
    pub files: Option<Vec<String>>,
}

pub enum Lookup {
    Found(RemoteFile),
    /// The Hub says that the commit has no such file.
    Absent,
    /// A 404 without an error code. A mirror sends this both for an absent file and for an unknown commit.
    NotFound,
}

pub struct RemoteFile {
    pub path: RepoPath,
    pub etag: Etag,
    pub size_bytes: u64,
    url: Uri,
}

pub struct Client {
    transport: Transport,
    endpoint: Uri,
    id: Id,
    settings: Settings,
    is_token_rejected: AtomicBool,
}

impl Client {
    pub fn new(id: &Id, settings: &Settings) -> Result<Self> {
        let endpoint = address::parse(settings.endpoint.trim()).ok_or_else(|| {
            Error::bad_input(format!("HF_ENDPOINT is {:?}", settings.endpoint)).remedy("set it to an http or https URL")
        })?;
        if settings.token.as_ref().is_some_and(|token| !token.bytes().all(|byte| byte.is_ascii_graphic())) {
            return Err(Error::bad_input("the Hub token has characters that no token has").remedy("set HF_TOKEN again"));
        }
        let (transport, is_token_rejected) = (Transport::new(settings), AtomicBool::new(false));
        Ok(Self { transport, endpoint, id: id.clone(), settings: settings.clone(), is_token_rejected })
    }

    pub fn model_page(&self) -> String {
        address::below(&self.endpoint, [self.id.owner.as_str(), &self.id.name])
    }

    /// Asks the Hub which commit a branch, a tag or a hash stands for now.
    pub fn revision(&self, revision: &str, stop: &AtomicBool) -> Result<Revision> {
        #[derive(Default, Deserialize)]
        struct ModelInfo {
            sha: String,
            siblings: Option<Vec<Sibling>>,
        }
        #[derive(Deserialize)]
        struct Sibling {
            rfilename: String,
        }
        let Id { owner, name, .. } = &self.id;
        self.require_online(&format!("{owner}/{name}@{revision} is not a local folder, and"))?;
        let url = self.url(["api", "models", owner, name, "revision", revision])?;
        let json = self.retry(QUERY_RETRIES, stop, || {
            let mut response = self.follow(Method::GET, &url, 0, stop)?;
            match response.status().as_u16() {
                // Every repository has a main branch.
                404 if revision == "main" => Err(self.no_such_repository().into()),
                404 => Err(self.no_such_revision().into()),
                _ => Ok(response.body_mut().read_to_vec()?),
            }
        })?;
        let ModelInfo { sha, siblings } = serde_json::from_slice(&json).unwrap_or_default();
        Ok(Revision {
            commit: Commit::parse(&sha).ok_or_else(|| self.protocol_error("gave no valid commit hash"))?,
            files: siblings.map(|siblings| siblings.into_iter().map(|sibling| sibling.rfilename).collect()),
        })
    }

    pub fn look_up(&self, commit: &Commit, file: &RepoPath, stop: &AtomicBool) -> Result<Lookup> {
        let Id { owner, name, .. } = &self.id;
        self.require_online(&format!("{file} of {owner}/{name}"))?;
        let url = self.url([owner, name, "resolve", commit.as_str()].into_iter().chain(file.as_str().split('/')))?;
        let response = self.retry(QUERY_RETRIES, stop, || self.follow(Method::HEAD, &url, 0, stop))?;
        if response.status() == 404 {
            return Ok(if header(&response, "x-error-code").is_some() { Lookup::Absent } else { Lookup::NotFound });
        }
        let etag = header(&response, "x-linked-etag").or(header(&response, "etag")).and_then(Etag::parse);
        let etag = etag.ok_or_else(|| self.protocol_error(&format!("gave no valid ETag for {file}")))?;
        let size_bytes = match stated_size_bytes(&response) {
            Some(size_bytes) => size_bytes,
            None => self.retry(QUERY_RETRIES, stop, || self.measure_bytes(file, &url, stop))?,
        };
        Ok(Lookup::Found(RemoteFile { path: file.clone(), etag, size_bytes, url }))
    }

    /// Finds a size that HEAD did not give. GET usually states it, and failing that a small file is read and counted.
    fn measure_bytes(&self, file: &RepoPath, url: &Uri, stop: &AtomicBool) -> Result<u64, Failure> {
        let response = self.contents(file, url, 0, stop)?;
        if let Some(size_bytes) = stated_size_bytes(&response) {
            return Ok(size_bytes);
        }
        let mut body = response.into_body().into_reader().take(GIT_FILE_BYTES_MAX + 1);
        match Background::start(iter::once_with(move || io::copy(&mut body, &mut io::sink())))?.next(stop)? {
            Some(Ok(size_bytes)) if size_bytes <= GIT_FILE_BYTES_MAX => Ok(size_bytes),
            Some(Ok(_)) => Err(self.protocol_error(&format!("gave no size for {file}")).into()),
            _ => Err(Failure::Transient(format!("{file} broke off"))),
        }
    }

    fn contents(
        &self,
        file: &RepoPath,
        url: &Uri,
        from_byte: u64,
        stop: &AtomicBool,
    ) -> Result<Response<Body>, Failure> {
        let response = self.follow(Method::GET, url, from_byte, stop)?;
        if response.status() == 404 {
            return Err(self.protocol_error(&format!("no longer has {file}")).into());
        }
        Ok(response)
    }

    /// Asks for a file from `from_byte` on. Returns the offset at which the body really begins, which is never later.
    /// Each call starts from the Hub, because the addresses to which it redirects expire.
    pub fn get(&self, remote: &RemoteFile, from_byte: u64, stop: &AtomicBool) -> Result<(u64, Body), Failure> {
        let response = self.contents(&remote.path, &remote.url, from_byte, stop)?;
        let start_byte = match response.status().as_u16() {
            206 => header(&response, "content-range")
                .and_then(|range| range.strip_prefix("bytes ")?.split_once('-')?.0.parse().ok())
                .filter(|&start_byte| start_byte <= from_byte)
                .ok_or_else(|| self.protocol_error(&format!("sent the wrong part of {}", remote.path)))?,
            _ => 0,
        };
        Ok((start_byte, response.into_body()))
    }

    pub fn retry<T>(
        &self,
        retries: u32,
        stop: &AtomicBool,
        mut attempt: impl FnMut() -> Result<T, Failure>,
    ) -> Result<T> {
        let mut pauses = (0..retries).map(|doublings| self.settings.retry_pause.saturating_mul(1 << doublings));
        let mut requested_pauses = 0;
        let (cause, remedy) = loop {
            match attempt() {
                Ok(value) => return Ok(value),
                Err(Failure::Final(error)) => return Err(error),
                Err(Failure::Transient(cause)) => match pauses.next() {
                    Some(pause) => wait::pause(pause, stop)?,
                    None => break (cause, "check the model's id, the network and HF_ENDPOINT".into()),
                },
                Err(Failure::RateLimited { answer, pause }) => {
                    requested_pauses += 1;
                    if pause > REQUESTED_PAUSE_MAX || requested_pauses > REQUESTED_PAUSES_MAX {
                        let seconds = pause.as_secs();
                        break (answer, format!("wait {seconds} s, or get a higher limit with `hf auth login`"));
                    }
                    emit(WeightsEvent::RateLimited { answer: &answer, pause });
                    wait::pause(pause, stop)?;
                }
            }
        };
        Err(Error::failed(format!("cannot fetch {}: {cause}", self.model_page()))
            .remedy(format!("{remedy}, then run again to resume")))
    }

    /// Follows redirects to a success, or to a 404 that the caller must interpret. ureq could follow them itself,
    /// but a large file's hash and size are headers of the redirect.
    fn follow(&self, method: Method, url: &Uri, from_byte: u64, stop: &AtomicBool) -> Result<Response<Body>, Failure> {
        let mut url = url.clone();
        let mut linked_etag = None;
        for _ in 0..=REDIRECTS_MAX {
            let mut response = self.send(&method, &url, from_byte, stop)?;
            // The storage host's own ETag can look like a SHA-256 without being one.
            linked_etag = linked_etag.or(response.headers().get("x-linked-etag").cloned());
            if let Some(etag) = &linked_etag {
                response.headers_mut().insert("x-linked-etag", etag.clone());
            }
            let status = response.status();
            let is_not_found = status == 404
                && header(&response, "x-error-code").map_or(self.is_endpoint(&url), |code| code == "EntryNotFound");
            let is_described = linked_etag.is_some() && header(&response, "x-linked-size").is_some();
            if is_not_found
                || status.is_success()
                || (status.is_redirection() && method == Method::HEAD && is_described)
            {
                return Ok(response);
            }
            if !status.is_redirection() {
                return Err(self.refusal(&url, &mut response));
            }
            url = header(&response, "location")
                .and_then(|location| address::resolve(&url, location))
                .filter(|next| address::is_encrypted(next) || !address::is_encrypted(&url))
                .ok_or_else(|| self.protocol_error("redirected to an invalid or unencrypted address"))?;
        }
        Err(self.protocol_error("redirected too many times").into())
    }

    /// Sends one request. The Hub refuses an expired token even for a public model, so once it has refused the token,
    /// requests go without it.
    fn send(&self, method: &Method, url: &Uri, from_byte: u64, stop: &AtomicBool) -> Result<Response<Body>, Failure> {
        let is_token_wanted = self.is_endpoint(url) && !self.is_token_rejected.load(Ordering::Relaxed);
        if is_token_wanted && let Some(token) = self.settings.token.as_deref() {
            let mut response = self.transport.send(method, url, Some(token), from_byte, stop)?;
            if response.status() != 401 {
                return Ok(response);
            }
            self.is_token_rejected.store(true, Ordering::Relaxed);
            emit(WeightsEvent::TokenRejected { answer: &answer::describe(url, &mut response) });
        }
        self.transport.send(method, url, None, from_byte, stop)
    }

    fn refusal(&self, url: &Uri, response: &mut Response<Body>) -> Failure {
        let (page, answer) = (self.model_page(), answer::describe(url, response));
        let status = response.status().as_u16();
        if let (429 | 503, Some(pause)) = (status, answer::requested_pause(response)) {
            return Failure::RateLimited { answer, pause };
        }
        let error = match (header(response, "x-error-code"), status) {
            (Some("RevisionNotFound"), _) => self.no_such_revision(),
            (Some("GatedRepo"), _) => Error::bad_input("the model is gated")
                .remedy(format!("accept its licence at {page}, and with that account {LOGIN_REMEDY}")),
            (Some("RepoNotFound"), _) => self.no_such_repository(),
            (_, 408 | 429 | 500..) => return Failure::Transient(answer),
            _ if !self.is_endpoint(url) => return Failure::Transient(answer),
            // So as not to reveal private repositories, the Hub answers 401 for those that do not exist.
            (_, 401) => self.no_such_repository(),
            (_, 403) => Error::bad_input(format!("{page} may not be read")).remedy(format!(
                "check the spelling, and that any mirror in HF_ENDPOINT has this model; if it needs a login, \
                 {LOGIN_REMEDY}"
            )),
            _ => self.protocol_error("refused the request"),
        };
        Failure::Final(error.at(answer))
    }

    fn no_such_repository(&self) -> Error {
        let Id { owner, name, .. } = &self.id;
        Error::bad_input(format!("{owner}/{name} is neither a local folder nor a repository at {}", self.endpoint))
            .remedy(format!("check the spelling or, if the repository is private, {LOGIN_REMEDY}"))
    }

    fn no_such_revision(&self) -> Error {
        let (page, ref_path) = (self.model_page(), cache::ref_path(&self.settings.cache, &self.id));
        if ref_path.is_file() {
            Error::bad_input(format!("{page} no longer has the cached commit")).remedy(format!(
                "to use the newest, run `h3run pull --refresh` with the same flags, or delete {}",
                ref_path.display()
            ))
        } else {
            Error::bad_input(format!("{page} has no revision {}", self.id.revision))
                .remedy("check the id, and what follows its @")
        }
    }

    fn protocol_error(&self, behaviour: &str) -> Error {
        Error::failed(format!("{} {behaviour}", self.endpoint)).remedy("check HF_ENDPOINT and any proxy")
    }

    fn require_online(&self, subject: &str) -> Result {
        if !self.settings.offline {
            return Ok(());
        }
        let cache = self.settings.cache.display();
        Err(Error::bad_input(format!("{subject} is not in the cache at {cache}, and offline mode is on"))
            .remedy("unset HF_HUB_OFFLINE for one run, or give a local path"))
    }

    fn is_endpoint(&self, url: &Uri) -> bool {
        address::have_same_origin(url, &self.endpoint)
    }

    fn url<'a>(&self, segments: impl IntoIterator<Item = &'a str>) -> Result<Uri> {
        address::parse(&address::below(&self.endpoint, segments)).ok_or_else(|| {
            Error::bad_input(format!("a name is too long for a URL of {}", self.model_page())).remedy("check the id")
        })
    }
}

fn stated_size_bytes(response: &Response<Body>) -> Option<u64> {
    header(response, "x-linked-size").or(header(response, "content-length"))?.parse().ok()
}
