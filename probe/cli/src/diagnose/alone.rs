//! The course of a diagnosis in which a replay stands in for the golden run.

use anyhow::Result;
use probe_compare::base::words::some_of;
use probe_compare::diagnose::check::{Checkup, Kind, check};
use probe_compare::judge::Verdict;
use probe_compare::report::diagnosis::Stage;
use probe_compare::semantics::runs;
use probe_compare::{Run, import};

use super::journal::typed;
use super::outcome::Outcome;
use super::place::Compared;
use super::recording::{Recorded, Work};
use super::{Diagnosis, HOW_TO_RECORD, words};
use crate::terminal::with_progress;

const PROMPTS_NAMED: usize = 8;

impl Diagnosis {
    pub(super) fn alone(&mut self) -> Result<Outcome> {
        let mut work = Work::default();
        if self.target.is_server() {
            let facts;
            (facts, work) = self.ask_the_target_alone()?;
            self.note_versions(Run::Target, &facts.settings);
            if work.batches.is_empty() {
                let summary = "inconclusive because the target was not recorded, and its answers alone have nothing to be held against.";
                let outcome = Outcome::told(Verdict::Inconclusive, summary.into(), Vec::new());
                return Ok(
                    outcome.with_advice(&format!("give a `--golden` server; or record the target: {HOW_TO_RECORD}"))
                );
            }
            let names = some_of(work.names.iter().map(|name| format!("{name:?}")), PROMPTS_NAMED);
            self.cautions.push(format!(
                "The prompts were {names}. With no golden run, the tokenizer and the chat template go unchecked."
            ));
        }
        let (recorded, model) = self.record_the_target(&work)?;
        let checkup = self.check(&recorded)?;
        let replayed = model.map(|model| self.replay_in_full(&recorded, &model)).transpose();
        let first = checkup.findings.first();
        let of_check = first.map(|finding| {
            (finding.sentence(checkup.has_ranks), finding.evidence(checkup.has_ranks, &recorded.path.to_string_lossy()))
        });
        // A model may talk garbage although it is computed rightly.
        let is_a_fault = first.is_some_and(|finding| finding.kind != Kind::Garbage);
        Ok(match (replayed, of_check) {
            (Ok(Some(compared)), Some((sentence, _)))
                if !is_a_fault || compared.comparison.report.verdict == Verdict::Diverged =>
            {
                self.cautions.push(format!("`probe check` adds this. {sentence}"));
                Outcome::Compared(compared)
            }
            (Ok(Some(compared)), None) => Outcome::Compared(compared),
            (_, Some((sentence, evidence))) if is_a_fault => {
                Outcome::told(Verdict::Diverged, format!("diverged a{}", &sentence[1..]), Vec::new())
                    .with_evidence(&evidence)
            }
            (Err(error), _) => return Err(error),
            (_, of_check) => {
                self.cautions.push(of_check.map_or(checkup.summary, |(sentence, _)| sentence));
                let summary = "inconclusive because there is no golden run, and no model at hand for a replay.";
                Outcome::told(Verdict::Inconclusive, summary.into(), Vec::new())
                    .with_advice("give `--golden`, or name the checkpoint with `--model`")
            }
        })
    }

    /// For a golden server that gives only answers. `None` if no model is at hand.
    pub(super) fn replay_for_the_golden_run(&mut self, work: &Work) -> Result<Option<Compared>> {
        let (recorded, model) = self.record_the_target(work)?;
        model.map(|model| self.replay_in_full(&recorded, &model)).transpose()
    }

    /// Also returns the model that it can be replayed with.
    fn record_the_target(&mut self, work: &Work) -> Result<(Recorded, Option<String>)> {
        self.journal.begin(Stage::Place);
        // A replay is given only the rows that are whole.
        let ([recorded], _) =
            self.within_the_budget(true, |it, flags| Ok([it.record(Run::Target, flags, work, None)?]))?;
        let dump = import::open(&recorded.path)?;
        self.note_versions(Run::Target, &dump.ranks[0].manifest.settings);
        Ok((recorded, self.model_at_hand(runs::checkpoint(&dump))))
    }

    fn check(&mut self, recorded: &Recorded) -> Result<Checkup> {
        self.journal.command(&typed(&words(["check", &recorded.path.to_string_lossy()])));
        let redact = self.options.reports.redact;
        let dump = probe_compare::open(&recorded.path, redact)?;
        let checkup = with_progress("checking", |progress| check(&dump, redact, progress))?;
        self.journal.say(&checkup.summary);
        Ok(checkup)
    }

    fn replay_in_full(&mut self, recorded: &Recorded, model: &str) -> Result<Compared> {
        let mut compared = self.replay(recorded, model, None)?;
        if compared.comparison.report.verdict == Verdict::Diverged && self.options.until > Stage::Place {
            self.journal.begin(Stage::Cause);
            self.write_a_reproducer(&mut compared, Some(model));
        }
        Ok(compared)
    }
}
