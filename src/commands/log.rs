//! `SAFE.LOG`: recent violations, and the clients that caused them.

use safestr_core::engine::violation_log::ViolationGroup;
use safestr_core::policy::observation::Observation;
use safestr_core::syntax::token::parse_integer;

use super::prelude::*;

const DEFAULT_COUNT: usize = 10;
const RESET_ARG: Arg = Arg::new_keyword(c"reset", c"RESET");
const OBSERVATIONS: Arg = Arg::new_keyword(c"observations", c"OBSERVATIONS");

pub struct Log;

impl Command for Log {
    const SPEC: Spec = Spec {
        name: "safe.log",
        summary: c"Lists recent violations of the TTL rules, grouped and counted.",
        complexity: c"O(N) in the number of entries.",
        arity: -1,
        args: &[Arg::new_one_of(
            c"operation",
            &[Arg::new_integer(c"count"), RESET_ARG, OBSERVATIONS],
        )
        .optional()],
        ..ADMIN_SPEC
    };

    fn run(ctx: &mut Ctx, args: Argv) -> Result<Reply> {
        ctx.authorize_report()?;
        let denied_dbs = ctx.list_denied_dbs();
        let count = match args {
            [_] => DEFAULT_COUNT,
            [_, argument] if argument.as_bytes().eq_ignore_ascii_case(b"reset") => {
                with_engine(ctx, |engine, _| {
                    engine.violations().clear_groups();
                    engine.observer().clear();
                })?;
                return Ok(Reply::Ok);
            }
            [_, argument] if argument.as_bytes().eq_ignore_ascii_case(b"observations") => {
                return with_engine(ctx, |engine, _| {
                    let entries = engine.observer().iter_observations();
                    let entries = entries.filter(|entry| !denied_dbs.contains(&entry.db));
                    Reply::Array(entries.map(describe_observation).collect())
                });
            }
            [_, argument] => parse_integer(argument.as_bytes())
                .and_then(|count| count.try_into().ok())
                .ok_or(Error::Usage("give a count of 0 or more, RESET or OBSERVATIONS"))?,
            _ => return Err(StringError::Arity(Self::SPEC.name).into()),
        };
        with_engine(ctx, |engine, _| {
            let groups = engine.violations().iter_groups();
            let groups = groups.filter(|group| !denied_dbs.contains(&group.db));
            Reply::Array(groups.take(count).map(describe_group).collect())
        })
    }
}

fn describe_observation(observation: &Observation) -> Reply {
    Reply::Map(vec![
        ("behavior", Reply::from_bytes(observation.behavior.name())),
        ("key", Reply::from_bytes(&observation.key)),
        ("db", Reply::Integer(observation.db.into())),
        ("type", Reply::from_bytes(observation.key_type.name())),
        ("count", Reply::from_count(observation.count)),
    ])
}

fn describe_group(group: &ViolationGroup) -> Reply {
    let client = group.source.client.as_deref();
    Reply::Map(vec![
        ("count", Reply::from_count(group.count)),
        ("rule", Reply::from_bytes(&group.rule.pattern)),
        ("command", Reply::Bulk(group.source.command.to_vec())),
        ("outcome", Reply::from_bytes(group.outcome.name())),
        ("key", Reply::from_bytes(&group.key)),
        ("age-seconds", Reply::Integer((get_uptime() - group.uptime) / 1000)),
        ("client", Reply::from_optional_bytes(client.map(|client| &client.info.address))),
        ("user", Reply::from_optional_bytes(client.map(|client| &client.info.user))),
        ("db", Reply::Integer(group.db.into())),
        ("name", Reply::from_optional_bytes(client.and_then(|client| client.get_name()))),
    ])
}
