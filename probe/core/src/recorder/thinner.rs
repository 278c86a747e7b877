//! Chooses which rows of a long prompt's tensors are kept whole.
//!
//! The choice goes by position, so that two runs make it alike however they batch. Keys and values stay whole, since
//! every later row reads them. Where it cannot tell what a value inside attention is, it keeps that whole too.

use rustc_hash::{FxHashMap, FxHashSet};

use super::positions::Positions;
use super::snapshot::Snapshot;
use crate::format::record::{CallKind, Site, StepRecord};
use crate::thinned::{self, LAST_ROWS, LONG_PROMPT};
use crate::value::{Layout, Name, Slot};

/// A token's row that is no wider has too few sums to be judged by. A router's scores are among those.
const WIDEST_WHOLE: usize = 512;
/// A shorter stretch of a long prompt stays whole, as do drafts.
const SHORTEST_CHUNK: usize = 128;
/// A kernel of attention takes q, k and v.
const KERNEL_OPERANDS: usize = 3;
/// The words in the names of the modules that give q, and of those that take the result of attention.
const NO_KEYS: [&str; 7] = ["q", "wq", "query", "o", "wo", "out", "output"];

struct OpenCall {
    class: Name,
    is_attention: bool,
    has_children: bool,
    may_give_keys: bool,
}

#[derive(Default)]
pub(super) struct Thinner {
    /// `None` in a pass that has no long prompt.
    tokens: Option<Tokens>,
    open: FxHashMap<u64, OpenCall>,
    /// The classes of attention that hand k and v to a kernel, so that their other values are not needed.
    with_kernel: FxHashSet<Name>,
}

struct Tokens {
    length: usize,
    are_whole: Vec<bool>,
}

impl Thinner {
    pub fn begin_pass(&mut self, positions: Option<&Positions>) {
        self.tokens = positions.map(Tokens::of).filter(|tokens| tokens.are_whole.contains(&false));
        self.open.clear();
    }

    /// How many of the record's float tensors may be thinned, from the first on.
    pub fn meet(&mut self, record: &StepRecord<Snapshot>) -> usize {
        if self.tokens.is_none() {
            return 0;
        }
        match record {
            // What the program or the watch has saved was asked for as it is.
            StepRecord::Enter { site, .. } if matches!(site.kind, CallKind::Saved | CallKind::Note) => 0,
            StepRecord::Enter { call, parent, site, inputs, .. } => self.enter(*call, *parent, site, inputs),
            StepRecord::Exit { call, .. } => match self.open.remove(call) {
                Some(call) if !call.may_give_keys || (call.is_attention && call.has_children) => usize::MAX,
                _ => 0,
            },
            _ => 0,
        }
    }

    fn enter(&mut self, call: u64, parent: Option<u64>, site: &Site, inputs: &[Slot<Snapshot>]) -> usize {
        let name = site.name.as_str().rsplit('.').next().unwrap_or_default().to_lowercase();
        let floats = inputs.iter().filter_map(|slot| slot.value.tensor()).filter(|it| it.layout.dtype.is_float());
        let is_attention = is_attention(&name) || is_attention(&site.class.as_str().to_lowercase());
        let (mut is_kernel, mut may_give_keys) = (false, false);
        if let Some(parent) = parent.and_then(|parent| self.open.get_mut(&parent)).filter(|it| it.is_attention) {
            parent.has_children = true;
            is_kernel = is_attention && floats.count() >= KERNEL_OPERANDS;
            if is_kernel {
                self.with_kernel.insert(parent.class.clone());
            }
            may_give_keys =
                !self.with_kernel.contains(&parent.class) && !name.split('_').any(|word| NO_KEYS.contains(&word));
        }
        self.open
            .insert(call, OpenCall { class: site.class.clone(), is_attention, has_children: false, may_give_keys });
        if is_kernel { 1 } else { usize::MAX }
    }

    /// The rows along the last dimension that are kept whole. `None` for a tensor that is not to be thinned.
    pub fn whole_rows(&self, layout: &Layout) -> Option<Vec<u32>> {
        let Tokens { length, are_whole } = self.tokens.as_ref()?;
        let (length, tokens) = (*length, are_whole.len());
        let heads = match layout.shape[..] {
            [first, _, ..] if first == tokens => 1,
            [first, second, _, ..] if first * second == tokens && [length, tokens].contains(&second) => 1,
            [sequences, heads, third, _] if (sequences * length, third) == (tokens, length) => heads,
            _ => return None,
        };
        let is_wide = layout.elements() / tokens > WIDEST_WHOLE && layout.width() >= thinned::BLOCK;
        if !is_wide || !layout.dtype.fits_f32() {
            return None;
        }
        let side_by_side = layout.rows() / tokens / heads;
        let token_of = |row: usize| row / side_by_side / (heads * length) * length + row / side_by_side % length;
        Some((0..u32::try_from(layout.rows()).ok()?).filter(|&row| are_whole[token_of(row as usize)]).collect())
    }
}

fn is_attention(name: &str) -> bool {
    name.contains("attention") || name.contains("attn")
}

impl Tokens {
    fn of(Positions { length, of_tokens }: &Positions) -> Self {
        let mut are_whole = Vec::with_capacity(of_tokens.len());
        let follow = |a: &Option<usize>, b: &Option<usize>| a.map(|position| position + 1) == *b;
        for stretch in of_tokens.chunk_by(follow) {
            let is_long =
                stretch.len() >= SHORTEST_CHUNK && stretch[stretch.len() - 1].is_none_or(|it| it >= LONG_PROMPT);
            let is_whole = |(index, position): (usize, &Option<usize>)| {
                !is_long || position.is_some_and(|it| thinned::is_kept(it) || index + LAST_ROWS >= stretch.len())
            };
            are_whole.extend(stretch.iter().enumerate().map(is_whole));
        }
        let has_long_prompt = of_tokens.iter().flatten().any(|&position| position >= LONG_PROMPT);
        Self { length: *length, are_whole: if has_long_prompt { are_whole } else { Vec::new() } }
    }
}
