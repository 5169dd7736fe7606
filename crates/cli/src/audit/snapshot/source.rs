//! One snapshot as a source of keys: reads it into the spool, and presents its keys to the audit
//! as a live server would have at the time of the snapshot.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::Result;
use safestr_core::audit::{Audit, ProbeResult, ScannedKey};
use safestr_core::policy::duration::SECOND;
use safestr_core::types::{Db, Millis};
use safestr_rdb::{Key, Metadata, Reader};

use super::file::{SnapshotFile, describe_error};
use super::shards::KeySummary;
use super::spool::Spool;
use crate::audit::rate_limiter::RateLimiter;

/// The rate limit is applied after this many keys.
const THROTTLE_KEY_COUNT: u32 = 500;
/// Two readings of one idle time differ by at most this, if the server's clock ticks between them.
const IDLE_TOLERANCE_SECONDS: u64 = 2;

pub struct Snapshot {
    pub metadata: Metadata,
    /// The Unix time of the snapshot, or else of the file's last modification, rounded down.
    pub time_seconds: i64,
    pub spool_range: Range<u64>,
    pub keys: KeySummary,
    /// These two count only the selected databases.
    pub key_count: u64,
    pub expired_count: u64,
    pub has_idle_times: bool,
    pub has_field_ttls: bool,
    pub is_cluster_node: bool,
    may_share_integers: bool,
}

/// A server without `maxmemory` has one object for all keys with the same small integer. Its idle
/// time could make a counter that is in use appear unused. The file does not have that setting.
#[derive(Default)]
struct SharedIntegerCheck {
    first_idle_seconds: HashMap<u16, u64>,
    /// Two keys with the same integer have different idle times.
    has_distinct_idle_times: bool,
}

impl Snapshot {
    /// Returns only after it has verified the whole file.
    pub fn read_file(
        file: SnapshotFile,
        db_filter: Option<Db>,
        spool: &mut Spool,
        rate_limiter: &mut RateLimiter,
    ) -> Result<Self> {
        let mut reader = Reader::new(file.contents, file.contents_len).map_err(describe_error)?;
        let (start_offset, mut keys) = (spool.finish_block()?, KeySummary::new());
        let (mut key_count, mut expired_count) = (0, 0);
        let (mut has_idle_times, mut has_field_ttls) = (false, false);
        let mut shared_integers = SharedIntegerCheck::default();
        let get_time =
            |metadata: &Metadata| metadata.creation_seconds.unwrap_or(file.modification_seconds);
        let page_size = rate_limiter.limit_page_size(THROTTLE_KEY_COUNT);
        while let Some((key, metadata)) = reader.read_key().map_err(describe_error)? {
            keys.add_key(key.db, key.name);
            shared_integers.add_key(&key);
            if db_filter.is_some_and(|db| db != key.db) {
                continue;
            }
            if key.deadline.is_some_and(|deadline| deadline <= get_time(metadata) * SECOND) {
                expired_count += 1;
                continue;
            }
            has_idle_times |= key.idle_seconds.is_some();
            has_field_ttls |= key.has_field_ttl;
            spool.append_key(&key)?;
            key_count += 1;
            if key_count % u64::from(page_size) == 0 {
                rate_limiter.throttle_keys(page_size as usize)?;
            }
        }
        let metadata = *reader.metadata();
        let is_cluster_node = metadata.has_cluster_records
            || !metadata.server.records_slots() && keys.resembles_cluster_node();
        Ok(Self {
            metadata,
            time_seconds: get_time(&metadata),
            spool_range: start_offset..spool.finish_block()?,
            keys,
            key_count,
            expired_count,
            has_idle_times,
            has_field_ttls,
            is_cluster_node,
            may_share_integers: !shared_integers.has_distinct_idle_times,
        })
    }

    pub fn visit_key(&self, key: &Key, audit: &mut Audit) {
        let &Key { name, db, key_type, length, has_field_ttl, .. } = key;
        let cluster_overhead_bytes = self.metadata.server.get_cluster_key_overhead();
        let bytes =
            Some(key.memory_bytes + if self.is_cluster_node { cluster_overhead_bytes } else { 0 });
        let ttl = key.deadline.map(|deadline| self.compute_ttl(deadline));
        if let Some(probe) = audit.visit_key(&ScannedKey { name, db, key_type, ttl, length, bytes })
        {
            let may_be_shared_integer = key.shareable_integer.is_some() && self.may_share_integers;
            let idle_seconds = key.idle_seconds.filter(|_| !may_be_shared_integer);
            audit.complete_probe(
                probe,
                ProbeResult { bytes: None, idle_seconds, has_field_ttl, ..Default::default() },
            );
        }
    }

    /// Counts from the end of the snapshot's second. From its start, a key that was just set to one
    /// hour would have more than that, and so exceed a rule's `max 1h`.
    fn compute_ttl(&self, deadline: Millis) -> Millis {
        deadline.saturating_sub((self.time_seconds + 1) * SECOND).max(1)
    }
}

impl SharedIntegerCheck {
    fn add_key(&mut self, key: &Key) {
        if let (Some(integer), Some(idle_seconds)) = (key.shareable_integer, key.idle_seconds) {
            let first_idle_seconds =
                *self.first_idle_seconds.entry(integer).or_insert(idle_seconds);
            self.has_distinct_idle_times |=
                first_idle_seconds.abs_diff(idle_seconds) > IDLE_TOLERANCE_SECONDS;
        }
    }
}
