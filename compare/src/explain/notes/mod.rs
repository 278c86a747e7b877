//! What else the reader should know, beside the verdict.

mod dumps;
mod prompts;
mod rows;
mod values;

use serde::{Serialize, Serializer};

use super::{Explanation, forks, impact, summary};
use crate::align::Alignment;
use crate::base::words::{sentence, some_of};
use crate::judge::{JudgedRank, Ruling, Settings, Verdict, first_difference};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NoteKind {
    /// It belongs right under the verdict.
    Caution,
    /// One of the report's doubts, as a sentence.
    Doubt,
    NotComparable,
    /// On how runs that are built differently were lined up. A terminal has one sentence for all of these.
    LiningUp,
    Remark,
}

/// JSON has only its text.
#[derive(Clone, Debug)]
pub struct Note {
    pub kind: NoteKind,
    pub text: String,
}

impl Note {
    pub(crate) fn of_idle_mapping_lines(lines: &[String]) -> Option<Self> {
        let named = some_of(lines.iter().map(|line| format!("`{line}`")), 5);
        let text = format!("These lines of the mapping pair nothing, and so have no effect: {named}.");
        (!lines.is_empty()).then_some(Self { kind: NoteKind::Caution, text })
    }
}

impl Serialize for Note {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.text)
    }
}

/// `cause` is the explanation of the ruling's.
pub fn gather(
    alignment: &Alignment,
    ranks: &[JudgedRank],
    ruling: &Ruling<'_>,
    cause: Option<&Explanation>,
    settings: &Settings,
    redact: bool,
) -> Vec<Note> {
    let mut cautions = Vec::new();
    let has_error = ruling.counts.coverage.identical < ruling.counts.coverage.compared;
    if ruling.verdict == Verdict::Match && has_error {
        cautions.extend(ruling.power.as_ref().map(summary::weakest_place));
    }
    if ruling.verdict != Verdict::Match && !redact {
        cautions.extend(prompts::difference(alignment));
    }
    cautions.extend(ruling.impact.as_ref().map(impact::sentence));

    let mut remarks = Vec::new();
    if let Some(place) = first_difference(ranks).filter(|_| ruling.verdict != Verdict::Diverged) {
        let op = place.name();
        remarks.push(format!("The first bits that differ come from {op}, at {}.", place.when(ranks.len() > 1)));
    }
    match (ruling.verdict, cause) {
        (Verdict::Diverged, Some(cause))
            if dumps::first_loss(alignment, ruling).is_some_and(|step| step <= cause.place.step) =>
        {
            remarks.push("Records are missing at or before this step, so the divergence may start earlier.".into());
        }
        (Verdict::Inconclusive, Some(cause)) => {
            remarks.push(format!("In the little that lines up, {}.", cause.sentence))
        }
        _ => {}
    }
    let clauses =
        [dumps::remarks(alignment, ruling), rows::remarks(alignment, ranks, redact), forks::remarks(&ruling.forks)];
    let (mut lining_up, mut lone_calls) = (Vec::from_iter(rows::mapped_names(alignment)), dumps::lone_calls(ruling));
    if alignment.is_reshaped() {
        lining_up.append(&mut lone_calls);
    }
    remarks.extend(clauses.iter().flatten().chain(&lone_calls).map(|clause| sentence(clause)));
    remarks.extend(dumps::trust(alignment, ruling));
    remarks.extend(values::remarks(alignment, ranks, settings, ruling.verdict));

    // An inconclusive verdict has told the first doubt already.
    let untold = ruling.doubts.iter().skip(usize::from(ruling.verdict == Verdict::Inconclusive));
    let groups = [
        (NoteKind::Caution, cautions),
        (NoteKind::Doubt, untold.map(|doubt| sentence(&doubt.message)).collect()),
        (NoteKind::Remark, remarks),
        (NoteKind::LiningUp, lining_up.iter().map(|clause| sentence(clause)).collect()),
        (NoteKind::NotComparable, values::not_comparable(ranks).into_iter().collect()),
    ];
    groups.into_iter().flat_map(|(kind, texts)| texts.into_iter().map(move |text| Note { kind, text })).collect()
}
