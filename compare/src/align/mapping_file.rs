//! The first line of a mapping file. It holds a checksum of the rest, so that a user's edits are never overwritten.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use probe_core::value::content_hash;

const HEADING: &str = "# Each value of the target, and the golden values that it is compared with.";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Authorship {
    /// It is as `--write-mapping` left it.
    Written,
    Edited,
    /// It is absent, or does not begin as our mappings do.
    Unknown,
}

pub(super) fn with_heading(lines: &str) -> String {
    format!("{HEADING} {:016x}\n{lines}", content_hash(lines.as_bytes()))
}

pub fn authorship(path: &Path) -> Authorship {
    let mut start = [0; HEADING.len()];
    let is_read = path.is_file() && File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok();
    if !is_read || start != HEADING.as_bytes() {
        return Authorship::Unknown;
    }
    let text = std::fs::read_to_string(path).unwrap_or_default();
    match text.split_once('\n') {
        Some((_, lines)) if with_heading(lines) == text => Authorship::Written,
        _ => Authorship::Edited,
    }
}
