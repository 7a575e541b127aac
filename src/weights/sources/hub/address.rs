//! URLs: building the Hub's, and resolving those to which it redirects.

use percent_encoding::{AsciiSet, CONTROLS, NON_ALPHANUMERIC, utf8_percent_encode};
use ureq::http::Uri;

const ESCAPED_IN_SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
/// These characters are illegal in a URL, but some servers send them unescaped, and browsers accept that.
const ESCAPED_IN_LOCATION: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'`');

/// `None` unless the text is a whole http or https URL.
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

/// Adds segments to the path of `base`. A slash within a segment is escaped.
pub fn below<'a>(base: &Uri, segments: impl IntoIterator<Item = &'a str>) -> String {
    let escaped = segments.into_iter().map(|segment| format!("/{}", utf8_percent_encode(segment, ESCAPED_IN_SEGMENT)));
    format!("{}{}{}", root(base), base.path().trim_end_matches('/'), String::from_iter(escaped))
}

/// Resolves a `Location` header against the URL that sent it, as RFC 3986 describes in section 5.
pub fn resolve(base: &Uri, location: &str) -> Option<Uri> {
    let location = utf8_percent_encode(location.split('#').next()?, ESCAPED_IN_LOCATION).to_string();
    let (path, query) = location.split_at(location.find('?').unwrap_or(location.len()));
    let has_scheme = path.split('/').next()?.contains(':');
    let path = match path {
        _ if has_scheme => return parse(&location),
        _ if path.starts_with("//") => return parse(&format!("{}:{location}", base.scheme_str()?)),
        _ if path.starts_with('/') => path.into(),
        "" => base.path().into(),
        _ => format!("{}/{path}", base.path().rsplit_once('/')?.0),
    };
    parse(&format!("{}/{}{query}", root(base), without_dot_segments(&path)))
}

fn root(url: &Uri) -> String {
    format!("{}://{}", url.scheme_str().unwrap_or_default(), url.authority().map_or("", |part| part.as_str()))
}

/// The result has no leading slash.
fn without_dot_segments(absolute_path: &str) -> String {
    let mut kept = Vec::new();
    for segment in absolute_path.split('/').skip(1) {
        match segment {
            "." => {}
            ".." => _ = kept.pop(),
            _ => kept.push(segment),
        }
    }
    kept.join("/")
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
