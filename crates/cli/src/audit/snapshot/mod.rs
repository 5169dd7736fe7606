//! Audits RDB files as the shards of one report. Each file is read once, into a spool, and the
//! audit's passes begin only after all of them have been verified.

mod file;
mod server;
mod shards;
mod source;
mod spool;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use safestr_core::audit::{self, Audit, Pass, Report, ServerInfo};
use safestr_core::policy::duration::SECOND;
use safestr_core::types::Db;

use super::notes::{Note, Notes};
use super::rate_limiter::{InterruptFlag, RateLimiter};
use crate::server::login;
use file::{STANDARD_INPUT, SnapshotFile};
pub use server::Options;
use server::TemporaryServer;
use shards::KeySummary;
use source::Snapshot;
use spool::Spool;

pub struct SnapshotSet {
    snapshots: Vec<Snapshot>,
    spool: Spool,
    has_measured_sizes: bool,
}

impl SnapshotSet {
    pub fn read_files(
        paths: &[PathBuf],
        options: &Options,
        db_filter: Option<Db>,
        rate_limiter: &mut RateLimiter,
        interrupt: &InterruptFlag,
    ) -> Result<Self> {
        let input_count = paths.iter().filter(|path| is_standard_input(path)).count();
        ensure!(input_count <= 1, "standard input can be only one of the files");
        let (mut snapshots, mut spool) = (Vec::<Snapshot>::new(), Spool::new());
        for path in paths {
            let describe_failure = || format!("cannot read {}", describe_path(path));
            let file = SnapshotFile::open(path, interrupt).with_context(describe_failure)?;
            let is_plain_file = file.contents_len.is_some() && !is_standard_input(path);
            ensure!(
                is_plain_file || options.redis_server.is_none(),
                "--redis-server needs an uncompressed file, which {} is not",
                describe_path(path)
            );
            let snapshot = Snapshot::read_file(file, db_filter, &mut spool, rate_limiter)
                .with_context(describe_failure)?;
            for (other_snapshot, other_path) in snapshots.iter().zip(paths) {
                check_disjoint(&snapshot, other_snapshot).with_context(|| {
                    let [first_name, second_name] =
                        [other_path, path].map(|path| describe_path(path));
                    format!("{first_name} and {second_name} are not different shards")
                })?;
            }
            snapshots.push(snapshot);
        }
        Ok(Self { snapshots, spool, has_measured_sizes: false })
    }

    /// With `--redis-server`, loads one file at a time and replaces the estimated sizes.
    pub fn measure_sizes(
        &mut self,
        paths: &[PathBuf],
        options: &Options,
        connection: &login::Options,
        interrupt: &InterruptFlag,
    ) -> Result<()> {
        let Some(program) = &options.redis_server else { return Ok(()) };
        for (snapshot, path) in self.snapshots.iter_mut().zip(paths) {
            let mut server = TemporaryServer::load(path, program, options, connection, interrupt)?;
            let start_offset = self.spool.finish_block()?;
            while let Some(block) = self.spool.read_block(&mut snapshot.spool_range, |_| true)? {
                interrupt.fail_if_interrupted()?;
                let mut keys: Vec<_> = block.iter_keys().collect();
                server.measure_keys(&mut keys).context("cannot query redis-server")?;
                keys.iter().try_for_each(|key| self.spool.append_key(key))?;
            }
            snapshot.spool_range = start_offset..self.spool.finish_block()?;
        }
        self.has_measured_sizes = true;
        Ok(())
    }

    pub fn run_audit(
        &mut self,
        options: audit::Options,
        interrupt: &InterruptFlag,
    ) -> Result<Report> {
        let may_have_field_ttls = self.snapshots.iter().any(|snapshot| snapshot.has_field_ttls);
        let mut progress = RateLimiter::new(None, interrupt);
        let times = self.snapshots.iter().map(|snapshot| snapshot.time_seconds);
        let time = times.min().unwrap_or_default().saturating_mul(SECOND);
        let mut server = ServerInfo::default();
        server.used_memory = (self.snapshots.iter())
            .try_fold(0, |sum, snapshot| snapshot.metadata.used_memory?.checked_add(sum));
        let is_replica = self.may_have_replica_idle_times();
        let audit =
            Audit::new(audit::Options { may_have_field_ttls, time, server, is_replica, ..options });
        audit.run_passes(|audit, pass| self.run_pass(audit, pass, &mut progress))
    }

    /// Backups often come from a replica, where a key that is only read appears unused.
    fn may_have_replica_idle_times(&self) -> bool {
        (self.snapshots.iter())
            .any(|snapshot| snapshot.has_idle_times && snapshot.metadata.may_be_replica)
    }

    /// Reads a block of each file in turn, so that a pass that stops early has sampled them all.
    fn run_pass(
        &mut self,
        audit: &mut Audit,
        pass: Pass,
        progress: &mut RateLimiter,
    ) -> Result<()> {
        progress.start_pass(pass, self.snapshots.iter().map(|snapshot| snapshot.key_count).sum());
        let mut ranges: Vec<_> =
            self.snapshots.iter().map(|snapshot| snapshot.spool_range.clone()).collect();
        while ranges.iter().any(|range| !range.is_empty()) {
            for (snapshot, range) in self.snapshots.iter().zip(&mut ranges) {
                if let Some(block) = self.spool.read_block(range, |db| audit.needs_db(db))? {
                    let keys = block.iter_keys().inspect(|key| snapshot.visit_key(key, audit));
                    progress.throttle_keys(keys.count())?;
                }
            }
        }
        Ok(())
    }

    pub fn add_notes(&self, notes: &mut Notes) {
        let iter_snapshots = || self.snapshots.iter();
        let times = iter_snapshots().map(|snapshot| snapshot.time_seconds);
        notes.insert(Note::Snapshot {
            earliest_unix_seconds: times.clone().min().unwrap_or_default(),
            latest_unix_seconds: times.max().unwrap_or_default(),
            expired_count: iter_snapshots().map(|snapshot| snapshot.expired_count).sum(),
        });
        notes.extend(self.check_completeness());
        notes.extend(self.may_have_replica_idle_times().then_some(Note::ReplicatedSnapshot));
        for Snapshot { metadata, key_count, has_idle_times, .. } in iter_snapshots() {
            let has_estimated_sizes = !self.has_measured_sizes;
            notes.extend(
                has_estimated_sizes.then(|| Note::SnapshotSizes(metadata.server.to_string())),
            );
            notes.extend(
                (has_estimated_sizes && metadata.has_module_values).then_some(Note::ModuleSizes),
            );
            notes.extend(metadata.creation_seconds.is_none().then_some(Note::NoSnapshotTime));
            notes.extend((!metadata.has_checksum).then_some(Note::NoChecksum));
            notes.extend((*key_count > 0 && !has_idle_times).then_some(Note::NoSavedIdleTimes));
        }
    }

    /// Returns a note if the files are, or appear to be, only some shards of a cluster.
    fn check_completeness(&self) -> Option<Note> {
        self.snapshots.iter().find(|snapshot| snapshot.is_cluster_node)?;
        let mut keys = KeySummary::new();
        self.snapshots.iter().for_each(|snapshot| keys.add_slots(&snapshot.keys));
        match (keys.find_missing_slots(), &self.snapshots[..]) {
            (Some(slots), _) => Some(Note::MissingSlots(*slots.start(), *slots.end())),
            (None, [_]) if !keys.uses_every_slot() => Some(Note::OnlyClusterNode),
            (None, _) => None,
        }
    }
}

/// Fails if the report would count keys twice.
fn check_disjoint(snapshot: &Snapshot, other_snapshot: &Snapshot) -> Result<()> {
    ensure!(
        !snapshot.keys.shares_keys(&other_snapshot.keys),
        "they have many keys in common, so give one snapshot of each primary or of its replica"
    );
    if snapshot.metadata.has_cluster_records
        && other_snapshot.metadata.has_cluster_records
        && let Some(slot) = snapshot.keys.find_shared_slot(&other_snapshot.keys)
    {
        bail!(
            "both have keys in slot {slot}, so give one snapshot of each shard, saved while no slot moves"
        );
    }
    Ok(())
}

fn is_standard_input(path: &Path) -> bool {
    path == Path::new(STANDARD_INPUT)
}

fn describe_path(path: &Path) -> String {
    if is_standard_input(path) { "standard input".into() } else { path.display().to_string() }
}

/// Names the files for a report's title, without their directories.
pub fn describe_files(paths: &[PathBuf]) -> String {
    match paths {
        [path] => describe_path(path.file_name().map_or(path, Path::new)),
        _ => format!("{} snapshots", paths.len()),
    }
}
