//! Computes attention again from the target's own q, k and v, with the keys and values of the steps that made them.
//!
//! A softmax can magnify the error of its inputs many times, so no bound from those errors is sharp. But attention has
//! no weights, so a dump of tensors holds all that it takes. The form is learnt from the golden run.

mod fit;
mod foreign;
mod kernel;
mod lanes;
mod learn;
mod noise;
mod overwrites;
mod proposals;
mod recomputer;
mod run;
mod search;
mod selection;
mod sketched;
mod stored;
mod wiring;
mod within_step;

use probe_core::error::Result;
use rayon::prelude::*;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

pub use fit::Misfit;
pub use foreign::ForeignKeys;
pub use recomputer::{Recomputer, Sites};

use super::metrics::Basis;
use super::step::MeasuredStep;
use super::values::Difference;
use crate::align::Plan;
use crate::base::Run;
use crate::base::precision::Precision;
use crate::semantics::attention::{Purpose, Site, SiteValue};
use crate::semantics::callee::Key;

/// The result of attention at one site of one step.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AttentionResult {
    pub pair: usize,
    site: Key,
    value: Key,
    /// Some value that may be q, k or v was not compared, so a fault in what made it would only show here.
    pub has_unseen_operands: bool,
    /// The rows that were computed again, in their order.
    pub rows: Vec<RecomputedRow>,
    /// Why some rows could not be, if so.
    pub obstacle: Option<Obstacle>,
    /// The rows that were left out to save time are no further than this from the golden run's.
    pub left_out: f32,
    pub sketched: SketchedAttention,
    pub heads: usize,
    /// What the expected errors are for.
    pub precision: Precision,
    /// Its rows are no tokens, but pixels or frames.
    pub is_within_step: bool,
}

/// What became of the rows of a long prompt that were only sketched.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SketchedAttention {
    /// Those that were computed again.
    pub rows: Vec<RecomputedRow>,
    /// These two are the largest distance from the golden run's: of the rows that were left out to save time, and of
    /// those that could not be computed again.
    pub left_out: f32,
    pub unchecked: f32,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct RecomputedRow {
    /// Among the step's tokens.
    pub index: usize,
    pub misfit: Misfit,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Obstacle {
    Summaries,
    /// No form that we know gives the golden run's result, or the target's values could not be wired to it.
    UnknownForm,
    /// The dump lacks keys that the rows have read.
    UnrecordedKeys,
    /// The model takes no token ids, so nothing says which rows are whose keys.
    UnknownTokens,
    /// Its keys or values may be among those of which a run kept only some rows.
    SomeRows,
    SketchedRow,
}

impl Obstacle {
    /// A clause on attention.
    pub fn reason(self) -> &'static str {
        match self {
            Self::Summaries => "a run kept only summaries",
            Self::SomeRows => "its form is not known, or a run kept only some rows of its keys",
            Self::SketchedRow => "that row of a long prompt was only sketched",
            Self::UnknownForm => "its form is not one that probe knows",
            Self::UnrecordedKeys => "it read keys that were not recorded",
            Self::UnknownTokens => "the dumps do not say which token each row is",
        }
    }
}

/// One for each site whose result was measured. Those whose rows are tokens are computed again later, in the order of the steps.
pub(super) fn results(plan: &Plan, step: &MeasuredStep) -> Result<Vec<AttentionResult>> {
    let sites = plan.graphs.target.attention();
    if sites.is_empty() {
        return Ok(Vec::new());
    }
    let with_node = |pair: usize| Some((plan.node(pair, Run::Target)?, pair));
    let pairs: FxHashMap<usize, usize> = (0..plan.entries.len()).filter_map(with_node).collect();
    let pair_of = |value: &SiteValue| pairs.get(&value.node).copied();
    let is_unseen = |value: &SiteValue| {
        let is_skipped = |pair: usize| matches!(step.difference(pair), Difference::Skipped(_));
        value.purpose == Purpose::Operand && pair_of(value).is_none_or(is_skipped)
    };
    let result = |site: &Site| {
        let value = site.result()?;
        let pair = pair_of(value)?;
        let Difference::Floats(metrics) = step.difference(pair) else { return None };
        Some(AttentionResult {
            pair,
            site: site.id,
            value: value.id,
            has_unseen_operands: site.values.iter().any(is_unseen),
            rows: Vec::new(),
            obstacle: Some(if metrics.basis == Basis::Elements { Obstacle::UnknownForm } else { Obstacle::Summaries }),
            left_out: 0.0,
            sketched: SketchedAttention::default(),
            heads: 0,
            precision: Precision::default(),
            is_within_step: false,
        })
    };
    let recomputed = |(site, mut result): (&Site, AttentionResult)| {
        let metrics =
            step.difference(result.pair).metrics().filter(|it| it.basis == Basis::Elements && !it.is_identical());
        if let Some(metrics) = metrics.filter(|metrics| !step.has_a_row_for_each_token(metrics)) {
            let operands = site.values.iter().filter(|value| value.purpose == Purpose::Operand).filter_map(pair_of);
            within_step::recompute(plan, &operands.collect::<Vec<_>>(), metrics, &mut result)?;
        }
        Ok(result)
    };
    let found = sites.par_iter().filter_map(|site| Some((site, result(site)?)));
    let mut results = found.map(recomputed).collect::<Result<Vec<_>>>()?;
    results.sort_by_key(|result| result.pair);
    Ok(results)
}
