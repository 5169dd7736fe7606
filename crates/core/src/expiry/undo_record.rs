//! The record that lets undo revert a change.
//!
//! A record contains no key name. It is identified by a hash of the key and of the deadline that the
//! key was given, so it stops matching as soon as a client sets another deadline.
//!
//! | Bits of a fingerprint | Version 2 | Version 1 |
//! |---|---|---|
//! | the first 8 | from the hash of the name | the same |
//! | the next 44 | a hash of the name, the database and the deadline without its last 12 bits | a hash of the name, the database and the deadline |
//! | the last 12 | those of the deadline | more of that hash |
//!
//! So in version 2, a key's records with nearby deadlines are adjacent when sorted.

use std::ops::RangeInclusive;

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::types::{Db, Millis};

/// Represents every database, in the record of a command whose database is unknown.
pub const ANY_DB: Db = -1;
/// A fingerprint's first bits depend on the key name alone, so a key's records share a partition.
const NAME_BITS: u32 = 8;
const OFFSET_BITS: u32 = 12;
const OFFSET_MASK: u64 = (1 << OFFSET_BITS) - 1;
pub const MAX_PARTITION_COUNT: usize = 1 << NAME_BITS;

/// The journal stores these, so their meaning and their hashes must not change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct UndoRecord {
    pub fingerprint: u64,
    /// The deadline before the change, or one of the two constants.
    pub previous_deadline: Millis,
}

/// The journal retains the records of a sweep longer than the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    Sweep,
    Repair,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct JournalEntry {
    pub record: UndoRecord,
    pub origin: Origin,
    /// The Unix time until which the record is needed.
    pub retention_deadline: Millis,
}

/// The records of a subset of key names, for a journal that does not fit in memory.
#[derive(Default)]
pub struct JournalPartition {
    pub index: usize,
    pub count: usize,
    /// Sorted.
    pub records: Vec<UndoRecord>,
    pub has_version_1_records: bool,
}

/// What one journal records about one deadline of a key.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum DeadlineSource {
    Client,
    Change { previous_deadline: Option<Millis> },
}

impl UndoRecord {
    pub const NO_TTL_SENTINEL: Millis = 0;
    /// A client has set this deadline, so other records of it do not apply.
    pub const CLIENT_DEADLINE_SENTINEL: Millis = -1;

    pub fn new(db: Db, name: &[u8], deadline: Millis, previous_deadline: Millis) -> Self {
        Self { fingerprint: compute_fingerprint(db, name, deadline), previous_deadline }
    }

    /// The record that release 0.2.0 writes.
    pub fn new_version_1(db: Db, name: &[u8], deadline: Millis, previous_deadline: Millis) -> Self {
        Self { fingerprint: hash_change(db, name, deadline), previous_deadline }
    }

    pub fn get_partition_index(&self, partition_count: usize) -> usize {
        (self.fingerprint >> (u64::BITS - NAME_BITS)) as usize % partition_count
    }
}

fn compute_fingerprint(db: Db, name: &[u8], deadline: Millis) -> u64 {
    hash_change(db, name, deadline >> OFFSET_BITS) & !OFFSET_MASK | deadline as u64 & OFFSET_MASK
}

fn hash_change(db: Db, name: &[u8], time: i64) -> u64 {
    let name_hash = xxh3_64(name);
    let change = [i64::from(db).to_le_bytes(), time.to_le_bytes()];
    let low_bits = u64::MAX >> NAME_BITS;
    name_hash & !low_bits | xxh3_64_with_seed(change.as_flattened(), name_hash) & low_bits
}

/// The index of the partition that has the records of `name`.
pub fn find_partition_index(name: &[u8], partition_count: usize) -> usize {
    UndoRecord::new(0, name, 0, 0).get_partition_index(partition_count)
}

impl JournalPartition {
    pub fn covers_name(&self, name: &[u8]) -> bool {
        find_partition_index(name, self.count) == self.index
    }

    pub(super) fn find_source(
        &self,
        db: Db,
        name: &[u8],
        deadline: Millis,
    ) -> Option<DeadlineSource> {
        let previous_deadline = self.find_previous_deadline(db, name, deadline)?;
        let is_set_by_client = previous_deadline == UndoRecord::CLIENT_DEADLINE_SENTINEL
            || self.find_previous_deadline(ANY_DB, name, deadline).is_some();
        let previous_deadline =
            Some(previous_deadline).filter(|&time| time != UndoRecord::NO_TTL_SENTINEL);
        Some(match is_set_by_client {
            true => DeadlineSource::Client,
            false => DeadlineSource::Change { previous_deadline },
        })
    }

    /// The deadlines in `range` for which the key has a record. Version 1 takes a lookup for each
    /// millisecond.
    pub(super) fn list_deadlines(
        &self,
        db: Db,
        name: &[u8],
        range: RangeInclusive<Millis>,
    ) -> Vec<Millis> {
        let mut deadlines = Vec::new();
        for bucket in range.start() >> OFFSET_BITS..=range.end() >> OFFSET_BITS {
            let first_deadline = bucket << OFFSET_BITS;
            let first_fingerprint = compute_fingerprint(db, name, first_deadline);
            let records = self.get_records_from(first_fingerprint).iter();
            let offsets = records.map(|record| record.fingerprint - first_fingerprint);
            let offsets = offsets.take_while(|&offset| offset <= OFFSET_MASK);
            deadlines.extend(offsets.map(|offset| first_deadline + offset as Millis));
        }
        deadlines.retain(|deadline| range.contains(deadline));
        if self.has_version_1_records {
            let has_record = |&time: &_| self.find_record(hash_change(db, name, time)).is_some();
            deadlines.extend(range.filter(has_record));
        }
        deadlines
    }

    /// Of several records, `CLIENT_DEADLINE_SENTINEL` sorts first.
    fn find_previous_deadline(&self, db: Db, name: &[u8], deadline: Millis) -> Option<Millis> {
        let old_fingerprint = self.has_version_1_records.then(|| hash_change(db, name, deadline));
        let fingerprints =
            old_fingerprint.into_iter().chain([compute_fingerprint(db, name, deadline)]);
        let records = fingerprints.filter_map(|fingerprint| self.find_record(fingerprint));
        records.map(|record| record.previous_deadline).min()
    }

    fn find_record(&self, fingerprint: u64) -> Option<&UndoRecord> {
        self.get_records_from(fingerprint)
            .first()
            .filter(|record| record.fingerprint == fingerprint)
    }

    fn get_records_from(&self, fingerprint: u64) -> &[UndoRecord] {
        &self.records[self.records.partition_point(|record| record.fingerprint < fingerprint)..]
    }
}
