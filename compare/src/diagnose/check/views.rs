//! Float memory that a step shows being read as integers.

use probe_core::dtype::Dtype;
use probe_core::dump::{Rank, Step};
use probe_core::suspect;
use probe_core::value::Tensor;
use rustc_hash::FxHashMap;

use crate::Result;
use crate::diagnose::memory::{Cell, Holding};

/// Of each tensor, so that a view of a whole weight costs no more than one of a few ids.
const MOST_ELEMENTS_TRIED: usize = 16;

/// Large integers that lie where a float tensor held the very same bytes, each with the float that it was.
pub(super) fn floats_read_as_integers(rank: &Rank, step: &Step) -> Result<FxHashMap<i128, (Dtype, f64)>> {
    let mut floats = FxHashMap::<u64, &Tensor>::default();
    let mut found = FxHashMap::default();
    let slots = step.timeline.iter().flat_map(|&(call, side)| step.calls[call].slots(side));
    for tensor in slots.filter_map(|slot| slot.value.tensor()).filter(|tensor| tensor.layout.storage != 0) {
        let layout = &tensor.layout;
        if layout.dtype.is_float() {
            floats.insert(layout.storage, tensor);
        }
        let is_candidate = tensor.stats.is_some_and(|stats| suspect::may_hold_float_bits(layout, &stats));
        if !is_candidate {
            continue;
        }
        let Some(float) = floats.get(&layout.storage) else { continue };
        let Some(bytes) = rank.elements(tensor)? else { continue };
        let integers = (0..layout.elements()).map(|position| (position, layout.dtype.integer_at(&bytes, position)));
        for (position, integer) in integers.filter(|&(_, it)| suspect::is_large(it)).take(MOST_ELEMENTS_TRIED) {
            let element = &bytes[position * layout.dtype.size()..][..layout.dtype.size()];
            // The allocator gives an address out again, so the bytes have to agree as well.
            let holding = Cell::at(layout, position, element.to_vec()).held_by(rank, float)?;
            let dtype = &float.layout.dtype;
            if matches!(holding, Holding::Yes | Holding::Maybe)
                && let Some(highest) = element.rchunks_exact(dtype.size()).next()
            {
                found.insert(integer, (dtype.clone(), dtype.float_at(highest, 0)));
            }
        }
    }
    Ok(found)
}
