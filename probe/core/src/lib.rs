//! The recorder and the dump format: all that an engine links.
//!
//! These modules serve the other crates of this workspace and are not a stable interface.

#[cfg(target_endian = "big")]
compile_error!("dumps hold little-endian bytes, which are copied from memory as they are");

pub mod dtype;
pub mod dump;
pub mod error;
pub mod format;
pub mod recorder;
pub mod summary;
pub mod suspect;
pub mod value;
pub mod view;
