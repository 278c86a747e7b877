//! One thread's nested calls.

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::Shared;
use super::budget::Lease;
use super::page::{Item, Slots};
use super::queue::{Entry, room_for};
use crate::format::breadcrumb::Lane;
use crate::format::record::{Outcome, Site, StepRecord};

struct OpenCall {
    step: u64,
    /// `None` if it was dropped.
    number: Option<u64>,
    /// Set aside once the queue is getting full.
    exit_room: Option<Lease>,
}

pub struct Track {
    shared: Arc<Shared>,
    thread: u32,
    open: Vec<OpenCall>,
    lane: Option<Lane>,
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
        if !self.shared.is_live() {
            return self.open.push(OpenCall { step, number: None, exit_room: None });
        }
        if self.lane.is_none() && self.open.is_empty() {
            self.lane = self.shared.breadcrumb.get().and_then(|breadcrumb| breadcrumb.lane());
        }
        if let Some(lane) = &mut self.lane {
            lane.enter(step, self.open.len(), site);
        }
        let slots = inputs.len();
        // Once a call is dropped, so is the rest of its step: calls after a hole could be paired wrongly.
        let is_cut = self.shared.cut_step.load(Ordering::Relaxed) == step.wrapping_add(1);
        let open = (!is_cut).then(|| self.queue_start(step, site, inputs)).flatten().unwrap_or_else(|| {
            self.shared.cut_step.store(step.wrapping_add(1), Ordering::Relaxed);
            self.shared.count_gap(step, slots.max(1));
            OpenCall { step, number: None, exit_room: None }
        });
        self.open.push(open);
    }

    fn queue_start(&self, step: u64, site: &Site, mut inputs: Slots) -> Option<OpenCall> {
        let (shared, thread) = (&self.shared, self.thread);
        let (call, parent) = (shared.calls.fetch_add(1, Ordering::Relaxed), self.open.last().and_then(|it| it.number));
        inputs.write(&Item::Enter { step, call, parent, thread, site: Cow::Borrowed(site) });
        if shared.push_in_page(&mut inputs) {
            return Some(OpenCall { step, number: Some(call), exit_room: None });
        }
        let inputs = inputs.into_snapshots(&shared.budget);
        let (room, exit_room) = (shared.budget.lease(room_for(&inputs))?, shared.budget.lease(room_for(&[]))?);
        shared.push(Entry::Step(step, StepRecord::Enter { call, parent, thread, site: site.clone(), inputs }), room);
        Some(OpenCall { step, number: Some(call), exit_room: Some(exit_room) })
    }

    /// Ends the innermost open call.
    pub fn exit(&mut self, outcome: Outcome, mut outputs: Slots) {
        let (Some(OpenCall { step, number, exit_room }), shared) = (self.open.pop(), &self.shared) else { return };
        if let Some(lane) = self.lane.as_mut().filter(|_| !shared.is_forked()) {
            lane.set_depth(self.open.len());
        }
        let Some(call) = number.filter(|_| shared.is_live()) else { return shared.count_gap(step, outputs.len()) };
        outputs.write(&Item::Exit { step, call, outcome: Cow::Borrowed(&outcome) });
        if shared.push_in_page(&mut outputs) {
            return;
        }
        let outputs = outputs.into_snapshots(&shared.budget);
        let (room, outputs, dropped) = match shared.budget.lease(room_for(&outputs)) {
            Some(room) => (room, outputs, 0),
            None => {
                (exit_room.unwrap_or_else(|| shared.budget.overdraw(room_for(&[]))), Vec::new(), outputs.len() as u64)
            }
        };
        shared.push(Entry::Step(step, StepRecord::Exit { call, outcome, outputs, dropped }), room);
    }
}
