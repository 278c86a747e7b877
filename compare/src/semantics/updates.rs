//! What a weight held at each step of its run.

use probe_core::dump::Rank;
use probe_core::format::record::Weight;
use probe_core::value::Name;
use rustc_hash::FxHashMap;

/// A weight, with the step from which it held this. That is `None` for its first reading.
#[derive(Clone, Copy)]
pub struct Version<'a> {
    pub weight: &'a Weight,
    pub since: Option<u64>,
    /// How often it had changed by then.
    pub changes: usize,
}

#[derive(Default)]
pub struct Versions<'a> {
    /// By the address of the rank, the module and the name. In ascending order of their steps.
    later: FxHashMap<(usize, &'a Name, &'a Name), Vec<Version<'a>>>,
    ranks: Vec<usize>,
}

fn address(rank: &Rank) -> usize {
    std::ptr::from_ref(rank).addr()
}

impl<'a> Versions<'a> {
    pub fn add(&mut self, rank: &'a Rank) {
        if rank.updates.is_empty() || self.ranks.contains(&address(rank)) {
            return;
        }
        self.ranks.push(address(rank));
        for update in &rank.updates {
            for weight in &update.weights {
                let versions = self.later.entry((address(rank), &weight.module, &weight.name)).or_default();
                versions.push(Version { weight, since: Some(update.step), changes: versions.len() + 1 });
            }
        }
    }

    /// `first` is a weight of a rank that has been added.
    pub fn at(&self, rank: &Rank, first: &'a Weight, step: u64) -> Version<'a> {
        let later = self.later.get(&(address(rank), &first.module, &first.name)).map_or(&[][..], Vec::as_slice);
        let until_then = &later[..later.partition_point(|version| version.since <= Some(step))];
        until_then.last().copied().unwrap_or(Version { weight: first, since: None, changes: 0 })
    }
}
