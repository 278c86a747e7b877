//! One recording, as the Python package drives it.

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use probe_core::format::folder::Peers;
use probe_core::format::record::{CallKind, Outcome, Site, Weight};
use probe_core::recorder::{Keep, OnFull, Options, Recorder, Slots, Track};
use probe_core::value::Value;
use pyo3::exceptions::{PyException, PyValueError};
use pyo3::prelude::*;
use rustc_hash::FxHashMap;

use crate::tensor;
use crate::walk::{Treatment, Treatments, Walker};

const SIGNAL_CHECK: Duration = Duration::from_millis(50);

thread_local! {
    static TRACKS: RefCell<Vec<(Weak<Recorder>, Track)>> = const { RefCell::new(Vec::new()) };
}

pub fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

struct Watched {
    /// Held, so that the address stays this module's.
    _module: Py<PyAny>,
    /// `None` for a module of the model that the filter leaves out.
    site: Option<Arc<Site>>,
}

#[pyclass(frozen, module = "precision_probe._native")]
pub struct Tap {
    pub recorder: Arc<Recorder>,
    /// Knows the framework's tensors and devices.
    pub adapter: Py<PyAny>,
    pub treatments: Treatments,
    /// Called before each outermost call of a watched module.
    pub before_root: Option<Py<PyAny>>,
    blocks: bool,
    recording: AtomicBool,
    modules: Mutex<FxHashMap<usize, Watched>>,
    strangers: AtomicU64,
}

impl Tap {
    pub fn is_recording(&self) -> bool {
        self.recording.load(Ordering::Relaxed) && self.recorder.is_live()
    }

    /// The outer `None` is for a module that is no part of the model.
    pub fn site_of(&self, module: &Bound<'_, PyAny>) -> Option<Option<Arc<Site>>> {
        locked(&self.modules).get(&(module.as_ptr() as usize)).map(|watched| watched.site.clone())
    }

    pub fn note_stranger(&self) {
        self.strangers.fetch_add(1, Ordering::Relaxed);
    }

    /// Lets go of the GIL where `work` may wait for the writer, which may be waiting for a Python thread.
    pub fn may_wait<T: Send>(&self, py: Python<'_>, work: impl FnOnce() -> T + Send) -> T {
        if self.blocks { py.detach(work) } else { work() }
    }

    /// A failure of ours stops the recording and goes no further. Ctrl-C and its like are the program's.
    pub fn shielded<T>(&self, py: Python<'_>, work: impl FnOnce() -> PyResult<T>) -> PyResult<Option<T>> {
        match catch_unwind(AssertUnwindSafe(work)) {
            Ok(Ok(value)) => return Ok(Some(value)),
            Ok(Err(error)) if !error.is_instance_of::<PyException>(py) => return Err(error),
            Ok(Err(error)) => self.recorder.fail(&format!("a value could not be read: {error}")),
            Err(_) => self.recorder.fail("a hook panicked"),
        }
        Ok(None)
    }

    pub fn enter(&self, py: Python<'_>, site: &Site, inputs: Slots) {
        self.may_wait(py, || self.with_track(|track| track.enter(site, inputs)));
    }

    pub fn exit(&self, py: Python<'_>, outcome: Outcome, outputs: Slots) {
        self.may_wait(py, || self.with_track(|track| track.exit(outcome, outputs)));
    }

    fn with_track(&self, work: impl FnOnce(&mut Track)) {
        // The thread's storage is gone only if a model runs from a destructor while the thread ends.
        let _ = TRACKS.try_with(|tracks| {
            let mut tracks = tracks.borrow_mut();
            let own = tracks.iter().position(|(recorder, _)| recorder.as_ptr() == Arc::as_ptr(&self.recorder));
            let index = own.unwrap_or_else(|| {
                tracks.retain(|(recorder, _)| recorder.strong_count() > 0);
                tracks.push((Arc::downgrade(&self.recorder), self.recorder.track()));
                tracks.len() - 1
            });
            work(&mut tracks[index].1);
        });
    }
}

#[pymethods]
impl Tap {
    #[new]
    fn new(
        path: PathBuf,
        manifest: &str,
        peers: &str,
        queue_bytes: usize,
        blocks: bool,
        adapter: Bound<'_, PyAny>,
        before_root: Option<Py<PyAny>>,
    ) -> PyResult<Self> {
        let invalid = |cause: serde_json::Error| PyValueError::new_err(cause.to_string());
        let options = Options {
            path,
            manifest: serde_json::from_str(manifest).map_err(invalid)?,
            peers: serde_json::from_str::<Peers>(peers).map_err(invalid)?,
            queue_bytes,
            on_full: if blocks { OnFull::Block } else { OnFull::Drop },
        };
        Ok(Self {
            recorder: Arc::new(adapter.py().detach(|| Recorder::open(options))),
            adapter: adapter.unbind(),
            treatments: Treatments::default(),
            before_root,
            blocks,
            recording: AtomicBool::new(false),
            modules: Mutex::default(),
            strangers: AtomicU64::new(0),
        })
    }

    /// Replaces the watched modules. A path of `None` marks one that is not to be recorded.
    fn watch(&self, modules: Vec<(Py<PyAny>, Option<String>, String)>) {
        let watched = modules.into_iter().map(|(module, path, class)| {
            let site = path.map(|path| Arc::new(Site::new(CallKind::Module, &path, &class)));
            (module.as_ptr() as usize, Watched { _module: module, site })
        });
        let watched = watched.collect();
        // Dropped outside the lock, since a module's finalizer can run any code.
        let _replaced = std::mem::replace(&mut *locked(&self.modules), watched);
    }

    /// How many calls inside the model went to modules that are not watched, since the last time of asking.
    fn take_strangers(&self) -> u64 {
        self.strangers.swap(0, Ordering::Relaxed)
    }

    fn set_step(&self, step: u64, recording: bool) {
        self.recorder.set_step(step);
        self.recording.store(recording, Ordering::Relaxed);
    }

    fn weight(&self, module: &str, name: &str, buffer: bool, tensor: &Bound<'_, PyAny>) -> PyResult<()> {
        let record = || {
            if let Treatment::Tensor(exchange) = self.treatments.of(&self.adapter, tensor)?
                && let Value::Tensor(tensor) = tensor::capture(self, tensor, exchange, Some(Keep::WEIGHT))?
            {
                self.recorder.weight(Weight { module: module.into(), name: name.into(), buffer, tensor });
            }
            Ok(())
        };
        self.shielded(tensor.py(), record).map(drop)
    }

    fn save(&self, name: &str, value: &Bound<'_, PyAny>) -> PyResult<()> {
        let py = value.py();
        if let Some(outputs) = self.shielded(py, || Walker::outputs(self, value))? {
            self.enter(py, &Site::new(CallKind::Saved, name, ""), Vec::new());
            self.exit(py, Outcome::Returned, outputs);
        }
        Ok(())
    }

    fn setting(&self, name: &str, value: &str) {
        self.recorder.setting(name, value);
    }

    fn fail(&self, reason: &str) {
        self.recorder.fail(reason);
    }

    #[getter]
    fn root(&self) -> Option<PathBuf> {
        self.recorder.root().map(PathBuf::from)
    }

    #[getter]
    fn live(&self) -> bool {
        self.recorder.is_live()
    }

    /// Waits for the writer, for as long as it is never stuck for more than `patience` seconds.
    fn close(&self, py: Python<'_>, patience: f64) -> PyResult<bool> {
        let (mut progress, mut since) = (self.recorder.progress(), Instant::now());
        while !py.detach(|| self.recorder.close(SIGNAL_CHECK)) {
            py.check_signals()?;
            if self.recorder.progress() != progress {
                (progress, since) = (self.recorder.progress(), Instant::now());
            } else if since.elapsed().as_secs_f64() > patience {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
