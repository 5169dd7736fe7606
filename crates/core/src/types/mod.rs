//! The types that every other module shares.

mod key_type;

pub use key_type::{KeyType, KeyTypeSet};

/// The number of a database.
pub type Db = i32;

/// A duration or a Unix time, in milliseconds.
pub type Millis = i64;

/// The properties of an existing key that rules evaluate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KeyState {
    pub key_type: KeyType,
    pub ttl: Option<Millis>,
    /// Whether it is a hash with a field TTL. That check can be slow, so this may be left false for
    /// a key that violates no rule.
    pub has_field_ttl: bool,
}

/// The `in-grace` file stores these hashes, so the function must not change.
pub fn hash_key(db: Db, name: &[u8]) -> u64 {
    xxhash_rust::xxh3::xxh3_64_with_seed(name, db as u64)
}
