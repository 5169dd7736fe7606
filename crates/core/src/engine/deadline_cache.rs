//! Lets an update in place under `renew` skip the rule lookup and the read of its key.
//!
//! Once a key has been read, its deadline shows until when further updates need no renewal. That
//! holds until a command other than an update modifies the key, and each of those removes or
//! shortens its entry. A missing entry costs only a read, so any entry may be evicted.

use std::hash::BuildHasher;

use hashbrown::DefaultHashBuilder;
use prefetch_index::prefetch_index;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::policy::duration::SECOND;
use crate::types::{Db, Millis};

/// The cache takes at most this fraction of the memory budget.
const BUDGET_DIVISOR: usize = 32;
const MIN_BUCKET_COUNT: usize = 8;

/// A name has one entry for all databases, since the filter does not know a command's database.
/// The default covers no update.
#[derive(Clone, Copy, Default)]
struct Entry {
    name_hash: u64,
    db: Db,
    /// The Unix time from which an update may need a renewal.
    valid_until_seconds: u32,
}

/// One CPU cache line.
#[derive(Clone, Copy, Default)]
#[repr(align(64))]
struct Bucket([Entry; 4]);

pub struct DeadlineCache {
    /// The bucket count is zero or a power of two.
    buckets: Vec<Bucket>,
    /// Random, so that no client can choose two names with one hash.
    seed: u64,
    /// The entries that were replaced while valid, since the cache last grew.
    eviction_count: usize,
}

impl Default for DeadlineCache {
    fn default() -> Self {
        let seed = DefaultHashBuilder::default().hash_one(0);
        Self { buckets: Vec::new(), seed, eviction_count: 0 }
    }
}

/// Rounds down. Returns 0 if the result is outside the range of `u32`.
fn to_seconds(time: Millis) -> u32 {
    (time / SECOND).try_into().unwrap_or(0)
}

impl Entry {
    fn covers_time(&self, time: Millis) -> bool {
        time < Millis::from(self.valid_until_seconds) * SECOND
    }
}

impl DeadlineCache {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.buckets.is_empty()
    }

    /// Starts to load the entry of `name`, so that the memory latency overlaps with the command.
    #[inline]
    pub fn prefetch_entry(&self, name: &[u8]) {
        if let Some((index, _)) = self.locate_name(name) {
            prefetch_index(&self.buckets, index);
        }
    }

    /// Whether an update at the time `get_time` needs no renewal.
    #[inline]
    pub fn covers_update(&mut self, db: Db, name: &[u8], get_time: impl Fn() -> Millis) -> bool {
        self.find_entry(name).is_some_and(|entry| entry.db == db && entry.covers_time(get_time()))
    }

    /// Records that updates from `now` until `valid_until` need no renewal. Returns whether the cache
    /// is too small, so that `resize_to_budget` should be called.
    pub fn insert_key(&mut self, db: Db, name: &[u8], now: Millis, valid_until: Millis) -> bool {
        if self.is_empty() {
            self.buckets = vec![Bucket::default(); MIN_BUCKET_COUNT];
        }
        let (index, name_hash) = self.locate_name(name).expect("the cache has buckets");
        let entries = self.buckets[index].0.iter_mut();
        let entry =
            entries.min_by_key(|entry| (entry.name_hash != name_hash, entry.valid_until_seconds));
        let entry = entry.expect("a bucket has entries");
        let is_eviction = entry.name_hash != name_hash && entry.covers_time(now);
        *entry = Entry { name_hash, db, valid_until_seconds: to_seconds(valid_until) };
        self.eviction_count += usize::from(is_eviction);
        is_eviction && self.eviction_count == self.buckets.len() / 2
    }

    /// Grows the cache if it has evicted many entries, and keeps it within its part of the budget.
    pub fn resize_to_budget(&mut self, budget_bytes: usize) {
        let max_bucket_count =
            (budget_bytes / BUDGET_DIVISOR / size_of::<Bucket>()).max(MIN_BUCKET_COUNT);
        let is_too_small = self.eviction_count >= self.buckets.len() / 2;
        let bucket_count = self.buckets.len() * if is_too_small { 4 } else { 1 };
        let bucket_count = bucket_count.min(1 << max_bucket_count.ilog2());
        if bucket_count != self.buckets.len() {
            *self = Self { buckets: vec![Bucket::default(); bucket_count], ..Self::default() };
        }
    }

    /// The key may have a new deadline, which needs no renewal until `get_valid_until`.
    pub fn shorten_entry(&mut self, name: &[u8], get_valid_until: impl FnOnce() -> Millis) {
        if let Some(entry) = self.find_entry(name) {
            entry.valid_until_seconds =
                entry.valid_until_seconds.min(to_seconds(get_valid_until()));
        }
    }

    #[inline]
    pub fn remove_key(&mut self, name: &(impl AsRef<[u8]> + ?Sized)) {
        if !self.is_empty() {
            self.shorten_entry(name.as_ref(), || 0);
        }
    }

    #[inline]
    fn find_entry(&mut self, name: &[u8]) -> Option<&mut Entry> {
        let (index, name_hash) = self.locate_name(name)?;
        self.buckets[index].0.iter_mut().find(|entry| entry.name_hash == name_hash)
    }

    /// The index of the name's bucket, and the name's hash.
    #[inline]
    fn locate_name(&self, name: &[u8]) -> Option<(usize, u64)> {
        let mask = self.buckets.len().checked_sub(1)?;
        let name_hash = xxh3_64_with_seed(name, self.seed);
        Some((name_hash as usize & mask, name_hash))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cache_grows_with_its_working_set_and_stays_within_its_budget() {
        let mut cache = DeadlineCache::default();
        // Returns the hits in the last of ten rounds of updates, and the cache's bytes.
        let mut update_keys = |key_count: u32, budget_bytes| {
            let mut hit_count = 0;
            for index in (0..10).flat_map(|_| 0..key_count) {
                let name = index.to_le_bytes();
                hit_count *= u32::from(index > 0);
                if cache.covers_update(0, &name, || 0) {
                    hit_count += 1;
                } else if cache.insert_key(0, &name, 0, SECOND) {
                    cache.resize_to_budget(budget_bytes);
                }
            }
            cache.resize_to_budget(budget_bytes);
            (hit_count, size_of_val(&cache.buckets[..]))
        };
        assert_eq!(update_keys(4, 64 << 20), (4, 512));
        assert!(update_keys(5_000, 64 << 20).0 > 4_500);
        assert_eq!(update_keys(200_000, 64 << 20).1, 2 << 20);
        assert_eq!(update_keys(4, 1 << 20).1, 32 << 10);
    }
}
