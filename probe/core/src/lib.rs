//! The recorder and the dump format: all that an engine links.
//!
//! [`engine`] is the interface for engines written in Rust. The other modules serve the other crates of this
//! workspace, and are not stable.

#[cfg(target_endian = "big")]
compile_error!("dumps hold little-endian bytes, which are copied from memory as they are");

#[doc(hidden)]
pub mod arena;
#[doc(hidden)]
pub mod channels;
#[doc(hidden)]
pub mod disk;
#[doc(hidden)]
pub mod dtype;
#[doc(hidden)]
pub mod dump;
#[doc(hidden)]
pub mod error;
#[doc(hidden)]
pub mod format;
#[doc(hidden)]
pub mod logits;
mod name;
#[doc(hidden)]
pub mod pattern;
#[doc(hidden)]
pub mod pixels;
#[doc(hidden)]
pub mod recorder;
#[doc(hidden)]
pub mod summary;
#[doc(hidden)]
pub mod suspect;
#[doc(hidden)]
pub mod thinned;
#[doc(hidden)]
pub mod value;
#[doc(hidden)]
pub mod view;
#[doc(hidden)]
pub mod watch;

pub mod engine;
