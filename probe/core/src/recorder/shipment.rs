//! The tensors that one copy brings from a device's arena to the host.
//!
//! Calls are queued at once, with the places of their tensors in a shipment. The writer waits for it there.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::Shared;
use super::budget::Buffer;
use super::digest::{Digest, device_summary_bytes};
use super::snapshot::{Held, Keep, Snapshot};
use super::tape::Tape;
use crate::value::Layout;
use crate::view::View;

const POLL: Duration = Duration::from_micros(500);

/// Where a tensor lies in the arena.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    pub offset: usize,
    /// The device has put the tensor's summary there, and not its elements.
    pub is_summary: bool,
}

impl Place {
    fn range(self, layout: &Layout, keep: Keep) -> Range<usize> {
        let len = if self.is_summary { device_summary_bytes(layout, keep) } else { layout.bytes() };
        self.offset..self.offset + len
    }
}

#[derive(Default)]
pub(super) struct Shipment {
    is_sent: AtomicBool,
    is_awaited: AtomicBool,
    arrival: OnceLock<Arrival>,
}

enum Arrival {
    /// The arena's bytes from `start` on.
    Whole { bytes: Arc<Buffer>, start: usize },
    /// The queue had no room for the whole. By offset, this is what could be kept.
    Parts(FxHashMap<usize, Part>),
}

enum Part {
    Elements(Arc<Buffer>),
    Digest(Arc<Digest>),
}

impl Shipment {
    pub fn wait_for(&self, place: Place, layout: &Layout, keep: Keep, recorder: &Shared) -> Held {
        match self.wait(recorder) {
            Some(Arrival::Whole { bytes, start }) => {
                let range = Place { offset: place.offset - start, ..place }.range(layout, keep);
                match bytes.get(range.clone()) {
                    Some(summary) if place.is_summary => {
                        let room = recorder.budget.overdraw(Digest::bytes_for(layout, keep));
                        Held::Digest(Arc::new(Digest::from_device(layout, keep, summary, room)))
                    }
                    Some(_) => Held::Shared(bytes.clone(), range),
                    None => Held::Lost,
                }
            }
            Some(Arrival::Parts(parts)) => match parts.get(&place.offset) {
                Some(Part::Elements(bytes)) => Held::Shared(bytes.clone(), 0..bytes.len()),
                Some(Part::Digest(digest)) => Held::Digest(digest.clone()),
                None => Held::Lost,
            },
            None => Held::Lost,
        }
    }

    fn wait(&self, recorder: &Shared) -> Option<&Arrival> {
        if self.arrival.get().is_none() {
            self.is_awaited.store(true, Ordering::Relaxed);
            recorder.budget.set_writer_awaits_device(true);
            // Once the recording has ended, nothing more will be sent.
            while self.arrival.get().is_none() && (recorder.is_live() || self.is_sent.load(Ordering::Acquire)) {
                std::thread::sleep(POLL);
            }
            recorder.budget.set_writer_awaits_device(false);
        }
        self.arrival.get()
    }
}

/// The sender's end of a shipment. If it is dropped before it is complete, its tensors are gaps.
pub struct Delivery {
    recorder: Arc<Shared>,
    pub(super) shipment: Arc<Shipment>,
    tensors: Vec<(Layout, Keep, Place)>,
    pub(super) tapes: Vec<Arc<Tape>>,
}

impl Delivery {
    pub(super) fn new(recorder: Arc<Shared>) -> Self {
        Self { recorder, shipment: Arc::default(), tensors: Vec::new(), tapes: Vec::new() }
    }

    /// Notes a tensor that has been copied to this place.
    pub fn add(&mut self, layout: Layout, keep: Keep, place: Place) -> Snapshot {
        self.tensors.push((layout.clone(), keep, place));
        Snapshot { layout, keep, held: Held::Shipped(self.shipment.clone(), place) }
    }

    pub fn mark_as_sent(&self) {
        self.shipment.is_sent.store(true, Ordering::Release);
    }

    /// `bytes` are the arena's, from `start` on. With `on_full="block"` this waits for room in the queue.
    pub fn complete(self, bytes: &[u8], start: usize) {
        let budget = &self.recorder.budget;
        // A writer that waits for these bytes is not behind: the queue is full of what came after them.
        let is_awaited = self.shipment.is_awaited.load(Ordering::Relaxed);
        let buffer = budget.buffer(bytes.len()).or_else(|| is_awaited.then(|| budget.overdrawn_buffer(bytes.len())));
        let arrival = match buffer {
            Some(mut buffer) => {
                buffer.extend_from_slice(bytes);
                Arrival::Whole { bytes: Arc::new(buffer), start }
            }
            None => Arrival::Parts(self.parts(bytes, start)),
        };
        self.shipment.arrival.get_or_init(|| arrival);
    }

    fn parts(&self, bytes: &[u8], start: usize) -> FxHashMap<usize, Part> {
        let eager = self.tensors.iter().map(|(layout, keep, place)| (layout, *keep, *place));
        let mut parts = FxHashMap::default();
        for (layout, keep, place) in eager.chain(self.tapes.iter().flat_map(|tape| tape.tensors())) {
            let range = Place { offset: place.offset - start, ..place }.range(layout, keep);
            if !parts.contains_key(&place.offset)
                && let Some(part) = bytes.get(range).and_then(|bytes| self.part(layout, keep, place, bytes))
            {
                parts.insert(place.offset, part);
            }
        }
        parts
    }

    fn part(&self, layout: &Layout, keep: Keep, place: Place, bytes: &[u8]) -> Option<Part> {
        let budget = &self.recorder.budget;
        if place.is_summary {
            let size = Digest::bytes_for(layout, keep);
            let room = if keep == Keep::WEIGHT { budget.overdraw(size) } else { budget.lease(size)? };
            return Some(Part::Digest(Arc::new(Digest::from_device(layout, keep, bytes, room))));
        }
        let view = View::new(Layout::contiguous(layout.dtype.clone(), &layout.shape), bytes)?;
        match Snapshot::take(view, keep, budget).held {
            Held::Bytes(buffer) => Some(Part::Elements(Arc::new(buffer))),
            Held::Digest(digest) => Some(Part::Digest(digest)),
            _ => None,
        }
    }
}

impl Drop for Delivery {
    fn drop(&mut self) {
        self.shipment.arrival.get_or_init(|| Arrival::Parts(FxHashMap::default()));
    }
}
