//! The places of tokens in a cache, and buffers on their way in to be filled, are the allocator's affair.

use super::entries_where;
use crate::align::Plan;
use crate::base::Run;
use crate::semantics::slots;

pub fn entries(plan: &Plan) -> Vec<usize> {
    entries_where(plan, |index| {
        let (entry, slot) = (&plan.entries[index], plan.slot(index, Run::Target)?);
        let is_destination = slots::is_destination(plan.call(entry.call, Run::Target)?, entry.side, slot);
        Some(slot.value.tensor().is_some() && (is_destination || slots::is_cache_address(slot)))
    })
}
