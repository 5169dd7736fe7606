//! Detects `RENAME`, `PERSIST`, `EXPIRE` and the like on a server that cannot raise their events
//! safely, by comparing a key's deadline before and after the command.
//!
//! The filter does not report a command's database, so each database with keys is read. A command
//! that was denied or failed leaves no difference. Neither does one that replaces a key with an
//! equal one, so the server's unlink events count as a difference too.

use std::borrow::Borrow;

use hashbrown::HashMap;

use super::write_tracker::ExpectedEffect;
use crate::keyspace::event::{KeyEventType, ServerEvent};
use crate::keyspace::{ClientId, Keyspace};
use crate::syntax::token::PackedToken;
use crate::types::{Db, Millis};

/// A client that a pause has just released has no pending command, but has not run it yet either.
const IDLE_TICK_COUNT: u8 = 2;

/// Each database that has the key, with the key's deadline there.
type DeadlineSnapshot = Vec<(Db, Option<Millis>)>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lookup {
    Reliable,
    /// Within a script or a module's command, a cluster node looks up every key in the slot of that
    /// command, and so misses the keys of other slots.
    MayMissKeys,
}

pub struct KeyDiff {
    pub name: Box<[u8]>,
    pub command: PackedToken,
    pub effect: Option<ExpectedEffect>,
    /// `None` while no rule covers the key. A rule may be set before a queued command runs.
    old_snapshot: Option<DeadlineSnapshot>,
}

/// The number of started diffs of a name, and the databases in which it was unlinked.
type NameState = (usize, Vec<Db>);

#[derive(Default)]
pub struct KeyDiffTracker {
    /// With the number of ticks since the client last had a pending command.
    diffs_by_client: HashMap<ClientId, (Vec<KeyDiff>, u8)>,
    states_by_name: HashMap<Box<[u8]>, NameState>,
}

fn take_snapshot<K: Keyspace>(keyspace: &mut K, name: &[u8]) -> DeadlineSnapshot {
    let name = keyspace.create_name(name);
    let dbs = keyspace.list_databases().into_iter();
    dbs.filter_map(|(db, _)| Some((db, keyspace.get_key(db, name.borrow())?.deadline))).collect()
}

impl KeyDiff {
    pub fn new(name: &[u8], command: PackedToken, effect: Option<ExpectedEffect>) -> Self {
        Self { name: name.into(), command, effect, old_snapshot: None }
    }

    /// Takes the snapshot that the later one is compared with. Returns whether the key exists.
    pub fn start(&mut self, keyspace: &mut impl Keyspace) -> bool {
        !self.old_snapshot.insert(take_snapshot(keyspace, &self.name)).is_empty()
    }
}

impl KeyDiffTracker {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.diffs_by_client.is_empty()
    }

    pub fn count_names(&self) -> usize {
        self.states_by_name.len()
    }

    pub fn contains_name(&self, name: &[u8]) -> bool {
        self.states_by_name.contains_key(name)
    }

    /// Keeps a diff until its client's command has run.
    pub fn add_diff(&mut self, client: ClientId, diff: KeyDiff) {
        if diff.old_snapshot.is_some() {
            self.states_by_name.entry(diff.name.clone()).or_default().0 += 1;
        }
        // The tick count continues, or a client whose `MULTI` was denied would never be idle.
        self.diffs_by_client.entry(client).or_default().0.push(diff);
    }

    /// Starts the diffs of the keys that a new policy covers.
    pub fn start_covered_diffs(
        &mut self,
        keyspace: &mut impl Keyspace,
        is_covered: impl Fn(&[u8]) -> bool,
    ) {
        let diffs = self.diffs_by_client.values_mut().flat_map(|(diffs, _)| diffs);
        for diff in diffs.filter(|diff| diff.old_snapshot.is_none() && is_covered(&diff.name)) {
            diff.start(keyspace);
            self.states_by_name.entry(diff.name.clone()).or_default().0 += 1;
        }
    }

    pub fn record_unlink(&mut self, db: Db, name: &[u8]) {
        if let Some((_, dbs)) =
            self.states_by_name.get_mut(name).filter(|(_, dbs)| !dbs.contains(&db))
        {
            dbs.push(db);
        }
    }

    pub fn handle_server_event(&mut self, event: ServerEvent) {
        let diffs = self.diffs_by_client.values_mut().flat_map(|(diffs, _)| diffs);
        if matches!(event, ServerEvent::Loading) {
            // Loaded keys differ from their snapshots without having been written.
            self.states_by_name.clear();
            return diffs.for_each(|diff| diff.old_snapshot = None);
        }
        let update_db = |db: &mut Db| event.map_db(*db).map(|new_db| *db = new_db).is_some();
        for snapshot in diffs.flat_map(|diff| &mut diff.old_snapshot) {
            snapshot.retain_mut(|(db, _)| update_db(db));
        }
        self.states_by_name.values_mut().for_each(|(_, dbs)| dbs.retain_mut(update_db));
    }

    pub fn list_clients(&self) -> Vec<ClientId> {
        self.diffs_by_client.keys().copied().collect()
    }

    /// The commands of `client` that have diffs.
    pub fn iter_diffs(&self, client: ClientId) -> impl Iterator<Item = &KeyDiff> {
        self.diffs_by_client.get(&client).into_iter().flat_map(|(diffs, _)| diffs)
    }

    /// Called at each tick. Returns the clients whose commands must have run by now.
    pub fn find_idle_clients(&mut self, keyspace: &mut impl Keyspace) -> Vec<ClientId> {
        let idle_clients =
            self.diffs_by_client.iter_mut().filter_map(|(&client, (_, tick_count))| {
                let is_pending = client.is_some_and(|id| keyspace.has_pending_command(id));
                *tick_count = if is_pending { 0 } else { *tick_count + 1 };
                (*tick_count >= IDLE_TICK_COUNT).then_some(client)
            });
        idle_clients.collect()
    }

    /// Ends the diffs of a client whose commands have all run. Returns each with the events that the
    /// server would have raised for it, by database.
    pub fn finish_diffs(
        &mut self,
        keyspace: &mut impl Keyspace,
        client: ClientId,
        lookup: Lookup,
    ) -> Vec<(KeyDiff, Vec<(Db, KeyEventType)>)> {
        let mut finished_diffs = Vec::new();
        for diff in self.diffs_by_client.remove(&client).unwrap_or_default().0 {
            let Some((old_snapshot, (diff_count, unlinked_dbs))) =
                diff.old_snapshot.as_ref().zip(self.states_by_name.get_mut(&diff.name))
            else {
                continue;
            };
            let new_snapshot = take_snapshot(keyspace, &diff.name);
            if new_snapshot.is_empty() && lookup == Lookup::MayMissKeys {
                // Only the timer finishes the diffs that have no client.
                self.diffs_by_client.entry(None).or_default().0.push(diff);
                continue;
            }
            let get_event = |&(db, deadline): &(Db, Option<Millis>)| {
                let is_key_unlinked = unlinked_dbs.contains(&db);
                let had_ttl =
                    old_snapshot.iter().any(|&(old_db, old)| old_db == db && old.is_some());
                let is_generic = if deadline.is_some() {
                    diff.effect.is_none()
                } else {
                    had_ttl && !is_key_unlinked
                };
                let event_type =
                    if is_generic { KeyEventType::GenericWrite } else { KeyEventType::Stored };
                (is_key_unlinked || !old_snapshot.contains(&(db, deadline)))
                    .then_some((db, event_type))
            };
            let events = new_snapshot.iter().filter_map(get_event).collect();
            *diff_count -= 1;
            if *diff_count == 0 {
                self.states_by_name.remove(&diff.name);
            }
            finished_diffs.push((diff, events));
        }
        finished_diffs
    }
}
