//! One rank's weights, by module.

use probe_compare::Both;
use probe_compare::align::View;
use probe_compare::explain::inspect::Subject;
use probe_compare::measure::weights::WeightPair;
use probe_core::dump::Rank;
use probe_core::value::{Name, Tensor};
use rustc_hash::FxHashMap;

#[derive(Default)]
pub struct Weights {
    pub all: Vec<Listed>,
    pub by_module: FxHashMap<Name, Vec<usize>>,
}

pub struct Listed {
    pub name: Name,
    /// For each dump, an index into its rank's weights.
    sides: Vec<Option<usize>>,
}

impl Weights {
    /// In a comparison, these are in the order of its `pairs`.
    pub fn new(ranks: &[&Rank], pairs: Option<&[WeightPair]>) -> Self {
        let mut weights = Self::default();
        let Some(pairs) = pairs else {
            for (index, weight) in ranks[0].weights.iter().enumerate() {
                weights.add(&weight.module, &weight.name, vec![Some(index)]);
            }
            return weights;
        };
        let index_of = |rank: &&Rank| -> FxHashMap<(Name, Name), usize> {
            rank.weights.iter().map(|weight| (weight.module.clone(), weight.name.clone())).zip(0..).collect()
        };
        let indexes: Vec<_> = ranks.iter().map(index_of).collect();
        for pair in pairs.iter().take_while(|pair| pair.update.replaces.is_none()) {
            let modules = [Some(pair.module.clone()), pair.golden_module.clone()];
            let sides =
                indexes.iter().zip(modules).map(|(index, module)| index.get(&(module?, pair.name.clone())).copied());
            weights.add(&pair.module, &pair.name, sides.collect());
        }
        weights
    }

    fn add(&mut self, module: &Name, name: &Name, sides: Vec<Option<usize>>) {
        self.by_module.entry(module.clone()).or_default().push(self.all.len());
        self.all.push(Listed { name: name.clone(), sides });
    }
}

impl Listed {
    /// One for each dump.
    pub fn tensors<'a>(&self, ranks: &[&'a Rank]) -> Vec<Option<&'a Tensor>> {
        self.sides.iter().zip(ranks).map(|(index, rank)| Some(&rank.weights[(*index)?].tensor)).collect()
    }

    pub fn subject<'a>(&self, ranks: &[&'a Rank]) -> Option<Subject<'a>> {
        let tensors = self.tensors(ranks);
        let view = |side: usize| Some(View::recorded(ranks.get(side)?, tensors[side]?));
        match (view(0), view(1)) {
            (Some(target), Some(golden)) => Some(Subject::of_pair(Both { target, golden }, view(0)?)),
            (target, golden) => target.or(golden).map(Subject::alone),
        }
    }
}
