//! From a framework's tensor to a snapshot.

use std::sync::atomic::Ordering;

use probe_core::dtype::Dtype;
use probe_core::recorder::{Keep, Snapshot};
use probe_core::value::{Layout, Value};
use probe_core::view::{View, span};
use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyString;

use crate::delivery::Delivery;
use crate::dlpack::Exchange;
use crate::tap::Tap;
use crate::walk::Origin;

const UNCHECKED_BYTES: u64 = 16 << 10;

/// The Python side's `Description`.
#[derive(FromPyObject)]
struct Description<'py> {
    tensor: Bound<'py, PyAny>,
    dtype: String,
    itemsize: u8,
    shape: Vec<usize>,
    strides: Vec<isize>,
    device: String,
    storage: u64,
    storage_bytes: u64,
    offset: u64,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Weight,
    Value(Origin),
}

impl Role {
    /// `None` for a weight that an operator reads: its summary was taken once, and a copy would cost as much as the op.
    fn keep(self, py: Python<'_>, tap: &Tap, layout: &Layout) -> Option<Keep> {
        match self {
            Self::Weight => Some(Keep::WEIGHT),
            Self::Value(Origin::Operator) if tap.holds_a_weight(py, layout.storage) => None,
            Self::Value(_) if tap.keeps_elements.load(Ordering::Relaxed) => Some(Keep::Elements),
            Self::Value(_) => Some(tap.recorder.keep_for(layout)),
        }
    }
}

pub enum Captured<'a> {
    /// It has yet to be copied, which must happen before any Python code runs.
    Host(View<'a>, Keep),
    Done(Value<Snapshot>),
}

impl Captured<'_> {
    pub fn into_value(self, py: Python<'_>, tap: &Tap) -> Value<Snapshot> {
        match self {
            Self::Host(view, keep) => Value::Tensor(tap.may_wait(py, || tap.recorder.snapshot(view, keep))),
            Self::Done(value) => value,
        }
    }
}

pub fn capture<'a>(
    tap: &Tap,
    tensor: &'a Bound<'_, PyAny>,
    exchange: Option<Exchange>,
    role: Role,
) -> PyResult<Captured<'a>> {
    if let Some(layout) = exchange.and_then(|exchange| plain_host_layout(tensor, exchange)) {
        let keep = role.keep(tensor.py(), tap, &layout);
        if keep.is_none() || lies_in_its_storage(tensor, &layout, role).is_some() {
            // SAFETY: the framework has just described this memory, and `tensor` keeps it alive.
            return unsafe { from_host(layout, keep) };
        }
    }
    as_the_adapter_describes(tap, tensor, role).map(Captured::Done)
}

fn as_the_adapter_describes(tap: &Tap, tensor: &Bound<'_, PyAny>, role: Role) -> PyResult<Value<Snapshot>> {
    let py = tensor.py();
    let described = tap.adapter.bind(py).call_method1(intern!(py, "describe"), (tensor,))?;
    if let Ok(reason) = described.cast::<PyString>() {
        return Ok(Value::Opaque(reason.to_string_lossy().into()));
    }
    let found: Description = described.extract()?;
    let layout = Layout {
        dtype: Dtype::named(&found.dtype, found.itemsize),
        shape: found.shape.into(),
        strides: found.strides.into(),
        device: found.device.into(),
        storage: found.storage,
        offset: found.offset,
    };
    let end = span(&layout).and_then(|span| (span as u64).checked_add(first_byte(&layout)));
    if layout.elements() > 0 && (layout.storage == 0 || end.is_none_or(|end| end > found.storage_bytes)) {
        return Ok(Value::Opaque("tensor without storage".into()));
    }
    if layout.device == "cpu" || layout.elements() == 0 {
        let keep = role.keep(py, tap, &layout);
        // SAFETY: the layout lies within its storage, which `found.tensor` keeps alive.
        return Ok(unsafe { from_host(layout, keep) }?.into_value(py, tap));
    }
    from_device(tap, &found.tensor, layout, role).map(Value::Tensor)
}

fn first_byte(layout: &Layout) -> u64 {
    layout.offset.saturating_mul(layout.dtype.size() as u64)
}

/// `None` for whatever needs a closer look in Python.
fn plain_host_layout(tensor: &Bound<'_, PyAny>, exchange: Exchange) -> Option<Layout> {
    let py = tensor.py();
    let is_true = |answer: PyResult<Bound<'_, PyAny>>| answer.and_then(|answer| answer.is_truthy()).ok();
    if !is_true(tensor.getattr(intern!(py, "is_cpu")))? || is_true(tensor.call_method0(intern!(py, "is_neg")))? {
        return None;
    }
    let offset = tensor.call_method0(intern!(py, "storage_offset")).ok()?.extract().ok()?;
    // SAFETY: the walker hands over the exchange of this tensor's own class.
    let mut layout = Layout { offset, ..unsafe { exchange.host_layout(tensor) }? };
    // A storage that was freed under its tensor, as offloading does, has address zero.
    layout.storage = layout.storage.checked_sub(first_byte(&layout)).filter(|&storage| storage != 0)?;
    Some(layout)
}

/// A storage can be shrunk under its tensor.
fn lies_in_its_storage(tensor: &Bound<'_, PyAny>, layout: &Layout, role: Role) -> Option<()> {
    let (py, end) = (tensor.py(), span(layout)? as u64 + first_byte(layout));
    // Asking costs more than copying a small tensor. One that passes between ops is trusted as those ops trust it.
    if end > UNCHECKED_BYTES || !matches!(role, Role::Value(Origin::Module | Origin::Operator)) {
        let storage = tensor.call_method0(intern!(py, "untyped_storage")).ok()?;
        storage.call_method0(intern!(py, "nbytes")).ok()?.extract().ok().filter(|&bytes: &u64| bytes >= end)?;
    }
    Some(())
}

/// # Safety
/// If anything is to be kept, the memory that `layout` describes must stay readable for as long as the result lives.
unsafe fn from_host<'a>(layout: Layout, keep: Option<Keep>) -> PyResult<Captured<'a>> {
    let Some(keep) = keep else { return Ok(Captured::Done(Value::Tensor(Snapshot::layout_only(layout)))) };
    let unreadable = || PyValueError::new_err("a tensor has strides that cannot be read");
    let memory = match span(&layout).ok_or_else(unreadable)? {
        0 => &[],
        // SAFETY: the caller's promise.
        len => unsafe { std::slice::from_raw_parts((layout.storage + first_byte(&layout)) as *const u8, len) },
    };
    Ok(Captured::Host(View::new(layout, memory).ok_or_else(unreadable)?, keep))
}

/// Asks for the elements if they are wanted, and falls back on a summary if there is no room for them.
fn from_device(tap: &Tap, tensor: &Bound<'_, PyAny>, layout: Layout, role: Role) -> PyResult<Snapshot> {
    let py = tensor.py();
    let Some(keep) = role.keep(py, tap, &layout) else { return Ok(Snapshot::layout_only(layout)) };
    let numeric = layout.dtype.is_numeric();
    let ways = [
        (keep == Keep::Elements || (!numeric && keep != Keep::WEIGHT), false, intern!(py, "send_elements")),
        (numeric, true, intern!(py, "send_summary")),
    ];
    for (_, reduced, send) in ways.into_iter().filter(|(possible, ..)| *possible) {
        if let (snapshot, Some(delivery)) =
            tap.may_wait(py, || tap.recorder.await_snapshot(layout.clone(), keep, reduced))
            && tap.adapter.bind(py).call_method1(send, (tensor, Delivery::new(delivery, keep)))?.is_truthy()?
        {
            return Ok(snapshot);
        }
    }
    Ok(Snapshot::lost(layout))
}
