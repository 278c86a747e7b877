//! The calls that were made while a graph was captured. The writer makes records of them for each replay.
//!
//! A graph may be one piece of a forward pass, so a tape may end calls that began before it, and leave others open.

use std::sync::Arc;

use super::shipment::{Place, Shipment};
use super::snapshot::{Held, Keep, Snapshot};
use crate::format::record::{Outcome, Site, StepRecord};
use crate::value::{Layout, Name, Slot, Value};

enum Event {
    Enter(Site),
    Exit(Name, Outcome),
}

#[derive(Default)]
pub struct Tape {
    events: Vec<(Event, Vec<Slot<Snapshot>>)>,
    pub(super) calls: u64,
    /// The calls that it ends and did not begin, innermost first.
    pub(super) closes: Vec<Name>,
    /// The calls that it leaves open, outermost first, each with its number among the tape's.
    pub(super) opens: Vec<(Site, u64)>,
}

impl Tape {
    pub fn is_empty(&self) -> bool {
        self.events.is_empty()
    }

    pub(super) fn enter(&mut self, site: &Site, inputs: Vec<Slot<Snapshot>>) {
        self.opens.push((site.clone(), self.calls));
        self.calls += 1;
        self.events.push((Event::Enter(site.clone()), inputs));
    }

    pub(super) fn exit(&mut self, name: Name, outcome: Outcome, outputs: Vec<Slot<Snapshot>>) {
        if self.opens.is_empty() {
            self.closes.push(name.clone());
        }
        self.opens.pop_if(|(site, _)| site.name == name);
        self.events.push((Event::Exit(name, outcome), outputs));
    }

    pub(super) fn tensors(&self) -> impl Iterator<Item = (&Layout, Keep, Place)> {
        let snapshots = self.events.iter().flat_map(|(_, slots)| slots).filter_map(|slot| slot.value.tensor());
        snapshots.filter_map(|snapshot| match snapshot.held {
            Held::Captured(place) => Some((&snapshot.layout, snapshot.keep, place)),
            _ => None,
        })
    }
}

/// One replay of a tape.
pub(super) struct Replay {
    pub tape: Arc<Tape>,
    pub shipment: Arc<Shipment>,
    pub step: u64,
    pub thread: u32,
    pub first_call: u64,
    /// The calls that were open when it began, outermost first. One that was dropped has no number.
    pub open: Vec<(Name, Option<u64>)>,
}

impl Replay {
    pub fn records(mut self) -> Vec<(u64, StepRecord<Snapshot>)> {
        let mut records = Vec::with_capacity(self.tape.events.len());
        let mut call = self.first_call;
        for (event, slots) in &self.tape.events {
            let slots = slots.iter().map(|slot| replayed(slot, &self.shipment)).collect();
            match event {
                Event::Enter(site) => {
                    let parent = self.open.last().and_then(|(_, number)| *number);
                    let record =
                        StepRecord::Enter { call, parent, thread: self.thread, site: site.clone(), inputs: slots };
                    records.push((self.step, record));
                    self.open.push((site.name.clone(), Some(call)));
                    call += 1;
                }
                Event::Exit(name, outcome) => {
                    if let Some((_, Some(call))) = self.open.pop_if(|(open, _)| open == name) {
                        let record = StepRecord::Exit { call, outcome: outcome.clone(), outputs: slots, dropped: 0 };
                        records.push((self.step, record));
                    }
                }
            }
        }
        records
    }
}

fn replayed(slot: &Slot<Snapshot>, shipment: &Arc<Shipment>) -> Slot<Snapshot> {
    let value: Value<Snapshot> = slot.value.as_ref().map(|Snapshot { layout, keep, held }| {
        let held = match held {
            Held::Captured(place) => Held::Shipped(shipment.clone(), *place),
            Held::Lost => Held::Lost,
            // What the host held during the capture says nothing about a replay.
            _ => Held::Unwanted,
        };
        Snapshot { layout: layout.clone(), keep: *keep, held }
    });
    Slot { name: slot.name.clone(), value }
}
