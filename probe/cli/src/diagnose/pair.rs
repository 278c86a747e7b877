//! The course of a diagnosis that has a golden side.

use anyhow::{Result, bail};
use probe_answers::verdict::{Cause, Judgement};
use probe_compare::Run;
use probe_compare::base::words::{rounded, sentence, some_of};
use probe_compare::judge::Verdict;
use probe_compare::report::diagnosis::Stage;

use super::answers::Asked;
use super::cause::caution;
use super::outcome::Outcome;
use super::place::Compared;
use super::recording::Work;
use super::side::Side;
use super::{Diagnosis, HOW_TO_RECORD, cleanup};

/// The recorded logits show the gap of the answers if their largest KL reaches this share of that prompt's mean.
const SHARE_OF_THE_GAP: f64 = 0.25;
const PROMPTS_NAMED: usize = 4;

impl Diagnosis {
    pub(super) fn with_a_golden_side(&mut self) -> Result<(Outcome, Option<Judgement>)> {
        if Run::BOTH.into_iter().all(|run| self.side(run).is_server()) {
            let asked = self.ask_both()?;
            Run::BOTH.into_iter().for_each(|run| self.note_versions(run, &asked.facts[run].settings));
            return Ok((self.after_the_answers(&asked), asked.judgement));
        }
        if let Some(run) = Run::BOTH.into_iter().find(|&run| matches!(self.side(run), Side::Address { dump: None, .. }))
        {
            bail!("{run} gives only answers, and {} only tensors. To record the server, {HOW_TO_RECORD}", run.other());
        }
        Ok((Outcome::Compared(self.place_and_cause(&Work::default())?), None))
    }

    fn place_and_cause(&mut self, work: &Work) -> Result<Compared> {
        let compared = self.find_the_place(work)?;
        for run in Run::BOTH {
            self.note_versions(run, &compared.comparison.alignment.dumps()[run].ranks[0].manifest.settings);
        }
        Ok(if self.options.until > Stage::Place { self.find_the_cause(compared, work) } else { compared })
    }

    fn after_the_answers(&mut self, asked: &Asked) -> Outcome {
        let Some(answers) = &asked.judgement else {
            let summary = "inconclusive because only the settings were compared, as --until asks.";
            return Outcome::told(Verdict::Inconclusive, summary.into(), asked.settings.clone());
        };
        let by_answers = Outcome::told(answers.verdict, answers.summary.clone(), asked.settings.clone())
            .with_evidence(&answers.evidence);
        let unrecordable = Run::BOTH.into_iter().find(|&run| asked.facts[run].dump.is_none());
        if let Some(cause @ (Cause::ChatTemplate | Cause::Tokenizer)) = answers.cause {
            let advice = match cause {
                Cause::ChatTemplate => {
                    "give both the same chat template; or look past it, with plain text in `--prompts`"
                }
                _ => "give both the same tokenizer; or look past it, with `prompt_token_ids` in `--prompts`",
            };
            return by_answers.with_advice(advice);
        } else if self.options.until == Stage::Answers {
            return by_answers.with_advice("leave out `--until` to record both runs, and to judge every op");
        } else if unrecordable == Some(Run::Target) {
            self.caution_on_answers(asked, answers);
            return by_answers.with_advice(&format!("to judge every op, record the target: {HOW_TO_RECORD}"));
        }
        let recorded = match unrecordable {
            Some(_) => self.replay_for_the_golden_run(&asked.work),
            None => self.place_and_cause(&asked.work).map(Some),
        };
        cleanup::give_way_to_a_signal();
        match recorded {
            Ok(Some(compared)) => self.weigh(compared, asked, answers, by_answers),
            Ok(None) => {
                self.caution_on_answers(asked, answers);
                by_answers.with_advice(&format!(
                    "to judge every op, name the checkpoint with `--model`, or record the golden run: {HOW_TO_RECORD}"
                ))
            }
            Err(error) => {
                crate::terminal::complain_of(&error);
                self.cautions.push(format!("No tensor could be compared: {error:#}."));
                by_answers
            }
        }
    }

    /// What answers alone cannot know.
    fn caution_on_answers(&mut self, asked: &Asked, answers: &Judgement) {
        let text = match answers.verdict {
            Verdict::Match => {
                "Only answers were seen. They miss a small fault, and one that needs other prompts or more load."
            }
            _ if asked.settings.iter().any(|it| it.name == "served_model") => {
                "Only answers were seen, and the servers name other models. Other weights, or a quantisation that --precision has not named, would look the same."
            }
            _ => {
                "Only answers were seen. A quantisation that a server does not tell of would look the same; --precision names it."
            }
        };
        self.cautions.push(text.into());
    }

    /// The tensors decide, unless the answers have shown something that the recorded run lacks.
    fn weigh(&mut self, mut compared: Compared, asked: &Asked, answers: &Judgement, by_answers: Outcome) -> Outcome {
        let report = &mut compared.comparison.report;
        report.differing_settings.clone_from(&asked.settings);
        let recorded = format!(
            "The prompts that were recorded are {}.",
            some_of(asked.work.names.iter().map(|name| format!("{name:?}")), PROMPTS_NAMED)
        );
        let recorded_kl = report.impact.as_ref().and_then(|impact| impact.kl_max).map_or(0.0, |kl| kl.0);
        let is_of_logits = matches!(answers.cause, None | Some(Cause::Logprobs));
        let shows_the_gap =
            answers.chosen_gap().filter(|gap| is_of_logits && recorded_kl >= SHARE_OF_THE_GAP * gap.kl_mean);
        match (report.verdict, answers.verdict, shows_the_gap) {
            (Verdict::Diverged, ..) | (_, Verdict::Match, _) | (Verdict::Inconclusive, Verdict::Inconclusive, _) => {
                self.cautions.push(recorded);
            }
            (Verdict::Match, _, Some(gap)) => {
                let text = format!(
                    "After the prompt {:?} the log-probabilities are off by {}, and the tensors show that rounding alone does that.",
                    gap.name,
                    rounded(gap.typical)
                );
                caution(report, text);
                self.cautions.push(recorded);
            }
            (_, _, _) => {
                self.cautions.push(sentence(&format!(
                    "recording that prompt has shown no place; its verdict is {}",
                    report.summary.trim_end_matches('.')
                )));
                return by_answers.with_advice(
                    "the fault may come and go, which `probe run --watch` is for, or lie after the logits",
                );
            }
        }
        Outcome::Compared(compared)
    }
}
