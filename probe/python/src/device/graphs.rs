//! What Python calls around the capture and the replays of a graph.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use probe_core::format::manifest::LAYERS_ONLY;
use probe_core::recorder::Tape;
use pyo3::prelude::*;

use super::Loss;
use super::capture::{Capture, Graph};
use super::stage::Stage;
use crate::intercept::Answer;
use crate::tap::{Tap, Thread};
use crate::walk::Origin;

/// What one recording put into one graph.
#[pyclass(frozen, module = "precision_probe._native")]
pub struct GraphTape {
    tapes: Vec<Arc<Tape>>,
    /// It does not keep the stage, and with it pinned memory, alive once the recording has ended.
    stage: std::sync::Weak<Stage>,
    extent: Range<usize>,
    pass_end: Arc<AtomicUsize>,
    /// It holds each layer's result, and not all that runs inside the layers.
    #[pyo3(get)]
    is_narrowed: bool,
}

/// A graph that is being captured.
#[pyclass(frozen, module = "precision_probe._native")]
pub struct OpenCapture(Capture);

/// From here on, this thread's calls are noted for the graph, and are no part of a step.
#[pyfunction]
pub fn begin_capture(tap: &Bound<'_, Tap>) -> OpenCapture {
    let tap = tap.get();
    let capture = tap.with_thread(|thread| {
        thread.track.begin_capture();
        thread.capture.clone()
    });
    let was_active = capture.state().graph.replace(Graph::default()).is_some();
    tap.captures.fetch_add(usize::from(!was_active), Ordering::Relaxed);
    OpenCapture(capture)
}

/// The same, for a thread that runs modules inside a graph which another thread has begun.
#[pyfunction]
pub fn join_capture(tap: &Bound<'_, Tap>, open: &OpenCapture) {
    tap.get().with_thread(|thread| {
        thread.track.begin_capture();
        thread.capture = open.0.clone();
    });
}

#[pyfunction]
pub fn leave_capture(tap: &Bound<'_, Tap>) {
    tap.get().with_thread(|thread| {
        hand_in_tape(thread);
        thread.capture = Capture::default();
    });
}

fn hand_in_tape(thread: &mut Thread) {
    let tape = thread.track.end_capture();
    if let Some(graph) = &mut thread.capture.state().graph
        && !tape.is_empty()
    {
        graph.tapes.push(Arc::new(tape));
    }
}

/// `None` if the graph holds no call.
#[pyfunction]
pub fn end_capture(tap: &Bound<'_, Tap>) -> Option<GraphTape> {
    let tap = tap.get();
    tap.with_thread(|thread| {
        hand_in_tape(thread);
        let mut state = thread.capture.state();
        let graph = state.graph.take()?;
        tap.captures.fetch_sub(1, Ordering::Relaxed);
        if graph.tapes.is_empty() {
            return None;
        }
        Some(GraphTape {
            tapes: graph.tapes,
            stage: graph.stage.as_ref().map(Arc::downgrade).unwrap_or_default(),
            extent: graph.extent,
            pass_end: state.pass.end.clone(),
            is_narrowed: state.pass.is_narrowed,
        })
    })
}

/// Calls `replay`, which replays the graph, and records that if recording is on. The graph writes to the arena anyway.
#[pyfunction]
pub fn replay_graph<'py>(
    tap: &Bound<'py, Tap>,
    graph: &GraphTape,
    replay: &Bound<'py, PyAny>,
    can_be_awaited: bool,
) -> Answer<'py> {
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
        for tape in &graph.tapes {
            tap.may_wait(py, || tap.with_thread(|thread| thread.track.replay(tape, delivery)));
        }
        if graph.is_narrowed && !tap.has_narrowed_steps.swap(true, Ordering::Relaxed) {
            tap.recorder.setting(LAYERS_ONLY, "in the graphs that were too large for arena_bytes");
        }
        Ok(())
    };
    tap.shielded(py, Origin::Module, record)?;
    drop(locked);
    if can_be_awaited {
        tap.synchronize(py)?;
    }
    if !tap.with_thread(|thread| thread.in_model) {
        tap.after_outermost_call(py, false)?;
    }
    Ok(answer)
}
