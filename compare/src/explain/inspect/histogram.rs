//! How each side's ordinary elements spread, over bins that the sides share.

use probe_core::summary;
use serde::Serialize;

use super::{LONGEST_RUN, Loaded};

const BINS: usize = 64;

#[derive(Clone, Debug, Serialize)]
pub struct Histogram {
    pub low: f64,
    pub high: f64,
    /// For each side, the count in each bin.
    pub counts: Vec<Vec<u64>>,
}

/// `None` where all elements are the same, or none is ordinary.
pub(super) fn of(sides: &[Loaded<'_>]) -> Option<Histogram> {
    let stats: Vec<_> = sides.iter().map(|side| summary::stats(side.layout, &side.bytes)).collect();
    let low = stats.iter().map(|stats| stats.min).reduce(f64::min)?;
    let high = stats.iter().map(|stats| stats.max).reduce(f64::max)?;
    let count = |side: &Loaded<'_>| {
        let (mut counts, mut run, elements) = (vec![0; BINS], Vec::new(), side.layout.elements());
        for start in (0..elements).step_by(LONGEST_RUN) {
            side.decode(start, LONGEST_RUN.min(elements - start), &mut run);
            for value in run.iter().filter(|value| (low..=high).contains(value)) {
                counts[(((value - low) / (high - low) * BINS as f64) as usize).min(BINS - 1)] += 1;
            }
        }
        counts
    };
    (high - low).is_normal().then(|| Histogram { low, high, counts: sides.iter().map(count).collect() })
}
