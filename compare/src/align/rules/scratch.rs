//! What `empty` returns is rubbish, until an operator overwrites it.

use crate::align::Plan;
use crate::base::Run;
use crate::semantics::scratch::Scratch;

pub fn entries(plan: &Plan) -> Vec<usize> {
    let (step, mut scratch, mut found) = (&plan.steps.target, Scratch::default(), Vec::new());
    let mut entries = plan.entries.iter().enumerate().peekable();
    for &(call, side) in &step.timeline {
        scratch.advance(step, call, side);
        while let Some((index, _)) = entries.next_if(|(_, entry)| (entry.call, entry.side) == (call, side)) {
            if plan.slot(index, Run::Target).is_some_and(|slot| scratch.holds(&step.calls[call], slot)) {
                found.push(index);
            }
        }
    }
    found
}
