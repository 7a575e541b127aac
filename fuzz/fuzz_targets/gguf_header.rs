//! The header of a GGUF file, and the decoding of the blocks that it describes.

#![no_main]

use h3run_fuzz::check_weight_file;

/// What follows the input, so that a header which comes without data still has some.
const DATA: [u8; 2048] = [0x5a; 2048];

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    check_weight_file(&[b"GGUF", bytes].concat());
    // Few mutations keep the two 64-bit counts small, so the first two bytes are also tried in their place.
    let [tensors, keys, rest @ ..] = bytes else { return };
    let counts = [tensors, keys].map(|count| u64::from(count % 4).to_le_bytes());
    check_weight_file(&[b"GGUF\x03\0\0\0", counts.as_flattened(), rest, &DATA].concat());
});
