//! Implements the engine's `Keyspace` trait with the module API.

use safestr_core::expiry::planner::KeyView;
use safestr_core::expiry::undo_record::JournalEntry;
use safestr_core::keyspace::{ClientInfo, Keyspace, MemoryStatus, OpenKey, ServerState};
use safestr_core::syntax::builtin::Builtin;
use safestr_core::types::{Db, Millis};

use super::engine::with_engine;
use super::{grace_sync, policy_sync};
use crate::host::data::scan::{Cursor, Visitor};
use crate::host::{
    Ctx, Key, KeyHandle, NotificationScope, OpenMode, OwnedStr, Str, get_coarse_uptime, get_time,
    get_uptime, log_failure, log_notice, static_str,
};
use crate::journal::get_journal;

/// The minimum memory of a key, including its entry in the server's hash table.
const MIN_KEY_BYTES: u64 = 64;

impl Ctx {
    #[inline]
    fn open_in_db<'a>(&'a mut self, db: Db, name: &'a Str) -> Option<Key<'a>> {
        self.select_db(db)?.open_key(name, OpenMode::NoEffects)
    }

    /// The sum of a field of `INFO keyspace` over all databases.
    pub(super) fn sum_db_field(&mut self, name: &str) -> u64 {
        let info = self.get_info(c"keyspace");
        self.list_databases().into_iter().filter_map(|(db, _)| info.get_db_field(db, name)).sum()
    }
}

impl Keyspace for Ctx {
    type Name = Str;
    type Key = KeyHandle;
    type Cursor = Cursor;

    #[inline]
    fn get_time(&self) -> Millis {
        get_time()
    }

    #[inline]
    fn get_uptime(&self) -> Millis {
        get_uptime()
    }

    #[inline]
    fn get_coarse_uptime(&self) -> Millis {
        get_coarse_uptime()
    }

    #[inline]
    fn get_server_state(&self) -> ServerState {
        self.get_state()
    }

    fn is_paused(&self) -> bool {
        Ctx::is_paused(self)
    }

    fn has_replicas(&self) -> bool {
        policy_sync::has_replicas(self)
    }

    #[inline]
    fn is_only_module(&self) -> bool {
        Ctx::is_only_module(self)
    }

    fn get_memory_status(&mut self) -> MemoryStatus {
        let info = self.get_info(c"memory");
        let limit = Some(info.get_number(c"maxmemory")).filter(|&limit| limit > 0);
        let policy = info.get_text(c"maxmemory_policy").unwrap_or_default();
        let free_key_capacity = limit.filter(|_| policy.starts_with("volatile")).map(|limit| {
            let excluded_bytes = info.get_number(c"mem_not_counted_for_evict");
            let used_bytes = info.get_number(c"used_memory").saturating_sub(excluded_bytes);
            let data_bytes = used_bytes.saturating_sub(info.get_number(c"used_memory_startup"));
            let key_bytes = (data_bytes / self.sum_db_field("keys").max(1)).max(MIN_KEY_BYTES);
            self.sum_db_field("expires") + limit.saturating_sub(used_bytes) / key_bytes
        });
        MemoryStatus { limit, free_key_capacity }
    }

    #[inline]
    fn is_importing(&self, name: &Str) -> bool {
        Ctx::is_importing(self, name)
    }

    #[inline]
    fn create_name(&self, bytes: &[u8]) -> OwnedStr {
        OwnedStr::new(bytes)
    }

    #[inline]
    fn get_key<'a>(&mut self, db: Db, name: &'a Str) -> Option<KeyView<'a>> {
        self.open_in_db(db, name).map(|key| key.to_view(db, name.as_bytes()))
    }

    fn has_field_ttl(&mut self, db: Db, name: &Str) -> bool {
        self.select_db(db).is_some_and(|ctx| ctx.hash_has_field_ttl(name))
    }

    #[inline]
    fn count_keys(&mut self, db: Db) -> Option<u64> {
        self.select_db(db).map(|ctx| ctx.get_db_size())
    }

    fn scan_keys(&mut self, db: Db, cursor: &mut Cursor, visitor: impl Visitor) -> bool {
        self.select_db(db).is_some_and(|ctx| ctx.scan_batch(cursor, visitor))
    }

    fn set_deadline(&mut self, db: Db, name: &Str, deadline: Option<Millis>) {
        if let Some(key) = self.open_in_db(db, name) {
            log_failure(key.set_deadline(deadline, NotificationScope::External));
        }
    }

    fn set_local_deadline(&mut self, db: Db, name: &Str, deadline: Option<Millis>) {
        if let Some(mut key) = self.open_in_db(db, name) {
            key.set_local_deadline(deadline);
        }
    }

    fn append_to_journal(&mut self, entry: JournalEntry) {
        get_journal(self).append_entry(entry);
    }

    fn is_journal_behind(&self) -> bool {
        get_journal(self).is_behind()
    }

    fn announce_key_in_grace(&mut self, db: Db, name: &[u8]) {
        grace_sync::replicate_key(self, db, name);
    }

    fn get_client(&mut self, id: u64) -> Option<ClientInfo> {
        self.as_detached().describe_client(id)
    }

    fn get_listed_name(&mut self, id: u64) -> Option<Vec<u8>> {
        let id = OwnedStr::from_integer(id as i64);
        let args = [static_str!(self, "LIST"), static_str!(self, "ID"), &id];
        let line = self.as_detached().call_local(Builtin::Client, &args).ok()?;
        let get_field = |name: &[u8]| {
            let mut fields = line.as_ref().split(u8::is_ascii_whitespace);
            fields.find_map(|field| field.strip_prefix(name)).filter(|value| !value.is_empty())
        };
        get_field(b"name=").or_else(|| get_field(b"lib-name=")).map(Vec::from)
    }

    fn has_pending_command(&mut self, id: u64) -> bool {
        self.is_client_waiting(id)
    }

    #[inline]
    fn schedule_timer(&mut self, due_time: Millis) {
        self.schedule_worker(due_time);
    }

    #[inline]
    fn schedule_deferred_checks(&mut self) {
        self.run_after_commands(|ctx| {
            log_failure(with_engine(ctx, |engine, ctx| engine.run_deferred_checks(ctx)))
        });
    }

    #[inline]
    fn set_unlink_events(&mut self, is_enabled: bool) {
        log_failure(self.subscribe_to_unlinks(is_enabled));
    }

    fn log_notice(&self, line: &str) {
        log_notice(line);
    }
}
