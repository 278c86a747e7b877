//! The fourth stage: the comparison's own next steps are followed, and a match is confirmed by a replay.

use anyhow::{Result, bail};
use probe_compare::base::next_step::{Advice, NextStep, Recording, Replay, Runs};
use probe_compare::base::place::Place;
use probe_compare::explain::{Note, NoteKind};
use probe_compare::import::hub;
use probe_compare::judge::Verdict;
use probe_compare::report::Report;
use probe_compare::report::diagnosis::Stage;
use probe_compare::semantics::{paths, runs};
use probe_compare::{Both, Run, export};

use super::journal::typed;
use super::place::Compared;
use super::recording::{Recorded, Work};
use super::{Diagnosis, words};
use crate::{Command, parsed};

pub fn caution(report: &mut Report, text: impl Into<String>) {
    report.notes.insert(0, Note { kind: NoteKind::Caution, text: text.into() });
}

/// Advice that was followed is no next step any more.
fn strike_out(report: &mut Report, followed: &Advice) {
    report.next_steps.retain(|advice| advice != followed);
    report.first_divergence.iter_mut().for_each(|it| it.evidence.retain(|(_, text)| *text != followed.text));
}

fn without_the_verdict(summary: &str) -> &str {
    summary.split_once(": ").map_or(summary, |(_, rest)| rest).trim_end_matches('.')
}

/// One run may have a module inside what the other has as one.
fn is_same_place(a: &Place, b: &Place) -> bool {
    let names = |place: &Place| {
        [place.module.clone(), place.golden_module.clone()]
            .into_iter()
            .flatten()
            .filter(|it| !it.is_empty())
            .collect::<Vec<_>>()
    };
    a.module == b.module
        || names(a).iter().any(|a| names(b).iter().any(|b| paths::is_within(a, b) || paths::is_within(b, a)))
}

impl Diagnosis {
    /// The user's choice, or else the checkpoint that a run names if this machine has it.
    pub(super) fn model_at_hand(&self, named: Option<&str>) -> Option<String> {
        self.options.model.clone().or(named.filter(|name| hub::folder_of(name).is_some()).map(String::from))
    }

    pub(super) fn replay(&mut self, dump: &Recorded, model: &str, narrowed: Option<&Replay>) -> Result<Compared> {
        self.stop_server();
        let (kept, flags) = (self.new_path("replay"), self.judging_flags(dump));
        let mut words =
            words(["replay", &dump.path.to_string_lossy(), "--model", model, "--dump-path", &kept.to_string_lossy()]);
        words.extend(narrowed.and_then(|it| it.layer).map(|layer| format!("--layers={layer}")));
        words.extend(narrowed.and_then(|it| it.request.as_ref()).map(|request| format!("--request={request}")));
        words.extend(self.options.python.iter().map(|python| format!("--python={}", python.display())));
        words.extend(flags.iter().cloned().chain(self.options.reports.redact.then(|| "--redact".into())));
        self.journal.command(&typed(&words));
        let Command::Replay(arguments) = parsed(&words)? else { bail!("this is no `probe replay`") };
        let comparison = arguments.comparison_for_a_report(self.python.clone(), self.options.model.is_some())?;
        self.journal.say_briefly(&comparison.report);
        Ok(Compared { comparison, flags, target: dump.clone(), golden: None })
    }

    /// A stage that fails must not cost the user what the stages before it have found.
    fn or_caution<T>(&mut self, what: &str, result: Result<T>) -> Option<T> {
        super::cleanup::give_way_to_a_signal();
        let failed = |error| {
            let text = format!("{what} failed: {error:#}");
            self.journal.say(&text);
            self.cautions.push(text);
        };
        result.map_err(failed).ok()
    }

    pub(super) fn find_the_cause(&mut self, mut compared: Compared, work: &Work) -> Compared {
        self.journal.begin(Stage::Cause);
        let dumps = compared.comparison.alignment.dumps();
        // A target that was loaded from a wrong checkpoint agrees with that one.
        let model = self.model_at_hand(
            runs::checkpoint(dumps.golden).filter(|it| hub::folder_of(it).is_some()).or(runs::checkpoint(dumps.target)),
        );
        let report = &mut compared.comparison.report;
        let wants_a_replay = report.next_steps.iter().any(|advice| matches!(advice.step, NextStep::Replay(_)));
        match (&model, report.verdict) {
            (Some(model), Verdict::Diverged) => self.try_the_usual_mistakes(&mut compared, model),
            (Some(model), Verdict::Match) => compared = self.confirm(compared, model),
            (Some(model), Verdict::Inconclusive) if wants_a_replay => compared = self.confirm(compared, model),
            (None, Verdict::Match) => {
                caution(report, "No replay has confirmed this, since the model is not at hand; --model names it.")
            }
            _ => {}
        }
        if compared.comparison.report.verdict == Verdict::Diverged {
            self.look_at_the_operators(&mut compared, work);
            self.write_a_reproducer(&mut compared, model.as_deref());
        }
        compared
    }

    fn try_the_usual_mistakes(&mut self, compared: &mut Compared, model: &str) {
        let report = &mut compared.comparison.report;
        let advised = report.next_steps.iter().find(|advice| matches!(advice.step, NextStep::Replay(_))).cloned();
        let Some(advice @ Advice { step: NextStep::Replay(narrowed), .. }) = &advised else { return };
        let replayed = self.replay(&compared.target, model, Some(narrowed));
        let Some(replayed) = self.or_caution("The replay", replayed) else { return };
        strike_out(report, advice);
        let (replayed, Some(divergence)) = (&replayed.comparison.report, &mut report.first_divergence) else { return };
        let mut faults = replayed.faults.iter().map(|fault| &fault.first).chain(&replayed.first_divergence);
        match faults.find(|fault| is_same_place(&fault.place, &divergence.place)).map(|fault| &fault.looks_like) {
            Some(Some(cause)) if cause.is_cause() => {
                report.summary = format!("{}; {}.", report.summary.trim_end_matches('.'), cause.text);
                divergence.evidence.retain(|(label, _)| *label != "looks like");
                divergence.evidence.insert(0, ("cause", cause.text.clone()));
                divergence.looks_like = Some(cause.clone());
            }
            Some(_) => caution(report, "A replay shows this fault too, and none of the usual mistakes explains it."),
            None if replayed.verdict == Verdict::Match => caution(
                report,
                "A replay finds nothing wrong in the target there, so it may be the golden run that differs from the checkpoint.",
            ),
            None => caution(report, format!("A replay does not show this fault. Its verdict is {}", replayed.summary)),
        }
    }

    /// A replay judges each op without the error upstream, and so sees what the comparison could not.
    fn confirm(&mut self, mut compared: Compared, model: &str) -> Compared {
        let replayed = self.replay(&compared.target, model, None);
        let Some(mut replayed) = self.or_caution("The replay", replayed) else { return compared };
        let (report, of_replay) = (&mut compared.comparison.report, &mut replayed.comparison.report);
        let settles_every_doubt = report.doubts.iter().all(|doubt| matches!(doubt.next.step, NextStep::Replay(_)));
        let why = match (of_replay.verdict, report.verdict) {
            (Verdict::Match, Verdict::Match) => {
                caution(report, format!("A replay confirms it: {}.", without_the_verdict(&of_replay.summary)));
                return compared;
            }
            (Verdict::Match, _) if settles_every_doubt => {
                format!("A replay has settled what the comparison left open; that was {}", report.summary)
            }
            (Verdict::Diverged, _) => match self.drop_shared_faults(of_replay, compared.golden.as_ref(), model) {
                Shared::None => "The comparison with the golden run did not show this fault, and a replay does.".into(),
                Shared::All => {
                    let what = without_the_verdict(&of_replay.summary);
                    caution(
                        report,
                        format!(
                            "Both runs differ from the checkpoint {model} in the same places; the first is this: {what}."
                        ),
                    );
                    return compared;
                }
                Shared::Some(own) => {
                    report.verdict = Verdict::Inconclusive;
                    report.summary = format!(
                        "inconclusive because a replay shows a fault that the golden run may not share: {own}."
                    );
                    return compared;
                }
            },
            _ => {
                caution(report, format!("A replay did not settle it. Its verdict is {}", of_replay.summary));
                return compared;
            }
        };
        (of_replay.differing_settings, of_replay.impact) = (report.differing_settings.clone(), report.impact.clone());
        caution(of_replay, why);
        replayed
    }

    /// Both programs may have changed the model on purpose, and then neither agrees with its checkpoint.
    fn drop_shared_faults(&mut self, of_target: &Report, golden: Option<&Recorded>, model: &str) -> Shared {
        let Some(golden) = golden else { return Shared::None };
        let replayed = self.replay(golden, model, None);
        let Some(of_golden) = self.or_caution("The replay of the golden run", replayed) else {
            return Shared::Some(without_the_verdict(&of_target.summary).into());
        };
        let (golden_faults, kept) =
            (&of_golden.comparison.report.faults, &of_golden.comparison.alignment.dumps().golden.path);
        self.discard(kept);
        let is_shared = |place: &Place| golden_faults.iter().any(|fault| is_same_place(&fault.first.place, place));
        match (
            of_target.first_divergence.as_ref().is_some_and(|it| is_shared(&it.place)),
            of_target.faults.iter().find(|it| !is_shared(&it.first.place)),
        ) {
            (false, _) => Shared::None,
            (true, None) => Shared::All,
            (true, Some(own)) => Shared::Some(own.line()),
        }
    }

    fn look_at_the_operators(&mut self, compared: &mut Compared, work: &Work) {
        let report = &mut compared.comparison.report;
        let is_of_operators =
            |advice: &&Advice| matches!(advice.step, NextStep::Record { with: Recording::Operators { .. }, .. });
        let advised: Vec<Advice> = report.next_steps.iter().filter(is_of_operators).cloned().collect();
        if report.first_divergence.as_ref().and_then(|it| it.looks_like.as_ref()).is_some_and(|it| it.is_cause()) {
            return advised.iter().for_each(|advice| strike_out(report, advice));
        }
        let flags = Both::from_fn(|run| advised.iter().find_map(|advice| self.flags_for_operators(&advice.step, run)));
        let Some(flags) = flags.complete() else { return };
        let zoomed = self.zoom(flags, work);
        let Some(zoomed) = self.or_caution("Recording the operators", zoomed) else { return };
        advised.iter().for_each(|advice| strike_out(report, advice));
        let Some((zoomed, divergence)) = zoomed.map(|it| it.comparison.report).zip(report.first_divergence.as_mut())
        else {
            return;
        };
        let Some(operator) = zoomed
            .first_divergence
            .filter(|it| it.place.op != divergence.place.op && is_same_place(&it.place, &divergence.place))
        else {
            return;
        };
        divergence.evidence.push(("operator", without_the_verdict(&zoomed.summary).into()));
        divergence.evidence.extend(operator.evidence.iter().filter(|(label, _)| *label == "source").cloned());
        self.operator = Some(operator);
    }

    fn flags_for_operators(&self, step: &NextStep, run: Run) -> Option<Vec<String>> {
        let NextStep::Record { runs, with: Recording::Operators { module, steps: (_, last), .. } } = step else {
            return None;
        };
        if !(*runs == Runs::Both || *runs == run.into()) || !self.side(run).is_command() {
            return None;
        }
        let mut flags = words(["--level=mix"]);
        flags.extend((!module.is_empty()).then(|| format!("--modules={module}")));
        // A server that is started anew counts its steps anew. A program is recorded from its start, so that it can be followed.
        flags.extend((!self.side(run).is_server()).then(|| format!("--step=0-{last}")));
        Some(flags)
    }

    pub(super) fn write_a_reproducer(&mut self, compared: &mut Compared, model: Option<&str>) {
        let folder = self.folder.join("reproducer");
        // Many faults lie in no op that could be run alone, and those have no reproducer.
        if !self.options.reports.redact && export::reproducer(&compared.comparison, model, &folder).is_ok() {
            self.journal.say(&format!("{} holds the op's tensors, and a script that runs it.", folder.display()));
        }
    }
}

/// Which of the faults that a replay shows in the target it also shows in the golden run.
enum Shared {
    /// Not the first.
    None,
    All,
    /// It holds one that may be the target's own, in words.
    Some(String),
}
