//! `INFO safestr`. It contains no key name and no pattern.

use std::cell::RefCell;

use crate::hooks::background::{self, JobKind};
use crate::hooks::engine::{Engine, with_engine};
use crate::hooks::{policy_store, rules};
use crate::host::base::alloc;
use crate::host::callbacks::info::InfoProvider;
use crate::host::{Ctx, Global, LazyGlobal};
use crate::journal::get_journal;

/// The forms and commands that the module backports on this server.
pub(super) static BACKPORTS: LazyGlobal<RefCell<Vec<String>>> = Global::new_lazy();

pub struct ModuleInfo;

impl InfoProvider for ModuleInfo {
    fn get_fields(ctx: &mut Ctx) -> Vec<(&'static str, String)> {
        with_engine(ctx, collect_fields).unwrap_or_default()
    }
}

fn collect_fields(engine: &mut Engine, ctx: &mut Ctx) -> Vec<(&'static str, String)> {
    let (sweep, digest) = (engine.get_sweep_progress(), engine.policy().digest());
    let audits = background::list_progress(ctx, JobKind::Audit);
    let (allocated_bytes, allocation_count) = alloc::get_usage();
    let gauges = [
        ("pending", engine.count_pending_keys() as u64),
        ("early", engine.get_queue_stats().early_repair_count),
        ("dropped", engine.get_queue_stats().dropped_count),
        ("unjournaled", get_journal(ctx).get_unjournaled_count()),
        ("sweep_running", sweep.is_some().into()),
        ("sweep_scanned", sweep.unwrap_or_default().scanned_count),
        ("sweep_total", sweep.unwrap_or_default().total),
        ("audits_running", audits.len() as u64),
        ("audit_scanned", audits.iter().map(|audit| audit.scanned_count).sum()),
        ("audit_total", audits.iter().map(|audit| audit.total).sum()),
        ("undo_running", background::list_progress(ctx, JobKind::Undo).len() as u64),
        ("observations", engine.observer().iter_observations().count() as u64),
        ("memory", allocated_bytes as u64),
        ("allocations", allocation_count as u64),
        ("direct_strings", ctx.has_direct_access().into()),
    ];
    let mut fields = vec![
        ("rules", engine.policy().rules().len().to_string()),
        // The `x` keeps clients from parsing an all-digit digest as a number.
        ("policy_digest", format!("x{digest:016x}")),
        ("policy_from", rules::get_source_name(ctx).into()),
        ("policy_file", u8::from(policy_store::has_policy_file(ctx)).to_string()),
        ("policy_saved", u8::from(policy_store::is_policy_saved(ctx, digest)).to_string()),
    ];
    let counts = engine.violations().totals().iter_named_counts().chain(gauges);
    fields.extend(counts.map(|(name, count)| (name, count.to_string())));
    let replace_empty_list = |list: String| if list.is_empty() { "none".into() } else { list };
    fields.push(("events", replace_empty_list(ctx.list_subscribed_classes().join(" "))));
    fields.push(("backported", replace_empty_list(BACKPORTS.get(ctx).borrow().join(" "))));
    fields
}
