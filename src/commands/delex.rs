//! `DELEX`: compare-and-delete.

use safestr_core::syntax::condition::{Comparison, Condition};

use super::conditional_set::evaluate_condition;
use super::prelude::*;

pub struct DelEx;

impl Command for DelEx {
    const SPEC: Spec = Spec {
        name: "delex",
        since_version: c"0.1.0",
        summary: c"Deletes a key, if its value or digest meets a condition.",
        complexity: c"O(N) in the length of the value, for a condition on it.",
        arity: -2,
        flags: "write fast",
        categories: c"write string fast",
        keys: KeySpec::First(KeyAccess::Delete),
        args: &[Arg::KEY, Arg::new_one_of(c"condition", &[IFEQ, IFNE, IFDEQ, IFDNE]).optional()],
    };

    fn run(ctx: &mut Ctx, args: Argv) -> Result<Reply> {
        let name = args[1];
        let condition = match args {
            [_, _] => None,
            [_, _, condition, _] => Some(condition),
            _ => return Err(StringError::Arity(Self::SPEC.name).into()),
        };
        // A condition reveals information about the value, so it needs the read permission.
        ctx.check_acl_with_key(Self::SPEC.name, Builtin::Del, &[name], condition.map(|_| name))?;

        let Some(key) = ctx.open_key(name, OpenMode::Write) else { return Ok(Reply::Integer(0)) };
        if let Some(condition) = condition {
            if !key.is_string() {
                return Err(StringError::ConditionOnOtherType.into());
            }
            let comparison = Comparison::from_token(PackedToken::from_option(condition.as_bytes()));
            let comparison = comparison.ok_or(StringError::UnknownCondition)?;
            if !evaluate_condition(Condition::Value(comparison, 3), Some(&key), args)? {
                return Ok(Reply::Integer(0));
            }
        }
        key.delete().map(|()| Reply::Integer(1))
    }
}
