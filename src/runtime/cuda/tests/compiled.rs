//! What the compiler makes of the kernels. These tests need NVRTC, but no GPU.

use crate::runtime::cuda::compile::SOURCE;
use crate::runtime::cuda::launch::kernel_names;
use crate::runtime::cuda::nvrtc::{self, Image};
use crate::testing::checks::skip;

/// The starts of the names of the kernels that read a layer's activations.
const HOT: &[&str] = &[
    "add_norm",
    "qk_norm_rope",
    "swiglu",
    "gated_residual",
    "attention_bf16",
    "attention_f16",
    "attention_sparse",
    "attention_8bit",
    "quantise_tiles",
    "tile_means",
];

fn names() -> impl Iterator<Item = &'static str> {
    kernel_names().into_iter().map(|name| name.to_str().unwrap())
}

/// The bytes that a thread moves, for each instruction of a kernel that reads global memory.
fn load_widths_bytes(ptx: &str, name: &str) -> Vec<u32> {
    let body = ptx.split(".entry ").find(|body| body.starts_with(&format!("{name}("))).unwrap();
    let statements = body.lines().map(|line| line.trim_start_matches(['{', ' ', '\t']));
    Vec::from_iter(statements.filter_map(|line| {
        if line.starts_with("cp.async.c") && line.contains(".global") {
            return Some(line.split([',', ';']).nth(2).unwrap().trim().parse().unwrap());
        }
        let opcode = line.split_whitespace().next().filter(|opcode| opcode.starts_with("ld.global"))?;
        let bits: u32 = opcode.rsplit_once('.').unwrap().1[1..].parse().unwrap();
        Some(bits / 8 * [(".v4.", 4), (".v2.", 2)].iter().find(|(mark, _)| opcode.contains(mark)).map_or(1, |v| v.1))
    }))
}

/// With `--nocapture` it prints each kernel's registers, shared memory and loads.
#[test]
fn kernels_compile_for_every_architecture_with_wide_loads_and_no_spills() {
    if let Err(error) = nvrtc::version() {
        return skip("nvrtc", &error.to_string());
    }
    for architecture in [80, 90, 121] {
        let (cubin, log) = nvrtc::compile(SOURCE, architecture, Image::Cubin).unwrap();
        assert!(cubin.starts_with(b"\x7fELF") && !log.contains("warning"), "{log}");
        for name in names() {
            let mut report = log.lines().skip_while(|line| !line.ends_with(&format!("Function properties for {name}")));
            let (spills, uses) = (report.nth(1).unwrap_or_default(), report.next().unwrap_or_default());
            println!("{name} on sm_{architecture}:{}", uses.split_once(':').unwrap_or_default().1);
            assert!(
                spills.contains(" 0 bytes spill stores, 0 bytes spill loads"),
                "{name} on sm_{architecture}: {spills}"
            );
        }
    }
    for architecture in [90, 121] {
        let ptx = String::from_utf8(nvrtc::compile(SOURCE, architecture, Image::Ptx).unwrap().0).unwrap();
        for name in names().filter(|name| HOT.iter().any(|start| name.starts_with(start))) {
            let widths_bytes = load_widths_bytes(&ptx, name);
            let count = |bytes: u32| widths_bytes.iter().filter(|&&width| width == bytes).count();
            let (wide, words) = (count(16), count(8) + count(4));
            println!("{name} on sm_{architecture}: {wide} loads of 16 bytes, and {words} of 4 or 8");
            // Words are for indices, scales and means. Anything narrower is one element of an activation.
            assert!(wide >= 8 && wide + words == widths_bytes.len(), "{name} on sm_{architecture}: {widths_bytes:?}");
        }
    }
}
