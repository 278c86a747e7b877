//! The hot path: a call, with its inputs recorded before it runs and its outputs after.

use std::sync::atomic::Ordering;

use probe_core::format::record::{CallKind, Outcome, Site};
use probe_core::recorder::Slots;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::tap::{Tap, Watch};
use crate::walk::{Origin, Walker, clipped};

pub type Answer<'py> = PyResult<Bound<'py, PyAny>>;

#[derive(Clone, Copy)]
pub struct Arguments<'a, 'py> {
    pub args: &'a Bound<'py, PyTuple>,
    pub kwargs: Option<&'a Bound<'py, PyDict>>,
}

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
    let arguments = Arguments { args, kwargs: (!kwargs.is_empty()).then_some(kwargs) };
    ModuleCall { taps, module, call, arguments }.run_from(0)
}

struct ModuleCall<'a, 'py> {
    taps: &'a Bound<'py, PyTuple>,
    module: &'a Bound<'py, PyAny>,
    call: &'a Bound<'py, PyAny>,
    arguments: Arguments<'a, 'py>,
}

impl<'py> ModuleCall<'_, 'py> {
    fn run_from(&self, index: usize) -> Answer<'py> {
        if index == self.taps.len() {
            return self.call.call(self.arguments.args, self.arguments.kwargs);
        }
        let item = self.taps.get_borrowed_item(index)?;
        let (tap, py) = (item.cast_exact::<Tap>()?.get(), item.py());
        let is_root = !tap.with_thread(|thread| thread.in_model);
        let Some(watch) = tap.watch_of(self.module) else {
            if !is_root {
                tap.note_stranger();
            }
            return self.run_from(index + 1);
        };
        if is_root {
            if let Some(before_root) = &tap.before_root {
                tap.shielded(py, Origin::Module, || before_root.call1(py, (self.module.as_ptr() as usize,)))?;
            }
            tap.with_thread(|thread| thread.in_model = true);
        }
        let answer = match watch.filter(|_| tap.is_recording()) {
            Some(watch) => self.record(tap, &watch, || self.run_from(index + 1)),
            None => self.run_from(index + 1),
        };
        if is_root {
            tap.with_thread(|thread| thread.in_model = false);
        }
        answer
    }

    fn record(&self, tap: &Tap, watch: &Watch, run: impl FnOnce() -> Answer<'py>) -> Answer<'py> {
        let py = self.module.py();
        let run = || {
            let listened = tap.listen_to_operators(py, !watch.is_fused)?;
            let answer = run();
            tap.listen_to_operators(py, listened).and(answer)
        };
        if watch.has_values || watch.is_fused || tap.with_thread(|thread| thread.track.depth() == 0) {
            let outputs = |result: &Bound<'py, PyAny>| Ok(Walker::outputs(tap, Origin::Module, result)?.finish());
            return recorded(tap, &watch.site, Origin::Module, self.arguments, run, outputs);
        }
        // At level L1, a module only gives its operators their place.
        with_choice(tap, py, &watch.site, |_| as_bare_call(tap, py, &watch.site, run))
    }
}

fn as_bare_call<'py>(tap: &Tap, py: Python<'py>, site: &Site, run: impl FnOnce() -> Answer<'py>) -> Answer<'py> {
    tap.enter(py, site, Slots::default());
    let answer = run();
    tap.exit(py, answer.as_ref().map_or_else(|error| raised(py, error), |_| Outcome::Returned), Slots::default());
    answer
}

/// The Python side's `Choice`.
#[derive(Clone, Copy, FromPyObject)]
struct Choice {
    inputs: bool,
    outputs: bool,
    elements: bool,
}

fn with_choice<'py>(tap: &Tap, py: Python<'py>, site: &Site, run: impl FnOnce(Choice) -> Answer<'py>) -> Answer<'py> {
    let all = Choice { inputs: true, outputs: true, elements: false };
    let Some(chooser) = &tap.chooser else { return run(all) };
    let question = (site.kind == CallKind::Module, &site.name[..], &site.class[..]);
    let choice = tap.shielded(py, Origin::Operator, || chooser.bind(py).call_method1("enter", question)?.extract())?;
    let answer = run(choice.unwrap_or(all));
    tap.shielded(py, Origin::Operator, || chooser.call_method0(py, "leave"))?;
    answer
}

pub fn recorded<'py>(
    tap: &Tap,
    site: &Site,
    origin: Origin,
    Arguments { args, kwargs }: Arguments<'_, 'py>,
    run: impl FnOnce() -> Answer<'py>,
    outputs: impl FnOnce(&Bound<'py, PyAny>) -> PyResult<Slots>,
) -> Answer<'py> {
    let py = args.py();
    with_choice(tap, py, site, |choice| {
        if !choice.inputs && !choice.outputs {
            let holds_operators = origin == Origin::Module && tap.operators.is_some();
            return if holds_operators { as_bare_call(tap, py, site, run) } else { run() };
        }
        let inputs = || Walker::inputs(tap, origin, args, kwargs);
        let Some(inputs) = read(tap, py, origin, choice.inputs.then_some(choice), inputs)? else { return run() };
        tap.enter(py, site, inputs);
        let depth = tap.with_thread(|thread| thread.track.depth());
        let finish = || {
            tap.synchronize(py)?;
            let result = run();
            // Calls in compiled code do not end when an error passes through them.
            for _ in depth..tap.with_thread(|thread| thread.track.depth()) {
                tap.exit(
                    py,
                    result.as_ref().map_or_else(|error| raised(py, error), |_| Outcome::Returned),
                    Slots::default(),
                );
            }
            let result = result?;
            tap.synchronize(py)?;
            Ok((read(tap, py, origin, choice.outputs.then_some(choice), || outputs(&result))?, result))
        };
        match finish() {
            Ok((outputs, result)) => {
                tap.exit(py, Outcome::Returned, outputs.unwrap_or_default());
                Ok(result)
            }
            Err(error) => {
                tap.exit(py, raised(py, &error), Slots::default());
                Err(error)
            }
        }
    })
}

fn read(
    tap: &Tap,
    py: Python<'_>,
    origin: Origin,
    choice: Option<Choice>,
    slots: impl FnOnce() -> PyResult<Slots>,
) -> PyResult<Option<Slots>> {
    let Some(choice) = choice else { return Ok(Some(Slots::default())) };
    tap.keeps_elements.store(choice.elements, Ordering::Relaxed);
    let slots = tap.shielded(py, origin, slots);
    tap.keeps_elements.store(false, Ordering::Relaxed);
    slots
}

pub fn raised(py: Python<'_>, error: &PyErr) -> Outcome {
    let class = error.get_type(py).name().map(|name| clipped(&name)).unwrap_or_default();
    let message = error.value(py).str().map(|message| clipped(&message)).unwrap_or_default();
    Outcome::Raised(if message.is_empty() { class } else { format!("{class}: {message}").into() })
}
