//! The two symbols that the server looks up in a module, and the detection of its capabilities.

use std::ffi::{CStr, c_int};

use safestr_core::syntax::builtin::Builtin;
use safestr_core::syntax::condition::Comparison;

use crate::error::{Error, Result};
use crate::host::base::guard::install_panic_hook;
use crate::host::server::capabilities::{Capabilities, Version};
use crate::host::{
    Argv, Ctx, CtxPtr, ERR, EntryPoint, OK, OwnedStr, ReplyView, SERVER, Str, StrPtr, catch_panic,
    get_errno, log_notice, log_warning, raw, static_str,
};

const MODULE_NAME: &CStr = c"safestr";

/// Exports the module's entry point, which calls `$load` with the load arguments.
macro_rules! export_on_load {
    ($load:path) => {
        #[allow(unsafe_code, reason = "the server finds the module by this symbol")]
        #[unsafe(no_mangle)]
        unsafe extern "C" fn RedisModule_OnLoad(
            ctx: $crate::host::CtxPtr,
            argv: *mut $crate::host::StrPtr,
            argc: std::ffi::c_int,
        ) -> std::ffi::c_int {
            // SAFETY: the arguments are forwarded unchanged.
            unsafe { $crate::host::callbacks::load::on_load(ctx, argv, argc, $load) }
        }
    };
}
pub(crate) use export_on_load;

type LoadFn = fn(&mut Ctx, Argv) -> Result<()>;

/// # Safety
/// The first three arguments must be those of `RedisModule_OnLoad`.
pub unsafe fn on_load(ctx: CtxPtr, argv: *mut StrPtr, argc: c_int, load: LoadFn) -> c_int {
    // `MODULE LIST` shows 1.2.3 as 10203.
    let (major, minor, patch) = parse_version(env!("CARGO_PKG_VERSION"));
    let version = [major, minor, patch].iter().fold(0, |sum, &part| sum * 100 + c_int::from(part));
    let api_version = raw::REDISMODULE_APIVER_1 as c_int;
    // SAFETY: the caller guarantees valid arguments. This call fills the API table, and fails if
    // the module is already loaded.
    let (ctx, args) = unsafe {
        if raw::Export_RedisModule_Init(ctx, MODULE_NAME.as_ptr(), version, api_version) != OK {
            return ERR;
        }
        (Ctx::from_raw(ctx), Str::from_argv(argv, argc))
    };
    if has_api!(RedisModule_GetDetachedThreadSafeContext) {
        ctx.create_detached();
    }
    install_panic_hook();
    let is_loaded = catch_panic(EntryPoint::Load, || {
        let log_error = |error: Error| log_warning(&format!("not loaded: {}", error.get_message()));
        detect_capabilities(ctx).and_then(|()| load(ctx, args)).map_err(log_error).is_ok()
    });
    if is_loaded == Some(true) { OK } else { ERR }
}

/// Unloading crashes the server if a rewritten command is queued in a `MULTI`, or if an ACL names
/// one of the module's commands.
#[unsafe(no_mangle)]
extern "C" fn RedisModule_OnUnload(_: CtxPtr) -> c_int {
    let message = "safestr cannot be unloaded; an empty policy disables it";
    catch_panic(EntryPoint::Load, || log_notice(message));
    ERR
}

fn detect_capabilities(ctx: &mut Ctx) -> Result<()> {
    const VALKEY_SKIP_COMMAND_VALIDATION: u32 = 1 << 4;
    const VALKEY_ATOMIC_SLOT_MIGRATION: u32 = 1 << 5;
    if !has_api!(RedisModule_GetClientUserNameById) {
        return Err(Error::UnsupportedServer);
    }
    // SAFETY: takes no arguments.
    let [_, major, minor, patch] = unsafe { api!(RedisModule_GetServerVersion)() }.to_be_bytes();
    let valkey_version = ctx.get_info(c"server").get_text(c"valkey_version").map(parse_version);
    let redis_version = if valkey_version.is_some() { (7, 2, 4) } else { (major, minor, patch) };
    // `COMMAND DOCS` writes nothing, and works in a cluster that is not up yet.
    let args = [static_str!(ctx, "DOCS"), static_str!(ctx, "SET")];
    let docs = (redis_version >= (7, 0, 0)).then(|| ctx.call_local(Builtin::Command, &args));
    let set_conditions = Comparison::ALL.map(|comparison| match &docs {
        Some(Ok(docs)) => contains_keyword(docs.as_view(), comparison.keyword()),
        // If `COMMAND` is renamed, only the version is available.
        _ if valkey_version >= Some((8, 1, 0)) => comparison == Comparison::Equal,
        _ => redis_version >= (8, 4, 0),
    });
    let commands = std::array::from_fn(|index| ctx.has_command(Builtin::ALL[index].name()));
    let is_cluster = ctx.get_state().is_cluster;
    let capabilities =
        Capabilities { redis_version, valkey_version, is_cluster, set_conditions, commands };
    SERVER.0.get_or_init(|| capabilities);
    let is_only_module = is_only_module(ctx);
    ctx.set_only_module(is_only_module);
    let options = raw::REDISMODULE_OPTION_NO_IMPLICIT_SIGNAL_MODIFIED
        // Without these two, the server would disable diskless loading and slot migration.
        | raw::REDISMODULE_OPTIONS_HANDLE_REPL_ASYNC_LOAD
        | valkey_version.map_or(0, |_| VALKEY_ATOMIC_SLOT_MIGRATION)
        // Only existing commands are replicated, so the server need not look each one up.
        | valkey_version.map_or(0, |_| VALKEY_SKIP_COMMAND_VALIDATION);
    // SAFETY: the context is alive.
    unsafe { api!(RedisModule_SetModuleOptions)(ctx.as_raw(), options as c_int) };
    Ok(())
}

/// During the load, the server lists only the other modules. Redis 8's built-in `vectorset`
/// subscribes to no events, so it is ignored.
fn is_only_module(ctx: &mut Ctx) -> bool {
    // The API returns only the first module, but works even if `INFO` is renamed.
    ctx.get_info(c"modules").get_text(c"module").is_none()
        || ctx.call_local(Builtin::Info, &[static_str!(ctx, "modules")]).is_ok_and(|info| {
            let lines = info.as_ref().split(|&byte| byte == b'\n');
            let mut modules = lines.filter_map(|line| line.strip_prefix(b"module:"));
            modules.all(|module| module.starts_with(b"name=vectorset,"))
        })
}

impl Ctx {
    pub fn has_command(&self, name: &str) -> bool {
        let (name, mut key_count) = (OwnedStr::new(name.as_bytes()), 0);
        // SAFETY: passes one live string, and frees the list of positions, which may be null.
        unsafe {
            let get_keys = api!(RedisModule_GetCommandKeys);
            let positions = get_keys(self.as_raw(), &mut name.as_raw(), 1, &mut key_count);
            let is_unknown = positions.is_null() && get_errno() == libc::ENOENT;
            api!(RedisModule_Free)(positions.cast());
            !is_unknown
        }
    }
}

fn contains_keyword(reply: ReplyView, keyword: &str) -> bool {
    reply.as_bytes() == keyword.as_bytes()
        || reply.iter_items().any(|item| contains_keyword(item, keyword))
}

fn parse_version(text: &str) -> Version {
    let mut parts = text.split(['.', '-']).map(|part| part.parse().unwrap_or(0));
    std::array::from_fn(|_| parts.next().unwrap_or(0)).into()
}
