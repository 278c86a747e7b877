//! Reads dumps and says what is wrong. Each module uses only those that are listed before it.
//!
//! These modules serve the other crates of this workspace and are not a stable interface.

pub mod base;

#[expect(clippy::disallowed_methods, reason = "it reads other tools' names")]
pub mod import;

#[expect(clippy::disallowed_methods, reason = "it turns names into the facts that later stages go by")]
pub mod semantics;

pub mod align;

pub mod measure;

pub mod judge;

pub mod explain;

pub mod report;

pub mod diagnose;

pub mod replay;

pub mod remote;

pub mod export;

mod pipeline;

pub use base::{Both, Error, Result, Run};
pub use pipeline::{Golden, Options, add_engines, compare, open};
pub use report::Comparison;
