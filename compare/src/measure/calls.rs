//! What the judge and the report need to know of a step's calls, once the step itself is gone.

use probe_core::dump::{Call, Phase};
use probe_core::format::record::{self, CallKind, Outcome};
use probe_core::value::Name;
use serde::{Deserialize, Serialize};

use crate::align::Plan;
use crate::base::{Both, Run};
use crate::semantics::roles::Role;
use crate::semantics::{gradients, slots};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MeasuredCall {
    pub kind: CallKind,
    pub name: Name,
    pub class: Name,
    pub alias: Name,
    pub(crate) role: Role,
    pub parent: Option<u32>,
    pub phase: Phase,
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

impl MeasuredCall {
    /// `roles` are those of the target's calls.
    pub(super) fn list(plan: &Plan, roles: &[Role]) -> Vec<Self> {
        let mut calls: Vec<Self> = (0..plan.calls.len())
            .map(|index| Self::new(plan, index, roles.get(index).copied().unwrap_or_default()))
            .collect();
        if calls.iter().any(|call| call.phase == Phase::Backward) {
            let kinks = gradients::kinks(&plan.steps.target, roles);
            calls.iter_mut().zip(kinks).for_each(|(call, has_kink)| call.has_kink = has_kink);
        }
        calls
    }

    fn new(plan: &Plan, index: usize, role: Role) -> Self {
        let (paired, call) = (plan.calls[index], plan.either_call(index));
        let records = Both::from_fn(|run| plan.call(index, run));
        let in_any = |test: fn(&Call) -> bool| records.any(|call| call.is_some_and(test));
        let outcomes = records.map(|call| call.and_then(|call| call.outcome.as_ref()));
        let raised = outcomes.map(|outcome| matches!(outcome, Some(Outcome::Raised(_))));
        Self {
            kind: call.site.kind,
            name: call.site.name.clone(),
            class: call.site.class.clone(),
            alias: call.site.alias.clone(),
            role,
            parent: paired.parent.map(|parent| parent as u32),
            phase: call.phase(),
            has_kink: false,
            is_engines_pooler: paired.parent.is_none()
                && paired.indexes.target.is_some_and(|call| slots::is_in_an_engines_pooler(&plan.steps.target, call)),
            is_in: Both::from_fn(|run: Run| paired.only_in.is_none_or(|only| only == run)),
            is_guess: paired.is_guess,
            has_hidden_input: call.inputs.iter().any(slots::is_hidden),
            has_fused_input: in_any(|call| call.inputs.iter().any(slots::is_fused_away)),
            has_fused_output: in_any(|call| call.outputs.iter().any(slots::is_fused_away)),
            has_hidden_output: call.outputs.iter().any(slots::is_hidden)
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

    /// Our name for it, whatever another tool calls it.
    pub fn path(&self) -> &Name {
        if self.name.is_empty() { &self.class } else { &self.name }
    }

    pub fn label(&self) -> &Name {
        record::label(&self.alias, &self.name, &self.class)
    }
}
