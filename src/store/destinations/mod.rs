//! Which files a command's takes will write, and the checks that none of them replaces another or an input.

mod clashes;
mod numbering;
mod read_files;
mod take_files;

pub use clashes::FileUses;
pub use numbering::reserve_number;
pub use read_files::{NamedFile, ReadFiles, is_report};
pub use take_files::{Destinations, FileKind, Numbers, OutputPaths, TakeFile};
