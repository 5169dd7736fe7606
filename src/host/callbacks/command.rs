//! Registers commands, and dispatches the server's calls to their handlers.

use std::ffi::c_int;

use safestr_core::policy::error::QuotedToken;
use safestr_core::syntax::StringError;

use super::spec::KeyFinder;
use crate::error::{Error, Result};
use crate::host::{
    Argv, Ctx, CtxPtr, EntryPoint, KeySpec, OK, Reply, SERVER, Spec, Str, StrPtr, catch_panic, raw,
    to_c_string,
};

pub trait Command {
    const SPEC: Spec;
    const SUBCOMMANDS: &'static [CommandEntry] = &[];

    /// `args` satisfies the arity. A command with subcommands keeps this default, which only Redis
    /// 6.2 calls, as it has no subcommands.
    fn run(ctx: &mut Ctx, args: Argv) -> Result<Reply> {
        let name = args[1].as_bytes();
        let has_name =
            |entry: &&CommandEntry| name.eq_ignore_ascii_case(entry.get_name().as_bytes());
        let subcommand = Self::SUBCOMMANDS.iter().find(has_name);
        let create_error = || Error::UnknownSubcommand(QuotedToken::new(name), Self::SPEC.name);
        (subcommand.ok_or_else(create_error)?.handler)(ctx, args)
    }
}

/// An entry of the command table.
pub struct CommandEntry {
    pub spec: &'static Spec,
    subcommands: &'static [CommandEntry],
    handler: fn(&mut Ctx, Argv) -> Result<Reply>,
    callback: raw::RedisModuleCmdFunc,
}

impl CommandEntry {
    pub const fn new<C: Command>() -> Self {
        let (handler, callback) = (run_command::<C>, on_command::<C>);
        Self { spec: &C::SPEC, subcommands: C::SUBCOMMANDS, handler, callback: Some(callback) }
    }

    /// For a subcommand, the name without its parent.
    fn get_name(&self) -> &'static str {
        self.spec.name.rsplit('|').next().unwrap_or_default()
    }

    pub fn register_command(&self, ctx: &Ctx) -> Result<()> {
        let has_command_info = has_api!(RedisModule_SetCommandInfo);
        let (first_key, extra_flag) = match self.spec.keys {
            KeySpec::None | KeySpec::SlotOnly => (0, ""),
            KeySpec::First(_) => (1, ""),
            _ if !SERVER.supports_getkeys_api() => (0, ""),
            _ if has_command_info => (0, " getkeys-api"),
            // Redis 6.2 checks key patterns only for a command that declares a first key.
            KeySpec::Counted(_) => (2, " getkeys-api"),
            KeySpec::Dynamic(_) => (1, " getkeys-api"),
        };
        let name = to_c_string(self.spec.name);
        let flags = to_c_string(format!("{}{extra_flag}", self.spec.flags).trim());
        let callback = self.callback.filter(|_| !has_command_info || self.subcommands.is_empty());
        let step = first_key.min(1);
        // SAFETY: the context is that of the load, and the server copies the strings.
        let status = unsafe {
            let (create_command, name) = (api!(RedisModule_CreateCommand), name.as_ptr());
            create_command(ctx.as_raw(), name, callback, flags.as_ptr(), first_key, first_key, step)
        };
        let is_registered = status == OK && (!has_command_info || self.register_details(ctx));
        if is_registered { Ok(()) } else { Err(Error::Register(self.spec.name)) }
    }

    /// Registers the subcommands and the documentation. Returns whether that succeeded.
    fn register_details(&self, ctx: &Ctx) -> bool {
        let name = to_c_string(self.spec.name);
        // SAFETY: the command has just been created, and the server copies the strings.
        unsafe {
            let command = api!(RedisModule_GetCommand)(ctx.as_raw(), name.as_ptr());
            let register_subcommand = |entry: &Self| {
                let (name, flags) = (to_c_string(entry.get_name()), to_c_string(entry.spec.flags));
                let create_command = api!(RedisModule_CreateSubcommand);
                create_command(command, name.as_ptr(), entry.callback, flags.as_ptr(), 0, 0, 0)
                    == OK
                    && entry.register_details(ctx)
            };
            !command.is_null()
                && self.subcommands.iter().all(register_subcommand)
                && self.spec.set_command_info(command)
        }
    }
}

/// Redis 6.2 does not check the arity of a module's command.
#[inline]
fn run_command<C: Command>(ctx: &mut Ctx, args: Argv) -> Result<Reply> {
    if !C::SPEC.matches_arity(args.len()) {
        return Err(StringError::Arity(C::SPEC.name).into());
    }
    C::run(ctx, args)
}

unsafe extern "C" fn on_command<C: Command>(ctx: CtxPtr, argv: *mut StrPtr, argc: c_int) -> c_int {
    // SAFETY: the server passes a live context and `argc` strings. `getkeys-api` is set only on
    // servers that request key positions under their lock.
    let (ctx, args) = unsafe { (Ctx::from_raw(ctx), Str::from_argv(argv, argc)) };
    if let KeySpec::Counted(find_keys) | KeySpec::Dynamic(find_keys) = C::SPEC.keys
        // SAFETY: the context is alive.
        && unsafe { api!(RedisModule_IsKeysPositionRequest)(ctx.as_raw()) } != 0
    {
        catch_panic(EntryPoint::Keys, || report_keys(ctx, args, find_keys));
        return OK;
    }
    let result = catch_panic(EntryPoint::Command, || run_command::<C>(ctx, args));
    catch_panic(EntryPoint::Reply, || ctx.send_result(&result.unwrap_or(Err(Error::Internal))));
    OK
}

fn report_keys(ctx: &Ctx, args: Argv, find_keys: KeyFinder) {
    let Some((keys, access)) = find_keys(args) else { return };
    let (ctx, flags) = (ctx.as_raw(), access.to_flags() as c_int);
    for index in keys.filter(|&index| index < args.len()) {
        // SAFETY: the context is alive, and `index` is that of an argument.
        unsafe {
            match raw::RedisModule_KeyAtPosWithFlags {
                Some(report_key) => report_key(ctx, index as c_int, flags),
                None => api!(RedisModule_KeyAtPos)(ctx, index as c_int),
            }
        }
    }
}
