//! Writes files so that each appears whole or not at all, and replaces only what it may.

mod frames_folder;
mod hidden;
mod name;
pub mod own_names;
mod paths;
mod pending;
mod reservation;
pub mod seal;

pub use frames_folder::{PendingFrames, replaceable_frames};
pub use hidden::{abandoned_files, create_locked, hidden_files};
pub use name::{OutputName, number_of_video, numbered_video};
pub use paths::{FileId, folder_of, is_taken, last_name, or_here, real_path, relative_path};
pub use pending::{PendingFile, inherit_permissions};
pub use reservation::Reservation;
