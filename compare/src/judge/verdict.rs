//! The verdict: a divergence if anything was found, and otherwise a match only if no doubt is left.

use serde::Serialize;

use super::coverage::Counts;
use super::doubts::{self, Doubt, Facts};
use super::{
    Finding, Fork, ForkCause, Impact, JudgedRank, Kind, PooledFault, Power, Settings, StepView, first_finding, work,
};
use crate::align::Alignment;
use crate::base::losses;
use crate::measure::forks::MeasuredFork;
use crate::measure::sampler::SamplerFault;
use crate::semantics::alarms::RankAlarm;
use crate::semantics::runs;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Match,
    Diverged,
    Inconclusive,
}

/// The first thing that is wrong.
pub enum Cause<'a> {
    Finding(StepView<'a>, &'a Finding),
    /// An index into the forks: one that comes before any finding, and that no near-tie explains.
    Fork(usize),
    Sampler(SamplerFault),
    /// The ledger has objected before any op showed an error.
    State(&'a RankAlarm),
    Pooled(&'a PooledFault),
    /// The mean KL is over this limit.
    Impact(f64),
}

pub struct Ruling<'a> {
    pub verdict: Verdict,
    /// An inconclusive ruling has one if the runs are too unlike to blame it.
    pub cause: Option<Cause<'a>>,
    pub doubts: Vec<Doubt>,
    pub forks: Vec<Fork>,
    pub power: Option<Power>,
    pub impact: Option<Impact>,
    pub counts: Counts,
    pub objections: &'a [RankAlarm],
    /// Clauses on what a filter has left out.
    pub filtered: Vec<String>,
}

pub fn rule<'a>(
    alignment: &Alignment,
    ranks: &'a [JudgedRank],
    forks: Vec<MeasuredFork>,
    sampler: Option<SamplerFault>,
    objections: &'a [RankAlarm],
    settings: &Settings,
) -> Ruling<'a> {
    let finding = first_finding(ranks);
    let sampler = sampler.filter(|fault| finding.is_none_or(|(view, _)| fault.place.step < view.measured.step));
    let diverged_at = sampler.as_ref().map(|fault| fault.place.step).or(finding.map(|(view, _)| view.measured.step));
    let objection = objections.first().filter(|it| diverged_at.is_none_or(|step| it.alarm.step < step));
    // The ledger may come upon a wrong page only when its request ends, so any fork before that is its doing too.
    let diverged_at = if objection.is_some() { Some(0) } else { diverged_at };
    // A replay goes on from the target's values, so its logits say nothing of the error before them.
    let impact = Impact::of(alignment, ranks).filter(|_| !ranks.iter().any(|rank| rank.is_replay));
    let over_limit = settings.max_kl.filter(|&limit| impact.iter().filter_map(|it| it.kl_mean).any(|kl| kl.0 > limit));
    let forks: Vec<Fork> = forks.into_iter().map(|fork| Fork::judged(fork, diverged_at)).collect();
    let is_faulty = |fork: &Fork| {
        matches!(fork.cause, ForkCause::Sampler | ForkCause::Divergence)
            && diverged_at.is_none_or(|step| fork.place.step < step)
    };
    let pooled = ranks.iter().filter_map(|rank| rank.pooled_fault.as_ref()).min_by_key(|fault| fault.place.step);
    let cause = forks
        .iter()
        .position(is_faulty)
        .map(Cause::Fork)
        .or(objection.map(Cause::State))
        .or(sampler.map(Cause::Sampler))
        .or(finding.map(|(view, finding)| Cause::Finding(view, finding)))
        .or(pooled.map(Cause::Pooled))
        .or(over_limit.map(Cause::Impact));

    let (counts, absences) = (Counts::of(ranks), work::absences(alignment, settings.is_exact));
    // No op has run in a checkpoint.
    let has_ops = !alignment.dumps().all(runs::is_checkpoint);
    let power = has_ops.then(|| Power::of_ranks(ranks.iter().filter_map(|rank| rank.power.as_ref()))).flatten();
    let is_about_inputs =
        finding.is_some_and(|(_, it)| it.owner.is_none() && matches!(it.kind, Kind::Input | Kind::Shape));
    // Each worker may also have loaded another model.
    let has_other_tasks = alignment.dumps().any(runs::has_unordered_workers)
        && (is_about_inputs || finding.is_some_and(|(_, it)| it.kind == Kind::Weight));
    let doubts = doubts::gather(&Facts {
        alignment,
        ranks,
        counts: &counts,
        absences: &absences.unexpected,
        forks: &forks,
        noise: settings.noise.as_ref().map(|noise| noise.path.as_path()),
        has_finding: cause.is_some(),
        has_other_tasks,
    });
    // Without all of its token ids a run cannot be lined up, and would only seem to have had other inputs.
    let lacks_files = alignment.dumps().any(losses::lacks_files);
    let is_misaligned = has_other_tasks || (lacks_files && is_about_inputs);
    let verdict = if cause.is_some() && !counts.are_unrelated() && !is_misaligned {
        Verdict::Diverged
    } else if doubts.is_empty() {
        Verdict::Match
    } else {
        Verdict::Inconclusive
    };
    Ruling { verdict, cause, doubts, forks, power, impact, counts, objections, filtered: absences.filtered }
}
