//! The server's memory and eviction policy, from `INFO`.

use super::format::format_size;
use super::thresholds::*;
use crate::policy::rule::escape_bytes;

/// The `INFO memory` fields of the usual consumers of memory outside keys.
const CONSUMER_FIELDS: [(&str, &[&str]); 4] = [
    ("cached scripts", &["used_memory_scripts"]),
    ("client buffers", &["mem_clients_normal"]),
    ("replication buffers", &["mem_replication_backlog", "mem_clients_slaves"]),
    ("the AOF buffer", &["mem_aof_buffer"]),
];

/// A field is `None` if the server does not report it. Sizes are sums over all shards.
#[derive(Clone, Debug, Default)]
pub struct ServerInfo {
    pub used_memory: Option<u64>,
    /// 0 means no limit.
    pub maxmemory: Option<u64>,
    pub maxmemory_policy: Option<String>,
    pub uptime_seconds: Option<u64>,
    /// Under a `*-lrm` policy, on any shard, only a write resets a key's idle time.
    pub has_lrm_policy: bool,
    overhead_bytes: Option<u64>,
    consumer_bytes: [u64; CONSUMER_FIELDS.len()],
}

/// The `server` section of a report.
#[derive(Clone, Debug, Default)]
pub struct ServerReport {
    pub info: ServerInfo,
    pub other_bytes: Option<u64>,
    pub notes: Vec<String>,
}

impl ServerInfo {
    /// `get_field` reads the sections `memory` and `server`.
    pub fn from_fields(get_field: impl Fn(&str) -> Option<String>) -> Self {
        let get_number = |name: &str| get_field(name)?.parse::<u64>().ok();
        let sum_fields = |names: &[&str]| names.iter().filter_map(|name| get_number(name)).sum();
        Self {
            used_memory: get_number("used_memory"),
            maxmemory: get_number("maxmemory"),
            maxmemory_policy: get_field("maxmemory_policy")
                .map(|policy| escape_bytes(policy.as_bytes())),
            uptime_seconds: get_number("uptime_in_seconds"),
            has_lrm_policy: get_field("maxmemory_policy").is_some_and(|name| name.ends_with("lrm")),
            overhead_bytes: get_number("used_memory_overhead"),
            consumer_bytes: CONSUMER_FIELDS.map(|(_, names)| sum_fields(names)),
        }
    }

    /// The policy of the result is `volatile-*` if either shard's is.
    pub fn merge_shard(self, other: Self) -> Self {
        let add_sizes =
            |left_size: Option<u64>, right_size: Option<u64>| left_size?.checked_add(right_size?);
        let is_unlimited = [self.maxmemory, other.maxmemory].contains(&Some(0));
        Self {
            used_memory: add_sizes(self.used_memory, other.used_memory),
            maxmemory: if is_unlimited {
                Some(0)
            } else {
                add_sizes(self.maxmemory, other.maxmemory)
            },
            uptime_seconds: self.uptime_seconds.max(other.uptime_seconds),
            has_lrm_policy: self.has_lrm_policy || other.has_lrm_policy,
            overhead_bytes: add_sizes(self.overhead_bytes, other.overhead_bytes),
            consumer_bytes: std::array::from_fn(|index| {
                self.consumer_bytes[index].saturating_add(other.consumer_bytes[index])
            }),
            maxmemory_policy: match (self.has_volatile_policy(), other.has_volatile_policy()) {
                (Some(true), _) | (_, Some(false)) => self.maxmemory_policy,
                _ => other.maxmemory_policy,
            },
        }
    }

    /// Whether only keys with a TTL can be evicted.
    pub fn has_volatile_policy(&self) -> Option<bool> {
        self.maxmemory_policy.as_ref().map(|policy| policy.starts_with("volatile-"))
    }
}

impl ServerReport {
    /// `key_bytes` is `None` unless it is the measured memory of all keys.
    pub fn new(info: ServerInfo, key_bytes: Option<u64>) -> Self {
        let consumers = CONSUMER_FIELDS.iter().map(|(name, _)| name).zip(info.consumer_bytes);
        let (consumer, consumer_bytes) =
            consumers.max_by_key(|&(_, bytes)| bytes).expect("CONSUMER_FIELDS is not empty");
        let other_bytes = match info.used_memory.zip(key_bytes) {
            // The size of the keys is an estimate, and may be too high.
            Some((used_memory, key_bytes)) => {
                Some(used_memory.saturating_sub(key_bytes).max(consumer_bytes))
            }
            None => info.overhead_bytes,
        };
        let mut notes = Vec::new();
        if let Some((other_bytes, used_memory)) = other_bytes.zip(info.used_memory)
            && other_bytes >= MIN_NOTED_OTHER_BYTES.max(used_memory / NOTED_OTHER_BYTES_RATIO)
        {
            let mut note =
                format!("{} is not in keys, so no TTL frees it", format_size(other_bytes));
            if consumer_bytes >= other_bytes / NOTED_OTHER_BYTES_RATIO {
                note += &format!("; {} of it is in {consumer}", format_size(consumer_bytes));
            }
            notes.push(note + ".");
        }
        if let (Some(true), Some(policy)) = (info.has_volatile_policy(), &info.maxmemory_policy) {
            notes.push(format!("Under {policy}, a key that gets a TTL can be evicted at once."));
        }
        Self { info, other_bytes, notes }
    }
}
