//! The limitations of a report, and their causes.

use std::collections::BTreeSet;
use std::fmt;
use std::time::{Duration, UNIX_EPOCH};

use safestr_core::audit::format::format_count;
use safestr_core::types::Db;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub enum Note {
    /// The first and the last of a range of slots.
    MissingSlots(usize, usize),
    OnlyClusterNode,
    Snapshot {
        earliest_unix_seconds: i64,
        latest_unix_seconds: i64,
        expired_count: u64,
    },
    NoSnapshotTime,
    NoChecksum,
    /// The server whose memory layout they assume.
    SnapshotSizes(String),
    ModuleSizes,
    NoSavedIdleTimes,
    ReplicatedSnapshot,
    OnlyNode,
    OnlyDb(Db),
    OnlyMatching(String),
    NoSelect,
    NoRules,
    NoObservations,
    RulesDiffer,
    EstimatedSizes,
    NoSizes,
    NoIdleTimes,
    ReplicaIdleTimes,
    ReplicaUnchecked,
    RoleUnknown,
    NoFieldTtls,
}

/// A set, so each note is printed once however many shards or keys it applies to.
pub type Notes = BTreeSet<Note>;

impl fmt::Display for Note {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::MissingSlots(first_slot, last_slot) => {
                return write!(f, "This report is partial: slots {first_slot} to {last_slot} have no keys, so a shard appears to be missing, and a rule may cover more there. Give the snapshots of all shards.");
            }
            Self::OnlyClusterNode => "This report is partial if the cluster has other shards, and a rule may cover more there. Give the snapshots of all shards.",
            &Self::Snapshot { earliest_unix_seconds, latest_unix_seconds, expired_count } => {
                let [earliest_time, latest_time] = [earliest_unix_seconds, latest_unix_seconds].map(format_time);
                if earliest_time == latest_time {
                    write!(f, "TTLs count from the time of the snapshot, {earliest_time}.")?;
                } else {
                    write!(f, "TTLs count from the time of each snapshot, between {earliest_time} and {latest_time}.")?;
                }
                if expired_count == 0 {
                    return Ok(());
                }
                return write!(f, " Keys that had expired by then are left out: {}.", format_count(expired_count));
            }
            Self::NoSnapshotTime => "A snapshot does not record its time, so its file's modification time is used.",
            Self::NoChecksum => "A snapshot has no checksum, so damage to its names or TTLs would not be detected.",
            Self::SnapshotSizes(server) => return write!(f, "Sizes are estimates for {server}; --redis-server measures them."),
            Self::ModuleSizes => "Only a module knows the memory of its values, so their sizes may be too low, and the memory that is not in keys too high.",
            Self::ReplicatedSnapshot => "A snapshot may be a replica's, whose idle times ignore the reads that its primary serves, so a long idle time is no sign of a leak. Audit the primary to use it.",
            Self::NoSavedIdleTimes => "A snapshot has no idle times, which only a server with an LRU maxmemory-policy saves.",
            Self::OnlyNode => "Only this node was read. If it has other shards, a rule may cover more there.",
            Self::OnlyDb(db) => return write!(f, "Only database {db} was read."),
            Self::OnlyMatching(pattern) => return write!(f, "Only the keys that match {pattern} are counted."),
            Self::NoSelect => "SELECT is denied or has no effect, so only database 0 was read.",
            Self::NoRules => "SAFE.POLICY LIST is denied, so the server's rules are left out. Give them with --rules.",
            Self::NoObservations => "SAFE.LOG is denied, so what the audit rules have seen is unknown, and no shape is a leak.",
            Self::RulesDiffer => "The shards have different rules, and the report uses one shard's. Run safestr diff.",
            Self::EstimatedSizes => "MEMORY USAGE is not available, so sizes are guessed from lengths.",
            Self::NoSizes => "MEMORY USAGE is not available, so sizes leave out the values. Use the key counts instead.",
            Self::NoIdleTimes => "OBJECT IDLETIME is not available, so there are no idle times.",
            Self::ReplicaIdleTimes => "A replica was read, and its idle times ignore the reads that its primary serves.",
            Self::ReplicaUnchecked => "INFO is not available, so it is not known whether the replica is up to date.",
            Self::RoleUnknown => "HELLO, INFO and ROLE are not available, so it is not known whether the server is an outdated replica.",
            Self::NoFieldTtls => "Field TTLs could not be read, so a hash that has them may count as having no TTL. No such shape is a leak.",
        })
    }
}

fn format_time(unix_seconds: i64) -> String {
    let time = UNIX_EPOCH + Duration::from_secs(unix_seconds.max(0).cast_unsigned());
    humantime::format_rfc3339_seconds(time).to_string()
}
