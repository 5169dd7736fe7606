//! Handles keyspace events: queues a key when it is written, and removes it when it is valid.

use std::borrow::Borrow;
use std::rc::Rc;

use super::Engine;
use crate::engine::grace_queue::Cause;
use crate::engine::key_diff::Lookup;
use crate::engine::sweeper::IMPORT_DELAY_MS;
use crate::engine::violation_log::ViolationEvent;
use crate::engine::write_source::FlagStatus;
use crate::engine::write_tracker::ExpectedEffect;
use crate::expiry::planner::KeyView;
use crate::keyspace::event::KeyEventType::{self, *};
use crate::keyspace::event::{EventSupport, KeyEvent};
use crate::keyspace::{ClientId, Keyspace, ServerState};
use crate::policy::counters::Counter;
use crate::policy::rule::{Rule, Verdict};
use crate::syntax::expiry::{Expiry, ExpiryTime};
use crate::syntax::write::Target;
use crate::types::Db;

impl<K: Keyspace> Engine<K> {
    /// Handles a write with a TTL that satisfies every rule, or an update that needs no renewal, and
    /// returns whether the event was one. Most events end here, without a rule lookup and without
    /// opening their key. It makes no call that could raise another event.
    #[inline(always)]
    pub fn try_fast_path(
        &mut self,
        keyspace: &mut K,
        key: &K::Name,
        event_type: KeyEventType,
        get_db: impl Fn(&K) -> Db,
    ) -> bool {
        let effect = self.tracker.find_expected_effect(key);
        let summary = self.policy.summary();
        match (effect, event_type) {
            (_, GenericWrite | Removed | Unlinked) => false,
            (Some(ExpectedEffect::Write(Expiry::Expires(time), target)), _) => {
                let is_valid = summary.accepts_expiry(time, || keyspace.get_time());
                if is_valid {
                    self.check_collision(keyspace, (key, event_type), time, &get_db);
                    self.accept_ttl(key, event_type, target, || get_db(keyspace));
                    if !self.deadlines.is_empty() {
                        self.shorten_cached_deadline(keyspace, key, time);
                    }
                }
                is_valid
            }
            (None | Some(ExpectedEffect::Upsert(_)), _) if summary.has_renew_rule() => {
                self.is_cached_update(keyspace, (get_db(keyspace), key), event_type)
            }
            (None | Some(ExpectedEffect::Upsert(_)), _) => {
                self.detector.is_update(keyspace, event_type, get_db)
            }
            _ => false,
        }
    }

    pub fn handle_key_event(&mut self, keyspace: &mut K, event: &KeyEvent<K::Name>) {
        let &KeyEvent { db, key, .. } = event;
        if self.scheduler.has_field_ttl_keys()
            && matches!(event.name, b"hset" | b"hdel" | b"hincrby" | b"hincrbyfloat")
        {
            self.recheck_field_ttls(keyspace, event);
        }
        if self.try_fast_path(keyspace, key, event.event_type, |_| db) {
            return;
        }
        let is_update = self.detector.is_update(keyspace, event.event_type, |_| db);
        if is_update && self.is_update_without_effect(keyspace, db, key) {
            return;
        }
        self.deadlines.remove_key(key);
        let event_type = if is_update { Updated } else { event.event_type };
        let effect = self.tracker.find_expected_effect(key);
        if let Some(ExpectedEffect::Write(Expiry::Expires(time), _)) = effect {
            self.check_collision(keyspace, (key, event_type), time, &|_| db);
        } else if event_type == TtlSet && self.collisions.is_active() {
            self.collisions.add_unread_key(keyspace, db, key.as_ref());
        }
        let summary = self.policy.summary();
        match (effect, event_type) {
            (_, Removed | Unlinked) => self.handle_unlink(event),
            (Some(ExpectedEffect::Import), _) => {
                self.scheduler.remove_key(key, || db);
                self.sweeper.request_sweep(keyspace, &self.policy, IMPORT_DELAY_MS);
            }
            (Some(ExpectedEffect::Upsert(key_type)), New) if !summary.types.contains(key_type) => {}
            (Some(ExpectedEffect::AlreadyQueued), Stored | Upserted | Updated | Unknown) => {
                self.tracker.finish_key()
            }
            _ if summary.covers_keys() => {
                self.handle_write_event(keyspace, &KeyEvent { event_type, ..*event }, effect)
            }
            _ => {}
        }
        self.replicate_moved_deadline(keyspace, event);
    }

    /// Runs the checks that are not safe in the middle of a command.
    pub fn run_deferred_checks(&mut self, keyspace: &mut K) {
        self.tracker.release_queued_commands();
        self.collisions.check_unread_keys(keyspace);
        for (db, bytes) in std::mem::take(&mut self.unannounced_keys) {
            let name = keyspace.create_name(&bytes);
            if self.scheduler.get_cause(db, &bytes).is_some()
                && let Some(rule) = self.policy.find_non_exempt_rule(db, &bytes)
                && let Some(key) = keyspace.get_key(db, name.borrow())
                && let state = key.get_state(keyspace.get_time())
                && rule.settings.evaluate_key(Some(state)).is_violation()
            {
                keyspace.announce_key_in_grace(db, &bytes);
            }
        }
        self.renew_named_keys(keyspace);
    }

    /// Turns the diffs of a client's commands into the events that the server lacks.
    #[cold]
    #[inline(never)]
    pub(super) fn finish_diffs(&mut self, keyspace: &mut K, client: ClientId, lookup: Lookup) {
        for (diff, events) in self.diffs.finish_diffs(keyspace, client, lookup) {
            for (db, event_type) in events {
                let name = keyspace.create_name(&diff.name);
                let event = KeyEvent { db, key: name.borrow(), event_type, name: b"" };
                if let Some(rule) = self.policy.find_non_exempt_rule(db, &diff.name).cloned() {
                    self.tracker.begin_command(diff.command, None, client);
                    let state = keyspace.get_server_state();
                    self.flag_command(keyspace, state, &event, diff.effect, &rule);
                    self.update_queue(keyspace, state, &event, None, &rule);
                }
                self.replicate_moved_deadline(keyspace, &event);
            }
        }
    }

    /// A TTL that a client sets is its own, even if a sweep gave the key the same one.
    #[inline(always)]
    fn check_collision(
        &mut self,
        keyspace: &mut K,
        (key, event_type): (&K::Name, KeyEventType),
        time: ExpiryTime,
        get_db: &impl Fn(&K) -> Db,
    ) {
        if self.collisions.is_active()
            && (event_type == TtlSet || self.support == EventSupport::TypesOnly)
        {
            let db = get_db(keyspace);
            self.collisions.record_client_deadline(keyspace, Some(db), key.as_ref(), time);
        }
    }

    /// The command obeys the rules. It may still keep an old TTL, as `INCREX … ENX` does, so the key
    /// stays queued until the new one is set.
    #[inline(always)]
    fn accept_ttl(
        &mut self,
        key: &K::Name,
        event_type: KeyEventType,
        target: Target,
        get_db: impl Fn() -> Db,
    ) {
        if event_type == TtlSet
            || (self.support == EventSupport::TypesOnly && target == Target::Overwrite)
        {
            self.scheduler.remove_key(key, get_db);
            self.tracker.finish_key();
        }
    }

    fn handle_unlink(&mut self, event: &KeyEvent<K::Name>) {
        if !self.diffs.is_empty() {
            self.diffs.record_unlink(event.db, event.key.as_ref());
        }
        if event.event_type == Removed {
            self.detector.record_removal(event.db);
            self.scheduler.remove_key(event.key, || event.db);
            self.observe_removal(event);
        } else {
            self.detector.invalidate_counts();
        }
    }

    /// The write may have removed the last field TTL of a hash that needs a repair without one.
    fn recheck_field_ttls(&mut self, keyspace: &mut K, event: &KeyEvent<K::Name>) {
        let (db, name) = (event.db, event.key.as_ref());
        if let Some(rule) = self.policy.find_non_exempt_rule(db, name)
            && self.scheduler.remove_field_ttl_key(rule, db, name)
        {
            let source = self.tracker.get_source(keyspace, keyspace.get_server_state(), event.name);
            let origin = Some((source, FlagStatus::No));
            self.scheduler.add_key(keyspace, &rule.settings, (db, name), Cause::Written, origin);
        }
    }

    #[inline(never)]
    fn handle_write_event(
        &mut self,
        keyspace: &mut K,
        event: &KeyEvent<K::Name>,
        effect: Option<ExpectedEffect>,
    ) {
        let &KeyEvent { db, key, mut event_type, .. } = event;
        let Some(rule) = self.policy.find_non_exempt_rule(db, key.as_ref()).cloned() else {
            return;
        };
        let expiry = match effect {
            Some(ExpectedEffect::Upsert(key_type)) if !rule.settings.types.contains(key_type) => {
                return;
            }
            Some(ExpectedEffect::Write(Expiry::Expires(time), target))
                if event_type != GenericWrite
                    && rule.settings.accepts_ttl(time.get_ttl(|| keyspace.get_time())) =>
            {
                return self.accept_ttl(key, event_type, target, || db);
            }
            Some(ExpectedEffect::Write(expiry, _)) => Some(expiry),
            _ => None,
        };
        let state = keyspace.get_server_state();
        // A replica receives `INCRBYFLOAT` as `SET … KEEPTTL`, and may not have tracked a command of a
        // transaction. It treats both as updates, and its primary announces the actual overwrites.
        let mut needs_announcement = false;
        if matches!(event_type, Stored | Overwritten) && self.support == EventSupport::Full {
            let keeps_ttl = expiry == Some(Expiry::Keep);
            if state.is_replica && (keeps_ttl || (effect.is_none() && state.is_in_exec)) {
                if event_type == Overwritten {
                    return;
                }
                event_type = Updated;
            }
            needs_announcement = !state.is_replica
                && (keeps_ttl || state.is_in_exec || state.is_in_script)
                && keyspace.has_replicas()
                && !matches!(
                    self.scheduler.get_cause(db, key.as_ref()),
                    Some(Cause::Created | Cause::Written)
                );
        }
        let event = &KeyEvent { event_type, ..*event };
        self.flag_command(keyspace, state, event, effect, &rule);
        let is_in_grace = self.update_queue(keyspace, state, event, effect, &rule);
        if is_in_grace && needs_announcement {
            self.unannounced_keys.push((db, key.as_ref().into()));
            keyspace.schedule_deferred_checks();
        }
        match (expiry, event_type) {
            _ if effect.is_none() => {}
            // `renew` needs the expected effect at the command's last event, when the key can be opened.
            (Some(Expiry::Expires(_)), New | Stored) | (_, Overwritten)
                if rule.settings.is_renewing() && self.support != EventSupport::TypesOnly => {}
            (_, New) if is_in_grace => self.tracker.mark_queued(),
            _ => self.tracker.finish_key(),
        }
    }

    /// Counts a violation in the command's arguments, now that an event has shown the write.
    fn flag_command(
        &mut self,
        keyspace: &mut K,
        state: ServerState,
        event: &KeyEvent<K::Name>,
        effect: Option<ExpectedEffect>,
        rule: &Rc<Rule>,
    ) {
        let Some(ExpectedEffect::Write(expiry, target)) = effect else { return };
        let is_covered = |key: KeyView| rule.settings.types.contains(key.key_type);
        if rule.settings.find_violation(expiry, target, || keyspace.get_time()).is_some()
            && self.tracker.get_flag_status(rule.id()) == FlagStatus::No
            && (target != Target::AnyType
                || keyspace.get_key(event.db, event.key).is_some_and(is_covered))
            && !state.is_replica
            && keyspace.is_client_write(state, event.key)
        {
            self.tracker.mark_flagged(rule.id());
            let source = self.tracker.get_source(keyspace, state, b"");
            let (db, key) = (event.db, event.key.as_ref());
            let violation = ViolationEvent { rule, db, key, source, flag_status: FlagStatus::No };
            self.violations.record_violation(keyspace, violation, Counter::Flagged);
        }
    }

    /// Queues the key if it may violate its rule, and returns whether it did. Otherwise the key is
    /// renewed or leaves the queue.
    fn update_queue(
        &mut self,
        keyspace: &mut K,
        state: ServerState,
        event: &KeyEvent<K::Name>,
        effect: Option<ExpectedEffect>,
        rule: &Rule,
    ) -> bool {
        let (&KeyEvent { db, key: name, event_type, .. }, settings) = (event, &rule.settings);
        if event_type == GenericWrite {
            self.observe_generic_write(keyspace, event, settings);
        }
        let expiry =
            if let Some(ExpectedEffect::Write(expiry, _)) = effect { expiry } else { Expiry::Keep };
        // The new deadline is set and in the future, so opening the key cannot delete it.
        let has_client_deadline = settings.is_renewing()
            && matches!(expiry, Expiry::Expires(time) if time.get_ttl(|| keyspace.get_time()) > 0)
            && (event_type == TtlSet
                || (event_type, self.support) == (Stored, EventSupport::TypesOnly));
        let cause = match (event_type, expiry) {
            (New, _) => Some(Cause::Created),
            // The event of the key's type follows.
            (Overwritten, _) if settings.is_renewing() => return false,
            (TtlSet, _) | (Stored | Overwritten, Expiry::Expires(_)) if !has_client_deadline => {
                if event_type == TtlSet && settings.is_renewing() && !state.is_replica {
                    self.renewer.add_named_key(keyspace, &self.policy, name.as_ref());
                    self.renewer.end_command(&self.policy);
                }
                settings.max.map(|_| Cause::TtlSet)
            }
            (Overwritten, _) | (Stored, Expiry::Omitted) => Some(Cause::Written),
            (Updated, _) if !settings.renew => return false,
            _ => {
                self.renewer.mark_checked(name.as_ref());
                let key = keyspace.get_key(db, name);
                let key_state = key.map(|key| key.get_state(keyspace.get_time()));
                match (settings.evaluate_key(key_state), event_type) {
                    (Verdict::NoTtl | Verdict::OverMax, Updated) => Some(Cause::Updated),
                    (Verdict::NoTtl, GenericWrite) => Some(Cause::Created),
                    (Verdict::NoTtl, _) => Some(Cause::Written),
                    (Verdict::OverMax, _) => Some(Cause::TtlSet),
                    _ => {
                        if let Some(key) = key.filter(|_| settings.is_renewing())
                            && self.renew_on_event(
                                keyspace,
                                event,
                                settings,
                                &key,
                                has_client_deadline,
                            )
                        {
                            return false;
                        }
                        None
                    }
                }
            }
        };
        let Some(cause) = cause else {
            self.scheduler.remove_key(name, || db);
            return false;
        };
        if !keyspace.is_client_write(state, name) {
            return false;
        }
        let uses_event_name = effect.is_none() && !matches!(event_type, New | Overwritten);
        let source = self.tracker.get_source(
            keyspace,
            state,
            if uses_event_name { event.name } else { b"" },
        );
        let origin = Some((source, self.tracker.get_flag_status(rule.id())));
        self.scheduler.add_key(keyspace, settings, (db, name.as_ref()), cause, origin);
        true
    }
}
