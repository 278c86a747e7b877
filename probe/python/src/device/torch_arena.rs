//! The calls into torch that fill one arena and send it, through the Python side's `Arena`.

use std::ops::Range;

use probe_core::dtype::Dtype;
use probe_core::recorder::{self, Keep, Place, device_summary_bytes};
use probe_core::value::{Layout, Shape};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use rustc_hash::FxHashMap;

use super::delivery::Delivery;

const MOST_VIEWS: usize = 1 << 14;

type Tensor<'py> = Bound<'py, PyAny>;

pub struct TorchArena {
    arena: Py<PyAny>,
    current_stream: Py<PyAny>,
    /// Brings a tensor out of its back end's private format, where there are such formats.
    to_plain_format: Option<Py<PyAny>>,
    /// The stream that was last cleared to write to the arena. Sending the arena ends that.
    writing_stream: Option<Py<PyAny>>,
    /// Making a view of the arena costs torch about as much as queueing a copy, and decode steps need the same ones again.
    views: FxHashMap<(usize, Dtype, Shape), Py<PyAny>>,
    typed_arenas: FxHashMap<Dtype, Py<PyAny>>,
}

impl TorchArena {
    pub fn new(arena: &Bound<'_, PyAny>) -> PyResult<Self> {
        Ok(Self {
            arena: arena.clone().unbind(),
            current_stream: arena.getattr("current_stream_id")?.unbind(),
            to_plain_format: arena.getattr("to_plain_format")?.extract()?,
            writing_stream: None,
            views: FxHashMap::default(),
            typed_arenas: FxHashMap::default(),
        })
    }

    pub fn pinned_room(&self, py: Python<'_>) -> PyResult<usize> {
        self.arena.bind(py).call_method0(intern!(py, "pinned_room"))?.extract()
    }

    /// To be called before a write. False if the stream is being captured by a graph that we have not seen begin.
    pub fn use_current_stream(&mut self, py: Python<'_>) -> PyResult<bool> {
        let stream = self.current_stream.bind(py).call0()?;
        if let Some(known) = &self.writing_stream
            && stream.eq(known)?
        {
            return Ok(true);
        }
        let is_usable = self.arena.bind(py).call_method0(intern!(py, "use_current_stream"))?.is_truthy()?;
        self.writing_stream = is_usable.then(|| stream.unbind());
        Ok(is_usable)
    }

    /// Copies a tensor, or its summary, to its place in the arena.
    pub fn copy(&mut self, tensor: &Tensor<'_>, layout: &Layout, keep: Keep, place: Place) -> PyResult<()> {
        let (source, view);
        if place.is_summary {
            source = self.summarize(tensor, layout, keep)?;
            let shape = Shape::from_elem(device_summary_bytes(layout, keep) / Dtype::F32.size(), 1);
            view = self.view(&source, &Dtype::F32, &shape, place.offset)?;
        } else {
            source = self.readable(tensor)?;
            view = self.view(&source, &layout.dtype, &layout.shape, place.offset)?;
        }
        view.call_method1(intern!(tensor.py(), "copy_"), (source,)).map(drop)
    }

    /// Copies two tensors of this layout side by side, in a single launch.
    pub fn copy_pair(&mut self, [first, second]: [&Tensor<'_>; 2], layout: &Layout, offset: usize) -> PyResult<()> {
        let (py, mut shape) = (first.py(), layout.shape.clone());
        shape[0] *= 2;
        let sources = (self.readable(first)?, self.readable(second)?);
        let view = self.view(first, &layout.dtype, &shape, offset)?;
        self.arena.bind(py).call_method1(intern!(py, "join"), (sources, view)).map(drop)
    }

    pub fn send(&mut self, py: Python<'_>, delivery: recorder::Delivery, bytes: Range<usize>) -> PyResult<()> {
        self.writing_stream = None;
        let arguments = (Delivery::new(delivery, bytes.start), bytes.start, bytes.end);
        self.arena.bind(py).call_method1(intern!(py, "send"), arguments).map(drop)
    }

    /// Sends a tensor past the arena. It must come from `readable` or `summarize`.
    pub fn send_tensor(&self, delivery: recorder::Delivery, source: &Tensor<'_>) -> PyResult<()> {
        let py = source.py();
        self.arena.bind(py).call_method1(intern!(py, "send_tensor"), (Delivery::new(delivery, 0), source)).map(drop)
    }

    /// The tensor in a form whose copy leaves no trace in autograd, and is in row-major order.
    pub fn readable<'py>(&self, tensor: &Tensor<'py>) -> PyResult<Tensor<'py>> {
        let (py, mut tensor) = (tensor.py(), tensor.clone());
        if tensor.getattr(intern!(py, "requires_grad"))?.is_truthy()? {
            tensor = tensor.call_method0(intern!(py, "detach"))?;
        }
        match &self.to_plain_format {
            Some(convert) => convert.bind(py).call1((tensor,)),
            None => Ok(tensor),
        }
    }

    pub fn summarize<'py>(&self, tensor: &Tensor<'py>, layout: &Layout, keep: Keep) -> PyResult<Tensor<'py>> {
        let mut rows = self.readable(tensor)?;
        if keep == Keep::SummaryByPixel {
            rows = rows.call_method1(intern!(tensor.py(), "movedim"), (1, -1))?;
        }
        let arguments = (rows, keep.groups(layout), layout.dtype.mask_limit());
        self.arena.bind(tensor.py()).call_method1(intern!(tensor.py(), "summarize"), arguments)
    }

    fn view<'py>(&mut self, like: &Tensor<'py>, dtype: &Dtype, shape: &Shape, offset: usize) -> PyResult<Tensor<'py>> {
        let (py, key) = (like.py(), (offset, dtype.clone(), shape.clone()));
        if let Some(view) = self.views.get(&key) {
            return Ok(view.bind(py).clone());
        }
        if !self.typed_arenas.contains_key(dtype) {
            let typed = self.arena.bind(py).call_method1("typed_like", (like,))?;
            self.typed_arenas.insert(dtype.clone(), typed.unbind());
        }
        let strides = Layout::contiguous(dtype.clone(), shape).strides;
        let arguments = (PyTuple::new(py, shape)?, PyTuple::new(py, strides)?, offset / dtype.size());
        let view = self.typed_arenas[dtype].bind(py).call_method1(intern!(py, "as_strided"), arguments)?;
        if self.views.len() >= MOST_VIEWS {
            self.views.clear();
        }
        self.views.insert(key, view.clone().unbind());
        Ok(view)
    }
}
