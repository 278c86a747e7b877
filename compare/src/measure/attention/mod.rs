//! Computes attention again from the target's own q, k and v, with the keys and values of the steps that made them.
//!
//! A softmax can magnify the error of its inputs many times, so no bound from those errors is sharp. But attention has
//! no weights, so a dump of tensors holds all that it takes. The form is learnt from the golden run.

mod fit;
mod kernel;
mod learn;
mod proposals;
mod recomputer;
mod run;
mod search;
mod selection;
mod stored;
mod wiring;

use probe_core::dump::Side;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

pub use fit::Misfit;
pub use recomputer::Recomputer;

use super::metrics::Basis;
use super::step::MeasuredStep;
use super::values::Difference;
use crate::align::{Entry, Plan};
use crate::base::precision::Precision;
use crate::semantics::attention::{self, SiteId, ValueId};
use crate::semantics::roles::Role;

/// The result of attention at one site of one step.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AttentionResult {
    pub pair: usize,
    site: SiteId,
    value: ValueId,
    /// The rows that were computed again, in their order.
    pub rows: Vec<RecomputedRow>,
    /// Why some rows could not be, if so.
    pub obstacle: Option<Obstacle>,
    /// The rows that were left out to save time are no further than this from the golden run's.
    pub left_out: f32,
    pub heads: usize,
    /// What the expected errors are for.
    pub precision: Precision,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct RecomputedRow {
    /// Among the step's tokens.
    pub index: usize,
    pub misfit: Misfit,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Obstacle {
    Summaries,
    /// No form that we know gives the golden run's result, or the target's values could not be wired to it.
    UnknownForm,
    /// The dump lacks keys that the rows have read.
    UnrecordedKeys,
}

/// One for each site whose result was measured. None is computed again yet.
pub(super) fn results(plan: &Plan, step: &MeasuredStep, roles: &[Role]) -> Vec<AttentionResult> {
    let sites = attention::sites(&plan.steps.target, roles);
    let by_place: FxHashMap<(usize, Side, Option<usize>), _> = sites
        .iter()
        .filter_map(|site| site.result().map(|it| ((it.call, it.side, Some(it.slot)), (site.id, it.id))))
        .collect();
    let result = |(pair, entry): (usize, &Entry)| {
        let &(site, value) = by_place.get(&(entry.call, entry.side, entry.indexes.target))?;
        let Difference::Floats(metrics) = step.difference(pair) else { return None };
        let obstacle = Some(if metrics.basis == Basis::Elements { Obstacle::UnknownForm } else { Obstacle::Summaries });
        let precision = Precision::default();
        Some(AttentionResult { pair, site, value, rows: Vec::new(), obstacle, left_out: 0.0, heads: 0, precision })
    };
    plan.entries.iter().enumerate().filter_map(result).collect()
}
