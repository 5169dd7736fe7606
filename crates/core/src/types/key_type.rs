//! The types of keys, and the sets of them that rules cover.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum KeyType {
    String,
    List,
    Set,
    ZSet,
    Hash,
    Stream,
    /// A module's type, or one newer than this list. Only `type any` covers it.
    Other,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct KeyTypeSet(u8);

impl KeyType {
    pub const ALL: [Self; 7] =
        [Self::String, Self::List, Self::Set, Self::ZSet, Self::Hash, Self::Stream, Self::Other];

    pub fn name(self) -> &'static str {
        match self {
            Self::String => "string",
            Self::List => "list",
            Self::Set => "set",
            Self::ZSet => "zset",
            Self::Hash => "hash",
            Self::Stream => "stream",
            Self::Other => "other",
        }
    }
}

impl KeyTypeSet {
    pub const NONE: Self = Self(0);
    pub const STRING: Self = Self::NONE.with_type(KeyType::String);
    pub const ANY: Self = Self((1 << KeyType::ALL.len()) - 1);

    /// Parses one element of a `type` list.
    pub fn parse_name(name: &[u8]) -> Option<Self> {
        let matches_name = |candidate: &str| name.eq_ignore_ascii_case(candidate.as_bytes());
        match KeyType::ALL.into_iter().find(|key_type| matches_name(key_type.name())) {
            Some(KeyType::Other) | None => matches_name("any").then_some(Self::ANY),
            Some(key_type) => Some(Self::NONE.with_type(key_type)),
        }
    }

    pub const fn with_type(self, key_type: KeyType) -> Self {
        Self(self.0 | 1 << key_type as u8)
    }

    pub fn union(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub fn intersection(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    #[inline]
    pub fn contains(self, key_type: KeyType) -> bool {
        self.with_type(key_type) == self
    }

    pub fn iter(self) -> impl Iterator<Item = KeyType> {
        KeyType::ALL.into_iter().filter(move |&key_type| self.contains(key_type))
    }
}

/// Formats the value of `type` in a rule.
impl fmt::Display for KeyTypeSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.contains(KeyType::Other) {
            return f.write_str("any");
        }
        f.write_str(&self.iter().map(KeyType::name).collect::<Vec<_>>().join(","))
    }
}
