//! Compares the weights of two ranks, by module path and name.

use probe_core::dump::Rank;
use probe_core::error::Result;
use probe_core::format::record::Weight;
use probe_core::value::{Layout, Name, Tensor};
use rayon::prelude::*;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::metrics::Metrics;
use super::values::{self, Difference, Skip};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WeightPair {
    pub module: Name,
    pub name: Name,
    pub buffer: bool,
    pub layouts: [Option<Layout>; 2],
    pub difference: Difference,
    /// The dtypes are the same and the checksums are not.
    pub bits_differ: bool,
    /// The statistics agree, so the values may be the same ones in another order.
    pub same_statistics: bool,
}

pub fn measure(ranks: [&Rank; 2]) -> Result<Vec<WeightPair>> {
    // A module that was replaced mid-run is weighed again; the first weighing stands for the run.
    let first = |rank: &'_ Rank| -> FxHashMap<_, usize> {
        rank.weights.iter().enumerate().rev().map(|(at, w)| ((w.module.clone(), w.name.clone()), at)).collect()
    };
    let by_name = ranks.map(first);
    let find = |side: usize, weight: &Weight| by_name[side].get(&(weight.module.clone(), weight.name.clone())).copied();
    let mut listed = Vec::new();
    for side in 0..2 {
        for (index, weight) in ranks[side].weights.iter().enumerate() {
            let found = [find(0, weight), find(1, weight)];
            if found[side] == Some(index) && (side == 0 || found[0].is_none()) {
                listed.push((weight, [0, 1].map(|side| found[side].map(|index| &ranks[side].weights[index].tensor))));
            }
        }
    }
    listed.into_par_iter().map(|(weight, tensors)| measure_one(ranks, weight, tensors)).collect()
}

fn measure_one(ranks: [&Rank; 2], weight: &Weight, tensors: [Option<&Tensor>; 2]) -> Result<WeightPair> {
    let both = tensors[0].zip(tensors[1]);
    let difference = match both {
        Some(both) if have_same_elements(ranks, both.into())? => Difference::Equal,
        Some(both) => values::compare_tensors(ranks, both.into(), None)?,
        None => Difference::Skipped(if tensors[0].is_some() { Skip::TargetOnly } else { Skip::GoldenOnly }),
    };
    let are_seen_to_differ =
        difference.metrics().is_some_and(Metrics::shows_other_bits) || difference == Difference::Unmeasured;
    Ok(WeightPair {
        module: weight.module.clone(),
        name: weight.name.clone(),
        buffer: weight.buffer,
        layouts: tensors.map(|tensor| tensor.map(|tensor| tensor.layout.clone())),
        difference,
        bits_differ: both.is_some_and(|(t, g)| {
            t.layout.dtype == g.layout.dtype && t.hash.zip(g.hash).map_or(are_seen_to_differ, |(t, g)| t != g)
        }),
        same_statistics: both.is_some_and(|(target, golden)| same_statistics(target, golden)),
    })
}

/// Weights mostly are the same, and that is far quicker to see than how they differ.
fn have_same_elements(ranks: [&Rank; 2], [target, golden]: [&Tensor; 2]) -> Result<bool> {
    if (&target.layout.dtype, &target.layout.shape) != (&golden.layout.dtype, &golden.layout.shape) {
        return Ok(false);
    }
    let Some(bytes) = ranks[0].elements(target)? else { return Ok(false) };
    Ok(ranks[1].elements(golden)?.is_some_and(|other| *other == *bytes))
}

fn same_statistics(target: &Tensor, golden: &Tensor) -> bool {
    let tolerance = if target.layout.dtype == golden.layout.dtype { 1e-6 } else { 1e-2 };
    let close = |a: f64, b: f64| (a - b).abs() <= tolerance * a.abs().max(b.abs());
    target
        .stats
        .zip(golden.stats)
        .is_some_and(|(t, g)| close(t.min, g.min) && close(t.max, g.max) && close(t.norm, g.norm))
}
