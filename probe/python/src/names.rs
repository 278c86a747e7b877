//! Lets the recorder's filters read names as the commands do.

use probe_compare::import::spellings;
use probe_core::format::record::{CallKind, Site};
use probe_core::pattern::Pattern;
use pyo3::prelude::*;

#[pyfunction]
pub fn pattern_covers(pattern: &str, path: &str) -> bool {
    Pattern::new(pattern).covers(path)
}

#[pyfunction]
pub fn msprobe_spellings(is_module: bool, name: &str, class_name: &str, repeat: usize) -> Vec<String> {
    let kind = if is_module { CallKind::Module } else { CallKind::Operator };
    spellings(&Site::new(kind, name, class_name), repeat)
}
