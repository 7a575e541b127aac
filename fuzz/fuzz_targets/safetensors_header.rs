//! The header of a safetensors file, and the small tensors that are read through it.

#![no_main]

use h3run::for_fuzzing::Header;
use h3run_fuzz::file_with;

/// The zeros that follow a header which comes without data.
const DATA_BYTES: usize = 256;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    check(bytes);
    // Few mutations keep the length in front of the header right, so the input is also tried as a header alone.
    check(&[&(bytes.len() as u64).to_le_bytes(), bytes, &[0; DATA_BYTES]].concat());
});

fn check(bytes: &[u8]) {
    let file = file_with(bytes);
    let Ok(header) = Header::read(file.path()) else { return };
    for name in header.names() {
        // A header that is accepted describes only bytes that the file has.
        let (info, offset_bytes) = header.find(&name).unwrap();
        let data = header.large_bytes(&name).unwrap();
        assert_eq!(data, bytes[offset_bytes as usize..][..data.len()]);
        if let Ok(floats) = header.floats(&name) {
            assert_eq!(floats.len(), info.shape.iter().product::<usize>());
        }
    }
}
