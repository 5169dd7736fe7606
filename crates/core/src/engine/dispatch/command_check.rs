//! Handles a command before it runs, as the filter or one of the module's own commands sees it.

use std::borrow::Borrow;
use std::rc::Rc;

use super::Engine;
use crate::engine::grace_clock::TICK_INTERVAL_MS;
use crate::engine::key_diff::{KeyDiff, Lookup};
use crate::engine::sweeper::IMPORT_DELAY_MS;
use crate::engine::violation_log::ViolationEvent;
use crate::engine::write_source::FlagStatus;
use crate::engine::write_tracker::ExpectedEffect;
use crate::keyspace::command_table::KeyPositions;
use crate::keyspace::event::EventSupport;
use crate::keyspace::{ClientId, Keyspace, Name, NameArgs};
use crate::policy::counters::Counter;
use crate::policy::rule::{Mode, Rule};
use crate::policy::violation::{SafeSetDecision, TtlPolicyError, Violation, decide_safe_set};
use crate::syntax::builtin::{Builtin, Role};
use crate::syntax::expiry::{Expiry, ExpiryTime};
use crate::syntax::token::PackedToken;
use crate::syntax::write::{Target, Write};
use crate::types::{Db, Millis};

pub struct Call<'a, A: ?Sized> {
    pub name: PackedToken,
    /// `None` for a name that the table or this server lacks.
    pub builtin: Option<Builtin>,
    pub args: &'a A,
    /// The parsed TTL arguments, if the command has any.
    pub write: Option<&'a Write>,
    pub client: ClientId,
    /// Only a command of the module knows its database. The filter does not, nor may it open a key.
    pub db: Option<Db>,
}

impl<A: ?Sized> Call<'_, A> {
    /// Passing a copy to cold functions lets the compiler keep the hot path's `write` in registers.
    #[inline(always)]
    fn without_write(&self) -> Self {
        Self { write: None, ..*self }
    }
}

impl<K: Keyspace> Engine<K> {
    /// Whether the filter must call `check_command`. With `TypesOnly`, a queued command must be known
    /// before a rule is set.
    #[inline]
    pub fn needs_commands(&self) -> bool {
        self.tracks_writes() || self.support == EventSupport::TypesOnly
    }

    /// Whether a rule covers any key, or a sweep may yet be undone.
    #[inline]
    fn tracks_writes(&self) -> bool {
        self.policy.summary().covers_keys() || self.collisions.is_active()
    }

    /// Prepares for the command's events, and decides whether a rule refuses it. The filter has no
    /// database and cannot refuse, so there an error means that a rule may refuse it.
    #[inline(always)]
    pub fn check_command(
        &mut self,
        keyspace: &mut K,
        call: &Call<impl NameArgs<K::Name> + ?Sized>,
    ) -> Result<(), TtlPolicyError> {
        self.begin_command(keyspace, call);
        let Some(write) = call.write else {
            self.track_other_command(keyspace, call);
            return Ok(());
        };
        let (summary, has_many_keys) = (self.policy.summary(), write.key_range.len() > 2);
        let mut key_index = write.key_range.start;
        if (summary.has_reject_rule || has_many_keys)
            && Violation::from_expiry(write.expiry, summary.min_max_ttl, || keyspace.get_time())
                .is_some()
        {
            key_index = self.check_write(keyspace, call.without_write(), &write.clone())?;
        }
        // An unconditional overwrite raises an event for each of its keys, or fails as a whole.
        if self.policy.summary().has_renew_rule()
            && (write.get_target() != Target::Overwrite || write.options.condition.is_some())
            // A replica must not treat its primary's `PEXPIREAT` as a write.
            && !keyspace.get_server_state().is_replica
        {
            self.add_named_keys(keyspace, call.args, write.get_key_indexes());
        }
        let effect = ExpectedEffect::Write(write.expiry, write.get_target());
        if self.support == EventSupport::TypesOnly && write.may_raise_only_generic_events() {
            self.add_diff(keyspace, call.without_write(), key_index, Some(effect));
            if let Expiry::Expires(time) = write.expiry {
                let name = call.args.get_bytes(key_index);
                self.collisions.record_client_deadline(keyspace, call.db, name, time);
            }
        }
        if self.tracks_writes() {
            self.tracker.expect_effect(call.args.get_name(key_index), effect);
            if has_many_keys && let Expiry::Expires(time) = write.expiry {
                self.track_further_keys(keyspace, call.without_write(), &write.clone(), time);
            }
        }
        Ok(())
    }

    /// Applies the table of `SAFE.SET`, which refuses in `MULTI` and scripts too.
    pub fn check_safe_set(
        &mut self,
        keyspace: &mut K,
        (command, client): (PackedToken, ClientId),
        (db, key): (Db, &K::Name),
        mut expiry: Expiry,
    ) -> Result<SafeSetDecision, TtlPolicyError> {
        self.tracker.begin_command(command, None, client);
        let (policy, now) = (self.policy.clone(), keyspace.get_time());
        let satisfies_all_rules = matches!(expiry, Expiry::Expires(_))
            && Violation::from_expiry(expiry, policy.summary().min_max_ttl, || now).is_none();
        let rule =
            if satisfies_all_rules { None } else { policy.find_non_exempt_rule(db, key.as_ref()) };
        let has_ttl = || keyspace.get_key(db, key).is_some_and(|key| key.deadline.is_some());
        let decision = decide_safe_set(rule.map(|rule| &rule.settings), expiry, has_ttl, || now);
        match (&decision, rule) {
            (&SafeSetDecision::Refuse(violation), Some(rule)) => {
                self.record_outcome(keyspace, rule, (db, key), Counter::Refused);
                let (rule, command) = (rule.clone(), Builtin::Set);
                return Err(TtlPolicyError::ByRule { rule, violation, command });
            }
            (&SafeSetDecision::Repair(ttl), _) => expiry = Expiry::from_ttl(ttl),
            _ => {}
        }
        if self.tracks_writes() {
            self.tracker.expect_effect(key, ExpectedEffect::Write(expiry, Target::Overwrite));
        }
        Ok(decision)
    }

    /// `SAFE.SET` has written a key with the TTL of its rule.
    pub fn count_repair(&mut self, keyspace: &mut K, db: Db, key: &K::Name) {
        if let Some(rule) = self.policy.find_non_exempt_rule(db, key.as_ref()).cloned() {
            self.record_outcome(keyspace, &rule, (db, key), Counter::Repaired);
        }
    }

    /// For a command that a rule may refuse, but that the filter cannot route. Its key is one of its
    /// first two arguments.
    #[inline(always)]
    pub fn track_unrouted_command<A>(&mut self, keyspace: &mut K, call: &Call<A>)
    where
        A: NameArgs<K::Name> + ?Sized,
    {
        if self.support == EventSupport::TypesOnly {
            for index in 1..call.args.len().min(3) {
                self.add_diff(keyspace, call.without_write(), index, None);
            }
        }
    }

    #[inline(always)]
    fn begin_command<A: ?Sized>(&mut self, keyspace: &mut K, call: &Call<A>) {
        if !self.diffs.is_empty() && call.db.is_none() {
            self.handle_previous_diffs(keyspace, call.builtin, call.client);
        }
        self.tracker.begin_command(call.name, call.builtin, call.client);
        self.renewer.end_command(&self.policy);
        if self.expected_ttl.is_some() {
            self.check_expected_ttl(keyspace);
        }
        if call.write.is_none() && self.tracker.has_closed_large_transaction() {
            keyspace.schedule_deferred_checks();
        }
        let is_module_write = || self.commands.get_module_keys(call.name) != KeyPositions::None;
        let (command, types) = ((call.builtin, call.client), self.policy.summary().types);
        if self.detector.begin_command(keyspace, command, types, is_module_write) {
            self.update_unlink_events(keyspace);
        }
    }

    /// A client's next command shows that its previous one has run, unless that one was queued.
    #[cold]
    #[inline(never)]
    fn handle_previous_diffs(
        &mut self,
        keyspace: &mut K,
        next_command: Option<Builtin>,
        client: ClientId,
    ) {
        if !self.tracker.is_in_transaction(client) {
            let is_cluster = keyspace.get_server_state().is_cluster;
            let lookup = if is_cluster { Lookup::MayMissKeys } else { Lookup::Reliable };
            self.finish_diffs(keyspace, client, lookup);
        } else if next_command == Some(Builtin::Exec) && self.collisions.is_active() {
            // The TTLs in a transaction count from its `EXEC`.
            for diff in self.diffs.iter_diffs(client) {
                if let Some(ExpectedEffect::Write(Expiry::Expires(time), _)) = diff.effect {
                    self.collisions.record_client_deadline(keyspace, None, &diff.name, time);
                }
            }
        }
    }

    /// Removes the key of the previous `EXPIRE` from the queue, if that command gave it a valid TTL.
    /// Unlike a diff, this reads the key once, and only where it is queued.
    #[inline(never)]
    pub(super) fn check_expected_ttl(&mut self, keyspace: &mut K) {
        let Some((db, name)) = self.expected_ttl.take() else { return };
        let name = name.borrow();
        let Some(key) = keyspace.get_key(db, name) else { return };
        let state = key.get_state(keyspace.get_time());
        let max_ttl = self.policy.summary().min_max_ttl.unwrap_or(Millis::MAX);
        let satisfies_rule = || {
            let rule = self.policy.find_non_exempt_rule(db, key.name);
            rule.is_some_and(|rule| !rule.settings.evaluate_key(Some(state)).is_violation())
        };
        if state.ttl.is_some_and(|ttl| ttl <= max_ttl) || satisfies_rule() {
            self.scheduler.remove_key(name, || db);
        }
    }

    /// Returns the index of the key by which the command's violation is counted.
    #[cold]
    #[inline(never)]
    fn check_write(
        &mut self,
        keyspace: &mut K,
        call: Call<impl NameArgs<K::Name> + ?Sized>,
        write: &Write,
    ) -> Result<usize, TtlPolicyError> {
        let (policy, target, now) = (self.policy.clone(), write.get_target(), keyspace.get_time());
        let mut first_index = None;
        for index in write.get_key_indexes() {
            let name = call.args.get_name(index);
            for rule in policy.find_non_exempt_rules(call.db, name.as_ref()) {
                let Some(violation) = rule.settings.find_violation(write.expiry, target, || now)
                else {
                    continue;
                };
                first_index = first_index.or(Some(index));
                if rule.settings.mode != Mode::Reject || !may_refuse(keyspace, name) {
                    continue;
                }
                if let Some(db) = call.db {
                    let key = keyspace.get_key_with_fields(db, name, rule.settings.types);
                    let state = key.map(|key| key.get_state(now));
                    if !rule.settings.confirm_violation(violation, target, state) {
                        continue;
                    }
                    self.record_outcome(keyspace, rule, (db, name), Counter::Refused);
                }
                let (rule, command) = (rule.clone(), write.command);
                return Err(TtlPolicyError::ByRule { rule, violation, command });
            }
        }
        Ok(first_index.unwrap_or(write.key_range.start))
    }

    #[inline(never)]
    fn track_further_keys(
        &mut self,
        keyspace: &mut K,
        call: Call<impl NameArgs<K::Name> + ?Sized>,
        write: &Write,
        time: ExpiryTime,
    ) {
        let get_keys = || write.get_key_indexes().map(|index| call.args.get_name(index));
        // There, only tracking shows that a key got a TTL, and not every key is tracked.
        if self.support == EventSupport::TypesOnly && self.collisions.is_active() {
            for key in get_keys() {
                self.collisions.record_client_deadline(keyspace, call.db, key.as_ref(), time);
            }
        }
        // A violation counts once, by the key that `check_write` chose, so then the others are untracked.
        if self.policy.summary().accepts_expiry(time, || keyspace.get_time()) {
            let effect = ExpectedEffect::Write(write.expiry, write.get_target());
            self.tracker.expect_further_effects(get_keys().skip(1), effect);
        }
    }

    /// Prepares for a command without TTL arguments.
    #[inline(always)]
    fn track_other_command<A>(&mut self, keyspace: &mut K, call: &Call<A>)
    where
        A: NameArgs<K::Name> + ?Sized,
    {
        if self.policy.summary().has_renew_rule() {
            let arg_count = call.args.len();
            if let Some(Role::Upsert(_)) = call.builtin.map(Builtin::role) {
                self.add_named_keys(keyspace, call.args, 1..arg_count.min(2));
            } else {
                let keys = self.commands.get_written_keys(call.name);
                self.add_named_keys(keyspace, call.args, keys.get_indexes(arg_count));
            }
        }
        let (summary, is_types_only) =
            (self.policy.summary(), self.support == EventSupport::TypesOnly);
        match call.builtin.map(Builtin::role) {
            Some(Role::Upsert(key_type)) if summary.covers_keys() => {
                // Tracking keeps a key of an uncovered type out of the queue, or names the command in `EXEC`.
                let should_track = !summary.common_types.contains(key_type)
                    || self.tracker.is_in_transaction(call.client);
                if should_track && call.args.len() > 1 {
                    self.tracker
                        .expect_effect(call.args.get_name(1), ExpectedEffect::Upsert(key_type));
                }
            }
            Some(Role::GenericWrite(index)) if index < call.args.len() => {
                if call.builtin == Some(Builtin::RestoreAsking)
                    && keyspace.get_server_state().is_cluster
                {
                    self.tracker.expect_effect(call.args.get_name(index), ExpectedEffect::Import);
                    if is_types_only {
                        self.sweeper.request_sweep(keyspace, &self.policy, IMPORT_DELAY_MS);
                    }
                } else if is_types_only {
                    self.add_diff(keyspace, call.without_write(), index, None);
                }
            }
            // Modules raise generic events or none, and a renamed command may be a generic one.
            None if is_types_only => {
                for index in self.commands.get_module_keys(call.name).get_indexes(call.args.len()) {
                    self.add_diff(keyspace, call.without_write(), index, None);
                }
            }
            _ => {}
        }
    }

    #[inline(never)]
    fn add_named_keys(
        &mut self,
        keyspace: &mut K,
        args: &(impl NameArgs<K::Name> + ?Sized),
        indexes: impl Iterator<Item = usize>,
    ) {
        for name in indexes.map(|index| args.get_bytes(index)) {
            self.deadlines.prefetch_entry(name);
            self.renewer.add_named_key(keyspace, &self.policy, name);
        }
    }

    #[cold]
    #[inline(never)]
    fn add_diff(
        &mut self,
        keyspace: &mut K,
        call: Call<impl NameArgs<K::Name> + ?Sized>,
        key_index: usize,
        effect: Option<ExpectedEffect>,
    ) {
        let (name, is_queued) =
            (call.args.get_bytes(key_index), self.tracker.is_in_transaction(call.client));
        let is_deferred = is_queued || keyspace.is_paused();
        self.deadlines.remove_key(name);
        let get_rules = || self.policy.find_non_exempt_rules(None, name);
        // A valid TTL affects only a key that is queued.
        let is_valid_ttl = match effect {
            Some(ExpectedEffect::Write(Expiry::Expires(time), _)) => {
                let now = || keyspace.get_time();
                self.policy.summary().accepts_expiry(time, now)
                    || get_rules().all(|rule| rule.settings.accepts_ttl(time.get_ttl(now)))
            }
            _ => false,
        };
        if is_valid_ttl
            && !is_deferred
            && !(self.policy.summary().has_renew_rule()
                && get_rules().any(|rule| rule.settings.renew))
            && let Some(db) = self.scheduler.find_only_db(name)
        {
            return self.expected_ttl = Some((db, call.args.get_name(key_index).retain()));
        }
        let may_affect_key =
            !is_valid_ttl || is_queued || self.scheduler.may_contain_key(None, name);
        // The destination of `RENAME` or `COPY` may get an extended deadline.
        let is_covered = (may_affect_key && get_rules().next().is_some())
            || (key_index > 1 && self.policy.may_renew_key(call.args.get_bytes(1)));
        if !is_covered && !is_deferred {
            return;
        }
        let mut diff = KeyDiff::new(name, call.name, effect);
        if is_covered {
            // A command with an expected effect changes only a TTL, so a missing key stays missing.
            if !diff.start(keyspace) && effect.is_some() && !is_deferred {
                return;
            }
            keyspace.set_unlink_events(true);
        }
        self.diffs.add_diff(call.client, diff);
        keyspace.schedule_timer(keyspace.get_uptime() + TICK_INTERVAL_MS);
    }

    /// Records an immediate outcome of the running command.
    fn record_outcome(
        &mut self,
        keyspace: &mut K,
        rule: &Rc<Rule>,
        (db, key): (Db, &K::Name),
        outcome: Counter,
    ) {
        let source = self.tracker.get_source(keyspace, keyspace.get_server_state(), b"");
        let event =
            ViolationEvent { rule, db, key: key.as_ref(), source, flag_status: FlagStatus::No };
        self.violations.record_violation(keyspace, event, outcome);
    }
}

/// An error in `MULTI` or a script would leave it half applied, and its `EXPIRE` may come next. A
/// replica must not differ from its primary.
fn may_refuse<K: Keyspace>(keyspace: &K, key: &K::Name) -> bool {
    let state = keyspace.get_server_state();
    let is_replayed = state.is_replica || state.is_replicated;
    !state.is_in_script && !state.is_in_exec && !is_replayed && keyspace.is_client_write(state, key)
}
