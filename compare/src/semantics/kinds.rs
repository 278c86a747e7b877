//! What a value is for.

use probe_core::dump::{Call, Side, Step};
use probe_core::value::{Name, Slot, Unread, Value};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::scratch::Scratch;
use super::{denoising, gradients, logits, slots};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    /// What a model computes, and any value of which nothing else is known.
    Activation,
    /// These two are activations that go by the name of a model's result.
    Logits,
    Embeddings,
    /// A module's weight, which other tools list among its inputs.
    Weight,
    /// A tensor of a checkpoint, which no op has used.
    StoredWeight,
    ParameterGradient,
    Mask,
    /// Token ids, positions and lengths, which are given and not chosen.
    Given,
    /// Where a denoiser stands in its schedule. It is an exact number, which no run may round.
    Timestep,
    /// The places of tokens in a cache, which depend on the allocator.
    Address,
    /// Memory that may hold anything until it is overwritten.
    Scratch,
    /// An object that was not looked into, such as a cache.
    State,
    /// A tensor that the recorder could not read.
    Unread,
    /// A value that a fused kernel has swallowed.
    FusedAway,
}

impl Kind {
    pub fn is_weight(self) -> bool {
        matches!(self, Self::Weight | Self::StoredWeight)
    }

    pub fn is_of_parameters(self) -> bool {
        self.is_weight() || self == Self::ParameterGradient
    }

    /// Whether the dump has nothing of what the value holds.
    pub fn is_hidden(self) -> bool {
        matches!(self, Self::State | Self::Unread)
    }
}

/// Follows one step's timeline.
#[derive(Default)]
pub(super) struct Reader<'a> {
    scratch: Scratch,
    /// A step has few names for its slots, and uses each many times.
    by_name: FxHashMap<&'a Name, Kind>,
}

impl<'a> Reader<'a> {
    /// Must be called at each point of the timeline, in order.
    pub fn of_slots(&mut self, step: &'a Step, call: usize, side: Side) -> impl Iterator<Item = Kind> {
        self.scratch.advance(step, call, side);
        let call = &step.calls[call];
        call.slots(side).iter().map(move |slot| self.of_slot(call, side, slot))
    }

    fn of_slot(&mut self, call: &Call, side: Side, slot: &'a Slot) -> Kind {
        let named = *self.by_name.entry(&slot.name).or_insert_with(|| by_name(slot));
        match &slot.value {
            Value::Unread(Unread::FusedAway) => Kind::FusedAway,
            Value::Unread(cause) if cause.hides_a_value() => Kind::Unread,
            Value::Opaque(_) | Value::Unread(_) => Kind::State,
            Value::Tensor(_) if self.scratch.holds(call, slot) || slots::is_destination(call, side, slot) => {
                Kind::Scratch
            }
            _ if named == Kind::StoredWeight => named,
            _ if denoising::is_timestep(call, side, slot) => Kind::Timestep,
            _ if slots::is_weight(call, slot) => Kind::Weight,
            _ if gradients::is_of_parameter(call, slot) => Kind::ParameterGradient,
            _ => named,
        }
    }
}

fn by_name(slot: &Slot) -> Kind {
    if slots::is_of_checkpoint(slot) {
        Kind::StoredWeight
    } else if slots::is_cache_address(slot) {
        Kind::Address
    } else if slots::is_mask(slot) {
        Kind::Mask
    } else if logits::names_logits(slot) {
        Kind::Logits
    } else if logits::names_embeddings(slot) {
        Kind::Embeddings
    } else if slots::is_given(slot) {
        Kind::Given
    } else {
        Kind::Activation
    }
}
