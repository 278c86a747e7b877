//! Neither recorder could read the tensor, so it must not pass for one that agrees.

use super::entries_where;
use crate::align::Plan;
use crate::base::Both;
use crate::semantics::slots;

pub fn entries(plan: &Plan) -> Vec<usize> {
    entries_where(plan, |index| {
        Some(Both::from_fn(|run| plan.slot(index, run)).complete()?.all(|slot| slots::is_unread(&slot.value)))
    })
}
