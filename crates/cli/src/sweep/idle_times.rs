//! Checks that a primary's idle times are valid for `--min-idle`.
//!
//! A replica sees no reads, so after its promotion, a key that is only read appears idle. No server
//! reports the time of its promotion, but the journal has the time of the last sweep before it.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use safestr_core::types::Millis;
use safestr_journal::write_ahead;

use crate::server::node::Node;

/// Returns a warning if the server has been promoted at an unknown time.
pub fn check_idle_times(
    node: &mut Node,
    min_idle: Millis,
    journal_directory: &Path,
) -> Result<Option<&'static str>> {
    let eviction_policy = node.get_info_field("memory", "maxmemory_policy")?;
    // Under LRM, a read does not reset a key's idle time.
    let lacks_idle_times = |name: &String| name.ends_with("lfu") || name.ends_with("lrm");
    if let Some(name) = eviction_policy.filter(lacks_idle_times) {
        bail!("--min-idle needs idle times, which maxmemory-policy {name} does not keep");
    }
    // A refused sweep leaves its mark too, so that a second failover is detected.
    if write_ahead::is_journal(journal_directory) {
        mark_primary(node, journal_directory)?;
    }
    let previous_id = node.get_info_field("replication", "master_replid2")?;
    let Some(previous_id) = previous_id.filter(|id| id.bytes().any(|digit| digit != b'0')) else {
        return Ok(None);
    };
    let Some(primary_mark_age) = write_ahead::get_primary_mark_age(journal_directory, &previous_id)
    else {
        return Ok(Some(
            "it may have been a replica, which sees no reads: if its failover is more recent than \
             --min-idle, keys that are in use count as idle",
        ));
    };
    ensure!(
        primary_mark_age.as_millis() >= min_idle as u128,
        "nothing was changed: it has had a failover or a restart within --min-idle, so keys that \
         are in use may count as idle. Sweep again later, or with a shorter --min-idle"
    );
    Ok(None)
}

pub fn mark_primary(node: &mut Node, journal_directory: &Path) -> Result<()> {
    let Some(id) = node.get_info_field("replication", "master_replid")? else { return Ok(()) };
    write_ahead::mark_primary(journal_directory, &id)
        .with_context(|| format!("cannot write the journal in {}", journal_directory.display()))
}
