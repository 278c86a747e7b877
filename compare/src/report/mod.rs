//! What a comparison found, as plain data. Its serialised form is `--json`, whose keys scripts rely on.

mod alignment;
mod coverage;
pub mod csv;
mod explain;
mod faults;
pub mod figures;
pub mod losses;
pub mod msprobe_csv;
mod notes;
pub mod recorded;

use std::collections::{BTreeMap, BTreeSet};

use probe_core::dump::Dump;
use probe_core::value::Name;
use serde::Serialize;

pub use coverage::Coverage;
pub use faults::Fault;
use figures::{Figures, Number};

use crate::align::Alignment;
use crate::align::forks::Fork;
use crate::judge::{Finding, JudgedStep, Kind, Settings};
use crate::measure::step::MeasuredStep;
use crate::place::Place;
use crate::words::{counted, sentence, share};
use crate::{JudgedRank, Result};

pub const SIDES: [&str; 2] = ["the target", "the golden run"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Match,
    Diverged,
    Inconclusive,
}

#[derive(Clone, Debug, Serialize)]
pub struct Divergence {
    #[serde(flatten)]
    pub place: Place,
    pub kind: Kind,
    /// The request and the position of the token that is furthest off, where rows are tokens.
    pub request: Option<Name>,
    pub position: Option<u32>,
    pub looks_like: Option<crate::symptom::Symptom>,
    pub metrics: Option<Figures>,
    /// The largest relative error that rounding would have explained.
    pub explained: Option<Number>,
    /// Labelled lines: what went in, what came out, and so on.
    #[serde(skip)]
    pub evidence: Vec<(&'static str, String)>,
    /// The values around it, in the order of execution.
    #[serde(skip)]
    pub context: Vec<Line>,
}

#[derive(Clone, Debug)]
pub struct Line {
    pub op: Name,
    pub slot: Name,
    pub error: String,
    pub explained: String,
    pub status: String,
    pub is_culprit: bool,
}

#[derive(Clone, Debug, Serialize)]
pub struct SettingDifference {
    pub name: String,
    pub target: Option<String>,
    pub golden: Option<String>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Report {
    pub verdict: Verdict,
    /// One sentence, which starts with the verdict's word.
    pub summary: String,
    pub first_divergence: Option<Divergence>,
    /// Of a replay: each op at fault, the worst first.
    pub faults: Vec<Fault>,
    pub forks: Vec<Fork>,
    /// The recipes that are more than a value's own name.
    pub mapping: BTreeMap<String, String>,
    pub gaps: u64,
    pub coverage: Coverage,
    pub notes: Vec<String>,
    pub differing_settings: Vec<SettingDifference>,
    #[serde(skip)]
    pub is_redacted: bool,
}

/// One step of one rank, with all that was found out about it.
#[derive(Clone, Copy)]
pub struct StepView<'a> {
    pub rank: &'a JudgedRank,
    pub measured: &'a MeasuredStep,
    pub judged: &'a JudgedStep,
}

pub fn steps(ranks: &[JudgedRank]) -> impl Iterator<Item = StepView<'_>> {
    ranks.iter().flat_map(|rank| {
        rank.measured.steps.iter().zip(&rank.judged).map(move |(measured, judged)| StepView { rank, measured, judged })
    })
}

/// The earliest in its step. A pipeline stage whose input differs comes after the stage that made that input.
pub fn first_finding(ranks: &[JudgedRank]) -> Option<(StepView<'_>, &Finding)> {
    let firsts = steps(ranks).filter_map(|view| Some((view, view.judged.findings.first()?)));
    firsts.min_by_key(|(view, finding)| {
        let is_handed_on = finding.kind == Kind::Input && view.measured.rank != ranks[0].measured.rank;
        (view.measured.step, is_handed_on, finding.pair.unwrap_or(usize::MAX), view.measured.rank)
    })
}

pub fn build(
    dumps: [&Dump; 2],
    ranks: &[JudgedRank],
    alignment: &Alignment,
    settings: &Settings,
    redact: bool,
) -> Result<Report> {
    let mut survey = coverage::survey(dumps, ranks);
    let explain = |(view, finding)| explain::explain(dumps, alignment, view, finding, redact);
    let explained = first_finding(ranks).map(explain).transpose()?;
    let forks = alignment::forks(alignment, explained.as_ref().map(|(_, divergence)| divergence.place.step), redact);
    let explained = alignment::faulty_fork(&forks, explained);
    alignment::add_to_survey(&mut survey, alignment, &forks, ranks, redact);
    let (mut doubts, mut notes) = (survey.doubts, Vec::new());
    let (verdict, summary, first_divergence) = match explained {
        Some((sentence, divergence)) if !survey.unrelated => {
            let place = &divergence.place;
            let rank =
                if dumps[0].ranks.len() > 1 || place.rank > 0 { format!(", rank {}", place.rank) } else { "".into() };
            let token = divergence.request.as_ref().zip(divergence.position).filter(|_| alignment.is_by_token);
            let token = token
                .map(|(request, position)| format!(" (request {request}, position {position})"))
                .unwrap_or_default();
            if survey.first_loss.is_some_and(|step| step <= place.step) {
                notes.push("Records are missing at or before this step, so the divergence may start earlier.".into());
            }
            (Verdict::Diverged, format!("diverged at step {}{rank}{token}: {sentence}.", place.step), Some(divergence))
        }
        _ if doubts.is_empty() => (Verdict::Match, match_sentence(ranks, &survey.coverage), None),
        explained => {
            let seen =
                if survey.coverage.compared > 0 && explained.is_none() { "; what was compared agrees" } else { "" };
            notes.extend(explained.map(|(sentence, _)| format!("In the little that lines up, {sentence}.")));
            (Verdict::Inconclusive, format!("inconclusive because {}{seen}.", doubts.remove(0)), None)
        }
    };
    notes.extend(doubts.iter().chain(&survey.remarks).map(|clause| sentence(clause)));
    notes.extend(notes::gather(dumps, ranks, settings, verdict));
    let (gaps, coverage) = (survey.gaps, survey.coverage);
    Ok(Report {
        verdict,
        summary,
        faults: faults::of_replay(dumps, ranks, alignment, redact)?,
        first_divergence,
        forks,
        mapping: alignment
            .mapping
            .iter()
            .flat_map(|mapping| mapping.surprises())
            .map(|(name, recipe)| (name.clone(), recipe.to_string()))
            .collect(),
        gaps,
        coverage,
        notes,
        differing_settings: differing_settings(dumps),
        is_redacted: redact,
    })
}

fn match_sentence(ranks: &[JudgedRank], coverage: &Coverage) -> String {
    let scope = format!("{} in {}", counted(coverage.compared, "tensor"), counted(coverage.steps, "step"));
    if 2 * coverage.from_statistics > coverage.compared - coverage.identical {
        return format!(
            "match as far as statistics show, over {scope}: they miss moved values and faults in a few elements."
        );
    }
    let Some((view, pair, error)) = notes::largest_error(ranks) else {
        let how = if coverage.identical == coverage.compared { "exactly" } else { "where it counts" };
        return format!("match {how}: no difference in {scope}.");
    };
    let (assessment, op) = (view.judged.assessments[pair], view.measured.call_of(pair).label());
    let bound = match assessment.signal {
        crate::judge::Signal::Threshold => "the thresholds".into(),
        _ => format!("{} rounding", assessment.precision),
    };
    let warning = if error > notes::LOUD_NOISE { ", which is enough to hide a fault" } else { "" };
    let bound = if view.rank.measured.is_replay { format!("{bound}, each op on its own") } else { bound };
    format!("match within {bound}: over {scope}, the error peaks at {} in {op}{warning}.", share(error))
}

fn differing_settings(dumps: [&Dump; 2]) -> Vec<SettingDifference> {
    let [target, golden] = dumps.map(|dump| &dump.ranks[0].manifest.settings);
    let names: BTreeSet<&String> = target.keys().chain(golden.keys()).collect();
    let describe = |name: &String| SettingDifference {
        name: name.clone(),
        target: target.get(name).cloned(),
        golden: golden.get(name).cloned(),
    };
    // A replay is meant to run elsewhere and otherwise.
    names
        .into_iter()
        .filter(|_| !crate::replay::is_replay(dumps[1]))
        .map(describe)
        .filter(|setting| setting.target != setting.golden)
        .collect()
}
