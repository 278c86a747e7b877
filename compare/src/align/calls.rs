//! Pairs the calls of two steps, by name and by order among their siblings.

use std::hash::{Hash, Hasher};

use probe_core::dump::Step;
use probe_core::format::record::CallKind;
use rustc_hash::{FxHashMap, FxHasher};
use similar::{Algorithm, DiffOp, capture_diff_slices};

/// Beyond this many calls, lists that differ are paired by order of occurrence: a diff is quadratic at worst.
const MAX_DIFFED: usize = 20_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Partner {
    pub call: usize,
    /// The pairing is a guess: the sides make this call a different number of times, or among other operators.
    pub loose: bool,
}

/// For each call of the target, its partner in the golden step.
pub fn pair(target: &Step, golden: &Step) -> Vec<Option<Partner>> {
    let mut pairing = Pairing {
        trees: [Tree::new(target), Tree::new(golden)],
        partners: vec![None; target.calls.len()],
        taken: vec![false; golden.calls.len()],
        told: golden.calls.iter().map(|call| call.stands_for.is_some()).collect(),
    };
    for (call, target) in golden.calls.iter().enumerate().filter_map(|(index, call)| Some((index, call.stands_for?))) {
        (pairing.partners[target], pairing.taken[call]) = (Some(Partner { call, loose: false }), true);
    }
    let roots = [0, 1].map(|side| pairing.trees[side].children[0].clone());
    pairing.descend(roots);
    // A wrapper that only one side has moves its children to another parent; module paths still find them.
    let open = |side: usize, is_open: &dyn Fn(usize) -> bool| -> Vec<usize> {
        let calls = &[target, golden][side].calls;
        let is_named = |call: usize| calls[call].site.kind != CallKind::Operator;
        (0..calls.len()).filter(|&call| is_open(call) && is_named(call)).collect()
    };
    let left = [open(0, &|call| pairing.partners[call].is_none()), open(1, &|call| !pairing.taken[call])];
    pairing.descend(left);
    pairing.partners
}

struct Tree {
    /// The roots first, then each call's children.
    children: Vec<Vec<usize>>,
    names: Vec<u64>,
    is_operator: Vec<bool>,
    /// The name together with the shapes that went in.
    signatures: Vec<u64>,
}

impl Tree {
    fn new(step: &Step) -> Self {
        let mut tree = Self {
            children: vec![Vec::new(); step.calls.len() + 1],
            names: vec![],
            is_operator: vec![],
            signatures: vec![],
        };
        for (index, call) in step.calls.iter().enumerate() {
            tree.children[call.parent.map_or(0, |parent| parent + 1)].push(index);
            let mut hasher = FxHasher::default();
            (call.site.kind, &call.site.name).hash(&mut hasher);
            tree.names.push(hasher.finish());
            tree.is_operator.push(call.site.kind == CallKind::Operator);
            for tensor in call.inputs.iter().filter_map(|slot| slot.value.tensor()).take(1) {
                tensor.layout.elements().hash(&mut hasher);
            }
            tree.signatures.push(hasher.finish());
        }
        // Threads interleave by chance, so each one's calls are kept together.
        tree.children[0].sort_by_key(|&call| step.calls[call].thread);
        tree
    }
}

struct Pairing {
    trees: [Tree; 2],
    partners: Vec<Option<Partner>>,
    taken: Vec<bool>,
    /// Golden calls whose partner was given, and whose children are yet to be paired.
    told: Vec<bool>,
}

impl Pairing {
    fn descend(&mut self, lists: [Vec<usize>; 2]) {
        let mut pending = vec![(lists, false)];
        while let Some((lists, inside_a_guess)) = pending.pop() {
            for (target, mut partner) in self.pair_siblings(&lists) {
                let was_told =
                    self.partners[target].is_some_and(|told| told.call == partner.call) && self.told[partner.call];
                self.told[partner.call] &= !was_told;
                if was_told {
                    partner.loose = false;
                } else if self.partners[target].is_some() || self.taken[partner.call] {
                    continue;
                }
                partner.loose |= inside_a_guess;
                (self.partners[target], self.taken[partner.call]) = (Some(partner), true);
                let children = [&self.trees[0].children[target + 1], &self.trees[1].children[partner.call + 1]];
                if children.iter().all(|children| !children.is_empty()) {
                    pending.push((children.map(Vec::clone), partner.loose));
                }
            }
        }
    }

    /// A call may come up more than once; its first pair is the best.
    fn pair_siblings(&self, lists: &[Vec<usize>; 2]) -> Vec<(usize, Partner)> {
        let keys = |of: fn(&Tree) -> &Vec<u64>| {
            [0, 1].map(|side| lists[side].iter().map(|&call| of(&self.trees[side])[call]).collect::<Vec<_>>())
        };
        let names = keys(|tree| &tree.names);
        if names[0] == names[1] {
            return lists[0].iter().zip(&lists[1]).map(|(&t, &call)| (t, Partner { call, loose: false })).collect();
        }
        let mut occurrences: FxHashMap<u64, [Vec<usize>; 2]> = FxHashMap::default();
        for side in 0..2 {
            for (&name, &call) in names[side].iter().zip(&lists[side]) {
                occurrences.entry(name).or_default()[side].push(call);
            }
        }
        // A module that is called once on each side is sure, wherever it stands.
        let is_module = |call: usize| !self.trees[0].is_operator[call];
        let sure = occurrences.values().filter(|[t, g]| t.len() == 1 && g.len() == 1 && is_module(t[0]));
        let mut pairs: Vec<_> = sure.map(|[t, g]| (t[0], Partner { call: g[0], loose: false })).collect();
        if lists[0].len() + lists[1].len() <= MAX_DIFFED {
            let [target, golden] = keys(|tree| &tree.signatures);
            for edit in capture_diff_slices(Algorithm::Myers, &target, &golden) {
                let DiffOp::Equal { old_index, new_index, len } = edit else { continue };
                pairs.extend((0..len).map(|offset| {
                    let [target, golden] = &occurrences[&names[0][old_index + offset]];
                    let in_order = target.binary_search(&lists[0][old_index + offset]).ok()
                        == golden.binary_search(&lists[1][new_index + offset]).ok();
                    let loose = target.len() != golden.len() || !in_order || !is_module(lists[0][old_index + offset]);
                    (lists[0][old_index + offset], Partner { call: lists[1][new_index + offset], loose })
                }));
            }
        }
        for [target, golden] in occurrences.values().filter(|[target, _]| !target.is_empty()) {
            let loose = target.len() != golden.len() || !is_module(target[0]);
            pairs.extend(target.iter().zip(golden).map(|(&t, &call)| (t, Partner { call, loose })));
        }
        pairs
    }
}
