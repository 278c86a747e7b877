//! Compares the weights of two ranks.

use std::sync::Arc;

use probe_core::dump::Rank;
use probe_core::error::Result;
use probe_core::format::record::Weight;
use probe_core::value::{Layout, Name, Tensor};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::metrics::Metrics;
use super::values::{self, Difference};
use crate::align::weights::WeightEntry;
use crate::align::{Skip, View, Views};
use crate::base::precision::Precision;
use crate::base::tuning::{SAME_STATISTICS, SAME_STATISTICS_AFTER_CAST};
use crate::base::{Both, Run};
use crate::semantics::callee::Address;
use crate::semantics::model::Model;
use crate::semantics::runs::is_from_checkpoint;
use crate::semantics::updates::Versions;

const SMALLEST_NORMAL_FP16: f64 = 6.1e-5;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WeightPair {
    pub module: Name,
    pub(crate) address: Address,
    /// Where the golden run has it, if it does.
    pub golden_module: Option<Name>,
    pub name: Name,
    pub buffer: bool,
    /// It is a parameter, or a buffer that holds what would be one.
    pub(crate) is_from_checkpoint: bool,
    pub layouts: Both<Option<Layout>>,
    pub difference: Difference,
    /// The dtypes are the same and the checksums are not.
    pub bits_differ: bool,
    /// The statistics agree, so the values may be the same ones in another order.
    pub same_statistics: bool,
    /// The standard deviation of the golden elements, against their root mean square.
    pub spread: f64,
    /// For a weight that one run has fused, sharded or cast.
    pub totals: Option<Totals>,
    pub update: Update,
}

/// The sum and the norm of a weight's elements are the same however it is cut up or put together.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Totals {
    /// How far they differ, against the golden norm. It is about the relative error, and by luck may be far less.
    pub distance: f64,
    /// The coarser of the two dtypes, if they differ.
    pub cast: Option<Precision>,
}

/// Where a pair stands among the changes of its weight.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Update {
    /// The index of the weight's first pair, and the target's step from which this one stands in its place.
    pub replaces: Option<(usize, u64)>,
    /// The step of each run from which it has held this. `None` if it has not changed since it was first read.
    pub since: Both<Option<u64>>,
    /// The run that has kept its weight while the other changed.
    pub stale: Option<Run>,
    /// That run did not read its weights again, so it may have changed them where no hook sees it.
    pub may_be_unseen: bool,
}

impl WeightPair {
    /// Whether its totals are all that could be compared.
    pub fn is_of_parts(&self) -> bool {
        self.totals.is_some() && self.layouts.golden.is_none()
    }

    pub fn path(&self) -> String {
        if self.module.is_empty() { self.name.to_string() } else { format!("{}.{}", self.module, self.name) }
    }
}

/// `points` are the steps of both runs at which weights are compared: the first, and those after an update.
pub(crate) fn measure(
    models: &Both<Arc<Model>>,
    entries: Vec<WeightEntry<'_>>,
    points: &[Both<u64>],
) -> Result<Vec<WeightPair>> {
    let mut versions = Versions::default();
    entries.iter().flat_map(|entry| entry.target.iter().chain(&entry.golden)).for_each(|held| versions.add(held.rank));
    let measure_at = |point: usize, index: usize, entry: &WeightEntry<'_>| {
        let at = |run: Run, step: u64| -> Vec<_> {
            entry[run].iter().map(|held| versions.at(held.rank, held.weight, step)).collect()
        };
        let now = Both::from_fn(|run| at(run, points[point][run]));
        let since = now.as_ref().map(|parts| parts.iter().filter_map(|part| part.since).max());
        let changes_at = |steps: Both<u64>| Both::from_fn(|run| at(run, steps[run]).iter().map(|it| it.changes).max());
        let (changes, before) = (changes_at(points[point]), points[..point].last().copied().map(changes_at));
        if before == Some(changes) {
            return Ok(None);
        }
        let is_stale = |&run: &Run| match before {
            _ if changes[run].is_none() => false,
            Some(before) => changes[run] == before[run],
            None => changes[run] < changes[run.other()],
        };
        let stale = Run::BOTH.into_iter().find(is_stale);
        let was_read_again = |run: Run| {
            let readings = |steps: &Both<u64>| entry[run].first().map_or(0, |held| held.rank.updates_by(steps[run]));
            readings(&points[point]) > points[..point].last().map_or(0, readings)
        };
        let update = Update {
            may_be_unseen: stale.is_some_and(|run| !was_read_again(run)),
            replaces: (point > 0).then_some((index, points[point].target)),
            since,
            stale,
        };
        let parts = now.map(|parts| parts.into_iter().map(|part| part.weight).collect());
        let ranks = entry.as_ref().map(|parts| parts.first().map(|held| held.rank));
        let is_one_piece = entry.as_ref().all(|parts| parts.len() <= 1 && parts.iter().all(|it| !it.is_rearranged));
        Ok(measure_parts(ranks, models, parts, is_one_piece)?.map(|pair| WeightPair { update, ..pair }))
    };
    let mut pairs = Vec::new();
    for point in 0..points.len() {
        let measured = entries.par_iter().enumerate().map(|(index, entry)| measure_at(point, index, entry));
        pairs.extend(measured.filter_map(Result::transpose).collect::<Result<Vec<_>>>()?);
    }
    pairs.shrink_to_fit();
    Ok(pairs)
}

fn measure_parts(
    ranks: Both<Option<&Rank>>,
    models: &Both<Arc<Model>>,
    parts: Both<Vec<&Weight>>,
    is_one_piece: bool,
) -> Result<Option<WeightPair>> {
    let firsts = parts.as_ref().map(|parts| parts.first().copied());
    if is_one_piece || firsts.golden.is_none() {
        // A cast has no checksum to go by, and a shift of all elements may cancel in a sketch.
        let totals = Totals::of(&parts).filter(|totals| totals.cast.is_some());
        return Ok(measure_one(ranks, models, firsts)?.map(|pair| WeightPair { totals, ..pair }));
    }
    let alone = measure_one(ranks, models, Both::new(firsts.target, None))?;
    Ok(alone.map(|pair| WeightPair { totals: Totals::of(&parts), ..pair }))
}

impl Totals {
    /// `None` unless all parts are plain floats.
    fn of(parts: &Both<Vec<&Weight>>) -> Option<Self> {
        let of_run = |parts: &Vec<&Weight>| {
            let (mut sum, mut squares, mut stored) = (0.0, 0.0, Precision::Fp32);
            for Weight { tensor, .. } in parts {
                let stats = tensor.stats.filter(|stats| stats.non_finite() + stats.masked() == 0)?;
                stored = stored.max(Precision::of_float(&tensor.layout.dtype).filter(|it| !it.is_quantized())?);
                (sum, squares) = (sum + stats.mean * tensor.layout.elements() as f64, squares + stats.norm.powi(2));
            }
            Some((sum, f64::sqrt(squares), stored))
        };
        let Both { target: (ours, our_norm, our_dtype), golden: (sum, norm, dtype) } =
            parts.as_ref().map(of_run).complete()?;
        // A cast moves equal elements the same way, so a large mean moves the sum more.
        let distance = ((ours - sum).abs() / (norm + sum.abs())).max((our_norm - norm).abs() / norm);
        let cast = (our_dtype != dtype).then(|| our_dtype.max(dtype));
        let elements: usize = parts.golden.iter().map(|part| part.tensor.layout.elements()).sum();
        let underflows = cast == Some(Precision::Fp16) && norm < SMALLEST_NORMAL_FP16 * (elements as f64).sqrt();
        (distance.is_finite() && !underflows).then_some(Self { distance, cast })
    }
}

fn measure_one(
    ranks: Both<Option<&Rank>>,
    models: &Both<Arc<Model>>,
    entry: Both<Option<&Weight>>,
) -> Result<Option<WeightPair>> {
    let Some(weight) = entry.either() else { return Ok(None) };
    let tensors = entry.map(|weight| weight.map(|weight| &weight.tensor));
    let both = tensors.complete();
    let mut difference = match both
        .zip(ranks.complete())
        .map(|(both, ranks)| Both::from_fn(|run| View::recorded(ranks[run], both[run])))
    {
        Some(views) if have_same_elements(&views)? => Difference::Equal,
        Some(views) => values::compare_tensors(&Views::whole(views, None), None)?,
        None => Difference::Skipped(Skip::only_in(if tensors.target.is_some() { Run::Target } else { Run::Golden })),
    };
    if let Difference::Floats(metrics) | Difference::Integers(metrics) = &mut difference {
        metrics.by_row = Default::default();
        metrics.sample = None;
    }
    let are_seen_to_differ =
        difference.metrics().is_some_and(Metrics::shows_other_bits) || difference == Difference::Unmeasured;
    let bits_differ = |both: Both<&Tensor>| {
        let hashes = both.map(|tensor| tensor.hash).complete();
        both.map(|tensor| &tensor.layout.dtype).are_equal() && hashes.map_or(are_seen_to_differ, |it| !it.are_equal())
    };
    Ok(Some(WeightPair {
        module: weight.module.clone(),
        address: if entry.target.is_some() { &models.target } else { &models.golden }.address_of(&weight.module),
        is_from_checkpoint: is_from_checkpoint(weight),
        golden_module: entry.golden.map(|weight| weight.module.clone()),
        name: weight.name.clone(),
        buffer: weight.buffer,
        layouts: tensors.map(|tensor| tensor.map(|tensor| tensor.layout.clone())),
        difference,
        bits_differ: both.is_some_and(bits_differ),
        same_statistics: both.is_some_and(same_statistics),
        spread: tensors.golden.and_then(spread).unwrap_or(1.0),
        totals: None,
        update: Update::default(),
    }))
}

/// Weights mostly are the same, and that is far quicker to see than how they differ.
fn have_same_elements(views: &Both<View<'_>>) -> Result<bool> {
    if !views.as_ref().map(|view| (&view.layout().dtype, &view.layout().shape)).are_equal() {
        return Ok(false);
    }
    Ok(views.as_ref().map(View::elements).transpose()?.complete().is_some_and(|bytes| *bytes.target == *bytes.golden))
}

fn same_statistics(tensors: Both<&Tensor>) -> bool {
    let tolerance = if tensors.map(|tensor| &tensor.layout.dtype).are_equal() {
        SAME_STATISTICS
    } else {
        SAME_STATISTICS_AFTER_CAST
    };
    let close = |a: f64, b: f64| (a - b).abs() <= tolerance * a.abs().max(b.abs());
    let stats = tensors.map(|tensor| tensor.stats).complete();
    stats.is_some_and(|Both { target: t, golden: g }| {
        close(t.min, g.min) && close(t.max, g.max) && close(t.norm, g.norm)
    })
}

fn spread(tensor: &Tensor) -> Option<f64> {
    let stats = tensor.stats?;
    let mean_square = stats.norm.powi(2) / tensor.layout.elements() as f64;
    Some((1.0 - stats.mean.powi(2) / mean_square).sqrt()).filter(|spread| spread.is_finite())
}
