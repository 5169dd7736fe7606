//! `SAFE.POLICY`: changes and lists the rules of this node.

use safestr_core::policy::duration::DurationText;
use safestr_core::policy::edit::Edit;
use safestr_core::policy::glob::Glob;
use safestr_core::policy::rule::{MAX_PATTERN_LEN, Mode, Rule, Settings};
use safestr_core::policy::text;

use super::prelude::*;
use crate::hooks::policy_store;
use crate::hooks::rules::{apply_command_edit, remove_rule};

const WRITE_SPEC: Spec = Spec { complexity: Policy::SPEC.complexity, ..ADMIN_SPEC };
const MODES: &[Arg] = &[
    Arg::new_keyword(c"audit", c"AUDIT"),
    Arg::new_keyword(c"repair", c"REPAIR"),
    Arg::new_keyword(c"reject", c"REJECT"),
    Arg::new_keyword(c"exempt", c"EXEMPT"),
];

pub struct Policy;

impl Command for Policy {
    const SPEC: Spec = Spec {
        name: "safe.policy",
        summary: c"A container for the commands on TTL rules.",
        complexity: c"O(N) in the number of rules.",
        arity: -2,
        flags: "allow-loading allow-stale",
        categories: c"slow",
        ..Spec::DEFAULT
    };
    const SUBCOMMANDS: &[CommandEntry] = &[
        CommandEntry::new::<Set>(),
        CommandEntry::new::<Del>(),
        CommandEntry::new::<Load>(),
        CommandEntry::new::<Save>(),
        CommandEntry::new::<Reload>(),
        CommandEntry::new::<List>(),
        CommandEntry::new::<Help>(),
    ];
}

struct Set;

impl Command for Set {
    const SPEC: Spec = Spec {
        name: "safe.policy|set",
        summary: c"Adds a TTL rule, or replaces the one with its pattern and database.",
        arity: -3,
        args: &[
            Arg::PATTERN,
            Arg::new_one_of(c"mode", MODES),
            Arg::new_string(c"lifetime").with_token(c"TTL").optional(),
            Arg::new_string(c"longest").with_token(c"MAX").optional(),
            Arg::new_string(c"types").with_token(c"TYPE").optional(),
            Arg::new_string(c"delay").with_token(c"GRACE").optional(),
            DB,
            Arg::new_keyword(c"renew", c"RENEW").optional(),
            Arg::new_keyword(c"sweep", c"SWEEP").optional(),
        ],
        ..WRITE_SPEC
    };

    fn run(ctx: &mut Ctx, args: Argv) -> Result<Reply> {
        ctx.authorize_config_change()?;
        let arguments: Vec<_> = args[2..].iter().map(|argument| argument.as_bytes()).collect();
        let rules = text::parse_policy(&text::join_arguments(&arguments))?;
        if rules.is_empty() {
            return Err(Error::Usage("no rule was given, only space or a comment"));
        }
        get_policy(ctx)?.check_rule_limit(&rules)?;
        apply_command_edit(ctx, Edit::Set(rules)).map(|()| Reply::Ok)
    }
}

struct Del;

impl Command for Del {
    const SPEC: Spec = Spec {
        name: "safe.policy|del",
        summary: c"Removes the TTL rule with a pattern and a database.",
        arity: -3,
        args: &[Arg::PATTERN, DB],
        ..WRITE_SPEC
    };

    fn run(ctx: &mut Ctx, args: Argv) -> Result<Reply> {
        ctx.authorize_config_change()?;
        let pattern = args[2].as_bytes();
        let db = match args[3..] {
            [] => None,
            [argument, db] if argument.as_bytes().eq_ignore_ascii_case(b"db") => {
                Some(text::parse_db(db.as_bytes())?)
            }
            _ => return Err(StringError::Syntax.into()),
        };
        let is_removed =
            pattern.len() <= MAX_PATTERN_LEN && remove_rule(ctx, &Glob::new(pattern), db)?;
        Ok(Reply::Integer(is_removed.into()))
    }
}

struct Load;

impl Command for Load {
    const SPEC: Spec = Spec {
        name: "safe.policy|load",
        summary: c"Replaces all TTL rules at once.",
        arity: 3,
        args: &[Arg::new_string(c"text")],
        ..WRITE_SPEC
    };

    fn run(ctx: &mut Ctx, args: Argv) -> Result<Reply> {
        ctx.authorize_config_change()?;
        let rules = text::parse_policy(args[2].as_bytes())?;
        apply_command_edit(ctx, Edit::Load(rules)).map(|()| Reply::Ok)
    }
}

struct Save;

impl Command for Save {
    const SPEC: Spec = Spec {
        name: "safe.policy|save",
        since_version: c"0.3.0",
        summary:
            c"Saves the TTL rules in the policy-file, or with CONFIG in the server's config file.",
        arity: -2,
        args: &[Arg::new_keyword(c"config", c"CONFIG").optional()],
        ..WRITE_SPEC
    };

    fn run(ctx: &mut Ctx, args: Argv) -> Result<Reply> {
        ctx.authorize_config_rewrite()?;
        match args[2..] {
            [] => policy_store::save_to_file(ctx)?,
            [argument] if argument.as_bytes().eq_ignore_ascii_case(b"config") => {
                policy_store::save_to_config(ctx)?
            }
            _ => return Err(StringError::Syntax.into()),
        }
        Ok(Reply::Ok)
    }
}

struct Reload;

impl Command for Reload {
    const SPEC: Spec = Spec {
        name: "safe.policy|reload",
        since_version: c"0.3.0",
        summary: c"Replaces all TTL rules with those of the policy-file.",
        arity: 2,
        ..WRITE_SPEC
    };

    fn run(ctx: &mut Ctx, _: Argv) -> Result<Reply> {
        ctx.authorize_config_change()?;
        let rules = policy_store::read_rules(ctx)?;
        apply_command_edit(ctx, Edit::Load(rules)).map(|()| Reply::Ok)
    }
}

struct List;

impl Command for List {
    const SPEC: Spec = Spec {
        name: "safe.policy|list",
        summary: c"Lists the TTL rules and their counters.",
        arity: 2,
        ..Policy::SPEC
    };

    fn run(ctx: &mut Ctx, _: Argv) -> Result<Reply> {
        Ok(Reply::Array(get_policy(ctx)?.rules().map(|rule| describe_rule(rule)).collect()))
    }
}

fn describe_rule(rule: &Rule) -> Reply {
    let Settings { mode, ttl, max, types, grace, sweep, renew, db } = rule.settings;
    let format_duration = |duration_ms| DurationText(duration_ms).to_string();
    let has_options = mode != Mode::Exempt;
    let mut fields = vec![
        ("pattern", Reply::from_bytes(&rule.pattern)),
        ("mode", Reply::from_bytes(mode.name())),
        ("ttl", Reply::from_optional_bytes(ttl.map(format_duration))),
        ("max", Reply::from_optional_bytes(max.map(format_duration))),
        ("type", Reply::from_optional_bytes(has_options.then(|| types.to_string()))),
        ("grace", Reply::from_optional_bytes(has_options.then(|| format_duration(grace)))),
        ("sweep", Reply::Integer(sweep.into())),
    ];
    fields.extend(
        rule.counters.iter_named_counts().map(|(name, count)| (name, Reply::from_count(count))),
    );
    fields.push(("db", Reply::from_optional_integer(db)));
    fields.push(("renew", Reply::Integer(renew.into())));
    Reply::Map(fields)
}

struct Help;

impl Command for Help {
    const SPEC: Spec = Spec {
        name: "safe.policy|help",
        summary: c"Explains the subcommands and the rules.",
        complexity: c"O(1)",
        arity: 2,
        ..Policy::SPEC
    };

    fn run(_: &mut Ctx, _: Argv) -> Result<Reply> {
        Ok(Reply::Array(HELP_TEXT.lines().map(|line| Reply::Status(line.into())).collect()))
    }
}

const HELP_TEXT: &str = "\
SAFE.POLICY <subcommand> [<arg> ...]. Subcommands are:
SET <rule>
    Add the rule, or replace the one with that pattern and db.
DEL <pattern> [DB <n>]
    Remove the rule with that pattern and db.
LOAD <text>
    Replace all rules at once. Empty text turns the policy off.
SAVE [CONFIG]
    Write the rules to the policy-file, or with CONFIG to the config file.
RELOAD
    Replace all rules with those of the policy-file.
LIST
    Show each rule with its counters.
HELP
    Print this help.
A rule is one of:
    <pattern> audit [ttl <d>] [max <d>] [type <t>] [grace <d>] [renew]
        Count and log writes that lose a TTL; change nothing.
    <pattern> repair ttl <d> [max <d>] [type <t>] [grace <d>] [renew] [sweep]
        Give such keys a TTL. With sweep, existing keys too.
    <pattern> reject ttl <d> [max <d>] [type <t>] [grace <d>] [renew] [sweep]
        Refuse such writes where that is safe; repair the rest.
    <pattern> exempt
        Leave these keys alone.
Any rule may end in db <n>, and then applies only in that database.
With renew, a key lives at least ttl after its last write.
<d> is a duration such as 500ms, 90s, 30m, 12h or 7d.
<t> is string (the default), a list such as hash,set, or any.";
