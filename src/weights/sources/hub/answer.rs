//! Reads what a server says when it refuses a request.

use std::io::Read;
use std::time::Duration;

use ureq::Body;
use ureq::http::{Response, Uri};

const MESSAGE_BYTES_MAX: u64 = 400;

pub fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// Describes a refusal: the host, the status, and the server's own explanation if it gives one.
pub fn describe(url: &Uri, response: &mut Response<Body>) -> String {
    let answer = format!("{} answered {}", url.host().unwrap_or_default(), response.status());
    let mut message = response.headers().get("x-error-message").map_or(Vec::new(), |value| value.as_bytes().into());
    // Mirrors explain themselves in the body.
    if message.is_empty() && response.body().mime_type().is_none_or(|kind| kind == "text/plain") {
        _ = response.body_mut().as_reader().take(MESSAGE_BYTES_MAX).read_to_end(&mut message);
    }
    message.truncate(MESSAGE_BYTES_MAX as usize);
    // Control characters would let a server rewrite the user's terminal.
    match String::from_utf8_lossy(&message).replace(char::is_control, " ").trim() {
        "" => answer,
        message => format!("{answer} ({message})"),
    }
}

/// How long the server asks us to stay away, if it says.
pub fn requested_pause(response: &Response<Body>) -> Option<Duration> {
    // The Hub sends `RateLimit: "api";r=0;t=55`, with the requests remaining and the seconds until the next window.
    // It sends this header with every response, so only a limit that is used up explains a refusal.
    let limits = header(response, "ratelimit").into_iter().flat_map(|limits| limits.split(','));
    let window_seconds = limits.filter_map(|limit| {
        let parameter = |name| {
            let mut pairs = limit.split(';').filter_map(|pair| pair.split_once('='));
            pairs.find(|(key, _)| key.trim() == name)?.1.trim().parse::<u32>().ok()
        };
        if parameter("r") == Some(0) { parameter("t") } else { None }
    });
    let retry_seconds = header(response, "retry-after").and_then(|text| text.trim().parse().ok());
    // Both are whole seconds and may be rounded down, so one more avoids arriving just too early.
    window_seconds.chain(retry_seconds).max().map(|seconds| Duration::from_secs(u64::from(seconds) + 1))
}
