//! The commands that the filter renames a built-in command to, when the server lacks its form or a
//! `reject` rule may refuse it. A command that is not refused has the built-in reply and effect.

use safestr_core::syntax::Args;
use safestr_core::syntax::builtin::Layout;
use safestr_core::syntax::expire::Expire;
use safestr_core::syntax::write::Target;

use super::conditional_set::{check_set_acl, set_all_keys, set_key};
use super::prelude::*;
use crate::hooks::filter::{ROUTE_EXPIRE, ROUTE_SET, ROUTE_STRING};

const ROUTE_SPEC: Spec =
    Spec { complexity: c"That of the built-in command.", arity: -3, ..Spec::DEFAULT };
const ARGUMENTS: Arg = Arg::new_string(c"argument").repeated();
const COMMAND_NAME: Arg = Arg::new_string(c"command");

pub struct RouteSet;

impl Command for RouteSet {
    const SPEC: Spec = Spec {
        name: ROUTE_SET,
        summary: c"Internal. Runs a SET that needs the backport or that a rule may refuse.",
        keys: KeySpec::First(KeyAccess::Modify),
        args: &[Arg::KEY, VALUE, SET_CONDITION, GET, SET_EXPIRATION],
        ..ROUTE_SPEC
    };

    fn run(ctx: &mut Ctx, args: Argv) -> Result<Reply> {
        let options = Options::parse(args, 3, Grammar::Set)?;
        check_set_acl(ctx, ROUTE_SET, args, &options)?;
        let expiry = options.resolve_expiry(args, "set", get_time)?;
        check_write(ctx, &Write { options, ..Write::with_expiry(Builtin::Set, expiry) }, args)?;
        Ok(set_key(ctx, args, &options, Ok(expiry))?.0)
    }
}

pub struct RouteString;

impl Command for RouteString {
    const SPEC: Spec = Spec {
        name: ROUTE_STRING,
        summary: c"Internal. Runs another string command that a rule may refuse.",
        // `GETEX` is not `deny-oom`, so the handler checks the memory for the other commands.
        flags: "write",
        categories: c"write string",
        keys: KeySpec::Dynamic(find_string_keys),
        args: &[ARGUMENTS, COMMAND_NAME],
        ..ROUTE_SPEC
    };

    fn run(ctx: &mut Ctx, args: Argv) -> Result<Reply> {
        let (write, args) = parse_string_command(args).ok_or(StringError::Syntax)?;
        if write.command != Builtin::GetEx && ctx.is_out_of_memory() {
            return Err(Error::OutOfMemory);
        }
        run_builtin(ctx, ROUTE_STRING, &write, &args)
    }
}

pub struct RouteExpire;

impl Command for RouteExpire {
    const SPEC: Spec = Spec {
        name: ROUTE_EXPIRE,
        summary: c"Internal. Runs an EXPIRE or PERSIST that needs the backport or that a rule may refuse.",
        flags: "write fast",
        categories: c"write keyspace fast",
        keys: KeySpec::First(KeyAccess::Modify),
        args: &[Arg::KEY, ARGUMENTS.optional(), COMMAND_NAME],
        ..ROUTE_SPEC
    };

    fn run(ctx: &mut Ctx, args: Argv) -> Result<Reply> {
        let (last_arg, args) = args.split_last().expect("the arity is checked");
        let mut parts = last_arg.as_bytes().rsplitn(2, |&byte| byte == b' ');
        let command = parts.next().map(PackedToken::new).and_then(Builtin::from_token);
        let command = command.ok_or(StringError::Syntax)?;
        if let Some(last_option) = parts.next() {
            return run_expire(ctx, command, args, last_option);
        }
        let write = Write::parse::<LongDouble, _>(command, args, get_time);
        let write = write.filter(|write| write.get_target() == Target::AnyType);
        run_builtin(ctx, ROUTE_EXPIRE, &write.ok_or(StringError::Syntax)?, args)
    }
}

/// The `EXPIRE` family with the conditions of Redis 7.0. `option` is the last condition.
fn run_expire(ctx: &mut Ctx, command: Builtin, args: Argv, option: &[u8]) -> Result<Reply> {
    let (Some(Layout::Expire(unit)), [_, name, time, ..]) = (command.get_layout(), args) else {
        return Err(StringError::Syntax.into());
    };
    ctx.check_acl(ROUTE_EXPIRE, command, &[name, time])?;
    let expire = Expire::parse(&ExtendedArgs(args, option), unit, get_time)?;
    check_write(ctx, &Write::with_expiry(command, Expiry::Expires(expire.time)), args)?;
    let now = get_time();
    let deadline = expire.time.get_deadline(now);
    let is_met = |key: &Key| {
        expire.is_condition_met(key.get_ttl().is_some(), || key.get_deadline(), deadline)
    };
    match ctx.open_key(name, OpenMode::Write).filter(is_met) {
        None => return Ok(Reply::Integer(0)),
        Some(key) if deadline <= now => key.delete()?,
        Some(key) => key.set_deadline(Some(deadline), NotificationScope::All)?,
    }
    Ok(Reply::Integer(1))
}

/// A command's arguments, followed by one more.
struct ExtendedArgs<'a>(Argv<'a>, &'a [u8]);

impl Args for ExtendedArgs<'_> {
    fn len(&self) -> usize {
        self.0.len() + 1
    }

    fn get_bytes(&self, index: usize) -> &[u8] {
        self.0.get(index).map_or(self.1, |arg| arg.as_bytes())
    }
}

/// Returns the built-in command's own arguments, with the keys at unchanged indexes. The ACL checks
/// the keys that this finds, so the result must not depend on the time.
fn parse_string_command<'a>(args: Argv<'a>) -> Option<(Write, Vec<&'a Str>)> {
    let mut args = args.to_vec();
    let command = Builtin::from_token(PackedToken::new(args.pop()?.as_bytes()))?;
    if command == Builtin::MSetEx {
        // The filter has replaced `numkeys` with a copy of the first key.
        let count = args.pop()?;
        (args.get(1)?.as_bytes() == args.get(2)?.as_bytes()).then(|| args[1] = count)?;
    }
    let write = Write::parse::<LongDouble, _>(command, &args[..], || 0)?;
    (write.get_target() != Target::AnyType && command != Builtin::Set).then_some((write, args))
}

fn find_string_keys(args: Argv) -> Option<(KeyIndexes, KeyAccess)> {
    let (write, _) = parse_string_command(args)?;
    let reads_value = write.get_target() == Target::OnlyStrings;
    let access = if reads_value { KeyAccess::Update } else { KeyAccess::Overwrite };
    Some((write.get_key_indexes(), access))
}

fn run_builtin(ctx: &mut Ctx, command_name: &str, write: &Write, args: Argv) -> Result<Reply> {
    SERVER.require_command(write.command)?;
    ctx.check_acl(command_name, write.command, &args[1..])?;
    check_write(ctx, write, args)?;
    // The server encodes a value only if a call passes a copy of it, and a call can pass one copy.
    // So a command that stores values becomes one `SET` for each.
    match write.command.get_layout() {
        Some(Layout::Pair) if write.options.get => {
            Ok(set_key(ctx, args, &write.options, Ok(write.expiry))?.0)
        }
        Some(Layout::SetEx(_)) => {
            ctx.set_string(args[1], args[3], write.expiry.into()).map(|()| Reply::Ok)
        }
        _ if write.command == Builtin::MSet => set_all_keys(ctx, args, write).map(|_| Reply::Ok),
        Some(Layout::Pair | Layout::Pairs | Layout::MSetEx) => {
            Ok(Reply::Integer(set_all_keys(ctx, args, write)?.into()))
        }
        _ => ctx.call_for_client(write.command, &args[1..]).map(Reply::Forwarded),
    }
}
