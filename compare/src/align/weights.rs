//! Pairs the weights of two ranks, also as they change during the runs.

use std::sync::Arc;

use probe_core::dump::{Rank, Side};
use probe_core::format::record::Weight;
use probe_core::value::Name;
use rustc_hash::FxHashMap;

use super::{Alignment, RankPair};
use crate::base::{Both, Result, Run};
use crate::semantics::callee::Address;
use crate::semantics::model::Model;
use crate::semantics::runs;
use crate::semantics::tokens::Unit;

/// A weight as it was first read, with the rank that holds it.
#[derive(Clone, Copy)]
pub struct Held<'a> {
    pub rank: &'a Rank,
    pub weight: &'a Weight,
    /// The other run has its elements in another order, as when q, k and v are fused head by head.
    pub is_rearranged: bool,
}

/// At least one run has it. A run has several parts if the other has fused them, or if its ranks hold shards.
pub type WeightEntry<'a> = Both<Vec<Held<'a>>>;

/// A module that was replaced during the run is weighed again; the first weighing stands for the run.
fn first_weighings<'a>(rank: &'a Rank, model: &Model) -> FxHashMap<(Address, &'a Name), Held<'a>> {
    let listed = |weight: &'a Weight| {
        ((model.address_of(&weight.module), &weight.name), Held { rank, weight, is_rearranged: false })
    };
    rank.weights.iter().rev().map(listed).collect()
}

/// By their module's address and their name, the target's first.
pub fn by_name<'a>(ranks: Both<&'a Rank>, models: &Both<Arc<Model>>) -> Vec<WeightEntry<'a>> {
    let known = Both::from_fn(|run| first_weighings(ranks[run], &models[run]));
    let mut entries = Vec::new();
    for run in Run::BOTH {
        for weight in &ranks[run].weights {
            let key = (models[run].address_of(&weight.module), &weight.name);
            let entry = known.as_ref().map(|known| known.get(&key).copied());
            if entry.either().is_some_and(|first| std::ptr::eq(first.weight, weight)) {
                entries.push(entry.map(Vec::from_iter));
            }
        }
    }
    entries
}

/// The golden modules whose results make up that of one of the target's.
#[derive(Default)]
struct Sources {
    modules: Vec<Address>,
    is_rearranged: bool,
}

fn sources(alignment: &Alignment, pair: &RankPair) -> Result<FxHashMap<Name, Sources>> {
    let (runs, mut found) = (&alignment.runs, FxHashMap::default());
    for &step in pair.steps.first().into_iter().chain(pair.steps.last()) {
        let named = runs.named(Run::Target, pair.target, step)?;
        for (index, value) in named.values.iter().enumerate().filter(|(_, value)| value.side == Side::Outputs) {
            let recipe =
                alignment.recipes.as_ref().and_then(|it| it.of_value(runs.stage_of(pair.target), &named, index));
            let Some(recipe) = recipe.filter(|it| it.pick.is_none() && it.rotated.is_none() && it.reordered.is_none())
            else {
                continue;
            };
            let modules: Option<Vec<_>> = recipe.terms.iter().map(|term| term.module_at(value.path.layer)).collect();
            if let Some(modules) = modules.filter(|modules| !modules.is_empty()) {
                found.insert(
                    named.step.calls[value.call].site.name.clone(),
                    Sources { modules, is_rearranged: recipe.heads > 1 || !recipe.sections.is_empty() },
                );
            }
        }
    }
    Ok(found)
}

/// By the recipes of the modules' results. Parts are paired only if both runs then have as many elements.
pub fn by_recipe<'a>(alignment: &'a Alignment, pair: &RankPair) -> Result<Vec<WeightEntry<'a>>> {
    let (runs, own) = (&alignment.runs, alignment.ranks_of(pair).target);
    let (sources, none) = (sources(alignment, pair)?, Sources::default());
    let of_replica = |run: Run, index: usize| -> Vec<_> {
        let tokens = &runs.pairing.tokens[run];
        let ranks = tokens.ranks_of(tokens.step_id(index, 0).replica);
        ranks.map(|rank| first_weighings(&runs.dumps[run].ranks[rank], &runs.models[run])).collect()
    };
    let known = Both::new(of_replica(Run::Target, pair.target), of_replica(Run::Golden, 0));
    let shards = |run: Run, module: &Address, name: &'a Name| -> Vec<Held<'a>> {
        known[run].iter().filter_map(|of_rank| of_rank.get(&(module.clone(), name)).copied()).collect()
    };
    let elements = |parts: &[Held<'_>]| parts.iter().map(|it| it.weight.tensor.layout.elements()).sum::<usize>();
    let entry = |weight: &'a Weight| {
        let Sources { modules, is_rearranged } = sources.get(&weight.module).unwrap_or(&none);
        let alone = vec![Held { rank: own, weight, is_rearranged: *is_rearranged }];
        let golden: Vec<Vec<Held<'a>>> =
            modules.iter().map(|module| shards(Run::Golden, module, &weight.name)).collect();
        // Each rank may hold a shard, or all may hold the whole.
        let mut all = shards(Run::Target, &runs.models.target.address_of(&weight.module), &weight.name);
        all.sort_by_key(|it| !std::ptr::eq(it.rank, own));
        let firsts: Vec<Held<'a>> = golden.iter().filter_map(|shards| shards.first().copied()).collect();
        let every = golden.concat();
        let ways = [(&alone, &firsts), (&all, &firsts), (&all, &every), (&alone, &every)];
        let fits = |(ours, theirs): &(&Vec<Held<'a>>, &Vec<Held<'a>>)| {
            // A weight that is stored the other way round belongs to a port, and is seen by its effect.
            let shape = |parts: &[Held<'a>]| parts[0].weight.tensor.layout.shape.clone();
            let is_reshaped = (ours.len(), theirs.len()) == (1, 1) && shape(ours) != shape(theirs);
            !golden.is_empty() && firsts.len() == golden.len() && elements(ours) == elements(theirs) && !is_reshaped
        };
        match ways.into_iter().find(fits) {
            Some((ours, theirs)) => Both::new(ours.clone(), theirs.clone()),
            None => Both::new(alone.clone(), Vec::new()),
        }
    };
    Ok(own.weights.iter().map(entry).collect())
}

/// The pair's first step, and each later one in which either run has other weights, with the golden step for it.
pub fn turning_points(alignment: &Alignment, pair: &RankPair) -> Vec<Both<u64>> {
    let (ranks, pairing) = (alignment.ranks_of(pair), alignment.pairing());
    if ranks.all(|rank| rank.updates.is_empty()) || !ranks.all(runs::follows_updates) {
        return vec![Both::new(0, 0)];
    }
    let golden_step = |step: u64| {
        let rows = pairing.tokens.target.rows(pair.target, step).filter(|_| !alignment.stands_as_recorded(pair, step));
        let paired = rows.and_then(|it| it.rows(Unit::Token).iter().flatten().find_map(|&token| pairing.golden(token)));
        paired.map_or(step, |(_, row)| row.step.number)
    };
    let mut points: Vec<Both<u64>> = pair.steps.iter().map(|&step| Both::new(step, golden_step(step))).collect();
    points.dedup_by_key(|steps| Run::BOTH.map(|run| ranks[run].updates_by(steps[run])));
    if points.is_empty() { vec![Both::new(0, 0)] } else { points }
}
