//! An incremental scan over the keys of several databases.

use super::server::{Keyspace, Name, OpenKey, RetainedName};
use crate::expiry::planner::KeyView;
use crate::types::Db;

pub struct KeyspaceScan<K: Keyspace> {
    /// The remaining databases, with the current one last.
    dbs: Vec<Db>,
    cursor: K::Cursor,
    progress: Progress,
    /// The keys that `find_candidate` has found and not yet returned.
    candidates: Vec<(Db, RetainedName<K>)>,
}

#[derive(Clone, Copy, Default)]
pub struct Progress {
    pub scanned_count: u64,
    /// The number of keys when the scan started.
    pub total: u64,
}

pub enum ScanStep<K: Keyspace> {
    /// Clients may have changed the key since it was found, so the caller must read it again.
    Candidate(Db, RetainedName<K>),
    Scanning,
    Done,
}

impl<K: Keyspace> KeyspaceScan<K> {
    pub fn new(keyspace: &mut K, db_filter: impl Fn(Db) -> bool) -> Self {
        let databases = keyspace.list_databases().into_iter().rev();
        let (dbs, key_counts): (_, Vec<_>) = databases.filter(|&(db, _)| db_filter(db)).unzip();
        let progress = Progress { scanned_count: 0, total: key_counts.iter().sum() };
        Self { dbs, cursor: K::Cursor::default(), progress, candidates: Vec::new() }
    }

    pub fn progress(&self) -> Progress {
        self.progress
    }

    pub fn is_done(&self) -> bool {
        self.dbs.is_empty()
    }

    /// Skips the rest of the current database if `db_filter` now excludes it.
    pub fn skip_excluded_db(&mut self, db_filter: impl Fn(Db) -> bool) {
        if self.dbs.pop_if(|db| !db_filter(*db)).is_some() {
            self.cursor = K::Cursor::default();
        }
    }

    /// Visits a few keys. Like `SCAN`, it may visit a key twice if a database shrinks meanwhile.
    pub fn visit_keys(&mut self, keyspace: &mut K, mut visitor: impl FnMut(Db, &K::Name, &K::Key)) {
        let Some(&db) = self.dbs.last() else { return };
        let has_more_keys = keyspace.scan_keys(db, &mut self.cursor, |name, key| {
            self.progress.scanned_count += 1;
            visitor(db, name, key);
        });
        self.skip_excluded_db(|_| has_more_keys);
    }

    /// Returns a key that `is_candidate` has accepted, or else scans a few more. A key cannot be
    /// changed while the server iterates over it.
    pub fn find_candidate(
        &mut self,
        keyspace: &mut K,
        mut is_candidate: impl FnMut(&KeyView) -> bool,
    ) -> ScanStep<K> {
        if let Some((db, name)) = self.candidates.pop() {
            return ScanStep::Candidate(db, name);
        } else if self.is_done() {
            return ScanStep::Done;
        }
        let mut candidates = std::mem::take(&mut self.candidates);
        self.visit_keys(keyspace, |db, name, key| {
            if is_candidate(&key.to_view(db, name.as_ref())) {
                candidates.push((db, name.retain()));
            }
        });
        self.candidates = candidates;
        ScanStep::Scanning
    }
}
