//! What each step of a rank says about its rows: by the engine's word, or else by the model's inputs.

use probe_core::dump::{Call, Rank, Step};
use probe_core::error::Result;
use probe_core::format::record::{CallKind, RowRun};
use probe_core::value::{Name, Tensor, Value};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::slots;

/// Stands for a token that the dump does not list.
pub const UNKNOWN: i64 = -1;
/// A position beyond this is no position.
const LONGEST: u64 = 1 << 24;

/// For each run of rows that is no padding.
pub type Sampled = Vec<Vec<i64>>;

#[derive(Serialize, Deserialize)]
pub struct Listing {
    pub runs: Vec<RowRun>,
    /// Of a padded batch.
    pub length: Option<usize>,
    pub sampled: Sampled,
    pub is_the_engines: bool,
    /// One token for each request, with a cache and no word on where it stands: it follows the step before.
    pub goes_on: bool,
}

/// Reads a rank's steps for their rows, wherever the rank lies.
pub trait Lister {
    fn listings(&self, rank: &Rank) -> Result<Vec<(u64, Listing)>> {
        listings(rank)
    }

    fn samples(&self, rank: &Rank, steps: Vec<u64>) -> Result<Vec<Sampled>> {
        samples(rank, steps)
    }
}

/// It reads every rank on this machine.
pub struct Here;

impl Lister for Here {}

/// Of the steps that have one.
pub fn listings(rank: &Rank) -> Result<Vec<(u64, Listing)>> {
    let list = |&number: &u64| Ok(listing(rank, &rank.step(number)?)?.map(|listing| (number, listing)));
    rank.steps.par_iter().map(list).filter_map(Result::transpose).collect()
}

pub fn samples(rank: &Rank, steps: Vec<u64>) -> Result<Vec<Sampled>> {
    steps.into_par_iter().map(|number| sampled(rank, &rank.step(number)?)).collect()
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

fn sampled(rank: &Rank, step: &Step) -> Result<Sampled> {
    let saved = step.calls.iter().rfind(|call| slots::holds_sampled_ids(call));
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
    let Some(runs) = runs.filter(|runs| rows < LONGEST && is_sound(runs)) else { return Ok(None) };
    let has_cache =
        model.is_some_and(|(call, _)| call.inputs.iter().any(|slot| matches!(slot.value, Value::Opaque(_))));
    let goes_on = has_cache && length == Some(1) && !is_listed && positions.is_empty() && mask.is_none();
    let length = length.filter(|&length| length > 0);
    Ok(Some(Listing { runs, length, sampled: sampled(rank, step)?, is_the_engines: !step.rows.is_empty(), goes_on }))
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
