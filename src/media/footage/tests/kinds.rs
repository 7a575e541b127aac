use super::{Folder, assert_refused};
use crate::media::footage::{Clip, MediaKind};
use crate::testing::checks::has_ffmpeg;

#[test]
fn pictures_are_known_without_ffmpeg() {
    // The search path belongs to the whole process, so this test runs again in one that has none.
    if std::env::var_os("PATH").is_some_and(|path| path != "/nowhere") {
        let mut rerun = std::process::Command::new(std::env::current_exe().unwrap());
        rerun.args(["--exact", std::thread::current().name().unwrap()]).env("PATH", "/nowhere");
        let report = String::from_utf8(rerun.output().unwrap().stdout).unwrap();
        return assert!(report.contains("ok. 1 passed"), "{report}");
    }
    let folder = Folder::new();
    for format in [image::ImageFormat::Png, image::ImageFormat::Jpeg, image::ImageFormat::WebP] {
        let path = folder.write("a.mp4", "");
        image::RgbImage::new(4, 2).save_with_format(&path, format).unwrap();
        assert_eq!(MediaKind::of(&path).unwrap(), MediaKind::Picture);
    }
    for (start, words) in [
        (&b"\0\0\0\x18ftypheic\0\0\0\0mif1heic"[..], "it holds no still picture"),
        (b"\0\0\0\x0cJXL \r\n\x87\n", "JPEG XL pictures are not supported; convert it"),
        (b"BM\x46\0\0\0\0\0\0\0", "BMP pictures are not supported; convert it"),
    ] {
        let path = folder.write("a.png", start);
        assert_refused(MediaKind::of(&path), &path, words);
    }
}

#[test]
fn other_files_are_known_by_their_streams() {
    if !has_ffmpeg() {
        return;
    }
    let folder = Folder::new();
    let (frames, tone) = ("-f lavfi -i testsrc=s=32x32:r=24:d=0.1", "-f lavfi -i sine=d=0.1");
    let cover = "-map 0 -map 1 -c:v png -disposition:v attached_pic";
    for (options, name, expected) in [
        (format!("{frames} {tone} -c:v mpeg4 -f mp4"), "a.wav", MediaKind::Clip),
        (frames.into(), "a.gif", MediaKind::Clip),
        (format!("{tone} -f wav"), "a.png", MediaKind::Sound),
        (format!("{frames},trim=end_frame=1 {tone} {cover}"), "a.flac", MediaKind::Sound),
    ] {
        assert_eq!(MediaKind::of(&folder.ffmpeg(&options, name)).unwrap(), expected, "{options}");
    }
    for (path, words) in [
        (folder.ffmpeg(&format!("{frames} -frames:v 1"), "a.gif"), "GIF pictures are not supported; convert it"),
        (folder.ffmpeg(&format!("{frames} -frames:v 1"), "a.dpx"), "give a PNG, JPEG, WebP"),
        (folder.write("a.txt", "A cat walks.\n".repeat(99)), "not a picture, a clip or a sound"),
        (folder.write("a.mp4", ""), "cannot read it"),
    ] {
        assert_refused(MediaKind::of(&path), &path, words);
    }
}

#[test]
fn a_still_picture_is_never_a_clip() {
    if !has_ffmpeg() {
        return;
    }
    let folder = Folder::new();
    // ffmpeg would show each of these for a second.
    let frame = "-f lavfi -i testsrc=s=32x32:r=1 -frames:v 1";
    let mut paths =
        Vec::from_iter(["a.png", "a.jpg", "a.gif", "a.bmp", "a.tga"].map(|name| folder.ffmpeg(frame, name)));
    paths.push(folder.ffmpeg(&format!("{frame} -f apng"), "one.png"));
    paths.push(folder.write("photo.mp4", include_bytes!("../../../../tests/golden/photos/hlg.avif")));
    for path in paths {
        assert_refused(Clip::probe(&path, 99), &path, "it is a still picture");
    }
}
