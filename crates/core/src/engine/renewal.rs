//! Extends the TTLs of the keys of `renew` rules.
//!
//! A renewal is replicated, so it must wait for the timer, and a stall or a pause can delay that
//! past the key's deadline. So a write first extends the deadline on this node alone, and queues the
//! key for replication.
//!
//! A write that changes nothing raises no event, and neither do some types. So the filter also records
//! the keys that each write command names, and those that no event covers are extended when the
//! server returns to its event loop. That never gives a key its first TTL, since the command may
//! have been denied.

use hashbrown::HashSet;
use hashlink::LruCache;

use super::grace_clock::TICK_INTERVAL_MS;
use super::grace_queue::Cause;
use crate::expiry::planner::{KeyView, plan_extension};
use crate::keyspace::Keyspace;
use crate::policy::Policy;
use crate::policy::rule::Settings;
use crate::types::{Millis, hash_key};

const MAX_RECENT_RENEWALS: usize = 4_096;
const MAX_RETAINED_NAME_LEN: usize = 1 << 10;

/// Why a key is checked for renewal.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Trigger {
    /// A write that kept the key's deadline.
    Update,
    /// A write that may have set the deadline.
    Write,
    /// A command set the deadline.
    ClientDeadline,
}

pub struct Renewer {
    /// The grace clock's time of each key's last replicated renewal, by key hash.
    recent_renewals: LruCache<u64, Millis>,
    /// The key that the running command names, until an event covers it. It is kept apart from
    /// `named_keys` so that the common case allocates nothing.
    current_key: Vec<u8>,
    has_current_key: bool,
    named_keys: HashSet<Box<[u8]>>,
    is_check_scheduled: bool,
    /// Some key may have a deadline that replicas lack.
    has_extensions: bool,
}

impl Default for Renewer {
    fn default() -> Self {
        Self {
            recent_renewals: LruCache::new(MAX_RECENT_RENEWALS),
            current_key: Vec::new(),
            has_current_key: false,
            named_keys: HashSet::new(),
            is_check_scheduled: false,
            has_extensions: false,
        }
    }
}

impl Renewer {
    /// Most names get an event, which looks up their rule anyway. So the lookup here waits until the
    /// command has ended without one, unless it would avoid a timer or a large copy.
    #[inline]
    pub fn add_named_key(&mut self, keyspace: &mut impl Keyspace, policy: &Policy, name: &[u8]) {
        self.end_command(policy);
        if !self.is_check_scheduled || name.len() > MAX_RETAINED_NAME_LEN {
            if !policy.may_renew_key(name) {
                return;
            }
            self.is_check_scheduled = true;
            keyspace.schedule_deferred_checks();
        }
        name.clone_into(&mut self.current_key);
        self.has_current_key = true;
    }

    #[inline(always)]
    pub fn end_command(&mut self, policy: &Policy) {
        if self.has_current_key {
            self.store_current_key(policy);
        }
    }

    #[inline(never)]
    fn store_current_key(&mut self, policy: &Policy) {
        self.has_current_key = false;
        if policy.may_renew_key(&self.current_key) {
            self.named_keys.insert(self.current_key[..].into());
        }
    }

    /// An event has reported the key's database, so other databases need no check.
    pub fn mark_checked(&mut self, name: &[u8]) {
        self.has_current_key &= self.current_key != name;
    }

    pub fn take_named_keys(&mut self, policy: &Policy) -> HashSet<Box<[u8]>> {
        self.end_command(policy);
        self.is_check_scheduled = false;
        self.current_key.shrink_to(MAX_RETAINED_NAME_LEN);
        std::mem::take(&mut self.named_keys)
    }

    /// Extends a key that has just been written, if that is urgent. If the key needs a replicated
    /// renewal, returns its cause and the longest wait for it. `get_grace_time` reads the grace clock.
    pub fn extend_key<K: Keyspace>(
        &mut self,
        keyspace: &mut K,
        rule: &Settings,
        (name, key): (&K::Name, &KeyView),
        trigger: Trigger,
        get_grace_time: impl FnOnce(&K) -> Millis,
    ) -> Option<(Cause, Millis)> {
        let (deadline, ttl) = key.deadline.zip(rule.ttl)?;
        // The server has just updated the key, so it has not expired, regardless of the current
        // time.
        let now = keyspace.get_time().min(if trigger == Trigger::Update {
            deadline - 1
        } else {
            Millis::MAX
        });
        if !rule.needs_renewal(key.get_state(now)) {
            return None;
        }
        // A primary's repair or sweep gives at least 90% of `ttl`, less the replication lag. A replica
        // must keep those deadlines exactly, since the journal identifies a change by its deadline.
        let (state, remaining_ms) = (keyspace.get_server_state(), deadline - now);
        let keeps_deadline = state.is_replica && remaining_ms >= ttl - ttl / 5;
        if (keeps_deadline && trigger == Trigger::ClientDeadline)
            || !keyspace.is_client_write(state, name)
        {
            return None;
        }
        let extension = plan_extension(rule, key, now).filter(|_| !keeps_deadline);
        if let Some(change) = extension {
            // Undo stops at a client's deadline, so this change needs no record.
            let entry = change.entry.filter(|_| trigger != Trigger::ClientDeadline);
            entry.inspect(|&entry| keyspace.append_to_journal(entry));
            keyspace.set_local_deadline(key.db, name, change.new);
            self.has_extensions = true;
        }
        let cause = if extension.is_some() { Cause::Extended } else { Cause::Updated };
        let has_margin = !rule.exceeds_max(ttl + ttl / 10);
        // A renewal adds a tenth of `ttl`, so the next updates need none.
        if remaining_ms < 4 * TICK_INTERVAL_MS || (trigger == Trigger::Update && has_margin) {
            return Some((cause, 0));
        }
        // Otherwise waiting must limit a busy key to one `PEXPIREAT` in a tenth of `ttl`.
        let wait_ms = match self.recent_renewals.peek(&hash_key(key.db, key.name)) {
            Some(&last_renewal) if get_grace_time(keyspace) < last_renewal + ttl / 10 => ttl / 10,
            _ if has_margin => 0,
            _ => rule.grace.min(ttl / 10),
        };
        // At most half the TTL that replicas have, as a power of two so that keys share queue pages.
        Some((cause, wait_ms.min(1 << (remaining_ms / 2).ilog2())))
    }

    pub fn has_extensions(&self) -> bool {
        self.has_extensions
    }

    /// Called when no key is pending.
    pub fn mark_all_replicated(&mut self) {
        self.has_extensions = false;
    }

    pub fn record_renewal(&mut self, key: &KeyView, grace_time: Millis) {
        self.recent_renewals.insert(hash_key(key.db, key.name), grace_time);
    }
}
