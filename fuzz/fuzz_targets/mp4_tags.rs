//! The boxes of an MP4 file that lead to its tags.

#![no_main]

use h3run::for_fuzzing::Tags;
use h3run_fuzz::file_with;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    check(bytes);
    // Few mutations keep the sizes of nested boxes right, so the input is also tried as the body of `meta`.
    let movie = in_box(b"moov", &in_box(b"udta", &in_box(b"meta", &[&[0; 4], bytes].concat())));
    check(&[in_box(b"ftyp", &[]), movie].concat());
});

fn in_box(kind: &[u8; 4], body: &[u8]) -> Vec<u8> {
    [&(body.len() as u32 + 8).to_be_bytes(), kind, body].concat()
}

fn check(bytes: &[u8]) {
    if let Ok(Tags { prompt, settings_json, encoder }) = Tags::read(file_with(bytes).path()) {
        assert!([prompt, settings_json, encoder].iter().all(|text| text.len() < bytes.len()));
    }
}
