//! The `sweep` command: gives TTLs to the keys that violate the rules with `sweep`, from outside
//! the server.

mod idle_times;
mod job;

use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result, bail, ensure};
use safestr_core::policy::Policy;
use safestr_core::policy::duration::{DAY, parse_duration};
use safestr_core::types::Millis;
use safestr_journal::backup::BackupWriter;
use safestr_journal::write_ahead;
use serde_json::json;

use crate::deadlines::{Gaps, Primary, Target, get_local_time};
use crate::guard::{GuardOptions, Preview};
use crate::journal_option::JournalOption;
use crate::output::{
    ExitStatus, format_quantity, format_rule, print_error, print_line, print_warning,
};
use crate::prompt::confirm_action;
use crate::rules::file::read_policy;
use crate::server::login;
use crate::undo::find_denied_query;
use job::{SweepJob, SweepOutputs};

/// A journal file outlives its keys by this much, since the servers' clocks may be behind.
const JOURNAL_RETENTION_MARGIN_MS: Millis = DAY;

#[derive(clap::Args)]
pub struct Args {
    /// The rules; those that say sweep are applied, once
    file: PathBuf,
    /// A primary, or any node of a cluster
    url: String,
    /// Print the preview, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Do not ask before changing keys
    #[arg(long)]
    yes: bool,
    #[command(flatten)]
    guard: GuardOptions,
    /// Leave keys that were used within this time, such as 7d
    #[arg(long, value_name = "DURATION", value_parser = parse_min_idle)]
    min_idle: Option<Millis>,
    /// Read at most this many keys a second, over all shards
    #[arg(long, value_name = "KEYS")]
    rate: Option<NonZeroU32>,
    #[command(flatten)]
    journal: JournalOption,
    /// First save each key's value here, so that undo can restore keys that have expired
    #[arg(long, value_name = "FILE")]
    backup: Option<PathBuf>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: login::Options,
}

fn parse_min_idle(text: &str) -> Result<Millis, &'static str> {
    let duration = parse_duration(text.as_bytes()).filter(|&duration| duration > 0);
    duration.ok_or("write a positive duration, such as 90s, 12h or 7d")
}

pub fn run_sweep(args: &Args) -> Result<ExitStatus> {
    let policy = read_policy(&args.file)?;
    check_rules(args, &policy)?;
    let target = Target::new(&args.url, None, &args.connection)?;
    target.run_interruptibly(|| sweep_target(args, &policy, &target))
}

fn check_rules(args: &Args, policy: &Policy) -> Result<()> {
    ensure!(
        policy.summary().has_sweep_rule,
        "no rule in {} says sweep: write one as in 'session:* repair ttl 30m sweep'",
        args.file.display()
    );
    let renewing_rule = policy.rules().find(|rule| rule.settings.sweep && rule.settings.renew);
    if let Some(rule) = renewing_rule.filter(|_| args.min_idle.is_none()) {
        bail!(
            "the rule '{}' says renew, but nothing would renew its keys, so those in use would \
             expire: add --min-idle to sweep only unused keys",
            format_rule(rule)
        );
    }
    Ok(())
}

fn sweep_target(args: &Args, policy: &Policy, target: &Target) -> Result<ExitStatus> {
    let create_job = |outputs| SweepJob {
        policy_text: policy.render_text(),
        min_idle: args.min_idle,
        guard: &args.guard,
        outputs,
        planned_change_count: 0.into(),
        shared_integer_count: 0.into(),
    };
    let journal_directory = args.journal.get_directory()?;
    let warnings = check_primaries(args, &journal_directory, &mut connect_all_primaries(target)?)?;
    let preview = Preview::query(target, policy, args.rate)?;
    let print_preview = |text: &str| match args.json {
        false => print_line(text),
        true if args.yes || args.dry_run => Ok(()),
        true => {
            print_error(text);
            Ok(())
        }
    };
    print_preview(&preview.format_text())?;
    preview.check_kept_shapes(&args.guard)?;

    let mut planned_change_count = preview.count_changes();
    if args.min_idle.is_some() {
        let (job, mut gaps) = (create_job(None), Gaps::new());
        let template = "Reading idle times {wide_bar} {human_pos} keys, {eta} left";
        let primaries = connect_all_primaries(target)?;
        target.run_pass(primaries, template, args.rate, &mut gaps, |primary, pass| {
            job.sweep_primary(primary, pass)
        });
        fail_on_gaps(&gaps)?;
        planned_change_count = job.planned_change_count.into_inner();
        print_preview(&format!(
            "--min-idle selects {} of these.",
            format_quantity(planned_change_count, "key")
        ))?;
        if let count @ 1.. = job.shared_integer_count.into_inner() {
            print_warning(format!(
                "--min-idle leaves {} with a small integer, for which this server keeps no idle time",
                format_quantity(count, "key")
            ));
        }
    }
    args.guard.check_change_count(planned_change_count)?;
    warnings.iter().for_each(print_warning);

    let (mut changed_key_count, mut gaps) = (planned_change_count, Gaps::new());
    if !args.dry_run {
        if !args.yes {
            confirm_action(&format_question(args, planned_change_count), &target.interrupt)?;
        }
        let format_error_context =
            || format!("cannot write the journal in {}", journal_directory.display());
        write_ahead::create_directory(&journal_directory).with_context(format_error_context)?;
        let expiry_time = get_local_time() - JOURNAL_RETENTION_MARGIN_MS;
        write_ahead::delete_expired_files(&journal_directory, expiry_time)
            .with_context(format_error_context)?;
        let open_backup = |path| {
            let backup = BackupWriter::open(path, &target.login.describe_server())
                .map(|backup| (path, Mutex::new(backup)));
            backup.with_context(|| format!("cannot write the backup {}", path.display()))
        };
        let backup = args.backup.as_deref().map(open_backup).transpose()?;
        let job = create_job(Some(SweepOutputs { journal_directory: &journal_directory, backup }));
        // A server may have closed idle connections during the preview or the prompt.
        let mut primaries = connect_all_primaries(target)?;
        if args.min_idle.is_some() {
            for Primary { writer, .. } in &mut primaries {
                idle_times::mark_primary(writer.get_node()?.0, &journal_directory)?;
            }
        }
        let template = "Sweeping {wide_bar} {human_pos} keys, {eta} left";
        changed_key_count =
            target.run_pass(primaries, template, args.rate, &mut gaps, |primary, pass| {
                job.sweep_primary(primary, pass)
            });
    }

    let keys = format_quantity(changed_key_count, "key");
    print_line(match (args.json, args.dry_run) {
        (true, _) => {
            let document = json!({
                "changed": changed_key_count,
                "complete": gaps.is_empty(),
                "dry-run": args.dry_run,
                "journal": journal_directory.to_string_lossy(),
                "shapes": preview.to_json(),
            });
            format!("{document:#}")
        }
        (false, true) => format!("Would change {keys}."),
        (false, false) => format!(
            "Changed {keys}. The journal for safestr undo is in {}",
            journal_directory.display()
        ),
    })?;
    Ok(target
        .report_gaps(&gaps, "the sweep is incomplete; its journal has every change that it made"))
}

/// A preview of a part of the keys could miss those that must not expire.
fn connect_all_primaries(target: &Target) -> Result<Vec<Primary>> {
    let mut gaps = Gaps::new();
    let primaries = target.connect_primaries(&mut gaps)?;
    fail_on_gaps(&gaps).map(|()| primaries)
}

fn fail_on_gaps(gaps: &Gaps) -> Result<()> {
    ensure!(
        gaps.is_empty(),
        "nothing was changed: {}",
        Vec::from_iter(gaps.iter().cloned()).join("; ")
    );
    Ok(())
}

/// Fails if the sweep cannot work, and returns warnings, such as that its undo would not.
fn check_primaries(
    args: &Args,
    journal_directory: &Path,
    primaries: &mut [Primary],
) -> Result<Vec<String>> {
    let mut warnings = Vec::new();
    for Primary { address, writer, layout, .. } in primaries {
        if let Some(commands) =
            writer.capabilities.find_missing_sweep_commands().filter(|_| !args.dry_run)
        {
            bail!("{address}: a sweep needs {commands}");
        }
        let needs_replica_list = layout.cluster_node.is_none() && !args.connection.node_only;
        let denied_query = find_denied_query(writer.get_node()?.0, needs_replica_list)?;
        let mut missing_undo_commands =
            writer.capabilities.find_missing_undo_commands().or(denied_query);
        if args.backup.is_some() {
            ensure!(writer.is_command_allowed("DUMP", &[])?, "{address}: --backup needs DUMP");
            let is_restore_allowed = writer.is_command_allowed("RESTORE", &["0", "invalid"])?;
            missing_undo_commands =
                missing_undo_commands.or((!is_restore_allowed).then_some("RESTORE"));
        }
        warnings.extend(missing_undo_commands.map(|commands| {
            format!("{address}: undo would not work for this user, since it needs {commands}")
        }));
        if let Some(min_idle) = args.min_idle {
            let warning =
                idle_times::check_idle_times(writer.get_node()?.0, min_idle, journal_directory);
            warnings
                .extend(warning.context(address.clone())?.map(|text| format!("{address}: {text}")));
        }
    }
    Ok(warnings)
}

fn format_question(args: &Args, planned_change_count: u64) -> String {
    let backup_note = match &args.backup {
        Some(path) => format!(
            "Their values are saved in {}, from which undo --backup can restore those that expire.",
            path.display()
        ),
        None => {
            "Undo works until a key expires. With --backup FILE, it can also restore expired keys."
                .into()
        }
    };
    format!("{backup_note}\nSet the TTL of {}?", format_quantity(planned_change_count, "key"))
}
