//! What the calling thread keeps of a tensor, before later ops overwrite it.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::budget::{Budget, Buffer, Lease};
use super::digest::{Digest, Digester};
use super::shipment::{Place, Shipment};
use crate::format::manifest::Task;
use crate::pixels::LayerWidths;
use crate::summary::{ACTIVATION_GROUPS, BUCKETS, WEIGHT_GROUPS};
use crate::value::Layout;
use crate::view::View;

/// Ids, positions and indexes up to this size are kept whole under every task.
const SMALL_INTEGER_BYTES: usize = 512 << 10;
/// A picture with so few channels is smaller than its sketch, so it is kept whole, up to about a hundred photos.
const MOST_COLOURS: usize = 4;
const MOST_ELEMENTS_OF_A_PICTURE: usize = 16 << 20;
/// A few pooled rows are too few for sketches to show a gain, and are far smaller than the sketches before them.
const MOST_POOLED_ELEMENTS: usize = 64 << 10;

/// How much of a tensor is asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Keep {
    Elements,
    Summary {
        max_groups: usize,
    },
    /// A summary whose rows are the channels of one pixel or frame.
    SummaryByPixel,
}

impl Keep {
    pub const WEIGHT: Self = Self::Summary { max_groups: WEIGHT_GROUPS };

    pub fn for_task(task: Task, layout: &Layout) -> Self {
        // A lone number or a short list, such as a batch's timesteps, is smaller than its summary.
        let is_short = layout.elements() <= if layout.shape.len() == 1 { BUCKETS } else { 1 };
        if task == Task::Tensor || Self::holds_ids(layout) || is_short {
            Self::Elements
        } else {
            Self::Summary { max_groups: ACTIVATION_GROUPS }
        }
    }

    /// In the place of a plain summary, for a model with these layers.
    pub fn among_layers(self, widths: &LayerWidths, layout: &Layout) -> Self {
        if self == Self::Elements || (widths.is_pooled(layout) && layout.elements() <= MOST_POOLED_ELEMENTS) {
            return Self::Elements;
        } else if !widths.has_channels_first(layout) {
            return self;
        }
        let is_whole = layout.shape[1] <= MOST_COLOURS && layout.elements() <= MOST_ELEMENTS_OF_A_PICTURE;
        if is_whole { Self::Elements } else { Self::SummaryByPixel }
    }

    /// Whether a tensor may hold ids, positions or indexes, for which a summary is no substitute.
    pub fn holds_ids(layout: &Layout) -> bool {
        layout.dtype.is_numeric() && !layout.dtype.is_float() && layout.bytes() <= SMALL_INTEGER_BYTES
    }

    pub fn groups(self, layout: &Layout) -> usize {
        match self {
            Self::Elements => layout.rows().min(ACTIVATION_GROUPS),
            Self::Summary { max_groups } => layout.rows().min(max_groups),
            Self::SummaryByPixel => layout.channels_last().rows().min(ACTIVATION_GROUPS),
        }
    }

    /// The layout whose last dimension is a row of the summary.
    pub fn summarized(self, layout: &Layout) -> Cow<'_, Layout> {
        if self == Self::SummaryByPixel { Cow::Owned(layout.channels_last()) } else { Cow::Borrowed(layout) }
    }
}

pub struct Snapshot {
    pub(super) layout: Layout,
    pub(super) keep: Keep,
    pub(super) held: Held,
}

pub(super) enum Held {
    Bytes(Buffer),
    /// A part of a page or of a shipment.
    Shared(Arc<Buffer>, Range<usize>),
    Digest(Arc<Digest>),
    /// On its way from a device.
    Shipped(Arc<Shipment>, Place),
    /// Each replay of a graph will leave it at this place of the arena.
    Captured(Place),
    Lost,
    Unwanted,
}

impl Held {
    pub fn elements(&self) -> Option<&[u8]> {
        match self {
            Self::Bytes(bytes) => Some(bytes),
            Self::Shared(bytes, range) => Some(&bytes[range.clone()]),
            _ => None,
        }
    }
}

/// Room in the queue for one tensor. Getting it may wait; filling it never does, so the tensor's memory is only
/// borrowed for as long as the copy takes.
pub struct Room {
    keep: Keep,
    space: Space,
}

enum Space {
    Elements(Buffer),
    Digest(Lease),
    Nothing,
}

impl Room {
    pub(super) fn reserve(layout: &Layout, keep: Keep, budget: &Arc<Budget>) -> Self {
        // A broadcast view can stand for more bytes than the machine has.
        let is_broadcast = crate::view::span(layout).is_some_and(|span| span < layout.bytes());
        if is_broadcast && !budget.could_ever_hold(layout.bytes()) {
            return Self::nothing(keep);
        }
        let space = if keep == Keep::WEIGHT && layout.bytes() <= Digest::bytes_for(layout, keep) {
            // A copy takes no more room than the summary here, and leaves the work to the writer.
            Space::Elements(budget.overdrawn_buffer(layout.bytes()))
        } else if keep == Keep::WEIGHT {
            // A model's weights would not fit in any queue, and their summaries are small.
            Space::Digest(budget.overdraw(Digest::bytes_for(layout, keep)))
        } else if let Some(buffer) = budget.buffer(layout.bytes()) {
            Space::Elements(buffer)
        } else {
            budget.lease(Digest::bytes_for(layout, keep)).map_or(Space::Nothing, Space::Digest)
        };
        Self { keep, space }
    }

    pub(super) fn nothing(keep: Keep) -> Self {
        Self { keep, space: Space::Nothing }
    }

    pub fn fill(self, view: View<'_>) -> Snapshot {
        let held = match self.space {
            Space::Elements(mut buffer) => {
                view.append_to(&mut buffer);
                Held::Bytes(buffer)
            }
            Space::Digest(room) => return Digester::new(view.layout().clone(), self.keep, room).of_whole(&view),
            Space::Nothing if self.keep == Keep::WEIGHT => Held::Unwanted,
            Space::Nothing => Held::Lost,
        };
        Snapshot { layout: view.into_layout(), keep: self.keep, held }
    }
}

impl Snapshot {
    pub(super) fn take(view: View<'_>, keep: Keep, budget: &Arc<Budget>) -> Self {
        Room::reserve(view.layout(), keep, budget).fill(view)
    }

    /// A tensor that could not be read. It counts as a gap.
    pub fn lost(layout: Layout) -> Self {
        Self { layout, keep: Keep::Elements, held: Held::Lost }
    }

    /// A tensor of which only the layout is wanted, such as a weight that an operator reads.
    pub fn layout_only(layout: Layout) -> Self {
        Self { layout, keep: Keep::Elements, held: Held::Unwanted }
    }

    /// A tensor that the graph which is being captured copies to this place of the arena.
    pub fn captured(layout: Layout, keep: Keep, place: Place) -> Self {
        Self { layout, keep, held: Held::Captured(place) }
    }

    /// Waits for what a device is to deliver.
    pub(super) fn settle(&mut self, recorder: &super::Shared) {
        if let Held::Shipped(shipment, place) = &self.held {
            self.held = shipment.wait_for(*place, &self.layout, self.keep, recorder);
        }
    }
}
