//! `SAFE.UNDO`: reverts the repairs and sweeps of the keys that match.

use safestr_core::engine::undo::{self, RunMode};
use safestr_core::policy::rule::escape_bytes;
use safestr_core::policy::text::parse_db;
use safestr_core::syntax::token::keywords;

use super::prelude::*;
use crate::hooks::{rules, undo::start_undo};

pub struct Undo;

impl Command for Undo {
    const SPEC: Spec = Spec {
        name: "safe.undo",
        since_version: c"0.2.0",
        summary: c"Reverts the TTLs that rules set on matching keys. Blocks only its caller.",
        complexity: c"O(N) in the number of keys, in the background.",
        arity: -2,
        flags: "admin deny-script",
        args: &[Arg::PATTERN, DB, Arg::new_keyword(c"dryrun", c"DRYRUN").optional()],
        ..ADMIN_SPEC
    };

    fn run(ctx: &mut Ctx, args: Argv) -> Result<Reply> {
        keywords!(DB DRYRUN);
        ctx.authorize_config_change()?;
        let (pattern, mut db_filter, mut mode) = (args[1].as_bytes(), None, RunMode::Apply);
        let mut arguments = args[2..].iter().map(|argument| argument.as_bytes());
        while let Some(argument) = arguments.next() {
            match PackedToken::from_option(argument) {
                DRYRUN => mode = RunMode::DryRun,
                DB => db_filter = Some(parse_db(arguments.next().ok_or(StringError::Syntax)?)?),
                _ => return Err(StringError::Syntax.into()),
            }
        }
        let glob = parse_pattern(pattern)?;
        check_db(ctx, db_filter)?;
        if mode == RunMode::Apply {
            SERVER.require_command(Builtin::Persist)?;
            SERVER.require_command(Builtin::PExpireAt)?;
            if ctx.is_replica() {
                return Err(Error::ReadOnly);
            }
        }
        let denied_dbs = ctx.list_denied_dbs();
        let mut dbs: Vec<_> = ctx.list_databases().into_iter().map(|(db, _)| db).collect();
        dbs.retain(|db| db_filter.unwrap_or(*db) == *db && !denied_dbs.contains(db));
        let db_text = db_filter.map(|db| format!(" in db {db}")).unwrap_or_default();
        let (pattern, caller) = (escape_bytes(pattern), rules::describe_caller(ctx));
        let description = format!("undo of '{pattern}'{db_text} by {caller}");
        start_undo(ctx, undo::Undo::new(glob, dbs, mode), description)
    }
}
