//! The sweep of one primary. Each page of changes goes to the backup, then to the journal, and
//! only then to the server.

use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, ensure};
use safestr_core::audit::is_kept_by_library;
use safestr_core::expiry::planner::plan_sweep;
use safestr_core::expiry::undo_record::JournalEntry;
use safestr_core::policy::Policy;
use safestr_core::types::{Db, KeyType, Millis};
use safestr_journal::Block;
use safestr_journal::backup::{BackupBlock, BackupEntry, BackupWriter};
use safestr_journal::write_ahead::Appender;

use crate::deadlines::{
    DeadlineChange, KeyFields, Pass, Primary, ScannedKey, Writer, check_key_reply,
};
use crate::guard::GuardOptions;
use crate::server::node::Batch;

/// The server holds this many values in its output buffer at a time.
const DUMP_BATCH_KEY_COUNT: usize = 32;
/// A block of the backup ends with the entry that reaches this size.
const BACKUP_BLOCK_BYTES: usize = 4 << 20;

pub struct SweepJob<'a> {
    /// A `Policy` cannot be shared among threads.
    pub policy_text: Vec<u8>,
    pub min_idle: Option<Millis>,
    pub guard: &'a GuardOptions,
    /// `None` only counts the changes.
    pub outputs: Option<SweepOutputs<'a>>,
    pub planned_change_count: AtomicU64,
    /// Keys that `min_idle` excluded because they have no idle time of their own.
    pub shared_integer_count: AtomicU64,
}

pub struct SweepOutputs<'a> {
    pub journal_directory: &'a Path,
    pub backup: Option<(&'a Path, Mutex<BackupWriter>)>,
}

struct PlannedChange {
    change: DeadlineChange,
    entry: JournalEntry,
}

impl SweepJob<'_> {
    pub fn sweep_primary(&self, primary: &mut Primary, pass: &Pass) -> Result<()> {
        let policy = Policy::from_text(&self.policy_text)?;
        let (clock, has_field_ttls) = (primary.clock, primary.keyspace.has_field_ttls);
        let server_id = primary.import_history.as_ref().map_or(0, |history| history.id);
        let mut outputs = (self.outputs.as_ref())
            .map(|outputs| (outputs, Appender::new(outputs.journal_directory, server_id)));
        let fields = KeyFields { key_type: true, idle_time: self.min_idle.is_some() };
        let is_key_selected = |db, name: &[u8]| policy.find_sweep_rule(db, name).is_some();
        primary.scan_keys(pass, fields, is_key_selected, |writer, db, keys| {
            let now_ms = clock.get_time();
            let mut plans: Vec<_> = keys
                .into_iter()
                .filter_map(|key| self.plan_change(&policy, db, key, now_ms))
                .collect();
            if has_field_ttls {
                remove_hashes_with_field_ttls(writer, &mut plans)?;
            }
            self.apply_guards(writer, &mut plans)?;
            let Some((outputs, journal)) = &mut outputs else { return Ok(()) };
            if let Some((path, backup)) = &outputs.backup {
                back_up_keys(writer, db, &mut plans, |block| {
                    let mut backup = backup.lock().unwrap_or_else(PoisonError::into_inner);
                    backup
                        .append_block(block)
                        .with_context(|| format!("cannot write {}", path.display()))
                })?;
            }
            let Some(retention_deadline) =
                plans.iter().map(|plan| plan.entry.retention_deadline).max()
            else {
                return Ok(());
            };
            let records = plans.iter().map(|plan| plan.entry.record).collect();
            journal
                .append_block(&Block { time: now_ms, retention_deadline, records })
                .with_context(|| {
                    format!("cannot write the journal in {}", outputs.journal_directory.display())
                })?;
            // After a stall, a deadline in the past would delete its key with no time for an undo.
            writer.get_node()?;
            let now_ms = clock.get_time();
            if plans.extract_if(.., |plan| plan.change.new <= Some(now_ms)).count() > 0 {
                writer.gaps.insert(
                    "some deadlines passed before they could be set: run the command again".into(),
                );
            }
            writer.send_changes(plans.into_iter().map(|plan| plan.change).collect())
        })
    }

    fn plan_change(
        &self,
        policy: &Policy,
        db: Db,
        key: ScannedKey,
        now_ms: Millis,
    ) -> Option<PlannedChange> {
        let rule = policy.find_sweep_rule(db, &key.name)?;
        let (change, _) = plan_sweep(&rule.settings, &key.to_view(db), now_ms)?;
        if self.min_idle.is_some() && key.idle_time < self.min_idle {
            self.shared_integer_count.fetch_add(key.idle_time.is_none().into(), Relaxed);
            return None;
        }
        let (ScannedKey { name, key_type, .. }, entry) = (key, change.entry?);
        Some(PlannedChange {
            change: DeadlineChange { name, key_type, expected: change.expected, new: change.new },
            entry,
        })
    }

    /// The preview has checked the same, but keys may have been written since.
    fn apply_guards(&self, writer: &mut Writer, plans: &mut Vec<PlannedChange>) -> Result<()> {
        let is_library_key =
            |plan: &mut PlannedChange| is_kept_by_library(&plan.change.name, plan.change.key_type);
        if !self.guard.force && plans.extract_if(.., is_library_key).count() > 0 {
            let gap = "keys that a known library needs appeared after the preview, and were left: \
                       run the command again to see them";
            writer.gaps.insert(gap.into());
        }
        let planned_change_count =
            self.planned_change_count.fetch_add(plans.len() as u64, Relaxed) + plans.len() as u64;
        if let Some(max_changes) = self.guard.max_changes.filter(|_| self.outputs.is_some()) {
            ensure!(
                planned_change_count <= max_changes,
                "stopped, because keys that appeared after the preview would exceed --max-changes {max_changes}"
            );
        }
        Ok(())
    }
}

/// Such a hash manages its own expiry.
fn remove_hashes_with_field_ttls(
    writer: &mut Writer,
    plans: &mut Vec<PlannedChange>,
) -> Result<()> {
    let is_hash = |plan: &PlannedChange| plan.change.key_type == KeyType::Hash;
    let hashes = plans.iter().filter(|plan| is_hash(plan));
    let names: Vec<_> = hashes.map(|plan| &plan.change.name[..]).collect();
    let mut results = writer.find_field_ttls(&names)?.into_iter();
    plans.retain(|plan| !is_hash(plan) || results.next() == Some(false));
    Ok(())
}

/// Removes from `plans` each key whose value cannot be read.
fn back_up_keys(
    writer: &mut Writer,
    db: Db,
    plans: &mut Vec<PlannedChange>,
    save_block: impl Fn(&BackupBlock) -> Result<()>,
) -> Result<()> {
    let (node, gaps) = writer.get_node()?;
    let (mut block, mut saved_flags) = (BackupBlock::default(), Vec::new());
    for chunk in plans.chunks(DUMP_BATCH_KEY_COUNT) {
        let mut batch = Batch::default();
        chunk.iter().for_each(|plan| batch.add_command(&[b"DUMP", &plan.change.name]));
        node.send_batch(&batch)?;
        for DeadlineChange { name, expected, new, .. } in chunk.iter().map(|plan| &plan.change) {
            let dump = check_key_reply(node.receive_reply::<Option<Vec<u8>>>()?, "DUMP", gaps)?;
            let dump_and_deadline = dump.flatten().zip(*new);
            saved_flags.push(dump_and_deadline.is_some());
            if let Some((ref dump, deadline)) = dump_and_deadline {
                block.add_entry(BackupEntry {
                    db,
                    name,
                    deadline,
                    previous_deadline: *expected,
                    dump,
                });
            }
            if block.get_byte_count() >= BACKUP_BLOCK_BYTES {
                save_block(&std::mem::take(&mut block))?;
            }
        }
    }
    if block.get_byte_count() > 0 {
        save_block(&block)?;
    }
    let mut saved_flags = saved_flags.into_iter();
    plans.retain(|_| saved_flags.next() == Some(true));
    Ok(())
}
