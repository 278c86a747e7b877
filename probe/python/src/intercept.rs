//! The hot path: a module's call, with its inputs recorded before it runs and its outputs after.

use std::cell::RefCell;

use probe_core::format::record::{Outcome, Site};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::tap::Tap;
use crate::walk::{Walker, clipped};

thread_local! {
    /// The taps whose model this thread is inside.
    static INSIDE: RefCell<Vec<usize>> = const { RefCell::new(Vec::new()) };
}

type Answer<'py> = PyResult<Bound<'py, PyAny>>;

/// Runs `call(*args, **kwargs)`, which calls `module`, under each of the taps.
#[pyfunction]
#[pyo3(signature = (taps, module, call, args, kwargs, /))]
pub fn call_module<'py>(
    taps: &Bound<'py, PyTuple>,
    module: &Bound<'py, PyAny>,
    call: &Bound<'py, PyAny>,
    args: &Bound<'py, PyTuple>,
    kwargs: &Bound<'py, PyDict>,
) -> Answer<'py> {
    ModuleCall { taps, module, call, args, kwargs: (!kwargs.is_empty()).then_some(kwargs) }.run_from(0)
}

struct ModuleCall<'a, 'py> {
    taps: &'a Bound<'py, PyTuple>,
    module: &'a Bound<'py, PyAny>,
    call: &'a Bound<'py, PyAny>,
    args: &'a Bound<'py, PyTuple>,
    kwargs: Option<&'a Bound<'py, PyDict>>,
}

impl<'py> ModuleCall<'_, 'py> {
    fn run_from(&self, index: usize) -> Answer<'py> {
        if index == self.taps.len() {
            return self.call.call(self.args, self.kwargs);
        }
        let item = self.taps.get_borrowed_item(index)?;
        let (tap, py, key) = (item.cast_exact::<Tap>()?.get(), item.py(), item.as_ptr() as usize);
        let is_root = !INSIDE.with_borrow(|inside| inside.contains(&key));
        let Some(site) = tap.site_of(self.module) else {
            if !is_root {
                tap.note_stranger();
            }
            return self.run_from(index + 1);
        };
        if is_root {
            if let Some(before_root) = &tap.before_root {
                tap.shielded(py, || before_root.call0(py))?;
            }
            INSIDE.with_borrow_mut(|inside| inside.push(key));
        }
        let answer = match site.filter(|_| tap.is_recording()) {
            Some(site) => recorded(tap, &site, self.args, self.kwargs, || self.run_from(index + 1)),
            None => self.run_from(index + 1),
        };
        if is_root {
            INSIDE.with_borrow_mut(|inside| inside.retain(|&other| other != key));
        }
        answer
    }
}

fn recorded<'py>(
    tap: &Tap,
    site: &Site,
    args: &Bound<'py, PyTuple>,
    kwargs: Option<&Bound<'py, PyDict>>,
    run: impl FnOnce() -> Answer<'py>,
) -> Answer<'py> {
    let py = args.py();
    let Some(inputs) = tap.shielded(py, || Walker::inputs(tap, args, kwargs))? else { return run() };
    tap.enter(py, site, inputs);
    let finished = run().and_then(|result| Ok((tap.shielded(py, || Walker::outputs(tap, &result))?, result)));
    match finished {
        Ok((outputs, result)) => {
            tap.exit(py, Outcome::Returned, outputs.unwrap_or_default());
            Ok(result)
        }
        Err(error) => {
            tap.exit(py, raised(py, &error), Vec::new());
            Err(error)
        }
    }
}

fn raised(py: Python<'_>, error: &PyErr) -> Outcome {
    let class = error.get_type(py).name().map(|name| clipped(&name)).unwrap_or_default();
    let message = error.value(py).str().map(|message| clipped(&message)).unwrap_or_default();
    Outcome::Raised(if message.is_empty() { class } else { format!("{class}: {message}").into() })
}
