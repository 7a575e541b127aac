//! Runs ffmpeg and ffprobe on one local file, with options that versions 4.4 to 8 share.

use std::ffi::OsString;
use std::fmt::Display;
use std::io::{self, Read};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::thread::{self, JoinHandle};

use serde_json::Value;

use super::checks::open_file;
use crate::error::{Error, Result};

const STDERR_BYTES_MAX: u64 = 4096;

/// A running program. Dropping it stops and reaps the process.
pub struct Tool<'a> {
    program: &'a str,
    path: &'a Path,
    child: Child,
    /// The thread that drains the standard error, and returns its start.
    stderr: Option<JoinHandle<Vec<u8>>>,
}

impl<'a> Tool<'a> {
    /// The options are split at spaces, so they must not contain any text from the user.
    pub fn start(program: &'a str, input_options: &str, path: &'a Path, output_options: &str) -> Result<Self> {
        open_file(path)?;
        // With `file:` in front, a name cannot be mistaken for an option or a URL. The protocol whitelist stops a
        // playlist from reaching the network.
        let mut url = OsString::from("file:");
        url.push(path);
        let cannot_start = |cause: io::Error| {
            let remedy = "install ffmpeg 4.4 or later (for example `apt install ffmpeg`) and put it on the PATH";
            Error::bad_file(path, format!("clips and sounds need {program}, which did not start"))
                .caused_by(cause)
                .remedy(remedy)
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
            // Its own process group keeps Ctrl-C from the child, whose exit would otherwise look like a bad file.
            .process_group(0)
            .spawn()
            .map_err(cannot_start)?;
        let stderr = child.stderr.take();
        let mut tool = Self { program, path, child, stderr: None };
        let drain = stderr.map(|stderr| thread::Builder::new().spawn(|| drain_keeping_start(stderr)));
        tool.stderr = drain.transpose().map_err(cannot_start)?;
        Ok(tool)
    }

    /// Appends `byte_count` bytes of output, or fewer if the program has finished successfully.
    pub fn read_up_to(&mut self, byte_count: u64, bytes: &mut Vec<u8>) -> Result {
        let read = self.by_ref().take(byte_count).read_to_end(bytes).map_err(|cause| self.failure(cause))?;
        if (read as u64) < byte_count { self.finish() } else { Ok(()) }
    }

    /// Waits for the program, and turns a failure into an error. Call this only after the output has ended.
    pub fn finish(&mut self) -> Result {
        let status = self.child.wait().map_err(|cause| self.failure(cause))?;
        if status.success() {
            return Ok(());
        }
        let stderr = self.stderr.take().and_then(|thread| thread.join().ok()).unwrap_or_default();
        let stderr = String::from_utf8_lossy(&stderr);
        let cause = stderr.lines().next().map_or(status.to_string(), |line| {
            // ffmpeg starts the line with `[demuxer @ address] ` or with the file's name, and neither helps the user.
            let tagged = line.strip_prefix('[').and_then(|rest| rest.rsplit_once("] ")).map(|(_, text)| text);
            tagged.or(line.strip_prefix(&format!("file:{}: ", self.path.display()))).unwrap_or(line).to_owned()
        });
        Err(self.failure(cause))
    }

    pub fn failure(&self, cause: impl Display) -> Error {
        let remedy = "check that it plays, and export it again as MP4 or WAV";
        Error::bad_file(self.path, format!("{} cannot read it ({cause})", self.program)).remedy(remedy)
    }
}

impl Read for Tool<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.child.stdout.as_mut().map_or(Ok(0), |stdout| stdout.read(bytes))
    }
}

impl Drop for Tool<'_> {
    fn drop(&mut self) {
        // If the program is a wrapper script, killing it leaves the real ffmpeg running. Closing the pipe stops that.
        self.child.stdout = None;
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

/// Reads to the end, because a full pipe would block the child, but keeps only the start.
fn drain_keeping_start(mut stderr: impl Read) -> Vec<u8> {
    let mut start = Vec::new();
    _ = stderr.by_ref().take(STDERR_BYTES_MAX).read_to_end(&mut start);
    _ = io::copy(&mut stderr, &mut io::sink());
    start
}

/// What ffprobe says of a file's container and streams.
pub struct FileStreams(Value);

impl FileStreams {
    pub fn of(path: &Path) -> Result<Self> {
        let mut ffprobe = Tool::start("ffprobe", "", path, "-show_streams -show_entries format=format_name -of json")?;
        let mut json = Vec::new();
        ffprobe.read_up_to(u64::MAX, &mut json)?;
        serde_json::from_str(&String::from_utf8_lossy(&json)).map(Self).map_err(|cause| ffprobe.failure(cause))
    }

    pub fn container(&self) -> &str {
        self.0["format"]["format_name"].as_str().unwrap_or_default()
    }

    /// The first stream whose `kind` is "video" or "audio", as asked. Cover art does not count as video.
    pub fn stream(&self, kind: &str) -> Option<&Value> {
        let mut streams = self.0["streams"].as_array()?.iter();
        streams.find(|stream| stream["codec_type"] == kind && stream["disposition"]["attached_pic"] != 1)
    }
}

/// Parses a field such as `1920`, `"44100"`, `"30000/1001"` or `"4:3"`. Zero becomes `None`, because ffprobe writes
/// zero for a value that it does not know.
pub fn positive(field: &Value) -> Option<f64> {
    let value = field.as_f64().or_else(|| {
        let text = field.as_str()?;
        let (numerator, denominator) = text.split_once(['/', ':']).unwrap_or((text, "1"));
        Some(numerator.parse::<f64>().ok()? / denominator.parse::<f64>().ok()?)
    });
    value.filter(|value| value.is_finite() && *value > 0.0)
}
