//! A map that forgets what has not been used for long, so that a server can run for ever.

use std::hash::Hash;

use rustc_hash::FxHashMap;

/// It holds two generations. Once the young one weighs as much as the limit, the old one is let go.
pub(super) struct Recent<K, V> {
    young: FxHashMap<K, V>,
    old: FxHashMap<K, V>,
    weight: usize,
    limit: usize,
}

impl<K: Hash + Eq + Clone, V> Recent<K, V> {
    pub fn new(limit: usize) -> Self {
        Self { young: FxHashMap::default(), old: FxHashMap::default(), weight: 0, limit }
    }

    pub fn get(&self, key: &K) -> Option<&V> {
        self.young.get(key).or_else(|| self.old.get(key))
    }

    pub fn insert(&mut self, key: K, value: V, weight: usize) {
        if self.weight >= self.limit {
            self.old = std::mem::take(&mut self.young);
            self.weight = 0;
        }
        self.old.remove(&key);
        if self.young.insert(key, value).is_none() {
            self.weight += weight;
        }
    }

    /// `weight` is what the value weighs now, if it is one that grows.
    pub fn take(&mut self, key: &K, weight: impl FnOnce(&V) -> usize) -> Option<V> {
        let Some(value) = self.young.remove(key) else { return self.old.remove(key) };
        self.weight = self.weight.saturating_sub(weight(&value));
        Some(value)
    }

    pub fn values(&self) -> impl Iterator<Item = &V> {
        self.old.values().chain(self.young.values())
    }

    pub fn clear(&mut self) {
        *self = Self::new(self.limit);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_keeps_what_is_in_use_and_stays_bounded() {
        let mut recent = Recent::new(10);
        for key in 1..1000 {
            recent.insert(key, (), 1);
            recent.insert(0, (), 1);
            assert!(recent.values().count() <= 20);
        }
        assert!(recent.get(&0).is_some() && recent.get(&995).is_some() && recent.get(&900).is_none());
    }
}
