//! Weights that were read again during a run, after an optimiser's step, a load or a sync.

use std::collections::BTreeMap;
use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::Rank;
use crate::format::record::Weight;
use crate::value::Tensor;

/// The weights that are others from one step on.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WeightUpdate {
    pub step: u64,
    /// Empty if all were read again and none had changed.
    pub weights: Vec<Weight>,
}

/// A summary that a device has made has no hash. Equal elements give equal summaries there.
fn has_changed(before: &Tensor, now: &Tensor) -> bool {
    let summary = |tensor: &Tensor| tensor.content.blob().map(|blob| blob.hash);
    (&before.layout.dtype, &before.layout.shape) != (&now.layout.dtype, &now.layout.shape)
        || before.hash.zip(now.hash).map_or(summary(before) != summary(now), |(before, now)| before != now)
}

/// Gives one update for each step, with the last reading of each weight that has changed.
///
/// A weight that is read for the first time, as those of a second model are, is added to `first`.
pub(super) fn only_changes(first: &mut Vec<Weight>, readings: Vec<WeightUpdate>) -> Vec<WeightUpdate> {
    if readings.is_empty() {
        return readings;
    }
    let key = |weight: &Weight| (weight.module.clone(), weight.name.clone());
    let mut latest: FxHashMap<_, Tensor> = first.iter().rev().map(|it| (key(it), it.tensor.clone())).collect();
    let mut by_step = BTreeMap::<u64, BTreeMap<_, Weight>>::new();
    for WeightUpdate { step, weights } in readings {
        for weight in weights {
            match latest.entry(key(&weight)) {
                Entry::Occupied(_) => drop(by_step.entry(step).or_default().insert(key(&weight), weight)),
                Entry::Vacant(place) => {
                    place.insert(weight.tensor.clone());
                    first.push(weight);
                }
            }
        }
    }
    let mut is_change = |weight: &Weight| {
        latest.insert(key(weight), weight.tensor.clone()).is_some_and(|before| has_changed(&before, &weight.tensor))
    };
    let update = |(step, weights): (u64, BTreeMap<_, Weight>)| WeightUpdate {
        step,
        weights: weights.into_values().filter(&mut is_change).collect(),
    };
    by_step.into_iter().map(update).collect()
}

impl Rank {
    /// How many of its updates have taken place by this step.
    pub fn updates_by(&self, step: u64) -> usize {
        self.updates.partition_point(|update| update.step <= step)
    }
}
