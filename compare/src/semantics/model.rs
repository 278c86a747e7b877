//! What holds for every step of a run: the shapes of its weights, and what its modules are.

use std::sync::Arc;

use probe_core::dump::Rank;
use probe_core::error::Result;
use probe_core::format::record::{CallKind, Site, Weight};
use probe_core::value::{Name, Shape, Stats};
use rustc_hash::{FxHashMap, FxHashSet};

use super::borrowed::Borrowed;
use super::callee::{Address, Callee, Spelling};
use super::paths;
use super::roles::Role;
use crate::base::Both;

pub(super) struct WeightShape {
    pub name: Name,
    pub shape: Shape,
    pub is_integer: bool,
    stats: Option<Stats>,
}

pub struct Model {
    /// By module. A weight that ranks hold in several shapes is listed in each.
    weights: FxHashMap<Name, Vec<WeightShape>>,
    /// Modules that keep their weights in a base layer, beside an adapter's.
    adapted: FxHashSet<Name>,
    /// The rows of the largest embedding.
    pub vocabulary: u64,
    pub borrowed: Borrowed,
    /// The own path of each block that goes by a borrowed one.
    block_names: FxHashMap<Name, Name>,
    class: Name,
    class_roles: FxHashMap<Name, Role>,
    /// Those of the first step, which most steps repeat.
    callees: FxHashMap<Name, Arc<Callee>>,
}

impl Model {
    pub fn of_both(ranks: Both<&[Rank]>, borrowed: Both<Borrowed>) -> Result<Both<Arc<Self>>> {
        let (target, golden) = (Self::of(ranks.target, borrowed.target)?, Self::of(ranks.golden, borrowed.golden)?);
        Ok(Both::new(target, golden).map(Arc::new))
    }

    pub fn of(ranks: &[Rank], borrowed: Borrowed) -> Result<Self> {
        let first_step = ranks[0].steps.first().map(|&step| ranks[0].step(step)).transpose()?.unwrap_or_default();
        let root = first_step.calls.iter().map(|call| &call.site).find(|site| site.kind == CallKind::Module);
        let blocks = borrowed.paths.iter().filter(|(_, path)| paths::layer_of(path.as_str()) == Some(path.as_str()));
        let class_roles = ranks.iter().flat_map(|rank| &rank.class_roles);
        let mut model = Self {
            weights: FxHashMap::default(),
            adapted: FxHashSet::default(),
            vocabulary: ranks.iter().map(Rank::vocabulary).max().unwrap_or(0),
            block_names: blocks.map(|(own, path)| (path.clone(), own.clone())).collect(),
            class: root.map(|root| borrowed.classes.get(&root.name).unwrap_or(&root.class).clone()).unwrap_or_default(),
            class_roles: class_roles.map(|(class, &role)| (class.clone(), role.into())).collect(),
            borrowed,
            callees: FxHashMap::default(),
        };
        ranks.iter().flat_map(|rank| &rank.weights).for_each(|weight| model.add_weight(weight));
        for call in &first_step.calls {
            model.callees.insert(call.site.name.clone(), model.callee(&call.site));
        }
        Ok(model)
    }

    fn add_weight(&mut self, weight: &Weight) {
        let layout = &weight.tensor.layout;
        // An engine's adapter uses the weights of its base layer, and does not call that.
        let holder = paths::holder_of_base_layer(weight.module.as_str()).map(Name::from);
        self.adapted.extend(holder.clone());
        for module in [weight.module.clone()].into_iter().chain(holder) {
            let known = self.weights.entry(module).or_default();
            if !known.iter().any(|other| other.name == weight.name && other.shape == layout.shape) {
                let (name, shape) = (weight.name.clone(), layout.shape.clone());
                known.push(WeightShape {
                    name,
                    shape,
                    is_integer: layout.dtype.is_integer(),
                    stats: weight.tensor.stats,
                });
            }
        }
    }

    pub(super) fn callee(&self, site: &Site) -> Arc<Callee> {
        if let Some(known) = self.callees.get(&site.name)
            && (known.kind, &known.class) == (site.kind, &site.class)
        {
            return known.clone();
        }
        let (path, class) = if site.kind == CallKind::Module {
            (self.address_of(&site.name).0, self.borrowed.classes.get(&site.name).unwrap_or(&site.class))
        } else {
            (site.name.clone(), &site.class)
        };
        let spelling = Spelling { path: path.as_str(), class: class.as_str(), model_class: self.class.as_str() };
        let mut callee = Callee::new(site, spelling, self.class_roles.get(&site.class).copied());
        if let Some(block) = &mut callee.block
            && let Some(own) = self.block_names.get(&block.name)
        {
            block.name = own.clone();
        }
        Arc::new(callee)
    }

    /// A module that has borrowed no path lies inside the nearest one that has.
    pub fn address_of(&self, module: &Name) -> Address {
        if self.borrowed.paths.is_empty() {
            return Address(module.clone());
        }
        let within = |outer: &str| {
            let path = self.borrowed.paths.get(&Name::from(outer))?;
            Some(format!("{path}{}", &module.as_str()[outer.len()..]).into())
        };
        let mut outwards = paths::outwards(module.as_str()).filter(|outer| !outer.is_empty());
        Address(outwards.find_map(within).unwrap_or_else(|| module.clone()))
    }

    pub(super) fn weights_of(&self, callee: &Callee) -> &[WeightShape] {
        match self.weights.get(&callee.name) {
            Some(weights) if callee.is_module() => weights,
            _ => &[],
        }
    }

    /// `None` if the run recorded no weights at all.
    pub fn has_weights(&self, callee: &Callee) -> Option<bool> {
        (!self.weights.is_empty()).then(|| !self.weights_of(callee).is_empty())
    }

    /// An engine may pad its vocabulary, or cut the padding off its logits.
    pub fn may_be_vocabulary(&self, width: usize) -> bool {
        self.vocabulary > 0 && 2 * width as u64 > self.vocabulary
    }

    pub fn first_weight(&self, callee: &Callee) -> Option<Stats> {
        self.weights_of(callee).first()?.stats
    }

    pub(super) fn has_base_layer(&self, callee: &Callee) -> bool {
        self.adapted.contains(&callee.name)
    }
}
