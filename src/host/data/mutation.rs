//! Changes to an open key, each with the side effects of the built-in command: replication, `WATCH`
//! and tracking invalidation, and keyspace events. They cost less than calling the command, leave
//! idle time and frequency unchanged, and work in a migrating slot.
//!
//! The key's `OpenMode` must be a write mode, or `NoEffects` on a primary.

use safestr_core::syntax::builtin::Builtin;
use safestr_core::types::Millis;

use crate::error::Result;
use crate::host::server::subscription::Event;
use crate::host::{Argv, Ctx, Key, NotificationScope, OwnedStr, SERVER, raw, run_with_stable_time};

/// A built-in command, and the event that it raises.
pub(super) type Write = (Builtin, Event);

pub(super) const SET: Write = (Builtin::Set, (raw::REDISMODULE_NOTIFY_STRING, c"set"));
pub(super) const EXPIRE: Write = (Builtin::PExpireAt, (raw::REDISMODULE_NOTIFY_GENERIC, c"expire"));
const PERSIST: Write = (Builtin::Persist, (raw::REDISMODULE_NOTIFY_GENERIC, c"persist"));
const DEL: Write = (Builtin::Del, (raw::REDISMODULE_NOTIFY_GENERIC, c"del"));

impl Ctx {
    /// Replicates the write, signals that the key `args[0]` was modified, and raises the event.
    #[inline]
    pub(super) fn propagate_write(&mut self, write: Write, args: Argv, scope: NotificationScope) {
        let (command, event) = write;
        self.replicate_command(command, args);
        // SAFETY: the context and the key are alive.
        unsafe { api!(RedisModule_SignalModifiedKey)(self.as_raw(), args[0].as_raw()) };
        self.raise_event(event, args[0], scope);
    }
}

impl Key<'_> {
    /// As `PEXPIREAT`, or with `None` as `PERSIST`. `time` must be in the future.
    pub fn set_deadline(mut self, time: Option<Millis>, scope: NotificationScope) -> Result<()> {
        let write @ (command, _) = if time.is_some() { EXPIRE } else { PERSIST };
        SERVER.require_command(command)?;
        self.set_local_deadline(time);
        let (ctx, name) = self.into_parts();
        match time.map(|time| OwnedStr::from_deadline(ctx, time)) {
            Some(time) => ctx.propagate_write(write, &[name, &time], scope),
            None => ctx.propagate_write(write, &[name], scope),
        }
        Ok(())
    }

    /// As `DEL`.
    pub fn delete(mut self) -> Result<()> {
        SERVER.require_command(Builtin::Del)?;
        // SAFETY: the handle is open for writing, and is only closed after this.
        unsafe { api!(RedisModule_DeleteKey)(self.as_writable_raw()) };
        let (ctx, name) = self.into_parts();
        ctx.propagate_write(DEL, &[name], NotificationScope::All);
        Ok(())
    }

    /// Neither replicates nor raises an event. The deadline is exact, as it will be on replicas.
    #[inline]
    pub fn set_local_deadline(&mut self, deadline: Option<Millis>) {
        let key = self.as_writable_raw();
        // SAFETY: the handle is open for writing, the key exists, and -1 means no TTL.
        unsafe {
            match (deadline, raw::RedisModule_SetAbsExpire) {
                (None, _) => api!(RedisModule_SetExpire)(key, -1),
                (Some(deadline), Some(set_absolute_expiry)) => set_absolute_expiry(key, deadline),
                (Some(deadline), None) => run_with_stable_time(|now| {
                    api!(RedisModule_SetExpire)(key, (deadline - now).max(0))
                }),
            }
        };
    }
}
