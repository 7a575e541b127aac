//! The start of a safetensors file, written before its data exists.

use safetensors::Dtype;
use serde_json::{Value, json};

/// Returns the header's length and the header, and the offset in the file of each tensor's data.
pub fn preamble(metadata: Value, tensors: &[(&str, Dtype, &[u32])]) -> (Vec<u8>, Vec<u64>) {
    let (mut header, mut end_bytes) = (json!({ "__metadata__": metadata }), 0);
    let starts_bytes = Vec::from_iter(tensors.iter().map(|&(name, dtype, shape)| {
        let start_bytes = end_bytes;
        end_bytes += shape.iter().fold(dtype.bitsize() as u64 / 8, |bytes, &size| bytes * u64::from(size));
        header[name] = json!({ "dtype": dtype, "shape": shape, "data_offsets": [start_bytes, end_bytes] });
        start_bytes
    }));
    let mut text = header.to_string().into_bytes();
    text.resize(text.len().next_multiple_of(8), b' ');
    let preamble = [&(text.len() as u64).to_le_bytes()[..], &text].concat();
    let starts_bytes = starts_bytes.iter().map(|start_bytes| preamble.len() as u64 + start_bytes).collect();
    (preamble, starts_bytes)
}
