//! Replicates a primary's rules.
//!
//! The rules are sent in the replication stream, in order with the writes, as the argument of a
//! `PING`. A replica without the module ignores it, and it reaches neither the AOF nor the RDB. A
//! client cannot forge it: unlike a `PUBLISH`, a client's `PING` is never replicated.
//!
//! A primary sends its whole policy when a replica joins. It gets no event when a replica joins one
//! of its replicas, so it also repeats the policy. Each message counts as a change for the save
//! points, so an idle primary stops repeating once every replica has confirmed the last message.
//! Such a replica requests a repeat when it needs one.
//!
//! A replica can send its primary only acknowledgements, so a signal is a burst of them with one
//! offset. One signal confirms a message, and more than one for each replica is a request.

use std::cell::Cell;

use safestr_core::syntax::builtin::Builtin;
use safestr_core::types::Millis;

use self::SyncOperation::{Del, Load, Set};
use crate::host::{Ctx, Global, LazyGlobal, SERVER, get_uptime, static_str};

/// The start of each message. An operation, a newline and policy text follow.
pub const PREFIX: &[u8] = b"safestr-policy ";
const MIN_REPEAT_INTERVAL_MS: Millis = 5_000;
/// Limits how often a long policy is repeated.
const MAX_SYNC_BYTES_PER_MS: usize = 20;
/// An idle replica sends one acknowledgement a second.
const ACKS_PER_SIGNAL: u32 = 16;
/// One of them may be counted as a confirmation that this replica never sent.
const SIGNALS_PER_REQUEST: u32 = 2;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SyncOperation {
    /// Replaces all rules.
    Load,
    Set,
    Del,
}

/// Why the whole policy must be sent, in increasing order of priority.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum SyncReason {
    /// The server has forked, possibly for the snapshot of a replica.
    Fork,
    ReplicaJoined,
    PolicyChanged,
}

#[derive(Default)]
struct State {
    pending_reason: Cell<Option<SyncReason>>,
    /// The earliest uptime at which the policy is repeated.
    next_repeat_time: Cell<Millis>,
    /// The signals received since the whole policy was last sent.
    signal_count: Cell<u64>,
    /// The replication offset before that message. Signals below it confirm an older message.
    message_offset: Cell<i64>,
    /// This replica confirms once per tick, so several messages in one transaction count as one.
    has_sent_confirmation: Cell<bool>,
    /// This replica must still request a repeat from its primary.
    has_request: Cell<bool>,
    /// A node that has never had a rule repeats its policy only on request.
    has_had_rules: Cell<bool>,
    /// `rdb_changes_since_last_save` at the previous tick, once a repeat is due.
    change_count: Cell<Option<u64>>,
    has_replicas: Cell<bool>,
    /// The offset of the last acknowledgement, and how many had it since the last tick.
    acknowledgements: Cell<(i64, u32)>,
}

static STATE: LazyGlobal<State> = Global::new_lazy();

/// Indexed by `SyncOperation`.
const HEADERS: [(SyncOperation, &[u8]); 3] = [(Load, b"load\n"), (Set, b"set\n"), (Del, b"del\n")];

/// `None` for a message that only a later release can parse.
pub fn parse_message(message: &[u8]) -> Option<(SyncOperation, &[u8])> {
    let body = message.strip_prefix(PREFIX)?;
    HEADERS.iter().find_map(|&(operation, header)| Some((operation, body.strip_prefix(header)?)))
}

/// Whether a replica is connected or can resume. It is refreshed whenever one starts to sync.
pub fn has_replicas(ctx: &Ctx) -> bool {
    STATE.get(ctx).has_replicas.get()
}

/// Schedules the timer to send the whole policy, before any client gets its next reply.
pub fn request_sync(ctx: &mut Ctx, reason: SyncReason) {
    STATE.get(ctx).pending_reason.update(|pending_reason| pending_reason.max(Some(reason)));
    ctx.schedule_worker(get_uptime());
}

/// Counts a `REPLCONF ACK` that has reached this node.
pub fn count_acknowledgement(ctx: &Ctx, offset: i64) {
    let state = STATE.get(ctx);
    let (last_offset, count) = state.acknowledgements.get();
    let count = if offset == last_offset { count.saturating_add(1) } else { 1 };
    state.acknowledgements.set((offset, count));
    let is_current = || offset >= state.message_offset.get() || ctx.is_replica();
    if count % ACKS_PER_SIGNAL == 0 && is_current() {
        state.signal_count.update(|count| count + 1);
    }
}

fn send_signals(ctx: &mut Ctx, count: u32) {
    let args = [static_str!(ctx, "GETACK"), static_str!(ctx, "*")];
    (0..count * ACKS_PER_SIGNAL)
        .for_each(|_| _ = ctx.as_detached().call_local(Builtin::ReplConf, &args));
}

/// Called on a replica for each message of its primary.
pub fn confirm_message(ctx: &mut Ctx, message: &[u8]) {
    if let Some((Load, _)) = parse_message(message) {
        let state = STATE.get(ctx);
        state.has_request.set(false);
        state.signal_count.set(0);
        send_signals(ctx, (!state.has_sent_confirmation.replace(true)).into());
    }
}

pub fn has_request(ctx: &Ctx) -> bool {
    STATE.get(ctx).has_request.get()
}

/// Must run within a command of the primary if `Ctx::has_threaded_primary_link`.
pub fn send_request(ctx: &mut Ctx) {
    if STATE.get(ctx).has_request.take() {
        send_signals(ctx, SIGNALS_PER_REQUEST);
    }
}

/// Called by the server's cron. Returns whether to repeat the policy. A replica forwards requests
/// to its primary instead.
pub fn is_repeat_due(ctx: &mut Ctx, has_rules: bool) -> bool {
    let state = STATE.get(ctx);
    state.acknowledgements.take();
    state.has_sent_confirmation.take();
    let is_requested = |ctx: &Ctx| {
        state.signal_count.get() > 0 && state.signal_count.get() > count_connected_replicas(ctx)
    };
    if ctx.is_replica() {
        if is_requested(ctx) {
            state.signal_count.set(0);
            state.has_request.set(true);
        }
        if has_request(ctx) && !ctx.has_threaded_primary_link() {
            send_request(ctx);
        }
        return false;
    }
    // On Valkey, replicating a command without a key can abort a slot export.
    let is_early = get_uptime() < state.next_repeat_time.get();
    if is_early || !has_replicas(ctx) || ctx.is_exporting_on_valkey() {
        return false;
    }
    let has_writes = state.has_had_rules.get() && {
        let count = ctx.count_unsaved_changes();
        state.change_count.replace(Some(count)).is_some_and(|previous_count| previous_count < count)
    };
    let replica_count = count_connected_replicas(ctx);
    let is_unconfirmed = has_rules && state.signal_count.get() < replica_count;
    replica_count > 0 && (has_writes || is_unconfirmed || is_requested(ctx))
}

/// Whether `request_sync` has been called, and a replica needs the whole policy now.
pub fn is_sync_due(ctx: &Ctx) -> bool {
    let state = STATE.get(ctx);
    let Some(reason) = state.pending_reason.get() else { return false };
    let is_replica = ctx.is_replica();
    if !is_replica && !ctx.may_replicate() {
        return false;
    }
    state.pending_reason.set(None);
    refresh_replica_state(ctx);
    if is_replica && reason == SyncReason::ReplicaJoined {
        state.has_request.set(true);
    }
    // The rules must precede the writes that follow a replica's snapshot.
    !is_replica
        && (reason != SyncReason::Fork || ctx.get_info(c"replication").has_syncing_replica())
}

pub fn refresh_replica_state(ctx: &Ctx) {
    let has_backlog = ctx.get_info(c"replication").get_number(c"repl_backlog_active") == 1;
    STATE.get(ctx).has_replicas.set(has_backlog);
}

pub fn count_connected_replicas(ctx: &Ctx) -> u64 {
    ctx.get_info(c"replication").get_number(c"connected_slaves")
}

pub fn record_first_rule(ctx: &Ctx) {
    STATE.get(ctx).has_had_rules.set(true);
}

/// Does nothing on a replica, which forwards its primary's stream unchanged.
///
/// Only a command of this module or background work may call this. Within a built-in command, the
/// server would treat that command as a write and replicate it too, even `CONFIG SET` or `PSYNC`.
pub fn send_message(ctx: &mut Ctx, operation: SyncOperation, get_text: impl FnOnce() -> Vec<u8>) {
    let state = STATE.get(ctx);
    if !ctx.may_replicate() {
        return state.pending_reason.set(Some(SyncReason::PolicyChanged));
    }
    refresh_replica_state(ctx);
    if !has_replicas(ctx) || !SERVER.has_command(Builtin::Ping) {
        return;
    }
    let text = get_text();
    if operation == Load {
        let interval = MIN_REPEAT_INTERVAL_MS.max((text.len() / MAX_SYNC_BYTES_PER_MS) as Millis);
        state.next_repeat_time.set(get_uptime() + interval);
        state.signal_count.set(0);
        let offset = ctx.get_info(c"replication").get_number(c"master_repl_offset");
        state.message_offset.set(offset as i64);
    }
    state.change_count.set(None);
    ctx.replicate_ping(&[PREFIX, HEADERS[operation as usize].1, &text].concat());
}
