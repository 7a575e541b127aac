//! What the unit tests and the tests of the command share: comparing, and saying what could not run.

use std::io::Write;
use std::path::PathBuf;

/// Says aloud that a test cannot run. If `H3RUN_REQUIRE` names `need`, the test fails instead.
pub fn skip(need: &str, reason: &str) {
    let is_required = std::env::var("H3RUN_REQUIRE").is_ok_and(|list| list.contains(need));
    assert!(!is_required, "H3RUN_REQUIRE asks for {need}, but {reason}");
    let thread = std::thread::current();
    // The harness would swallow `eprintln!`.
    _ = writeln!(std::io::stderr(), "SKIPPED {}: {reason}", thread.name().unwrap_or("a test"));
}

pub fn has_ffmpeg() -> bool {
    let runs = |program| std::process::Command::new(program).arg("-version").output().is_ok();
    let found = runs("ffmpeg") && runs("ffprobe");
    if !found {
        skip("ffmpeg", "ffmpeg or ffprobe is missing");
    }
    found
}

/// How much of these files is in the page cache. Where that cannot be measured, it says so aloud.
pub fn page_cache_bytes(files: &[PathBuf]) -> Option<u64> {
    const TMPFS_MAGIC: u32 = 0x0102_1994;
    let is_in_memory = rustix::fs::statfs(&files[0]).unwrap().f_type as u32 == TMPFS_MAGIC;
    let output =
        std::process::Command::new("fincore").args(["--bytes", "--noheadings", "--output", "RES"]).args(files).output();
    let Some(output) = output.ok().filter(|_| !is_in_memory) else {
        skip("fincore", "measuring the page cache needs util-linux's fincore, and a target folder on a disk");
        return None;
    };
    assert!(output.status.success(), "{output:?}");
    Some(String::from_utf8_lossy(&output.stdout).split_whitespace().map(|bytes| bytes.parse::<u64>().unwrap()).sum())
}

/// By `|actual - expected| / |expected|` over all elements. A NaN on either side fails.
#[track_caller]
pub fn assert_close(what: &str, actual: &[f32], expected: &[f32], limit: f64) {
    assert_eq!(actual.len(), expected.len(), "{what}");
    let norm = |values: &mut dyn Iterator<Item = f64>| values.map(|value| value * value).sum::<f64>().sqrt();
    let distance = norm(&mut actual.iter().zip(expected).map(|(&a, &e)| f64::from(a) - f64::from(e)));
    let allowed = limit * norm(&mut expected.iter().map(|&e| f64::from(e)));
    assert!(distance <= allowed, "{what}: the error is {:.2e}, and the limit {limit:.1e}", limit * distance / allowed);
}

#[test]
fn a_nan_is_close_to_nothing() {
    for (actual, expected) in [(f32::NAN, 1.0), (1.0, f32::NAN), (f32::NAN, f32::NAN)] {
        assert!(std::panic::catch_unwind(|| assert_close("", &[actual], &[expected], 1e9)).is_err());
    }
}
