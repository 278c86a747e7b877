//! A program that has imported diffusers may draw numbers that no model reads, as for a scratch buffer or a warm-up.

use super::step::{Found, MeasuredStep};
use super::values::Difference;
use crate::align::Skip;
use crate::base::tuning::USED_NOISE;
use crate::semantics::callee::Purpose;

/// Leaves out noise that is far off, unless its step denoises or has another value that is far off too.
pub(super) fn leave_out(step: &mut MeasuredStep) {
    if step.calls.iter().all(|call| call.purpose != Purpose::Noise) || step.denoises() {
        return;
    }
    let (noise, others): (Vec<usize>, Vec<usize>) =
        (0..step.pairs.len()).partition(|&pair| step.call_of(step.original(pair)).purpose == Purpose::Noise);
    let is_far_off = |&pair: &usize| step.difference(pair).metrics().is_some_and(|it| it.signals.error > USED_NOISE);
    if !others.iter().any(is_far_off) {
        for pair in noise.into_iter().filter(is_far_off).collect::<Vec<_>>() {
            step.pairs[pair].found = Found::New(Difference::Skipped(Skip::Arbitrary));
        }
    }
}
