//! Where and in what order steps are measured: on a node that holds both ranks, or else here.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rayon::prelude::*;

use crate::align::{self, Alignment, RankPair};
use crate::base::{Both, Progress, Result};
use crate::measure::attention::Recomputer;
use crate::measure::step::{self, MeasuredStep};
use crate::measure::weights::{self, WeightPair};
use crate::remote::{self, Holders, Question};
use crate::semantics::borrowed::Borrowed;
use crate::semantics::tokens::Unit;

/// A node gets a rank's steps in about this many lots, so that quick nodes take more and a lost lot costs little.
const LOTS: usize = 16;
/// A step keeps the error of each of its rows until it is judged, so only this many for each thread wait for that.
const STEPS_IN_FLIGHT: usize = 4;
/// Steps that have more tokens than this together take turns, and each has work for all threads.
const TOKENS_IN_FLIGHT: usize = 8192;

pub(super) struct Schedule<'a> {
    alignment: &'a Alignment,
    progress: Progress<'a>,
    done: AtomicUsize,
    total: usize,
    /// By the index of the target's rank, while it has steps left.
    recomputers: Mutex<BTreeMap<usize, Recomputer>>,
}

impl<'a> Schedule<'a> {
    pub fn new(alignment: &'a Alignment, progress: Progress<'a>) -> Self {
        let total = alignment.ranks.iter().map(|pair| pair.steps.len()).sum();
        Self { alignment, progress, done: AtomicUsize::new(0), total, recomputers: Mutex::default() }
    }

    /// The steps of all ranks, in ascending order.
    pub fn steps(&self) -> Vec<u64> {
        let steps: BTreeSet<u64> = self.alignment.ranks.iter().flat_map(|pair| &pair.steps).copied().collect();
        steps.into_iter().collect()
    }

    pub fn is_remote(&self) -> bool {
        self.alignment.ranks.iter().any(|pair| Holders::of_both(self.alignment.ranks_of(pair)).is_some())
    }

    pub fn measure_weights(&self, pair: &RankPair) -> Result<Vec<WeightPair>> {
        let (ranks, models) = (self.alignment.ranks_of(pair), self.alignment.models());
        let points = align::weights::turning_points(self.alignment, pair);
        Ok(match (pair.golden, Holders::of_both(ranks)) {
            (Some(_), Some(holders)) => holders.ask(Question::MeasureWeights(self.borrowed(), points))?,
            (Some(_), None) => weights::measure(models, align::weights::by_name(ranks, models), &points)?,
            (None, _) => weights::measure(models, align::weights::by_recipe(self.alignment, pair)?, &points)?,
        })
    }

    /// Hands each rank's steps, in order, to that rank's receiver.
    pub fn measure_steps<R: Send>(
        &self,
        pairs: &[RankPair],
        steps: &[u64],
        receivers: &mut [R],
        receive: impl Fn(&mut R, MeasuredStep) -> Result<()> + Sync,
    ) -> Result<()> {
        let from_nodes = self.measure_on_nodes(pairs, steps)?;
        let ranks = pairs.par_iter().zip(receivers).zip(from_nodes);
        ranks.try_for_each(|((pair, receiver), mut measured)| {
            let measure = |&number: &u64| {
                let step = step::measure(&self.alignment.plan_of(pair, number)?)?;
                self.count(1);
                Ok(step)
            };
            let mut recomputer = self.recomputers().remove(&pair.target).unwrap_or_default();
            let mut measure_lot = |lot: &[u64]| -> Result<Vec<MeasuredStep>> {
                let here = lot.par_iter().filter(|number| !measured.contains_key(number)).map(measure);
                let mut here = here.collect::<Result<Vec<_>>>()?;
                self.recompute_attention(pair, &mut recomputer, &mut here)?;
                measured.extend(here.into_iter().map(|step| (step.step, step)));
                Ok(lot.iter().filter_map(|number| measured.remove(number)).collect())
            };
            let mut hand_over = |lot: Vec<MeasuredStep>| lot.into_iter().try_for_each(|step| receive(receiver, step));
            // A receiver takes one thread, so the others go on to the next lot meanwhile.
            let mut waiting = Vec::new();
            for lot in self.lots(pair, steps, STEPS_IN_FLIGHT * rayon::current_num_threads().div_ceil(pairs.len())) {
                let (handed, next) = rayon::join(|| hand_over(waiting), || measure_lot(&lot));
                handed?;
                waiting = next?;
            }
            hand_over(waiting)?;
            if pair.steps.last() > steps.last() {
                self.recomputers().insert(pair.target, recomputer);
            }
            Ok(())
        })
    }

    /// The steps that are measured side by side, at most `most` at a time.
    fn lots(&self, pair: &RankPair, steps: &[u64], most: usize) -> Vec<Vec<u64>> {
        let (mut lots, mut tokens) = (Vec::<Vec<u64>>::new(), 0);
        for step in steps_of(pair, steps) {
            let rows = self.alignment.pairing().tokens.target.rows(pair.target, step);
            let own_tokens = rows.map_or(0, |rows| rows.rows(Unit::Token).len());
            tokens += own_tokens;
            match lots.last_mut() {
                Some(lot) if lot.len() < most && tokens <= TOKENS_IN_FLIGHT => lot.push(step),
                _ => {
                    lots.push(vec![step]);
                    tokens = own_tokens;
                }
            }
        }
        lots
    }

    fn borrowed(&self) -> Box<Both<Borrowed>> {
        Box::new(self.alignment.models().as_ref().map(|model| model.borrowed.clone()))
    }

    fn recomputers(&self) -> MutexGuard<'_, BTreeMap<usize, Recomputer>> {
        self.recomputers.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn recompute_attention(
        &self,
        pair: &RankPair,
        recomputer: &mut Recomputer,
        steps: &mut [MeasuredStep],
    ) -> Result<()> {
        let ranks = self.alignment.dumps().map(|dump| &dump.ranks[..]);
        let indexes = Both::new(pair.target, pair.golden.unwrap_or(0));
        Ok(recomputer.recompute(ranks, self.alignment.models(), indexes, self.alignment.pairing(), steps)?)
    }

    /// For each rank. A node has only one rank of each run, so it takes no step that must be rearranged.
    fn measure_on_nodes(&self, pairs: &[RankPair], steps: &[u64]) -> Result<Vec<BTreeMap<u64, MeasuredStep>>> {
        let mut lots = Vec::new();
        let mut questions = Vec::new();
        for (index, pair) in pairs.iter().enumerate() {
            let Some(holders) = Holders::of_both(self.alignment.ranks_of(pair)) else { continue };
            let as_recorded =
                steps_of(pair, steps).into_iter().filter(|&step| self.alignment.stands_as_recorded(pair, step));
            let with_tokens: Vec<_> = as_recorded.map(|step| (step, self.alignment.tokens_in(pair, step))).collect();
            for lot in with_tokens.chunks(steps.len().div_ceil(LOTS).max(1)) {
                lots.push((index, lot.len()));
                questions.push((holders.clone(), Question::MeasureSteps(self.borrowed(), lot.to_vec())));
            }
        }
        let answers = remote::ask_all::<Vec<MeasuredStep>>(questions, &|lot| self.count(lots[lot].1))?;
        let mut measured = vec![BTreeMap::new(); pairs.len()];
        for (&(index, _), steps) in lots.iter().zip(answers) {
            measured[index].extend(steps.into_iter().map(|step| (step.step, step)));
        }
        Ok(measured)
    }

    fn count(&self, steps: usize) {
        (self.progress)(self.done.fetch_add(steps, Ordering::Relaxed) + steps, self.total);
    }
}

fn steps_of(pair: &RankPair, steps: &[u64]) -> Vec<u64> {
    steps.iter().copied().filter(|step| pair.steps.binary_search(step).is_ok()).collect()
}
