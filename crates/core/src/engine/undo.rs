//! Reverts repairs and sweeps.
//!
//! The journal contains no key names, so this scans the keyspace and looks up each deadline. A journal
//! that does not fit in memory is read in partitions, with a scan for each.

use std::borrow::Borrow;

use super::step::Step;
use crate::expiry::history::JournalView;
use crate::expiry::planner::{UndoSkip, plan_undo};
use crate::expiry::undo_record::JournalPartition;
use crate::keyspace::Keyspace;
use crate::keyspace::scan::{KeyspaceScan, Progress, ScanStep};
use crate::policy::Policy;
use crate::policy::glob::Glob;
use crate::types::Db;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RunMode {
    DryRun,
    Apply,
}

#[derive(Clone, Copy, Default)]
pub struct UndoCounts {
    pub restored_count: u64,
    /// Keys that were skipped because an enforcing rule would repair them again.
    pub covered_count: u64,
}

pub struct Undo<K: Keyspace> {
    pattern: Glob,
    dbs: Vec<Db>,
    mode: RunMode,
    partition: JournalPartition,
    scan: Option<KeyspaceScan<K>>,
    counts: UndoCounts,
}

impl<K: Keyspace> Undo<K> {
    pub fn new(pattern: Glob, dbs: Vec<Db>, mode: RunMode) -> Self {
        let (partition, scan, counts) = Default::default();
        Self { pattern, dbs, mode, partition, scan, counts }
    }

    pub fn mode(&self) -> RunMode {
        self.mode
    }

    pub fn counts(&self) -> UndoCounts {
        self.counts
    }

    pub fn get_progress(&self) -> Progress {
        self.scan.as_ref().map(KeyspaceScan::progress).unwrap_or_default()
    }

    pub fn begin_partition(&mut self, keyspace: &mut K, partition: JournalPartition) {
        let has_records = !partition.records.is_empty();
        self.scan = Some(KeyspaceScan::new(keyspace, |db| has_records && self.dbs.contains(&db)));
        self.partition = partition;
    }

    /// `None` when the partition is done. With `RunMode::Apply`, the server must be able to write.
    pub fn run_step(&mut self, keyspace: &mut K, policy: &Policy) -> Option<Step> {
        let (partition, now) = (&self.partition, keyspace.get_time());
        let journals = [JournalView { partition, max_shift: 0 }];
        let step = self.scan.as_mut()?.find_candidate(keyspace, |key| {
            self.pattern.matches(key.name)
                && partition.covers_name(key.name)
                && plan_undo(None, key, &journals, now).is_ok()
        });
        let (db, name) = match step {
            ScanStep::Candidate(db, name) => (db, name),
            ScanStep::Scanning => return Some(Step::Progressed),
            ScanStep::Done => {
                self.partition = JournalPartition::default();
                return None;
            }
        };
        // Some servers delete an expired key when it is read.
        let Some(key) = keyspace.get_key(db, name.borrow()) else {
            return Some(Step::MayHaveWritten);
        };
        let rule = policy.find_non_exempt_rule(db, key.name).map(|rule| &rule.settings);
        match plan_undo(rule, &key, &journals, now) {
            Ok(change) => {
                self.counts.restored_count += 1;
                if self.mode == RunMode::Apply {
                    keyspace.apply_change(db, name.borrow(), change);
                    return Some(Step::MayHaveWritten);
                }
            }
            Err(skip_reason) => {
                self.counts.covered_count += u64::from(skip_reason == UndoSkip::Covered)
            }
        }
        Some(Step::Progressed)
    }
}
