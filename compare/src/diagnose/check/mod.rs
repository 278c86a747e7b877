//! What is wrong in one dump, with no golden run to hold it against.

mod alarms;
mod buffers;
mod failures;
mod integers;
pub(super) mod non_finite;
mod replicas;
mod sampler;
mod texts;
mod views;

use probe_core::dump::{Dump, Rank, Step};
use probe_core::format::alarm::Story;
use rayon::prelude::*;
use rustc_hash::FxHashSet;
use serde::Serialize;

use crate::Result;
use crate::base::Progress;
use crate::base::damaged_cache::DamagedCache;
use crate::base::losses;
use crate::base::place::Spot;
use crate::base::words::{counted, grouped, numbered, sentence};

const MOST_CONSEQUENCES: usize = 20;
const MOST_FINDINGS: usize = 100;
const CONSEQUENCES_IN_EVIDENCE: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    ReinterpretedBits,
    IndexOutOfRange,
    ChangedBuffer,
    NonFinite,
    Raised,
    NeverReturned,
    ReplicasDisagree,
    Sampler,
    Cache,
    Garbage,
    Drafts,
}

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    #[serde(flatten)]
    pub spot: Spot,
    pub kind: Kind,
    /// A clause that does not say the step.
    pub message: String,
    /// The request, where the step says which rows are whose.
    pub request: Option<String>,
    /// What to do next.
    pub advice: Option<String>,
    /// What that request had been through, where the watch has seen it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub story: Option<Story>,
    /// The end of that story's text, if the tokenizer is at hand.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_words: Option<String>,
    #[serde(skip)]
    pub cache: Option<DamagedCache>,
    /// The first few.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub consequences: Vec<Finding>,
    pub consequence_count: usize,
    /// In the step's timeline.
    #[serde(skip)]
    position: usize,
    /// It came from another rank.
    #[serde(skip)]
    is_received: bool,
}

impl Finding {
    fn new(spot: Spot, kind: Kind, position: usize, message: String) -> Self {
        Self {
            spot,
            kind,
            message,
            request: None,
            advice: None,
            story: None,
            last_words: None,
            cache: None,
            consequences: Vec::new(),
            consequence_count: 0,
            position,
            is_received: false,
        }
    }

    /// "At step 3 (request r7), …."
    pub fn sentence(&self, has_ranks: bool) -> String {
        let request = self.request.as_ref().map(|request| format!(" (request {request})")).unwrap_or_default();
        format!("At {}{request}, {}.", self.spot.when(has_ranks), self.message.trim_end_matches('.'))
    }

    /// Labelled lines. `dump` is the path that advice should name.
    pub fn evidence(&self, has_ranks: bool, dump: &str) -> Vec<(&'static str, String)> {
        let mut lines =
            Vec::from_iter((!self.spot.source.is_empty()).then(|| ("source", self.spot.source.to_string())));
        lines.extend(self.story.iter().flat_map(|story| alarms::story_lines(story, self.last_words.as_deref())));
        let shown = self.consequences.iter().take(CONSEQUENCES_IN_EVIDENCE);
        lines.extend(shown.map(|consequence| ("then", consequence.sentence(has_ranks))));
        if let more @ 1.. = self.consequence_count.saturating_sub(CONSEQUENCES_IN_EVIDENCE) {
            lines.push(("then", format!("and {} more", grouped(more as u64))));
        }
        lines.extend(self.advice.as_ref().map(|advice| ("next", advice.replace("DUMP", dump))));
        lines
    }

    /// Says only what kind of thing happened where.
    fn redact(&mut self) {
        let what = match self.kind {
            Kind::ReinterpretedBits => "has an integer that is the bits of a float",
            Kind::IndexOutOfRange => "has an index outside its table",
            Kind::NonFinite => "is the first to hold NaN or infinity",
            Kind::Raised => "raised an error",
            Kind::Sampler => "holds a token that the settings rule out",
            Kind::Cache => "of a request does not hold what was written to it",
            Kind::ChangedBuffer | Kind::NeverReturned | Kind::ReplicasDisagree | Kind::Garbage | Kind::Drafts => "",
        };
        if !what.is_empty() {
            self.message = format!("{} {what}", self.spot);
        }
        (self.request, self.story, self.last_words) = (None, None, None);
        self.consequences.iter_mut().for_each(Self::redact);
        self.advice.take_if(|_| self.kind == Kind::ReinterpretedBits);
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Checkup {
    pub summary: String,
    /// Root causes, the earliest first.
    pub findings: Vec<Finding>,
    /// Records that were asked for but dropped or reduced to a summary.
    pub gaps: u64,
    /// Whether the dump holds all that was asked for, or summaries that serve as well.
    pub complete: bool,
    pub notes: Vec<String>,
    #[serde(skip)]
    pub has_ranks: bool,
}

/// Something that healthy code does too. Notes on one topic are counted, and the first is shown.
struct Note {
    topic: &'static str,
    spot: Spot,
    detail: String,
}

#[derive(Default)]
struct Observations {
    findings: Vec<Finding>,
    notes: Vec<Note>,
    calls: usize,
    gaps: u64,
    /// The gaps that hold a summary, which shows all that is looked for in floats.
    reduced: u64,
}

impl Observations {
    /// One for each topic and step is enough.
    fn note(&mut self, topic: &'static str, make: impl FnOnce() -> (Spot, String)) {
        if self.notes.iter().all(|note| note.topic != topic) {
            let (spot, detail) = make();
            self.notes.push(Note { topic, spot, detail });
        }
    }
}

/// Most checks need only the index, but "nothing wrong" is said of the data too.
fn read_all_data(rank: &Rank, step: &Step) -> Result<()> {
    let tensors = step.calls.iter().flat_map(|call| call.all_slots()).filter_map(|slot| slot.value.tensor());
    let blobs: FxHashSet<_> = tensors.filter_map(|tensor| tensor.content.blob()).collect();
    Ok(blobs.into_par_iter().try_for_each(|blob| rank.source.bytes(blob).map(drop))?)
}

fn examine(rank: &Rank, step: &Step) -> Result<Observations> {
    let mut seen = Observations { calls: step.calls.len(), gaps: step.gaps(), ..Observations::default() };
    seen.reduced = step.reduced().filter(|tensor| tensor.layout.dtype.is_float()).count() as u64;
    read_all_data(rank, step)?;
    non_finite::examine(rank, step, &mut seen);
    integers::examine(rank, step, &mut seen)?;
    buffers::examine(rank, step, &mut seen);
    failures::examine(rank, step, &mut seen);
    sampler::examine(rank, step, &mut seen)?;
    if let [only] = &step.rows[..] {
        for finding in &mut seen.findings {
            finding.request = only.request.as_ref().map(ToString::to_string);
        }
    }
    Ok(seen)
}

/// `redact` leaves tensor values, prompts and token ids out of the result.
pub fn check(dump: &Dump, redact: bool, progress: Progress<'_>) -> Result<Checkup> {
    let jobs: Vec<_> = dump.ranks.iter().flat_map(|rank| rank.steps.iter().map(move |&step| (rank, step))).collect();
    let done = std::sync::atomic::AtomicUsize::new(0);
    let examine_step = |&(rank, number): &(&Rank, u64)| {
        progress(done.fetch_add(1, std::sync::atomic::Ordering::Relaxed), jobs.len());
        examine(rank, &rank.step(number)?)
    };
    let mut all = Observations::default();
    for seen in jobs.par_iter().map(examine_step).collect::<Result<Vec<_>>>()? {
        (all.calls, all.gaps) = (all.calls + seen.calls, all.gaps.saturating_add(seen.gaps));
        all.reduced += seen.reduced;
        all.findings.extend(seen.findings);
        all.notes.extend(seen.notes);
    }
    for rank in &dump.ranks {
        let blobs = rank.weights.par_iter().filter_map(|weight| weight.tensor.content.blob());
        blobs.try_for_each(|blob| rank.source.bytes(blob).map(drop))?;
    }
    all.findings.extend(failures::never_returned(dump));
    all.findings.extend(replicas::disagreements(dump)?);
    let watched = alarms::examine(dump)?;
    let mut of_requests = watched.findings;
    if redact {
        all.findings.iter_mut().chain(&mut of_requests).for_each(Finding::redact);
        all.notes.iter_mut().for_each(|note| note.detail = format!("in {}", note.spot));
    }

    let has_ranks = dump.ranks.len() > 1 || dump.ranks[0].number() > 0;
    let mut doubts: Vec<String> = losses::of(dump, "the dump").into_iter().map(|loss| loss.clause).collect();
    doubts.extend(losses::lost(dump, "the dump", all.gaps - all.reduced));
    doubts.extend(losses::later_run(dump, &[]).map(|later| losses::later_run_clause(dump, &later)));
    let mut findings = fold(all.findings);
    findings.extend(of_requests);
    // Garbage is a symptom, and whatever else was found may be its cause.
    findings.sort_by_key(|finding| (finding.kind == Kind::Garbage, finding.spot.place.step));
    let mut notes = watched.notes;
    if findings.len() > MOST_FINDINGS {
        notes.push(format!("Only the first {MOST_FINDINGS} of {} are listed.", counted(findings.len(), "finding")));
        findings.truncate(MOST_FINDINGS);
    }
    let complete = doubts.is_empty();
    let summary = match findings.first() {
        Some(root) => root.sentence(has_ranks),
        None if complete => clean_sentence(dump, all.calls),
        None if dump.ranks[0].manifest.watch && dump.ranks[0].is_being_written() => {
            "Nothing wrong so far: the watch is still running, and has raised no alarm.".into()
        }
        None => format!("Inconclusive: nothing is wrong in what is there, but {}.", doubts.remove(0)),
    };
    notes.extend(doubts.iter().map(|clause| sentence(clause)));
    notes.extend(losses::reduced(dump, "the dump", all.reduced).map(|clause| sentence(&clause)));
    notes.extend(summarize_notes(all.notes, has_ranks));
    let gaps = dump.ranks.iter().fold(all.gaps, |sum, rank| sum.saturating_add(rank.gaps_outside_steps()));
    Ok(Checkup { summary, findings, gaps, complete, notes, has_ranks })
}

fn clean_sentence(dump: &Dump, calls: usize) -> String {
    let steps: std::collections::BTreeSet<u64> = dump.ranks.iter().flat_map(|rank| &rank.steps).copied().collect();
    if dump.ranks.iter().any(|rank| rank.manifest.watch && rank.watch.tally.requests > 0) {
        return alarms::clean_sentence(dump);
    }
    if steps.is_empty() {
        return "Nothing wrong: the flight recorder saw no failure, and so wrote no step.".into();
    }
    format!("Nothing wrong found in {} of {}.", counted(calls, "call"), numbered("step", &Vec::from_iter(steps)))
}

/// Puts each finding under the root cause before it, unless it stands by itself.
fn fold(mut findings: Vec<Finding>) -> Vec<Finding> {
    findings.sort_by_key(|f| (f.spot.place.step, f.is_received, f.position, f.kind, f.spot.place.rank));
    let (mut roots, mut last_step) = (Vec::<Finding>::new(), 0u64);
    for finding in findings {
        let step = finding.spot.place.step;
        let follows = |root: &&mut Finding| {
            let is_failure = matches!(finding.kind, Kind::Raised | Kind::NeverReturned);
            let is_repeat = finding.kind == root.kind && finding.spot.place.op == root.spot.place.op;
            let lingers = finding.kind == root.kind || root.consequences.iter().any(|other| other.kind == finding.kind);
            step == last_step || is_repeat || (last_step.saturating_add(1) == step && (is_failure || lingers))
        };
        match roots.last_mut().filter(follows) {
            Some(root) => {
                root.consequence_count += 1;
                root.consequences.extend((root.consequence_count <= MOST_CONSEQUENCES).then_some(finding));
            }
            None => roots.push(finding),
        }
        last_step = step;
    }
    roots
}

fn summarize_notes(mut notes: Vec<Note>, has_ranks: bool) -> Vec<String> {
    notes.sort_by_key(|note| (note.topic, note.spot.place.step));
    let describe = |same: &[Note]| {
        let Note { topic, spot, detail } = &same[0];
        let more = if same.len() > 1 {
            format!(" The like is in {}.", counted(same.len() - 1, "other step"))
        } else {
            "".into()
        };
        format!("{topic}: at {}, {detail}.{more}", spot.when(has_ranks))
    };
    notes.chunk_by(|a, b| a.topic == b.topic).map(describe).collect()
}
