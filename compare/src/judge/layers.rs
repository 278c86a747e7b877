//! Whether an op that is at fault in one layer is so in the others too.

use rustc_hash::FxHashMap;

use super::statuses::{kernel_of, place_of};
use super::{Status, StepView};

pub struct Layers {
    pub faulty: usize,
    pub all: usize,
}

/// `None` unless it is in most of them.
pub fn layers_at_fault(StepView { measured: step, judged, .. }: StepView<'_>, pair: usize) -> Option<Layers> {
    let kernel = kernel_of(step, pair);
    let mut is_faulty = FxHashMap::<u64, bool>::default();
    for other in (0..step.pairs.len()).filter(|&other| kernel_of(step, other) == kernel) {
        *is_faulty.entry(place_of(step, other)).or_default() |=
            matches!(judged.assessments[other].status, Status::Made(_));
    }
    let layers = Layers { faulty: is_faulty.values().filter(|&&is_faulty| is_faulty).count(), all: is_faulty.len() };
    (layers.faulty > 1 && 2 * layers.faulty > layers.all).then_some(layers)
}
