//! Server events: changes of whole databases, of the replication role and of the module list.

use std::ffi::c_void;
use std::ops::RangeInclusive;

use redis_module::raw::*;
use safestr_core::keyspace::event::ServerEvent;
use safestr_core::syntax::builtin::Builtin;

use crate::error::Result;
use crate::host::server::cluster::get_migration_event;
use crate::host::{Ctx, CtxPtr, EntryPoint, SERVER, catch_panic, log_failure, static_str};

#[derive(Clone, Copy)]
pub enum LifecycleEvent {
    Keyspace(ServerEvent),
    /// The server's cron, ten times a second by default.
    Cron,
    Promoted,
    /// The node has become a replica, or the replica of another primary.
    Demoted,
    PrimaryLinkDown,
    /// The fork may be the one that creates a replica's snapshot.
    Forked,
    ReplicaJoined,
    ModulesChanged,
    Shutdown,
}

pub trait LifecycleListener {
    fn handle_event(ctx: &mut Ctx, event: LifecycleEvent);
}

/// Called again when the node becomes a replica.
pub fn register_listener<L: LifecycleListener>(ctx: &mut Ctx) -> Result<()> {
    let events = [
        REDISMODULE_EVENT_CRON_LOOP,
        REDISMODULE_EVENT_FLUSHDB,
        REDISMODULE_EVENT_SWAPDB,
        REDISMODULE_EVENT_LOADING,
        REDISMODULE_EVENT_MODULE_CHANGE,
        REDISMODULE_EVENT_REPLICATION_ROLE_CHANGED,
        REDISMODULE_EVENT_REPLICA_CHANGE,
        REDISMODULE_EVENT_FORK_CHILD,
        REDISMODULE_EVENT_SHUTDOWN,
    ];
    // Each subscription slows down every write, as the server iterates over all of them.
    let link_event = ctx.is_replica().then_some(REDISMODULE_EVENT_MASTER_LINK_CHANGE);
    let mut events = events.into_iter().chain(link_event).chain(get_migration_event());
    events.try_for_each(|event| ctx.subscribe_to_server_event(event, Some(on_server_event::<L>)))
}

unsafe extern "C" fn on_server_event<L: LifecycleListener>(
    _: CtxPtr,
    event: RedisModuleEvent,
    subevent: u64,
    data: *mut c_void,
) {
    use LifecycleEvent::*;
    use ServerEvent::{Flushed, KeysLoaded, Loading, Swapped};
    // SAFETY: the server holds its lock, and each event's data is read as its own type.
    catch_panic(EntryPoint::Lifecycle, || unsafe {
        let ctx = Ctx::from_detached();
        let event = match (event.id, subevent) {
            (REDISMODULE_EVENT_CRON_LOOP, _) => {
                ctx.rearm_overdue_timers();
                Cron
            }
            (REDISMODULE_EVENT_FLUSHDB, REDISMODULE_SUBEVENT_FLUSHDB_END) => {
                let db = (*data.cast::<RedisModuleFlushInfo>()).dbnum;
                Keyspace(Flushed((db >= 0).then_some(db)))
            }
            (REDISMODULE_EVENT_SWAPDB, _) => {
                let swap = &*data.cast::<RedisModuleSwapDbInfo>();
                Keyspace(Swapped(swap.dbnum_first, swap.dbnum_second))
            }
            (
                REDISMODULE_EVENT_LOADING,
                REDISMODULE_SUBEVENT_LOADING_ENDED | REDISMODULE_SUBEVENT_LOADING_FAILED,
            ) => {
                if SERVER.is_valkey() && get_migration_event().is_some() {
                    let ranges = read_valkey_imports(ctx);
                    ctx.set_valkey_imports(ranges);
                }
                Keyspace(KeysLoaded)
            }
            (REDISMODULE_EVENT_LOADING, REDISMODULE_SUBEVENT_LOADING_REPL_START) => {
                // A diskless sync replaces the data without a flush.
                L::handle_event(ctx, Keyspace(Flushed(None)));
                Keyspace(Loading)
            }
            (REDISMODULE_EVENT_LOADING, _) => Keyspace(Loading),
            (
                REDISMODULE_EVENT_REPLICATION_ROLE_CHANGED,
                REDISMODULE_EVENT_REPLROLECHANGED_NOW_MASTER,
            ) => Promoted,
            (REDISMODULE_EVENT_REPLICATION_ROLE_CHANGED, _) => {
                log_failure(register_listener::<L>(ctx));
                Demoted
            }
            (REDISMODULE_EVENT_MASTER_LINK_CHANGE, REDISMODULE_SUBEVENT_MASTER_LINK_DOWN) => {
                PrimaryLinkDown
            }
            (REDISMODULE_EVENT_REPLICA_CHANGE, REDISMODULE_SUBEVENT_REPLICA_CHANGE_ONLINE) => {
                ReplicaJoined
            }
            (REDISMODULE_EVENT_FORK_CHILD, REDISMODULE_SUBEVENT_FORK_CHILD_BORN) => Forked,
            (REDISMODULE_EVENT_SHUTDOWN, _) => Shutdown,
            // The server does not notify a module of its own load.
            (REDISMODULE_EVENT_MODULE_CHANGE, _) => {
                ctx.set_only_module(false);
                ModulesChanged
            }
            (id, _) if ctx.track_migration(id, subevent, data) => Keyspace(KeysLoaded),
            _ => return,
        };
        L::handle_event(ctx, event)
    });
}

/// Returns the slots of the imports that `CLUSTER GETSLOTMIGRATIONS` lists as unfinished.
fn read_valkey_imports(ctx: &mut Ctx) -> Vec<RangeInclusive<u32>> {
    let parse_range = |text: &str| {
        let (start, end) = text.split_once('-')?;
        Some(start.parse().ok()?..=end.parse().ok()?)
    };
    let reply = ctx.call_local(Builtin::Cluster, &[static_str!(ctx, "GETSLOTMIGRATIONS")]).ok();
    let imports = reply.iter().flat_map(|reply| reply.as_view().iter_items()).filter(|&job| {
        job.get_field(b"operation").as_bytes() == b"IMPORT"
            && !matches!(job.get_field(b"state").as_bytes(), b"success" | b"failed" | b"cancelled")
    });
    let texts = imports.flat_map(|job| str::from_utf8(job.get_field(b"slot_ranges").as_bytes()));
    texts.flat_map(str::split_whitespace).filter_map(parse_range).collect()
}
