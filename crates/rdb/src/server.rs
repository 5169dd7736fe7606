//! The server that wrote a file.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    Redis,
    Valkey,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ServerVersion {
    pub family: Family,
    /// The major and the minor version.
    pub release: (u32, u32),
    pub patch: u32,
}

impl ServerVersion {
    /// Returns the first release that wrote `rdb_version`, for a file that names no server.
    pub(crate) fn from_rdb_version(family: Family, rdb_version: u32) -> Self {
        let release = match (family, rdb_version) {
            (Family::Valkey, _) => (9, 0),
            (_, ..=6) => (2, 6),
            (_, 7) => (3, 2),
            (_, 8) => (4, 0),
            (_, 9) => (5, 0),
            (_, 10) => (7, 0),
            (_, 11) => (7, 2),
            (_, 12) => (7, 4),
            (_, 13) => (8, 6),
            (_, 14..) => (8, 8),
        };
        Self { family, release, patch: 0 }
    }

    /// Parses a version such as `7.2.4`.
    pub(crate) fn parse_release(family: Family, text: &str) -> Option<Self> {
        let mut components = text.split('.').map(|component| component.parse().ok());
        let release = (components.next()??, components.next()??);
        let patch = components.next().flatten().unwrap_or(0);
        // A development build has the version 255.255.255.
        (release.0 != 255).then_some(Self { family, release, patch })
    }

    pub(crate) fn is_redis_since(self, major: u32, minor: u32) -> bool {
        self.family == Family::Redis && self.release >= (major, minor)
    }

    pub(crate) fn is_valkey_since(self, major: u32, minor: u32) -> bool {
        self.family == Family::Valkey && self.release >= (major, minor)
    }

    /// Whether its snapshots have slot records in cluster mode.
    pub fn records_slots(self) -> bool {
        self.is_redis_since(7, 4) || self.is_valkey_since(8, 0)
    }

    /// Returns the bytes that cluster mode adds to the `MEMORY USAGE` of each key.
    pub fn get_cluster_key_overhead(self) -> u64 {
        // These releases link the keys of each slot in a list, and 7.2 counts one of its two pointers.
        match (self.release, self.records_slots()) {
            ((7, 0), _) => 16,
            ((7, _), false) => 8,
            _ => 0,
        }
    }
}

impl fmt::Display for ServerVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} {}.{}", self.family, self.release.0, self.release.1)
    }
}
