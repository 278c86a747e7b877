//! Follows each request through a run's steps: also where drafts are taken back, and where beams branch.

use std::hash::{Hash, Hasher};

use probe_core::dump::{Dump, Rank};
use probe_core::error::Result;
use probe_core::format::record::RowRun;
use probe_core::value::Name;
use rustc_hash::{FxHashMap, FxHashSet, FxHasher};

use super::listing::{Lister, Listing, UNKNOWN};
use super::tokens::{Request, StepId, StepRows, Token, Tokens};
use super::{engines, replicas};

pub fn tokens_of(dump: &Dump, lister: &dyn Lister) -> Result<Tokens> {
    let mut tokens = Tokens { replicas: replicas::of_ranks(dump, lister)?, ..Tokens::default() };
    for replica in 0..=tokens.replicas.iter().copied().max().unwrap_or(0) {
        let ranks: Vec<&Rank> = tokens.ranks_of(replica).map(|rank| &dump.ranks[rank]).collect();
        let Some((first, later)) = ranks.split_first() else { continue };
        let mut listings = lister.listings(first)?;
        replicas::add_samples(&mut listings, later, lister)?;
        let mut history = History::new(&mut tokens);
        for (number, listing) in listings {
            history.add_step(StepId { replica, number }, listing);
        }
        history.strike_rejected_drafts();
    }
    // A recording that began late lacks the start of its texts, and no other engine need have computed that.
    let is_from_the_start =
        dump.ranks.iter().any(|rank| rank.steps.first() == Some(&0) && rank.manifest.steps.is_empty());
    tokens.may_be_handed_over = is_from_the_start && tokens.replicas.iter().any(|&replica| replica > 0);
    if tokens.may_be_handed_over {
        engines::hand_over(&mut tokens);
    }
    Ok(tokens)
}

/// What a run of rows is known by from one step to the next.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Key {
    Name(Name),
    /// In the batch, for a request that has no name.
    Place(usize),
}

/// Rows that may hold drafts, with the tokens that they were fed.
struct Fed {
    step: StepId,
    first_row: usize,
    first: Token,
    tokens: Vec<i64>,
}

struct History<'a> {
    tokens: &'a mut Tokens,
    /// The request that last went by each key.
    latest: FxHashMap<Key, usize>,
    /// For each request, where its latest run of rows began.
    latest_starts: FxHashMap<usize, usize>,
    /// For each place in the next step, the place in this one that its beam comes from.
    beam_parents: Vec<usize>,
    may_hold_drafts: Vec<Fed>,
    /// Those of the listing before.
    integers: Vec<i64>,
}

impl<'a> History<'a> {
    fn new(tokens: &'a mut Tokens) -> Self {
        let (latest, latest_starts) = (FxHashMap::default(), FxHashMap::default());
        Self {
            tokens,
            latest,
            latest_starts,
            beam_parents: Vec::new(),
            may_hold_drafts: Vec::new(),
            integers: Vec::new(),
        }
    }

    fn add_step(&mut self, step: StepId, listing: Listing) {
        let mut rows =
            StepRows { shows_sampler: listing.shows_sampler, overruled: listing.overruled, ..StepRows::default() };
        let (mut fingerprint, mut served) = (FxHasher::default(), Vec::new());
        let mut continued = FxHashSet::default();
        for run in &listing.runs {
            (run.rows, &run.tokens).hash(&mut fingerprint);
            let (Some(name), Some(_)) = (&run.request, run.first_position) else {
                rows.tokens.extend((0..run.rows).map(|_| None));
                continue;
            };
            let place = rows.requests.len();
            let key = if name.is_empty() { Key::Place(place) } else { Key::Name(name.clone()) };
            let (before, first) = self.predecessor(&key, run, &listing, place);
            let index = match before {
                Some(before) if continued.insert(before) => before,
                Some(before) => self.branch(before, first),
                None => self.begin(name, listing.sources.get(place).copied().unwrap_or(0)),
            };
            served.push((key, index));
            if let Some(adapter) = listing.adapters.get(name) {
                self.tokens.requests[index].adapter = Some(adapter.clone());
            }
            self.feed(index, first, run, &listing, place);

            let request = &self.tokens.requests[index];
            (first, request.source).hash(&mut fingerprint);
            if !self.beam_parents.is_empty() {
                request.tokens.hash(&mut fingerprint);
            }
            let token = |position: usize| Token { request: index as u32, position: position as u32 };
            if run.rows > 1 {
                let fed = Fed { step, first_row: rows.tokens.len(), first: token(first), tokens: run.tokens.clone() };
                self.may_hold_drafts.push(fed);
            }
            rows.tokens.extend((first..request.fed).map(|position| Some(token(position))));
            rows.requests.push(rows.tokens.last().copied().flatten());
        }
        if !listing.beam_parents.is_empty() || !self.beam_parents.is_empty() {
            served.iter().for_each(|&(_, index)| self.tokens.requests[index].beams = Some(served.len()));
        }
        self.latest.extend(served);
        self.beam_parents = listing.beam_parents;
        self.integers = listing.integers;
        if let Some(stated) = &listing.rows_with_logits {
            rows.requests = stated.iter().map(|&row| *rows.tokens.get(row as usize)?).collect();
        }
        rows.last_column = match listing.length {
            Some(length) => rows.tokens.chunks(length).map(|row| row[row.len() - 1]).collect(),
            None => rows.requests.clone(),
        };
        rows.list_tails_and_columns(listing.length.unwrap_or(rows.tokens.len()).max(1), listing.logits_kept);
        rows.fingerprint = fingerprint.finish();
        self.tokens.steps.insert(step, rows);
    }

    /// The request that these rows go on with, if any, and the position of the first of them.
    fn predecessor(&self, key: &Key, run: &RowRun, listing: &Listing, place: usize) -> (Option<usize>, usize) {
        let listed = run.first_position.unwrap_or(0) as usize;
        let parent = self.beam_parents.get(place).map(|&parent| Key::Place(parent));
        let Some(&index) = self.latest.get(parent.as_ref().unwrap_or(key)) else { return (None, listed) };
        let (request, latest_start) = (&self.tokens.requests[index], self.latest_starts[&index]);
        // A scheduler that runs ahead takes all drafts to have been accepted, and the model is told the truth.
        let told = listing.first_positions_told.get(place).copied().flatten();
        // Reference code is handed the position at which its tokens start, as a plain integer.
        let mut integers = self.integers.iter().zip(&listing.integers);
        let is_counted_on = integers.any(|(&before, &now)| (before, now) == (latest_start as i64, request.fed as i64));
        let first = match told {
            _ if listing.goes_on || is_counted_on => request.fed,
            Some(told) if (latest_start + 1..listed.min(request.fed)).contains(&told) => told,
            _ => listed,
        };
        let goes_on = match key {
            Key::Name(_) => first > 0,
            Key::Place(_) if first > 0 => first <= request.fed && (first > latest_start || parent.is_some()),
            // With no cache, each step is fed the whole text again, and one token more.
            Key::Place(_) => {
                run.tokens.split_last().is_some_and(|(_, earlier)| request.tokens.get(..request.fed) == Some(earlier))
            }
        };
        (goes_on.then_some(index), first)
    }

    fn begin(&mut self, name: &Name, source: u64) -> usize {
        let index = self.tokens.requests.len();
        let name = if name.is_empty() { index.to_string().into() } else { name.clone() };
        self.tokens.requests.push(Request { name, source, ..Request::default() });
        index
    }

    /// A second beam that goes on from `parent`, which has been fed the first one's token by now.
    fn branch(&mut self, parent: usize, first: usize) -> usize {
        let branch = Some(Token { request: parent as u32, position: first as u32 });
        let mut beam =
            Request { fed: first, branch, sampled_to: None, speculates: false, ..self.tokens.requests[parent].clone() };
        beam.tokens.truncate(first);
        self.tokens.requests.push(beam);
        self.tokens.requests.len() - 1
    }

    fn feed(&mut self, index: usize, first: usize, run: &RowRun, listing: &Listing, place: usize) {
        let sampled = listing.sampled.get(place).map_or(&[][..], Vec::as_slice);
        let request = &mut self.tokens.requests[index];
        let end = first + run.rows as usize;
        // A chat's next turn also goes on from the sampled token. But drafts need logits, and a turn needs only its last.
        let may_be_drafts = listing.logits_kept != 1;
        let drafts_begin = request.sampled_to.filter(|from| may_be_drafts && (first + 1..end).contains(from));
        let is_taken_back = 0 < first && first < request.fed;
        request.speculates |= is_taken_back || drafts_begin.is_some();
        if is_taken_back {
            request.tokens.truncate(request.sampled_to.unwrap_or(0).max(first));
        }
        note(request, 0, &run.earlier_tokens);
        note(request, first, &run.tokens);
        // The engine gives the drafts that it accepts, and one token more.
        let sampled_from = drafts_begin.unwrap_or(end);
        if !sampled.is_empty() {
            request.tokens.truncate(sampled_from);
            note(request, sampled_from, sampled);
            request.sampled_to = Some(sampled_from + sampled.len());
        }

        if first > 0 && (run.rows == 1 || request.speculates) {
            request.generated_from.get_or_insert(first);
        } else if first == 0 && request.fed > 0 {
            request.generated_from.get_or_insert(request.fed);
        } else {
            request.generated_from = (!sampled.is_empty()).then_some(end);
        }
        request.drafts_from = (request.speculates && sampled.is_empty()).then_some(first + 1);
        request.fed = end;
        self.latest_starts.insert(index, first);
    }

    /// A row is none of its request's if it, or one before it, was fed a token that the request did not keep.
    fn strike_rejected_drafts(&mut self) {
        for Fed { step, first_row, first, tokens } in &self.may_hold_drafts {
            if !self.tokens.requests[first.request as usize].speculates {
                continue;
            }
            let request = &mut self.tokens.requests[first.request as usize];
            let kept = request.tokens.get(first.position as usize..).unwrap_or_default();
            let accepted = tokens.iter().zip(kept).take_while(|(fed, kept)| fed == kept).count();
            if accepted == tokens.len() {
                continue;
            }
            if request.fed == first.position as usize + tokens.len() && accepted + 1 >= kept.len() {
                request.fed = first.position as usize + accepted;
            }
            let rows = self.tokens.steps.get_mut(step).expect("its step was added");
            let last = rows.tokens[first_row + tokens.len() - 1];
            let rejected = &mut rows.tokens[first_row + accepted..first_row + tokens.len()];
            let shorter_lists = rows.tails.iter_mut().chain(&mut rows.columns);
            shorter_lists.filter(|token| rejected.contains(token)).for_each(|token| *token = None);
            rejected.fill(None);
            let of_last = rows.requests.iter_mut().chain(&mut rows.last_column).filter(|token| **token == last);
            of_last.for_each(|token| *token = None);
        }
    }
}

fn note(request: &mut Request, first: usize, tokens: &[i64]) {
    if !tokens.is_empty() {
        request.tokens.resize(request.tokens.len().max(first + tokens.len()), UNKNOWN);
        request.tokens[first..][..tokens.len()].copy_from_slice(tokens);
    }
}
