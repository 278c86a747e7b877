//! A small cache that threads share.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError};

use probe_core::error::Result;

/// Keeps the latest few of what is slow to make.
pub struct Latest<K, V> {
    entries: Mutex<VecDeque<(K, Arc<V>)>>,
    most: usize,
}

impl<K: PartialEq, V> Latest<K, V> {
    pub fn new(most: usize) -> Self {
        Self { entries: Mutex::default(), most }
    }

    pub fn get(&self, key: K, make: impl FnOnce() -> Result<V>) -> Result<Arc<V>> {
        let held = || self.entries.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, value)) = held().iter().find(|(known, _)| *known == key) {
            return Ok(value.clone());
        }
        let (value, mut held) = (Arc::new(make()?), held());
        held.truncate(self.most - 1);
        held.push_front((key, value.clone()));
        Ok(value)
    }
}
