//! Watches an engine's requests with no golden run: their caches, their texts and their drafts.
//!
//! The writer thread runs it on a live engine, and `probe check` on a dump.

mod drafts;
mod ledger;
pub mod note;
mod pages;
mod recent;
pub mod text;

use std::mem::{Discriminant, discriminant};

use crate::format::alarm::{Alarm, Cause, Story, Tally};
use crate::format::record::RowRun;
use crate::value::Name;
use drafts::Acceptance;
use ledger::Ledger;
use note::Note;
use pages::Pages;
use recent::Recent;
use text::Text;

/// Later ones are only counted, so that an engine which fails every request cannot fill the disk or the log.
pub const MOST_ALARMS: u64 = 100;
/// The stories of the latest requests are kept, up to twice this.
const GENERATION_BYTES: usize = 32 << 20;
/// A position beyond this is no position.
const LONGEST: usize = 1 << 24;
const UNKNOWN: i64 = -1;

#[derive(Default)]
struct Request {
    story: Story,
    has_rows: bool,
    text: Text,
    /// A request raises each kind of alarm once.
    raised: Vec<Discriminant<Cause>>,
}

pub struct Watcher {
    rank: u32,
    ledger: Ledger,
    acceptance: Acceptance,
    requests: Recent<Name, Request>,
    tally: Tally,
    alarms: Vec<Alarm>,
}

impl Request {
    fn bytes(&self) -> usize {
        2 * size_of::<Self>() + text::MOST_BYTES + 8 * (self.story.prompt.len() + self.story.generated.len())
    }

    fn note_prompt(&mut self, first: usize, tokens: &[i64]) {
        let prompt = &mut self.story.prompt;
        if self.story.generated.is_empty() && first < LONGEST && !tokens.is_empty() {
            prompt.resize(prompt.len().max(first + tokens.len()), UNKNOWN);
            prompt[first..][..tokens.len()].copy_from_slice(tokens);
        }
    }
}

impl Watcher {
    pub fn new(rank: u32) -> Self {
        let (ledger, requests) = (Ledger::new(), Recent::new(GENERATION_BYTES));
        Self { rank, ledger, acceptance: Acceptance::default(), requests, tally: Tally::default(), alarms: Vec::new() }
    }

    /// For an engine that may have been sent the pages that another one wrote.
    pub fn learn_from(&mut self, other: &Self) {
        self.ledger.learn_from(&other.ledger);
    }

    pub fn tally(&self) -> Tally {
        Tally { checked_pages: self.ledger.checked, unknown_pages: self.ledger.unknown, ..self.tally }
    }

    /// Those that have been raised since the last time of asking.
    pub fn take_alarms(&mut self) -> Vec<Alarm> {
        std::mem::take(&mut self.alarms)
    }

    pub fn see_rows(&mut self, step: u64, runs: &[RowRun]) {
        for run in runs {
            let (Some(name), Some(first)) = (&run.request, run.first_position) else { continue };
            self.with_request(name, step, |request| {
                // It has been preempted and begins again, or a client has given its id to a later request.
                if !request.story.generated.is_empty() && (first as usize) < request.story.prompt.len() {
                    *request = Request::default();
                }
                if !std::mem::replace(&mut request.has_rows, true) {
                    (request.story.first_step, request.story.reused) = (step, first);
                }
                request.note_prompt(0, &run.earlier_tokens);
                request.note_prompt(first as usize, &run.tokens);
            });
        }
    }

    pub fn see_note(&mut self, step: u64, note: &Note<'_>) {
        let read = match note.name.as_str() {
            note::LEDGER => self.see_pages(step, note),
            note::CHOICES => self.see_choices(step, note),
            note::PROMPTS => self.see_prompts(step, note),
            note::ADAPTERS => self.see_adapters(step, note),
            _ => Some(()),
        };
        self.tally.lost_notes += u64::from(read.is_none());
    }

    fn with_request<T>(&mut self, name: &Name, step: u64, work: impl FnOnce(&mut Request) -> T) -> T {
        let mut request = self.requests.take(name, Request::bytes).unwrap_or_else(|| {
            self.tally.requests += 1;
            Request { story: Story { first_step: step, ..Story::default() }, ..Request::default() }
        });
        let result = work(&mut request);
        let bytes = request.bytes();
        self.requests.insert(name.clone(), request, bytes);
        result
    }

    fn raise(&mut self, step: u64, name: Option<&Name>, cause: Cause) {
        let is_first = |request: &mut Request| {
            let is_first = !request.raised.contains(&discriminant(&cause));
            request.raised.extend(is_first.then(|| discriminant(&cause)));
            is_first
        };
        if name.is_none_or(|name| self.with_request(name, step, is_first)) {
            self.tally.alarms += 1;
            if self.tally.alarms <= MOST_ALARMS {
                let story = name.and_then(|name| self.requests.get(name)).map(|request| request.story.clone());
                self.alarms.push(Alarm { step, request: name.cloned(), cause, story });
            }
        }
    }

    fn see_pages(&mut self, step: u64, note: &Note<'_>) -> Option<()> {
        let mut pages = Pages::read(note, self.rank, step)?;
        for (request, wrong) in self.ledger.enter(&mut pages) {
            // To find whose the pages are takes long, and past the limit nobody is told.
            let explained = if self.tally.alarms < MOST_ALARMS { &wrong[..] } else { &[] };
            let objection = self.ledger.objection(explained, pages.kind, &pages.layers);
            self.raise(step, Some(&request), Cause::State(objection));
        }
        Some(())
    }

    fn see_choices(&mut self, step: u64, note: &Note<'_>) -> Option<()> {
        let (names, tokens) = (note.names("requests")?, note.integers("tokens")?);
        let (positions, confidences) = (note.integers("positions")?, note.floats("confidences")?);
        let drafts = note.integers("drafts").unwrap_or_default();
        for (row, (name, chosen)) in names.iter().zip(tokens.chunks((tokens.len() / names.len()).max(1))).enumerate() {
            let Some(position) = usize::try_from(*positions.get(row)?).ok().filter(|&it| it < LONGEST) else {
                continue;
            };
            let chosen: Vec<i64> = chosen.iter().copied().filter(|&token| token != UNKNOWN).collect();
            let confidence = *confidences.get(row)?;
            let drafted = drafts.get(row).map_or(0, |&count| u64::from(count as u32));
            let accepted = (chosen.len() as u64).saturating_sub(1).min(drafted);
            let causes = self.with_request(name, step, |Request { story, text, .. }| {
                if story.generated.is_empty() {
                    story.prompt.resize(position, UNKNOWN);
                }
                story.generated.extend(&chosen);
                (story.drafts, story.accepted_drafts) = (story.drafts + drafted, story.accepted_drafts + accepted);
                // The confidence is that of a row's first token.
                let confidences = std::iter::once(Some(confidence)).chain(std::iter::repeat(None));
                let first = story.prompt.len() as u64;
                chosen.iter().zip(confidences).filter_map(|(&it, sure)| text.add(first, it, sure)).collect::<Vec<_>>()
            });
            self.tally.tokens += chosen.len() as u64;
            causes.into_iter().for_each(|cause| self.raise(step, Some(name), cause));
            if let Some(cause) = self.acceptance.add(drafted, accepted) {
                self.raise(step, None, cause);
            }
        }
        Some(())
    }

    fn see_prompts(&mut self, step: u64, note: &Note<'_>) -> Option<()> {
        let (names, tokens, surprises) = (note.names("requests")?, note.integers("tokens")?, note.floats("surprises")?);
        let vocabulary = note.integer("vocabulary")?;
        let rows = |length: usize| (length / names.len()).max(1);
        let prompts = tokens.chunks(rows(tokens.len())).zip(surprises.chunks(rows(surprises.len())));
        for (name, (tokens, surprises)) in names.iter().zip(prompts) {
            let tokens: Vec<i64> = tokens.iter().copied().filter(|&token| token != UNKNOWN).collect();
            self.with_request(name, step, |request| request.note_prompt(0, &tokens));
            if let Some(cause) = text::judge_prompt(&tokens, surprises, vocabulary) {
                self.raise(step, Some(name), cause);
            }
        }
        Some(())
    }

    fn see_adapters(&mut self, step: u64, note: &Note<'_>) -> Option<()> {
        for (name, adapter) in note.names("requests")?.iter().zip(note.names("adapters")?) {
            self.with_request(name, step, |request| request.story.adapter = Some(adapter));
        }
        Some(())
    }
}
