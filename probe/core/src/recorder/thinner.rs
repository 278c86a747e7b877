//! Chooses which rows of a long prompt's tensors are kept whole.
//!
//! The choice goes by position, so that two runs make it alike however they batch. Keys and values stay whole, since
//! every later row reads them, and queries get a rough copy. Where it cannot tell what a value inside attention is, it
//! keeps that whole.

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
/// The words in the names of the modules that give q.
const OF_QUERIES: [&str; 3] = ["q", "wq", "query"];
/// The same for those that take the result of attention.
const OF_RESULTS: [&str; 4] = ["o", "wo", "out", "output"];

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Thinning {
    None,
    Sketch,
    SketchAndRoughCopy,
}

/// How the float tensors of one record may be thinned.
#[derive(Clone, Copy)]
pub(super) struct OfRecord {
    pub first: Thinning,
    pub others: Thinning,
}

impl OfRecord {
    fn all(thinning: Thinning) -> Self {
        Self { first: thinning, others: thinning }
    }
}

struct OpenCall {
    class: Name,
    is_attention: bool,
    has_children: bool,
    of_results: Thinning,
    /// Of its children that give q, the name of the latest.
    latest_query: Option<String>,
}

#[derive(Default)]
pub(super) struct Thinner {
    /// `None` in a pass that has no long prompt.
    tokens: Option<Tokens>,
    open: FxHashMap<u64, OpenCall>,
    /// The classes of attention that hand k and v to a kernel, so that their other values are not needed.
    with_kernel: FxHashSet<Name>,
    /// For each class of attention, the child that gives q last. The others only lead up to it, as to a norm.
    last_queries: FxHashMap<Name, String>,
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

    pub fn meet(&mut self, record: &StepRecord<Snapshot>) -> OfRecord {
        match record {
            _ if self.tokens.is_none() => OfRecord::all(Thinning::None),
            // What the program or the watch has saved was asked for as it is.
            StepRecord::Enter { site, .. } if matches!(site.kind, CallKind::Saved | CallKind::Note) => {
                OfRecord::all(Thinning::None)
            }
            StepRecord::Enter { call, parent, site, inputs, .. } => self.enter(*call, *parent, site, inputs),
            StepRecord::Exit { call, .. } => OfRecord::all(self.exit(*call)),
            _ => OfRecord::all(Thinning::None),
        }
    }

    fn enter(&mut self, call: u64, parent: Option<u64>, site: &Site, inputs: &[Slot<Snapshot>]) -> OfRecord {
        let name = site.name.as_str().rsplit('.').next().unwrap_or_default().to_lowercase();
        let floats = inputs.iter().filter_map(|slot| slot.value.tensor()).filter(|it| it.layout.dtype.is_float());
        let is_attention = is_attention(&name) || is_attention(&site.class.as_str().to_lowercase());
        let (mut of_inputs, mut of_results) = (OfRecord::all(Thinning::Sketch), Thinning::Sketch);
        if let Some(parent) = parent.and_then(|parent| self.open.get_mut(&parent)).filter(|it| it.is_attention) {
            parent.has_children = true;
            if is_attention && floats.count() >= KERNEL_OPERANDS {
                self.with_kernel.insert(parent.class.clone());
                of_inputs = OfRecord { first: Thinning::SketchAndRoughCopy, others: Thinning::None };
            }
            let has_one_of = |words: &[&str]| name.split('_').any(|word| words.contains(&word));
            if self.with_kernel.contains(&parent.class) || has_one_of(&OF_RESULTS) {
                of_results = Thinning::Sketch;
            } else if has_one_of(&OF_QUERIES) {
                if self.last_queries.get(&parent.class).is_none_or(|last| *last == name) {
                    of_results = Thinning::SketchAndRoughCopy;
                }
                parent.latest_query = Some(name);
            } else {
                of_results = Thinning::None;
            }
        }
        let class = site.class.clone();
        self.open.insert(call, OpenCall { class, is_attention, has_children: false, of_results, latest_query: None });
        of_inputs
    }

    fn exit(&mut self, call: u64) -> Thinning {
        let Some(call) = self.open.remove(&call) else { return Thinning::None };
        self.last_queries.extend(call.latest_query.map(|name| (call.class, name)));
        let gives_no_keys = call.is_attention && call.has_children;
        if gives_no_keys && call.of_results == Thinning::None { Thinning::Sketch } else { call.of_results }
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
