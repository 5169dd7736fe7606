//! Conditional string writes, which `SET`, `SAFE.SET` and `MSETEX` share.
//!
//! The condition is evaluated first, and the write is then that of the built-in `SET`. So a failed
//! condition only reads, and replicas get a plain `SET` with an absolute deadline.

use safestr_core::syntax::condition::Condition;

use super::prelude::*;
use crate::host::data::set::TtlUpdate;

/// Checks the caller's ACL for `SET`. A condition on the value reveals it, so it counts as `GET`.
#[inline]
pub fn check_set_acl(ctx: &mut Ctx, name: &str, args: Argv, options: &Options) -> Result<()> {
    let set_args = [args[1], args[2], static_str!(ctx, "GET")];
    ctx.check_acl(name, Builtin::Set, &set_args[..2 + usize::from(options.reads_value())])
}

/// The `SET` of Redis 8.4. Returns the reply, and whether it wrote. An error in `expiry` is
/// returned only if the condition is met.
#[inline]
pub fn set_key(
    ctx: &mut Ctx,
    args: Argv,
    options: &Options,
    expiry: Result<Expiry>,
) -> Result<(Reply, bool)> {
    let needs_key = options.condition.is_some() || options.get;
    let key = if needs_key { ctx.open_key(args[1], OpenMode::Write) } else { None };
    if options.reads_value() && key.as_ref().is_some_and(|key| !key.is_string()) {
        return Err(StringError::WrongType.into());
    }
    let check_condition = |condition| evaluate_condition(condition, key.as_ref(), args);
    let is_met = options.condition.map_or(Ok(true), check_condition)?;
    let reply = match &key {
        Some(key) if options.get => Reply::from_bytes(key.read_value()?),
        _ if is_met && !options.get => Reply::Ok,
        _ => Reply::Nil,
    };
    if is_met {
        let (value, ttl) = (args[2], TtlUpdate::from(expiry?));
        let result = key.map(|key| key.set_string(value, ttl));
        result.unwrap_or_else(|| ctx.set_string(args[1], value, ttl))?;
    }
    Ok((reply, is_met))
}

/// Sets every key of `write` to the argument after it, or none of them. Returns whether it wrote.
pub fn set_all_keys(ctx: &mut Ctx, args: Argv, write: &Write) -> Result<bool> {
    // The cluster has checked only the first key. A built-in command with all the keys fails unless
    // this node has them all, which it may not in a migrating slot.
    let indexes = write.get_key_indexes();
    if SERVER.routes_by_first_key() && indexes.len() > 1 {
        let keys: Vec<_> = indexes.clone().map(|index| args[index]).collect();
        ctx.call_local(Builtin::Exists, &keys)?;
    }
    for index in indexes.clone() {
        let Some(condition) = write.options.condition else { break };
        let key = ctx.open_key(args[index], OpenMode::Write);
        if !evaluate_condition(condition, key.as_ref(), args)? {
            return Ok(false);
        }
    }
    // All the keys get the same deadline.
    let ttl = TtlUpdate::from(write.expiry);
    for index in indexes {
        ctx.set_string(args[index], args[index + 1], ttl)?;
    }
    Ok(true)
}

/// For a condition on the value, the key must be a string.
#[inline]
pub fn evaluate_condition(condition: Condition, key: Option<&Key>, args: Argv) -> Result<bool> {
    match (condition, key) {
        (Condition::Missing, _) => Ok(key.is_none()),
        (Condition::Exists, _) => Ok(key.is_some()),
        (Condition::Value(comparison, _), None) => Ok(comparison.is_negated()),
        (Condition::Value(comparison, operand), Some(key)) => {
            comparison.is_match(args[operand].as_bytes(), key.get_length(), || key.read_value())
        }
    }
}
