//! The caller's input to an audit.

use std::rc::Rc;

use super::server::ServerInfo;
use crate::policy::Policy;
use crate::policy::glob::Glob;
use crate::policy::observation::Observation;
use crate::types::{Db, KeyType, Millis};

#[derive(Clone, Default)]
pub struct Options {
    /// The active rules, or the rules to preview.
    pub policy: Rc<Policy>,
    /// Reports only on matching names. Scan the others too: a proposed rule must not cover them.
    pub match_pattern: Option<Glob>,
    /// The text of `match_pattern`, for the report.
    pub match_text: Option<Vec<u8>>,
    /// Reports only on this database. Each proposed rule then specifies it.
    pub db_filter: Option<Db>,
    /// If set, each hash without a TTL is probed for field TTLs.
    pub may_have_field_ttls: bool,
    /// The server's `MEMORY USAGE` excludes the key name, as in Valkey 8.1.0 to 8.1.3.
    pub usage_omits_names: bool,
    /// The Unix time that TTLs and the dates in names are relative to.
    pub time: Millis,
    pub server: ServerInfo,
    /// A replica's idle times ignore the reads that its primary serves.
    pub is_replica: bool,
    /// Determines which commands the report's next step uses.
    pub has_module: bool,
    pub observations: Vec<Observation>,
    /// The server may have observations, but denied access to them.
    pub has_unread_observations: bool,
    /// `None` gives each list its default length.
    pub shape_limit: Option<ShapeLimit>,
}

/// The value of `TOP` and `--top`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ShapeLimit(pub usize);

impl ShapeLimit {
    pub const ALL: Self = Self(usize::MAX);
}

impl std::str::FromStr for ShapeLimit {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.parse() {
            Ok(count @ 1..) => Ok(Self(count)),
            _ if text.eq_ignore_ascii_case("all") => Ok(Self::ALL),
            _ => Err("the number of shapes must be a positive integer or 'all'"),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct ScannedKey<'a> {
    pub name: &'a [u8],
    pub db: Db,
    pub key_type: KeyType,
    /// The remaining TTL. A key with 0 has expired, and is ignored.
    pub ttl: Option<Millis>,
    /// A string's byte count or a collection's element count. Only a count pass reads it.
    pub length: Option<u64>,
    /// `MEMORY USAGE`. Only a count pass reads it. A key with neither this nor `length` is probed.
    pub bytes: Option<u64>,
}

/// A field that the probe did not request, or that the server denied, keeps its default.
#[derive(Clone, Copy, Debug, Default)]
pub struct ProbeResult {
    /// `MEMORY USAGE`.
    pub bytes: Option<u64>,
    /// `OBJECT IDLETIME`.
    pub idle_seconds: Option<u64>,
    pub has_field_ttl: bool,
    /// The hash may have field TTLs, but they could not be read.
    pub has_unread_field_ttls: bool,
}

impl ProbeResult {
    /// The `OBJECT REFCOUNT` of a shared integer, whose idle time is not that of any one key.
    pub const SHARED_REFCOUNT: i64 = i32::MAX as i64;
}
