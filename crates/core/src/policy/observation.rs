//! What `audit` rules have seen an application do. The engine records it, and the audit uses it.

use crate::types::{Db, KeyType};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Behavior {
    /// It removed a key's TTL with `PERSIST` or a `PERSIST` option.
    Persisted,
    /// It created a key again after the key had expired, and gave it no TTL.
    Recreated,
}

/// One key that represents `count` occurrences on keys with similar names.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Observation {
    pub behavior: Behavior,
    pub db: Db,
    pub key_type: KeyType,
    pub key: Box<[u8]>,
    pub count: u64,
}

impl Behavior {
    pub const ALL: [Self; 2] = [Self::Persisted, Self::Recreated];

    pub fn name(self) -> &'static str {
        match self {
            Self::Persisted => "persisted",
            Self::Recreated => "recreated",
        }
    }
}
