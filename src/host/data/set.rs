//! `SET`, by the cheapest method whose result equals that of the built-in command: the same
//! encoding, memory use, frequency, events and replicated command.

use std::ffi::c_int;

use safestr_core::syntax::builtin::Builtin;
use safestr_core::syntax::expiry::Expiry;
use safestr_core::syntax::token::parse_integer;
use safestr_core::types::Millis;

use super::mutation::{EXPIRE, SET};
use super::object::MAX_COPY_LEN;
use crate::error::Result;
use crate::host::{
    Ctx, Key, KeyPtr, NotificationScope, OK, OpenMode, OwnedStr, SERVER, Str, get_time, raw,
    shared_str,
};

/// What a `SET` does to the TTL.
#[derive(Clone, Copy)]
pub enum TtlUpdate {
    Remove,
    Keep,
    Future(Millis),
    Past(Millis),
}

impl From<Expiry> for TtlUpdate {
    #[inline]
    fn from(expiry: Expiry) -> Self {
        let time = match expiry {
            Expiry::Omitted | Expiry::Persist => return Self::Remove,
            Expiry::Keep => return Self::Keep,
            Expiry::Expires(time) => time,
        };
        let now = get_time();
        let deadline = time.get_deadline(now);
        if deadline > now { Self::Future(deadline) } else { Self::Past(deadline) }
    }
}

impl Ctx {
    #[inline]
    pub fn set_string(&mut self, name: &Str, value: &Str, ttl: TtlUpdate) -> Result<()> {
        // Redis 6.2 replicates a command's nested calls before its direct writes. A command may
        // name a key twice, so there all its writes must use the same method.
        let is_stored = self.may_store_directly(ttl)
            && SERVER.redis_version >= (7, 0, 0)
            && self.open_and_store(name, value, ttl);
        self.finish_set(is_stored, name, value, ttl)
    }

    /// Another module must be notified of each overwritten value, which only `SET` does.
    #[inline]
    fn may_store_directly(&self, ttl: TtlUpdate) -> bool {
        self.is_only_module()
            && SERVER.can_set_by_api()
            && SERVER.has_command(Builtin::Set)
            && !matches!(ttl, TtlUpdate::Past(_))
    }

    /// If the write fell back to `SET`, an LFU counter would count the access twice. So a key
    /// with such a counter always uses `SET`.
    #[inline]
    fn open_and_store(&mut self, name: &Str, value: &Str, ttl: TtlUpdate) -> bool {
        let Some(mut key) = self.open_handle(name, OpenMode::WriteNoTouch) else { return false };
        match key.exists().then(|| key.get_idle_ms()) {
            None | Some(Some(0)) => key.store_value(value, ttl),
            Some(None) => false,
            // The server checks whether this client may reset an idle time.
            Some(Some(_)) => {
                let key = key.into_parts().0.open_key(name, OpenMode::Write);
                key.is_some_and(|mut key| key.store_value(value, ttl))
            }
        }
    }

    /// Propagates the value if `is_stored`, or else calls the built-in `SET`.
    #[inline]
    fn finish_set(
        &mut self,
        is_stored: bool,
        name: &Str,
        value: &Str,
        ttl: TtlUpdate,
    ) -> Result<()> {
        let (option, deadline) = match ttl {
            TtlUpdate::Remove => (None, None),
            TtlUpdate::Keep => (Some(shared_str!(self, "KEEPTTL")), None),
            TtlUpdate::Future(time) | TtlUpdate::Past(time) => {
                (Some(shared_str!(self, "PXAT")), Some(OwnedStr::from_deadline(self, time)))
            }
        };
        let args =
            [name, value, option.as_deref().unwrap_or(name), deadline.as_deref().unwrap_or(name)];
        let args = &args[..2 + option.iter().chain(&deadline).count()];
        if !is_stored {
            return self.call_set(args);
        }
        self.propagate_write(SET, args, NotificationScope::All);
        if deadline.is_some() {
            self.raise_event(EXPIRE.1, name, NotificationScope::Subscribed);
        }
        Ok(())
    }
}

impl Key<'_> {
    /// As [`Ctx::set_string`], for a key that is already open for writing.
    #[inline]
    pub fn set_string(mut self, value: &Str, ttl: TtlUpdate) -> Result<()> {
        let is_stored = self.ctx.may_store_directly(ttl) && self.store_value(value, ttl);
        let (ctx, name) = self.into_parts();
        ctx.finish_set(is_stored, name, value, ttl)
    }

    /// Writes without calling a command, if the value allows it. Returns whether it did.
    #[inline]
    fn store_value(&mut self, value: &Str, ttl: TtlUpdate) -> bool {
        let is_stored = if self.exists() {
            // SAFETY: anything read from the key borrows it, and `self` is borrowed exclusively.
            self.get_object()
                .is_some_and(|object| unsafe { object.try_overwrite(value.as_bytes()) })
                || self.overwrite_by_dma(value.as_bytes())
                || self.recreate_key(value, ttl)
        } else {
            // SAFETY: the handle is open for writing.
            unsafe { set_raw_string(self.as_writable_raw(), value) }
        };
        match ttl {
            TtlUpdate::Remove if is_stored => self.set_local_deadline(None),
            TtlUpdate::Future(deadline) if is_stored => self.set_local_deadline(Some(deadline)),
            _ => {}
        }
        is_stored
    }

    /// Copies a long value over another. Only on Valkey, where `SET` would copy the value too.
    fn overwrite_by_dma(&mut self, text: &[u8]) -> bool {
        if !SERVER.is_valkey() || !self.is_string() {
            return false;
        }
        let (old_len, new_len) = (self.get_length(), text.len());
        let allowed_lens = SERVER.get_max_embedded_len() + 1..=MAX_COPY_LEN;
        if !allowed_lens.contains(&old_len) || !allowed_lens.contains(&new_len) {
            return false;
        }
        // A string that outgrows its allocation gets twice its length, and one truncated to under
        // half of it gets an exact fit. Resizing past `new_len` first thus leaves no unused bytes.
        let intermediate_len = if new_len > old_len { new_len + 1 } else { 2 * new_len + 2 };
        let (key, mut len) = (self.as_writable_raw(), 0);
        // SAFETY: the handle is open for writing, and the server returns an unshared string.
        unsafe {
            if new_len != old_len {
                api!(RedisModule_StringTruncate)(key, intermediate_len);
                api!(RedisModule_StringTruncate)(key, new_len);
            }
            let start = api!(RedisModule_StringDMA)(key, &mut len, raw::REDISMODULE_WRITE as c_int);
            std::slice::from_raw_parts_mut(start.cast(), len).copy_from_slice(text);
        }
        true
    }

    /// `StringSet` replaces a value by deleting and creating its key. That drops the TTL, the
    /// frequency and an idle time that `CLIENT NO-TOUCH` has preserved. It also raises a spurious
    /// `new` event, so no client may be subscribed to that class.
    fn recreate_key(&mut self, value: &Str, ttl: TtlUpdate) -> bool {
        let is_equivalent_to_set = match ttl {
            TtlUpdate::Future(_) => true,
            TtlUpdate::Remove => !SERVER.retains_ttl_memory(),
            _ => false,
        };
        if !is_equivalent_to_set
            || value.as_bytes().len() > SERVER.get_max_embedded_len()
            || self.get_idle_ms() > Some(0)
            || self.ctx.publishes_events(raw::REDISMODULE_NOTIFY_NEW)
        {
            return false;
        }
        let (frequency, key) = (self.get_frequency(), self.as_writable_raw());
        // SAFETY: the handle is open for writing, and the key exists before and after.
        unsafe {
            let is_stored = self.ctx.run_muted(self.name, || set_raw_string(key, value));
            if is_stored && let Some(frequency) = frequency {
                api!(RedisModule_SetLFU)(key, frequency);
            }
            is_stored
        }
    }
}

/// Returns false for values that need `SET`: an integer, which `StringSet` would store as
/// text, and a long value, which would be copied twice.
///
/// # Safety
/// `key` must be open for writing.
unsafe fn set_raw_string(key: KeyPtr, value: &Str) -> bool {
    let text = value.as_bytes();
    let is_shared = SERVER.can_share_value(text.len());
    if !is_shared && (text.len() > SERVER.get_max_embedded_len() || parse_integer(text).is_some()) {
        return false;
    }
    let value_copy = (!is_shared).then(|| OwnedStr::new(text));
    // SAFETY: the caller guarantees the handle, and the server takes its own reference.
    unsafe {
        api!(RedisModule_StringSet)(key, value_copy.as_deref().unwrap_or(value).as_raw()) == OK
    }
}
