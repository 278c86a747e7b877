//! A tensor's summary and hash, made in place of a copy of it.

use std::hash::Hasher;
use std::sync::Arc;

use twox_hash::XxHash3_64;

use super::budget::Lease;
use super::snapshot::{Held, Keep, Snapshot};
use crate::channels::ChannelSketch;
use crate::summary::{GroupedSummary, Sketch, Summarizer, Tally};
use crate::value::Layout;
use crate::view::View;

/// A tensor that is not contiguous is brought into row-major order this much at a time.
const RUN_BYTES: usize = 1 << 20;
/// A device sends these for each group of rows before its sketch: the counts of NaN, of infinity, of minus infinity,
/// of mask entries with minus infinity among them, and of zeros; the minimum and the maximum; the value of the lowest
/// bit that is set in any other element, as a float32; and the sum.
const DEVICE_FIGURES: usize = 9;

pub(super) struct Digest {
    /// Raw types have a hash only.
    pub summary: Option<GroupedSummary>,
    pub hash: Option<u64>,
    pub _room: Lease,
}

/// The size of the summary that a device makes of a tensor.
pub fn device_summary_bytes(layout: &Layout, keep: Keep) -> usize {
    4 * keep.groups(layout) * (DEVICE_FIGURES + 1 + Sketch::buckets_for(&keep.summarized(layout)))
}

impl Digest {
    pub fn bytes_for(layout: &Layout, keep: Keep) -> usize {
        let groups = keep.groups(layout);
        let layout = keep.summarized(layout);
        let channels = if keep == Keep::SummaryByPixel { ChannelSketch::bytes_for(&layout) } else { 0 };
        size_of::<Self>() + groups * size_of::<Tally>() + Sketch::bytes_for(&layout, groups) + channels
    }

    /// `bytes` are float32, as many as [`device_summary_bytes`] says.
    pub fn from_device(layout: &Layout, keep: Keep, bytes: &[u8], room: Lease) -> Self {
        let (groups, layout) = (keep.groups(layout), &*keep.summarized(layout));
        let numbers = Sketch::from_bytes(layout, bytes);
        let sketch = Sketch { values: Vec::new(), ..numbers };
        let mut summary = GroupedSummary { tallies: Vec::new(), sketch, channels: ChannelSketch::default() };
        for (group, entry) in numbers.values.chunks_exact(DEVICE_FIGURES + 1 + numbers.buckets).enumerate() {
            let [nan, pos_inf, neg_inf, masked, zeros, min, max, lowest_bit, sum, norm] =
                std::array::from_fn(|at| f64::from(entry[at]));
            let elements = (layout.rows() - group).div_ceil(groups) * layout.width();
            let ordinary = elements as f64 - nan - pos_inf - masked;
            summary.tallies.push(Tally {
                min,
                max,
                sum,
                squares: norm * norm,
                set_bits: (lowest_bit as u64) << (f64::MANTISSA_DIGITS - f32::MANTISSA_DIGITS),
                // The device has rounded a wider type to float32, so its bits say nothing.
                nonzero: if layout.dtype.size() > size_of::<f32>() { 0 } else { (ordinary - zeros) as u64 },
                ordinary: ordinary as u64,
                nan: nan as u64,
                pos_inf: pos_inf as u64,
                neg_inf: neg_inf as u64,
                lowest: (masked - neg_inf) as u64,
            });
            summary.sketch.values.extend(&entry[DEVICE_FIGURES..]);
        }
        Self { summary: Some(summary), hash: None, _room: room }
    }
}

/// Takes a tensor's rows in their order, a few at a time.
pub struct Digester {
    layout: Layout,
    keep: Keep,
    summarizer: Option<Summarizer>,
    hasher: XxHash3_64,
    bytes_seen: usize,
    room: Lease,
}

impl Digester {
    pub(super) fn new(layout: Layout, keep: Keep, room: Lease) -> Self {
        let summarizer = layout.dtype.is_numeric().then(|| match keep {
            Keep::SummaryByPixel => Summarizer::of_pixels(&layout.channels_last()),
            _ => Summarizer::new(&layout, keep.groups(&layout)),
        });
        Self { layout, keep, summarizer, hasher: XxHash3_64::new(), bytes_seen: 0, room }
    }

    pub fn add_rows(&mut self, bytes: &[u8]) {
        self.hasher.write(bytes);
        self.bytes_seen += bytes.len();
        if let Some(summarizer) = &mut self.summarizer {
            summarizer.add_rows(bytes);
        }
    }

    /// Of a tensor whose rows have not all been given, only the layout is kept.
    pub fn finish(self) -> Snapshot {
        if self.bytes_seen != self.layout.bytes() {
            return Snapshot::layout_only(self.layout);
        }
        let summary = self.summarizer.map(Summarizer::finish);
        let digest = Digest { summary, hash: Some(self.hasher.finish()), _room: self.room };
        Snapshot { layout: self.layout, keep: self.keep, held: Held::Digest(Arc::new(digest)) }
    }

    pub(super) fn of_whole(mut self, view: &View<'_>) -> Snapshot {
        // The hash is of the elements in their own order, and the summary may read them in another.
        let mut by_pixel = self.summarizer.take_if(|_| self.keep == Keep::SummaryByPixel);
        view.for_each_run(RUN_BYTES, &mut |rows| self.add_rows(rows));
        if let Some(summarizer) = &mut by_pixel {
            view.channels_last().for_each_run(RUN_BYTES, &mut |rows| summarizer.add_rows(rows));
            self.summarizer = by_pixel;
        }
        self.finish()
    }
}
