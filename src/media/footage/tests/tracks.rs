//! Which of a file's tracks are used, and whether the file is whole.

use super::{Folder, assert_refused, frames, read_sound};
use crate::media::footage::{Clip, Sound};
use crate::testing::checks::has_ffmpeg;

#[test]
fn the_default_tracks_are_played() {
    if !has_ffmpeg() {
        return;
    }
    let folder = Folder::new();
    let inputs = "-f lavfi -i color=s=32x32:r=24:d=0.2 -f lavfi -i color=s=16x16:r=24:d=0.2 \
                  -f lavfi -i aevalsrc=0.25:s=32000:d=0.2 -f lavfi -i aevalsrc=0.5:s=32000:d=0.2 \
                  -map 0 -map 1 -map 2 -map 3 -c:v png -c:a pcm_s16le";
    for (first, second, side, level) in [("0", "default", 16, 0.5), ("default", "0", 32, 0.25)] {
        let marks = String::from_iter(
            ["v", "a"].map(|kind| format!(" -disposition:{kind}:0 {first} -disposition:{kind}:1 {second}")),
        );
        for name in ["a.mov", "a.mkv"] {
            let path = folder.ffmpeg(&format!("{inputs}{marks}"), name);
            assert_eq!((frames(&path, 1)[0].size, read_sound(&path, 1).unwrap()[0][99]), ([side; 2], level), "{name}");
            assert_eq!(Sound::probe(&path, 1).unwrap().conversion.is_some(), second == "default");
        }
    }
}

#[test]
fn a_file_that_was_cut_short_is_refused_however_little_of_it_is_used() {
    if !has_ffmpeg() {
        return;
    }
    let folder = Folder::new();
    let (picture, noise) = ("-f lavfi -i testsrc2=s=64x64:r=24:d=1", "-f lavfi -i anoisesrc=d=1:seed=1");
    for (input, options, name) in [
        (picture, "-c:v mpeg4 -movflags +faststart", "a.mp4"),
        (picture, "-c:v mpeg4", "b.mp4"),
        (picture, "-c:v mpeg4 -movflags frag_keyframe+empty_moov", "c.mp4"),
        (picture, "-c:v mpeg4", "a.mkv"),
        (picture, "-c:v mpeg4 -live 1", "b.mkv"),
        (picture, "", "a.avi"),
        (picture, "", "a.ts"),
        (picture, "", "a.mpg"),
        (picture, "", "a.flv"),
        (picture, "", "a.wmv"),
        (picture, "", "a.gif"),
        (noise, "", "a.wav"),
        (noise, "", "a.aiff"),
        (noise, "", "a.mp3"),
        (noise, "-c:a flac", "a.ogg"),
    ] {
        let path = folder.ffmpeg(&format!("{input} {options}"), name);
        let probe =
            || if input == picture { Clip::probe(&path, 2).map(drop) } else { Sound::probe(&path, 2).map(drop) };
        probe().unwrap();
        let bytes = std::fs::read(&path).unwrap();
        folder.write(name, &bytes[..bytes.len() * 7 / 10 + 99]);
        assert_refused(probe(), &path, "cut short");
    }
    let bytes = std::fs::read(folder.ffmpeg(noise, "a.flac")).unwrap();
    let path = folder.write("a.flac", &bytes[..bytes.len() * 7 / 10]);
    assert_refused(Sound::probe(&path, 24), &path, "cut short");
}

#[test]
fn a_cameras_trailer_and_a_pipes_missing_size_are_no_cut() {
    if !has_ffmpeg() {
        return;
    }
    let folder = Folder::new();
    for name in ["a.mp4", "a.mkv", "a.avi"] {
        let bytes = std::fs::read(folder.ffmpeg("-f lavfi -i color=s=16x16:r=24:d=0.5 -c:v mpeg4", name)).unwrap();
        let path = folder.write(name, [&bytes[..], b"GPS data from the camera"].concat());
        assert_eq!(Clip::probe(&path, 99).unwrap().frames, 12, "{name}");
    }
    let mut bytes = std::fs::read(folder.ffmpeg("-f lavfi -i sine=r=32000:d=0.5", "a.wav")).unwrap();
    bytes[4..8].fill(0xFF);
    assert_eq!(Sound::probe(&folder.write("a.wav", bytes), 99).unwrap().samples, 16_000);
}
