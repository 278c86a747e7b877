//! Follows a recipe: finds rows in the golden run's steps, and columns in its values and ranks.

use std::collections::BTreeMap;
use std::sync::Arc;

use probe_core::dump::Dump;
use probe_core::error::Result;
use probe_core::value::{Layout, Tensor};

use super::cache::Latest;
use super::gathering::{Gathering, Part};
use super::recipe::{Join, Recipe, Share};
use super::requests::Pairing;
use crate::base::{Both, Run};
use crate::semantics::paths::{Named, Path};
use crate::semantics::tokens::{Token, Unit};

const CACHED_STEPS: usize = 512;

/// The two runs, and how their rows pair.
pub(crate) struct Runs {
    pub dumps: Both<Dump>,
    pub pairing: Pairing,
    /// Otherwise rows pair by step and by place.
    is_by_token: bool,
    /// The target's ranks by their index, grouped by the layers that they run.
    pub stages: Vec<Vec<usize>>,
    steps: Latest<(Run, usize, u64), Named>,
}

/// A value of the target, and which of its rows are wanted.
pub(crate) struct Wanted<'a> {
    pub rank: usize,
    pub step: u64,
    pub path: &'a Path,
    /// The elements of a row.
    pub width: usize,
    /// How many rows it has.
    pub count: usize,
    pub unit: Option<Unit>,
    /// In ascending order.
    pub rows: Vec<usize>,
}

/// Where the golden run has one of the target's rows.
pub(crate) struct GoldenRow {
    step: u64,
    token: Option<Token>,
    /// Among the step's tokens.
    index: usize,
}

impl Runs {
    pub fn new(dumps: Both<Dump>, pairing: Pairing, is_by_token: bool) -> Self {
        Self { dumps, pairing, is_by_token, stages: Vec::new(), steps: Latest::new(CACHED_STEPS) }
    }

    pub fn by_token(&self) -> Option<&Pairing> {
        self.is_by_token.then_some(&self.pairing)
    }

    pub fn find_stages(&mut self) -> Result<()> {
        let mut layers_of_stages = Vec::new();
        for (index, rank) in self.dumps.target.ranks.iter().enumerate() {
            let named = self.named(Run::Target, index, rank.steps.first().copied().unwrap_or(0))?;
            let in_layers = named.calls.iter().flatten().filter(|path| path.layer.is_some());
            let mut layers: Vec<_> = in_layers.map(|path| (path.before.clone(), path.layer)).collect();
            layers.dedup();
            match layers_of_stages.iter().position(|known| *known == layers) {
                Some(stage) => self.stages[stage].push(index),
                None => {
                    layers_of_stages.push(layers);
                    self.stages.push(vec![index]);
                }
            }
        }
        Ok(())
    }

    pub fn named(&self, run: Run, rank: usize, step: u64) -> Result<Arc<Named>> {
        self.steps.get((run, rank, step), || Ok(Named::new(self.dumps[run].ranks[rank].step(step)?)))
    }

    pub fn stage_of(&self, rank: usize) -> usize {
        self.stages.iter().position(|ranks| ranks.contains(&rank)).unwrap_or(0)
    }

    /// How many rows a tensor has, and of what; `None` if its rows cannot be paired.
    pub fn rows_of(&self, run: Run, step: u64, layout: &Layout) -> Option<(usize, Option<Unit>)> {
        let Some(pairing) = self.by_token() else { return (layout.elements() > 0).then(|| (layout.rows(), None)) };
        let rows = pairing.tokens[run].steps.get(&step)?;
        rows.unit_of(layout).map(|unit| (rows.rows(unit).len(), Some(unit)))
    }

    pub fn width_of(&self, run: Run, named: &Named, value: usize) -> Option<usize> {
        let layout = &named.tensor(value).layout;
        self.rows_of(run, named.step.number, layout).map(|(count, _)| layout.elements() / count)
    }

    pub fn wanted<'a>(&self, rank: usize, named: &'a Named, value: usize) -> Option<Wanted<'a>> {
        let (step, layout) = (named.step.number, &named.tensor(value).layout);
        let (count, unit) = self.rows_of(Run::Target, step, layout)?;
        let path = &named.values[value].path;
        Some(Wanted { rank, step, path, width: layout.elements() / count, count, unit, rows: (0..count).collect() })
    }

    pub fn golden_row(&self, wanted: &Wanted<'_>, row: usize) -> Option<GoldenRow> {
        let Some((pairing, unit)) = self.by_token().zip(wanted.unit) else {
            return Some(GoldenRow { step: wanted.step, token: None, index: row });
        };
        let (token, row) = pairing.golden(pairing.tokens.target.steps[&wanted.step].rows(unit)[row]?)?;
        Some(GoldenRow { step: row.step, token: Some(token), index: row.index })
    }

    /// The ranks that have a value, each with it.
    pub fn holders(&self, run: Run, step: u64, name: &str) -> Result<Vec<(usize, Tensor)>> {
        let mut found = Vec::new();
        for rank in (0..self.dumps[run].ranks.len()).filter(|&rank| self.dumps[run].ranks[rank].has_step(step)) {
            let named = self.named(run, rank, step)?;
            found.extend(named.find(name).map(|value| (rank, named.tensor(value).clone())));
        }
        Ok(found)
    }

    /// `None` if the recipe fits none of the golden steps that hold these rows.
    pub fn gather(&self, recipe: &Recipe, wanted: &Wanted<'_>) -> Result<Option<Gathering>> {
        let mut by_step = BTreeMap::<u64, Vec<(usize, GoldenRow)>>::new();
        for &row in &wanted.rows {
            if let Some(golden) = self.golden_row(wanted, row) {
                by_step.entry(golden.step).or_default().push((row, golden));
            }
        }
        let mut fits = by_step.is_empty();
        let mut all_parts = Vec::new();
        for (step, rows) in by_step {
            let Some(parts) = self.columns(recipe, wanted, step)? else { continue };
            let Some((count, unit)) = self.rows_of(Run::Golden, step, &parts[0].tensor.layout) else { continue };
            let row_in_tensor = |golden: &GoldenRow| match unit {
                None => (count == wanted.count).then_some(golden.index),
                Some(Unit::Token) => Some(golden.index),
                Some(unit) => {
                    self.pairing.tokens.golden.steps[&step].rows(unit).iter().position(|&t| t == golden.token)
                }
            };
            let rows: Vec<_> = rows.iter().filter_map(|(row, golden)| Some((*row, row_in_tensor(golden)?))).collect();
            let have_these_rows = parts.iter().all(|part| part.tensor.layout.elements() == count * part.width);
            fits |= have_these_rows && (unit.is_some() || !rows.is_empty());
            if have_these_rows && !rows.is_empty() {
                let rows = Arc::new(rows);
                all_parts.extend(parts.into_iter().map(|part| Part { rows: rows.clone(), ..part }));
            }
        }
        let is_sum = recipe.join == Join::Sum || recipe.share == Share::Partial;
        let mut gathering = Gathering::new(all_parts, wanted.width, is_sum);
        if recipe.share == Share::Partial && !gathering.rows.is_empty() {
            fits &= self.subtract_other_ranks(&mut gathering, wanted)?;
        }
        Ok(fits.then_some(gathering))
    }

    /// This rank's term should be the whole, less what the other ranks hold. False if they hold other shapes.
    fn subtract_other_ranks(&self, gathering: &mut Gathering, wanted: &Wanted<'_>) -> Result<bool> {
        let rows = Arc::new(gathering.rows.iter().map(|&row| (row, row)).collect::<Vec<_>>());
        for (rank, tensor) in self.holders(Run::Target, wanted.step, &wanted.path.to_string())? {
            if tensor.layout.elements() != wanted.count * wanted.width {
                return Ok(false);
            }
            if rank != wanted.rank {
                let source = self.dumps.target.ranks[rank].source.clone();
                let (width, rows) = (wanted.width, rows.clone());
                gathering.parts.push(Part { source, tensor, width, columns: 0..width, at: 0, sign: -1.0, rows });
            }
        }
        Ok(true)
    }

    /// The parts that one golden step gives, without their rows.
    fn columns(&self, recipe: &Recipe, wanted: &Wanted<'_>, step: u64) -> Result<Option<Vec<Part>>> {
        let peers = &self.stages[self.stage_of(wanted.rank)];
        let place = peers.iter().position(|&rank| rank == wanted.rank).unwrap_or(0);
        // Each section, as its width and the parts that make it up, placed from its start.
        let mut sections = Vec::<(usize, Vec<Part>)>::new();
        for term in &recipe.terms {
            let Some(name) = term.at(wanted.path.layer) else { return Ok(None) };
            let mut holders = self.holders(Run::Golden, step, &name)?;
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
            let Some((count, _)) =
                holders.first().and_then(|(_, tensor)| self.rows_of(Run::Golden, step, &tensor.layout))
            else {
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
                    Part {
                        source: self.dumps.golden.ranks[*rank].source.clone(),
                        tensor: tensor.clone(),
                        width,
                        columns,
                        at,
                        sign: 1.0,
                        rows,
                    }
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
