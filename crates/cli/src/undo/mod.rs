//! The `undo` command: reverts the changes of the tool and of the module, on every primary.

mod journals;
mod restore;

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use anyhow::{Context, Result, bail, ensure};
use safestr_core::expiry::history::JournalView;
use safestr_core::expiry::planner::{KeyView, UndoSkip, plan_undo};
use safestr_core::expiry::undo_record::find_partition_index;
use safestr_core::policy::Policy;
use safestr_core::policy::glob::Glob;
use safestr_core::policy::rule::MAX_PATTERN_LEN;
use safestr_core::types::{Db, KeyType};
use safestr_journal::backup::{BackupReader, Ending};
use serde_json::json;

use crate::deadlines::{DeadlineChange, Gaps, KeyFields, Pass, Primary, Target, get_local_time};
use crate::journal_option::JournalOption;
use crate::output::{ExitStatus, format_quantity, print_line, print_warning};
use crate::prompt::confirm_action;
use crate::rules::module::try_get_policy;
use crate::server::login;
use crate::server::topology::{DiscoveryScope, Topology};
pub use journals::find_denied_query;
use journals::{Journals, PartitionRecords};
use restore::RestoreJob;

/// The default of the server's `databases` option, which a restricted user cannot read.
const DEFAULT_DATABASE_COUNT: Db = 16;

#[derive(clap::Args)]
pub struct Args {
    /// A primary, or any node of a cluster
    url: String,
    /// Restore the keys that match this glob
    #[arg(long = "match", value_name = "PATTERN")]
    match_pattern: OsString,
    /// Restore keys only in this database
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(Db).range(0..))]
    db: Option<Db>,
    /// Count the keys, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Do not ask before changing keys
    #[arg(long)]
    yes: bool,
    #[command(flatten)]
    journal: JournalOption,
    /// Also restore expired keys from this file of sweep --backup
    #[arg(long, value_name = "FILE")]
    backup: Option<PathBuf>,
    /// Accept a backup that was made through another server's address
    #[arg(long, requires = "backup")]
    force: bool,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: login::Options,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum RunMode {
    DryRun,
    Apply,
}

struct Undo<'a> {
    args: &'a Args,
    target: Target,
    pattern: Glob,
    backup: Option<BackupReader>,
}

#[derive(Default)]
struct Outcome {
    /// Keys whose TTL was removed or extended.
    reverted_count: u64,
    /// Keys from the backup.
    recreated_count: u64,
    /// Keys that an enforcing rule of the module would repair again.
    covered_key_count: AtomicU64,
    /// Counted only for the text output, and without a backup.
    expired_count: u64,
    gaps: Gaps,
}

pub fn run_undo(args: &Args) -> Result<ExitStatus> {
    let pattern = args.match_pattern.as_bytes();
    ensure!(pattern.len() <= MAX_PATTERN_LEN, "a pattern is at most {MAX_PATTERN_LEN} bytes");
    let open_backup = |path: &PathBuf| {
        BackupReader::open(path)
            .with_context(|| format!("cannot read the backup {}", path.display()))
    };
    let backup = args.backup.as_ref().map(open_backup).transpose()?;
    let target = Target::new(&args.url, args.db, &args.connection)?;
    if let Some(backup) = backup.as_ref().filter(|_| !args.force) {
        check_backup_source(backup, &target)?;
    }
    let undo = Undo { args, target, pattern: Glob::new(pattern), backup };
    undo.target.run_interruptibly(|| {
        if !args.dry_run && !args.yes {
            let outcome = undo.run_passes(RunMode::DryRun)?;
            undo.target.interrupt.fail_if_interrupted()?;
            outcome.gaps.iter().for_each(print_warning);
            confirm_action(&undo.format_question(&outcome), &undo.target.interrupt)?;
        }
        let outcome =
            undo.run_passes(if args.dry_run { RunMode::DryRun } else { RunMode::Apply })?;
        print_line(undo.format_outcome(&outcome))?;
        Ok(undo
            .target
            .report_gaps(&outcome.gaps, "the undo is incomplete, so some keys may still expire"))
    })
}

/// After a failover, or through another node of a cluster, the source is one of the listed nodes.
fn check_backup_source(backup: &BackupReader, target: &Target) -> Result<()> {
    let source = backup.read_source().context("cannot read the backup")?;
    let Some(source) = source.filter(|source| *source != target.login.describe_server()) else {
        return Ok(());
    };
    let scope = DiscoveryScope::AllNodes.apply_node_only(target.is_node_only);
    let members = Topology::discover(&target.login, scope)?.members;
    ensure!(
        members.iter().any(|member| member.address == source),
        "nothing was changed: the backup has the keys of {}. If this server has that data set now, \
         add --force",
        source.escape_debug()
    );
    Ok(())
}

impl Undo<'_> {
    fn run_passes(&self, mode: RunMode) -> Result<Outcome> {
        let (mut outcome, directory) = (Outcome::default(), self.args.journal.get_directory()?);
        let (mut index, mut count) = (0, 1);
        // Each pass connects again, since a server may close idle connections during the last one.
        while index < count && !self.target.interrupt.is_interrupted() {
            let Outcome { reverted_count, recreated_count, covered_key_count, expired_count, gaps } =
                &mut outcome;
            let journals = Journals::open(
                &self.target,
                &directory,
                self.args.journal.journal.is_some(),
                gaps,
            )?;
            if index == 0 {
                count = journals.choose_partition_count();
                if self.backup.is_none() && !self.args.json {
                    *expired_count = journals.count_expired_changes(get_local_time());
                }
            }
            let primaries = self.target.connect_primaries(gaps)?;
            let records = journals.read_records((index, count), &primaries, gaps);
            let is_key_selected = |_, name: &[u8]| {
                self.pattern.matches(name) && find_partition_index(name, count) == index
            };
            let template = "Restoring TTLs {wide_bar} {human_pos} keys, {eta} left";
            *reverted_count +=
                self.target.run_pass(primaries, template, None, gaps, |primary, pass| {
                    revert_changes(
                        primary,
                        pass,
                        &records,
                        is_key_selected,
                        mode,
                        covered_key_count,
                    )
                });
            // Keys expire during the scan too, so the backup comes last.
            if let Some(backup) =
                self.backup.as_ref().filter(|_| !self.target.interrupt.is_interrupted())
            {
                if backup.ending != Ending::Complete {
                    gaps.insert(
                        "the backup is truncated or damaged, so its last keys are missing".into(),
                    );
                }
                let db_filter = self.target.db_filter;
                let is_key_selected = |db, name: &[u8]| {
                    db_filter.is_none_or(|filter| filter == db) && is_key_selected(db, name)
                };
                let job = RestoreJob::new(backup, &records, &is_key_selected, mode);
                let primaries = self.target.connect_primaries(gaps)?;
                let template = "Reading the backup: {human_pos} expired keys";
                *recreated_count +=
                    self.target.run_pass(primaries, template, None, gaps, |primary, pass| {
                        job.restore_keys(primary, pass)
                    });
            }
            index += 1;
        }
        if self.target.interrupt.is_interrupted() {
            outcome.gaps.insert("interrupted".into());
        }
        Ok(outcome)
    }

    fn format_question(&self, outcome: &Outcome) -> String {
        let reverted_keys = format_quantity(outcome.reverted_count, "key");
        match self.backup {
            None => format!("Restore the original TTL of {reverted_keys}?"),
            Some(_) => format!(
                "Keys from the backup get the values of the sweep's time, and a key that the \
                 application has deleted comes back too.\nRestore the original TTL of \
                 {reverted_keys}, and bring back {}?",
                format_quantity(outcome.recreated_count, "missing key")
            ),
        }
    }

    fn format_outcome(&self, outcome: &Outcome) -> String {
        let restored_count = outcome.reverted_count + outcome.recreated_count;
        let covered_key_count = outcome.covered_key_count.load(Relaxed);
        if self.args.json {
            let document = json!({
                "restored": restored_count,
                "covered": covered_key_count,
                "complete": outcome.gaps.is_empty(),
                "dry-run": self.args.dry_run,
                "from-backup": outcome.recreated_count,
            });
            return format!("{document:#}");
        }
        let verb = if self.args.dry_run { "Would restore" } else { "Restored" };
        let mut text = format!("{verb} {}", format_quantity(restored_count, "key"));
        if self.backup.is_some() {
            text += &format!(
                ", including {} from the backup",
                format_quantity(outcome.recreated_count, "key")
            );
        }
        if covered_key_count > 0 {
            text += &format!(
                ".\nA rule of the module would repair {} again: narrow the rule, and undo again",
                format_quantity(covered_key_count, "more key")
            );
        }
        if outcome.expired_count > 0 {
            text += &format!(
                ".\nThe deadline has passed for at least {} in the journal, whatever the pattern. \
                 Only --backup restores a key that has expired",
                format_quantity(outcome.expired_count, "change")
            );
        }
        if restored_count + covered_key_count == 0 {
            text += ".\nNo matching key has a recorded TTL. If the sweep used another directory, \
                     name it with --journal";
        }
        text + "."
    }
}

fn revert_changes(
    primary: &mut Primary,
    pass: &Pass,
    records: &PartitionRecords,
    is_key_selected: impl Fn(Db, &[u8]) -> bool,
    mode: RunMode,
    covered_key_count: &AtomicU64,
) -> Result<()> {
    if let Some(commands) =
        primary.writer.capabilities.find_missing_undo_commands().filter(|_| mode == RunMode::Apply)
    {
        bail!("an undo needs {commands}");
    }
    let policy = match try_get_policy(primary.writer.get_node()?.0)? {
        Err(error) if error.is_unknown_command() => Policy::default(),
        reply => reply.map_err(|error| error.into_error("SAFE.POLICY LIST"))?,
    };
    let (journals, clock) = (records.create_views(&primary.address), primary.clock);
    // `MOVE` and `SWAPDB` keep a deadline, but its record has the earlier database.
    let moved_key_journals: Vec<_> = (journals.iter())
        .filter(|view| view.max_shift > 0)
        .map(|&view| JournalView { max_shift: 0, ..view })
        .collect();
    let last_db = primary.keyspace.databases.keys().last().copied().unwrap_or(0);
    let database_count = match primary.layout.cluster_node {
        _ if moved_key_journals.is_empty() => 0,
        Some(_) if last_db == 0 => 0,
        _ => DEFAULT_DATABASE_COUNT.max(last_db.saturating_add(1)),
    };
    let fields = KeyFields { key_type: policy.summary().covers_keys(), idle_time: false };
    primary.scan_keys(pass, fields, is_key_selected, |writer, db, keys| {
        let (now_ms, mut changes) = (clock.get_time(), Vec::new());
        for key in keys {
            let rule = policy.find_non_exempt_rule(db, &key.name).map(|rule| &rule.settings);
            let view = key.to_view(db);
            let moved_key_plans = (0..database_count)
                .map(|db| plan_undo(rule, &KeyView { db, ..view }, &moved_key_journals, now_ms));
            let plan = std::iter::once(plan_undo(rule, &view, &journals, now_ms))
                .chain(moved_key_plans)
                .find(|plan| *plan != Err(UndoSkip::NoRecord));
            match plan.unwrap_or(Err(UndoSkip::NoRecord)) {
                Ok(change) => changes.push(DeadlineChange {
                    name: key.name,
                    key_type: KeyType::Other,
                    expected: change.expected,
                    new: change.new,
                }),
                Err(UndoSkip::Covered) => _ = covered_key_count.fetch_add(1, Relaxed),
                Err(_) => {}
            }
        }
        match mode {
            RunMode::DryRun => writer.changed_count += changes.len() as u64,
            RunMode::Apply => writer.send_changes(changes)?,
        }
        Ok(())
    })
}
