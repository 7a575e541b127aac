//! Sends single HTTP requests, each through the proxy that its URL calls for.

use std::collections::HashMap;
use std::iter;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use ureq::http::{Method, Request, Response, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, Proxy};

use super::proxy::Proxies;
use super::settings::Settings;
use super::wait::{self, Background};
use crate::error::Error;

/// Why one attempt at a request failed, which decides whether it is tried again.
pub enum Failure {
    /// Another attempt may succeed.
    Transient(String),
    /// The server asks for a pause before the next attempt.
    RateLimited {
        answer: String,
        pause: Duration,
    },
    Final(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

impl From<ureq::Error> for Failure {
    fn from(error: ureq::Error) -> Self {
        Self::Transient(error.to_string())
    }
}

pub struct Transport {
    proxies: Proxies,
    timeout: Duration,
    /// An agent for each proxy, which keeps its connections open for the next request.
    agents: Mutex<HashMap<Option<Proxy>, Agent>>,
}

impl Transport {
    pub fn new(settings: &Settings) -> Self {
        Self { proxies: settings.proxies.clone(), timeout: settings.timeout, agents: Mutex::default() }
    }

    pub fn send(
        &self,
        method: &Method,
        url: &Uri,
        token: Option<&str>,
        from_byte: u64,
        stop: &AtomicBool,
    ) -> Result<Response<Body>, Failure> {
        wait::check(stop)?;
        let mut request = Request::builder().method(method).uri(url);
        if let Some(token) = token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        if from_byte > 0 {
            request = request.header("range", format!("bytes={from_byte}-"));
        }
        let proxy = self.proxies.for_url(url)?;
        let route = proxy.as_ref().map(|proxy| format!(", through the proxy {}:{}", proxy.host(), proxy.port()));
        let agent = self.agent(proxy);
        let call = Background::start(iter::once_with(move || agent.run(request.body(())?)))?;
        let outcome = call.next(stop)?.unwrap_or(Err(ureq::Error::ConnectionFailed));
        outcome.map_err(|error| Failure::Transient(format!("{error}{}", route.unwrap_or_default())))
    }

    fn agent(&self, proxy: Option<Proxy>) -> Agent {
        let mut agents = self.agents.lock().unwrap_or_else(PoisonError::into_inner);
        agents.entry(proxy.clone()).or_insert_with(|| new_agent(proxy, Some(self.timeout))).clone()
    }
}

fn new_agent(proxy: Option<Proxy>, timeout: Option<Duration>) -> Agent {
    // ring lacks post-quantum key exchange, but it is a small fraction of the C that aws-lc has to compile.
    #[allow(deprecated)]
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
    let config = Agent::config_builder()
        .tls_config(tls.build())
        .proxy(proxy)
        .user_agent(concat!("h3run/", env!("CARGO_PKG_VERSION")))
        .accept_encoding("identity")
        .http_status_as_error(false)
        .max_redirects(0)
        .timeout_resolve(timeout)
        .timeout_connect(timeout)
        .timeout_send_request(timeout)
        .timeout_recv_response(timeout)
        .timeout_per_read(timeout);
    config.build().into()
}
