//! Reads one database of one shard a page at a time, with commands that change no idle time.
//!
//! Requests are pipelined, so the server has work while replies travel. As soon as `SCAN` returns a
//! page, the next `SCAN` is sent, and behind it the requests for that page's metadata. A follow-up
//! request joins the same queue, so nothing waits for a round trip with an idle connection.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::Result;
use safestr_core::audit::{MAX_EMBEDDED_USAGE, Pass, Probe};
use safestr_core::types::{Db, KeyType, Millis};

use super::notes::{Note, Notes};
use super::probe::{self, PendingProbe, ProbeBatch};
use super::shard::{Shard, get_optional_reply, to_fatal_error};
use crate::server::node::Batch;

/// A server's `timeout` would close the connection of a shard that waits for the others.
const KEEPALIVE_INTERVAL: Duration = Duration::from_millis(500);
/// No page is requested while this many pages of probes wait.
const MAX_QUEUED_PROBE_PAGES: usize = 2;

/// A key that `SCAN` returned, and that still existed one round trip later.
#[derive(Default)]
pub struct ScanEntry {
    pub name: Vec<u8>,
    /// `None` for a key that the user may not read.
    pub key_type: Option<KeyType>,
    pub ttl: Option<Millis>,
    pub bytes: Option<u64>,
    pub length: Option<u64>,
}

/// Commands whose replies have yet to be read.
enum Request {
    Names,
    Metadata {
        names: Vec<Vec<u8>>,
        has_memory_usage: bool,
    },
    /// The entries, and the indexes of those whose length was requested.
    Lengths(Vec<ScanEntry>, Vec<usize>),
    Probes(ProbeBatch),
}

/// The result of one request.
pub enum Response {
    /// Pass these to [`Scan::request_metadata`].
    Names(Vec<Vec<u8>>),
    Entries(Vec<ScanEntry>),
    Probes(Vec<PendingProbe>),
}

pub struct Scan {
    pub db: Db,
    pass: Pass,
    /// The cursor of the next `SCAN`. `None` while one is pending, and after the last.
    cursor: Option<Vec<u8>>,
    requests: VecDeque<Request>,
    queued_probes: VecDeque<PendingProbe>,
    last_ping_time: Instant,
    has_pending_ping: bool,
}

impl Scan {
    pub fn start(shard: &mut Shard, db: Db, pass: Pass) -> Result<Self> {
        let has_db = shard.keyspace.databases.contains_key(&db);
        if has_db {
            shard.select_db(db)?;
        }
        Ok(Self {
            db,
            pass,
            cursor: has_db.then(|| b"0".into()),
            requests: VecDeque::new(),
            queued_probes: VecDeque::new(),
            last_ping_time: Instant::now(),
            has_pending_ping: false,
        })
    }

    pub fn is_finished(&self) -> bool {
        self.cursor.is_none() && self.requests.is_empty() && self.queued_probes.is_empty()
    }

    /// Requests no more pages. The pending requests remain.
    pub fn discard_cursor(&mut self) {
        self.cursor = None;
    }

    /// Sends the next `SCAN`, if its cursor is known and the probes are not behind.
    pub fn request_names(&mut self, shard: &mut Shard, page_size: u32) -> Result<()> {
        let has_queue_capacity =
            self.queued_probes.len() < MAX_QUEUED_PROBE_PAGES * page_size as usize;
        let Some(cursor) = self.cursor.take_if(|_| has_queue_capacity) else { return Ok(()) };
        let mut batch = Batch::default();
        batch.add_command(&[b"SCAN", &cursor, b"COUNT", page_size.to_string().as_bytes()]);
        self.requests.push_back(Request::Names);
        shard.node.send_batch(&batch)
    }

    pub fn request_metadata(&mut self, shard: &mut Shard, names: Vec<Vec<u8>>) -> Result<()> {
        let has_memory_usage = self.pass == Pass::Count && shard.supports_memory_usage;
        let mut batch = Batch::default();
        for name in &names {
            batch.add_command(&[b"TYPE", name]);
            batch.add_command(&[b"PTTL", name]);
            if has_memory_usage {
                batch.add_command(&[b"MEMORY", b"USAGE", name]);
            }
        }
        self.requests.push_back(Request::Metadata { names, has_memory_usage });
        shard.node.send_batch(&batch)
    }

    pub fn queue_probe(&mut self, probe: Probe) {
        self.queued_probes.push_back(PendingProbe::new(probe));
    }

    /// Sends up to a page of the queued probes. Their replies can be large, so only one batch is
    /// pending at a time.
    pub fn request_probes(&mut self, shard: &mut Shard, page_size: u32) -> Result<()> {
        let has_pending_probes =
            self.requests.iter().any(|request| matches!(request, Request::Probes(_)));
        if !has_pending_probes && !self.queued_probes.is_empty() {
            let probe_count = self.queued_probes.len().min(page_size as usize);
            let probes = self.queued_probes.drain(..probe_count).collect();
            self.requests.push_back(Request::Probes(ProbeBatch::send_probes(shard, probes)?));
        }
        Ok(())
    }

    /// Reads the replies to the oldest request. Returns `None` if they led to another request, or
    /// if none is pending.
    pub fn receive_response(
        &mut self,
        shard: &mut Shard,
        notes: &mut Notes,
    ) -> Result<Option<Response>> {
        let Some(request) = self.requests.pop_front() else { return Ok(None) };
        Ok(match request {
            Request::Names => {
                let page = shard.node.receive_reply::<(Vec<u8>, _)>()?;
                let (cursor, names) = page.map_err(|error| to_fatal_error(error, "SCAN"))?;
                self.cursor = (cursor != b"0").then_some(cursor);
                Some(Response::Names(names))
            }
            Request::Metadata { names, has_memory_usage } => {
                let mut entries = Vec::with_capacity(names.len());
                for name in names {
                    entries.extend(receive_entry(shard, name, has_memory_usage)?);
                }
                self.request_lengths(shard, entries)?.map(Response::Entries)
            }
            Request::Lengths(mut entries, indexes) => {
                for index in indexes {
                    let entry = &mut entries[index];
                    entry.length = probe::receive_length(shard, entry.get_type())?;
                    let note = entry.length.map_or(Note::NoSizes, |_| Note::EstimatedSizes);
                    notes.extend(entry.bytes.is_none().then_some(note));
                }
                Some(Response::Entries(entries))
            }
            Request::Probes(mut batch) => {
                let probes = batch.receive_replies(shard, notes)?;
                let (complete_probes, incomplete_probes) =
                    probes.into_iter().partition(PendingProbe::is_complete);
                self.queued_probes.extend::<Vec<_>>(incomplete_probes);
                self.requests.extend(batch.is_pending().then_some(Request::Probes(batch)));
                Some(Response::Probes(complete_probes))
            }
        })
    }

    /// Returns `entries` if none of them needs its length.
    fn request_lengths(
        &mut self,
        shard: &mut Shard,
        entries: Vec<ScanEntry>,
    ) -> Result<Option<Vec<ScanEntry>>> {
        let needs_length = |entry: &ScanEntry| match (entry.get_type(), entry.bytes) {
            (KeyType::Other, _) => false,
            // The audit estimates the size from the length.
            (_, None) => self.pass == Pass::Count && !shard.supports_memory_usage,
            // The length shows whether this size includes the name.
            (key_type, Some(bytes)) => {
                shard.usage_omits_names
                    && key_type == KeyType::String
                    && bytes <= MAX_EMBEDDED_USAGE
            }
        };
        let indexes: Vec<_> =
            (0..entries.len()).filter(|&index| needs_length(&entries[index])).collect();
        if indexes.is_empty() {
            return Ok(Some(entries));
        }
        let keys = indexes.iter().map(|&index| (&*entries[index].name, entries[index].get_type()));
        probe::request_lengths(shard, keys)?;
        self.requests.push_back(Request::Lengths(entries, indexes));
        Ok(None)
    }

    /// For a finished scan. Call [`Self::receive_keepalive`] before any other use of `shard`.
    pub fn send_keepalive(&mut self, shard: &mut Shard) -> Result<()> {
        if self.last_ping_time.elapsed() >= KEEPALIVE_INTERVAL {
            self.receive_keepalive(shard)?;
            let mut batch = Batch::default();
            batch.add_command(&[b"PING"]);
            shard.node.send_batch(&batch)?;
            (self.last_ping_time, self.has_pending_ping) = (Instant::now(), true);
        }
        Ok(())
    }

    pub fn receive_keepalive(&mut self, shard: &mut Shard) -> Result<()> {
        if std::mem::take(&mut self.has_pending_ping) {
            // An error reply also resets the server's idle timer.
            _ = shard.node.receive_reply::<()>()?;
        }
        Ok(())
    }
}

impl ScanEntry {
    fn get_type(&self) -> KeyType {
        self.key_type.unwrap_or(KeyType::Other)
    }
}

/// `None` for a key that no longer exists.
fn receive_entry(
    shard: &mut Shard,
    name: Vec<u8>,
    has_memory_usage: bool,
) -> Result<Option<ScanEntry>> {
    let type_reply = shard.node.receive_reply::<String>()?;
    let ttl_reply = shard.node.receive_reply::<Millis>()?;
    let usage_reply = if has_memory_usage { shard.node.receive_reply()? } else { Ok(None) };
    if type_reply.as_ref().is_err_and(|error| error.is_key_denied()) {
        return Ok(Some(ScanEntry { name, ..ScanEntry::default() }));
    }
    let type_name = type_reply.map_err(|error| to_fatal_error(error, "TYPE"))?;
    let ttl = ttl_reply.map_err(|error| to_fatal_error(error, "PTTL"))?;
    if type_name == "none" || ttl == -2 {
        return Ok(None);
    }
    let memory_usage = get_optional_reply(usage_reply, "MEMORY USAGE")?;
    shard.supports_memory_usage &= memory_usage.is_some();
    let known_type = KeyType::ALL.into_iter().find(|key_type| key_type.name() == type_name);
    let key_type = known_type.or(Some(KeyType::Other));
    let ttl = (ttl >= 0).then_some(ttl);
    Ok(Some(ScanEntry { name, key_type, ttl, bytes: memory_usage.flatten(), length: None }))
}
