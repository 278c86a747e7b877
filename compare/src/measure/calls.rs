//! What the judge and the report need to know of a step's calls, once the step itself is gone.

use std::ops::Deref;
use std::sync::Arc;

use probe_core::dump::{Call, Phase, Side};
use probe_core::format::record::{self, CallKind, Outcome};
use probe_core::value::Name;
use serde::{Deserialize, Serialize};

use crate::align::Plan;
use crate::base::{Both, Run};
use crate::semantics::callee::{Callee, Key};
use crate::semantics::kinds::Kind;
use crate::semantics::roles::Role;
use crate::semantics::{gradients, slots};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MeasuredCall {
    callee: Arc<Callee>,
    /// Its `name` is that by which the caller knows it, and this is the one in the dump.
    pub recorded_name: Name,
    pub alias: Name,
    pub parent: Option<u32>,
    /// These four are its op's.
    pub phase: Phase,
    pub(crate) role: Role,
    pub(crate) place: Key,
    pub(crate) kernel: Key,
    /// Its own code cuts values off at zero, so its gradient may jump.
    pub(crate) has_kink: bool,
    /// It hands on what the engine saves after it, and that is the result.
    pub(crate) is_engines_pooler: bool,
    /// Whether each run does this work.
    pub is_in: Both<bool>,
    /// It was paired on a guess.
    pub is_guess: bool,
    /// It was handed something that could not be looked into, such as a cache.
    pub has_hidden_input: bool,
    /// It returned an object that could not be looked into, and no tensor.
    pub has_hidden_output: bool,
    /// In one of the runs, a fused kernel has swallowed such a value.
    pub(crate) has_fused_input: bool,
    pub(crate) has_fused_output: bool,
    /// Its inputs were not recorded, or its outputs were not.
    pub is_one_sided: bool,
    /// A module that is there only to give its operators their place.
    pub is_bare: bool,
    /// It raised in this run, and returned in the other.
    pub raised_alone: Both<bool>,
    pub raised_in_both: bool,
}

impl Deref for MeasuredCall {
    type Target = Callee;

    fn deref(&self) -> &Callee {
        &self.callee
    }
}

impl MeasuredCall {
    pub(super) fn list(plan: &Plan) -> Vec<Self> {
        let mut calls: Vec<Self> = (0..plan.calls.len()).map(|index| Self::new(plan, index)).collect();
        if calls.iter().any(|call| call.phase == Phase::Backward) {
            let kinks = gradients::kinks(&plan.graphs.target);
            calls.iter_mut().zip(kinks).for_each(|(call, has_kink)| call.has_kink = has_kink);
        }
        calls
    }

    fn new(plan: &Plan, index: usize) -> Self {
        let (paired, call, op) = (plan.calls[index], plan.either_call(index), plan.either_op(index));
        let has = |run: Run, side: Side, test: fn(Kind) -> bool| {
            paired.indexes[run].is_some_and(|op| plan.graphs[run].kinds(op, side).any(test))
        };
        let own_run = if paired.indexes.target.is_some() { Run::Target } else { Run::Golden };
        let is_fused = |side: Side| Run::BOTH.into_iter().any(|run| has(run, side, |kind| kind == Kind::FusedAway));
        let records = Both::from_fn(|run| plan.call(index, run));
        let in_any = |test: fn(&Call) -> bool| records.any(|call| call.is_some_and(test));
        let outcomes = records.map(|call| call.and_then(|call| call.outcome.as_ref()));
        let raised = outcomes.map(|outcome| matches!(outcome, Some(Outcome::Raised(_))));
        let name = paired.indexes[own_run].map(|op| plan.graphs[own_run].name_as_called(op));
        Self {
            callee: name
                .filter(|name| *name != op.name)
                .map_or_else(|| op.callee.clone(), |name| Arc::new(op.renamed(name))),
            recorded_name: op.name.clone(),
            alias: call.site.alias.clone(),
            parent: paired.parent.map(|parent| parent as u32),
            phase: op.phase,
            role: if own_run == Run::Target { op.role } else { Role::Unknown },
            place: op.place,
            kernel: op.kernel,
            has_kink: false,
            is_engines_pooler: paired.parent.is_none()
                && paired.indexes.target.is_some_and(|call| slots::is_in_an_engines_pooler(plan.steps().target, call)),
            is_in: Both::from_fn(|run: Run| paired.only_in.is_none_or(|only| only == run)),
            is_guess: paired.is_guess,
            has_hidden_input: has(own_run, Side::Inputs, Kind::is_hidden),
            has_fused_input: is_fused(Side::Inputs),
            has_fused_output: is_fused(Side::Outputs),
            has_hidden_output: has(own_run, Side::Outputs, Kind::is_hidden)
                && call.outputs.iter().all(|slot| slot.value.tensor().is_none()),
            is_one_sided: call.site.kind != CallKind::Saved
                && in_any(|call| call.inputs.is_empty() != call.outputs.is_empty()),
            is_bare: call.site.kind == CallKind::Module && in_any(|call| call.all_slots().next().is_none()),
            raised_alone: Both::from_fn(|run| raised[run] && outcomes[run.other()] == Some(&Outcome::Returned)),
            raised_in_both: raised.all(|raised| raised),
        }
    }

    pub fn is_paired(&self) -> bool {
        self.is_in.all(|is_in| is_in)
    }

    pub fn label(&self) -> &Name {
        record::label(&self.alias, &self.name, &self.class)
    }
}
