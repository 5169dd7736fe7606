//! `SAFE.SET`: the `SET` of Redis 8.4, but it cannot lose a TTL by accident.

use safestr_core::policy::violation::{SafeSetDecision, TtlPolicyError::WouldDropTtl};

use super::conditional_set::{check_set_acl, set_key};
use super::prelude::*;

pub struct SafeSet;

impl Command for SafeSet {
    const SPEC: Spec = Spec {
        name: "safe.set",
        summary: c"Sets a string like SET, but refuses to lose its TTL by accident.",
        complexity: c"O(1), or O(N) in the length of the value for a condition on it.",
        arity: -3,
        keys: KeySpec::First(KeyAccess::Modify),
        args: &[
            Arg::KEY,
            VALUE,
            SET_CONDITION,
            GET,
            Arg::new_one_of(c"expiration", &[EX, PX, EXAT, PXAT, KEEPTTL, PERSIST]).optional(),
        ],
        ..Spec::DEFAULT
    };

    fn run(ctx: &mut Ctx, args: Argv) -> Result<Reply> {
        let options = Options::parse(args, 3, Grammar::SafeSet)?;
        check_set_acl(ctx, Self::SPEC.name, args, &options)?;
        let expiry = options.resolve_expiry(args, Self::SPEC.name, get_time)?;
        let decision = check_safe_set(ctx, args[1], expiry)?;
        let expiry = match decision {
            SafeSetDecision::Repair(ttl) => Ok(Expiry::from_ttl(ttl)),
            SafeSetDecision::WouldDropTtl => Err(Error::PolicyViolation(WouldDropTtl)),
            _ => Ok(expiry),
        };
        let (reply, is_key_written) = set_key(ctx, args, &options, expiry)?;
        if is_key_written && matches!(decision, SafeSetDecision::Repair(_)) {
            with_engine(ctx, |engine, ctx| engine.count_repair(ctx, ctx.get_db(), args[1]))?;
        }
        Ok(reply)
    }
}
