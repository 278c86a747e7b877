//! What each step of a rank says about its rows: by the engine's word, or else by the model's inputs.

use std::collections::BTreeMap;
use std::hash::BuildHasher;

use probe_core::dump::{Call, Rank, Step};
use probe_core::error::Result;
use probe_core::format::record::{CallKind, RowRun};
use probe_core::value::{Name, Slot, Tensor, Value};
use probe_core::watch::note::{self, Note};
use rayon::prelude::*;
use rustc_hash::FxBuildHasher;
use serde::{Deserialize, Serialize};

use super::sampling::{self, Sampler};
use super::{slots, towers};

/// Stands for a token that the dump does not list.
pub const UNKNOWN: i64 = -1;
/// A position beyond this is no position.
const LONGEST: u64 = 1 << 24;

/// For each run of rows that is no padding.
pub type Sampled = Vec<Vec<i64>>;

#[derive(Clone, Serialize, Deserialize)]
pub struct Listing {
    pub runs: Vec<RowRun>,
    /// Of a padded batch.
    pub length: Option<usize>,
    pub sampled: Sampled,
    pub is_the_engines: bool,
    /// One token for each request, and no word on where it stands: it follows the step before.
    pub goes_on: bool,
    /// The plain integers that the model was handed in the place of positions. One may say where its tokens start.
    pub integers: Vec<i64>,
    /// These three are for each request, or empty. First, where the model was told that its rows begin.
    pub first_positions_told: Vec<Option<usize>>,
    /// What stands for its encoder's input.
    pub sources: Vec<u64>,
    /// The place in this step from which the beam in its place goes on.
    pub beam_parents: Vec<usize>,
    /// How many of the last tokens the model was asked to give logits for, or 0.
    pub logits_kept: usize,
    /// The rows that got logits, if the engine says so. Otherwise each request's last row did.
    pub rows_with_logits: Option<Vec<i64>>,
    /// The dump holds the logits that its sampler chose from.
    pub shows_sampler: bool,
    /// Under `follow`, how many of its own choices gave way to the golden run's.
    pub overruled: usize,
    /// For the requests that begin in this step and have one.
    pub adapters: BTreeMap<Name, Name>,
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
    // sentence-transformers passes in one dictionary what others pass by keyword.
    let is_named = |slot: &str, name: &str| {
        slot == name || slot.strip_prefix("input.0.").is_some_and(|key| name.strip_prefix("kwargs.") == Some(key))
    };
    let named = call.inputs.iter().filter(|slot| names.iter().any(|name| is_named(slot.name.as_str(), name)));
    named
        .filter_map(|slot| slot.value.tensor())
        .find(|t| !t.layout.dtype.is_float() && (1..=2).contains(&t.layout.shape.len()))
}

fn sampled(rank: &Rank, step: &Step) -> Result<Sampled> {
    let tensor = sampling::taken(step).filter(|tensor| tensor.layout.elements() > 0);
    let width = tensor.map_or(1, |tensor| tensor.layout.elements() / tensor.layout.shape.first().unwrap_or(&1));
    let ids = integers(rank, tensor)?.unwrap_or_default();
    Ok(ids.chunks(width).map(|row| row.iter().copied().filter(|&id| id != UNKNOWN).collect()).collect())
}

fn overruled(rank: &Rank, step: &Step) -> Result<usize> {
    let Some(own) = integers(rank, sampling::own_choices(step))? else { return Ok(0) };
    let taken = integers(rank, sampling::taken(step))?.unwrap_or_default();
    Ok(own.into_iter().zip(taken).filter(|&(own, taken)| own != taken && taken != UNKNOWN).count())
}

fn adapters(rank: &Rank, step: &Step) -> Result<BTreeMap<Name, Name>> {
    let Some(noted) = step.notes.iter().find(|it| it.site.name.as_str() == note::ADAPTERS) else {
        return Ok(BTreeMap::new());
    };
    let pairs = |note: &Note<'_>| Some(note.names("requests")?.into_iter().zip(note.names("adapters")?).collect());
    Ok(rank.read_note(noted, pairs)?.unwrap_or_default())
}

fn rows_with_logits(rank: &Rank, step: &Step) -> Result<Option<Vec<i64>>> {
    let noted = step.notes.iter().find(|it| it.site.name.as_str() == note::ROWS_WITH_LOGITS);
    integers(rank, noted.and_then(|noted| noted.outputs.first()?.value.tensor()))
}

/// The call that is given the step's tokens, and those.
fn model_and_ids(step: &Step) -> Option<(&Call, &Tensor)> {
    let outermost = || step.calls.iter().filter(|call| call.parent.is_none() && call.site.kind == CallKind::Module);
    let decoder = outermost().find_map(|call| Some((call, input(call, &["kwargs.decoder_input_ids"])?)));
    let mut fed = outermost().filter_map(|call| Some((call, input(call, &["kwargs.input_ids", "input.0"])?)));
    let (model, ids) = decoder.or_else(|| fed.next())?;
    // A drafter may call the model's embedding by itself. Two models side by side have no one list of tokens.
    let is_alone = decoder.is_some() || !step.rows.is_empty() || fed.all(|(other, _)| is_part_of(other, model));
    is_alone.then_some((model, ids))
}

/// Where a filter leaves the model itself out, the recorder saves what says which tokens it was given.
fn unrecorded_model(step: &Step) -> Option<Call> {
    let saved = step
        .calls
        .iter()
        .find(|call| call.site.kind == CallKind::Saved && call.site.name.as_str() == "model_inputs")?;
    let as_input =
        |slot: &Slot| Slot { name: slot.name.as_str().replacen("output", "kwargs", 1).into(), ..slot.clone() };
    Some(Call { inputs: saved.outputs.iter().map(as_input).collect(), ..saved.clone() })
}

fn is_part_of(call: &Call, model: &Call) -> bool {
    model.site.name.is_empty() && !call.site.name.is_empty() && !call.site.name.as_str().contains('#')
}

/// Beams share a source. Sound or an image is known by its place only.
fn sources(rank: &Rank, step: &Step, requests: usize) -> Result<Vec<u64>> {
    let Some(encoder) = step.calls.iter().find(|call| call.parent.is_none() && call.site.kind == CallKind::Module)
    else {
        return Ok(Vec::new());
    };
    let given = input(encoder, &["kwargs.input_ids", "input.0"]);
    let ids = integers(rank, given)?.unwrap_or_default();
    let mask = integers(rank, input(encoder, &["kwargs.attention_mask"]))?.unwrap_or_default();
    let (texts, width) = given.map_or((requests, 0), |ids| (ids.layout.rows(), ids.layout.width()));
    let source = |place: usize| {
        let text = place * texts / requests;
        let real = (text * width..(text + 1) * width).filter(|&at| mask.get(at) != Some(&0));
        // Zero would mean that there is no encoder.
        FxBuildHasher.hash_one(real.filter_map(|at| ids.get(at)).collect::<Vec<_>>()).max(1)
    };
    Ok((0..requests).map(source).collect())
}

fn beam_parents(rank: &Rank, step: &Step) -> Result<Vec<usize>> {
    let saved = step
        .calls
        .iter()
        .find(|call| call.site.kind == CallKind::Saved && call.site.name.as_str() == slots::BEAM_PARENTS);
    let parents = integers(rank, saved.and_then(|call| call.outputs.first()?.value.tensor()))?;
    Ok(parents.into_iter().flatten().map(|parent| parent as usize).collect())
}

fn logits_kept(model: &Call) -> usize {
    match model.inputs.iter().find(|slot| slot.name.as_str() == "kwargs.logits_to_keep").map(|slot| &slot.value) {
        Some(&Value::Int(count)) => count.try_into().unwrap_or(0),
        _ => 0,
    }
}

fn listing(rank: &Rank, step: &Step) -> Result<Option<Listing>> {
    let unrecorded = unrecorded_model(step);
    let saved_ids = unrecorded.as_ref().and_then(|call| Some((call, input(call, &["kwargs.input_ids"])?)));
    let model = saved_ids.or_else(|| model_and_ids(step));
    let has_decoder = model.is_some_and(|(call, _)| towers::has_decoder_ids(call));
    let ids = integers(rank, model.map(|(_, ids)| ids))?.unwrap_or_default();
    let names = ["kwargs.position_ids", "kwargs.positions", "kwargs.cache_position"];
    let is_in_tower = towers::of_paths(step, step.calls.iter().map(|call| call.site.name.as_str()));
    let of_text = step.calls.iter().zip(is_in_tower).filter(|(_, is_in_tower)| !is_in_tower).map(|(call, _)| call);
    // SGLang hands its model the ids and their positions in this order.
    let by_place = || input(model?.0, &["input.1"]).filter(|positions| positions.layout.shape.len() == 1);
    let positions = unrecorded.iter().chain(of_text).find_map(|call| input(call, &names)).or_else(by_place);
    let positions = integers(rank, positions)?.unwrap_or_default();
    let length =
        model.and_then(|(_, ids)| <[usize; 2]>::try_from(&ids.layout.shape[..]).ok()).map(|[_, length]| length);
    let mask_name = if has_decoder { "kwargs.decoder_attention_mask" } else { "kwargs.attention_mask" };
    let mask = integers(rank, model.and_then(|(call, _)| input(call, &[mask_name])))?;
    let is_listed =
        !step.rows.is_empty() && (length.is_none() || step.rows.iter().any(|run| run.first_position.is_some()));
    let runs = match length {
        _ if is_listed => completed(&step.rows, &ids, &positions),
        _ if ids.is_empty() => None,
        Some(length) => Some(of_padded_batch(&ids, length, mask.as_deref(), &positions, &step.rows)),
        None => Some(unpacked(&Name::default(), positions.first().copied().unwrap_or(0), &ids, &positions)),
    };
    let is_sound = |runs: &Vec<RowRun>| {
        runs.iter()
            .all(|run| run.rows.max(run.first_position.unwrap_or(0)) < LONGEST && run.tokens.len() as u64 <= run.rows)
    };
    let rows = runs.iter().flatten().fold(0u64, |sum, run| sum.saturating_add(run.rows));
    let Some(runs) = runs.filter(|runs| rows < LONGEST && is_sound(runs)) else { return Ok(None) };
    let has_no_positions = !is_listed && positions.is_empty() && mask.is_none();
    let handed = || model.iter().filter(|_| has_no_positions).flat_map(|(call, _)| &call.inputs).map(|it| &it.value);
    let has_cache = handed().any(|value| matches!(value, Value::Opaque(_)));
    let integers: Vec<i64> =
        handed().filter_map(|value| if let Value::Int(integer) = value { Some(*integer) } else { None }).collect();
    let goes_on = has_no_positions && length.unwrap_or(ids.len()) == 1 && (has_cache || integers.is_empty());
    let length = length.filter(|&length| length > 0);
    let starts = runs.iter().scan(0, |end, run| Some((run, std::mem::replace(end, *end + run.rows as usize))));
    // Models of images have three positions for each token, and none of them need be its place in the text.
    let told = |start: usize| if positions.len() as u64 == rows { positions[start].try_into().ok() } else { None };
    let real = starts.filter(|(run, _)| run.request.is_some() && run.first_position.is_some());
    let first_positions_told: Vec<_> = real.map(|(run, start)| if run.rows > 0 { told(start) } else { None }).collect();
    Ok(Some(Listing {
        sources: if has_decoder { sources(rank, step, first_positions_told.len())? } else { Vec::new() },
        first_positions_told,
        beam_parents: beam_parents(rank, step)?,
        rows_with_logits: rows_with_logits(rank, step)?,
        logits_kept: model.map_or(0, |(call, _)| logits_kept(call)),
        sampled: sampled(rank, step)?,
        shows_sampler: Sampler::of(step).is_some_and(|it| it.logits.content.has_elements()),
        overruled: overruled(rank, step)?,
        adapters: adapters(rank, step)?,
        is_the_engines: !step.rows.is_empty(),
        runs,
        length,
        goes_on,
        integers,
    }))
}

/// Trainers pack several texts into one row, and each begins at position 0 again. A context-parallel rank may hold
/// two parts of a text, with a gap between them.
fn unpacked(name: &Name, first: i64, ids: &[i64], positions: &[i64]) -> Vec<RowRun> {
    let is_break = |before: i64, now: i64| (now == 0 && before > 0) || now > before.saturating_add(1);
    let begins_anew = |&at: &usize| positions.len() == ids.len() && is_break(positions[at - 1], positions[at]);
    let ends: Vec<usize> = (1..ids.len()).filter(begins_anew).chain([ids.len()]).collect();
    let mut runs = vec![run(name.clone(), first, &ids[..ends[0]])];
    runs.extend(ends.windows(2).map(|ends| run(Name::default(), positions[ends[0]], &ids[ends[0]..ends[1]])));
    runs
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
        let own_positions = positions.get(place * length + start..place * length + end).unwrap_or_default();
        runs.extend(padding(start));
        runs.extend(unpacked(&name.unwrap_or_default(), first, &ids[start..end], own_positions));
        runs.extend(padding(length - end));
    }
    runs
}
