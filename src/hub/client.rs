//! The Hub's HTTP protocol: its URLs, redirects and refusals.

use std::iter;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use ureq::http::{Method, Request, Response};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};
use url::Url;

use super::names::{Commit, Etag, Id, RepoPath};
use super::wait::{self, Background};
use super::{Settings, cache};
use crate::error::{Error, Result};

const REDIRECTS_MAX: usize = 10;
/// Few, so that a wrong endpoint is reported promptly.
const QUERY_RETRIES: u32 = 2;

pub struct RemoteFile {
    pub path: RepoPath,
    pub etag: Etag,
    pub size_bytes: u64,
    url: Url,
}

pub enum Failure {
    /// Another attempt may succeed.
    Passing(String),
    Final(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

impl From<ureq::Error> for Failure {
    fn from(error: ureq::Error) -> Self {
        Self::Passing(error.to_string())
    }
}

pub struct Client {
    agent: Agent,
    endpoint: Url,
    id: Id,
    settings: Settings,
}

impl Client {
    pub fn new(id: &Id, settings: &Settings) -> Result<Self> {
        let endpoint = Url::parse(settings.endpoint.trim_end_matches('/')).ok();
        let endpoint = endpoint.filter(|url| matches!(url.scheme(), "http" | "https")).ok_or_else(|| {
            Error::BadInput(format!("HF_ENDPOINT is {:?}; set it to an http or https URL", settings.endpoint))
        })?;
        if settings.token.as_ref().is_some_and(|token| !token.bytes().all(|byte| byte.is_ascii_graphic())) {
            return Err(Error::BadInput("the Hub token has characters that no token has; set HF_TOKEN again".into()));
        }
        // ring lacks post-quantum key exchange, but it is a small fraction of the C that aws-lc has to compile.
        #[allow(deprecated)]
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let timeout = Some(settings.timeout);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("h3run/", env!("CARGO_PKG_VERSION")))
            .accept_encoding("identity")
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_resolve(timeout)
            .timeout_connect(timeout)
            .timeout_send_request(timeout)
            .timeout_recv_response(timeout)
            .timeout_per_read(timeout);
        Ok(Self { agent: config.build().into(), endpoint, id: id.clone(), settings: settings.clone() })
    }

    pub fn model_page(&self) -> Url {
        self.url([self.id.owner.as_str(), &self.id.name])
    }

    /// The commit to which the revision points now.
    pub fn commit(&self, stop: &AtomicBool) -> Result<Commit> {
        let Id { owner, name, revision } = &self.id;
        self.require_online(&format!("{owner}/{name}@{revision} is not a local folder, and"))?;
        let url = self.url(["api", "models", owner, name, "revision", revision.as_str()]);
        let json = self.retry(QUERY_RETRIES, stop, || {
            let mut response = self.follow(Method::GET, &url, 0, stop)?.ok_or_else(|| self.no_such_repository())?;
            Ok(response.body_mut().read_to_vec()?)
        })?;
        let model: serde_json::Value = serde_json::from_slice(&json).unwrap_or_default();
        model["sha"].as_str().and_then(Commit::parse).ok_or_else(|| self.unlike_a_hub("gave no valid commit hash"))
    }

    /// `None` if the commit has no such file.
    pub fn describe(&self, commit: &Commit, file: &RepoPath, stop: &AtomicBool) -> Result<Option<RemoteFile>> {
        let Id { owner, name, .. } = &self.id;
        self.require_online(&format!("{file} of {owner}/{name}"))?;
        let url = self.url([owner, name, "resolve", commit.as_str()].into_iter().chain(file.as_str().split('/')));
        let response = self.retry(QUERY_RETRIES, stop, || self.follow(Method::HEAD, &url, 0, stop))?;
        let Some(response) = response else { return Ok(None) };
        let etag = header(&response, "x-linked-etag").or(header(&response, "etag")).and_then(Etag::parse);
        let size = header(&response, "x-linked-size").or(header(&response, "content-length"));
        match (etag, size.and_then(|text| text.parse().ok())) {
            (Some(etag), Some(size_bytes)) => Ok(Some(RemoteFile { path: file.clone(), etag, size_bytes, url })),
            _ => Err(self.unlike_a_hub(&format!("gave no valid ETag and size for {file}"))),
        }
    }

    /// Asks for a file from `from_byte` on. Returns the offset at which the body really begins, which is never later.
    /// Each call starts from the Hub, because the addresses to which it redirects expire.
    pub fn get(&self, remote: &RemoteFile, from_byte: u64, stop: &AtomicBool) -> Result<(u64, Body), Failure> {
        let response = self.follow(Method::GET, &remote.url, from_byte, stop)?;
        let response = response.ok_or_else(|| self.unlike_a_hub(&format!("no longer has {}", remote.path)))?;
        let start_byte = match response.status().as_u16() {
            206 => header(&response, "content-range")
                .and_then(|range| range.strip_prefix("bytes ")?.split_once('-')?.0.parse().ok())
                .filter(|&start_byte| start_byte <= from_byte)
                .ok_or_else(|| self.unlike_a_hub(&format!("sent the wrong part of {}", remote.path)))?,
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
        loop {
            match (attempt(), pauses.next()) {
                (Ok(value), _) => return Ok(value),
                (Err(Failure::Final(error)), _) => return Err(error),
                (Err(Failure::Passing(_)), Some(pause)) => wait::pause(pause, stop)?,
                (Err(Failure::Passing(cause)), None) => {
                    return Err(Error::Failed(format!(
                        "cannot fetch {}: {cause}; check --model-path, the network and HF_ENDPOINT, \
                         then run again to resume",
                        self.model_page()
                    )));
                }
            }
        }
    }

    /// Follows redirects to a success, or to `None` if there is no such file. ureq could follow them itself,
    /// but a large file's hash and size are headers of the redirect.
    fn follow(
        &self,
        method: Method,
        url: &Url,
        from_byte: u64,
        stop: &AtomicBool,
    ) -> Result<Option<Response<Body>>, Failure> {
        let mut url = url.clone();
        let mut linked_etag = None;
        for _ in 0..=REDIRECTS_MAX {
            let mut response = self.send(&method, &url, from_byte, stop)?;
            // The storage host's own ETag can look like a SHA-256 without being one.
            linked_etag = linked_etag.or(response.headers().get("x-linked-etag").cloned());
            if let Some(etag) = &linked_etag {
                response.headers_mut().insert("x-linked-etag", etag.clone());
            }
            if header(&response, "x-error-code") == Some("EntryNotFound") {
                return Ok(None);
            }
            if !response.status().is_success() && !response.status().is_redirection() {
                return Err(self.refusal(&url, &response));
            }
            let is_described = linked_etag.is_some() && header(&response, "x-linked-size").is_some();
            if response.status().is_success() || (method == Method::HEAD && is_described) {
                return Ok(Some(response));
            }
            url = header(&response, "location")
                .and_then(|location| url.join(location).ok())
                .filter(|next| next.scheme() == "https" || next.scheme() == url.scheme())
                .ok_or_else(|| self.unlike_a_hub("redirected to an invalid or unencrypted address"))?;
        }
        Err(self.unlike_a_hub("redirected too many times").into())
    }

    fn send(&self, method: &Method, url: &Url, from_byte: u64, stop: &AtomicBool) -> Result<Response<Body>, Failure> {
        wait::check(stop)?;
        let mut request = Request::builder().method(method).uri(url.as_str());
        if let Some(token) = self.settings.token.as_ref().filter(|_| self.is_endpoint(url)) {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        if from_byte > 0 {
            request = request.header("range", format!("bytes={from_byte}-"));
        }
        let agent = self.agent.clone();
        let call = Background::start(iter::once_with(move || agent.run(request.body(())?)))?;
        Ok(call.next(stop)?.unwrap_or(Err(ureq::Error::ConnectionFailed))?)
    }

    fn refusal(&self, url: &Url, response: &Response<Body>) -> Failure {
        let (page, status) = (self.model_page(), response.status());
        let answer = format!("{} answered {status}", url.host_str().unwrap_or_default());
        let is_token_bad = header(response, "x-error-message").is_some_and(|text| text.contains("Invalid credentials"));
        Failure::Final(match (header(response, "x-error-code"), status.as_u16()) {
            (Some("RevisionNotFound"), _) => Error::BadInput(self.no_such_revision()),
            (Some("GatedRepo"), _) => Error::BadInput(format!(
                "the model is gated; accept its licence at {page}, and set HF_TOKEN to a token of that account"
            )),
            (_, 401) if is_token_bad => {
                Error::BadInput("the Hub rejected the token; set HF_TOKEN to a valid one".into())
            }
            (Some("RepoNotFound"), _) => self.no_such_repository(),
            (_, 408 | 429 | 500..) => return Failure::Passing(answer),
            _ if !self.is_endpoint(url) => return Failure::Passing(answer),
            // So as not to reveal private repositories, the Hub answers 401 for those that do not exist.
            (_, 401 | 404) => self.no_such_repository(),
            (_, 403) => Error::BadInput(format!(
                "{answer}; accept the licence at {page}, and set HF_TOKEN to a token that may read the model"
            )),
            _ => self.unlike_a_hub(&format!("answered {status}")),
        })
    }

    fn no_such_repository(&self) -> Error {
        let Id { owner, name, .. } = &self.id;
        Error::BadInput(format!(
            "{owner}/{name} is neither a local folder nor a repository at {}; \
             check the spelling of --model-path or, if the repository is private, set HF_TOKEN",
            self.endpoint
        ))
    }

    fn no_such_revision(&self) -> String {
        let (page, ref_path) = (self.model_page(), cache::ref_path(&self.settings.cache, &self.id));
        if ref_path.is_file() {
            format!("{page} no longer has the cached commit; delete {} to use the newest", ref_path.display())
        } else {
            format!("{page} has no revision {}; check what follows the @ in --model-path", self.id.revision)
        }
    }

    fn unlike_a_hub(&self, behaviour: &str) -> Error {
        Error::Failed(format!("{} {behaviour}; check HF_ENDPOINT and any proxy", self.endpoint))
    }

    fn require_online(&self, subject: &str) -> Result {
        if !self.settings.offline {
            return Ok(());
        }
        Err(Error::BadInput(format!(
            "{subject} is not in the cache at {}, and offline mode is on; \
             unset HF_HUB_OFFLINE for one run, or give --model-path a folder",
            self.settings.cache.display()
        )))
    }

    fn is_endpoint(&self, url: &Url) -> bool {
        url.origin() == self.endpoint.origin()
    }

    fn url<'a>(&self, segments: impl IntoIterator<Item = &'a str>) -> Url {
        let mut url = self.endpoint.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().extend(segments);
        }
        url
    }
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}
