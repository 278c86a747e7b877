//! Estimates the distance between two tensors from their sketches.

use probe_core::summary::Sketch;
use probe_core::value::{Layout, Stats};

use super::metrics::{Basis, Metrics, RowSums, SHORTEST_ROW};
use crate::align::padding::RowMask;

/// Both sketches have the same groups and buckets.
pub fn measure(sketches: [&Sketch; 2], stats: [Stats; 2], layout: &Layout, mask: Option<RowMask<'_>>) -> Metrics {
    let [target, golden] = sketches;
    // Folded rows cannot be told apart again.
    let mask = mask.filter(|_| golden.groups() == layout.rows());
    let kept: Vec<usize> = (0..golden.groups()).filter(|&row| !mask.is_some_and(|mask| mask[row])).collect();
    let sums_of = |groups: &[usize]| {
        let mut sums = RowSums { row: groups[0], ..RowSums::default() };
        for &group in groups {
            let ((t_norm, t), (g_norm, g)) = (target.group(group), golden.group(group));
            let apart: f64 = t.iter().zip(g).map(|(&t, &g)| (f64::from(t) - f64::from(g)).powi(2)).sum();
            // Two vectors are at least as far apart as their norms, whatever the sketch happened to cancel.
            sums.difference += apart.max((f64::from(t_norm) - f64::from(g_norm)).powi(2));
            sums.target += f64::from(t_norm).powi(2);
            sums.golden += f64::from(g_norm).powi(2);
        }
        if sums.golden > 0.0 {
            sums.gain = (sums.target - sums.golden - sums.difference) / (2.0 * sums.golden);
        }
        sums
    };
    let rows: Vec<RowSums> = kept.chunks(SHORTEST_ROW.div_ceil(golden.buckets.max(1))).map(sums_of).collect();
    let [t, g] = stats;
    let counts = [t.nan.abs_diff(g.nan), t.pos_inf.abs_diff(g.pos_inf), t.masked().abs_diff(g.masked())];
    let mut special_mismatches = counts.into_iter().fold(0, u64::saturating_add);
    // NaNs that fill the padding rows, as a fully masked softmax gives, leave those rows with a norm of zero.
    if let Some(mask) = mask {
        let emptied = |sketch: &Sketch| (0..sketch.groups()).filter(|&r| mask[r] && sketch.group(r).0 == 0.0).count();
        let in_padding = |sketch: &Sketch, stats: Stats| stats.nan == (emptied(sketch) * layout.width()) as u64;
        if [(target, t), (golden, g)].iter().all(|&(sketch, stats)| stats.nan == 0 || in_padding(sketch, stats)) {
            special_mismatches -= counts[0];
        }
    }
    let mut metrics = Metrics::from_rows(Basis::Sketch, &rows, layout.elements());
    (metrics.non_finite, metrics.special_mismatches) = (stats.map(|stats| stats.non_finite()), special_mismatches);
    if golden.buckets >= SHORTEST_ROW {
        let [differences, sizes] = by_bucket(sketches, &kept);
        metrics.find_worst_channel(&differences, &sizes);
    }
    metrics
}

/// Each bucket's squared differences and size, with each row scaled to one. A bucket stands in for a channel.
fn by_bucket([target, golden]: [&Sketch; 2], groups: &[usize]) -> [Vec<f64>; 2] {
    let (mut differences, mut sizes) = (vec![0.0; golden.buckets], vec![0.0; golden.buckets]);
    for &group in groups {
        let ((_, t), (norm, g)) = (target.group(group), golden.group(group));
        for bucket in (0..golden.buckets).filter(|_| norm.is_normal()) {
            differences[bucket] += ((f64::from(t[bucket]) - f64::from(g[bucket])) / f64::from(norm)).powi(2);
            sizes[bucket] += f64::from(g[bucket] / norm).powi(2);
        }
    }
    [differences, sizes]
}
