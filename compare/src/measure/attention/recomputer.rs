//! Takes a rank's measured steps, and computes the chosen rows of their attention again.

use std::sync::Arc;

use probe_core::dump::Rank;
use probe_core::error::Result;
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::learn::{self, Kernel, Survey};
use super::noise::Roundings;
use super::run::{Detail, RunAttention};
use super::selection::{self, Candidate};
use super::stored::Stored;
use super::{Misfit, Obstacle, RecomputedRow};
use crate::align::requests::Pairing;
use crate::base::precision::Precision;
use crate::base::tuning::{ATTENTION_LIMIT, FORM_FAILS, SKETCHED_ROW_LUCK, USUAL_ATTENTION_ROUNDINGS};
use crate::base::{Both, Run};
use crate::measure::metrics::Basis;
use crate::measure::step::MeasuredStep;
use crate::semantics::callee::Key;
use crate::semantics::context::Contexts;
use crate::semantics::model::Model;
use crate::semantics::runs;
use crate::semantics::tokens::{Row, Token, Unit};

/// Works for one rank of the target, whose steps it is best given in order.
#[derive(Default)]
pub enum Recomputer {
    /// No step has needed it yet.
    #[default]
    Idle,
    /// No site can be computed again, for this reason.
    Unable(Obstacle),
    Ready(Box<Sites>),
}

impl Recomputer {
    /// Fills in the steps' `attention`. `indexes` are those of the two ranks among their dump's `ranks`.
    pub fn recompute(
        &mut self,
        ranks: Both<&[Rank]>,
        models: &Both<Arc<Model>>,
        indexes: Both<usize>,
        pairing: &Pairing,
        steps: &mut [MeasuredStep],
    ) -> Result<()> {
        if !steps.iter().any(has_work) {
            return Ok(());
        }
        if matches!(self, Self::Idle) {
            *self = Sites::learn(ranks, models, indexes, pairing)?;
        }
        match self {
            Self::Ready(sites) => sites.recompute(pairing, steps)?,
            Self::Unable(obstacle) => {
                let results = steps.iter_mut().flat_map(|step| &mut step.attention);
                results
                    .filter(|it| it.obstacle == Some(Obstacle::UnknownForm))
                    .for_each(|it| it.obstacle = Some(*obstacle));
            }
            Self::Idle => {}
        }
        for step in steps {
            for index in 0..step.attention.len() {
                let is_thinned =
                    step.difference(step.attention[index].pair).metrics().is_some_and(|it| it.other_rows.is_some());
                let obstacle = &mut step.attention[index].obstacle;
                if is_thinned && matches!(obstacle, Some(Obstacle::UnknownForm | Obstacle::UnrecordedKeys)) {
                    *obstacle = Some(Obstacle::SomeRows);
                }
            }
        }
        Ok(())
    }
}

/// The sites that can be computed again.
pub struct Sites {
    /// An index into the target's ranks.
    pub(super) rank: usize,
    pub(super) runs: Both<RunAttention>,
    pub(super) kernels: FxHashMap<Key, (Both<Kernel>, Roundings)>,
    is_replay: bool,
}

/// One row that is to be computed again.
struct Task {
    /// These two are indexes into the steps, and into that step's results.
    step: usize,
    result: usize,
    row: Row,
    token: Token,
    distance: f32,
    outcome: std::result::Result<Misfit, Obstacle>,
}

/// The tasks of one site whose rows are alike in detail.
type Lot = ((Key, Detail), Vec<Task>);

/// Whether a step has a result that could be computed again, and needs to be.
fn has_work(step: &MeasuredStep) -> bool {
    step.differing_attention().any(|it| it.obstacle == Some(Obstacle::UnknownForm))
}

impl Sites {
    pub fn learn(
        ranks: Both<&[Rank]>,
        models: &Both<Arc<Model>>,
        indexes: Both<usize>,
        pairing: &Pairing,
    ) -> Result<Recomputer> {
        if pairing.tokens.as_ref().any(|tokens| tokens.steps.is_empty() || tokens.are_samples()) {
            return Ok(Recomputer::Unable(Obstacle::UnknownTokens));
        }
        let own = Both::from_fn(|run| &ranks[run][indexes[run]]);
        let begin = |run: Run| -> Result<_> {
            let tokens = &pairing.tokens[run];
            let (contexts, replica) = (Contexts::of(tokens), tokens.step_id(indexes[run], 0).replica);
            let Some(mut survey) = Survey::of(own[run], &models[run], replica, tokens, &contexts)? else {
                return Ok(None);
            };
            if run == Run::Target {
                survey.sample = survey.sample.shortened();
            }
            let alike = tokens
                .alike_in_each_replica(indexes[run])
                .map(|(replica, rank)| (replica, ranks[run][rank].without_weights()));
            let mut stored = Stored::new(alike.collect(), models[run].clone());
            stored.load(tokens, &survey.sample.context().iter().map(|row| row.step).collect())?;
            Ok(Some((RunAttention { contexts, stored }, survey)))
        };
        let Some(Both { target: (target, of_target), golden: (mut golden, of_golden) }) =
            Both::from_fn(begin).transpose()?.complete()
        else {
            return Ok(Recomputer::Unable(Obstacle::UnrecordedKeys));
        };
        let is_replay = runs::is_rank_of_a_replay(own.golden);
        let of_switches = own.into_iter().filter_map(runs::product_precision).max().unwrap_or(Precision::Fp32);
        let cache = own.into_iter().filter_map(runs::cache_precision).max();
        let roundings = |precision: Precision| Roundings { floats: precision.max(of_switches), cache };
        // A replay records its own q, k and v, and goes on from the target's.
        let of_replay = is_replay.then(|| runs::coarsest_weight(own.target)).flatten().unwrap_or_default();
        let of_values = of_target.sites.iter().map(|site| site.precision).max().unwrap_or_default();
        let golden_kernels =
            learn::of_golden_run(&golden, &of_golden, |own| roundings(own.max(of_values).max(of_replay)))?;
        let kernels = learn::of_target(&target, Both::new(&of_target, &of_golden), &golden_kernels, roundings)?;
        golden.stored.keep_only(&Default::default());
        let kernels: FxHashMap<_, _> = kernels.into_iter().map(|kernel| (kernel.0.target.site, kernel)).collect();
        if kernels.is_empty() {
            return Ok(Recomputer::Unable(Obstacle::UnknownForm));
        }
        let runs = Both::new(target, golden);
        Ok(Recomputer::Ready(Box::new(Self { rank: indexes.target, runs, kernels, is_replay })))
    }

    fn recompute(&mut self, pairing: &Pairing, steps: &mut [MeasuredStep]) -> Result<()> {
        let mut tasks = self.choose_rows(pairing, steps);
        let tokens = &pairing.tokens.target;
        let ids = steps.iter().map(|step| tokens.step_id(self.rank, step.step));
        let served = ids.flat_map(|step| tokens.last_rows(step));
        let needed = self.runs.target.steps_behind(tokens, served);
        self.runs.target.stored.keep_only(&needed);
        self.runs.target.stored.load(tokens, &needed)?;
        tasks.par_iter_mut().try_for_each(|((site, detail), tasks)| {
            let ((kernels, roundings), rows) =
                (&self.kernels[site], tasks.iter().map(|task| task.row).collect::<Vec<_>>());
            for (task, misfit) in
                tasks.iter_mut().zip(self.runs.target.misfits(tokens, &kernels.target, *roundings, *detail, &rows)?)
            {
                task.outcome = misfit.map(|misfit| misfit.at_most(task.distance)).ok_or(Obstacle::UnrecordedKeys);
            }
            Result::Ok(())
        })?;
        // A replay's attention is given the target's own values, so the distance from it has confirmed each misfit.
        if !self.is_replay {
            self.confirm_on_the_golden_run(pairing, &mut tasks)?;
        }
        for ((_, detail), tasks) in tasks {
            for task in tasks {
                let result = &mut steps[task.step].attention[task.result];
                match (detail, task.outcome.map(|misfit| RecomputedRow { index: task.row.index, misfit })) {
                    (Detail::Whole, Ok(row)) => result.rows.push(row),
                    (Detail::Whole, Err(obstacle)) => result.obstacle = Some(obstacle),
                    (Detail::Sketched, Ok(row)) => result.sketched.rows.push(row),
                    (Detail::Sketched, Err(_)) => {
                        result.sketched.unchecked = result.sketched.unchecked.max(task.distance)
                    }
                }
            }
        }
        Ok(())
    }

    fn choose_rows(&self, pairing: &Pairing, steps: &mut [MeasuredStep]) -> Vec<Lot> {
        let (tokens, mut tasks) = (&pairing.tokens.target, FxHashMap::<(Key, Detail), Vec<Task>>::default());
        for (place, step) in steps.iter_mut().enumerate() {
            let id = tokens.step_id(self.rank, step.step);
            let Some(of_rows) = tokens.steps.get(&id).map(|rows| rows.rows(Unit::Token)) else { continue };
            let mut results = std::mem::take(&mut step.attention);
            for (layer, result) in results.iter_mut().enumerate() {
                let kernel = self
                    .kernels
                    .get(&result.site)
                    .filter(|(it, _)| it.target.wiring.result.source.value == result.value);
                let metrics = step.difference(result.pair).metrics().filter(|metrics| metrics.basis == Basis::Elements);
                let (Some((kernels, roundings)), Some(metrics)) = (kernel, metrics) else { continue };
                if metrics.is_identical() || !step.has_a_row_for_each_token(metrics) {
                    continue;
                }
                (result.obstacle, result.heads, result.precision) =
                    (None, kernels.target.wiring.heads(), roundings.floats);
                let usual_distance = USUAL_ATTENTION_ROUNDINGS * roundings.of_floats();
                let details = [Detail::Whole, Detail::Sketched];
                for ((request, rows), detail) in step.requests.iter().flat_map(|it| details.map(|detail| (it, detail)))
                {
                    let candidate = |index: usize| {
                        let row = metrics.by_row.errors[index].filter(|row| row.error > 0.0)?;
                        let position = of_rows[index]?.position as usize;
                        (row.is_sketched == (detail == Detail::Sketched)).then_some(Candidate {
                            index,
                            position,
                            distance: row.error,
                        })
                    };
                    let candidates: Vec<Candidate> = rows.clone().filter_map(candidate).collect();
                    let (mut chosen, furthest_left_out) = match detail {
                        Detail::Whole => {
                            let request = &tokens.requests[*request as usize];
                            (selection::choose(&candidates, request, layer, usual_distance), &mut result.left_out)
                        }
                        Detail::Sketched => (selection::choose_sketched(&candidates), &mut result.sketched.left_out),
                    };
                    if chosen.is_empty() && detail == Detail::Sketched {
                        continue;
                    }
                    chosen.sort_by_key(|row| row.index);
                    let left_out = candidates.iter().filter(|row| chosen.iter().all(|other| other.index != row.index));
                    *furthest_left_out = left_out.map(|row| row.distance).fold(*furthest_left_out, f32::max);
                    tasks.entry((result.site, detail)).or_default().extend(chosen.into_iter().map(|row| Task {
                        step: place,
                        result: layer,
                        row: Row { step: id, index: row.index },
                        token: Token { request: *request, position: row.position as u32 },
                        distance: row.distance,
                        outcome: Err(Obstacle::UnrecordedKeys),
                    }));
                }
            }
            step.attention = results;
        }
        tasks.into_iter().collect()
    }

    /// The form was learnt from one request. Another may have a mask of its own, so a misfit counts only as far as the
    /// golden run does not have it too.
    fn confirm_on_the_golden_run(&mut self, pairing: &Pairing, tasks: &mut [Lot]) -> Result<()> {
        let is_suspect = |task: &Task| task.outcome.is_ok_and(|misfit| misfit.ratio > ATTENTION_LIMIT);
        let golden_row = |task: &Task| pairing.golden(task.token).map(|(_, row)| row);
        for task in tasks.iter_mut().flat_map(|(_, tasks)| tasks) {
            if is_suspect(task) && golden_row(task).is_none() {
                task.outcome = Err(Obstacle::UnknownTokens);
            }
        }
        let suspects = tasks.iter().flat_map(|(_, tasks)| tasks).filter(|task| is_suspect(task));
        let (tokens, golden) = (&pairing.tokens.golden, &mut self.runs.golden);
        let needed = golden.steps_behind(tokens, suspects.filter_map(golden_row));
        golden.stored.keep_only(&needed);
        golden.stored.load(tokens, &needed)?;
        tasks.par_iter_mut().try_for_each(|((site, detail), tasks)| {
            let (kernels, roundings) = &self.kernels[site];
            let luck = if *detail == Detail::Sketched { SKETCHED_ROW_LUCK } else { 1.0 };
            let suspects = tasks.iter_mut().filter(|task| is_suspect(task));
            let (rows, suspects): (Vec<Row>, Vec<&mut Task>) =
                suspects.filter_map(|task| Some((golden_row(task)?, task))).unzip();
            for (task, of_golden) in
                suspects.into_iter().zip(golden.misfits(tokens, &kernels.golden, *roundings, *detail, &rows)?)
            {
                task.outcome = match of_golden {
                    Some(of_golden) if of_golden.ratio <= luck * FORM_FAILS => {
                        task.outcome.map(|it| it.beyond(of_golden))
                    }
                    Some(_) => Err(Obstacle::UnknownForm),
                    None => Err(Obstacle::UnrecordedKeys),
                };
            }
            Ok(())
        })
    }
}
