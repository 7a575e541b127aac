//! Bakes a plan for each envelope in `plan/envelopes/`. A plan over its budget fails the build.

use h3run_plan::{BAKED_ENVELOPES, BakedEnvelope, Envelope};
use std::error::Error;
use std::fmt::Write;
use std::path::PathBuf;

fn main() -> Result<(), Box<dyn Error>> {
    // The envelopes are compiled into the planner, and cargo runs this again whenever that changes.
    println!("cargo::rerun-if-changed=build.rs");
    let (mut plans, mut checks) = (String::new(), String::new());
    for (index, baked @ BakedEnvelope { name, weights, preset, .. }) in BAKED_ENVELOPES.iter().enumerate() {
        match baked.plan() {
            Ok((Envelope { device, arena_max, .. }, layout)) => {
                writeln!(
                    plans,
                    "Baked {{ name: {name:?}, weights: BakedFor::{weights:?}, preset: Preset::{preset:?}, \
                     device: Device::{device:?}, layout: {} }},",
                    layout.to_rust()
                )?;
                writeln!(checks, "const_assert!(has_workspace_first(&BAKED[{index}]));")?;
                writeln!(checks, "const_assert!(is_within(&BAKED[{index}], {}));", arena_max.0)?;
                writeln!(checks, "const_assert!(is_near_lower_bound(&BAKED[{index}]));")?;
            }
            Err(error) => println!("cargo::error=plan/envelopes/{name}.toml: {}", error.to_string().replace('\n', " ")),
        }
    }
    let code = format!("pub static BAKED: [Baked; {}] = [\n{plans}];\n{checks}", BAKED_ENVELOPES.len());
    Ok(std::fs::write(PathBuf::from(std::env::var("OUT_DIR")?).join("baked.rs"), code)?)
}
