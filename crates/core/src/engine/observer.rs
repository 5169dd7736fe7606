//! Records what `audit` rules see applications do, as evidence for the audit's advice.
//!
//! The engine has no shape catalog, so it keeps key names, and the audit finds their shapes. Names
//! that differ only in their ids share one entry, so that a busy shape does not displace a rare
//! one.

use std::hash::Hasher;

use hashlink::LruCache;
use xxhash_rust::xxh3::{Xxh3Default, xxh3_64_with_seed};

use crate::expiry::planner::KeyView;
use crate::keyspace::event::ServerEvent;
use crate::policy::observation::{Behavior, Observation};
use crate::types::{Db, KeyType};

/// Entries for each behavior that occurred once, and as many for each that occurred again.
const MAX_ENTRY_COUNT: usize = 128;
/// A longer name is truncated in the middle, which does not determine its shape.
const MAX_NAME_LEN: usize = 512;
/// A key's hash is overwritten after about this many later expirations.
const EXPIRED_SLOT_COUNT: usize = 1 << 14;

type Entries = LruCache<(Db, KeyType, u64), Observation>;

pub struct Observer {
    /// By behavior: single occurrences, and repeated ones. Names with words as ids each get an
    /// entry, and displace only the single ones.
    entries: [[Entries; 2]; Behavior::ALL.len()],
    /// The hashes of recently expired keys, direct-mapped. Empty until the first expiration.
    expired_hashes: Vec<u32>,
}

impl Default for Observer {
    fn default() -> Self {
        let entries = Behavior::ALL.map(|_| [(); 2].map(|()| LruCache::new(MAX_ENTRY_COUNT)));
        Self { entries, expired_hashes: Vec::new() }
    }
}

impl Observer {
    pub fn iter_observations(&self) -> impl Iterator<Item = &Observation> {
        self.entries.iter().flatten().flat_map(|entries| entries.iter().map(|(_, entry)| entry))
    }

    pub fn clear(&mut self) {
        *self = Self::default();
    }

    pub(super) fn record_expiration(&mut self, db: Db, name: &[u8]) {
        let (slot, hash) = hash_expired_key(db, name);
        self.expired_hashes.resize(EXPIRED_SLOT_COUNT, 0);
        self.expired_hashes[slot] = hash;
    }

    /// Called for a key that has no TTL at the end of its grace.
    pub(super) fn record_leak(&mut self, key: &KeyView) {
        let (slot, hash) = hash_expired_key(key.db, key.name);
        if let Some(expired_hash) =
            self.expired_hashes.get_mut(slot).filter(|stored_hash| **stored_hash == hash)
        {
            *expired_hash = 0;
            self.record_behavior(Behavior::Recreated, key);
        }
    }

    pub(super) fn record_behavior(&mut self, behavior: Behavior, key: &KeyView) {
        let &KeyView { db, name, key_type, .. } = key;
        let name: Box<[u8]> = match name.len().checked_sub(MAX_NAME_LEN) {
            None => name.into(),
            Some(excess_len) => {
                [&name[..MAX_NAME_LEN / 2], &name[MAX_NAME_LEN / 2 + excess_len..]].concat().into()
            }
        };
        let entry_key = (db, key_type, hash_without_ids(&name));
        let [single_entries, repeated_entries] = &mut self.entries[behavior as usize];
        let previous_entry =
            repeated_entries.remove(&entry_key).or_else(|| single_entries.remove(&entry_key));
        let count = previous_entry.map_or(1, |previous_entry| previous_entry.count + 1);
        let entries = if count == 1 { single_entries } else { repeated_entries };
        entries.insert(entry_key, Observation { behavior, db, key_type, key: name, count });
    }

    /// A flush or a swap of databases applies to their observations too.
    pub(super) fn handle_server_event(&mut self, event: ServerEvent) {
        if matches!(event, ServerEvent::Flushed(_) | ServerEvent::Swapped(..)) {
            self.expired_hashes.clear();
            for entries in self.entries.iter_mut().flatten() {
                for ((db, key_type, hash), entry) in
                    std::mem::replace(entries, LruCache::new(MAX_ENTRY_COUNT))
                {
                    event.map_db(db).map(|db| {
                        entries.insert((db, key_type, hash), Observation { db, ..entry })
                    });
                }
            }
        }
    }
}

/// Returns the key's slot, and a hash that is never 0, which marks an empty slot.
fn hash_expired_key(db: Db, name: &[u8]) -> (usize, u32) {
    let hash = xxh3_64_with_seed(name, db as u64);
    (hash as usize % EXPIRED_SLOT_COUNT, (hash >> u32::BITS) as u32 | 1)
}

/// Hashes the words and separators of `name`. Of a number only its presence counts, and of a token
/// its length. One digit after a word may be a version, as in `v2`, and counts as a letter.
fn hash_without_ids(name: &[u8]) -> u64 {
    let mut hasher = Xxh3Default::new();
    for run in name.chunk_by(|byte, next_byte| {
        byte.is_ascii_alphanumeric() == next_byte.is_ascii_alphanumeric()
    }) {
        let (word, digits) =
            run.split_at(run.iter().take_while(|byte| !byte.is_ascii_digit()).count());
        // A group of a UUID can resemble a number or a word.
        let is_uuid_group =
            matches!(run.len(), 4 | 8 | 12) && run.iter().all(u8::is_ascii_hexdigit);
        if !digits.iter().all(u8::is_ascii_digit) || is_uuid_group && name.contains(&b'-') {
            hasher.write_usize(run.len());
        } else if !word.is_empty() && digits.len() <= 1 {
            hasher.write(run);
        } else {
            hasher.write(word);
            hasher.write_u8(b'0');
        }
    }
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record_persist(observer: &mut Observer, name: &str) {
        let (name, key_type) = (name.as_bytes(), KeyType::String);
        let key = KeyView { db: 0, name, key_type, deadline: None, has_field_ttl: false };
        observer.record_behavior(Behavior::Persisted, &key);
    }

    fn has_prefix(observer: &Observer, prefix: &str) -> bool {
        observer.iter_observations().any(|entry| entry.key.starts_with(prefix.as_bytes()))
    }

    #[test]
    fn a_busy_shape_does_not_displace_a_rare_one() {
        let (mut observer, mut rng) = (Observer::default(), fastrand::Rng::with_seed(1));
        for name in ["rare:v1:7", "rare:v2:7", "twice:1", "twice:2"] {
            record_persist(&mut observer, name);
        }
        for index in 0..5_000 {
            let groups =
                [32, 16, 16, 16, 48].map(|bits| format!("{:01$x}", rng.u64(..1 << bits), bits / 4));
            record_persist(&mut observer, &format!("job:{}", groups.join("-")));
            record_persist(&mut observer, &format!("user{index}:{:032x}", rng.u128(..)));
        }
        assert!(has_prefix(&observer, "rare:v1") && has_prefix(&observer, "rare:v2"));
        for _ in 0..5_000 {
            let word: String = (0..9).map(|_| rng.lowercase()).collect();
            record_persist(&mut observer, &format!("cart:{word}"));
        }
        assert!(has_prefix(&observer, "twice:"));
        assert!(observer.iter_observations().count() <= 2 * MAX_ENTRY_COUNT);
    }

    #[test]
    fn observations_follow_a_swap_and_end_with_a_flush() {
        let mut observer = Observer::default();
        record_persist(&mut observer, "k:1");
        observer.handle_server_event(ServerEvent::Swapped(0, 3));
        observer.handle_server_event(ServerEvent::Flushed(Some(0)));
        assert!(observer.iter_observations().map(|entry| entry.db).eq([3]));
        observer.handle_server_event(ServerEvent::Flushed(None));
        assert_eq!(observer.iter_observations().count(), 0);
    }
}
