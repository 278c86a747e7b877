//! Some versions of msprobe record a module's input after it has run, so one that works in place shows its result twice.

use probe_core::dump::Side;

use super::entries_where;
use crate::align::Plan;
use crate::base::{Both, Run};
use crate::semantics::paths::fingerprint;
use crate::semantics::slots;

pub fn entries(plan: &Plan) -> Vec<usize> {
    entries_where(plan, |index| {
        let entry = &plan.entries[index];
        let calls = Both::from_fn(|run| plan.call(entry.call, run)).complete()?;
        let may_be_late = calls.map(slots::may_have_late_inputs);
        if entry.side != Side::Inputs || !may_be_late.any(|may_be_late| may_be_late) {
            return None;
        }
        let is_the_result = Both::from_fn(|run| {
            let result = calls[run].outputs.first()?.value.tensor()?;
            Some(fingerprint(plan.tensor(index, run)?)? == fingerprint(result)?)
        });
        let is_the_result = is_the_result.complete()?;
        Some(Run::BOTH.into_iter().any(|run| may_be_late[run] && is_the_result[run] && !is_the_result[run.other()]))
    })
}
