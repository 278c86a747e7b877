//! What the calling thread keeps of a tensor, before later ops overwrite it.

use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

use serde::{Deserialize, Serialize};

use super::budget::{Budget, Buffer, Lease};
use crate::format::manifest::Task;
use crate::summary::{self, ACTIVATION_GROUPS, Sketch, Summary, WEIGHT_GROUPS};
use crate::value::{Layout, content_hash};
use crate::view::View;

/// Ids, positions and indexes up to this size are kept whole under every task.
const SMALL_INTEGER_BYTES: usize = 512 << 10;
/// With the queue full, a tensor up to this size is summarised by the caller, in about 0.2 ms.
const ON_THE_SPOT_BYTES: usize = 1 << 20;

/// How much of a tensor is asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Keep {
    Elements,
    Summary { max_groups: usize },
}

impl Keep {
    pub const WEIGHT: Self = Self::Summary { max_groups: WEIGHT_GROUPS };

    pub fn for_task(task: Task, layout: &Layout) -> Self {
        let exact = layout.dtype.is_numeric() && !layout.dtype.is_float();
        // A lone number is smaller than its summary.
        if task == Task::Tensor || (exact && layout.bytes() <= SMALL_INTEGER_BYTES) || layout.elements() <= 1 {
            Self::Elements
        } else {
            Self::Summary { max_groups: ACTIVATION_GROUPS }
        }
    }

    pub fn max_groups(self) -> usize {
        match self {
            Self::Elements => ACTIVATION_GROUPS,
            Self::Summary { max_groups } => max_groups,
        }
    }
}

pub struct Snapshot {
    pub(super) layout: Layout,
    pub(super) keep: Keep,
    pub(super) held: Held,
}

pub(super) enum Held {
    Bytes(Buffer),
    InPage(Arc<Buffer>, Range<usize>),
    Digest(Box<Digest>),
    /// On its way from a device.
    Awaited(Receiver<Held>),
    Lost,
    Unwanted,
}

impl Held {
    pub fn elements(&self) -> Option<&[u8]> {
        match self {
            Self::Bytes(bytes) => Some(bytes),
            Self::InPage(page, range) => Some(&page[range.clone()]),
            _ => None,
        }
    }
}

pub(super) struct Digest {
    /// Raw types have a hash only.
    pub summary: Option<Summary>,
    pub hash: Option<u64>,
    _room: Lease,
}

fn digest_bytes(layout: &Layout, keep: Keep) -> usize {
    size_of::<Digest>() + Sketch::bytes_for(layout, layout.rows().min(keep.max_groups()))
}

impl Snapshot {
    pub(super) fn take(view: View<'_>, keep: Keep, budget: &Arc<Budget>) -> Self {
        let len = view.layout().bytes();
        // A broadcast view can stand for more bytes than the machine has.
        let is_safe = budget.could_ever_hold(len) || !view.is_broadcast();
        if let Some(mut buffer) = is_safe.then(|| budget.buffer(len)).flatten() {
            view.append_to(&mut buffer);
            return Self { layout: view.into_layout(), keep, held: Held::Bytes(buffer) };
        }
        // No writer, however quick, would ever make room for a tensor that is larger than the queue.
        let worth_it = len <= ON_THE_SPOT_BYTES || (view.is_contiguous() && !budget.could_ever_hold(len));
        match worth_it.then(|| budget.lease(digest_bytes(view.layout(), keep))).flatten() {
            Some(room) => Self::digest(view, keep, room),
            None => Self::lost(view.into_layout()),
        }
    }

    pub(super) fn of_weight(view: View<'_>, budget: &Arc<Budget>) -> Self {
        if view.is_broadcast() && !budget.could_ever_hold(view.layout().bytes()) {
            return Self::layout_only(view.into_layout());
        }
        let room = budget.overdraw(digest_bytes(view.layout(), Keep::WEIGHT));
        Self::digest(view, Keep::WEIGHT, room)
    }

    fn digest(view: View<'_>, keep: Keep, room: Lease) -> Self {
        let (bytes, layout) = (view.row_major(), view.into_layout());
        let summary = layout.dtype.is_numeric().then(|| summary::summarize(&layout, &bytes, keep.max_groups()));
        let digest = Digest { summary, hash: Some(content_hash(&bytes)), _room: room };
        Self { layout, keep, held: Held::Digest(Box::new(digest)) }
    }

    /// A tensor that could not be read. It counts as a gap.
    pub fn lost(layout: Layout) -> Self {
        Self { layout, keep: Keep::Elements, held: Held::Lost }
    }

    /// A tensor of which only the layout is wanted, such as a weight that an operator reads.
    pub fn layout_only(layout: Layout) -> Self {
        Self { layout, keep: Keep::Elements, held: Held::Unwanted }
    }

    /// Waits for what a device is to deliver.
    pub(super) fn settle(&mut self) {
        if let Held::Awaited(receiver) = &self.held {
            self.held = receiver.recv().unwrap_or(Held::Lost);
        }
    }

    /// Holds room for what a device will deliver: its elements, or a summary that it has reduced them to.
    pub(super) fn awaited(layout: Layout, keep: Keep, reduced: bool, budget: &Arc<Budget>) -> (Self, Option<Delivery>) {
        let room = match (reduced, keep) {
            (true, Keep::WEIGHT) => Some(Room::Summary(budget.overdraw(digest_bytes(&layout, keep)))),
            (true, _) => budget.lease(digest_bytes(&layout, keep)).map(Room::Summary),
            (false, _) => budget.buffer(layout.bytes()).map(Room::Elements),
        };
        let Some(room) = room else { return (Self::lost(layout), None) };
        let (sender, receiver) = sync_channel(1);
        let delivery = Delivery { layout: layout.clone(), max_groups: keep.max_groups(), room, sender };
        (Self { layout, keep, held: Held::Awaited(receiver) }, Some(delivery))
    }
}

enum Room {
    Elements(Buffer),
    Summary(Lease),
}

/// The writer waits for this. Dropping it, or delivering the wrong thing, leaves a gap.
pub struct Delivery {
    layout: Layout,
    max_groups: usize,
    room: Room,
    sender: SyncSender<Held>,
}

impl Delivery {
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    pub fn groups(&self) -> usize {
        self.layout.rows().min(self.max_groups)
    }

    pub fn elements(self, bytes: &[u8]) {
        if let Room::Elements(mut buffer) = self.room
            && bytes.len() == self.layout.bytes()
        {
            buffer.extend_from_slice(bytes);
            // A writer that has stopped has said so already.
            let _ = self.sender.send(Held::Bytes(buffer));
        }
    }

    pub fn summary(self, summary: Summary) {
        let fits = 4 * summary.sketch.values.len() == Sketch::bytes_for(&self.layout, self.groups());
        if let (Room::Summary(room), true) = (self.room, fits) {
            let _ =
                self.sender.send(Held::Digest(Box::new(Digest { summary: Some(summary), hash: None, _room: room })));
        }
    }
}
