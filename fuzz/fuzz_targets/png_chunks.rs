//! A PNG's chunks: its orientation, its colours and the frames of an animation.
//!
//! The `png` crate checks no checksums in a build for fuzzing.

#![no_main]

use h3run::for_fuzzing::{Clip, Picture};
use h3run_fuzz::file_with;

const SIGNATURE: &[u8] = b"\x89PNG\r\n\x1a\n";
/// A larger picture is only slower.
const PIXELS_MAX: u64 = 64 * 64;
const FRAMES_MAX: u32 = 8;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // Any other kind of file could be handed to ffmpeg.
    let file = file_with(&[SIGNATURE, bytes.strip_prefix(SIGNATURE).unwrap_or(bytes)].concat());
    let path = file.path();
    let Ok(size) = Picture::size_of(path) else { return };
    let pixels = u64::from(size[0]) * u64::from(size[1]);
    if pixels > PIXELS_MAX {
        return;
    }
    let check = |picture: Picture| assert_eq!((picture.size, picture.rgb.len() as u64), (size, 3 * pixels));
    _ = Picture::conversions(path);
    if let Ok((picture, _)) = Picture::read(path) {
        check(picture);
    }
    if let Ok(clip) = Clip::probe(path, FRAMES_MAX) {
        _ = clip.for_each_frame(0..clip.frames, |frame| {
            check(frame);
            Ok(())
        });
    }
});
