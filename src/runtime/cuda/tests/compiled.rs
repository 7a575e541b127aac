//! What the compiler makes of the kernels. These tests need NVRTC, but no GPU.

use crate::runtime::cuda::compile::{side_by_side, source};
use crate::runtime::cuda::family::{Family, HEADERS};
use crate::runtime::cuda::nvrtc::{self, Image};
use crate::runtime::cuda::params::{all_kernels, kernels_of};
use crate::testing::checks::skip;
use std::collections::BTreeSet;

/// Prefixes of the names of the kernels that read a layer's activations.
const HOT: &[&str] = &[
    "add_norm",
    "qk_norm_rope",
    "swiglu",
    "gated_residual",
    "attention_bf16",
    "attention_f16",
    "attention_sparse",
    "attention_windows",
    "attention_frames",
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

fn has_nvrtc() -> bool {
    nvrtc::version().inspect_err(|error| skip("nvrtc", &error.to_string())).is_ok()
}

/// Compiles each family that has or lacks wgmma. Returns each with its image and its log.
fn compile_all(needs_wgmma: bool, architecture: &str, image: Image) -> Vec<(Family, Vec<u8>, String)> {
    let all = all_kernels().into_iter().map(|(family, _)| family);
    let families = BTreeSet::from_iter(all.filter(|family| family.needs_wgmma() == needs_wgmma));
    let compile =
        |family| nvrtc::compile(&source(family), HEADERS, architecture, image).map(|(bytes, log)| (family, bytes, log));
    side_by_side(families, 2, compile).unwrap()
}

/// Whether ptxas reports a serialised wgmma or an ignored setmaxnreg. It gives those as mere information, with a code
/// from C7500 on.
fn has_complaint(log: &str) -> bool {
    log.contains("warning") || log.contains("(C75")
}

fn assert_no_spills(needs_wgmma: bool, architecture: &str) {
    for (family, cubin, log) in compile_all(needs_wgmma, architecture, Image::Cubin) {
        assert!(cubin.starts_with(b"\x7fELF") && !has_complaint(&log), "{log}");
        for name in kernels_of(family) {
            let mut report = log.lines().skip_while(|line| !line.ends_with(&format!("Function properties for {name}")));
            let (spills, uses) = (report.nth(1).unwrap_or_default(), report.next().unwrap_or_default());
            println!("{name} on sm_{architecture}:{}", uses.split_once(':').unwrap_or_default().1);
            assert!(
                spills.contains(" 0 bytes spill stores, 0 bytes spill loads"),
                "{name} on sm_{architecture}: {spills}"
            );
        }
    }
}

/// With `--nocapture` it prints each kernel's registers, shared memory and loads.
#[test]
fn kernels_compile_for_every_architecture_with_wide_loads_and_no_spills() {
    if !has_nvrtc() {
        return;
    }
    for architecture in ["80", "90a", "121"] {
        assert_no_spills(false, architecture);
    }
    for (family, ptx, _) in compile_all(false, "121", Image::Ptx) {
        let ptx = String::from_utf8(ptx).unwrap();
        for name in kernels_of(family).into_iter().filter(|name| HOT.iter().any(|start| name.starts_with(start))) {
            let widths_bytes = load_widths_bytes(&ptx, name);
            let count = |bytes: u32| widths_bytes.iter().filter(|&&width| width == bytes).count();
            let (wide, words) = (count(16), count(8) + count(4));
            println!("{name}: {wide} loads of 16 bytes, and {words} of 4 or 8");
            // Loads of 4 or 8 bytes are for indices, scales and means. A narrower one would be reading activations one
            // element at a time.
            assert!(wide >= 8 && wide + words == widths_bytes.len(), "{name}: {widths_bytes:?}");
        }
    }
}

#[test]
fn kernels_compile_for_hopper_with_no_spills_and_no_serialised_wgmma() {
    if !has_nvrtc() {
        return;
    }
    assert_no_spills(true, "90a");

    // Without this wait, the scales are applied to sums that are still in flight.
    let family = Family::HopperMatmulInt8;
    let faulty = source(family).replacen(
        "} while (++i < int8_steps);\n        await_mmas<0>();",
        "} while (++i < int8_steps);",
        1,
    );
    let (_, log) = nvrtc::compile(&faulty, HEADERS, "90a", Image::Cubin).unwrap();
    assert!(has_complaint(&log), "{log}");
}

#[test]
fn kernels_compile_only_if_their_parameters_match_the_hosts() {
    if !has_nvrtc() {
        return;
    }
    // Only the first changes a struct's size.
    for (family, old, new, complaint) in [
        (Family::Elementwise, "Matrix x, indices, y;", "Matrix x, indices, y, extra;", "GatherParams has another size"),
        (Family::Encoders, "Matrix x, alpha, y;", "Matrix x, y, alpha;", "SnakeParams::alpha has another offset"),
        (Family::Encoders, "u32 run;", "int run;", "TransposeRowsParams::run has another type"),
        (Family::Audio, "u32 transpose_taps;", "u32 transpose_taps, in_the_padding;", "check(WeightNormParams"),
        (Family::Audio, "int first, step;", "int step, first;", "Window::first has another offset"),
        (Family::Video, "const StitchParams p", "const StitchParams p, u32 extra", "stitch must take one StitchParams"),
    ] {
        let changed = source(family).replacen(old, new, 1);
        let log = nvrtc::compile(&changed, HEADERS, "80", Image::Ptx).unwrap_err().to_string();
        assert!(log.contains(complaint), "{complaint} is not in {log}");
    }
}
