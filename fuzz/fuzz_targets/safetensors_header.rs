//! The header of a safetensors file, and the small tensors that are read through it.

#![no_main]

use h3run_fuzz::check_weight_file;

/// The zeros that follow a header which comes without data.
const DATA_BYTES: usize = 256;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    check_weight_file(bytes);
    // Few mutations keep the length in front of the header right, so the input is also tried as a header alone.
    check_weight_file(&[&(bytes.len() as u64).to_le_bytes(), bytes, &[0; DATA_BYTES]].concat());
});
