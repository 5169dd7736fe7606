//! The servers that one report covers, and the checks that no key is missed.

use std::panic::resume_unwind;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use redis::cmd;
use safestr_core::types::Db;

use super::keyspace::{self, Keyspace};
use super::notes::{Note, Notes};
use crate::server::cluster::{ClusterNode, ClusterView};
use crate::server::identity::Mode;
use crate::server::login::Login;
use crate::server::node::{ErrorReply, Node};
use crate::server::replication::SyncState;
use crate::server::topology::{DiscoveryScope, Member, Topology};

const ROUND_TRIP_SAMPLE_COUNT: usize = 3;
const SLOT_MIGRATION_ERROR: &str =
    "slots are moving between nodes, so keys could be missed: audit again after the migration";

pub struct Shard {
    pub node: Node,
    /// Reading a key's value does not reset its idle time.
    pub has_no_touch: bool,
    pub round_trip_time: Duration,
    pub keyspace: Keyspace,
    /// Each is true until the server first denies the command.
    pub supports_memory_usage: bool,
    pub supports_idle_time: bool,
    pub usage_omits_names: bool,
    address: String,
    db: Db,
    /// In a cluster, the owner of its slots, as this node listed it at the start.
    slot_owner: Option<ClusterNode>,
}

/// Opens one shard for each node in `scope`, and fails if any of them has an error.
pub fn connect_shards(
    login: &Login,
    scope: DiscoveryScope,
    db_filter: Option<Db>,
    notes: &mut Notes,
) -> Result<Vec<Shard>> {
    let open_shard = |member: Member| {
        let address = member.address.clone();
        Shard::open(member, db_filter).context(address)
    };
    let opened_shards = run_in_parallel(Topology::discover(login, scope)?.members, open_shard)?;
    let (shards, shard_notes): (_, Vec<_>) = opened_shards.into_iter().unzip();
    notes.extend(shard_notes.into_iter().flatten());
    Ok(shards)
}

/// Runs `operation` on a thread for each item, so that their round trips overlap. Returns the
/// results in order, or the first error.
pub fn run_in_parallel<I: Send, T: Send>(
    items: impl IntoIterator<Item = I>,
    operation: impl Fn(I) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    std::thread::scope(|scope| {
        let threads: Vec<_> =
            items.into_iter().map(|item| scope.spawn(|| operation(item))).collect();
        let results = threads.into_iter().map(|thread| thread.join());
        results.map(|result| result.unwrap_or_else(|panic| resume_unwind(panic))).collect()
    })
}

impl Shard {
    fn open(member: Member, db_filter: Option<Db>) -> Result<(Self, Notes)> {
        let (mut node, mut notes) = (member.node?, Notes::new());
        let has_no_touch =
            node.run_optional_query::<()>(cmd("CLIENT").arg("NO-TOUCH").arg("ON"))?.is_some();
        let sync_state = verify_sync_state(&mut node, &mut notes)?;
        let is_cluster =
            member.shard_primary.is_some() || node.identity.mode == Some(Mode::Cluster);
        match sync_state {
            SyncState::LinkUp | SyncState::LinkUnknown if is_cluster => {
                node.run_query::<()>(&cmd("READONLY"))?;
            }
            SyncState::RoleUnknown => _ = node.run_optional_query::<()>(&cmd("READONLY"))?,
            _ => {}
        }
        let mut shard = Self {
            usage_omits_names: usage_omits_names(&node),
            round_trip_time: measure_round_trip_time(&mut node)?,
            keyspace: Keyspace::discover(&mut node, db_filter)?,
            node,
            has_no_touch,
            supports_memory_usage: true,
            supports_idle_time: true,
            address: member.address,
            db: 0,
            slot_owner: None,
        };
        if matches!(sync_state, SyncState::LinkUnknown | SyncState::RoleUnknown) {
            ensure!(
                shard.has_keys()?,
                "the server has no keys, and may be a replica that has never synchronized: allow \
                 INFO or ROLE, which report that, or audit the primary"
            );
        }
        if let Some(listed_primary) = &member.shard_primary {
            shard.slot_owner = Some(shard.verify_slots(listed_primary)?);
        }
        Ok((shard, notes))
    }

    /// Prefixes any error of `operation` with the shard's address.
    pub fn run_with_address_context<T>(
        &mut self,
        operation: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        operation(self).with_context(|| self.address.clone())
    }

    pub fn select_db(&mut self, db: Db) -> Result<()> {
        if self.db != db {
            self.node.run_query::<()>(cmd("SELECT").arg(db))?;
            self.db = db;
        }
        Ok(())
    }

    /// Fails if the scan that has just ended may have missed keys, or returned some twice.
    pub fn verify_scan(&mut self) -> Result<Notes> {
        let mut notes = Notes::new();
        // A SCAN cursor is valid only in the process that returned it.
        if self.node.identity.run_id.is_some() {
            ensure!(
                self.node.get_info_field("server", "run_id")? == self.node.identity.run_id,
                "its run_id changed during the audit, as when a proxy switches servers, so keys \
                 could be missed: audit again, or give the address of the server itself"
            );
        }
        verify_sync_state(&mut self.node, &mut notes)?;
        if let Some(initial_owner) = self.slot_owner.clone() {
            let current_owner = self.verify_slots(&initial_owner)?;
            ensure!(current_owner.epoch == initial_owner.epoch, SLOT_MIGRATION_ERROR);
        }
        Ok(notes)
    }

    /// Checks that this node's own view of its shard's primary matches `expected`, and returns it.
    fn verify_slots(&mut self, expected: &ClusterNode) -> Result<ClusterNode> {
        let view = ClusterView::query(&mut self.node)?.context("the node has left the cluster")?;
        let owner = view.get_shard_primary()?;
        let is_owner_unchanged = owner.id == expected.id && owner.slots == expected.slots;
        ensure!(is_owner_unchanged && !owner.is_moving_slots(), SLOT_MIGRATION_ERROR);
        Ok(owner.clone())
    }

    fn has_keys(&mut self) -> Result<bool> {
        for db in self.keyspace.databases.clone().into_keys() {
            self.select_db(db)?;
            if keyspace::has_keys(&mut self.node)? {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// Whether the server's `MEMORY USAGE` excludes the key name.
pub fn usage_omits_names(node: &Node) -> bool {
    matches!(node.identity.valkey_version.as_deref(), Some("8.1.0" | "8.1.1" | "8.1.2" | "8.1.3"))
}

/// Returns the shortest of a few round trips, since a busy server delays some of them.
fn measure_round_trip_time(node: &mut Node) -> Result<Duration> {
    let mut min_round_trip_time = Duration::MAX;
    for _ in 0..ROUND_TRIP_SAMPLE_COUNT {
        let start_time = Instant::now();
        // An error reply takes as long.
        _ = node.try_query::<()>(&cmd("PING"))?;
        min_round_trip_time = min_round_trip_time.min(start_time.elapsed());
    }
    Ok(min_round_trip_time)
}

/// Fails on a replica whose link to its primary is down.
fn verify_sync_state(node: &mut Node, notes: &mut Notes) -> Result<SyncState> {
    let sync_state = SyncState::query(node)?;
    notes.extend(match sync_state {
        SyncState::Primary => vec![],
        SyncState::LinkUp => vec![Note::ReplicaIdleTimes],
        SyncState::LinkDown => {
            bail!("master_link_status is not 'up', so this replica may lack keys")
        }
        SyncState::LinkUnknown => vec![Note::ReplicaIdleTimes, Note::ReplicaUnchecked],
        SyncState::RoleUnknown => vec![Note::RoleUnknown],
    });
    Ok(sync_state)
}

/// Converts an error reply that aborts the audit.
pub fn to_fatal_error(error: ErrorReply, command: &str) -> anyhow::Error {
    match error.code() {
        "MOVED" | "ASK" | "TRYAGAIN" => anyhow!(SLOT_MIGRATION_ERROR),
        _ => error.into_error(command),
    }
}

/// `None` if the command is denied or renamed. A server that is loading or busy is an error.
pub fn get_optional_reply<T>(reply: Result<T, ErrorReply>, command: &str) -> Result<Option<T>> {
    match reply {
        Ok(value) => Ok(Some(value)),
        Err(error) if matches!(error.code(), "NOPERM" | "ERR") => Ok(None),
        Err(error) => Err(to_fatal_error(error, command)),
    }
}
