//! The work that waits for the timer: evaluating keys at the end of their grace, and sweeping.
//!
//! It runs in small steps, so that the caller can bound a time slice, and the server can replicate
//! each write separately.

use std::borrow::Borrow;
use std::rc::Rc;

use super::Engine;
use crate::engine::grace_clock::TICK_INTERVAL_MS;
use crate::engine::grace_queue::{Cause, QueueEntry};
use crate::engine::grace_scheduler::{DequeueReason, RETRY_INTERVAL_MS};
use crate::engine::key_diff::Lookup;
use crate::engine::step::Step;
use crate::engine::violation_log::ViolationEvent;
use crate::expiry::planner::{KeyView, plan_repair, plan_sweep};
use crate::keyspace::Keyspace;
use crate::keyspace::event::EventSupport;
use crate::keyspace::scan::ScanStep;
use crate::policy::counters::Counter;
use crate::policy::rule::Rule;
use crate::types::{Db, KeyType, Millis};

impl<K: Keyspace> Engine<K> {
    /// Must be called whenever clients may have run since the last step. A write during a pause
    /// crashes the server, and one on a replica diverges.
    pub fn check_role(&mut self, keyspace: &K) {
        let (state, is_paused) = (keyspace.get_server_state(), keyspace.is_paused());
        self.may_write = !is_paused && !state.is_replica && !state.is_loading;
        if is_paused || state.is_primary_link_down {
            self.scheduler.stop_clock();
        }
    }

    pub fn begin_slice(&mut self, keyspace: &mut K) {
        self.scheduler.record_tick(keyspace);
        self.check_role(keyspace);
        self.check_expected_ttl(keyspace);
        for client in self.diffs.find_idle_clients(keyspace) {
            self.finish_diffs(keyspace, client, Lookup::Reliable);
        }
        self.scheduler.update_limits(keyspace, self.may_write);
        self.deadlines.resize_to_budget(self.scheduler.max_bytes());
        self.sweeper.retry_deferred_keys();
        // A promotion requests a new sweep.
        if keyspace.get_server_state().is_replica {
            self.sweeper.cancel_sweep(keyspace);
        }
    }

    /// Returns the uptime at which the next slice should begin.
    pub fn end_slice(&mut self, keyspace: &mut K) -> Option<Millis> {
        let uptime = keyspace.get_uptime();
        let delays =
            [self.scheduler.end_slice(), (!self.diffs.is_empty()).then_some(TICK_INTERVAL_MS)];
        if self.count_pending_keys() == 0 {
            self.renewer.mark_all_replicated();
        }
        if self.support == EventSupport::TypesOnly {
            self.detector.stop_counting();
            self.update_unlink_events(keyspace);
        }
        let earliest_sweep_uptime =
            if self.may_write { uptime } else { uptime + RETRY_INTERVAL_MS };
        let sweep_uptime = self
            .sweeper
            .get_next_uptime()
            .map(|next_uptime| next_uptime.max(earliest_sweep_uptime));
        delays.into_iter().flatten().map(|delay| uptime + delay).chain(sweep_uptime).min()
    }

    /// Removes a key from a full queue. The slice's time limit does not apply to this.
    pub fn process_excess_entry(&mut self, keyspace: &mut K) -> Step {
        self.process_entry(keyspace, DequeueReason::QueueFull)
    }

    pub fn process_due_entry(&mut self, keyspace: &mut K) -> Step {
        self.process_entry(keyspace, DequeueReason::Due)
    }

    /// Evaluates a queued key as it is now, by the rule that covers it now.
    fn process_entry(&mut self, keyspace: &mut K, reason: DequeueReason) -> Step {
        let Some((db, name, entry)) = self.scheduler.pop_key(keyspace, reason, self.may_write)
        else {
            return Step::Idle;
        };
        let name = name.borrow();
        let rule = self.policy.find_non_exempt_rule(db, name.as_ref());
        let rule = rule.filter(|rule| !entry.cause.is_renewal() || rule.settings.renew).cloned();
        if rule.is_none() && entry.cause != Cause::Extended {
            return Step::Progressed;
        }
        // Some servers delete an expired key when it is read.
        let Some(key) = keyspace.get_key(db, name) else { return Step::MayHaveWritten };
        let now = keyspace.get_time();
        let rule = match rule {
            Some(rule) if rule.settings.evaluate_key(Some(key.get_state(now))).is_violation() => {
                rule
            }
            rule => return self.replicate_renewal(keyspace, rule, (name, &key), (entry, reason)),
        };
        let has_field_ttl =
            |keyspace: &mut K| key.key_type == KeyType::Hash && keyspace.has_field_ttl(db, name);
        let Some(entry) = self.scheduler.end_grace(
            keyspace,
            &rule,
            (&key, entry),
            (reason, self.may_write),
            has_field_ttl,
        ) else {
            return Step::Progressed;
        };
        let (outcome, step) = match plan_repair(&rule.settings, &key, now) {
            Some(change) => {
                keyspace.apply_change(db, name, change);
                (Counter::Repaired, Step::MayHaveWritten)
            }
            None if key.deadline.is_none() => {
                self.observer.record_leak(&key);
                (Counter::Leaked, Step::Progressed)
            }
            None => (Counter::Flagged, Step::Progressed),
        };
        let QueueEntry { source, flag_status, .. } = entry;
        let event = ViolationEvent { rule: &rule, db, key: key.name, source, flag_status };
        self.violations.record_violation(keyspace, event, outcome);
        step
    }

    /// Renews a queued key that violates no rule, if it needs that. An extended deadline is replicated
    /// even if its rule was removed, or replicas would keep the shorter one.
    fn replicate_renewal(
        &mut self,
        keyspace: &mut K,
        rule: Option<Rc<Rule>>,
        (name, key): (&K::Name, &KeyView),
        (entry, reason): (QueueEntry, DequeueReason),
    ) -> Step {
        let now = keyspace.get_time();
        let change = rule.as_ref().and_then(|rule| plan_repair(&rule.settings, key, now));
        let is_needed = match entry.cause {
            Cause::Extended => key.deadline > Some(now),
            // A replica renews only the writes that it saw: any other entry may be an idle key.
            cause => change.is_some() && (cause == Cause::Updated || self.may_write),
        };
        if !is_needed || !self.may_write {
            if is_needed && reason == DequeueReason::Due {
                self.scheduler.add_overdue_key(key, entry);
            }
            return Step::Progressed;
        }
        match change {
            Some(change) => keyspace.apply_change(key.db, name, change),
            None => keyspace.set_deadline(key.db, name, key.deadline),
        }
        self.renewer.record_renewal(key, self.scheduler.get_grace_time(keyspace.get_uptime()));
        rule.inspect(|rule| self.violations.increment_counter(rule, Counter::Renewed));
        Step::MayHaveWritten
    }

    /// Continues the search for the keys in grace before a restart, or else the sweep.
    pub fn run_scan_step(&mut self, keyspace: &mut K) -> Step {
        match self.scheduler.find_restart_key(keyspace) {
            ScanStep::Candidate(db, name) => {
                self.add_key_in_grace(keyspace, db, name.borrow().as_ref())
            }
            ScanStep::Scanning => {}
            ScanStep::Done if !self.may_write || keyspace.is_journal_behind() => return Step::Idle,
            ScanStep::Done => match self.sweeper.find_candidate(keyspace, &self.policy) {
                ScanStep::Candidate(db, name)
                    if self.diffs.contains_name(name.borrow().as_ref()) =>
                {
                    self.sweeper.defer_key(db, name);
                }
                ScanStep::Candidate(db, name) => {
                    self.sweep_key(keyspace, db, name.borrow());
                    return Step::MayHaveWritten;
                }
                ScanStep::Scanning => {}
                ScanStep::Done => return Step::Idle,
            },
        }
        Step::Progressed
    }

    fn sweep_key(&mut self, keyspace: &mut K, db: Db, name: &K::Name) {
        if let Some(rule) = self.policy.find_sweep_rule(db, name.as_ref())
            // A key in grace may be about to get the application's own TTL.
            && self.scheduler.get_cause(db, name.as_ref()).is_none()
            && !keyspace.is_importing(name)
            && let Some(key) = keyspace.get_key_with_fields(db, name, rule.settings.types)
        {
            if key.has_field_ttl {
                self.scheduler.add_field_ttl_key(rule, &key);
            } else if let Some((change, window)) =
                plan_sweep(&rule.settings, &key, keyspace.get_time())
            {
                self.collisions.add_window(window);
                keyspace.apply_change(db, name, change);
                self.violations.increment_counter(rule, Counter::Swept);
                self.sweeper.count_change(rule);
            }
        }
    }
}
