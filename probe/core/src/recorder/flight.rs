//! The flight recorder: holds the last steps in memory, and lets them through to the disk when something fails.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use super::budget::Budget;
use super::queue::{Entry, Queued};
use super::snapshot::{Held, Snapshot};
use crate::format::record::{CallKind, Outcome, RunRecord, StepRecord};
use crate::value::{Name, Slot, Value};
use crate::{summary, suspect};

/// A service that fails at every call must not fill the disk: this many failing steps in a row are written,
/// and this many such runs. The first is on disk by then.
const MOST_IN_A_ROW: u64 = 3;
const MOST_INCIDENTS: u64 = 8;
/// The first gaps already say that the dump is not whole.
const MOST_GAPS: u64 = 1024;

pub struct Flight {
    keep: usize,
    held: VecDeque<(u64, Vec<Queued>)>,
    /// The kind of each open call, and whether it is an outermost one.
    open: FxHashMap<u64, (CallKind, bool)>,
    table_rows: FxHashMap<Name, u64>,
    /// The step whose remaining records go straight through.
    passing: Option<u64>,
    last_failing: Option<u64>,
    in_a_row: u64,
    incidents: u64,
    gaps: u64,
}

impl Flight {
    pub fn new(keep: usize) -> Self {
        Self {
            keep,
            held: VecDeque::new(),
            open: FxHashMap::default(),
            table_rows: FxHashMap::default(),
            passing: None,
            last_failing: None,
            in_a_row: 0,
            incidents: 0,
            gaps: 0,
        }
    }

    /// Takes an entry in, and returns those that are now to be written.
    pub fn admit(&mut self, queued: Queued, budget: &Budget) -> Vec<Queued> {
        let (step, record) = match &queued.entry {
            Entry::Step(step, record) => (*step, record),
            Entry::Flush => return self.release(),
            Entry::Batch(_) => return Vec::new(),
            Entry::Run(RunRecord::Alarm(alarm)) => {
                let mut written = if self.is_worth_writing(alarm.step) { self.release() } else { Vec::new() };
                written.push(queued);
                return written;
            }
            // An engine falls idle again and again, and that says nothing of steps that were not written.
            Entry::Run(RunRecord::Idle { step }) if self.passing != Some(*step) => return Vec::new(),
            Entry::Run(record) => {
                if let RunRecord::Table(table) = record {
                    self.table_rows.insert(table.module.clone(), table.rows);
                }
                if let RunRecord::Discard { step } = record {
                    self.held.retain(|(number, _)| number != step);
                    if self.passing.is_none_or(|passing| passing < *step) {
                        return Vec::new();
                    }
                }
                return vec![queued];
            }
        };
        let fails = self.shows_failure(record);
        if self.passing == Some(step) {
            return vec![queued];
        }
        match self.held.iter_mut().rfind(|(number, _)| *number == step) {
            Some((_, entries)) => entries.push(queued),
            None => self.held.push_back((step, vec![queued])),
        }
        // Half of the budget stays free for the step that is running.
        while self.held.len() > self.keep || (self.held.len() > 1 && budget.used() > budget.limit() / 2) {
            self.held.pop_front();
        }
        if fails && self.is_worth_writing(step) { self.release() } else { Vec::new() }
    }

    pub fn has_room_for_a_gap(&mut self) -> bool {
        self.gaps += 1;
        self.gaps <= MOST_GAPS
    }

    pub fn release(&mut self) -> Vec<Queued> {
        self.passing = self.held.back().map(|(step, _)| *step).or(self.passing);
        self.held.drain(..).flat_map(|(_, entries)| entries).collect()
    }

    fn is_worth_writing(&mut self, step: u64) -> bool {
        match self.last_failing.replace(step) {
            Some(last) if last == step => {}
            Some(last) if last.wrapping_add(1) == step => self.in_a_row += 1,
            _ => (self.in_a_row, self.incidents) = (1, self.incidents + 1),
        }
        self.in_a_row <= MOST_IN_A_ROW && self.incidents <= MOST_INCIDENTS
    }

    /// Operators' values are not looked at: they pass through scratch buffers that may hold anything.
    fn shows_failure(&mut self, record: &StepRecord<Snapshot>) -> bool {
        match record {
            StepRecord::Enter { call, parent, site, inputs, .. } => {
                self.open.insert(*call, (site.kind, parent.is_none()));
                let rows = self.table_rows.get(&site.name).copied();
                site.kind != CallKind::Operator && inputs.iter().any(|slot| is_bad(slot, rows))
            }
            StepRecord::Exit { call, outcome, outputs, .. } => {
                let Some((kind, is_outermost)) = self.open.remove(call) else { return false };
                (is_outermost && *outcome != Outcome::Returned)
                    || (matches!(kind, CallKind::Module | CallKind::Saved)
                        && outputs.iter().any(|slot| is_bad(slot, None)))
            }
            _ => false,
        }
    }
}

fn is_bad(slot: &Slot<Snapshot>, table_rows: Option<u64>) -> bool {
    let snapshot = match &slot.value {
        Value::Tensor(snapshot) if snapshot.layout.dtype.is_numeric() => snapshot,
        Value::Int(number) => return suspect::as_float((*number).into(), false).is_some(),
        _ => return false,
    };
    let layout = &snapshot.layout;
    let bytes = snapshot.held.elements();
    let stats = match &snapshot.held {
        Held::Digest(digest) => digest.summary.as_ref().map(|summary| summary.stats()),
        _ => bytes.map(|bytes| summary::stats(layout, bytes)),
    };
    stats.is_some_and(|stats| {
        let is_index = layout.dtype.is_integer() && slot.name.as_str() == "input.0";
        let overruns = table_rows.is_some_and(|rows| is_index && (stats.min < 0.0 || stats.max >= rows as f64));
        let has_float_bits = suspect::may_hold_float_bits(layout, &stats)
            && bytes.is_some_and(|bytes| suspect::find_float_bits(layout, bytes).is_some());
        stats.nan > 0 || stats.pos_inf > 0 || overruns || has_float_bits
    })
}
