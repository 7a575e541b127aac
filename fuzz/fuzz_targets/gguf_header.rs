//! The header of a GGUF file, and the decoding of the blocks that it describes.

#![no_main]

use h3run::for_fuzzing::Header;
use h3run_fuzz::file_with;

/// What follows the input, so that a header which comes without data still has some.
const DATA: [u8; 2048] = [0x5a; 2048];

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    check(&[b"GGUF", bytes].concat());
    // Few mutations keep the two 64-bit counts small, so the first two bytes are also tried in their place.
    let [tensors, keys, rest @ ..] = bytes else { return };
    let counts = [tensors, keys].map(|count| u64::from(count % 4).to_le_bytes());
    check(&[b"GGUF\x03\0\0\0", counts.as_flattened(), rest, &DATA].concat());
});

fn check(bytes: &[u8]) {
    let file = file_with(bytes);
    let Ok(header) = Header::read(file.path()) else { return };
    for name in header.names() {
        // A header that is accepted describes only bytes that the file has, and they decode to the shape that it gives.
        let (info, offset_bytes) = header.find(&name).unwrap();
        let data = header.large_bytes(&name).unwrap();
        assert_eq!(data, bytes[offset_bytes as usize..][..data.len()]);
        assert_eq!(header.floats(&name).unwrap().len(), info.shape.iter().product::<usize>());
    }
}
