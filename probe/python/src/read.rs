//! Opening, loading and comparing dumps from Python.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;

use probe_compare::Error;
use probe_compare::base::select::Selection;
use probe_compare::export::for_numpy;
use probe_compare::import;
use probe_core::dump::{Call, Dump, Edge, Mesh, Rank, Side, State, StatedRole, Step, StoredRows};
use probe_core::format::folder::{self, IfExists};
use probe_core::format::manifest::Task;
use probe_core::format::record::Site;
use probe_core::pattern::Pattern;
use probe_core::value::{Content, Slot, Tensor, Value};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::{PyException, PyLookupError, PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyByteArray;

pyo3::create_exception!(precision_probe, DumpError, PyException, "A dump is missing, damaged or of no known format.");

pub fn raise(error: impl Into<Error>) -> PyErr {
    match error.into() {
        Error::Dump(error) => DumpError::new_err(error.to_string()),
        Error::Request(message) => PyLookupError::new_err(message),
    }
}

/// Runs the command. Its threads are its own, since a shared pool would hang in a process forked later.
#[pyfunction]
pub fn run_command(py: Python<'_>, arguments: Vec<OsString>) -> PyResult<u8> {
    let python = py.import("sys")?.getattr("executable")?.extract()?;
    on_own_threads(py, || probe_cli::run(arguments, python))
}

pub fn on_own_threads<T: Send>(py: Python<'_>, work: impl FnOnce() -> T + Send) -> PyResult<T> {
    let pool = rayon::ThreadPoolBuilder::new().build().map_err(|cause| PyRuntimeError::new_err(cause.to_string()))?;
    Ok(py.detach(|| pool.install(work)))
}

/// Runs a command that gives a report, and returns that as JSON and as text.
#[pyfunction]
pub fn ask(py: Python<'_>, arguments: Vec<OsString>) -> PyResult<(String, String)> {
    let python = py.import("sys")?.getattr("executable")?.extract()?;
    match on_own_threads(py, || probe_cli::answer(arguments, python))? {
        Ok(answer) => Ok((answer.json, answer.text)),
        Err(error)
            if error.is::<probe_core::error::Error>() || matches!(error.downcast_ref(), Some(Error::Dump(_))) =>
        {
            Err(DumpError::new_err(error.to_string()))
        }
        Err(error) => Err(PyValueError::new_err(format!("{error:#}"))),
    }
}

/// Raises for a folder that `if_exists` does not let a new run take.
#[pyfunction]
pub fn check_free(path: PathBuf, if_exists: &str) -> PyResult<()> {
    folder::check_free(&path, IfExists::named(if_exists)).map_err(raise)
}

/// Does one job of a comparison that is spread over a cluster.
#[pyfunction]
pub fn answer(py: Python<'_>, message: &[u8]) -> Vec<u8> {
    py.detach(|| probe_compare::remote::node::answer(message))
}

#[pyclass(frozen, module = "precision_probe._native")]
pub struct OpenDump(pub Dump);

/// A tensor that a dump lists, whether or not it holds the elements.
#[pyclass(frozen, module = "precision_probe._native")]
pub struct StoredTensor {
    dump: Py<OpenDump>,
    rank: u32,
    tensor: Tensor,
}

/// The fields of the Python side's `Entry`.
#[derive(IntoPyObject)]
struct Entry {
    step: u64,
    rank: u32,
    op: String,
    call: usize,
    slot: String,
    value: Py<PyAny>,
    role: Option<&'static str>,
    axes: Option<Vec<&'static str>>,
    /// The op, call and slot.
    source: Option<(String, usize, String)>,
}

/// The fields of the Python side's `State`, in their order.
type StateFields = (&'static str, String, u64, Option<String>, Option<(u64, u64)>, Option<u32>);

/// One for each slot of a call. `repeats` has, for each call of the step, how many calls of its op came before.
fn entries_of(
    dump: &Bound<'_, OpenDump>,
    rank: &Rank,
    step: &Step,
    index: usize,
    repeats: &[usize],
) -> Vec<PyResult<Entry>> {
    let call = &step.calls[index];
    let source = |edge: Edge| {
        let source = &step.calls[edge.call];
        (source.site.label().to_string(), repeats[edge.call], source.outputs[edge.output].name.to_string())
    };
    let entry = |side: Side, slot: usize| {
        let Slot { name, value } = call.slots(side)[slot].clone();
        Ok(Entry {
            step: step.number,
            rank: rank.number(),
            op: call.site.label().to_string(),
            call: repeats[index],
            slot: name.into(),
            value: to_python(dump, rank.number(), value)?,
            role: rank.stated_role(call).map(StatedRole::word),
            axes: call.axes_of(side, slot).map(|axes| axes.iter().map(|axis| axis.word()).collect()),
            source: if side == Side::Inputs { call.source_of(slot).map(source) } else { None },
        })
    };
    let inputs = (0..call.inputs.len()).map(|slot| entry(Side::Inputs, slot));
    inputs.chain((0..call.outputs.len()).map(|slot| entry(Side::Outputs, slot))).collect()
}

impl OpenDump {
    fn rank(&self, number: u32) -> PyResult<&Rank> {
        let missing = || PyLookupError::new_err(format!("{} has no rank {number}", self.0.path.display()));
        self.0.rank(number).ok_or_else(missing)
    }

    fn step(&self, py: Python<'_>, number: u64, rank: u32) -> PyResult<Step> {
        let found = self.rank(rank)?;
        if !found.has_step(number) {
            let path = self.0.path.display();
            return Err(PyLookupError::new_err(format!("rank {rank} of {path} has no step {number}")));
        }
        on_own_threads(py, || found.step(number))?.map_err(raise)
    }
}

#[pymethods]
impl OpenDump {
    #[new]
    fn new(py: Python<'_>, path: PathBuf) -> PyResult<Self> {
        on_own_threads(py, || import::open(&path))?.map(Self).map_err(raise)
    }

    /// Each rank's steps.
    fn steps(&self) -> Vec<(u32, Vec<u64>)> {
        self.0.ranks.iter().map(|rank| (rank.number(), rank.steps.clone())).collect()
    }

    fn gaps(&self) -> PyResult<u64> {
        let mut gaps = 0u64;
        for rank in &self.0.ranks {
            gaps = gaps.saturating_add(rank.gaps_outside_steps());
            for &number in &rank.steps {
                gaps = gaps.saturating_add(rank.step(number).map_err(raise)?.gaps());
            }
        }
        Ok(gaps)
    }

    fn entries(this: &Bound<'_, Self>, op: Option<&str>, step: Option<u64>, rank: Option<u64>) -> PyResult<Vec<Entry>> {
        let only = |number: Option<u64>| number.map(|number| (number, number)).into_iter().collect();
        let selection = Selection { op: op.map(Pattern::new), steps: only(step), ranks: only(rank) };
        let mut entries = Vec::new();
        let visited = selection.visit(&this.get().0, |rank, step, picked| {
            let mut repeats = vec![0; step.calls.len()];
            Selection::default().calls_in(step).into_iter().for_each(|picked| repeats[picked.call] = picked.repeat);
            for picked in picked {
                entries.extend(entries_of(this, rank, step, picked.call, &repeats));
            }
            Ok(true)
        });
        visited.map_err(raise)?;
        entries.into_iter().collect()
    }

    /// The index and the size along each kind of parallelism.
    fn mesh(&self, rank: u32) -> PyResult<Option<BTreeMap<&'static str, (u32, u32)>>> {
        let by_kind = |mesh: Mesh| mesh.coordinates().map(|(kind, group)| (kind, (group.index, group.size))).into();
        Ok(self.rank(rank)?.mesh.map(by_kind))
    }

    fn key(&self, py: Python<'_>, step: u64, rank: u32) -> PyResult<Option<f64>> {
        Ok(self.step(py, step, rank)?.key)
    }

    fn states(&self, py: Python<'_>, step: u64, rank: u32) -> PyResult<Vec<StateFields>> {
        let fields = |State { access, name, request, positions, layer, hash }| {
            let positions = positions.map(|range| (range.start, range.end));
            (access.word(), name.into(), hash, request.map(Into::into), positions, layer)
        };
        Ok(self.step(py, step, rank)?.states.into_iter().map(fields).collect())
    }

    /// The id of the run, and whether it kept tensors.
    fn run(&self) -> (String, bool) {
        let manifest = &self.0.ranks[0].manifest;
        (manifest.run.clone(), manifest.task == Task::Tensor)
    }

    /// Each request's tokens, for a run that is to follow this one.
    fn texts(&self, py: Python<'_>) -> PyResult<Vec<(usize, Vec<i64>)>> {
        on_own_threads(py, || probe_compare::replay::follow::texts(&self.0))?.map_err(raise)
    }

    fn setting(&self, name: &str) -> Option<String> {
        self.0.ranks[0].manifest.settings.get(name).cloned()
    }

    /// The first rank's, each with its shape and its norm.
    fn weights(&self) -> Vec<(String, Vec<usize>, Option<f64>)> {
        let listed = self.0.ranks[0].weights.iter().map(|weight| {
            let (path, tensor) = (format!("{}.{}", weight.module, weight.name), &weight.tensor);
            (path, tensor.layout.shape.to_vec(), tensor.stats.map(|stats| stats.norm))
        });
        listed.collect()
    }

    fn quantised(&self) -> BTreeMap<String, String> {
        probe_compare::replay::quantised_modules(&self.0)
    }

    fn calls(this: &Bound<'_, Self>, step: u64, rank: u32) -> PyResult<Vec<StoredCall>> {
        let Some(found) = this.get().0.rank(rank).filter(|rank| rank.has_step(step)) else { return Ok(Vec::new()) };
        let named = |slots: Vec<Slot>| {
            let slots = slots.into_iter().filter(|slot| {
                !matches!(slot.value, Value::Opaque(_) | Value::Unread(_)) || slot.name.as_str().starts_with("input")
            });
            slots.map(|slot| Ok((slot.name.into(), to_python(this, rank, slot.value)?))).collect::<PyResult<Vec<_>>>()
        };
        let stored =
            |call: Call| Ok((site_in_python(call.site), call.parent, named(call.inputs)?, named(call.outputs)?));
        on_own_threads(this.py(), || found.step(step))?.map_err(raise)?.calls.into_iter().map(stored).collect()
    }
}

/// Kind, name, class and source; the parent's index; inputs and outputs.
pub type StoredCall = ((String, String, String, String), Option<usize>, Named, Named);
type Named = Vec<(String, Py<PyAny>)>;

pub fn site_in_python(Site { kind, name, class, source, .. }: Site) -> (String, String, String, String) {
    (format!("{kind:?}").to_lowercase(), name.into(), class.into(), source.into())
}

fn to_python(dump: &Bound<'_, OpenDump>, rank: u32, value: Value) -> PyResult<Py<PyAny>> {
    let py = dump.py();
    match value {
        Value::None => Ok(py.None()),
        Value::Bool(value) => value.into_py_any(py),
        Value::Int(value) => value.into_py_any(py),
        Value::Float(value) => value.into_py_any(py),
        Value::Text(value) => value.as_str().into_py_any(py),
        Value::Opaque(_) | Value::Unread(_) => value.to_string().into_py_any(py),
        Value::Tensor(tensor) => StoredTensor { dump: dump.clone().unbind(), rank, tensor }.into_py_any(py),
    }
}

#[pymethods]
impl StoredTensor {
    #[getter]
    fn dtype(&self) -> &str {
        self.tensor.layout.dtype.name()
    }

    #[getter]
    fn shape(&self) -> Vec<usize> {
        self.tensor.layout.shape.to_vec()
    }

    #[getter]
    fn has_elements(&self) -> bool {
        self.tensor.content.has_elements()
    }

    /// Of a thinned tensor: the rows that were kept whole, and their bytes.
    fn whole_rows<'py>(&self, py: Python<'py>) -> PyResult<Option<(Vec<usize>, Bound<'py, PyByteArray>)>> {
        let (layout, rank) = (&self.tensor.layout, self.dump.get().0.rank(self.rank));
        let (Some(rank), true) = (rank, self.tensor.content.is_thinned()) else { return Ok(None) };
        let Some(stored) = StoredRows::read(&*rank.source, &self.tensor).map_err(raise)? else { return Ok(None) };
        let whole = (0..layout.rows()).filter_map(|row| Some((row, stored.from(row * layout.width())?)));
        let (rows, bytes): (Vec<usize>, Vec<&[u8]>) = whole.unzip();
        Ok(Some((rows, PyByteArray::new(py, &bytes.concat()))))
    }

    /// The row-major bytes, and NumPy's code for their type; with `widen`, as float32 where NumPy lacks the type.
    fn load<'py>(&self, py: Python<'py>, widen: bool) -> PyResult<(Bound<'py, PyByteArray>, String)> {
        let dump = &self.dump.get().0;
        let bytes = dump.rank(self.rank).map(|rank| rank.elements(&self.tensor)).transpose().map_err(raise)?.flatten();
        let Some(bytes) = bytes else {
            let why = match self.tensor.content {
                _ if self.tensor.gap => "it fell in a gap",
                Content::Thinned { .. } => "it is of a long prompt, so record with `--rows all` to keep them",
                _ => "record with task=\"tensor\" to keep them",
            };
            return Err(PyLookupError::new_err(format!(
                "{}: the tensor's elements are not there; {why}",
                dump.path.display()
            )));
        };
        let (code, bytes) =
            if widen { for_numpy(&self.tensor.layout, &bytes) } else { ("|u1".into(), bytes[..].into()) };
        Ok((PyByteArray::new(py, &bytes), code))
    }
}
