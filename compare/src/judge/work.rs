//! Work that one run did and the other did not: ranks, steps, requests and tokens.

use std::collections::BTreeSet;

use probe_core::dump::{Ending, Rank};
use probe_core::format::manifest::selects;
use rustc_hash::FxHashMap;

use crate::align::Alignment;
use crate::base::words::{counted, numbered, some_of};
use crate::base::{Both, Run};
use crate::semantics::runs;
use crate::semantics::tokens::{Request, StepRows, Unit};

/// Clauses.
#[derive(Default)]
pub struct Absences {
    pub unexpected: Vec<String>,
    /// The user asked for these.
    pub filtered: Vec<String>,
    may_lack_requests: bool,
}

/// Of the target's tokens, where rows pair by token.
#[derive(Default)]
pub struct TokenCounts {
    pub requests: usize,
    pub paired: u64,
    pub after_a_fork: u64,
    pub unpaired: u64,
}

impl TokenCounts {
    pub fn of(alignment: &Alignment) -> Self {
        let (pairing, mut counts, mut requests) = (alignment.pairing(), Self::default(), BTreeSet::new());
        for &token in chosen_steps(alignment).flat_map(|rows| rows.rows(Unit::Token)).flatten() {
            let (request, partner) =
                (&pairing.tokens.target.requests[token.request as usize], pairing.partners[token.request as usize]);
            if request.is_warm_up() && partner.is_none() {
                continue;
            }
            requests.insert(token.request);
            let is_draft = token.position as usize >= request.surely_fed();
            // A beam may go on where the golden run has dropped it.
            let has_parted = partner.is_some_and(|it| !it.shares(token.position) || request.beams.is_some());
            if pairing.golden(token).is_some() {
                counts.paired += 1;
            } else if has_parted {
                counts.after_a_fork += 1;
            } else if !is_draft {
                counts.unpaired += 1;
            }
        }
        Self { requests: requests.len(), ..counts }
    }
}

/// Those of the target that `--step` has left.
fn chosen_steps(alignment: &Alignment) -> impl Iterator<Item = &StepRows> {
    let filter = &alignment.dumps().target.ranks[0].manifest.steps;
    let steps = alignment.pairing().tokens.target.steps.iter();
    steps.filter(|(step, _)| selects(filter, step.number)).map(|(_, rows)| rows)
}

/// Under `is_exact`, one run may serve more requests than the other, as a batch does beside one request alone.
pub fn absences(alignment: &Alignment, is_exact: bool) -> Absences {
    let may_lack_requests = is_exact || runs::has_chosen_requests(alignment.dumps().golden);
    let mut absences = Absences { may_lack_requests, ..Absences::default() };
    if alignment.pairing().is_within_one_run {
        return absences;
    }
    for run in Run::BOTH {
        if !alignment.is_rearranged() {
            absences.add_ranks(alignment, run);
        }
        absences.add_steps(alignment, run);
    }
    if alignment.is_by_token() {
        absences.add_tokens_of_the_target(alignment);
        absences.add_tokens_of_the_golden_run(alignment);
    }
    if !alignment.unused_layers.is_empty() {
        let layers = some_of(alignment.unused_layers.iter().map(|block| &block.name), 3);
        absences.unexpected.push(format!("nothing in the target goes with the golden run's {layers}"));
    }
    absences
}

impl Absences {
    fn add(&mut self, has: Run, noun: &str, numbers: impl IntoIterator<Item = u64>, filter: &[(u64, u64)]) {
        let (unexpected, filtered): (Vec<u64>, Vec<u64>) =
            numbers.into_iter().partition(|&number| selects(filter, number));
        if !unexpected.is_empty() {
            self.unexpected.push(format!("only {has} has {}", numbered(noun, &unexpected)));
        }
        if !filtered.is_empty() {
            self.filtered.push(format!("{}'s filter left out {}", has.other(), numbered(noun, &filtered)));
        }
    }

    fn add_ranks(&mut self, alignment: &Alignment, has: Run) {
        let dumps = alignment.dumps();
        let paired: BTreeSet<u32> = alignment.ranks.iter().map(|pair| alignment.ranks_of(pair)[has].number()).collect();
        // Those that the other dump knows itself to lack are among its losses.
        let known = dumps[has.other()].missing_ranks();
        let alone =
            dumps[has].ranks.iter().map(Rank::number).filter(|rank| !paired.contains(rank) && !known.contains(rank));
        self.add(has, "rank", alone.map(u64::from), &dumps[has.other()].ranks[0].manifest.ranks);
    }

    fn add_steps(&mut self, alignment: &Alignment, has: Run) {
        let mut alone = BTreeSet::new();
        for pair in &alignment.ranks {
            let ranks = alignment.ranks_of(pair);
            let lacking = ranks[has.other()];
            // Steps whose tokens are known are accounted for by token.
            let index = Both::new(pair.target, pair.golden.unwrap_or(0))[has];
            let goes_by_token =
                |step: &u64| alignment.is_by_token() && alignment.pairing().tokens[has].rows(index, *step).is_some();
            let is_alone = |step: &&u64| {
                pair.steps.binary_search(step).is_err() && !goes_by_token(step) && !lacking.is_cut_short(**step)
            };
            if lacking.ending == Ending::Closed {
                alone.extend(ranks[has].steps.iter().filter(is_alone));
            }
        }
        self.add(has, "step", alone, &alignment.dumps()[has.other()].ranks[0].manifest.steps);
    }

    /// The clause counts as a doubt unless the run that lacks something was told to record only some steps.
    fn add_lack(&mut self, alignment: &Alignment, lacking: Run, clause: String) {
        let has_filter = !alignment.dumps()[lacking].ranks[0].manifest.steps.is_empty();
        if has_filter { &mut self.filtered } else { &mut self.unexpected }.push(clause);
    }

    fn add_tokens_of_the_target(&mut self, alignment: &Alignment) {
        let pairing = alignment.pairing();
        let steps = chosen_steps(alignment);
        let served: BTreeSet<usize> =
            steps.flat_map(|rows| rows.rows(Unit::Request)).flatten().map(|it| it.request as usize).collect();
        let is_lone = |&request: &usize| {
            pairing.partners[request].is_none() && !pairing.tokens.target.requests[request].is_warm_up()
        };
        let lone: Vec<_> = served.into_iter().filter(is_lone).collect();
        let unpaired = TokenCounts::of(alignment).unpaired;
        if !lone.is_empty() && pairing.tokens.target.are_samples() {
            let samples = numbered("sample", &lone.iter().map(|&sample| sample as u64).collect::<Vec<_>>());
            self.add_lack(alignment, Run::Golden, format!("the golden run was not given the target's {samples}"));
        } else if !lone.is_empty() {
            let names = some_of(lone.iter().map(|&request| &pairing.tokens.target.requests[request].name), 3);
            let clause = format!("the golden run was not given the prompt of the target's request {names}");
            if self.may_lack_requests { &mut self.filtered } else { &mut self.unexpected }.push(clause);
        } else if unpaired > 0 {
            let clause = format!("the golden run did not compute {} of the target's", counted(unpaired, "token"));
            self.add_lack(alignment, Run::Golden, clause);
        }
    }

    fn add_tokens_of_the_golden_run(&mut self, alignment: &Alignment) {
        let pairing = alignment.pairing();
        let Both { target, golden } = pairing.tokens.as_ref().map(|tokens| &tokens.requests);
        // For each golden request, how far the target went with it. After a fork there is nothing to go on with.
        let mut reached = vec![None; golden.len()];
        for (request, partner) in target.iter().zip(&pairing.partners) {
            let Some(partner) = partner else { continue };
            let end = if partner.fork.is_some() { usize::MAX } else { request.fed };
            reached[partner.request as usize] = reached[partner.request as usize].max(Some(end));
        }
        // Beams end when they fall behind, so a search has gone as far as its furthest.
        let mut furthest = FxHashMap::default();
        for (request, &end) in golden.iter().zip(&reached).filter(|(request, _)| request.beams.is_some()) {
            let known = furthest.entry(request.prompt()).or_insert(end);
            *known = end.max(*known);
        }
        for (request, end) in golden.iter().zip(&mut reached).filter(|(request, _)| request.beams.is_some()) {
            *end = furthest[&request.prompt()];
        }
        let served: BTreeSet<&[i64]> = golden
            .iter()
            .zip(&reached)
            .filter(|(_, end)| end.is_some())
            .map(|(request, _)| &request.tokens[..])
            .collect();
        let lacks = |(request, end): &(&Request, &Option<usize>)| {
            end.is_none() && !request.is_warm_up() && !served.contains(&request.tokens[..])
        };
        let names = some_of(golden.iter().zip(&reached).filter(lacks).map(|(request, _)| &request.name), 3);
        if !names.is_empty() && pairing.tokens.golden.are_samples() {
            let lone = golden.iter().zip(&reached).enumerate().filter(|(_, sample)| lacks(sample));
            let samples = numbered("sample", &lone.map(|(sample, _)| sample as u64).collect::<Vec<_>>());
            self.add_lack(alignment, Run::Target, format!("the target was not given the golden run's {samples}"));
        } else if !names.is_empty() {
            let clause = format!("the target did not serve the golden run's request {names}");
            if self.may_lack_requests {
                self.filtered.push(clause)
            } else {
                self.add_lack(alignment, Run::Target, clause)
            }
        }
        let mut cut_short = golden
            .iter()
            .zip(&reached)
            .filter_map(|(request, end)| Some((request, end.filter(|&end| end < request.surely_fed())?)));
        if let Some((request, end)) = cut_short.next() {
            let more = match cut_short.count() {
                0 => String::new(),
                count => format!(", and stops early in {} too", counted(count, "other request")),
            };
            let clause = format!(
                "the target computed only {end} of the {} tokens of request {}{more}",
                request.surely_fed(),
                request.name
            );
            self.add_lack(alignment, Run::Target, clause);
        }
    }
}
