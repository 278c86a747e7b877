//! The recipes that could give one value of the target, and how well each does on a few of its rows.

use probe_core::dtype::Dtype;
use probe_core::dump::{Side, StoredRows};
use probe_core::error::Result;
use probe_core::summary::{self, ACTIVATION_GROUPS, Sketch};
use probe_core::value::Layout;

use super::gather::{Runs, Wanted};
use super::gathering::completed;
use super::ops::{Expectation, OpPairs, copies_of_kv_heads};
use super::recipe::{Join, Recipe, Reordered, Rotated, Share};
use crate::base::Run;
use crate::base::tuning::{ROWS_TRIED, UNRELATED_ERROR};
use crate::semantics::callee::Purpose;
use crate::semantics::fused::HEAD_WIDTHS;
use crate::semantics::named::Named;
use crate::semantics::paths::LayerPattern;
use crate::semantics::{rope, slots};

const MOST_RANKS_TRIED: usize = 8;

/// One value of the target, in one layer, step and rank.
pub struct Instance<'a> {
    runs: &'a Runs,
    pub named: &'a Named,
    pub value: usize,
    wanted: Wanted<'a>,
    sample: Option<Sample>,
    /// Then it is q or k, which a golden projection may hold head by head.
    is_handed_to_a_rotation: bool,
}

enum Sample {
    Integers(Vec<i128>),
    Floats(Sketch),
}

impl<'a> Instance<'a> {
    pub fn new(runs: &'a Runs, named: &'a Named, value: usize) -> Result<Option<Self>> {
        let Some(mut wanted) = runs.wanted(named, value) else { return Ok(None) };
        let (tensor, rank) = (named.tensor(value), &runs.dumps.target.ranks[named.rank]);
        let (dtype, width, stored) = (&tensor.layout.dtype, wanted.width, StoredRows::read(&*rank.source, tensor)?);
        // The last rows: the first token's huge values look alike everywhere, and no rotation moves it.
        let is_whole = |row: usize| stored.as_ref().is_none_or(|it| it.holds(row * width, width));
        let can_be_tried = |&row: &usize| {
            runs.golden_row(&wanted, row).is_some() && runs.is_surely_whole(&wanted, row) && is_whole(row)
        };
        wanted.rows = (0..wanted.count).rev().filter(can_be_tried).take(ROWS_TRIED).collect();
        wanted.rows.reverse();
        let sample = match stored.filter(|_| dtype.is_numeric()) {
            Some(stored) => {
                stored.copy_rows(&wanted.rows, width).map(|bytes| Sample::of(dtype, tensor.layout.width(), &bytes))
            }
            None => rank
                .sketch(tensor, ACTIVATION_GROUPS)?
                .filter(|sketch| sketch.groups() == tensor.layout.rows())
                .map(|sketch| {
                    let stride = sketch.values.len() / wanted.count;
                    let values =
                        wanted.rows.iter().flat_map(|row| &sketch.values[row * stride..][..stride]).copied().collect();
                    Sample::Floats(Sketch { values, ..sketch })
                }),
        };
        let mut results = named.values_of(named.values[value].call, Side::Outputs);
        let is_handed_to_a_rotation = results.any(|result| rope::unrotated(named, result) == Some(value));
        Ok(Some(Self { runs, named, value, wanted, sample, is_handed_to_a_rotation }))
    }

    pub fn layer(&self) -> Option<i64> {
        self.wanted.path.layer
    }

    pub fn width(&self) -> usize {
        self.wanted.width
    }

    pub fn is_float(&self) -> bool {
        self.named.tensor(self.value).layout.dtype.is_float()
    }

    fn is_routing(&self) -> bool {
        self.named.ops[self.named.values[self.value].call].purpose == Purpose::Routing
    }

    /// The root mean square of the rows' relative errors; for integers, 0 or 1. `None` if there is no telling.
    pub fn error(&self, recipe: &Recipe) -> Result<Option<f32>> {
        let Some((gathering, target)) = self.runs.gather(recipe, &self.wanted)?.zip(self.sample.as_ref()) else {
            return Ok(None);
        };
        if gathering.rows.is_empty() && gathering.of_all_rows.is_some() {
            return Ok(None);
        }
        let last = self.named.tensor(self.value).layout.width();
        let elements = gathering.elements()?;
        let sum = gathering
            .other_terms()?
            .zip(elements.as_ref())
            .map(|(other_terms, (dtype, term))| Sample::of(&Dtype::F32, last, &completed(dtype, term, &other_terms)));
        let golden = match elements {
            Some((dtype, bytes)) => dtype.is_numeric().then(|| Sample::of(&dtype, last, &bytes)),
            None => gathering.sketch(last, false)?.map(Sample::Floats),
        };
        // The golden sample may lack some of the target's rows. Each row has `size` elements or groups.
        let in_target = |index: usize, size: usize| {
            self.wanted.rows.partition_point(|&row| row < gathering.rows[index / size]) * size + index % size
        };
        Ok(match (target, golden) {
            // A token's experts come in any order, and a few may flip.
            (Sample::Integers(target), Some(Sample::Integers(golden))) if self.is_routing() => {
                let width = self.width();
                let lacks = |&at: &usize| !target[in_target(at - at % width, width)..][..width].contains(&golden[at]);
                Some((0..golden.len()).filter(lacks).count() as f32 / golden.len().max(1) as f32)
            }
            (Sample::Integers(target), Some(Sample::Integers(golden))) => {
                let differs = (0..golden.len()).any(|at| target[in_target(at, self.width())] != golden[at]);
                Some(u8::from(differs).into())
            }
            (Sample::Floats(target), Some(Sample::Floats(golden))) if self.width().is_multiple_of(last) => {
                let square = |group: usize| {
                    let (target_norm, target) = target.group(in_target(group, self.width() / last));
                    let (golden_norm, golden) = golden.group(group);
                    let apart: f32 = target.iter().zip(golden).map(|(a, b)| (a - b).powi(2)).sum();
                    let size = match &sum {
                        Some(Sample::Floats(sum)) => sum.group(group).0.powi(2),
                        _ => target_norm * golden_norm,
                    };
                    if apart == 0.0 { 0.0 } else { (apart / size).min(4.0) }
                };
                Some(((0..golden.groups()).map(square).sum::<f32>() / golden.groups() as f32).sqrt())
            }
            _ => None,
        })
    }

    /// All ways to make this value of these golden ones, the plainest first.
    pub fn recipes(
        &self,
        golden: &Named,
        Expectation { terms, part, may_be_interleaved }: &Expectation,
    ) -> Result<Vec<Recipe>> {
        let widths: Option<Vec<usize>> =
            terms.iter().map(|&term| self.runs.width_of(Run::Golden, golden, term)).collect();
        let Some(widths) = widths else { return Ok(Vec::new()) };
        let (width, step) =
            (widths.iter().sum::<usize>(), self.runs.step_id(Run::Golden, golden.rank, golden.step.number));
        let holders = self.runs.holders(Run::Golden, step, &golden.values[terms[0]].path.to_string())?;
        let peers = self.runs.peers(self.wanted.rank).len();
        let mut joins = vec![(Join::Own, width)];
        if holders.iter().any(|it| it.tensor.hash.is_none() || it.tensor.hash != holders[0].tensor.hash)
            && holders.len() > 1
        {
            joins.extend([(Join::Split, width * holders.len()), (Join::Sum, width)]);
            joins.extend((1..holders.len().min(MOST_RANKS_TRIED)).map(|number| (Join::Rank(number), width)));
        }
        let shares = [(Share::All, 1), (Share::Shard, peers), (Share::Partial, 1)];
        let patterns: Vec<LayerPattern> =
            terms.iter().map(|&term| golden.values[term].path.seen_from(self.layer())).collect();
        let mut recipes = Vec::new();
        for (join, whole) in joins {
            for (share, factor) in shares.into_iter().take(if peers > 1 { 3 } else { 1 }) {
                let (own, plain) = (self.width() * factor, Recipe { join, share, ..Recipe::of(patterns.clone()) });
                if let Some((widths, index)) = part {
                    let sections: Vec<usize> = widths.iter().map(|width| width * factor).collect();
                    recipes.extend((sections.iter().sum::<usize>() == whole).then_some(Recipe {
                        sections,
                        pick: Some(*index),
                        ..plain
                    }));
                    continue;
                }
                recipes.extend((own == whole).then(|| plain.clone()));
                if share == Share::Shard && join == Join::Own {
                    let copies = copies_of_kv_heads(&widths, self.width(), peers);
                    recipes.extend(copies.map(|copies| Recipe { copies, ..plain.clone() }));
                }
                if own == whole && *may_be_interleaved && join == Join::Own && share != Share::Partial {
                    let interleaved = |heads| Recipe { sections: vec![whole / 3; 3], heads, ..plain.clone() };
                    recipes.extend(head_counts(whole).map(interleaved));
                }
                let is_cut = join == Join::Split || share == Share::Shard;
                for sections in self.section_lists(golden, whole).into_iter().filter(|_| terms.len() == 1) {
                    recipes.extend(
                        (own == whole && is_cut).then(|| Recipe { sections: sections.clone(), ..plain.clone() }),
                    );
                    let picks = (0..sections.len()).filter(|&index| sections[index] == own && share != Share::Partial);
                    let may_be_qkv = join == Join::Own && sections == [whole / 3; 3] && self.is_handed_to_a_rotation;
                    for pick in picks.map(Some) {
                        let heads = std::iter::once(1).chain(head_counts(whole).filter(|_| may_be_qkv));
                        recipes.extend(heads.map(|heads| Recipe {
                            sections: sections.clone(),
                            pick,
                            heads,
                            ..plain.clone()
                        }));
                    }
                }
            }
        }
        Ok(recipes)
    }

    /// Gate and up; q, k and v alike; or a q as wide as some other value of the layer, with a narrower k and v.
    fn section_lists(&self, golden: &Named, whole: usize) -> Vec<Vec<usize>> {
        let mut lists: Vec<Vec<usize>> = [2, 3]
            .into_iter()
            .filter(|&parts| whole.is_multiple_of(parts))
            .map(|parts| vec![whole / parts; parts])
            .collect();
        let near = (0..golden.values.len())
            .filter(|&value| golden.values[value].path.layer == self.layer() && self.layer().is_some());
        let mut widths: Vec<usize> = near.filter_map(|value| self.runs.width_of(Run::Golden, golden, value)).collect();
        widths.sort_unstable();
        widths.dedup();
        let step = self.runs.step_id(Run::Golden, golden.rank, golden.step.number);
        let golden_ranks = self.runs.ranks_in(Run::Golden, step).len();
        let widths = widths.iter().flat_map(|&width| [width, width * golden_ranks]);
        for q in widths.filter(|&q| {
            q < whole && 3 * q > whole && (whole - q).is_multiple_of(2) && q.is_multiple_of((whole - q) / 2)
        }) {
            let list = vec![q, (whole - q) / 2, (whole - q) / 2];
            lists.extend((!lists.contains(&list)).then_some(list));
        }
        lists
    }

    /// The other orders in which a port may hold the same channels: those of the other rope, and two parts swapped.
    pub fn reorderings(&self, recipe: &Recipe) -> Vec<Recipe> {
        if !self.is_float() || self.layer().is_none() || !self.named.ops[self.named.values[self.value].call].is_leaf() {
            return Vec::new();
        }
        if let [first, second] = &recipe.terms[..] {
            return vec![Recipe { terms: vec![second.clone(), first.clone()], ..recipe.clone() }];
        }
        if let (Some(part), [first, second]) = (recipe.pick, &recipe.sections[..])
            && first == second
        {
            return vec![Recipe { pick: Some(1 - part), ..recipe.clone() }];
        }
        let head_widths = HEAD_WIDTHS.into_iter().filter(|&width| self.width().is_multiple_of(width));
        let orders = head_widths
            .flat_map(|head_width| [true, false].map(|into_neighbours| Reordered { head_width, into_neighbours }));
        orders.map(|order| Recipe { reordered: Some(order), ..recipe.clone() }).collect()
    }

    /// For the result of a rotation: whatever its input is made of, rotated as Transformers would.
    pub fn rotated_recipes(&self, golden: &Named, originals: &[usize], pairs: &OpPairs<'_>) -> Result<Vec<Recipe>> {
        let Some((input, tables)) = rope::unrotated(self.named, self.value).zip(rope::tables(golden, self.layer()))
        else {
            return Ok(Vec::new());
        };
        let Some(input) = Instance::new(self.runs, self.named, input)? else { return Ok(Vec::new()) };
        // On one rank, several recipes may give the same columns, and only the other ranks tell them apart.
        let mut scored = Vec::new();
        for recipe in input.other_recipes(golden, originals, pairs)? {
            // A port may turn neighbours, and have ordered its q and k for that.
            let reordered = if self.runs.is_port { input.reorderings(&recipe) } else { Vec::new() };
            for recipe in std::iter::once(recipe).chain(reordered) {
                scored.extend(input.error(&recipe)?.map(|error| (error, recipe)));
            }
        }
        let best = scored.iter().map(|(error, _)| *error).fold(UNRELATED_ERROR, f32::min);
        let unrotated = scored.iter().filter(|(error, _)| *error <= best).map(|(_, recipe)| recipe);
        let [cosines, sines] = tables.map(|table| golden.values[table].path.seen_from(self.layer()));
        let least = golden.tensor(tables[0]).layout.width();
        let head_widths = HEAD_WIDTHS.into_iter().filter(|&width| width > least).chain([least]);
        let rotated = |head_width| Some(Rotated { head_width, cosines: cosines.clone(), sines: sines.clone() });
        let fitting = head_widths.filter(|&width| self.width().is_multiple_of(width));
        let variants = |recipe: &Recipe| -> Vec<Recipe> {
            fitting.clone().map(|width| Recipe { rotated: rotated(width), ..recipe.clone() }).collect()
        };
        Ok(unrotated.flat_map(variants).collect())
    }

    /// From any golden value nearby, taking the first of those that hold the same elements.
    pub fn other_recipes(&self, golden: &Named, originals: &[usize], pairs: &OpPairs<'_>) -> Result<Vec<Recipe>> {
        let own = &self.named.values[self.value];
        // A module's result cannot be what its partner was handed: that would excuse a module that does nothing.
        let handed = pairs.partners[own.call]
            .filter(|_| self.named.is_result(self.value))
            .and_then(|partner| golden.values_of(partner, Side::Inputs).last());
        let parent = self.named.step.calls[own.call].parent;
        let is_in_an_adapter = parent.is_some_and(|parent| self.named.holds_adapter(parent));
        // A made-up prompt often counts from 0, as its positions do.
        let is_positions = slots::is_positions(self.named.slot(self.value));
        let is_token_ids = |term: usize| {
            (term..originals.len()).any(|later| originals[later] == term && slots::is_token_ids(golden.slot(later)))
        };
        let mut recipes = Vec::new();
        for term in (handed.map_or(0, |last| last + 1)..golden.values.len()).filter(|&term| originals[term] == term) {
            let is_near = golden.values[term]
                .path
                .layer
                .zip(self.layer())
                .is_none_or(|(golden, target)| golden.abs_diff(target) <= 1);
            if is_near
                && golden.tensor(term).layout.dtype.is_float() == self.is_float()
                && (is_in_an_adapter || !lacks_its_adapter(golden, term))
                && !(is_positions && is_token_ids(term))
            {
                recipes.extend(self.recipes(golden, &Expectation::of(vec![term]))?);
            }
        }
        Ok(recipes)
    }
}

/// Whether the value is a base layer's result, to which an adapter then added something. It is so like the whole
/// result that noise would choose between the two.
fn lacks_its_adapter(golden: &Named, value: usize) -> bool {
    let Some(holder) = golden.step.calls[golden.values[value].call].parent else { return false };
    let base = golden.result_of_base_layer(holder);
    base.is_some_and(|base| base == golden.tensor(value)) && golden.holds_adapter(holder)
}

/// For a fused q, k and v, how many heads of an everyday width it may have.
fn head_counts(whole: usize) -> impl Iterator<Item = usize> {
    HEAD_WIDTHS
        .into_iter()
        .filter(move |width| whole.is_multiple_of(3 * width) && whole > 3 * width)
        .map(move |width| whole / (3 * width))
}

impl Sample {
    fn of(dtype: &Dtype, last: usize, bytes: &[u8]) -> Self {
        let count = bytes.len() / dtype.size();
        if dtype.is_float() {
            let layout = Layout::contiguous(dtype.clone(), &[count / last, last]);
            Self::Floats(summary::summarize(&layout, &bytes[..layout.bytes()], ACTIVATION_GROUPS).sketch)
        } else {
            Self::Integers((0..count).map(|at| dtype.integer_at(bytes, at)).collect())
        }
    }
}
