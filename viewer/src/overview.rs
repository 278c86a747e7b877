//! What the page shows before any step is opened: the verdict, its evidence, and where to look.

use std::collections::BTreeMap;

use probe_compare::align::Skip;
use probe_compare::base::place::Spot;
use probe_compare::diagnose::check::Checkup;
use probe_compare::diagnose::trace::{Hop, Trace};
use probe_compare::explain::{NoteKind, coverage_sentence};
use probe_compare::judge::{self, Finding, Status, StepView, Verdict};
use probe_compare::report::SettingDifference;
use probe_compare::{Comparison, Result};
use probe_core::format::manifest::Task;
use serde::Serialize;

use crate::heat::Heat;
use crate::site::{Address, Site, Study, locate};

const MOST_FINDINGS: usize = 500;
const MOST_EXAMPLES: usize = 3;

#[derive(Clone, Copy, Default, Serialize)]
#[serde(rename_all = "lowercase")]
enum Tone {
    Good,
    Bad,
    #[default]
    Unsure,
}

#[derive(Default, Serialize)]
pub struct Overview {
    command: &'static str,
    version: &'static str,
    tone: Tone,
    word: &'static str,
    pub summary: String,
    evidence: Vec<(&'static str, String)>,
    notes: Vec<String>,
    dumps: Vec<DumpFacts>,
    settings: Vec<SettingDifference>,
    coverage: Option<String>,
    omissions: Vec<Omission>,
    /// In the order of importance.
    pub findings: Vec<Link>,
    chain: Vec<Station>,
    pub heat: Vec<Heat>,
    pub start: Option<Address>,
    is_redacted: bool,
    /// What a file has no room for.
    pub left_out: Option<String>,
}

#[derive(Serialize)]
struct DumpFacts {
    path: String,
    holds: String,
    settings: BTreeMap<String, String>,
}

#[derive(Serialize)]
pub struct Link {
    text: String,
    pub at: Address,
}

#[derive(Serialize)]
struct Omission {
    reason: &'static str,
    count: u64,
    examples: Vec<Link>,
}

#[derive(Serialize)]
struct Station {
    at: Address,
    when: String,
    place: String,
    value: String,
    source: String,
    link: Option<&'static str>,
    reinterpreted: bool,
}

impl Overview {
    pub fn new(site: &Site) -> Result<Self> {
        let dumps = site.dumps.iter().map(|dump| {
            let manifest = &dump.ranks[0].manifest;
            let kept = if manifest.task == Task::Tensor { "tensors" } else { "summaries" };
            let holds = format!("{kept}, level {}", manifest.level);
            DumpFacts { path: dump.path.display().to_string(), holds, settings: manifest.settings.clone() }
        });
        let mut overview = Self {
            version: env!("CARGO_PKG_VERSION"),
            dumps: dumps.collect(),
            heat: Heat::of_ranks(site)?,
            is_redacted: site.is_redacted,
            ..Self::default()
        };
        match &site.study {
            Study::Comparison(comparison) => overview.add_comparison(comparison),
            Study::Check(checkup) => overview.add_checkup(site, checkup),
            Study::Trace(trace) => overview.add_trace(site, trace),
        }
        let is_recorded = |at: &Address| site.ranks(at.rank).is_ok_and(|ranks| ranks[0].has_step(at.step));
        let first_step =
            |heat: &Heat| Some(Address { rank: heat.rank, step: *heat.steps.first()?, call: None, value: None });
        overview.start = (overview.findings.iter().map(|link| link.at).find(is_recorded))
            .or_else(|| Heat::worst(&overview.heat))
            .or_else(|| overview.heat.iter().find_map(first_step));
        Ok(overview)
    }

    fn add_comparison(&mut self, Comparison { report, ranks, .. }: &Comparison) {
        (self.command, self.summary) = ("compare", report.summary.clone());
        // The table of omissions says what was not comparable, with links.
        let notes = report.notes.iter().filter(|note| note.kind != NoteKind::NotComparable);
        self.notes = notes.map(|note| note.text.clone()).collect();
        (self.tone, self.word) = match report.verdict {
            Verdict::Match => (Tone::Good, "match"),
            Verdict::Diverged => (Tone::Bad, "diverged"),
            Verdict::Inconclusive => (Tone::Unsure, "inconclusive"),
        };
        self.evidence = report.first_divergence.iter().flat_map(|divergence| divergence.evidence.clone()).collect();
        self.evidence
            .extend(report.faults.iter().filter(|_| report.faults.len() > 1).map(|fault| ("faults", fault.line())));
        self.evidence.extend(report.next_steps().into_iter().map(|next| ("to settle it", next.into())));
        (self.settings, self.coverage) = (report.differing_settings.clone(), Some(coverage_sentence(&report.coverage)));

        let link = |(view, finding): (StepView<'_>, &Finding)| {
            let (step, call) = (view.measured, finding.culprit());
            let at = Address {
                rank: step.rank,
                step: step.step,
                call: Some(call),
                value: finding.pair.map(|pair| pair as u32),
            };
            Link { text: step.calls[call as usize].label().to_string(), at }
        };
        let mut all: Vec<_> =
            judge::steps(ranks).flat_map(|view| view.judged.findings.iter().map(move |f| (view, f))).collect();
        all.sort_by_key(|(view, _)| view.measured.step);
        self.findings.extend(judge::first_finding(ranks).map(link));
        let first = self.findings.first().map(|first| first.at);
        self.findings.extend(all.into_iter().map(link).filter(|link| Some(link.at) != first).take(MOST_FINDINGS - 1));

        let mut omissions = BTreeMap::<Skip, Omission>::new();
        for StepView { measured: step, judged, .. } in judge::steps(ranks) {
            for (index, pair) in step.pairs.iter().enumerate().filter(|(_, pair)| pair.is_tensor) {
                let Status::Skipped(why) = judged.assessments[index].status else { continue };
                let omission =
                    omissions.entry(why).or_insert(Omission { reason: why.reason(), count: 0, examples: vec![] });
                omission.count += 1;
                if omission.examples.len() < MOST_EXAMPLES {
                    let at =
                        Address { rank: step.rank, step: step.step, call: Some(pair.call), value: Some(index as u32) };
                    omission.examples.push(Link { text: format!("{} {}", step.call_of(index).label(), pair.slot), at });
                }
            }
        }
        self.omissions = omissions.into_values().collect();
    }

    fn add_checkup(&mut self, site: &Site, checkup: &Checkup) {
        (self.command, self.summary, self.notes) = ("check", checkup.summary.clone(), checkup.notes.clone());
        (self.tone, self.word) = match (checkup.findings.is_empty(), checkup.complete) {
            (false, _) => (Tone::Bad, "finding"),
            (true, true) => (Tone::Good, "nothing wrong"),
            (true, false) => (Tone::Unsure, "inconclusive"),
        };
        let dump = site.dumps[0].path.display().to_string();
        self.evidence =
            checkup.findings.iter().take(1).flat_map(|root| root.evidence(checkup.has_ranks, &dump)).collect();
        for finding in &checkup.findings {
            self.findings.push(Link { text: finding.sentence(checkup.has_ranks), at: address(site, &finding.spot) });
        }
    }

    fn add_trace(&mut self, site: &Site, trace: &Trace) {
        (self.command, self.summary, self.notes) = ("trace", trace.summary.clone(), trace.notes.clone());
        (self.tone, self.word) = match (&trace.origin, trace.path.is_empty()) {
            (Some(_), _) => (Tone::Good, "traced"),
            (None, false) => (Tone::Unsure, "found"),
            (None, true) => (Tone::Unsure, "not found"),
        };
        self.evidence.extend(trace.readings_sentence().map(|text| ("bits", text)));
        let elsewhere = |hop: &Hop| ("unrelated", format!("{} also gives {}", hop.spot, hop.value));
        self.evidence.extend(trace.candidates.iter().map(elsewhere));
        for hop in trace.path.iter().take(MOST_FINDINGS) {
            let at = address(site, &hop.spot);
            self.findings.push(Link { text: hop.spot.to_string(), at });
            self.chain.push(Station {
                at,
                when: hop.spot.when(trace.has_ranks),
                place: hop.spot.to_string(),
                value: hop.value.clone(),
                source: hop.spot.source.to_string(),
                link: hop.evidence.map(|evidence| evidence.words()),
                reinterpreted: hop.reinterpreted,
            });
        }
    }
}

/// The step in which a process died may not be in the dump.
fn address(site: &Site, spot: &Spot) -> Address {
    let (rank, step) = (spot.place.rank, spot.place.step);
    site.open(rank, step)
        .map_or(Address { rank, step, call: None, value: None }, |opened| locate(&opened.outline, spot))
}
