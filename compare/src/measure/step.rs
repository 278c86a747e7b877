//! Measures one step of one rank. The result is small and needs no dump to be judged.

use probe_core::dtype::Dtype;
use probe_core::dump::{Call, Rank, Side, Step};
use probe_core::error::Result;
use probe_core::format::record::{CallKind, Outcome};
use probe_core::value::{Blob, Name, Shape, Slot, Tensor, Value};
use rayon::prelude::*;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::routing::{self, Flip, Routing};
use super::values::{self, Difference, Skip};
use crate::align::calls::{self, Partner};
use crate::align::padding::Padding;
use crate::align::scratch::Scratch;
use crate::align::slots;
use crate::operators;
use crate::precision::Precision;
use crate::saturation::Saturation;

/// What engines call the places of tokens in their caches. These depend on the allocator, not on the model.
const CACHE_ADDRESSES: [&str; 7] = [
    "slot_mapping",
    "block_table",
    "block_tables",
    "block_table_tensor",
    "out_cache_loc",
    "req_pool_indices",
    "kv_cache_blocks",
];

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MeasuredCall {
    pub kind: CallKind,
    pub name: Name,
    pub class: Name,
    pub alias: Name,
    pub parent: Option<u32>,
    /// The call's index in the target's step and in the golden one.
    pub indexes: [Option<u32>; 2],
    pub loose: bool,
    /// It was handed something that could not be looked into, such as a cache.
    pub has_hidden_input: bool,
    /// Its inputs were not recorded, or its outputs were not.
    pub is_one_sided: bool,
    /// It raised on this side, and not on the other.
    pub raised_alone: [bool; 2],
    pub raised_in_both: bool,
    /// A module that is there only to give its operators their place.
    pub is_bare: bool,
    /// It returned an object that could not be looked into, and no tensor.
    pub has_hidden_output: bool,
}

impl MeasuredCall {
    /// Our name for it, whatever another tool calls it.
    pub fn path(&self) -> &Name {
        if self.name.is_empty() { &self.class } else { &self.name }
    }

    pub fn label(&self) -> &Name {
        probe_core::format::record::label(&self.alias, &self.name, &self.class)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pair {
    pub call: u32,
    pub is_output: bool,
    pub is_tensor: bool,
    pub is_float: bool,
    /// It comes from a checkpoint, so no more than a cast may set the sides apart.
    pub is_weight: bool,
    /// The target's name for it, if the target has it.
    pub slot: Name,
    /// The slot's index in the target's call and in the golden one.
    pub indexes: [Option<u16>; 2],
    /// The coarser of the two dtypes.
    pub precision: Precision,
    pub dtypes_differ: bool,
    /// On this side only a summary was kept, where the elements were asked for.
    pub is_reduced: [bool; 2],
    pub found: Found,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Found {
    New(Difference),
    /// Both sides hold the very bytes of this earlier pair.
    Again(u32),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MeasuredStep {
    pub step: u64,
    pub rank: u32,
    /// The target's calls in their order, then those that only the golden run made.
    pub calls: Vec<MeasuredCall>,
    /// In the target's order of execution, then those of calls that only the golden run made.
    pub pairs: Vec<Pair>,
    pub gaps: [u64; 2],
    /// The gaps that still hold a summary.
    pub reduced: [u64; 2],
    pub padding_left_out: bool,
    pub flips: Vec<Flip>,
}

impl MeasuredStep {
    /// The first pair that held this pair's bytes.
    pub fn original(&self, pair: usize) -> usize {
        match self.pairs[pair].found {
            Found::New(_) => pair,
            Found::Again(original) => original as usize,
        }
    }

    pub fn difference(&self, pair: usize) -> &Difference {
        match &self.pairs[self.original(pair)].found {
            Found::New(difference) => difference,
            Found::Again(_) => unreachable!("a repeat points at the first of its kind"),
        }
    }

    pub fn call_of(&self, pair: usize) -> &MeasuredCall {
        &self.calls[self.pairs[pair].call as usize]
    }

    pub fn lineage(&self, call: u32) -> impl Iterator<Item = u32> + '_ {
        std::iter::successors(Some(call), |&call| self.calls[call as usize].parent)
    }

    /// The module that this call is, or runs in.
    pub fn module_of(&self, call: u32) -> Option<&MeasuredCall> {
        self.lineage(call).map(|call| &self.calls[call as usize]).find(|call| call.kind == CallKind::Module)
    }
}

/// A pair of tensors, whose measuring is put off so that it can be spread over threads.
struct Job<'a> {
    pair: usize,
    values: [&'a Value; 2],
    kind: CallKind,
    padding: Option<usize>,
    /// Where rerouted tokens are left out too, the padding without them.
    plain_padding: Option<Option<usize>>,
}

#[derive(PartialEq, Eq, Hash)]
enum Identity<'a> {
    /// Stored as the same bytes, and read the same way.
    Tensors([(&'a Blob, Option<u64>, &'a Dtype, &'a Shape); 2], Option<usize>),
    Floats([u64; 2]),
}

/// Lists a step's pairs in the order of execution.
struct Listing<'a> {
    ranks: [&'a Rank; 2],
    steps: &'a [Step; 2],
    paddings: Vec<Padding>,
    /// For each call, an index into the paddings.
    chosen: Vec<Option<usize>>,
    /// The padding with the tokens that have gone to other experts.
    rerouted: Option<usize>,
    /// The latest choice of experts that differed, and the padding for the lists of experts and their weights.
    routing: Option<(Routing, usize)>,
    flips: Vec<Flip>,
    scratch: Scratch,
    saturations: [Saturation; 2],
    seen: FxHashMap<Identity<'a>, usize>,
    pairs: Vec<Pair>,
    jobs: Vec<Job<'a>>,
}

pub fn measure(ranks: [&Rank; 2], number: u64) -> Result<MeasuredStep> {
    let steps = [ranks[0].step(number)?, ranks[1].step(number)?];
    let [target, golden] = &steps;
    let calls = list_calls(&steps, &calls::pair(target, golden));
    let (paddings, chosen) = Padding::of_calls(ranks[0], target)?;
    let (scratch, seen) = Default::default();
    let saturations = steps.each_ref().map(Saturation::of);
    let padding_left_out = !paddings.is_empty();
    let (pairs, jobs, flips) = Default::default();
    let mut listing = Listing {
        ranks,
        steps: &steps,
        paddings,
        chosen,
        rerouted: None,
        routing: None,
        flips,
        scratch,
        saturations,
        seen,
        pairs,
        jobs,
    };
    for (position, &(call, side)) in target.timeline.iter().enumerate() {
        listing.scratch.advance(target, call, side);
        listing.follow_routing(&calls, position)?;
        listing.add(call, &calls[call], side)?;
        // Only now, so that the scores beside the choice were measured in full.
        if let Some((_, lists)) = listing.routing.as_ref().filter(|(routing, _)| routing.flipped.contains(&true)) {
            listing.rerouted = Some(lists - 1);
        }
    }
    for (index, call) in calls.iter().enumerate().skip(target.calls.len()) {
        listing.add(index, call, Side::Inputs)?;
        listing.add(index, call, Side::Outputs)?;
    }
    let Listing { mut pairs, jobs, paddings, flips, .. } = listing;
    let run = |job: &Job<'_>| {
        let compare = |padding: Option<usize>| {
            values::compare(ranks, job.values, job.kind, padding.map(|index| &paddings[index]))
        };
        let mut difference = compare(job.padding)?;
        if let (Some(Difference::Floats(metrics)), Some(padding)) = (&mut difference, job.plain_padding) {
            metrics.with_rerouted =
                compare(padding)?.as_ref().and_then(Difference::metrics).map_or(0.0, |all| all.signals.error);
        }
        Ok::<_, probe_core::error::Error>(difference)
    };
    for (job, difference) in jobs.iter().zip(jobs.par_iter().map(run).collect::<Vec<_>>()) {
        pairs[job.pair].found = Found::New(difference?.unwrap_or(Difference::Equal));
    }
    pairs.shrink_to_fit();
    let gaps = [target.gaps(), golden.gaps()];
    let reduced = steps.each_ref().map(|step| step.reduced().count() as u64);
    Ok(MeasuredStep { step: number, rank: ranks[0].number(), calls, pairs, gaps, reduced, padding_left_out, flips })
}

impl<'a> Listing<'a> {
    fn follow_routing(&mut self, calls: &[MeasuredCall], position: usize) -> Result<()> {
        let call = self.steps[0].timeline[position].0;
        self.routing.take_if(|(routing, _)| routing.block == call);
        let before = self.rerouted.or(self.chosen[call]).map(|index| &self.paddings[index]);
        if self.routing.is_none()
            && let Some(routing) = routing::find(self.ranks, self.steps, calls, position, before)?
        {
            let [flipped, reordered] =
                [&routing.flipped, &routing.reordered].map(|tokens| Padding::and(before, tokens));
            self.paddings.extend([flipped, reordered]);
            let tokens = routing.flipped.len() as u32;
            let rows: Vec<u32> = (0..tokens).filter(|&row| routing.flipped[row as usize]).collect();
            self.flips.extend((!rows.is_empty()).then_some(Flip {
                call: call as u32,
                rows,
                margin: routing.margin as f32,
                tokens,
            }));
            self.routing = Some((routing, self.paddings.len() - 1));
        }
        Ok(())
    }

    /// Inside a block of experts that routes differently, `None` for a tensor that has no row for each token.
    fn padding_for(&self, call: usize, tensor: Option<&Tensor>) -> Option<Option<usize>> {
        let plain = self.chosen.get(call).copied().flatten();
        match (&self.routing, tensor.map(|tensor| &tensor.layout)) {
            (Some((routing, _)), Some(layout))
                if layout.rows() != routing.flipped.len() || self.is_in_an_expert(call, routing) =>
            {
                None
            }
            (Some((routing, lists)), Some(layout)) if layout.width() == routing.chosen => Some(Some(*lists)),
            _ => Some(self.rerouted.or(plain)),
        }
    }

    fn is_in_an_expert(&self, call: usize, routing: &Routing) -> bool {
        self.steps[0].calls.get(call).is_none_or(|call| call.parent != Some(routing.block))
    }

    fn add(&mut self, index: usize, call: &MeasuredCall, side: Side) -> Result<()> {
        let sides = [0, 1].map(|run| call.indexes[run].map(|index| &self.steps[run].calls[index as usize]));
        let lists = sides.map(|call| call.map_or(&[][..], |call| call.slots(side)));
        for (t, g) in slots::pair(lists[0], lists[1]) {
            let slots = [t.map(|index| &lists[0][index]), g.map(|index| &lists[1][index])];
            let Some(slot) = slots[0].or(slots[1]) else { continue };
            let tensors = slots.map(|slot| slot.and_then(|slot| slot.value.tensor()).filter(|t| !t.is_layout_only()));
            let is_unread = slots.iter().all(|slot| slot.is_some_and(|slot| is_unread(&slot.value)));
            let is_tensor = is_unread || tensors.iter().any(Option::is_some);
            let is_scratch = sides[0].zip(slots[0]).is_some_and(|(call, slot)| self.scratch.holds(call, slot));
            let padding = self.padding_for(index, tensors[0].or(tensors[1]));
            let found = match slots {
                _ if padding.is_none() => Some(skipped(Skip::Rerouted)),
                [Some(_), Some(_)] if is_tensor && (is_scratch || is_arbitrary(slot, side)) => {
                    Some(skipped(Skip::Arbitrary))
                }
                _ if is_unread => Some(skipped(Skip::Unread)),
                [Some(t), Some(g)] if self.overflows_harmlessly([t, g]) => Some(skipped(Skip::Saturated)),
                [Some(t), Some(g)] => {
                    self.find([&t.value, &g.value], call.kind, side, [padding.flatten(), self.chosen[index]])?
                }
                _ if sides[1].is_some_and(|call| call.stands_for.is_some()) && !is_tensor => None,
                _ => match absence(self.ranks, self.steps[0].number, sides, side, usize::from(slots[0].is_some())) {
                    Skip::TargetOnly | Skip::GoldenOnly if call.kind == CallKind::Saved && !sides.contains(&None) => {
                        Some(Found::New(Difference::Shape))
                    }
                    why => is_tensor.then(|| skipped(why)),
                },
            };
            let Some(found) = found else { continue };
            let precisions = tensors.map(|tensor| tensor.map(precision_of));
            self.pairs.push(Pair {
                call: index as u32,
                is_output: side == Side::Outputs,
                is_tensor,
                is_float: tensors[0].is_some_and(|tensor| tensor.layout.dtype.is_float()),
                is_weight: sides[0].zip(slots[0]).is_some_and(|(call, slot)| operators::is_weight(call, slot)),
                slot: slot.name.clone(),
                indexes: [t, g].map(|index| index.and_then(|index| u16::try_from(index).ok())),
                precision: precisions[0].max(precisions[1]).unwrap_or(Precision::Fp32),
                dtypes_differ: precisions[0].zip(precisions[1]).is_some_and(|(target, golden)| target != golden),
                is_reduced: tensors.map(|tensor| tensor.is_some_and(Tensor::is_reduced)),
                found,
            });
        }
        Ok(())
    }

    fn overflows_harmlessly(&self, slots: [&Slot; 2]) -> bool {
        let counts = slots.map(|slot| slot.value.tensor().and_then(|t| t.stats).map_or(0, |stats| stats.non_finite()));
        counts[0] != counts[1] && (0..2).all(|run| counts[run] == 0 || self.saturations[run].absorbs(slots[run]))
    }

    /// What the next pair holds, or `None` if it is no pair worth listing.
    fn find(
        &mut self,
        values: [&'a Value; 2],
        kind: CallKind,
        side: Side,
        [padding, plain]: [Option<usize>; 2],
    ) -> Result<Option<Found>> {
        let next = self.pairs.len();
        let stored = |tensor: &'a Tensor| {
            Some((tensor.content.blob()?, tensor.hash, &tensor.layout.dtype, &tensor.layout.shape))
        };
        match values {
            [Value::Tensor(target), Value::Tensor(golden)] if !target.is_layout_only() && !golden.is_layout_only() => {
                let identity = stored(target).zip(stored(golden)).map(|both| Identity::Tensors(both.into(), padding));
                let first = identity.map_or(next, |identity| *self.seen.entry(identity).or_insert(next));
                if first == next {
                    self.jobs.push(Job {
                        pair: next,
                        values,
                        kind,
                        padding,
                        plain_padding: self.rerouted.map(|_| plain),
                    });
                }
                return Ok(Some(Found::Again(first as u32)));
            }
            [&Value::Float(target), &Value::Float(golden)] if target != golden => {
                let identity = Identity::Floats([target, golden].map(f64::to_bits));
                if let Some(&first) = self.seen.get(&identity) {
                    return Ok(Some(Found::Again(first as u32)));
                }
                if side == Side::Outputs {
                    self.seen.insert(identity, next);
                    return Ok(Some(Found::New(values::compare_results([target, golden]))));
                }
            }
            _ => {}
        }
        Ok(values::compare(self.ranks, values, kind, None)?.map(Found::New))
    }
}

fn skipped(why: Skip) -> Found {
    Found::New(Difference::Skipped(why))
}

fn precision_of(tensor: &Tensor) -> Precision {
    match values::complex_part(tensor).unwrap_or(&tensor.layout.dtype) {
        Dtype::I8 => Precision::Int8,
        dtype => Precision::of_float(dtype).unwrap_or_default(),
    }
}

/// By the recorder's words for what stands in its place. Scratch and meta tensors hold nothing to read.
fn is_unread(value: &Value) -> bool {
    let Value::Opaque(what) = value else { return false };
    let is_tensor = what.ends_with(" tensor") && !["uninitialised tensor", "meta tensor"].contains(&&what[..]);
    is_tensor || ["tensor without storage", "too many values", "nested too deeply"].contains(&&what[..])
}

fn is_arbitrary(slot: &Slot, side: Side) -> bool {
    let is_destination = side == Side::Inputs && matches!(slot.name.split('.').nth(1), Some("out" | "output"));
    is_destination || slot.name.split('.').any(|part| CACHE_ADDRESSES.contains(&part))
}

/// Why the run numbered `lacking` has no such slot.
fn absence(ranks: [&Rank; 2], step: u64, calls: [Option<&Call>; 2], side: Side, lacking: usize) -> Skip {
    let lost = match calls[lacking] {
        Some(call) => side == Side::Outputs && (call.outcome.is_none() || call.dropped > 0),
        None => ranks[lacking].is_cut_short(step),
    };
    if lost { Skip::NotRecorded } else { [Skip::GoldenOnly, Skip::TargetOnly][lacking] }
}

fn list_calls(steps: &[Step; 2], partners: &[Option<Partner>]) -> Vec<MeasuredCall> {
    let describe = |indexes: [Option<usize>; 2], call: &Call, parent: Option<usize>, loose: bool| {
        let sides = [0, 1].map(|run| indexes[run].map(|index| &steps[run].calls[index]));
        let outcomes = sides.map(|call| call.and_then(|call| call.outcome.as_ref()));
        let raised = |run: usize| matches!(outcomes[run], Some(Outcome::Raised(_)));
        MeasuredCall {
            kind: call.site.kind,
            name: call.site.name.clone(),
            class: call.site.class.clone(),
            alias: call.site.alias.clone(),
            parent: parent.map(|parent| parent as u32),
            indexes: indexes.map(|index| index.map(|index| index as u32)),
            loose,
            has_hidden_input: call.inputs.iter().any(|slot| matches!(slot.value, Value::Opaque(_))),
            raised_alone: [0, 1].map(|run| raised(run) && outcomes[1 - run] == Some(&Outcome::Returned)),
            is_one_sided: call.site.kind != CallKind::Saved
                && sides.iter().flatten().any(|call| call.inputs.is_empty() != call.outputs.is_empty()),
            raised_in_both: raised(0) && raised(1),
            is_bare: call.site.kind == CallKind::Module
                && sides.iter().flatten().any(|call| call.all_slots().next().is_none()),
            has_hidden_output: call.outputs.iter().any(|slot| matches!(slot.value, Value::Opaque(_)))
                && call.outputs.iter().all(|slot| slot.value.tensor().is_none()),
        }
    };
    let mut calls = Vec::with_capacity(partners.len());
    let mut listed_as = vec![None; steps[1].calls.len()];
    for (index, (call, partner)) in steps[0].calls.iter().zip(partners).enumerate() {
        if let Some(partner) = partner {
            listed_as[partner.call] = Some(index);
        }
        let indexes = [Some(index), partner.map(|partner| partner.call)];
        calls.push(describe(indexes, call, call.parent, partner.is_some_and(|partner| partner.loose)));
    }
    for (index, call) in steps[1].calls.iter().enumerate() {
        if listed_as[index].is_none() {
            listed_as[index] = Some(calls.len());
            calls.push(describe([None, Some(index)], call, call.parent.and_then(|parent| listed_as[parent]), false));
        }
    }
    calls
}
