//! Records calls and their tensors without making the caller wait.
//!
//! Callers copy bytes into a queue that is bounded in bytes; one plain thread does the rest. No method fails:
//! a failure stops the recording, with one message on standard error.

mod budget;
mod digest;
mod encoder;
mod flight;
mod fork;
mod growth;
mod heads;
mod output;
mod padding;
mod page;
mod positions;
mod queue;
mod screen;
mod shipment;
mod snapshot;
mod statement;
mod tape;
mod thinner;
mod track;
mod watching;
mod worker;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError, RwLock};
use std::thread::Thread;
use std::time::Duration;

pub use budget::OnFull;
pub use digest::{Digester, device_summary_bytes};
pub use padding::Batch;
pub use page::Slots;
pub use screen::{Finding, Judge, Steps};
pub use shipment::{Delivery, Place};
pub use snapshot::{Keep, Room, Snapshot};
pub use statement::{Output, Statement};
pub use tape::Tape;
pub use track::Track;

use crate::format::breadcrumb::Breadcrumb;
use crate::format::folder::{IfExists, Peers};
use crate::format::manifest::{Manifest, Task};
use crate::format::record::{RowRun, RunRecord, StepRecord, Table, Weight};
use crate::format::stated::{Mesh, State, StatedRole};
use crate::pixels::LayerWidths;
use crate::value::Layout;
use crate::view::View;
use budget::{Budget, Lease};
use digest::Digest;
use page::{Item, Page};
use queue::{Entry, Parcel, Queue, Queued};

pub const DEFAULT_QUEUE_BYTES: usize = 1 << 30;
/// How the reason begins for which a recording stops at `max_bytes`.
pub const QUOTA_IS_WRITTEN: &str = "this process has written its quota";
/// How long opening waits for the folder, so that the breadcrumb is there before the first call.
const OPENING_WAIT: Duration = Duration::from_secs(1);

#[derive(Clone, Debug)]
pub struct Options {
    pub path: PathBuf,
    pub manifest: Manifest,
    pub peers: Peers,
    pub if_exists: IfExists,
    pub queue_bytes: usize,
    pub on_full: OnFull,
    /// Recording stops once this much is on the disk.
    pub max_bytes: Option<u64>,
    /// With one, only the steps that diverge are written.
    pub judge: Option<Arc<dyn Judge>>,
}

impl Options {
    pub fn new(path: impl Into<PathBuf>, task: Task) -> Self {
        Self {
            path: path.into(),
            manifest: Manifest { task, world_size: 1, level: "L0".into(), ..Manifest::default() },
            peers: Peers::Nobody,
            if_exists: IfExists::Sibling,
            queue_bytes: DEFAULT_QUEUE_BYTES,
            on_full: OnFull::Drop,
            max_bytes: None,
            judge: None,
        }
    }
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Phase {
    Opening,
    Writing,
    Finished,
}

struct Shared {
    budget: Arc<Budget>,
    queue: Mutex<Queue>,
    stopped: AtomicBool,
    forks: u64,
    step: AtomicU64,
    /// One more than the last step in which a call was dropped.
    cut_step: AtomicU64,
    calls: AtomicU64,
    tracks: AtomicU32,
    has_warned_of_misfit: AtomicBool,
    breadcrumb: OnceLock<Arc<Breadcrumb>>,
    root: OnceLock<PathBuf>,
    failure: OnceLock<String>,
    phase: Mutex<Phase>,
    phase_changed: Condvar,
}

/// A panic elsewhere must not spread to the engine through a lock.
fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Unlike `eprintln!`, this does not panic when standard error is closed.
pub fn say(message: &str) {
    let _ = std::io::stderr().write_all(format!("probe: {message}\n").as_bytes());
}

impl Shared {
    fn is_forked(&self) -> bool {
        fork::count() != self.forks
    }

    fn is_live(&self) -> bool {
        !self.stopped.load(Ordering::Relaxed) && !self.is_forked()
    }

    fn push(&self, entry: Entry, room: Lease) {
        self.push_parcel(Parcel::One(Queued { entry, _room: Some(room) }));
    }

    fn push_parcel(&self, parcel: Parcel) {
        if self.is_live() {
            let mut queue = locked(&self.queue);
            if !queue.closed {
                queue.entries.push(parcel);
                self.budget.set_writer_idle(false);
            }
        }
    }

    /// Adds a call to the last page, or to a new one. Returns false if it found none.
    fn push_in_page(&self, call: &mut Slots) -> bool {
        let is_added = match locked(&self.queue).entries.last_mut() {
            Some(Parcel::Page(page)) => page.add(call),
            _ => false,
        };
        is_added || Page::starting_with(call, &self.budget).map(|page| self.push_parcel(Parcel::Page(page))).is_some()
    }

    /// Queues a record that has no slots. It travels in a page, since anything else would end the page before it.
    fn push_item(&self, step: u64, item: &Item<'_>) {
        let mut bytes = Slots::default();
        bytes.write(item);
        if self.is_live() && !self.push_in_page(&mut bytes) {
            self.count_gap(step, 1);
        }
    }

    fn count_gap(&self, step: u64, records: usize) {
        if records > 0 && self.is_live() {
            locked(&self.queue).count_gap(step, records as u64);
        }
    }

    fn stop(&self) {
        self.stopped.store(true, Ordering::Relaxed);
        if !self.is_forked() {
            locked(&self.queue).closed = true;
        }
    }

    fn fail(&self, reason: &str) {
        if self.failure.set(reason.to_owned()).is_ok() {
            say(&format!("recording stopped, and the model runs on: {reason}"));
        }
        self.stop();
    }

    /// Says why a statement is left out. An engine may repeat its mistake in every call, so only the first is told.
    fn warn_of_misfit(&self, reason: &str) {
        if !self.has_warned_of_misfit.swap(true, Ordering::Relaxed) {
            say(&format!("a statement is left out of the dump: {reason}"));
        }
    }

    fn advance(&self, phase: Phase) {
        *locked(&self.phase) = phase;
        self.phase_changed.notify_all();
    }

    fn wait_for(&self, wanted: Phase, limit: Duration) -> bool {
        let waited = self.phase_changed.wait_timeout_while(locked(&self.phase), limit, |phase| *phase < wanted);
        *waited.unwrap_or_else(PoisonError::into_inner).0 >= wanted
    }
}

/// Dropping it ends the recording without waiting; [`Recorder::close`] waits.
pub struct Recorder {
    shared: Arc<Shared>,
    task: Task,
    /// Empty for a model without convolutions, whose tensors then need no lock.
    layer_widths: OnceLock<RwLock<LayerWidths>>,
    writer: Option<Thread>,
}

impl Recorder {
    pub fn open(options: Options) -> Self {
        let shared = Arc::new(Shared {
            budget: Budget::new(options.queue_bytes, options.on_full),
            queue: Mutex::default(),
            stopped: AtomicBool::new(false),
            forks: fork::watch(),
            step: AtomicU64::new(0),
            cut_step: AtomicU64::new(0),
            calls: AtomicU64::new(0),
            tracks: AtomicU32::new(0),
            has_warned_of_misfit: AtomicBool::new(false),
            breadcrumb: OnceLock::new(),
            root: OnceLock::new(),
            failure: OnceLock::new(),
            phase: Mutex::new(Phase::Opening),
            phase_changed: Condvar::new(),
        });
        let (task, for_writer) = (options.manifest.task, shared.clone());
        let writer = std::thread::Builder::new().name("probe-writer".into());
        let writer = writer.spawn(move || worker::run(&for_writer, options)).inspect_err(|cause| {
            shared.fail(&format!("no thread for the writer: {cause}"));
            shared.advance(Phase::Finished);
        });
        shared.wait_for(Phase::Writing, OPENING_WAIT);
        Self { shared, task, layer_widths: OnceLock::new(), writer: writer.ok().map(|handle| handle.thread().clone()) }
    }

    /// False once closed or failed, and in a forked child.
    pub fn is_live(&self) -> bool {
        self.shared.is_live()
    }

    /// Where the run really goes, once the writer has made the folder.
    pub fn root(&self) -> Option<&Path> {
        self.shared.root.get().map(PathBuf::as_path)
    }

    pub fn failure(&self) -> Option<&str> {
        self.shared.failure.get().map(String::as_str)
    }

    pub fn queued_bytes(&self) -> usize {
        self.shared.budget.used()
    }

    /// Grows for as long as the writer gets anywhere.
    pub fn progress(&self) -> u64 {
        self.shared.budget.progress()
    }

    pub fn set_step(&self, step: u64) {
        self.shared.step.store(step, Ordering::Relaxed);
    }

    pub fn step(&self) -> u64 {
        self.shared.step.load(Ordering::Relaxed)
    }

    pub fn track(&self) -> Track {
        Track::new(self.shared.clone())
    }

    pub fn keep_for(&self, layout: &Layout) -> Keep {
        let keep = Keep::for_task(self.task, layout);
        let widths = self.layer_widths.get().filter(|_| keep != Keep::Elements).and_then(|widths| widths.read().ok());
        widths.map_or(keep, |widths| keep.among_layers(&widths, layout))
    }

    /// For the layers of a model that has convolutions.
    pub fn note_weight_shapes(&self, shapes: &[Vec<usize>]) {
        if let Ok(mut known) = self.layer_widths.get_or_init(RwLock::default).write() {
            shapes.iter().for_each(|shape| known.add_weight(shape));
        }
    }

    /// With `OnFull::Block` this waits for the writer.
    pub fn reserve(&self, layout: &Layout, keep: Keep) -> Room {
        if self.is_live() { Room::reserve(layout, keep, &self.shared.budget) } else { Room::nothing(keep) }
    }

    pub fn snapshot(&self, view: View<'_>, keep: Keep) -> Snapshot {
        self.reserve(view.layout(), keep).fill(view)
    }

    /// For a weight that is read a few rows at a time.
    pub fn weight_digester(&self, layout: Layout) -> Digester {
        let room = self.shared.budget.overdraw(Digest::bytes_for(&layout, Keep::WEIGHT));
        Digester::new(layout, Keep::WEIGHT, room)
    }

    /// Starts a shipment of tensors from a device.
    pub fn delivery(&self) -> Delivery {
        Delivery::new(self.shared.clone())
    }

    /// Says how many of the rows of the forward pass that is about to run are padding.
    pub fn batch(&self, batch: Batch) {
        self.shared.push(Entry::Batch(batch), self.shared.budget.overdraw(size_of::<Queued>()));
    }

    pub fn weight(&self, weight: Weight<Snapshot>) {
        self.push_run_record(RunRecord::Weight(weight));
    }

    /// The weights that are recorded after this have been read again.
    pub fn weights_from(&self, step: u64) {
        self.push_run_record(RunRecord::WeightsFrom { step });
    }

    pub fn table(&self, table: Table) {
        self.push_run_record(RunRecord::Table(table));
    }

    pub fn class_role(&self, class: &str, role: StatedRole) {
        self.push_run_record(RunRecord::ClassRole { class: class.into(), role });
    }

    pub fn mesh(&self, mesh: Mesh) {
        match mesh.check() {
            Ok(()) => self.push_run_record(RunRecord::Mesh(mesh)),
            Err(reason) => self.shared.warn_of_misfit(&reason),
        }
    }

    pub fn key(&self, step: u64, key: f64) {
        if key.is_finite() {
            self.shared.push_item(step, &Item::Key { step, key });
        } else {
            self.shared.warn_of_misfit(&format!("the key of step {step} is {key}"));
        }
    }

    pub fn state(&self, step: u64, state: State) {
        match state.check() {
            Ok(()) => self.shared.push_item(step, &Item::State { step, state }),
            Err(reason) => self.shared.warn_of_misfit(&reason),
        }
    }

    pub fn discard_step(&self, step: u64) {
        self.push_run_record(RunRecord::Discard { step });
    }

    /// Says that the dump is whole if it ends after this step, although it is not closed.
    pub fn idle_after(&self, step: u64) {
        self.push_run_record(RunRecord::Idle { step });
    }

    /// Marks this step as lacking calls that ran where no hook could see them.
    pub fn bypassed(&self, by: &str) {
        self.setting(crate::format::manifest::BYPASSED, by);
        self.shared.count_gap(self.shared.step.load(Ordering::Relaxed), 1);
    }

    /// Has a flight recorder write the steps that it holds.
    pub fn flush(&self) {
        self.shared.push(Entry::Flush, self.shared.budget.overdraw(size_of::<Queued>()));
    }

    pub fn setting(&self, name: &str, value: &str) {
        self.push_run_record(RunRecord::Setting { name: name.into(), value: value.into() });
    }

    /// Says which request, position and token each row of a step holds.
    pub fn rows(&self, step: u64, runs: Vec<RowRun>) {
        let bytes = runs
            .iter()
            .map(|run| size_of::<RowRun>() + 8 * (run.tokens.len() + run.earlier_tokens.len()))
            .sum::<usize>();
        match self.is_live().then(|| self.shared.budget.lease(size_of::<Parcel>() + bytes)).flatten() {
            Some(room) => self.shared.push(Entry::Step(step, StepRecord::Rows(runs)), room),
            None => self.shared.count_gap(step, 1),
        }
    }

    /// Stops the recording for a reason that lies with the caller. What was queued is still written.
    pub fn fail(&self, reason: &str) {
        self.shared.fail(reason);
    }

    /// Ends the recording, and waits up to `limit` for all of it to be written. It may be called again.
    pub fn close(&self, limit: Duration) -> bool {
        self.shared.stop();
        if self.shared.is_forked() {
            return true;
        }
        self.writer.iter().for_each(Thread::unpark);
        self.shared.wait_for(Phase::Finished, limit)
    }

    fn push_run_record(&self, record: RunRecord<Snapshot>) {
        self.shared.push(Entry::Run(record), self.shared.budget.overdraw(size_of::<Queued>()));
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        self.shared.stop();
    }
}
