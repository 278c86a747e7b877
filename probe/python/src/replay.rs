//! What `probe replay` needs to know of a dump before it can run the reference.

use std::path::PathBuf;

use probe_compare::replay;
use pyo3::prelude::*;

use crate::read::{OpenDump, on_own_threads, raise};

#[pyfunction]
pub fn sequences(dump: &Bound<'_, OpenDump>, steps: Vec<(u64, u64)>) -> PyResult<Vec<Vec<i64>>> {
    let (py, dump) = (dump.py(), &dump.get().0);
    on_own_threads(py, || replay::sequences(dump, &steps))?.map_err(raise)
}

/// The target in the reference's terms, and the text of the mapping.
#[pyfunction]
pub fn prepare_replay(
    target: &Bound<'_, OpenDump>,
    plain: &Bound<'_, OpenDump>,
    steps: Vec<(u64, u64)>,
) -> PyResult<(OpenDump, Option<String>)> {
    let (py, target, plain) = (target.py(), target.get().0.clone(), plain.get().0.clone());
    let (arranged, mapping) = on_own_threads(py, || replay::prepare(target, plain, &steps))?.map_err(raise)?;
    Ok((OpenDump(arranged), mapping))
}

#[pyfunction]
pub fn keep_mapping(replay: PathBuf, mapping: &str) -> std::io::Result<()> {
    replay::keep_mapping(&replay, mapping)
}
