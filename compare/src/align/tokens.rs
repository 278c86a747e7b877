//! Which token of which request each row of a run's steps holds.

use std::collections::BTreeMap;

use probe_core::dump::{Call, Dump, Rank, Step};
use probe_core::error::Result;
use probe_core::format::record::{CallKind, RowRun};
use probe_core::value::{Layout, Name, Tensor};
use rayon::prelude::*;
use rustc_hash::FxHashMap;

/// Stands for a token that the dump does not list.
pub const UNKNOWN: i64 = -1;
/// A position beyond this is no position.
const LONGEST: u64 = 1 << 24;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Token {
    pub request: u32,
    pub position: u32,
}

#[derive(Clone, Debug)]
pub struct Request {
    pub name: Name,
    pub tokens: Vec<i64>,
    /// Where the tokens begin that were fed one at a time, or sampled.
    pub generated_from: Option<usize>,
    /// How many have been fed.
    pub fed: usize,
}

/// What a tensor has a row for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Unit {
    Token,
    /// Each request's last token.
    Request,
    /// The last column of a padded batch, as in logits that are kept for one position.
    LastColumn,
}

#[derive(Clone, Debug, Default)]
pub struct StepRows {
    /// `None` for padding.
    tokens: Vec<Option<Token>>,
    requests: Vec<Option<Token>>,
    last_column: Vec<Option<Token>>,
    /// As the step lists them, to see whether another run's step is the same.
    pub listed: Vec<(Option<u64>, Vec<i64>)>,
}

impl StepRows {
    pub fn rows(&self, unit: Unit) -> &[Option<Token>] {
        match unit {
            Unit::Token => &self.tokens,
            Unit::Request => &self.requests,
            Unit::LastColumn => &self.last_column,
        }
    }

    /// Knows `[tokens, …]`, `[1, tokens, …]`, `[batch, length, …]`, `[requests, …]` and `[requests, 1, …]`.
    pub fn unit_of(&self, layout: &Layout) -> Option<Unit> {
        let (tokens, requests) = (self.tokens.len(), self.requests.len());
        match layout.shape[..] {
            _ if layout.elements() == 0 || layout.shape.len() > 3 => None,
            [batch, length, ..] if batch * length == tokens && (batch == 1 || batch == requests) => Some(Unit::Token),
            [rows, ..] if rows == tokens && (rows > 1 || layout.shape.len() < 3) => Some(Unit::Token),
            [rows, 1, _] if rows == requests => Some(Unit::LastColumn),
            [rows] | [rows, _] if rows == requests => Some(Unit::Request),
            _ => None,
        }
    }

    /// The token of a row along a tensor's last dimension.
    pub fn token_at(&self, layout: &Layout, row: usize) -> Option<Token> {
        let rows = self.rows(self.unit_of(layout)?);
        *rows.get(row * layout.width() / (layout.elements() / rows.len()))?
    }
}

/// Ranks serve the same tokens, so one table does for a run.
#[derive(Clone, Debug, Default)]
pub struct Tokens {
    pub requests: Vec<Request>,
    pub steps: BTreeMap<u64, StepRows>,
}

/// What one step says about its rows.
struct Listing {
    runs: Vec<RowRun>,
    /// Of a padded batch.
    length: Option<usize>,
    /// For each run that is no padding.
    sampled: Vec<Vec<i64>>,
}

impl Tokens {
    /// Empty for a model that takes no token ids.
    pub fn of(dump: &Dump) -> Result<Self> {
        let (first, last) = (&dump.ranks[0], &dump.ranks[dump.ranks.len() - 1]);
        let list = |&number: &u64| {
            let step = first.step(number)?;
            let Some(mut listing) = listing(first, &step)? else { return Ok(None) };
            listing.sampled = sampled(first, &step)?;
            // In a pipeline, the last stage samples.
            if listing.sampled.is_empty() && dump.ranks.len() > 1 && last.has_step(number) && !step.rows.is_empty() {
                listing.sampled = sampled(last, &last.step(number)?)?;
            }
            Ok(Some((number, listing)))
        };
        let (mut tokens, mut by_name) = (Self::default(), FxHashMap::default());
        for (number, listing) in first.steps.par_iter().map(list).collect::<Result<Vec<_>>>()?.into_iter().flatten() {
            tokens.add_step(number, listing, &mut by_name);
        }
        Ok(tokens)
    }

    /// `latest` has the request that last went by each name, or without one, that last had each place in the batch.
    fn add_step(
        &mut self,
        number: u64,
        Listing { runs, length, sampled }: Listing,
        latest: &mut FxHashMap<Name, usize>,
    ) {
        let mut rows = StepRows::default();
        for run in runs {
            rows.listed.push((run.first_position, run.tokens.clone()));
            let (Some(name), Some(first)) = (&run.request, run.first_position) else {
                rows.tokens.extend((0..run.rows).map(|_| None));
                continue;
            };
            let (place, first) = (rows.requests.len(), first as usize);
            let key = if name.is_empty() { format!("place {place}").into() } else { name.clone() };
            let goes_on = |&index: &usize| first > 0 && (!name.is_empty() || self.requests[index].fed == first);
            let index = latest.get(&key).copied().filter(goes_on).unwrap_or(self.requests.len());
            if index == self.requests.len() {
                let name = if name.is_empty() { index.to_string().into() } else { name.clone() };
                self.requests.push(Request { name, tokens: Vec::new(), generated_from: None, fed: 0 });
            }
            latest.insert(key, index);
            let (request, end) = (&mut self.requests[index], first + run.rows as usize);
            let drawn = sampled.get(place).map_or(&[][..], Vec::as_slice);
            request.note(0, &run.earlier_tokens);
            request.note(first, &run.tokens);
            request.note(end, drawn);
            request.fed = end;
            if run.rows == 1 && first > 0 {
                request.generated_from.get_or_insert(first);
            } else {
                request.generated_from = (!drawn.is_empty()).then_some(end);
            }
            rows.tokens.extend((first..end).map(|at| Some(Token { request: index as u32, position: at as u32 })));
            rows.requests.push(rows.tokens.last().copied().flatten());
        }
        rows.listed.extend(sampled.into_iter().map(|ids| (None, ids)));
        rows.last_column = match length {
            Some(length) => rows.tokens.chunks(length).map(|row| row[row.len() - 1]).collect(),
            None => rows.requests.clone(),
        };
        self.steps.insert(number, rows);
    }
}

impl Request {
    fn note(&mut self, first: usize, tokens: &[i64]) {
        if !tokens.is_empty() {
            self.tokens.resize(self.tokens.len().max(first + tokens.len()), UNKNOWN);
            self.tokens[first..][..tokens.len()].copy_from_slice(tokens);
        }
    }
}

fn integers(rank: &Rank, tensor: Option<&Tensor>) -> Result<Option<Vec<i64>>> {
    let Some(tensor) = tensor.filter(|tensor| tensor.layout.dtype.is_numeric()) else { return Ok(None) };
    let read =
        |bytes: &[u8]| (0..tensor.layout.elements()).map(|at| tensor.layout.dtype.float_at(bytes, at) as i64).collect();
    Ok(rank.elements(tensor)?.map(|bytes| read(&bytes)))
}

fn input<'a>(call: &'a Call, names: &[&str]) -> Option<&'a Tensor> {
    let named = call.inputs.iter().filter(|slot| names.contains(&&slot.name[..]));
    named
        .filter_map(|slot| slot.value.tensor())
        .find(|t| !t.layout.dtype.is_float() && (1..=2).contains(&t.layout.shape.len()))
}

fn sampled(rank: &Rank, step: &Step) -> Result<Vec<Vec<i64>>> {
    let saved =
        step.calls.iter().rfind(|call| call.site.kind == CallKind::Saved && call.site.name == "sampled_token_ids");
    let tensor =
        saved.and_then(|call| call.outputs.first()?.value.tensor()).filter(|tensor| tensor.layout.elements() > 0);
    let width = tensor.map_or(1, |tensor| tensor.layout.elements() / tensor.layout.shape.first().unwrap_or(&1));
    let ids = integers(rank, tensor)?.unwrap_or_default();
    Ok(ids.chunks(width).map(|row| row.iter().copied().filter(|&id| id != UNKNOWN).collect()).collect())
}

fn listing(rank: &Rank, step: &Step) -> Result<Option<Listing>> {
    let outermost = step.calls.iter().filter(|call| call.parent.is_none() && call.site.kind == CallKind::Module);
    let mut fed = outermost.filter_map(|call| Some((call, input(call, &["kwargs.input_ids", "input.0"])?)));
    let model = fed.next();
    let has_two_sequences = model.is_some_and(|(call, _)| input(call, &["kwargs.decoder_input_ids"]).is_some());
    if fed.next().is_some() || has_two_sequences {
        return Ok(None);
    }
    let ids = integers(rank, model.map(|(_, ids)| ids))?.unwrap_or_default();
    let names = ["kwargs.position_ids", "kwargs.positions", "kwargs.cache_position"];
    let positions = integers(rank, step.calls.iter().find_map(|call| input(call, &names)))?.unwrap_or_default();
    let length =
        model.and_then(|(_, ids)| <[usize; 2]>::try_from(&ids.layout.shape[..]).ok()).map(|[_, length]| length);
    let mask = integers(rank, model.and_then(|(call, _)| input(call, &["kwargs.attention_mask"])))?;
    let is_listed =
        !step.rows.is_empty() && (length.is_none() || step.rows.iter().any(|run| run.first_position.is_some()));
    let runs = match length {
        _ if is_listed => completed(&step.rows, &ids, &positions),
        _ if ids.is_empty() => None,
        Some(length) => Some(of_padded_batch(&ids, length, mask.as_deref(), &positions, &step.rows)),
        // Without the engine's word, a flat batch is taken for one request.
        None => Some(vec![run(Name::default(), positions.first().copied().unwrap_or(0), &ids)]),
    };
    let is_sound = |runs: &Vec<RowRun>| {
        runs.iter()
            .all(|run| run.rows.max(run.first_position.unwrap_or(0)) < LONGEST && run.tokens.len() as u64 <= run.rows)
    };
    let rows = runs.iter().flatten().fold(0u64, |sum, run| sum.saturating_add(run.rows));
    Ok(runs.filter(|runs| rows < LONGEST && is_sound(runs)).map(|runs| Listing {
        runs,
        length: length.filter(|&length| length > 0),
        sampled: Vec::new(),
    }))
}

fn run(request: Name, first: i64, tokens: &[i64]) -> RowRun {
    let (rows, first_position) = (tokens.len() as u64, u64::try_from(first).ok());
    RowRun { request: Some(request), rows, first_position, tokens: tokens.to_vec(), earlier_tokens: Vec::new() }
}

fn padding(rows: usize) -> Option<RowRun> {
    (rows > 0).then(|| RowRun {
        request: None,
        rows: rows as u64,
        first_position: None,
        tokens: vec![],
        earlier_tokens: vec![],
    })
}

/// Takes from the model's inputs what the engine did not list.
fn completed(listed: &[RowRun], ids: &[i64], positions: &[i64]) -> Option<Vec<RowRun>> {
    let (mut runs, mut start) = (listed.to_vec(), 0usize);
    for run in &mut runs {
        let end = start.checked_add(run.rows as usize)?;
        if run.request.is_some() {
            run.first_position = Some(run.first_position.or_else(|| u64::try_from(*positions.get(start)?).ok())?);
            // What the model was really given counts, where it is known.
            run.tokens = ids.get(start..end).map_or(std::mem::take(&mut run.tokens), <[i64]>::to_vec);
        }
        start = end;
    }
    // Engines pad a batch to the size of a captured graph.
    runs.extend(padding(ids.len().saturating_sub(start)));
    Some(runs)
}

fn of_padded_batch(
    ids: &[i64],
    length: usize,
    mask: Option<&[i64]>,
    positions: &[i64],
    named: &[RowRun],
) -> Vec<RowRun> {
    let batch = ids.len() / length;
    let mask = mask.filter(|mask| mask.len() >= ids.len() && mask.len().is_multiple_of(batch));
    let mut runs = Vec::new();
    for (place, ids) in ids.chunks(length).enumerate() {
        // With a cache, the mask also covers the tokens of earlier steps.
        let (earlier, now) = match mask {
            Some(mask) => {
                mask[place * (mask.len() / batch)..][..mask.len() / batch].split_at(mask.len() / batch - length)
            }
            None => (&[][..], &[][..]),
        };
        let start = now.iter().position(|&kept| kept != 0).unwrap_or(if mask.is_some() { length } else { 0 });
        let end = now.iter().rposition(|&kept| kept != 0).map_or(length, |last| last + 1);
        let first = match mask {
            Some(_) => earlier.iter().filter(|&&kept| kept != 0).count() as i64,
            None => positions.get(place * length).or(positions.first()).copied().unwrap_or(0),
        };
        let name = named.get(place).filter(|_| named.len() == batch).and_then(|run| run.request.clone());
        runs.extend(
            [padding(start), Some(run(name.unwrap_or_default(), first, &ids[start..end])), padding(length - end)]
                .into_iter()
                .flatten(),
        );
    }
    runs
}
