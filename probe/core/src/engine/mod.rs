//! Recording from an engine written in Rust.
//!
//! ```
//! use probe_core::engine::Probe;
//!
//! # let folder = tempfile::tempdir().unwrap();
//! # let path = folder.path();
//! let probe = Probe::tensors(path);
//! let input = vec![1.0f32, 2.0];
//! let output = probe.forward(|pass| {
//!     pass.module("double", &input, |_| Ok::<_, String>(input.iter().map(|x| 2.0 * x).collect::<Vec<f32>>()))
//! });
//! assert_eq!(output.unwrap(), [2.0, 4.0]);
//! assert!(probe.close());
//! ```
//!
//! An engine may also state what it knows, so that a comparison need not guess it: see [`Pass::op`], [`Pass::key`],
//! [`Pass::state`], [`Probe::class_role`] and [`Probe::mesh`].
//!
//! Nothing here waits for the disk or fails: a failure stops the recording, with one line on standard error.

mod op;
mod options;
mod pass;
mod switch;
mod tensor;

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

pub use op::{Op, Outputs};
pub use pass::Pass;
pub use tensor::{Record, Tensor};

use crate::dtype::Dtype;
use crate::format::manifest::{LAYERS_ONLY, Task, selects};
use crate::format::record::{Table, Weight};
pub use crate::format::stated::{Access, Axis, Coordinate, Mesh, State, StatedRole as Role};
use crate::recorder::{self, Keep, Recorder, Snapshot, say};
use crate::value::Layout;
use crate::view::View;
use options::{Filter, Options};
use switch::Switch;

const CLOSING_WAIT: Duration = Duration::from_secs(120);

/// A recording, or none. Clones share it, and may be used from any thread or task.
#[derive(Clone, Default)]
pub struct Probe(Option<Arc<Recording>>);

struct Recording {
    recorder: Recorder,
    filter: Filter,
    switch: Arc<Switch>,
}

impl Probe {
    /// Records nothing, at the cost of one test for each call.
    pub fn off() -> Self {
        Self(None)
    }

    /// Keeps every element.
    pub fn tensors(dump_path: impl AsRef<Path>) -> Self {
        Self::open(Options::plain(recorder::Options::new(dump_path.as_ref(), Task::Tensor)))
    }

    /// Keeps summaries.
    pub fn statistics(dump_path: impl AsRef<Path>) -> Self {
        Self::open(Options::plain(recorder::Options::new(dump_path.as_ref(), Task::Statistics)))
    }

    /// As `probe run` or the `PROBE_*` variables ask; off without `PROBE_DUMP_PATH`.
    pub fn from_env() -> Self {
        Self::from_env_with(|_| {})
    }

    /// The same for an engine that records every module of its model, so that a comparison may miss one.
    #[doc(hidden)]
    pub fn from_env_for_all_modules() -> Self {
        Self::from_env_with(|options| {
            options.recorder.manifest.modules.retain(|pattern| pattern != options::ANY_MODULE)
        })
    }

    fn from_env_with(change: impl FnOnce(&mut Options)) -> Self {
        match Options::from_env() {
            Ok(Some(mut options)) => {
                change(&mut options);
                Self::open(options)
            }
            Ok(None) => Self::off(),
            Err(reason) => {
                say(&format!("nothing is recorded, and the model runs on: {reason}"));
                Self::off()
            }
        }
    }

    fn open(Options { recorder, filter, command }: Options) -> Self {
        let recording = Recording { recorder: Recorder::open(recorder), filter, switch: Switch::new(command) };
        if recording.filter.layers_only {
            recording.recorder.setting(LAYERS_ONLY, "in every step");
        }
        if let Some(root) = recording.recorder.root() {
            Switch::obey_commands_in(&recording.switch, root);
        }
        Self(Some(Arc::new(recording)))
    }

    /// Pauses or resumes, from the next pass on.
    pub fn set_on(&self, on: bool) {
        self.0.iter().for_each(|recording| recording.switch.set_on(on));
    }

    /// Notes something that bears on numerics, such as a version. A comparison lists the settings that differ.
    pub fn setting(&self, name: &str, value: &str) {
        self.0.iter().for_each(|recording| recording.recorder.setting(name, value));
    }

    /// Records a summary of one of a module's weights. Give it the name and the shape that it has in PyTorch.
    pub fn weight(&self, module: &str, name: &str, value: &impl Record) {
        let Some(Recording { recorder, .. }) = self.0.as_deref() else { return };
        for Tensor { dtype, shape, bytes } in value.tensors() {
            let layout = Layout::contiguous(dtype, &shape);
            let view = View::new(layout.clone(), &bytes).filter(|_| layout.bytes() == bytes.len());
            let tensor = view.map_or(Snapshot::lost(layout), |view| recorder.snapshot(view, Keep::WEIGHT));
            recorder.weight(Weight { module: module.into(), name: name.into(), buffer: false, tensor });
        }
    }

    /// For a weight whose elements cannot be read. Its type, such as `q4_K`, says how precise its product is.
    pub fn weight_layout(&self, module: &str, name: &str, dtype: &str, shape: &[usize]) {
        let Some(Recording { recorder, .. }) = self.0.as_deref() else { return };
        let tensor = Snapshot::layout_only(Layout::contiguous(Dtype::named(dtype, 1), shape));
        recorder.weight(Weight { module: module.into(), name: name.into(), buffer: false, tensor });
    }

    /// States that a module is an embedding of so many rows. Logits are known by that number.
    pub fn table(&self, module: &str, rows: u64) {
        self.0.iter().for_each(|it| it.recorder.table(Table { module: module.into(), rows, padding_index: None }));
    }

    /// States that the engine has nothing left to do, so that the dump is whole even if the engine is killed now.
    pub fn idle(&self) {
        if let Some((recording, step)) = self.0.as_ref().and_then(|it| Some((it, it.switch.take_last_recorded()?))) {
            recording.recorder.idle_after(step);
        }
    }

    /// Where the dump really is: beside the folder asked for, if that held another run.
    pub fn dump_path(&self) -> Option<PathBuf> {
        self.0.as_ref()?.recorder.root().map(Path::to_owned)
    }

    /// States the role of every [`Op`] of a class.
    pub fn class_role(&self, class: &str, role: Role) {
        self.0.iter().for_each(|recording| recording.recorder.class_role(class, role));
    }

    /// States this process's place among the ranks.
    pub fn mesh(&self, mesh: Mesh) {
        self.0.iter().for_each(|recording| recording.recorder.mesh(mesh));
    }

    /// Starts a step. Several may be open at once, and one may be held across an `await`.
    pub fn pass(&self) -> Pass {
        let Some(recording) = &self.0 else { return Pass::off() };
        let (step, command) = recording.switch.next_step();
        match command.filter(|_| recording.recorder.is_live() && selects(&recording.filter.steps, step)) {
            Some(command) => Pass::new(recording.clone(), step, command.request),
            None => Pass::off(),
        }
    }

    /// Runs a back end's forward pass as one step. Its error is recorded, and passed on.
    pub fn forward<T, E: Display>(&self, run: impl FnOnce(&mut Pass) -> Result<T, E>) -> Result<T, E> {
        let mut pass = self.pass();
        let result = run(&mut pass);
        if let Err(error) = &result {
            pass.fail(error);
        }
        result
    }

    /// Ends the recording, and blocks until it is written or two minutes have passed. Returns whether it is whole.
    pub fn close(&self) -> bool {
        self.0.as_ref().is_none_or(|it| it.recorder.close(CLOSING_WAIT) && it.recorder.failure().is_none())
    }
}
