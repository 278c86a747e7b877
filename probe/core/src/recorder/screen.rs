//! Holds steps in memory until they have been compared with a golden run, and writes only those that diverge.
//!
//! Of the others it writes the tokens, by which a later comparison lines the runs up.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::positions::MASK;
use super::say;
use crate::dump::{Bytes, Dump, Ending, Source, Step};
use crate::error::{Error, Result};
use crate::format::manifest::{KEPT_STEPS, SCREENED};
use crate::format::record::{CallKind, RunRecord, StepRecord};
use crate::format::sink::Sink;
use crate::format::writer::Writer;
use crate::value::{Blob, Slot, Tensor, Value};

/// The judge pools its evidence over this many steps.
const STEPS_AT_ONCE: usize = 32;
/// No file has this number.
const IN_MEMORY: u32 = u32::MAX;

/// The first and the last.
pub type Steps = (u64, u64);

/// Compares some steps of a run that is still going.
pub trait Judge: Debug + Send + Sync {
    fn judge(&self, run: &Dump, steps: Steps) -> Finding;
}

pub enum Finding {
    Agrees,
    /// With the fewest steps that show it.
    Diverged {
        steps: Steps,
        sentence: String,
    },
    Doubt {
        sentence: String,
    },
}

#[derive(Clone, Default)]
struct Held {
    steps: BTreeMap<u64, Vec<StepRecord>>,
    /// By their hash.
    payloads: FxHashMap<u64, Arc<[u8]>>,
    bytes: usize,
}

pub(super) struct Screen {
    pub writer: Writer,
    folder: PathBuf,
    judge: Arc<dyn Judge>,
    most_bytes: usize,
    held: Held,
    agreeing_steps: usize,
    /// How many steps left a doubt, and the first doubt.
    doubts: Option<(usize, String)>,
    pub has_diverged: bool,
}

impl Screen {
    pub fn new(writer: Writer, folder: &Path, judge: Arc<dyn Judge>, most_bytes: usize) -> Self {
        let (folder, held) = (folder.to_owned(), Held::default());
        Self { writer, folder, judge, most_bytes, held, agreeing_steps: 0, doubts: None, has_diverged: false }
    }

    /// Whether the steps that it holds are to be judged before this one begins.
    pub fn is_full_before(&self, step: u64) -> bool {
        let is_full = self.held.steps.len() >= STEPS_AT_ONCE || self.held.bytes >= self.most_bytes;
        is_full && !self.held.steps.contains_key(&step)
    }

    pub fn judge_held_steps(&mut self) -> Result<()> {
        let (Some(&first), Some(&last)) = (self.held.steps.keys().next(), self.held.steps.keys().last()) else {
            return Ok(());
        };
        self.writer.flush()?;
        let held = Arc::new(std::mem::take(&mut self.held));
        let mut kept = None;
        match self.judge.judge(&self.run_with(&held)?, (first, last)) {
            Finding::Agrees => self.agreeing_steps += held.steps.len(),
            Finding::Doubt { sentence } => {
                if self.doubts.is_none() {
                    say(&format!("in steps {first}-{last}, the comparison is {sentence}"));
                }
                self.doubts.get_or_insert((0, sentence)).0 += held.steps.len();
            }
            Finding::Diverged { steps, sentence } => {
                say(&sentence);
                (kept, self.has_diverged) = (Some(steps), true);
            }
        }
        for (&step, records) in &held.steps {
            let records = match kept {
                Some((_, last)) if step > last => break,
                Some((first, _)) if step >= first => records.clone(),
                _ => tokens_in(records),
            };
            for mut record in records {
                slots_of(&mut record).iter_mut().try_for_each(|slot| held.write_slot(slot, &mut self.writer))?;
                self.writer.step_record(step, record)?;
            }
        }
        let (name, value) = match kept {
            Some((first, last)) => (KEPT_STEPS, format!("{first}-{last}")),
            None => (SCREENED, self.tally()),
        };
        self.writer.run_record(RunRecord::Setting { name: name.into(), value: value.into() })
    }

    fn tally(&self) -> String {
        let agreeing = format!("{} steps agreed", self.agreeing_steps);
        match &self.doubts {
            Some((count, first)) => format!("{agreeing}, and {count} were {}", first.trim_end_matches('.')),
            None => agreeing,
        }
    }

    /// What is on the disk, and the held steps after it.
    fn run_with(&self, held: &Arc<Held>) -> Result<Dump> {
        let mut run = Dump::open_even_if_empty(&self.folder)?;
        let rank = &mut run.ranks[0];
        rank.steps.retain(|step| !held.steps.contains_key(step));
        rank.steps.extend(held.steps.keys());
        rank.steps.sort_unstable();
        rank.manifest.settings.remove(SCREENED);
        rank.ending = Ending::Closed;
        rank.source =
            Arc::new(WithHeld { on_disk: rank.source.clone(), held: held.clone(), folder: self.folder.clone() });
        Ok(run)
    }
}

impl Sink for Screen {
    fn store(&mut self, bytes: &[u8], hash: u64) -> Result<Blob> {
        self.held.payloads.entry(hash).or_insert_with(|| {
            self.held.bytes += bytes.len();
            bytes.into()
        });
        Ok(Blob { segment: IN_MEMORY, offset: 0, len: bytes.len() as u64, hash })
    }

    fn step_record(&mut self, step: u64, record: StepRecord) -> Result<()> {
        if !self.has_diverged {
            self.held.steps.entry(step).or_default().push(record);
        }
        Ok(())
    }

    fn run_record(&mut self, mut record: RunRecord) -> Result<()> {
        match &mut record {
            RunRecord::End { .. } => {}
            _ if self.has_diverged => return Ok(()),
            RunRecord::Weight(weight) => self.held.write(&mut weight.tensor, &mut self.writer)?,
            RunRecord::Discard { step } => drop(self.held.steps.remove(step)),
            _ => {}
        }
        self.writer.run_record(record)
    }
}

impl Held {
    fn write(&self, tensor: &mut Tensor, writer: &mut Writer) -> Result<()> {
        if let Some(blob) = tensor.content.blob_mut() {
            *blob = writer.store(&self.payloads[&blob.hash], blob.hash)?;
        }
        Ok(())
    }

    fn write_slot(&self, slot: &mut Slot, writer: &mut Writer) -> Result<()> {
        if let Value::Tensor(tensor) = &mut slot.value { self.write(tensor, writer) } else { Ok(()) }
    }
}

fn slots_of(record: &mut StepRecord) -> &mut [Slot] {
    match record {
        StepRecord::Enter { inputs: slots, .. } | StepRecord::Exit { outputs: slots, .. } => slots,
        _ => &mut [],
    }
}

/// The step's rows, and its outermost calls and notes without their floats.
fn tokens_in(records: &[StepRecord]) -> Vec<StepRecord> {
    let (mut kept, mut outermost) = (Vec::new(), Vec::new());
    let without_floats = |slots: &mut Vec<Slot>| {
        slots.retain(|slot| slot.value.tensor().is_none_or(|tensor| !tensor.layout.dtype.is_float()));
    };
    for record in records {
        match record {
            StepRecord::Enter { call, parent, site, .. } if parent.is_none() || site.kind == CallKind::Note => {
                outermost.push(*call);
            }
            StepRecord::Exit { call, .. } if outermost.contains(call) => {}
            StepRecord::Rows(_) => {}
            _ => continue,
        }
        let mut record = record.clone();
        match &mut record {
            StepRecord::Enter { inputs, .. } => {
                without_floats(inputs);
                // A mask grows with the text, and says nothing of a single token that its position does not.
                let is_one_position = |slot: &Slot| {
                    slot.name.as_str() == "kwargs.position_ids"
                        && slot.value.tensor().is_some_and(|it| it.layout.width() == 1)
                };
                if inputs.iter().any(is_one_position) {
                    inputs.retain(|slot| slot.name.as_str() != MASK);
                }
            }
            StepRecord::Exit { outputs, .. } => without_floats(outputs),
            _ => {}
        }
        kept.push(record);
    }
    kept
}

struct WithHeld {
    on_disk: Arc<dyn Source>,
    held: Arc<Held>,
    folder: PathBuf,
}

impl Source for WithHeld {
    fn step(&self, number: u64) -> Result<Step> {
        let Some(records) = self.held.steps.get(&number) else { return self.on_disk.step(number) };
        let mut step =
            Step::from_records(number, records.clone()).map_err(|reason| Error::damaged(&self.folder, reason))?;
        step.calls.iter_mut().for_each(|call| crate::logits::attach_likeliest(&mut call.outputs));
        Ok(step)
    }

    fn bytes(&self, blob: &Blob) -> Result<Bytes<'_>> {
        match blob.segment {
            IN_MEMORY => Ok(Bytes::Borrowed(&self.held.payloads[&blob.hash])),
            _ => self.on_disk.bytes(blob),
        }
    }

    fn short_files(&self) -> Vec<PathBuf> {
        self.on_disk.short_files()
    }
}
