//! What is kept of a rank once it is judged.

use std::collections::BTreeSet;
use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::archive::{Archive, ArchiveEntry, ArchivedStep};
use super::bits::FirstDifference;
use super::lone_rows::LoneRow;
use super::near_misses::NearMiss;
use super::power::LooseCheck;
use super::seen::SeenEvents;
use super::tally::Tally;
use super::witness::MovedOutput;
use super::{Finding, JudgedStep, Kind, PooledFault, Power};
use crate::base::Result;
use crate::measure::step::MeasuredStep;
use crate::measure::weights::WeightPair;
use crate::semantics::tokens::Token;

#[derive(Default)]
pub struct JudgedRank {
    pub rank: u32,
    pub weights: Vec<WeightPair>,
    pub tally: Tally,
    /// Something hides what ran before its outermost calls: a filter, or an earlier stage of a pipeline.
    pub(crate) starts_unseen: bool,
    pub(crate) is_replay: bool,
    pub(crate) power: Option<Power>,
    pub(super) loose_checks: Vec<LooseCheck>,
    pub(super) moved_output: Option<MovedOutput>,
    pub(super) pooled_fault: Option<PooledFault>,
    pub(super) near_miss: Option<NearMiss>,
    pub(super) lone_row: Option<LoneRow>,
    pub(super) first_difference: Option<FirstDifference>,
    /// In ascending order.
    notable: Vec<Notable>,
    archive: Option<Arc<Archive>>,
    /// One for each step, if there is an archive.
    archive_entries: Vec<ArchiveEntry>,
}

struct Notable {
    step: ArchivedStep,
    /// What first shows in it. `None` for a step that stays because of a finding.
    new_events: Option<Vec<u64>>,
}

/// One step of one rank, with all that was found out about it.
#[derive(Clone, Copy)]
pub struct StepView<'a> {
    pub rank: &'a JudgedRank,
    pub measured: &'a MeasuredStep,
    pub judged: &'a JudgedStep,
}

/// What the ranks so far have shown.
#[derive(Default)]
pub struct Shown {
    seen: SeenEvents,
    tokens: FxHashSet<std::result::Result<Token, (u64, u32)>>,
}

impl JudgedRank {
    pub(crate) fn new(rank: u32, weights: Vec<WeightPair>, archive: Option<Arc<Archive>>) -> Self {
        Self { rank, weights, archive, ..Self::default() }
    }

    pub(super) fn add(&mut self, measured: MeasuredStep, judged: JudgedStep, seen: &mut SeenEvents) -> Result<()> {
        // A replay lists every fault, and any other comparison only the first.
        let has_finding = !judged.findings.is_empty() && (self.is_replay || self.tally.steps_with_findings.is_empty());
        self.tally.add(&measured, &judged);
        self.archive_entries.extend(self.archive.as_ref().map(|archive| archive.add(&measured, &judged)).transpose()?);
        let new_events = seen.add_step(&measured, &judged);
        let new_events = if has_finding { None } else { Some(new_events) };
        if new_events.as_ref().is_none_or(|events| !events.is_empty()) {
            self.notable.push(Notable { step: ArchivedStep { measured, judged }, new_events });
        }
        Ok(())
    }

    /// Lets go of what an earlier rank has shown too. Several may hold the logits of one token, and so may several
    /// steps of a run that has no cache.
    pub(crate) fn forget_repeats(&mut self, shown: &mut Shown) {
        self.notable.retain_mut(|it| it.new_events.take().is_none_or(|events| !shown.seen.add(events).is_empty()));
        self.tally.impacts.retain_mut(|(place, impact)| {
            impact.tokens.retain(|it| shown.tokens.insert(it.token.ok_or((place.step, it.row))));
            let is_of_the_whole_step = !impact.cosines.is_empty() || impact.psnr.is_some();
            !impact.tokens.is_empty() || (is_of_the_whole_step && shown.tokens.insert(Err((place.step, u32::MAX))))
        });
        self.tally.impacts.shrink_to_fit();
    }

    /// `None` for a step that was not compared, and unless `Options::keeps_every_step` was set.
    pub fn step(&self, number: u64) -> Result<Option<ArchivedStep>> {
        let entry = self.tally.steps.binary_search(&number).ok().and_then(|index| self.archive_entries.get(index));
        self.archive.as_ref().zip(entry).map(|(archive, &entry)| archive.read(entry)).transpose()
    }
}

/// Each step of each rank, read back from the archive.
pub fn every_step(ranks: &[JudgedRank]) -> impl Iterator<Item = Result<(&JudgedRank, ArchivedStep)>> {
    let numbered = ranks.iter().flat_map(|rank| rank.tally.steps.iter().map(move |&number| (rank, number)));
    numbered.filter_map(|(rank, number)| Some(rank.step(number).transpose()?.map(|step| (rank, step))))
}

/// The steps in which something shows for the first time, which `seen.rs` defines. Counts are in the tallies.
pub fn notable_steps(ranks: &[JudgedRank]) -> impl Iterator<Item = StepView<'_>> {
    ranks.iter().flat_map(|rank| rank.notable.iter().map(|notable| notable.step.view(rank)))
}

/// Every pair of those steps.
pub fn notable_pairs(ranks: &[JudgedRank]) -> impl Iterator<Item = (StepView<'_>, usize)> {
    notable_steps(ranks).flat_map(|view| (0..view.measured.pairs.len()).map(move |pair| (view, pair)))
}

/// The earliest in its step. A pipeline stage whose input differs comes after the stage that made that input.
pub fn first_finding(ranks: &[JudgedRank]) -> Option<(StepView<'_>, &Finding)> {
    let firsts = notable_steps(ranks).filter_map(|view| Some((view, view.judged.findings.first()?)));
    firsts.min_by_key(|(view, finding)| {
        let is_handed_on = finding.kind == Kind::Input && view.measured.rank != ranks[0].rank;
        (view.measured.step, is_handed_on, finding.pair.unwrap_or(usize::MAX), view.measured.rank)
    })
}

pub(crate) fn last_step(ranks: &[JudgedRank]) -> u64 {
    ranks.iter().filter_map(|rank| rank.tally.steps.last().copied()).max().unwrap_or(0)
}

/// If findings show in one request alone, and there are others: that request, and how many were judged.
pub(crate) fn lone_wrong_request(ranks: &[JudgedRank]) -> Option<(u32, usize)> {
    let over_ranks = |of: fn(&Tally) -> &BTreeSet<u32>| {
        ranks.iter().flat_map(|rank| of(&rank.tally)).copied().collect::<BTreeSet<_>>()
    };
    let (wrong, all) = (over_ranks(|tally| &tally.wrong_requests), over_ranks(|tally| &tally.requests));
    let &request = wrong.first()?;
    (wrong.len() == 1 && all.len() > 1).then_some((request, all.len()))
}
