//! Which rows of a run's steps made the keys that a request's cache should hold.

use std::hash::BuildHasher;
use std::ops::Range;

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::tokens::{Row, StepId, Token, Tokens, UNKNOWN, Unit};

/// Rows of one step that hold tokens of one request, in their order.
#[derive(Clone)]
struct Stretch {
    first: Row,
    positions: Range<usize>,
}

pub struct Contexts {
    /// For each request, in the order of the steps.
    stretches: Vec<Vec<Stretch>>,
    /// By the hash of a text, the rows that computed its last token. Empty unless a prefix cache was hit.
    copies: FxHashMap<u64, Vec<Row>>,
    has_copies: bool,
}

/// Several requests may have computed a prefix, and no dump says whose copy the cache has kept.
#[derive(Clone, Copy)]
pub enum PrefixCopy {
    Earliest,
    Latest,
}

/// For each of a request's first tokens, a hash of the text up to it.
fn prefix_hashes(tokens: &Tokens, request: usize) -> impl Iterator<Item = u64> + '_ {
    let request = &tokens.requests[request];
    let known = request.tokens.iter().take_while(|&&token| token != UNKNOWN);
    known.scan(FxBuildHasher.hash_one((request.source, &request.adapter)), |hash, token| {
        *hash = FxBuildHasher.hash_one((*hash, token));
        Some(*hash)
    })
}

impl Contexts {
    pub fn of(tokens: &Tokens) -> Self {
        let mut stretches = vec![Vec::<Stretch>::new(); tokens.requests.len()];
        for (&step, rows) in &tokens.steps {
            for (index, token) in rows.rows(Unit::Token).iter().enumerate() {
                let Some(Token { request, position }) = *token else { continue };
                let (own, position) = (&mut stretches[request as usize], position as usize);
                match own.last_mut() {
                    Some(last) if last.positions.end == position && last.row_at(position) == Row { step, index } => {
                        last.positions.end += 1;
                    }
                    _ => own.push(Stretch { first: Row { step, index }, positions: position..position + 1 }),
                }
            }
        }
        let mut contexts = Self { stretches, copies: FxHashMap::default(), has_copies: false };
        contexts.find_copies(tokens);
        contexts
    }

    fn find_copies(&mut self, tokens: &Tokens) {
        let hashes = |request: usize| -> Vec<u64> { prefix_hashes(tokens, request).collect() };
        for (request, own) in self.stretches.iter().enumerate() {
            let mut end = tokens.requests[request].branch.map_or(0, |branch| branch.position as usize);
            for Stretch { positions, .. } in own {
                if end < positions.start {
                    let borrowed = hashes(request).into_iter().take(positions.start).skip(end);
                    self.copies.extend(borrowed.map(|hash| (hash, Vec::new())));
                }
                end = end.max(positions.end);
            }
        }
        if self.copies.is_empty() {
            return;
        }
        for (request, own) in self.stretches.iter().enumerate() {
            let hashes = hashes(request);
            for stretch in own {
                for position in stretch.positions.clone() {
                    if let Some(rows) = hashes.get(position).and_then(|hash| self.copies.get_mut(hash)) {
                        rows.push(stretch.row_at(position));
                    }
                }
            }
        }
        self.copies.values_mut().for_each(|rows| rows.sort_unstable());
        self.has_copies = self.copies.values().any(|rows| rows.len() > 1);
    }

    /// Whether a prefix that some request took from the cache was computed more than once.
    pub fn has_copies(&self) -> bool {
        self.has_copies
    }

    /// The step in which the request was last fed.
    pub fn last_step(&self, request: u32) -> Option<StepId> {
        self.stretches[request as usize].last().map(|stretch| stretch.first.step)
    }

    /// The row for each position, up to the request's last token in this step. `None` if the dump lacks one.
    pub fn rows(&self, tokens: &Tokens, request: u32, step: StepId, copy: PrefixCopy) -> Option<Vec<Row>> {
        let own = &self.stretches[request as usize];
        let latest = own[..own.partition_point(|stretch| stretch.first.step <= step)].last()?;
        let mut rows = vec![None; latest.positions.end];
        // A beam's earlier tokens were computed for the request from which it branched.
        let (mut owner, mut end) = (request as usize, rows.len());
        loop {
            for stretch in self.stretches[owner].iter().take_while(|stretch| stretch.first.step <= step) {
                for position in stretch.positions.clone().take_while(|&position| position < end) {
                    rows[position] = Some(stretch.row_at(position));
                }
            }
            let Some(branch) = tokens.requests[owner].branch else { break };
            (owner, end) = (branch.request as usize, end.min(branch.position as usize));
        }
        let borrowed_up_to = rows.iter().rposition(Option::is_none).map_or(0, |last| last + 1);
        let hashes = prefix_hashes(tokens, request as usize).take(borrowed_up_to);
        for (row, hash) in rows.iter_mut().zip(hashes).filter(|(row, _)| row.is_none()) {
            let copies = self.copies.get(&hash)?;
            let own_from = copies.partition_point(|row| row.step.replica < step.replica);
            let in_time = &copies[own_from..copies.partition_point(|row| row.step <= step)];
            let mut of_senders =
                copies.iter().filter(|row| row.step.replica != step.replica && tokens.may_be_handed_over);
            *row = match copy {
                PrefixCopy::Earliest if in_time.is_empty() => of_senders.next().copied(),
                PrefixCopy::Latest if in_time.is_empty() => of_senders.next_back().copied(),
                PrefixCopy::Earliest => in_time.first().copied(),
                // Another request may compute the prefix again later, and that changes no page that this one holds.
                PrefixCopy::Latest => {
                    in_time.iter().rfind(|row| row.step <= own[0].first.step).or(in_time.first()).copied()
                }
            };
        }
        rows.into_iter().collect()
    }
}

impl Stretch {
    fn row_at(&self, position: usize) -> Row {
        Row { step: self.first.step, index: self.first.index + position - self.positions.start }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::semantics::tokens::{Request, StepRows};

    /// Each step feeds one request these positions of its text.
    fn run(texts: &[&[i64]], steps: &[(u32, Range<u32>)]) -> Tokens {
        let requests = texts.iter().map(|text| Request { tokens: text.to_vec(), ..Request::default() }).collect();
        let rows = |(request, positions): &(u32, Range<u32>)| StepRows {
            tokens: positions.clone().map(|position| Some(Token { request: *request, position })).collect(),
            ..StepRows::default()
        };
        let ids = (0..).map(|number| StepId { replica: 0, number });
        Tokens { requests, steps: ids.zip(steps.iter().map(rows)).collect(), replicas: vec![0], ..Tokens::default() }
    }

    fn steps_read(tokens: &Tokens, request: u32, number: u64, copy: PrefixCopy) -> Option<Vec<u64>> {
        let rows = Contexts::of(tokens).rows(tokens, request, StepId { replica: 0, number }, copy)?;
        Some(rows.iter().map(|row| row.step.number).collect())
    }

    #[test]
    fn a_cached_prefix_comes_from_a_request_that_has_the_same_tokens() {
        let texts: [&[i64]; 5] = [&[9, 2, 3], &[1, 2, 3], &[1, 2, 4], &[1, 2, 5], &[7, 2, 5]];
        let tokens = run(&texts, &[(0, 0..3), (1, 0..3), (2, 0..3), (3, 2..3), (4, 2..3)]);
        assert_eq!(steps_read(&tokens, 3, 3, PrefixCopy::Earliest), Some(vec![1, 1, 3]));
        assert_eq!(steps_read(&tokens, 3, 3, PrefixCopy::Latest), Some(vec![2, 2, 3]));
        assert_eq!(steps_read(&tokens, 4, 4, PrefixCopy::Earliest), None);
    }

    #[test]
    fn a_request_that_is_computed_again_reads_its_latest_keys() {
        let tokens = run(&[&[1, 2, 3, 4]], &[(0, 0..2), (0, 2..3), (0, 0..3), (0, 3..4)]);
        assert_eq!(steps_read(&tokens, 0, 1, PrefixCopy::Earliest), Some(vec![0, 0, 1]));
        assert_eq!(steps_read(&tokens, 0, 3, PrefixCopy::Earliest), Some(vec![2, 2, 2, 3]));
    }
}
