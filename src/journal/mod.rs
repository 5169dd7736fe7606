//! The undo journal: a record of each change, on disk in the server's data directory.
//!
//! This file runs on the main thread. It collects records into blocks, and waits for the disk only
//! when the server starts or stops.

mod writer;

use std::cell::{RefCell, RefMut};
use std::collections::HashSet;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use safestr_core::expiry::undo_record::{JournalEntry, Origin};
use safestr_core::types::Millis;
use safestr_journal::{Block, JournalListing, JournalStatus, KeysInGrace};
use safestr_journal::{PartitionQuery, PrimaryId, Store};

use crate::host::base::os::spawn_without_signals;
use crate::host::{Ctx, Global, LazyGlobal, get_time, get_uptime, log_warning};
pub use writer::ReadResult;
use writer::{Request, SYNC_INTERVAL_MS, SharedState, Writer};

const MAX_BLOCK_RECORDS: usize = 1_024;
/// A sweep waits while more records than this are queued for the writer. Repairs cannot wait, so
/// above 16 times this count their records are dropped.
const MAX_BACKLOG_RECORDS: u64 = 32_768;
/// If the writer thread makes no progress for this long, sweeps and shutdown stop waiting for it.
const WRITER_TIMEOUT_MS: Millis = 5_000;

#[derive(Default)]
pub struct Journal {
    directory: PathBuf,
    /// Moved to the writer thread when that starts.
    store: Option<Store>,
    shared_state: Arc<SharedState>,
    requests: Option<Sender<Request>>,
    /// Indexed by `Origin`.
    blocks: [Block; 2],
    has_logged_warning: bool,
    /// The uptime at which a block was last sent to the writer.
    last_flush_time: Millis,
    was_replica: bool,
    /// Those that this process has sent to the writer.
    primary_ids: HashSet<PrimaryId>,
    /// Keys with a TTL were loaded from disk or from a primary.
    has_loaded_ttls: bool,
    /// The latest `retention_deadline` of any record of this process.
    max_retention_deadline: Millis,
}

static JOURNAL: LazyGlobal<RefCell<Journal>> = Global::new_lazy();

/// No method of the journal runs a server command, so it is never borrowed twice.
pub fn get_journal(ctx: &Ctx) -> RefMut<'static, Journal> {
    JOURNAL.get(ctx).borrow_mut()
}

impl Journal {
    /// Returns the keys that were in grace at the last shutdown. Does not create `directory`.
    pub fn open_directory(&mut self, directory: PathBuf) -> KeysInGrace {
        self.directory = directory;
        if !self.directory.is_dir() {
            return KeysInGrace::default();
        }
        let directory = self.directory.display();
        Store::open(&self.directory)
            .and_then(|store| self.store.insert(store).take_keys_in_grace())
            .inspect_err(|error| log_warning(&format!("cannot open {directory}: {error}")))
            .unwrap_or_default()
    }

    pub fn get_max_bytes(&self) -> u64 {
        self.shared_state.max_bytes.load(Relaxed)
    }

    pub fn set_max_bytes(&mut self, max_bytes: u64) {
        self.shared_state.max_bytes.store(max_bytes, Relaxed);
        if self.requests.is_some() || self.store.is_some() {
            self.send_request(Request::Trim);
        }
    }

    pub fn get_unjournaled_count(&self) -> u64 {
        self.shared_state.unjournaled_count.load(Relaxed)
    }

    /// Whether a sweep should wait for the writer.
    pub fn is_behind(&self) -> bool {
        self.shared_state.backlog.load(Relaxed) > MAX_BACKLOG_RECORDS
            && get_uptime() < self.shared_state.last_progress_time.load(Relaxed) + WRITER_TIMEOUT_MS
    }

    pub fn append_entry(
        &mut self,
        JournalEntry { record, origin, retention_deadline }: JournalEntry,
    ) {
        if self.get_max_bytes() == 0 {
            self.shared_state.gap_end_time.fetch_max(retention_deadline, Relaxed);
            return;
        }
        let block = &mut self.blocks[origin as usize];
        // The writer must know that records are pending before a crash can lose any.
        let mut is_writer_idle = false;
        if block.records.is_empty() {
            block.time = get_time();
            is_writer_idle = self.last_flush_time + SYNC_INTERVAL_MS / 2 < get_uptime();
        }
        block.retention_deadline = block.retention_deadline.max(retention_deadline);
        block.records.push(record);
        self.max_retention_deadline = self.max_retention_deadline.max(retention_deadline);
        if block.records.len() >= MAX_BLOCK_RECORDS || is_writer_idle {
            self.flush_blocks();
        }
    }

    /// Sends the collected records to the writer.
    pub fn flush_blocks(&mut self) {
        for origin in [Origin::Sweep, Origin::Repair] {
            let block = std::mem::take(&mut self.blocks[origin as usize]);
            let (record_count, retention_deadline) =
                (block.records.len() as u64, block.retention_deadline);
            if record_count == 0 {
                continue;
            }
            self.last_flush_time = get_uptime();
            let backlog = self.shared_state.backlog.fetch_add(record_count, Relaxed);
            if backlog == 0 {
                self.shared_state.last_progress_time.store(get_uptime(), Relaxed);
            }
            let is_full = backlog > 16 * MAX_BACKLOG_RECORDS;
            if is_full || !self.send_request(Request::Append(origin, block)) {
                self.shared_state.backlog.fetch_sub(record_count, Relaxed);
                self.shared_state.unjournaled_count.fetch_add(record_count, Relaxed);
                self.shared_state.gap_end_time.fetch_max(retention_deadline, Relaxed);
                if !std::mem::replace(&mut self.has_logged_warning, true) {
                    log_warning("the undo journal is dropping records; see unjournaled in INFO");
                }
            }
        }
    }

    /// Records that this node has keys whose changes are in another node's journal.
    pub fn mark_replica(&mut self) {
        if !std::mem::replace(&mut self.was_replica, true) && self.get_max_bytes() > 0 {
            self.send_request(Request::MarkReplica);
        }
    }

    pub fn mark_loaded_ttls(&mut self) {
        self.has_loaded_ttls = true;
    }

    pub fn add_primary_id(&mut self, id: PrimaryId) {
        if self.get_max_bytes() > 0 && self.primary_ids.insert(id.clone()) {
            self.send_request(Request::AddPrimaryId(id));
        }
    }

    /// Adds this process's in-memory state to the `status` on disk.
    pub fn update_status(&self, status: JournalStatus) -> JournalStatus {
        let was_replica = status.was_replica || self.was_replica;
        // An empty journal on a primary with loaded TTLs may be new, lost or another node's.
        let should_have_records =
            self.has_loaded_ttls && !was_replica || self.max_retention_deadline >= get_time();
        let has_gap = status.has_gap
            || self.get_max_bytes() == 0
            || self.shared_state.gap_end_time.load(Relaxed) >= get_time()
            || should_have_records && status.oldest_record_time.is_none();
        JournalStatus { has_gap, was_replica, ..status }
    }

    /// Requests one partition of all records so far.
    pub fn request_partition(&mut self, query: PartitionQuery) -> Receiver<ReadResult> {
        self.request_read(|sender| Request::Read(query, sender))
    }

    pub fn request_listing(&mut self) -> Receiver<io::Result<JournalListing>> {
        self.request_read(Request::List)
    }

    pub fn request_file(&mut self, name: &[u8]) -> Receiver<io::Result<Option<Vec<u8>>>> {
        self.request_read(|sender| Request::ReadFile(name.into(), sender))
    }

    fn request_read<T>(
        &mut self,
        create_request: impl FnOnce(Sender<T>) -> Request,
    ) -> Receiver<T> {
        let (sender, receiver) = mpsc::channel();
        self.flush_blocks();
        self.send_request(create_request(sender));
        receiver
    }

    /// Saves all records and `keys_in_grace` before the server exits.
    pub fn shut_down(&mut self, keys_in_grace: KeysInGrace) {
        self.flush_blocks();
        if self.requests.is_some() || !keys_in_grace.hashes.is_empty() {
            let (sender, receiver) = mpsc::channel();
            self.send_request(Request::Stop(keys_in_grace, sender));
            _ = receiver.recv_timeout(Duration::from_millis(WRITER_TIMEOUT_MS as u64));
        }
    }

    /// Starts the writer thread if needed. Returns whether the request was queued.
    fn send_request(&mut self, request: Request) -> bool {
        if self.requests.is_none() {
            let (sender, receiver) = mpsc::channel();
            let (directory, shared_state) = (self.directory.clone(), self.shared_state.clone());
            let writer = Writer {
                directory,
                store: self.store.take(),
                shared_state,
                has_logged_warning: false,
            };
            let result = spawn_without_signals("safestr-journal", || writer.run_loop(receiver));
            self.requests = result.ok().map(|()| sender);
        }
        self.requests.as_ref().is_some_and(|requests| requests.send(request).is_ok())
    }
}
