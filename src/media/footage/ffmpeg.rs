//! Runs ffmpeg and ffprobe on one local file, with options that versions 4.4 to 8 share.

use std::ffi::{OsStr, OsString};
use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::thread::{self, JoinHandle};

use super::checks::open_file;
use crate::error::{Error, Result};

const STDERR_BYTES_MAX: u64 = 4096;
/// How the versions of ffmpeg say that they were built without a decoder. The last is for AV1, whose built-in decoder
/// only drives hardware.
const MISSING_DECODER_WORDS: [&str; 4] =
    ["Unknown decoder", "Decoder (codec ", "no decoder found", "hardware accelerated AV1 decoding"];

const INSTALL: &str = "install ffmpeg 4.4 or later (for example `apt install ffmpeg`) and put it on the PATH";

/// Fails unless ffmpeg and ffprobe start. It is for work that needs them only at its end.
pub fn check_ffmpeg() -> Result {
    for program in ["ffmpeg", "ffprobe"] {
        Command::new(program).arg("-version").stdin(Stdio::null()).output().map_err(|cause| {
            Error::bad_input(format!("it needs {program}, which did not start")).caused_by(cause).remedy(INSTALL)
        })?;
    }
    Ok(())
}

/// A running program. Dropping it stops and reaps the process.
pub struct Tool<'a> {
    program: &'a str,
    path: &'a Path,
    child: Child,
    /// The thread that drains the standard error, and returns its start.
    stderr: Option<JoinHandle<Vec<u8>>>,
}

impl<'a> Tool<'a> {
    /// Starts a program on a file. The options are split at spaces, so they must not contain any text from the user.
    pub fn start(program: &'a str, input_options: &str, path: &'a Path, output_options: &str) -> Result<Self> {
        open_file(path)?;
        // With `file:` in front, a name cannot be mistaken for an option or a URL. The protocol whitelist stops a
        // playlist from reaching the network.
        let mut url = OsString::from("file:");
        url.push(path);
        Self::spawn(program, input_options, (&url, Stdio::null()), path, output_options)
    }

    /// Starts ffmpeg on a stream that was taken out of the file at `path`.
    pub fn start_on(stream: File, input_options: &str, path: &'a Path, output_options: &str) -> Result<Self> {
        Self::spawn("ffmpeg", input_options, (OsStr::new("pipe:0"), stream.into()), path, output_options)
    }

    fn spawn(
        program: &'a str,
        input_options: &str,
        (url, stdin): (&OsStr, Stdio),
        path: &'a Path,
        output_options: &str,
    ) -> Result<Self> {
        let protocol = if url == "pipe:0" { "pipe" } else { "file" };
        let cannot_start = |cause: io::Error| {
            Error::bad_file(path, format!("reading it needs {program}, which did not start"))
                .caused_by(cause)
                .remedy(INSTALL)
        };
        let mut child = Command::new(program)
            .args(["-v", "error", "-protocol_whitelist", protocol])
            .args(input_options.split_whitespace())
            .arg("-i")
            .arg(url)
            .args(output_options.split_whitespace())
            .stdin(stdin)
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
        if MISSING_DECODER_WORDS.iter().any(|words| stderr.contains(words)) {
            let error = Error::bad_file(self.path, "the installed ffmpeg has no decoder for it");
            return Err(error.remedy(
                "install a full build, such as Debian's or Ubuntu's `ffmpeg`: HEIC needs HEVC, AVIF needs libdav1d, \
                 and a transparent WebM needs libvpx",
            ));
        }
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
