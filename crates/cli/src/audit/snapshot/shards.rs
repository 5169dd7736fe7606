//! Checks that snapshots are different shards, and whether they are all of a cluster's shards.
//!
//! A snapshot does not list the slots that its node owns, and before Redis 7.4 it does not show
//! cluster mode at all. So the checks use the slots and the hashes of its keys.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use safestr_core::types::{Db, hash_key};

use crate::server::cluster::{SLOT_COUNT, compute_slot};

/// An empty range of slots is not a coincidence if its probability is below this.
const SIGNIFICANCE_LEVEL: f64 = 1e-6;
const SAMPLE_KEY_COUNT: usize = 256;
/// Two files are copies of one shard if one key in this many is in both. Servers behind a proxy may
/// have a few keys in common, such as a health check's.
const MAX_SHARED_KEY_RATIO: usize = 10;

/// A summary of the keys of one or more files.
pub struct KeySummary {
    has_key_in_slot: Box<[bool; SLOT_COUNT]>,
    used_slot_count: usize,
    has_nonzero_db: bool,
    /// The lowest hashes of the keys.
    sample: BTreeSet<u64>,
    /// `sample` has every hash up to this one.
    max_sampled_hash: u64,
}

impl KeySummary {
    pub fn new() -> Self {
        Self {
            has_key_in_slot: Box::new([false; SLOT_COUNT]),
            used_slot_count: 0,
            has_nonzero_db: false,
            sample: BTreeSet::new(),
            max_sampled_hash: u64::MAX,
        }
    }

    pub fn add_key(&mut self, db: Db, name: &[u8]) {
        self.has_nonzero_db |= db != 0;
        if !self.uses_every_slot() {
            self.add_slot(compute_slot(name));
        }
        let hash = hash_key(db, name);
        if hash <= self.max_sampled_hash
            && self.sample.insert(hash)
            && self.sample.len() == SAMPLE_KEY_COUNT
        {
            self.max_sampled_hash = self.sample.pop_last().map_or(0, |last_hash| last_hash - 1);
        }
    }

    fn add_slot(&mut self, slot: usize) {
        self.used_slot_count += usize::from(!self.has_key_in_slot[slot]);
        self.has_key_in_slot[slot] = true;
    }

    pub fn add_slots(&mut self, other: &Self) {
        other.iter_used_slots().for_each(|slot| self.add_slot(slot));
    }

    fn iter_used_slots(&self) -> impl Iterator<Item = usize> {
        (0..SLOT_COUNT).filter(|&slot| self.has_key_in_slot[slot])
    }

    pub fn uses_every_slot(&self) -> bool {
        self.used_slot_count == SLOT_COUNT
    }

    /// Whether the keys are distributed as those of one node of a cluster with only database 0.
    pub fn resembles_cluster_node(&self) -> bool {
        !self.has_nonzero_db && self.find_missing_slots().is_some()
    }

    /// Returns the longest range of slots without a key, if there are too many keys for chance.
    pub fn find_missing_slots(&self) -> Option<RangeInclusive<usize>> {
        let (mut longest_range, mut start_slot) = (0..0, 0);
        for slot in self.iter_used_slots().chain([SLOT_COUNT]) {
            if slot - start_slot > longest_range.len() {
                longest_range = start_slot..slot;
            }
            start_slot = slot + 1;
        }
        // Each used slot had to miss that range, which could have started after any of them.
        let miss_probability = 1.0 - longest_range.len() as f64 / SLOT_COUNT as f64;
        let used_slot_count = self.used_slot_count as f64;
        let probability = (used_slot_count + 1.0) * miss_probability.powf(used_slot_count);
        (probability < SIGNIFICANCE_LEVEL).then(|| longest_range.start..=longest_range.end - 1)
    }

    pub fn find_shared_slot(&self, other: &Self) -> Option<usize> {
        self.iter_used_slots().find(|&slot| other.has_key_in_slot[slot])
    }

    pub fn shares_keys(&self, other: &Self) -> bool {
        let range = ..=self.max_sampled_hash.min(other.max_sampled_hash);
        let compared_key_count =
            self.sample.range(range).count().min(other.sample.range(range).count());
        let shared_key_count = self.sample.intersection(&other.sample).count();
        shared_key_count > 0 && shared_key_count * MAX_SHARED_KEY_RATIO >= compared_key_count
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn summarize_keys(ids: std::ops::Range<u32>, slot_filter: fn(usize) -> bool) -> KeySummary {
        let mut summary = KeySummary::new();
        let names = ids.map(|id| format!("user:{id}").into_bytes());
        names
            .filter(|name| slot_filter(compute_slot(name)))
            .for_each(|name| summary.add_key(0, &name));
        summary
    }

    #[test]
    fn slots_equal_those_of_cluster_keyslot() {
        for (name, slot) in [("foo", 12_182), ("a{foo}{b}", 12_182), ("{}foo", 9_500), ("", 0)] {
            assert_eq!(compute_slot(name.as_bytes()), slot, "{name}");
        }
    }

    #[test]
    fn only_an_improbable_range_of_empty_slots_is_missing() {
        for key_count in [0, 1, 5, 30, 100, 1_000, 50_000] {
            assert_eq!(summarize_keys(0..key_count, |_| true).find_missing_slots(), None);
        }
        assert!(summarize_keys(0..100, |slot| slot < 5_461).resembles_cluster_node());
        let summary = summarize_keys(0..50_000, |slot| !(700..800).contains(&slot));
        let range = summary.find_missing_slots().unwrap();
        assert!((690..=700).contains(range.start()) && (799..810).contains(range.end()));
    }

    #[test]
    fn files_share_keys_only_above_the_overlap_threshold() {
        let summary = summarize_keys(0..10_000, |_| true);
        for (ids, expected) in
            [(0..10_000, true), (7_000..17_000, true), (9_990..20_000, false), (0..0, false)]
        {
            assert_eq!(summary.shares_keys(&summarize_keys(ids, |_| true)), expected);
        }
    }
}
