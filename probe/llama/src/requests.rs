//! Which request each row belongs to. llama.cpp knows only sequences, and a server gives each to one request after another.

use probe_core::engine::Pass;
use rustc_hash::FxHashMap;

/// A server keeps at most a few dozen prompts in its host memory.
const MOST_SAVED_STATES: usize = 256;

/// One token of a call of `llama_decode`.
#[derive(Clone)]
pub struct Row {
    pub token: u32,
    pub position: usize,
    /// It may begin several sequences that share a prompt.
    pub sequences: Vec<i32>,
    pub has_logits: bool,
}

#[derive(Default)]
struct Sequence {
    /// What its cache holds, from position 0 on. It is empty if that is not known.
    tokens: Vec<u32>,
    next_position: usize,
    /// `None` until it has rows of its own.
    request: Option<String>,
    has_given_logits: bool,
    /// The dump has all of its request's tokens so far.
    is_listed: bool,
}

/// Those of one context.
#[derive(Default)]
pub struct Sequences {
    by_id: FxHashMap<i32, Sequence>,
    /// The tokens of each state that was saved, by a hash of that state.
    saved: Vec<(u64, Vec<u32>)>,
}

/// A batch is computed in parts, each with some of its rows, and perhaps in another order. This takes a part's rows out
/// of those that are `waiting`.
pub fn take_rows(waiting: &mut Vec<Row>, tokens: &[i32], positions: Option<&[i32]>) -> Option<Vec<Row>> {
    let (mut left, mut rows): (Vec<Option<Row>>, Vec<Row>) = (waiting.drain(..).map(Some).collect(), Vec::new());
    let mut next = 0;
    for (index, &token) in tokens.iter().enumerate() {
        let position = positions.and_then(|positions| positions.get(index));
        let fits = |&at: &usize| {
            left[at]
                .as_ref()
                .is_some_and(|row| row.token as i32 == token && position.is_none_or(|&it| it as usize == row.position))
        };
        let found = (next..left.len()).chain(0..next).find(fits)?;
        rows.extend(left[found].take());
        next = found + 1;
    }
    waiting.extend(left.into_iter().flatten());
    Some(rows)
}

impl Sequences {
    /// `requests` counts those of the whole process.
    pub fn list(&mut self, rows: &[Row], pass: &mut Pass, requests: &mut u64) {
        let runs: Vec<&[Row]> =
            rows.chunk_by(|a, b| a.sequences == b.sequences && a.position + 1 == b.position).collect();
        for run in &runs {
            let (first, id) = (run[0].position, run[0].sequences[0]);
            let tokens: Vec<u32> = run.iter().map(|row| row.token).collect();
            let sequence = self.by_id.entry(id).or_default();
            // A text that is being generated goes on by one token. Several are a new prompt that begins with that text.
            let goes_on = first == sequence.next_position && (run.len() == 1 || !sequence.has_given_logits);
            if !goes_on || sequence.request.is_none() {
                *sequence = Sequence {
                    tokens: std::mem::take(&mut sequence.tokens),
                    request: Some(requests.to_string()),
                    ..Sequence::default()
                };
                *requests += 1;
            }
            let name = sequence.request.as_deref().unwrap_or_default();
            match sequence.tokens.get(..first) {
                Some(earlier) if !sequence.is_listed => pass.request_after(name, earlier, &tokens),
                _ => pass.request(name, first as u64, &tokens),
            }
            if sequence.tokens.len() < first {
                sequence.tokens.clear();
            } else {
                sequence.tokens.splice(first.., tokens);
            }
            sequence.next_position = first + run.len();
            sequence.has_given_logits = run[run.len() - 1].has_logits;
            run[0].sequences[1..].iter().for_each(|&other| self.copy(id, other));
        }
        for run in runs {
            self.by_id.entry(run[0].sequences[0]).or_default().is_listed = pass.is_recording();
        }
    }

    pub fn copy(&mut self, from: i32, to: i32) {
        if from != to {
            let tokens = self.by_id.get(&from).map(|sequence| sequence.tokens.clone()).unwrap_or_default();
            self.by_id.insert(to, Sequence { tokens, ..Sequence::default() });
        }
    }

    /// For a cache that was moved or loaded, and whose tokens are no longer known. A negative id stands for all.
    pub fn forget(&mut self, id: i32) {
        self.by_id.retain(|&own, _| id >= 0 && own != id);
    }

    pub fn save(&mut self, id: i32, state: u64) {
        self.saved.push((state, self.by_id.get(&id).map(|sequence| sequence.tokens.clone()).unwrap_or_default()));
        self.saved.drain(..self.saved.len().saturating_sub(MOST_SAVED_STATES));
    }

    pub fn restore(&mut self, id: i32, state: u64) {
        let tokens = self.saved.iter().rfind(|(saved, _)| *saved == state).map(|(_, tokens)| tokens.clone());
        self.by_id.insert(id, Sequence { tokens: tokens.unwrap_or_default(), ..Sequence::default() });
    }
}
