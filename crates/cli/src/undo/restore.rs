//! Restores the expired keys of a backup.

use std::collections::HashSet;

use anyhow::{Context, Result};
use redis::cmd;
use safestr_core::expiry::history::{JournalView, find_original_deadline};
use safestr_core::expiry::undo_record::{JournalPartition, UndoRecord};
use safestr_core::types::{Db, Millis};
use safestr_journal::backup::{BackupEntry, BackupReader};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::RunMode;
use super::journals::PartitionRecords;
use crate::deadlines::{Pass, Primary, check_key_reply};
use crate::server::cluster::compute_slot;
use crate::server::node::{Batch, Node};

const EVICTION_GAP_MESSAGE: &str = "keys of the backup are missing before their deadline, and the server \
                            has evicted keys with a TTL: undo again after that deadline";

type KeyFilter<'a> = &'a (dyn Fn(Db, &[u8]) -> bool + Sync);

pub struct RestoreJob<'a> {
    backup: &'a BackupReader,
    records: &'a PartitionRecords,
    /// The backup's own changes, since it outlives the journal's files.
    backup_records: JournalPartition,
    is_key_selected: KeyFilter<'a>,
    mode: RunMode,
}

enum Action {
    /// With the deadline that the key had before its first recorded change.
    Restore(Option<Millis>),
    /// Its deadline has not passed, but the server may have evicted it.
    CheckExistence,
}

impl<'a> RestoreJob<'a> {
    pub fn new(
        backup: &'a BackupReader,
        records: &'a PartitionRecords,
        is_key_selected: KeyFilter<'a>,
        mode: RunMode,
    ) -> Self {
        let mut backup_records = JournalPartition::default();
        // `restore_keys` reports a block that cannot be read.
        for block in backup.iter_blocks().flatten().flatten() {
            let entries =
                block.iter_entries().filter(|entry| is_key_selected(entry.db, entry.name));
            backup_records.records.extend(entries.map(|entry| {
                let previous_deadline =
                    entry.previous_deadline.unwrap_or(UndoRecord::NO_TTL_SENTINEL);
                UndoRecord::new(entry.db, entry.name, entry.deadline, previous_deadline)
            }));
        }
        backup_records.records.sort_unstable();
        Self { backup, records, backup_records, is_key_selected, mode }
    }

    /// Of several entries for one key, only the newest counts.
    pub fn restore_keys(&self, primary: &mut Primary, pass: &Pass) -> Result<()> {
        let cluster_node = primary.layout.cluster_node.as_ref();
        let slots: Option<Vec<_>> = cluster_node.map(|node| node.iter_slot_ranges().collect());
        let is_key_served = |name: &[u8]| {
            let slot = compute_slot(name);
            slots.as_ref().is_none_or(|slots| slots.iter().any(|range| range.contains(&slot)))
        };
        let mut journals = self.records.create_views(&primary.address);
        journals.push(JournalView {
            partition: &self.backup_records,
            max_shift: self.records.max_shift,
        });
        let has_evictions = has_volatile_evictions(primary.writer.get_node()?.0)?;
        let (mut selected_db, mut seen_keys) = (0, HashSet::new());
        for block in self.backup.iter_blocks() {
            let (node, gaps) = primary.writer.get_node()?;
            let Some(block) = block.context("cannot read the backup")? else {
                gaps.insert("a block of the backup is damaged".into());
                continue;
            };
            let now_ms = primary.clock.get_time();
            let actions: Vec<_> = (block.iter_entries())
                .filter(|entry| {
                    (self.is_key_selected)(entry.db, entry.name) && is_key_served(entry.name)
                })
                .filter(|entry| seen_keys.insert(xxh3_64_with_seed(entry.name, entry.db as u64)))
                .filter_map(|entry| Some((entry, choose_action(&entry, &journals, now_ms)?)))
                .filter(|(_, action)| has_evictions || matches!(action, Action::Restore(_)))
                .collect();
            let mut restored_count = 0;
            for actions in actions.chunk_by(|left, right| left.0.db == right.0.db) {
                if std::mem::replace(&mut selected_db, actions[0].0.db) != selected_db {
                    node.run_query::<()>(cmd("SELECT").arg(selected_db))?;
                }
                let mut batch = Batch::default();
                actions
                    .iter()
                    .for_each(|(entry, action)| self.add_command(&mut batch, entry, action));
                node.send_batch(&batch)?;
                for (_, action) in actions {
                    let reply = match node.receive_reply::<String>()? {
                        Err(error) if error.code() == "BUSYKEY" => continue,
                        reply => check_key_reply(reply, "RESTORE", gaps)?,
                    };
                    if matches!(reply.as_deref(), Some("OK" | "none")) {
                        match action {
                            Action::Restore(_) => restored_count += 1,
                            Action::CheckExistence => _ = gaps.insert(EVICTION_GAP_MESSAGE.into()),
                        }
                    }
                }
            }
            primary.writer.changed_count += restored_count;
            pass.throttle_keys(actions.len())?;
        }
        Ok(())
    }

    fn add_command(&self, batch: &mut Batch, entry: &BackupEntry, action: &Action) {
        match (self.mode, action) {
            (RunMode::Apply, Action::Restore(deadline)) => {
                let deadline = deadline.unwrap_or(0).to_string();
                batch.add_command(&[
                    b"RESTORE",
                    entry.name,
                    deadline.as_bytes(),
                    entry.dump,
                    b"ABSTTL",
                ]);
            }
            _ => batch.add_command(&[b"TYPE", entry.name]),
        }
    }
}

/// `None` for a key whose original deadline has passed too, with or without the sweep.
fn choose_action(entry: &BackupEntry, journals: &[JournalView], now_ms: Millis) -> Option<Action> {
    if entry.deadline > now_ms {
        return Some(Action::CheckExistence);
    }
    // An earlier sweep or a repair may have set the previous deadline.
    let original_deadline = entry.previous_deadline.and_then(|deadline| {
        let original_deadline = find_original_deadline(journals, entry.db, entry.name, deadline);
        original_deadline
            .unwrap_or(Some(deadline))
            .map(|original_deadline| original_deadline.max(deadline))
    });
    original_deadline
        .is_none_or(|deadline| deadline > now_ms)
        .then_some(Action::Restore(original_deadline))
}

/// Whether the server has evicted keys under a policy that evicts only those with a TTL.
fn has_volatile_evictions(node: &mut Node) -> Result<bool> {
    let policy = node.get_info_field("memory", "maxmemory_policy")?;
    Ok(policy.is_none_or(|policy| !policy.starts_with("allkeys"))
        && node.get_info_field("stats", "evicted_keys")?.is_some_and(|count| count != "0"))
}
