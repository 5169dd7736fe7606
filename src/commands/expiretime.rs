//! `EXPIRETIME` and `PEXPIRETIME`: a key's deadline.

use safestr_core::types::Millis;

use super::prelude::*;

pub struct ExpireTime;
pub struct PExpireTime;

impl Command for ExpireTime {
    const SPEC: Spec = Spec {
        name: "expiretime",
        since_version: c"0.2.0",
        summary: c"Returns the Unix time at which a key expires, in seconds.",
        flags: "readonly fast",
        categories: c"read keyspace fast",
        keys: KeySpec::First(KeyAccess::Read),
        args: &[Arg::KEY],
        ..Spec::DEFAULT
    };

    fn run(ctx: &mut Ctx, args: Argv) -> Result<Reply> {
        read_deadline(ctx, Self::SPEC.name, args, 1_000)
    }
}

impl Command for PExpireTime {
    const SPEC: Spec = Spec {
        name: "pexpiretime",
        summary: c"Returns the Unix time at which a key expires, in milliseconds.",
        ..ExpireTime::SPEC
    };

    fn run(ctx: &mut Ctx, args: Argv) -> Result<Reply> {
        read_deadline(ctx, Self::SPEC.name, args, 1)
    }
}

fn read_deadline(ctx: &mut Ctx, command_name: &str, args: Argv, unit_ms: Millis) -> Result<Reply> {
    ctx.check_acl(command_name, Builtin::Ttl, &args[1..])?;
    let deadline = ctx.open_key(args[1], OpenMode::ReadNoTouch).map(|key| key.get_deadline());
    Ok(Reply::Integer(match deadline {
        None => -2,
        Some(None) => -1,
        Some(Some(deadline)) => deadline.saturating_add(unit_ms / 2) / unit_ms,
    }))
}
