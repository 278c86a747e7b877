//! Operator calls, as torch's function mode hands them over.

use std::sync::{Arc, Mutex};

use probe_core::format::record::{CallKind, Collective, Site};
use probe_core::value::Name;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use rustc_hash::FxHashMap;

use crate::intercept::{Answer, Arguments, recorded};
use crate::tap::{Tap, locked};
use crate::walk::{Origin, Walker};
use crate::watch::Nesting;

/// Programs that make functions on the fly must not grow the caches for ever.
const MOST_CACHED: usize = 1 << 15;

/// The Python side's `Operator`.
#[derive(FromPyObject)]
struct Operator {
    name: String,
    /// The arguments that it changes without returning them: each one's position and keyword.
    written: Vec<(usize, String)>,
    is_collective: bool,
    /// Its results are not ready when it returns.
    is_deferred: bool,
}

/// Keyed by address. Each entry holds its object, so that the address stays that object's.
struct Cache<K, V>(Mutex<FxHashMap<K, (Py<PyAny>, V)>>);

impl<K: std::hash::Hash + Eq, V: Clone> Cache<K, V> {
    fn get(&self, key: K, holder: &Bound<'_, PyAny>, make: impl FnOnce() -> PyResult<V>) -> PyResult<V> {
        if let Some((_, value)) = locked(&self.0).get(&key) {
            return Ok(value.clone());
        }
        let value = make()?;
        let mut known = locked(&self.0);
        if known.len() < MOST_CACHED {
            known.insert(key, (holder.clone().unbind(), value.clone()));
        }
        Ok(value)
    }
}

pub struct Operators {
    /// Pushes and removes the function mode, and knows torch's functions.
    pub mode: Py<PyAny>,
    known: Cache<usize, Option<Arc<Operator>>>,
    /// For a place in a code object, its file and line; `None` inside the framework.
    sources: Cache<(usize, isize), Option<Name>>,
}

impl Operators {
    pub fn new(mode: Py<PyAny>) -> Self {
        Self { mode, known: Cache(Mutex::default()), sources: Cache(Mutex::default()) }
    }

    /// `None` for a function that only reads a tensor's properties.
    fn identify(&self, function: &Bound<'_, PyAny>) -> PyResult<Option<Arc<Operator>>> {
        self.known.get(function.as_ptr() as usize, function, || {
            let found = self.mode.bind(function.py()).call_method1("identify", (function,))?;
            Ok(found.extract::<Option<Operator>>()?.map(Arc::new))
        })
    }

    fn user_line(&self, frame: &Bound<'_, PyAny>) -> PyResult<Name> {
        let (py, mut frame) = (frame.py(), frame.clone());
        while !frame.is_none() {
            let code = frame.getattr(intern!(py, "f_code"))?;
            let key = (code.as_ptr() as usize, frame.getattr(intern!(py, "f_lasti"))?.extract()?);
            let ask = || self.mode.bind(py).call_method1("source", (&frame,))?.extract::<Option<String>>();
            if let Some(line) = self.sources.get(key, &code, || Ok(ask()?.map(Name::from)))? {
                return Ok(line);
            }
            frame = frame.getattr(intern!(py, "f_back"))?;
        }
        Ok(Name::default())
    }
}

/// Runs `function(*args, **kwargs)`, which `frame` called, and records it.
#[pyfunction]
#[pyo3(signature = (tap, function, args, kwargs, frame, /))]
pub fn call_operator<'py>(
    tap: &Bound<'py, Tap>,
    function: &Bound<'py, PyAny>,
    args: &Bound<'py, PyTuple>,
    kwargs: Option<&Bound<'py, PyDict>>,
    frame: &Bound<'py, PyAny>,
) -> Answer<'py> {
    let (py, tap) = (tap.py(), tap.get());
    let run = || function.call(args, kwargs);
    let Some(operators) = tap.operators.as_ref().filter(|_| tap.is_recording()) else { return run() };
    let prepare = || {
        let Some(operator) = operators.identify(function)? else { return Ok(None) };
        let mut site =
            Site { source: operators.user_line(frame)?, ..Site::new(CallKind::Operator, &operator.name, "") };
        let mut is_deferred = operator.is_deferred;
        if operator.is_collective {
            let (group, number): (String, u64);
            (group, number, is_deferred) =
                operators.mode.bind(py).call_method1("collective", (function, args, kwargs))?.extract()?;
            site.collective = Some(Collective { group: group.into(), number });
        }
        Ok(Some((operator, site, is_deferred)))
    };
    let Some((operator, site, is_deferred)) = tap.shielded(py, Origin::Operator, prepare)?.flatten() else {
        return run();
    };
    if tap.keeps_only_layers(&site.name, Nesting::Outside) {
        return run();
    }
    let outputs = |walker: &mut Walker<'_>, result: &Bound<'py, PyAny>| {
        if is_deferred {
            return Ok(());
        }
        walker.outputs(result)?;
        for (position, keyword) in &operator.written {
            let by_keyword = kwargs.map(|kwargs| kwargs.get_item(keyword)).transpose()?.flatten();
            if let Some(argument) = by_keyword.or_else(|| args.get_item(*position).ok()) {
                walker.written(*position, &argument)?;
            }
        }
        Ok(())
    };
    recorded(tap, &site, Origin::Operator, Some(Arguments { args, kwargs }), py, run, outputs)
}
