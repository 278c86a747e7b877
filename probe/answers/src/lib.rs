//! Sends two servers the same prompts, and judges how far their answers are apart.
//!
//! These modules serve the other crates of this workspace and are not a stable interface.

mod api;
pub mod asking;
pub mod completion;
pub mod gaps;
pub mod http;
pub mod inputs;
mod limits;
pub mod prompts;
pub mod server;
pub mod verdict;
