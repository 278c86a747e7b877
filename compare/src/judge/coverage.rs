//! How much was compared.

use std::collections::BTreeSet;

use probe_core::format::record::CallKind;
use probe_core::value::Name;
use rustc_hash::FxHashSet;
use serde::Serialize;

use super::{JudgedRank, JudgedStep, Status, notable_steps};
use crate::align::Skip;
use crate::base::tuning::RELATED_MODULES;
use crate::base::{Both, Run};
use crate::measure::metrics::Basis;
use crate::measure::step::MeasuredStep;
use crate::measure::thinned::OtherRows;

/// Counts of tensors, in the steps and ranks that both runs have.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Coverage {
    pub ranks: usize,
    pub steps: usize,
    pub compared: u64,
    pub identical: u64,
    /// Compared by their sketches.
    pub from_summaries: u64,
    /// Of a long prompt: compared by some whole rows, and by sketches of the others.
    pub from_some_rows: u64,
    /// Those of them whose other rows could not be compared.
    pub with_unseen_rows: u64,
    /// Compared by another tool's minimum, maximum, mean and norm.
    pub from_statistics: u64,
    pub target_only: u64,
    pub golden_only: u64,
    pub not_recorded: u64,
    /// In both runs, in forms that cannot be held against each other.
    pub not_comparable: u64,
    /// These two are of the results of attention that differ: those that could be computed again, and the others.
    pub attention_recomputed: u64,
    pub attention_bounded: u64,
}

/// A run's gaps inside the steps that were compared.
#[derive(Clone, Copy, Default)]
pub struct Gaps {
    /// With the tensors whose summaries were no substitute for their elements.
    pub lost: u64,
    pub reduced: u64,
}

#[derive(Default)]
pub struct Counts {
    pub coverage: Coverage,
    /// The same for modules alone: two back ends may split the same modules into quite different operators.
    pub of_modules: Coverage,
    /// Without saved values.
    pub(super) of_ops: Coverage,
    pub gaps: Both<Gaps>,
    /// The first compared step that has lost a tensor.
    pub first_loss: Option<u64>,
    /// The names of the calls that only one run makes, and how many both make.
    pub only_in: Both<Vec<Name>>,
    common_calls: usize,
}

impl Coverage {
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

    fn merge(&mut self, other: &Self) {
        self.compared += other.compared;
        self.identical += other.identical;
        self.from_summaries += other.from_summaries;
        self.from_some_rows += other.from_some_rows;
        self.with_unseen_rows += other.with_unseen_rows;
        self.from_statistics += other.from_statistics;
        self.target_only += other.target_only;
        self.golden_only += other.golden_only;
        self.not_recorded += other.not_recorded;
        self.not_comparable += other.not_comparable;
        self.attention_recomputed += other.attention_recomputed;
        self.attention_bounded += other.attention_bounded;
    }

    pub(super) fn only_in(&self, run: Run) -> u64 {
        Both::new(self.target_only, self.golden_only)[run]
    }
}

impl Counts {
    pub fn of(ranks: &[JudgedRank]) -> Self {
        let mut counts = Self::default();
        ranks.iter().for_each(|rank| counts.merge(&rank.tally.counts));
        counts.coverage.ranks = ranks.len();
        counts.coverage.steps = ranks.iter().flat_map(|rank| &rank.tally.steps).collect::<BTreeSet<_>>().len();

        // Any two models have a root, so that says nothing.
        let named = || notable_steps(ranks).flat_map(|view| &view.measured.calls).filter(|call| !call.name.is_empty());
        let mut seen: FxHashSet<_> = named().filter(|call| call.is_paired()).map(|call| &call.address).collect();
        counts.common_calls = seen.len();
        for call in named().filter(|call| !call.is_paired() && seen.insert(&call.address)) {
            counts.only_in[if call.is_in.target { Run::Target } else { Run::Golden }].push(call.name.clone());
        }
        counts
    }

    /// The runs are of different models, so no op can be blamed.
    pub fn are_unrelated(&self) -> bool {
        let fewest = self.only_in.target.len().min(self.only_in.golden.len());
        fewest > 0 && (self.common_calls as f64) < RELATED_MODULES * (self.common_calls + fewest) as f64
    }

    fn merge(&mut self, other: &Self) {
        self.coverage.merge(&other.coverage);
        self.of_modules.merge(&other.of_modules);
        self.of_ops.merge(&other.of_ops);
        self.first_loss = self.first_loss.into_iter().chain(other.first_loss).min();
        for run in Run::BOTH {
            self.gaps[run].lost = self.gaps[run].lost.saturating_add(other.gaps[run].lost);
            self.gaps[run].reduced += other.gaps[run].reduced;
        }
    }

    pub(super) fn add(&mut self, step: &MeasuredStep, judged: &JudgedStep) {
        let has_bare_modules = step.calls.iter().any(|call| call.is_bare);
        for result in step.differing_attention() {
            self.coverage.attention_recomputed += u64::from(result.obstacle.is_none());
            self.coverage.attention_bounded += u64::from(result.obstacle.is_some());
        }
        let mut reduced_in_vain = Both::<u64>::default();
        for (index, pair) in step.pairs.iter().enumerate().filter(|(_, pair)| pair.is_tensor) {
            let status = judged.assessments[index].status;
            self.coverage.count(status);
            if step.call_of(index).kind != CallKind::Saved {
                self.of_ops.count(status);
            }
            let is_expected = matches!(status, Status::Skipped(Skip::NoRows | Skip::Rerouted | Skip::NothingFinite));
            if step.call_of(index).kind == CallKind::Module && !has_bare_modules && !is_expected {
                self.of_modules.count(status);
            }
            let basis = step.difference(index).metrics().map(|metrics| metrics.basis);
            self.coverage.from_summaries += u64::from(basis == Some(Basis::Sketch));
            let other_rows = step.difference(index).metrics().and_then(|metrics| metrics.other_rows);
            self.coverage.from_some_rows += u64::from(other_rows.is_some());
            self.coverage.with_unseen_rows +=
                u64::from(other_rows == Some(OtherRows::Unseen) || status == Status::Skipped(Skip::Thinned));
            self.coverage.from_statistics += u64::from(basis == Some(Basis::Statistics));
            if matches!(
                status,
                Status::Skipped(Skip::HugeValues | Skip::Unsplittable | Skip::NotRecorded | Skip::OtherLayout)
            ) {
                reduced_in_vain = Both::from_fn(|run| reduced_in_vain[run] + u64::from(pair.is_reduced[run]));
            }
        }
        for run in Run::BOTH {
            let reduced = step.reduced[run].saturating_sub(reduced_in_vain[run]);
            let lost = step.gaps[run] - reduced;
            if lost > 0 {
                self.first_loss = Some(self.first_loss.map_or(step.step, |first| first.min(step.step)));
            }
            self.gaps[run].lost = self.gaps[run].lost.saturating_add(lost);
            self.gaps[run].reduced += reduced;
        }
    }
}
