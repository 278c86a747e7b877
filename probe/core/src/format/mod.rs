//! The files of a dump. `docs/format.md` is their specification.

pub mod alarm;
pub mod breadcrumb;
pub mod folder;
pub mod frame;
pub mod manifest;
pub mod record;
pub mod sink;
pub mod stated;
pub(crate) mod wire;
pub mod writer;

use std::fs::{File, OpenOptions};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use crate::error::{Error, Result};

pub const VERSION: u32 = 2;
pub const MANIFEST: &str = "manifest.json";
pub const INDEX: &str = "index.bin";
pub const BREADCRUMB: &str = "breadcrumb.bin";

pub fn segment_name(segment: u32) -> String {
    format!("data-{segment:05}.bin")
}

/// Never overwrites, and keeps the file to its owner, since dumps hold users' prompts.
fn create_private(path: &Path) -> Result<File> {
    OpenOptions::new().read(true).write(true).create_new(true).mode(0o600).open(path).map_err(Error::io(path))
}
