//! What the two module trees say about which values belong together, before any value is looked at.

use probe_core::dump::Side;
use probe_core::format::record::{CallKind, Weight};
use rustc_hash::{FxHashMap, FxHashSet};

use super::gather::Runs;
use crate::base::{Both, Run};
use crate::semantics::paths::{self, Named, Path};
use crate::semantics::{adapters, slots};

const MOST_FUSED: usize = 4;

/// A step of one rank of the target, beside a golden step that has some of its rows.
pub struct Trees<'a> {
    runs: &'a Runs,
    named: Both<&'a Named>,
    /// How many ranks a whole may be split over, on each side.
    shards: Both<usize>,
    /// For each call of the target.
    pub partners: Vec<Option<usize>>,
    taken: Vec<bool>,
    fusions: FxHashMap<usize, Fusion>,
    /// On each side, the modules that have weights.
    weighted: Both<FxHashSet<&'a str>>,
    /// Those that have a matrix of weights, and those that keep theirs in a base layer.
    matrices: Both<FxHashSet<&'a str>>,
    adapted: Both<FxHashSet<&'a str>>,
}

enum Fusion {
    /// The golden calls that this one does the work of.
    From(Vec<usize>),
    /// The golden call that does the work of these calls, this among them.
    Into(usize, Vec<usize>),
}

/// Golden values that a value of the target should be made of, going by the trees.
pub struct Expectation {
    pub terms: Vec<usize>,
    /// If the golden value is fused: the widths of the target's parts, and which this is.
    pub part: Option<(Vec<usize>, usize)>,
    /// It is the result of a product that the two runs implement differently, so each may order q, k and v its own way.
    pub may_be_interleaved: bool,
}

impl Expectation {
    pub fn of(terms: Vec<usize>) -> Self {
        Self { terms, part: None, may_be_interleaved: false }
    }
}

/// How many ranks hold the same shard of k and v, if that is what makes golden terms of these widths as wide as `own`.
pub fn copies_of_kv_heads(widths: &[usize], own: usize, peers: usize) -> Option<usize> {
    let (q, kv) = match *widths {
        [k_or_v] => (0, k_or_v),
        [q, k, v] => (q, k + v),
        _ => return None,
    };
    // A lone value that all ranks hold is no shard at all.
    let most = if q == 0 { peers.saturating_sub(1) } else { peers };
    (2..=most).find(|&copies| peers.is_multiple_of(copies) && q + copies * kv == own * peers)
}

/// The lists of layers, in the order in which they first run.
fn stacks(named: &Named) -> Vec<&str> {
    let mut stacks = Vec::new();
    for path in named.calls.iter().flatten().filter(|path| path.layer.is_some()) {
        if !stacks.contains(&&path.before[..]) {
            stacks.push(&path.before[..]);
        }
    }
    stacks
}

impl<'a> Trees<'a> {
    pub fn new(runs: &'a Runs, named: Both<&'a Named>, shards: Both<usize>) -> Self {
        let (partners, taken) = (vec![None; named.target.calls.len()], vec![false; named.golden.calls.len()]);
        let modules = |of: fn(&'a Weight) -> Option<&'a str>| -> Both<FxHashSet<&'a str>> {
            runs.dumps.as_ref().map(|dump| dump.ranks.iter().flat_map(|rank| &rank.weights).filter_map(of).collect())
        };
        let mut trees = Self {
            runs,
            named,
            shards,
            partners,
            taken,
            fusions: FxHashMap::default(),
            weighted: modules(|weight| Some(&weight.module)),
            matrices: modules(|weight| (weight.tensor.layout.shape.len() == 2).then_some(&weight.module)),
            adapted: modules(|weight| paths::holder_of_base_layer(&weight.module)),
        };
        let stacks = named.map(stacks);
        // A prefix is no part of a name: stacks go by their order, and other modules by their last part.
        let plain = |run: Run, path: &Path| match path.layer {
            None => paths::last_part(&path.before).to_owned(),
            Some(layer) => {
                format!("{:?} {layer}{}", stacks[run].iter().position(|stack| *stack == path.before), path.after)
            }
        };
        trees.pair_by(|_, path| path.to_string(), |_, _, _| true);
        trees.pair_by(plain, Self::may_be_one_layer);
        (0..named.target.calls.len()).for_each(|call| trees.pair_by_place(call));
        trees
    }

    fn pair_by(&mut self, key: impl Fn(Run, &Path) -> String, may_pair: impl Fn(&Self, usize, usize) -> bool) {
        let open = self.named.golden.calls.iter().enumerate().rev().filter(|(call, _)| !self.taken[*call]);
        let mut golden: FxHashMap<String, usize> =
            open.filter_map(|(call, path)| Some((key(Run::Golden, path.as_ref()?), call))).collect();
        for (call, path) in self.named.target.calls.iter().enumerate() {
            if let Some(partner) = path
                .as_ref()
                .filter(|_| self.partners[call].is_none())
                .and_then(|path| golden.remove(&key(Run::Target, path)))
                && may_pair(self, call, partner)
            {
                (self.partners[call], self.taken[partner]) = (Some(partner), true);
            }
        }
    }

    /// The parts of a `Sequential` are numbered as layers are, but a lone `Tanh` is no renamed block.
    fn may_be_one_layer(&self, call: usize, other: usize) -> bool {
        let Both { target, golden } = self.named;
        let is_layer = target.calls[call].as_ref().is_some_and(|path| path.layer.is_some() && path.after.is_empty());
        !is_layer
            || target.is_leaf(call) == golden.is_leaf(other)
            || target.step.calls[call].site.class == golden.step.calls[other].site.class
    }

    /// The first float tensor on one side of a call, and its width.
    fn main_value(&self, run: Run, call: usize, side: Side) -> Option<(usize, usize)> {
        let named = self.named[run];
        let value = named.values_of(call, side).find(|&value| named.tensor(value).layout.dtype.is_float())?;
        Some((value, self.runs.width_of(run, named, value)?))
    }

    fn widths_fit(&self, target: usize, golden: usize) -> bool {
        [1, self.shards.target]
            .into_iter()
            .any(|a| [1, self.shards.golden].into_iter().any(|b| target * a == golden * b))
    }

    fn sides_fit(&self, call: usize, other: usize, side: Side) -> bool {
        match (self.main_value(Run::Target, call, side), self.main_value(Run::Golden, other, side)) {
            (Some((_, target)), Some((_, golden))) => self.widths_fit(target, golden),
            (target, golden) => side == Side::Inputs && target.is_none() == golden.is_none(),
        }
    }

    /// The golden calls without a partner that stand where this call does.
    fn free_near(&self, call: usize) -> impl Iterator<Item = usize> + '_ {
        let Both { target, golden } = self.named;
        let layer = target.calls[call].as_ref().and_then(|path| path.layer);
        let around = target.step.calls[call].parent.and_then(|parent| self.partners[parent]);
        (0..golden.calls.len()).filter(move |&other| {
            let is_module = golden.step.calls[other].site.kind == CallKind::Module;
            let is_near = golden.calls[other].as_ref().is_some_and(|path| path.layer == layer);
            !self.taken[other] && is_module && is_near && (layer.is_none() || golden.step.calls[other].parent == around)
        })
    }

    /// A module that was fused or only renamed has the same place, and widths that add up or are the same.
    fn pair_by_place(&mut self, call: usize) {
        if !self.is_lone(call) {
            return;
        }
        let is_in_a_layer = self.named.target.calls[call].as_ref().is_some_and(|path| path.layer.is_some());
        let is_alike = |&other: &usize| {
            let weights =
                self.has_weights(Run::Target, call).zip(self.has_weights(Run::Golden, other)).filter(|_| is_in_a_layer);
            let (target, golden) =
                weights.unwrap_or_else(|| (self.named.target.is_leaf(call), self.named.golden.is_leaf(other)));
            target == golden && [Side::Outputs, Side::Inputs].into_iter().all(|side| self.sides_fit(call, other, side))
        };
        let alike = self.free_near(call).filter(|&other| self.may_be_one_layer(call, other)).find(is_alike);
        let is_first = |other: usize| alike.is_none_or(|alike| other <= alike);
        if let Some(parts) = self.fused_from(call).filter(|parts| is_first(parts[0])) {
            parts.iter().for_each(|&part| self.taken[part] = true);
            self.fusions.insert(call, Fusion::From(parts));
        } else if let Some((other, parts)) = self.fused_into(call).filter(|(other, _)| is_first(*other)) {
            self.taken[other] = true;
            self.fusions.extend(parts.iter().map(|&part| (part, Fusion::Into(other, parts.clone()))));
        } else if let Some(other) = alike {
            (self.partners[call], self.taken[other]) = (Some(other), true);
        }
    }

    /// `None` if that run recorded no weights at all. A module that holds an adapter has those of its base layer.
    fn has_weights(&self, run: Run, call: usize) -> Option<bool> {
        let has_own = self.weighted[run].contains(&self.named[run].step.calls[call].site.name[..]);
        (!self.weighted[run].is_empty()).then(|| has_own || self.holds_adapter(run, call))
    }

    /// Whether it wraps a product, and may add an adapter's result to that product's. An engine does not call its base
    /// layer, so there only the name of the weights says so.
    pub fn holds_adapter(&self, run: Run, call: usize) -> bool {
        let step = &self.named[run].step;
        let is_product = |base: usize| self.matrices[run].contains(&step.calls[base].site.name[..]);
        self.adapted[run].contains(&step.calls[call].site.name[..])
            || adapters::base_layer(step, call).is_some_and(is_product)
    }

    /// Whether this module or a golden one that it stands for holds an adapter. Its result would agree with that of the
    /// product inside if the adapter were missing, so values must not choose its partner.
    pub fn is_adapted(&self, call: usize) -> bool {
        let goldens = match self.fusions.get(&call) {
            Some(Fusion::From(parts)) => parts.clone(),
            Some(Fusion::Into(other, _)) => vec![*other],
            None => self.partners[call].into_iter().collect(),
        };
        !goldens.is_empty()
            && (self.holds_adapter(Run::Target, call)
                || goldens.into_iter().any(|other| self.holds_adapter(Run::Golden, other)))
    }

    /// Whether the golden run has nothing like this module.
    pub fn is_lone(&self, call: usize) -> bool {
        self.partners[call].is_none()
            && !self.fusions.contains_key(&call)
            && self.named.target.step.calls[call].site.kind == CallKind::Module
    }

    fn lone_siblings(&self, call: usize) -> Vec<usize> {
        let calls = &self.named.target.step.calls;
        (0..calls.len()).filter(|&other| calls[other].parent == calls[call].parent && self.is_lone(other)).collect()
    }

    /// The first few of `calls` that were all handed the same tensor, and whose outputs' widths add up.
    fn adding_up(&self, run: Run, calls: &[usize], fits: impl Fn(&[usize]) -> bool) -> Option<Vec<usize>> {
        let handed = |call| {
            self.main_value(run, call, Side::Inputs)
                .map(|(value, _)| self.named[run].tensor(value).stats.map(|s| s.norm.to_bits()))
        };
        let widths = |parts: &[usize]| {
            parts.iter().map(|&part| Some(self.main_value(run, part, Side::Outputs)?.1)).collect::<Option<Vec<usize>>>()
        };
        calls.iter().find_map(|&first| {
            let alike: Vec<usize> =
                calls.iter().copied().filter(|&call| call >= first && handed(call) == handed(first)).collect();
            (2..=alike.len().min(MOST_FUSED))
                .map(|count| &alike[..count])
                .find(|parts| widths(parts).is_some_and(|widths| fits(&widths)))
                .map(<[_]>::to_vec)
        })
    }

    fn fused_from(&self, call: usize) -> Option<Vec<usize>> {
        let (_, width) = self
            .main_value(Run::Target, call, Side::Outputs)
            .filter(|_| self.has_weights(Run::Target, call) != Some(false))?;
        let free: Vec<usize> =
            self.free_near(call).filter(|&other| self.sides_fit(call, other, Side::Inputs)).collect();
        let is_shard = |widths: &[usize]| self.widths_fit(width, widths.iter().sum());
        let has_copies = |widths: &[usize]| copies_of_kv_heads(widths, width, self.shards.target).is_some();
        self.adding_up(Run::Golden, &free, has_copies).or_else(|| self.adding_up(Run::Golden, &free, is_shard))
    }

    fn fused_into(&self, call: usize) -> Option<(usize, Vec<usize>)> {
        let siblings = self.lone_siblings(call);
        self.free_near(call).filter(|&other| self.sides_fit(call, other, Side::Inputs)).find_map(|other| {
            let (_, width) = self.main_value(Run::Golden, other, Side::Outputs)?;
            let parts = self.adding_up(Run::Target, &siblings, |widths| self.widths_fit(widths.iter().sum(), width))?;
            parts.contains(&call).then_some((other, parts))
        })
    }

    pub fn expectation(&self, value: usize) -> Option<Expectation> {
        let Both { target, golden } = self.named;
        let (call, side) = (target.values[value].call, target.values[value].side);
        let main = |other: usize| Some(self.main_value(Run::Golden, other, side)?.0);
        // A BERT has a layer called `pooler` too, which an engine's pooling has nothing to do with.
        if slots::is_in_an_engines_pooler(&target.step, call) && !slots::has_saved_embeddings(&golden.step) {
            return None;
        }
        if let Some(other) = self.partners[call] {
            // Under one name, a module that takes another width is another function, as a fused activation is.
            let takes_alike = self.main_value(Run::Target, call, Side::Inputs).is_none()
                || self.main_value(Run::Golden, other, Side::Inputs).is_none()
                || self.sides_fit(call, other, Side::Inputs);
            let is_renamed = target.step.calls[call].site.class != golden.step.calls[other].site.class;
            if (is_renamed && !takes_alike) || self.is_half_of_a_residual(value, other) {
                return None;
            }
            let may_be_interleaved = target.is_result(value) && self.is_in_a_renamed_leaf(call);
            return Some(Expectation { may_be_interleaved, ..Expectation::of(vec![self.same_slot(value, other)?]) });
        }
        if slots::names_embeddings(&target.step.calls[call].site.name) {
            let last = (0..golden.values.len()).rfind(|&other| slots::names_embeddings(&golden.slot(other).name))?;
            return Some(Expectation::of(vec![last]));
        }
        if slots::holds_routing(&target.step.calls[call]) {
            return Some(Expectation::of(vec![self.golden_choice(value)?]));
        }
        self.main_value(Run::Target, call, side).filter(|(main, _)| *main == value)?;
        let (other, parts) = match self.fusions.get(&call)? {
            Fusion::From(parts) => {
                let terms =
                    parts.iter().take(if side == Side::Inputs { 1 } else { MOST_FUSED }).map(|&part| main(part));
                return Some(Expectation::of(terms.collect::<Option<_>>()?));
            }
            Fusion::Into(other, parts) => (*other, parts),
        };
        let widths = parts
            .iter()
            .map(|&part| Some(self.main_value(Run::Target, part, Side::Outputs)?.1))
            .collect::<Option<_>>()?;
        let part =
            parts.iter().position(|&part| part == call).filter(|_| side == Side::Outputs).map(|index| (widths, index));
        Some(Expectation { part, ..Expectation::of(vec![main(other)?]) })
    }

    /// Whether the module that this call is, or runs in, has no children and another class than its partner.
    fn is_in_a_renamed_leaf(&self, call: usize) -> bool {
        let Both { target, golden } = self.named;
        let module = target.step.lineage(call).find(|&call| target.step.calls[call].site.kind != CallKind::Operator);
        module.and_then(|module| Some((module, self.partners[module]?))).is_some_and(|(module, partner)| {
            target.is_leaf(module) && target.step.calls[module].site.class != golden.step.calls[partner].site.class
        })
    }

    /// The last integers of the same width that a module of that layer gives. Those of an attention come before.
    fn golden_choice(&self, value: usize) -> Option<usize> {
        let Both { target, golden } = self.named;
        let width = self.runs.width_of(Run::Target, target, value)?;
        (0..golden.values.len()).rfind(|&other| {
            golden.values[other].path.layer == target.values[value].path.layer
                && golden.values[other].side == Side::Outputs
                && golden.tensor(other).layout.dtype.is_integer()
                && self.runs.width_of(Run::Golden, golden, other) == Some(width)
        })
    }

    /// An engine hands the hidden state and the residual on apart, where the golden run has their sum in that place.
    fn is_half_of_a_residual(&self, value: usize, other: usize) -> bool {
        let own = &self.named.target.values[value];
        let alike = |run: Run, call: usize| {
            let (named, width) = (self.named[run], self.main_value(run, call, own.side).map(|(_, width)| width));
            let floats = named.values_of(call, own.side).filter(|&it| named.tensor(it).layout.dtype.is_float());
            floats.filter(|&it| width.is_some() && self.runs.width_of(run, named, it) == width).count()
        };
        let is_layer =
            self.named.target.calls[own.call].as_ref().is_some_and(|it| it.layer.is_some() && it.after.is_empty());
        (own.side == Side::Inputs || is_layer)
            && self.named.target.tensor(value).layout.dtype.is_float()
            && (alike(Run::Target, own.call), alike(Run::Golden, other)) == (2, 1)
    }

    /// By name, or else the first float for the first float.
    fn same_slot(&self, value: usize, other: usize) -> Option<usize> {
        let Both { target, golden } = self.named;
        let (call, side) = (target.values[value].call, target.values[value].side);
        let is_float = |named: &Named, value: usize| named.tensor(value).layout.dtype.is_float();
        let is_named_so = |&other_value: &usize| {
            golden.slot(other_value).name == target.slot(value).name
                && is_float(golden, other_value) == is_float(target, value)
        };
        let is_main = self.main_value(Run::Target, call, side).is_some_and(|(main, _)| main == value);
        golden
            .values_of(other, side)
            .find(is_named_so)
            .or_else(|| Some(self.main_value(Run::Golden, other, side).filter(|_| is_main)?.0))
    }
}
