//! The golden run, rearranged into the target's steps, calls and shapes. What comes after never knows.

use std::path::PathBuf;
use std::sync::Arc;

use probe_core::dtype::Dtype;
use probe_core::dump::{Bytes, Call, Ending, Rank, Side, Source, Step};
use probe_core::error::Result;
use probe_core::format::record::Weight;
use probe_core::summary;
use probe_core::value::{Blob, Content, Layout, Slot, Stats, Tensor, Value, content_hash};
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::gather::{Gathering, Latest, Runs};
use super::names::Named;
use super::recipe::{Mapping, Recipe};
use super::tokens::Unit;
use crate::measure::values::Skip;

/// Blobs with this bit in their segment are gathered. The rest of it is the value's index, and the offset its step.
const GATHERED: u32 = 1 << 31;

pub struct Mappings {
    pub given: Mapping,
    pub inferred: Mapping,
}

struct Mirror {
    runs: Arc<Runs>,
    mappings: Arc<Mappings>,
    rank: usize,
    /// The golden rank whose steps stand as they are wherever they hold the same tokens.
    twin: Option<usize>,
    plans: Latest<u64, Plan>,
}

struct Plan {
    step: Step,
    /// By the index of the target's value.
    payloads: FxHashMap<usize, Payload>,
}

enum Payload {
    Elements(Gathering, Dtype),
    Sketch(Vec<u8>),
}

impl Mappings {
    fn recipe(&self, stage: usize, named: &Named, value: usize) -> Option<&Recipe> {
        let path = &named.values[value].path;
        self.given.entry(stage, path).or_else(|| self.inferred.entry(stage, path)).flatten()
    }
}

pub fn mirror(
    runs: &Arc<Runs>,
    mappings: &Arc<Mappings>,
    rank: usize,
    twin: Option<usize>,
    steps: Vec<u64>,
) -> Result<Rank> {
    let (target, golden) = (&runs.dumps[0].ranks[rank], &runs.dumps[1].ranks[twin.unwrap_or(0)]);
    let weights = if twin.is_some() { golden.weights.clone() } else { weights(runs, mappings, rank, &steps)? };
    let plans = Latest::new(2 * rayon::current_num_threads());
    let source = Arc::new(Mirror { runs: runs.clone(), mappings: mappings.clone(), rank, twin, plans });
    let mut mirror = Rank { steps, weights, source, gaps: Vec::new(), ending: Ending::Closed, ..golden.clone() };
    (mirror.manifest.rank, mirror.manifest.world_size) = (target.number(), 0);
    Ok(mirror)
}

/// A summary of a weight compares only with one of the same shape, so those of fused and split modules are left out.
fn weights(runs: &Runs, mappings: &Mappings, rank: usize, steps: &[u64]) -> Result<Vec<Weight>> {
    let mut modules = FxHashMap::default();
    for &step in steps.first().into_iter().chain(steps.last()) {
        let named = runs.named(0, rank, step)?;
        for (index, value) in named.values.iter().enumerate().filter(|(_, value)| value.side == Side::Outputs) {
            let plain = mappings
                .recipe(runs.stage_of(rank), &named, index)
                .filter(|recipe| recipe.terms.len() == 1 && **recipe == Recipe::of(recipe.terms.clone()));
            let name = plain.and_then(|recipe| recipe.terms[0].at(value.path.layer));
            let module = name.and_then(|name| Some(name.strip_suffix(":output.0")?.to_owned()));
            modules.extend(module.map(|module| (named.step.calls[value.call].site.name.clone(), module)));
        }
    }
    let theirs: FxHashMap<_, _> =
        runs.dumps[1].ranks[0].weights.iter().map(|weight| ((&weight.module[..], &weight.name), weight)).collect();
    let partner = |ours: &Weight| {
        let theirs = theirs.get(&(&modules.get(&ours.module)?[..], &ours.name))?;
        (theirs.tensor.layout.shape == ours.tensor.layout.shape)
            .then(|| Weight { module: ours.module.clone(), ..(*theirs).clone() })
    };
    Ok(runs.dumps[0].ranks[rank].weights.iter().filter_map(partner).collect())
}

impl Mirror {
    fn gather(&self, named: &Named, value: usize) -> Result<std::result::Result<(Tensor, Payload), Skip>> {
        let (ours, recipe) = (named.tensor(value), self.mappings.recipe(self.runs.stage_of(self.rank), named, value));
        let Some(wanted) = self.runs.wanted(self.rank, named, value) else { return Ok(Err(Skip::Unaligned)) };
        // Sampled ids are what forks are told by.
        let is_choice = !ours.layout.dtype.is_float()
            && named.values[value].side == Side::Outputs
            && wanted.path.layer.is_none()
            && wanted.width == 1;
        if self.runs.pairing.is_some()
            && (is_choice || (!ours.layout.dtype.is_float() && wanted.unit != Some(Unit::Token)))
        {
            return Ok(Err(Skip::NoRows));
        }
        let Some(gathering) = recipe.map(|recipe| self.runs.plan(recipe, &wanted)).transpose()?.flatten() else {
            return Ok(Err(Skip::Unaligned));
        };
        let Some(source_dtype) = gathering.source_dtype() else { return Ok(Err(Skip::NoRows)) };
        let mut tensor = Tensor::of_layout(Layout::contiguous(
            gathering.dtype().unwrap_or(source_dtype.clone()),
            &ours.layout.shape,
        ));
        let rows = ours.layout.rows();
        let absent: Vec<bool> = (0..rows).map(|row| gathering.absent[row * wanted.count / rows]).collect();
        if rows < wanted.count && gathering.absent.contains(&true) {
            // Ids and positions have a token for each element, so the rows that are left out cannot be named.
            return Ok(Err(Skip::NoRows));
        }
        (tensor.absent_rows, tensor.gap) = (absent.contains(&true).then(|| Arc::new(absent)), gathering.has_gap());
        let blob = |bytes: &[u8]| Blob {
            segment: GATHERED | value as u32,
            offset: named.step.number,
            len: bytes.len() as u64,
            hash: content_hash(bytes),
        };
        if let Some(dtype) = gathering.dtype() {
            let bytes = gathering.elements(&self.runs.dumps, &dtype)?;
            tensor.stats = dtype.is_numeric().then(|| summary::stats(&tensor.layout, &bytes));
            let blob = blob(&bytes);
            (tensor.hash, tensor.content) = (Some(blob.hash), Content::Elements(blob));
            return Ok(Ok((tensor, Payload::Elements(gathering, dtype))));
        }
        let Some(sketch) = gathering.sketch(&self.runs.dumps, ours.layout.width())? else {
            return Ok(Err(if tensor.gap { Skip::NotRecorded } else { Skip::Unsplittable }));
        };
        let (bytes, groups) = (sketch.as_bytes().to_vec(), sketch.groups());
        let norm = (0..groups).map(|group| f64::from(sketch.group(group).0).powi(2)).sum::<f64>().sqrt();
        tensor.stats = Some(Stats { min: f64::NAN, max: f64::NAN, mean: f64::NAN, norm, ..Stats::default() });
        tensor.content = Content::Sketch { groups, blob: blob(&bytes) };
        Ok(Ok((tensor, Payload::Sketch(bytes))))
    }

    fn plan(&self, number: u64) -> Result<Plan> {
        let named = self.runs.named(0, self.rank, number)?;
        let gathered = (0..named.values.len())
            .into_par_iter()
            .map(|value| self.gather(&named, value))
            .collect::<Result<Vec<_>>>()?;
        let (originals, mut payloads, mut blobs) = (named.originals(), FxHashMap::default(), FxHashMap::default());
        let mut values = Vec::<std::result::Result<Tensor, Skip>>::new();
        for (value, found) in gathered.into_iter().enumerate() {
            let is_left_alone = self
                .mappings
                .recipe(self.runs.stage_of(self.rank), &named, value)
                .is_some_and(|recipe| recipe.terms.is_empty());
            let shape = &named.tensor(value).layout.shape;
            values.push(match (found, values.get(originals[value])) {
                (Ok((mut tensor, payload)), _) => {
                    // Equal bytes get one blob, so that a value that is handed on is known again.
                    let likeness = tensor.content.blob().map(|blob| (blob.hash, blob.len));
                    tensor.content = *blobs.entry(likeness).or_insert_with(|| {
                        payloads.insert(value, payload);
                        tensor.content
                    });
                    Ok(tensor)
                }
                (Err(Skip::Unaligned), Some(Ok(earlier)))
                    if !is_left_alone && earlier.layout.width() == named.tensor(value).layout.width() =>
                {
                    Ok(Tensor { layout: Layout::contiguous(earlier.layout.dtype.clone(), shape), ..earlier.clone() })
                }
                (Err(Skip::Unaligned), Some(Err(why))) => Err(*why),
                (Err(why), _) => Err(why),
            });
        }
        Ok(Plan { step: step_like(&named, values), payloads })
    }
}

/// The target's calls with these values. A call none of whose values has a counterpart is the target's alone.
fn step_like(named: &Named, values: Vec<std::result::Result<Tensor, Skip>>) -> Step {
    let mut calls: Vec<Call> =
        named.step.calls.iter().map(|call| Call::returned(call.site.clone(), None, vec![], vec![])).collect();
    let mut is_kept = vec![false; calls.len()];
    for (index, found) in values.into_iter().enumerate() {
        let (place, name) = (&named.values[index], named.slot(index).name.clone());
        is_kept[place.call] |= !matches!(found, Err(Skip::Unaligned));
        let slots =
            if place.side == Side::Inputs { &mut calls[place.call].inputs } else { &mut calls[place.call].outputs };
        slots.push(Slot { name, value: found.map_or_else(Skip::as_value, Value::Tensor) });
    }
    let (mut kept, mut places) = (Vec::new(), vec![None; calls.len()]);
    for (index, call) in calls.into_iter().enumerate().filter(|(index, _)| is_kept[*index]) {
        let parent = named.step.lineage(index).find_map(|outer| places[outer]);
        places[index] = Some(kept.len());
        kept.push(Call { parent, stands_for: Some(index), ..call });
    }
    Step::from_calls(named.step.number, kept)
}

impl Source for Mirror {
    fn step(&self, number: u64) -> Result<Step> {
        match self.twin.filter(|_| self.runs.pairing.as_ref().is_some_and(|pairing| pairing.stands_as_it_is(number))) {
            Some(twin) => self.runs.dumps[1].ranks[twin].step(number),
            None => Ok(self.plans.get(number, || self.plan(number))?.step.clone()),
        }
    }

    fn bytes(&self, blob: &Blob) -> Result<Bytes<'_>> {
        if blob.segment & GATHERED == 0 {
            return self.runs.dumps[1].ranks[self.twin.unwrap_or(0)].source.bytes(blob);
        }
        let plan = self.plans.get(blob.offset, || self.plan(blob.offset))?;
        Ok(Bytes::Owned(match &plan.payloads[&((blob.segment & !GATHERED) as usize)] {
            Payload::Elements(gathering, dtype) => gathering.elements(&self.runs.dumps, dtype)?,
            Payload::Sketch(bytes) => bytes.clone(),
        }))
    }

    fn short_files(&self) -> Vec<PathBuf> {
        self.runs.dumps[1].ranks.iter().flat_map(|rank| rank.source.short_files()).collect()
    }
}
