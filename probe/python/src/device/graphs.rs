//! What Python calls around the capture and the replays of a graph.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use probe_core::format::manifest::LAYERS_ONLY;
use probe_core::recorder::Tape;
use pyo3::prelude::*;

use super::Loss;
use super::stage::Stage;
use crate::intercept::Answer;
use crate::tap::Tap;
use crate::walk::Origin;

/// What one recording put into one graph.
#[pyclass(frozen, module = "precision_probe._native")]
pub struct GraphTape {
    tape: Arc<Tape>,
    /// It does not keep the stage, and with it pinned memory, alive once the recording has ended.
    stage: std::sync::Weak<Stage>,
    extent: Range<usize>,
    pass_end: Arc<AtomicUsize>,
    /// It holds each layer's result, and not all that runs inside the layers.
    #[pyo3(get)]
    is_narrowed: bool,
}

/// From here on, this thread's calls are noted for the graph, and are no part of a step.
#[pyfunction]
pub fn begin_capture(tap: &Bound<'_, Tap>) {
    let tap = tap.get();
    let was_active = tap.with_thread(|thread| {
        let was_active = thread.capture.is_active();
        thread.track.begin_capture();
        thread.capture.begin();
        was_active
    });
    tap.captures.fetch_add(usize::from(!was_active), Ordering::Relaxed);
}

/// `None` if the graph holds no call.
#[pyfunction]
pub fn end_capture(tap: &Bound<'_, Tap>) -> Option<GraphTape> {
    let tap = tap.get();
    tap.with_thread(|thread| {
        let graph = thread.capture.graph.take()?;
        tap.captures.fetch_sub(1, Ordering::Relaxed);
        let tape = thread.track.end_capture();
        if tape.is_empty() {
            return None;
        }
        Some(GraphTape {
            tape: Arc::new(tape),
            stage: graph.stage.as_ref().map(Arc::downgrade).unwrap_or_default(),
            extent: graph.extent,
            pass_end: thread.capture.pass.end.clone(),
            is_narrowed: thread.capture.pass.is_narrowed,
        })
    })
}

/// Calls `replay`, which replays the graph, and records that if recording is on. The graph writes to the arena anyway.
#[pyfunction]
pub fn replay_graph<'py>(tap: &Bound<'py, Tap>, graph: &GraphTape, replay: &Bound<'py, PyAny>) -> Answer<'py> {
    let (py, tap) = (tap.py(), tap.get());
    let stage = graph.stage.upgrade();
    let prepare = || {
        let Some(stage) = &stage else { return Ok(None) };
        let mut locked = stage.lock(py)?;
        locked.prepare_replay(tap, &graph.extent, graph.pass_end.load(Ordering::Relaxed))?;
        Ok(Some(locked))
    };
    let mut locked = tap.shielded(py, Origin::Module, prepare)?.flatten();
    let answer = replay.call0()?;
    if !tap.is_recording() {
        return Ok(answer);
    }
    let record = || {
        let mut undelivered = tap.recorder.delivery();
        let delivery = match &mut locked {
            Some(locked) => locked.take_in(tap, &graph.extent)?.unwrap_or_else(|| {
                tap.note_loss(Loss::PinnedMemoryFull);
                &mut undelivered
            }),
            None => &mut undelivered,
        };
        tap.may_wait(py, || tap.with_thread(|thread| thread.track.replay(&graph.tape, delivery)));
        if graph.is_narrowed && !tap.has_narrowed_steps.swap(true, Ordering::Relaxed) {
            tap.recorder.setting(LAYERS_ONLY, "in the graphs that were too large for arena_bytes");
        }
        Ok(())
    };
    tap.shielded(py, Origin::Module, record)?;
    drop(locked);
    tap.synchronize(py)?;
    if !tap.with_thread(|thread| thread.in_model) {
        tap.after_outermost_call(py, false)?;
    }
    Ok(answer)
}
