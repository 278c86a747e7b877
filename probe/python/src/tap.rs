//! One recording, as the Python package drives it.

use std::cell::RefCell;
use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicIsize, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use probe_compare::Golden;
use probe_core::format::folder::{IfExists, Peers};
use probe_core::format::manifest::LOST_BECAUSE;
use probe_core::format::record::{CallKind, Outcome, RowRun, Site, Table};
use probe_core::recorder::{Batch, OnFull, Options, Recorder, Slots, Track, say};
use probe_core::value::Name;
use pyo3::exceptions::{PyException, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use rustc_hash::FxHashMap;

use crate::device::{Capture, Devices, Loss};
use crate::intercept::raised;
use crate::operators::Operators;
use crate::statements::{self, Output, Statement};
use crate::walk::{Origin, Treatments, Walker};
use crate::watch::{self, Nesting, Watch, Watched, Watching};

const SIGNAL_CHECK: Duration = Duration::from_millis(50);

/// How many of our function modes are pushed, on all threads. What our hooks do with tensors must be hidden from them.
static PUSHED_MODES: AtomicIsize = AtomicIsize::new(0);

thread_local! {
    static THREADS: RefCell<Vec<(Weak<Recorder>, Thread)>> = const { RefCell::new(Vec::new()) };
}

/// What a tap knows of one thread.
pub struct Thread {
    pub track: Track,
    pub in_model: bool,
    pub capture: Capture,
    listens_to_operators: bool,
}

pub fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The options of the Python side's `Config` that the tap reads.
#[derive(FromPyObject)]
struct Config {
    dump_path: PathBuf,
    if_exists: String,
    queue_bytes: usize,
    on_full: String,
    max_bytes: Option<u64>,
    synchronous: bool,
    layers_only: bool,
    golden: Option<PathBuf>,
}

/// The Python side's `Wiring`.
#[derive(FromPyObject)]
struct Wiring {
    steps_by_itself: bool,
    adapter: Py<PyAny>,
    before_root: Option<Py<PyAny>>,
    operator_mode: Option<Py<PyAny>>,
    chooser: Option<Py<PyAny>>,
}

/// The Python side's `Rows`.
#[derive(FromPyObject)]
struct Rows {
    request: Option<String>,
    rows: u64,
    first_position: Option<u64>,
    tokens: Vec<i64>,
    earlier_tokens: Vec<i64>,
}

#[pyclass(frozen, module = "precision_probe._native")]
pub struct Tap {
    pub recorder: Arc<Recorder>,
    /// Knows the framework's tensors and devices.
    pub adapter: Py<PyAny>,
    pub treatments: Treatments,
    /// Called with the module and its arguments before each outermost call of a watched module. It may return a
    /// function, which is called after the module has returned.
    pub before_root: Option<Py<PyAny>>,
    pub operators: Option<Operators>,
    /// Says what to keep of each call, where msprobe's filters are in use.
    pub chooser: Option<Py<PyAny>>,
    pub devices: Devices,
    /// How many threads are capturing a graph.
    pub captures: AtomicUsize,
    pub has_narrowed_steps: AtomicBool,
    pub blocks: bool,
    layers_only: bool,
    /// Nobody will say when a step has ended.
    steps_by_itself: bool,
    losses: Mutex<Vec<Loss>>,
    synchronous: bool,
    recording: AtomicBool,
    modules: Mutex<FxHashMap<usize, Watched>>,
    /// By the address of their storage.
    weights: Mutex<FxHashMap<u64, Py<PyAny>>>,
    strangers: AtomicU64,
    layer_calls: AtomicU64,
}

impl Tap {
    pub fn is_recording(&self) -> bool {
        (self.recording.load(Ordering::Relaxed) || self.is_capturing()) && self.recorder.is_live()
    }

    /// On this thread. A graph gets its copies even while recording is off, since they cannot be added later.
    pub fn is_capturing(&self) -> bool {
        self.captures.load(Ordering::Relaxed) > 0 && self.with_thread(|thread| thread.capture.is_active())
    }

    /// Whether, from this call on, nothing is kept from inside the layers.
    pub fn keeps_only_layers(&self, name: &Name, nesting: Nesting) -> bool {
        let is_narrowed = self.is_capturing() && self.with_thread(|thread| thread.capture.meet_call(name, nesting));
        is_narrowed || self.layers_only
    }

    /// A step that has a known end is sent to the host then, in one piece. After an error that end may never come.
    pub fn after_outermost_call(&self, py: Python<'_>, has_raised: bool) -> PyResult<()> {
        if has_raised || (self.steps_by_itself && self.with_thread(|thread| thread.track.depth() == 0)) {
            self.ship(py)?;
        }
        Ok(())
    }

    /// Says it once for each kind, and leaves it in the dump for whoever reads that.
    pub fn note_loss(&self, loss: Loss) {
        let mut losses = locked(&self.losses);
        if losses.iter().all(|known| std::mem::discriminant(known) != std::mem::discriminant(&loss)) {
            say(&format!("some tensors are kept as summaries or not at all, because {}", loss.clause()));
            losses.push(loss);
            let clauses: Vec<String> = losses.iter().map(Loss::clause).collect();
            self.recorder.setting(LOST_BECAUSE, &clauses.join(", and "));
        }
    }

    /// Ctrl-C and its like are the program's, and are handed back.
    pub fn note_unreadable(&self, py: Python<'_>, error: PyErr) -> PyResult<()> {
        if !error.is_instance_of::<PyException>(py) {
            return Err(error);
        }
        self.note_loss(Loss::Unreadable(error.to_string().lines().next().unwrap_or_default().into()));
        Ok(())
    }

    /// For each call of a module. The outer `None` is for a module that is no part of the model.
    pub fn meet(&self, module: &Bound<'_, PyAny>) -> Option<Option<Arc<Watch>>> {
        let modules = locked(&self.modules);
        let watched = modules.get(&(module.as_ptr() as usize)).filter(|watched| watched.is_alive(module.py()))?;
        self.layer_calls.fetch_add(u64::from(watched.is_in_a_layer), Ordering::Relaxed);
        Some(watched.watch.clone())
    }

    pub fn holds_a_weight(&self, tensor: &Bound<'_, PyAny>, storage: u64) -> bool {
        let py = tensor.py();
        let Some(weight) = locked(&self.weights).get(&storage).map(|weight| weight.bind(py).clone()) else {
            return false;
        };
        if weight.is(tensor) {
            return true;
        }
        // The weight may have moved since, and left its address to an activation.
        let now =
            weight.call_method0(intern!(py, "untyped_storage")).and_then(|s| s.call_method0(intern!(py, "data_ptr")));
        now.and_then(|address| address.extract::<u64>()).is_ok_and(|address| address == storage)
    }

    /// On this thread. Returns whether it was listening before.
    pub fn listen_to_operators(&self, py: Python<'_>, on: bool) -> PyResult<bool> {
        let Some(operators) = &self.operators else { return Ok(false) };
        let before = self.with_thread(|thread| std::mem::replace(&mut thread.listens_to_operators, on));
        if before != on {
            PUSHED_MODES.fetch_add(if on { 1 } else { -1 }, Ordering::Relaxed);
            operators.mode.call_method1(py, intern!(py, "listen"), (on,))?;
        }
        Ok(before)
    }

    /// In synchronous mode, waits for the devices. An error that this brings out is the model's own.
    pub fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
        if self.synchronous && !self.is_capturing() {
            self.ship(py)?;
            self.adapter.call_method0(py, "synchronize")?;
        }
        Ok(())
    }

    pub fn note_stranger(&self) {
        self.strangers.fetch_add(1, Ordering::Relaxed);
    }

    /// Lets go of the GIL where `work` may wait for the writer, which may be waiting for a Python thread.
    pub fn may_wait<T: Send>(&self, py: Python<'_>, work: impl FnOnce() -> T + Send) -> T {
        if self.blocks { py.detach(work) } else { work() }
    }

    /// A failure of ours stops the recording and goes no further. Ctrl-C and its like are the program's.
    pub fn shielded<T>(
        &self,
        py: Python<'_>,
        origin: Origin,
        work: impl FnOnce() -> PyResult<T>,
    ) -> PyResult<Option<T>> {
        let hidden = || {
            // torch has taken this tap's own mode off the stack while it handles an operator.
            if PUSHED_MODES.load(Ordering::Relaxed) <= isize::from(origin == Origin::Operator) {
                return work();
            }
            let guard = self.adapter.bind(py).call_method0(intern!(py, "hide"))?;
            guard.call_method0(intern!(py, "__enter__"))?;
            let result = catch_unwind(AssertUnwindSafe(work));
            guard.call_method1(intern!(py, "__exit__"), (py.None(), py.None(), py.None()))?;
            result.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        };
        match catch_unwind(AssertUnwindSafe(hidden)) {
            Ok(Ok(value)) => return Ok(Some(value)),
            Ok(Err(error)) if !error.is_instance_of::<PyException>(py) => return Err(error),
            Ok(Err(error)) => self.recorder.fail(&format!("a value could not be read: {error}")),
            Err(_) => self.recorder.fail("a hook panicked"),
        }
        Ok(None)
    }

    pub fn enter(&self, py: Python<'_>, site: &Site, inputs: Slots) {
        self.may_wait(py, || self.with_thread(|thread| thread.track.enter(site, inputs)));
    }

    pub fn exit(&self, py: Python<'_>, outcome: Outcome, outputs: Slots) {
        self.may_wait(py, || self.with_thread(|thread| thread.track.exit(outcome, outputs)));
    }

    fn save_as(&self, step: u64, site: &Site, value: &Bound<'_, PyAny>, keeps_elements: bool) -> PyResult<()> {
        let py = value.py();
        // A saved value may be the first thing in a graph.
        self.with_thread(|thread| thread.capture.meet_call(&site.name, Nesting::Outside));
        let mut walker = Walker::new(self, Origin::Saved, keeps_elements);
        if self.shielded(py, Origin::Saved, || walker.outputs(value))?.is_some() {
            let outputs = walker.finish();
            self.may_wait(py, || self.with_thread(|thread| thread.track.enter_in(step, site, Slots::default())));
            self.exit(py, Outcome::Returned, outputs);
        }
        Ok(())
    }

    pub fn with_thread<T: Default>(&self, work: impl FnOnce(&mut Thread) -> T) -> T {
        let found = THREADS.try_with(|threads| {
            let mut threads = threads.borrow_mut();
            let own = threads.iter().position(|(recorder, _)| recorder.as_ptr() == Arc::as_ptr(&self.recorder));
            let index = own.unwrap_or_else(|| {
                threads.retain(|(recorder, _)| recorder.strong_count() > 0);
                let thread = Thread {
                    track: self.recorder.track(),
                    in_model: false,
                    capture: Capture::default(),
                    listens_to_operators: false,
                };
                threads.push((Arc::downgrade(&self.recorder), thread));
                threads.len() - 1
            });
            work(&mut threads[index].1)
        });
        // The thread's storage is gone only if a model runs from a destructor while the thread ends.
        found.unwrap_or_default()
    }
}

#[pymethods]
impl Tap {
    #[new]
    fn new(py: Python<'_>, config: Config, manifest: &str, peers: &str, wiring: Wiring) -> PyResult<Self> {
        let invalid = |cause: serde_json::Error| PyValueError::new_err(cause.to_string());
        let blocks = config.on_full == "block";
        let golden = config.golden.map(|path| py.detach(|| Golden::open(&path))).transpose();
        let golden = golden.map_err(|error| PyValueError::new_err(error.to_string()))?;
        let options = Options {
            judge: golden.map(|golden| Arc::new(golden) as _),
            path: config.dump_path,
            manifest: serde_json::from_str(manifest).map_err(invalid)?,
            peers: serde_json::from_str::<Peers>(peers).map_err(invalid)?,
            if_exists: IfExists::named(&config.if_exists),
            queue_bytes: config.queue_bytes,
            on_full: if blocks { OnFull::Block } else { OnFull::Drop },
            max_bytes: config.max_bytes,
        };
        Ok(Self {
            recorder: Arc::new(py.detach(|| Recorder::open(options))),
            adapter: wiring.adapter,
            treatments: Treatments::default(),
            before_root: wiring.before_root,
            operators: wiring.operator_mode.map(Operators::new),
            chooser: wiring.chooser,
            devices: Devices::default(),
            captures: AtomicUsize::new(0),
            has_narrowed_steps: AtomicBool::new(false),
            layers_only: config.layers_only,
            steps_by_itself: wiring.steps_by_itself,
            losses: Mutex::default(),
            blocks,
            synchronous: config.synchronous,
            recording: AtomicBool::new(false),
            modules: Mutex::default(),
            weights: Mutex::default(),
            strangers: AtomicU64::new(0),
            layer_calls: AtomicU64::new(0),
        })
    }

    /// Replaces the watched modules, and the weights by the address of their storage.
    fn watch(&self, modules: Vec<Watching<'_>>, weights: Vec<(u64, Py<PyAny>)>) -> PyResult<()> {
        let watched = watch::by_address(modules)?;
        let weights = weights.into_iter().collect();
        // Dropped outside the locks, since a finalizer can run any code.
        let _modules = std::mem::replace(&mut *locked(&self.modules), watched);
        let _weights = std::mem::replace(&mut *locked(&self.weights), weights);
        Ok(())
    }

    /// Lets go of the weights at these addresses.
    fn unwatch_weights(&self, addresses: Vec<u64>) {
        let _weights: Vec<_> = addresses.iter().map(|address| locked(&self.weights).remove(address)).collect();
    }

    /// For the calling thread, inside modules and outside.
    fn follow_operators(&self, py: Python<'_>, on: bool) -> PyResult<()> {
        self.listen_to_operators(py, on).map(drop)
    }

    fn table(&self, module: &str, rows: u64, padding_index: Option<u64>) {
        self.recorder.table(Table { module: module.into(), rows, padding_index });
    }

    fn rows(&self, py: Python<'_>, step: u64, runs: Vec<Rows>) {
        let run = |Rows { request, rows, first_position, tokens, earlier_tokens }| RowRun {
            request: request.map(Into::into),
            rows,
            first_position,
            tokens,
            earlier_tokens,
        };
        self.may_wait(py, || self.recorder.rows(step, runs.into_iter().map(run).collect()));
    }

    /// Starts a call that no hook of ours surrounds. `site` is its kind, name, class and source.
    #[pyo3(name = "enter", signature = (site, inputs, statement = None))]
    fn enter_named(
        &self,
        site: (String, String, String, String),
        inputs: &Bound<'_, PyDict>,
        statement: Option<Statement>,
    ) -> PyResult<()> {
        let kind = match &site.0[..] {
            "module" => CallKind::Module,
            "operator" => CallKind::Operator,
            _ => CallKind::Saved,
        };
        let (py, statement) = (inputs.py(), statement.map(TryInto::try_into).transpose()?);
        let inputs = self.shielded(py, Origin::Module, || Walker::named(self, inputs))?.unwrap_or_default();
        let (step, site) = (self.recorder.step(), Site { source: site.3.into(), ..Site::new(kind, &site.1, &site.2) });
        match statement {
            Some(statement) => self.may_wait(py, || {
                self.with_thread(|thread| thread.track.enter_stated(step, &site, inputs, statement));
            }),
            None => self.enter(py, &site, inputs),
        }
        Ok(())
    }

    /// Ends the innermost call. If it began with a statement, returns its outputs by the names of their slots.
    fn leave(&self, outputs: &Bound<'_, PyDict>, error: Option<Bound<'_, PyAny>>) -> PyResult<HashMap<String, Output>> {
        let py = outputs.py();
        let outputs = self.shielded(py, Origin::Module, || Walker::named(self, outputs))?.unwrap_or_default();
        let outcome = error.map_or(Outcome::Returned, |error| raised(py, &PyErr::from_value(error)));
        let named = self.may_wait(py, || self.with_thread(|thread| thread.track.exit_stated(outcome, outputs)));
        Ok(named.into_iter().map(|(slot, output)| (slot.into(), Output(output))).collect())
    }

    fn class_role(&self, class_name: &str, role: &str) -> PyResult<()> {
        statements::state_class_role(self, class_name, role)
    }

    fn note_weight_shapes(&self, shapes: Vec<Vec<usize>>) {
        self.recorder.note_weight_shapes(&shapes);
    }

    fn mesh(&self, mesh: HashMap<String, (u32, u32)>) -> PyResult<()> {
        statements::state_mesh(self, mesh)
    }

    fn key(&self, py: Python<'_>, step: u64, key: f64) {
        self.may_wait(py, || self.recorder.key(step, key));
    }

    fn state(&self, step: u64, state: &Bound<'_, PyAny>) -> PyResult<()> {
        statements::note_state(self, step, state)
    }

    /// Says that the next forward pass has this many rows, of which the first `tokens` belong to requests.
    fn batch(&self, step: u64, rows: usize, tokens: usize, requests: usize) {
        self.recorder.batch(Batch { step, rows, tokens, requests });
    }

    /// Sends what the devices' arenas hold on its way to the host.
    fn ship(&self, py: Python<'_>) -> PyResult<()> {
        self.shielded(py, Origin::Module, || self.devices.ship(py, self)).map(drop)
    }

    #[getter]
    fn capturing(&self) -> bool {
        self.is_capturing()
    }

    /// Whether this thread is inside a call of a watched module.
    #[getter]
    fn in_model(&self) -> bool {
        self.with_thread(|thread| thread.in_model)
    }

    /// How many calls are open on this thread.
    fn depth(&self) -> usize {
        self.with_thread(|thread| thread.track.depth())
    }

    fn discard_step(&self, step: u64) {
        self.recorder.discard_step(step);
    }

    /// Says that the dump is whole if it ends after this step, although it is not closed.
    fn idle_after(&self, step: u64) {
        self.recorder.idle_after(step);
    }

    fn bypassed(&self, by: &str) {
        self.recorder.bypassed(by);
    }

    #[getter]
    fn recording(&self) -> bool {
        self.is_recording()
    }

    fn flush(&self) {
        self.recorder.flush();
    }

    /// How many calls inside the model went to modules that are not watched, since the last time of asking.
    fn take_strangers(&self) -> u64 {
        self.strangers.swap(0, Ordering::Relaxed)
    }

    /// It grows with each call of a module in one of the model's layers, whether that call is recorded or not.
    #[getter]
    fn layer_calls(&self) -> u64 {
        self.layer_calls.load(Ordering::Relaxed)
    }

    fn set_step(&self, step: u64, recording: bool) {
        self.recorder.set_step(step);
        self.recording.store(recording, Ordering::Relaxed);
    }

    fn announce_step(&self) {
        self.with_thread(|thread| thread.track.announce_step());
    }

    #[pyo3(signature = (step, name, value, *, keeps_elements = false))]
    fn save(&self, step: u64, name: &str, value: &Bound<'_, PyAny>, keeps_elements: bool) -> PyResult<()> {
        self.save_as(step, &Site::new(CallKind::Saved, name, ""), value, keeps_elements)
    }

    /// For the watch.
    fn note(&self, step: u64, name: &str, fields: &Bound<'_, PyDict>) -> PyResult<()> {
        self.save_as(step, &Site::new(CallKind::Note, name, ""), fields, true)
    }

    fn weights_from(&self, step: u64) {
        self.recorder.weights_from(step);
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
        self.devices.release();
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
