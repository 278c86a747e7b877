//! Estimates the distance between two tensors from their sketches. A bucket stands in for a channel.

use probe_core::channels::ChannelSketch;
use probe_core::summary::Sketch;
use probe_core::value::{Layout, Stats};

use super::metrics::{Basis, Metrics, Tile, relative};
use super::rows::RowSums;
use super::sums::{WIDEST_LANES, Weighted, weighted};
use crate::base::tuning::{BUCKETS_IN_A_TILE, LARGEST_BUCKET, SHORTEST_ROW, SMALLEST_ROW};
use crate::base::{Both, median};

/// Both sketches have the same groups and buckets. Each of the sums is over `at_once` groups.
pub fn measure(
    sketches: Both<&Sketch>,
    stats: Both<Stats>,
    layout: &Layout,
    padding: Option<&[bool]>,
    at_once: usize,
) -> (Metrics, Vec<RowSums>) {
    let golden = sketches.golden;
    // Folded rows cannot be told apart again.
    let padding = padding.filter(|_| golden.groups() == layout.rows());
    let kept: Vec<usize> = (0..golden.groups()).filter(|&row| !padding.is_some_and(|padding| padding[row])).collect();
    let rows: Vec<RowSums> = kept.chunks(at_once).map(|groups| sums_of(sketches, groups, layout)).collect();
    let Both { target: t, golden: g } = stats;
    let mut nans = stats.map(|stats| stats.nan);
    let mut non_finite_in_padding = Both::default();
    // NaNs that fill the padding rows, as a fully masked softmax gives, leave those rows with a norm of zero.
    if let Some(padding) = padding {
        let emptied =
            |sketch: &Sketch| (0..sketch.groups()).filter(|&r| padding[r] && sketch.group(r).0 == 0.0).count();
        non_finite_in_padding =
            Both::from_fn(|run| nans[run] > 0 && nans[run] <= (emptied(sketches[run]) * layout.width()) as u64);
        nans = Both::from_fn(|run| if non_finite_in_padding[run] { 0 } else { nans[run] });
    }
    let counts = [nans.target.abs_diff(nans.golden), t.pos_inf.abs_diff(g.pos_inf), t.masked().abs_diff(g.masked())];
    let mut metrics = Metrics {
        non_finite: Both::from_fn(|run| Stats { nan: nans[run], ..stats[run] }.non_finite()),
        special_mismatches: counts.into_iter().fold(0, u64::saturating_add),
        non_finite_in_padding,
        channels_in_a_bucket: (layout.width() / golden.buckets.max(1)) as u32,
        ..Metrics::from_rows(Basis::Sketch, &rows, layout.width())
    };
    if golden.buckets >= SHORTEST_ROW {
        let (differences, sizes) = by_bucket(sketches, &kept);
        metrics.find_worst_channel(&differences, &sizes);
        if metrics.channels_in_a_bucket > 1 {
            metrics.worst_tile = Some(worst_tile(&differences, &sizes));
        }
        let largest = sizes.iter().copied().fold(0.0, f64::max) / sizes.iter().sum::<f64>();
        metrics.concentration = if largest > LARGEST_BUCKET { largest as f32 } else { 0.0 };
    }
    (metrics, rows)
}

/// Takes each bucket's squared differences and squared golden values.
fn worst_tile(differences: &[f64], sizes: &[f64]) -> Tile {
    let mean = |sizes: &[f64]| sizes.iter().sum::<f64>() / sizes.len() as f64;
    let average = mean(sizes);
    let error = |(differences, sizes): (&[f64], &[f64])| {
        let size = mean(sizes).max(average);
        median(differences.iter().map(|&difference| relative(difference, size) as f32))
    };
    let tiles = differences.chunks(BUCKETS_IN_A_TILE).zip(sizes.chunks(BUCKETS_IN_A_TILE));
    Tile { error: tiles.map(error).fold(0.0, f32::max), error_of_all: error((differences, sizes)) }
}

/// Finds the worst channel where both runs have sketched each channel by itself.
pub fn measure_channels(metrics: &mut Metrics, Both { target, golden }: Both<&ChannelSketch>) {
    if golden.values.is_empty() || target.values.len() != golden.values.len() {
        return;
    }
    let of_channel =
        |((t_norm, t), (g_norm, g))| (squared_distance((t_norm, t), (g_norm, g)), f64::from(g_norm).powi(2));
    let (differences, sizes): (Vec<f64>, Vec<f64>) = target.channels().zip(golden.channels()).map(of_channel).unzip();
    metrics.find_worst_channel(&differences, &sizes);
}

/// Takes the norm and the buckets of two vectors.
fn squared_distance((t_norm, t): (f32, &[f32]), (g_norm, g): (f32, &[f32])) -> f64 {
    let apart: f64 = t.iter().zip(g).map(|(&t, &g)| (f64::from(t) - f64::from(g)).powi(2)).sum();
    // Two vectors are at least as far apart as their norms, whatever the sketch happened to cancel.
    apart.max((f64::from(t_norm) - f64::from(g_norm)).powi(2))
}

fn sums_of(sketches: Both<&Sketch>, groups: &[usize], layout: &Layout) -> RowSums {
    let elements = groups.len() * layout.elements() / sketches.golden.groups();
    let mut sums = RowSums { start: groups[0] * layout.width(), elements, ..RowSums::default() };
    let mut buckets = Both::<Vec<f64>>::default();
    for &group in groups {
        let Both { target: (t_norm, t), golden: (g_norm, g) } = sketches.map(|sketch| sketch.group(group));
        sums.difference += squared_distance((t_norm, t), (g_norm, g));
        sums.target += f64::from(t_norm).powi(2);
        sums.golden += f64::from(g_norm).powi(2);
        buckets.target.extend(t.iter().map(|&sum| f64::from(sum)));
        buckets.golden.extend(g.iter().map(|&sum| f64::from(sum)));
    }
    RowSums { weighted: weighted_sums(buckets), ..sums }
}

/// For a row of which nothing is known but its buckets.
pub(super) fn sums_of_buckets(buckets: Both<&[f32]>) -> RowSums {
    let buckets = buckets.map(|sums| sums.iter().copied().map(f64::from).collect::<Vec<_>>());
    let Both { target, golden } = buckets.as_ref().map(|sums| sums.iter().map(|sum| sum * sum).sum());
    let difference = buckets.target.iter().zip(&buckets.golden).map(|(t, g)| (t - g).powi(2)).sum();
    RowSums { difference, target, golden, weighted: weighted_sums(buckets), ..RowSums::default() }
}

fn weighted_sums(buckets: Both<Vec<f64>>) -> Weighted {
    let count = buckets.golden.len();
    let magnitude: f64 = buckets.target.iter().chain(&buckets.golden).map(|sum| sum.abs()).sum();
    let buckets = buckets.map(|mut values| {
        values.resize(count.next_multiple_of(WIDEST_LANES), 0.0);
        values
    });
    weighted(&buckets.target, &buckets.golden, magnitude / (2 * count) as f64, None)
}

/// Each bucket's squared differences and size, with each row scaled to one.
fn by_bucket(Both { target, golden }: Both<&Sketch>, groups: &[usize]) -> (Vec<f64>, Vec<f64>) {
    let (mut differences, mut sizes) = (vec![0.0; golden.buckets], vec![0.0; golden.buckets]);
    let smallest = SMALLEST_ROW * median(groups.iter().map(|&group| golden.group(group).0));
    for &group in groups {
        let ((_, t), (norm, g)) = (target.group(group), golden.group(group));
        if !norm.is_normal() {
            continue;
        }
        let norm = norm.max(smallest);
        for bucket in 0..golden.buckets {
            differences[bucket] += ((f64::from(t[bucket]) - f64::from(g[bucket])) / f64::from(norm)).powi(2);
            sizes[bucket] += f64::from(g[bucket] / norm).powi(2);
        }
    }
    (differences, sizes)
}
