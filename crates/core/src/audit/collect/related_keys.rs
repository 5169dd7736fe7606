//! Records keys that affect the advice or the rule for other keys. It includes the keys that
//! `MATCH` excludes, so that `MATCH` does not change the advice.

use hashbrown::{HashMap, HashSet};

use crate::audit::{input::ScannedKey, thresholds::*};
use crate::audit::{libraries::is_related_key, library_index::LibraryPatternId};
use crate::types::{Db, KeyType, Millis, hash_key};

#[derive(Default)]
pub struct RelatedKeyStats {
    /// The library patterns that keys match, and whether any of those keys has no TTL.
    library_keys: HashMap<(Db, LibraryPatternId), bool>,
    /// By type, the hashes of the excluded keys that may identify a library.
    excluded_hashes: [HashSet<u64>; KeyType::ALL.len()],
    /// The longest TTL of the strings with each prefix: a name's leading letters and one more byte.
    /// The audit reads no values, so only a common prefix relates an index to its entries.
    max_ttl_by_prefix: HashMap<(Db, Vec<u8>), Millis>,
}

impl RelatedKeyStats {
    pub fn add_key(
        &mut self,
        key: &ScannedKey,
        library: Option<LibraryPatternId>,
        is_included: bool,
    ) {
        let &ScannedKey { name, db, key_type, ttl, .. } = key;
        if let Some(id) = library {
            *self.library_keys.entry((db, id)).or_default() |= ttl.is_none();
        }
        let hashes = &mut self.excluded_hashes[key_type as usize];
        if !is_included && hashes.len() < MAX_RELATED_KEY_COUNT && is_related_key(name, key_type) {
            hashes.insert(hash_key(db, name));
        }
        if let Some(ttl) =
            ttl.filter(|&ttl| ttl > DEFAULT_RENEW_TTL_MS && key_type == KeyType::String)
        {
            let word =
                name.iter().take(MAX_PREFIX_WORD_LEN).take_while(|byte| byte.is_ascii_alphabetic());
            let prefix_len =
                if self.has_all_prefixes() { name.len().min(word.count() + 1) } else { 0 };
            let max_ttl =
                self.max_ttl_by_prefix.entry((db, name[..prefix_len].into())).or_default();
            *max_ttl = ttl.max(*max_ttl);
        }
    }

    /// Without `db`, it checks every database.
    pub fn has_library_key(&self, db: Option<Db>, id: LibraryPatternId) -> bool {
        match db {
            Some(db) => self.library_keys.contains_key(&(db, id)),
            None => self.library_keys.keys().any(|&(_, other_id)| other_id == id),
        }
    }

    pub fn has_persistent_key(&self, db: Db, id: LibraryPatternId) -> bool {
        self.library_keys.get(&(db, id)) == Some(&true)
    }

    pub fn may_have_excluded_key(&self, db: Db, name: &[u8], key_type: KeyType) -> bool {
        let hashes = &self.excluded_hashes[key_type as usize];
        hashes.len() == MAX_RELATED_KEY_COUNT || hashes.contains(&hash_key(db, name))
    }

    /// False if there were too many prefixes, so that any string may be under any prefix.
    pub fn has_all_prefixes(&self) -> bool {
        self.max_ttl_by_prefix.len() < MAX_TTL_PREFIX_COUNT
    }

    /// Returns an upper bound on the TTLs above `DEFAULT_RENEW_TTL_MS` of strings under `key_prefix`.
    pub fn find_max_ttl(&self, db: Db, key_prefix: &[u8]) -> Option<Millis> {
        let entries = self.max_ttl_by_prefix.iter().filter(|((entry_db, prefix), _)| {
            let overlaps = prefix.starts_with(key_prefix) || key_prefix.starts_with(prefix);
            *entry_db == db && (overlaps || !self.has_all_prefixes())
        });
        entries.map(|(_, &ttl)| ttl).max()
    }
}
