//! Shows the watch each step's rows and notes as they reach the writer, and turns its alarms into entries.

use std::path::PathBuf;

use rustc_hash::FxHashMap;

use super::queue::Entry;
use super::say;
use super::snapshot::Snapshot;
use crate::format::manifest::Manifest;
use crate::format::record::{CallKind, RunRecord, StepRecord};
use crate::value::{Name, Slot};
use crate::watch::note::Note;
use crate::watch::{MOST_ALARMS, Watcher};

/// The dump is told how much has been watched when that has doubled, which takes little room however long it runs.
const FIRST_TALLY: u64 = 16;

pub struct Watching {
    watcher: Watcher,
    rank: u32,
    has_ranks: bool,
    is_aloud: bool,
    root: PathBuf,
    /// The names of the notes that have begun.
    open: FxHashMap<u64, Name>,
    has_notes: bool,
    next_tally: u64,
    has_said_that_it_stops: bool,
}

impl Watching {
    pub fn new(manifest: &Manifest, root: PathBuf) -> Self {
        Self {
            watcher: Watcher::new(manifest.rank),
            rank: manifest.rank,
            has_ranks: manifest.world_size > 1 || manifest.rank > 0,
            is_aloud: manifest.watch,
            root,
            open: FxHashMap::default(),
            has_notes: false,
            next_tally: FIRST_TALLY,
            has_said_that_it_stops: false,
        }
    }

    /// Returns what is to be written after this entry.
    pub fn see(&mut self, entry: &Entry) -> Vec<Entry> {
        match entry {
            Entry::Step(step, StepRecord::Rows(runs)) => self.watcher.see_rows(*step, runs),
            Entry::Step(_, StepRecord::Enter { call, site, .. }) if site.kind == CallKind::Note => {
                self.open.insert(*call, site.name.clone());
                self.has_notes = true;
            }
            Entry::Step(step, StepRecord::Exit { call, outputs, .. }) => {
                let Some(name) = self.open.remove(call) else { return Vec::new() };
                self.watcher.see_note(*step, &note(&name, outputs));
            }
            _ => return Vec::new(),
        }
        let mut entries = Vec::new();
        for alarm in self.watcher.take_alarms() {
            let rank = if self.has_ranks { format!(" of rank {}", self.rank) } else { String::new() };
            let request = alarm.request.as_ref().map(|name| format!(" (request {name})")).unwrap_or_default();
            let line = format!("at step {}{rank}{request}, {}", alarm.step, alarm.clause(self.rank));
            self.say(&format!("{line}; next: probe check {}", self.root.display()));
            entries.push(Entry::Run(RunRecord::Alarm(alarm.into())));
        }
        let tally = self.watcher.tally();
        if tally.alarms > MOST_ALARMS && !std::mem::replace(&mut self.has_said_that_it_stops, true) {
            self.say(&format!("after {MOST_ALARMS} alarms, further ones are only counted"));
        }
        if tally.requests >= self.next_tally || !entries.is_empty() {
            self.next_tally = 2 * tally.requests;
            entries.extend(self.tally().map(Entry::Run));
        }
        entries
    }

    /// `None` for a run that has made no note.
    pub fn tally(&self) -> Option<RunRecord<Snapshot>> {
        self.has_notes.then(|| RunRecord::Watched(self.watcher.tally()))
    }

    fn say(&self, message: &str) {
        if self.is_aloud {
            // A client chooses a request's id, and must not write to the terminal with it.
            say(&message.replace(char::is_control, "?"));
        }
    }
}

fn note<'a>(name: &'a Name, slots: &'a [Slot<Snapshot>]) -> Note<'a> {
    let read = |slot: &'a Slot<Snapshot>| {
        let value = slot.value.as_ref().try_map(|it| it.held.elements().map(|bytes| (&it.layout, bytes)).ok_or(()));
        Some((&slot.name, value.ok()?))
    };
    Note { name, slots: slots.iter().filter_map(read).collect() }
}
