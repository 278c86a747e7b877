//! A cache that threads share.

use std::collections::VecDeque;
use std::hash::Hash;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use probe_core::error::Result;
use rustc_hash::FxHashMap;

/// Knows all that someone still holds, and itself holds the latest few of what is slow to make.
pub struct Latest<K, V> {
    entries: Mutex<Entries<K, V>>,
    most: usize,
}

struct Entries<K, V> {
    known: FxHashMap<K, Weak<V>>,
    held: VecDeque<Arc<V>>,
    /// How many may be known before those that are gone are swept out.
    room: usize,
}

impl<K: Eq + Hash, V> Latest<K, V> {
    pub fn new(most: usize) -> Self {
        Self { entries: Mutex::new(Entries { known: FxHashMap::default(), held: VecDeque::new(), room: most }), most }
    }

    pub fn get(&self, key: K, make: impl FnOnce() -> Result<V>) -> Result<Arc<V>> {
        let entries = || self.entries.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(value) = entries().known.get(&key).and_then(Weak::upgrade) {
            return Ok(value);
        }
        let (value, mut entries) = (Arc::new(make()?), entries());
        if entries.known.len() >= entries.room {
            entries.known.retain(|_, value| value.strong_count() > 0);
            entries.room = self.most + 2 * entries.known.len();
        }
        entries.known.insert(key, Arc::downgrade(&value));
        entries.held.truncate(self.most - 1);
        entries.held.push_front(value.clone());
        Ok(value)
    }
}
