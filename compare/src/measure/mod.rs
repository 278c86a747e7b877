//! How the two runs differ, value by value, with no opinion on whether that is bad.

pub mod elements;
mod giants;
mod masks;
pub mod metrics;
pub mod routing;
mod sketches;
mod statistics;
pub mod step;
mod sums;
pub mod values;
pub mod weights;

use std::sync::atomic::{AtomicUsize, Ordering};

use probe_core::dump::{Dump, Rank};
use probe_core::error::Result;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use crate::precision::Precision;
use crate::remote::{self, Holders, Question};
pub use masks::HIGHEST_MASK;
use step::MeasuredStep;
use weights::WeightPair;

/// A node gets a rank's steps in about this many lots, so that quick nodes take more and a lost lot costs little.
const LOTS: usize = 16;
const FIRST_STRETCH: usize = 4;

/// Told how many steps are done, and of how many.
pub type Progress<'a> = &'a (dyn Fn(usize, usize) + Sync);

/// Whether what has been measured so far is enough.
pub type Suffices<'a> = &'a dyn Fn(&[MeasuredRank]) -> bool;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MeasuredRank {
    pub rank: u32,
    pub weights: Vec<WeightPair>,
    /// In ascending order.
    pub steps: Vec<MeasuredStep>,
    /// With those that were not measured.
    pub step_count: usize,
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

/// With `suffices`, it measures ever longer stretches of steps, and stops after one of which that is true.
pub fn measure(
    [target, golden]: [&Dump; 2],
    progress: Progress<'_>,
    suffices: Option<Suffices<'_>>,
) -> Result<Vec<MeasuredRank>> {
    let pairs = rank_pairs(target, golden);
    let mut measured = pairs.par_iter().map(|&ranks| begin([target, golden], ranks)).collect::<Result<Vec<_>>>()?;
    let (total, done) = (measured.iter().map(|rank| rank.step_count).sum(), AtomicUsize::new(0));
    let count = |steps: usize| progress(done.fetch_add(steps, Ordering::Relaxed) + steps, total);
    let mut numbers: Vec<u64> = pairs.iter().flat_map(|&ranks| common_steps(ranks)).collect();
    numbers.sort_unstable();
    numbers.dedup();
    let mut start = 0;
    while start < numbers.len() && !(start > 0 && suffices.is_some_and(|suffices| suffices(&measured))) {
        let end = if suffices.is_some() { (2 * start).max(FIRST_STRETCH).min(numbers.len()) } else { numbers.len() };
        for (rank, steps) in measured.iter_mut().zip(stretch(&pairs, &numbers[start..end], &count)?) {
            rank.steps.extend(steps);
        }
        start = end;
    }
    Ok(measured)
}

/// All but the steps.
fn begin([target, golden]: [&Dump; 2], ranks: [&Rank; 2]) -> Result<MeasuredRank> {
    // In a pipeline only the first stage has the embedding.
    let is_later_stage = ranks[0].tables.is_empty() && !target.ranks[0].tables.is_empty();
    let setting = |name: &str| ranks.iter().filter_map(|rank| rank.manifest.settings.get(name)?.parse().ok()).max();
    Ok(MeasuredRank {
        rank: ranks[0].number(),
        weights: Holders::of(&ranks).map_or_else(|| weights::measure(ranks), |it| it.ask(Question::MeasureWeights))?,
        steps: Vec::new(),
        step_count: common_steps(ranks).len(),
        products: setting("fp32_matmul").max(setting("autocast")).filter(|&p| p > Precision::Fp32).unwrap_or_default(),
        convolutions: setting("fp32_conv").filter(|&p| p > Precision::Fp32).unwrap_or_default(),
        is_replay: crate::replay::is_replay(golden),
        filtered: is_later_stage || ranks.iter().any(|rank| rank.manifest.leaves_modules_out()),
    })
}

/// These steps of each pair of ranks, on a node that holds both or else here.
fn stretch(pairs: &[[&Rank; 2]], numbers: &[u64], count: &(dyn Fn(usize) + Sync)) -> Result<Vec<Vec<MeasuredStep>>> {
    let steps_of = |ranks: &[&Rank; 2]| -> Vec<u64> {
        numbers.iter().copied().filter(|&number| ranks.iter().all(|rank| rank.has_step(number))).collect()
    };
    let here = |ranks: &[&Rank; 2]| {
        let steps = if Holders::of(ranks).is_some() { Vec::new() } else { steps_of(ranks) };
        steps.into_par_iter().map(|number| step::measure(*ranks, number).inspect(|_| count(1))).collect()
    };
    let mut measured: Vec<Vec<MeasuredStep>> = pairs.par_iter().map(here).collect::<Result<_>>()?;
    let (mut lots, mut questions) = (Vec::new(), Vec::new());
    for (pair, ranks) in pairs.iter().enumerate() {
        let Some(holders) = Holders::of(ranks) else { continue };
        for lot in steps_of(ranks).chunks(numbers.len().div_ceil(LOTS)) {
            lots.push((pair, lot.len()));
            questions.push((holders.clone(), Question::MeasureSteps(lot.to_vec())));
        }
    }
    let answers = remote::ask_all::<Vec<MeasuredStep>>(questions, &|lot| count(lots[lot].1))?;
    lots.iter().zip(answers).for_each(|(&(pair, _), steps)| measured[pair].extend(steps));
    Ok(measured)
}
