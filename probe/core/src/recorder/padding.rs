//! Cuts off the rows that pad a batch to the size of a graph. They may hold anything, so they are never written.

use std::hash::BuildHasher;
use std::sync::Arc;

use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use super::budget::Budget;
use super::digest::Digest;
use super::snapshot::{Held, Keep, Snapshot};
use crate::format::record::{CallKind, StepRecord};
use crate::value::{Layout, Name, Slot, Value};
use crate::view::View;

/// Programs whose sizes never repeat must not grow the memory of sizes for ever.
const MOST_REMEMBERED: usize = 1 << 20;

/// What the engine has said about a forward pass.
#[derive(Clone, Copy, Debug)]
pub struct Batch {
    pub step: u64,
    /// The rows that the model was given. The first `tokens` of them belong to requests.
    pub rows: usize,
    pub tokens: usize,
    pub requests: usize,
}

#[derive(Default)]
pub(super) struct Trimmer {
    batch: Option<Batch>,
    open: FxHashMap<u64, Name>,
    notes: FxHashSet<u64>,
    /// Hashes of the slots and shapes that have been seen in a batch whose size they do not have. Such a shape, as of
    /// a count for each expert, fits another batch's size only by chance.
    unrelated: FxHashSet<u64>,
}

impl Trimmer {
    pub fn begin(&mut self, batch: Batch) {
        self.batch = Some(batch);
    }

    pub fn trim(&mut self, step: u64, record: &mut StepRecord<Snapshot>, budget: &Arc<Budget>) {
        let Some(batch) = self.batch else { return };
        let (op, slots) = match record {
            // A note's rows are pages or requests, whatever their number.
            StepRecord::Enter { call, site, .. } if site.kind == CallKind::Note => {
                self.notes.insert(*call);
                return;
            }
            StepRecord::Exit { call, .. } if self.notes.remove(call) => return,
            StepRecord::Enter { call, site, inputs, .. } => {
                self.open.insert(*call, site.name.clone());
                (site.name.clone(), inputs)
            }
            StepRecord::Exit { call, outputs, .. } => (self.open.remove(call).unwrap_or_default(), outputs),
            _ => return,
        };
        if batch.step != step {
            return;
        }
        for Slot { name, value } in slots {
            let Value::Tensor(snapshot) = value else { continue };
            let shape = &snapshot.layout.shape;
            let key = FxBuildHasher.hash_one((&op, &name, shape));
            match token_axis(&snapshot.layout, batch.rows) {
                Some(axis) if batch.tokens < batch.rows && !self.unrelated.contains(&key) => {
                    cut(snapshot, axis, batch.tokens, budget);
                }
                None if shape.first() != Some(&batch.requests) && self.unrelated.len() < MOST_REMEMBERED => {
                    self.unrelated.insert(key);
                }
                _ => {}
            }
        }
    }
}

/// Knows `[rows, …]`, `[1, rows, …]`, and `[3, rows]` for positions in several dimensions.
fn token_axis(layout: &Layout, rows: usize) -> Option<usize> {
    match layout.shape[..] {
        [first, ..] if first == rows => Some(0),
        [1, second, ..] if second == rows => Some(1),
        [_, second] if second == rows && layout.dtype.is_integer() => Some(1),
        _ => None,
    }
}

fn cut(snapshot: &mut Snapshot, axis: usize, tokens: usize, budget: &Arc<Budget>) {
    let mut kept = Layout::contiguous(snapshot.layout.dtype.clone(), &snapshot.layout.shape);
    kept.shape[axis] = tokens;
    let is_prefix = kept.shape[..axis].iter().all(|&size| size == 1);
    match &mut snapshot.held {
        Held::Bytes(bytes) if is_prefix => bytes.truncate(kept.bytes()),
        Held::Shared(_, range) if is_prefix => range.end = range.start + kept.bytes(),
        Held::Digest(_) if snapshot.keep == Keep::SummaryByPixel => snapshot.held = Held::Lost,
        Held::Digest(digest) => snapshot.held = cut_digest(digest, &snapshot.layout, &kept, budget),
        held => {
            if let Some(view) = held.elements().and_then(|bytes| View::new(kept.clone(), bytes)) {
                let mut bytes = budget.overdrawn_buffer(kept.bytes());
                view.append_to(&mut bytes);
                *held = Held::Bytes(bytes);
            }
        }
    }
    snapshot.layout.shape = kept.shape;
}

/// Rows can only be taken out of a summary in which each has a group of its own.
fn cut_digest(digest: &Digest, whole: &Layout, kept: &Layout, budget: &Arc<Budget>) -> Held {
    match &digest.summary {
        Some(summary) if summary.tallies.len() == whole.rows() && kept.width() == whole.width() => {
            let mut summary = summary.clone();
            summary.truncate(kept.rows());
            let room = budget.overdraw(summary.sketch.as_bytes().len());
            Held::Digest(Arc::new(Digest { summary: Some(summary), hash: None, _room: room }))
        }
        _ => Held::Lost,
    }
}
