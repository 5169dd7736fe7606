//! Applies the rules within one of the module's commands. Unlike the filter, a command knows its
//! client, its database and whether it is in a transaction, and can read the key and refuse.

use safestr_core::engine::Call;
use safestr_core::policy::violation::SafeSetDecision;
use safestr_core::syntax::expiry::Expiry;
use safestr_core::syntax::token::PackedToken;
use safestr_core::syntax::write::Write;

use super::engine::{borrow_engine, release_engine, with_engine};
use crate::error::{Error, Result};
use crate::host::{Argv, Ctx, Str};

/// Applies the rules of the write's built-in command, and prepares the engine for its events.
#[inline(always)]
pub fn check_write(ctx: &mut Ctx, write: &Write, args: Argv) -> Result<()> {
    let (name, builtin) = (write.command.token(), Some(write.command));
    let (client, db) = (Some(ctx.get_client_id()), Some(ctx.get_db()));
    let call = Call { name, builtin, args, write: Some(write), client, db };
    let mut engine = borrow_engine(ctx).ok_or(Error::EngineBusy)?;
    let result = engine.check_command(ctx, &call);
    release_engine(ctx, engine);
    result.map_err(Error::PolicyViolation)
}

#[inline]
pub fn check_safe_set(ctx: &mut Ctx, key: &Str, expiry: Expiry) -> Result<SafeSetDecision> {
    let command = (const { PackedToken::new(b"safe.set") }, Some(ctx.get_client_id()));
    let key = (ctx.get_db(), key);
    let result = with_engine(ctx, |engine, ctx| engine.check_safe_set(ctx, command, key, expiry))?;
    result.map_err(Error::PolicyViolation)
}
