//! URLs: building the Hub's, and resolving those to which it redirects.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use ureq::http::Uri;
use url::Url;

const ESCAPED_IN_SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// Parses a whole http or https URL. Any other text gives `None`.
pub fn parse(text: &str) -> Option<Uri> {
    let url: Uri = text.parse().ok()?;
    (matches!(url.scheme_str()?, "http" | "https") && !url.host()?.is_empty()).then_some(url)
}

pub fn is_encrypted(url: &Uri) -> bool {
    url.scheme_str() == Some("https")
}

pub fn port(url: &Uri) -> u16 {
    url.port_u16().unwrap_or(if is_encrypted(url) { 443 } else { 80 })
}

pub fn have_same_origin(a: &Uri, b: &Uri) -> bool {
    let origin = |url: &Uri| (is_encrypted(url), url.host().map(str::to_ascii_lowercase), port(url));
    origin(a) == origin(b)
}

/// Adds segments to the path of `base`. They are escaped as `huggingface_hub` escapes them, which is more than `Url`
/// would, and a slash within one is escaped too.
pub fn below<'a>(base: &Uri, segments: impl IntoIterator<Item = &'a str>) -> String {
    let (scheme, authority) =
        (base.scheme_str().unwrap_or_default(), base.authority().map_or("", |part| part.as_str()));
    let escaped = segments.into_iter().map(|segment| format!("/{}", utf8_percent_encode(segment, ESCAPED_IN_SEGMENT)));
    format!("{scheme}://{authority}{}{}", base.path().trim_end_matches('/'), String::from_iter(escaped))
}

/// Resolves a `Location` header against the URL that sent it, as a browser does.
pub fn resolve(base: &Uri, location: &str) -> Option<Uri> {
    let mut url = Url::parse(&base.to_string()).ok()?.join(location).ok()?;
    url.set_fragment(None);
    parse(url.as_str())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_of_location_is_resolved() {
        let base = parse("https://hub.test/a/b/c?q").unwrap();
        for (location, expected) in [
            ("http://other.test:81/x?y=%22", "http://other.test:81/x?y=%22"),
            ("//other.test/x", "https://other.test/x"),
            ("/x/./y/../z?next=http://a/../b#part", "https://hub.test/x/z?next=http://a/../b"),
            ("x y", "https://hub.test/a/b/x%20y"),
            ("../../../x", "https://hub.test/x"),
            ("/x?a=%27b%27&Signature=c~d_e-%2B", "https://hub.test/x?a=%27b%27&Signature=c~d_e-%2B"),
            ("?r", "https://hub.test/a/b/c?r"),
        ] {
            assert_eq!(resolve(&base, location).unwrap().to_string(), expected);
        }
        assert_eq!(resolve(&base, "ftp://other.test/x"), None);
    }

    #[test]
    fn an_origin_is_a_scheme_a_host_and_a_port() {
        let is_same = |text| have_same_origin(&parse("https://hub.test/a").unwrap(), &parse(text).unwrap());
        assert!(is_same("https://HUB.test:443/b"));
        assert!(
            !["http://hub.test:443", "https://hub.test:444", "https://hub.test@other.test"].into_iter().any(is_same)
        );
    }
}
