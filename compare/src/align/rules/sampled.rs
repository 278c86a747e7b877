//! Where the runs fork, or one follows the other, the sampled tokens differ. Those are judged by the logits.

use probe_core::dump::Side;
use probe_core::format::record::CallKind;

use super::entries_where;
use crate::align::Plan;
use crate::base::Run;
use crate::semantics::paths;

pub fn entries(plan: &Plan) -> Vec<usize> {
    if !plan.tokens.choose_apart {
        return Vec::new();
    }
    let step = &plan.steps.target;
    let is_in_a_layer = |call: usize| step.module_of(call).and_then(|module| paths::layer_of(module)).is_some();
    let after_layers = step.calls.len() - (0..step.calls.len()).rev().take_while(|&call| !is_in_a_layer(call)).count();
    entries_where(plan, |index| {
        let entry = &plan.entries[index];
        let is_made =
            entry.side == Side::Outputs || plan.call(entry.call, Run::Target)?.site.kind == CallKind::Operator;
        Some(entry.call >= after_layers && is_made && !plan.tensor(index, Run::Target)?.layout.dtype.is_float())
    })
}
