//! [`Engine`], which routes calls to its components. A write passes three stages:
//!
//! 1. `command_check` sees a command's arguments before it runs, and may refuse it.
//! 2. `key_events` receives the event of a write by any command, and queues the key.
//! 3. `background` evaluates the key at the end of its grace, from a timer, where writing is safe.

mod background;
mod command_check;
mod key_events;
mod observations;
mod renewals;

use std::rc::Rc;

pub use command_check::Call;

use super::collision_tracker::CollisionTracker;
use super::deadline_cache::DeadlineCache;
use super::grace_queue::Cause;
use super::grace_scheduler::{GraceScheduler, QueueStats};
use super::key_diff::{KeyDiffTracker, Lookup};
use super::observer::Observer;
use super::renewal::Renewer;
use super::sweeper::Sweeper;
use super::violation_log::ViolationLog;
use super::write_detector::WriteDetector;
use super::write_tracker::WriteTracker;
use crate::keyspace::command_table::CommandTable;
use crate::keyspace::event::{EventSupport, ServerEvent};
use crate::keyspace::scan::Progress;
use crate::keyspace::{Keyspace, RetainedName};
use crate::policy::Policy;
use crate::policy::edit::Edit;
use crate::types::Db;

pub struct Engine<K: Keyspace> {
    support: EventSupport,
    /// A running audit keeps the policy that it started with.
    policy: Rc<Policy>,
    commands: CommandTable,
    may_write: bool,
    tracker: WriteTracker<K::Name>,
    detector: WriteDetector,
    diffs: KeyDiffTracker,
    scheduler: GraceScheduler<K>,
    renewer: Renewer,
    deadlines: DeadlineCache,
    sweeper: Sweeper<K>,
    collisions: CollisionTracker,
    violations: ViolationLog,
    observer: Observer,
    /// Keys in grace whose write replicas cannot distinguish from an update in place.
    unannounced_keys: Vec<(Db, Box<[u8]>)>,
    /// A queued key that the last command may have given a valid TTL, without an event.
    expected_ttl: Option<(Db, RetainedName<K>)>,
}

impl<K: Keyspace> Engine<K> {
    pub fn new(support: EventSupport) -> Self {
        Self {
            support,
            policy: Rc::default(),
            commands: CommandTable::default(),
            may_write: false,
            tracker: WriteTracker::default(),
            detector: WriteDetector::new(support),
            diffs: KeyDiffTracker::default(),
            scheduler: GraceScheduler::new(support),
            renewer: Renewer::default(),
            deadlines: DeadlineCache::default(),
            sweeper: Sweeper::default(),
            collisions: CollisionTracker::default(),
            violations: ViolationLog::default(),
            observer: Observer::default(),
            unannounced_keys: Vec::new(),
            expected_ttl: None,
        }
    }

    #[inline]
    pub fn policy(&self) -> &Rc<Policy> {
        &self.policy
    }

    pub fn may_write(&self) -> bool {
        self.may_write
    }

    pub fn violations(&mut self) -> &mut ViolationLog {
        &mut self.violations
    }

    pub fn observer(&mut self) -> &mut Observer {
        &mut self.observer
    }

    pub fn set_command_table(&mut self, commands: CommandTable) {
        self.commands = commands;
    }

    /// The keys that are in grace, or whose state is not determined yet.
    pub fn count_pending_keys(&self) -> usize {
        self.scheduler.count_pending_keys() + self.diffs.count_names()
    }

    pub fn get_queue_stats(&self) -> QueueStats {
        self.scheduler.stats()
    }

    /// How much memory the queue, or other work of its size, may take.
    pub fn get_memory_budget(&self) -> usize {
        self.scheduler.max_bytes()
    }

    pub fn get_sweep_progress(&self) -> Option<Progress> {
        self.sweeper.get_progress()
    }

    pub fn edit_policy(&mut self, keyspace: &mut K, edit: Edit) {
        // The primary's earlier repairs must not count as writes under its new rules.
        if keyspace.get_server_state().is_replica && !keyspace.is_paused() {
            for client in self.diffs.list_clients() {
                if !self.tracker.is_in_transaction(client) {
                    self.finish_diffs(keyspace, client, Lookup::Reliable);
                }
            }
        }
        let adds_sweep = edit.get_added_rules().iter().any(|rule| rule.settings.sweep);
        edit.apply_to(Rc::make_mut(&mut self.policy));
        if adds_sweep {
            self.sweeper.request_sweep(keyspace, &self.policy, 0);
        } else if !self.policy.summary().has_sweep_rule {
            self.sweeper.cancel_sweep(keyspace);
        }
        self.deadlines = DeadlineCache::default();
        self.tracker.invalidate_clients();
        self.start_covered_diffs(keyspace);
        self.scheduler.handle_policy_change(keyspace);
    }

    pub fn handle_server_event(&mut self, keyspace: &mut K, event: ServerEvent) {
        self.deadlines = DeadlineCache::default();
        self.detector.invalidate_counts();
        self.diffs.handle_server_event(event);
        self.observer.handle_server_event(event);
        self.scheduler.handle_server_event(keyspace, event);
        if matches!(event, ServerEvent::KeysLoaded) {
            self.start_covered_diffs(keyspace);
        }
        if !matches!(event, ServerEvent::Flushed(_) | ServerEvent::Loading) {
            self.sweeper.request_sweep(keyspace, &self.policy, 0);
        }
    }

    /// The hashes of the keys in grace, for `resume_keys` after a restart.
    pub fn suspend_keys(&mut self, keyspace: &mut K) -> Vec<u64> {
        for client in self.diffs.list_clients() {
            self.finish_diffs(keyspace, client, Lookup::Reliable);
        }
        self.scheduler.list_key_hashes()
    }

    /// Each key gets a full grace period, since its application may be waiting to continue.
    pub fn resume_keys(&mut self, keyspace: &mut K, hashes: Vec<u64>) {
        if self.policy.summary().covers_keys() {
            self.scheduler.set_restart_keys(hashes);
            keyspace.schedule_timer(keyspace.get_uptime());
        }
    }

    /// Queues a key that was written before a restart, or that the primary has announced.
    pub fn add_key_in_grace(&mut self, keyspace: &mut K, db: Db, name: &[u8]) {
        if let Some(rule) = self.policy.find_non_exempt_rule(db, name) {
            self.scheduler.add_key(keyspace, &rule.settings, (db, name), Cause::Written, None);
        }
    }

    fn start_covered_diffs(&mut self, keyspace: &mut K) {
        if !self.diffs.is_empty() && !keyspace.get_server_state().is_loading {
            let is_covered =
                |name: &[u8]| self.policy.find_non_exempt_rules(None, name).next().is_some();
            self.diffs.start_covered_diffs(keyspace, is_covered);
            keyspace.set_unlink_events(true);
        }
    }

    /// Turns the unlink events off, unless a pending key needs them.
    #[cold]
    #[inline(never)]
    fn update_unlink_events(&self, keyspace: &mut K) {
        let is_types_only = self.support == EventSupport::TypesOnly;
        keyspace.set_unlink_events(is_types_only && self.count_pending_keys() > 0);
    }
}
