//! What lies in one device's arena and has yet to be sent to the host.

use std::cell::Cell;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};

use probe_core::dtype::Dtype;
use probe_core::recorder::{self, Keep, Place, Snapshot, device_summary_bytes};
use probe_core::value::{Layout, Name, Shape};
use pyo3::exceptions::PyRuntimeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::MutexExt;
use pyo3::types::PyTuple;
use rustc_hash::FxHashMap;

use super::delivery::Delivery;
use super::{Copies, Loss};
use crate::tap::Tap;

/// A device copies fastest between addresses that are aligned like this.
pub const ALIGNMENT: usize = 64;
/// A larger weight is summarised on its device, so that only kilobytes of it travel.
const LARGEST_SHIPPED_WEIGHT: usize = 64 << 10;
const MOST_VIEWS: usize = 1 << 14;

thread_local! {
    static HOLDS_A_STAGE: Cell<bool> = const { Cell::new(false) };
}

pub struct Stage {
    pub device: Name,
    pub capacity: usize,
    /// The pinned memory that elements leave free for summaries.
    spare: usize,
    /// The Python side's `Arena`.
    arena: Py<PyAny>,
    current_stream: Py<PyAny>,
    /// Brings a tensor out of its back end's private format, where there are such formats.
    to_plain_format: Option<Py<PyAny>>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    delivery: Option<recorder::Delivery>,
    /// The parts of the arena that replays have filled, and that the hooks of eager calls have.
    replayed: Range<usize>,
    eager: Range<usize>,
    /// Changes whenever earlier copies stop being of use.
    generation: u64,
    /// How much could be sent when the arena was last asked. It only grows until something is sent.
    pinned_room: usize,
    stream: Option<Py<PyAny>>,
    /// Making a view of the arena costs torch about as much as queueing a copy, and decode steps need the same ones again.
    views: FxHashMap<(usize, Dtype, Shape), Py<PyAny>>,
    typed_arenas: FxHashMap<Dtype, Py<PyAny>>,
}

/// torch lets go of the GIL in each op, so the GIL alone would let one thread send what another has yet to copy.
pub struct LockedStage<'a, 'py> {
    py: Python<'py>,
    stage: &'a Stage,
    state: MutexGuard<'a, State>,
}

enum Route {
    Arena(usize),
    /// Larger than the arena, and so copied to the host by itself.
    Direct,
}

impl Stage {
    pub fn new(device: Name, arena: &Bound<'_, PyAny>) -> PyResult<Self> {
        Ok(Self {
            device,
            capacity: arena.getattr("size")?.extract()?,
            spare: arena.getattr("spare")?.extract()?,
            current_stream: arena.getattr("current_stream_id")?.unbind(),
            to_plain_format: arena.getattr("to_plain_format")?.extract()?,
            arena: arena.clone().unbind(),
            state: Mutex::default(),
        })
    }

    pub fn lock<'py>(&self, py: Python<'py>) -> PyResult<LockedStage<'_, 'py>> {
        if HOLDS_A_STAGE.replace(true) {
            return Err(PyRuntimeError::new_err("a signal handler or a finalizer has interrupted the recorder"));
        }
        let state = self.state.lock_py_attached(py).unwrap_or_else(PoisonError::into_inner);
        Ok(LockedStage { py, stage: self, state })
    }
}

impl Drop for LockedStage<'_, '_> {
    fn drop(&mut self) {
        HOLDS_A_STAGE.set(false);
    }
}

/// Whether a tensor's summary would take less room than the tensor, and would be of use.
pub fn can_be_reduced(layout: &Layout, keep: Keep) -> bool {
    let needs_elements = keep == Keep::Elements && Keep::holds_ids(layout);
    layout.dtype.is_numeric() && !needs_elements && device_summary_bytes(layout, keep) < layout.bytes()
}

fn hull(ranges: &[&Range<usize>]) -> Range<usize> {
    let filled = || ranges.iter().filter(|range| !range.is_empty());
    filled().map(|range| range.start).min().unwrap_or(0)..filled().map(|range| range.end).max().unwrap_or(0)
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start.max(b.start) < a.end.min(b.end)
}

impl<'py> LockedStage<'_, 'py> {
    pub fn generation(&self) -> u64 {
        self.state.generation
    }

    /// Keeps the elements if there is room for them, and else a summary that the device makes.
    pub fn snapshot(
        &mut self,
        tap: &Tap,
        tensor: &Bound<'py, PyAny>,
        layout: Layout,
        keep: Keep,
        copies: &mut Copies,
    ) -> PyResult<Snapshot> {
        if let Some(place) = copies.find(&layout, keep, self.generation()) {
            return Ok(self.delivery(tap).add(layout, keep, place));
        }
        if !self.use_current_stream()? {
            tap.note_loss(Loss::UnseenCapture);
            return Ok(Snapshot::lost(layout));
        }
        let is_large_weight = keep == Keep::WEIGHT && layout.bytes() > LARGEST_SHIPPED_WEIGHT;
        if !can_be_reduced(&layout, keep) {
            if is_large_weight && !layout.dtype.is_numeric() {
                return Ok(Snapshot::layout_only(layout));
            }
        } else {
            if !is_large_weight && let Some(route) = self.route(tap, layout.bytes(), self.stage.spare)? {
                return self.send_elements(tap, tensor, layout, keep, route, copies);
            }
            match self.send_summary(tap, tensor, &layout, keep) {
                Ok(Some(snapshot)) => return Ok(snapshot),
                Ok(None) => {}
                // A device that is out of memory can still copy.
                Err(error) => tap.note_unreadable(self.py, error)?,
            }
        }
        match self.route(tap, layout.bytes(), 0)? {
            Some(route) => self.send_elements(tap, tensor, layout, keep, route, copies),
            None => {
                tap.note_loss(Loss::PinnedMemoryFull);
                Ok(Snapshot::lost(layout))
            }
        }
    }

    /// Does nothing where room is short, since each tensor is then better dealt with by itself.
    pub fn copy_pair(
        &mut self,
        tap: &Tap,
        [(first, layout), (second, second_layout)]: [(&Bound<'py, PyAny>, &Layout); 2],
        copies: &mut Copies,
    ) -> PyResult<()> {
        let (bytes, keep) = (layout.bytes(), tap.recorder.keep_for(layout));
        if 2 * bytes > self.stage.capacity || !self.use_current_stream()? {
            return Ok(());
        }
        let Some(Route::Arena(offset)) = self.route(tap, 2 * bytes, self.stage.spare)? else { return Ok(()) };
        let mut shape = layout.shape.clone();
        shape[0] *= 2;
        let sources = (self.readable(first)?, self.readable(second)?);
        let view = self.view(first, &layout.dtype, &shape, offset)?;
        self.arena().call_method1(intern!(self.py, "join"), (sources, view))?;
        for (layout, offset) in [(layout, offset), (second_layout, offset + bytes)] {
            copies.note(layout, keep, Place { offset, is_summary: false }, self.generation());
        }
        Ok(())
    }

    fn send_elements(
        &mut self,
        tap: &Tap,
        tensor: &Bound<'py, PyAny>,
        layout: Layout,
        keep: Keep,
        route: Route,
        copies: &mut Copies,
    ) -> PyResult<Snapshot> {
        let source = self.readable(tensor)?;
        match route {
            Route::Arena(offset) => {
                self.copy(&source, &layout.dtype, &layout.shape, offset)?;
                let place = Place { offset, is_summary: false };
                copies.note(&layout, keep, place, self.generation());
                Ok(self.delivery(tap).add(layout, keep, place))
            }
            Route::Direct => self.send_directly(tap, &source, layout, keep, false),
        }
    }

    fn send_summary(
        &mut self,
        tap: &Tap,
        tensor: &Bound<'py, PyAny>,
        layout: &Layout,
        keep: Keep,
    ) -> PyResult<Option<Snapshot>> {
        let Some(route) = self.route(tap, device_summary_bytes(layout, keep), 0)? else { return Ok(None) };
        if keep == Keep::Elements {
            tap.note_loss(Loss::PinnedMemoryFull);
        }
        Ok(Some(match route {
            Route::Arena(offset) => {
                self.copy_summary(tensor, layout, keep, offset)?;
                self.delivery(tap).add(layout.clone(), keep, Place { offset, is_summary: true })
            }
            Route::Direct => {
                let summary = self.summarize(tensor, layout, keep)?;
                self.send_directly(tap, &summary, layout.clone(), keep, true)?
            }
        }))
    }

    fn send_directly(
        &mut self,
        tap: &Tap,
        source: &Bound<'py, PyAny>,
        layout: Layout,
        keep: Keep,
        is_summary: bool,
    ) -> PyResult<Snapshot> {
        let mut delivery = tap.recorder.delivery();
        let snapshot = delivery.add(layout, keep, Place { offset: 0, is_summary });
        self.state.pinned_room = 0;
        self.arena().call_method1(intern!(self.py, "send_tensor"), (Delivery::new(delivery, 0), source))?;
        Ok(snapshot)
    }

    /// Finds room for this many bytes, on the device and on the host. `None` if the host would be left with less than
    /// `spare`, and may not be waited for.
    fn route(&mut self, tap: &Tap, bytes: usize, spare: usize) -> PyResult<Option<Route>> {
        let bytes = bytes.next_multiple_of(ALIGNMENT);
        let start = self.state.eager.end;
        let fits_behind = start + bytes <= self.stage.capacity;
        let pending = hull(&[&self.state.replayed, &self.state.eager]);
        let needed = if fits_behind { hull(&[&pending, &(start..start + bytes)]).len() } else { pending.len() + bytes };
        if !self.has_pinned_room(tap, needed + spare)? {
            return Ok(None);
        }
        if !fits_behind {
            self.ship(tap)?;
            if bytes > self.stage.capacity {
                return Ok(Some(Route::Direct));
            }
            self.use_current_stream()?;
        }
        self.state.eager.end += bytes;
        Ok(Some(Route::Arena(self.state.eager.end - bytes)))
    }

    fn has_pinned_room(&mut self, tap: &Tap, bytes: usize) -> PyResult<bool> {
        if !tap.blocks && bytes > self.state.pinned_room {
            self.state.pinned_room = self.arena().call_method0(intern!(self.py, "pinned_room"))?.extract()?;
        }
        Ok(tap.blocks || bytes <= self.state.pinned_room)
    }

    /// Clears the way for a graph that writes to `extent`. The graphs of its forward pass end at `pass_end`.
    pub fn prepare_replay(&mut self, tap: &Tap, extent: &Range<usize>, pass_end: usize) -> PyResult<()> {
        if overlap(extent, &self.state.replayed) || overlap(extent, &self.state.eager) {
            self.ship(tap)?;
        }
        self.use_current_stream()?;
        // What runs eagerly between the pieces of a pass goes behind them all, so that one copy serves the pass.
        if self.state.eager.is_empty() {
            let start = pass_end.max(self.state.eager.end);
            self.state.eager = start..start;
        } else if self.state.eager.end < pass_end {
            self.ship(tap)?;
            return self.prepare_replay(tap, extent, pass_end);
        }
        Ok(())
    }

    /// The delivery that will bring what a replay has written, if the host has room for that.
    pub fn take_in(&mut self, tap: &Tap, extent: &Range<usize>) -> PyResult<Option<&mut recorder::Delivery>> {
        let replayed = hull(&[&self.state.replayed, extent]);
        if !self.has_pinned_room(tap, hull(&[&replayed, &self.state.eager]).len())? {
            return Ok(None);
        }
        self.state.replayed = replayed;
        Ok(Some(self.delivery(tap)))
    }

    pub fn ship(&mut self, tap: &Tap) -> PyResult<()> {
        let filled = hull(&[&self.state.replayed, &self.state.eager]);
        let state = &mut *self.state;
        (state.replayed, state.eager) = (0..0, 0..0);
        state.generation += 1;
        let Some(delivery) = state.delivery.take() else { return Ok(()) };
        state.pinned_room = 0;
        state.stream = None;
        let arguments = (Delivery::new(delivery, filled.start), filled.start, filled.end);
        match self.arena().call_method1(intern!(self.py, "send"), arguments) {
            Ok(_) => Ok(()),
            Err(error) => tap.note_unreadable(self.py, error),
        }
    }

    pub fn copy(&mut self, source: &Bound<'py, PyAny>, dtype: &Dtype, shape: &Shape, offset: usize) -> PyResult<()> {
        self.view(source, dtype, shape, offset)?.call_method1(intern!(self.py, "copy_"), (source,)).map(drop)
    }

    pub fn copy_summary(
        &mut self,
        tensor: &Bound<'py, PyAny>,
        layout: &Layout,
        keep: Keep,
        offset: usize,
    ) -> PyResult<()> {
        let summary = self.summarize(tensor, layout, keep)?;
        self.copy(&summary, &Dtype::F32, &Shape::from_elem(device_summary_bytes(layout, keep) / 4, 1), offset)
    }

    /// The tensor in a form whose copy leaves no trace in autograd, and is in row-major order.
    pub fn readable(&self, tensor: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let mut tensor = tensor.clone();
        if tensor.getattr(intern!(self.py, "requires_grad"))?.is_truthy()? {
            tensor = tensor.call_method0(intern!(self.py, "detach"))?;
        }
        match &self.stage.to_plain_format {
            Some(convert) => convert.bind(self.py).call1((tensor,)),
            None => Ok(tensor),
        }
    }

    fn summarize(&self, tensor: &Bound<'py, PyAny>, layout: &Layout, keep: Keep) -> PyResult<Bound<'py, PyAny>> {
        let arguments = (self.readable(tensor)?, keep.groups(layout), layout.dtype.mask_limit());
        self.arena().call_method1(intern!(self.py, "summarize"), arguments)
    }

    fn view(
        &mut self,
        like: &Bound<'py, PyAny>,
        dtype: &Dtype,
        shape: &Shape,
        offset: usize,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, key) = (self.py, (offset, dtype.clone(), shape.clone()));
        if let Some(view) = self.state.views.get(&key) {
            return Ok(view.bind(py).clone());
        }
        if !self.state.typed_arenas.contains_key(dtype) {
            let typed = self.arena().call_method1("typed_like", (like,))?;
            self.state.typed_arenas.insert(dtype.clone(), typed.unbind());
        }
        let strides = Layout::contiguous(dtype.clone(), shape).strides;
        let arguments = (PyTuple::new(py, shape)?, PyTuple::new(py, strides)?, offset / dtype.size());
        let view = self.state.typed_arenas[dtype].bind(py).call_method1(intern!(py, "as_strided"), arguments)?;
        if self.state.views.len() >= MOST_VIEWS {
            self.state.views.clear();
        }
        self.state.views.insert(key, view.clone().unbind());
        Ok(view)
    }

    /// False if the stream is being captured by a graph that we have not seen begin.
    fn use_current_stream(&mut self) -> PyResult<bool> {
        let stream = self.stage.current_stream.bind(self.py).call0()?;
        if let Some(known) = &self.state.stream
            && stream.eq(known)?
        {
            return Ok(true);
        }
        let is_usable = self.arena().call_method0(intern!(self.py, "use_current_stream"))?.is_truthy()?;
        self.state.stream = is_usable.then(|| stream.unbind());
        Ok(is_usable)
    }

    fn delivery(&mut self, tap: &Tap) -> &mut recorder::Delivery {
        self.state.delivery.get_or_insert_with(|| tap.recorder.delivery())
    }

    fn arena(&self) -> &Bound<'py, PyAny> {
        self.stage.arena.bind(self.py)
    }
}
