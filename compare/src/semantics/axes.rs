//! Which elements of a tensor belong to which token of its step.

use probe_core::dump::Step;
use probe_core::format::record::CallKind;
use probe_core::value::Layout;

/// The batch that a step's model was given.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Batch {
    sequences: usize,
    length: usize,
    /// Its tokens lie along one axis, as in a serving engine.
    is_flat: bool,
}

/// How a tensor's elements go by token.
#[derive(Clone, Copy, Debug)]
pub struct TokenAxis {
    batch: Batch,
    /// This many elements in a row belong to one token.
    pub run: usize,
    /// The size of an axis between the sequences and their tokens, as in `[batch, heads, tokens, width]`; or 1.
    heads: usize,
}

impl Batch {
    /// Going by the first tensor that a module or an operator is given: ids, or hidden states.
    pub fn of(step: &Step) -> Option<Self> {
        let calls = step.calls.iter().filter(|call| call.site.kind != CallKind::Saved);
        let first = calls.flat_map(|call| call.all_slots()).find_map(|slot| slot.value.tensor())?;
        let shape = &first.layout.shape[..];
        let token_axes = if first.layout.dtype.is_float() { shape.split_last()?.1 } else { shape };
        match *token_axes {
            [length @ (1..)] => Some(Self { sequences: 1, length, is_flat: true }),
            [sequences @ (1..), length @ (1..)] => Some(Self { sequences, length, is_flat: false }),
            _ => None,
        }
    }

    pub fn tokens(self) -> usize {
        self.sequences * self.length
    }

    /// Knows `[batch, length, …]`, `[batch, heads, length, width]`, `[tokens, …]` and `[1, tokens, …]`.
    pub fn axis_of(self, layout: &Layout) -> Option<TokenAxis> {
        let heads = match layout.shape[..] {
            _ if layout.elements() == 0 => return None,
            [sequences, length, ..] if (sequences, length) == (self.sequences, self.length) => 1,
            [sequences, heads, length, _] if (sequences, length) == (self.sequences, self.length) => heads,
            [tokens] | [tokens, _] | [1, tokens, _] if tokens == self.tokens() => 1,
            [tokens, ..] if tokens == self.tokens() && self.is_flat => 1,
            _ => return None,
        };
        Some(TokenAxis { batch: self, run: layout.elements() / self.tokens() / heads, heads })
    }
}

impl TokenAxis {
    pub fn tokens(self) -> usize {
        self.batch.tokens()
    }

    /// For an element's row-major position.
    pub fn token_at(self, position: usize) -> usize {
        let (run, length) = (position / self.run, self.batch.length);
        run / (self.heads * length) * length + run % length
    }
}
