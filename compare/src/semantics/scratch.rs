//! Memory that holds rubbish by right: what `empty` returns, until something overwrites all of it.

use probe_core::dump::{Call, Side, Step};
use probe_core::format::record::CallKind;
use probe_core::value::{Layout, Slot};
use rustc_hash::FxHashMap;

use crate::semantics::operators;

/// Follows one step's timeline.
#[derive(Default)]
pub struct Scratch {
    /// The bytes of each such storage.
    storages: FxHashMap<u64, usize>,
}

fn layouts(slots: &[Slot]) -> impl Iterator<Item = &Layout> {
    slots.iter().filter_map(|slot| Some(&slot.value.tensor()?.layout))
}

impl Scratch {
    /// Call this at each point of the timeline, before asking about its slots.
    pub fn advance(&mut self, step: &Step, call: usize, side: Side) {
        let call = &step.calls[call];
        if side == Side::Inputs || call.site.kind != CallKind::Operator {
            return;
        }
        for output in layouts(&call.outputs).filter(|output| output.storage != 0) {
            if operators::is_uninitialised(call) {
                self.storages.insert(output.storage, output.bytes());
            } else if self.storages.get(&output.storage).is_some_and(|&bytes| is_cleared(call, output, bytes)) {
                self.storages.remove(&output.storage);
            }
        }
    }

    /// A module's values never count as scratch: what it hands on is taken to be finished.
    pub fn holds(&self, call: &Call, slot: &Slot) -> bool {
        let is_scratch = slot.value.tensor().is_some_and(|tensor| self.storages.contains_key(&tensor.layout.storage));
        is_scratch && call.site.kind == CallKind::Operator
    }
}

/// Either the op wrote all of it, or the allocator has given the address to a new result.
fn is_cleared(call: &Call, output: &Layout, bytes: usize) -> bool {
    let is_fresh = layouts(&call.inputs).all(|input| input.storage != output.storage);
    is_fresh || (operators::overwrites(call) && output.bytes() >= bytes)
}
