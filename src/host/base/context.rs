//! The context that the server passes to each callback, and the server's clocks and log.

use std::ffi::{CStr, CString, c_int, c_void};
use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use safestr_core::keyspace::ServerState;
use safestr_core::types::{Db, Millis};

use crate::error::Result;
use crate::host::{CtxPtr, raw};

pub const OK: c_int = raw::REDISMODULE_OK as c_int;
pub const ERR: c_int = raw::REDISMODULE_ERR as c_int;

/// Used only by reference, whose address is the server's pointer. Neither `Send` nor `Sync`.
#[repr(C)]
pub struct Ctx(PhantomData<*mut ()>);

/// The module's own context, which belongs to no connection. It is never freed.
static DETACHED_CTX: AtomicPtr<raw::RedisModuleCtx> = AtomicPtr::new(null_mut());

impl Ctx {
    /// # Safety
    /// `ctx` must stay alive for `'a`, and this thread must hold the server's lock.
    pub(in crate::host) unsafe fn from_raw<'a>(ctx: CtxPtr) -> &'a mut Self {
        // SAFETY: `Ctx` is zero-sized, and the caller guarantees that the pointer is valid.
        unsafe { &mut *ctx.cast() }
    }

    /// The detached context, for a callback that gets no context or one without a client.
    ///
    /// # Safety
    /// This thread must hold the server's lock, and the module must have loaded.
    #[inline]
    pub(in crate::host) unsafe fn from_detached<'a>() -> &'a mut Self {
        // SAFETY: the caller guarantees the lock and a completed load.
        unsafe { Self::from_raw(DETACHED_CTX.load(Relaxed)) }
    }

    pub(in crate::host) fn create_detached(&self) {
        // SAFETY: the context is alive.
        let detached_ctx = unsafe { api!(RedisModule_GetDetachedThreadSafeContext)(self.as_raw()) };
        DETACHED_CTX.store(detached_ctx, Relaxed);
    }

    #[inline]
    pub fn as_detached(&mut self) -> &mut Self {
        // SAFETY: `self` proves that the lock is held, and the load creates this context first.
        unsafe { Self::from_detached() }
    }

    /// Returns the detached context with `db` selected, or `None` past the last database. Selecting
    /// on any other context could change a real client's database.
    #[inline]
    pub fn select_db(&mut self, db: Db) -> Option<&mut Self> {
        let detached_ctx = self.as_detached();
        // SAFETY: the context has a client, and the server validates `db`.
        (unsafe { api!(RedisModule_SelectDb)(detached_ctx.as_raw(), db) } == OK)
            .then_some(detached_ctx)
    }

    /// For a replicated command without keys: the stream selects the context's database first, and
    /// a cluster's replica accepts only database 0.
    pub fn select_db_0(&mut self) -> &mut Self {
        self.select_db(0).expect("every server has database 0")
    }

    #[inline]
    pub(in crate::host) fn as_raw(&self) -> CtxPtr {
        std::ptr::from_ref(self).cast_mut().cast()
    }

    #[inline]
    pub fn get_db(&self) -> Db {
        // SAFETY: every context that reaches safe code has a client.
        unsafe { api!(RedisModule_GetSelectedDb)(self.as_raw()) }
    }

    pub fn get_db_size(&self) -> u64 {
        // SAFETY: as in `get_db`.
        unsafe { api!(RedisModule_DbSize)(self.as_raw()) }
    }

    #[inline]
    pub fn get_client_id(&self) -> u64 {
        // SAFETY: the context is alive.
        unsafe { api!(RedisModule_GetClientId)(self.as_raw()) }
    }

    pub(in crate::host) fn has_flag(&self, flag: u32) -> bool {
        self.get_flags() & flag != 0
    }

    fn get_flags(&self) -> u32 {
        // SAFETY: the context is alive.
        unsafe { api!(RedisModule_GetContextFlags)(self.as_raw()) as u32 }
    }

    /// The command filter cannot see an open `MULTI`, or that a command is replicated.
    #[inline]
    pub fn get_state(&self) -> ServerState {
        let flags = self.get_flags();
        let is_set = |flag| flags & flag != 0;
        ServerState {
            is_loading: is_set(raw::REDISMODULE_CTX_FLAGS_LOADING),
            is_replica: is_set(raw::REDISMODULE_CTX_FLAGS_SLAVE),
            is_primary_link_down: is_set(raw::REDISMODULE_CTX_FLAGS_REPLICA_IS_STALE),
            is_cluster: is_set(raw::REDISMODULE_CTX_FLAGS_CLUSTER),
            is_replicated: is_set(raw::REDISMODULE_CTX_FLAGS_REPLICATED),
            is_in_script: is_set(raw::REDISMODULE_CTX_FLAGS_LUA),
            is_in_exec: is_set(raw::REDISMODULE_CTX_FLAGS_MULTI),
        }
    }

    pub fn is_replica(&self) -> bool {
        self.has_flag(raw::REDISMODULE_CTX_FLAGS_SLAVE)
    }

    /// Whether the server would refuse a `deny-oom` command. In `MULTI` it has already checked.
    pub fn is_out_of_memory(&self) -> bool {
        let ServerState { is_in_exec, is_replicated, is_loading, .. } = self.get_state();
        self.has_flag(raw::REDISMODULE_CTX_FLAGS_OOM)
            && !is_in_exec
            && !is_replicated
            && !is_loading
    }

    pub fn has_aof(&self) -> bool {
        self.has_flag(raw::REDISMODULE_CTX_FLAGS_AOF)
    }

    /// Replicating during a pause crashes the server.
    pub fn may_replicate(&self) -> bool {
        !self.is_replica() && !self.get_state().is_loading && !self.is_paused()
    }

    /// Whether `CLIENT PAUSE`, a failover or a shutdown has paused writes.
    pub fn is_paused(&self) -> bool {
        // SAFETY: takes no arguments.
        unsafe { api!(RedisModule_AvoidReplicaTraffic)() != 0 }
    }
}

/// Looks up an API function that the bindings lack, as an untyped pointer.
pub(in crate::host) fn find_api(name: &CStr) -> Option<*const c_void> {
    let mut function: *const c_void = std::ptr::null();
    // SAFETY: the server writes one pointer if it knows the name.
    let status = unsafe { api!(RedisModule_GetApi)(name.as_ptr(), (&raw mut function).cast()) };
    (status == OK).then_some(function)
}

pub(in crate::host) fn get_errno() -> c_int {
    std::io::Error::last_os_error().raw_os_error().unwrap_or_default()
}

/// Converts `text` to a C string of one line, by replacing each NUL and line break with a space.
pub(in crate::host) fn to_c_string(text: &str) -> CString {
    CString::new(text.replace(['\0', '\r', '\n'], " ")).expect("NULs were replaced")
}

/// The Unix time of the running command. Since Redis 7.2 it is constant in a `MULTI` or script.
#[inline]
pub fn get_time() -> Millis {
    if has_api!(RedisModule_CachedMicroseconds) {
        // SAFETY: takes no arguments.
        unsafe { api!(RedisModule_CachedMicroseconds)() / 1000 }
    } else {
        get_wall_time()
    }
}

pub fn get_wall_time() -> Millis {
    // SAFETY: takes no arguments.
    unsafe { api!(RedisModule_Milliseconds)() }
}

/// Retries `operation` until the wall clock reads the same before and after it. For API functions
/// that read the clock themselves.
pub(in crate::host) fn run_with_stable_time<T>(mut operation: impl FnMut(Millis) -> T) -> T {
    loop {
        let start_time = get_wall_time();
        let result = operation(start_time);
        if get_wall_time() == start_time {
            return result;
        }
    }
}

/// A monotonic clock.
#[inline]
pub fn get_uptime() -> Millis {
    read_clock(libc::CLOCK_MONOTONIC)
}

/// The same clock, as of the kernel's last tick.
#[inline]
pub fn get_coarse_uptime() -> Millis {
    #[cfg(target_os = "linux")]
    return read_clock(libc::CLOCK_MONOTONIC_COARSE);
    #[cfg(not(target_os = "linux"))]
    return get_uptime();
}

#[inline]
fn read_clock(clock_id: libc::clockid_t) -> Millis {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call only fills in `time`. `Instant` would cost three times as much.
    unsafe { libc::clock_gettime(clock_id, &mut time) };
    time.tv_sec as Millis * 1_000 + time.tv_nsec as Millis / 1_000_000
}

pub fn log_notice(text: &str) {
    write_log(c"notice", text);
}

pub fn log_warning(text: &str) {
    write_log(c"warning", text);
}

#[inline(always)]
pub fn log_failure(result: Result<()>) {
    if let Err(error) = result {
        log_warning(&error.get_message());
    }
}

/// Any thread may log: the server reads only the module's name from the context.
fn write_log(level: &CStr, text: &str) {
    let (ctx, text) = (DETACHED_CTX.load(Relaxed), to_c_string(text));
    // SAFETY: the context is alive or null, and `text` is an argument, never the format.
    unsafe { api!(RedisModule_Log)(ctx, level.as_ptr(), c"%s".as_ptr(), text.as_ptr()) }
}
