//! Finds the keys that predate their rule, for the rules that say `sweep`.

use std::rc::Rc;

use hashlink::LinkedHashMap;

use crate::keyspace::scan::{KeyspaceScan, Progress, ScanStep};
use crate::keyspace::{Keyspace, RetainedName};
use crate::policy::Policy;
use crate::policy::rule::{Rule, RuleId};
use crate::types::{Db, Millis};

/// A resharding imports keys one at a time, and one pass should cover many of them.
pub const IMPORT_DELAY_MS: Millis = 500;

pub struct Sweeper<K: Keyspace> {
    scan: Option<KeyspaceScan<K>>,
    /// Keys that a pending command may be about to write. They move to `retry_keys` in each slice.
    deferred_keys: Vec<(Db, RetainedName<K>)>,
    retry_keys: Vec<(Db, RetainedName<K>)>,
    /// How many keys each rule has changed in this pass.
    change_counts: LinkedHashMap<RuleId, (Rc<Rule>, u64)>,
    /// The uptime at which the next pass may start. It waits for a running one, so that frequent
    /// requests cannot keep every pass from finishing.
    requested_start: Option<Millis>,
}

impl<K: Keyspace> Default for Sweeper<K> {
    fn default() -> Self {
        let (scan, deferred_keys, retry_keys, change_counts, requested_start) = Default::default();
        Self { scan, deferred_keys, retry_keys, change_counts, requested_start }
    }
}

impl<K: Keyspace> Sweeper<K> {
    pub fn request_sweep(&mut self, keyspace: &mut K, policy: &Policy, delay: Millis) {
        if policy.summary().has_sweep_rule {
            let start = keyspace.get_uptime() + delay;
            self.requested_start = Some(self.requested_start.unwrap_or(start).min(start));
            keyspace.schedule_timer(start);
        }
    }

    pub fn cancel_sweep(&mut self, keyspace: &K) {
        self.end_pass(keyspace, "cancelled");
        *self = Self::default();
    }

    /// `None` if no sweep is running or requested.
    pub fn get_progress(&self) -> Option<Progress> {
        let progress = self.scan.as_ref().map(KeyspaceScan::progress);
        progress.or(self.requested_start.map(|_| Progress::default()))
    }

    /// The uptime at which the next step is due.
    pub fn get_next_uptime(&self) -> Option<Millis> {
        (self.scan.is_some() || !self.retry_keys.is_empty()).then_some(0).or(self.requested_start)
    }

    pub fn defer_key(&mut self, db: Db, name: RetainedName<K>) {
        self.deferred_keys.push((db, name));
    }

    pub fn retry_deferred_keys(&mut self) {
        self.retry_keys.append(&mut self.deferred_keys);
    }

    pub fn count_change(&mut self, rule: &Rc<Rule>) {
        if self.scan.is_some() {
            self.change_counts.entry(rule.id()).or_insert_with(|| (rule.clone(), 0)).1 += 1;
        }
    }

    /// `Done` if no work is due.
    pub fn find_candidate(&mut self, keyspace: &mut K, policy: &Policy) -> ScanStep<K> {
        if let Some((db, name)) = self.retry_keys.pop() {
            return ScanStep::Candidate(db, name);
        }
        if self.scan.is_none()
            && self.requested_start.take_if(|start| *start <= keyspace.get_uptime()).is_some()
        {
            self.scan = Some(KeyspaceScan::new(keyspace, |_| true));
        }
        let Some(scan) = &mut self.scan else { return ScanStep::Done };
        let now = keyspace.get_time();
        let step = scan.find_candidate(keyspace, |key| {
            let rule = policy.find_sweep_rule(key.db, key.name);
            rule.is_some_and(|rule| {
                rule.settings.evaluate_key(Some(key.get_state(now))).is_violation()
            })
        });
        if matches!(step, ScanStep::Done) {
            self.end_pass(keyspace, "finished");
            return ScanStep::Scanning;
        }
        step
    }

    fn end_pass(&mut self, keyspace: &K, status: &str) {
        let Some(scan) = self.scan.take() else { return };
        keyspace
            .log_notice(&format!("sweep {status}: {} keys scanned", scan.progress().scanned_count));
        for (_, (rule, count)) in self.change_counts.drain() {
            keyspace.log_notice(&format!("sweep {status}: rule '{rule}' changed {count} keys"));
        }
    }
}
