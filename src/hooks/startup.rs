//! Installs the hooks, and dispatches the server's lifecycle events.

use std::cell::Cell;
use std::ffi::CStr;
use std::path::PathBuf;

use safestr_core::keyspace::event::ServerEvent;
use safestr_core::syntax::builtin::Builtin;
use safestr_core::types::Millis;
use xxhash_rust::xxh3::xxh3_64;

use super::engine::{self, get_policy, with_engine};
use super::policy_sync::{self, SyncReason};
use super::primary_ids;
use super::{background, grace_sync, rules};
use crate::error::{Error, Result};
use crate::host::callbacks::lifecycle::{LifecycleEvent, LifecycleListener, register_listener};
use crate::host::callbacks::timer::NextRun;
use crate::host::{Ctx, Global, get_uptime, static_str};
use crate::journal::get_journal;

/// The delay until a node that does not know its role yet is checked again.
const ROLE_RETRY_DELAY_MS: Millis = 10;

/// Identifies this module's commands in the server's command table.
type NamePredicate = fn(&[u8]) -> bool;
static OWN_COMMAND_PREDICATE: Global<Cell<NamePredicate>> = Global::new(Cell::new(|_| false));

/// Creates the engine for this server, and installs no hook yet.
pub fn create_engine(ctx: &mut Ctx, probe_command: &CStr) -> Result<()> {
    let event_support = ctx.set_key_listener::<engine::EngineListener>(probe_command)?;
    engine::reset_engine(ctx, event_support);
    ctx.set_worker(|ctx| {
        if ctx.is_uninitialized_replica() {
            return NextRun::Scheduled(Some(get_uptime() + ROLE_RETRY_DELAY_MS));
        }
        rules::sync_if_due(ctx.select_db_0());
        background::run_slice(ctx)
    });
    Ok(())
}

/// The context of a load has no connection, so this uses the detached context.
pub fn install_hooks(ctx: &mut Ctx, is_own_command: NamePredicate) -> Result<()> {
    let ctx = ctx.as_detached();
    let directory = get_journal_directory(ctx)?;
    rules::activate_initial_rules(ctx)?;
    register_listener::<Hooks>(ctx)?;
    grace_sync::open_journal(ctx, directory);
    OWN_COMMAND_PREDICATE.get(ctx).set(is_own_command);
    refresh_command_table(ctx);
    Ok(())
}

fn refresh_command_table(ctx: &mut Ctx) {
    let table = ctx.read_command_table(OWN_COMMAND_PREDICATE.get(ctx).get());
    _ = with_engine(ctx, |engine, _| engine.set_command_table(table));
}

/// Servers that share a data directory differ in their port, or else in their Unix socket.
fn get_journal_directory(ctx: &mut Ctx) -> Result<PathBuf> {
    let suffix = match ctx.get_info(c"server").get_number(c"tcp_port") {
        0 => {
            let args = [static_str!(ctx, "GET"), static_str!(ctx, "unixsocket")];
            let reply = ctx.call_local(Builtin::Config, &args);
            let socket = reply.as_ref().map(|reply| reply.as_view().get_item(1).as_bytes());
            format!("{:08x}", xxh3_64(socket.unwrap_or_default()) as u32)
        }
        port => port.to_string(),
    };
    // The path is absolute, so that `CONFIG SET dir` does not split the journal.
    std::path::absolute(format!("safestr-journal-{suffix}")).map_err(Error::Journal)
}

struct Hooks;

impl LifecycleListener for Hooks {
    fn handle_event(ctx: &mut Ctx, event: LifecycleEvent) {
        use LifecycleEvent::*;
        match event {
            Keyspace(event @ ServerEvent::KeysLoaded) => {
                engine::handle_server_event(ctx, event);
                grace_sync::resume_saved_keys(ctx);
                if ctx.sum_db_field("expires") > 0 {
                    get_journal(ctx).mark_loaded_ttls();
                }
            }
            Keyspace(event) => engine::handle_server_event(ctx, event),
            Cron => {
                // There is no load event if the module is loaded at run time.
                grace_sync::resume_saved_keys(ctx);
                get_journal(ctx).flush_blocks();
                let has_rules = get_policy(ctx).is_ok_and(|policy| policy.rules().len() > 0);
                // A replica can also become a primary by a restart, which raises no event.
                if ctx.is_replica() && has_rules {
                    get_journal(ctx).mark_replica();
                }
                primary_ids::record_if_due(ctx);
                rules::sync_if_due(ctx.select_db_0());
                if policy_sync::is_repeat_due(ctx, has_rules) {
                    rules::send_policy(ctx.select_db_0());
                }
            }
            ModulesChanged => refresh_command_table(ctx),
            Promoted => {
                get_journal(ctx).mark_replica();
                primary_ids::record_former_primary(ctx);
                policy_sync::refresh_replica_state(ctx);
                rules::handle_role_change(ctx);
                engine::handle_server_event(ctx, ServerEvent::Promoted);
            }
            Demoted => rules::handle_role_change(ctx),
            PrimaryLinkDown => rules::handle_link_down(ctx),
            Forked if ctx.is_exporting_on_valkey() => {}
            Forked => policy_sync::request_sync(ctx, SyncReason::Fork),
            ReplicaJoined => policy_sync::request_sync(ctx, SyncReason::ReplicaJoined),
            Shutdown => {
                let keys = grace_sync::get_keys_to_save(ctx);
                get_journal(ctx).shut_down(keys);
            }
        }
    }
}
