//! Where a step computes attention, and which of its values may be q, k, v, a rope's tables and the result.

use std::hash::BuildHasher;

use probe_core::dump::{Call, Phase, Side, Step};
use probe_core::format::record::CallKind;
use probe_core::value::{Slot, Stats, Tensor};
use rustc_hash::{FxBuildHasher, FxHashMap};
use serde::{Deserialize, Serialize};

use super::roles::Role;
use super::{paths, rope, slots};

/// A kernel takes q, k and v.
const KERNEL_OPERANDS: usize = 3;

/// The same for the same call in every step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SiteId(u64);

/// The same for the same value of a site in every step and layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ValueId(u64);

/// A call whose own code mixes tokens: a module between its projections, an engine's kernel, or an operator.
#[derive(Clone)]
pub struct Site {
    pub id: SiteId,
    pub layer: Option<u32>,
    pub is_operator: bool,
    /// In the order of execution.
    pub values: Vec<SiteValue>,
}

#[derive(Clone, Copy)]
pub struct SiteValue {
    pub id: ValueId,
    pub purpose: Purpose,
    pub call: usize,
    pub side: Side,
    pub slot: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// It may hold q, k, v or a gate.
    Operand,
    /// It may hold a rope's cosines or sines.
    Table,
    Result,
    /// One child made it and another took it, as a norm takes q from its projection.
    Intermediate,
}

impl SiteValue {
    pub fn tensor<'a>(&self, step: &'a Step) -> Option<&'a Tensor> {
        step.calls[self.call].slots(self.side)[self.slot].value.tensor()
    }
}

impl Site {
    pub fn result(&self) -> Option<&SiteValue> {
        self.values.iter().find(|value| value.purpose == Purpose::Result)
    }
}

/// `roles` has one for each call of the step.
pub fn sites(step: &Step, roles: &[Role]) -> Vec<Site> {
    let is_attention = |call: usize| roles[call] == Role::Attention;
    let children = child_modules(step);
    let is_kernel = |call: usize| {
        let own = &step.calls[call];
        children[call].is_empty()
            && own.parent.is_some_and(is_attention)
            && own.site.kind == CallKind::Module
            && floats(own, Side::Inputs).count() >= KERNEL_OPERANDS
            && !rope::rotates(&own.site.name, &own.site.class)
    };
    let mixes_tokens =
        |call: usize| step.calls[call].phase() == Phase::Forward && (is_attention(call) || is_kernel(call));
    // A child that gives no floats only chooses keys, as a sparse attention's indexer does.
    let does_the_work = |&child: &usize| mixes_tokens(child) && gives_floats(&step.calls[child]);
    let is_site = |call: usize| mixes_tokens(call) && !children[call].iter().any(does_the_work);
    sites_where(step, &children, |call, _| is_site(call))
}

/// The same sites in another step, without working its roles out.
pub fn sites_again(step: &Step, is_known: impl Fn(SiteId) -> bool) -> Vec<Site> {
    sites_where(step, &child_modules(step), |_, id| is_known(id))
}

fn child_modules(step: &Step) -> Vec<Vec<usize>> {
    let mut children = vec![Vec::new(); step.calls.len()];
    for (index, call) in step.calls.iter().enumerate() {
        if let (Some(parent), CallKind::Module) = (call.parent, call.site.kind) {
            children[parent].push(index);
        }
    }
    children
}

fn sites_where(step: &Step, children: &[Vec<usize>], is_site: impl Fn(usize, SiteId) -> bool) -> Vec<Site> {
    let (mut sites, mut repeats) = (Vec::new(), FxHashMap::<u64, u32>::default());
    for (index, call) in step.calls.iter().enumerate() {
        let module = step.module_of(index);
        let name = FxBuildHasher.hash_one((module, &call.site.name));
        let repeat = repeats.entry(name).and_modify(|count| *count += 1).or_default();
        let id = SiteId(FxBuildHasher.hash_one((name, *repeat)));
        if is_site(index, id) {
            sites.push(Site {
                id,
                layer: module.and_then(|module| paths::layer_number(module)),
                is_operator: call.site.kind == CallKind::Operator,
                values: values_of(step, index, &children[index]),
            });
        }
    }
    sites
}

/// Each with its place among the slots.
fn floats(call: &Call, side: Side) -> impl Iterator<Item = (usize, &Tensor)> {
    let is_float = |tensor: &Tensor| tensor.layout.dtype.is_float() || tensor.layout.dtype.name() == "complex64";
    let unmasked = call.slots(side).iter().enumerate().filter(|(_, slot)| !slots::is_mask(slot));
    unmasked.filter_map(move |(index, slot)| Some((index, slot.value.tensor().filter(|tensor| is_float(tensor))?)))
}

fn gives_floats(call: &Call) -> bool {
    let first = call.outputs.iter().find_map(|slot| slot.value.tensor());
    first.is_none_or(|tensor| tensor.layout.dtype.is_float())
}

/// Also where the axes were moved, which changes a hash and the last digits of a sum.
fn have_same_elements(a: &Tensor, b: &Tensor) -> bool {
    let are_alike =
        |(a, b): (Stats, Stats)| (a.min, a.max) == (b.min, b.max) && (a.norm - b.norm).abs() <= 1e-6 * a.norm;
    a.layout.elements() == b.layout.elements() && a.stats.zip(b.stats).is_some_and(are_alike)
}

fn values_of(step: &Step, site: usize, children: &[usize]) -> Vec<SiteValue> {
    let mut values = Vec::<SiteValue>::new();
    let add = |values: &mut Vec<SiteValue>, call: usize, side: Side, slot: usize, purpose: Purpose| {
        let child = (call != site).then(|| paths::last_part(&step.calls[call].site.name));
        let Slot { name, .. } = &step.calls[call].slots(side)[slot];
        let mut id = ValueId(FxBuildHasher.hash_one((child, name)));
        // A norm that q and k share is called twice.
        while values.iter().any(|value| value.id == id) {
            id = ValueId(FxBuildHasher.hash_one(id));
        }
        values.push(SiteValue { id, purpose, call, side, slot });
    };

    let own = &step.calls[site];
    for (place, (slot, _)) in floats(own, Side::Inputs).enumerate() {
        if children.is_empty() && place < KERNEL_OPERANDS {
            add(&mut values, site, Side::Inputs, slot, Purpose::Operand);
        } else if place > 0 {
            add(&mut values, site, Side::Inputs, slot, Purpose::Table);
        }
    }

    // The result is the last value that the site's own code made and handed to a child.
    let mut result = None;
    for &child in children {
        let call = &step.calls[child];
        if let Some((slot, tensor)) = floats(call, Side::Inputs).next() {
            let is_handed = |other: &Tensor| have_same_elements(other, tensor);
            match values.iter_mut().find(|value| value.tensor(step).is_some_and(is_handed)) {
                Some(earlier) => earlier.purpose = Purpose::Intermediate,
                None if floats(own, Side::Inputs).any(|(_, given)| is_handed(given)) => {}
                // Scores and the heads that go into a norm have four dimensions.
                None if tensor.layout.shape.len() <= 3 => {
                    result = Some(values.len());
                    add(&mut values, child, Side::Inputs, slot, Purpose::Intermediate);
                }
                None => {}
            }
        }
        let is_rope = rope::rotates(&call.site.name, &call.site.class);
        for (slot, tensor) in floats(call, Side::Outputs) {
            let is_rotated = floats(call, Side::Inputs).any(|(_, input)| input.layout.shape == tensor.layout.shape);
            let purpose = if is_rope && !is_rotated { Purpose::Table } else { Purpose::Operand };
            add(&mut values, child, Side::Outputs, slot, purpose);
        }
    }
    match (result, floats(own, Side::Outputs).next()) {
        (Some(result), _) => {
            values[result].purpose = Purpose::Result;
            values.truncate(result + 1);
        }
        (None, Some((slot, _))) => add(&mut values, site, Side::Outputs, slot, Purpose::Result),
        (None, None) => {}
    }
    values
}
