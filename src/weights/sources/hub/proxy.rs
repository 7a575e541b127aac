//! Chooses the proxy for each URL from the usual environment variables.
//!
//! ureq can read them itself, but it prefers `ALL_PROXY` to all others, and connects directly if that names SOCKS.

use std::net::IpAddr;

use ureq::http::Uri;
use ureq::{Proxy, ProxyProtocol};

use super::address;
use crate::error::{Error, Result};

/// An environment variable that names a proxy. It is not `Debug`, because a proxy's URL may hold a password.
#[derive(Clone)]
struct Variable {
    name: String,
    value: String,
}

#[derive(Clone, Default)]
pub struct Proxies {
    http: Option<Variable>,
    https: Option<Variable>,
    /// The hosts that are reached directly, separated by commas.
    exceptions: String,
}

impl Proxies {
    pub(super) fn from_variables(lookup: impl Fn(&str) -> Option<String>) -> Self {
        // As in Python, a lower-case variable hides its upper-case form even when it is empty.
        let read = |name: &str| {
            let mut names = [name.into(), name.to_uppercase()].into_iter();
            let variable = names.find_map(|name: String| Some(Variable { value: lookup(&name)?.trim().into(), name }));
            variable.filter(|variable| !variable.value.is_empty())
        };
        Self {
            http: read("http_proxy").or_else(|| read("all_proxy")),
            https: read("https_proxy").or_else(|| read("all_proxy")),
            exceptions: read("no_proxy").map(|variable| variable.value.to_lowercase()).unwrap_or_default(),
        }
    }

    /// The proxy for a URL, or `None` for a direct connection. One that cannot be used is an error only when a URL
    /// needs it.
    pub(super) fn for_url(&self, url: &Uri) -> Result<Option<Proxy>> {
        let (variable, scheme) = if address::is_encrypted(url) { (&self.https, "https") } else { (&self.http, "http") };
        let is_excepted = self.exceptions.split(',').any(|exception| matches(exception.trim(), url));
        if is_excepted {
            return Ok(None);
        }
        let Some(Variable { name, value }) = variable else { return Ok(None) };
        let problem = match Proxy::new(&if value.contains("://") { value.clone() } else { format!("http://{value}") }) {
            Ok(proxy) if matches!(proxy.protocol(), ProxyProtocol::Http | ProxyProtocol::Https) => {
                return Ok(Some(proxy));
            }
            Ok(_) => "names a SOCKS proxy, which h3run cannot use",
            Err(_) => "is not the URL of an HTTP proxy",
        };
        Err(Error::bad_input(format!("{name} {problem}")).remedy(format!(
            "set {scheme}_proxy to one such as http://host:3128, or add {} to no_proxy",
            url.host().unwrap_or_default()
        )))
    }
}

/// Whether an exception covers a URL. An exception is `*`, an address, a network such as `10.0.0.0/8`, or a domain,
/// which includes its subdomains.
fn matches(exception: &str, url: &Uri) -> bool {
    let host = url.host().unwrap_or_default().trim_matches(['[', ']']).to_lowercase();
    let without_port = exception.strip_suffix(&format!(":{}", address::port(url)));
    let is_named = |name: &str| {
        let name = name.trim_start_matches(['*', '.']).trim_matches(['[', ']']);
        !name.is_empty() && (host == name || host.ends_with(&format!(".{name}")))
    };
    exception == "*"
        || is_named(exception)
        || without_port.is_some_and(is_named)
        || is_in_network(&host, exception) == Some(true)
}

fn is_in_network(host: &str, network: &str) -> Option<bool> {
    let (first_address, prefix_bits) = network.split_once('/')?;
    let shared_bits = match (host.parse().ok()?, first_address.parse().ok()?) {
        (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
        (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
        _ => return None,
    };
    Some(shared_bits >= prefix_bits.parse().ok()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The proxy's host, `direct`, or the error. Nothing is contacted.
    fn route(variables: &str, url: &str) -> String {
        let lookup = |name: &str| {
            variables.split(' ').find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
        };
        match Proxies::from_variables(lookup).for_url(&address::parse(url).unwrap()) {
            Ok(proxy) => proxy.map_or("direct".into(), |proxy| proxy.host().into()),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn the_schemes_own_variable_comes_first_and_lower_case_before_upper() {
        for (variables, expected) in [
            ("ALL_PROXY=socks5://a HTTPS_PROXY=http://b https_proxy=c:3128 http_proxy=http://d", "c"),
            ("all_proxy=socks5://a HTTPS_PROXY=http://b", "b"),
            ("ALL_PROXY=http://a all_proxy=http://b http_proxy=http://d", "b"),
            ("HTTPS_PROXY=http://b https_proxy= http_proxy=http://d", "direct"),
        ] {
            assert_eq!(route(variables, "https://hub.test"), expected, "{variables}");
        }
        assert_eq!(route("https_proxy=http://c http_proxy=http://d", "http://hub.test"), "d");
    }

    #[test]
    fn no_proxy_takes_domains_ports_and_networks() {
        let is_direct = |list: &str, url| route(&format!("all_proxy=socks5://a NO_PROXY={list}"), url) == "direct";
        for list in ["*", "x,Hub.test", ".hub.test", "*.test", "cdn.hub.test:443"] {
            assert!(is_direct(list, "https://cdn.hub.test"), "{list}");
        }
        for list in ["", "ub.test", "hub.test:80", ","] {
            assert!(!is_direct(list, "https://cdn.hub.test"), "{list}");
        }
        assert!(is_direct("10.0.0.0/8", "http://10.1.2.3") && !is_direct("10.0.0.0/16", "http://10.1.2.3"));
        assert!(is_direct("::1", "http://[::1]:8080"));
    }

    #[test]
    fn an_unusable_proxy_is_refused_without_showing_its_password() {
        for (value, problem) in [("socks5h://me:secret@a", "SOCKS"), ("ftp://me:secret@a", "not the URL")] {
            let error = route(&format!("ALL_PROXY={value}"), "https://hub.test");
            assert!(error.starts_with("ALL_PROXY") && error.contains(problem) && !error.contains("secret"), "{error}");
        }
    }
}
