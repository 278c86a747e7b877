//! A sketch of each channel over all pixels. In the sketch of a pixel, many channels share a bucket, so one wrong
//! channel is lost in the noise of the others. `docs/format.md` defines it.

use crate::summary::{fold_is_negated, narrow};
use crate::value::Layout;

pub const BUCKETS: usize = 8;
const STRIDE: usize = 1 + BUCKETS;

/// For each channel, its L2 norm and then the signed sums of its buckets.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ChannelSketch {
    pub values: Vec<f32>,
}

impl ChannelSketch {
    /// `layout` has its channels last.
    pub fn bytes_for(layout: &Layout) -> usize {
        layout.width().saturating_mul(4 * STRIDE)
    }

    pub fn from_bytes(bytes: &[u8]) -> Self {
        Self { values: bytes.as_chunks::<4>().0.iter().map(|value| f32::from_le_bytes(*value)).collect() }
    }

    /// The norm and the bucket sums of each channel.
    pub fn channels(&self) -> impl Iterator<Item = (f32, &[f32])> {
        self.values.chunks_exact(STRIDE).map(|values| (values[0], &values[1..]))
    }
}

/// The sums of a [`ChannelSketch`], while pixels are still to come.
pub(crate) struct ChannelSums {
    squares: Vec<f64>,
    buckets: [Vec<f64>; BUCKETS],
}

impl ChannelSums {
    pub fn new(channels: usize) -> Self {
        Self { squares: vec![0.0; channels], buckets: std::array::from_fn(|_| vec![0.0; channels]) }
    }

    /// `values` are one pixel's, from `first_channel` on.
    pub fn add(&mut self, pixel: usize, first_channel: usize, values: &[f64]) {
        let sign = if fold_is_negated(pixel / BUCKETS) { -1.0 } else { 1.0 };
        let sums = self.buckets[pixel % BUCKETS][first_channel..].iter_mut().zip(&mut self.squares[first_channel..]);
        for ((sum, squares), value) in sums.zip(values) {
            *sum += sign * value;
            *squares += value * value;
        }
    }

    pub fn finish(self) -> ChannelSketch {
        let mut values = Vec::with_capacity(self.squares.len() * STRIDE);
        for (channel, squares) in self.squares.iter().enumerate() {
            values.push(narrow(squares.sqrt()));
            values.extend(self.buckets.iter().map(|sums| narrow(sums[channel])));
        }
        ChannelSketch { values }
    }
}
