//! Fetches one small file that is not on the Hub, and is known by its hash. It obeys the Hub's settings for proxies,
//! timeouts and offline mode, and never sends the token.

use super::address;
use super::settings::Settings;
use super::transport::{Failure, Transport};
use super::wait::never_stop;
use crate::error::{Error, Result};
use crate::events::{WeightsEvent, emit};
use crate::runtime::cache;
use ring::digest::{SHA256, digest};
use std::path::Path;
use ureq::http::Method;

const FILE_BYTES_MAX: u64 = 256 << 20;

pub struct PinnedFile<'a> {
    pub url: &'a str,
    pub sha256: &'a str,
}

impl PinnedFile<'_> {
    pub fn is_at(&self, path: &Path) -> bool {
        std::fs::read(path).is_ok_and(|bytes| self.matches(&bytes))
    }

    fn matches(&self, bytes: &[u8]) -> bool {
        hex::encode(digest(&SHA256, bytes)) == self.sha256
    }

    /// Downloads the file, and writes it only if its hash is right. The caller adds the remedy to an error.
    pub fn fetch(&self, path: &Path, settings: &Settings) -> Result {
        if settings.offline {
            return Err(Error::bad_input(format!("{} is not in the cache, and offline mode is on", self.url)));
        }
        emit(WeightsEvent::FetchingPinned { url: self.url, path });
        let failed = |cause: &str| Error::failed(format!("cannot fetch {}: {cause}", self.url));
        let bytes = self.download(settings).map_err(|failure| match failure {
            Failure::Transient(cause) | Failure::RateLimited { answer: cause, .. } => failed(&cause),
            Failure::Final(error) => error,
        })?;
        if !self.matches(&bytes) {
            return Err(failed(&format!("what arrived does not have the SHA-256 {}", self.sha256)));
        }
        cache::write(path, &bytes).map_err(|error| Error::failed("cannot write it").at(path.display()).caused_by(error))
    }

    fn download(&self, settings: &Settings) -> Result<Vec<u8>, Failure> {
        let url = address::parse(self.url).ok_or_else(|| Failure::Transient("it is no URL".into()))?;
        let mut response = Transport::new(settings).send(&Method::GET, &url, None, 0, &never_stop())?;
        if !response.status().is_success() {
            return Err(Failure::Transient(format!("the server answered {}", response.status())));
        }
        Ok(response.body_mut().with_config().limit(FILE_BYTES_MAX).read_to_vec()?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::{BufRead, BufReader, Write};
    use std::net::TcpListener;

    /// The SHA-256 of "abc".
    const HASH: &str = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";

    /// Answers one request. Returns what the fetch gave, and the request's headers.
    fn fetch_from(status: &str, body: &str, path: &Path) -> (Result, String) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = &format!("http://{}/file", listener.local_addr().unwrap());
        let lookup = |name: &str| (name == "HF_TOKEN").then(|| "secret".to_string());
        let settings = Settings::from_variables(lookup, Some(path.into())).unwrap();
        std::thread::scope(|scope| {
            let server = scope.spawn(|| {
                let (mut stream, _) = listener.accept().unwrap();
                let request =
                    BufReader::new(&stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
                write!(stream, "HTTP/1.1 {status}\r\ncontent-length: {}\r\n\r\n{body}", body.len()).unwrap();
                request
            });
            (PinnedFile { url, sha256: HASH }.fetch(path, &settings), server.join().unwrap())
        })
    }

    #[test]
    fn only_a_file_with_the_right_hash_is_kept_and_no_token_is_sent() {
        let folder = tempfile::tempdir().unwrap();
        let (path, file) = (folder.path().join("new/file"), PinnedFile { url: "", sha256: HASH });
        for (status, body, cause) in [("200 OK", "abd", "does not have the SHA-256"), ("404 Not Found", "abc", "404")] {
            let error = fetch_from(status, body, &path).0.unwrap_err().to_string();
            assert!(error.contains(cause) && !path.exists(), "{error}");
        }
        let (result, request) = fetch_from("200 OK", "abc", &path);
        assert!(result.is_ok() && file.is_at(&path) && !request.contains("secret"), "{request}");
        std::fs::write(&path, "ab").unwrap();
        assert!(!file.is_at(&path));
    }
}
