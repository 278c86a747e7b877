//! Turns snapshots into stored tensors: the hashing, summarising and I/O that callers are spared.

use super::snapshot::{Held, Keep, Snapshot};
use crate::dtype::Dtype;
use crate::error::Result;
use crate::format::record::{RunRecord, StepRecord, Weight};
use crate::format::writer::{Recent, Writer};
use crate::logits;
use crate::summary::{self, GroupedSummary};
use crate::value::{Content, Layout, Slot, Stats, Tensor, content_hash};

/// Equal bytes have equal summaries if they are read as the same type, in rows of the same length.
#[derive(PartialEq, Eq, Hash)]
struct Reading {
    hash: u64,
    bytes: usize,
    dtype: Dtype,
    /// The length of a row and the number of groups; and the number of samples, if the channels are moved.
    sketch: Option<(usize, usize, Option<usize>)>,
}

pub struct Encoder {
    pub writer: Writer,
    seen: Recent<Reading, (Option<Stats>, Content)>,
    /// The rows of the largest embedding so far.
    vocabulary: u64,
}

impl Encoder {
    pub fn new(writer: Writer) -> Self {
        Self { writer, seen: Recent::default(), vocabulary: 0 }
    }

    pub fn step_record(&mut self, step: u64, record: StepRecord<Snapshot>) -> Result<()> {
        let record = match record {
            StepRecord::Enter { call, parent, thread, site, inputs } => {
                StepRecord::Enter { call, parent, thread, site, inputs: self.slots(inputs)? }
            }
            StepRecord::Exit { call, outcome, outputs, dropped } => {
                StepRecord::Exit { call, outcome, outputs: self.results(outputs)?, dropped }
            }
            StepRecord::Rows(runs) => StepRecord::Rows(runs),
            StepRecord::Stated { call, stated } => StepRecord::Stated { call, stated },
            StepRecord::Key(key) => StepRecord::Key(key),
            StepRecord::State(state) => StepRecord::State(state),
        };
        self.writer.step_record(step, record)
    }

    pub fn run_record(&mut self, record: RunRecord<Snapshot>) -> Result<()> {
        let record = match record {
            RunRecord::Weight(Weight { module, name, buffer, tensor }) => {
                RunRecord::Weight(Weight { module, name, buffer, tensor: self.tensor(tensor)? })
            }
            RunRecord::Gap(gap) => RunRecord::Gap(gap),
            RunRecord::Table(table) => {
                self.vocabulary = self.vocabulary.max(table.rows);
                RunRecord::Table(table)
            }
            RunRecord::Discard { step } => RunRecord::Discard { step },
            RunRecord::Setting { name, value } => RunRecord::Setting { name, value },
            RunRecord::End { failure } => RunRecord::End { failure },
            RunRecord::Idle { step } => RunRecord::Idle { step },
            RunRecord::ClassRole { class, role } => RunRecord::ClassRole { class, role },
            RunRecord::Mesh(mesh) => RunRecord::Mesh(mesh),
            RunRecord::WeightsFrom { step } => RunRecord::WeightsFrom { step },
            RunRecord::Alarm(alarm) => RunRecord::Alarm(alarm),
            RunRecord::Watched(tally) => RunRecord::Watched(tally),
        };
        self.writer.run_record(record)
    }

    fn slots(&mut self, slots: Vec<Slot<Snapshot>>) -> Result<Vec<Slot>> {
        let store = |Slot { name, value }: Slot<_>| Ok(Slot { name, value: value.try_map(|t| self.tensor(t))? });
        slots.into_iter().map(store).collect()
    }

    fn results(&mut self, slots: Vec<Slot<Snapshot>>) -> Result<Vec<Slot>> {
        let mut stored = Vec::with_capacity(slots.len());
        for Slot { name, value } in slots {
            let likeliest =
                value.tensor().map(|snapshot| self.likeliest(name.as_str(), snapshot)).transpose()?.flatten();
            stored.push(Slot { name, value: value.try_map(|snapshot| self.tensor(snapshot))? });
            stored.extend(likeliest);
        }
        Ok(stored)
    }

    /// `None` unless these are logits, and only their summary is kept.
    fn likeliest(&mut self, slot: &str, snapshot: &Snapshot) -> Result<Option<Slot>> {
        let is_wanted = snapshot.keep != Keep::Elements && logits::are_logits(slot, &snapshot.layout, self.vocabulary);
        match snapshot.held.elements() {
            Some(bytes) if is_wanted => self
                .writer
                .store_likeliest(slot, &snapshot.layout, &logits::likeliest(&snapshot.layout, bytes))
                .map(Some),
            _ => Ok(None),
        }
    }

    fn tensor(&mut self, snapshot: Snapshot) -> Result<Tensor> {
        let Snapshot { layout, keep, held } = snapshot;
        if let Some(bytes) = held.elements() {
            let hash = content_hash(bytes);
            let (stats, content) = self.content(&layout, keep, bytes, hash)?;
            return Ok(Tensor { stats, hash: Some(hash), content, ..Tensor::of_layout(layout) });
        }
        match held {
            Held::Digest(digest) => {
                let summary = digest.summary.as_ref();
                let content = summary.map_or(Ok(Content::Absent), |summary| match keep {
                    Keep::SummaryByPixel => self.writer.store_pixel_sketch(&summary.sketch, &summary.channels),
                    _ => self.writer.store_sketch(&summary.sketch),
                })?;
                let stats = summary.map(GroupedSummary::stats);
                Ok(Tensor {
                    stats,
                    hash: digest.hash,
                    content,
                    gap: keep == Keep::Elements,
                    ..Tensor::of_layout(layout)
                })
            }
            bare => {
                let gap = !matches!(bare, Held::Unwanted);
                Ok(Tensor { gap, ..Tensor::of_layout(layout) })
            }
        }
    }

    fn content(&mut self, layout: &Layout, keep: Keep, bytes: &[u8], hash: u64) -> Result<(Option<Stats>, Content)> {
        let sketch = match keep {
            Keep::Elements => None,
            Keep::Summary { max_groups } => Some((layout.width(), max_groups, None)),
            Keep::SummaryByPixel => Some((layout.shape[1], keep.groups(layout), Some(layout.shape[0]))),
        };
        let reading = Reading { hash, bytes: bytes.len(), dtype: layout.dtype.clone(), sketch };
        if let Some(known) = self.seen.get(&reading) {
            return Ok(known);
        }
        let numeric = layout.dtype.is_numeric();
        let stored = match keep {
            Keep::Elements => {
                (numeric.then(|| summary::stats(layout, bytes)), Content::Elements(self.writer.store(bytes, hash)?))
            }
            Keep::Summary { max_groups } if numeric => {
                let summary = summary::summarize(layout, bytes, max_groups);
                (Some(summary.stats), self.writer.store_sketch(&summary.sketch)?)
            }
            Keep::SummaryByPixel => {
                let summary = summary::summarize_by_pixel(layout, bytes);
                (Some(summary.stats), self.writer.store_pixel_sketch(&summary.sketch, &summary.channels)?)
            }
            Keep::Summary { .. } => (None, Content::Absent),
        };
        self.seen.insert(reading, stored);
        Ok(stored)
    }
}
