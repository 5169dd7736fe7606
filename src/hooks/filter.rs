//! The filter's handling of a built-in command. A command that obeys the rules stays unchanged.
//!
//! A filter cannot refuse a command. If a rule may refuse it, or the server lacks its form, the
//! filter renames it to a `safe.route.*` command. The server may filter a paused command twice, so
//! no route applies to an already routed command.

use std::cell::Cell;

use safestr_core::engine::Call;
use safestr_core::keyspace::NameArgs;
use safestr_core::syntax::Args;
use safestr_core::syntax::builtin::{Builtin, Layout};
use safestr_core::syntax::condition::Comparison;
use safestr_core::syntax::expiry::ExpiryUnit;
use safestr_core::syntax::options::{Grammar, Options, find_msetex_pairs};
use safestr_core::syntax::token::{PackedToken, parse_integer};
use safestr_core::syntax::write::{Target, Write};

use super::engine::{borrow_engine, release_engine, with_engine};
use super::{grace_sync, policy_sync};
use crate::host::callbacks::filter::{self, CommandId, Filter, FilterArgs, run_out_of_line};
use crate::host::server::cluster::get_key_slot;
use crate::host::{Ctx, Global, LongDouble, OwnedStr, SERVER, get_wall_time, shared_str};

/// Takes `SET`'s arguments unchanged, so that it also works in a script.
pub const ROUTE_SET: &str = "safe.route.set";
/// These two take the built-in command's name as their last argument. They differ in ACL category.
pub const ROUTE_STRING: &str = "safe.route.string";
pub const ROUTE_EXPIRE: &str = "safe.route.expire";
/// Makes the server check all keys of an `MSETEX` whose keys are in several slots.
pub const ROUTE_CROSSSLOT: &str = "safe.route.crossslot";
/// Receives a primary's rules and keys in grace, which are replicated as a `PING`.
pub const ROUTE_PING: &str = "safe.route.ping";

/// The client of the last `CONFIG`, on servers that pass it to the filter.
static CONFIG_CLIENT_ID: Global<Cell<Option<u64>>> = Global::new(Cell::new(None));

pub(super) fn take_config_client(ctx: &Ctx) -> Option<u64> {
    CONFIG_CLIENT_ID.get(ctx).take()
}

/// A replica needs the filter to receive its primary's rules.
pub(super) fn update_filter(ctx: &mut Ctx) {
    let needs_commands = with_engine(ctx, |engine, _| engine.needs_commands()).unwrap_or(true);
    let is_needed = needs_commands || ctx.is_replica() || !SERVER.list_missing_forms().is_empty();
    filter::set_filter_enabled::<Router>(ctx, is_needed);
}

struct Router;

impl Filter for Router {
    /// Each branch inlines `check_command`, so the compiler removes what cannot apply there.
    #[inline(always)]
    fn filter_command(ctx: &mut Ctx, args: &mut FilterArgs, id @ (_, builtin): CommandId) {
        if builtin == Some(Builtin::Set)
            && let Some(write) = Write::parse_timed_set(args)
        {
            check_command(ctx, args, (Builtin::Set.token(), Some(Builtin::Set)), |_| Some(write))
        } else if let Some(builtin) = builtin.filter(|builtin| builtin.get_layout().is_some()) {
            let parse =
                |args: &FilterArgs| Write::parse::<LongDouble, _>(builtin, args, get_wall_time);
            run_out_of_line(move || match builtin {
                Builtin::Set if is_plain_backport(args) => {
                    args.replace_arg(0, shared_str!(ctx, ROUTE_SET))
                }
                _ => check_command(ctx, args, id, parse),
            })
        } else {
            check_command(ctx, args, id, |_| None)
        }
    }
}

#[inline(always)]
fn check_command(
    ctx: &mut Ctx,
    args: &mut FilterArgs,
    id @ (name, builtin): CommandId,
    parse: impl FnOnce(&FilterArgs) -> Option<Write>,
) {
    match builtin {
        Some(Builtin::Ping) => return route_ping(ctx, args),
        Some(Builtin::ReplConf) => return observe_replconf(ctx, args),
        Some(Builtin::Config) => CONFIG_CLIENT_ID.get(ctx).set(args.get_client_id()),
        _ => {}
    }
    // If the engine is borrowed, the command is not refused, and its events are deferred.
    let Some(mut engine) = borrow_engine(ctx).filter(|engine| engine.needs_commands()) else {
        route_backport(ctx, args, id, None);
        return;
    };
    let write = parse(args);
    if route_backport(ctx, args, id, write.as_ref()) {
        return;
    }
    let client = args.get_client_id();
    let call = Call { name, builtin, args: &*args, write: write.as_ref(), client, db: None };
    match (engine.check_command(ctx, &call), &write) {
        (Err(_), Some(write)) if can_route(ctx, args, write) => route_write(ctx, args, write),
        (Err(_), _) => engine.track_unrouted_command(ctx, &call),
        _ => {}
    }
    release_engine(ctx, engine);
}

#[cold]
fn observe_replconf(ctx: &Ctx, args: &FilterArgs) {
    if args.len() >= 3
        && args.get_bytes(1) == b"ACK"
        && let Some(offset) = parse_integer(args.get_bytes(2))
    {
        policy_sync::count_acknowledgement(ctx, offset);
    }
}

/// Before Redis 7.2 the filter cannot identify the primary, so the command checks that again.
fn route_ping(ctx: &Ctx, args: &mut FilterArgs) {
    let prefixes = [policy_sync::PREFIX, grace_sync::PREFIX];
    // The primary's periodic `PING` is a safe point at which to send it a request.
    let may_send_request = || args.get_client_id().is_some() && !ctx.get_state().is_in_script;
    let is_routed = match args.len() {
        1 => policy_sync::has_request(ctx) && may_send_request(),
        len => len == 2 && prefixes.iter().any(|prefix| args.get_bytes(1).starts_with(prefix)),
    };
    let is_connection = || args.get_client_id().and_then(|id| ctx.get_user_name(id)).is_some();
    if is_routed && ctx.is_replica() && !is_connection() {
        args.replace_arg(0, shared_str!(ctx, ROUTE_PING));
    }
}

/// Routes a form that the server lacks, and returns whether it did. `write` is the parsed command.
#[inline(always)]
fn route_backport(ctx: &Ctx, args: &mut FilterArgs, id: CommandId, write: Option<&Write>) -> bool {
    let (name, builtin) = id;
    let route = match builtin.and_then(Builtin::get_layout) {
        Some(Layout::Set) => {
            let is_missing = match write {
                Some(write) => !SERVER.supports_options(&write.options),
                // An invalid expiry must get Redis 8.4's error, not the server's "syntax error".
                None => needs_backport(args),
            };
            is_missing.then(|| shared_str!(ctx, ROUTE_SET))
        }
        Some(Layout::Expire(_)) if !SERVER.has_redis_7_options() && args.len() > 3 => {
            // A script allows no new argument, so the name is appended to the last option.
            let last_index = args.len() - 1;
            let last_arg = [args.get_bytes(last_index), args.get_bytes(0)].join(&b' ');
            args.replace_arg(last_index, OwnedStr::new(&last_arg));
            Some(shared_str!(ctx, ROUTE_EXPIRE))
        }
        None if name == const { Builtin::MSetEx.token() } => find_msetex_pairs(args)
            .is_ok_and(|pairs| needs_slot_check(args, pairs))
            .then(|| shared_str!(ctx, ROUTE_CROSSSLOT)),
        _ => None,
    };
    route.map(|route| args.replace_arg(0, route)).is_some()
}

/// Matches the usual compare-and-set, `SET key value IF… operand [EX n]`, without the full parse
/// that its route would repeat.
#[inline(always)]
fn is_plain_backport(args: &FilterArgs) -> bool {
    let get_token = |index| PackedToken::from_option(args.get_bytes(index));
    let (len, is_missing) = (args.len(), |comparison| !SERVER.has_condition(comparison));
    matches!(len, 5 | 7)
        && Comparison::from_token(get_token(3)).is_some_and(is_missing)
        && (len == 5 || ExpiryUnit::from_token(get_token(5)).is_some())
}

/// Parses a `SET` only if an argument before the last may be `IF…`, `NX` or `GET`.
#[inline(never)]
fn needs_backport(args: &FilterArgs) -> bool {
    let may_match =
        |index| matches!(args.get_bytes(index), [b'i' | b'I' | b'g' | b'G' | b'n' | b'N', ..]);
    (3..args.len().saturating_sub(1)).any(may_match)
        && Options::parse(args, 3, Grammar::Set)
            .is_ok_and(|options| !SERVER.supports_options(&options))
}

/// Whether the keys are in several slots, on a cluster that would check only the first key.
fn needs_slot_check(args: &FilterArgs, pairs: std::ops::Range<usize>) -> bool {
    let get_slot = |index| get_key_slot(NameArgs::get_name(args, index));
    SERVER.routes_by_first_key()
        && pairs.clone().step_by(2).skip(1).any(|index| get_slot(index) != get_slot(pairs.start))
}

#[inline(always)]
fn can_route(ctx: &Ctx, args: &FilterArgs, write: &Write) -> bool {
    write.command == Builtin::Set
        || (args.can_append_arg(ctx) && !needs_slot_check(args, write.key_range.clone()))
}

/// Only the routed command can determine whether it is in a `MULTI`, where `reject` acts as
/// `repair`.
#[inline(always)]
fn route_write(ctx: &Ctx, args: &mut FilterArgs, write: &Write) {
    if write.command == Builtin::Set {
        return args.replace_arg(0, shared_str!(ctx, ROUTE_SET));
    }
    if write.command == Builtin::MSetEx {
        // A route's first argument must be a key, so `numkeys` moves to the end.
        let key_count = args.get_bytes(1).to_vec();
        args.append_arg(ctx, &key_count);
        args.replace_arg(1, OwnedStr::new(args.get_bytes(2)));
    }
    args.append_arg(ctx, write.command.name().as_bytes());
    let route = if write.get_target() == Target::AnyType { ROUTE_EXPIRE } else { ROUTE_STRING };
    args.replace_arg(0, OwnedStr::new(route.as_bytes()));
}
