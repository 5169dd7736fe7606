//! Scans the keys for `SAFE.AUDIT` in the background, while its client is blocked.

use safestr_core::audit::{Audit, Options, Pass, Probe, ProbeResult, Report, ScannedKey, Step};
use safestr_core::keyspace::scan::{KeyspaceScan, Progress};
use safestr_core::keyspace::{Keyspace, Name, OpenKey};
use safestr_core::syntax::builtin::Builtin;
use safestr_core::types::{Db, Millis};

use super::background::{self, Job, JobKind, JobStatus};
use super::engine::Engine;
use crate::error::Result;
use crate::host::{Ctx, Reply, Str, static_str};

struct AuditJob {
    audit: Audit,
    /// The databases that the client may not access.
    denied_dbs: Vec<Db>,
    /// `None` between passes.
    scan: Option<(Pass, KeyspaceScan<Ctx>)>,
    /// The progress of the latest pass.
    progress: Progress,
    render_report: RenderFn,
}

pub type RenderFn = fn(&Report) -> Reply;

pub fn start_audit(ctx: &mut Ctx, options: Options, render_report: RenderFn) -> Result<Reply> {
    let (mut audit, denied_dbs) = (Audit::new(options), ctx.list_denied_dbs());
    if !denied_dbs.is_empty() {
        audit.require_db_in_rules();
    }
    let job =
        AuditJob { audit, denied_dbs, scan: None, progress: Progress::default(), render_report };
    background::start_job(ctx, Box::new(job), "SAFE.AUDIT cannot run in MULTI or a script")
}

impl Job for AuditJob {
    fn run_step(&mut self, _: &mut Engine, ctx: &mut Ctx) -> Result<JobStatus> {
        match &mut self.scan {
            Some((pass, scan)) if !scan.is_done() => {
                scan_batch(scan, *pass, &mut self.audit, ctx);
                self.progress = scan.progress();
            }
            _ => match self.audit.run_step() {
                Step::Continue => self.scan = None,
                Step::Scan(pass) => {
                    let db_filter = |db| self.audit.needs_db(db) && !self.denied_dbs.contains(&db);
                    self.scan = Some((pass, KeyspaceScan::new(ctx, db_filter)));
                }
                Step::Done(report) => return Ok(JobStatus::Done((self.render_report)(&report))),
            },
        }
        Ok(JobStatus::Running(safestr_core::engine::Step::Progressed))
    }

    fn get_progress(&self) -> (JobKind, Progress) {
        (JobKind::Audit, self.progress)
    }
}

fn scan_batch(scan: &mut KeyspaceScan<Ctx>, pass: Pass, audit: &mut Audit, ctx: &mut Ctx) {
    // No command may run during a scan, so the probes are deferred until the end of this batch.
    let mut probes = Vec::new();
    scan.visit_keys(ctx, |db, name, key| {
        let length = (pass == Pass::Count).then(|| key.get_length() as u64);
        let (key_type, ttl) = (key.get_type(), key.get_ttl());
        let scanned_key =
            ScannedKey { name: name.as_bytes(), db, key_type, ttl, length, bytes: None };
        if let Some(probe) = audit.visit_key(&scanned_key) {
            probes.push((probe, name.retain(), key.get_idle_ms()));
        }
    });
    for (probe, name, idle_ms) in probes {
        let result = run_probe(ctx, &probe, &name, idle_ms);
        audit.complete_probe(probe, result);
    }
    scan.skip_excluded_db(|db| audit.needs_db(db));
}

fn run_probe(ctx: &mut Ctx, probe: &Probe, name: &Str, idle_ms: Option<Millis>) -> ProbeResult {
    let (usage, refcount) = (static_str!(ctx, "USAGE"), static_str!(ctx, "REFCOUNT"));
    let mut query_integer = |command, subcommand: &Str| {
        let reply = ctx.select_db(probe.db)?.call_local(command, &[subcommand, name]).ok()?;
        reply.as_view().as_integer()
    };
    // The idle time of a shared object is not that of the key.
    let idle_ms = idle_ms.filter(|_| {
        probe.needs_idle_time
            && (!probe.may_share_object()
                || query_integer(Builtin::Object, refcount) != Some(ProbeResult::SHARED_REFCOUNT))
    });
    let bytes = probe.needs_bytes.then(|| query_integer(Builtin::Memory, usage)?.try_into().ok());
    ProbeResult {
        idle_seconds: idle_ms.map(|idle_ms| idle_ms as u64 / 1_000),
        bytes: bytes.flatten(),
        has_field_ttl: probe.needs_field_ttl && ctx.has_field_ttl(probe.db, name),
        has_unread_field_ttls: false,
    }
}
