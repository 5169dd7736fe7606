//! Opening and reading a key.

use std::ffi::c_int;
use std::marker::PhantomData;
use std::ops::Deref;
use std::ptr::NonNull;

use safestr_core::keyspace::OpenKey;
use safestr_core::syntax::builtin::Builtin;
use safestr_core::types::{KeyType, Millis};

use super::object::{Object, StringContent};
use crate::error::Result;
use crate::host::{CallReply, Ctx, KeyPtr, SERVER, Str, raw, run_with_stable_time};

/// The handle of an existing key. Reading the TTL of a missing key crashes Redis 8.6.
#[repr(C)]
pub struct KeyHandle(PhantomData<*mut ()>);

/// An open key. It borrows the context, so no command can run while it is open.
pub struct Key<'a> {
    handle: OwnedHandle<'a>,
    flags: u32,
    pub(super) ctx: &'a mut Ctx,
    pub(super) name: &'a Str,
}

/// Closes the handle when dropped, and keeps the context borrowed until then.
struct OwnedHandle<'a>(NonNull<KeyHandle>, PhantomData<&'a mut Ctx>);

/// Determines which statistics an access updates.
#[derive(Clone, Copy)]
pub enum OpenMode {
    Read,
    Write,
    /// As `Write`, but idle time and frequency are unchanged.
    WriteNoTouch,
    /// As `Read`, but idle time and frequency are unchanged.
    ReadNoTouch,
    /// Updates no hit or miss counter, idle time or frequency.
    NoEffects,
}

/// The bytes of a string value.
pub enum Value<'a> {
    Borrowed(&'a [u8]),
    Digits([u8; 20], usize),
    Fetched(CallReply),
}

impl Ctx {
    #[inline]
    pub fn open_key<'a>(&'a mut self, name: &'a Str, mode: OpenMode) -> Option<Key<'a>> {
        self.open_handle(name, mode).filter(|key| key.exists())
    }

    /// A write mode also opens a missing key. Its handle must then be used only for `exists`.
    #[inline]
    pub(super) fn open_handle<'a>(&'a mut self, name: &'a Str, mode: OpenMode) -> Option<Key<'a>> {
        let is_writable_replica =
            || self.is_replica() && !self.has_flag(raw::REDISMODULE_CTX_FLAGS_READONLY);
        let (read_flag, write_flag) = (raw::REDISMODULE_READ, raw::REDISMODULE_WRITE);
        let no_touch_flag = raw::REDISMODULE_OPEN_KEY_NOTOUCH;
        let is_redis_7_0 = || matches!(SERVER.redis_version, (7, 0, _));
        let flags = match mode {
            OpenMode::Read => read_flag,
            OpenMode::Write => write_flag,
            OpenMode::WriteNoTouch => write_flag | no_touch_flag,
            OpenMode::ReadNoTouch => read_flag | no_touch_flag,
            // There, a write lookup would delete a key that the primary may still extend.
            OpenMode::NoEffects if is_redis_7_0() && is_writable_replica() => {
                read_flag | no_touch_flag
            }
            // Before Redis 7.2, only a write_flag lookup skips the hit counters. The module option
            // `NO_IMPLICIT_SIGNAL_MODIFIED` keeps it from invalidating a `WATCH`.
            OpenMode::NoEffects => write_flag | no_touch_flag | raw::REDISMODULE_OPEN_KEY_NOEFFECTS,
        };
        // SAFETY: the context and the name outlive the handle, which `OwnedHandle` closes.
        let key = unsafe { api!(RedisModule_OpenKey)(self.as_raw(), name.as_raw(), flags as _) };
        let handle = OwnedHandle(NonNull::new(key.cast())?, PhantomData);
        Some(Key { handle, flags, ctx: self, name })
    }
}

impl KeyHandle {
    pub(super) fn as_raw(&self) -> KeyPtr {
        std::ptr::from_ref(self).cast_mut().cast()
    }

    fn get_raw_type(&self) -> isize {
        // SAFETY: the handle is open.
        unsafe { api!(RedisModule_KeyType)(self.as_raw()) as isize }
    }

    pub(super) fn exists(&self) -> bool {
        self.get_raw_type() != raw::REDISMODULE_KEYTYPE_EMPTY
    }

    pub fn is_string(&self) -> bool {
        self.get_raw_type() == raw::REDISMODULE_KEYTYPE_STRING
    }

    /// Zero for a key that has expired but is not yet deleted.
    pub fn get_ttl(&self) -> Option<Millis> {
        // SAFETY: the handle is open and the key exists.
        Some(unsafe { api!(RedisModule_GetExpire)(self.as_raw()) }).filter(|&ttl| ttl >= 0)
    }

    /// The bytes of a string, or the elements of a collection.
    pub fn get_length(&self) -> usize {
        // SAFETY: the handle is open.
        unsafe { api!(RedisModule_ValueLength)(self.as_raw()) }
    }

    /// The key's LFU counter. `None` unless the eviction policy is LFU.
    pub(super) fn get_frequency(&self) -> Option<i64> {
        let mut frequency = -1;
        // SAFETY: the handle is open and the key exists.
        unsafe { api!(RedisModule_GetLFU)(self.as_raw(), &mut frequency) };
        (frequency >= 0).then_some(frequency)
    }

    /// The time since the last access. `None` if the eviction policy is LFU.
    pub fn get_idle_ms(&self) -> Option<Millis> {
        let mut idle_ms = -1;
        // SAFETY: the handle is open and the key exists.
        unsafe { api!(RedisModule_GetLRU)(self.as_raw(), &mut idle_ms) };
        (idle_ms >= 0).then_some(idle_ms)
    }
}

impl OpenKey for KeyHandle {
    fn get_type(&self) -> KeyType {
        match self.get_raw_type() {
            raw::REDISMODULE_KEYTYPE_STRING => KeyType::String,
            raw::REDISMODULE_KEYTYPE_LIST => KeyType::List,
            raw::REDISMODULE_KEYTYPE_SET => KeyType::Set,
            raw::REDISMODULE_KEYTYPE_ZSET => KeyType::ZSet,
            raw::REDISMODULE_KEYTYPE_HASH => KeyType::Hash,
            raw::REDISMODULE_KEYTYPE_STREAM => KeyType::Stream,
            _ => KeyType::Other,
        }
    }

    fn get_deadline(&self) -> Option<Millis> {
        if !has_api!(RedisModule_GetAbsExpire) {
            return run_with_stable_time(|now| Some(now + self.get_ttl()?));
        }
        // SAFETY: the handle is open and the key exists.
        Some(unsafe { api!(RedisModule_GetAbsExpire)(self.as_raw()) }).filter(|&time| time >= 0)
    }
}

impl<'a> Key<'a> {
    /// Reads a string without changing its encoding. `StringDMA` preserves only the `raw` encoding.
    #[inline]
    pub fn read_value(&self) -> Result<Value<'_>> {
        match self.get_object().map(|object| object.get_content()) {
            Some(StringContent::Text(text)) => return Ok(Value::Borrowed(text)),
            Some(StringContent::Integer(number)) => {
                let (mut digits, mut buffer) = ([0; 20], itoa::Buffer::new());
                let text = buffer.format(number).as_bytes();
                digits[..text.len()].copy_from_slice(text);
                return Ok(Value::Digits(digits, text.len()));
            }
            None if self.get_length() <= SERVER.get_max_embedded_len() => {
                // SAFETY: `GET` changes no key, and no key expires during the running command.
                let ctx = unsafe { Ctx::from_raw(self.ctx.as_raw()) };
                return ctx.call_local(Builtin::Get, &[self.name]).map(Value::Fetched);
            }
            None => {}
        }
        let (mut len, flags) = (0, raw::REDISMODULE_READ as c_int);
        // SAFETY: the bytes are valid until the key is written, which needs this `Key` exclusively.
        unsafe {
            let start = api!(RedisModule_StringDMA)(self.as_raw(), &mut len, flags);
            assert!(!start.is_null(), "the key is not a string");
            Ok(Value::Borrowed(std::slice::from_raw_parts(start.cast(), len)))
        }
    }

    /// Closes the key, and returns its context and its name.
    #[inline]
    pub fn into_parts(self) -> (&'a mut Ctx, &'a Str) {
        (self.ctx, self.name)
    }

    /// The handle, for a function that changes the key.
    pub(super) fn as_writable_raw(&mut self) -> KeyPtr {
        assert!(self.flags & raw::REDISMODULE_WRITE != 0, "the key is open only for reading");
        self.as_raw()
    }

    #[inline]
    pub(super) fn get_object(&self) -> Option<Object<'_>> {
        let has_access = self.ctx.has_direct_access();
        // SAFETY: the layout is known, and this is the name that the key was opened with.
        has_access.then(|| unsafe { Object::from_key(self.as_raw(), self.name) })?
    }
}

impl Deref for Key<'_> {
    type Target = KeyHandle;

    fn deref(&self) -> &KeyHandle {
        // SAFETY: the handle is open for as long as `self` lives.
        unsafe { self.handle.0.as_ref() }
    }
}

impl Drop for OwnedHandle<'_> {
    fn drop(&mut self) {
        // SAFETY: `self` owns the handle, which is not used afterwards.
        unsafe { api!(RedisModule_CloseKey)(self.0.as_ptr().cast()) }
    }
}

impl AsRef<[u8]> for Value<'_> {
    fn as_ref(&self) -> &[u8] {
        match self {
            Self::Borrowed(bytes) => bytes,
            Self::Digits(digits, len) => &digits[..*len],
            Self::Fetched(reply) => reply.as_ref(),
        }
    }
}
