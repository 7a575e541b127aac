//! What the compiler makes of the kernels. These tests need NVRTC, but no GPU.

use crate::runtime::cuda::compile::source;
use crate::runtime::cuda::nvrtc::{self, Image};
use crate::runtime::cuda::params::kernel_names;
use crate::testing::checks::skip;

/// Prefixes of the names of the kernels that read a layer's activations.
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
    "matmul_int8",
    "finish_int8",
];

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
    for architecture in ["80", "90", "121", "121a"] {
        let (cubin, log) = nvrtc::compile(&source(), architecture, Image::Cubin).unwrap();
        assert!(cubin.starts_with(b"\x7fELF") && !log.contains("warning"), "{log}");
        for name in kernel_names() {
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
        let ptx = String::from_utf8(nvrtc::compile(&source(), architecture, Image::Ptx).unwrap().0).unwrap();
        for name in kernel_names().into_iter().filter(|name| HOT.iter().any(|start| name.starts_with(start))) {
            let widths_bytes = load_widths_bytes(&ptx, name);
            let count = |bytes: u32| widths_bytes.iter().filter(|&&width| width == bytes).count();
            let (wide, words) = (count(16), count(8) + count(4));
            println!("{name} on sm_{architecture}: {wide} loads of 16 bytes, and {words} of 4 or 8");
            // Loads of 4 or 8 bytes are for indices, scales and means. A narrower one would be reading activations one
            // element at a time.
            assert!(wide >= 8 && wide + words == widths_bytes.len(), "{name} on sm_{architecture}: {widths_bytes:?}");
        }
    }
}

#[test]
fn kernels_compile_only_if_their_parameters_match_the_hosts() {
    if let Err(error) = nvrtc::version() {
        return skip("nvrtc", &error.to_string());
    }
    // One compilation reports them all. Only the first changes a struct's size.
    let changes = [
        ("Matrix x, indices, y;", "Matrix x, indices, y, extra;", "GatherParams has another size"),
        ("Matrix x, alpha, y;", "Matrix x, y, alpha;", "SnakeParams::alpha has another offset"),
        ("u32 run;", "int run;", "TransposeRowsParams::run has another type"),
        ("u32 transpose_taps;", "u32 transpose_taps, in_the_padding;", "check(WeightNormParams"),
        ("const StitchParams p", "const StitchParams p, u32 extra", "stitch must take one StitchParams"),
    ];
    let changed = changes.iter().fold(source(), |text, (old, new, _)| text.replacen(old, new, 1));
    let log = nvrtc::compile(&changed, 80, Image::Ptx).unwrap_err().to_string();
    for (_, _, complaint) in changes {
        assert!(log.contains(complaint), "{complaint} is not in {log}");
    }
}
