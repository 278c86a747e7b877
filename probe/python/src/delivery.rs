//! How Python hands over what a device has copied to the host.

use std::sync::Mutex;

use probe_core::recorder::{self, Keep};
use probe_core::summary::{self, Sketch, Summary};
use probe_core::value::Stats;
use pyo3::prelude::*;

/// Four int64 counts, then min, max and sum as float32, come before the sketch.
const HEAD_BYTES: usize = 4 * 8 + 3 * 4;

#[pyclass(frozen, module = "precision_probe._native")]
pub struct Delivery {
    awaited: Mutex<Option<recorder::Delivery>>,
    #[pyo3(get)]
    groups: usize,
    #[pyo3(get)]
    mask_limit: f64,
    #[pyo3(get)]
    is_weight: bool,
}

impl Delivery {
    pub fn new(awaited: recorder::Delivery, keep: Keep) -> Self {
        let (groups, mask_limit) = (awaited.groups(), awaited.layout().dtype.mask_limit());
        Self { awaited: Mutex::new(Some(awaited)), groups, mask_limit, is_weight: keep == Keep::WEIGHT }
    }

    fn take(&self) -> Option<recorder::Delivery> {
        self.awaited.lock().ok()?.take()
    }
}

#[pymethods]
impl Delivery {
    /// The `len` bytes at `address` must be readable until this returns.
    fn complete(&self, py: Python<'_>, address: usize, len: usize, reduced: bool) {
        let Some(awaited) = self.take() else { return };
        // SAFETY: the courier passes a part of its pinned pool, which it reuses only after this call.
        let bytes = unsafe { std::slice::from_raw_parts(address as *const u8, len) };
        py.detach(|| if reduced { deliver_summary(awaited, bytes) } else { awaited.elements(bytes) });
    }

    /// Leaves a gap.
    fn abandon(&self) {
        self.take();
    }
}

fn deliver_summary(awaited: recorder::Delivery, bytes: &[u8]) {
    let Some((head, body)) = bytes.split_first_chunk::<HEAD_BYTES>() else { return };
    let [nan, pos_inf, neg_inf, lowest] = std::array::from_fn(|index| u64::from_le_bytes(head.as_chunks().0[index]));
    let [min, max, sum] = std::array::from_fn(|index| f64::from(f32::from_le_bytes(head.as_chunks().0[8 + index])));
    let sketch = Sketch::from_bytes(awaited.layout(), body);
    let mut stats = Stats { nan, pos_inf, neg_inf, lowest, ..Stats::default() };
    let ordinary = (awaited.layout().elements() as u64).saturating_sub(stats.non_finite().saturating_add(lowest));
    if ordinary > 0 {
        let squares: f64 = (0..sketch.groups()).map(|group| f64::from(sketch.group(group).0).powi(2)).sum();
        stats = Stats { min, max, mean: sum / ordinary as f64, norm: squares.sqrt(), ..stats };
    }
    awaited.summary(Summary { stats, sketch });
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
