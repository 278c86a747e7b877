//! Buffers whose contents change between the call that made them and the call that reads them.

use probe_core::dump::{Call, Rank, Side, Step};
use probe_core::format::record::CallKind;
use probe_core::value::Layout;
use rustc_hash::FxHashMap;

use super::{Finding, Kind, Observations};
use crate::base::place::Spot;
use crate::semantics::operators;
use crate::semantics::scratch::Scratch;

struct Product<'a> {
    call: usize,
    layout: &'a Layout,
    hash: u64,
}

pub(super) fn examine(rank: &Rank, step: &Step, seen: &mut Observations) {
    let has_operators = step.calls.iter().any(|call| call.site.kind == CallKind::Operator);
    let (mut latest, mut scratch) = (FxHashMap::<u64, Product<'_>>::default(), Scratch::default());
    for (position, &(index, side)) in step.timeline.iter().enumerate() {
        let call = &step.calls[index];
        scratch.advance(step, index, side);
        let is_leaf = step.calls.get(index + 1).is_none_or(|next| next.parent != Some(index));
        let is_module = call.site.kind == CallKind::Module;
        // Writers go unseen outside the selected modules, in a fused module, and behind a collective that returns early.
        let hides_writers = match side {
            Side::Inputs => is_module && call.parent.is_none() && !rank.manifest.modules.is_empty(),
            Side::Outputs => {
                (has_operators && is_module && is_leaf && !call.inputs.is_empty() && !passes_on(call))
                    || (call.site.collective.is_some() && call.outputs.is_empty())
            }
        };
        if hides_writers {
            latest.clear();
        }
        let tensors = call.slots(side).iter().filter_map(|slot| Some((slot, slot.value.tensor()?)));
        for (slot, tensor) in tensors.filter(|(_, tensor)| tensor.layout.storage != 0) {
            let (layout, is_read) = (&tensor.layout, side == Side::Inputs || call.site.kind == CallKind::Saved);
            let Some(hash) = tensor.hash.filter(|_| !scratch.holds(call, slot)) else {
                latest.remove(&layout.storage);
                continue;
            };
            if !is_read {
                latest.insert(layout.storage, Product { call: index, layout, hash });
                continue;
            }
            let Some(product) = latest.get(&layout.storage).filter(|p| p.layout == layout && p.hash != hash) else {
                continue;
            };
            let (spot, producer) =
                (Spot::new(rank, step, index, Some(&slot.name)), Spot::new(rank, step, product.call, None));
            let detail = format!("{} of {spot} is no longer what {producer} left in that memory", slot.name);
            if has_operators && (call.site.kind != CallKind::Operator || operators::reads(call, tensor)) {
                let message = format!("{detail}, and no recorded op wrote to it");
                seen.findings.push(Finding::new(spot.around(step, index), Kind::ChangedBuffer, position, message));
                return;
            } else if !has_operators && step.timeline[position - 1] == (product.call, Side::Outputs) {
                // Any later, and the allocator has most likely given the address to another tensor.
                seen.note("Changed in place", || (spot, detail));
            }
            latest.remove(&layout.storage);
        }
    }
}

/// A module such as `Identity` runs no operator, and hides none.
fn passes_on(call: &Call) -> bool {
    let hashes = |side| call.slots(side).iter().filter_map(|slot| slot.value.tensor()).map(|tensor| tensor.hash);
    hashes(Side::Inputs).eq(hashes(Side::Outputs))
}
