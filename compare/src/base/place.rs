//! Where in a dump something is. Every report names places this way.

use std::fmt;

use probe_core::dump::{Phase, Rank, Step};
use probe_core::format::record::CallKind;
use probe_core::value::Name;
use serde::Serialize;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Place {
    pub step: u64,
    pub rank: u32,
    /// The module whose code is meant; the root's path is empty.
    pub module: Option<Name>,
    /// The golden run's module for that code, where two runs are compared and it has one.
    pub golden_module: Option<Name>,
    /// The call that holds the slot.
    pub op: Name,
    pub slot: Option<Name>,
    pub phase: Phase,
}

impl Place {
    /// "step 3", "step 3, rank 1" where there are several ranks, or "step 3, in the backward pass".
    pub fn when(&self, has_ranks: bool) -> String {
        let rank = if has_ranks { format!(", rank {}", self.rank) } else { String::new() };
        let phase = if self.phase == Phase::Backward { ", in the backward pass" } else { "" };
        format!("step {}{rank}{phase}", self.step)
    }

    /// The module whose code is meant, or else the call.
    pub fn name(&self) -> &Name {
        self.module.as_ref().filter(|module| !module.is_empty()).unwrap_or(&self.op)
    }

    /// An engine's sampler, which need not be a call of the dump.
    pub(crate) fn of_sampler(step: u64, rank: u32) -> Self {
        Self::outside_the_model(step, rank, "sampler")
    }

    pub(crate) fn outside_the_model(step: u64, rank: u32, what: &str) -> Self {
        Self { step, rank, module: None, golden_module: None, op: what.into(), slot: None, phase: Phase::Forward }
    }
}

/// A place, with what a sentence needs to say about it.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Spot {
    #[serde(flatten)]
    pub place: Place,
    #[serde(skip)]
    pub kind: CallKind,
    /// Its index in the step, unless the dump lacks the call.
    #[serde(skip)]
    pub call: Option<usize>,
    /// The user's file and line; empty if unknown.
    pub source: Name,
}

impl Spot {
    pub fn new(rank: &Rank, step: &Step, call: usize, slot: Option<&Name>) -> Self {
        let site = &step.calls[call].site;
        let (module, op, slot) = (step.module_of(call).cloned(), site.label().clone(), slot.cloned());
        let place = Place {
            step: step.number,
            rank: rank.number(),
            module,
            golden_module: None,
            op,
            slot,
            phase: step.calls[call].phase(),
        };
        Self { place, kind: site.kind, call: Some(call), source: site.source.clone() }
    }

    /// Blames the code around the call, which made what the call was handed.
    pub fn around(mut self, step: &Step, call: usize) -> Self {
        if let Some(module) = step.calls[call].parent.and_then(|parent| step.module_of(parent)) {
            self.place.module = Some(module.clone());
        }
        self
    }

    pub fn when(&self, has_ranks: bool) -> String {
        self.place.when(has_ranks)
    }
}

impl fmt::Display for Spot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Place { module, op, .. } = &self.place;
        match (self.kind, module.as_ref().filter(|module| !module.is_empty() && *module != op)) {
            (CallKind::Saved, _) => write!(f, "the saved value {op}"),
            (CallKind::Operator, Some(module)) => write!(f, "{op} in {module}"),
            _ => write!(f, "{op}"),
        }
    }
}
