//! Plans for steps whose golden values lie in other steps or ranks, or go by other names.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use probe_core::dump::{Side, Step};
use probe_core::format::record::CallKind;
use probe_core::value::Slot;
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::gather::{Found, Runs, Stretch, Wanted};
use super::plan::{Counterpart, Entry, PairedCall, Plan};
use super::recipe::{Mapping, Recipe};
use super::{Alignment, RankPair, Skip, by_sample, rules};
use crate::base::{Both, Error, Result, Run};
use crate::semantics::callee::Block;
use crate::semantics::graph::Graph;
use crate::semantics::named::Named;
use crate::semantics::padding::Paddings;
use crate::semantics::tokens::Unit;

/// A line of a mapping file must name a value of one of the first so many steps.
const STEPS_SEARCHED: usize = 16;

#[derive(Default)]
pub(super) struct Recipes {
    pub given: Mapping,
    pub inferred: Mapping,
    /// The runs are of one model and only batch their samples in other ways, so no value needs a recipe.
    pub are_namesakes: bool,
}

impl Recipes {
    pub fn of_value(&self, stage: usize, named: &Named, value: usize) -> Option<&Recipe> {
        let path = named.own_path(value);
        self.given.entry(stage, path).or_else(|| self.inferred.entry(stage, path)).flatten()
    }

    pub fn merged(&self) -> Mapping {
        let mut mapping = self.inferred.clone();
        mapping.0.extend(self.given.0.clone());
        mapping
    }

    /// A line that names nothing is a mistake, and would pass for a mapping that was used.
    pub fn check_given_names(&self, runs: &Runs, file: &Path) -> Result<()> {
        let known = Both::from_fn(|run| names_of_values(runs, run)).transpose()?;
        for (name, recipe) in &self.given.0 {
            let terms = recipe.iter().flat_map(|recipe| &recipe.terms);
            let of_golden = terms.map(|term| (Run::Golden, term.in_own_layer().to_string()));
            let mut names = of_golden.chain([(Run::Target, name.clone())]);
            if let Some((run, name)) = names.find(|(run, name)| !known[*run].contains(name)) {
                return Err(Error::Request(format!("{}: {run} has no value named {name:?}", file.display())));
            }
        }
        Ok(())
    }
}

fn names_of_values(runs: &Runs, run: Run) -> Result<BTreeSet<String>> {
    let mut names = BTreeSet::new();
    for (index, rank) in runs.dumps[run].ranks.iter().enumerate() {
        let stage = if run == Run::Target { runs.stage_of(index) } else { 0 };
        for &step in rank.steps.iter().take(STEPS_SEARCHED) {
            let named = runs.named(run, index, step)?;
            let paths = (0..named.values.len()).flat_map(|value| [named.own_path(value), &named.values[value].path]);
            names.extend(paths.flat_map(|path| Mapping::keys(stage, path)));
        }
    }
    Ok(names)
}

pub(super) fn plan(alignment: &Alignment, recipes: &Recipes, pair: &RankPair, number: u64) -> Result<Plan> {
    let (runs, ranks) = (&alignment.runs, alignment.ranks_of(pair));
    let named = runs.named(Run::Target, pair.target, number)?;
    let recipe = |value| recipes.of_value(runs.stage_of(pair.target), &named, value);
    let mut found = counterparts(runs, recipes, &named)?;

    // A value with no recipe of its own goes with whatever the same bytes went with before.
    for (value, original) in named.originals().into_iter().enumerate() {
        let is_rotated = recipe(original).is_some_and(|recipe| recipe.rotated.is_some());
        let is_left_alone = recipe(value).is_some_and(|recipe| recipe.terms.is_empty()) && !is_rotated;
        let has_same_rows = named.tensor(original).layout.width() == named.tensor(value).layout.width();
        let may_follow = matches!(found[original], Counterpart::None(_)) || (has_same_rows && !is_left_alone);
        if matches!(found[value], Counterpart::None(Skip::Unaligned)) && may_follow {
            found[value] = found[original].clone();
        }
    }

    let mut calls: Vec<PairedCall> = (named.step.calls.iter().enumerate())
        .map(|(index, call)| PairedCall {
            indexes: Both::new(Some(index), None),
            parent: call.parent,
            only_in: Some(Run::Target),
            is_guess: call.site.kind == CallKind::Operator,
        })
        .collect();
    for (value, counterpart) in named.values.iter().zip(&found) {
        if !matches!(counterpart, Counterpart::None(Skip::Unaligned)) {
            calls[value.call].only_in = None;
        }
    }
    let entries = entries(&named, &calls, found);
    let mut plan = Plan {
        paddings: Paddings::of(ranks.target, &named.step)?,
        ranks: ranks.map(|rank| Arc::new(rank.without_weights())),
        graphs: Both::new(named.graph.clone(), Arc::new(Graph::new(Step::default(), runs.models.golden.clone()))),
        calls,
        entries,
        tokens: alignment.tokens_in(pair, number),
    };
    plan.leave_out_bookkeeping();
    rules::apply(&mut plan);
    plan.gather_whole_rows()?;
    Ok(plan)
}

/// `found` is for the named values, which are the tensors of all calls that have a path, in the order of execution.
fn entries(named: &Named, calls: &[PairedCall], found: Vec<Counterpart>) -> Vec<Entry> {
    let (mut entries, mut found) = (Vec::new(), found.into_iter());
    for &(call, side) in &named.step.timeline {
        for (index, Slot { name, value }) in named.step.calls[call].slots(side).iter().enumerate() {
            let Some(tensor) = value.tensor() else { continue };
            let own = if named.calls[call].is_some() { found.next() } else { None };
            let counterpart = own.filter(|_| calls[call].only_in.is_none());
            if !tensor.is_layout_only() {
                let counterpart = counterpart.unwrap_or(Counterpart::None(Skip::TargetOnly));
                entries.push(Entry {
                    call,
                    side,
                    slot: name.clone(),
                    indexes: Both::new(Some(index), None),
                    counterpart,
                });
            }
        }
    }
    entries
}

/// How a value's counterpart is looked for.
enum Search<'a> {
    BySample,
    ByRecipe(&'a Recipe, Wanted<'a>, Found),
    None(Skip),
}

fn search_for<'a>(runs: &Runs, recipes: &'a Recipes, named: &'a Named, value: usize) -> Search<'a> {
    if recipes.are_namesakes || runs.is_by_source(named, value) {
        return Search::BySample;
    }
    let (Some(wanted), false) = (runs.wanted(named, value), runs.is_in_a_layer_left_out(named, value)) else {
        return Search::None(Skip::Unaligned);
    };
    // Sampled ids are what forks are told by, and other integers follow the batch unless they go by token.
    let is_sampled = named.values[value].side == Side::Outputs && wanted.path.layer.is_none() && wanted.width == 1;
    if runs.by_token().is_some() && !named.is_float(value) && (is_sampled || wanted.unit != Some(Unit::Token)) {
        return Search::None(Skip::NoRows);
    }
    let recipe = recipes.of_value(runs.stage_of(named.rank), named, value);
    recipe.map_or(Search::None(Skip::Unaligned), |recipe| Search::ByRecipe(recipe, wanted, Found::default()))
}

/// One for each value.
fn counterparts(runs: &Runs, recipes: &Recipes, named: &Named) -> Result<Vec<Counterpart>> {
    let (rank, step) = (named.rank, named.step.number);
    let mut searches: Vec<_> = (0..named.values.len()).map(|value| search_for(runs, recipes, named, value)).collect();
    let needs_all_at_once = searches.iter().any(|search| match search {
        Search::ByRecipe(recipe, ..) => recipe.rotated.is_some(),
        search => matches!(search, Search::BySample),
    });
    let stretches = if needs_all_at_once { vec![Stretch::ALL] } else { runs.stretches(rank, step).collect() };
    let mut _held = Vec::new();
    for stretch in stretches {
        _held = runs.hold(runs.golden_steps_of(rank, step, stretch))?;
        searches.par_iter_mut().try_for_each(|search| match search {
            Search::ByRecipe(recipe, wanted, found) => runs.find_parts(recipe, wanted, stretch, found),
            _ => Ok(()),
        })?;
    }
    searches.into_par_iter().enumerate().map(|(value, search)| counterpart(runs, named, value, search)).collect()
}

fn counterpart(runs: &Runs, named: &Named, value: usize, search: Search<'_>) -> Result<Counterpart> {
    let layout = &named.tensor(value).layout;
    let gathering = match search {
        Search::BySample => {
            let target = Some((&runs.dumps.target.ranks[named.rank], named.tensor(value)));
            by_sample::gather(runs, named, value)?.map(|gathering| gathering.cut_to_whole_rows(target)).transpose()?
        }
        Search::ByRecipe(recipe, wanted, found) => runs.assemble(recipe, &wanted, found)?,
        Search::None(why) => return Ok(Counterpart::None(why)),
    };
    let Some(gathering) = gathering else { return Ok(Counterpart::None(Skip::Unaligned)) };
    let has_sketch_by_pixel =
        || gathering.takes_whole_samples(layout) && gathering.has_sketch(layout.channels_last().width(), true);
    Ok(if gathering.rows.is_empty() {
        Counterpart::None(if gathering.of_all_rows.is_some() { Skip::Thinned } else { Skip::NoRows })
    } else if gathering.has_elements() || gathering.has_sketch(layout.width(), false) || has_sketch_by_pixel() {
        Counterpart::Gathered(Arc::new(gathering))
    } else {
        Counterpart::None(if gathering.has_gap() { Skip::NotRecorded } else { Skip::Unsplittable })
    })
}

/// A plan lists the target's values only, so this is where work that the target never did shows.
pub(super) fn unused_layers(alignment: &Alignment) -> Result<Vec<Block>> {
    let (runs, mut unused) = (&alignment.runs, BTreeSet::new());
    let mut blocks_of_values = FxHashMap::default();
    let Some(recipes) = &alignment.recipes else { return Ok(Vec::new()) };
    if runs.dumps.target.ranks[0].manifest.leaves_modules_out() {
        return Ok(Vec::new());
    }
    // A model that is recorded as one call, as an exported graph may be, shows its layers in its result alone.
    if let Some((pair, &step)) = alignment.ranks.iter().find_map(|pair| Some((pair, pair.steps.first()?)))
        && let [call] = &runs.named(Run::Target, pair.target, step)?.step.calls[..]
        && call.site.name.is_empty()
    {
        return Ok(Vec::new());
    }
    for (index, rank) in runs.dumps.golden.ranks.iter().enumerate() {
        let Some(&step) = rank.steps.first() else { continue };
        let named = runs.named(Run::Golden, index, step)?;
        for value in named.values.iter().filter(|value| value.path.layer.is_some()) {
            // A module that layers share has the first one's path, so the outermost block counts.
            if let Some(block) = named.lineage(value.call).filter_map(|op| named.ops[op].block.as_ref()).last() {
                unused.insert(block.clone());
                blocks_of_values.insert(value.path.to_string(), block.clone());
            }
        }
    }
    for pair in &alignment.ranks {
        for &step in pair.steps.first().into_iter().chain(pair.steps.last()) {
            let named = runs.named(Run::Target, pair.target, step)?;
            for (index, value) in named.values.iter().enumerate() {
                let recipe = recipes.of_value(runs.stage_of(pair.target), &named, index);
                for name in recipe.iter().flat_map(|recipe| &recipe.terms).filter_map(|term| term.at(value.path.layer))
                {
                    if let Some(block) = blocks_of_values.get(&name) {
                        unused.remove(block);
                    }
                }
            }
        }
    }
    Ok(unused.into_iter().collect())
}
