//! Chooses a recipe for each value of the target. The pairs of ops propose, and the values of several layers decide.
//!
//! A recipe that the pairs of ops do not expect must fit as closely as the values around it do, in more than one layer. One
//! that they do expect stays even if it fits badly, so that a fault is compared and not explained away.

use std::sync::Arc;

use probe_core::dump::{Rank, Side};
use probe_core::error::Result;
use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

use super::candidates::Instance;
use super::gather::{Runs, Stretch};
use super::ops::{Lending, OpPairs};
use super::recipe::{Mapping, Recipe};
use crate::base::precision::Precision;
use crate::base::tuning::{
    AS_GOOD_A_FIT, EXACT_FIT, EXPECTED_VOTES, LAYERS_TRIED, NAMESAKE_FACTOR, SURPRISE_MARGIN, SURPRISE_ROUNDINGS,
    UNRELATED_ERROR,
};
use crate::base::{Both, Run};
use crate::semantics::kinds::Kind;
use crate::semantics::named::Named;
use crate::semantics::paths::Path;
use crate::semantics::runs::is_replay;
use crate::semantics::tokens::{StepId, Unit};

const STEPS_LOOKED_AT: usize = 16;

pub struct Inferred {
    pub mapping: Mapping,
    /// Values bear out a recipe that pairing by name and rank would not have found.
    pub is_needed: bool,
    /// Without the guesses that no value bears out, unless they are for the result of an innermost module.
    pub confirmed: Mapping,
    pub has_agreeing_floats: bool,
}

/// A step of one target rank, and the step of each golden rank that has its last row.
struct StepPair {
    rank: usize,
    named: Arc<Named>,
    goldens: Vec<Arc<Named>>,
    /// How many ranks a whole may be split over, in each run.
    shards: Both<usize>,
}

/// The same value in several layers, steps and ranks.
#[derive(Default)]
struct Group {
    /// Each is a pair of steps and a value.
    members: Vec<(usize, usize)>,
    /// Some member has rows that cannot be paired, so the others' can only by chance.
    is_ragged: bool,
}

struct Scored {
    recipe: Recipe,
    support: Support,
    /// For each instance.
    errors: Vec<Option<f32>>,
}

/// What speaks for a recipe, beside how well it fits.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Support {
    /// The pairs of ops give it.
    Expected,
    /// It is such a recipe with its channels in another order.
    Reordered,
    ValuesAlone,
}

impl Scored {
    fn is_expected(&self) -> bool {
        self.support == Support::Expected
    }

    fn mostly_fits(&self) -> bool {
        2 * self.errors.iter().flatten().filter(|&&error| error < UNRELATED_ERROR).count() > self.errors.len()
    }
}

struct Evidence {
    layers: Vec<Option<i64>>,
    candidates: Vec<Scored>,
    rounding: f32,
    is_forced: bool,
}

/// The golden step that has a step's last row, and how many of its rows the golden run has.
fn last_source(runs: &Runs, rank: usize, step: u64) -> Option<(StepId, usize)> {
    let Some(pairing) = runs.by_token() else {
        return runs.dumps.golden.ranks[0].has_step(step).then(|| (runs.step_id(Run::Golden, 0, step), 0));
    };
    let rows = pairing.tokens.target.rows(rank, step)?.rows(Unit::Token);
    let paired = rows.iter().filter_map(|token| pairing.golden((*token)?));
    paired.enumerate().last().map(|(count, (_, row))| (row.step, count))
}

/// All are of one replica, since replicas are laid out alike.
fn step_pairs(runs: &Runs) -> Result<Vec<StepPair>> {
    let paired_steps = |(index, rank): (usize, &Rank)| {
        let steps = rank.steps.iter().filter_map(|&step| Some((step, last_source(runs, index, step)?)));
        Some((index, steps.take(STEPS_LOOKED_AT).collect::<Vec<_>>())).filter(|(_, paired)| !paired.is_empty())
    };
    let Some((lead, paired)) = runs.dumps.target.ranks.iter().enumerate().find_map(paired_steps) else {
        return Ok(Vec::new());
    };
    // The fullest step shows shapes best, a later one has logits where a first chunk of a prompt has none, and only
    // the first has a vision tower.
    let fullest = paired.iter().rev().max_by_key(|(_, (_, rows))| *rows);
    let has_tower = runs.named(Run::Target, lead, paired[0].0)?.is_in_tower.contains(&true);
    let mut chosen: Vec<_> = [has_tower.then(|| &paired[0]), fullest, paired.last()].into_iter().flatten().collect();
    chosen.dedup();
    let mut step_pairs = Vec::new();
    for &(step, (source, _)) in chosen {
        let goldens = runs.ranks_in(Run::Golden, source).into_iter();
        let mut goldens =
            goldens.map(|rank| runs.named(Run::Golden, rank, source.number)).collect::<Result<Vec<_>>>()?;
        let golden_ranks = goldens.len();
        goldens.dedup_by(|a, b| a.calls == b.calls);
        let is_of_replica =
            |&&rank: &&usize| runs.step_id(Run::Target, rank, step) == runs.step_id(Run::Target, lead, step);
        // Neighbours may hold the same shard, and the first and the last never do.
        let first_and_last = |ranks: &Vec<usize>| {
            let mut own = ranks.iter().filter(is_of_replica).copied();
            [own.next(), own.next_back()]
        };
        for rank in runs.stages.iter().flat_map(first_and_last).flatten() {
            let shards = Both::new(runs.peers(rank).len(), (golden_ranks / goldens.len().max(1)).max(1));
            let named = runs.named(Run::Target, rank, step)?;
            step_pairs.push(StepPair { rank, named, goldens: goldens.clone(), shards });
        }
    }
    Ok(step_pairs)
}

fn float_slots(named: &Named, call: usize) -> usize {
    let tensors = named.step.calls[call].all_slots().filter_map(|slot| slot.value.tensor());
    tensors.filter(|tensor| tensor.layout.dtype.is_float()).count()
}

/// In the order of execution. A layer whose call, or its partner, has other slots or widths than most gets a group of
/// its own: a first layer has no residual to hand on.
fn groups(&Inference { runs, step_pairs, ref pairs, .. }: &Inference<'_>) -> Vec<Group> {
    let (mut groups, mut places, mut ragged) = (Vec::<Group>::new(), FxHashMap::default(), FxHashSet::default());
    let mut widths = FxHashMap::default();
    let pattern = |step_pair: &StepPair, value: usize| {
        let path = &step_pair.named.values[value].path;
        (path.layer.is_none().then(|| runs.stage_of(step_pair.rank)), path.seen_from(path.layer))
    };
    for (index, step_pair) in step_pairs.iter().enumerate() {
        for (value, named) in step_pair.named.values.iter().enumerate() {
            if runs.is_in_a_layer_left_out(&step_pair.named, value) {
                continue;
            }
            let Some(width) = runs.width_of(Run::Target, &step_pair.named, value) else {
                ragged.insert(pattern(step_pair, value));
                continue;
            };
            // A row that grows with the context, as scores do, holds other columns in another batch.
            if *widths.entry((step_pair.rank, &named.path)).or_insert(width) != width && runs.by_token().is_some() {
                ragged.insert(pattern(step_pair, value));
            }
            let mut partners = step_pair.goldens.iter().zip(&pairs[index]);
            let of_partner =
                partners.find_map(|(golden, (pairs, _))| Some(float_slots(golden, pairs.partners[named.call]?)));
            let slots = (float_slots(&step_pair.named, named.call), of_partner);
            let place = *places.entry((pattern(step_pair, value), width, slots)).or_insert(groups.len());
            groups.resize_with(groups.len().max(place + 1), Group::default);
            groups[place].members.push((index, value));
        }
    }
    for group in &mut groups {
        let (step_pair, value) = (&step_pairs[group.members[0].0], group.members[0].1);
        group.is_ragged = ragged.contains(&pattern(step_pair, value)) || step_pair.named.kind(value) == Kind::Mask;
    }
    groups
}

struct Inference<'a> {
    runs: &'a Runs,
    step_pairs: &'a [StepPair],
    /// For each pair of steps and each of its golden steps.
    pairs: Vec<Vec<(OpPairs<'a>, Vec<usize>)>>,
    originals: Vec<Vec<usize>>,
    is_same_model: bool,
}

impl Inference<'_> {
    fn path(&self, (step_pair, value): (usize, usize)) -> &Path {
        &self.step_pairs[step_pair].named.values[value].path
    }

    fn evidence(&self, group: &Group) -> Result<Evidence> {
        let mut layers: Vec<_> = group.members.iter().map(|&member| self.path(member).layer).collect();
        layers.sort_unstable();
        layers.dedup();
        layers.truncate(LAYERS_TRIED);
        let (mut instances, mut expected, mut others, mut is_forced) = (Vec::new(), Vec::new(), Vec::new(), false);
        let (mut reordered, mut is_unknowable) = (Vec::new(), false);
        for &(index, value) in
            group.members.iter().filter(|&&member| layers.contains(&self.path(member).layer) && !group.is_ragged)
        {
            let StepPair { named, goldens, .. } = &self.step_pairs[index];
            let Some(instance) = Instance::new(self.runs, named, value)? else { continue };
            // Where it is handed on unchanged, the pairs of ops may know it by that later place.
            let places =
                (value..named.values.len()).filter(|&later| later == value || self.originals[index][later] == value);
            for (golden, (pairs, originals)) in goldens.iter().zip(&self.pairs[index]) {
                for expectation in places.clone().filter_map(|place| pairs.expectation(place)) {
                    let recipes = instance.recipes(golden, &expectation)?;
                    let is_found = !recipes.is_empty();
                    let reorderings =
                        recipes.iter().filter(|_| self.runs.is_port).flat_map(|it| instance.reorderings(it));
                    reordered.extend(reorderings);
                    expected.extend(recipes);
                    if is_found {
                        break;
                    }
                }
                expected.extend(instance.rotated_recipes(golden, originals, pairs)?);
                others.extend(instance.other_recipes(golden, originals, pairs)?);
            }
            let own = &named.values[value];
            let is_whole_model = self.runs.stages.len() == 1 && goldens.len() == 1;
            is_forced |= own.side == Side::Outputs && named.step.calls[own.call].parent.is_none() && is_whole_model;
            // A replay holds copies of the target's own values, which would fit whatever they are.
            is_forced |= is_replay(&self.runs.dumps.golden) && named.is_result(value) && named.ops[own.call].is_leaf();
            let pairs = || self.pairs[index].iter().map(|(pairs, _)| pairs);
            is_forced |= named.is_result(value) && pairs().any(|pairs| pairs.is_adapted(own.call));
            // Where the golden run has merged the adapter, it has nothing like the products inside.
            is_unknowable |= own.side == Side::Outputs
                && pairs().all(|pairs| pairs.is_lone(own.call))
                && named.step.lineage(own.call).skip(1).any(|outer| pairs().any(|pairs| pairs.is_adapted(outer)));
            let mut floats =
                named.values_of(own.call, Side::Inputs).filter(|&input| named.tensor(input).layout.dtype.is_float());
            is_unknowable |=
                floats.next() == Some(value) && floats.count() >= 2 && pairs().all(|pairs| pairs.is_lone(own.call));
            instances.push(instance);
        }
        // What a kernel that only the target has should be given, such as a rotated q, the golden run cannot say.
        if is_unknowable {
            reordered.clear();
            (expected, others, is_forced) = (vec![Recipe::of(Vec::new())], Vec::new(), true);
        }
        is_forced |= self.is_same_model;
        is_forced &= !expected.is_empty();
        let mut seen = FxHashSet::<Recipe>::default();
        let mut score = |recipes: Vec<Recipe>, support: Support| -> Result<Vec<Scored>> {
            let scored = |recipe: Recipe| {
                let errors = instances.iter().map(|instance| instance.error(&recipe)).collect::<Result<_>>()?;
                Ok(Scored { recipe, support, errors })
            };
            recipes.into_iter().filter(|recipe| seen.insert(recipe.clone())).map(scored).collect()
        };
        let mut candidates = score(expected, Support::Expected)?;
        if !candidates.iter().any(Scored::mostly_fits) {
            candidates.extend(score(reordered, Support::Reordered)?);
        }
        if !is_forced {
            candidates.extend(score(others, Support::ValuesAlone)?);
        }
        let golden = self.step_pairs[0]
            .goldens
            .iter()
            .flat_map(|golden| (0..golden.values.len()).map(|value| &golden.tensor(value).layout.dtype))
            .find(|dtype| dtype.is_float());
        let dtypes = instances
            .iter()
            .filter(|instance| instance.is_float())
            .flat_map(|instance| golden.into_iter().chain([&instance.named.tensor(instance.value).layout.dtype]));
        let rounding = dtypes
            .filter_map(Precision::of_float)
            .max()
            .map_or(0.0, |precision| precision.max(Precision::Fp32).rounding() as f32);
        Ok(Evidence { layers: instances.iter().map(Instance::layer).collect(), candidates, rounding, is_forced })
    }
}

impl Evidence {
    /// The candidate that fits best where the fit is closest, and in how many layers it fits.
    fn winner(&self, noise: &FxHashMap<Option<i64>, f32>) -> Option<(&Scored, usize)> {
        let best = |instance: usize| {
            self.candidates.iter().filter_map(|candidate| candidate.errors[instance]).fold(f32::MAX, f32::min)
        };
        let best: Vec<f32> = (0..self.layers.len()).map(best).collect();
        let fitting = |candidate: &Scored| -> Vec<usize> {
            let fits = |&instance: &usize| {
                let around = noise.get(&self.layers[instance]).copied().unwrap_or(0.0);
                let limit = if candidate.support != Support::ValuesAlone {
                    UNRELATED_ERROR
                } else {
                    (SURPRISE_ROUNDINGS * self.rounding).max(SURPRISE_MARGIN * around).min(UNRELATED_ERROR)
                };
                candidate.errors[instance]
                    .is_some_and(|error| error <= limit && error <= AS_GOOD_A_FIT * (best[instance] + self.rounding))
            };
            (0..best.len()).filter(fits).collect()
        };
        let vote = |candidate: &Scored| {
            let sum: f32 = fitting(candidate).into_iter().map(|instance| 1.0 / (best[instance] + EXACT_FIT)).sum();
            if candidate.support != Support::ValuesAlone { EXPECTED_VOTES * sum } else { sum }
        };
        let winner = self
            .candidates
            .iter()
            .rev()
            .max_by(|a, b| vote(a).total_cmp(&vote(b)))
            .filter(|winner| vote(winner) > 0.0)?;
        // The first layer is often a special case, in which several fit.
        let fits = fitting(winner);
        let wider =
            self.candidates.iter().rev().filter(|other| fits.iter().all(|instance| fitting(other).contains(instance)));
        let winner = wider
            .max_by_key(|other| fitting(other).len())
            .filter(|other| fitting(other).len() > fits.len())
            .unwrap_or(winner);
        let layers: FxHashSet<_> = fitting(winner).into_iter().map(|instance| self.layers[instance]).collect();
        // A fit in one later layer alone is a sign of a fault there.
        (winner.is_expected() || layers.len() > 1 || layers.contains(&self.layers[0])).then_some((winner, layers.len()))
    }

    fn nearest_expected(&self) -> Option<&Scored> {
        let total = |candidate: &Scored| candidate.errors.iter().map(|error| error.unwrap_or(2.0)).sum::<f32>();
        // After a gross fault any order of channels is as far off as the right one, and only layers have heads.
        let is_plausible = |candidate: &&Scored| candidate.recipe.heads == 1 || self.layers.iter().any(Option::is_some);
        let expected = self.candidates.iter().filter(|it| it.is_expected()).filter(is_plausible);
        expected.min_by(|a, b| total(a).total_cmp(&total(b)))
    }
}

/// What each run can learn of its modules from the other.
pub fn lending(runs: &Runs) -> Result<Lending> {
    let mut lending = Lending::default();
    for step_pair in step_pairs(runs)? {
        for golden in &step_pair.goldens {
            lending.add(&OpPairs::new(runs, Both::new(&*step_pair.named, &**golden), step_pair.shards));
        }
    }
    Ok(lending)
}

/// Where both runs have the same modules and ranks, each value goes with its namesake however far off that is.
pub fn infer(runs: &Runs, is_same_model: bool) -> Result<Inferred> {
    let step_pairs = step_pairs(runs)?;
    // Recipes are tried on the last rows.
    let last_rows =
        |rank, step| runs.golden_steps_of(rank, step, runs.stretches(rank, step).next_back().unwrap_or(Stretch::ALL));
    let held = step_pairs.iter().map(|it| runs.hold(last_rows(it.rank, it.named.step.number)));
    let _held = held.collect::<Result<Vec<_>>>()?;
    let pairs = step_pairs.par_iter().map(|step_pair| {
        let pair = |golden: usize| {
            let named = Both::new(&*step_pair.named, &*step_pair.goldens[golden]);
            (OpPairs::new(runs, named, step_pair.shards), named.golden.originals())
        };
        (0..step_pair.goldens.len()).map(pair).collect()
    });
    let inference = Inference {
        runs,
        is_same_model,
        step_pairs: &step_pairs,
        pairs: pairs.collect(),
        originals: step_pairs.iter().map(|step_pair| step_pair.named.originals()).collect(),
    };
    let groups = groups(&inference);
    let evidence = groups.par_iter().map(|group| inference.evidence(group)).collect::<Result<Vec<_>>>()?;
    let group_of: FxHashMap<_, _> = groups
        .iter()
        .enumerate()
        .flat_map(|(index, group)| group.members.iter().map(move |&member| (member, index)))
        .collect();
    let Choices { mut chosen, borne_out, is_needed } = choose(&inference, &groups, &evidence, &group_of);

    // What is far off in every layer, inside a module whose result is right, is another thing under the same name.
    let first_error = |choice: Option<&Scored>| choice?.errors.iter().find_map(|error| *error);
    let before = chosen.clone();
    for (index, group) in groups.iter().enumerate().filter(|(index, _)| !evidence[*index].is_forced) {
        let (step_pair, value) = group.members[0];
        let named = &step_pairs[step_pair].named;
        let result = named.step.calls[named.values[value].call]
            .parent
            .and_then(|parent| named.values_of(parent, Side::Outputs).next());
        let result = result.filter(|&result| inference.originals[step_pair][result] > value);
        let of_result = result.and_then(|result| {
            first_error(before[*group_of.get(&(step_pair, inference.originals[step_pair][result]))?])
        });
        // A model may rotate in another way than we do, and the two may be close for the first positions.
        let is_far = before[index].is_some_and(|choice| {
            choice.recipe.rotated.is_some() || choice.errors.iter().flatten().all(|&error| error >= UNRELATED_ERROR)
        });
        if is_far
            && first_error(before[index])
                .zip(of_result)
                .is_some_and(|(own, result)| result < own.min(1.0) / NAMESAKE_FACTOR)
        {
            chosen[index] = None;
        }
    }
    let is_sure = |index: usize| {
        let (named, value) = (&step_pairs[groups[index].members[0].0].named, groups[index].members[0].1);
        borne_out[index]
            || evidence[index].is_forced
            || (named.is_result(value) && named.ops[named.values[value].call].is_leaf())
    };
    let sure: Vec<_> = (0..groups.len()).map(|index| chosen[index].filter(|_| is_sure(index))).collect();
    let has_agreeing_floats = (0..groups.len()).any(|index| borne_out[index] && evidence[index].rounding > 0.0);
    Ok(Inferred {
        mapping: as_mapping(&inference, &groups, &chosen),
        is_needed: is_needed
            || (runs.is_port && inference.pairs.iter().flatten().any(|(pairs, _)| pairs.has_fusions())),
        confirmed: as_mapping(&inference, &groups, &sure),
        has_agreeing_floats,
    })
}

/// For each group.
struct Choices<'a> {
    chosen: Vec<Option<&'a Scored>>,
    borne_out: Vec<bool>,
    is_needed: bool,
}

fn choose<'a>(
    inference: &Inference<'_>,
    groups: &[Group],
    evidence: &'a [Evidence],
    group_of: &FxHashMap<(usize, usize), usize>,
) -> Choices<'a> {
    let mut borne_out = Vec::new();
    let (mut chosen, mut noise, mut is_needed) = (Vec::<Option<&Scored>>::new(), FxHashMap::default(), false);
    for (group, evidence) in groups.iter().zip(evidence) {
        let is_known = |&(step_pair, value): &(usize, usize)| {
            let (named, original) = (&inference.step_pairs[step_pair].named, inference.originals[step_pair][value]);
            // A module that gives back what it was handed may have failed to run.
            let did_nothing = named.is_result(value)
                && named.values_of(named.values[value].call, Side::Inputs).any(|input| original <= input);
            original != value
                && !did_nothing
                && group_of
                    .get(&(step_pair, original))
                    .is_some_and(|&group| chosen.get(group).is_none_or(Option::is_some))
        };
        let is_repeat = group.members.iter().all(is_known) && !evidence.is_forced;
        let needed = evidence.layers.iter().collect::<FxHashSet<_>>().len().min(2);
        let winner = evidence.winner(&noise);
        let choice = match winner {
            Some((winner, layers)) if winner.is_expected() || layers >= needed => Some(winner),
            // A gross fault in the first layer leaves only that one to show a rope's order. Swapped parts that fit
            // there alone are more likely to be the fault itself.
            Some((winner, _)) if winner.recipe.reordered.is_some() => Some(winner),
            _ if is_repeat => None,
            _ => evidence.nearest_expected().or(winner.map(|(winner, _)| winner)),
        };
        if let Some((winner, layers)) = winner.filter(|_| evidence.rounding > 0.0) {
            let path = inference.path(group.members[0]);
            // In a port, siblings that look alike may have been paired the wrong way round.
            let is_sure = winner.is_expected() || (inference.runs.is_port && layers > 1);
            is_needed |= is_sure && winner.recipe != Recipe::of(vec![path.seen_from(path.layer)]) && !is_repeat;
            for (&layer, error) in evidence.layers.iter().zip(&winner.errors) {
                for place in [layer, None] {
                    let level: &mut f32 = noise.entry(place).or_default();
                    *level = level.max(error.filter(|&error| error < UNRELATED_ERROR).unwrap_or(0.0));
                }
            }
        }
        borne_out.push(winner.zip(choice).is_some_and(|((winner, _), choice)| winner.recipe == choice.recipe));
        chosen.push(choice);
    }
    Choices { chosen, borne_out, is_needed }
}

/// In the target's own names. The largest group of a pattern gets the pattern, and the others a line for each layer.
fn as_mapping(inference: &Inference<'_>, groups: &[Group], chosen: &[Option<&Scored>]) -> Mapping {
    let mut order: Vec<usize> = (0..groups.len()).collect();
    order.sort_by_key(|&index| std::cmp::Reverse(groups[index].members.len()));
    let mut mapping = Mapping::default();
    for index in order {
        let keys = |&(step_pair, value): &(usize, usize)| {
            let StepPair { rank, named, .. } = &inference.step_pairs[step_pair];
            Mapping::keys(inference.runs.stage_of(*rank), named.own_path(value))
        };
        let keys: Vec<[String; 2]> = groups[index].members.iter().map(keys).collect();
        let [name, pattern] = &keys[0];
        let is_in_layers = inference.path(groups[index].members[0]).layer.is_some() && name != pattern;
        let has_one_pattern = is_in_layers && keys.iter().all(|[_, other]| other == pattern);
        let names = if has_one_pattern && !mapping.0.contains_key(pattern) {
            vec![pattern.clone()]
        } else {
            keys.into_iter().map(|[name, _]| name).collect()
        };
        for name in names {
            mapping.0.entry(name).or_insert_with(|| chosen[index].map(|choice| choice.recipe.clone()));
        }
    }
    mapping
}
