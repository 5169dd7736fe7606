//! The `audit` command: reads the keys for the core's audit, and prints its report.

mod baseline;
mod destination;
mod driver;
mod growth;
mod html;
mod json;
pub mod keyspace;
pub mod notes;
mod presentation;
mod probe;
pub mod rate_limiter;
mod rules_file;
mod scan;
mod server_metadata;
pub mod shard;
mod snapshot;

use std::ffi::OsString;
use std::num::NonZeroU32;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Result, bail, ensure};
use safestr_core::audit::{Options, Report};
use safestr_core::policy::Policy;
use safestr_core::policy::glob::Glob;
use safestr_core::policy::rule::{MAX_PATTERN_LEN, escape_bytes};
use safestr_core::types::Db;

use crate::output::{ExitStatus, print_warning};
use crate::rules::file::read_policy;
use crate::rules::module::try_get_policy;
use crate::server::login::{self, Login};
use crate::server::topology::DiscoveryScope;
use driver::Driver;
use notes::{Note, Notes};
use presentation::Presenter;
use rate_limiter::{InterruptFlag, RateLimiter};
use shard::{Shard, connect_shards};
use snapshot::SnapshotSet;

#[derive(clap::Args)]
pub struct Args {
    /// A server, any node of a cluster, or a snapshot of each shard (may be gzipped; - is standard input)
    #[arg(value_name = "URL|FILE.rdb", required = true)]
    sources: Vec<PathBuf>,
    /// Preview these rules in place of the server's; nothing is installed
    #[arg(long, value_name = "FILE")]
    rules: Option<PathBuf>,
    /// Report only on the keys that match this glob
    #[arg(long = "match", value_name = "PATTERN")]
    match_pattern: Option<OsString>,
    /// Report only on this database
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(Db).range(0..))]
    db: Option<Db>,
    #[command(flatten)]
    presentation: presentation::Options,
    /// Read at most this many keys a second, over all shards
    #[arg(long, value_name = "KEYS")]
    rate: Option<NonZeroU32>,
    #[command(flatten)]
    connection: login::Options,
    #[command(flatten)]
    snapshot: snapshot::Options,
}

/// A report, and the notes on its limitations.
struct AuditOutput {
    /// The server's address, or the snapshot's file name.
    source: String,
    /// `None` for snapshots.
    address: Option<String>,
    report: Report,
    notes: Notes,
}

pub fn run_audit(args: &Args) -> Result<ExitStatus> {
    let preview = args.rules.as_deref().map(read_policy).transpose()?;
    let presenter = Presenter::new(&args.presentation)?;
    let interrupt = InterruptFlag::register_handlers()?;
    let result = collect_report(args, preview, &interrupt);
    // Ctrl-C also stops a snapshot's server, so any error is a consequence of the signal.
    if interrupt.is_interrupted() {
        print_warning("interrupted; there is no report, because it would omit keys");
        return Ok(ExitStatus::Interrupted);
    }
    presenter.present_report(result?)
}

fn collect_report(
    args: &Args,
    preview: Option<Policy>,
    interrupt: &InterruptFlag,
) -> Result<AuditOutput> {
    let mut notes = Notes::default();
    let match_pattern = args.match_pattern.as_deref().map(OsStrExt::as_bytes);
    let pattern_len = match_pattern.map_or(0, <[u8]>::len);
    ensure!(pattern_len <= MAX_PATTERN_LEN, "a pattern is at most {MAX_PATTERN_LEN} bytes");

    notes.extend(match_pattern.map(|pattern| Note::OnlyMatching(escape_bytes(pattern))));
    let options = Options {
        match_pattern: match_pattern.map(Glob::new),
        match_text: match_pattern.map(Vec::from),
        ..Options::default()
    };
    match args.sources.iter().find_map(|source| get_url(source)) {
        Some(_) if args.sources.len() > 1 => bail!("give either one URL or only snapshot files"),
        Some(url) => audit_server(url, args, options, preview, notes, interrupt),
        None => audit_snapshots(args, options, preview, notes, interrupt),
    }
}

fn audit_snapshots(
    args: &Args,
    options: Options,
    preview: Option<Policy>,
    mut notes: Notes,
    interrupt: &InterruptFlag,
) -> Result<AuditOutput> {
    let mut rate_limiter = RateLimiter::new(args.rate, interrupt);
    let mut snapshots = SnapshotSet::read_files(
        &args.sources,
        &args.snapshot,
        args.db,
        &mut rate_limiter,
        interrupt,
    )?;
    snapshots.measure_sizes(&args.sources, &args.snapshot, &args.connection, interrupt)?;
    snapshots.add_notes(&mut notes);
    notes.extend(args.db.map(Note::OnlyDb));
    let policy = Rc::new(preview.unwrap_or_default());
    let report =
        snapshots.run_audit(Options { policy, db_filter: args.db, ..options }, interrupt)?;
    Ok(AuditOutput {
        source: snapshot::describe_files(&args.sources),
        address: None,
        report,
        notes,
    })
}

fn audit_server(
    url: &str,
    args: &Args,
    options: Options,
    preview: Option<Policy>,
    notes: Notes,
    interrupt: &InterruptFlag,
) -> Result<AuditOutput> {
    let login = Login::new(url, &args.connection)?;
    let options = Options { db_filter: login.choose_db(args.db)?, ..options };
    let rate_limiter = RateLimiter::new(args.rate, interrupt);
    audit_shards(&login, args.connection.node_only, options, preview, notes, rate_limiter)
}

/// Audits a server as if `policy` were in force.
pub fn preview_rules(
    login: &Login,
    is_node_only: bool,
    db_filter: Option<Db>,
    policy: &Policy,
    rate: Option<NonZeroU32>,
    interrupt: &InterruptFlag,
) -> Result<(Report, Notes)> {
    let (options, policy) = (Options { db_filter, ..Options::default() }, Some(policy.clone()));
    let rate_limiter = RateLimiter::new(rate, interrupt);
    let output = audit_shards(login, is_node_only, options, policy, Notes::new(), rate_limiter)?;
    Ok((output.report, output.notes))
}

fn audit_shards(
    login: &Login,
    is_node_only: bool,
    options: Options,
    preview: Option<Policy>,
    mut notes: Notes,
    rate_limiter: RateLimiter,
) -> Result<AuditOutput> {
    let db_filter = options.db_filter;
    let scope = DiscoveryScope::Shards.apply_node_only(is_node_only);
    let mut shards = connect_shards(login, scope, db_filter, &mut notes)?;
    if scope == DiscoveryScope::SingleNode {
        notes.insert(Note::OnlyNode);
    }

    let db = if shards.iter().any(|shard| shard.keyspace.is_select_unavailable) {
        notes.insert(Note::NoSelect);
        Some(0)
    } else {
        notes.extend(db_filter.map(Note::OnlyDb));
        db_filter
    };
    let policy = match preview {
        Some(policy) => policy,
        None => get_active_policy(&mut shards, &mut notes)?,
    };
    let mut options = Options {
        policy: Rc::new(policy),
        db_filter: db,
        may_have_field_ttls: shards.iter().any(|shard| shard.keyspace.has_field_ttls),
        usage_omits_names: shards.iter().all(|shard| shard.usage_omits_names),
        time: SystemTime::now().duration_since(UNIX_EPOCH)?.as_millis().try_into()?,
        ..options
    };
    server_metadata::read_server_metadata(&mut options, &mut shards, &mut notes)?;
    let report = Driver::run_audit(&mut shards, options, rate_limiter, &mut notes)?;
    Ok(AuditOutput {
        source: login.describe_server(),
        address: Some(login.describe_server()),
        report,
        notes,
    })
}

fn get_url(source: &Path) -> Option<&str> {
    source.to_str().filter(|text| text.contains("://"))
}

/// The first shard's policy, which `SAFE.AUDIT` there would use. It is empty without the module.
fn get_active_policy(shards: &mut [Shard], notes: &mut Notes) -> Result<Policy> {
    let mut first_policy: Option<Policy> = None;
    for shard in shards {
        let reply = shard.run_with_address_context(|shard| try_get_policy(&mut shard.node))?;
        let policy = reply.unwrap_or_else(|error| {
            if !error.is_unknown_command() {
                notes.insert(Note::NoRules);
            }
            Policy::default()
        });
        if first_policy.get_or_insert_with(|| policy.clone()).digest() != policy.digest() {
            notes.insert(Note::RulesDiffer);
        }
    }
    Ok(first_policy.unwrap_or_default())
}
