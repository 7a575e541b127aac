//! The modules of `src/` import in one direction, and only `cli` prints.

#[path = "common/paths.rs"]
mod paths;

use std::path::{Path, PathBuf};

/// A module may use only those in later rows. Unit tests may also use `testing`.
const LAYERS: [&[&str]; 11] = [
    &["cli"],
    &["doctor", "server"],
    &["engine"],
    &["job"],
    &["output"],
    &["request"],
    &["store"],
    &["weights", "media", "memory", "prompt_help"],
    &["runtime"],
    &["events"],
    &["error"],
];
const WAYS_TO_PRINT: [&str; 6] = ["print!", "println!", "dbg!", "io::stdout", "io::stderr", "ProgressBar"];

/// Each Rust file of a layer, by its path within `src/`, with its text but for the comments.
fn sources() -> Vec<(PathBuf, String)> {
    let root = paths::in_checkout("src");
    let (mut paths, mut sources) = (vec![root.clone()], Vec::new());
    while let Some(path) = paths.pop() {
        if path.is_dir() {
            paths.extend(path.read_dir().unwrap().map(|entry| entry.unwrap().path()));
        } else if path.extension().is_some_and(|ending| ending == "rs") {
            let text = std::fs::read_to_string(&path).unwrap();
            let code = Vec::from_iter(text.lines().filter(|line| !line.trim_start().starts_with("//"))).join("\n");
            sources.push((path.strip_prefix(&root).unwrap().to_owned(), code));
        }
    }
    sources.retain(|(path, _)| !["lib", "main", "testing"].contains(&top_module(path)));
    assert!(sources.len() > 100);
    sources
}

fn top_module(path: &Path) -> &str {
    path.iter().next().unwrap().to_str().unwrap().trim_end_matches(".rs")
}

fn row_of(module: &str) -> Option<usize> {
    LAYERS.iter().position(|row| row.contains(&module))
}

/// The part of a file that comes before its unit tests, if it is not all tests.
fn outside_tests<'a>(path: &Path, code: &'a str) -> &'a str {
    let is_test = path.iter().any(|name| ["tests", "tests.rs", "testing.rs"].iter().any(|test| name == *test));
    if is_test { "" } else { code.split("#[cfg(test)]\nmod tests {").next().unwrap() }
}

/// The top modules that the code names and must not.
fn wrong_imports<'a>(path: &Path, code: &'a str) -> Vec<&'a str> {
    let own = top_module(path);
    let own_row = row_of(own).unwrap_or_else(|| panic!("add `{own}` to LAYERS"));
    // A grouped import gives an empty name, and is refused, since it could hide any module.
    let named = code.split("crate::").skip(1).map(|rest| rest.split(|c: char| !c.is_alphanumeric() && c != '_').next());
    let is_allowed = |name: &&str| [own, "testing"].contains(name) || row_of(name).is_some_and(|row| row > own_row);
    let mut wrong = Vec::from_iter(named.flatten().filter(|name| !is_allowed(name)));
    // A chain of `super` that is as long as the file is deep would reach the other layers too.
    let depth = path.iter().count() - usize::from(path.ends_with("mod.rs"));
    wrong.extend(outside_tests(path, code).contains(&"super::".repeat(depth)).then_some("super"));
    wrong
}

#[test]
fn imports_point_one_way() {
    for (path, code) in sources() {
        assert_eq!(wrong_imports(&path, &code), [""; 0], "in src/{}", path.display());
    }
}

#[test]
fn an_import_that_points_up_or_sideways_is_found() {
    let code =
        "use crate::cli::say; use crate::media::Fit; use crate::runtime::cpu; use crate::{a}; use super::super::b;";
    assert_eq!(wrong_imports(Path::new("weights/find.rs"), code), ["cli", "media", "", "super"]);
}

#[test]
fn only_the_command_line_prints() {
    for (path, code) in sources().iter().filter(|(path, _)| top_module(path) != "cli") {
        let found = WAYS_TO_PRINT.iter().find(|way| outside_tests(path, code).contains(*way));
        assert_eq!(found, None, "src/{} should emit an event instead", path.display());
    }
}
