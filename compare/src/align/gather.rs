//! Follows a recipe: finds rows in the golden run's steps, and columns in its values and ranks.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use probe_core::dump::Dump;
use probe_core::error::Result;
use probe_core::format::manifest::Rows;
use probe_core::thinned::{self, LAST_ROWS, LONG_PROMPT};
use probe_core::value::{Layout, Tensor};
use rayon::prelude::*;

use super::cache::Latest;
use super::columns;
use super::gathering::{Gathering, Origin, Part};
use super::recipe::{Join, Recipe, Rotated, Share};
use super::requests::Pairing;
use super::rotation::Rotation;
use crate::base::{Both, Run};
use crate::semantics::borrowed::Borrowed;
use crate::semantics::graph::Graph;
use crate::semantics::model::Model;
use crate::semantics::named::Named;
use crate::semantics::paths::{LayerPattern, Path};
use crate::semantics::runs;
use crate::semantics::tokens::{StepId, StepRows, Unit};

const CACHED_STEPS: usize = 32;
const STEPS_HELD: usize = 128;

/// The two runs, and how their rows pair.
pub(crate) struct Runs {
    pub dumps: Both<Dump>,
    pub models: Both<Arc<Model>>,
    pub pairing: Pairing,
    /// The target shares few names with the golden run, and may hold its values in another order.
    pub is_port: bool,
    /// Otherwise rows pair by step and by place.
    is_by_token: bool,
    /// The model has an encoder, and the runs begin their requests in other batches.
    has_moved_sources: bool,
    /// The target's ranks by their index, grouped by the layers that they run.
    pub stages: Vec<Vec<usize>>,
    /// Only where a filter has kept them few, as after the advice to zoom in.
    names_operators: bool,
    /// The layers that the golden run has, if a filter chose its modules.
    golden_layers: Option<BTreeSet<i64>>,
    steps: Latest<(Run, usize, u64), Named>,
}

/// A value of the target, and which of its rows are wanted.
pub(crate) struct Wanted<'a> {
    pub rank: usize,
    pub step: StepId,
    pub path: &'a Path,
    /// The elements of a row.
    pub width: usize,
    /// How many rows it has.
    pub count: usize,
    pub unit: Option<Unit>,
    /// Of the step's tokens, where this rank holds only a stretch of them.
    first_row: usize,
    /// For rows that pair by their place: the golden step that has them.
    by_place_in: Option<StepId>,
    /// In ascending order.
    pub rows: Vec<usize>,
    /// The value itself, unless the rows are wanted for another's sake.
    tensor: Option<&'a Tensor>,
}

/// One of several equal parts of a step's rows.
#[derive(Clone, Copy)]
pub(crate) struct Stretch {
    index: usize,
    count: usize,
}

impl Stretch {
    pub const ALL: Self = Self { index: 0, count: 1 };

    fn of<T>(self, rows: &[T]) -> &[T] {
        &rows[rows.len() * self.index / self.count..rows.len() * (self.index + 1) / self.count]
    }
}

/// What a recipe has found so far for a value.
#[derive(Default)]
pub(super) struct Found {
    parts: Vec<Part>,
    origins: Vec<Origin>,
    has_golden_rows: bool,
    fits: bool,
}

/// Where the golden run has one of the target's rows.
pub(crate) struct GoldenRow {
    step: StepId,
    /// Among the step's tokens.
    index: usize,
}

/// A rank that has a value.
pub(crate) struct Holder {
    rank: usize,
    pub tensor: Arc<Tensor>,
    without_adapter: Option<Arc<Tensor>>,
}

impl Runs {
    pub fn new(dumps: Both<Dump>, models: Both<Arc<Model>>, pairing: Pairing, is_by_token: bool) -> Self {
        let ranks = dumps.as_ref().map(|dump| &dump.ranks[0]);
        let names_operators = ranks.all(runs::has_operators) && !ranks.target.manifest.modules.is_empty();
        let target = &pairing.tokens.target;
        let is_moved =
            |(&step, rows): (_, &StepRows)| rows.begins_a_request() && pairing.step_that_begins_alike(step).is_none();
        let has_moved_sources = is_by_token && target.have_sources() && target.steps.iter().any(is_moved);
        Self {
            has_moved_sources,
            dumps,
            models,
            pairing,
            is_port: false,
            is_by_token,
            names_operators,
            stages: Vec::new(),
            golden_layers: None,
            steps: Latest::new(CACHED_STEPS),
        }
    }

    pub fn by_token(&self) -> Option<&Pairing> {
        self.is_by_token.then_some(&self.pairing)
    }

    /// From here on, the runs' modules are understood by what they have borrowed.
    pub fn borrow(&mut self, borrowed: Both<Borrowed>) -> Result<()> {
        self.models = Model::of_both(self.dumps.as_ref().map(|dump| &dump.ranks[..]), borrowed)?;
        self.steps = Latest::new(CACHED_STEPS);
        self.find_layers()
    }

    pub fn find_layers(&mut self) -> Result<()> {
        self.find_stages()?;
        self.find_golden_layers()
    }

    fn find_stages(&mut self) -> Result<()> {
        self.stages.clear();
        let mut layers_of_stages = Vec::new();
        for (index, rank) in self.dumps.target.ranks.iter().enumerate() {
            let Some(&step) = rank.steps.first() else { continue };
            let named = self.named(Run::Target, index, step)?;
            let in_layers = named.calls.iter().flatten().filter(|path| path.layer.is_some());
            let mut layers: Vec<_> = in_layers.map(|path| (path.stack(), path.layer)).collect();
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

    fn find_golden_layers(&mut self) -> Result<()> {
        let golden = &self.dumps.golden;
        if golden.ranks[0].manifest.modules.is_empty() {
            return Ok(());
        }
        let mut layers = BTreeSet::new();
        for (index, rank) in golden.ranks.iter().enumerate() {
            let Some(&step) = rank.steps.first() else { continue };
            layers.extend(self.named(Run::Golden, index, step)?.values.iter().filter_map(|value| value.path.layer));
        }
        self.golden_layers = Some(layers);
        Ok(())
    }

    pub fn named(&self, run: Run, rank: usize, step: u64) -> Result<Arc<Named>> {
        self.steps.get((run, rank, step), || {
            let graph = Graph::new(self.dumps[run].ranks[rank].step(step)?, self.models[run].clone());
            Ok(Named::new(rank, graph, self.names_operators))
        })
    }

    /// The golden steps that have a stretch of the rows of one of the target's steps.
    pub fn golden_steps_of(&self, rank: usize, step: u64, stretch: Stretch) -> BTreeSet<StepId> {
        let Some(pairing) = self.by_token() else { return BTreeSet::new() };
        let rows = pairing.tokens.target.rows(rank, step).map_or(&[][..], |rows| rows.rows(Unit::Token));
        stretch.of(rows).iter().flatten().filter_map(|&token| Some(pairing.golden(token)?.1.step)).collect()
    }

    /// Steps are read once while these are held.
    pub fn hold(&self, golden_steps: BTreeSet<StepId>) -> Result<Vec<Arc<Named>>> {
        let of_ranks = |step: StepId| self.ranks_in(Run::Golden, step).into_iter().map(move |rank| (rank, step.number));
        golden_steps
            .into_par_iter()
            .flat_map_iter(of_ranks)
            .map(|(rank, step)| self.named(Run::Golden, rank, step))
            .collect()
    }

    /// A step that draws on many golden steps is gathered a stretch at a time, so that few of those are in memory.
    pub fn stretches(&self, rank: usize, step: u64) -> impl DoubleEndedIterator<Item = Stretch> + use<> {
        let count = self.golden_steps_of(rank, step, Stretch::ALL).len().div_ceil(STEPS_HELD).max(1);
        (0..count).map(move |index| Stretch { index, count })
    }

    pub fn stage_of(&self, rank: usize) -> usize {
        self.stages.iter().position(|ranks| ranks.contains(&rank)).unwrap_or(0)
    }

    /// The ranks of a run that work on one step together. Without tokens to go by, that is all of them.
    pub fn ranks_in(&self, run: Run, step: StepId) -> Vec<usize> {
        let ranks = &self.dumps[run].ranks;
        let is_of_replica = |&rank: &usize| self.step_id(run, rank, step.number) == step;
        (0..ranks.len()).filter(is_of_replica).filter(|&rank| ranks[rank].has_step(step.number)).collect()
    }

    pub fn step_id(&self, run: Run, rank: usize, number: u64) -> StepId {
        self.by_token().map_or(StepId { replica: 0, number }, |pairing| pairing.tokens[run].step_id(rank, number))
    }

    /// The target's ranks that share the work of this one's layers, itself among them.
    pub fn peers(&self, rank: usize) -> Vec<usize> {
        let replica = |rank: usize| self.step_id(Run::Target, rank, 0);
        let stage = self.stages.get(self.stage_of(rank)).into_iter().flatten();
        stage.copied().filter(|&other| replica(other) == replica(rank)).collect()
    }

    /// How many rows a golden tensor has, and of what; `None` if its rows cannot be paired.
    fn golden_rows(&self, wanted: &Wanted<'_>, step: StepId, layout: &Layout) -> Option<(usize, Option<Unit>)> {
        match wanted.unit {
            Some(_) => self.token_rows(Run::Golden, step, layout),
            None => (layout.elements() > 0).then(|| (layout.rows(), None)),
        }
    }

    /// Whether a value of the target is an encoder's, or made from one, in runs that batch their requests in other ways.
    pub fn is_by_source(&self, named: &Named, value: usize) -> bool {
        let step = self.step_id(Run::Target, named.rank, named.step.number);
        let has_token_rows = || self.token_rows(Run::Target, step, &named.tensor(value).layout).is_some();
        self.has_moved_sources && (named.is_in_tower[named.values[value].call] || !has_token_rows())
    }

    fn token_rows(&self, run: Run, step: StepId, layout: &Layout) -> Option<(usize, Option<Unit>)> {
        let rows = self.pairing.tokens[run].steps.get(&step)?;
        rows.unit_of(layout).map(|unit| (rows.rows(unit).len(), Some(unit)))
    }

    /// The same for any value, and with the row of the step at which its own begin.
    fn rows_of(&self, run: Run, named: &Named, value: usize) -> Option<(usize, Option<Unit>, usize)> {
        let (layout, own) = (&named.tensor(value).layout, &named.values[value]);
        if !self.is_by_token || (named.is_in_tower[own.call] && !self.pairing.tokens[run].are_samples()) {
            return (layout.elements() > 0).then(|| (layout.rows(), None, 0));
        }
        let step = self.step_id(run, named.rank, named.step.number);
        let found = self.token_rows(run, step, layout).map(|(count, unit)| (count, unit, 0));
        // Inside a layer, as many rows as there are requests are that many by chance.
        let is_sure = found
            .is_some_and(|(_, unit, _)| matches!(unit, Some(Unit::Token | Unit::Column)) || own.path.layer.is_none());
        if run == Run::Golden || is_sure {
            return found;
        }
        // Under sequence parallelism, each rank holds an equal stretch of the tokens.
        let (peers, tokens) = (self.peers(named.rank), self.pairing.tokens[run].steps.get(&step)?.rows(Unit::Token));
        let stretch = tokens.len().div_ceil(peers.len().max(1));
        match (&layout.shape[..], peers.iter().position(|&peer| peer == named.rank)) {
            (&[rows, _] | &[1, rows, _], Some(place)) if rows == stretch && layout.elements() > 0 => {
                Some((rows, Some(Unit::Token), place * stretch))
            }
            _ => found,
        }
    }

    /// Whether the golden run's filter has left out the layer that a value of the target lies in. Such a value could
    /// only be paired with one of a neighbouring layer.
    pub fn is_in_a_layer_left_out(&self, named: &Named, value: usize) -> bool {
        let left_out = self.golden_layers.as_ref().zip(named.values[value].path.layer);
        left_out.is_some_and(|(recorded, layer)| !recorded.contains(&layer))
    }

    pub fn width_of(&self, run: Run, named: &Named, value: usize) -> Option<usize> {
        self.rows_of(run, named, value).map(|(count, ..)| named.tensor(value).layout.elements() / count)
    }

    pub fn wanted<'a>(&self, named: &'a Named, value: usize) -> Option<Wanted<'a>> {
        let step = self.step_id(Run::Target, named.rank, named.step.number);
        let (count, unit, first_row) = self.rows_of(Run::Target, named, value)?;
        let by_place_in = match self.by_token() {
            Some(pairing) if unit.is_none() => Some(pairing.step_that_begins_alike(step)?),
            Some(_) => None,
            None => Some(step),
        };
        let (path, width) = (&named.values[value].path, named.tensor(value).layout.elements() / count);
        let rows = (0..count).collect();
        Some(Wanted {
            rank: named.rank,
            step,
            path,
            width,
            count,
            unit,
            first_row,
            by_place_in,
            rows,
            tensor: Some(named.tensor(value)),
        })
    }

    pub fn golden_row(&self, wanted: &Wanted<'_>, row: usize) -> Option<GoldenRow> {
        let Some(unit) = wanted.unit else {
            return Some(GoldenRow { step: wanted.by_place_in?, index: row });
        };
        let own = self.pairing.tokens.target.steps[&wanted.step].rows(unit).get(wanted.first_row + row)?;
        let (_, row) = self.pairing.golden((*own)?)?;
        Some(GoldenRow { step: row.step, index: row.index })
    }

    /// Whether both runs can be expected to have kept this row whole, even if it is of a long prompt.
    pub fn is_surely_whole(&self, wanted: &Wanted<'_>, row: usize) -> bool {
        let tokens = &self.pairing.tokens.target;
        let of_row = |unit| *tokens.steps[&wanted.step].rows(unit).get(wanted.first_row + row)?;
        let thins = self.dumps.as_ref().any(|dump| dump.ranks[0].manifest.rows == Rows::Some);
        let (true, Some(token)) = (thins, wanted.unit.and_then(of_row)) else { return true };
        let (request, position) = (&tokens.requests[token.request as usize], token.position as usize);
        let prompt = request.generated_from.unwrap_or(request.fed);
        request.fed <= LONG_PROMPT || position + LAST_ROWS >= prompt || thinned::is_kept(position)
    }

    pub fn holders(&self, run: Run, step: StepId, name: &str) -> Result<Vec<Holder>> {
        let mut found = Vec::new();
        for rank in self.ranks_in(run, step) {
            let named = self.named(run, rank, step.number)?;
            if let Some(value) = named.find(name).map(|value| &named.values[value]) {
                found.push(Holder {
                    rank,
                    tensor: value.tensor.clone(),
                    without_adapter: value.without_adapter.clone(),
                });
            }
        }
        Ok(found)
    }

    /// `None` if the recipe fits none of the golden steps that hold these rows.
    pub fn gather(&self, recipe: &Recipe, wanted: &Wanted<'_>) -> Result<Option<Gathering>> {
        let mut found = Found::default();
        self.find_parts(recipe, wanted, Stretch::ALL, &mut found)?;
        self.assemble(recipe, wanted, found)
    }

    pub(super) fn find_parts(
        &self,
        recipe: &Recipe,
        wanted: &Wanted<'_>,
        stretch: Stretch,
        found: &mut Found,
    ) -> Result<()> {
        let mut by_step = BTreeMap::<StepId, Vec<(usize, GoldenRow)>>::new();
        for &row in stretch.of(&wanted.rows) {
            if let Some(golden) = self.golden_row(wanted, row) {
                by_step.entry(golden.step).or_default().push((row, golden));
            }
        }
        found.has_golden_rows |= !by_step.is_empty();
        if stretch.index == 0 {
            found.parts.reserve_exact(by_step.len() * stretch.count);
        }
        let terms: Option<Vec<String>> = recipe.terms.iter().map(|term| term.at(wanted.path.layer)).collect();
        let (terms, peers) = (terms.unwrap_or_default(), self.peers(wanted.rank));
        for (step, rows) in by_step {
            let Some(parts) = self.columns(recipe, &terms, &peers, wanted, step)? else { continue };
            let Some((count, unit)) = self.golden_rows(wanted, step, &parts[0].tensor.layout) else { continue };
            let row_in_tensor = |golden: &GoldenRow| match unit {
                None => (count == wanted.count).then_some(golden.index),
                Some(unit) => self.pairing.tokens.golden.steps[&step].row_for(unit, golden.index),
            };
            let rows: Vec<_> = rows.iter().filter_map(|(row, golden)| Some((*row, row_in_tensor(golden)?))).collect();
            let have_these_rows = parts.iter().all(|part| part.tensor.layout.elements() == count * part.width);
            found.fits |= have_these_rows && (unit.is_some() || !rows.is_empty());
            if have_these_rows && !rows.is_empty() {
                if found.origins.is_empty() {
                    let origin = |term: &String| self.origin(step, term, recipe.rotated.is_some()).transpose();
                    found.origins = terms.iter().filter_map(origin).collect::<Result<_>>()?;
                }
                let rows = Arc::new(rows);
                found.parts.extend(parts.into_iter().map(|part| Part { rows: rows.clone(), ..part }));
            }
        }
        Ok(())
    }

    pub(super) fn assemble(&self, recipe: &Recipe, wanted: &Wanted<'_>, found: Found) -> Result<Option<Gathering>> {
        let mut fits = found.fits || !found.has_golden_rows;
        let is_sum = recipe.join == Join::Sum || recipe.share == Share::Partial || recipe.rotated.is_some();
        let mut gathering = Gathering::new(found.parts, wanted.width, is_sum);
        (gathering.origins, gathering.reordered) = (found.origins, recipe.reordered);
        if recipe.share == Share::Partial && !gathering.rows.is_empty() {
            fits &= self.subtract_other_ranks(&mut gathering, wanted)?;
        }
        let mut gathering =
            gathering.cut_to_whole_rows(wanted.tensor.map(|tensor| (&self.dumps.target.ranks[wanted.rank], tensor)))?;
        if let Some(rotated) =
            recipe.rotated.as_ref().filter(|_| gathering.has_elements() && !gathering.rows.is_empty())
        {
            let wanted = &Wanted { rows: gathering.rows.clone(), tensor: None, ..*wanted };
            gathering.rotation = self.rotation(rotated, wanted)?.filter(|it| it.fits(&gathering)).map(Box::new);
            fits &= gathering.rotation.is_some();
        }
        Ok(fits.then_some(gathering))
    }

    /// A value that is rotated on its way is the work of the module that called its maker.
    pub fn origin(&self, step: StepId, name: &str, is_rotated: bool) -> Result<Option<Origin>> {
        for rank in self.ranks_in(Run::Golden, step) {
            let named = self.named(Run::Golden, rank, step.number)?;
            let Some(value) = named.find(name) else { continue };
            let own = &named.values[value];
            let maker = named.maker_of(own.node).unwrap_or(own.call);
            let maker = if is_rotated { named.ops[own.call].parent.unwrap_or(maker) } else { maker };
            let module = named.ops[maker].module.unwrap_or(maker);
            let block = named.lineage(module).filter_map(|op| named.ops[op].block.clone()).last();
            let (path, kind) = (own.path.clone(), named.kind(value));
            return Ok(Some(Origin { path, kind, maker: named.name_as_called(module), block }));
        }
        Ok(None)
    }

    fn rotation(&self, rotated: &Rotated, wanted: &Wanted<'_>) -> Result<Option<Rotation>> {
        let table = |name: &LayerPattern| {
            let first = wanted.rows.iter().find_map(|&row| self.golden_row(wanted, row));
            let Some((row, absolute)) = first.zip(name.at(wanted.path.layer)) else { return Ok(None) };
            let holders = self.holders(Run::Golden, row.step, &absolute)?;
            let Some(Holder { tensor, .. }) = holders.first() else { return Ok(None) };
            let wanted = Wanted { width: tensor.layout.width(), rows: wanted.rows.clone(), ..*wanted };
            self.gather(&Recipe::of(vec![name.clone()]), &wanted)
        };
        let tables = table(&rotated.cosines)?.zip(table(&rotated.sines)?);
        Ok(tables.map(|(cosines, sines)| Rotation { cosines, sines, head_width: rotated.head_width }))
    }

    /// This rank's term should be the whole, less what the other ranks hold. False if they hold other shapes.
    fn subtract_other_ranks(&self, gathering: &mut Gathering, wanted: &Wanted<'_>) -> Result<bool> {
        let rows = Arc::new(gathering.rows.iter().map(|&row| (row, row)).collect::<Vec<_>>());
        for Holder { rank, tensor, .. } in self.holders(Run::Target, wanted.step, &wanted.path.to_string())? {
            if tensor.layout.elements() != wanted.count * wanted.width {
                return Ok(false);
            }
            if rank != wanted.rank {
                let source = self.dumps.target.ranks[rank].source.clone();
                gathering.parts.push(Part {
                    sign: -1.0,
                    rows: rows.clone(),
                    ..Part::whole(source, tensor, wanted.width)
                });
            }
        }
        Ok(true)
    }

    /// The parts that one golden step gives, without their rows. `terms` are the recipe's, in the value's layer.
    fn columns(
        &self,
        recipe: &Recipe,
        terms: &[String],
        peers: &[usize],
        wanted: &Wanted<'_>,
        step: StepId,
    ) -> Result<Option<Vec<Part>>> {
        if terms.is_empty() {
            return Ok(None);
        }
        let place = peers.iter().position(|&rank| rank == wanted.rank).unwrap_or(0);
        let mut sections = Vec::new();
        for (term, name) in terms.iter().enumerate() {
            let holders = self.holders(Run::Golden, step, name)?;
            let holders = match recipe.join {
                Join::Own if holders.len() == peers.len() => holders.get(place..=place),
                Join::Own => holders.get(..1),
                Join::Rank(number) => holders.get(number..=number),
                Join::Split | Join::Sum => Some(&holders[..]),
            };
            let Some(holders @ [Holder { tensor: first, .. }, ..]) = holders else { return Ok(None) };
            let Some((count, _)) = self.golden_rows(wanted, step, &first.layout) else { return Ok(None) };
            let whole = |Holder { rank, tensor, without_adapter }: &Holder| {
                let (source, width) = (self.dumps.golden.ranks[*rank].source.clone(), first.layout.elements() / count);
                Part { without_adapter: without_adapter.clone(), term, ..Part::whole(source, tensor.clone(), width) }
            };
            let Some(own) = columns::sections(recipe, &holders.iter().map(whole).collect::<Vec<_>>()) else {
                return Ok(None);
            };
            sections.extend(own);
        }
        let (parts, width) = columns::share_of_rank(recipe, sections, place, peers.len().max(1));
        Ok((width == wanted.width && !parts.is_empty()).then_some(parts))
    }
}
