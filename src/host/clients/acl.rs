//! The server checks the ACL only for the module's command. So that this grants no more than the
//! equivalent built-in command would, the module checks the ACL for that command too.

use std::cell::{Cell, LazyCell, OnceCell};
use std::ffi::c_int;
use std::ptr::NonNull;

use safestr_core::syntax::builtin::Builtin;
use safestr_core::types::Db;

use super::acl_62;
use crate::error::{Error, Result};
use crate::host::{
    Argv, Ctx, Global, OK, OwnedStr, SERVER, Str, StrPtr, find_api, get_errno, raw, static_str,
};

enum Caller {
    /// A primary, the AOF or another module without a user. The server checks no ACL for these.
    Server,
    User(OwnedStr),
    /// A script on Redis 6.2, which does not expose the script's user.
    ScriptOn62,
    Unknown,
}

struct User(NonNull<raw::RedisModuleUser>);

#[derive(PartialEq, Eq)]
enum Denial {
    UnknownCommand,
    Database,
    Other,
}

/// Valkey 9.1 has ACLs for databases, and its older check function denies every user who has one.
type CheckInDbFn = unsafe extern "C" fn(UserPtr, *mut StrPtr, c_int, c_int, *mut c_int) -> c_int;
type UserPtr = *mut raw::RedisModuleUser;
const VALKEY_DENIED_DATABASE: c_int = 4;

static DB_PERMISSION_CHECK_FN: Global<LazyCell<Option<CheckInDbFn>>> =
    Global::new(LazyCell::new(|| {
        let function = find_api(c"ValkeyModule_ACLCheckPermissions")?;
        // SAFETY: `CheckInDbFn` is this function's signature.
        Some(unsafe { std::mem::transmute::<*const std::ffi::c_void, CheckInDbFn>(function) })
    }));
/// The server never frees this user and updates it in place, so its handle can be cached.
static DEFAULT_USER: Global<OnceCell<Option<User>>> = Global::new(OnceCell::new());
/// Avoids a repeated client lookup. Ids are never reused, and no client has the initial value.
static LAST_CONNECTION_ID: Global<Cell<u64>> = Global::new(Cell::new(u64::MAX - 1));

impl Ctx {
    /// Fails unless the caller of the module's `command_name` may also run `command args…`.
    #[inline]
    pub fn check_acl(&mut self, command_name: &str, command: Builtin, args: Argv) -> Result<()> {
        self.check_acl_with_key(command_name, command, args, None)
    }

    /// As `check_acl`, and the caller must also have the read permission for `read_key`.
    pub fn check_acl_with_key(
        &mut self,
        command_name: &str,
        command: Builtin,
        args: Argv,
        read_key: Option<&Str>,
    ) -> Result<()> {
        let other_user;
        let user = match self.get_caller() {
            Caller::Server => return Ok(()),
            Caller::ScriptOn62 => return acl_62::check_script(self, command_name, command, args),
            Caller::User(name) if !has_api!(RedisModule_ACLCheckCommandPermissions) => {
                return acl_62::check_user(self, &name, command, args);
            }
            Caller::User(name) if name.as_bytes() == b"default" => {
                DEFAULT_USER.get(self).get_or_init(|| User::from_name(&name)).as_ref()
            }
            Caller::User(name) => {
                other_user = User::from_name(&name);
                other_user.as_ref()
            }
            Caller::Unknown => None,
        };
        let Some(user) = user else { return Err(Error::PermissionDenied(command)) };
        match user.check_command(self, self.get_db(), command, args) {
            Ok(()) if read_key.is_none_or(|key| user.may_read_key(key)) => return Ok(()),
            Err(Denial::UnknownCommand) => return Err(Error::MissingCommand(command)),
            _ => {}
        }
        let reason = raw::RedisModuleACLLogEntryReason_REDISMODULE_ACL_LOG_CMD;
        let object = OwnedStr::new(command.name().to_ascii_lowercase().as_bytes());
        let user = user.0.as_ptr();
        // SAFETY: the context, the user and the string are alive.
        unsafe { api!(RedisModule_ACLAddLogEntry)(self.as_raw(), user, object.as_raw(), reason) };
        Err(Error::PermissionDenied(command))
    }

    /// Fails unless the caller may run `CONFIG SET`. Always fails in a script.
    pub fn authorize_config_change(&mut self) -> Result<()> {
        if self.get_state().is_in_script {
            return Err(Error::Usage("rules cannot be changed from a script"));
        }
        let args =
            [static_str!(self, "SET"), static_str!(self, "safestr.policy"), static_str!(self, "")];
        self.authorize_admin(Builtin::Config, &args)
    }

    pub fn authorize_config_rewrite(&mut self) -> Result<()> {
        if self.get_state().is_in_script {
            return Err(Error::Usage("rules cannot be saved from a script"));
        }
        self.authorize_admin(Builtin::Config, &[static_str!(self, "REWRITE")])
    }

    /// Fails unless the caller may run `SLOWLOG GET`, which also shows key names.
    pub fn authorize_report(&mut self) -> Result<()> {
        self.authorize_admin(Builtin::SlowLog, &[static_str!(self, "GET")])
    }

    /// The databases that an authorized caller may not access. Empty before Valkey 9.1.
    pub fn list_denied_dbs(&mut self) -> Vec<Db> {
        let (Some(_), Caller::User(name)) = (**DB_PERMISSION_CHECK_FN.get(self), self.get_caller())
        else {
            return Vec::new();
        };
        let user = User::from_name(&name).expect("the caller was authorized");
        let dbs = (0..).take_while(|&db| self.select_db(db).is_some()).collect::<Vec<_>>();
        let scan_args = [static_str!(self, "0")];
        let check_scan = |db| user.check_command(self, db, Builtin::Scan, &scan_args);
        // With several selectors, the reported reason of a denial may be that of another selector.
        let can_scan_any_db = dbs.iter().any(|&db| check_scan(db).is_ok());
        let is_denied = |denial| can_scan_any_db || denial == Denial::Database;
        dbs.into_iter().filter(|&db| check_scan(db).is_err_and(is_denied)).collect()
    }

    /// The name of the user who runs this command, for the log.
    pub fn get_caller_name(&mut self) -> Option<OwnedStr> {
        if let Caller::User(name) = self.get_caller() { Some(name) } else { None }
    }

    /// Hardened servers often rename these commands. The fallback is the permission to run
    /// `ACL SETUSER`, which can grant any other.
    fn authorize_admin(&mut self, command: Builtin, args: Argv) -> Result<()> {
        // Only the check of a script needs `command_name`, and no script may run these commands.
        let setuser_args = [static_str!(self, "SETUSER"), static_str!(self, "default")];
        match self.check_acl("", command, args) {
            Err(Error::MissingCommand(_)) => self.check_acl("", Builtin::Acl, &setuser_args),
            result => result,
        }
    }

    #[inline]
    fn get_caller(&mut self) -> Caller {
        let id = self.get_client_id();
        if id == LAST_CONNECTION_ID.get(self).get() && has_api!(RedisModule_GetCurrentUserName) {
            // SAFETY: a connection that has had a user always has one.
            return unsafe { self.get_current_user() };
        }
        if let Some(name) = self.get_user_name(id) {
            LAST_CONNECTION_ID.get(self).set(id);
            return Caller::User(name);
        }
        // No connection with a user has this id, so the client is internal to the server.
        match self.get_state() {
            state if state.is_replicated || state.is_loading => Caller::Server,
            state if state.is_in_script && SERVER.redis_version < (7, 0, 0) => Caller::ScriptOn62,
            // Before Redis 7.0.5, a module's call never has a user.
            state if !state.is_in_script && SERVER.redis_version < (7, 0, 5) => Caller::Server,
            // On those versions, a script's call cannot be distinguished from another module's
            // nested call.
            _ if SERVER.redis_version < (7, 0, 5) && !self.is_only_module() => Caller::Unknown,
            _ if self.has_no_user() => Caller::Server,
            // SAFETY: the context's client has a user.
            _ => unsafe { self.get_current_user() },
        }
    }

    /// # Safety
    /// The context's client must have a user. Otherwise Redis 7 crashes.
    #[inline]
    unsafe fn get_current_user(&self) -> Caller {
        // SAFETY: the caller guarantees a user, and the call returns an owned string.
        unsafe { OwnedStr::from_raw(api!(RedisModule_GetCurrentUserName)(self.as_raw())) }
            .map_or(Caller::Unknown, Caller::User)
    }

    /// Calls a nonexistent command as the context's user. Since Redis 7.0.5 the server reports a
    /// missing user before an unknown command.
    fn has_no_user(&mut self) -> bool {
        // SAFETY: the format takes no arguments, and an unknown command returns no reply to free.
        unsafe { api!(RedisModule_Call)(self.as_raw(), c"".as_ptr(), c"C".as_ptr()) };
        get_errno() == libc::ENOTSUP
    }
}

impl User {
    /// `None` for a user that another module created, whose permissions cannot be read.
    fn from_name(name: &Str) -> Option<Self> {
        // SAFETY: `name` is alive. Except for `default`, the handle is freed before an ACL changes.
        NonNull::new(unsafe { api!(RedisModule_GetModuleUserFromUserName)(name.as_raw()) })
            .map(Self)
    }

    #[inline(always)]
    fn check_command(&self, ctx: &Ctx, db: Db, command: Builtin, args: Argv) -> Result<(), Denial> {
        let (mut inline_argv, mut heap_argv) = ([Str::from_builtin(ctx, command); 4], Vec::new());
        let argv = if let Some(argument_slots) = inline_argv.get_mut(1..=args.len()) {
            argument_slots.copy_from_slice(args);
            &inline_argv[..=args.len()]
        } else {
            heap_argv.extend(inline_argv[..1].iter().chain(args));
            &heap_argv
        };
        let (user, argc, mut reason) = (self.0.as_ptr(), argv.len() as c_int, 0);
        let argv = argv.as_ptr().cast_mut().cast();
        // SAFETY: the user and the strings are alive, and the server only reads the vector.
        let status = unsafe {
            match **DB_PERMISSION_CHECK_FN.get(ctx) {
                Some(check_permissions) => check_permissions(user, argv, argc, db, &mut reason),
                None => api!(RedisModule_ACLCheckCommandPermissions)(user, argv, argc),
            }
        };
        match (status, reason) {
            (OK, _) => Ok(()),
            _ if matches!(get_errno(), libc::ENOENT | libc::EINVAL) => Err(Denial::UnknownCommand),
            (_, VALKEY_DENIED_DATABASE) => Err(Denial::Database),
            _ => Err(Denial::Other),
        }
    }

    fn may_read_key(&self, key: &Str) -> bool {
        let (user, access) = (self.0.as_ptr(), raw::REDISMODULE_CMD_KEY_ACCESS as c_int);
        // SAFETY: the user and the key are alive.
        unsafe { api!(RedisModule_ACLCheckKeyPermissions)(user, key.as_raw(), access) == OK }
    }
}

impl Drop for User {
    fn drop(&mut self) {
        // SAFETY: frees the handle, not the user.
        unsafe { api!(RedisModule_FreeModuleUser)(self.0.as_ptr()) }
    }
}
