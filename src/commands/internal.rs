//! Internal commands, for operations that the module API does not provide.

use std::ffi::CStr;

use super::prelude::*;
use crate::hooks::filter::{ROUTE_CROSSSLOT, ROUTE_PING};
use crate::hooks::{grace_sync, policy_sync, rules};

pub const PROBE_COMMAND: &CStr = c"safe.probe";

pub struct Probe;

impl Command for Probe {
    const SPEC: Spec = Spec {
        name: "safe.probe",
        since_version: c"0.2.0",
        summary: c"Internal. Tests at load whether keyspace events leave a client in its database.",
        arity: 1,
        categories: c"admin dangerous",
        ..ADMIN_SPEC
    };

    fn run(ctx: &mut Ctx, _: Argv) -> Result<Reply> {
        Ok(Reply::Integer(ctx.raise_probe_event().into()))
    }
}

pub struct CrossSlot;

impl Command for CrossSlot {
    const SPEC: Spec = Spec {
        name: ROUTE_CROSSSLOT,
        summary: c"Internal. Makes the server refuse an MSETEX whose keys are in several slots.",
        arity: -3,
        flags: "write",
        categories: c"write string",
        keys: KeySpec::SlotOnly,
        args: &[Arg::new_string(c"argument").repeated()],
        ..Probe::SPEC
    };

    fn run(_: &mut Ctx, _: Argv) -> Result<Reply> {
        Err(Error::CrossSlot)
    }
}

pub struct Ping;

impl Command for Ping {
    const SPEC: Spec = Spec {
        name: ROUTE_PING,
        summary:
            c"Internal. Runs a PING, which from a primary carries its TTL rules or a key in grace.",
        arity: -1,
        flags: "allow-loading allow-stale",
        categories: c"connection",
        args: &[Arg::new_string(c"message").optional()],
        ..Probe::SPEC
    };

    fn run(ctx: &mut Ctx, args: Argv) -> Result<Reply> {
        let (state, message) = (ctx.get_state(), args.get(1).map(|message| message.as_bytes()));
        // On Redis 6.2, a client's script can be replicated verbatim.
        if state.is_replicated && state.is_replica && !state.is_in_script {
            match message.map(|message| (message, message.strip_prefix(grace_sync::PREFIX))) {
                Some((_, Some(key))) => grace_sync::receive_key(ctx, key)?,
                Some((message, None)) => rules::apply_primary_message(ctx, message)?,
                None => policy_sync::send_request(ctx),
            }
        }
        Ok(message.map_or(Reply::Status("PONG".into()), Reply::from_bytes))
    }
}
