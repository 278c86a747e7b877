//! How Python hands over what a device has copied to the host.

use std::sync::Mutex;

use probe_core::{recorder, summary};
use pyo3::prelude::*;

use crate::tap::locked;

#[pyclass(frozen, module = "precision_probe._native")]
pub struct Delivery {
    awaited: Mutex<Option<recorder::Delivery>>,
    /// Where in the arena the bytes that it brings begin.
    start: usize,
}

impl Delivery {
    pub fn new(awaited: recorder::Delivery, start: usize) -> Self {
        Self { awaited: Mutex::new(Some(awaited)), start }
    }
}

#[pymethods]
impl Delivery {
    /// Promises that `complete` or `abandon` will be called, so that the writer waits for it to the last.
    fn mark_as_sent(&self) {
        if let Some(awaited) = &*locked(&self.awaited) {
            awaited.mark_as_sent();
        }
    }

    /// The `len` bytes at `address` must be readable until this returns.
    fn complete(&self, py: Python<'_>, address: usize, len: usize) {
        let Some(awaited) = locked(&self.awaited).take() else { return };
        let bytes = match len {
            0 => &[],
            // SAFETY: the poller passes pinned memory that is its own, and that it reuses only after this call.
            _ => unsafe { std::slice::from_raw_parts(address as *const u8, len) },
        };
        py.detach(|| awaited.complete(bytes, self.start));
    }

    /// Leaves gaps.
    fn abandon(&self) {
        locked(&self.awaited).take();
    }
}

/// One byte for each column: 1 where the sketch negates it.
#[pyfunction]
pub fn negated_columns(count: usize) -> Vec<u8> {
    (0..count).map(|column| summary::column_is_negated(column).into()).collect()
}

#[pyfunction]
pub fn negated_folds(count: usize) -> Vec<u8> {
    (0..count).map(|fold| summary::fold_is_negated(fold).into()).collect()
}
