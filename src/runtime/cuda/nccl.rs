//! The few calls of NCCL that h3run makes. None of them blocks, apart from an abort.
//!
//! The library is loaded here and not by cudarc, which never tries `libnccl.so.2`, the name that NVIDIA's package has.

use super::driver::DeviceSpan;
use super::loader::{self, Loaded, Version, functions};
use crate::error::{Error, Result};
use cudarc::driver::CudaStream;
use h3run_plan::{Direction, Ranks, Transfer};
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::OnceLock;

/// The first release whose communicators need not block.
const VERSION_MIN: Version = [2, 14, 0];
/// The first release that NVIDIA supports on a Spark.
pub const SPARK_VERSION_MIN: Version = [2, 28, 9];
const CONFIG_MAGIC: u32 = 0xcafe_beef;
const SUCCESS: Status = 0;
const IN_PROGRESS: Status = 7;
const UINT8: c_int = 1;

type Status = c_int;
type Handle = *mut c_void;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct UniqueId(pub [u8; 128]);

/// `ncclConfig_t` as of [`VERSION_MIN`]. NCCL gives every later field its default.
#[repr(C)]
pub struct Config {
    size: usize,
    magic: u32,
    version: u32,
    blocking: c_int,
}

functions!(Nccl {
    fn ncclGetVersion(*mut c_int) -> Status;
    fn ncclGetErrorString(Status) -> *const c_char;
    fn ncclGetLastError(Handle) -> *const c_char;
    fn ncclGetUniqueId(*mut UniqueId) -> Status;
    fn ncclCommInitRankConfig(*mut Handle, c_int, UniqueId, c_int, *mut Config) -> Status;
    fn ncclCommGetAsyncError(Handle, *mut Status) -> Status;
    fn ncclCommAbort(Handle) -> Status;
    fn ncclGroupStart() -> Status;
    fn ncclGroupEnd() -> Status;
    fn ncclSend(*mut c_void, usize, c_int, c_int, Handle, *mut c_void) -> Status;
    fn ncclRecv(*mut c_void, usize, c_int, c_int, Handle, *mut c_void) -> Status;
});

fn library() -> Result<&'static Loaded<Nccl>> {
    static LIBRARY: OnceLock<Option<Loaded<Nccl>>> = OnceLock::new();
    let version_of = |api: &Nccl| {
        let mut number = 0;
        // SAFETY: the pointer is to a live integer.
        let status = unsafe { (api.ncclGetVersion)(&mut number) };
        (status == SUCCESS).then(|| [number / 10_000, number / 100 % 100, number % 100].map(|part| part as u32))
    };
    let files = ["libnccl.so.2", "libnccl.so"].map(String::from);
    let loaded = LIBRARY.get_or_init(|| loader::load_files(&files, SPARK_VERSION_MIN, version_of)).as_ref();
    let missing = || loader::unusable("NCCL (libnccl.so.2) is not installed, or is older than 2.14", "libnccl2");
    loaded.filter(|loaded| loaded.version >= VERSION_MIN).ok_or_else(missing)
}

/// Fails if NCCL is missing.
pub fn version() -> Result<Version> {
    Ok(library()?.version)
}

impl Nccl {
    fn check(&self, status: Status) -> Result {
        if [SUCCESS, IN_PROGRESS].contains(&status) {
            return Ok(());
        }
        // SAFETY: both calls return a C string that NCCL owns, and the second ignores its argument.
        let [name, detail] = unsafe {
            [(self.ncclGetErrorString)(status), (self.ncclGetLastError)(null_mut())].map(|text| CStr::from_ptr(text))
        };
        let detail = if detail.is_empty() { String::new() } else { format!(" ({})", detail.to_string_lossy()) };
        Err(Error::failed(format!("NCCL failed: {}{detail}", name.to_string_lossy())))
    }
}

/// Makes the id of a new communicator. NCCL then listens for the ranks on a port of its own.
pub fn new_id() -> Result<UniqueId> {
    let (api, mut id) = (&library()?.functions, UniqueId([0; _]));
    // SAFETY: the pointer is to a live id.
    api.check(unsafe { (api.ncclGetUniqueId)(&mut id) }).map(|()| id)
}

/// NCCL's connection to the other ranks. It lives until [`Self::abort`], or else until the process ends.
pub struct Communicator {
    api: &'static Nccl,
    handle: Handle,
}

// SAFETY: a communicator may be used from any thread, though from only one at a time, and this type is not `Sync`.
unsafe impl Send for Communicator {}

impl Communicator {
    /// Begins to join, on the GPU of the thread's context. It has joined once [`Self::is_ready`] says so.
    pub fn begin(id: UniqueId, Ranks { rank, count }: Ranks) -> Result<Self> {
        let (api, [major, minor, _], mut handle) = (&library()?.functions, VERSION_MIN, null_mut());
        let mut config = Config {
            size: size_of::<Config>(),
            magic: CONFIG_MAGIC,
            version: 10_000 * major + 100 * minor,
            blocking: 0,
        };
        // SAFETY: the pointers are to live values, and NCCL copies the configuration before it returns.
        api.check(unsafe {
            (api.ncclCommInitRankConfig)(&mut handle, count as c_int, id, rank as c_int, &mut config)
        })?;
        Ok(Self { api, handle })
    }

    /// Whether NCCL has finished with the latest call. It fails once anything has gone wrong in the background.
    pub fn is_ready(&self) -> Result<bool> {
        let mut status = SUCCESS;
        // SAFETY: the communicator is live, and the pointer is to a live integer.
        self.api.check(unsafe { (self.api.ncclCommGetAsyncError)(self.handle, &mut status) })?;
        self.api.check(status).map(|()| status == SUCCESS)
    }

    /// Begins the transfers as one group. They are in `stream` once [`Self::is_ready`] says so.
    pub fn begin_group(
        &self,
        stream: &CudaStream,
        mut transfers: impl Iterator<Item = Transfer<DeviceSpan>>,
    ) -> Result {
        let (api, stream) = (self.api, stream.cu_stream().cast());
        // SAFETY: the communicator and the stream are live, and the host never dereferences the device's addresses.
        unsafe {
            api.check((api.ncclGroupStart)())?;
            let added =
                transfers.try_for_each(|Transfer { direction, peer, tensor: DeviceSpan { address, bytes } }| {
                    let call = if direction == Direction::Send { api.ncclSend } else { api.ncclRecv };
                    api.check(call(address as *mut c_void, bytes as usize, UINT8, peer as c_int, self.handle, stream))
                });
            // The group must be ended even if a call in it was refused.
            added.and(api.check((api.ncclGroupEnd)()))
        }
    }

    /// Ends any transfer that is under way. Unlike `ncclCommDestroy`, it does not need the other ranks.
    pub fn abort(self) {
        // SAFETY: the communicator is live, and is not used again.
        unsafe { (self.api.ncclCommAbort)(self.handle) };
    }
}
