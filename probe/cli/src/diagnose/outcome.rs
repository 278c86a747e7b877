//! How a diagnosis ends: its sentence, its files, and a text for a bug report.

use std::path::Path;

use anyhow::Result;
use probe_answers::gaps::{Gap, Position};
use probe_answers::server::SHOWN_CANDIDATES;
use probe_answers::verdict::Judgement;
use probe_compare::Both;
use probe_compare::base::next_step::NextStep;
use probe_compare::base::words::printable;
use probe_compare::explain::{Note, NoteKind};
use probe_compare::judge::Verdict;
use probe_compare::report::diagnosis::Entry;
use probe_compare::report::texts::{Candidate, Measure, Text, Texts, Word};
use probe_compare::report::{Divergence, Report, SettingDifference, settings_sentence};
use probe_viewer::Site;
use serde::Serialize;

use super::Diagnosis;
use super::place::Compared;
use crate::terminal::{Page, QUIET};
use crate::{Exit, compare, files};

const EVIDENCE_IN_A_BUG_REPORT: usize = 6;

#[expect(clippy::large_enum_variant, reason = "there is one in a process")]
pub enum Outcome {
    Compared(Compared),
    /// No tensor was compared. The lines are its evidence.
    Told(Report, Vec<(&'static str, String)>),
}

impl Outcome {
    pub fn told(verdict: Verdict, summary: String, settings: Vec<SettingDifference>) -> Self {
        Self::Told(Report { differing_settings: settings, ..Report::without_tensors(verdict, summary) }, Vec::new())
    }

    pub fn with_evidence(mut self, lines: &[(&'static str, String)]) -> Self {
        if let Self::Told(_, evidence) = &mut self {
            evidence.extend_from_slice(lines);
        }
        self
    }

    pub fn with_advice(mut self, advice: &str) -> Self {
        self.report().next_steps.push(NextStep::by_hand(advice).into());
        self.with_evidence(&[("next", advice.into())])
    }

    pub fn report(&mut self) -> &mut Report {
        match self {
            Self::Compared(compared) => &mut compared.comparison.report,
            Self::Told(report, _) => report,
        }
    }
}

/// `compare`'s JSON, with two more keys.
#[derive(Serialize)]
struct Json<'a> {
    #[serde(flatten)]
    report: &'a Report,
    answers: Option<&'a Judgement>,
    diagnosis: About<'a>,
}

#[derive(Serialize)]
struct About<'a> {
    folder: &'a Path,
    stages: &'a [Entry],
    operator: Option<&'a Divergence>,
    bug_report: &'a str,
}

impl Diagnosis {
    pub(super) fn finish(mut self, mut outcome: Outcome, answers: Option<Judgement>) -> Result<Exit> {
        self.stop_server();
        let hidden = self.cautions.iter().map(|text| self.journal.secrets.hide(text));
        outcome.report().notes.splice(0..0, hidden.map(|text| Note { kind: NoteKind::Caution, text }));
        let report = outcome.report().clone();
        let (mut page, evidence) = match &outcome {
            Outcome::Compared(_) => {
                (compare::page(&report), report.first_divergence.iter().flat_map(|it| it.evidence.clone()).collect())
            }
            Outcome::Told(_, evidence) => (page_without_tensors(&report, evidence), evidence.clone()),
        };
        let bug_report = self.bug_report(&report, &evidence);
        let about = About {
            folder: &self.folder,
            stages: &self.journal.entries,
            operator: self.operator.as_ref(),
            bug_report: &bug_report,
        };
        let json = Json { report: &report, answers: answers.as_ref(), diagnosis: about };
        let texts = answers.as_ref().map(texts_of);
        let [json_path, html_path, text_path] =
            ["report.json", "report.html", "bug-report.txt"].map(|name| self.folder.join(name));
        page.gap();
        page.styled(
            QUIET,
            &format!(
                "The report is {}, and {} is a text to paste into a bug report.",
                html_path.display(),
                text_path.display()
            ),
        );
        crate::terminal::tell(QUIET, "");
        page.print()?;

        for path in [Some(&json_path), self.options.reports.json.as_ref()] {
            files::write_json(path, &json)?;
        }
        files::write(Some(&text_path), |out| Ok(out.write_all(bug_report.as_bytes())?))?;
        let story = probe_viewer::Diagnosis { stages: self.journal.entries, texts };
        let html = match outcome {
            Outcome::Compared(Compared { comparison, flags, .. }) => {
                let site = Site::of_comparison(comparison, self.options.reports.redact).with_view_flags(Some(flags));
                probe_viewer::html(&site.with_diagnosis(story))?
            }
            Outcome::Told(..) => probe_viewer::html_without_dumps(&report, evidence, story),
        };
        for path in [Some(&html_path), self.options.reports.html.as_ref()] {
            files::write(path, |out| Ok(out.write_all(html.as_bytes())?))?;
        }
        Ok(report.verdict.into())
    }

    fn bug_report(&self, report: &Report, evidence: &[(&'static str, String)]) -> String {
        let mut lines = vec![format!("probe {}: {}", env!("CARGO_PKG_VERSION"), report.summary), String::new()];
        lines.push(format!("target: {}", self.options.target));
        lines.extend(self.options.golden.iter().map(|golden| format!("golden: {golden}")));
        lines.extend(self.versions.iter().cloned().chain(settings_sentence(&report.differing_settings)));
        lines.push(String::new());
        lines.extend(evidence.iter().take(EVIDENCE_IN_A_BUG_REPORT).map(|(label, text)| format!("{label}: {text}")));
        lines.iter().map(|line| printable(&self.journal.secrets.hide(line)) + "\n").collect()
    }
}

fn page_without_tensors(report: &Report, evidence: &[(&'static str, String)]) -> Page {
    let mut page = Page::default();
    page.verdict(compare::style_of(report.verdict), &report.summary);
    report.notes.iter().for_each(|note| page.line(&note.text));
    page.gap();
    page.labelled(evidence);
    page.gap();
    settings_sentence(&report.differing_settings).iter().for_each(|sentence| page.line(sentence));
    page
}

fn texts_of(judgement: &Judgement) -> Texts {
    let word = |at: &Position| Word {
        position: at.position as u32,
        text: Some(at.golden.taken.word.clone()),
        moved: at.error.map(Into::into),
        likeliest: Some(Both::new(&at.target, &at.golden).map(|choice| {
            let candidates = choice.likeliest.iter().take(SHOWN_CANDIDATES);
            candidates.map(|it| Candidate { word: it.token.word.clone(), logprob: it.logprob.into() }).collect()
        })),
        step: None,
    };
    let text = |gap: &Gap| Text {
        name: gap.name.clone(),
        worst: gap.typical.into(),
        words: gap.positions.iter().map(word).collect(),
    };
    Texts::of(Measure::LogprobError, judgement.limit, judgement.prompts.iter().map(text))
}
