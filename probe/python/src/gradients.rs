//! The calls of a backward pass. Autograd moves from thread to thread, so they have a track of their own.

use std::sync::Mutex;

use probe_core::format::record::{CallKind, Outcome, Site};
use probe_core::recorder::{Slots, Track};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::tap::{Tap, locked};
use crate::walk::{Origin, Walker};

#[pyclass(frozen, module = "precision_probe._native")]
pub struct GradientTrack {
    tap: Py<Tap>,
    track: Mutex<Track>,
}

impl GradientTrack {
    fn read(&self, values: &Bound<'_, PyDict>) -> PyResult<Slots> {
        let tap = self.tap.get();
        Ok(tap.shielded(values.py(), Origin::Module, || Walker::named(tap, values))?.unwrap_or_default())
    }
}

#[pymethods]
impl GradientTrack {
    #[new]
    fn new(tap: Py<Tap>) -> Self {
        Self { track: Mutex::new(tap.get().recorder.track()), tap }
    }

    /// `site` is a module's path, class and source. Without a class, it is a saved value.
    fn enter(&self, step: u64, site: (String, String, String), gradients: &Bound<'_, PyDict>) -> PyResult<()> {
        let (path, class, source) = site;
        let kind = if class.is_empty() { CallKind::Saved } else { CallKind::Module };
        let (site, inputs) = (Site { source: source.into(), ..Site::new(kind, &path, &class) }, self.read(gradients)?);
        self.tap.get().may_wait(gradients.py(), || locked(&self.track).enter_in(step, &site, inputs));
        Ok(())
    }

    fn leave(&self, gradients: &Bound<'_, PyDict>) -> PyResult<()> {
        let outputs = self.read(gradients)?;
        self.tap.get().may_wait(gradients.py(), || locked(&self.track).exit(Outcome::Returned, outputs));
        Ok(())
    }
}
