//! Where the copies of a graph that is being captured go in the arena, and what is left out so that they fit.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use probe_core::recorder::{Keep, Place, Snapshot, Tape, device_summary_bytes};
use probe_core::value::{Layout, Name};
use pyo3::prelude::*;
use rustc_hash::FxHashSet;

use super::stage::{ALIGNMENT, Stage, can_be_reduced};
use super::{Copies, Loss};
use crate::tap::{Tap, locked};
use crate::watch::Nesting;

/// The last part of the arena is kept for summaries, and for tensors that have none.
const SPARE_DIVISOR: usize = 8;
/// The arena is shared out evenly among the layers, what comes before them, and what comes after.
const SHARES_OUTSIDE_LAYERS: usize = 2;
/// The arena is never sent during a capture, so all of a call's copies stay of use.
const GENERATION: u64 = 0;

/// One thread's captures. Other threads that run modules inside its graph share it for that time.
#[derive(Clone, Default)]
pub struct Capture(Arc<Mutex<State>>);

#[derive(Default)]
pub(super) struct State {
    pub graph: Option<Graph>,
    pub pass: Pass,
}

#[derive(Default)]
pub(super) struct Graph {
    pub stage: Option<Arc<Stage>>,
    pub extent: Range<usize>,
    /// One for each stretch of calls that a thread has finished.
    pub tapes: Vec<Arc<Tape>>,
    has_calls: bool,
}

/// The graphs that are pieces of one forward pass lie one after the other in the arena. Passes overlap.
#[derive(Default)]
pub(super) struct Pass {
    pub end: Arc<AtomicUsize>,
    /// From some layer on, only each layer's result is kept.
    pub is_narrowed: bool,
    capacity: usize,
    /// The first call of each piece. A graph that starts with one of these belongs to the next pass.
    first_calls: FxHashSet<Name>,
}

impl Capture {
    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        locked(&self.0)
    }

    pub fn is_active(&self) -> bool {
        self.state().graph.is_some()
    }

    /// Told of each call before its values are read. Returns whether the pass is down to the layers' results.
    pub fn meet_call(&self, name: &Name, nesting: Nesting) -> bool {
        self.state().meet_call(name, nesting)
    }
}

impl State {
    fn meet_call(&mut self, name: &Name, nesting: Nesting) -> bool {
        let Some(graph) = &mut self.graph else { return false };
        let is_first = !std::mem::replace(&mut graph.has_calls, true) && graph.extent.is_empty();
        if is_first && !self.pass.first_calls.insert(name.clone()) {
            self.pass = Pass { first_calls: FxHashSet::from_iter([name.clone()]), ..Pass::default() };
        }
        if let Nesting::InsideLayer { index, layers } = nesting {
            let shares_so_far = index + SHARES_OUTSIDE_LAYERS;
            let allowed = self.pass.capacity / (layers + SHARES_OUTSIDE_LAYERS) * shares_so_far;
            self.pass.is_narrowed |= self.pass.end.load(Ordering::Relaxed) > allowed;
        }
        self.pass.is_narrowed
    }

    fn reserve(&mut self, stage: &Arc<Stage>, bytes: usize, spare: usize) -> Option<usize> {
        let graph = self.graph.as_mut()?;
        let start = self.pass.end.load(Ordering::Relaxed);
        let end = start.checked_add(bytes.next_multiple_of(ALIGNMENT))?;
        self.pass.capacity = stage.capacity;
        // A graph runs on one device.
        if !Arc::ptr_eq(graph.stage.get_or_insert_with(|| stage.clone()), stage) || end + spare > stage.capacity {
            return None;
        }
        graph.extent = if graph.extent.is_empty() { start..end } else { graph.extent.start..end };
        self.pass.end.store(end, Ordering::Relaxed);
        Some(start)
    }
}

/// The copy becomes a part of the graph.
pub(super) fn snapshot(
    tap: &Tap,
    stage: &Arc<Stage>,
    tensor: &Bound<'_, PyAny>,
    layout: Layout,
    keep: Keep,
    copies: &mut Copies,
) -> PyResult<Snapshot> {
    let py = tensor.py();
    if let Some(place) = copies.find(&layout, keep, GENERATION) {
        return Ok(Snapshot::captured(layout, keep, place));
    }
    let reserve = |bytes, spare| tap.with_thread(|thread| thread.capture.state().reserve(stage, bytes, spare));
    let is_reducible = can_be_reduced(&layout, keep);
    let mut locked = stage.lock(py)?;
    if let Some(offset) = reserve(layout.bytes(), if is_reducible { stage.capacity / SPARE_DIVISOR } else { 0 }) {
        let source = locked.readable(tensor)?;
        locked.copy(&source, &layout.dtype, &layout.shape, offset)?;
        let place = Place { offset, is_summary: false };
        copies.note(&layout, keep, place, GENERATION);
        return Ok(Snapshot::captured(layout, keep, place));
    }
    if is_reducible && let Some(offset) = reserve(device_summary_bytes(&layout, keep), 0) {
        locked.copy_summary(tensor, &layout, keep, offset)?;
        if keep == Keep::Elements {
            tap.note_loss(Loss::ArenaFull);
        }
        return Ok(Snapshot::captured(layout, keep, Place { offset, is_summary: true }));
    }
    tap.note_loss(Loss::ArenaFull);
    Ok(Snapshot::lost(layout))
}
