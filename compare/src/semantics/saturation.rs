//! Overflows that do no harm, because all they reach is a function that had levelled off long before.

use probe_core::dump::{Side, Step};
use probe_core::format::record::CallKind;
use probe_core::value::{Slot, Tensor};
use rustc_hash::FxHashMap;

use crate::semantics::operators;

/// The same for a tensor and its reshaped views, also in dumps that have no addresses.
type Fingerprint = (usize, [u64; 2], [u64; 2]);

/// For each tensor of a step that holds infinity, whether all that reads it absorbs that.
pub struct Saturation(FxHashMap<Fingerprint, bool>);

fn fingerprint(tensor: &Tensor) -> Option<Fingerprint> {
    let stats = tensor.stats.filter(|stats| stats.non_finite() > 0)?;
    let counts = [stats.pos_inf, stats.neg_inf];
    Some((tensor.layout.elements(), counts, [stats.min, stats.max].map(f64::to_bits)))
}

fn fingerprints(slots: &[Slot]) -> impl Iterator<Item = Fingerprint> + '_ {
    slots.iter().filter_map(|slot| fingerprint(slot.value.tensor()?))
}

impl Saturation {
    pub fn of(step: &Step) -> Self {
        let mut absorbed = FxHashMap::default();
        for &(index, side) in step.timeline.iter().rev() {
            let call = &step.calls[index];
            let is_harmless = match (call.site.kind, side) {
                (CallKind::Operator, Side::Outputs) => continue,
                (CallKind::Operator, Side::Inputs) => match fingerprints(&call.outputs).next() {
                    Some(_) => fingerprints(&call.outputs).all(|output| absorbed.get(&output) == Some(&true)),
                    None => operators::saturates(call),
                },
                _ => false,
            };
            for tensor in fingerprints(call.slots(side)) {
                *absorbed.entry(tensor).or_insert(true) &= is_harmless;
            }
        }
        Self(absorbed)
    }

    pub fn absorbs(&self, slot: &Slot) -> bool {
        let tensor = slot.value.tensor().filter(|tensor| tensor.stats.is_some_and(|stats| stats.nan == 0));
        tensor.and_then(fingerprint).is_some_and(|tensor| self.0.get(&tensor) == Some(&true))
    }
}
