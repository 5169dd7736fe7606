//! What the engine needs from a server. The module implements it with the module API, and the tests
//! implement it in memory.

use std::borrow::Borrow;

use crate::expiry::planner::{ExpiryChange, KeyView};
use crate::expiry::undo_record::JournalEntry;
use crate::syntax::Args;
use crate::types::{Db, KeyType, KeyTypeSet, Millis};

/// One of the server's strings. A keyspace event passes the same string object that the command
/// named its key with, which links the event to the command.
pub trait Name: AsRef<[u8]> {
    type Retained: Borrow<Self>;

    /// Keeps this string alive, so that no other string can get its address.
    fn retain(&self) -> Self::Retained;
    fn get_address(&self) -> usize;
}

pub type RetainedName<K> = <<K as Keyspace>::Name as Name>::Retained;

/// A command's arguments as the server's strings.
pub trait NameArgs<N>: Args {
    fn get_name(&self, index: usize) -> &N;
}

impl<N: Name> NameArgs<N> for [&N] {
    fn get_name(&self, index: usize) -> &N {
        self[index]
    }
}

pub trait OpenKey {
    fn get_type(&self) -> KeyType;
    fn get_deadline(&self) -> Option<Millis>;

    /// Leaves `has_field_ttl` false.
    #[inline]
    fn to_view<'a>(&self, db: Db, name: &'a [u8]) -> KeyView<'a> {
        KeyView {
            db,
            name,
            key_type: self.get_type(),
            deadline: self.get_deadline(),
            has_field_ttl: false,
        }
    }
}

pub trait Keyspace {
    type Name: Name;
    type Key: OpenKey;
    /// A position in the scan of one database. The default is its start.
    type Cursor: Default;

    /// The Unix time, which may jump.
    fn get_time(&self) -> Millis;
    /// A monotonic clock.
    fn get_uptime(&self) -> Millis;
    /// The same clock, cheaper to read and up to 10 ms behind.
    fn get_coarse_uptime(&self) -> Millis {
        self.get_uptime()
    }
    fn get_server_state(&self) -> ServerState;
    fn is_paused(&self) -> bool;
    fn has_replicas(&self) -> bool;
    fn is_only_module(&self) -> bool;
    fn get_memory_status(&mut self) -> MemoryStatus;
    /// Whether an atomic slot migration is moving the key's slot to this node.
    fn is_importing(&self, name: &Self::Name) -> bool;

    fn create_name(&self, bytes: &[u8]) -> RetainedName<Self>;
    /// Reads a key without counting as an access. Leaves `has_field_ttl` false.
    fn get_key<'a>(&mut self, db: Db, name: &'a Self::Name) -> Option<KeyView<'a>>;
    fn has_field_ttl(&mut self, db: Db, name: &Self::Name) -> bool;
    /// `None` past the last database.
    fn count_keys(&mut self, db: Db) -> Option<u64>;
    /// Visits a few keys, and returns whether the database has more.
    fn scan_keys(
        &mut self,
        db: Db,
        cursor: &mut Self::Cursor,
        visitor: impl FnMut(&Self::Name, &Self::Key),
    ) -> bool;

    /// Writes and replicates a deadline. It raises no event for the engine.
    fn set_deadline(&mut self, db: Db, name: &Self::Name, deadline: Option<Millis>);
    /// Changes the deadline of a key that has one, without replication. Unlike `set_deadline`, this
    /// is safe in the middle of a command and during a pause.
    fn set_local_deadline(&mut self, db: Db, name: &Self::Name, deadline: Option<Millis>);
    fn append_to_journal(&mut self, entry: JournalEntry);
    /// Whether records arrive faster than the journal writes them, so that a sweep should wait.
    fn is_journal_behind(&self) -> bool;
    /// Makes replicas call `add_key_in_grace`, unless the server may not replicate now.
    fn announce_key_in_grace(&mut self, db: Db, name: &[u8]);

    /// `None` unless the client is a connection.
    fn get_client(&mut self, id: u64) -> Option<ClientInfo>;
    /// The client's name in `CLIENT LIST`, or else its library's. This is slow.
    fn get_listed_name(&mut self, id: u64) -> Option<Vec<u8>>;
    /// Whether the client has sent a command that has not run yet: it is in `MULTI`, or paused.
    fn has_pending_command(&mut self, id: u64) -> bool;

    /// Schedules a slice of background work for this uptime or earlier.
    fn schedule_timer(&mut self, uptime: Millis);
    /// Schedules `run_deferred_checks` for the end of the event loop iteration.
    fn schedule_deferred_checks(&mut self);
    /// Turns the `Removed` and `Unlinked` events of a `TypesOnly` server on or off. They slow down
    /// every write.
    fn set_unlink_events(&mut self, is_enabled: bool);
    fn log_notice(&self, line: &str);

    /// As `get_key`, and checks the fields of a hash if `types` contains that type.
    fn get_key_with_fields<'a>(
        &mut self,
        db: Db,
        name: &'a Self::Name,
        types: KeyTypeSet,
    ) -> Option<KeyView<'a>> {
        let key = self.get_key(db, name)?;
        let is_covered_hash = key.key_type == KeyType::Hash && types.contains(KeyType::Hash);
        Some(KeyView { has_field_ttl: is_covered_hash && self.has_field_ttl(db, name), ..key })
    }

    /// No command may have run since the change was planned.
    fn apply_change(&mut self, db: Db, name: &Self::Name, change: ExpiryChange) {
        change.entry.inspect(|&entry| self.append_to_journal(entry));
        self.set_deadline(db, name, change.new);
    }

    /// Loading and atomic slot migration raise the events of writes, but their keys may predate a rule.
    fn is_client_write(&self, state: ServerState, name: &Self::Name) -> bool {
        !state.is_loading && !self.is_importing(name)
    }

    /// The databases that have keys, with their key counts.
    fn list_databases(&mut self) -> Vec<(Db, u64)> {
        let key_counts = (0..).map_while(|db| Some((db, self.count_keys(db)?)));
        key_counts.filter(|&(_, key_count)| key_count > 0).collect()
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct ServerState {
    pub is_loading: bool,
    pub is_replica: bool,
    pub is_primary_link_down: bool,
    pub is_cluster: bool,
    /// The running command comes from a primary or a slot migration.
    pub is_replicated: bool,
    pub is_in_script: bool,
    pub is_in_exec: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct MemoryStatus {
    /// `maxmemory`, if it is set.
    pub limit: Option<u64>,
    /// Under a `volatile-*` policy: how many more keys would fit if all keys with a TTL were evicted.
    pub free_key_capacity: Option<u64>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct ClientInfo {
    pub address: String,
    pub user: Vec<u8>,
    /// From `CLIENT SETNAME`.
    pub name: Option<Vec<u8>>,
}

/// The server passes a client's id to the command filter from Redis 7.2 on.
pub type ClientId = Option<u64>;
