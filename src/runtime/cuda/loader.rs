//! Finds and loads NVIDIA's libraries at run time.
//!
//! cudarc would take the first file called `libnvrtc.so`, whatever its version, and panic if that lacks a function. So
//! h3run looks at each candidate's version itself, and uses cudarc only for these libraries' types.

use crate::error::Error;
use libloading::Library;
use std::cmp::Reverse;
use std::path::{Path, PathBuf};

/// The CUDA release that the bindings are for, and so the number in the libraries' file names.
pub const CUDA_MAJOR: u32 = 13;
/// Where NVIDIA's packages put their toolkits, which are not always on the linker's path.
const TOOLKITS_FOLDER: &str = "/usr/local";

/// Major, minor and patch.
pub type Version = [u32; 3];

/// The functions that h3run calls in one library.
pub trait Functions: Sized {
    /// Looks the functions up. `None` if the library lacks one of them.
    fn of(library: &Library) -> Option<Self>;
}

/// Declares a struct of function pointers, each named after its symbol, and implements [`Functions`] for it.
macro_rules! functions {
    ($name:ident { $(fn $symbol:ident($($argument:ty),*) -> $result:ty;)* }) => {
        #[derive(Clone, Copy)]
        #[allow(non_snake_case)]
        pub struct $name {
            $(pub $symbol: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl $crate::runtime::cuda::loader::Functions for $name {
            fn of(library: &libloading::Library) -> Option<Self> {
                // SAFETY: each signature is the one in NVIDIA's header, and `Loaded` keeps the library open.
                unsafe { Some(Self { $($symbol: *library.get(stringify!($symbol)).ok()?,)* }) }
            }
        }
    };
}
pub(super) use functions;

pub struct Loaded<F> {
    pub functions: F,
    pub version: Version,
    _library: Library,
    _builtins: Option<Library>,
}

/// The first `lib{name}.so` that is from CUDA 13 or later, or else the newest of the older ones.
pub fn load<F: Functions>(name: &str, version_of: impl Fn(&F) -> Option<Version>) -> Option<Loaded<F>> {
    let files = [format!("lib{name}.so.{CUDA_MAJOR}"), format!("lib{name}.so"), format!("lib{name}.so.12")];
    load_files(&files, [CUDA_MAJOR, 0, 0], version_of)
}

/// Like [`load`], for a library that has its own names and versions.
pub fn load_files<F: Functions>(
    files: &[String],
    wanted: Version,
    version_of: impl Fn(&F) -> Option<Version>,
) -> Option<Loaded<F>> {
    let search_path = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let listed = std::env::split_paths(&search_path).filter(|folder| folder.is_absolute());
    // The empty folder stands for the dynamic linker's own search, which stops at the first file that it finds.
    let toolkits = toolkit_folders(Path::new(TOOLKITS_FOLDER));
    let folders = Vec::from_iter([PathBuf::new()].into_iter().chain(listed).chain(toolkits));
    load_best(files.iter().flat_map(|file| folders.iter().map(move |folder| folder.join(file))), wanted, version_of)
}

/// The libraries of the default toolkit, and then those of each one for CUDA 13, the newest first. The default is a
/// link, which may be missing or lead to a toolkit that has only some of the packages.
fn toolkit_folders(root: &Path) -> Vec<PathBuf> {
    let prefix = format!("cuda-{CUDA_MAJOR}");
    let entries = root.read_dir().into_iter().flatten().flatten();
    let mut names = Vec::from_iter(entries.filter_map(|entry| entry.file_name().into_string().ok()));
    names.retain(|name| name.starts_with(&prefix));
    names.sort_by_cached_key(|name| Reverse(Vec::from_iter(name.split('.').map(|part| part.parse::<u32>().ok()))));
    std::iter::once("cuda".into()).chain(names).map(|name| root.join(name).join("lib64")).collect()
}

fn load_best<F: Functions>(
    candidates: impl Iterator<Item = PathBuf>,
    wanted: Version,
    version_of: impl Fn(&F) -> Option<Version>,
) -> Option<Loaded<F>> {
    let open = |path: PathBuf| {
        // SAFETY: loading NVIDIA's library runs only its own initialisers.
        let library = unsafe { Library::new(&path) }.ok()?;
        let functions = F::of(&library)?;
        let version = version_of(&functions)?;
        Some(Loaded { version, functions, _library: library, _builtins: builtins_beside(&path, version) })
    };
    let mut too_old = Vec::new();
    for loaded in candidates.filter_map(open) {
        if loaded.version >= wanted {
            return Some(loaded);
        }
        too_old.push(loaded);
    }
    too_old.into_iter().max_by_key(|loaded| loaded.version)
}

/// Opens the `libnvrtc-builtins` beside NVRTC. NVRTC opens it by its bare name at its first compilation, and in a
/// folder that is not on the linker's path, that works only if it is open already.
fn builtins_beside(library: &Path, [major, minor, _]: Version) -> Option<Library> {
    let path = library.with_file_name(format!("{}-builtins.so.{major}.{minor}", library.file_prefix()?.display()));
    // SAFETY: loading NVIDIA's library runs only its own initialisers.
    unsafe { Library::new(path) }.ok()
}

/// The error for a library that is missing or too old. `package` is NVIDIA's Ubuntu package that has it.
pub fn unusable(problem: &str, package: &str) -> Error {
    Error::failed(problem).remedy(format!("install {package}, or add its folder to LD_LIBRARY_PATH"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::process::Command;

    functions!(Fake {
        fn major_version() -> u32;
    });

    #[test]
    fn every_toolkit_for_cuda_13_is_searched_and_the_newest_first() {
        let root = tempfile::tempdir().unwrap();
        for name in ["cuda-13.0", "cuda-12.9", "cuda-13.10", "cuda-13", "cuda-13.2", "bin"] {
            std::fs::create_dir(root.path().join(name)).unwrap();
        }
        let expected = ["cuda", "cuda-13.10", "cuda-13.2", "cuda-13.0", "cuda-13"];
        assert_eq!(toolkit_folders(root.path()), expected.map(|name| root.path().join(name).join("lib64")));
    }

    #[test]
    fn a_library_off_the_linkers_path_finds_its_builtins() {
        let (folder, builtins) = (tempfile::tempdir().unwrap(), "libfake-builtins.so.13.2");
        let source =
            "void *dlopen(const char *, int);\nunsigned major_version(void) { return 13 * !!dlopen(NAME, 1); }";
        std::fs::write(folder.path().join("fake.c"), source).unwrap();
        for name in ["libfake.so.13", builtins] {
            let flags = format!("-shared -fPIC -DNAME=\"{builtins}\" -Wl,-soname,{name} -o {name} fake.c -ldl");
            assert!(Command::new("cc").current_dir(&folder).args(flags.split(' ')).status().unwrap().success());
        }
        let candidates = std::iter::once(folder.path().join("libfake.so.13"));
        let loaded = load_best(candidates, [CUDA_MAJOR, 0, 0], |_: &Fake| Some([13, 2, 0])).unwrap();
        // SAFETY: the function takes no arguments, and opens only the library that was just built.
        assert_eq!(unsafe { (loaded.functions.major_version)() }, 13);
    }

    #[test]
    fn an_old_or_incomplete_library_does_not_hide_a_good_one() {
        let folder = tempfile::tempdir().unwrap();
        let build = |name: &str, function: &str, major: u32| {
            let (source, library) = (folder.path().join("fake.c"), folder.path().join(name));
            std::fs::write(&source, format!("unsigned {function}(void) {{ return {major}; }}")).unwrap();
            let compiled = Command::new("cc").args(["-shared", "-fPIC", "-o"]).args([&library, &source]).status();
            assert!(compiled.unwrap().success());
            library
        };
        let [older, old, good, newer] = [11, 12, 13, 14].map(|major| build(&major.to_string(), "major_version", major));
        let (incomplete, absent) = (build("incomplete", "other_function", 13), folder.path().join("absent"));
        let chosen = |candidates: &[&PathBuf]| {
            // SAFETY: the function takes no arguments and returns a constant.
            let version_of = |fake: &Fake| Some([unsafe { (fake.major_version)() }, 0, 0]);
            load_best(candidates.iter().copied().cloned(), [CUDA_MAJOR, 0, 0], version_of)
                .map(|loaded| loaded.version[0])
        };
        assert_eq!(chosen(&[&absent, &old, &incomplete, &good, &newer]), Some(13));
        assert_eq!(chosen(&[&older, &old, &older]), Some(12));
        assert_eq!(chosen(&[&absent, &incomplete]), None);
    }
}
