//! How much was compared, and whether that is enough to say "match".

use std::collections::BTreeSet;

use probe_core::dump::{Dump, Ending, Rank};
use probe_core::format::manifest::selects;
use probe_core::format::record::CallKind;
use probe_core::value::Name;
use rustc_hash::FxHashSet;
use serde::Serialize;

use super::{SIDES, StepView, losses, steps};
use crate::judge::Status;
use crate::measure::metrics::Basis;
use crate::measure::rank_pairs;
use crate::measure::values::Skip;
use crate::words::{counted, grouped, numbered, share, some_of};
use crate::{JudgedRank, import, replay};

/// A match needs this share of each side's tensors to have been compared.
const ENOUGH: f64 = 0.5;
/// With fewer of their modules in common, the runs are of different models and no op can be blamed.
const RELATED: f64 = 0.2;

/// Counts of tensors, in the steps and ranks that both sides have.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Coverage {
    pub ranks: usize,
    pub steps: usize,
    pub compared: u64,
    pub identical: u64,
    /// Compared by their sketches.
    pub from_summaries: u64,
    /// Compared by another tool's minimum, maximum, mean and norm.
    pub from_statistics: u64,
    pub target_only: u64,
    pub golden_only: u64,
    pub not_recorded: u64,
    /// On both sides, in forms that cannot be held against each other.
    pub not_comparable: u64,
}

#[derive(Default)]
pub struct Survey {
    pub coverage: Coverage,
    pub gaps: u64,
    /// Clauses, each of which rules out a match.
    pub doubts: Vec<String>,
    /// Clauses that do not.
    pub remarks: Vec<String>,
    pub unrelated: bool,
    /// The first step that lacks a record.
    pub first_loss: Option<u64>,
}

impl Coverage {
    pub fn sentence(&self) -> String {
        let counts = [
            (self.identical, "identical"),
            (self.from_summaries, "by their sketches"),
            (self.from_statistics, "by their statistics"),
            (self.target_only, "only in the target"),
            (self.golden_only, "only in the golden run"),
            (self.not_recorded, "not recorded"),
            (self.not_comparable, "not comparable"),
        ];
        let [within, beside] = [&counts[..3], &counts[3..]].map(|counts| {
            let parts = counts
                .iter()
                .filter(|(count, _)| *count > 0)
                .map(|(count, what)| format!("{} {what}", grouped(*count)));
            parts.collect::<Vec<_>>().join(", ")
        });
        let within = if within.is_empty() { within } else { format!(" ({within})") };
        let beside = if beside.is_empty() { "none was left out".into() } else { format!("left out {beside}") };
        let ranks = if self.ranks > 1 { format!(" of {} ranks", self.ranks) } else { String::new() };
        format!(
            "Compared {}{within} in {}{ranks}; {beside}.",
            counted(self.compared, "tensor"),
            counted(self.steps, "step")
        )
    }

    fn count(&mut self, status: Status) {
        match status {
            Status::Skipped(Skip::TargetOnly | Skip::Unaligned) => self.target_only += 1,
            Status::Skipped(Skip::GoldenOnly) => self.golden_only += 1,
            Status::Skipped(Skip::NotRecorded) => self.not_recorded += 1,
            Status::Skipped(_) => self.not_comparable += 1,
            _ => self.compared += 1,
        }
        self.identical += u64::from(status == Status::Identical);
    }
}

#[derive(Clone, Copy, Default)]
struct StepGaps {
    /// With the tensors whose summaries were no substitute for their elements.
    lost: u64,
    reduced: u64,
}

impl StepGaps {
    fn of(view: StepView<'_>, side: usize) -> Self {
        let needed_elements = |status| {
            matches!(
                status,
                Status::Skipped(Skip::Drowned | Skip::Unsplittable | Skip::NotRecorded | Skip::OtherLayout)
            )
        };
        let pairs = view.measured.pairs.iter().zip(&view.judged.assessments);
        let in_vain = pairs.filter(|(pair, assessment)| pair.is_reduced[side] && needed_elements(assessment.status));
        let reduced = view.measured.reduced[side].saturating_sub(in_vain.count() as u64);
        Self { lost: view.measured.gaps[side] - reduced, reduced }
    }
}

pub fn survey(dumps: [&Dump; 2], ranks: &[JudgedRank]) -> Survey {
    let mut survey = Survey::default();
    let mut of_modules = Coverage::default();
    let mut step_gaps = [StepGaps::default(); 2];
    for view in steps(ranks) {
        let is_bare = view.measured.calls.iter().any(|call| call.is_bare);
        for (index, pair) in view.measured.pairs.iter().enumerate().filter(|(_, pair)| pair.is_tensor) {
            let status = view.judged.assessments[index].status;
            survey.coverage.count(status);
            let call = &view.measured.calls[pair.call as usize];
            if call.kind == CallKind::Module
                && !is_bare
                && !matches!(status, Status::Skipped(Skip::NoRows | Skip::Rerouted))
            {
                of_modules.count(status);
            }
            let metrics = view.measured.difference(index).metrics();
            survey.coverage.from_summaries += u64::from(metrics.is_some_and(|m| m.basis == Basis::Sketch));
            survey.coverage.from_statistics += u64::from(metrics.is_some_and(|m| m.basis == Basis::Statistics));
        }
        for (side, total) in step_gaps.iter_mut().enumerate() {
            let gaps = StepGaps::of(view, side);
            if gaps.lost > 0 {
                survey.note_loss(view.measured.step);
            }
            total.lost = total.lost.saturating_add(gaps.lost);
            total.reduced += gaps.reduced;
        }
    }
    survey.coverage.ranks = ranks.len();
    survey.coverage.steps = steps(ranks).map(|view| view.measured.step).collect::<BTreeSet<_>>().len();
    for side in 0..2 {
        survey.add_losses(dumps[side], SIDES[side], step_gaps[side]);
    }
    survey.add_absent_steps_and_ranks(dumps);
    match replay::is_of_operators(dumps[1]) {
        true => survey.doubts.extend(dumps[1].ranks[0].manifest.settings.get(replay::NOT_REPLAYED).cloned()),
        false => survey.doubts.extend(steps(ranks).find_map(unchecked_result)),
    }
    let unpaired = survey.coverage.target_only + survey.coverage.golden_only;
    if unpaired > 0 && dumps.iter().all(|dump| import::origin(dump) == Some(import::CHECKPOINT)) {
        survey.doubts.push(format!(
            "{} in one checkpoint only",
            counted(unpaired, "tensor") + if unpaired == 1 { " is" } else { " are" }
        ));
    }
    let has_modules = of_modules.compared > 0;
    // Two back ends may split the same modules into quite different operators.
    let basis = if has_modules { of_modules } else { survey.coverage.clone() };
    survey.add_unmatched_calls(dumps, ranks, &basis, has_modules);
    survey
}

/// All may agree on the way, and the model still return something else.
fn unchecked_result(view: StepView<'_>) -> Option<String> {
    let (step, mut next) = (view.measured, 0);
    for group in step.pairs.chunk_by(|a, b| (a.call, a.is_output) == (b.call, b.is_output)) {
        let (call, statuses) =
            (&step.calls[group[0].call as usize], &view.judged.assessments[next..next + group.len()]);
        next += group.len();
        let is_result = group[0].is_output
            && call.parent.is_none()
            && call.kind != CallKind::Operator
            && !call.indexes.contains(&None);
        let is_unchecked = |status| matches!(status, Status::Skipped(why) if !matches!(why, Skip::Ignored | Skip::NotRecorded | Skip::NoRows));
        let mut tensors = group.iter().zip(statuses).filter(|(pair, _)| pair.is_tensor).peekable();
        if is_result && tensors.peek().is_some() && tensors.all(|(_, assessment)| is_unchecked(assessment.status)) {
            return Some(format!("no tensor that {} gives in step {} could be compared", call.label(), step.step));
        }
    }
    None
}

impl Survey {
    fn note_loss(&mut self, step: u64) {
        self.first_loss = Some(self.first_loss.map_or(step, |first| first.min(step)));
    }

    fn add_losses(&mut self, dump: &Dump, subject: &str, in_steps: StepGaps) {
        self.doubts.extend(losses::of(dump, subject));
        self.doubts.extend(losses::lost(dump, subject, in_steps.lost));
        self.remarks.extend(losses::reduced(dump, subject, in_steps.reduced));
        self.remarks.extend(losses::layers_only(dump, subject));
        self.gaps = self.gaps.saturating_add(in_steps.lost).saturating_add(in_steps.reduced);
        for rank in &dump.ranks {
            let lost_weights = rank.weights.iter().filter(|weight| weight.tensor.gap).count() as u64;
            if lost_weights > 0 {
                let weights = counted(lost_weights, "weight");
                self.doubts
                    .push(format!("{subject} lacks the summaries of {weights}, because {}", losses::cause(dump)));
            }
            self.gaps = self.gaps.saturating_add(rank.gaps_outside_steps());
            rank.gaps.iter().for_each(|gap| self.note_loss(gap.first_step));
        }
    }

    fn add_absent_steps_and_ranks(&mut self, dumps: [&Dump; 2]) {
        let pairs = rank_pairs(dumps[0], dumps[1]);
        for (has, lacks) in [(0, 1), (1, 0)] {
            let filter = &dumps[lacks].ranks[0].manifest.ranks;
            let is_paired = |rank: &Rank| pairs.iter().any(|pair| pair[has].number() == rank.number());
            let unpaired = dumps[has].ranks.iter().filter(|rank| !is_paired(rank)).map(|rank| u64::from(rank.number()));
            let (unexpected, filtered): (Vec<u64>, Vec<u64>) = unpaired.partition(|&rank| selects(filter, rank));
            let known = dumps[lacks].missing_ranks().len() == unexpected.len();
            self.add_absence(has, "rank", if known { &[] } else { &unexpected }, &filtered);

            let (mut unexpected, mut filtered) = (BTreeSet::new(), BTreeSet::new());
            for pair in pairs.iter().filter(|pair| pair[lacks].ending == Ending::Closed) {
                for &step in pair[has]
                    .steps
                    .iter()
                    .filter(|&&step| !pair[lacks].has_step(step) && !pair[lacks].is_cut_short(step))
                {
                    if selects(&pair[lacks].manifest.steps, step) { &mut unexpected } else { &mut filtered }
                        .insert(step);
                }
            }
            self.add_absence(has, "step", &Vec::from_iter(unexpected), &Vec::from_iter(filtered));
        }
    }

    fn add_absence(&mut self, has: usize, noun: &str, unexpected: &[u64], filtered: &[u64]) {
        if !unexpected.is_empty() {
            self.doubts.push(format!("only {} has {}", SIDES[has], numbered(noun, unexpected)));
        }
        if !filtered.is_empty() {
            self.remarks.push(format!("{}'s filter left out {}", SIDES[1 - has], numbered(noun, filtered)));
        }
    }

    fn add_unmatched_calls(&mut self, dumps: [&Dump; 2], ranks: &[JudgedRank], basis: &Coverage, by_modules: bool) {
        let (mut seen, mut only, mut common) = (FxHashSet::<&Name>::default(), [Vec::new(), Vec::new()], 0);
        for paired in [true, false] {
            let calls = steps(ranks).flat_map(|view| &view.measured.calls);
            // Any two models have a root, so that says nothing.
            for call in calls.filter(|call| !call.name.is_empty() && call.indexes.contains(&None) != paired) {
                match seen.insert(&call.name) {
                    true if paired => common += 1,
                    true => only[usize::from(call.indexes[0].is_none())].push(&call.name),
                    false => {}
                }
            }
        }
        let is_whole =
            self.first_loss.is_none() && dumps.iter().flat_map(|d| &d.ranks).all(|r| r.ending == Ending::Closed);
        let fewest = only[0].len().min(only[1].len());
        self.unrelated = fewest > 0 && (common as f64) < RELATED * (common + fewest) as f64;
        let shares = [(basis.target_only, 1), (basis.golden_only, 0)].map(|(alone, other)| {
            let is_filtered_out = dumps[other].ranks[0].manifest.leaves_modules_out();
            basis.compared as f64
                / (basis.compared + basis.not_comparable + if is_filtered_out { 0 } else { alone }).max(1) as f64
        });
        // One side may take several operators for the other's one, so the side with fewer is the measure.
        let least = if by_modules { shares[0].min(shares[1]) } else { shares[0].max(shares[1]) };
        if self.unrelated || (least < ENOUGH && (is_whole || self.doubts.is_empty())) {
            let clause = match self.coverage.steps {
                0 => "the dumps have no step of the same rank in common".into(),
                _ if basis.compared == 0 => "the dumps have no tensor in common".into(),
                _ => format!("the dumps have too little in common: {} of the tensors line up", share(least)),
            };
            self.doubts.insert(0, clause);
        }
        for side in (0..2).filter(|&side| !only[side].is_empty()) {
            self.remarks.push(format!("only {} has {}", SIDES[side], some_of(&only[side], 3)));
        }
    }
}
