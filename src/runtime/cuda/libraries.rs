//! Whether NVIDIA's libraries are installed, and which ones this process finds.

use super::blas::{self, Blas, CUBLAS_PACKAGE};
use super::driver::{DeviceSpan, Gpu};
use super::loader::Version;
use super::nccl::SPARK_VERSION_MIN;
use crate::error::{Error, Result};

/// The first cuBLASLt with kernels that are tuned for GB10.
const TUNED_CUBLASLT: Version = [13, 1, 0];
/// The first NCCL that is safe on Arm. An earlier one can lose the slots that its network thread frees, and then hangs.
const ARM_SAFE_NCCL: Version = [2, 29, 3];
const NCCL_REMEDY: &str = "install the newest libnccl2, or add its folder to LD_LIBRARY_PATH";
const GB10_ARCHITECTURE: u32 = 121;

pub struct Library {
    pub version: String,
    pub path: Option<String>,
}

pub fn driver(gpu: &Gpu) -> Library {
    let path = loaded("libcuda.so");
    let release = path.as_deref().and_then(version_in).map(|release| format!("{release}, ")).unwrap_or_default();
    Library { version: format!("{release}for CUDA {}", dotted(gpu.driver_version)), path }
}

pub fn nvrtc() -> Result<Library> {
    Ok(Library { version: dotted(super::nvrtc::version()?), path: loaded("libnvrtc.so") })
}

/// Finds cuBLASLt. With a GPU, this also checks that it starts.
pub fn cublaslt(gpu: Option<&Gpu>) -> Result<Library> {
    let [major, minor, patch] = blas::version()?;
    if let Some(gpu) = gpu {
        gpu.context()?;
    }
    let (started, path) = (Blas::new(DeviceSpan { address: 0, bytes: 0 }), loaded("libcublasLt.so"));
    if gpu.is_some() {
        started?;
    }
    Ok(Library { version: format!("{major}.{minor}.{patch}"), path })
}

/// Finds NCCL. Only a run on several ranks calls this, so no other loads it.
pub fn nccl() -> Result<Library> {
    Ok(Library { version: in_full(super::nccl::version()?), path: loaded("libnccl.so") })
}

/// Refuses an NCCL that is missing, or too old for this GPU.
pub fn check_nccl(gpu: &Gpu) -> Result {
    check_nccl_version(super::nccl::version()?, gpu.architecture)
}

fn check_nccl_version(version: Version, architecture: u32) -> Result {
    if architecture == GB10_ARCHITECTURE && version < SPARK_VERSION_MIN {
        let problem =
            format!("NCCL is {}, and a Spark needs {} or later", in_full(version), in_full(SPARK_VERSION_MIN));
        return Err(Error::failed(problem).remedy(NCCL_REMEDY));
    }
    Ok(())
}

/// What to tell the user if NCCL or the launcher is set up in a way that works, but badly.
pub fn link_warnings(gpu: &Gpu) -> Vec<String> {
    let (mut warnings, is_arm) = (Vec::new(), cfg!(target_arch = "aarch64") || gpu.architecture == GB10_ARCHITECTURE);
    if let Ok(version) = super::nccl::version()
        && is_arm
        && version < ARM_SAFE_NCCL
    {
        let [version, safe] = [version, ARM_SAFE_NCCL].map(in_full);
        warnings.push(format!("NCCL is {version}, which can hang on Arm, and {safe} mends that; {NCCL_REMEDY}"));
    }
    // NCCL connects ranks only as they are used if both of these are on, as they are by default.
    for variable in ["NCCL_CUMEM_ENABLE", "NCCL_RUNTIME_CONNECT"] {
        if std::env::var(variable).is_ok_and(|value| value.trim() == "0") {
            warnings.push(format!(
                "{variable}=0 makes NCCL connect every ring at start, which can take 1 GiB more than the forecast \
                 allows; unset it"
            ));
        }
    }
    let has_one_core = std::thread::available_parallelism().is_ok_and(|cores| cores.get() == 1);
    if has_one_core && std::env::var_os("OMPI_COMM_WORLD_SIZE").is_some() {
        warnings
            .push("this rank has only one core, for its readers and encoders too; give mpirun --bind-to none".into());
    }
    warnings
}

/// The text of all the kernels, which tells apart builds that have one version number.
pub fn kernel_source() -> String {
    super::compile::all_sources()
}

/// What to tell the user if cuBLASLt works, but is slower than it could be on a GPU of this architecture.
pub fn cublaslt_warning(architecture: u32) -> Option<String> {
    if architecture != GB10_ARCHITECTURE {
        return None;
    }
    let version = blas::version().ok().filter(|version| *version < TUNED_CUBLASLT)?;
    Some(format!(
        "cuBLASLt is {}, which lacks the best kernels for GB10; for full speed, upgrade {CUBLAS_PACKAGE}, \
         whose latest release has {}",
        dotted(version),
        dotted(TUNED_CUBLASLT)
    ))
}

fn in_full([major, minor, patch]: Version) -> String {
    format!("{major}.{minor}.{patch}")
}

fn dotted([major, minor, _]: Version) -> String {
    format!("{major}.{minor}")
}

/// The path of a library that this process has loaded. Symbolic links are resolved, so it ends in the full version.
fn loaded(stem: &str) -> Option<String> {
    let maps = std::fs::read_to_string("/proc/self/maps").ok()?;
    let mut paths = maps.lines().filter_map(|line| Some(&line[line.find('/')?..]));
    paths.find(|path| path.rsplit('/').next().is_some_and(|name| name.starts_with(stem))).map(Into::into)
}

fn version_in(path: &str) -> Option<&str> {
    Some(path.rsplit_once(".so.")?.1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_spark_needs_nccl_2_28_9() {
        let error = check_nccl_version([2, 28, 3], 121).unwrap_err().to_string();
        assert!(error.contains("NCCL is 2.28.3, and a Spark needs 2.28.9 or later; install"), "{error}");
        assert!(check_nccl_version([2, 28, 9], 121).is_ok() && check_nccl_version([2, 14, 0], 90).is_ok());
    }

    #[test]
    fn a_loaded_library_is_found_with_the_version_in_its_name() {
        assert!(version_in(&loaded("libc.so").unwrap()).is_some_and(|version| version.starts_with('6')));
        assert_eq!(loaded("libabsent.so"), None);
        assert_eq!(version_in("/usr/lib/aarch64-linux-gnu/libcuda.so.580.95.05"), Some("580.95.05"));
    }
}
