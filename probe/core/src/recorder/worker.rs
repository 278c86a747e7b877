//! The writer thread. It alone touches the disk.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use super::budget::Budget;
use super::flight::Flight;
use super::growth::Growth;
use super::heads::HeadFolder;
use super::output::{Destination, Output};
use super::padding::Trimmer;
use super::page::Page;
use super::queue::{Entry, Parcel, Queue, Queued, room_for};
use super::screen::Screen;
use super::snapshot::Snapshot;
use super::watching::Watching;
use super::{Options, Phase, Shared, locked, say};
use crate::error::Result;
use crate::format::breadcrumb::Breadcrumb;
use crate::format::manifest::{Manifest, Rows};
use crate::format::record::{RunRecord, StepRecord};
use crate::format::writer::Writer;
use crate::format::{BREADCRUMB, folder};
use crate::value::{Value, content_hash};

/// The writer polls, since waking it would cost the caller a system call.
const BUSY_POLL: Duration = Duration::from_millis(5);
const IDLE_POLL: Duration = Duration::from_millis(50);

pub fn run(shared: &Shared, options: Options) {
    match catch_unwind(AssertUnwindSafe(|| write_until_closed(shared, options))) {
        Ok(Ok(())) => {}
        Ok(Err(error)) => shared.fail(&error.to_string()),
        Err(_) => shared.fail("the writer thread panicked"),
    }
    let abandoned = std::mem::replace(&mut *locked(&shared.queue), Queue { closed: true, ..Queue::default() });
    drop(abandoned);
    shared.budget.set_writer_idle(true);
    shared.budget.free_idle_buffers();
    shared.advance(Phase::Finished);
}

fn write_until_closed(shared: &Shared, options: Options) -> Result<()> {
    let Options { path, mut manifest, peers, if_exists, max_bytes, judge, .. } = options;
    let claim = folder::claim(&path, manifest.rank, &peers, if_exists)?;
    if claim.root != path && path.file_name().is_some() {
        say(&format!("{} holds another run, so this one goes to {}", path.display(), claim.root.display()));
    }
    manifest.run.clone_from(&claim.run);
    manifest.rank = claim.rank;
    let boot = std::fs::read("/proc/sys/kernel/random/boot_id");
    manifest.machine = boot.map(|id| format!("{:016x}", content_hash(&id))).unwrap_or_default();
    manifest.pid = std::process::id();
    let breadcrumb = Breadcrumb::create(&claim.folder)?;
    let writer = Writer::create(&claim.folder, &manifest)?;
    shared.breadcrumb.get_or_init(|| Arc::new(breadcrumb));
    shared.root.get_or_init(|| claim.root.clone());
    shared.advance(Phase::Writing);

    let growth = Growth::new(&claim.folder, max_bytes, manifest.rank == 0);
    let thins = manifest.rows == Rows::Some;
    let drained = match judge {
        Some(judge) => {
            let screen = Screen::new(writer, &claim.folder, judge, shared.budget.limit() / 2);
            drain_queue(shared, &manifest, &claim.root, Output::new(screen, growth, thins))
        }
        None => drain_queue(shared, &manifest, &claim.root, Output::new(writer, growth, thins)),
    };
    drained?;
    // Only a dump that was not closed needs it. If it stays, it does no harm.
    let _ = std::fs::remove_file(claim.folder.join(BREADCRUMB));
    Ok(())
}

fn drain_queue(shared: &Shared, manifest: &Manifest, root: &Path, mut output: Output<impl Destination>) -> Result<()> {
    let mut flight = manifest.keep_last.map(Flight::new);
    // Only a flight recorder holds on to unpacked records, so only there do they count.
    let charged = flight.is_some().then_some(&shared.budget);
    let mut watching = Watching::new(manifest, root.to_owned());
    let mut trimmer = Trimmer::default();
    // Under a filter, operators are few, and their rows may be paired with those of another batch.
    let mut head_folder = manifest.modules.is_empty().then(HeadFolder::default);
    let (mut batch, mut pause) = (Queue::default(), BUSY_POLL);
    let mut is_over = false;
    while !batch.closed {
        {
            let mut queue = locked(&shared.queue);
            std::mem::swap(&mut *queue, &mut batch);
            queue.closed = batch.closed;
            shared.budget.set_writer_idle(batch.is_empty());
        }
        let idle = batch.is_empty();
        pause = if idle { (pause + BUSY_POLL / 8).min(IDLE_POLL) } else { BUSY_POLL };
        // Gaps go first: were the process to die in this batch, they must not be what is lost.
        for gap in batch.gaps.drain(..) {
            if flight.as_mut().is_none_or(Flight::has_room_for_a_gap) {
                output.write(Entry::Run(RunRecord::Gap(gap)))?;
            }
        }
        for mut queued in batch.entries.drain(..).flat_map(|parcel| unpack(parcel, charged)) {
            if is_over {
                break;
            }
            complete(&mut queued.entry, &mut trimmer, shared);
            if let Some(reason) = output.reason_to_stop(&queued.entry) {
                shared.fail(&reason);
                is_over = true;
                break;
            }
            if let (Some(folder), Entry::Step(_, record)) = (&mut head_folder, &mut queued.entry) {
                folder.fold(record);
            }
            let raised = watching.see(&queued.entry);
            for queued in [queued].into_iter().chain(raised.into_iter().map(|entry| Queued { entry, _room: None })) {
                match &mut flight {
                    Some(flight) => write(&mut output, flight.admit(queued, &shared.budget))?,
                    None => write(&mut output, [queued])?,
                }
            }
            shared.budget.note_progress();
            if output.is_done() {
                shared.stop();
                is_over = true;
            }
        }
        output.flush()?;
        let pressed = !idle && shared.budget.used() > shared.budget.limit() / 8;
        if !batch.closed && !pressed {
            std::thread::park_timeout(pause);
        }
    }
    // The recording may have failed because a device did.
    if let Some(flight) = flight.as_mut().filter(|_| shared.failure.get().is_some()) {
        write(&mut output, flight.release())?;
    }
    if let Some(tally) = watching.tally() {
        output.write(Entry::Run(tally))?;
    }
    output.write(Entry::Run(RunRecord::End { failure: shared.failure.get().map(Into::into) }))?;
    output.flush()
}

fn unpack(parcel: Parcel, charged: Option<&Arc<Budget>>) -> impl Iterator<Item = Queued> {
    let (one, page, replayed) = match parcel {
        Parcel::One(queued) => (Some(queued), None, Vec::new()),
        Parcel::Page(page) => (None, Some(page), Vec::new()),
        Parcel::Replay(replay, _room) => (None, None, replay.records()),
    };
    let queued = move |(step, record): (u64, StepRecord<Snapshot>)| {
        let slots = match &record {
            StepRecord::Enter { inputs: slots, .. } | StepRecord::Exit { outputs: slots, .. } => &slots[..],
            _ => &[],
        };
        Queued { _room: charged.map(|budget| budget.overdraw(room_for(slots))), entry: Entry::Step(step, record) }
    };
    one.into_iter().chain(page.into_iter().flat_map(Page::records).chain(replayed).map(queued))
}

/// Waits for the entry's tensors that are still on a device, and cuts their padding off.
fn complete(entry: &mut Entry, trimmer: &mut Trimmer, shared: &Shared) {
    match entry {
        Entry::Step(step, record) => {
            if let StepRecord::Enter { inputs: slots, .. } | StepRecord::Exit { outputs: slots, .. } = record {
                for slot in slots {
                    if let Value::Tensor(snapshot) = &mut slot.value {
                        snapshot.settle(shared);
                    }
                }
            }
            trimmer.trim(*step, record, &shared.budget);
        }
        Entry::Run(RunRecord::Weight(weight)) => weight.tensor.settle(shared),
        Entry::Batch(batch) => trimmer.begin(*batch),
        Entry::Run(_) | Entry::Flush => {}
    }
}

fn write(output: &mut Output<impl Destination>, entries: impl IntoIterator<Item = Queued>) -> Result<()> {
    entries.into_iter().try_for_each(|queued| output.write(queued.entry))
}
