//! Measures one step of one rank. The result needs no dump to be judged.

use std::ops::Range;

use probe_core::dump::{Phase, Side};
use probe_core::error::Result;
use probe_core::format::record::CallKind;
use probe_core::value::{Name, Tensor, Value};
use rayon::prelude::*;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::attention::{self, AttentionResult};
use super::blends::{self, Blend};
use super::choices::Choices;
use super::impact::{self, StepImpact};
use super::metrics::Metrics;
use super::residuals::{self, Residual};
use super::values::{self, Difference};
use super::{Derivation, MeasuredCall, adapters, buffers, derivation, parts, thinned, unused_noise};
use crate::align::{Counterpart, Plan, Skip};
use crate::base::place::Place;
use crate::base::precision::Precision;
use crate::base::{Both, Run};
use crate::semantics::callee::{Key, Purpose};
use crate::semantics::fused::FusedProduct;
use crate::semantics::kinds::Kind;
use crate::semantics::roles::Role;

/// One entry of a plan, measured.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pair {
    pub call: u32,
    pub is_output: bool,
    pub is_tensor: bool,
    pub is_float: bool,
    pub kind: Kind,
    /// It is the gradient of a parameter with this many dimensions.
    pub(crate) gradient_of: Option<u8>,
    /// The tensors have one type and no padding, and their checksums differ.
    pub(crate) has_other_hash: bool,
    /// It is an input without a counterpart, which its call hands on to a child.
    pub(crate) is_handed_on: bool,
    /// The target's name for it, if the target has it.
    pub slot: Name,
    /// The module whose code made the golden value.
    pub(crate) golden_maker: Option<Name>,
    /// Of each run's dtype.
    pub precisions: Both<Option<Precision>>,
    /// In this run only a summary was kept, where the elements were asked for.
    pub is_reduced: Both<bool>,
    pub found: Found,
    pub(crate) derivation: Derivation,
    /// For a sum that has rows which are far off.
    pub(crate) residual: Option<Residual>,
    /// For a value of a denoising loop that is a weighted sum.
    pub(crate) blend: Option<Box<Blend>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Found {
    New(Difference),
    /// Both runs hold the very bytes of this earlier pair.
    Again(u32),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MeasuredStep {
    pub step: u64,
    pub rank: u32,
    /// These two are in the plan's order.
    pub calls: Vec<MeasuredCall>,
    pub pairs: Vec<Pair>,
    pub gaps: Both<u64>,
    /// The gaps that still hold a summary.
    pub reduced: Both<u64>,
    pub padding_left_out: bool,
    pub(crate) impact: Option<StepImpact>,
    /// Each of the target's requests that has rows in the step, and which of the step's tokens those are.
    pub(crate) requests: Vec<(u32, Range<usize>)>,
    /// How many rows of tokens the step has, with its padding. It is 0 if the dumps do not say.
    pub(crate) tokens: usize,
    /// In the order of their pairs.
    pub(crate) attention: Vec<AttentionResult>,
}

impl Pair {
    /// The coarser of the two dtypes.
    pub fn precision(&self) -> Precision {
        self.precisions.target.max(self.precisions.golden).unwrap_or(Precision::Fp32)
    }

    pub fn dtypes_differ(&self) -> bool {
        self.precisions.complete().is_some_and(|precisions| !precisions.are_equal())
    }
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

    /// The call whose code made a value. An input is the work of the parent, or of nothing that was recorded.
    pub fn owner_of(&self, pair: usize) -> Option<u32> {
        let mut call = self.pairs[pair].call;
        if self.pairs[pair].is_output {
            return Some(call);
        }
        // What the first operator of a bare module is handed was made before that module was called.
        while let Some(parent) = self.calls[call as usize].parent
            && parent + 1 == call
            && self.calls[parent as usize].is_bare
        {
            call = parent;
        }
        self.calls[call as usize].parent
    }

    /// With the module whose code made the value.
    pub(crate) fn place_of(&self, pair: usize) -> Place {
        let (own, call) = (&self.pairs[pair], self.call_of(pair));
        let module = self.module_of(self.owner_of(pair).unwrap_or(own.call)).map(|module| module.name.clone());
        let (op, slot) = (call.label().clone(), Some(own.slot.clone()));
        let golden_module = own.golden_maker.clone();
        Place { step: self.step, rank: self.rank, module, golden_module, op, slot, phase: call.phase }
    }

    /// The same for the same value of the same op in every step.
    pub(crate) fn place_key(&self, pair: usize) -> Key {
        self.call_of(pair).place.with(&self.pairs[pair].slot)
    }

    /// The same in every layer too.
    pub(crate) fn kernel_key(&self, pair: usize) -> Key {
        self.call_of(pair).kernel.with(&self.pairs[pair].slot)
    }

    /// What the code of `maker` did to make a value. One module's code may compute attention and much else.
    pub(crate) fn role_of(&self, maker: Option<u32>, pair: usize) -> Role {
        match maker.map_or(Role::Unknown, |maker| self.calls[maker as usize].role) {
            Role::Unknown if !self.pairs[pair].is_output && self.attention_at(pair).is_some() => Role::Attention,
            role => role,
        }
    }

    /// Whether it is the prediction that a scheduler is handed.
    pub(crate) fn is_prediction(&self, pair: usize) -> bool {
        let is_first = pair == 0 || self.pairs[pair - 1].call != self.pairs[pair].call;
        self.call_of(pair).purpose == Purpose::Scheduler && !self.pairs[pair].is_output && is_first
    }

    /// Whether it is a step of a denoising loop.
    pub(crate) fn denoises(&self) -> bool {
        self.pairs.iter().any(|pair| pair.kind == Kind::Timestep)
            || self.calls.iter().any(|call| call.purpose == Purpose::Scheduler)
    }

    pub(crate) fn attention_at(&self, pair: usize) -> Option<&AttentionResult> {
        self.attention.binary_search_by_key(&pair, |result| result.pair).ok().map(|index| &self.attention[index])
    }

    /// The results of attention that are not the same in both runs, and so need to be checked.
    pub(crate) fn differing_attention(&self) -> impl Iterator<Item = &AttentionResult> {
        self.attention.iter().filter(|result| !self.difference(result.pair).is_identical())
    }

    /// Each request with its own of `rows`, which are in the order of their tokens.
    pub(crate) fn by_request<'a, T>(
        &'a self,
        rows: &'a [T],
        token_of: fn(&T) -> usize,
    ) -> impl Iterator<Item = (u32, &'a [T])> {
        let from = move |token: usize| rows.partition_point(|row| token_of(row) < token);
        self.requests.iter().map(move |(request, tokens)| (*request, &rows[from(tokens.start)..from(tokens.end)]))
    }

    pub(crate) fn has_a_row_for_each_token(&self, metrics: &Metrics) -> bool {
        metrics.by_row.is_by_token && metrics.by_row.errors.len() == self.tokens
    }

    /// The inputs of one call, or its outputs.
    pub(crate) fn groups(&self) -> impl Iterator<Item = Range<usize>> + '_ {
        let groups = self.pairs.chunk_by(|a, b| (a.call, a.is_output) == (b.call, b.is_output));
        groups.scan(0, |end, group| {
            *end += group.len();
            Some(*end - group.len()..*end)
        })
    }

    /// The errors of single rows take most of a step's memory, and only the judge reads them.
    pub(crate) fn forget_rows(&mut self) {
        for pair in &mut self.pairs {
            if let Found::New(Difference::Floats(metrics) | Difference::Integers(metrics)) = &mut pair.found {
                metrics.by_row.forget();
                metrics.parts.iter_mut().for_each(|(_, part)| part.by_row.forget());
            }
        }
        self.attention.iter_mut().for_each(|result| result.rows = Vec::new());
    }
}

pub(crate) fn measure(plan: &Plan) -> Result<MeasuredStep> {
    let mut originals = originals(plan);
    let choices = Choices::find(plan, &originals)?;
    for (entry, original) in originals.iter_mut().enumerate() {
        if choices.is_rerouted(entry) || choices.is_rerouted(*original) {
            *original = entry;
        }
    }
    let fused = parts::fused_results(plan, &originals);
    let find = |(entry, &original): (usize, &usize)| {
        if original == entry {
            difference(plan, entry, &choices, fused.get(&entry)).map(Found::New)
        } else {
            Ok(Found::Again(original as u32))
        }
    };
    let found = originals.par_iter().enumerate().map(find).collect::<Vec<_>>();
    let pairs = found.into_iter().enumerate().map(|(entry, found)| Ok(pair(plan, entry, found?)));
    let mut step = MeasuredStep {
        step: plan.steps().target.number,
        rank: plan.ranks.target.number(),
        calls: MeasuredCall::list(plan),
        pairs: pairs.collect::<Result<_>>()?,
        gaps: plan.steps().map(|step| step.gaps()),
        reduced: plan.steps().map(|step| step.reduced().count() as u64),
        padding_left_out: !plan.paddings.is_empty(),
        impact: None,
        requests: plan.tokens.by_request(),
        tokens: plan.tokens.count(),
        attention: Vec::new(),
    };
    buffers::leave_out(plan, &mut step);
    unused_noise::leave_out(&mut step);
    step.attention = attention::results(plan, &step)?;
    step.impact = impact::measure(plan, &step)?;
    derivation::trace(plan, &mut step);
    residuals::measure(plan, &mut step)?;
    blends::measure(plan, &mut step)?;
    Ok(step)
}

/// For each entry, the first that holds the same in both runs.
fn originals(plan: &Plan) -> Vec<usize> {
    let mut tensors = FxHashMap::default();
    let mut numbers = FxHashMap::default();
    let original = |entry: usize| {
        if !matches!(plan.entries[entry].counterpart, Counterpart::Recorded | Counterpart::Gathered(_)) {
            return entry;
        }
        if let Some(identity) = plan.identity(entry) {
            return *tensors.entry(identity).or_insert(entry);
        }
        // A float that a call has returned keeps its rounding when it is handed on.
        let bits = differing_floats(plan, entry).map(|floats| floats.map(f64::to_bits));
        match (bits, plan.entries[entry].side) {
            (Some(bits), Side::Outputs) => *numbers.entry(bits).or_insert(entry),
            (Some(bits), Side::Inputs) => numbers.get(&bits).copied().unwrap_or(entry),
            (None, _) => entry,
        }
    };
    (0..plan.entries.len()).map(original).collect()
}

fn differing_floats(plan: &Plan, entry: usize) -> Option<Both<f64>> {
    let float = |run| if let Value::Float(number) = plan.slot(entry, run)?.value { Some(number) } else { None };
    Both::from_fn(float).complete().filter(|floats| !floats.are_equal())
}

fn difference(plan: &Plan, index: usize, choices: &Choices, fused: Option<&FusedProduct>) -> Result<Difference> {
    let entry = &plan.entries[index];
    match entry.counterpart {
        _ if choices.is_rerouted(index) => return Ok(Difference::Skipped(Skip::Rerouted)),
        Counterpart::None(why) => return Ok(Difference::Skipped(why)),
        Counterpart::Absent => return Ok(Difference::Shape),
        Counterpart::Recorded | Counterpart::Gathered(_) => {}
    }
    if let Some(mut views) = plan.views_by_row(index)? {
        let node = plan.node(index, Run::Target).filter(|_| !views.is_by_pixel);
        let axis = node.and_then(|node| plan.graphs.target.token_axis(node));
        choices.put_in_the_targets_order(index, &mut views)?;
        let mut difference = values::compare_tensors(&views, axis)?;
        if let Difference::Floats(metrics) | Difference::Integers(metrics) = &mut difference {
            metrics.choice = choices.of(index).cloned().map(Box::new);
        }
        let (op, kind) = (plan.either_op(entry.call), plan.kind(index, Run::Target));
        // A model may return its token, and not its logits.
        let may_be_chosen_tokens =
            op.kind == CallKind::Saved || (op.is_module() && entry.side == Side::Outputs && op.block.is_none());
        match &mut difference {
            Difference::Floats(metrics) if kind == Some(Kind::ParameterGradient) => metrics.take_as_one_row(),
            Difference::Floats(metrics) if op.phase == Phase::Backward => {
                metrics.by_row.measure_against_the_usual_row()
            }
            Difference::Floats(metrics) if !metrics.is_identical() && !views.is_by_pixel => {
                let sections = fused.map(|product| parts::sections(&views, product)).transpose()?.flatten();
                parts::measure(metrics, &views, sections.as_ref(), axis)?;
                if let Some(against_base) = plan.views_against_base_layer(index)? {
                    adapters::measure(metrics, views, against_base, sections.as_ref(), axis)?;
                }
            }
            Difference::Integers(metrics) if may_be_chosen_tokens => {
                metrics.replacements = values::replacements(&views)?;
            }
            _ => {}
        }
        if let Difference::Floats(metrics) = &mut difference {
            thinned::measure(plan, index, axis, metrics)?;
        }
        return Ok(difference);
    }
    Ok(match (differing_floats(plan, index), Both::from_fn(|run| plan.slot(index, run)).complete()) {
        (Some(floats), _) if entry.side == Side::Outputs => values::compare_results(floats)?,
        (_, Some(slots)) => {
            values::compare_scalars(slots.map(|slot| &slot.value), plan.either_call(entry.call).site.kind)
        }
        (_, None) => Difference::Skipped(Skip::NotRecorded),
    })
}

fn pair(plan: &Plan, index: usize, found: Found) -> Pair {
    let entry = &plan.entries[index];
    let values = Both::from_fn(|run| plan.value(index, run));
    let tensors = values.as_ref().map(|value| value.as_ref().and_then(|value| value.tensor()));
    let is_read = Both::from_fn(|run| plan.tensor(index, run).is_some_and(|tensor| !tensor.is_layout_only()));
    let kind = plan.kind(index, Run::Target).unwrap_or(Kind::Activation);
    let worst_channel = match &found {
        Found::New(Difference::Floats(metrics)) => metrics.worst_channel as usize,
        _ => 0,
    };
    Pair {
        call: entry.call as u32,
        is_output: entry.side == Side::Outputs,
        is_tensor: is_read.any(|is_read| is_read) || matches!(entry.counterpart, Counterpart::None(Skip::Unread)),
        is_float: is_read.target && tensors.target.is_some_and(|tensor| tensor.layout.dtype.is_float()),
        kind,
        gradient_of: tensors.target.filter(|_| kind == Kind::ParameterGradient).map(|it| it.layout.shape.len() as u8),
        has_other_hash: plan.paddings.is_empty()
            && tensors.complete().is_some_and(|both| {
                both.map(|it| &it.layout.dtype).are_equal()
                    && both.map(|it| it.hash).complete().is_some_and(|it| !it.are_equal())
            }),
        is_handed_on: matches!(found, Found::New(Difference::Skipped(Skip::Unaligned | Skip::Unsplittable)))
            && plan.node(index, Run::Target).is_some_and(|node| plan.graphs.target.is_handed_on(node)),
        slot: entry.slot.clone(),
        golden_maker: plan.golden_maker(index, worst_channel),
        precisions: tensors.map(|tensor| tensor.and_then(values::precision_of)),
        is_reduced: tensors.map(|tensor| tensor.is_some_and(Tensor::is_reduced)),
        found,
        derivation: Derivation::Unknown,
        residual: None,
        blend: None,
    }
}
