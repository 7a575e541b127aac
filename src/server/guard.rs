//! Decides who may use the server.
//!
//! Another site's page can make a browser send requests here. Those carry that site's `Origin`, or its `Host` if it has
//! pointed its name at this machine (DNS rebinding). Both are refused.

use super::options::ServerOptions;
use super::refusal::{Answer, Refusal};
use crate::error::{Error, Result};
use crate::store::files::PendingFile;
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode};
use ring::digest::{SHA256, digest};
use ring::rand::{SystemRandom, generate};
use std::fs::Permissions;
use std::io::Write;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

const TOKEN_FILE: &str = "token";
const TOKEN_BYTES: usize = 24;
const COOKIE_SECONDS: u32 = 365 * 24 * 3600;

pub struct Guard {
    address: SocketAddr,
    /// The names that `Host` may have, besides addresses.
    hosts: Vec<String>,
    /// The token that clients must give. There is none on loopback without `--allow-host`.
    token: Option<String>,
}

impl Guard {
    pub fn new(options: &ServerOptions, address: SocketAddr, folder: &Path) -> Result<Self> {
        let mut hosts = vec!["localhost".to_string()];
        if !address.ip().is_loopback() {
            hosts.extend([machine_name(), format!("{}.local", machine_name())]);
        }
        hosts.extend(options.allow_host.iter().cloned());
        let needs_token = !address.ip().is_loopback() || !options.allow_host.is_empty();
        let token = if needs_token { Some(stored_token(&folder.join(TOKEN_FILE))?) } else { None };
        Ok(Self { address, hosts, token })
    }

    /// The page's address. Any token follows a `#`, so the browser leaves it out of requests.
    pub fn link(&self) -> String {
        let port = self.address.port();
        let place = if self.address.ip().is_unspecified() {
            format!("{}:{port}", machine_name())
        } else {
            self.address.to_string()
        };
        format!("http://{place}/{}", self.token.as_ref().map_or(String::new(), |token| format!("#token={token}")))
    }

    /// Refuses a request for a name that is not the server's own.
    pub fn check_host(&self, headers: &HeaderMap) -> Answer<()> {
        let authority = text_of(headers, "host").and_then(|host| host.parse::<Authority>().ok());
        let name = authority.as_ref().map_or("", Authority::host);
        let is_own = match name.trim_matches(['[', ']']).parse::<IpAddr>() {
            Ok(address) => address.is_loopback() || self.token.is_some(),
            Err(_) => self.hosts.iter().any(|host| host.eq_ignore_ascii_case(name)),
        };
        if is_own {
            return Ok(());
        }
        Err(forbidden(format!("this server is not known as {name:?}; its owner can add --allow-host")))
    }

    /// Refuses a request that another site's page has made.
    pub fn check_origin(&self, headers: &HeaderMap) -> Answer<()> {
        let is_own_origin = headers.get("origin").is_none_or(|origin| {
            let host = origin.to_str().ok().and_then(|origin| origin.split_once("://")).map(|(_, host)| host);
            host.zip(text_of(headers, "host")).is_some_and(|(host, own)| host.eq_ignore_ascii_case(own))
        });
        // Fetching a picture or a video sends no `Origin`, but this says where the request comes from.
        let is_own_site = matches!(text_of(headers, "sec-fetch-site"), None | Some("same-origin" | "none"));
        if is_own_origin && is_own_site { Ok(()) } else { Err(forbidden("another site's page cannot use this server")) }
    }

    /// Refuses a request that has the token neither in `Authorization` nor in the page's cookie.
    pub fn check_token(&self, headers: &HeaderMap) -> Answer<()> {
        let Some(token) = &self.token else { return Ok(()) };
        let bearer = text_of(headers, "authorization").and_then(|value| value.split_once(' ')).map(|(_, token)| token);
        let (cookies, start) = (text_of(headers, "cookie").unwrap_or_default(), self.cookie_start());
        let mut given = bearer.into_iter().chain(cookies.split(';').filter_map(|one| one.trim().strip_prefix(&start)));
        // Hashes are compared, so the time that it takes says nothing about the token.
        let hash = |text: &str| digest(&SHA256, text.as_bytes());
        if given.any(|given| hash(given).as_ref() == hash(token).as_ref()) {
            return Ok(());
        }
        let message = "this server needs its token; open the link that it printed, or give the token as the API key";
        Err(Refusal::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message))
    }

    /// The cookie with which the page's videos and events are fetched, since those cannot carry a header.
    pub fn cookie(&self) -> Option<String> {
        let token = self.token.as_ref()?;
        Some(format!("{}{token}; Path=/v1; Max-Age={COOKIE_SECONDS}; HttpOnly; SameSite=Strict", self.cookie_start()))
    }

    /// The cookie's name and `=`. The name has the port in it, since a host's ports share their cookies.
    fn cookie_start(&self) -> String {
        format!("h3run_{}=", self.address.port())
    }
}

fn text_of<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

fn forbidden(message: impl std::fmt::Display) -> Refusal {
    Refusal::new(StatusCode::FORBIDDEN, "forbidden", message)
}

fn machine_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into()
}

pub fn random_hex<const BYTES: usize>() -> Result<String>
where
    [u8; BYTES]: ring::rand::RandomlyConstructable,
{
    let bytes = generate::<[u8; BYTES]>(&SystemRandom::new());
    Ok(hex::encode(bytes.map_err(|_| Error::failed("the system gives no random numbers"))?.expose()))
}

/// Reads the token, or makes one. It stays the same across restarts, until its file is deleted.
fn stored_token(path: &Path) -> Result<String> {
    let private = || Permissions::from_mode(0o600);
    if !path.exists() {
        let (file, token) = (PendingFile::of_own(path)?, random_hex::<TOKEN_BYTES>()?);
        file.attempt(|mut file| file.set_permissions(private()).and_then(|()| writeln!(file, "{token}")))?;
        file.commit()?;
    }
    let read = std::fs::set_permissions(path, private()).and_then(|()| std::fs::read_to_string(path));
    let token = read.map_err(|cause| Error::unreadable(path, cause))?.trim().to_string();
    if token.len() < TOKEN_BYTES || !token.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        let problem = format!("a token must be at least {TOKEN_BYTES} letters and digits");
        return Err(Error::bad_file(path, problem).remedy("delete the file, and a new one is made"));
    }
    Ok(token)
}
