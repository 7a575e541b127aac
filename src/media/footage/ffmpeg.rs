//! Runs ffmpeg and ffprobe on one local file, with options that versions 4.4 to 8 share.

use std::ffi::OsString;
use std::fmt::Display;
use std::io::{self, Read};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::thread::{self, JoinHandle};

use serde_json::Value;

use super::open_file;
use crate::error::{Error, Result};

const COMPLAINT_BYTES_MAX: u64 = 4096;

/// A running program. Dropping it stops and reaps the process.
pub struct Tool<'a> {
    program: &'a str,
    path: &'a Path,
    child: Child,
    complaints: Option<JoinHandle<Vec<u8>>>,
}

impl<'a> Tool<'a> {
    /// The options are split at spaces, so they must hold nothing of the user's.
    pub fn start(program: &'a str, input_options: &str, path: &'a Path, output_options: &str) -> Result<Self> {
        open_file(path)?;
        // The prefix keeps a name from being taken for an option or an address, and the whitelist binds playlists.
        let mut url = OsString::from("file:");
        url.push(path);
        let cannot_start = |cause| {
            let remedy = "Install ffmpeg 4.4 or later (for example `apt install ffmpeg`) and put it on the PATH";
            Error::bad_file(path, format!("clips and sounds need {program}, which did not start: {cause}. {remedy}"))
        };
        let mut child = Command::new(program)
            .args(["-v", "error", "-protocol_whitelist", "file"])
            .args(input_options.split_whitespace())
            .arg("-i")
            .arg(url)
            .args(output_options.split_whitespace())
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            // Ctrl-C must reach only us, or the child's exit would look like a bad file.
            .process_group(0)
            .spawn()
            .map_err(cannot_start)?;
        let stderr = child.stderr.take();
        let mut tool = Self { program, path, child, complaints: None };
        let drain = stderr.map(|stderr| thread::Builder::new().spawn(|| drain_keeping_start(stderr)));
        tool.complaints = drain.transpose().map_err(cannot_start)?;
        Ok(tool)
    }

    /// Comes back short only if the output has ended and the program succeeded.
    pub fn read_up_to(&mut self, byte_count: u64, bytes: &mut Vec<u8>) -> Result {
        let read = self.by_ref().take(byte_count).read_to_end(bytes).map_err(|cause| self.failure(cause))?;
        if (read as u64) < byte_count { self.finish() } else { Ok(()) }
    }

    /// Call this once the output has ended.
    pub fn finish(&mut self) -> Result {
        let status = self.child.wait().map_err(|cause| self.failure(cause))?;
        if status.success() {
            return Ok(());
        }
        let complaints = self.complaints.take().and_then(|thread| thread.join().ok()).unwrap_or_default();
        let complaints = String::from_utf8_lossy(&complaints);
        let cause = complaints.lines().next().map_or(status.to_string(), |line| {
            // The prefix is a memory address or the file's name.
            let tagged = line.strip_prefix('[').and_then(|rest| rest.rsplit_once("] ")).map(|(_, text)| text);
            tagged.or(line.strip_prefix(&format!("file:{}: ", self.path.display()))).unwrap_or(line).to_owned()
        });
        Err(self.failure(cause))
    }

    pub fn failure(&self, cause: impl Display) -> Error {
        let remedy = "Check that it plays, and export it again as MP4 or WAV";
        Error::bad_file(self.path, format!("{} cannot read it ({cause}). {remedy}", self.program))
    }
}

impl Read for Tool<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.child.stdout.as_mut().map_or(Ok(0), |stdout| stdout.read(bytes))
    }
}

impl Drop for Tool<'_> {
    fn drop(&mut self) {
        // Where the program is a wrapper script, it is the closed pipe that stops the real one.
        self.child.stdout = None;
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

/// A full pipe would block the child.
fn drain_keeping_start(mut stderr: impl Read) -> Vec<u8> {
    let mut start = Vec::new();
    _ = stderr.by_ref().take(COMPLAINT_BYTES_MAX).read_to_end(&mut start);
    _ = io::copy(&mut stderr, &mut io::sink());
    start
}

/// What ffprobe says of a file's container and streams.
pub struct Contents(Value);

impl Contents {
    pub fn of(path: &Path) -> Result<Self> {
        let mut ffprobe = Tool::start("ffprobe", "", path, "-show_streams -show_entries format=format_name -of json")?;
        let mut json = Vec::new();
        ffprobe.read_up_to(u64::MAX, &mut json)?;
        serde_json::from_str(&String::from_utf8_lossy(&json)).map(Self).map_err(|cause| ffprobe.failure(cause))
    }

    pub fn container(&self) -> &str {
        self.0["format"]["format_name"].as_str().unwrap_or_default()
    }

    /// The first stream of "video" or "audio". Cover pictures do not count.
    pub fn stream(&self, kind: &str) -> Option<&Value> {
        let mut streams = self.0["streams"].as_array()?.iter();
        streams.find(|stream| stream["codec_type"] == kind && stream["disposition"]["attached_pic"] != 1)
    }
}

/// A field such as `1920`, `"44100"`, `"30000/1001"` or `"4:3"`. ffprobe writes zeros for what it does not know.
pub fn positive(field: &Value) -> Option<f64> {
    let value = field.as_f64().or_else(|| {
        let text = field.as_str()?;
        let (numerator, denominator) = text.split_once(['/', ':']).unwrap_or((text, "1"));
        Some(numerator.parse::<f64>().ok()? / denominator.parse::<f64>().ok()?)
    });
    value.filter(|value| value.is_finite() && *value > 0.0)
}
