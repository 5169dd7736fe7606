//! Distinguishes an update in place from a creation.
//!
//! A server without a usable `new` event does not report that, so this compares the database's key
//! count before and after the command. One command can delete an expired key and create it again, so
//! each removal is subtracted from the earlier count.

use crate::keyspace::event::{EventSupport, KeyEventType};
use crate::keyspace::{ClientId, Keyspace};
use crate::syntax::builtin::{Builtin, Role};
use crate::types::{Db, KeyTypeSet};

const CLIENT_CACHE_LEN: usize = 256;

pub struct WriteDetector {
    support: EventSupport,
    /// The expected key count of each database that the running command may use.
    counts: Vec<(Db, u64)>,
    is_counting: bool,
    client: ClientId,
    /// The filter does not report a command's database, so this caches the database of each
    /// client's last update, indexed by client id. For any other client, all databases are counted.
    selected_dbs: Box<[Option<(u64, Db)>; CLIENT_CACHE_LEN]>,
}

impl WriteDetector {
    pub fn new(support: EventSupport) -> Self {
        let selected_dbs = Box::new([None; CLIENT_CACHE_LEN]);
        Self { support, counts: Vec::new(), is_counting: false, client: None, selected_dbs }
    }

    /// Counts the keys before a command that needs it. `types` are those that rules cover. Returns
    /// whether this has ended a series of counted commands.
    #[inline(always)]
    pub fn begin_command(
        &mut self,
        keyspace: &mut impl Keyspace,
        (builtin, client): (Option<Builtin>, ClientId),
        types: KeyTypeSet,
        is_module_write: impl FnOnce() -> bool,
    ) -> bool {
        let needs_count = match (self.support, builtin) {
            (EventSupport::Full, _) => return false,
            (EventSupport::NoNewKeys, None) => is_module_write(),
            (_, Some(Builtin::Select | Builtin::Reset)) => {
                client.inspect(|&id| self.selected_dbs[id as usize % CLIENT_CACHE_LEN] = None);
                false
            }
            // A replica receives `INCRBYFLOAT` as `SET` and a script as `MULTI`, and cannot count
            // for those, so neither does its primary. Another module could send a command while the
            // server iterates over the listeners that `set_unlink_events` changes.
            (EventSupport::TypesOnly, Some(builtin)) => {
                matches!(builtin.role(), Role::Upsert(key_type) if types.contains(key_type))
                    && builtin != Builtin::IncrByFloat
                    && keyspace.is_only_module()
                    && (self.client == client || !keyspace.get_server_state().is_in_script)
            }
            _ => false,
        };
        if needs_count {
            self.count_keys(keyspace, client);
        }
        !needs_count && self.stop_counting()
    }

    #[inline]
    fn count_keys(&mut self, keyspace: &mut impl Keyspace, client: ClientId) {
        keyspace.set_unlink_events(self.support == EventSupport::TypesOnly);
        (self.client, self.is_counting) = (client, true);
        self.counts.clear();
        let cached_db = client.and_then(|id| self.selected_dbs[id as usize % CLIENT_CACHE_LEN]);
        let mut count_db = |db| Some((db, keyspace.count_keys(db)?));
        match cached_db.filter(|&(id, _)| client == Some(id)) {
            Some((_, db)) => self.counts.extend(count_db(db)),
            None => self.counts.extend((0..).map_while(count_db)),
        }
    }

    /// Returns whether it was counting.
    #[inline]
    pub fn stop_counting(&mut self) -> bool {
        self.invalidate_counts();
        std::mem::take(&mut self.is_counting)
    }

    #[inline]
    pub fn invalidate_counts(&mut self) {
        self.counts.clear();
    }

    pub fn record_removal(&mut self, db: Db) {
        if let Some((_, count)) = self.counts.iter_mut().find(|(counted_db, _)| *counted_db == db) {
            *count = count.saturating_sub(1);
        }
    }

    /// Without a count, a built-in command's event is treated as a creation, or no counter would be
    /// repaired on such a server. An unknown event is treated as an update.
    #[inline(always)]
    pub fn is_update<K: Keyspace>(
        &mut self,
        keyspace: &mut K,
        event_type: KeyEventType,
        get_db: impl Fn(&K) -> Db,
    ) -> bool {
        use {EventSupport::*, KeyEventType::*};
        match (event_type, self.support) {
            (Upserted, TypesOnly) => {
                self.has_created_key(keyspace, get_db(keyspace)) == Some(false)
            }
            (Unknown, NoNewKeys) => self.has_created_key(keyspace, get_db(keyspace)) != Some(true),
            (Updated | Unknown, _) | (Upserted, Full) => true,
            _ => false,
        }
    }

    /// `None` if `db` was not counted.
    #[inline]
    fn has_created_key(&mut self, keyspace: &mut impl Keyspace, db: Db) -> Option<bool> {
        if let Some(id) = self.client.filter(|_| !self.counts.is_empty()) {
            self.selected_dbs[id as usize % CLIENT_CACHE_LEN] = Some((id, db));
        }
        let &(_, expected) = self.counts.iter().find(|(counted_db, _)| *counted_db == db)?;
        Some(keyspace.count_keys(db) != Some(expected))
    }
}
