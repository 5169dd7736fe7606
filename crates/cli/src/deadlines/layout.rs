//! Detects whether keys can have moved: during a scan, or since a sweep.

use anyhow::{Result, ensure};
use xxhash_rust::xxh3::xxh3_64;

use crate::server::cluster::{ClusterNode, ClusterView};
use crate::server::identity::Mode;
use crate::server::node::{Node, parse_subfields};
use crate::server::replication::SyncState;

pub const LAYOUT_CHANGED_MESSAGE: &str = "a failover, a restart or a slot migration may have hidden keys \
                                  from the scan: run the command again after it ends";

/// A primary's own view of which keys it serves.
#[derive(PartialEq)]
pub struct Layout {
    run_id: Option<String>,
    pub cluster_node: Option<ClusterNode>,
}

/// The counters that show whether a key may have arrived by `MIGRATE`, or changed its database.
pub struct ImportHistory {
    /// The calls of `RESTORE` and `RESTORE-ASKING`, by which `MIGRATE` delivers keys.
    pub restore_count: u64,
    /// The calls of `MOVE` and `SWAPDB`, which change a key's database.
    pub move_count: u64,
    /// Changes with either count, and at a restart, a failover and a slot import.
    pub id: u64,
}

impl Layout {
    /// Fails on a replica.
    pub fn query(node: &mut Node) -> Result<Self> {
        ensure!(
            matches!(SyncState::query(node)?, SyncState::Primary | SyncState::RoleUnknown),
            "the server is a replica: give the address of its primary"
        );
        let view = match node.identity.mode {
            Some(Mode::Standalone) => None,
            _ => ClusterView::query(node)?,
        };
        let cluster_node = view.map(|view| view.get_own_node().clone());
        Ok(Self { run_id: node.identity.run_id.clone(), cluster_node })
    }

    pub fn is_moving_slots(&self) -> bool {
        self.cluster_node.as_ref().is_some_and(ClusterNode::is_moving_slots)
    }

    /// `None` if `INFO` lacks these fields.
    pub fn query_import_history(&self, node: &mut Node) -> Result<Option<ImportHistory>> {
        let replication_id = node.get_info_field("replication", "master_replid")?;
        let statistics = node.get_info("commandstats")?.filter(|info| !info.is_empty());
        let (Some(run_id), Some(replication_id), Some(statistics)) =
            (&self.run_id, replication_id, statistics)
        else {
            return Ok(None);
        };
        let get_count = |name| {
            let fields = parse_subfields(statistics.get(name)?);
            let parse_field = |name| fields.get(name)?.parse::<u64>().ok();
            Some(parse_field("calls")?.saturating_sub(parse_field("failed_calls").unwrap_or(0)))
        };
        let names = ["cmdstat_restore", "cmdstat_restore-asking"];
        let restore_count = names.into_iter().filter_map(get_count).sum();
        let move_count = ["cmdstat_move", "cmdstat_swapdb"].into_iter().filter_map(get_count).sum();
        let epoch = self.cluster_node.as_ref().map_or("", |node| &node.epoch);
        let id = xxh3_64(
            format!("{run_id} {replication_id} {epoch} {restore_count} {move_count}").as_bytes(),
        );
        Ok(Some(ImportHistory { restore_count, move_count, id }))
    }
}
