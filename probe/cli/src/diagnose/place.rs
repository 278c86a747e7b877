//! The third stage: both sides are recorded with the same tokens and compared, by layers first if need be.

use std::path::Path;

use anyhow::{Result, bail};
use probe_compare::base::next_step::{NextStep, Recording};
use probe_compare::judge::{Doubt, Verdict};
use probe_compare::report::diagnosis::Stage;
use probe_compare::semantics::paths;
use probe_compare::{Both, Comparison, Run};

use super::journal::typed;
use super::recording::{Recorded, Work};
use super::{Diagnosis, disk, words};
use crate::{Command, parsed};

/// Each takes less room than the one before.
const WAYS_TO_RECORD: [&[&str]; 3] = [&[], &["--layers-only"], &["--layers-only", "--task=statistics"]];

const ALL_ROWS: &str = "--rows=all";

pub struct Compared {
    pub comparison: Comparison,
    /// With these, `probe view` gives the same verdict.
    pub flags: Vec<String>,
    pub target: Recorded,
    /// `None` after a replay.
    pub golden: Option<Recorded>,
}

impl Diagnosis {
    /// A program or a dump has prompts of its own, so it goes first and the other side takes its tokens.
    fn record_both(&mut self, flags: Both<&[String]>, work: &Work) -> Result<Both<Recorded>> {
        let first = if self.side(Run::Golden).is_server() { Run::Target } else { Run::Golden };
        let leader = self.record(first, flags[first], work, None)?;
        let is_followed = !self.side(first).is_server();
        let follower = match leader.is_cut_short {
            true => leader.clone(),
            false => self.record(first.other(), flags[first.other()], work, is_followed.then_some(&leader.path))?,
        };
        Ok(Both::from_fn(|run| if run == first { leader.clone() } else { follower.clone() }))
    }

    /// Takes the first way that fits the budget. Also returns whether that keeps the layers' results only.
    pub(super) fn within_the_budget<T: Clone + IntoIterator<Item = Recorded>>(
        &mut self,
        wants_all_rows: bool,
        mut record: impl FnMut(&mut Self, &[String]) -> Result<T>,
    ) -> Result<(T, bool)> {
        for flags in wants_all_rows.then_some(&[ALL_ROWS][..]).into_iter().chain(WAYS_TO_RECORD) {
            let dumps = record(self, &words(flags.iter().copied()))?;
            let Some(too_large) = dumps.clone().into_iter().find(|dump| dump.is_cut_short) else {
                return Ok((dumps, flags.contains(&"--layers-only")));
            };
            if !too_large.path.starts_with(&self.folder) {
                bail!(
                    "{}: recording was stopped at its share of the budget; raise --max-bytes, or start that server with --layers-only",
                    too_large.path.display()
                );
            }
            self.journal.say("That does not fit the budget, so less is kept.");
            dumps.into_iter().for_each(|dump| self.discard(&dump.path));
        }
        bail!("even summaries of the layers do not fit {}; raise --max-bytes", indicatif::DecimalBytes(self.budget))
    }

    pub(super) fn discard(&mut self, dump: &Path) {
        if dump.starts_with(&self.folder) {
            disk::remove(dump);
            self.recorded.retain(|kept| kept != dump);
        }
    }

    pub(super) fn find_the_place(&mut self, work: &Work) -> Result<Compared> {
        self.journal.begin(Stage::Place);
        let (dumps, is_by_layers) =
            self.within_the_budget(false, |it, flags| it.record_both(Both::new(flags, flags), work))?;
        let compared = self.compare(dumps)?;
        let wants_all_rows =
            |doubt: &Doubt| matches!(doubt.next.step, NextStep::Record { with: Recording::AllRows, .. });
        let report = &compared.comparison.report;
        if report.verdict == Verdict::Inconclusive && report.doubts.iter().any(wants_all_rows) && !is_by_layers {
            self.journal.say("Both are recorded again, with every row.");
            let with_all_rows = self.record_and_compare(Both::from_fn(|_| words([ALL_ROWS])), work)?;
            return Ok(with_all_rows.unwrap_or(compared));
        }
        let place = compared.comparison.report.first_divergence.as_ref().map(|it| &it.place).filter(|_| is_by_layers);
        let layers = place.and_then(|place| {
            Both::new(place.module.as_ref(), place.golden_module.as_ref()).map(|it| paths::layer_around(it?)).complete()
        });
        let Some(layers) = layers else { return Ok(compared) };
        self.journal.say("That layer is recorded again, with all that is inside it.");
        let inside = self.zoom(layers.map(|layer| vec![format!("--modules={layer}")]), work)?;
        Ok(inside.unwrap_or(compared))
    }

    /// Records both sides again with these flags. `None` unless that fits the budget, and shows a divergence too.
    pub(super) fn zoom(&mut self, flags: Both<Vec<String>>, work: &Work) -> Result<Option<Compared>> {
        Ok(self.record_and_compare(flags, work)?.filter(|it| it.comparison.report.verdict == Verdict::Diverged))
    }

    fn record_and_compare(&mut self, flags: Both<Vec<String>>, work: &Work) -> Result<Option<Compared>> {
        let dumps = self.record_both(flags.as_ref().map(Vec::as_slice), work)?;
        if dumps.as_ref().any(|dump| dump.is_cut_short) {
            dumps.into_iter().filter(|dump| dump.is_cut_short).for_each(|dump| self.discard(&dump.path));
            return Ok(None);
        }
        self.compare(dumps).map(Some)
    }

    /// What `compare` and `replay` are both given.
    pub(super) fn judging_flags(&self, target: &Recorded) -> Vec<String> {
        let precision = self.options.precision.map(|precision| format!("--precision={precision}"));
        precision.into_iter().chain(target.steps.map(|(first, last)| format!("--step={first}-{last}"))).collect()
    }

    fn compare(&mut self, Both { target, golden }: Both<Recorded>) -> Result<Compared> {
        let flags = self.judging_flags(&target);
        let mut words = words(["compare", &target.path.to_string_lossy(), &golden.path.to_string_lossy()]);
        words.extend(flags.iter().cloned().chain(self.options.reports.redact.then(|| "--redact".into())));
        self.journal.command(&typed(&words));
        let Command::Compare(arguments) = parsed(&words)? else { bail!("this is no `probe compare`") };
        let comparison = arguments.comparison_for_a_report()?;
        self.journal.say_briefly(&comparison.report);
        Ok(Compared { comparison, flags, target, golden: Some(golden) })
    }
}
