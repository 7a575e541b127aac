mod animations;
mod clips;
mod colours;
mod kinds;
mod masks;
mod photos;
mod pictures;
mod sounds;
mod soundtracks;
mod tracks;

use std::fmt::Debug;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::{Clip, Picture, Sound};
use crate::error::Result;

struct Folder(tempfile::TempDir);

impl Folder {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) -> PathBuf {
        let path = self.0.path().join(name);
        std::fs::write(&path, bytes).unwrap();
        path
    }

    fn ffmpeg(&self, options: &str, name: &str) -> PathBuf {
        let path = self.0.path().join(name);
        let mut command = Command::new("ffmpeg");
        command.current_dir(&self.0).args(["-v", "error", "-y"]).args(options.split_whitespace()).arg(&path);
        let output = command.output().unwrap();
        assert!(output.status.success(), "{options}: {}", String::from_utf8_lossy(&output.stderr));
        path
    }
}

fn frames(path: &Path, frames_max: u32) -> Vec<Picture> {
    let (clip, mut frames) = (Clip::probe(path, frames_max).unwrap(), Vec::new());
    let keep = |frame: Picture| {
        assert_eq!((frame.size, frame.rgb.len() as u32), (clip.size, clip.size[0] * clip.size[1] * 3));
        frames.push(frame);
        Ok(())
    };
    clip.for_each_frame(0..clip.frames, keep).unwrap();
    assert_eq!(frames.len() as u32, clip.frames);
    frames
}

fn pixel(picture: &Picture, [x, y]: [u32; 2]) -> [u8; 3] {
    picture.rgb.as_chunks().0[(y * picture.size[0] + x) as usize]
}

#[track_caller]
fn assert_near(what: &str, actual: [u8; 3], expected: [u8; 3], levels_max: u8) {
    let is_near = actual.iter().zip(expected).all(|(actual, expected)| actual.abs_diff(expected) <= levels_max);
    assert!(is_near, "{what}: {actual:?}, not {expected:?}");
}

fn read_sound(path: &Path, frames_max: u32) -> Result<[Vec<f32>; 2]> {
    Sound::probe(path, frames_max).and_then(|sound| sound.read(0..sound.samples))
}

#[track_caller]
fn assert_refused<T: Debug>(result: Result<T>, path: &Path, words: &str) {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), crate::error::ErrorKind::BadInput, "{error}");
    let message = error.to_string();
    assert!(message.starts_with(path.to_str().unwrap()) && message.contains(words), "{message}");
}

fn position(bytes: &[u8], pattern: &[u8]) -> usize {
    bytes.windows(pattern.len()).position(|window| window == pattern).unwrap()
}
