//! The command filter. It runs before the AUTH and ACL checks, and in `MULTI` when a command is
//! queued. It can rewrite a command, but not refuse it.

use std::cell::Cell;
use std::ffi::c_int;
use std::marker::PhantomData;
use std::ptr::null_mut;

use safestr_core::keyspace::NameArgs;
use safestr_core::syntax::Args;
use safestr_core::syntax::builtin::{Builtin, Role};
use safestr_core::syntax::token::PackedToken;

use crate::host::clients::acl_62;
use crate::host::{Ctx, EntryPoint, Global, OwnedStr, SERVER, Str, catch_panic, raw};

/// A command's name, and its entry in the table of built-in commands. The entry is `None` if that
/// table or this server lacks the name.
pub type CommandId = (PackedToken, Option<Builtin>);

pub trait Filter {
    /// Not called for the most common read commands.
    fn filter_command(ctx: &mut Ctx, args: &mut FilterArgs, id: CommandId);
}

/// A command's arguments. Its keys must not change: Redis 8 has already hashed them to a slot.
/// Used only by reference, whose address is the server's pointer.
#[repr(C)]
pub struct FilterArgs(PhantomData<*mut ()>);

static FILTER_HANDLE: Global<Cell<*mut raw::RedisModuleCommandFilter>> =
    Global::new(Cell::new(null_mut()));

/// Any filter costs Redis 8.8 a tenth of its throughput, so it is registered only while
/// `is_enabled`.
pub fn set_filter_enabled<F: Filter>(ctx: &mut Ctx, is_enabled: bool) {
    let (handle, ctx) = (FILTER_HANDLE.get(ctx), ctx.as_detached().as_raw());
    let flags = raw::REDISMODULE_CMDFILTER_NOSELF as c_int;
    // SAFETY: the context is alive, and no filter is running during a command or an event.
    unsafe {
        if is_enabled && handle.get().is_null() {
            handle.set(api!(RedisModule_RegisterCommandFilter)(ctx, Some(on_filter::<F>), flags));
        } else if !is_enabled && !handle.get().is_null() {
            api!(RedisModule_UnregisterCommandFilter)(ctx, handle.replace(null_mut()));
        }
    }
}

unsafe extern "C" fn on_filter<F: Filter>(filter_ctx: *mut raw::RedisModuleCommandFilterCtx) {
    catch_panic(EntryPoint::Filter, || {
        // SAFETY: `FilterArgs` is zero-sized, and the server holds its lock.
        let (args, ctx) = unsafe { (&mut *filter_ctx.cast::<FilterArgs>(), Ctx::from_detached()) };
        // Most commands are `GET` or `SET`, and matching them here avoids a table lookup.
        match args.get_bytes(0) {
            b"GET" | b"get" => {}
            b"SET" | b"set" => run_filter::<F>(ctx, args, Builtin::Set.token()),
            name => {
                let name = PackedToken::new(name);
                run_out_of_line(move || run_filter::<F>(ctx, args, name))
            }
        }
    });
}

#[inline(always)]
fn run_filter<F: Filter>(ctx: &mut Ctx, args: &mut FilterArgs, name: PackedToken) {
    let builtin = Builtin::from_token(name);
    if builtin.is_none_or(|builtin| !matches!(builtin.role(), Role::Read)) {
        acl_62::observe_command(ctx, name, builtin);
        let builtin = builtin.filter(|&builtin| SERVER.has_command(builtin));
        F::filter_command(ctx, args, (name, builtin));
    }
}

/// Prevents inlining of `body`, so that it adds no cost to the caller's other paths.
#[inline(never)]
pub fn run_out_of_line(body: impl FnOnce()) {
    body()
}

impl FilterArgs {
    #[inline]
    fn as_raw(&self) -> *mut raw::RedisModuleCommandFilterCtx {
        std::ptr::from_ref(self).cast_mut().cast()
    }

    /// `None` before Redis 7.2.
    #[inline]
    pub fn get_client_id(&self) -> Option<u64> {
        // SAFETY: the filter context is alive.
        unsafe { { raw::RedisModule_CommandFilterGetClientId }.map(|get_id| get_id(self.as_raw())) }
    }

    pub fn replace_arg(&mut self, index: usize, arg: OwnedStr) {
        assert!(index < self.len());
        let (index, arg) = (index as c_int, arg.into_raw());
        // SAFETY: the server takes ownership of the string.
        unsafe { api!(RedisModule_CommandFilterArgReplace)(self.as_raw(), index, arg) };
    }

    /// Appending an argument within a script corrupts the heap of several servers. Valkey 9.1 runs
    /// scripts as module calls, so there the client must be a connection.
    pub fn can_append_arg(&self, ctx: &Ctx) -> bool {
        let is_connection = || self.get_client_id().and_then(|id| ctx.get_user_name(id)).is_some();
        !ctx.get_state().is_in_script
            && (SERVER.valkey_version < Some((9, 1, 0)) || is_connection())
    }

    pub fn append_arg(&mut self, ctx: &Ctx, bytes: &[u8]) {
        assert!(self.can_append_arg(ctx));
        let (index, arg) = (self.len() as c_int, OwnedStr::new(bytes).into_raw());
        // SAFETY: the server owns the argument vector, and takes ownership of the string.
        unsafe { api!(RedisModule_CommandFilterArgInsert)(self.as_raw(), index, arg) };
    }
}

impl NameArgs<Str> for FilterArgs {
    #[inline(always)]
    fn get_name(&self, index: usize) -> &Str {
        // SAFETY: the server validates `index`, and the string lives until `replace_arg`.
        unsafe {
            let arg = api!(RedisModule_CommandFilterArgGet)(self.as_raw(), index as c_int);
            assert!(!arg.is_null(), "the argument index is out of range");
            Str::from_raw(arg)
        }
    }
}

impl Args for FilterArgs {
    #[inline]
    fn len(&self) -> usize {
        // SAFETY: the filter context is alive.
        unsafe { api!(RedisModule_CommandFilterArgsCount)(self.as_raw()) as usize }
    }

    #[inline(always)]
    fn get_bytes(&self, index: usize) -> &[u8] {
        NameArgs::get_name(self, index).as_bytes()
    }
}
