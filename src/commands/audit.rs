//! `SAFE.AUDIT`: reports the keys without a TTL, their memory, and what a policy would change.

use std::ffi::CString;
use std::rc::Rc;

use safestr_core::audit::{Options, Report, ServerInfo, Value};
use safestr_core::policy::Policy;
use safestr_core::policy::text::{self, parse_db};
use safestr_core::syntax::token::keywords;

use super::prelude::*;
use crate::hooks::audit::{RenderFn, start_audit};

pub struct Audit;

impl Command for Audit {
    const SPEC: Spec = Spec {
        name: "safe.audit",
        summary: c"Reports on the TTLs in every database. Blocks only its caller.",
        complexity: c"O(N) in the number of keys, in the background.",
        arity: -1,
        args: &[
            MATCH,
            DB,
            Arg::new_string(c"rules").with_token(c"RULES").optional(),
            Arg::new_string(c"n").with_token(c"TOP").optional(),
            Arg::new_keyword(c"text", c"TEXT").optional(),
        ],
        flags: "admin deny-script",
        ..ADMIN_SPEC
    };

    fn run(ctx: &mut Ctx, args: Argv) -> Result<Reply> {
        keywords!(MATCH DB RULES TOP TEXT);
        ctx.authorize_report()?;
        let dbs: Vec<_> = ctx.list_databases().into_iter().map(|(db, _)| db).collect();
        let mut options = Options {
            policy: get_policy(ctx)?,
            may_have_field_ttls: ctx.may_have_field_ttls(&dbs),
            usage_omits_names: SERVER.usage_omits_names(),
            time: get_time(),
            server: read_server_info(ctx),
            is_replica: ctx.get_server_state().is_replica,
            has_module: true,
            observations: with_engine(ctx, |engine, _| {
                engine.observer().iter_observations().cloned().collect()
            })?,
            ..Options::default()
        };
        let mut render_report: RenderFn = |report| to_reply(report.to_value());
        let mut arguments = args[1..].iter().map(|argument| argument.as_bytes());
        while let Some(argument) = arguments.next() {
            let mut next_value = || arguments.next().ok_or(StringError::Syntax);
            match PackedToken::from_option(argument) {
                TEXT => render_report = render_text,
                MATCH => {
                    let text = next_value()?;
                    (options.match_pattern, options.match_text) =
                        (Some(parse_pattern(text)?), Some(text.into()));
                }
                TOP => {
                    options.shape_limit =
                        Some(String::from_utf8_lossy(next_value()?).parse().map_err(Error::Usage)?)
                }
                DB => options.db_filter = Some(parse_db(next_value()?)?),
                RULES => {
                    let mut policy = Policy::default();
                    policy.replace_rules(text::parse_policy(next_value()?)?);
                    options.policy = Rc::new(policy);
                }
                _ => return Err(StringError::Syntax.into()),
            }
        }
        check_db(ctx, options.db_filter)?;
        start_audit(ctx, options, render_report)
    }
}

fn read_server_info(ctx: &Ctx) -> ServerInfo {
    let sections = [c"memory", c"server"].map(|section| ctx.get_info(section));
    ServerInfo::from_fields(|name| {
        let name = CString::new(name).ok()?;
        sections.iter().find_map(|section| section.get_text(&name).map(String::from))
    })
}

fn render_text(report: &Report) -> Reply {
    Reply::Array(report.to_lines().into_iter().map(Reply::Status).collect())
}

fn to_reply(value: Value) -> Reply {
    match value {
        Value::Nil => Reply::Nil,
        Value::Integer(number) => Reply::Integer(number),
        Value::Bytes(bytes) => Reply::Bulk(bytes),
        Value::Array(items) => Reply::Array(items.into_iter().map(to_reply).collect()),
        Value::Map(fields) => {
            Reply::Map(fields.into_iter().map(|(name, value)| (name, to_reply(value))).collect())
        }
    }
}
