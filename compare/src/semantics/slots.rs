//! What is known about a call's values by their names.

use probe_core::dump::{Call, Side, Step};
use probe_core::format::record::CallKind;
use probe_core::value::{Name, Slot};

use super::operators::short_name;
use crate::import::CHECKPOINT_SLOT;

/// What engines call the places of tokens in their caches. These depend on the allocator, not on the model.
const CACHE_ADDRESSES: [&str; 7] = [
    "slot_mapping",
    "block_table",
    "block_tables",
    "block_table_tensor",
    "out_cache_loc",
    "req_pool_indices",
    "kv_cache_blocks",
];
const POOLER: &str = "pooler";
const PARAMETERS: &str = "parameters.";

pub(super) const BEAM_PARENTS: &str = "beam_parents";

/// Our slots say which gradient they hold, where msprobe's say only what goes in and comes out.
pub fn are_named_alike(one: &Slot, other: &Slot) -> bool {
    let is_msprobes_for = |ours: &str, theirs: &str| {
        [("grad_output.", "input."), ("grad_input.", "output.")].into_iter().any(|(our_prefix, their_prefix)| {
            ours.strip_prefix(our_prefix).is_some_and(|rest| theirs.strip_prefix(their_prefix) == Some(rest))
        })
    };
    let (one, other) = (one.name.as_str(), other.name.as_str());
    one == other || is_msprobes_for(one, other) || is_msprobes_for(other, one)
}

pub fn is_positional(slot: &Slot) -> bool {
    slot.name.as_str().split('.').nth(1).is_some_and(|part| part.parse::<usize>().is_ok())
}

pub(super) fn is_mask(slot: &Slot) -> bool {
    slot.name.as_str().contains("mask")
}

/// Ids, positions and lengths are given, where experts and keys are chosen.
pub(super) fn is_given(slot: &Slot) -> bool {
    ["position", "input_ids", "token_type", "mask", "len"].iter().any(|word| slot.name.as_str().contains(word))
}

pub(super) fn is_cache_address(slot: &Slot) -> bool {
    slot.name.as_str().split('.').any(|part| CACHE_ADDRESSES.contains(&part))
}

/// A buffer that the call is about to overwrite, and that may hold anything until then.
pub fn is_destination(call: &Call, side: Side, slot: &Slot) -> bool {
    let is_named_so = matches!(slot.name.as_str().split('.').nth(1), Some("out" | "output"));
    side == Side::Inputs && (is_named_so || (short_name(call) == "copy_" && slot.name.as_str() == "input.0"))
}

/// Other tools list weights among the inputs.
pub(super) fn is_weight(call: &Call, slot: &Slot) -> bool {
    let name = short_name(call);
    let takes_weights = name.starts_with("conv") || name.ends_with("_norm") || matches!(name, "linear" | "embedding");
    let is_parameter = || slot.value.tensor().and_then(|tensor| tensor.reported.as_ref()?.requires_grad) == Some(true);
    let is_later_input = (slot.name.as_str().starts_with("input.") && slot.name.as_str() != "input.0")
        || slot.name.as_str() == "kwargs.weight";
    slot.name.as_str().starts_with(PARAMETERS) || (takes_weights && is_later_input && is_parameter())
}

pub(super) fn is_of_checkpoint(slot: &Slot) -> bool {
    slot.name.as_str() == CHECKPOINT_SLOT
}

/// What msprobe calls a module's weight among its inputs.
pub fn of_parameter(weight: &Name) -> Name {
    format!("{PARAMETERS}{weight}").into()
}

/// Whether a saved value or a slot holds a pooled vector for each text, by sentence-transformers' word for that.
pub(super) fn names_embeddings(name: &str) -> bool {
    name.rsplit('.').next() == Some("sentence_embedding")
}

pub fn has_saved_embeddings(step: &Step) -> bool {
    step.calls.iter().any(|call| call.site.kind == CallKind::Saved && names_embeddings(call.site.name.as_str()))
}

pub fn is_in_an_engines_pooler(step: &Step, call: usize) -> bool {
    step.lineage(call).any(|outer| step.calls[outer].site.name.as_str() == POOLER) && has_saved_embeddings(step)
}

/// Some versions of msprobe record a module's inputs after it has run. Only another tool's calls have an alias.
pub fn may_have_late_inputs(call: &Call) -> bool {
    call.site.kind == CallKind::Module && !call.site.alias.is_empty()
}

pub fn is_positions(slot: &Slot) -> bool {
    ["position_ids", "positions", "cache_position"].iter().any(|word| slot.name.as_str().ends_with(word))
}

pub fn is_token_ids(slot: &Slot) -> bool {
    slot.name.as_str().ends_with("input_ids")
}
