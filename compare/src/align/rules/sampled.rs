//! Where the runs fork, or one follows the other, the sampled tokens differ. Those are judged by the logits,
//! and so is the order of the likeliest tokens in any run.

use probe_core::dump::Side;
use probe_core::format::record::CallKind;

use super::entries_where;
use crate::align::Plan;
use crate::base::Run;
use crate::semantics::sampling;

pub fn entries(plan: &Plan) -> Vec<usize> {
    if !plan.tokens.choose_apart {
        return entries_where(plan, |index| plan.slot(index, Run::Target).map(sampling::is_ranking));
    }
    let graph = &plan.graphs.target;
    let after_layers = (0..graph.ops.len()).rfind(|&op| graph.block_of(op).is_some()).map_or(0, |last| last + 1);
    entries_where(plan, |index| {
        let entry = &plan.entries[index];
        let is_made =
            entry.side == Side::Outputs || plan.call(entry.call, Run::Target)?.site.kind == CallKind::Operator;
        Some(entry.call >= after_layers && is_made && !plan.tensor(index, Run::Target)?.layout.dtype.is_float())
    })
}
