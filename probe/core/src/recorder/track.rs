//! One thread's nested calls.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::Shared;
use super::budget::Lease;
use super::queue::{Entry, Queued};
use super::snapshot::Snapshot;
use crate::format::breadcrumb::Lane;
use crate::format::record::{Outcome, Site, StepRecord};
use crate::value::{Slot, Value};

pub type Slots = Vec<Slot<Snapshot>>;

struct OpenCall {
    step: u64,
    /// The call's number and the room for its exit, or `None` if it was dropped.
    kept: Option<(u64, Lease)>,
}

pub struct Track {
    shared: Arc<Shared>,
    thread: u32,
    open: Vec<OpenCall>,
    lane: Option<Lane>,
}

/// Twice the entry, since the list that holds it grows by doubling.
const ENTRY_BYTES: usize = 2 * size_of::<Queued>();

fn bytes_of(slots: &Slots) -> usize {
    let text = |slot: &Slot<_>| match &slot.value {
        Value::Text(text) => slot.name.len() + text.len(),
        _ => slot.name.len(),
    };
    slots.capacity() * size_of::<Slot<Snapshot>>() + slots.iter().map(text).sum::<usize>()
}

impl Track {
    pub(super) fn new(shared: Arc<Shared>) -> Self {
        Self { thread: shared.tracks.fetch_add(1, Ordering::Relaxed), shared, open: Vec::new(), lane: None }
    }

    pub fn depth(&self) -> usize {
        self.open.len()
    }

    pub fn enter(&mut self, site: &Site, inputs: Slots) {
        self.enter_in(self.shared.step.load(Ordering::Relaxed), site, inputs);
    }

    /// For a call that belongs to another step than the recorder's current one.
    pub fn enter_in(&mut self, step: u64, site: &Site, inputs: Slots) {
        let shared = &self.shared;
        if !shared.is_live() {
            return self.open.push(OpenCall { step, kept: None });
        }
        if self.lane.is_none() && self.open.is_empty() {
            self.lane = shared.breadcrumb.get().and_then(|breadcrumb| breadcrumb.lane());
        }
        if let Some(lane) = &mut self.lane {
            lane.enter(step, self.open.len(), site);
        }
        // Once a call is dropped, so is the rest of its step: calls after a hole could be paired wrongly.
        let rooms = (shared.cut_step.load(Ordering::Relaxed) != step.wrapping_add(1))
            .then(|| Some((shared.budget.lease(ENTRY_BYTES + bytes_of(&inputs))?, shared.budget.lease(ENTRY_BYTES)?)));
        let Some((room, exit_room)) = rooms.flatten() else {
            shared.cut_step.store(step.wrapping_add(1), Ordering::Relaxed);
            shared.count_gap(step, inputs.len().max(1));
            return self.open.push(OpenCall { step, kept: None });
        };
        let call = shared.calls.fetch_add(1, Ordering::Relaxed);
        let parent = self.open.last().and_then(|open| open.kept.as_ref()).map(|(call, _)| *call);
        let record = StepRecord::Enter { call, parent, thread: self.thread, site: site.clone(), inputs };
        shared.push(Entry::Step(step, record), room);
        self.open.push(OpenCall { step, kept: Some((call, exit_room)) });
    }

    /// Ends the innermost open call.
    pub fn exit(&mut self, outcome: Outcome, outputs: Slots) {
        let Some(OpenCall { step, kept }) = self.open.pop() else { return };
        if self.shared.is_forked() {
            return;
        }
        if let Some(lane) = &mut self.lane {
            lane.set_depth(self.open.len());
        }
        let Some((call, exit_room)) = kept else { return self.shared.count_gap(step, outputs.len()) };
        let (room, outputs, dropped) = match self.shared.budget.lease(ENTRY_BYTES + bytes_of(&outputs)) {
            Some(room) => (room, outputs, 0),
            None => (exit_room, Vec::new(), outputs.len() as u64),
        };
        self.shared.push(Entry::Step(step, StepRecord::Exit { call, outcome, outputs, dropped }), room);
    }
}
