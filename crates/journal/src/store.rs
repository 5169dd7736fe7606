//! A journal's directory: files of bounded size. The oldest are deleted when the journal is full.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use safestr_core::expiry::undo_record::{
    JournalPartition, MAX_PARTITION_COUNT, Origin, UndoRecord,
};
use safestr_core::types::Millis;

use crate::directory::{ignore_not_found, lock_directory, sync_directory};
use crate::format::{Block, RECORD_LEN, VERSION_1_LINE, VERSION_LINE};
use crate::format::{extend_partition, is_damaged, parse_blocks};
use crate::gaps::{GapMarkers, PrimaryId};

/// With small files, trimming discards few records at a time, and a file can be read whole.
const MIN_FILE_COUNT: u64 = 64;
pub(crate) const MAX_FILE_BYTES: u64 = 1 << 20;
const IN_GRACE_FILE: &str = "in-grace";

pub struct Store {
    directory: PathBuf,
    /// Held for as long as the server runs.
    _lock: File,
    /// Oldest first. `None` until the directory has been read.
    files: Option<Vec<JournalFile>>,
    pub markers: GapMarkers,
}

/// The keys that were in grace at a clean shutdown.
#[derive(Default)]
pub struct KeysInGrace {
    pub hashes: Vec<u64>,
    /// Identifies the data that was saved with them. A file of release 0.2.0 has none.
    pub persistent_key_count: Option<u64>,
}

#[derive(Clone, Copy, Default)]
pub struct JournalStatus {
    pub oldest_record_time: Option<Millis>,
    /// A record of an unexpired key may have been lost.
    pub has_gap: bool,
    pub was_replica: bool,
}

/// The files and the status of a journal, for another program that reads it.
#[derive(Default)]
pub struct JournalListing {
    pub status: JournalStatus,
    /// The name and the length of each file.
    pub files: Vec<(String, u64)>,
    pub primary_ids: Vec<PrimaryId>,
}

pub struct PartitionQuery {
    pub index: usize,
    /// With `None`, the store chooses a count that keeps each partition within `max_bytes`.
    pub count: Option<usize>,
    pub max_bytes: usize,
}

struct JournalFile {
    path: PathBuf,
    origin: Origin,
    len: u64,
    /// When its first record was created, if it has a readable one.
    time: Option<Millis>,
    retention_deadline: Millis,
    is_damaged: bool,
    /// Only the process that created a file appends to it, so a torn block is always the last.
    handle: Option<File>,
}

fn get_file_prefix(origin: Origin) -> &'static str {
    match origin {
        Origin::Sweep => "sweep-",
        Origin::Repair => "repair-",
    }
}

/// A file that is not a regular one, or is too large to be a journal's, reads as empty.
pub(crate) fn read_file(path: &Path) -> io::Result<Vec<u8>> {
    let metadata = fs::metadata(path)?;
    let is_valid = metadata.is_file() && metadata.len() <= 64 * MAX_FILE_BYTES;
    if is_valid { fs::read(path) } else { Ok(Vec::new()) }
}

impl Store {
    /// Opens `base_directory`, or a sibling if another process has locked it.
    pub fn open(base_directory: &Path) -> io::Result<Self> {
        let (directory, lock) = lock_directory(base_directory)?;
        let markers = GapMarkers::load(&directory)?;
        Ok(Self { directory, _lock: lock, files: None, markers })
    }

    fn get_files(&mut self) -> io::Result<&mut Vec<JournalFile>> {
        let files = self.files.take().map_or_else(|| self.list_files(), Ok)?;
        Ok(self.files.insert(files))
    }

    fn list_files(&self) -> io::Result<Vec<JournalFile>> {
        let mut files = Vec::new();
        for entry in fs::read_dir(&self.directory)? {
            let (entry, origins) = (entry?, [Origin::Sweep, Origin::Repair]);
            let (path, name) = (entry.path(), entry.file_name().to_string_lossy().into_owned());
            let has_prefix = |&origin: &Origin| name.starts_with(get_file_prefix(origin));
            if let Some(origin) = origins.into_iter().find(has_prefix).filter(|_| path.is_file()) {
                files.push(JournalFile::load(path, origin, entry.metadata()?.len())?);
            }
        }
        files.sort_by_key(|file| file.time);
        Ok(files)
    }

    /// Deletes the files whose keys have all expired, and then the oldest until `len` more bytes of
    /// this origin fit. Repairs never evict a sweep.
    pub fn trim_files(
        &mut self,
        origin: Origin,
        len: u64,
        max_bytes: u64,
        now: Millis,
    ) -> io::Result<()> {
        loop {
            let files = self.get_files()?;
            let is_full = files.iter().map(|file| file.len).sum::<u64>() + len > max_bytes;
            let find_oldest_file = |origin| files.iter().position(|file| file.origin == origin);
            let is_obsolete = |file: &JournalFile| {
                file.retention_deadline < now || (is_full && file.time.is_none())
            };
            let evicted_index = match files.iter().position(is_obsolete) {
                None if !is_full => return Ok(()),
                None => find_oldest_file(Origin::Repair).or_else(|| find_oldest_file(origin)),
                obsolete_index => obsolete_index,
            };
            let create_error = || io::Error::other("sweep records fill it: increase journal-size");
            let evicted_file = files.remove(evicted_index.ok_or_else(create_error)?);
            if evicted_file.retention_deadline >= now {
                self.markers.add_gap(evicted_file.retention_deadline)?;
            }
            fs::remove_file(evicted_file.path).or_else(ignore_not_found)?;
        }
    }

    pub fn add_block(&mut self, origin: Origin, block: &Block, max_bytes: u64) -> io::Result<()> {
        let bytes = block.encode();
        self.trim_files(origin, (VERSION_LINE.len() + bytes.len()) as u64, max_bytes, block.time)?;
        self.markers.mark_unsynced(block.retention_deadline, block.time)?;
        let directory = self.directory.clone();
        let files = self.get_files()?;
        let is_open = |file: &JournalFile| file.origin == origin && file.handle.is_some();
        if !files.iter().any(is_open) {
            files.push(JournalFile::create(&directory, origin, block.time)?);
        }
        let file = files.iter_mut().find(|file| is_open(file)).expect("a file is open");
        // After a failure the file stays closed, and the next block starts a new one.
        let mut handle = file.handle.take().expect("the file is open");
        file.retention_deadline = file.retention_deadline.max(block.retention_deadline);
        let result = handle.write_all(&bytes);
        file.len = handle.metadata()?.len();
        result?;
        if file.len < (max_bytes / MIN_FILE_COUNT).min(MAX_FILE_BYTES) {
            file.handle = Some(handle);
            return Ok(());
        }
        handle.sync_data()
    }

    pub fn sync_files(&self) -> io::Result<()> {
        self.files.iter().flatten().flat_map(|file| &file.handle).try_for_each(File::sync_data)
    }

    pub fn read_partition(&mut self, query: PartitionQuery) -> io::Result<JournalPartition> {
        if query.count.is_none() {
            // An operator may have copied another node's files here.
            self.reload_files()?;
        }
        let files = self.get_files()?.iter().filter(|file| file.time.is_some());
        let total_bytes = files.clone().map(|file| file.len).sum::<u64>() as usize;
        // A partition consists of whole units, of which the journal has `MAX_PARTITION_COUNT`.
        let unit_bytes = total_bytes.div_ceil(MAX_PARTITION_COUNT).max(1);
        let max_units = (query.max_bytes / unit_bytes).max(1);
        let count = query.count.unwrap_or(MAX_PARTITION_COUNT.div_ceil(max_units));
        let partition_bytes = unit_bytes * MAX_PARTITION_COUNT.div_ceil(count);
        let records = Vec::with_capacity(partition_bytes / RECORD_LEN * 9 / 8);
        let mut partition =
            JournalPartition { index: query.index, count, records, has_version_1_records: false };
        for file in files {
            extend_partition(&mut partition, &read_file(&file.path)?);
        }
        partition.records.sort_unstable();
        Ok(partition)
    }

    pub fn get_status(&mut self, now: Millis) -> io::Result<JournalStatus> {
        let (has_gap, was_replica) = (self.markers.has_gap(now), self.markers.was_replica());
        let files = self.get_files()?;
        let has_damage = files.iter().any(|file| file.is_damaged && file.retention_deadline >= now);
        let oldest_record_time = files.iter().filter_map(|file| file.time).min();
        Ok(JournalStatus { oldest_record_time, has_gap: has_gap || has_damage, was_replica })
    }

    pub fn create_listing(&mut self, now: Millis) -> io::Result<JournalListing> {
        // An operator may have copied or deleted files.
        self.reload_files()?;
        let files = self.get_files()?.iter().map(|file| (file.get_name(), file.len)).collect();
        let primary_ids = self.markers.list_primary_ids()?;
        Ok(JournalListing { status: self.get_status(now)?, files, primary_ids })
    }

    /// `None` unless `name` is that of one of the journal's files.
    pub fn read_named_file(&mut self, name: &[u8]) -> io::Result<Option<Vec<u8>>> {
        let file = self.get_files()?.iter().find(|file| file.get_name().as_bytes() == name);
        file.map(|file| read_file(&file.path)).transpose()
    }

    /// Closes the open files, so their records are synced first.
    fn reload_files(&mut self) -> io::Result<()> {
        self.sync_files()?;
        self.files = None;
        Ok(())
    }

    /// The file is one block of hashes. Its `retention_deadline` is the count of persistent keys if
    /// its `time` is not zero.
    pub fn save_keys_in_grace(&self, keys: &KeysInGrace, now: Millis) -> io::Result<()> {
        let to_record = |&fingerprint| UndoRecord { fingerprint, previous_deadline: 0 };
        let records = keys.hashes.iter().map(to_record).collect();
        let (time, retention_deadline) =
            keys.persistent_key_count.map_or((0, 0), |count| (now, count as Millis));
        let mut file = File::create(self.directory.join(IN_GRACE_FILE))?;
        file.write_all(
            &[VERSION_1_LINE, &Block { time, retention_deadline, records }.encode()].concat(),
        )?;
        file.sync_data()?;
        sync_directory(&self.directory)
    }

    /// The file is deleted, since it is valid for one start only.
    pub fn take_keys_in_grace(&self) -> io::Result<KeysInGrace> {
        let path = self.directory.join(IN_GRACE_FILE);
        let file = read_file(&path).or_else(ignore_not_found)?;
        fs::remove_file(path).or_else(ignore_not_found)?;
        sync_directory(&self.directory)?;
        let Block { time, retention_deadline, records } =
            parse_blocks(&file).next().unwrap_or_default();
        Ok(KeysInGrace {
            hashes: records.into_iter().map(|record| record.fingerprint).collect(),
            persistent_key_count: (time != 0).then_some(retention_deadline as u64),
        })
    }
}

impl JournalFile {
    fn get_name(&self) -> String {
        self.path.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    fn load(path: PathBuf, origin: Origin, len: u64) -> io::Result<Self> {
        let bytes = read_file(&path)?;
        let (times, retention_times): (Vec<_>, Vec<_>) =
            parse_blocks(&bytes).map(|block| (block.time, block.retention_deadline)).unzip();
        let (time, is_damaged) = (times.into_iter().min(), is_damaged(&bytes));
        // An unreadable file may be a later release's, so it stays until space is needed.
        let retention_deadline = retention_times.into_iter().max().unwrap_or(Millis::MAX);
        Ok(Self { path, origin, len, time, retention_deadline, is_damaged, handle: None })
    }

    fn create(directory: &Path, origin: Origin, time: Millis) -> io::Result<Self> {
        let prefix = get_file_prefix(origin);
        let mut paths = (0..).map(|index| directory.join(format!("{prefix}{time}-{index}")));
        let path = paths.find(|path| !path.exists()).expect("the range is unbounded");
        let mut file = File::create_new(&path)?;
        file.write_all(VERSION_LINE).inspect_err(|_| _ = fs::remove_file(&path))?;
        sync_directory(directory)?;
        let (time, handle) = (Some(time), Some(file));
        Ok(Self { path, origin, len: 0, time, retention_deadline: 0, is_damaged: false, handle })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MAX_BYTES: u64 = 64 << 10;

    fn append_test_block(
        store: &mut Store,
        origin: Origin,
        time: Millis,
        retention_deadline: Millis,
    ) {
        let records = (0..50).map(|index| UndoRecord::new(0, &[index], time, time)).collect();
        store.add_block(origin, &Block { time, retention_deadline, records }, MAX_BYTES).unwrap();
    }

    fn read_times(store: &mut Store) -> Vec<Millis> {
        let mut read_records = |index, count| {
            store.read_partition(PartitionQuery { index, count, max_bytes: 8 << 10 }).unwrap()
        };
        let count = read_records(0, None).count;
        let mut times: Vec<_> = (0..count)
            .flat_map(|index| read_records(index, Some(count)).records)
            .map(|record| record.previous_deadline)
            .collect();
        times.sort();
        assert!(times.chunk_by(Millis::eq).all(|records| records.len() == 50));
        times.dedup();
        times
    }

    #[test]
    fn repairs_evict_repairs_but_no_sweep_with_unexpired_keys() {
        let directory = tempfile::tempdir().unwrap();
        let mut store = Store::open(&directory.path().join("journal")).unwrap();
        (1..=40).for_each(|time| append_test_block(&mut store, Origin::Sweep, time, 5_000));
        (41..=900).for_each(|time| append_test_block(&mut store, Origin::Repair, time, 9_000));
        let times = read_times(&mut store);
        assert!(times[..40].iter().copied().eq(1..=40));
        assert!(times[40] > 800 && times.ends_with(&[899, 900]));
        assert!(store.get_files().unwrap().iter().map(|file| file.len).sum::<u64>() <= MAX_BYTES);

        append_test_block(&mut store, Origin::Repair, 5_001, 9_000);
        assert!(read_times(&mut store)[0] > 800);
    }
}
