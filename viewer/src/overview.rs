//! What the page shows before any step is opened: the verdict, its evidence, and where to look.

use std::collections::BTreeMap;

use probe_compare::base::damaged_cache::DamagedCache;
use probe_compare::base::place::Spot;
use probe_compare::base::words::share;
use probe_compare::diagnose::check::Checkup;
use probe_compare::diagnose::trace::{Hop, Trace};
use probe_compare::explain::{NoteKind, coverage_sentence};
use probe_compare::judge::{Doubt, Impact, Verdict};
use probe_compare::report::diagnosis::Entry;
use probe_compare::report::texts::Texts;
use probe_compare::report::{Harm, Report, SettingDifference};
use probe_compare::semantics::runs;
use probe_compare::{Comparison, Result};
use probe_core::format::manifest::{HOOKED, NOT_HOOKED, Task};
use serde::Serialize;

use crate::diagnosis::Diagnosis;
use crate::heat::Heat;
use crate::links::{Link, MOST_FINDINGS, Omission, findings, first_call_of, link_to_place, omissions};
use crate::site::{Address, Site, Study, locate};

const NOTES_UP_TOP: usize = 2;
const MOST_HARMFUL: usize = 20;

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
    /// What belongs right under the verdict, and all else.
    cautions: Vec<String>,
    notes: Vec<String>,
    doubts: Vec<Doubt>,
    power: Option<Sharpness>,
    impact: Option<Impact>,
    texts: Option<Texts>,
    cache: Option<DamagedCache>,
    /// Of a diagnosis: each stage's title, and what was run and found in it.
    stages: Vec<(&'static str, Vec<Entry>)>,
    harm: Vec<Harmful>,
    harm_sentence: Option<String>,
    /// Of a replay: every op at fault.
    faults: Vec<Link>,
    view_command: Option<String>,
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
struct Sharpness {
    typical: String,
    weakest: String,
    at: Option<Link>,
}

#[derive(Serialize)]
struct Harmful {
    #[serde(flatten)]
    harm: Harm,
    at: Option<Address>,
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
            let mut settings = manifest.settings.clone();
            // The lists of patches and the model's config would fill a screen.
            settings.retain(|name, _| ![HOOKED, NOT_HOOKED, runs::CONFIG].contains(&name.as_str()));
            DumpFacts { path: dump.path.display().to_string(), holds, settings }
        });
        let mut overview = Self {
            version: env!("CARGO_PKG_VERSION"),
            dumps: dumps.collect(),
            heat: Heat::of_ranks(site)?,
            is_redacted: site.is_redacted,
            view_command: site.view_command(),
            ..Self::default()
        };
        match &site.study {
            Study::Comparison(comparison) => overview.add_comparison(comparison)?,
            Study::Check(checkup) => overview.add_checkup(site, checkup),
            Study::Trace(trace) => overview.add_trace(site, trace),
        }
        site.diagnosis.iter().for_each(|diagnosis| overview.add_diagnosis(diagnosis.clone()));
        let is_recorded = |at: &Address| site.ranks(at.rank).is_ok_and(|ranks| ranks[0].has_step(at.step));
        let first_step =
            |heat: &Heat| Some(Address { rank: heat.rank, step: *heat.steps.first()?, call: None, value: None });
        let lost = overview.omissions.iter().filter(|omission| omission.is_lost).flat_map(|it| &it.examples);
        overview.start = (overview.findings.iter().chain(lost).map(|link| link.at).find(is_recorded))
            .or_else(|| Heat::worst(&overview.heat))
            .or_else(|| overview.heat.iter().find_map(first_step));
        Ok(overview)
    }

    /// The most harmful first.
    pub fn harmful_modules(&self) -> impl Iterator<Item = Address> {
        self.harm.iter().filter_map(|harmful| harmful.at)
    }

    pub fn without_dumps(report: &Report, evidence: Vec<(&'static str, String)>, diagnosis: Diagnosis) -> Self {
        let mut overview = Self { version: env!("CARGO_PKG_VERSION"), evidence, ..Self::default() };
        overview.add_verdict(report);
        overview.add_diagnosis(diagnosis);
        overview
    }

    /// The texts of a comparison lead to ops, so they are kept in the place of the answers.
    fn add_diagnosis(&mut self, Diagnosis { stages, texts }: Diagnosis) {
        let by_stage = stages.chunk_by(|a, b| a.stage == b.stage);
        self.stages = by_stage.map(|entries| (entries[0].stage.title(), entries.to_vec())).collect();
        self.texts = self.texts.take().or(texts);
    }

    fn add_verdict(&mut self, report: &Report) {
        (self.command, self.summary) = ("compare", report.summary.clone());
        let notes = |kinds: &[NoteKind]| {
            report.notes.iter().filter(|note| kinds.contains(&note.kind)).map(|note| note.text.clone()).collect()
        };
        // The doubts and the omissions have tables of their own.
        (self.cautions, self.notes) = (notes(&[NoteKind::Caution]), notes(&[NoteKind::Remark, NoteKind::LiningUp]));
        (self.tone, self.word) = match report.verdict {
            Verdict::Match => (Tone::Good, "match"),
            Verdict::Diverged => (Tone::Bad, "diverged"),
            Verdict::Inconclusive => (Tone::Unsure, "inconclusive"),
        };
        self.settings = report.differing_settings.clone();
    }

    fn add_comparison(&mut self, comparison: &Comparison) -> Result<()> {
        let Comparison { report, ranks, .. } = comparison;
        self.add_verdict(report);
        self.texts = Texts::of_comparison(comparison);
        self.evidence = report.first_divergence.iter().flat_map(|divergence| divergence.evidence.clone()).collect();
        self.cache = report.first_divergence.as_ref().and_then(|divergence| divergence.cache.clone());
        self.coverage = Some(coverage_sentence(&report.coverage));
        (self.doubts, self.impact) = (report.doubts.clone(), report.impact.clone());
        self.power = report.power.as_ref().map(|power| Sharpness {
            typical: share(power.typical),
            weakest: share(power.weakest),
            at: link_to_place(ranks, &power.weakest_at),
        });
        self.harm_sentence = report.harm_sentence(MOST_HARMFUL);
        let harmful = |harm: &Harm| Harmful { harm: harm.clone(), at: first_call_of(ranks, &harm.module) };
        self.harm = report.harm.iter().take(MOST_HARMFUL).map(harmful).collect();
        for fault in report.faults.iter().filter(|_| report.faults.len() > 1) {
            self.faults
                .extend(link_to_place(ranks, &fault.first.place).map(|link| Link { text: fault.line(), ..link }));
        }
        // Between runs that are too unlike, whatever differs first is no culprit.
        if report.verdict == Verdict::Diverged {
            self.findings = findings(ranks)?;
        }
        self.omissions = omissions(ranks);
        Ok(())
    }

    fn add_checkup(&mut self, site: &Site, checkup: &Checkup) {
        (self.command, self.summary, self.notes) = ("check", checkup.summary.clone(), checkup.notes.clone());
        (self.tone, self.word) = match (checkup.findings.is_empty(), checkup.complete) {
            (false, _) => (Tone::Bad, "finding"),
            (true, true) => (Tone::Good, "nothing wrong"),
            (true, false) => (Tone::Unsure, "inconclusive"),
        };
        self.cautions = self.notes.iter().take(NOTES_UP_TOP).cloned().collect();
        let dump = site.dumps[0].path.display().to_string();
        self.evidence =
            checkup.findings.iter().take(1).flat_map(|root| root.evidence(checkup.has_ranks, &dump)).collect();
        self.cache = checkup.findings.first().and_then(|root| root.cache.clone());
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
        self.cautions = self.notes.iter().take(NOTES_UP_TOP).cloned().collect();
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
