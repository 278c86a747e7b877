//! Reasons not to say "match" although nothing was found, each with what would settle it.

use std::collections::BTreeMap;
use std::path::Path;

use probe_core::dump::{Ending, Phase};
use probe_core::format::record::CallKind;
use probe_core::value::Name;
use serde::Serialize;

use super::coverage::Counts;
use super::power::LooseCheck;
use super::spikes::Repeated;
use super::{Fork, ForkCause, JudgedRank, Status, StepView, last_step, notable_steps};
use crate::align::{Alignment, Skip};
use crate::base::losses::{self, Cause};
use crate::base::next_step::{Advice, Comparing, NextStep, Recording, Runs};
use crate::base::tuning::{ENOUGH_COVERAGE, GROSS_ERROR, STEPS_POOLED};
use crate::base::words::{counted, number, rounded, share, some_of};
use crate::base::{Both, Run, median};
use crate::measure::attention::Obstacle;
use crate::measure::step::MeasuredStep;
use crate::measure::values::Difference;
use crate::measure::weights::WeightPair;
use crate::semantics::callee::Purpose;
use crate::semantics::runs;
use crate::semantics::tokens::Unit;

const MOST_FORKS_TOLD: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum DoubtKind {
    LaterRun,
    LittleInCommon,
    IncompleteDump,
    LostRecords,
    MissingWork,
    OtherTasks,
    FusionsOff,
    NothingFinite,
    ResultNotCompared,
    NotLinedUp,
    NotReplayed,
    UnseenRows,
    UnseenUpdate,
    Fork,
    TooNoisy,
    OutputMoved,
    LoneRow,
    LooseAttention,
    Unsettled,
    StoppedEarly,
}

impl DoubtKind {
    /// Whether it is fair to add that the rest agrees.
    pub(crate) fn leaves_the_rest_standing(self) -> bool {
        !matches!(
            self,
            Self::TooNoisy | Self::OutputMoved | Self::NothingFinite | Self::LittleInCommon | Self::OtherTasks
        )
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Doubt {
    pub kind: DoubtKind,
    /// A clause.
    pub message: String,
    /// What would settle it.
    #[serde(serialize_with = "Advice::serialize_text")]
    pub next: Advice,
}

/// What the doubts are drawn from.
pub(super) struct Facts<'a> {
    pub alignment: &'a Alignment,
    pub ranks: &'a [JudgedRank],
    pub counts: &'a Counts,
    pub absences: &'a [String],
    pub forks: &'a [Fork],
    /// The second healthy run, if one was given.
    pub noise: Option<&'a Path>,
    /// If a fault was found, large errors need no doubt of their own.
    pub has_finding: bool,
    /// The first finding may only show that the workers of a pool took their tasks in another order.
    pub has_other_tasks: bool,
}

/// The weightiest first.
pub(super) fn gather(facts: &Facts<'_>) -> Vec<Doubt> {
    let sources = [
        later_runs,
        other_tasks,
        only_watched,
        losses,
        guessed_warm_up,
        fusions_off,
        missing_work,
        lone_backward_pass,
        nothing_finite,
        unchecked_result,
        unseen_layers,
        not_replayed,
        unseen_rows,
        unseen_update,
        forks,
        too_noisy,
        moved_output,
        near_miss,
        lone_row,
        loose_attention,
        unsettled,
        stopped_early,
    ];
    let mut doubts: Vec<Doubt> = sources.iter().flat_map(|source| source(facts)).collect();
    if let Some(doubt) = little_in_common(facts, doubts.is_empty()) {
        doubts.insert(0, doubt);
    }
    doubts
}

fn doubt(kind: DoubtKind, message: impl Into<String>, next: impl Into<Advice>) -> Doubt {
    Doubt { kind, message: message.into(), next: next.into() }
}

fn record(runs: impl Into<Runs>, with: Recording) -> NextStep {
    NextStep::Record { runs: runs.into(), with }
}

fn later_runs(&Facts { alignment, noise, .. }: &Facts<'_>) -> Vec<Doubt> {
    let named: Vec<&Path> = alignment.dumps().into_iter().map(|dump| dump.path.as_path()).chain(noise).collect();
    let of_dump = |dump| {
        let later = losses::later_run(dump, &named)?;
        let next = NextStep::Compare(Comparing::LaterRun { dump: later.clone() });
        Some(doubt(DoubtKind::LaterRun, losses::later_run_clause(dump, &later), next))
    };
    alignment.dumps().into_iter().filter_map(of_dump).collect()
}

fn losses(&Facts { alignment, counts, .. }: &Facts<'_>) -> Vec<Doubt> {
    let mut doubts = Vec::new();
    for run in Run::BOTH {
        let dump = alignment.dumps()[run];
        doubts.extend(losses::of(dump, run).into_iter().map(|loss| match loss.cause {
            Cause::Incomplete => {
                doubt(DoubtKind::IncompleteDump, loss.clause, NextStep::Check { dump: dump.path.clone() })
            }
            Cause::Bypassed => doubt(
                DoubtKind::LostRecords,
                loss.clause,
                NextStep::by_hand("start recording before the model is compiled or captured, or run it eagerly"),
            ),
            Cause::Dropped => doubt(DoubtKind::LostRecords, loss.clause, record(run, Recording::NoLoss)),
        }));
        let lost_weights = dump.ranks.iter().flat_map(|rank| &rank.weights).filter(|weight| weight.tensor.gap).count();
        let of_weights = (lost_weights > 0).then(|| {
            format!("{run} lacks the summaries of {}, because {}", counted(lost_weights, "weight"), losses::cause(dump))
        });
        let clauses = losses::lost(dump, run, counts.gaps[run].lost).into_iter().chain(of_weights);
        doubts.extend(clauses.map(|clause| doubt(DoubtKind::LostRecords, clause, losses::remedy(dump, run))));
    }
    // Values that are gathered from other steps show their gaps only here.
    if doubts.is_empty() && counts.coverage.not_recorded > 0 {
        let clause =
            format!("{} could not be compared for gaps in the dumps", counted(counts.coverage.not_recorded, "tensor"));
        doubts.push(doubt(DoubtKind::LostRecords, clause, record(Runs::Both, Recording::NoLoss)));
    }
    doubts
}

fn other_tasks(facts: &Facts<'_>) -> Vec<Doubt> {
    if !facts.has_other_tasks {
        return Vec::new();
    }
    let clause = "the workers of the two runs were handed other work, perhaps only in another order";
    vec![doubt(DoubtKind::OtherTasks, clause, NextStep::by_hand("run both programs with one worker"))]
}

/// If only one run has guessed, the other's steps show whether the guess was right.
fn guessed_warm_up(facts: &Facts<'_>) -> Vec<Doubt> {
    if !facts.alignment.dumps().all(runs::has_guessed_a_warm_up) {
        return Vec::new();
    }
    let clause = "both runs left out a pass that came just before a graph's capture, and that may have been real work";
    vec![doubt(
        DoubtKind::MissingWork,
        clause,
        NextStep::by_hand("warm the graph up with two passes, or mark the steps yourself"),
    )]
}

fn fusions_off(facts: &Facts<'_>) -> Vec<Doubt> {
    if !runs::has_fusions_off(facts.alignment.dumps().target) {
        return Vec::new();
    }
    let clause = "the target's fused kernels did not run, because it was recorded with --inside-fusions";
    vec![doubt(
        DoubtKind::FusionsOff,
        clause,
        record(Runs::Target, Recording::Fusions)
            .worded(|step| format!("{step}; a fault that then shows is in a fused kernel")),
    )]
}

fn missing_work(&Facts { alignment, counts, absences, .. }: &Facts<'_>) -> Vec<Doubt> {
    let next = NextStep::by_hand("give both runs the same work, or name the steps that count with `--step`");
    let mut doubts: Vec<_> =
        absences.iter().map(|clause| doubt(DoubtKind::MissingWork, clause, next.clone())).collect();
    for run in Run::BOTH {
        let alone = counts.coverage.only_in(run);
        if alone > 0 && alignment.dumps().all(runs::is_plain_files) {
            let clause = format!("{} lacks {} of {run}'s", run.other(), counted(alone, "tensor"));
            doubts.push(doubt(
                DoubtKind::MissingWork,
                clause,
                NextStep::by_hand("copy the missing files, or compare single files"),
            ));
        }
    }
    doubts
}

fn lone_backward_pass(&Facts { alignment, ranks, .. }: &Facts<'_>) -> Vec<Doubt> {
    let gradients =
        || notable_steps(ranks).flat_map(|view| &view.measured.calls).filter(|it| it.phase == Phase::Backward);
    // A run that was told to leave its backward pass out is named in the verdict.
    let lacks_it =
        |&run: &Run| !gradients().any(|call| call.is_in[run]) && !runs::left_backward_out(alignment.dumps()[run]);
    let lacking = Run::BOTH.into_iter().filter(|_| gradients().next().is_some()).find(lacks_it);
    let next = record(Runs::Both, Recording::Backward);
    let clause = lacking.map(|run| format!("only {} has a backward pass", run.other()));
    clause.map(|clause| doubt(DoubtKind::MissingWork, clause, next)).into_iter().collect()
}

/// The outputs of a step's outermost modules and saved values.
pub(super) fn results(step: &MeasuredStep) -> impl Iterator<Item = std::ops::Range<usize>> + '_ {
    step.groups().filter(|group| {
        let call = step.call_of(group.start);
        step.pairs[group.start].is_output
            && call.parent.is_none()
            && call.kind != CallKind::Operator
            && call.purpose != Purpose::Noise
            && call.phase == Phase::Forward
            && call.is_paired()
    })
}

fn nothing_finite(&Facts { alignment, ranks, .. }: &Facts<'_>) -> Vec<Doubt> {
    let in_step = |view: StepView<'_>| {
        let step = view.measured;
        let pair = results(step).flatten().find(|&pair| match step.difference(pair) {
            Difference::Floats(metrics) => metrics.shares_nan_or_inf && step.call_of(pair).kind == CallKind::Module,
            difference => *difference == Difference::Skipped(Skip::NothingFinite),
        })?;
        let clause =
            format!("both runs give NaN or infinity from {} in step {}", step.call_of(pair).label(), step.step);
        Some(doubt(DoubtKind::NothingFinite, clause, NextStep::Check { dump: alignment.dumps().golden.path.clone() }))
    };
    notable_steps(ranks).find_map(in_step).into_iter().collect()
}

/// All may agree on the way, and the model still return something else.
fn unchecked_result(&Facts { alignment, ranks, .. }: &Facts<'_>) -> Vec<Doubt> {
    let in_step = |view: StepView<'_>| {
        let step = view.measured;
        let is_unchecked = |pair: usize| match view.judged.assessments[pair].status {
            Status::Skipped(Skip::Ignored | Skip::NotRecorded | Skip::NoRows | Skip::Sampled | Skip::NothingFinite) => {
                false
            }
            status => matches!(status, Status::Skipped(_)),
        };
        let unchecked = results(step).filter(|group| !step.call_of(group.start).is_engines_pooler).find(|group| {
            let mut tensors = group.clone().filter(|&pair| step.pairs[pair].is_tensor).peekable();
            tensors.peek().is_some() && tensors.all(is_unchecked)
        });
        let unread =
            results(step).flatten().find(|&pair| view.judged.assessments[pair].status == Status::Skipped(Skip::Unread));
        let hidden = step
            .calls
            .iter()
            .find(|call| call.has_hidden_output && call.parent.is_none() && call.kind == CallKind::Module);
        let clause = match (unchecked, hidden, unread) {
            (Some(group), ..) => format!(
                "no tensor that {} gives in step {} could be compared",
                step.call_of(group.start).label(),
                step.step
            ),
            (None, Some(call), _) => format!("{} gives an object that could not be looked into", call.label()),
            (None, None, Some(pair)) => {
                format!("a part of what {} gives could not be read", step.call_of(pair).label())
            }
            (None, None, None) => return None,
        };
        Some(doubt(
            DoubtKind::ResultNotCompared,
            clause,
            record(Runs::Both, Recording::Tensors)
                .worded(|step| format!("{step}, and `save()` the result as a plain tensor")),
        ))
    };
    if runs::is_replay_of_operators(alignment.dumps().golden) {
        return Vec::new();
    }
    notable_steps(ranks).find_map(in_step).into_iter().collect()
}

fn unseen_layers(&Facts { alignment, ranks, .. }: &Facts<'_>) -> Vec<Doubt> {
    let mut is_seen = BTreeMap::<&Name, bool>::new();
    let wants_all = !runs::is_replay_of_some_layers(alignment.dumps().golden);
    for view in notable_steps(ranks).filter(|_| alignment.is_rearranged() && wants_all) {
        for (pair, assessment) in
            view.measured.pairs.iter().zip(&view.judged.assessments).filter(|(pair, _)| pair.is_output)
        {
            if let Some(block) = &view.measured.calls[pair.call as usize].block {
                *is_seen.entry(&block.name).or_default() |= !matches!(assessment.status, Status::Skipped(_));
            }
        }
    }
    let unseen = some_of(is_seen.into_iter().filter(|(_, is_seen)| !is_seen).map(|(layer, _)| layer), 3);
    if unseen.is_empty() {
        return Vec::new();
    }
    vec![doubt(
        DoubtKind::NotLinedUp,
        format!("nothing in {unseen} could be lined up"),
        NextStep::Compare(Comparing::Mapping),
    )]
}

fn not_replayed(facts: &Facts<'_>) -> Vec<Doubt> {
    let clause = runs::not_replayed(facts.alignment.dumps().golden);
    let next = record(Runs::Target, Recording::Weights).worded(|step| format!("{step}, or replay with `--model`"));
    clause.map(|clause| doubt(DoubtKind::NotReplayed, clause, next)).into_iter().collect()
}

fn unseen_rows(&Facts { alignment, counts, has_finding, .. }: &Facts<'_>) -> Vec<Doubt> {
    if counts.coverage.with_unseen_rows == 0 || has_finding {
        return Vec::new();
    }
    let (runs, why) = match runs::is_replay(alignment.dumps().golden) {
        true => (Runs::Target, "a replay can be given only the rows of a long prompt that were kept whole"),
        false => {
            (Runs::Both, "the runs kept a long prompt in different ways, so most of its rows could not be compared")
        }
    };
    vec![doubt(DoubtKind::UnseenRows, why, record(runs, Recording::AllRows))]
}

fn only_watched(facts: &Facts<'_>) -> Vec<Doubt> {
    let watched = Run::BOTH.into_iter().filter(|&run| runs::was_only_watched(facts.alignment.dumps()[run]));
    let of_run = |run| {
        let next = NextStep::by_hand("record it without `--watch`, or run `probe check` on it");
        doubt(DoubtKind::MissingWork, format!("{run} was only watched, and holds no value of the model"), next)
    };
    watched.map(of_run).collect()
}

fn unseen_update(facts: &Facts<'_>) -> Vec<Doubt> {
    let weights = facts.ranks.iter().flat_map(|rank| &rank.weights);
    let mut unseen =
        weights.filter(|it| it.update.may_be_unseen && !it.difference.is_identical() && !facts.has_finding);
    let of_weight = |weight: &WeightPair| {
        let run = weight.update.stale?;
        let (other, step) = (run.other(), weight.update.since[run.other()]?);
        let clause = format!("{other} changed {} before its step {step}, and {run} was not seen to", weight.path());
        let next = format!("check that {run} syncs its weights; a write through `.data` is seen only inside a load");
        Some(doubt(DoubtKind::UnseenUpdate, clause, NextStep::by_hand(next)))
    };
    unseen.find_map(of_weight).into_iter().collect()
}

fn forks(facts: &Facts<'_>) -> Vec<Doubt> {
    // Neither drafts nor beams can be made to follow.
    let requests = &facts.alignment.pairing().tokens.target.requests;
    let can_follow = !requests.iter().any(|request| request.speculates || request.beams.is_some());
    let follow = record(Runs::Target, Recording::Follow { golden: facts.alignment.dumps().golden.path.clone() });
    let of_fork = |fork: &Fork| {
        if let (ForkCause::WideMargin, Some(margins)) = (fork.cause, fork.margins) {
            let [target, golden] = margins.map(rounded);
            let clause = format!("{} by margins of {target} and {golden}, which is no near-tie", fork.beginning());
            return doubt(DoubtKind::Fork, clause, sharper_check(facts.alignment));
        }
        let why = match (fork.cause, fork.temperatures) {
            (ForkCause::Unknown, _) => {
                "and without the elements of the logits a near-tie cannot be told from a wrong choice".into()
            }
            (_, [Some(it), _]) if it > 0.0 => format!("where the target samples at temperature {}", number(it)),
            (_, [_, Some(it)]) if it > 0.0 => format!("where the golden run samples at temperature {}", number(it)),
            _ => "where the golden run did not take its best token".into(),
        };
        let otherwise =
            if fork.cause == ForkCause::Unknown { "record both with task=\"tensor\"" } else { "decode greedily" };
        let next = match can_follow {
            true => follow.clone().worded(|step| format!("{step}, or {otherwise}")),
            false => NextStep::by_hand(otherwise).into(),
        };
        doubt(DoubtKind::Fork, format!("{}, {why}", fork.beginning()), next)
    };
    let of_cause = |cause| facts.forks.iter().filter(move |fork| fork.cause == cause).take(MOST_FORKS_TOLD);
    [ForkCause::WideMargin, ForkCause::NotGreedy, ForkCause::Unknown]
        .into_iter()
        .flat_map(of_cause)
        .map(of_fork)
        .collect()
}

/// How far off the typical row of the model's floats is, where that is furthest, over all steps.
fn error_of_results(ranks: &[JudgedRank]) -> Option<(String, f32)> {
    let mut by_place = BTreeMap::<_, Vec<f32>>::new();
    for (place, errors) in ranks.iter().flat_map(|rank| &rank.tally.results) {
        let weighted = errors.iter().flat_map(|&(error, weight)| std::iter::repeat_n(error, weight as usize));
        by_place.entry(place).or_default().extend(weighted);
    }
    let medians = by_place.into_iter().map(|((op, slot), errors)| (format!("{slot} of {op}"), median(errors)));
    medians.max_by(|(_, a), (_, b)| a.total_cmp(b))
}

/// What would judge each op without the error upstream, or with less rounding.
fn sharper_check(alignment: &Alignment) -> Advice {
    let dumps = alignment.dumps();
    if runs::is_replay(dumps.golden) {
        NextStep::by_hand("run the target in float32").into()
    } else {
        NextStep::Replay(runs::replay_of_target(dumps)).into()
    }
}

/// What would let attention be computed again, or else any sharper check.
fn way_around(obstacle: Option<Obstacle>, alignment: &Alignment) -> Advice {
    match obstacle {
        Some(Obstacle::Summaries) => record(Runs::Both, Recording::Tensors).into(),
        Some(Obstacle::SomeRows | Obstacle::SketchedRow) => record(Runs::Both, Recording::AllRows).into(),
        Some(Obstacle::UnrecordedKeys) => record(Runs::Both, Recording::AllSteps)
            .worded(|step| format!("{step}, so that the dump holds all that is cached")),
        _ => sharper_check(alignment),
    }
}

fn moved_output(&Facts { alignment, ranks, has_finding, .. }: &Facts<'_>) -> Vec<Doubt> {
    let moved = ranks.iter().filter_map(|rank| rank.moved_output.as_ref());
    let Some(it) = moved.max_by(|a, b| a.moved.total_cmp(&b.moved)).filter(|_| !has_finding) else { return Vec::new() };
    let token = it
        .token
        .map(|token| format!(" (request {}, position {})", alignment.request_name(token.request), token.position));
    let clause = format!(
        "the logits of step {}{} are off by {}, where the errors of all ops together would explain {}",
        it.place.step,
        token.unwrap_or_default(),
        share(it.moved),
        share(it.explained)
    );
    vec![doubt(DoubtKind::OutputMoved, clause, sharper_check(alignment))]
}

fn near_miss(&Facts { alignment, ranks, has_finding, .. }: &Facts<'_>) -> Vec<Doubt> {
    let near_misses = ranks.iter().filter_map(|rank| rank.near_miss.as_ref());
    let (Some(it), false) = (near_misses.max_by(|a, b| a.lead.total_cmp(&b.lead)), has_finding) else {
        return Vec::new();
    };
    let clause = format!(
        "{} is off by {} in step {} (request {}, position {}), which is near its limit, and that token's logits are {:.0} times further off than usual",
        it.place.name(),
        share(it.error),
        it.place.step,
        alignment.request_name(it.token.request),
        it.token.position,
        it.lead
    );
    vec![doubt(DoubtKind::OutputMoved, clause, sharper_check(alignment))]
}

fn lone_row(&Facts { alignment, ranks, has_finding, .. }: &Facts<'_>) -> Vec<Doubt> {
    let lone_rows = ranks.iter().filter_map(|rank| rank.lone_row.as_ref());
    let (Some(it), false) = (lone_rows.min_by_key(|it| it.place.step), has_finding) else { return Vec::new() };
    let token =
        alignment.rows(it.place.rank, it.place.step).and_then(|rows| *rows.rows(Unit::Token).get(it.suspect.row)?);
    let token = token.map(|it| format!(" (request {}, position {})", alignment.request_name(it.request), it.position));
    let clause = format!(
        "one token's row of {} is off by {} in step {}{}, which may be a fault: that is {:.1} times what its input would give, and the op's sound rows reach only {:.1}",
        it.place.name(),
        share(it.suspect.error),
        it.place.step,
        token.unwrap_or_default(),
        it.suspect.growth,
        it.sound.largest_growth
    );
    vec![doubt(DoubtKind::LoneRow, clause, way_around(it.suspect.obstacle, alignment))]
}

fn loosest(ranks: &[JudgedRank], is_wanted: fn(&LooseCheck) -> bool) -> Option<&LooseCheck> {
    let checks = ranks.iter().flat_map(|rank| &rank.loose_checks).filter(|check| is_wanted(check));
    checks.max_by(|a, b| a.catches.total_cmp(&b.catches))
}

fn loose_attention(&Facts { alignment, ranks, has_finding, .. }: &Facts<'_>) -> Vec<Doubt> {
    let Some(check) = loosest(ranks, |check| check.obstacle.is_some()).filter(|_| !has_finding) else {
        return Vec::new();
    };
    let why = check.obstacle.map_or("", Obstacle::reason);
    let (name, step, error) = (check.place.name(), check.place.step, share(check.catches));
    let clause = match check.near_miss.map(share) {
        Some(error) => format!(
            "{name} is off by {error} in step {step}, which may be a fault; it could not be computed again, since {why}"
        ),
        None => {
            format!("{name} could not be computed again, since {why}, and a fault of {error} in step {step} would pass")
        }
    };
    vec![doubt(DoubtKind::LooseAttention, clause, way_around(check.obstacle, alignment))]
}

fn too_noisy(&Facts { alignment, ranks, has_finding, .. }: &Facts<'_>) -> Vec<Doubt> {
    let weak_place = loosest(ranks, |check| check.obstacle.is_none()).map(|check| {
        format!("the noise at {} is so large that a wholly wrong result there would pass", check.place.name())
    });
    let gross_result = error_of_results(ranks)
        .filter(|&(_, error)| error > GROSS_ERROR)
        .map(|(result, error)| format!("{result} is off by {}, although no single op stands out", share(error)));
    let clause = gross_result.or(weak_place).filter(|_| !has_finding);
    clause.map(|clause| doubt(DoubtKind::TooNoisy, clause, sharper_check(alignment))).into_iter().collect()
}

/// One token near a limit is luck, and the steps after it tell. A run may end before they have.
fn unsettled(&Facts { ranks, has_finding, .. }: &Facts<'_>) -> Vec<Doubt> {
    let in_rank = |rank: &JudgedRank| {
        let Repeated { op, steps: [before, last], .. } = rank.tally.spikes.first_unsettled()?;
        let clause = format!(
            "{op} is near its limit in steps {before} and {last}, and the run ends before that can be told from luck"
        );
        Some(doubt(
            DoubtKind::Unsettled,
            clause,
            NextStep::by_hand(format!("generate {STEPS_POOLED} more tokens in both runs")),
        ))
    };
    ranks.iter().filter(|_| !has_finding).find_map(in_rank).into_iter().collect()
}

fn stopped_early(&Facts { alignment, ranks, .. }: &Facts<'_>) -> Vec<Doubt> {
    if ranks.iter().zip(&alignment.ranks).all(|(judged, pair)| judged.tally.steps.len() == pair.steps.len()) {
        return Vec::new();
    }
    let last = last_step(ranks);
    let clause = format!("the steps after {last} were not compared, as --first asks");
    vec![doubt(DoubtKind::StoppedEarly, clause, NextStep::Compare(Comparing::AllSteps))]
}

fn little_in_common(&Facts { alignment, counts, .. }: &Facts<'_>, is_only_doubt: bool) -> Option<Doubt> {
    let dumps = alignment.dumps();
    let by_modules = counts.of_modules.compared > 0;
    let tensors = if by_modules { &counts.of_modules } else { &counts.coverage };
    let shares = Both::from_fn(|run| {
        let alone = if dumps[run.other()].ranks[0].manifest.leaves_modules_out() { 0 } else { tensors.only_in(run) };
        tensors.compared as f64 / (tensors.compared + tensors.not_comparable + alone).max(1) as f64
    });
    // One run may take several operators for the other's one, so the run with fewer is the measure.
    let lined_up = if by_modules { shares.target.min(shares.golden) } else { shares.target.max(shares.golden) };
    // What was lost cannot line up, and the loss is then the better thing to say.
    let are_whole = counts.first_loss.is_none()
        && dumps.all(|dump| dump.ranks.iter().all(|rank| rank.ending == Ending::Closed && rank.gaps.is_empty()));
    // Two filters may have kept other layers, and then only the tokens are left to agree.
    let has_other_ops = counts.of_ops.compared == 0 && Run::BOTH.iter().all(|&run| counts.of_ops.only_in(run) > 0);
    if !counts.are_unrelated() && !has_other_ops && (lined_up >= ENOUGH_COVERAGE || !(are_whole || is_only_doubt)) {
        return None;
    }
    let clause = match counts.coverage.steps {
        0 => "the dumps have no step of the same rank in common".into(),
        _ if tensors.compared == 0 => "the dumps have no tensor in common".into(),
        _ if has_other_ops => "the dumps have only saved values in common, and no op".into(),
        _ => format!("the dumps have too little in common: {} of the tensors line up", share(lined_up)),
    };
    Some(doubt(
        DoubtKind::LittleInCommon,
        clause,
        NextStep::Compare(Comparing::Mapping)
            .worded(|step| format!("check that these are the right dumps; if so, {step}")),
    ))
}
