//! Decides which writes renew their key.

use std::borrow::Borrow;

use super::Engine;
use crate::engine::grace_queue::Cause;
use crate::engine::renewal::Trigger;
use crate::engine::write_tracker::ExpectedEffect;
use crate::expiry::planner::KeyView;
use crate::keyspace::Keyspace;
use crate::keyspace::event::KeyEventType::{self, *};
use crate::keyspace::event::{EventSupport, KeyEvent};
use crate::policy::rule::Settings;
use crate::syntax::expiry::ExpiryTime;
use crate::types::Db;

impl<K: Keyspace> Engine<K> {
    /// Whether the event is an update in place that needs no renewal, by the cache. The cache is
    /// checked first, since the slow path classifies the event again after a miss.
    #[inline(never)]
    pub(super) fn is_cached_update(
        &mut self,
        keyspace: &mut K,
        (db, name): (Db, &K::Name),
        event_type: KeyEventType,
    ) -> bool {
        let name = name.as_ref();
        let is_cached = keyspace.is_only_module()
            && self.deadlines.covers_update(db, name, || keyspace.get_time())
            && self.detector.is_update(keyspace, event_type, |_| db);
        if is_cached {
            self.renewer.mark_checked(name);
        }
        is_cached
    }

    /// Whether an update in place needs no action, which is the usual case under `renew`. It is a
    /// fast path for `update_queue`, and fills the cache.
    #[inline]
    pub(super) fn is_update_without_effect(
        &mut self,
        keyspace: &mut K,
        db: Db,
        name: &K::Name,
    ) -> bool {
        if !matches!(
            self.tracker.find_expected_effect(name),
            None | Some(ExpectedEffect::Upsert(_))
        ) {
            return false;
        }
        let bytes = name.as_ref();
        self.renewer.mark_checked(bytes);
        let rule = self.policy.find_non_exempt_rule(db, bytes).map(|rule| &rule.settings);
        let Some(rule) = rule.filter(|rule| rule.renew) else { return true };
        if self.scheduler.may_contain_key(Some(db), bytes) {
            return false;
        }
        let (deadline, now) =
            (keyspace.get_key(db, name).and_then(|key| key.deadline), keyspace.get_time());
        let Some(deadline) = deadline.filter(|deadline| rule.accepts_ttl(deadline - now)) else {
            return false;
        };
        if let Some(ttl) = rule.ttl.filter(|_| rule.is_renewing())
            && !self.may_miss_deadline_change(keyspace)
        {
            // The limit of `ttl / 10` bounds the effect of a change that the server does not report.
            let valid_until = (deadline - ttl).min(now + ttl / 10);
            if self.deadlines.insert_key(db, bytes, now, valid_until) {
                keyspace.schedule_timer(keyspace.get_uptime());
            }
        }
        true
    }

    /// Another module can change a deadline without an event. Without generic events, a command
    /// removes its key's cache entry when the filter sees it, so no entry may be added while a
    /// transaction or a pause defers a command. Each of those has a diff, except a cluster's import.
    fn may_miss_deadline_change(&self, keyspace: &K) -> bool {
        !keyspace.is_only_module()
            || (self.support == EventSupport::TypesOnly
                && (!self.diffs.is_empty() || keyspace.get_server_state().is_cluster))
    }

    /// The command has set `time`, which satisfies every rule, or has kept the old deadline.
    #[inline(never)]
    pub(super) fn shorten_cached_deadline(
        &mut self,
        keyspace: &K,
        key: &K::Name,
        time: ExpiryTime,
    ) {
        let ttl = self.policy.summary().max_renewal_ttl.unwrap_or(0);
        self.deadlines.shorten_entry(key.as_ref(), || time.get_deadline(keyspace.get_time()) - ttl);
    }

    /// A key that was renamed or copied may have an extended deadline that replicas lack, whichever
    /// rule covers its new name.
    pub(super) fn replicate_moved_deadline(&mut self, keyspace: &mut K, event: &KeyEvent<K::Name>) {
        let (db, name) = (event.db, event.key.as_ref());
        if event.event_type == GenericWrite
            && self.renewer.has_extensions()
            && self.scheduler.get_cause(db, name).is_none_or(Cause::is_renewal)
            && let state = keyspace.get_server_state()
            && !state.is_replica
            && keyspace.is_client_write(state, event.key)
            && keyspace.get_key(db, event.key).is_some_and(|key| key.deadline.is_some())
        {
            self.scheduler.add_renewal(keyspace, (db, name), (Cause::Extended, 0));
        }
    }

    /// Renews the keys that commands have named, and that no event has covered.
    pub(super) fn renew_named_keys(&mut self, keyspace: &mut K) {
        let names = self.renewer.take_named_keys(&self.policy);
        let dbs = if names.is_empty() { Vec::new() } else { keyspace.list_databases() };
        let trigger =
            if self.support == EventSupport::TypesOnly { Trigger::Write } else { Trigger::Update };
        for bytes in names {
            let name = keyspace.create_name(&bytes);
            for &(db, _) in &dbs {
                if let Some(rule) =
                    self.policy.find_non_exempt_rule(db, &bytes).map(|rule| rule.settings)
                    && rule.is_renewing()
                    && let Some(key) = keyspace.get_key(db, name.borrow())
                    && rule.needs_renewal(key.get_state(keyspace.get_time()))
                {
                    self.renew_key(keyspace, &rule, (name.borrow(), &key), trigger);
                }
            }
        }
    }

    /// Returns whether the key must stay queued for a replicated renewal.
    pub(super) fn renew_on_event(
        &mut self,
        keyspace: &mut K,
        event: &KeyEvent<K::Name>,
        rule: &Settings,
        key: &KeyView,
        has_client_deadline: bool,
    ) -> bool {
        let is_replica = |keyspace: &K| keyspace.get_server_state().is_replica;
        let trigger = match event.event_type {
            Upserted | Updated => Trigger::Update,
            // A diff has no event name. On a primary, the new deadline that it found may be a renewal.
            _ if has_client_deadline || (event.name.is_empty() && is_replica(keyspace)) => {
                Trigger::ClientDeadline
            }
            _ => Trigger::Write,
        };
        // The TTL may suffice only because of an extension that replicas lack.
        self.renew_key(keyspace, rule, (event.key, key), trigger)
            || (self.scheduler.get_cause(key.db, key.name) == Some(Cause::Extended)
                && !(trigger == Trigger::ClientDeadline && is_replica(keyspace)))
    }

    /// Returns whether it has queued a renewal.
    fn renew_key(
        &mut self,
        keyspace: &mut K,
        rule: &Settings,
        (name, key): (&K::Name, &KeyView),
        trigger: Trigger,
    ) -> bool {
        let get_grace_time = |keyspace: &K| self.scheduler.get_grace_time(keyspace.get_uptime());
        let renewal = self.renewer.extend_key(keyspace, rule, (name, key), trigger, get_grace_time);
        renewal
            .map(|renewal| self.scheduler.add_renewal(keyspace, (key.db, key.name), renewal))
            .is_some()
    }
}
