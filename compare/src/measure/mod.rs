//! How the two runs differ, value by value, with no opinion on whether that is bad.

pub mod elements;
mod masks;
pub mod metrics;
pub mod routing;
mod sketches;
mod statistics;
pub mod step;
pub mod values;
pub mod weights;

use probe_core::dump::{Dump, Rank};
use probe_core::error::Result;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use crate::precision::Precision;
pub use masks::HIGHEST_MASK;
use step::MeasuredStep;
use weights::WeightPair;

/// Told how many steps are done, and of how many.
pub type Progress<'a> = &'a (dyn Fn(usize, usize) + Sync);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MeasuredRank {
    pub rank: u32,
    pub weights: Vec<WeightPair>,
    /// In ascending order.
    pub steps: Vec<MeasuredStep>,
    /// The coarsest that either run's settings allow for all products, and for convolutions.
    pub products: Precision,
    pub convolutions: Precision,
    /// A module filter hides what ran between the outermost calls.
    pub filtered: bool,
    /// Each golden value was made from the target's own inputs, so no error is handed on.
    pub is_replay: bool,
}

/// Ranks go by number, except that a lone rank on each side is a pair whatever its number.
pub fn rank_pairs<'a>(target: &'a Dump, golden: &'a Dump) -> Vec<[&'a Rank; 2]> {
    match (&target.ranks[..], &golden.ranks[..]) {
        ([target], [golden]) => vec![[target, golden]],
        _ => target.ranks.iter().filter_map(|rank| Some([rank, golden.rank(rank.number())?])).collect(),
    }
}

pub fn common_steps(ranks: [&Rank; 2]) -> Vec<u64> {
    ranks[0].steps.iter().copied().filter(|&step| ranks[1].has_step(step)).collect()
}

pub fn measure(target: &Dump, golden: &Dump, progress: Progress<'_>) -> Result<Vec<MeasuredRank>> {
    let pairs = rank_pairs(target, golden);
    let total = pairs.iter().map(|&ranks| common_steps(ranks).len()).sum();
    let done = std::sync::atomic::AtomicUsize::new(0);
    // In a pipeline only the first stage has the embedding.
    let is_later_stage = |rank: &Rank| rank.tables.is_empty() && !target.ranks[0].tables.is_empty();
    let measure_rank = |&ranks: &[&Rank; 2]| {
        let measure_step = |number| {
            let step = step::measure(ranks, number)?;
            progress(done.fetch_add(1, std::sync::atomic::Ordering::Relaxed) + 1, total);
            Ok(step)
        };
        let setting = |name: &str| ranks.iter().filter_map(|rank| rank.manifest.settings.get(name)?.parse().ok()).max();
        Ok(MeasuredRank {
            rank: ranks[0].number(),
            weights: weights::measure(ranks)?,
            steps: common_steps(ranks).into_par_iter().map(measure_step).collect::<Result<_>>()?,
            products: setting("fp32_matmul")
                .max(setting("autocast"))
                .filter(|&p| p > Precision::Fp32)
                .unwrap_or_default(),
            convolutions: setting("fp32_conv").filter(|&p| p > Precision::Fp32).unwrap_or_default(),
            is_replay: crate::replay::is_replay(golden),
            filtered: is_later_stage(ranks[0]) || ranks.iter().any(|rank| !rank.manifest.modules.is_empty()),
        })
    };
    pairs.par_iter().map(measure_rank).collect()
}
