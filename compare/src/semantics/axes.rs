//! Which elements of a tensor belong to which token of its step.

use probe_core::dump::Call;
use probe_core::format::record::CallKind;
use probe_core::format::stated::Axis;
use probe_core::value::Layout;

use super::graph::Graph;

/// A mask or positions may be passed before these.
const TOKEN_INPUTS: [&str; 3] = ["input.0", "kwargs.input_ids", "kwargs.inputs_embeds"];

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

/// How the channels of a step's tokens lie in a tensor. Earlier tokens may come before them, as in a cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arrangement {
    ByToken,
    /// `[batch, heads, tokens, width]`, with heads of this width.
    ByHead(usize),
    /// One sequence stands for all, as in a rope's tables.
    Shared,
}

impl Batch {
    /// Going by the first call that has a tensor: by its ids or their embeddings, or else by its first tensor.
    /// A picture or a sound has no tokens, but another model of the step may have.
    pub(super) fn of(graph: &Graph) -> Option<Self> {
        let of_call = |call: &'_ Call| {
            let tensors = || call.all_slots().filter(|slot| slot.value.tensor().is_some());
            let slot =
                tensors().find(|slot| TOKEN_INPUTS.contains(&slot.name.as_str())).or_else(|| tensors().next())?;
            slot.value.tensor().map(|tensor| tensor.layout.clone())
        };
        let calls = || graph.step.calls.iter().filter(|call| call.site.kind != CallKind::Saved);
        let mut first = calls().find_map(of_call)?;
        if graph.as_convolved(&first).is_some() {
            first = calls().filter(|call| call.parent.is_none()).filter_map(of_call).find(|it| !it.dtype.is_float())?;
        }
        let shape = &first.shape[..];
        let token_axes = if first.dtype.is_float() { shape.split_last()?.1 } else { shape };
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

    /// `None` unless the tensor has the batch's tokens, with its sequences before them.
    pub(super) fn stated_axis(self, layout: &Layout, axes: &[Axis]) -> Option<TokenAxis> {
        let of_tokens = axes.iter().position(|&axis| axis == Axis::Token)?;
        let sequences = if axes[0] == Axis::Batch { *layout.shape.first()? } else { 1 };
        let (length, run) = (*layout.shape.get(of_tokens)?, layout.shape[of_tokens + 1..].iter().product());
        if layout.elements() == 0 || sequences * length != self.tokens() {
            return None;
        }
        Some(TokenAxis {
            batch: Self { sequences, length, ..self },
            run,
            heads: layout.elements() / self.tokens() / run,
        })
    }

    pub fn arrangement_of(self, layout: &Layout) -> Arrangement {
        match layout.shape[..] {
            // With as many heads as tokens, only the strides show that the heads were moved to the front.
            [_, second, _, width] if second != self.length || layout.strides[1] < layout.strides[2] => {
                Arrangement::ByHead(width)
            }
            [length, _] | [1, length, _] if length == self.length && self.sequences > 1 => Arrangement::Shared,
            _ => Arrangement::ByToken,
        }
    }

    fn sequences_in(self, arrangement: Arrangement) -> usize {
        if arrangement == Arrangement::Shared { 1 } else { self.sequences }
    }

    /// The channels of each token, in a tensor of so many elements that holds no earlier tokens.
    pub fn width_in(self, arrangement: Arrangement, elements: usize) -> Option<usize> {
        let tokens = self.sequences_in(arrangement) * self.length;
        (elements > 0 && elements.is_multiple_of(tokens)).then_some(elements / tokens)
    }

    /// `None` unless the tensor has `width` channels for each token, and no more tokens than the `context` has.
    pub fn rows_in(self, arrangement: Arrangement, elements: usize, width: usize, context: usize) -> Option<TokenRows> {
        let sequences = self.sequences_in(arrangement);
        let run = if let Arrangement::ByHead(run) = arrangement { run } else { width };
        let length = elements / (sequences * width);
        let fits = length * sequences * width == elements
            && width.is_multiple_of(run)
            && (self.length..=context.max(self.length)).contains(&length);
        fits.then_some(TokenRows { batch: self, sequences, length, width, run })
    }
}

/// Finds a token's channels in one tensor.
#[derive(Clone, Copy)]
pub struct TokenRows {
    batch: Batch,
    /// These two are the tensor's own.
    sequences: usize,
    length: usize,
    width: usize,
    /// This many channels lie side by side.
    run: usize,
}

impl TokenRows {
    /// The row-major position of one of a token's channels, and how many of its channels lie side by side from there.
    pub fn find(self, token: usize, channel: usize) -> (usize, usize) {
        let sequence = token / self.batch.length % self.sequences;
        let place = self.length - self.batch.length + token % self.batch.length;
        let (head, within) = (channel / self.run, channel % self.run);
        (sequence * self.length * self.width + (head * self.length + place) * self.run + within, self.run - within)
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
