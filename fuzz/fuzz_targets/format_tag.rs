//! ComfyUI's description of a quantised layer.

#![no_main]

use h3run::for_fuzzing::parse_format_tag;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    check(bytes);
    // Little else is looked at until a tag names a format, so the input is also tried as the other fields.
    for format in ["int8_tensorwise", "nvfp4", "asym_w4a8_int8"] {
        check(&[format!(r#"{{"format":"{format}","#).as_bytes(), bytes, b"}"].concat());
    }
});

fn check(json: &[u8]) {
    if let Ok(tag) = serde_json::from_slice(json)
        && let Ok(quantisation) = parse_format_tag(&tag)
    {
        // The kernels rotate no other groups.
        assert!([1, 4, 16, 64, 256].contains(&quantisation.rotation));
    }
}
