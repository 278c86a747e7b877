//! Which beam goes on from which is what rows are paired by, and a near-tie may order them otherwise.

use super::entries_where;
use crate::align::Plan;
use crate::semantics::slots;

pub fn entries(plan: &Plan) -> Vec<usize> {
    entries_where(plan, |index| Some(slots::holds_beam_parents(plan.either_call(plan.entries[index].call))))
}
