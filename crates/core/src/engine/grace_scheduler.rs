//! Keeps the keys in grace within a memory limit, and returns those that are due.

use std::rc::Rc;

use hashbrown::HashSet;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::grace_clock::{GraceClock, TICK_INTERVAL_MS};
use super::grace_queue::{Cause, GraceQueue, PageKey, QueueClass, QueueEntry, get_due_time};
use super::write_source::{FlagStatus, WriteSource};
use crate::expiry::planner::KeyView;
use crate::keyspace::event::{EventSupport, ServerEvent};
use crate::keyspace::scan::{KeyspaceScan, ScanStep};
use crate::keyspace::{Keyspace, RetainedName};
use crate::policy::rule::{Rule, Settings};
use crate::syntax::token::PackedToken;
use crate::types::{Db, Millis, hash_key};

/// How often work that must write checks whether it may, and how often memory is measured.
pub const RETRY_INTERVAL_MS: Millis = 100;
/// How far a replica may lag behind its primary's repairs before a key counts as dropped.
const MAX_REPLICATION_LAG_MS: Millis = 5_000;
const MAX_QUEUE_BYTES: usize = 64 << 20;
const MIN_QUEUE_BYTES: usize = 64 << 10;
const MIN_ENFORCED_KEYS: usize = 8;
/// Each set of key hashes has at most one entry for this many bytes of the queue's limit.
const BYTES_PER_HASH: usize = 32;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum DequeueReason {
    Due,
    QueueFull,
}

#[derive(Clone, Copy, Default)]
pub struct QueueStats {
    /// Keys that a full queue repaired before the end of their grace.
    pub early_repair_count: u64,
    /// Keys that a full queue discarded.
    pub dropped_count: u64,
}

pub struct GraceScheduler<K: Keyspace> {
    support: EventSupport,
    queue: GraceQueue,
    clock: GraceClock,
    /// The grace clock's time of the last promotion. No key's grace starts before it.
    promotion_time: Millis,
    max_bytes: usize,
    /// A `volatile-*` policy cannot evict keys without a TTL, so too many of them would fill the
    /// server. `None` forces a measurement as soon as more than `MIN_ENFORCED_KEYS` are queued.
    max_enforced_keys: Option<usize>,
    measurement_uptime: Option<Millis>,
    /// The keys that a full queue discarded on a replica. Its primary is about to repair them, so
    /// they count as dropped only if it has not by `overflow_deadline`.
    overflow_keys: HashSet<u64>,
    overflow_deadline: Millis,
    /// The keys that were in grace before a restart, and the scan that looks for their names.
    restart_keys: HashSet<u64>,
    restart_scan: Option<KeyspaceScan<K>>,
    /// The hashes that were not repaired because they had a field TTL. `HSET` and `HDEL` can remove
    /// the last one, and their events look like any other update in place.
    field_ttl_keys: HashSet<u64>,
    unknown_source: Rc<WriteSource>,
    stats: QueueStats,
}

/// Includes the rule's id, so that an entry never applies to a key that predates a later rule.
fn hash_rule_and_key(rule: &Rule, db: Db, name: &[u8]) -> u64 {
    xxh3_64_with_seed(&hash_key(db, name).to_le_bytes(), rule.id().into())
}

fn get_class(rule: &Settings) -> QueueClass {
    if rule.mode.is_enforcing() { QueueClass::Enforced } else { QueueClass::Audited }
}

impl<K: Keyspace> GraceScheduler<K> {
    pub fn new(support: EventSupport) -> Self {
        Self {
            support,
            queue: GraceQueue::default(),
            clock: GraceClock::default(),
            promotion_time: 0,
            max_bytes: MAX_QUEUE_BYTES,
            max_enforced_keys: None,
            measurement_uptime: None,
            overflow_keys: HashSet::new(),
            overflow_deadline: 0,
            restart_keys: HashSet::new(),
            restart_scan: None,
            field_ttl_keys: HashSet::new(),
            unknown_source: Rc::new(WriteSource {
                command: PackedToken::new(b"unknown"),
                client: None,
            }),
            stats: QueueStats::default(),
        }
    }

    pub fn stats(&self) -> QueueStats {
        self.stats
    }

    pub fn max_bytes(&self) -> usize {
        self.max_bytes
    }

    pub fn count_pending_keys(&self) -> usize {
        self.queue.len() + self.restart_keys.len()
    }

    /// `db` is `None` for any database. A replica's overflow keys count for every name.
    #[inline]
    pub fn may_contain_key(&self, db: Option<Db>, name: &[u8]) -> bool {
        (!self.queue.is_empty() && self.queue.contains_key(db, name))
            || !self.overflow_keys.is_empty()
    }

    /// The database in which `name` waits for a TTL, if it is pending in no other way.
    pub fn find_only_db(&self, name: &[u8]) -> Option<Db> {
        let mut entries = self.queue.find_entries(name);
        let (db, cause) = entries.next()?;
        (!cause.is_renewal() && entries.next().is_none() && self.overflow_keys.is_empty())
            .then_some(db)
    }

    pub fn get_cause(&mut self, db: Db, name: &[u8]) -> Option<Cause> {
        self.queue.get_entry(db, name).map(|(_, entry)| entry.cause)
    }

    /// The timer does not tick while the queue is empty.
    pub fn get_grace_time(&mut self, uptime: Millis) -> Millis {
        if self.queue.is_empty() {
            self.clock.record_tick(uptime);
        }
        self.clock.get_time(uptime)
    }

    pub fn stop_clock(&mut self) {
        self.clock.stop_until_tick();
    }

    /// Grace starts again when a key is created again or loses a TTL, but not when it is only written
    /// again: a busy counter would never be due. Without `source`, the writer is unknown.
    ///
    /// A full queue still takes a key that must be repaired, since a write is not safe in the middle
    /// of a command. The timer shrinks the queue as soon as the server is back in its event loop.
    pub fn add_key(
        &mut self,
        keyspace: &mut K,
        rule: &Settings,
        (db, name): (Db, &[u8]),
        cause: Cause,
        source: Option<(Rc<WriteSource>, FlagStatus)>,
    ) {
        let (source, flag_status) =
            source.unwrap_or_else(|| (self.unknown_source.clone(), FlagStatus::No));
        let uptime = keyspace.get_uptime();
        let mut entry =
            QueueEntry { start: self.get_grace_time(uptime), cause, source, flag_status };
        if let Some((page_key, old)) = self.queue.get_entry(db, name) {
            match (old.cause, cause) {
                (_, Cause::Created)
                | (Cause::TtlSet | Cause::Updated | Cause::Extended, Cause::Written) => {}
                (_, Cause::Updated) => return,
                (_, Cause::TtlSet) if rule.grace < page_key.wait_ms => entry.start = old.start,
                _ => return *old = QueueEntry { start: old.start, ..entry },
            }
            self.queue.remove_key(db, name);
        }
        let class = get_class(rule);
        if class == QueueClass::Audited && self.queue.bytes() > self.max_bytes {
            self.stats.dropped_count += 1;
        } else {
            self.push_entry(
                keyspace,
                (PageKey { db, wait_ms: rule.grace, class }, name),
                entry,
                uptime,
            );
        }
    }

    /// Queues a renewal for replication within `wait_ms`. It replaces any other entry of the key.
    pub fn add_renewal(
        &mut self,
        keyspace: &mut K,
        (db, name): (Db, &[u8]),
        (mut cause, wait_ms): (Cause, Millis),
    ) {
        let uptime = keyspace.get_uptime();
        let start = self.get_grace_time(uptime);
        if let Some((page_key, old)) = self.queue.get_entry(db, name) {
            cause = if old.cause == Cause::Extended { old.cause } else { cause };
            if old.cause.is_renewal() && old.start + page_key.wait_ms <= start + wait_ms {
                return old.cause = cause;
            }
            self.queue.remove_key(db, name);
        }
        let entry = QueueEntry {
            start,
            cause,
            source: self.unknown_source.clone(),
            flag_status: FlagStatus::No,
        };
        let page_key = PageKey { db, wait_ms, class: QueueClass::Enforced };
        self.push_entry(keyspace, (page_key, name), entry, uptime);
    }

    fn push_entry(
        &mut self,
        keyspace: &mut K,
        (page_key, name): (PageKey, &[u8]),
        entry: QueueEntry,
        uptime: Millis,
    ) {
        self.queue.push_entry(page_key, name, entry);
        if self.support == EventSupport::TypesOnly {
            keyspace.set_unlink_events(true);
        }
        let delay = if self.is_full() { 0 } else { TICK_INTERVAL_MS.min(page_key.wait_ms + 1) };
        keyspace.schedule_timer(uptime + delay);
    }

    #[inline(always)]
    pub fn remove_key(&mut self, name: &K::Name, get_db: impl Fn() -> Db) {
        if !self.queue.is_empty() || !self.overflow_keys.is_empty() {
            self.remove_queued_key(get_db(), name);
        }
    }

    #[inline(never)]
    fn remove_queued_key(&mut self, db: Db, name: &K::Name) {
        self.queue.remove_key(db, name.as_ref());
        if !self.overflow_keys.is_empty() {
            self.overflow_keys.remove(&hash_key(db, name.as_ref()));
        }
    }

    fn is_full(&self) -> bool {
        let has_enforced_keys = self.queue.len() > self.queue.count_keys(QueueClass::Audited);
        (has_enforced_keys && self.queue.bytes() > self.max_bytes) || self.exceeds_key_limit()
    }

    fn exceeds_key_limit(&self) -> bool {
        self.queue.count_keys(QueueClass::Enforced)
            > self.max_enforced_keys.unwrap_or(MIN_ENFORCED_KEYS)
    }

    fn measure_limits(&mut self, keyspace: &mut K, may_write: bool) {
        let memory = keyspace.get_memory_status();
        let max_bytes = memory.limit.map_or(usize::MAX, |limit| (limit / 8) as usize);
        let key_count = self.queue.count_keys(QueueClass::Enforced);
        let capacity = memory.free_key_capacity.filter(|_| may_write);
        let max_keys = capacity.map_or(usize::MAX, |capacity| (key_count + capacity as usize) / 2);
        self.max_bytes = max_bytes.clamp(MIN_QUEUE_BYTES, MAX_QUEUE_BYTES);
        self.max_enforced_keys = Some(max_keys.max(MIN_ENFORCED_KEYS));
        self.measurement_uptime = Some(keyspace.get_uptime());
    }

    pub fn record_tick(&mut self, keyspace: &K) {
        self.clock.record_tick(keyspace.get_uptime());
    }

    pub fn update_limits(&mut self, keyspace: &mut K, may_write: bool) {
        let uptime = keyspace.get_uptime();
        let interval = if self.exceeds_key_limit() { 1 } else { RETRY_INTERVAL_MS };
        if self.measurement_uptime.is_none_or(|last_uptime| last_uptime + interval <= uptime) {
            self.measure_limits(keyspace, may_write);
        }
        if may_write || self.overflow_deadline <= uptime {
            self.stats.dropped_count += std::mem::take(&mut self.overflow_keys).len() as u64;
        }
    }

    /// Returns the delay before the next slice, if the scheduler needs one.
    pub fn end_slice(&mut self) -> Option<Millis> {
        self.queue.flush_to_pages().release_memory();
        if self.queue.is_empty() {
            // Memory may fill up meanwhile, so the next burst is measured early.
            self.max_enforced_keys = None;
        }
        if !self.restart_keys.is_empty() {
            Some(0)
        } else if self.queue.len() > self.queue.count_keys(QueueClass::Overdue) {
            Some(TICK_INTERVAL_MS)
        } else {
            (!self.queue.is_empty() || !self.overflow_keys.is_empty()).then_some(RETRY_INTERVAL_MS)
        }
    }

    /// Takes a key that is due, or that was queued under an earlier policy; or else one that does not
    /// fit in the queue.
    pub fn pop_key(
        &mut self,
        keyspace: &mut K,
        reason: DequeueReason,
        may_write: bool,
    ) -> Option<(Db, RetainedName<K>, QueueEntry)> {
        use QueueClass::*;
        let page = match reason {
            DequeueReason::Due => {
                let time = self.clock.time_at_tick();
                let classes = [(Overdue, Millis::MAX), (Enforced, time), (Audited, time)];
                let mut classes = classes.into_iter().skip(usize::from(!may_write));
                let pages = self.queue.flush_to_pages();
                classes
                    .find_map(|(class, time)| pages.find_due_page(class, time))
                    .or_else(|| pages.find_stale_page())
            }
            DequeueReason::QueueFull => {
                // Clients may have run since the slice began, and no key may lose grace to an estimate.
                if self.exceeds_key_limit() && (self.max_enforced_keys.is_none() || !may_write) {
                    self.measure_limits(keyspace, may_write);
                }
                self.is_full().then_some(())?;
                // An `audit` rule must not shorten another rule's grace, so its keys are dropped
                // first.
                let is_within_bytes = self.queue.bytes() <= self.max_bytes;
                let mut classes =
                    [Audited, Overdue, Enforced].into_iter().skip(is_within_bytes.into());
                classes
                    .find_map(|class| self.queue.flush_to_pages().find_due_page(class, Millis::MAX))
            }
        };
        let (db, name, entry) = self.queue.flush_to_pages().pop_entry(page?)?;
        Some((db, keyspace.create_name(name), entry))
    }

    /// Keeps a key until this node may write.
    pub fn add_overdue_key(&mut self, key: &KeyView, entry: QueueEntry) {
        self.queue.push_entry(
            PageKey { db: key.db, wait_ms: 0, class: QueueClass::Overdue },
            key.name,
            entry,
        );
    }

    /// Handles a dequeued key that violates `rule`. Returns its entry if the key is to be repaired
    /// or, under `audit`, reported now. Otherwise the key is queued again or dropped.
    pub fn end_grace(
        &mut self,
        keyspace: &mut K,
        rule: &Rule,
        (key, mut entry): (&KeyView, QueueEntry),
        (reason, may_write): (DequeueReason, bool),
        has_field_ttl: impl FnOnce(&mut K) -> bool,
    ) -> Option<QueueEntry> {
        let (time, wait_ms, class) =
            (self.clock.time_at_tick(), rule.settings.grace, get_class(&rule.settings));
        entry.start = entry.start.max(self.promotion_time);
        // The key has lost its TTL to a command whose diff has not finished yet.
        if key.deadline.is_none() && matches!(entry.cause, Cause::TtlSet | Cause::Extended) {
            (entry.start, entry.cause) = (time, Cause::Created);
        }
        let is_early = wait_ms > 0 && time < get_due_time(entry.start, wait_ms);
        match (class, reason) {
            (_, DequeueReason::Due) if is_early => {
                self.queue.push_entry(PageKey { db: key.db, wait_ms, class }, key.name, entry)
            }
            _ if has_field_ttl(keyspace) => {
                if !entry.cause.is_renewal() {
                    self.add_field_ttl_key(rule, key);
                }
            }
            (QueueClass::Enforced, _) if may_write => {
                self.stats.early_repair_count += u64::from(is_early);
                return Some(entry);
            }
            (QueueClass::Enforced, DequeueReason::Due) => self.add_overdue_key(key, entry),
            (QueueClass::Enforced, _)
                if self.overflow_keys.len() < self.max_bytes / BYTES_PER_HASH =>
            {
                self.overflow_keys.insert(hash_key(key.db, key.name));
                let deadline = keyspace.get_uptime() + wait_ms + MAX_REPLICATION_LAG_MS;
                self.overflow_deadline = self.overflow_deadline.max(deadline);
            }
            _ if class == QueueClass::Enforced || is_early => self.stats.dropped_count += 1,
            _ => return Some(entry),
        }
        None
    }

    /// The entries of deleted keys are never removed, so a full set is emptied.
    pub fn add_field_ttl_key(&mut self, rule: &Rule, key: &KeyView) {
        if self.field_ttl_keys.len() >= self.max_bytes / BYTES_PER_HASH {
            self.field_ttl_keys = HashSet::new();
        }
        self.field_ttl_keys.insert(hash_rule_and_key(rule, key.db, key.name));
    }

    #[inline]
    pub fn has_field_ttl_keys(&self) -> bool {
        !self.field_ttl_keys.is_empty()
    }

    /// Returns whether `add_field_ttl_key` had added the key.
    pub fn remove_field_ttl_key(&mut self, rule: &Rule, db: Db, name: &[u8]) -> bool {
        self.field_ttl_keys.remove(&hash_rule_and_key(rule, db, name))
    }

    pub fn handle_policy_change(&mut self, keyspace: &mut K) {
        self.queue.flush_to_pages().mark_stale();
        if !self.queue.is_empty() {
            keyspace.schedule_timer(keyspace.get_uptime());
        }
    }

    pub fn handle_server_event(&mut self, keyspace: &mut K, event: ServerEvent) {
        if matches!(event, ServerEvent::Flushed(_) | ServerEvent::Swapped(..)) {
            self.queue.flush_to_pages().map_databases(|db| event.map_db(db));
        }
        match event {
            // These sets contain hashes of database and name, which may now refer to an older key.
            ServerEvent::Swapped(..) | ServerEvent::Loading => {
                (self.field_ttl_keys, self.restart_keys, self.restart_scan) = Default::default();
            }
            // Applications could not send their `EXPIRE` to this node before now.
            ServerEvent::Promoted => {
                self.promotion_time = self.get_grace_time(keyspace.get_uptime());
                keyspace.schedule_timer(keyspace.get_uptime());
            }
            ServerEvent::Flushed(_) | ServerEvent::KeysLoaded => {}
        }
    }

    /// The hashes of the keys that an enforcing rule has yet to evaluate.
    pub fn list_key_hashes(&mut self) -> Vec<u64> {
        let queued_hashes =
            self.queue.flush_to_pages().iter_enforced_keys().map(|(db, name)| hash_key(db, name));
        queued_hashes.chain(self.overflow_keys.iter().chain(&self.restart_keys).copied()).collect()
    }

    pub fn set_restart_keys(&mut self, hashes: Vec<u64>) {
        (self.restart_keys, self.restart_scan) = (hashes.into_iter().collect(), None);
    }

    pub fn find_restart_key(&mut self, keyspace: &mut K) -> ScanStep<K> {
        if self.restart_keys.is_empty() {
            self.restart_scan = None;
            return ScanStep::Done;
        }
        let scan = self.restart_scan.get_or_insert_with(|| KeyspaceScan::new(keyspace, |_| true));
        let step = scan.find_candidate(keyspace, |key| {
            self.restart_keys.contains(&hash_key(key.db, key.name))
        });
        match &step {
            ScanStep::Candidate(db, name) => {
                _ = self
                    .restart_keys
                    .remove(&hash_key(*db, std::borrow::Borrow::<K::Name>::borrow(name).as_ref()))
            }
            ScanStep::Done => self.set_restart_keys(Vec::new()),
            ScanStep::Scanning => {}
        }
        step
    }
}
