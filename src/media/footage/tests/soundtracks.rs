//! A clip's sound keeps its place against the frames.

use std::path::Path;

use super::{Folder, assert_refused, read_sound};
use crate::media::footage::{Clip, Sound};
use crate::media::mp4::{Mp4Format, Mp4Writer, Quality, Tags};
use crate::testing::checks::has_ffmpeg;

const FRAMES: &str = "-f lavfi -i testsrc=s=32x32:r=24:d=2";
/// Silence, and a tone from 1 s on.
const BEEP: &str = "-f lavfi -i aevalsrc=gte(t\\,1)*cos(t*3000)/2:s=48000:d=1.5";

#[track_caller]
fn assert_beeps_at(path: &Path, expected_seconds: f64) {
    let [left, _] = read_sound(path, 999).unwrap();
    let seconds = left.iter().position(|sample| sample.abs() > 0.25).unwrap() as f64 / 32_000.0;
    // Matroska's timestamps are whole milliseconds.
    assert!((seconds - expected_seconds).abs() < 0.001, "{}: {seconds} s", path.display());
}

#[test]
fn an_encoders_delay_and_a_containers_start_do_not_shift_the_sound() {
    if !has_ffmpeg() {
        return;
    }
    let folder = Folder::new();
    for (codecs, name) in [
        ("mpeg4 -bf 2 -c:a aac", "a.mp4"),
        ("mpeg4 -c:a libmp3lame", "b.mp4"),
        ("mpeg4 -c:a aac", "a.mkv"),
        ("mpeg4 -c:a opus -strict -2", "b.mkv"),
        ("mpeg2video -bf 2 -c:a aac", "a.ts"),
        ("mpeg4 -bf 2 -c:a pcm_s16le", "a.avi"),
    ] {
        assert_beeps_at(&folder.ffmpeg(&format!("{FRAMES} {BEEP} -c:v {codecs}"), name), 1.0);
    }
    assert_beeps_at(&folder.ffmpeg(&format!("{BEEP} -c:a opus -strict -2 -output_ts_offset 9"), "alone.opus"), 1.0);
}

#[test]
fn the_sound_of_our_own_mp4_does_not_shift() {
    if !has_ffmpeg() {
        return;
    }
    let format = Mp4Format { width: 32, height: 32, frames_per_second: 24, sample_rate_hz: 32_000 };
    let mut writer = Mp4Writer::new(tempfile::tempfile().unwrap(), format, Quality::High).unwrap();
    for _ in 0..22 {
        writer.push_frame(&[0; 32 * 32 * 3]).unwrap();
    }
    writer.push_sound([&[[0.0; 8000], [0.5; 8000]].concat(); 2]).unwrap();
    let clip = tempfile::NamedTempFile::new().unwrap();
    writer.finish(clip.as_file(), &Tags::default()).unwrap();
    assert_beeps_at(clip.path(), 0.25);
    let sound = Sound::probe(clip.path(), 22).unwrap();
    assert_eq!((sound.samples, sound.is_cut), (29_333, false));
}

#[test]
fn a_late_track_gets_silence_and_an_early_one_loses_its_start() {
    if !has_ffmpeg() {
        return;
    }
    let folder = Folder::new();
    folder.ffmpeg(&format!("{FRAMES} {BEEP} -c:v mpeg2video -c:a alac"), "level.mov");
    let shifted = |picture_seconds: f32, sound_seconds: f32, codec: &str, name| {
        let inputs = format!("-itsoffset {picture_seconds} -i level.mov -itsoffset {sound_seconds} -i level.mov");
        folder.ffmpeg(&format!("{inputs} -map 0:v -map 1:a -c:v copy -c:a {codec}"), name)
    };
    for (codec, name) in [("copy", "a.mov"), ("aac", "a.ts")] {
        assert_beeps_at(&shifted(0.0, 0.5, codec, name), 1.5);
        assert_beeps_at(&shifted(0.5, 0.0, codec, name), 0.5);
    }
    let sound = Sound::probe(&shifted(0.0, 1.75, "copy", "a.mov"), 24).unwrap();
    assert!(sound.is_cut && sound.read(0..sound.samples).unwrap() == [[0.0; 32_000]; 2]);
    let path = shifted(1.75, 0.0, "copy", "a.mov");
    assert_refused(Sound::probe(&path, 24), &path, "has no sound");
    assert!(Clip::probe(&path, 24).unwrap().sound(24).unwrap().is_none());
}

#[test]
fn a_clip_that_starts_between_key_frames_keeps_its_sync() {
    if !has_ffmpeg() {
        return;
    }
    let folder = Folder::new();
    folder.ffmpeg(&format!("{FRAMES} {BEEP} -c:v mpeg2video -g 12 -c:a aac"), "whole.mp4");
    // An edit list hides the frames before the cut. In a broadcast, they are there but cannot be decoded.
    assert_beeps_at(&folder.ffmpeg("-ss 0.25 -i whole.mp4 -c copy", "cut.mp4"), 0.75);
    let broadcast = folder.ffmpeg("-i whole.mp4 -ss 0.25 -c copy -copyinkf", "cut.ts");
    assert_eq!(Clip::probe(&broadcast, 99).unwrap().frames, 36);
    assert_beeps_at(&broadcast, 0.5);
}

#[test]
fn a_gap_in_the_track_becomes_silence() {
    if !has_ffmpeg() {
        return;
    }
    let folder = Folder::new();
    let gap = "-af aselect=not(between(t\\,0.25\\,0.75))";
    assert_beeps_at(&folder.ffmpeg(&format!("{FRAMES} {BEEP} {gap} -c:v mpeg4 -c:a pcm_s16le"), "a.mkv"), 1.0);
}
