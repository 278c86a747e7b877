//! Follows a recipe: gathers rows from the golden run's steps, and columns from its values and ranks.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use probe_core::dtype::Dtype;
use probe_core::dump::Dump;
use probe_core::error::Result;
use probe_core::summary::{ACTIVATION_GROUPS, Sketch};
use probe_core::value::{Content, Layout, Tensor};

use super::names::{Named, Path};
use super::recipe::{Join, Recipe, Share};
use super::requests::Pairing;
use super::tokens::{Token, Unit};

const CACHED_STEPS: usize = 512;

/// Keeps the latest few of what is slow to make.
pub struct Latest<K, V>(Mutex<VecDeque<(K, Arc<V>)>>, usize);

impl<K: PartialEq, V> Latest<K, V> {
    pub fn new(most: usize) -> Self {
        Self(Mutex::default(), most)
    }

    pub fn get(&self, key: K, make: impl FnOnce() -> Result<V>) -> Result<Arc<V>> {
        let held = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, value)) = held().iter().find(|(known, _)| *known == key) {
            return Ok(value.clone());
        }
        let (value, mut held) = (Arc::new(make()?), held());
        held.truncate(self.1 - 1);
        held.push_front((key, value.clone()));
        Ok(value)
    }
}

/// The two runs, and how their rows pair.
pub struct Runs {
    pub dumps: [Dump; 2],
    /// Without it, rows pair by step and by place.
    pub pairing: Option<Pairing>,
    /// The target's ranks by their index, grouped by the modules that they run.
    pub stages: Vec<Vec<usize>>,
    steps: Latest<(usize, usize, u64), Named>,
}

/// A value of the target, and which of its rows are wanted.
pub struct Wanted<'a> {
    pub rank: usize,
    pub step: u64,
    pub path: &'a Path,
    /// The elements of a row.
    pub width: usize,
    /// How many rows it has.
    pub count: usize,
    pub unit: Option<Unit>,
    pub rows: Vec<usize>,
}

/// Columns of one tensor that go into the result.
struct Part {
    side: usize,
    rank: usize,
    tensor: Tensor,
    width: usize,
    columns: Range<usize>,
    at: usize,
    sign: f64,
    /// The result's row, and this tensor's.
    rows: Arc<Vec<(usize, usize)>>,
}

pub struct Gathering {
    parts: Vec<Part>,
    width: usize,
    pub absent: Vec<bool>,
    is_sum: bool,
}

impl Runs {
    pub fn new(dumps: [Dump; 2], pairing: Option<Pairing>) -> Result<Self> {
        let mut runs = Self { dumps, pairing, stages: Vec::new(), steps: Latest::new(CACHED_STEPS) };
        let mut stages = Vec::<(Vec<(String, Option<i64>)>, Vec<usize>)>::new();
        for (index, rank) in runs.dumps[0].ranks.iter().enumerate() {
            let named = runs.named(0, index, rank.steps.first().copied().unwrap_or(0))?;
            let mut layers: Vec<_> = named
                .calls
                .iter()
                .flatten()
                .filter(|path| path.layer.is_some())
                .map(|path| (path.before.clone(), path.layer))
                .collect();
            layers.dedup();
            match stages.iter_mut().find(|(known, _)| *known == layers) {
                Some((_, ranks)) => ranks.push(index),
                None => stages.push((layers, vec![index])),
            }
        }
        runs.stages = stages.into_iter().map(|(_, ranks)| ranks).collect();
        Ok(runs)
    }

    pub fn named(&self, side: usize, rank: usize, step: u64) -> Result<Arc<Named>> {
        self.steps.get((side, rank, step), || Ok(Named::new(self.dumps[side].ranks[rank].step(step)?)))
    }

    pub fn stage_of(&self, rank: usize) -> usize {
        self.stages.iter().position(|ranks| ranks.contains(&rank)).unwrap_or(0)
    }

    /// How many rows a tensor has, and of what; `None` if its rows cannot be paired.
    pub fn rows_of(&self, side: usize, step: u64, layout: &Layout) -> Option<(usize, Option<Unit>)> {
        let Some(pairing) = &self.pairing else { return (layout.elements() > 0).then(|| (layout.rows(), None)) };
        let rows = pairing.tokens[side].steps.get(&step)?;
        rows.unit_of(layout).map(|unit| (rows.rows(unit).len(), Some(unit)))
    }

    pub fn width_of(&self, side: usize, named: &Named, value: usize) -> Option<usize> {
        let layout = &named.tensor(value).layout;
        self.rows_of(side, named.step.number, layout).map(|(count, _)| layout.elements() / count)
    }

    pub fn wanted<'a>(&self, rank: usize, named: &'a Named, value: usize) -> Option<Wanted<'a>> {
        let (step, layout) = (named.step.number, &named.tensor(value).layout);
        let (count, unit) = self.rows_of(0, step, layout)?;
        let path = &named.values[value].path;
        Some(Wanted { rank, step, path, width: layout.elements() / count, count, unit, rows: (0..count).collect() })
    }

    /// The golden step for a row, and there its token and that token's row.
    pub fn source_of(&self, wanted: &Wanted<'_>, row: usize) -> Option<(u64, Option<Token>, usize)> {
        let Some((pairing, unit)) = self.pairing.as_ref().zip(wanted.unit) else {
            return Some((wanted.step, None, row));
        };
        let (token, row) = pairing.golden(pairing.tokens[0].steps[&wanted.step].rows(unit)[row]?)?;
        Some((row.step, Some(token), row.index))
    }

    /// The ranks that have a value, each with it.
    pub fn holders(&self, side: usize, step: u64, name: &str) -> Result<Vec<(usize, Tensor)>> {
        let mut found = Vec::new();
        for rank in (0..self.dumps[side].ranks.len()).filter(|&rank| self.dumps[side].ranks[rank].has_step(step)) {
            let named = self.named(side, rank, step)?;
            found.extend(named.find(name).map(|value| (rank, named.tensor(value).clone())));
        }
        Ok(found)
    }

    /// `None` if the recipe fits none of the golden steps that hold these rows.
    pub fn plan(&self, recipe: &Recipe, wanted: &Wanted<'_>) -> Result<Option<Gathering>> {
        let mut by_step = BTreeMap::<u64, Vec<_>>::new();
        for (place, &row) in wanted.rows.iter().enumerate() {
            if let Some((step, token, index)) = self.source_of(wanted, row) {
                by_step.entry(step).or_default().push((place, token, index));
            }
        }
        let is_sum = recipe.join == Join::Sum || recipe.share == Share::Partial;
        let mut gathering =
            Gathering { parts: Vec::new(), width: wanted.width, absent: vec![true; wanted.rows.len()], is_sum };
        let mut fits = by_step.is_empty();
        for (step, rows) in by_step {
            let Some(mut parts) = self.columns(recipe, wanted, step)? else { continue };
            let Some((count, unit)) = self.rows_of(1, step, &parts[0].tensor.layout) else { continue };
            let row_in_golden =
                |&(place, token, index): &(usize, Option<Token>, usize)| match self.pairing.as_ref().zip(unit) {
                    None => (count == wanted.count).then_some((place, index)),
                    Some((_, Unit::Token)) => Some((place, index)),
                    Some((pairing, unit)) => {
                        Some((place, pairing.tokens[1].steps[&step].rows(unit).iter().position(|&t| t == token)?))
                    }
                };
            let rows = Arc::new(rows.iter().filter_map(row_in_golden).collect::<Vec<_>>());
            if parts.iter().all(|part| part.tensor.layout.elements() == count * part.width)
                && (unit.is_some() || !rows.is_empty())
            {
                fits = true;
                rows.iter().for_each(|&(place, _)| gathering.absent[place] = false);
                parts.iter_mut().for_each(|part| part.rows = rows.clone());
                gathering.parts.extend(parts.into_iter().filter(|_| !rows.is_empty()));
            }
        }
        // This rank's term should be the whole, less what the other ranks hold.
        if recipe.share == Share::Partial && !gathering.parts.is_empty() {
            let rows = Arc::new(wanted.rows.iter().copied().enumerate().collect::<Vec<_>>());
            for (rank, tensor) in self
                .holders(0, wanted.step, &wanted.path.to_string())?
                .into_iter()
                .filter(|(rank, _)| *rank != wanted.rank)
            {
                fits &= tensor.layout.elements() == wanted.count * wanted.width;
                gathering.parts.push(Part {
                    side: 0,
                    rank,
                    tensor,
                    width: wanted.width,
                    columns: 0..wanted.width,
                    at: 0,
                    sign: -1.0,
                    rows: rows.clone(),
                });
            }
        }
        Ok(fits.then_some(gathering))
    }

    /// The parts that one golden step gives, without their rows.
    fn columns(&self, recipe: &Recipe, wanted: &Wanted<'_>, step: u64) -> Result<Option<Vec<Part>>> {
        let peers = &self.stages[self.stage_of(wanted.rank)];
        let place = peers.iter().position(|&rank| rank == wanted.rank).unwrap_or(0);
        // Each section, as its width and the parts that make it up, placed from its start.
        let mut sections = Vec::<(usize, Vec<Part>)>::new();
        for term in &recipe.terms {
            let Some(name) = term.at(wanted.path.layer) else { return Ok(None) };
            let mut holders = self.holders(1, step, &name)?;
            let only = match recipe.join {
                Join::Own => Some(if holders.len() == peers.len() { place } else { 0 }),
                Join::Rank(number) => Some(number),
                Join::Split | Join::Sum => None,
            };
            holders = holders
                .into_iter()
                .enumerate()
                .filter(|(at, _)| only.is_none_or(|only| only == *at))
                .map(|(_, it)| it)
                .collect();
            let Some((count, _)) = holders.first().and_then(|(_, tensor)| self.rows_of(1, step, &tensor.layout)) else {
                return Ok(None);
            };
            let (width, shards) =
                (holders[0].1.layout.elements() / count, if recipe.join == Join::Split { holders.len() } else { 1 });
            let widths = if recipe.sections.is_empty() { vec![width * shards] } else { recipe.sections.clone() };
            if widths.iter().sum::<usize>() != width * shards
                || widths.iter().any(|whole| !whole.is_multiple_of(shards))
            {
                return Ok(None);
            }
            let mut start = 0;
            for whole in widths {
                let own = whole / shards;
                let part = |(index, (rank, tensor)): (usize, &(usize, Tensor))| {
                    let (columns, at, rows) = (start..start + own, index % shards * own, Arc::default());
                    Part { side: 1, rank: *rank, tensor: tensor.clone(), width, columns, at, sign: 1.0, rows }
                };
                sections.push((whole, holders.iter().enumerate().map(part).collect()));
                start += own;
            }
        }
        let (mut parts, mut filled) = (Vec::new(), 0);
        for (_, (whole, pieces)) in
            sections.into_iter().enumerate().filter(|(index, _)| recipe.pick.is_none_or(|pick| pick == *index))
        {
            let own = if recipe.share == Share::Shard {
                place * whole / peers.len()..(place + 1) * whole / peers.len()
            } else {
                0..whole
            };
            for piece in pieces {
                let (from, to) = (piece.at.max(own.start), (piece.at + piece.columns.len()).min(own.end));
                let columns =
                    piece.columns.start + (from - piece.at)..(piece.columns.start + to).saturating_sub(piece.at);
                parts.extend((from < to).then(|| Part { columns, at: filled + from - own.start, ..piece }));
            }
            filled += own.len();
        }
        Ok((filled == wanted.width && !parts.is_empty()).then_some(parts))
    }
}

impl Gathering {
    pub fn is_empty(&self) -> bool {
        self.parts.is_empty()
    }

    pub fn has_gap(&self) -> bool {
        self.parts.iter().any(|part| part.tensor.gap)
    }

    /// The dtype that the elements will have, if all parts have theirs.
    pub fn dtype(&self) -> Option<Dtype> {
        let dtype = &self.parts.first()?.tensor.layout.dtype;
        let is_there = |part: &Part| matches!(part.tensor.content, Content::Elements(_));
        let is_alike = self.parts.iter().all(|part| part.tensor.layout.dtype == *dtype);
        (self.parts.iter().all(is_there) && (self.is_sum || is_alike))
            .then(|| if self.is_sum { Dtype::F32 } else { dtype.clone() })
    }

    /// The dtype of the golden values, which says how coarsely they were rounded.
    pub fn source_dtype(&self) -> Option<&Dtype> {
        Some(&self.parts.first()?.tensor.layout.dtype)
    }

    /// Absent rows are zeros.
    pub fn elements(&self, dumps: &[Dump; 2], dtype: &Dtype) -> Result<Vec<u8>> {
        let size = dtype.size();
        let mut out = vec![0; self.absent.len() * self.width * size];
        for part in &self.parts {
            let bytes = dumps[part.side].ranks[part.rank].elements(&part.tensor)?.unwrap_or_default();
            let (own, len) = (&part.tensor.layout.dtype, part.columns.len());
            let mut terms = vec![0.0; if self.is_sum { len } else { 0 }];
            for &(row, source) in part.rows.iter() {
                let from = &bytes[(source * part.width + part.columns.start) * own.size()..][..len * own.size()];
                let to = &mut out[(row * self.width + part.at) * size..][..len * size];
                if !self.is_sum {
                    to.copy_from_slice(from);
                    continue;
                }
                own.decode(from, &mut terms);
                for (sum, term) in to.as_chunks_mut::<4>().0.iter_mut().zip(&terms) {
                    *sum = (f32::from_le_bytes(*sum) + (part.sign * term) as f32).to_le_bytes();
                }
            }
        }
        Ok(out)
    }

    /// For rows of `last` elements. A sketch cannot be split or joined, nor say which rows hold its NaNs.
    pub fn sketch(&self, dumps: &[Dump; 2], last: usize) -> Result<Option<Sketch>> {
        let is_whole = |part: &Part| {
            let is_plain = part.tensor.stats.is_some_and(|stats| stats.non_finite() == 0 && stats.lowest == 0);
            is_plain
                && part.width == self.width
                && part.columns.len() == self.width
                && part.tensor.layout.width() == last
        };
        if self.is_sum
            || !self.parts.iter().all(is_whole)
            || self.absent.len() * (self.width / last) > ACTIVATION_GROUPS
        {
            return Ok(None);
        }
        let buckets = Sketch::buckets_for(&Layout::contiguous(Dtype::F32, &[last]));
        let stride = self.width / last * (1 + buckets);
        let mut values = vec![0.0; self.absent.len() * stride];
        for part in &self.parts {
            let sketch = dumps[part.side].ranks[part.rank].sketch(&part.tensor, ACTIVATION_GROUPS)?;
            let Some(sketch) = sketch.filter(|sketch| sketch.groups() == part.tensor.layout.rows()) else {
                return Ok(None);
            };
            for &(row, source) in part.rows.iter() {
                values[row * stride..][..stride].copy_from_slice(&sketch.values[source * stride..][..stride]);
            }
        }
        Ok(Some(Sketch { buckets, values }))
    }
}
