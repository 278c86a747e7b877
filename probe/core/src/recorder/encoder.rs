//! Turns snapshots into stored tensors: the hashing, summarising and I/O that callers are spared.

use rustc_hash::FxBuildHasher;
use std::hash::BuildHasher;

use super::snapshot::{Held, Keep, Snapshot};
use super::thinner::{OfRecord, Thinner, Thinning};
use crate::dtype::Dtype;
use crate::error::Result;
use crate::format::record::{RunRecord, StepRecord, Weight};
use crate::format::sink::Sink;
use crate::format::writer::Recent;
use crate::logits;
use crate::summary::{self, GroupedSummary};
use crate::thinned;
use crate::value::{Content, Layout, Slot, Stats, Tensor, content_hash};

/// Equal bytes have equal summaries if they are read as the same type, in rows of the same length.
#[derive(PartialEq, Eq, Hash)]
struct Reading {
    hash: u64,
    bytes: usize,
    dtype: Dtype,
    /// The length of a row and the number of groups; and the number of samples, if the channels are moved.
    sketch: Option<(usize, usize, Option<usize>)>,
    /// Of a thinned tensor: a hash of how it is thinned, of the length of a row, and of which rows are whole.
    thinning: Option<u64>,
}

pub(super) struct Encoder<S> {
    pub writer: S,
    pub thinner: Thinner,
    seen: Recent<Reading, (Option<Stats>, Content)>,
    /// The rows of the largest embedding so far.
    vocabulary: u64,
}

impl<S: Sink> Encoder<S> {
    pub fn new(writer: S) -> Self {
        Self { writer, thinner: Thinner::default(), seen: Recent::default(), vocabulary: 0 }
    }

    /// For a sink that has let go of its payloads.
    pub fn forget_what_is_stored(&mut self) {
        self.seen = Recent::default();
    }

    pub fn step_record(&mut self, step: u64, record: StepRecord<Snapshot>) -> Result<()> {
        let thinning = self.thinner.meet(&record);
        let record = match record {
            StepRecord::Enter { call, parent, thread, site, inputs } => {
                StepRecord::Enter { call, parent, thread, site, inputs: self.inputs(inputs, thinning)? }
            }
            StepRecord::Exit { call, outcome, outputs, dropped } => {
                StepRecord::Exit { call, outcome, outputs: self.results(outputs, thinning.first)?, dropped }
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
                RunRecord::Weight(Weight { module, name, buffer, tensor: self.tensor(&tensor, Thinning::None)? })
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

    fn inputs(&mut self, slots: Vec<Slot<Snapshot>>, thinning: OfRecord) -> Result<Vec<Slot>> {
        let mut floats = 0;
        let mut store = |snapshot: Snapshot| {
            floats += usize::from(snapshot.layout.dtype.is_float());
            self.tensor(&snapshot, if floats <= 1 { thinning.first } else { thinning.others })
        };
        slots.into_iter().map(|Slot { name, value }| Ok(Slot { name, value: value.try_map(&mut store)? })).collect()
    }

    fn results(&mut self, slots: Vec<Slot<Snapshot>>, thinning: Thinning) -> Result<Vec<Slot>> {
        let mut stored = Vec::with_capacity(slots.len());
        for Slot { name, value } in slots {
            let mut likeliest = None;
            let value = value.try_map(|snapshot| {
                let tensor = self.tensor(&snapshot, thinning)?;
                if !tensor.content.has_elements() {
                    likeliest = self.likeliest(name.as_str(), &snapshot)?;
                }
                Ok(tensor)
            })?;
            stored.push(Slot { name, value });
            stored.extend(likeliest);
        }
        Ok(stored)
    }

    /// `None` unless these are logits.
    fn likeliest(&mut self, slot: &str, Snapshot { layout, held, .. }: &Snapshot) -> Result<Option<Slot>> {
        let bytes = if logits::are_logits(slot, layout, self.vocabulary) { held.elements() } else { None };
        bytes.map(|bytes| self.writer.store_likeliest(slot, layout, &logits::likeliest(layout, bytes))).transpose()
    }

    fn tensor(&mut self, snapshot: &Snapshot, thinning: Thinning) -> Result<Tensor> {
        let (layout, keep, held) = (snapshot.layout.clone(), snapshot.keep, &snapshot.held);
        if let Some(bytes) = held.elements() {
            let hash = content_hash(bytes);
            let (stats, content) = self.content(&layout, keep, bytes, hash, thinning)?;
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

    fn content(
        &mut self,
        layout: &Layout,
        keep: Keep,
        bytes: &[u8],
        hash: u64,
        thinning: Thinning,
    ) -> Result<(Option<Stats>, Content)> {
        let sketch = match keep {
            Keep::Elements => None,
            Keep::Summary { max_groups } => Some((layout.width(), max_groups, None)),
            Keep::SummaryByPixel => Some((layout.shape[1], keep.groups(layout), Some(layout.shape[0]))),
        };
        let mut reading = Reading { hash, bytes: bytes.len(), dtype: layout.dtype.clone(), sketch, thinning: None };
        if let Some(known) = self.seen.get(&reading) {
            return Ok(known);
        }
        let whole_rows =
            if thinning != Thinning::None && keep == Keep::Elements { self.thinner.whole_rows(layout) } else { None };
        reading.thinning = whole_rows.as_ref().map(|rows| FxBuildHasher.hash_one((thinning, layout.width(), rows)));
        if let Some(known) = whole_rows.as_ref().and_then(|_| self.seen.get(&reading)) {
            return Ok(known);
        }
        let numeric = layout.dtype.is_numeric();
        let stored = match keep {
            Keep::Elements => {
                let stats = numeric.then(|| summary::stats(layout, bytes));
                match whole_rows {
                    Some(rows) if stats.is_some_and(thinned::can_be_sketched) => {
                        let stored = thinned::encode(layout, bytes, &rows, thinning == Thinning::SketchAndRoughCopy);
                        let blob = self.writer.store(&stored, content_hash(&stored))?;
                        (stats, Content::Thinned { whole_rows: rows.len(), blob })
                    }
                    _ => (stats, Content::Elements(self.writer.store(bytes, hash)?)),
                }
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
