//! Remembers the scores of recent windows, since agents send the same history on every turn.

use std::num::NonZeroUsize;
use std::sync::Mutex;

use lru::LruCache;
use sha2::{Digest, Sha256};

use crate::verdict::Probabilities;
use crate::window::Window;

type Key = [u8; 32];

/// One model's scores, under a digest of all else that decides them.
pub struct Cache(Option<Mutex<LruCache<Key, Vec<Probabilities>>>>);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Memory {
    Cached,
    /// Every window goes through the model.
    Fresh,
}

impl Cache {
    pub fn new(windows: usize) -> Self {
        Self(NonZeroUsize::new(windows).map(|windows| Mutex::new(LruCache::new(windows))))
    }

    /// There is none if the cache is not to be used.
    pub fn key(&self, prefix: &[u32], window: &Window, memory: Memory) -> Option<Key> {
        self.0.as_ref().filter(|_| memory == Memory::Cached)?;
        let tokens = prefix.iter().chain(&window.tokens).map(|&id| id as usize);
        let spans = window.spans.iter().flat_map(|span| [span.start, span.end]);
        let numbers = [prefix.len(), window.tokens.len()].into_iter().chain(tokens).chain(spans);
        Some(Sha256::digest(numbers.flat_map(usize::to_le_bytes).collect::<Vec<_>>()).into())
    }

    pub fn get(&self, key: &Key) -> Option<Vec<Probabilities>> {
        let found = self.0.as_ref()?.lock().ok()?.get(key).cloned();
        metrics::counter!("edic_cache_lookups_total", "result" => if found.is_some() { "hit" } else { "miss" })
            .increment(1);
        found
    }

    pub fn put(&self, key: Key, scores: &[Probabilities]) {
        if let Some(Ok(mut cache)) = self.0.as_ref().map(Mutex::lock) {
            cache.put(key, scores.to_vec());
        }
    }
}
