//! The thread that does all of the journal's disk I/O, so that a slow disk blocks no client.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI64, AtomicU64};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

use safestr_core::expiry::undo_record::{JournalPartition, Origin};
use safestr_core::types::Millis;
use safestr_journal::{Block, JournalListing, JournalStatus, KeysInGrace};
use safestr_journal::{PartitionQuery, PrimaryId, Store};

use crate::host::{EntryPoint, catch_panic, get_uptime, get_wall_time, log_warning};

pub const SYNC_INTERVAL_MS: Millis = 1_000;

pub type ReadResult = io::Result<(JournalPartition, JournalStatus)>;

pub enum Request {
    Append(Origin, Block),
    /// `max_bytes` has changed.
    Trim,
    MarkReplica,
    AddPrimaryId(PrimaryId),
    Read(PartitionQuery, Sender<ReadResult>),
    List(Sender<io::Result<JournalListing>>),
    ReadFile(Vec<u8>, Sender<io::Result<Option<Vec<u8>>>>),
    /// The server is stopping, with these keys in grace. The sender is dropped once all is saved.
    Stop(KeysInGrace, Sender<()>),
}

/// The state that the main thread and the writer share.
#[derive(Default)]
pub struct SharedState {
    /// Zero disables the journal.
    pub max_bytes: AtomicU64,
    /// The number of records that have been sent and not yet written.
    pub backlog: AtomicU64,
    /// The uptime at which the backlog last shrank or became non-empty.
    pub last_progress_time: AtomicI64,
    pub unjournaled_count: AtomicU64,
    /// The latest `retention_deadline` of any record that this process has not written.
    pub gap_end_time: AtomicI64,
}

pub struct Writer {
    pub directory: PathBuf,
    pub store: Option<Store>,
    pub shared_state: Arc<SharedState>,
    pub has_logged_warning: bool,
}

#[derive(PartialEq, Eq)]
enum Activity {
    /// The main thread may hold records that it has not sent yet.
    Busy,
    Idle,
}

impl Writer {
    pub fn run_loop(mut self, requests: Receiver<Request>) {
        let (mut unsynced_start_time, mut timeout) = (None, Duration::MAX);
        loop {
            match requests.recv_timeout(timeout) {
                Ok(request) => {
                    catch_panic(EntryPoint::Journal, || self.handle_request(request));
                    timeout = Duration::from_millis(SYNC_INTERVAL_MS as u64);
                    let now = get_uptime();
                    if *unsynced_start_time.get_or_insert(now) + SYNC_INTERVAL_MS <= now {
                        unsynced_start_time = None;
                        self.sync_files(Activity::Busy);
                    }
                }
                Err(RecvTimeoutError::Timeout) => {
                    (unsynced_start_time, timeout) = (None, Duration::MAX);
                    self.sync_files(Activity::Idle);
                }
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    fn sync_files(&mut self, activity: Activity) {
        let Some(store) = &mut self.store else { return };
        let gap_end_time = self.shared_state.gap_end_time.load(Relaxed);
        let mut result = store.sync_files();
        if gap_end_time > 0 {
            result = result.and(store.markers.add_gap(gap_end_time));
        }
        if result.is_ok() && activity == Activity::Idle {
            result = store.markers.mark_synced();
        }
        self.log_first_failure(result);
    }

    fn handle_request(&mut self, request: Request) {
        let max_bytes = self.shared_state.max_bytes.load(Relaxed);
        let result = match request {
            Request::Append(origin, block) => self.append_block(origin, &block, max_bytes),
            Request::Trim => match self.store.as_mut().filter(|_| max_bytes > 0) {
                Some(store) => store.trim_files(Origin::Sweep, 0, max_bytes, get_wall_time()),
                None => Ok(()),
            },
            Request::MarkReplica => self.get_store().and_then(|store| store.markers.mark_replica()),
            Request::AddPrimaryId(id) => {
                self.get_store().and_then(|store| store.markers.add_primary_id(&id))
            }
            Request::List(sender) => {
                _ = sender.send(self.create_listing());
                Ok(())
            }
            Request::ReadFile(name, sender) => {
                let file =
                    self.store.as_mut().map_or(Ok(None), |store| store.read_named_file(&name));
                _ = sender.send(file);
                Ok(())
            }
            Request::Read(query, sender) => {
                _ = sender.send(self.read_partition(query));
                Ok(())
            }
            Request::Stop(keys, _sender) => {
                let key_count = keys.hashes.len();
                let mut save_keys = || self.get_store()?.save_keys_in_grace(&keys, get_wall_time());
                if key_count > 0
                    && let Err(error) = save_keys()
                {
                    log_warning(&format!("{key_count} keys in grace could not be saved: {error}"));
                }
                return self.sync_files(Activity::Idle);
            }
        };
        self.log_first_failure(result);
    }

    fn append_block(&mut self, origin: Origin, block: &Block, max_bytes: u64) -> io::Result<()> {
        let record_count = block.records.len() as u64;
        // If the journal has been disabled meanwhile, the files stay unchanged.
        let mut append_block = || self.get_store()?.add_block(origin, block, max_bytes);
        let result = if max_bytes == 0 { Ok(()) } else { append_block() };
        if result.is_err() || max_bytes == 0 {
            self.shared_state.gap_end_time.fetch_max(block.retention_deadline, Relaxed);
        }
        if result.is_err() {
            self.shared_state.unjournaled_count.fetch_add(record_count, Relaxed);
            // If the directory was removed, the next block creates and locks it again.
            self.store.take_if(|_| !self.directory.exists());
        }
        self.shared_state.backlog.fetch_sub(record_count, Relaxed);
        self.shared_state.last_progress_time.store(get_uptime(), Relaxed);
        result
    }

    fn read_partition(&mut self, query: PartitionQuery) -> ReadResult {
        if let Some(status) = self.check_missing_directory() {
            let partition = JournalPartition { index: query.index, count: 1, ..Default::default() };
            return Ok((partition, status));
        }
        let store = self.get_store()?;
        Ok((store.read_partition(query)?, store.get_status(get_wall_time())?))
    }

    fn create_listing(&mut self) -> io::Result<JournalListing> {
        match self.check_missing_directory() {
            Some(status) => Ok(JournalListing { status, ..Default::default() }),
            None => self.get_store()?.create_listing(get_wall_time()),
        }
    }

    /// The status of a journal that has no directory, which a read must not create.
    fn check_missing_directory(&self) -> Option<JournalStatus> {
        // A file at the directory's path means that no record could ever be written.
        let has_gap = self.directory.exists();
        (!self.directory.is_dir()).then(|| JournalStatus { has_gap, ..Default::default() })
    }

    fn get_store(&mut self) -> io::Result<&mut Store> {
        let store = self.store.take().map_or_else(|| Store::open(&self.directory), Ok)?;
        Ok(self.store.insert(store))
    }

    /// A full disk fails repeatedly, so only the first failure is logged.
    fn log_first_failure(&mut self, result: io::Result<()>) {
        if let Err(error) = result
            && !std::mem::replace(&mut self.has_logged_warning, true)
        {
            let directory = self.directory.display();
            log_warning(&format!(
                "the undo journal {directory} cannot be written: {error}. Enforcement continues; \
                 INFO counts the changes that cannot be undone as unjournaled"
            ));
        }
    }
}
