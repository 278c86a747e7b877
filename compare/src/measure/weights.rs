//! Compares the weights of two ranks, by module path and name.

use probe_core::dump::Rank;
use probe_core::error::Result;
use probe_core::format::record::Weight;
use probe_core::value::{Layout, Name, Tensor};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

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
    let mut pairs = Vec::new();
    for side in 0..2 {
        for (index, weight) in ranks[side].weights.iter().enumerate() {
            let found = [find(0, weight), find(1, weight)];
            if found[side] != Some(index) || (side == 1 && found[0].is_some()) {
                continue;
            }
            let tensors = [0, 1].map(|side| found[side].map(|index| &ranks[side].weights[index].tensor));
            let both = tensors[0].zip(tensors[1]);
            pairs.push(WeightPair {
                module: weight.module.clone(),
                name: weight.name.clone(),
                buffer: weight.buffer,
                layouts: tensors.map(|tensor| tensor.map(|tensor| tensor.layout.clone())),
                difference: match both {
                    Some(both) => values::compare_tensors(ranks, both.into(), None)?,
                    None => Difference::Skipped([Skip::TargetOnly, Skip::GoldenOnly][side]),
                },
                bits_differ: both.is_some_and(|(t, g)| {
                    t.layout.dtype == g.layout.dtype && t.hash.zip(g.hash).is_some_and(|(t, g)| t != g)
                }),
                same_statistics: both.is_some_and(|(target, golden)| same_statistics(target, golden)),
            });
        }
    }
    Ok(pairs)
}

fn same_statistics(target: &Tensor, golden: &Tensor) -> bool {
    let tolerance = if target.layout.dtype == golden.layout.dtype { 1e-6 } else { 1e-2 };
    let close = |a: f64, b: f64| (a - b).abs() <= tolerance * a.abs().max(b.abs());
    target
        .stats
        .zip(golden.stats)
        .is_some_and(|(t, g)| close(t.min, g.min) && close(t.max, g.max) && close(t.norm, g.norm))
}
